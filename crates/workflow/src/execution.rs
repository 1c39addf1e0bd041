//! One in-memory execution of a workflow function, and the loop that feeds it its history.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake, Waker};

use onceward::{BoxFuture, Transaction, View};
use parking_lot::Mutex;

use crate::context::Context;
use crate::control::cancel_children;
use crate::error::{Result, catch_panic};
use crate::history::Completion;
use crate::machine::{Activation, Exit, Limits, MACHINE, Machine, SharedMachine, TRANSACTION};
use crate::run::{CancelState, Run, Suspension, SuspensionCause};
use crate::value::Value;

type WorkflowFuture = BoxFuture<Result<Completion, Suspension>>;

/// A registered workflow function. It runs none of the application's code until its future is polled.
pub(crate) type WorkflowFunction = Arc<dyn Fn(Context, Value) -> WorkflowFuture + Send + Sync>;

/// Steps never use their waker, so a future that keeps or calls it is foreign.
#[derive(Default)]
struct ForeignFutureDetector {
    is_woken: AtomicBool,
}

impl Wake for ForeignFutureDetector {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::SeqCst);
    }
}

pub(crate) struct Execution {
    pub(crate) machine: SharedMachine,
    /// `None` once it has been dropped, or if the workflow is unknown.
    future: Option<WorkflowFuture>,
    has_started: bool,
}

impl Execution {
    /// Loads the history of `run`. With no `function`, the execution suspends the run.
    pub(crate) fn load(
        view: &View,
        run: &Run,
        function: Option<&WorkflowFunction>,
        limits: Limits,
    ) -> Result<Self> {
        let machine = Arc::new(Mutex::new(Machine::new(run, limits)));
        let mut execution = Self { machine, future: None, has_started: false };
        let id = &run.address.id;
        let input = execution.load_new_events(view, run)?.ok_or_else(|| {
            onceward::Error::Malformed(format!("the history of run {id:?} has no start event"))
        })?;
        execution.future =
            function.map(|function| function(Context::new(&execution.machine, id), input));
        if function.is_none() {
            let message = format!("this engine has no workflow named {:?}", run.record.workflow);
            execution.machine.lock().suspend(SuspensionCause::UnknownWorkflow, message);
        }
        Ok(execution)
    }

    /// Returns the workflow's input if it is among the events.
    pub(crate) fn load_new_events(&self, view: &View, run: &Run) -> Result<Option<Value>> {
        let (mut machine, mut input) = (self.machine.lock(), None);
        for entry in run.read_history(view, machine.loaded_event_count)? {
            input = machine.load_event(entry?).or(input);
        }
        Ok(input)
    }

    /// Runs the workflow until it has received every input, its commit is full, or it stops. Without
    /// `tx`, it stops at the first step that is not recorded.
    pub(crate) fn drive(&mut self, mut tx: Option<&mut Transaction>) -> Result<Option<Exit>> {
        let mut needs_poll = !std::mem::replace(&mut self.has_started, true);
        loop {
            match &mut tx {
                Some(tx) if needs_poll => TRANSACTION.set(tx, || self.poll()),
                None if needs_poll => self.poll(),
                _ => {}
            }
            needs_poll = true;
            let mut machine = self.machine.lock();
            if machine.exit.is_none() && machine.interrupt_waits() {
                if let (Some(tx), Some(Activation { run, .. })) = (&mut tx, &mut machine.activation)
                    && run.record.cancel_state != CancelState::Delivered
                {
                    run.record.cancel_state = CancelState::Delivered;
                    cancel_children(tx, &run.address)?;
                }
                continue;
            }
            let is_full = machine.activation.as_ref().is_some_and(|it| it.is_full);
            if machine.exit.is_some() || is_full || !machine.deliver_input() {
                return Ok(machine.exit.take());
            }
        }
    }

    fn poll(&mut self) {
        let Some(future) = &mut self.future else { return };
        let detector = Arc::<ForeignFutureDetector>::default();
        let waker = Waker::from(detector.clone());
        self.machine.lock().begin_poll();
        let poll = || future.as_mut().poll(&mut std::task::Context::from_waker(&waker));
        let result = MACHINE.set(&self.machine, || catch_panic(poll));
        drop(waker);
        let has_used_waker = Arc::into_inner(detector).is_none_or(|it| it.is_woken.into_inner());

        let mut machine = self.machine.lock();
        machine.end_poll();
        match result {
            Ok(Poll::Ready(Ok(completion))) => {
                machine.check_replay_ended("returns");
                machine.stop(Exit::Finished(completion));
            }
            Ok(Poll::Ready(Err(suspension))) => machine.stop(Exit::Suspended(suspension)),
            Ok(Poll::Pending) if has_used_waker || machine.get_awaited_step().is_none() => {
                let position = machine.describe_position();
                let message = format!("the code awaits a future that is not a step, {position}");
                machine.suspend(SuspensionCause::ForeignFuture, message);
            }
            Ok(Poll::Pending) => {}
            Err(panic) => {
                let message = format!("{}, the code {panic}", machine.describe_position());
                machine.suspend(SuspensionCause::Panic, message);
            }
        }
    }

    /// Drops the workflow's future, which runs the application's destructors.
    pub(crate) fn drop_future(&mut self) {
        let future = self.future.take();
        let _ = catch_panic(|| drop(future));
    }
}

impl Drop for Execution {
    fn drop(&mut self) {
        self.drop_future();
    }
}

//! Typed names for workflows and signals, and the calls that start and await a run.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use onceward::{Answer, Bytes, Durability, Engine, MessageId, Transaction, View, Watch};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control::{create_run, notify_watchers, send_signal};
use crate::error::{Error, Result};
use crate::history::Completion;
use crate::message::{INLINE_INBOX, RUNS_INBOX, RunInput, map_missing_inbox};
use crate::run::Run;
use crate::value::{Value, decode_record};

/// The name of a workflow, with its input and output types. Declare it as a constant, and
/// [register](crate::Workflows::register) its function.
pub struct Workflow<I, O> {
    name: &'static str,
    types: PhantomData<fn(I) -> O>,
}

/// The result of [`Workflow::start`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartOutcome {
    /// The run is new.
    Started,
    /// A run has this id already. It keeps its first input.
    Duplicate,
}

impl<I, O> Workflow<I, O> {
    /// Declares a workflow. Its runs store `name`, so that must not change while any is unfinished.
    pub const fn new(name: &'static str) -> Self {
        Self { name, types: PhantomData }
    }

    /// Returns the name.
    pub const fn name(self) -> &'static str {
        self.name
    }

    /// Returns the run `id`, and fails if it belongs to another workflow.
    fn find_run(self, view: &View, id: &MessageId) -> Result<Option<Run>> {
        match Run::find(view, id)? {
            Some(run) if run.record.workflow != self.name => {
                let (stored, requested) = (run.record.workflow.into(), self.name);
                Err(Error::WrongWorkflow { id: id.clone(), stored, requested })
            }
            run => Ok(run),
        }
    }

    fn load_run(self, view: &View, id: &MessageId) -> Result<Run> {
        self.find_run(view, id)?.ok_or_else(|| Error::RunNotFound(id.clone()))
    }
}

impl<I: Serialize + DeserializeOwned, O: Serialize + DeserializeOwned> Workflow<I, O> {
    /// Starts a run with this `id` if the transaction commits, unless there is one already.
    pub fn start(self, tx: &mut Transaction, id: &MessageId, input: &I) -> Result<StartOutcome> {
        if self.find_run(tx, id)?.is_some() {
            // The first start may not be replicated yet, and this answer ends the caller's retries.
            tx.set_durability(Durability::Replicated);
            return Ok(StartOutcome::Duplicate);
        }
        tx.with_savepoint(|tx| {
            create_run(tx, id, self.name, Value::encode(input)?, None)?.send(tx, RunInput::Wake)?;
            Ok(StartOutcome::Started)
        })
    }

    /// Starts a run as [`start`](Self::start) does, and blocks until it has finished.
    ///
    /// The workflow runs on this thread until its first wait, in the commit that starts it. So one
    /// that has only transactional steps takes a single sync.
    pub fn run(self, engine: &Engine, id: &MessageId, input: &I) -> Result<O> {
        engine.transact_with(|tx| self.start_inline(tx, id, input))?.wait()
    }

    /// As [`run`](Self::run), but awaits the result. Dropping the future does not cancel the run.
    pub async fn run_async(self, engine: &Engine, id: &MessageId, input: &I) -> Result<O> {
        engine.transact_with_async(|tx| self.start_inline(tx, id, input)).await?.await
    }

    /// Blocks until the run has finished, and returns its result.
    pub fn wait(self, engine: &Engine, id: &MessageId) -> Result<O> {
        engine.transact_with(|tx| self.watch(tx, id))?.wait()
    }

    /// As [`wait`](Self::wait), but awaits the result.
    pub async fn wait_async(self, engine: &Engine, id: &MessageId) -> Result<O> {
        engine.transact_with_async(|tx| self.watch(tx, id)).await?.await
    }

    /// Returns a watch for the run's result, which can also be waited for with a timeout.
    pub fn watch(self, tx: &mut Transaction, id: &MessageId) -> Result<RunWatch<O>> {
        let run = self.load_run(tx, id)?;
        let watch = RunWatch::new(tx, id)?;
        if let Some(completion) = &run.record.completion {
            notify_watchers(tx, id, completion)?;
        }
        Ok(watch)
    }

    /// Returns the run's result without waiting, or `None` if it has not finished.
    pub fn get_output(self, view: &View, id: &MessageId) -> Result<Option<O>> {
        let completion = self.load_run(view, id)?.record.completion;
        completion.map(|completion| completion.into_run_output(id)?.decode()).transpose()
    }

    fn start_inline(self, tx: &mut Transaction, id: &MessageId, input: &I) -> Result<RunWatch<O>> {
        if self.find_run(tx, id)?.is_some() {
            tx.set_durability(Durability::Replicated);
            return self.watch(tx, id);
        }
        let watch = RunWatch::new(tx, id)?;
        let address = create_run(tx, id, self.name, Value::encode(input)?, None)?;
        let message = address.make_envelope(address.make_prefix()?, RunInput::Wake)?;
        // A paused inbox, or an engine without the workflows, runs no sink.
        if tx.deliver(INLINE_INBOX, message.sent_at(tx.now()))? != Answer::Accepted {
            address.send(tx, RunInput::Wake)?;
        }
        Ok(watch)
    }
}

/// A future for the result of a run, once that is durable. [`wait`](Self::wait) for it, or `.await`
/// it. It keeps waiting while the run is suspended, and fails if the engine closes.
#[must_use]
pub struct RunWatch<O> {
    id: MessageId,
    watch: Watch<Bytes>,
    output: PhantomData<fn() -> O>,
}

impl<O: Serialize + DeserializeOwned> RunWatch<O> {
    fn new(tx: &mut Transaction, id: &MessageId) -> Result<Self> {
        let watch = tx.watch_notification(RUNS_INBOX, id).map_err(map_missing_inbox)?;
        Ok(Self { id: id.clone(), watch, output: PhantomData })
    }

    /// Blocks until the run has finished.
    pub fn wait(self) -> Result<O> {
        decode_output(&self.id, self.watch.wait())
    }

    /// As [`wait`](Self::wait), but fails with the engine's `TimedOut` after `timeout`. It can be
    /// called again.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<O> {
        decode_output(&self.id, self.watch.wait_timeout(timeout))
    }
}

impl<O: Serialize + DeserializeOwned> Future for RunWatch<O> {
    type Output = Result<O>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<O>> {
        Pin::new(&mut self.watch).poll(context).map(|payload| decode_output(&self.id, payload))
    }
}

fn decode_output<O: Serialize + DeserializeOwned>(
    id: &MessageId,
    payload: onceward::Result<Bytes>,
) -> Result<O> {
    decode_record::<Completion>(&payload?)?.into_run_output(id)?.decode()
}

/// The name of a signal, with the type of its value.
pub struct Signal<T> {
    name: &'static str,
    value: PhantomData<fn(T) -> T>,
}

impl<T> Signal<T> {
    /// Declares a signal.
    pub const fn new(name: &'static str) -> Self {
        Self { name, value: PhantomData }
    }

    /// Returns the name.
    pub const fn name(self) -> &'static str {
        self.name
    }
}

impl<T: Serialize + DeserializeOwned> Signal<T> {
    /// Sends the signal to the run `id`, if the transaction commits. The run keeps its signals in
    /// order until the workflow waits for them. Fails if the run does not exist or has finished.
    pub fn send(self, tx: &mut Transaction, id: &MessageId, value: &T) -> Result<()> {
        send_signal(tx, id, self.name, &Value::encode(value)?)
    }
}

/// A derive would require the same traits of the type parameters.
macro_rules! impl_name_traits {
    ($Name:ident<$($Parameter:ident),+>) => {
        impl<$($Parameter),+> Clone for $Name<$($Parameter),+> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<$($Parameter),+> Copy for $Name<$($Parameter),+> {}

        impl<$($Parameter),+> fmt::Debug for $Name<$($Parameter),+> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($Name)).field(&self.name).finish()
            }
        }
    };
}

impl_name_traits!(Workflow<I, O>);
impl_name_traits!(Signal<T>);

impl<O> fmt::Debug for RunWatch<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RunWatch").field(&self.id).finish()
    }
}

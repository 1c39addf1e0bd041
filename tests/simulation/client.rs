//! The calls that the application makes on a running engine, in each of their forms.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use onceward::{
    Answer, Cancellation, Engine, Error, InboxMessage, Lease, ObserverHandle, Reject, Result,
    Ticket, Transaction,
};

use crate::app::{App, TIMEOUT};
use crate::event_log::{EntryId, read_head};
use crate::messages::{Callback, DIRECT, HANDLER_JOB, Kind, MessageSpec, NEWS, PULL, WINDOW, WORK};
use crate::resends::{ExitKind, record_exit};

/// For each pull consumer of a process, the lease that it holds and has not begun to settle.
type HeldLeases = Rc<RefCell<[Option<Cancellation>; 2]>>;

type Call = Pin<Box<dyn Future<Output = Result<()>>>>;

/// Each delivered message with its inbox. Clients redeliver these at random.
pub type Deliveries = Vec<(&'static str, InboxMessage)>;

/// One process: an open engine, and the calls that wait on it.
pub struct Client {
    pub app: App,
    calls: Vec<Call>,
    observer: Option<ObserverHandle>,
    pub engine: Engine,
}

impl Client {
    pub fn new(app: &App, engine: Engine) -> Self {
        let held = HeldLeases::default();
        let pullers = [0, 1].map(|index| {
            Box::pin(receive(app.clone(), engine.clone(), held.clone(), index)) as Call
        });
        Self { app: app.clone(), calls: pullers.into(), observer: None, engine }
    }

    /// Polls each pending call once.
    pub fn poll(&mut self) {
        let mut context = Context::from_waker(Waker::noop());
        self.calls.retain_mut(|call| {
            let poll = call.as_mut().poll(&mut context);
            if let Poll::Ready(Err(error)) = &poll {
                self.app.oracle.lock().check_error(error);
            }
            poll.is_pending()
        });
    }

    /// Makes one random call.
    pub fn make_random_call(&mut self, deliveries: &mut Deliveries) -> Result<()> {
        match self.app.rng.gen_range(0..43) {
            0..18 => self.submit_request(),
            18..28 => self.deliver_new(deliveries)?,
            28..36 if !deliveries.is_empty() => {
                self.deliver_again(self.app.rng.pick(deliveries))?
            }
            36..38 => self.send_and_watch(),
            38 => self.observer = Some(self.engine.observe(NEWS, self.app.make_observer())?),
            _ => self.administer()?,
        }
        Ok(())
    }

    fn submit_request(&mut self) {
        let app = self.app.clone();
        let call = self.commit(move |tx| app.stage_operations(tx));
        self.calls.push(Box::pin(call));
    }

    fn send_and_watch(&mut self) {
        let (app, oracle) = (self.app.clone(), self.app.oracle.clone());
        let sent = self.commit(move |tx| {
            let (to, spec) = app.plan_send(tx);
            let envelope = app.prepare_send(tx, &spec)?;
            Ok((spec.id(), tx.send_and_watch(to, envelope)?))
        });
        self.calls.push(Box::pin(async move {
            let (id, watch) = sent.await?;
            if watch.await?.is_delivered() {
                oracle.lock().delivered.insert(id);
            }
            Ok(())
        }));
    }

    fn deliver_new(&mut self, deliveries: &mut Deliveries) -> Result<()> {
        let (rng, now) = (&self.app.rng, self.engine.now());
        let inbox = rng.pick_weighted(&[(4, WORK), (1, PULL), (1, DIRECT)]);
        let skew = rng.pick_weighted(&[(6, Duration::from_secs(1)), (1, 3 * WINDOW / 2)]);
        let sent_at = now - skew + rng.gen_duration(2 * skew);
        let message = MessageSpec::random(rng, now, None).envelope(None)?.sent_at(sent_at);
        // A second delivery finds the first committed, and possibly not yet durable.
        for _ in 0..rng.gen_range(1..3) {
            self.deliver(inbox, message.clone());
        }
        deliveries.push((inbox, message));
        Ok(())
    }

    fn deliver_again(&mut self, (inbox, mut message): (&'static str, InboxMessage)) -> Result<()> {
        if self.app.oracle.lock().accepted.contains(message.id()) {
            message.envelope =
                MessageSpec::conflicting_duplicate(message.id().clone()).envelope(None)?;
        }
        self.deliver(inbox, message);
        Ok(())
    }

    fn deliver(&mut self, inbox: &'static str, message: InboxMessage) {
        let (app, oracle, delivered) = (self.app.clone(), self.app.oracle.clone(), message.clone());
        let answer = self.commit(move |tx| {
            if inbox != DIRECT {
                return tx.deliver(inbox, &delivered);
            }
            let answer = tx.accept(DIRECT, delivered.id(), delivered.sent_at)?;
            if answer == Answer::Accepted {
                apply(&app, &delivered, tx)?;
            }
            Ok(answer)
        });
        self.calls.push(Box::pin(async move {
            answer.await.map(|answer| oracle.lock().record_answer(&message, &answer))
        }));
    }

    fn commit<T: 'static, W>(&self, work: W) -> impl Future<Output = Result<T>> + use<T, W>
    where
        W: FnMut(&mut Transaction) -> Result<T> + 'static,
    {
        commit(self.app.clone(), self.engine.clone(), work)
    }
}

/// Commits `work` through a random commit API, and records the caller's result in the oracle.
async fn commit<T>(
    app: App,
    engine: Engine,
    mut work: impl FnMut(&mut Transaction) -> Result<T>,
) -> Result<T> {
    let written = Cell::new(None::<EntryId>);
    let read = Cell::new(None);
    let work = |tx: &mut Transaction| {
        read.set(read_head(tx)?);
        let result = work(tx);
        app.interleave_steps();
        written.set(read_head(tx)?.filter(|&last| Some(last) != read.get()));
        result
    };
    let wait = async |ticket: Result<Ticket<T>>| ticket?.await;
    let result = match app.rng.gen_range(0..8) {
        0 => engine.transact(work),
        1 => wait(engine.try_submit(work)).await,
        2 | 3 => engine.transact_async(work).await,
        _ => wait(engine.submit(work)).await,
    };
    let mut observations = app.oracle.lock();
    match &result {
        Ok(_) => observations.record_entry(written.get().or(read.get())),
        Err(Error::OutcomeUnknown(_)) => {}
        Err(error) => {
            observations.aborted.extend(written.get().map(|entry_id| entry_id.nonce));
            // The closure's own failure is a result like any other, and depends on what it read.
            if matches!(error, Error::TimedOut | Error::Callback { .. }) {
                observations.record_entry(read.get());
            }
        }
    }
    result
}

/// Stages a message's effects outside a handler, where the engine does not catch a panic.
fn apply(app: &App, message: &InboxMessage, tx: &mut Transaction) -> Result<()> {
    let job = HANDLER_JOB.decode(message)?;
    let apply = std::panic::AssertUnwindSafe(|| app.apply(message.id(), &job, tx));
    match std::panic::catch_unwind(apply) {
        Ok(Ok(())) => Ok(()),
        _ => Err(Error::Callback {
            callback: "the application",
            error: "an injected failure".into(),
        }),
    }
}

/// Consumes the pulled inbox until the process ends.
async fn receive(app: App, engine: Engine, held: HeldLeases, index: usize) -> Result<()> {
    loop {
        let iteration = async {
            app.oracle.lock().receive_starts.insert(index, app.machine.clock().now());
            let lease = async { engine.puller(PULL)?.receive_async().await }.await;
            app.oracle.lock().receive_starts.remove(&index);
            let lease = lease?;
            record_lease(&app, &lease);
            if app.kill_if_poison(Callback::Handler, &HANDLER_JOB.decode(&lease)?).is_err() {
                return Err(Error::Closed);
            }
            held.borrow_mut()[index] = Some(lease.cancellation().clone());
            check_lease_count(&app, &held);
            // Sometimes long enough for the lease to expire.
            while app.rng.should_fail(3) || app.rng.should_fail(2) {
                yield_now().await;
            }
            held.borrow_mut()[index] = None;
            if app.rng.one_in(2) {
                lease.renew()?;
            }
            commit(app.clone(), engine.clone(), |tx| settle_lease(&app, &lease, tx)).await
        };
        if let Err(error) = iteration.await {
            app.oracle.lock().check_error(&error);
            yield_now().await;
        }
    }
}

/// An earlier lease may have expired while another consumer's call has yet to return it.
fn record_lease(app: &App, lease: &Lease) {
    let (now, mut observations) = (app.machine.clock().now(), app.oracle.lock());
    let starts = observations.receive_starts.values();
    let unseen_count = starts.filter(|&&start| !(start..start + TIMEOUT).contains(&now)).count();
    observations.record_dispatch(lease, lease.attempt().saturating_sub(unseen_count as u32));
}

fn check_lease_count(app: &App, held: &HeldLeases) {
    let lease_count = held.borrow().iter().flatten().filter(|it| !it.is_cancelled()).count();
    let limit = app.config.max_leases.unwrap_or(usize::MAX);
    app.oracle.lock().require(lease_count <= limit, || {
        format!(
            "limit exceeded: {lease_count} leases are held, and max_concurrent_calls is {limit}"
        )
    });
}

fn settle_lease(app: &App, lease: &Lease, tx: &mut Transaction) -> Result<()> {
    match HANDLER_JOB.decode(lease)?.kind {
        Kind::Rejected => tx.reject(lease, Reject::new("rejected by the workload")),
        Kind::Deferred if app.rng.should_fail(2) => tx.defer(lease),
        _ if app.rng.should_fail(8) => tx.abandon(lease, "an injected failure"),
        _ => {
            apply(app, lease, tx)?;
            record_exit(tx, PULL, lease, ExitKind::Completed)?;
            tx.complete(lease)
        }
    }
}

/// Returns `Pending` once.
async fn yield_now() {
    let mut has_waited = false;
    poll_fn(
        |_| if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending },
    )
    .await;
}

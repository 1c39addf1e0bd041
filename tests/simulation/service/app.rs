//! The service's handlers and hooks, which log each effect and then may fail.

use std::time::Duration;

use onceward::testing::Sim;
use onceward::{
    Answer, Async, AsyncContext, Backoff, BatchContext, Batching, Commit, Destination, Engine,
    Failure, Inbox, MessageId, MessageType, Reject, Result, Table, Transaction,
};

use super::model::Event;
use crate::node::STORE;
use crate::rng::SimRng;

pub const LOG: Table<u64, Event> = Table::new("log");

/// An inbox and a destination whose jobs can be dead-lettered.
pub const JOBS: &str = "jobs";
pub const REMOTE: &str = "remote";
/// An inbox for timers, debounced messages and ticks, which are retried until they succeed.
pub const TIMED: &str = "timed";

pub const ASYNC_JOB: MessageType<()> = MessageType::new("async");
pub const BATCH_JOB: MessageType<()> = MessageType::new("batch");
/// A name or a key, and a nonce.
pub const TIMER: MessageType<(u64, u64)> = MessageType::new("timer");
pub const DEBOUNCED: MessageType<(u64, u64)> = MessageType::new("debounced");
/// The index of the schedule.
pub const TICK: MessageType<u64> = MessageType::new("tick");

const LEASE: Duration = Duration::from_secs(5);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(4));

/// Appends `event` to the log, and returns its index.
pub fn append_event(tx: &mut Transaction, event: &Event) -> Result<u64> {
    let index = tx.range(LOG, ..)?.next_back().transpose()?.map_or(0, |(last, _)| last + 1);
    tx.put(LOG, &index, event).map(|()| index)
}

#[derive(Clone)]
pub struct App {
    pub sim: Sim,
    pub rng: SimRng,
}

impl App {
    pub fn open_engine(&self) -> Result<Engine> {
        let builder =
            self.sim.builder(STORE).checkpoint_bytes(16 << 10).max_unsynced_bytes(4 << 10);
        let builder = builder.inbox(self.make_job_inbox()).inbox(self.make_timed_inbox());
        builder.destination_with(self.make_destination()).open()
    }

    fn make_inbox(&self, name: &str) -> Inbox {
        let inbox = Inbox::new(name).lease(LEASE).max_lease_renewal(LEASE).backoff(BACKOFF);
        inbox.max_concurrent_calls(self.rng.pick(&[1, 3, 100])).retry_timeout(Duration::MAX)
    }

    fn make_job_inbox(&self) -> Inbox {
        let [async_app, batch_app, hook_app] = [(); 3].map(|()| self.clone());
        let batching =
            Batching::new(self.rng.pick(&[2, 8]), self.rng.pick(&[Duration::ZERO, LEASE]));
        self.make_inbox(JOBS)
            .max_attempts(2)
            .on_async(ASYNC_JOB, async move |(), context: AsyncContext| {
                async_app.inject_rejection()?;
                async_app.await_and_log(Event::Applied(vec![context.id().clone()])).await
            })
            .on_batch(BATCH_JOB, batching, move |jobs, batch| {
                batch_app.handle_batch(jobs.len(), batch)
            })
            .on_dead_letter(move |letter, tx| {
                let is_handled = hook_app.rng.one_in(2);
                if is_handled {
                    letter.mark_handled(tx)?;
                }
                hook_app
                    .log(tx, &Event::Compensated { id: letter.message.id().clone(), is_handled })
            })
    }

    fn make_timed_inbox(&self) -> Inbox {
        let [timer_app, debounce_app, tick_app] = [(); 3].map(|()| self.clone());
        self.make_inbox(TIMED)
            .on_async(TIMER, move |(name, nonce), _| {
                timer_app.await_and_log(Event::TimerFired { name, nonce })
            })
            .on_async(DEBOUNCED, move |(key, nonce), _| {
                debounce_app.await_and_log(Event::DebounceRan { key, nonce })
            })
            .on(TICK, move |schedule, context| {
                let tick = context.message().deliver_at().ok_or("a tick has a time")?;
                tick_app.log(context, &Event::Ticked { schedule, tick })
            })
    }

    fn make_destination(&self) -> Destination {
        let (app, hook_app) = (self.clone(), self.clone());
        let transport = Async::new(async move |_| {
            app.sim.sleep(app.pick_delay()).await;
            app.inject_rejection()?;
            app.inject_failure().map(|()| Answer::Accepted)
        });
        let destination = Destination::new(REMOTE).transport(transport).attempt_timeout(LEASE);
        destination.backoff(BACKOFF).on_retired(move |retired, tx| {
            let (id, is_handled) = (retired.message.id().clone(), hook_app.rng.one_in(2));
            if is_handled {
                retired.mark_handled(tx)?;
            }
            match retired.outcome.is_delivered() {
                true => hook_app.log(tx, &Event::Applied(vec![id])),
                false => hook_app.log(tx, &Event::Compensated { id, is_handled }),
            }
        })
    }

    async fn await_and_log(self, event: Event) -> Result<Commit, Failure> {
        self.sim.sleep(self.pick_delay()).await;
        self.inject_failure()?;
        Ok(Commit::new(move |context| self.log(context, &event)))
    }

    fn handle_batch(&self, job_count: usize, batch: &mut BatchContext<'_>) -> Result<(), Failure> {
        let ids: Vec<MessageId> =
            (0..job_count).map(|index| batch.message(index).id().clone()).collect();
        self.log(batch, &Event::Applied(ids))?;
        for index in 0..job_count {
            if let Err(failure) = self.inject_rejection().and_then(|()| self.inject_failure()) {
                batch.fail(index, failure);
            }
        }
        Ok(())
    }

    /// Logs `event`, and may then let other work run, or fail.
    fn log(&self, tx: &mut Transaction, event: &Event) -> Result<(), Failure> {
        append_event(tx, event)?;
        if self.rng.should_fail(20) {
            self.sim.skip(self.rng.gen_duration(2 * LEASE));
            for _ in 0..self.rng.gen_range(1..8) {
                self.sim.step();
            }
        }
        self.inject_failure()
    }

    fn pick_delay(&self) -> Duration {
        self.rng.gen_duration(if self.rng.should_fail(8) { 3 * LEASE } else { LEASE / 4 })
    }

    fn inject_rejection(&self) -> Result<(), Failure> {
        if self.rng.should_fail(10) {
            Err(Reject::new("an injected rejection").into())
        } else {
            Ok(())
        }
    }

    fn inject_failure(&self) -> Result<(), Failure> {
        if self.rng.should_fail(40) {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new("an injected panic"));
        }
        if self.rng.should_fail(10) { Err("an injected failure".into()) } else { Ok(()) }
    }
}

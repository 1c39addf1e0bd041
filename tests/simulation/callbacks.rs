//! The application's callbacks, which fail, panic and kill the process.

use onceward::{
    Answer, Context, DeadReason, Envelope, Failure, InboxMessage, MessageContext, MessageId,
    OutboxMessage, Outcome, Reject, Report, Retirement, SinkAnswer, Table, Transaction, View,
};

use crate::app::{App, SOURCE_PAYLOADS, TIMEOUT, read_job};
use crate::crashes::MAX_POISON_STARTS;
use crate::event_log::{Event, SendOutcome, append_event};
use crate::messages::{
    Callback, HANDLER_JOB, INBOXES, Job, Kind, MAX_SCHEDULE_DELAY, MessageSpec, NEXT, WORK,
};
use crate::resends::{ExitKind, RESEND_HEADER, record_exit};

/// The messages whose handler has rescheduled them, each with its failure count at that time.
const RESCHEDULED: Table<MessageId, u32> = Table::new("rescheduled");

impl App {
    pub fn handle_job(&self, job: &Job, context: &mut Context<'_>) -> Result<(), Failure> {
        let (id, attempt) = (context.id(), context.attempt());
        let earlier_failure_count = context.get(RESCHEDULED, id)?;
        let mut observations = self.oracle.lock();
        observations.check_rate_limit(id, attempt);
        let failure_count = observations.get_failure_count(id);
        observations
            .record_dispatch(context.message(), attempt + earlier_failure_count.unwrap_or(0));
        drop(observations);
        self.kill_if_poison(Callback::Handler, job)?;

        let result = if job.kind == Kind::SelfRescheduling && earlier_failure_count.is_none() {
            self.reschedule_own_message(context, failure_count)
        } else {
            self.finish_job(job, context)
        };
        if result.is_ok() {
            self.interleave_steps();
            if !context.cancellation().is_cancelled() {
                self.oracle.lock().record_success(id);
            }
        }
        result
    }

    fn reschedule_own_message(
        &self,
        context: &mut Context<'_>,
        failure_count: u32,
    ) -> Result<(), Failure> {
        let (id, time) = (context.id(), context.now() + self.rng.gen_duration(MAX_SCHEDULE_DELAY));
        context.put(RESCHEDULED, id, &failure_count)?;
        context.reschedule(WORK, id, time)?;
        self.oracle.lock().coverage.insert("self_reschedule");
        Ok(())
    }

    fn finish_job(&self, job: &Job, context: &mut Context<'_>) -> Result<(), Failure> {
        let message = context.message();
        if job.kind == Kind::Deferred && self.rng.should_fail(2) {
            context.defer();
            return self.apply(message.id(), job, context);
        }
        self.apply(message.id(), job, context)?;
        if job.kind == Kind::SelfCancelling {
            return Ok(self.cancel_message(context, WORK, message)?);
        }
        Ok(record_exit(context, WORK, message, ExitKind::Completed)?)
    }

    pub fn sink_job(
        &self,
        job: &Job,
        context: &mut MessageContext<'_>,
    ) -> Result<SinkAnswer, Failure> {
        self.kill_if_poison(Callback::Sink, job)?;
        self.apply(context.id(), job, context)?;
        Ok(if self.rng.should_fail(10) { SinkAnswer::Backpressured } else { SinkAnswer::Accepted })
    }

    pub fn provide_payload(
        &self,
        send: &InboxMessage,
        view: &View,
    ) -> Result<Option<Envelope>, Failure> {
        let Some(payload) = view.get(SOURCE_PAYLOADS, send.id())? else { return Ok(None) };
        let envelope = Envelope::new(send.id(), payload);
        let job = HANDLER_JOB.decode(&envelope)?;
        self.kill_if_poison(Callback::Source, &job)?;
        Ok(Some(envelope.with_subject(job.kind.get_source_subject())))
    }

    pub fn send_mail(&self, message: &OutboxMessage) -> Result<Report, Failure> {
        let job = HANDLER_JOB.decode(message)?;
        self.kill_if_poison(Callback::Transport, &job)?;
        self.inject_callback_failure(&job)?;
        if self.rng.should_fail(20) {
            let delay = self.rng.gen_duration(2 * TIMEOUT);
            return Ok(Report::declined("an injected rate limit").with_retry_after(delay));
        }
        let mailed = &mut self.oracle.lock().mailed;
        if mailed.contains(message.id()) {
            return Ok(Answer::Duplicate.into());
        }
        mailed.push(message.id().clone());
        Ok(Answer::Accepted.into())
    }

    pub fn record_retirement(
        &self,
        retirement: &Retirement,
        tx: &mut Transaction,
    ) -> Result<(), Failure> {
        let Retirement { message, outcome, .. } = retirement;
        let (id, to) = (message.id().clone(), &*message.receiver);
        if message.header(RESEND_HEADER).is_some() {
            return Ok(());
        }
        if let Some(job) = read_job(tx, message)? {
            self.kill_if_poison(Callback::OnRetired, &job)?;
        }
        if let Outcome::DeadLettered(reason) = outcome {
            let is_justified = self.is_send_reason_justified(tx, to, message, reason, tx.now())?;
            self.oracle.lock().require(is_justified, || {
                let (sent_at, now) = (message.sent_at, tx.now());
                format!("wrong dead letter: {id}, sent to {to} at {sent_at}, is {reason} at {now}")
            });
        }
        let has_arrived = matches!(outcome, Outcome::Delivered { .. } | Outcome::Rejected { .. });
        if has_arrived && to == NEXT {
            self.next_oracle.lock().accepted.insert(id.clone());
        }
        let outcome = match outcome {
            Outcome::Delivered { .. } => SendOutcome::Delivered,
            Outcome::DeadLettered(DeadReason::DestinationRemoved)
                if !self.oracle.lock().failed_retirements.contains(&id) =>
            {
                SendOutcome::Removed
            }
            _ => SendOutcome::DeadLettered,
        };
        let reached_local_inbox = has_arrived && INBOXES.contains(&to);
        append_event(
            tx,
            &self.rng,
            Event::Retired { id: id.clone(), outcome, reached_local_inbox },
        )?;
        if self.rng.should_fail(16) {
            self.oracle.lock().failed_retirements.insert(id);
            return Err("an injected failure".into());
        }
        Ok(())
    }

    /// Kills the process if `job` is poison for `callback`. Returns an error once the process is
    /// dead, because the simulation cannot stop the current step.
    pub fn kill_if_poison(&self, callback: Callback, job: &Job) -> Result<(), Failure> {
        let mut observations = self.oracle.lock();
        if observations.crashes.killer.is_none() {
            if job.kind != Kind::Poison(callback) {
                return Ok(());
            }
            let process_age = observations.timeline.get_period_length();
            let kill_count = observations.crashes.record_kill(&job.id, process_age);
            observations.require(kill_count < MAX_POISON_STARTS, || {
                format!(
                    "crash loop: {} has killed the process {kill_count} times in {callback:?}",
                    job.id
                )
            });
            drop(observations);
            self.machine.kill();
        }
        Err("the process is dead".into())
    }

    /// Runs simulation steps inside a transaction, as other threads would, so that transactions
    /// conflict, span checkpoints and outlive their leases.
    pub fn interleave_steps(&self) {
        if self.rng.should_fail(10) {
            self.sim.skip(self.rng.gen_duration(2 * TIMEOUT));
            for _ in 0..self.rng.gen_range(1..12) {
                self.sim.step();
            }
        }
    }

    /// Stages a message's effects, then may fail, so that the failure has writes to roll back.
    pub fn apply(&self, id: &MessageId, job: &Job, tx: &mut Transaction) -> Result<(), Failure> {
        let is_original =
            job.kind != Kind::ConflictingDuplicate && job.id.key().is_ancestor_of(id.key());
        self.oracle.lock().require(is_original, || format!("wrong content: {id} has {job:?}"));
        append_event(tx, &self.rng, Event::Applied(id.clone()))?;
        if job.kind == Kind::Forwarded {
            let reply = MessageSpec::plain(id.reply()?);
            let cause = self.log_send(tx, reply.id(), None)?;
            tx.send(NEXT, reply.envelope(Some(cause))?)?;
        }
        self.inject_callback_failure(job)
    }

    fn inject_callback_failure(&self, job: &Job) -> Result<(), Failure> {
        if job.kind == Kind::Rejected {
            Err(Reject::new("rejected by the workload").into())
        } else if self.rng.should_fail(30) {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new("an injected panic"))
        } else if job.kind == Kind::Flaky && self.rng.should_fail(2) {
            Err("an injected failure".into())
        } else {
            Ok(())
        }
    }
}

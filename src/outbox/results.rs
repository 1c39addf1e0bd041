//! Committing the results of attempts: a retirement, or a retry.

use std::time::Duration;

use bytes::Bytes;

use super::Report;
use super::dispatcher::Dispatcher;
use super::in_flight::InFlightAttempt;
use super::retry::{RetryDecision, schedule_retry};
use super::transport::AttemptResult;
use crate::error::Result;
use crate::message::{Answer, DeadReason, MessageId, Outcome};
use crate::poison::clear_crash_mark;
use crate::queue::{Entry, ScheduleKey};
use crate::runtime::{Action, Severity};
use crate::transaction::{
    CommitMode, Event, HookResult, Transaction, update_all_dequeued, update_dequeued,
};

/// The most delivered sends that one commit retires, if there is no hook.
const MAX_RETIREMENTS_PER_COMMIT: usize = 32;

/// What to report once an attempt's result is committed.
#[derive(Default)]
struct AttemptErrors {
    send: Option<(Severity, String)>,
    hook: Option<String>,
}

impl AttemptErrors {
    fn of_retirement(send: Option<(Severity, String)>, result: HookResult) -> Self {
        match result {
            HookResult::Done => Self { send, hook: None },
            HookResult::Handled => Self::default(),
            HookResult::Failed(error) => Self { send, hook: Some(error) },
        }
    }
}

impl Dispatcher<'_> {
    /// Ends the attempts that have a result, and then those that have timed out.
    pub(super) fn process_results_and_timeouts(&self) {
        let now = self.services.env.clock.elapsed();
        let (has_hooks, mut delivered) = (self.services.has_hooks(self.entity), Vec::new());
        for (token, result) in self.outbox.results.take_all() {
            match result {
                AttemptResult::Reported(report) if !has_hooks && report.is_plain_delivery() => {
                    // Now, so that the breaker sees the results in their order.
                    let mut state = self.outbox.state.lock();
                    if state.in_flight.get(token).is_some() {
                        state.breaker.record_success();
                    }
                    delivered.push((token, report.reply));
                }
                AttemptResult::Reported(report) => self.end_attempt(token, Some(report), now),
                AttemptResult::NoSource => self.end_attempt(token, None, now),
                AttemptResult::NotStarted => self.undo_attempt(token),
            }
        }
        for batch in delivered.chunks(MAX_RETIREMENTS_PER_COMMIT) {
            self.retire_delivered(batch);
        }
        let mut last_timed_out = None;
        loop {
            let oldest = self.outbox.state.lock().in_flight.oldest();
            let Some((token, _)) = oldest.filter(|&(_, deadline)| deadline <= now) else { break };
            last_timed_out = Some(token);
            // If the transport is stuck, the attempt has not even reached it.
            let mut outgoing = self.outbox.outgoing.lock();
            let is_held_back = outgoing.iter().any(|outgoing| {
                outgoing.attempt.token == token && outgoing.awaits_replication(self.services)
            });
            outgoing.retain(|outgoing| outgoing.attempt.token > token);
            // The receiver is not the cause, so its breaker must not open.
            if is_held_back {
                drop(outgoing);
                self.undo_attempt(token);
                continue;
            }
            let attempt = self.outbox.state.lock().in_flight.remove(token);
            drop(outgoing);
            let error = format!("no answer came within {:?}", self.destination.attempt_timeout);
            if let Some(attempt) = attempt {
                self.finish_attempt(&attempt, Some(Report::failure(error)), now);
            }
        }
        if let Some(token) = last_timed_out {
            self.outbox.results.abort_attempts_through(token);
        }
    }

    /// `batch` holds tokens and replies. They stay in flight until they are retired, so that closing
    /// waits for that.
    fn retire_delivered(&self, batch: &[(u64, Bytes)]) {
        let state = self.outbox.state.lock();
        let find_send = |(token, reply): &(u64, Bytes)| {
            let InFlightAttempt { id, schedule_key, .. } = state.in_flight.get(*token)?;
            Some((id.clone(), *schedule_key, reply.clone()))
        };
        let sends: Vec<_> = batch.iter().filter_map(find_send).collect();
        drop(state);
        let (queue, dequeued) =
            (&self.outbox.queue, sends.iter().map(|(id, key, reply)| (id, *key, reply)));
        let retired = update_all_dequeued(
            self.services,
            queue,
            dequeued,
            if batch.len() > 1 { CommitMode::Deferred } else { CommitMode::Ticket },
            |tx, entry, reply| {
                tx.retire(self.entity, entry, Outcome::Delivered { reply: reply.clone() }).map(drop)
            },
        );
        let mut state = self.outbox.state.lock();
        for (token, _) in batch {
            state.in_flight.remove(*token);
        }
        drop(state);
        self.services.in_flight_limiter.release_permits(sends.len());
        if let Err(error) = retired {
            for (id, ..) in &sends {
                self.back_off_after_error(Some(id), &error);
            }
        }
    }

    /// Returns a send to the queue without counting an attempt.
    fn undo_attempt(&self, token: u64) {
        let attempt = self.outbox.state.lock().in_flight.remove(token);
        if let Some(InFlightAttempt { id, schedule_key, .. }) = attempt {
            if let Err(error) = clear_crash_mark(self.services, &self.outbox.queue, &id) {
                self.back_off_after_error(Some(&id), &error);
            }
            self.outbox.queue.undo_dequeue(schedule_key, &id);
            self.services.in_flight_limiter.release_permits(1);
        }
    }

    fn end_attempt(&self, token: u64, report: Option<Report>, now: Duration) {
        let attempt = self.outbox.state.lock().in_flight.remove(token);
        if let Some(attempt) = attempt {
            self.finish_attempt(&attempt, report, now);
        }
    }

    fn finish_attempt(&self, attempt: &InFlightAttempt, report: Option<Report>, now: Duration) {
        let mut state = self.outbox.state.lock();
        if let Some(report) = &report {
            if let Some(delay) = report.retry_after
                && matches!(RetryDecision::of(report), RetryDecision::Retry(_))
            {
                // Bounded, so that one answer cannot time out the whole backlog.
                let until = now.saturating_add(delay.min(self.retry_timeout / 2));
                state.retry_after = state.retry_after.max(until);
            }
            match (&report.answer, &self.destination.breaker) {
                (Ok(_), _) => state.breaker.record_success(),
                (Err(_), Some(breaker)) => {
                    state.breaker.record_failure(breaker, self.destination.backoff.cap(), now)
                }
                (Err(_), None) => {}
            }
        }
        drop(state);
        self.services.in_flight_limiter.release_permits(1);
        let result =
            self.commit_report(&attempt.id, attempt.schedule_key, |_, _| Ok(report.clone()));
        if let Err(error) = result {
            self.back_off_after_error(Some(&attempt.id), &error);
        }
    }

    /// Commits the report that `get_report` returns for a dequeued send. `None` means that no source
    /// provided the send.
    pub(super) fn commit_report(
        &self,
        id: &MessageId,
        key: ScheduleKey,
        mut get_report: impl FnMut(&mut Transaction, &Entry) -> Result<Option<Report>>,
    ) -> Result<()> {
        let (queue, name) = (&self.outbox.queue, &self.entity.name);
        let errors =
            update_dequeued(self.services, queue, id, key, CommitMode::Ticket, |tx, entry| {
                let edit_count = tx.view.txn.edit_count();
                let report = get_report(tx, entry)?;
                let txn = &tx.view.txn;
                // A sink may have withdrawn the send that it was called with.
                if txn.edit_count() != edit_count
                    && txn.load_if_scheduled(queue, id, key)?.is_none()
                {
                    return Ok(AttemptErrors::default());
                }
                self.stage_report(tx, entry, report)
            })?;
        let (AttemptErrors { send, hook }, reporter) =
            (errors.unwrap_or_default(), &self.services.runtime.errors);
        if let Some((severity, text)) = send {
            reporter.report(severity, name, Action::Send, Some(id), &text);
        }
        if let Some(text) = hook {
            reporter.warn(name, Action::Retire, Some(id), &text);
        }
        Ok(())
    }

    fn stage_report(
        &self,
        tx: &mut Transaction,
        entry: &Entry,
        report: Option<Report>,
    ) -> Result<AttemptErrors> {
        let Some(report) = report else {
            let hook =
                tx.retire(self.entity, entry, Outcome::DeadLettered(DeadReason::NoSource))?;
            let send = Some((Severity::Error, "no source provides it".to_owned()));
            return Ok(AttemptErrors::of_retirement(send, hook));
        };
        if report.pause && self.entity.is_registered() {
            tx.pause_receiver(&self.entity.name)?;
        }
        match RetryDecision::of(&report) {
            RetryDecision::Retire(outcome) => {
                let send =
                    outcome.dead_reason().map(|reason| (Severity::Warning, reason.to_string()));
                let hook = tx.retire_attempted(self.entity, entry, outcome)?;
                Ok(AttemptErrors::of_retirement(send, hook))
            }
            RetryDecision::Retry(error) => {
                let (minimum, random) =
                    (report.retry_after.unwrap_or_default(), self.services.env.random.next());
                tx.count_event(Event::Retried);
                schedule_retry(&mut tx.view.txn, &self.outbox.queue, entry, &error, |failures| {
                    self.destination.backoff.delay_at_least(minimum, failures, random)
                })?;
                let is_misconfigured = report.answer == Ok(Answer::HandlerNotFound);
                let severity = if is_misconfigured { Severity::Error } else { Severity::Warning };
                Ok(AttemptErrors { send: Some((severity, error)), hook: None })
            }
        }
    }
}

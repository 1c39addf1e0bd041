//! Commits stream entries in order, together with the consumer's position.

use async_nats::Subject;
use onceward::{
    Answer, Durability, Engine, Error, InboxMessage, Reject, Result, Timestamp, Transaction,
};

use super::position::{Position, Positions};
use super::{Consumer, RetryDelay};
use crate::error::code;
use crate::wire::StoredMessage;

/// A decoded stream entry.
pub(super) struct Entry {
    pub(super) position: Position,
    subject: Subject,
    message: InboxMessage,
    /// Set if decoding failed. `message` then holds only the parts that could be kept.
    decode_error: Option<Reject>,
}

impl Entry {
    pub(super) fn new(stored: &StoredMessage<'_>, stream_created: Timestamp) -> Result<Self> {
        let StoredMessage { sequence, time, .. } = *stored;
        let position = Position { sequence, time, stream_created: Some(stream_created) };
        let subject = stored.subject.clone();
        Ok(match stored.decode() {
            Ok(message) => Self { position, subject, message, decode_error: None },
            Err(error) => {
                let reject = Reject::new(format!("undecodable: {error}"));
                let decode_error = Some(reject.with_code(code::UNDECODABLE));
                Self { position, subject, message: stored.to_partial_message()?, decode_error }
            }
        })
    }
}

pub(super) struct Ingester<'a> {
    consumer: &'a Consumer,
    pub(super) engine: &'a Engine,
    pub(super) positions: Positions,
}

/// The entries that one transaction staged, and the position after them.
struct StagedBatch {
    entry_count: usize,
    position: Option<Position>,
    /// The inbox's answer to the next entry, if that entry must be retried.
    blocking_answer: Option<Answer>,
}

impl<'a> Ingester<'a> {
    pub(super) async fn open(consumer: &'a Consumer, engine: &'a Engine) -> Result<Self> {
        let load_positions = |tx: &mut Transaction| {
            consumer
                .partition
                .iter()
                .try_for_each(|partition| partition.register_membership(tx))?;
            Positions::load(tx, consumer)
        };
        let mut retry_delay = RetryDelay::default();
        loop {
            match engine.transact_async(load_positions).await {
                // An outage of the replica, or a full disk.
                Err(Error::NotCommitted(cause) | Error::OutcomeUnknown(cause))
                    if engine.health().is_ok() =>
                {
                    tracing::error!(stream = ?consumer.stream, %cause, "cannot load the position; retrying");
                    retry_delay.wait().await;
                }
                result => return Ok(Self { consumer, engine, positions: result? }),
            }
        }
    }

    /// Returns once all `entries` are durable, retrying without limit. Fails only if the engine has
    /// stopped.
    pub(super) async fn commit_entries(&mut self, mut entries: &[Entry]) -> Result<()> {
        let (mut max_batch_len, mut retry_delay) = (entries.len(), RetryDelay::default());
        while !entries.is_empty() {
            let batch = &entries[..max_batch_len.min(entries.len())];
            let (inbox, stream) = (&self.consumer.inbox, &self.consumer.stream);
            match self.engine.transact_async(|tx| self.stage_entries(tx, batch)).await {
                Ok(staged) => {
                    entries = &entries[staged.entry_count..];
                    self.positions.current = staged.position;
                    if staged.entry_count > 0 {
                        retry_delay = RetryDelay::default();
                    }
                    match staged.blocking_answer {
                        None => continue,
                        Some(Answer::Backpressured) => {}
                        Some(answer) => {
                            tracing::error!(?stream, ?inbox, %answer, "not accepted; retrying")
                        }
                    }
                }
                // The cause may be one entry or the size of the batch, so commit them one at a
                // time.
                Err(_) if batch.len() > 1 => {
                    max_batch_len = 1;
                    continue;
                }
                Err(error) => {
                    self.engine.health()?;
                    let error = error.to_string();
                    tracing::error!(?stream, ?inbox, ?error, "commit failed; retrying");
                }
            }
            retry_delay.wait().await;
        }
        Ok(())
    }

    /// Stages `entries` up to the first that must be retried, which preserves their order.
    fn stage_entries(&self, tx: &mut Transaction, entries: &[Entry]) -> Result<StagedBatch> {
        // The broker is acknowledged afterwards, also for a batch that delivers nothing.
        tx.set_durability(Durability::Replicated);
        let mut staged =
            StagedBatch { entry_count: 0, position: self.positions.current, blocking_answer: None };
        for entry in entries {
            if !staged.position.is_some_and(|position| position.covers(entry.position)) {
                if !self.positions.is_covered_by_other_filter(entry.position, &entry.subject) {
                    staged.blocking_answer = self.deliver_entry(tx, entry)?;
                }
                if staged.blocking_answer.is_some() {
                    break;
                }
                staged.position = Some(entry.position);
            }
            staged.entry_count += 1;
        }
        if let Some(position) =
            staged.position.filter(|&position| Some(position) != self.positions.current)
        {
            self.positions.stage_current(tx, position)?;
        }
        Ok(staged)
    }

    /// Delivers `entry` or stores it as a dead letter. Returns the inbox's answer if the entry must
    /// be retried instead.
    fn deliver_entry(&self, tx: &mut Transaction, entry: &Entry) -> Result<Option<Answer>> {
        let (inbox, message) = (&self.consumer.inbox, &entry.message);
        if let Some(decode_error) = &entry.decode_error {
            return tx.add_dead_letter(inbox, message, decode_error.clone()).map(|()| None);
        }
        let reject = match tx.deliver(inbox, message) {
            // The engine has already stored a dead letter if a sink rejected the message.
            Ok(Answer::Accepted | Answer::Duplicate | Answer::DeadLettered(_)) => return Ok(None),
            Ok(answer @ (Answer::Backpressured | Answer::HandlerNotFound)) => {
                return Ok(Some(answer));
            }
            Ok(Answer::Expired) => Reject::new(format!(
                "`sent_at` {} is before the deduplication window: \
                     the message may have been handled",
                message.sent_at
            ))
            .with_code(code::EXPIRED),
            // If the broker's clock agrees with the sender's, the local clock is wrong, and the
            // message is retried.
            Err(error @ Error::SentInFuture { .. })
                if message.sent_at > entry.position.time + self.engine.window() =>
            {
                Reject::new(error.to_string()).with_code(code::SENT_IN_FUTURE)
            }
            Err(error) => return Err(error),
        };
        tx.add_dead_letter(inbox, message, reject).map(|()| None)
    }
}

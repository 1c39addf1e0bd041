//! Deciding whether an inbox accepts a message, and running its sinks.

use std::borrow::Borrow;
use std::sync::Arc;

use super::dedup::{DedupEntry, DedupStatus, put_dedup_record};
pub(crate) use super::dedup::{MaxClockSkew, is_cancelled};
use super::{ConsumerFlags, Inbox, SinkAnswer};
use crate::catalog::MessagingEntity;
use crate::error::{Error, Result};
use crate::message::{Answer, Envelope, InboxMessage, MessageId, Timestamp, limits};
use crate::queue::EntryMetadata;
use crate::store::Durability;
use crate::transaction::{Event, Transaction};
use crate::util::prefetch;

/// The result of admission. `Full` means that the inbox is at its capacity, or is paused and has a
/// sink for the message.
pub(crate) enum Admission {
    Answer(Answer),
    Full,
}

impl Transaction {
    /// Records `id` as accepted by `inbox` without queueing a message: this transaction does the
    /// handling. `inbox` can be any name, and each name has its own set of ids.
    ///
    /// Returns `Accepted` if the id is new, and otherwise the answer that a delivery would get.
    pub fn accept(&mut self, inbox: &str, id: &MessageId, sent_at: Timestamp) -> Result<Answer> {
        limits::check_name("inbox name", inbox)?;
        id.check_size()?;
        let (txn, max_skew) =
            (&mut self.view.txn, MaxClockSkew::Window(self.view.services.options.window));
        let answer = match DedupEntry::check(txn, inbox, id, sent_at, max_skew)? {
            Some(answer) => answer,
            None => put_dedup_record(txn, inbox, id, sent_at, &DedupStatus::Accepted)
                .map(|()| Answer::Accepted)?,
        };
        self.count_event(Event::from_answer(&answer));
        Ok(answer)
    }

    /// Returns `true` if `id` is pending in `inbox` or has a deduplication record there, so that a
    /// delivery of it would be a duplicate. Stages nothing.
    pub fn is_duplicate(&mut self, inbox: &str, id: &MessageId) -> Result<bool> {
        limits::check_name("inbox name", inbox)?;
        id.check_size()?;
        Ok(DedupEntry::load(&mut self.view.txn, inbox, id)?.is_some())
    }

    /// Delivers a message as [`Engine::deliver`](crate::Engine::deliver) does, within this transaction.
    pub fn deliver(&mut self, inbox: &str, message: impl Borrow<InboxMessage>) -> Result<Answer> {
        let message = message.borrow();
        // The answer lets the sender forget the message.
        self.durability.get_or_insert(Durability::Replicated);
        limits::check_name("inbox name", inbox)?;
        message.validate()?;
        let entity = self.services().catalog.find_entity(inbox);
        let max_skew = MaxClockSkew::Window(self.services().options.window);
        let admit =
            |tx: &mut Self| tx.admit(inbox, entity.as_deref(), message, message.sent_at, max_skew);
        let answer = match self.with_savepoint(admit)? {
            Admission::Answer(answer) => answer,
            Admission::Full => Answer::Backpressured,
        };
        self.count_event(Event::from_answer(&answer));
        Ok(answer)
    }

    /// Applies the admission table of `docs/guarantees.md` to an envelope that has been validated.
    pub(crate) fn admit(
        &mut self,
        name: &str,
        entity: Option<&Arc<MessagingEntity>>,
        envelope: &Envelope,
        sent_at: Timestamp,
        max_skew: MaxClockSkew,
    ) -> Result<Admission> {
        prefetch::prefetch_start(&envelope.payload);
        if let Some(answer) =
            DedupEntry::check(&mut self.view.txn, name, &envelope.id, sent_at, max_skew)?
        {
            return Ok(Admission::Answer(answer));
        }
        let Some(entity) = entity.filter(|entity| entity.is_inbox()) else {
            return Ok(Admission::Answer(Answer::HandlerNotFound));
        };
        let mut flags = entity.inbox.consumer_flags();
        if flags.has_sinks {
            // The options may have been replaced since, and one set of them must decide.
            let inbox = entity.inbox.get_options();
            flags = ConsumerFlags::of(inbox.as_deref());
            if entity.is_paused()
                && inbox
                    .as_ref()
                    .is_some_and(|it| it.routes.matches_sink(&envelope.clone().sent_at(sent_at)))
            {
                return Ok(Admission::Full);
            }
            if let Some(inbox) = inbox
                && let Some(answer) =
                    self.admit_to_sink(entity, &inbox, &envelope.clone().sent_at(sent_at))?
            {
                return Ok(Admission::Answer(answer));
            }
        }
        // A passive engine has only the catalog flags, and cannot run a sink.
        let is_consumed_later = self.services().options.is_passive
            && entity.flags().is_some_and(|flags| !flags.has_sinks);
        if !is_consumed_later && !flags.has_consumers {
            return Ok(Admission::Answer(Answer::HandlerNotFound));
        }
        let txn = &mut self.view.txn;
        if !txn.has_capacity(&entity.inbox.queue) {
            return Ok(Admission::Full);
        }
        put_dedup_record(txn, name, &envelope.id, sent_at, &DedupStatus::Accepted)?;
        txn.push(
            &entity.inbox.queue,
            envelope,
            EntryMetadata::new(envelope, sent_at, txn.now, envelope.deliver_at),
        )?;
        Ok(Admission::Answer(Answer::Accepted))
    }

    /// Runs the first sink that matches `message`, and returns its answer.
    fn admit_to_sink(
        &mut self,
        entity: &MessagingEntity,
        inbox: &Inbox,
        message: &InboxMessage,
    ) -> Result<Option<Answer>> {
        let savepoint = self.savepoint();
        // Recorded first, so that a sink which delivers the message again finds a duplicate.
        put_dedup_record(
            &mut self.view.txn,
            &entity.name,
            &message.id,
            message.sent_at,
            &DedupStatus::Accepted,
        )?;
        let answer =
            match self.run_callback("a sink", message, |tx| inbox.routes.run_sink(message, tx))? {
                Ok(answer) => answer,
                Err(failure) => {
                    let reject = failure
                        .as_reject()
                        .ok_or_else(|| Error::callback("a sink", failure.format_message()))?;
                    self.roll_back(savepoint);
                    Some(SinkAnswer::DeadLettered(reject.clone()))
                }
            };
        match &answer {
            Some(SinkAnswer::Accepted) => {}
            Some(SinkAnswer::DeadLettered(reject)) => {
                put_dedup_record(
                    &mut self.view.txn,
                    &entity.name,
                    &message.id,
                    message.sent_at,
                    &DedupStatus::Rejected(reject.clone()),
                )?;
                self.add_dead_letter(&entity.name, message, reject.clone())?;
            }
            Some(SinkAnswer::Duplicate | SinkAnswer::Backpressured) | None => {
                self.roll_back(savepoint)
            }
        }
        Ok(answer.map(Answer::from))
    }
}

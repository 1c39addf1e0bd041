//! Sending an id again to the local inbox that has accepted it.
//!
//! A resend has a new `sent_at`, so only the deduplication record prevents a second run. The
//! workload resends only while that record is guaranteed to exist.

use onceward::{
    Envelope, Error, Filter, InboxMessage, MessageId, Pending, QueueKind, Result, Table, Timestamp,
    Transaction,
};
use serde::{Deserialize, Serialize};

use crate::app::App;
use crate::event_log::read_head;
use crate::messages::{HANDLER_JOB, MessageSpec, WINDOW};

/// Marks a resend, whose retirement is not logged.
pub const RESEND_HEADER: &str = "resend";

/// Keyed by log index, so the most recent are last.
const INBOX_EXITS: Table<u64, InboxExit> = Table::new("inbox-exits");

/// A message that has left its inbox.
#[derive(Serialize, Deserialize)]
struct InboxExit {
    inbox: String,
    id: MessageId,
    sent_at: Timestamp,
    time: Timestamp,
    kind: ExitKind,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitKind {
    Completed,
    Cancelled,
    DeadLettered,
}

/// Makes `message` a candidate for resends, if it was cancelled or was pending for a long time.
pub fn record_exit(
    tx: &mut Transaction,
    inbox: &str,
    message: &InboxMessage,
    kind: ExitKind,
) -> Result<()> {
    let (sent_at, time) = (message.sent_at, tx.now());
    if kind == ExitKind::Completed && time.since(sent_at) < WINDOW / 2 {
        return Ok(());
    }
    let exit = InboxExit { inbox: inbox.to_owned(), id: message.id().clone(), sent_at, time, kind };
    let index = read_head(tx)?.map_or(0, |head| head.index);
    tx.put(INBOX_EXITS, &index, &exit)
}

impl App {
    /// The same content is a duplicate. Other content, or `withdraw`, is an error.
    pub fn resend_pending(&self, tx: &mut Transaction) -> Result<()> {
        let Some((inbox, Pending { message, .. })) = self.pick_accepted(tx)? else { return Ok(()) };
        let id = message.id();
        if tx.find_pending(QueueKind::Outbox, inbox, id)?.is_some() {
            return Ok(());
        }
        let same = Envelope::new(id, message.payload().clone())
            .with_subject(message.subject().unwrap_or_default().to_owned())
            .with_deliver_at(message.deliver_at());
        let later = same.clone().with_deliver_at(message.deliver_at().unwrap_or(tx.now()) + WINDOW);
        match self.rng.gen_range(0..4) {
            0 => self.check_result(id, resend(tx, inbox, same), CallResult::Ok),
            1 => self.check_result(id, resend(tx, inbox, later), CallResult::IdInUse),
            2 => {
                let other = MessageSpec::conflicting_duplicate(id.clone()).envelope(None)?;
                self.check_result(id, resend(tx, inbox, other), CallResult::IdInUse)
            }
            _ => {
                self.check_result(id, tx.withdraw(inbox, id).map(drop), CallResult::AlreadyAccepted)
            }
        }
    }

    pub fn resend_finished(&self, tx: &mut Transaction) -> Result<()> {
        let exit = self.pick_item(tx.range(INBOX_EXITS, ..)?.rev().take(4))?;
        exit.map_or(Ok(()), |(_, exit)| self.resend_after_exit(tx, exit))
    }

    pub fn resend_dead_letter(&self, tx: &mut Transaction) -> Result<()> {
        // A sink's dead letter was never pending, so its record lasts a window from `sent_at`.
        let filter = Filter::all().kind(QueueKind::Inbox).subject(HANDLER_JOB.subject());
        let letter = self.pick_item(tx.dead_letters(filter.since(tx.now() - WINDOW)))?;
        let Some(letter) = letter else { return Ok(()) };
        let exit = InboxExit {
            inbox: letter.key.queue().to_owned(),
            id: letter.message.id().clone(),
            sent_at: letter.message.sent_at,
            time: letter.key.died_at(),
            kind: ExitKind::DeadLettered,
        };
        self.resend_after_exit(tx, exit)
    }

    fn resend_after_exit(&self, tx: &mut Transaction, exit: InboxExit) -> Result<()> {
        let InboxExit { inbox, id, sent_at, time, kind } = exit;
        let floor_limit = self.oracle.lock().timeline.get_floor_limit();
        if time <= floor_limit || tx.find_pending(QueueKind::Outbox, &inbox, &id)?.is_some() {
            return Ok(());
        }
        let result =
            resend(tx, &inbox, MessageSpec::conflicting_duplicate(id.clone()).envelope(None)?);
        let expected =
            if kind == ExitKind::Cancelled { CallResult::IdCancelled } else { CallResult::Ok };
        self.check_result(&id, result, expected)?;
        let is_pending = tx.find_pending(QueueKind::Inbox, &inbox, &id)?.is_some()
            || tx.find_pending(QueueKind::Outbox, &inbox, &id)?.is_some();
        let mut observations = self.oracle.lock();
        observations.require(!is_pending, || {
            format!(
                "accepted twice: {id} left {inbox} at {time}, and was accepted again at {}",
                tx.now()
            )
        });
        if Some(sent_at) <= observations.floor {
            observations.coverage.insert("resend_below_floor");
        }
        Ok(())
    }

    /// Records a violation unless `result` is `expected`. Returns the errors that faults can cause.
    fn check_result(&self, id: &MessageId, result: Result<()>, expected: CallResult) -> Result<()> {
        let actual = match result {
            Ok(()) => CallResult::Ok,
            Err(Error::IdInUse { .. }) => CallResult::IdInUse,
            Err(Error::IdCancelled { .. }) => CallResult::IdCancelled,
            Err(Error::AlreadyAccepted { .. }) => CallResult::AlreadyAccepted,
            Err(error) => return Err(error),
        };
        let mut observations = self.oracle.lock();
        observations.require(actual == expected, || {
            format!("wrong result: {actual:?} for the accepted id {id}, expected {expected:?}")
        });
        observations.coverage.extend(match actual {
            CallResult::Ok => None,
            CallResult::IdInUse => Some("id_in_use"),
            CallResult::IdCancelled => Some("id_cancelled"),
            CallResult::AlreadyAccepted => Some("already_accepted"),
        });
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CallResult {
    Ok,
    IdInUse,
    IdCancelled,
    AlreadyAccepted,
}

fn resend(tx: &mut Transaction, inbox: &str, envelope: Envelope) -> Result<()> {
    tx.send(inbox, envelope.with_header(RESEND_HEADER, "true"))
}

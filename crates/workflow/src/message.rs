//! The inboxes that drive runs, and their messages.

use onceward::{Answer, Envelope, MessageId, Timestamp, Transaction};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::history::{Completion, Event};
use crate::value::{StoredTime, encode_record};

/// The prefix of every inbox and table name of this crate.
pub(crate) const NAME_PREFIX: &str = "onceward-workflow/";
/// Each [`RunMessage`], with one ordering key for each run.
pub(crate) const RUNS_INBOX: &str = "onceward-workflow/runs";
/// A sink that handles a [`RunMessage`] in the transaction of its sender.
pub(crate) const INLINE_INBOX: &str = "onceward-workflow/inline";
pub(crate) const BLOCKING_STEPS_INBOX: &str = "onceward-workflow/blocking-steps";
pub(crate) const ASYNC_STEPS_INBOX: &str = "onceward-workflow/async-steps";
/// The timers of retention, and other work that runs no workflow code.
pub(crate) const MAINTENANCE_INBOX: &str = "onceward-workflow/maintenance";

/// A random number that distinguishes a run from earlier ones with its id.
pub(crate) type RunToken = u64;
/// A random number for one execution of the transaction that advances a run.
pub(crate) type ActivationId = u64;

/// Identifies one run, even after its id is used again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RunAddress {
    pub(crate) id: MessageId,
    pub(crate) token: RunToken,
}

/// Identifies one step of one run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StepAddress {
    pub(crate) run: RunAddress,
    pub(crate) step: u64,
}

/// The payload of a message in [`RUNS_INBOX`] or [`INLINE_INBOX`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RunMessage {
    pub(crate) run: RunAddress,
    pub(crate) input: RunInput,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RunInput {
    /// The run's record has changed, or its history has events that it has not processed.
    Wake,
    /// The backoff after a failed transactional step has elapsed.
    Retry,
    /// An event to append to the history.
    Event(Event),
    /// An attempt has ended without a result.
    AttemptEnded(EndedAttempt),
}

/// How far the attempts of an external step have got.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct AttemptProgress {
    pub(crate) failure_count: u32,
    pub(crate) first_failed_at: Option<StoredTime>,
}

/// The payload of a message in [`BLOCKING_STEPS_INBOX`] or [`ASYNC_STEPS_INBOX`].
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AttemptRequest {
    pub(crate) address: StepAddress,
    pub(crate) progress: AttemptProgress,
    /// The activation that created the step, if it also made this request.
    pub(crate) activation: ActivationId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EndedAttempt {
    pub(crate) step: u64,
    /// It does not count this attempt.
    pub(crate) progress: AttemptProgress,
    /// `None` if the attempt did not start, because replay did not reach the step's closure.
    pub(crate) error: Option<String>,
}

impl RunAddress {
    /// Returns the id from which those of all its messages and timers descend. It omits the run's id,
    /// which can descend from an id of another run.
    pub(crate) fn make_prefix(&self) -> Result<MessageId> {
        Ok(MessageId::new(format!("run:{:016x}", self.token))?)
    }

    /// Returns the id from which those that it gives to the application descend.
    pub(crate) fn make_unique_run_id(&self) -> Result<MessageId> {
        Ok(self.id.child(self.make_prefix()?.as_str())?)
    }

    pub(crate) fn to_step(&self, step: u64) -> StepAddress {
        StepAddress { run: self.clone(), step }
    }

    pub(crate) fn make_envelope(&self, id: MessageId, input: RunInput) -> Result<Envelope> {
        let envelope = make_envelope(id, &RunMessage { run: self.clone(), input })?;
        Ok(envelope.with_ordering_key(format!("{:016x}", self.token)))
    }

    /// Queues `input` behind the run's earlier messages.
    pub(crate) fn send(&self, tx: &mut Transaction, input: RunInput) -> Result<()> {
        let id = make_unique_id(tx, &self.make_prefix()?)?;
        enqueue(tx, RUNS_INBOX, self.make_envelope(id, input)?)
    }

    /// Removes all its pending messages, timers and attempts.
    pub(crate) fn cancel_messages(&self, tx: &mut Transaction) -> Result<()> {
        let prefix = self.make_prefix()?;
        tx.cancel_prefix(RUNS_INBOX, &prefix)?;
        cancel_attempts(tx, &prefix)
    }
}

impl StepAddress {
    /// Returns the token of the child that this step starts.
    pub(crate) fn derive_token(&self) -> RunToken {
        xxhash_rust::xxh3::xxh3_64_with_seed(&self.step.to_le_bytes(), self.run.token)
    }

    pub(crate) fn make_idempotency_key(&self) -> Result<MessageId> {
        Ok(self.run.make_unique_run_id()?.child(self.step.to_string())?)
    }

    /// Returns the name of the step's timer, which is also the prefix of its attempts.
    pub(crate) fn make_key(&self) -> Result<MessageId> {
        Ok(self.run.make_prefix()?.child(self.step.to_string())?)
    }

    pub(crate) fn make_end_input(&self, completion: Completion) -> RunInput {
        RunInput::Event(Event::StepEnded { step: self.step, completion })
    }

    pub(crate) fn send_completion(
        &self,
        tx: &mut Transaction,
        completion: Completion,
    ) -> Result<()> {
        self.run.send(tx, self.make_end_input(completion))
    }

    pub(crate) fn set_timer(&self, tx: &mut Transaction, time: Timestamp) -> Result<()> {
        let input = self.make_end_input(Completion::Elapsed);
        Ok(tx.set_timer(RUNS_INBOX, self.run.make_envelope(self.make_key()?, input)?, time)?)
    }
}

impl AttemptRequest {
    /// Queues the attempt in `inbox`, for `time` or else for now.
    pub(crate) fn send(
        &self,
        tx: &mut Transaction,
        inbox: &str,
        time: Option<Timestamp>,
    ) -> Result<()> {
        let id = make_unique_id(tx, &self.address.make_key()?)?;
        enqueue(tx, inbox, make_envelope(id, self)?.with_deliver_at(time))
    }
}

/// Removes the attempts whose ids descend from `prefix`, and cancels those in progress.
pub(crate) fn cancel_attempts(tx: &mut Transaction, prefix: &MessageId) -> Result<()> {
    tx.cancel_prefix(BLOCKING_STEPS_INBOX, prefix)?;
    match tx.cancel_prefix(ASYNC_STEPS_INBOX, prefix) {
        // Only an engine with a spawner adds that inbox.
        Ok(_) | Err(onceward::Error::NotFound { .. }) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

pub(crate) fn make_envelope<T: Serialize + DeserializeOwned>(
    id: MessageId,
    payload: &T,
) -> Result<Envelope> {
    Ok(Envelope::new(id, encode_record(payload)?))
}

pub(crate) fn make_unique_id(tx: &Transaction, parent: &MessageId) -> Result<MessageId> {
    Ok(parent.child(format!("{:016x}", tx.generate_random()))?)
}

/// Prefers a delivery, because on a passive engine a send waits in the outbox, under a retry timeout.
fn enqueue(tx: &mut Transaction, inbox: &str, envelope: Envelope) -> Result<()> {
    let message = envelope.sent_at(tx.now());
    if tx.deliver(inbox, &message)? == Answer::Accepted {
        return Ok(());
    }
    tx.send(inbox, &message.envelope).map_err(map_missing_inbox)
}

pub(crate) fn map_missing_inbox(error: onceward::Error) -> Error {
    match error {
        onceward::Error::NotFound { .. } => Error::NotInstalled,
        error => error.into(),
    }
}

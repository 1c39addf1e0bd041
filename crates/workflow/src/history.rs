//! The events of a run's history.

use std::fmt;

use onceward::{Failure, MessageId, Reject, Timestamp};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, truncate_reason};
use crate::value::Value;

/// What a step does. Replay compares it, together with the step's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StepKind {
    /// A transactional step.
    Transaction,
    /// An external step, blocking or async.
    External,
    /// A send. Its name is the receiver.
    Send,
    /// A sleep.
    Sleep,
    /// A wait for a signal, with or without a timeout. Its name is the signal's.
    Signal,
    /// A child run. Its name is the child's workflow.
    Child,
    /// A reading of the clock.
    Time,
    /// A random number.
    Random,
    /// The marker of a code change.
    Marker,
}

impl StepKind {
    /// Returns the kind as one lower-case word.
    pub fn name(self) -> &'static str {
        match self {
            Self::Transaction => "transaction",
            Self::External => "external",
            Self::Send => "send",
            Self::Sleep => "sleep",
            Self::Signal => "signal",
            Self::Child => "child",
            Self::Time => "time",
            Self::Random => "random",
            Self::Marker => "marker",
        }
    }

    /// Returns `true` if the step's result comes later than its start, so that it is a wait.
    pub(crate) fn is_wait(self) -> bool {
        !matches!(self, Self::Transaction | Self::Time | Self::Random | Self::Marker)
    }
}

/// The kind and the name of a step. It displays as `transaction "reserve"`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StepLabel {
    /// What the step does.
    pub kind: StepKind,
    /// Its name, which is empty for a sleep, a time and a random number.
    pub name: String,
}

impl fmt::Display for StepLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.name())?;
        if self.name.is_empty() { Ok(()) } else { write!(f, " {:?}", self.name) }
    }
}

/// How a step or a run ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Completion {
    /// It returned this value.
    Returned(Value),
    /// The time of a sleep, or the timeout of a wait for a signal, has elapsed.
    Elapsed,
    /// A step was rejected, or a run returned an error.
    Failed {
        /// The error's text.
        reason: String,
        /// The code of the rejection, or 0.
        code: u32,
    },
    /// An external step or a send is no longer retried, for this reason.
    Unconfirmed(String),
    /// A run ended by its cancellation.
    Cancelled,
    /// A run was terminated, for this reason.
    Terminated(String),
}

impl Completion {
    pub(crate) fn from_reject(reject: &Reject) -> Self {
        Self::Failed { reason: reject.reason().to_owned(), code: reject.code() }
    }

    /// Returns the completion for a step's `failure` if that is permanent, and otherwise its text.
    pub(crate) fn from_step_failure(failure: Failure) -> Result<Self, String> {
        let text = truncate_reason(failure.to_string());
        failure.into_inner().downcast_ref().map(Self::from_reject).ok_or(text)
    }

    /// Returns the completion of a run whose function has returned `failure`.
    pub(crate) fn from_run_failure(failure: Failure) -> Self {
        let (reason, error) = (truncate_reason(failure.to_string()), failure.into_inner());
        let reject = match error.downcast_ref() {
            Some(Error::Cancelled) => return Self::Cancelled,
            Some(Error::Rejected { reject, .. } | Error::RunFailed { reject, .. }) => Some(reject),
            _ => error.downcast_ref(),
        };
        Self::Failed { reason, code: reject.map_or(0, Reject::code) }
    }

    /// Returns the output of the run `id`, or its failure as an error.
    pub(crate) fn into_run_output(self, id: &MessageId) -> Result<Value> {
        let id = id.clone();
        match self {
            Self::Returned(output) => Ok(output),
            Self::Failed { reason, code } => {
                Err(Error::RunFailed { id, reject: Reject::new(reason).with_code(code) })
            }
            Self::Cancelled => Err(Error::RunCancelled(id)),
            Self::Terminated(reason) => Err(Error::RunTerminated { id, reason }),
            Self::Elapsed | Self::Unconfirmed(_) => {
                Err(onceward::Error::Malformed(format!("run {id:?} ended as {self:?}")).into())
            }
        }
    }

    fn get_size(&self) -> usize {
        match self {
            Self::Returned(value) => value.as_bytes().len(),
            Self::Failed { reason, .. } | Self::Unconfirmed(reason) | Self::Terminated(reason) => {
                reason.len()
            }
            Self::Elapsed | Self::Cancelled => 0,
        }
    }
}

/// One event of a run's history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// The run has started, or continued as new. It is always the first event.
    Started {
        /// The workflow's input.
        input: Value,
    },
    /// The workflow has created a step.
    StepStarted {
        /// The step's number. Numbers start at 0, and go on through continue-as-new.
        step: u64,
        /// Its kind and name.
        label: StepLabel,
        /// The id of a child run or a send, or the time at which a sleep or a timeout ends.
        detail: Option<String>,
        /// Its result, unless that is in a later `StepEnded`. A signal's is in `SignalReceived`.
        completion: Option<Completion>,
    },
    /// A step has ended.
    StepEnded {
        /// The step's number.
        step: u64,
        /// Its result.
        completion: Completion,
    },
    /// A signal has arrived.
    SignalReceived {
        /// The signal's name.
        name: String,
        /// Its value.
        value: Value,
    },
    /// A signal did not decode as the type that the workflow awaited, and is skipped.
    SignalDiscarded {
        /// The index of its `SignalReceived` event.
        index: u32,
        /// The codec's error.
        reason: String,
    },
    /// The run's cancellation has arrived.
    CancelRequested,
}

impl Event {
    /// Returns the bytes that count towards `max_history_bytes`.
    pub(crate) fn get_size(&self) -> usize {
        const FIXED_SIZE: usize = 64;
        FIXED_SIZE
            + match self {
                Self::Started { input } => input.as_bytes().len(),
                Self::StepStarted { label, detail, completion, .. } => {
                    label.name.len()
                        + detail.as_ref().map_or(0, String::len)
                        + completion.as_ref().map_or(0, Completion::get_size)
                }
                Self::StepEnded { completion, .. } => completion.get_size(),
                Self::SignalReceived { name, value } => name.len() + value.as_bytes().len(),
                Self::SignalDiscarded { reason, .. } => reason.len(),
                Self::CancelRequested => 0,
            }
    }
}

/// An event with its position and time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HistoryEntry {
    /// Its position in the history, from 0.
    pub index: u32,
    /// When it was recorded.
    pub time: Timestamp,
    /// The event.
    pub event: Event,
}

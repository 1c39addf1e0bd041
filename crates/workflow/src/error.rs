//! The error of a step, and of a call that starts, awaits or controls a run.

use onceward::{MessageId, Reject};

/// The result of a step or a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The reason that a step or a call failed. A call that fails has staged nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This run was [cancelled](crate::cancel_run) while it waited for the step. Later steps work,
    /// so compensate, and then return this error.
    #[error("the run is cancelled")]
    Cancelled,

    /// The step failed with a [`Reject`], or the receiver of a send rejected it.
    #[error("step {step:?} was rejected: {reject}")]
    Rejected {
        /// The step's name, or the receiver of a send.
        step: String,
        /// The reason and the code.
        reject: Reject,
    },

    /// An external step or a send is no longer retried. **It may have taken effect.**
    #[error("step {step:?} is unconfirmed, and may have taken effect: {reason}")]
    Unconfirmed {
        /// The step's name, or the receiver of a send.
        step: String,
        /// Why it is no longer retried.
        reason: String,
    },

    /// A step was created in another step's closure, or in another thread or task.
    #[error("step {0:?} was created outside its workflow function, or inside another step")]
    OutsideWorkflow(String),

    /// The awaited run returned an error.
    #[error("run {id:?} failed: {reject}")]
    RunFailed {
        /// The run's id.
        id: MessageId,
        /// The error's text, and its code if it was a rejection.
        reject: Reject,
    },

    /// The awaited run ended by its cancellation.
    #[error("run {0:?} was cancelled")]
    RunCancelled(MessageId),

    /// The awaited run was [terminated](crate::terminate_run).
    #[error("run {id:?} was terminated: {reason}")]
    RunTerminated {
        /// The run's id.
        id: MessageId,
        /// The reason that was given.
        reason: String,
    },

    /// No run has this id. It was never started, or its retention time has elapsed.
    #[error("there is no run with the id {0:?}")]
    RunNotFound(MessageId),

    /// The call does not apply to a run with this status.
    #[error("cannot {action} run {id:?}, because it is {status}")]
    WrongStatus {
        /// The operation that failed.
        action: &'static str,
        /// The run's id.
        id: MessageId,
        /// The name of its [status](crate::RunStatus).
        status: &'static str,
    },

    /// The id belongs to a run of another workflow. Use another id.
    #[error("run {id:?} belongs to the workflow {stored:?}, expected {requested:?}")]
    WrongWorkflow {
        /// The run's id.
        id: MessageId,
        /// The workflow of the run.
        stored: Box<str>,
        /// The workflow of the call.
        requested: &'static str,
    },

    /// The run accepts no signal, because its history is at its limit.
    #[error("the history of run {0:?} is at `max_history_events` or `max_history_bytes`")]
    HistoryFull(MessageId),

    /// The store has never been opened with [`Workflows::install`](crate::Workflows::install).
    #[error("the store has no workflows: open it with `Workflows::install` first")]
    NotInstalled,

    /// The engine failed, a value cannot be encoded or decoded, or a limit is exceeded.
    #[error(transparent)]
    Engine(#[from] onceward::Error),
}

/// Fails with the engine's own error if `size` bytes exceed `limit`.
pub(crate) fn check_size(field: &'static str, size: usize, limit: usize) -> Result<()> {
    if size <= limit {
        Ok(())
    } else {
        Err(onceward::Error::TooLarge { field, size, limit }.into())
    }
}

pub(crate) fn check_name(field: &'static str, name: &str) -> Result<()> {
    if name.is_empty() {
        return Err(onceward::Error::Empty(field).into());
    }
    check_size(field, name.len(), onceward::limits::NAME)
}

/// Calls application code, and returns the message of a panic as the error.
pub(crate) fn catch_panic<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        format!("panicked: {}", text.unwrap_or("the payload is not text"))
    })
}

/// Limits text that is stored as a reason to the engine's `limits::REASON`.
pub(crate) fn truncate_reason(reason: impl Into<String>) -> String {
    let mut reason = reason.into();
    reason.truncate(reason.floor_char_boundary(onceward::limits::REASON));
    reason
}

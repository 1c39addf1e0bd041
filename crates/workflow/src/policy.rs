//! An external step: its closure, its retry policy, and the argument of each attempt.

use std::sync::Arc;
use std::time::Duration;

use onceward::{Backoff, BoxFuture, Cancellation, MessageId};

use crate::history::Completion;
use crate::message::{ASYNC_STEPS_INBOX, BLOCKING_STEPS_INBOX};

/// The timeout and the retries of an external step. See [`Context::with_policy`](crate::Context::with_policy).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct RetryPolicy {
    pub(crate) attempt_timeout: Duration,
    pub(crate) backoff: Backoff,
    retry_timeout: Duration,
    max_attempts: Option<u32>,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            attempt_timeout: Duration::from_secs(60),
            backoff: Backoff::default(),
            retry_timeout: Duration::from_hours(6),
            max_attempts: None,
        }
    }
}

impl RetryPolicy {
    /// How long one attempt may take. The default is 60 seconds. Its future is then dropped, or the
    /// result of its blocking call is ignored.
    pub fn attempt_timeout(self, attempt_timeout: Duration) -> Self {
        Self { attempt_timeout, ..self }
    }

    /// The delays between attempts. The default is 1 second, doubling to 64.
    pub fn backoff(self, backoff: Backoff) -> Self {
        Self { backoff, ..self }
    }

    /// How long the step is retried after its first failure. The default is 6 hours.
    pub fn retry_timeout(self, retry_timeout: Duration) -> Self {
        Self { retry_timeout, ..self }
    }

    /// The maximum number of failed attempts, by default unlimited. An attempt that a crash or a
    /// close interrupts does not count, so even 1 does not mean at most once.
    pub fn max_attempts(self, attempts: u32) -> Self {
        Self { max_attempts: Some(attempts), ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), &'static str> {
        if self.attempt_timeout.is_zero() || self.max_attempts == Some(0) {
            return Err("`attempt_timeout` and `max_attempts` must not be zero");
        }
        if self.backoff.first().is_zero() || self.backoff.first() > self.backoff.cap() {
            return Err("`backoff` must start above zero, and at most at its cap");
        }
        Ok(())
    }

    pub(crate) fn is_exhausted(&self, failure_count: u32, since_first_failure: Duration) -> bool {
        since_first_failure >= self.retry_timeout
            || self.max_attempts.is_some_and(|limit| failure_count >= limit)
    }
}

/// One attempt of an external step.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub(crate) idempotency_key: MessageId,
    pub(crate) number: u32,
    pub(crate) cancellation: Cancellation,
}

impl Attempt {
    /// A key that is the same for every attempt of this step, and differs for every other step and
    /// run. Pass it to the external service.
    pub fn idempotency_key(&self) -> &MessageId {
        &self.idempotency_key
    }

    /// The attempt number, from 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Fires when the attempt times out, the step is dropped, the run is terminated or the engine
    /// closes. Long work should watch it.
    pub fn cancellation(&self) -> &Cancellation {
        &self.cancellation
    }
}

/// The end of the step, or the text of an error that is retried.
pub(crate) type AttemptResult = Result<Completion, String>;

#[derive(Clone)]
pub(crate) enum StepClosure {
    Blocking(Arc<dyn Fn(Attempt) -> AttemptResult + Send + Sync>),
    Async(Arc<dyn Fn(Attempt) -> BoxFuture<AttemptResult> + Send + Sync>),
}

#[derive(Clone)]
pub(crate) struct ExternalStep {
    pub(crate) closure: StepClosure,
    pub(crate) policy: RetryPolicy,
}

impl ExternalStep {
    pub(crate) fn get_inbox(&self) -> &'static str {
        match self.closure {
            StepClosure::Blocking(_) => BLOCKING_STEPS_INBOX,
            StepClosure::Async(_) => ASYNC_STEPS_INBOX,
        }
    }
}

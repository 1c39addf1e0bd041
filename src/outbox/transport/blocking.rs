//! A transport that calls a blocking function.

use std::fmt;
use std::sync::Arc;

use super::{Attempt, Report, Transport};
use crate::message::{Failure, OutboxMessage};
use crate::outbox::running_calls::RunningCalls;

/// Calls that have timed out still hold their threads. This many may, or as many as the
/// concurrency if that is more.
const MIN_STUCK_CALL_LIMIT: usize = 8;

type Call = dyn Fn(&OutboxMessage) -> Result<Report, Failure> + Send + Sync;

/// A [`Transport`] that calls a blocking function for each attempt, on the engine's own threads.
///
/// ```
/// use onceward::{Answer, Blocking};
///
/// let mail = Blocking::new(|message| {
///     println!("mailing {}", message.id());
///     Ok(Answer::Accepted)
/// });
/// ```
#[must_use]
pub struct Blocking {
    call: Arc<Call>,
    concurrency: usize,
    running: RunningCalls,
}

impl Blocking {
    /// `call` returns an [`Answer`](crate::Answer) or a [`Report`]. An error or a panic is a failed
    /// attempt, unless the error is a [`Reject`](crate::Reject).
    pub fn new<R: Into<Report>>(
        call: impl Fn(&OutboxMessage) -> Result<R, Failure> + Send + Sync + 'static,
    ) -> Self {
        Self {
            call: Arc::new(move |message| call(message).map(R::into)),
            concurrency: 8,
            running: RunningCalls::default(),
        }
    }

    /// The maximum number of concurrent calls for one destination. The default is 8.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }
}

impl Transport for Blocking {
    fn send(&self, attempts: Vec<Attempt>) {
        let limit = self.concurrency.saturating_add(self.concurrency.max(MIN_STUCK_CALL_LIMIT));
        for attempt in attempts {
            let running = match self.running.register(&attempt, limit) {
                Ok(running) => running,
                Err(error) => {
                    attempt.report(Report::failure(error));
                    continue;
                }
            };
            let call = self.call.clone();
            attempt.run_blocking(move |attempt| {
                let _running = running;
                Report::from_call(Failure::catch(|| call(attempt)))
            });
        }
    }

    fn max_in_flight(&self) -> Option<usize> {
        Some(self.concurrency)
    }
}

impl fmt::Debug for Blocking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Blocking").field("concurrency", &self.concurrency).finish_non_exhaustive()
    }
}

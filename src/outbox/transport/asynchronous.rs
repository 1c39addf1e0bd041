//! A transport that awaits an async function.

use std::fmt;
use std::sync::Arc;

use super::{Attempt, Report, Transport};
use crate::message::{Failure, OutboxMessage};
use crate::runtime::BoxFuture;

type Call = dyn Fn(OutboxMessage) -> BoxFuture<Result<Report, Failure>> + Send + Sync;

/// A [`Transport`] that awaits an async function for each attempt, on the engine's
/// [spawner](crate::Builder::spawner).
///
/// The destination's `max_in_flight` limits the concurrent calls. A call's future is dropped when
/// its attempt times out, or the engine closes.
///
/// ```
/// use onceward::{Answer, Async};
///
/// let mail = Async::new(async |message| {
///     println!("mailing {}", message.id());
///     Ok(Answer::Accepted)
/// });
/// ```
#[must_use]
pub struct Async(Arc<Call>);

impl Async {
    /// `call` is cloned for each attempt, and returns an [`Answer`](crate::Answer) or a [`Report`].
    /// An error or a panic is a failed attempt, unless the error is a [`Reject`](crate::Reject).
    pub fn new<F, R>(call: impl FnOnce(OutboxMessage) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<R, Failure>> + Send + 'static,
        R: Into<Report>,
    {
        Self(Arc::new(move |message| {
            let call = call.clone();
            Box::pin(async move { call(message).await.map(R::into) })
        }))
    }
}

impl Transport for Async {
    fn send(&self, attempts: Vec<Attempt>) {
        for attempt in attempts {
            let call = self.0(attempt.message.clone());
            attempt.run_async(call);
        }
    }

    fn needs_spawner(&self) -> bool {
        true
    }
}

impl fmt::Debug for Async {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Async").finish_non_exhaustive()
    }
}

//! Running the application's futures on the application's async runtime.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use super::Pool;
use crate::error::{Result, catch_panic, require_option};
use crate::message::Failure;

/// A future that a [`Spawn`] runs to completion.
pub type BoxFuture<T = ()> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Starts tasks on an async runtime, for async handlers and [`Async`](crate::Async) transports.
///
/// Any closure that takes a [`BoxFuture`] implements it:
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let runtime = tokio::runtime::Handle::current();
/// let builder = onceward::Engine::builder("shop").spawner(move |task| runtime.spawn(task));
/// # }
/// ```
pub trait Spawn: Send + Sync + 'static {
    /// Starts `task` without blocking or polling it. It is called from any thread, including the
    /// engine's own, so it must not depend on a thread-local runtime as `tokio::spawn` does.
    fn spawn(&self, task: BoxFuture);
}

/// The closure's result is dropped, which must not cancel the task.
impl<F: Fn(BoxFuture) -> R + Send + Sync + 'static, R> Spawn for F {
    fn spawn(&self, task: BoxFuture) {
        drop(self(task));
    }
}

/// Where an engine runs futures.
#[derive(Clone, Default)]
pub(crate) enum Spawner {
    #[default]
    Missing,
    Application(Arc<dyn Spawn>),
    /// Each poll is a job of the engine's pool, so the test kit decides when it runs.
    #[cfg(feature = "testing")]
    Pool,
}

impl Spawner {
    /// Fails if `owner`, an inbox or a destination, `is_async` and there is no spawner.
    pub(crate) fn check_present(&self, owner: &str, is_async: bool) -> Result<()> {
        require_option(!(is_async && matches!(self, Self::Missing)), || {
            format!("{owner:?} has an async callback, so the builder needs a `spawner`")
        })
    }

    /// If `task` cannot be started it is dropped, which its own state must detect.
    #[cfg_attr(not(feature = "testing"), expect(unused_variables))]
    pub(crate) fn spawn(&self, pool: &Arc<Pool>, task: BoxFuture) {
        match self {
            Self::Missing => tracing::error!("an async callback needs `Builder::spawner`"),
            Self::Application(spawner) => {
                if let Err(panic) = catch_panic(|| spawner.spawn(task)) {
                    tracing::error!(?panic, "the spawner panicked");
                }
            }
            #[cfg(feature = "testing")]
            Self::Pool => {
                let pool = pool.clone();
                let schedule = move |poll: async_task::Runnable| {
                    if pool.is_stopped() {
                        // A waker may be called under a lock that dropping its future would take.
                        return std::mem::forget(poll);
                    }
                    pool.spawn(Box::new(|| _ = poll.run()));
                };
                let (first_poll, handle) = async_task::spawn(task, schedule);
                handle.detach();
                first_poll.schedule();
            }
        }
    }
}

/// Awaits the application's `callback`, and converts a panic to a failure. If `abort` completes
/// first, drops `callback` and returns `None`. `abort` is polled only once `callback` is pending.
pub(crate) async fn await_callback<T>(
    mut callback: BoxFuture<Result<T, Failure>>,
    abort: impl Future<Output = ()>,
) -> Option<Result<T, Failure>> {
    let mut abort = pin!(abort);
    poll_fn(|context| match Failure::catch(|| Ok(callback.as_mut().poll(context))) {
        Ok(Poll::Pending) => abort.as_mut().poll(context).map(|()| None),
        Ok(Poll::Ready(result)) => Poll::Ready(Some(result)),
        Err(panic) => Poll::Ready(Some(Err(panic))),
    })
    .await
}

/// Lets the runtime's other tasks run.
pub(crate) async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

//! The parts that an engine's transactions and background tasks share.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use parking_lot::RwLock;

use crate::catalog::{Catalog, MessagingEntity};
use crate::env::Env;
use crate::message::{Envelope, Failure, OutboxMessage};
use crate::outbox::{InFlightLimiter, RetirementHook};
use crate::poison::PoisonDetector;
use crate::runtime::{Runtime, Task};
use crate::store::{Store, StoreOptions};
use crate::table::{IndexRegistry, TypeChecker};
use crate::transaction::{EventCounts, View, Watchers};

/// The engine-wide options that [`Builder`](crate::Builder) sets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub(crate) window: Duration,
    pub(crate) sizes: StoreOptions,
    pub(crate) max_in_flight: usize,
    pub(crate) close_timeout: Duration,
    pub(crate) max_dead_letter_age: Option<Duration>,
    pub(crate) max_dead_letters: Option<u64>,
    /// A passive engine runs no background work and no callback.
    pub(crate) is_passive: bool,
}

type Source = dyn Fn(&OutboxMessage, &View) -> Result<Option<Envelope>, Failure> + Send + Sync;

/// The application's callbacks that apply to every outbox.
#[derive(Default)]
pub(crate) struct OutboxCallbacks {
    pub(crate) on_retired: Vec<RetirementHook>,
    pub(crate) sources: Vec<Box<Source>>,
}

/// Holding this does not keep the engine open.
pub(crate) struct Services {
    pub(crate) env: Env,
    pub(crate) options: Options,
    pub(crate) store: Arc<Store>,
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) catalog: Catalog,
    pub(crate) key_types: TypeChecker,
    pub(crate) indexes: IndexRegistry,
    pub(crate) watchers: Watchers,
    pub(crate) poison: PoisonDetector,
    pub(crate) in_flight_limiter: CachePadded<InFlightLimiter>,
    pub(crate) events: CachePadded<EventCounts>,
    /// Emptied on closing, since a callback may hold a handle to the engine.
    pub(crate) callbacks: CachePadded<RwLock<Arc<OutboxCallbacks>>>,
    /// Discards dead letters. Set only if the options limit their age or count.
    pub(crate) dead_letter_expiry: OnceLock<Arc<Task>>,
    /// Plans ticks again after a clock jump. Set only if the store has had a schedule.
    #[cfg(feature = "schedules")]
    pub(crate) schedule_planner: OnceLock<Arc<Task>>,
}

impl Services {
    pub(crate) fn get_callbacks(&self) -> Arc<OutboxCallbacks> {
        self.callbacks.read().clone()
    }

    /// Returns `true` if retiring a send to `receiver` runs an `on_retired` hook.
    pub(crate) fn has_hooks(&self, receiver: &MessagingEntity) -> bool {
        receiver.has_retirement_hooks() || !self.callbacks.read().on_retired.is_empty()
    }

    /// Returns a task that keeps neither these services nor `owner` alive. It does nothing once the
    /// store has failed.
    pub(crate) fn create_task<T: Send + Sync + 'static>(
        self: &Arc<Self>,
        owner: &Weak<T>,
        run: impl Fn(&Arc<Self>, &Arc<T>) + Send + Sync + 'static,
    ) -> Arc<Task> {
        let (services, owner) = (Arc::downgrade(self), owner.clone());
        self.runtime.create_task(move |_| {
            if let Some((services, owner)) = services.upgrade().zip(owner.upgrade())
                && services.store.check_health().is_ok()
            {
                run(&services, &owner);
            }
        })
    }
}

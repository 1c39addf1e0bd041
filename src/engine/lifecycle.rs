//! Opening an engine, waiting until it is idle, and closing it.

use std::sync::{Arc, OnceLock, Weak};
use std::task::{Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::indexes::{IndexWorker, update_schema};
use super::replication::create_maintenance_task;
use super::retention::Retention;
use super::{Builder, Engine};
use crate::catalog::{Catalog, MessagingEntity, mark_running, mark_stopped, read_crash_history};
use crate::env::Driver;
use crate::error::{Error, Result, catch_panic};
use crate::inbox::stop_consuming;
use crate::journal::is_waking;
use crate::outbox::InFlightLimiter;
use crate::poison::PoisonDetector;
use crate::queue::{ScheduleKind, SharedQueueState, has_held_outcome, read_first_serial};
use crate::runtime::{Job, Runtime, Task, deadline_after, is_pool_thread};
use crate::services::{Options, Services};
use crate::store::{Durability, Maintainer, OpenMode, Replica, SeqNo, Store, SyncMode, Txn};
use crate::transaction::{CommitMode, commit_change};

/// How long closing waits for attempts in flight, so that a clean restart seldom repeats one.
const IN_FLIGHT_TIMEOUT: Duration = Duration::from_secs(1);
/// A crash after a run of at least this long is not part of a crash loop. It is the longest that a
/// suspect message is isolated.
const CRASH_LOOP_PERIOD: Duration = Duration::from_mins(5);

/// The state that belongs to the engine as a whole.
pub(super) struct EngineInner {
    pub(super) services: Arc<Services>,
    retention: Arc<Retention>,
    index_worker: Arc<IndexWorker>,
    /// Takes the snapshots of a replicated store.
    maintenance_task: Option<Arc<Task>>,
    #[cfg(feature = "metrics")]
    metrics: Arc<super::metrics::MetricsPublisher>,
    on_close: Mutex<Vec<Job>>,
    /// The thread that closes the engine, and so runs the `on_close` steps.
    closing_thread: OnceLock<ThreadId>,
    close_result: OnceLock<Result<()>>,
}

/// Closes the engine when its last handle is dropped.
pub(super) struct CloseGuard(pub(super) Arc<EngineInner>);

impl Drop for CloseGuard {
    fn drop(&mut self) {
        if self.0.services.runtime.shutdown.has_begun() {
            return;
        }
        let inner = self.0.clone();
        let close = move || {
            if let Err(error) = inner.close(inner.services.options.close_timeout) {
                tracing::error!(store = ?inner.services.store.dir(), %error, "the store did not close cleanly");
            }
        };
        // A waker drops its task if the executor is gone, and the task may own the last handle.
        let new_thread = || thread::Builder::new().name("onceward-close".to_owned());
        if !is_waking() || new_thread().spawn(close.clone()).is_err() {
            close();
        }
    }
}

impl Builder {
    /// Opens or creates the store, recovers it, and starts handling and sending.
    pub fn open(self) -> Result<Engine> {
        self.validate()?;
        let (env, options) = (self.env()?, self.options);
        let mode = if options.is_passive { OpenMode::MustExist } else { OpenMode::CreateIfMissing };
        let mut startup = None;
        let validate = |view: &Txn| {
            Catalog::validate(view)?;
            if !options.is_passive {
                self.migrations.check_store(view)?;
            }
            startup = Some((read_first_serial(view)?, read_crash_history(view)?));
            Ok(())
        };
        let (store, maintainer, previous_run_duration) = match self.replicator {
            None => {
                (Store::open(env.clone(), &self.dir, mode, options.sizes, validate)?, None, None)
            }
            Some(replicator) => {
                let mut replica = Replica::open(env.clone(), &self.dir, options.sizes)?;
                let primary = replicator.acquire(&mut replica)?;
                let duration = primary.previous_epoch_duration;
                let (store, maintainer) = replica.promote(primary, validate)?;
                (store, Some(maintainer), Some(duration))
            }
        };
        let (first_serial, mut crashes) = startup.unwrap_or_default();
        // Each crash mark costs a request to the replica, so only a crash loop is worth that.
        crashes.is_recovering &= previous_run_duration.is_none_or(|it| it < CRASH_LOOP_PERIOD);
        let services = Arc::new(Services {
            runtime: Runtime::new(&env, &store, options.window, self.on_error, self.spawner),
            catalog: Catalog::new(SharedQueueState::new(
                first_serial,
                options.sizes.checkpoint_bytes,
            )),
            key_types: Default::default(),
            indexes: Default::default(),
            watchers: Default::default(),
            poison: PoisonDetector::new(crashes, env.clock.elapsed()),
            in_flight_limiter: InFlightLimiter::new(options.max_in_flight).into(),
            events: Default::default(),
            callbacks: RwLock::new(Arc::new(self.callbacks)).into(),
            dead_letter_expiry: OnceLock::new(),
            #[cfg(feature = "schedules")]
            schedule_planner: OnceLock::new(),
            env,
            options,
            store,
        });
        // From here on, an error drops the handle and so closes the store.
        let engine = Engine {
            close_guard: Arc::new(CloseGuard(EngineInner::new(&services, maintainer))),
            services,
        };
        let services = &engine.services;
        services.catalog.load(services)?;
        if !options.is_passive {
            mark_running(services)?;
            engine.register(self.inboxes, self.destinations)?;
        }
        #[cfg(feature = "schedules")]
        crate::schedules::resume_schedules(services);
        for topic in self.topics {
            topic.install(services);
        }
        if options.is_passive {
            services.indexes.install(&services.store.read_latest(), &self.indexes)?;
        } else {
            update_schema(services, self.migrations, &self.indexes)?;
        }
        for step in self.on_open {
            step(&engine)?;
        }
        engine.inner().start()?;
        Ok(engine)
    }

    /// Opens a store that exists, and runs nothing: no handler, sink, hook, send or expiry. It can be
    /// read, and changed by transactions. Inboxes and destinations are as the store last recorded them.
    /// A replicated store can only be read.
    pub fn open_passive(self) -> Result<Engine> {
        Self {
            options: Options { is_passive: true, ..self.options },
            callbacks: Default::default(),
            on_error: Vec::new(),
            inboxes: Vec::new(),
            destinations: Vec::new(),
            replicator: None,
            ..self
        }
        .open()
    }
}

impl Engine {
    /// Blocks until there is no work left that time alone will finish, and every commit is durable.
    ///
    /// Messages that are due, in progress or waiting for a retry, of a hook too, are such work, also in an inbox
    /// that is pulled. Those that are scheduled for later, deferred, paused, or have no handler or
    /// transport are not.
    ///
    /// Like [`close`](Self::close), it must not block the thread that async handlers need: call it
    /// through the runtime's `spawn_blocking`.
    pub fn wait_idle(&self, timeout: Duration) -> Result<()> {
        let mut is_idle = Ok(false);
        self.services.runtime.wait_until(deadline_after(timeout), || {
            is_idle = self.inner().is_idle();
            !matches!(is_idle, Ok(false))
        });
        is_idle?.ok_or(Error::TimedOut)
    }

    /// Adds a step that runs when the engine begins to close, while transactions still work.
    /// If closing has begun already, the step runs now.
    pub fn on_close(&self, step: impl FnOnce() + Send + 'static) {
        let mut steps = self.inner().on_close.lock();
        if self.services.runtime.shutdown.has_begun() {
            drop(steps);
            step();
        } else {
            steps.push(Box::new(step));
        }
    }

    /// Closes the engine for all its handles, and gives handlers the builder's `close_timeout`.
    pub fn close(&self) -> Result<()> {
        self.close_within(self.services.options.close_timeout)
    }

    /// Stops dequeueing, cancels running handlers and gives them and `on_error` up to `timeout`, then
    /// makes every commit durable and releases the store. A handler that has not returned can no
    /// longer commit, and its message stays pending.
    pub fn close_within(&self, timeout: Duration) -> Result<()> {
        self.inner().close(timeout)
    }

    pub(super) fn schedule_index_work(&self) {
        self.inner().index_worker.task.schedule();
    }

    fn inner(&self) -> &Arc<EngineInner> {
        &self.close_guard.0
    }
}

/// Wakes everything that waits on the engine when the journal fails.
struct FailureWaker(Weak<EngineInner>);

impl Wake for FailureWaker {
    fn wake(self: Arc<Self>) {
        let Some(inner) = self.0.upgrade() else { return };
        let services = inner.services.clone();
        if let Err(error) = services.store.check_health() {
            tracing::error!(store = ?services.store.dir(), %error, "the engine has stopped");
            // Here, because a passive engine runs no job.
            services.watchers.fail_all(error);
        }
        // In a job, because the failing thread may hold any lock.
        services.runtime.pool.spawn(Box::new(move || inner.wake_waiters()));
    }
}

impl EngineInner {
    fn new(services: &Arc<Services>, maintainer: Option<Box<dyn Maintainer>>) -> Arc<Self> {
        Arc::new(Self {
            services: services.clone(),
            retention: Retention::new(services),
            maintenance_task: maintainer.map(|it| create_maintenance_task(services, it)),
            index_worker: IndexWorker::new(services),
            #[cfg(feature = "metrics")]
            metrics: super::metrics::MetricsPublisher::new(services),
            on_close: Mutex::default(),
            closing_thread: OnceLock::new(),
            close_result: OnceLock::new(),
        })
    }

    fn start(self: &Arc<Self>) -> Result<()> {
        let Services { store, catalog, runtime, options, .. } = &*self.services;
        // This sequence number is never reached, so only a failure wakes the waker.
        let waker = Waker::from(Arc::new(FailureWaker(Arc::downgrade(self))));
        let _ = store.journal().poll(SeqNo(u64::MAX), &waker);
        if options.is_passive {
            return Ok(());
        }
        for entity in catalog.list_entities() {
            entity.wake_tasks();
        }
        for topic in catalog.list_topics() {
            topic.task.schedule();
        }
        self.index_worker.task.schedule();
        if let Some(task) = &self.maintenance_task {
            task.schedule();
        }
        let inner = Arc::downgrade(self);
        runtime.start(move || {
            if let Some(inner) = inner.upgrade() {
                inner.retention.schedule_dedup_expiry(&inner.services);
                inner.services.store.expire_replication_waiters();
                #[cfg(feature = "metrics")]
                inner.metrics.schedule_if_changed(&inner.services);
            }
        })
    }

    fn is_idle(&self) -> Result<bool> {
        let Services { store, catalog, runtime, options, .. } = &*self.services;
        runtime.check_running()?;
        let seqno = store.wait_for_applied();
        if !options.is_passive {
            if self
                .services
                .indexes
                .list_indexes()
                .any(|it| !it.is_ready_at(seqno) && !it.has_failed())
            {
                return Ok(false);
            }
            for entity in catalog.list_entities() {
                if !entity.is_paused() && entity.is_attached() && self.has_work(&entity)? {
                    return Ok(false);
                }
            }
            for topic in catalog.list_topics() {
                if topic.can_fan_out(&self.services)? {
                    return Ok(false);
                }
            }
        }
        // Work moves between queues only by commits.
        if store.wait_for_applied() != seqno || !runtime.errors.is_drained() {
            return Ok(false);
        }
        store.journal().wait_synced(seqno, SyncMode::Flusher)?;
        Ok(store.journal().get_watermark(Durability::Replicated) >= seqno)
    }

    fn has_work(&self, entity: &MessagingEntity) -> Result<bool> {
        let Services { store, env, .. } = &*self.services;
        for (queue, has_hooks) in [
            (&entity.inbox.queue, entity.has_dead_letter_hooks()),
            (&entity.outbox.queue, self.services.has_hooks(entity)),
        ] {
            let timed_kinds = [ScheduleKind::Scheduled, ScheduleKind::Expiry];
            if queue.counts().pending > 0
                && (queue.lock_dequeue(store).is_busy(env.clock.now(), &timed_kinds)?
                    || has_hooks
                        && has_held_outcome(&store.read_latest(), queue.kind, &queue.name)?)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn close(&self, timeout: Duration) -> Result<()> {
        let services = &self.services;
        let Services { store, catalog, runtime, .. } = &**services;
        if !runtime.shutdown.begin() {
            return self.wait_for_close();
        }
        let _ = self.closing_thread.set(thread::current().id());
        let steps = std::mem::take(&mut *self.on_close.lock());
        for step in steps {
            let _ = catch_panic(step);
        }
        let entities = catalog.list_entities();
        let (deadline, in_flight_deadline) =
            (deadline_after(timeout), deadline_after(timeout.min(IN_FLIGHT_TIMEOUT)));
        stop_consuming(services, &entities, deadline);
        runtime.wait_until(in_flight_deadline, || {
            store.check_health().is_err()
                || entities.iter().all(|it| it.outbox.count_in_flight() == 0)
        });
        runtime.wait_until(deadline, || !runtime.pool.is_running() || runtime.errors.is_drained());
        if !services.options.is_passive {
            // If this fails, the tables adopt their key types again after the next start.
            let _ = commit_change(services, CommitMode::Ticket, |tx| {
                services.key_types.record_adopted_types(&mut tx.view.txn.store)
            });
            mark_stopped(services);
        }

        runtime.shutdown.finish();
        let result = store.close();
        let _ = self.close_result.set(result.clone());
        for entity in &entities {
            entity.outbox.abort_attempts();
        }
        runtime.stop();
        self.wake_waiters();
        // Callbacks may hold handles, to this engine or to one that is linked back to it.
        for entity in &entities {
            entity.detach();
            entity.outbox.set_hooks(Vec::new());
        }
        catalog.observers.clear();
        catalog.handles.clear();
        // Bound, so that they are dropped after the lock is.
        let _callbacks = std::mem::take(&mut *services.callbacks.write());
        runtime.errors.close();
        result
    }

    /// Returns the result of another caller's `close`.
    fn wait_for_close(&self) -> Result<()> {
        // That caller may be running the callback that called this, or waiting for it.
        let would_deadlock = self.closing_thread.get() == Some(&thread::current().id())
            || is_pool_thread()
            || is_waking()
            || self.services.env.driver == Driver::Steps;
        let result =
            if would_deadlock { self.close_result.get() } else { Some(self.close_result.wait()) };
        result.cloned().unwrap_or(Ok(()))
    }

    /// Fails every wait for a message or an outcome.
    fn wake_waiters(&self) {
        let services = &self.services;
        services.watchers.fail_all(services.store.check_health().err().unwrap_or(Error::Closed));
        for entity in services.catalog.list_entities() {
            entity.inbox.cancel_leases();
        }
        #[cfg(feature = "metrics")]
        self.metrics.publish(services);
    }
}

//! Expiring deduplication records, and dead letters beyond the configured age or count.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::Result;
use crate::inbox::dedup::get_retention_margin;
use crate::queue::{Filter, Queue, list_dead_letters};
use crate::runtime::{ERROR_BACKOFF, Task};
use crate::services::Services;
use crate::transaction::{BATCH_SIZE, CommitMode, DEAD_LETTER_EXPIRY_DELAY, commit_change};

/// Expiring records takes a checkpoint, so it is done at most this often, or eight times a window.
const DEDUP_EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Retention {
    dedup_task: Arc<Task>,
    dead_letter_task: Arc<Task>,
    /// No deduplication records are expired before this, by the monotonic clock.
    next_dedup_expiry: Mutex<Duration>,
}

impl Retention {
    pub(super) fn new(services: &Arc<Services>) -> Arc<Self> {
        let retention = Arc::new_cyclic(|retention| Self {
            dedup_task: create_task(services, retention, Self::expire_dedup_records),
            dead_letter_task: create_task(services, retention, Self::expire_dead_letters),
            next_dedup_expiry: Mutex::default(),
        });
        if services.options.max_dead_letter_age.is_some()
            || services.options.max_dead_letters.is_some()
        {
            let task =
                services.dead_letter_expiry.get_or_init(|| retention.dead_letter_task.clone());
            task.schedule_at(services.env.clock.elapsed() + DEAD_LETTER_EXPIRY_DELAY);
        }
        retention
    }

    /// Sets the timer for the oldest deduplication record.
    pub(super) fn schedule_dedup_expiry(&self, services: &Services) {
        if let Some(oldest) = services.store.get_oldest_record_time() {
            let due =
                services.runtime.now().get_deadline_at_age(oldest, get_record_lifetime(services));
            self.dedup_task.schedule_at(due.max(*self.next_dedup_expiry.lock()));
        }
    }

    fn expire_dedup_records(&self, services: &Arc<Services>) -> Result<()> {
        let (now, lifetime) = (services.runtime.now(), get_record_lifetime(services));
        let mut next_expiry = self.next_dedup_expiry.lock();
        let is_due = services
            .store
            .get_oldest_record_time()
            .is_some_and(|oldest| now.age_of(oldest) >= lifetime);
        if !is_due || now.monotonic < *next_expiry {
            return Ok(());
        }
        *next_expiry = now.after(DEDUP_EXPIRY_INTERVAL.min(services.options.window / 8));
        drop(next_expiry);
        services.store.expire_dedup_records(now.cutoff(lifetime))
    }

    fn expire_dead_letters(&self, services: &Arc<Services>) -> Result<()> {
        let queues = services.catalog.list_queues();
        let mut queues = queues.iter().filter(|queue| queue.counts().dead > 0);
        queues.try_for_each(|queue| self.expire_dead_letters_of(services, queue))
    }

    fn expire_dead_letters_of(&self, services: &Arc<Services>, queue: &Queue) -> Result<()> {
        let (max_age, max_count) =
            (services.options.max_dead_letter_age, services.options.max_dead_letters);
        let mut filter = Filter::all().kind(queue.kind).queue(&*queue.name);
        loop {
            let now = services.runtime.now();
            let mut excess = queue.counts().dead.saturating_sub(max_count.unwrap_or(u64::MAX));
            let (view, mut keys) = (services.store.read_latest(), Vec::new());
            for letter in list_dead_letters(&view, filter.clone()).take(BATCH_SIZE) {
                let key = letter?.key;
                if excess == 0 && max_age.is_none_or(|age| now.age_of(key.died_at()) < age) {
                    if let Some(age) = max_age {
                        self.dead_letter_task
                            .schedule_at(now.get_deadline_at_age(key.died_at(), age));
                    }
                    break;
                }
                excess = excess.saturating_sub(1);
                keys.push(key);
            }
            drop(view);
            let Some(last) = keys.last() else { return Ok(()) };
            commit_change(services, CommitMode::Ticket, |tx| {
                keys.iter().try_for_each(|key| tx.discard(key).map(drop))
            })?;
            filter = filter.after(last.clone());
        }
    }
}

fn get_record_lifetime(services: &Services) -> Duration {
    let window = services.options.window;
    window.saturating_add(get_retention_margin(window))
}

/// Returns a task that runs `run`, and runs it again after a backoff if it fails.
fn create_task(
    services: &Arc<Services>,
    retention: &Weak<Retention>,
    run: fn(&Retention, &Arc<Services>) -> Result<()>,
) -> Arc<Task> {
    let (weak_services, retention) = (Arc::downgrade(services), retention.clone());
    services.runtime.create_task(move |task| {
        if let Some((services, retention)) = weak_services.upgrade().zip(retention.upgrade())
            && let Err(error) = run(&retention, &services)
            && services.runtime.check_running().is_ok()
        {
            tracing::warn!(store = ?services.store.dir(), %error, "expiry of old records failed");
            services.runtime.back_off(task, ERROR_BACKOFF);
        }
    })
}

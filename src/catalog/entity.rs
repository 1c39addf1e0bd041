//! The in-memory state of one inbox or destination name.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::name_map::Evictable;
use super::{CatalogEntry, CatalogFlags};
use crate::error::{Result, require_option};
use crate::inbox::{Inbox, InboxState};
use crate::message::{Envelope, Timestamp};
use crate::outbox::{Destination, OutboxState};
use crate::queue::{Queue, QueueKind};
use crate::services::Services;
use crate::timers::Now;

/// The value of `MessagingEntity::flags` for a name with no catalog entry.
const UNREGISTERED: u8 = u8::MAX;

/// The two queues of one name. A destination uses only its outbox. An inbox uses its outbox for
/// local sends that it cannot accept at once.
pub(crate) struct MessagingEntity {
    pub(crate) name: Arc<str>,
    pub(crate) inbox: InboxState,
    pub(crate) outbox: OutboxState,
    /// The catalog entry as of the last applied commit.
    entry: Mutex<Option<CatalogEntry>>,
    /// That entry's flags, for reading without a lock.
    flags: AtomicU8,
    /// `true` until this engine configures the name, or reports that it has not.
    pub(crate) awaits_configuration: AtomicBool,
}

impl MessagingEntity {
    pub(super) fn new(
        services: &Arc<Services>,
        inbox: Arc<Queue>,
        outbox: Arc<Queue>,
    ) -> Arc<Self> {
        let entity = Arc::new_cyclic(|entity| Self {
            name: inbox.name.clone(),
            inbox: InboxState::new(services, entity, inbox),
            outbox: OutboxState::new(services, entity, outbox),
            entry: Mutex::default(),
            flags: AtomicU8::new(UNREGISTERED),
            awaits_configuration: AtomicBool::new(true),
        });
        entity.set_catalog_entry(None);
        entity
    }

    /// Returns `None` for a topic, which is not an entity.
    pub(crate) fn get_queue(&self, kind: QueueKind) -> Option<&Arc<Queue>> {
        match kind {
            QueueKind::Inbox => Some(&self.inbox.queue),
            QueueKind::Outbox => Some(&self.outbox.queue),
            QueueKind::Topic => None,
        }
    }

    /// Returns `None` if the name has no catalog entry: it is new, or a removed destination.
    #[inline]
    pub(crate) fn flags(&self) -> Option<CatalogFlags> {
        CatalogFlags::decode(&[self.flags.load(Ordering::SeqCst)])
    }

    #[inline]
    pub(crate) fn is_registered(&self) -> bool {
        self.flags().is_some()
    }

    pub(crate) fn is_inbox(&self) -> bool {
        self.flags().is_some_and(|flags| !flags.is_destination)
    }

    pub(crate) fn is_destination(&self) -> bool {
        self.flags().is_some_and(|flags| flags.is_destination)
    }

    /// Also returns `true` for a name that is not registered.
    pub(crate) fn is_paused(&self) -> bool {
        self.flags().is_none_or(|flags| flags.is_paused)
    }

    /// Returns `true` if it was last added with `on_dead_letter`, by this engine or an earlier one.
    pub(crate) fn has_dead_letter_hooks(&self) -> bool {
        self.flags().is_some_and(|flags| !flags.is_destination && flags.has_hooks)
    }

    /// Returns `true` if it was last added with its own `on_retired`. A removed destination keeps
    /// those hooks for its backlog.
    #[inline]
    pub(crate) fn has_retirement_hooks(&self) -> bool {
        match self.flags() {
            Some(flags) => flags.is_destination && flags.has_hooks,
            None => !self.outbox.get_hooks().is_empty(),
        }
    }

    /// Returns `true` if this engine has a transport or a consumer for it.
    pub(crate) fn is_attached(&self) -> bool {
        self.outbox.get_options().transport.is_some()
            || self.inbox.get_options().is_some_and(|inbox| inbox.has_consumer())
    }

    pub(crate) fn set_catalog_entry(&self, entry: Option<CatalogEntry>) {
        *self.entry.lock() = entry;
        self.flags.store(entry.map_or(UNREGISTERED, |it| it.flags.to_byte()), Ordering::SeqCst);
        self.inbox.queue.set_sealed(self.is_destination());
        self.outbox.queue.set_sealed(entry.is_none());
    }

    /// Fails if `new` would give an inbox's messages to a destination, or the reverse.
    pub(crate) fn check_kind_change(&self, new: CatalogFlags) -> Result<()> {
        let pending = self.inbox.queue.counts().pending + self.outbox.queue.counts().pending;
        let [old_kind, new_kind] = [self.is_destination(), new.is_destination]
            .map(|is_destination| if is_destination { "a destination" } else { "an inbox" });
        require_option(!self.is_registered() || old_kind == new_kind || pending == 0, || {
            let name = &self.name;
            format!(
                "{name:?} is {old_kind} with {pending} pending messages, and cannot be {new_kind}"
            )
        })
    }

    /// Returns how long sends are retried. A destination from format 1 has no stored timeout, so its
    /// sends wait until it is configured.
    pub(crate) fn get_retry_timeout(
        &self,
        destination: &Destination,
        window: Duration,
    ) -> Duration {
        match *self.entry.lock() {
            Some(entry) if entry.flags.is_destination => {
                entry.retry_timeout.unwrap_or(Duration::MAX)
            }
            _ => destination.get_retry_timeout(window),
        }
    }

    /// Returns the time until which the outbox must hold `envelope`, because the receiver would not.
    #[inline]
    pub(crate) fn get_hold_time(&self, envelope: &Envelope) -> Option<Timestamp> {
        envelope.deliver_at.filter(|_| !self.flags().is_some_and(|flags| flags.honours_deliver_at))
    }

    pub(crate) fn attach_inbox(&self, inbox: Inbox, now: &Now) {
        let last_token_at = self.entry.lock().and_then(|entry| entry.last_token_at);
        let rate_limit = inbox.create_rate_limit(last_token_at, now);
        if inbox.has_consumer() {
            self.awaits_configuration.store(false, Ordering::SeqCst);
        }
        self.inbox.set_options(Some(inbox), rate_limit);
        self.outbox.set_options(None);
        self.outbox.set_hooks(Vec::new());
        self.wake_tasks();
    }

    pub(crate) fn attach_destination(&self, destination: Destination) {
        self.awaits_configuration.store(false, Ordering::SeqCst);
        self.inbox.set_options(None, None);
        self.outbox.set_hooks(destination.hooks.clone());
        self.outbox.set_options(Some(destination));
        self.wake_tasks();
    }

    /// Drops the application's handlers or transport.
    pub(crate) fn detach(&self) {
        self.inbox.set_options(None, None);
        self.outbox.set_options(None);
        self.wake_tasks();
    }

    /// Makes both queues check for work.
    pub(crate) fn wake_tasks(&self) {
        self.inbox.wake();
        self.outbox.wake();
    }
}

impl Evictable for MessagingEntity {
    fn is_unused(&self) -> bool {
        !self.is_registered() && self.inbox.queue.is_unused() && self.outbox.is_unused()
    }
}

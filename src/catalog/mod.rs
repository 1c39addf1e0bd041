//! The names of an engine's inboxes, destinations and topics: their stored entries, and the
//! in-memory state of each.

mod entity;
mod entry;
#[cfg(test)]
mod golden_tests;
mod handle_cache;
mod name_map;
mod run_state;
mod unattached;
mod update;

use std::sync::Arc;

use crossbeam_utils::CachePadded;

pub(crate) use entity::MessagingEntity;
pub(crate) use entry::{
    CatalogEntry, CatalogFlags, is_paused_in, make_entry_key, pause_all_entries,
};
pub(crate) use name_map::Evictable;
pub(crate) use run_state::{
    decode_crash_history, is_start_or_stop, mark_isolation_ended, mark_running, mark_stopped,
    mark_suspect_started, read_crash_history,
};
pub(crate) use unattached::report_if_unattached;

use crate::error::{Error, Result};
use crate::inbox::{Consumer, InboxState};
use crate::message::limits;
use crate::outbox::OutboxState;
use crate::queue::{Counts, Queue, QueueEvent, QueueKind, SharedQueueState, read_stored_counts};
use crate::services::Services;
use crate::store::Txn;
use crate::topics::{ObserverRegistry, TopicState};
use crate::util::striped::LocalArc;
use name_map::NameMap;

pub(crate) struct Catalog {
    pub(crate) queue_state: Arc<SharedQueueState>,
    pub(crate) handles: handle_cache::HandleCache,
    entities: CachePadded<NameMap<MessagingEntity>>,
    topics: NameMap<TopicState>,
    pub(crate) observers: ObserverRegistry,
}

impl Catalog {
    pub(crate) fn new(queue_state: Arc<SharedQueueState>) -> Self {
        Self {
            queue_state,
            handles: Default::default(),
            entities: NameMap::new().into(),
            topics: NameMap::new(),
            observers: Default::default(),
        }
    }

    /// Decodes the entries that [`load`](Self::load) will read, while a failure still changes no file.
    pub(crate) fn validate(view: &Txn) -> Result<()> {
        entry::scan_entries(view).try_for_each(|entry| entry.map(drop))
    }

    /// Creates the state of each name that has a catalog entry, a message or a dead letter.
    pub(crate) fn load(&self, services: &Arc<Services>) -> Result<()> {
        let view = services.store.read_latest();
        let counts = read_stored_counts(&view)?;
        for (kind, name) in counts.keys() {
            let get_counts = |kind| counts.get(&(kind, name.clone())).copied().unwrap_or_default();
            match kind {
                QueueKind::Inbox | QueueKind::Outbox => {
                    _ = self.add_entity(services, name, get_counts)
                }
                QueueKind::Topic => _ = self.add_topic(services, name, get_counts),
            }
        }
        for row in entry::scan_entries(&view) {
            let (name, entry) = row?;
            self.get_or_create_entity(services, &name).set_catalog_entry(Some(entry));
        }
        Ok(())
    }

    /// Returns the entity of this name, registered or not.
    #[inline]
    pub(crate) fn find_entity(&self, name: &str) -> Option<LocalArc<MessagingEntity>> {
        self.handles.get_entity(name, || self.entities.find(name))
    }

    /// Returns the inbox or destination of this name.
    #[inline]
    pub(crate) fn get_receiver(&self, name: &str) -> Result<LocalArc<MessagingEntity>> {
        limits::check_name("inbox or destination name", name)?;
        let entity = self.find_entity(name).filter(|entity| entity.is_registered());
        entity.ok_or_else(|| Error::not_found("inbox or destination", name))
    }

    pub(crate) fn get_inbox(&self, name: &str) -> Result<LocalArc<MessagingEntity>> {
        limits::check_name("inbox name", name)?;
        let entity = self.find_entity(name).filter(|entity| entity.is_inbox());
        entity.ok_or_else(|| Error::not_found(QueueKind::Inbox.name(), name))
    }

    pub(crate) fn get_or_create_entity(
        &self,
        services: &Arc<Services>,
        name: &str,
    ) -> Arc<MessagingEntity> {
        self.add_entity(services, name, |_| Counts::default())
    }

    pub(crate) fn find_topic(&self, name: &str) -> Option<Arc<TopicState>> {
        self.topics.find(name)
    }

    pub(crate) fn get_or_create_topic(
        &self,
        services: &Arc<Services>,
        name: &str,
    ) -> Arc<TopicState> {
        self.add_topic(services, name, |_| Counts::default())
    }

    /// Returns the queue of this kind and name, which is created if necessary.
    pub(crate) fn get_queue(
        &self,
        services: &Arc<Services>,
        kind: QueueKind,
        name: &str,
    ) -> Arc<Queue> {
        match kind {
            QueueKind::Inbox => self.get_or_create_entity(services, name).inbox.queue.clone(),
            QueueKind::Outbox => self.get_or_create_entity(services, name).outbox.queue.clone(),
            QueueKind::Topic => self.get_or_create_topic(services, name).queue.clone(),
        }
    }

    pub(crate) fn list_entities(&self) -> Vec<Arc<MessagingEntity>> {
        self.entities.list()
    }

    pub(crate) fn list_topics(&self) -> Vec<Arc<TopicState>> {
        self.topics.list()
    }

    pub(crate) fn list_queues(&self) -> Vec<Arc<Queue>> {
        let entities = self.list_entities().into_iter();
        let queues = entities.flat_map(|it| [it.inbox.queue.clone(), it.outbox.queue.clone()]);
        queues.chain(self.list_topics().into_iter().map(|topic| topic.queue.clone())).collect()
    }

    /// Passes what a commit did to `queue` to the inbox, outbox or topic that owns it. No lock is held.
    #[inline]
    pub(crate) fn dispatch_queue_event(
        &self,
        services: &Arc<Services>,
        queue: &Queue,
        event: QueueEvent,
    ) {
        match queue.kind {
            QueueKind::Inbox => {
                let has_new_work = InboxState::has_new_work(queue, event);
                if (has_new_work || event.has_shrunk)
                    && let Some(entity) = self.find_entity(&queue.name)
                {
                    if has_new_work {
                        Consumer::new(services, &entity).handle_new_messages(event);
                    }
                    if event.has_shrunk {
                        // A local send may be waiting for capacity in this inbox.
                        entity.outbox.wake();
                    }
                }
            }
            QueueKind::Outbox => {
                if OutboxState::has_new_work(queue, event)
                    && let Some(entity) = self.find_entity(&queue.name)
                {
                    entity.outbox.dispatcher.schedule();
                }
            }
            QueueKind::Topic => {
                if TopicState::has_new_work(event) {
                    self.wake_topic(&queue.name);
                }
            }
        }
    }

    /// Makes a topic check whether its buffered publishes can be delivered.
    pub(crate) fn wake_topic(&self, name: &str) {
        if let Some(topic) = self.find_topic(name) {
            topic.task.schedule();
        }
    }

    fn add_entity(
        &self,
        services: &Arc<Services>,
        name: &str,
        get_counts: impl Fn(QueueKind) -> Counts,
    ) -> Arc<MessagingEntity> {
        self.entities.find_or_add(name, |name| {
            let [inbox, outbox] = [QueueKind::Inbox, QueueKind::Outbox]
                .map(|kind| Queue::new(&self.queue_state, kind, name.clone(), get_counts(kind)));
            MessagingEntity::new(services, inbox, outbox)
        })
    }

    fn add_topic(
        &self,
        services: &Arc<Services>,
        name: &str,
        get_counts: impl Fn(QueueKind) -> Counts,
    ) -> Arc<TopicState> {
        self.topics.find_or_add(name, |name| {
            let kind = QueueKind::Topic;
            TopicState::new(
                services,
                Queue::new(&self.queue_state, kind, name.clone(), get_counts(kind)),
            )
        })
    }
}

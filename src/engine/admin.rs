//! Adding, stopping, pausing and removing inboxes and destinations, and bulk operations on dead letters.

use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use crate::error::{Error, Result, require_option};
use crate::inbox::{Inbox, stop_consuming};
use crate::outbox::{Destination, dead_letter_removed_backlog};
use crate::poison::CallbackKind;
use crate::queue::{DeadLetterKey, Filter, list_in_queue_order};
use crate::runtime::deadline_after;
use crate::store::SyncMode;
use crate::topics::unsubscribe_from_all;
use crate::transaction::{CommitMode, Replay, Transaction, commit_change};

impl Engine {
    /// Adds an inbox while the engine runs, or replaces the handlers and options of one.
    pub fn add_inbox(&self, inbox: Inbox) -> Result<()> {
        inbox.validate(&self.services.runtime.spawner)?;
        self.register(vec![inbox], Vec::new())
    }

    /// Stops handling an inbox's messages, and gives running handlers `timeout` to settle. Its
    /// messages stay, and deliveries get `HandlerNotFound` until it is added again.
    pub fn stop_inbox(&self, name: &str, timeout: Duration) -> Result<()> {
        let entity = self.services.catalog.get_inbox(name)?;
        entity.detach();
        stop_consuming(&self.services, std::slice::from_ref(&entity), deadline_after(timeout));
        Ok(())
    }

    /// Adds a destination while the engine runs, or replaces the transport and options of one.
    /// With no transport, its sends wait.
    pub fn add_destination(&self, destination: Destination) -> Result<()> {
        destination.validate(self.window(), &self.services.runtime.spawner)?;
        self.register(Vec::new(), vec![destination])
    }

    /// Removes a destination and its subscriptions, and dead-letters its backlog in queue order. If
    /// that is interrupted, the next open finishes it.
    pub fn remove_destination(&self, name: &str) -> Result<()> {
        let entity = self.services.catalog.find_entity(name).filter(|it| it.is_destination());
        let entity = entity.ok_or_else(|| Error::not_found("destination", name))?;
        let _removal = entity.outbox.begin_removal();
        self.transact(|tx| {
            unsubscribe_from_all(&mut tx.view.txn.store, name)?;
            tx.update_catalog_entry(&entity, |_| None)
        })?;
        entity.detach();
        let removed =
            dead_letter_removed_backlog(&self.services, &entity, CallbackKind::InlineHook);
        self.wait_until_durable().and(removed).map(drop)
    }

    /// Waits for the commits that have been applied, so that a later snapshot includes them.
    fn wait_until_durable(&self) -> Result<()> {
        let store = &self.services.store;
        store.journal().wait(store.applied_seqno(), SyncMode::Flusher)
    }

    /// Pauses an inbox or a destination, durably. It still accepts messages, and processes none.
    pub fn pause(&self, name: &str) -> Result<()> {
        self.transact(|tx| tx.pause_receiver(name))
    }

    /// Ends a pause.
    pub fn resume(&self, name: &str) -> Result<()> {
        self.transact(|tx| tx.resume_receiver(name))
    }

    /// Closes a destination's circuit, and ends a delay that its receiver has asked for. A send that
    /// has failed still waits for its own backoff: see [`Transaction::retry_now`].
    pub fn reset_breaker(&self, destination: &str) -> Result<()> {
        self.health()?;
        let entity =
            self.services.catalog.find_entity(destination).filter(|it| it.is_destination());
        let entity = entity.ok_or_else(|| Error::not_found("destination", destination))?;
        entity.outbox.reset_breaker();
        entity.outbox.wake();
        Ok(())
    }

    /// Ends every pause in one commit, the internal queues' too, as a restored store requires.
    pub fn resume_all(&self) -> Result<()> {
        self.transact(|tx| {
            let entities = self.services.catalog.list_entities();
            let mut paused = entities.iter().filter(|entity| entity.is_paused());
            paused.try_for_each(|entity| tx.resume_receiver(&entity.name))
        })
    }

    /// Writes all their catalog entries in one commit, and then attaches their callbacks.
    pub(super) fn register(
        &self,
        inboxes: Vec<Inbox>,
        destinations: Vec<Destination>,
    ) -> Result<()> {
        let services = &self.services;
        let prepare_entity = |name: &str| -> Result<Arc<_>> {
            #[cfg(feature = "schedules")]
            require_option(name != crate::schedules::SCHEDULE_INBOX, || {
                format!("the name {name:?} is reserved for the engine's own inbox")
            })?;
            let entity = services.catalog.get_or_create_entity(services, name);
            // The backlog of a removed destination must not go to the new holder of its name.
            dead_letter_removed_backlog(services, &entity, CallbackKind::InlineHook)?;
            let has_backlog = !entity.is_registered() && entity.outbox.queue.counts().pending > 0;
            require_option(!(services.options.is_passive && has_backlog), || {
                format!("a passive engine cannot dead-letter the backlog of the removed {name:?}")
            })?;
            Ok(entity)
        };
        let inboxes = inboxes.into_iter().map(|it| Ok((prepare_entity(&it.name)?, it)));
        let inboxes = inboxes.collect::<Result<Vec<_>>>()?;
        let destinations = destinations.into_iter().map(|it| {
            // A removal that an earlier engine left unfinished needs these hooks.
            if let Some(entity) = services.catalog.find_entity(&it.name)
                && !entity.is_registered()
                && !entity.has_retirement_hooks()
            {
                entity.outbox.set_hooks(it.hooks.clone());
            }
            Ok((prepare_entity(&it.name)?, it))
        });
        let destinations = destinations.collect::<Result<Vec<_>>>()?;

        commit_change(services, CommitMode::Blocking, |tx| {
            inboxes.iter().try_for_each(|(entity, inbox)| tx.register_inbox(entity, inbox))?;
            destinations.iter().try_for_each(|(entity, it)| tx.register_destination(entity, it))
        })?;
        for (entity, inbox) in inboxes {
            entity.attach_inbox(inbox, &services.runtime.now());
        }
        for (entity, destination) in destinations {
            entity.attach_destination(destination);
        }
        Ok(())
    }

    /// [Replays](Transaction::replay) the dead letters that pass a filter now, each queue's in the
    /// order in which they were queued, and returns how many. Each is its own commit, so after an
    /// error the earlier ones stay replayed. One whose id is pending again stays a dead letter.
    pub fn replay_all(&self, filter: Filter, how: Replay) -> Result<u64> {
        let keys = list_in_queue_order(&self.snapshot()?.txn.store, filter)?;
        self.change_all(keys, |tx, key| match tx.replay(key, how) {
            Err(Error::IdInUse { .. }) => Ok(false),
            result => result,
        })
    }

    /// Discards the dead letters that pass a filter now, and returns how many.
    pub fn discard_all(&self, filter: Filter) -> Result<u64> {
        // Listed first, so that no snapshot pins the pages that the commits free.
        let keys = list_in_queue_order(&self.snapshot()?.txn.store, filter)?;
        self.change_all(keys, Transaction::discard)
    }

    fn change_all(
        &self,
        mut keys: impl Iterator<Item = DeadLetterKey>,
        change: impl Fn(&mut Transaction, &DeadLetterKey) -> Result<bool>,
    ) -> Result<u64> {
        let mut count = 0;
        let changed = keys.try_for_each(|key| {
            count += u64::from(commit_change(&self.services, CommitMode::Ticket, |tx| {
                change(tx, &key)
            })?);
            Ok(())
        });
        self.wait_until_durable().and(changed).map(|()| count)
    }
}

//! Changing catalog entries in a transaction.

use std::sync::Arc;

use super::entry::{load_entry, make_entry_key};
use super::{CatalogEntry, CatalogFlags, MessagingEntity};
use crate::error::{Error, Result};
use crate::inbox::Inbox;
use crate::outbox::Destination;
use crate::transaction::{PostCommitAction, Transaction};

impl Transaction {
    /// Replaces the entry of `entity` with what `change` returns. Writes only if that differs.
    pub(crate) fn update_catalog_entry(
        &mut self,
        entity: &Arc<MessagingEntity>,
        change: impl FnOnce(Option<CatalogEntry>) -> Option<CatalogEntry>,
    ) -> Result<()> {
        let (txn, key) = (&mut self.view.txn.store, make_entry_key(&entity.name));
        let old = load_entry(txn, &entity.name)?;
        let new = change(old);
        match new {
            _ if new == old => return Ok(()),
            Some(entry) => {
                entity.check_kind_change(entry.flags)?;
                txn.put(&key, |out| entry.encode(out))?;
            }
            None => txn.remove(&key)?,
        }
        self.add_action(PostCommitAction::UpdateCatalog(entity.clone(), new));
        Ok(())
    }

    pub(crate) fn register_inbox(
        &mut self,
        entity: &Arc<MessagingEntity>,
        inbox: &Inbox,
    ) -> Result<()> {
        self.update_catalog_entry(entity, |old| {
            let old = old.unwrap_or_default();
            let flags = CatalogFlags {
                is_destination: false,
                honours_deliver_at: true,
                has_sinks: inbox.has_sinks(),
                has_hooks: inbox.has_hooks(),
                ..old.flags
            };
            Some(CatalogEntry { flags, retry_timeout: None, ..old })
        })
    }

    pub(crate) fn register_destination(
        &mut self,
        entity: &Arc<MessagingEntity>,
        destination: &Destination,
    ) -> Result<()> {
        let window = self.services().options.window;
        self.update_catalog_entry(entity, |old| {
            let is_paused = old.is_some_and(|old| old.flags.is_paused);
            // What only a transport can tell stays as it was until there is one again.
            let old = old.filter(|old| old.flags.is_destination);
            let honours_deliver_at = destination
                .honours_deliver_at()
                .unwrap_or(old.is_some_and(|old| old.flags.honours_deliver_at));
            let retry_timeout = match old {
                Some(old) if !destination.defines_retry_timeout() => old.retry_timeout,
                _ => Some(destination.get_retry_timeout(window)),
            };
            let flags = CatalogFlags {
                is_destination: true,
                is_paused,
                honours_deliver_at,
                has_sinks: false,
                has_hooks: !destination.hooks.is_empty(),
            };
            Some(CatalogEntry { flags, retry_timeout, last_token_at: None })
        })
    }

    /// Fails unless `name` is an inbox or a destination. Conflicts with its concurrent removal.
    pub(crate) fn require_registered(&self, name: &str) -> Result<()> {
        self.services().catalog.get_receiver(name)?;
        let is_registered = self.view.txn.store.contains(&make_entry_key(name))?;
        is_registered.ok_or_else(|| Error::not_found("inbox or destination", name))
    }

    pub(crate) fn pause_receiver(&mut self, name: &str) -> Result<()> {
        self.update_flags(name, |flags| CatalogFlags { is_paused: true, ..flags })
    }

    pub(crate) fn resume_receiver(&mut self, name: &str) -> Result<()> {
        self.update_flags(name, |flags| CatalogFlags { is_paused: false, ..flags })
    }

    fn update_flags(&mut self, name: &str, change: fn(CatalogFlags) -> CatalogFlags) -> Result<()> {
        let entity = self.services().catalog.get_receiver(name)?;
        self.update_catalog_entry(&entity, |entry| {
            entry.map(|entry| CatalogEntry { flags: change(entry.flags), ..entry })
        })
    }
}

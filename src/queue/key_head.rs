//! Finding the message that blocks an ordering key.

use std::collections::HashMap;

use super::key_queue::{KeyQueueName, TailRow};
use super::schedule::{ScheduleKind, SortKey, scan_all_flows};
use super::{Entry, QueueKind, WaitCause};
use crate::error::Result;
use crate::message::MessageId;
use crate::store::Txn;

/// The most retry keys that are read for one queue. [`WaitCause::OrderingKey`] documents it.
const MAX_RETRY_COUNT: usize = 50_000;

type RetryKeys<'a> = Box<dyn Iterator<Item = Result<(SortKey, MessageId)>> + 'a>;

/// Finds the heads of one queue's key queues.
///
/// A key queue records only the serial of a head that is retrying, so its id is found by a scan of
/// the queue's retries. That scan is shared by all lookups.
pub(crate) struct KeyHeadFinder<'a> {
    view: &'a Txn,
    kind: QueueKind,
    name: String,
    unread_retries: Option<RetryKeys<'a>>,
    ids_by_serial: HashMap<u64, MessageId>,
}

impl<'a> KeyHeadFinder<'a> {
    pub(crate) fn new(view: &'a Txn, kind: QueueKind, name: &str) -> Self {
        let name = name.to_owned();
        Self { view, kind, name, unread_retries: None, ids_by_serial: HashMap::new() }
    }

    /// Returns [`WaitCause::OrderingKey`] if `entry`, which is due, waits behind another message.
    pub(crate) fn find_wait_cause(&mut self, entry: &Entry) -> Result<Option<WaitCause>> {
        let (view, kind) = (self.view, self.kind);
        let Some(ordering_key) = &entry.metadata.ordering_key else { return Ok(None) };
        let name = KeyQueueName { kind, queue: &self.name, ordering_key };
        let Some(tail) = TailRow::load(view, name)? else { return Ok(None) };
        let head = tail.read_head(view, name)?;
        if head.sort_key.serial == entry.metadata.serial {
            return Ok(None);
        }
        let row_key = head.to_ready_key().row_key(kind, &self.name);
        let behind = match view.get_untracked(row_key, MessageId::from_canonical)? {
            Some(id) => id,
            None => self.find_retry(head.sort_key.serial)?,
        };
        Ok(Some(WaitCause::OrderingKey { behind }))
    }

    fn find_retry(&mut self, serial: u64) -> Result<Option<MessageId>> {
        let retries = self.unread_retries.get_or_insert_with(|| {
            let retries = scan_all_flows(
                self.view,
                self.kind,
                &self.name,
                ScheduleKind::Retry,
                SortKey::FIRST,
            );
            Box::new(retries.take(MAX_RETRY_COUNT))
        });
        while !self.ids_by_serial.contains_key(&serial)
            && let Some((sort_key, id)) = retries.next().transpose()?
        {
            self.ids_by_serial.insert(sort_key.serial, id);
        }
        Ok(self.ids_by_serial.get(&serial).cloned())
    }
}

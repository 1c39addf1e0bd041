//! Rebuilds consistent queues from the entries and dead letters that survive corruption.
//!
//! Schedules, key queues, flows and counts are derived from those rows, so they are recomputed.

use std::collections::{BTreeMap, BTreeSet};

use super::QueueKind;
use super::counts::{Counts, get_implied_serial};
use super::entry::Entry;
use super::flow::{FlowId, FlowRows, Turn, encode_member};
use super::key_queue::{KeyQueueName, MemberKey, TailRow};
use super::metadata::{ContentLocation, EntryStatus};
use super::schedule::{ScheduleKey, ScheduleKind, SortKey};
use super::shared_content::SharedContentId;
use crate::error::{Error, Result};
use crate::keyspaces::{COUNTS, DEAD_LETTERS, KEY_QUEUE_MEMBERS, SCHEDULE};
use crate::message::{MessageId, Timestamp};
use crate::store::{BulkLoader, KeyRange, Keyspace, Row, Txn};
use crate::util::encoding::{Decoder, Encoder};

type QueueName = (QueueKind, String);

#[derive(Default)]
pub(crate) struct RebuildResult {
    pub(crate) counts: BTreeMap<QueueName, Counts>,
    /// Messages that are known to have been pending, but could not be recovered.
    pub(crate) lost: BTreeSet<(QueueName, MessageId)>,
}

/// A key queue, as computed from the entries scanned so far.
struct KeyQueueBuilder {
    head: KeyQueueMember,
    /// The lower and upper bounds on its sort keys.
    first: SortKey,
    last: MemberKey,
    has_head_row: bool,
}

struct KeyQueueMember {
    id: MessageId,
    key: MemberKey,
    /// Below `key` if it is retrying.
    queue_position: SortKey,
    is_retrying: bool,
}

/// Writes every queue of `source` to `loader`.
pub(crate) fn rebuild_queues(source: &Txn, loader: &mut BulkLoader<'_>) -> Result<RebuildResult> {
    let mut rebuilder = Rebuilder {
        source,
        loader,
        key_queues: BTreeMap::new(),
        turns: BTreeMap::new(),
        references: BTreeMap::new(),
        keys_without_locator: BTreeSet::new(),
        next_serial: 0,
        result: RebuildResult::default(),
    };
    for kind in QueueKind::ALL {
        for row in source.scan(KeyRange::prefix(&kind.keyspace().key())) {
            rebuilder.add_entry(kind, row?)?;
        }
    }
    // A log row holds its whole entry, so the loss of its locator loses nothing.
    for row in source.scan_checkpointed_log() {
        let row = row?;
        if let Some(kind) =
            QueueKind::ALL.into_iter().find(|kind| kind.keyspace() == Keyspace::of(&row.key))
            && !source.contains(&row.key)?
        {
            rebuilder.keys_without_locator.insert(row.key.clone());
            rebuilder.add_entry(kind, row)?;
        }
    }
    rebuilder.write_key_queues()?;
    rebuilder.write_turns()?;
    rebuilder.add_dead_letters()?;
    rebuilder.find_lost_messages()?;

    let Rebuilder { loader, result, references, next_serial, .. } = rebuilder;
    for (id, count) in references {
        loader.put(&id.count_key().build(), |out| out.put_varint(count))?;
    }
    let next_serial = (next_serial > get_implied_serial(source.seqno())).then_some(next_serial);
    for ((kind, name), counts) in &result.counts {
        loader.put(&kind.key_prefix(COUNTS, name), |out| counts.encode(next_serial, out))?;
    }
    Ok(result)
}

struct Rebuilder<'a, 'b> {
    source: &'a Txn,
    loader: &'a mut BulkLoader<'b>,
    /// Keyed by queue and ordering key.
    key_queues: BTreeMap<(QueueName, String), KeyQueueBuilder>,
    turns: BTreeMap<(QueueName, FlowId), Turn>,
    references: BTreeMap<SharedContentId, u64>,
    keys_without_locator: BTreeSet<Vec<u8>>,
    next_serial: u64,
    result: RebuildResult,
}

impl Rebuilder<'_, '_> {
    fn add_entry(&mut self, kind: QueueKind, row: Row) -> Result<()> {
        let mut key = Decoder(&row.key[1..]);
        let make_error = |expected| Error::malformed_row(&row.key, row.value.len(), expected);
        let name = key.text().ok_or_else(|| make_error("a key that starts with a queue name"))?;
        let id = MessageId::from_canonical(key.0)
            .ok_or_else(|| make_error("a key that ends with a message id"))?;
        let queue = (kind, name.to_owned());
        let entry = Entry::decode(kind.name_entry(name, &id), &row.value)
            .and_then(|entry| entry.read_message(self.source, kind, name).map(|_| entry));
        let Ok(entry) = entry else {
            self.result.lost.insert((queue, id));
            return Ok(());
        };

        self.loader.put(&row.key, |out| *out = row.value)?;
        let metadata = &entry.metadata;
        self.next_serial = self.next_serial.max(metadata.serial.saturating_add(1));
        let is_first_reference = match entry.layout.content {
            ContentLocation::Shared(id) => {
                *self.references.entry(id).and_modify(|count| *count += 1).or_insert(1) == 1
            }
            ContentLocation::Inline | ContentLocation::OutOfLine => true,
        };
        if is_first_reference && let Some(key) = entry.get_content_row_key(kind, name) {
            let body = self.source.get(&key)?.ok_or_else(|| {
                kind.name_entry(name, &id).malformed("expected a content row, found none")
            })?;
            self.loader.put(&key, |out| *out = body)?;
        }
        self.result
            .counts
            .entry(queue.clone())
            .or_default()
            .apply_change(Counts::of_entry(metadata));

        let ordering_key = metadata.key_queue_key(kind);
        // The head of a key queue, which gets the `Ready` key, is known only after the scan.
        for schedule_key in entry.list_schedule_rows(kind).filter(|schedule_key| {
            ordering_key.is_none() || schedule_key.kind != ScheduleKind::Ready
        }) {
            put_id_row(self.loader, &schedule_key.row_key(kind, name).build(), &id)?;
        }
        if let Some(key) = (FlowRows { kind, queue: name }).scheduled_key(metadata) {
            put_id_row(self.loader, &key, &id)?;
        }
        if let Some(key) = metadata.due_work_key().filter(|_| !metadata.is_ready_in_key_queue(kind))
        {
            self.add_to_flow(&queue, key, &id)?;
        }
        let member = KeyQueueMember {
            id,
            key: MemberKey::of(metadata),
            queue_position: metadata.queue_position(),
            is_retrying: metadata.status == EntryStatus::Retry,
        };
        if let Some(ordering_key) = ordering_key {
            self.add_to_key_queue(queue, ordering_key, member)?;
        }
        Ok(())
    }

    /// Does nothing for a work key of the default flow.
    fn add_to_flow(&mut self, queue: &QueueName, key: ScheduleKey, id: &MessageId) -> Result<()> {
        let Some(flow) = key.flow else { return Ok(()) };
        let turn = Turn::for_member(key);
        let earliest = self.turns.entry((queue.clone(), flow)).or_insert(turn);
        *earliest = turn.min(*earliest);
        let rows = FlowRows { kind: queue.0, queue: &queue.1 };
        self.loader.put(&rows.member_key(flow, key).build(), |out| encode_member(key, id, out))
    }

    fn write_turns(&mut self) -> Result<()> {
        for (((kind, name), flow), turn) in &self.turns {
            let rows = FlowRows { kind: *kind, queue: name };
            self.loader.put(&rows.flow_key(*flow).build(), |out| turn.encode_flow_row(out))?;
            let key = rows.turn_key(*flow, *turn).build();
            self.loader.put(&key, |out| turn.encode_turn_row(*flow, out))?;
        }
        Ok(())
    }

    /// A retrying message must be the head. If there is none, the head has the lowest sort key.
    fn add_to_key_queue(
        &mut self,
        queue: QueueName,
        ordering_key: &str,
        mut member: KeyQueueMember,
    ) -> Result<()> {
        let name = KeyQueueName { kind: queue.0, queue: &queue.1, ordering_key };
        let sort_key = member.key.sort_key;
        let first = sort_key.min(member.queue_position);
        let key = (queue.clone(), ordering_key.to_owned());
        let Some(builder) = self.key_queues.get_mut(&key) else {
            self.key_queues.insert(
                key,
                KeyQueueBuilder { last: member.key, head: member, first, has_head_row: false },
            );
            return Ok(());
        };
        if member.is_retrying || !builder.head.is_retrying && sort_key < builder.head.key.sort_key {
            std::mem::swap(&mut builder.head, &mut member);
        }
        builder.first = builder.first.min(first);
        builder.last = if builder.has_head_row { builder.last.max(member.key) } else { member.key };
        builder.has_head_row = true;
        put_id_row(self.loader, &name.member_key(member.key).build(), &member.id)
    }

    fn write_key_queues(&mut self) -> Result<()> {
        for (((kind, name), ordering_key), builder) in std::mem::take(&mut self.key_queues) {
            let KeyQueueBuilder {
                head: KeyQueueMember { id, mut key, is_retrying, .. },
                first,
                last,
                has_head_row,
            } = builder;
            if is_retrying {
                // Its time is that of its next attempt, but it must sort before the other messages.
                key.sort_key.time =
                    Timestamp::from_micros(first.time.as_micros().saturating_sub(1));
            } else {
                put_id_row(self.loader, &key.to_ready_key().row_key(kind, &name).build(), &id)?;
                self.add_to_flow(&(kind, name.clone()), key.to_ready_key(), &id)?;
            }
            let name = KeyQueueName { kind, queue: &name, ordering_key: &ordering_key };
            let row = TailRow { last: if has_head_row { last } else { key }, has_head_row };
            self.loader.put(&name.tail_key().build(), |out| row.encode(out))?;
            if has_head_row {
                self.loader.put(&name.head_key().build(), |out| key.encode(out))?;
            }
        }
        Ok(())
    }

    fn add_dead_letters(&mut self) -> Result<()> {
        for row in self.source.scan(KeyRange::prefix(&DEAD_LETTERS.key())) {
            let row = row?;
            self.result.counts.entry(decode_queue_name(&row)?).or_default().dead += 1;
            self.loader.put(&row.key, |out| *out = row.value)?;
        }
        Ok(())
    }

    /// Finds lost entries by the schedule rows and member rows that still hold their ids.
    fn find_lost_messages(&mut self) -> Result<()> {
        for keyspace in [SCHEDULE, KEY_QUEUE_MEMBERS] {
            for row in self.source.scan(KeyRange::prefix(&keyspace.key())) {
                let row = row?;
                let (kind, name) = decode_queue_name(&row)?;
                let (_, id) = SortKey::decode_id_row(row)?;
                let key = kind.entry_key(&name, &id).build();
                if !self.source.contains(&key)? && !self.keys_without_locator.contains(&*key) {
                    self.result.lost.insert(((kind, name), id));
                }
            }
        }
        Ok(())
    }
}

fn put_id_row(loader: &mut BulkLoader<'_>, key: &[u8], id: &MessageId) -> Result<()> {
    loader.put(key, |out| out.extend_from_slice(id.as_bytes()))
}

/// Decodes the queue of a row in a keyspace that all kinds share.
fn decode_queue_name(row: &Row) -> Result<QueueName> {
    let mut key = Decoder(&row.key[1..]);
    let kind = key.byte().and_then(QueueKind::from_byte);
    kind.zip(key.text().map(str::to_owned)).ok_or_else(|| {
        Error::malformed_row(
            &row.key,
            row.value.len(),
            "a key that starts with a queue's kind and name",
        )
    })
}

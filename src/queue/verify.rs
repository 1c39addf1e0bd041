//! Verifies that entries, schedules, contents, key queues and counts are consistent.

use std::collections::BTreeMap;

use super::counts::{Counts, read_stored_counts};
use super::dead_letter::{Filter, list_dead_letters};
use super::entry::Entry;
use super::flow::{FlowId, FlowRows, encode_member};
use super::key_queue::{KeyQueueName, MemberKey, TailRow};
use super::metadata::{ContentLocation, EntryStatus};
use super::schedule::ScheduleKind;
use super::shared_content::SharedContentId;
use super::{QueueKind, list};
use crate::error::{Error, Result};
use crate::keyspaces::{
    CONTENTS, DEAD_LETTERS, FLOW_INDEXES, FLOWS, KEY_QUEUE_HEADS, KEY_QUEUE_MEMBERS,
    KEY_QUEUE_TAILS, SCHEDULE,
};
use crate::store::{KeyRange, Keyspace, Txn};

/// The number of rows of each kind that the entries refer to. Any other row is an orphan.
#[derive(Default)]
struct ExpectedRowCounts {
    schedule_keys: u64,
    contents: u64,
    references: BTreeMap<SharedContentId, u64>,
    tails: u64,
    heads: u64,
    members: u64,
    flows: u64,
    flow_indexes: u64,
}

/// Reads and verifies every queue. Returns the total counts.
pub(crate) fn verify_queues(txn: &Txn) -> Result<Counts> {
    let mut expected = ExpectedRowCounts::default();
    let mut totals = [Counts::<u64>::default(); 3];
    for ((kind, name), counts) in read_stored_counts(txn)? {
        let mut found = Counts::default();
        for entry in list::scan_entries(txn, kind, &name, None) {
            let entry = entry?;
            expected.verify_entry(txn, kind, &name, &entry)?;
            found.apply_change(Counts::of_entry(&entry.metadata));
        }
        found.dead = count_rows(list_dead_letters(txn, Filter::all().kind(kind).queue(&name)))?;
        if found != counts {
            return Err(Error::Malformed(format!(
                "{kind} {name:?}: stored counts are {counts}, but a scan found {found}"
            )));
        }
        totals[kind as usize] = totals[kind as usize].zip_with(found, u64::saturating_add);
    }

    let dead = totals.iter().map(|total| total.dead).sum();
    for kind in QueueKind::ALL {
        check_row_count(txn, kind.keyspace(), kind.name(), totals[kind as usize].pending)?;
    }
    check_row_count(txn, DEAD_LETTERS, "dead letter", dead)?;
    check_row_count(txn, SCHEDULE, "schedule", expected.schedule_keys)?;
    for (id, &count) in &expected.references {
        let stored = id.read_count(txn)?;
        if stored != Some(count) {
            return Err(Error::Malformed(format!(
                "{id:?}: stored reference count is {stored:?}, but a scan found {count}"
            )));
        }
    }
    let shared_row_count = 2 * expected.references.len() as u64;
    check_row_count(txn, CONTENTS, "content", expected.contents + shared_row_count)?;
    check_row_count(txn, KEY_QUEUE_TAILS, "key queue tail", expected.tails)?;
    check_row_count(txn, KEY_QUEUE_HEADS, "key queue head", expected.heads)?;
    check_row_count(txn, KEY_QUEUE_MEMBERS, "key queue member", expected.members)?;
    check_row_count(txn, FLOWS, "flow", expected.flows)?;
    check_row_count(txn, FLOW_INDEXES, "flow index", expected.flow_indexes)?;
    Ok(totals.into_iter().fold(Counts::default(), |sum, it| sum.zip_with(it, u64::saturating_add)))
}

impl ExpectedRowCounts {
    fn verify_entry(
        &mut self,
        txn: &Txn,
        kind: QueueKind,
        name: &str,
        entry: &Entry,
    ) -> Result<()> {
        let has_entry_id = |key: &[u8]| {
            Ok::<_, Error>(txn.read(key, |id| id == entry.id.as_bytes())? == Some(true))
        };
        let entry_name = kind.name_entry(name, &entry.id);
        let message = entry.read_message(txn, kind, name)?;
        let (flow, expected_flow) = (entry.metadata.flow, FlowId::of(kind, &message));
        if flow != expected_flow {
            return Err(
                entry_name.malformed(format_args!("found {flow:?}, expected {expected_flow:?}"))
            );
        }
        match entry.layout.content {
            ContentLocation::Inline => {}
            ContentLocation::OutOfLine => self.contents += 1,
            ContentLocation::Shared(id) => *self.references.entry(id).or_default() += 1,
        }
        let expected_position = entry.metadata.log_position(kind);
        if let Some(position) = entry.layout.position.filter(|&it| it != expected_position) {
            return Err(entry_name
                .malformed(format_args!("found {position:?}, expected {expected_position:?}")));
        }

        let (metadata, mut is_head) = (&entry.metadata, true);
        if let Some(key) = metadata.key_queue_key(kind) {
            let name = KeyQueueName { kind, queue: name, ordering_key: key };
            let tail = TailRow::load(txn, name)?
                .ok_or_else(|| name.malformed("expected a tail row, found none"))?;
            let head = tail.read_head(txn, name)?;
            is_head = head.sort_key.serial == metadata.serial;
            if is_head {
                if head > tail.last {
                    return Err(name.malformed(format_args!(
                        "head is {head:?}, expected at most {:?}",
                        tail.last
                    )));
                }
                self.tails += 1;
                self.heads += u64::from(tail.has_head_row);
            } else {
                let (status, sort_key, last) =
                    (metadata.status, MemberKey::of(metadata), tail.last);
                if !(status == EntryStatus::Ready && head < sort_key && sort_key <= last) {
                    return Err(entry_name.malformed(format_args!(
                        "found {status:?} at {sort_key:?}, expected Ready in ({head:?}, {last:?}]"
                    )));
                }
                if !has_entry_id(&name.member_key(sort_key).build())? {
                    return Err(entry_name.malformed(format_args!(
                        "expected a member row with its id at {sort_key:?}"
                    )));
                }
                self.members += 1;
            }
        }
        for schedule_key in entry
            .list_schedule_rows(kind)
            .filter(|schedule_key| is_head || schedule_key.kind != ScheduleKind::Ready)
        {
            if !has_entry_id(&schedule_key.row_key(kind, name).build())? {
                return Err(entry_name.malformed(format_args!(
                    "expected a schedule row with its id at {schedule_key:?}"
                )));
            }
            self.schedule_keys += 1;
        }

        let rows = FlowRows { kind, queue: name };
        if let Some(key) = rows.scheduled_key(metadata) {
            let has_row = has_entry_id(&key)?;
            // An entry from format 1 has none, even after it is rewritten.
            if !has_row && flow.is_some() {
                return Err(entry_name.malformed("expected a row for its ordering key's schedule"));
            }
            self.flow_indexes += u64::from(has_row);
        }
        if let Some((flow, key)) = flow.zip(metadata.due_work_key()).filter(|_| is_head) {
            let mut member = Vec::new();
            encode_member(key, &entry.id, &mut member);
            if txn.get(rows.member_key(flow, key))? != Some(member) {
                return Err(
                    entry_name.malformed(format_args!("expected a flow member row at {key:?}"))
                );
            }
            let flow_count = u64::from(rows.verify_turn(txn, flow, key)?);
            self.flows += flow_count;
            self.flow_indexes += 1 + flow_count;
        }
        Ok(())
    }
}

fn count_rows<T>(mut rows: impl Iterator<Item = Result<T>>) -> Result<u64> {
    rows.try_fold(0, |count, row| row.map(|_| count + 1))
}

fn check_row_count(txn: &Txn, keyspace: Keyspace, row_kind: &str, expected: u64) -> Result<()> {
    let found = count_rows(txn.scan(KeyRange::prefix(&keyspace.key())))?;
    (found == expected).ok_or_else(|| {
        Error::Malformed(format!("a scan found {found} {row_kind} rows, expected {expected}"))
    })
}

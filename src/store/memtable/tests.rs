//! Model tests of `WriteBatch` and `MemtableInner` against a `BTreeMap`.

use std::collections::BTreeMap;

use super::arena::Arena;
use super::hash_index::HashIndex;
use super::log::Log;
use super::{ChangeKind, LogView, MemtableInner, WriteBatch};
use crate::env::HUGE_PAGE_SIZE;
use crate::journal::SeqNo;
use crate::keyspaces::{COUNTS, TABLES};
use crate::store::key::{Direction, KeyRange, Keyspace, hash_key};

const SEED: u64 = 7;
const KEYSPACES: [Keyspace; 2] = [TABLES, COUNTS];

/// Each key that has been changed, with its value unless it was removed.
type Model = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

fn make_key(keyspace: Keyspace, number: u16) -> Vec<u8> {
    // In `TABLES` the high byte is the length of a name, so the keys are in several partitions.
    keyspace.key().bytes(&number.to_be_bytes()).to_vec()
}

/// Even keys are absent before the first change, so they are inserted whenever they are absent.
fn stage_random_change(
    rng: &mut fastrand::Rng,
    key_count: u16,
    batch: &mut WriteBatch,
    model: &mut Model,
) {
    let number = rng.u16(..key_count);
    let key = make_key(KEYSPACES[rng.usize(..2)], number);
    let value = (rng.u8(..3) > 0).then(|| vec![rng.u8(..); rng.usize(..3)]);
    let kind = match (&value, model.get(&key)) {
        (None, None) if number.is_multiple_of(2) => return,
        (None, _) => ChangeKind::Remove,
        (Some(_), None) if number.is_multiple_of(2) => ChangeKind::Insert,
        (Some(_), Some(None)) => ChangeKind::Insert,
        (Some(_), _) => ChangeKind::Put,
    };
    batch.stage(kind, &key, |out| out.extend(value.iter().flatten())).unwrap();
    model.insert(key, value);
}

fn assert_matches_model(rng: &mut fastrand::Rng, key_count: u16, view: LogView<'_>, model: &Model) {
    let (keyspace, number) = (KEYSPACES[rng.usize(..2)], rng.u16(..key_count));
    let start = make_key(keyspace, number);
    let actual = view.get(hash_key(&start, SEED), &start).map(|(value, _)| value);
    assert_eq!(actual, model.get(&start).map(Option::as_deref));
    if rng.u8(..4) == 0 {
        let range = KeyRange { start, end: make_key(keyspace, number + rng.u16(1..60)) };
        let direction = if rng.bool() { Direction::Forward } else { Direction::Reverse };
        let (mut remaining, mut actual, mut is_complete) = (range.clone(), Vec::new(), false);
        while !is_complete {
            is_complete = view.visit_puts(&mut remaining, direction, |change| {
                actual.push((change.key.to_vec(), change.value.map(<[u8]>::to_vec)));
                rng.u8(..8) > 0
            });
        }
        if direction == Direction::Reverse {
            actual.reverse();
        }
        let (puts, removals): (Vec<_>, Vec<_>) = model
            .range(range.start..range.end)
            .map(|(key, value)| (key.clone(), value.clone()))
            .partition(|(_, value)| value.is_some());
        assert_eq!(actual, puts);
        assert!(removals.iter().all(|(key, _)| view.try_is_removed(key) == Some(true)));
    }
}

fn assert_net_changes(view: LogView<'_>, model: &Model) {
    let mut actual = Vec::from_iter(view.net_changes().map(|change| (change.key, change.value)));
    actual.sort();
    let expected = model.iter().filter(|(key, value)| value.is_some() || key[2] % 2 == 1);
    assert_eq!(actual, Vec::from_iter(expected.map(|(key, value)| (&key[..], value.as_deref()))));
}

#[test]
fn write_batch_matches_a_map_across_savepoints_and_resets() {
    let (mut rng, mut batch) = (fastrand::Rng::with_seed(1), WriteBatch::default());
    for key_count in [3, 400, 10, 60] {
        let (mut model, mut savepoints) = (Model::new(), Vec::new());
        batch.reset(SEED);
        for _ in 0..5000 {
            match rng.u8(..40) {
                0 | 1 => savepoints.push((batch.savepoint(), model.clone())),
                2 => {
                    if let Some((savepoint, saved_model)) = savepoints.pop() {
                        batch.roll_back(savepoint);
                        model = saved_model;
                    }
                }
                3..20 => assert_matches_model(&mut rng, key_count, batch.changes(), &model),
                _ => stage_random_change(&mut rng, key_count, &mut batch, &mut model),
            }
            let key = make_key(KEYSPACES[rng.usize(..2)], rng.u16(..key_count));
            let actual = batch.get(hash_key(&key, SEED), &key);
            assert_eq!(actual, model.get(&key).map(Option::as_deref));
        }
        assert_net_changes(batch.changes(), &model);
    }
}

#[test]
fn memtable_matches_a_map_as_of_each_commit() {
    let (mut rng, mut memtable, mut batch) =
        (fastrand::Rng::with_seed(2), MemtableInner::default(), WriteBatch::default());
    for (base_seqno, key_count) in [(0, 300), (1000, 4), (2000, 50)] {
        // The model after each commit, and the keys that the commit changed.
        let mut history = vec![(Model::new(), Vec::new())];
        memtable.reset(SEED, SeqNo(base_seqno));
        for count in 1..=1000 {
            let mut model = history[count - 1].0.clone();
            batch.reset(SEED);
            for _ in 0..rng.u8(..6) {
                stage_random_change(&mut rng, key_count, &mut batch, &mut model);
            }
            memtable.apply(&batch);
            history.push((model, Vec::from_iter(batch.keys().map(<[u8]>::to_vec))));

            let snapshot = if rng.bool() { count } else { rng.usize(..count) };
            let seqno = SeqNo(base_seqno + snapshot as u64);
            assert_matches_model(&mut rng, key_count, memtable.as_of(seqno), &history[snapshot].0);
            let (keyspace, number) = (KEYSPACES[rng.usize(..2)], rng.u16(..key_count));
            let range = KeyRange::single(&make_key(keyspace, number));
            let mut later_keys = history[snapshot + 1..].iter().flat_map(|(_, changed)| changed);
            let is_changed = later_keys.any(|key| range.contains(key));
            assert_eq!(memtable.has_changed_in(&[range], seqno), is_changed);

            let key = make_key(KEYSPACES[0], rng.u16(..key_count));
            let (hash, last) = (
                hash_key(&key, SEED),
                history.iter().rposition(|(_, changed)| changed.contains(&key)),
            );
            assert!(memtable.may_contain(hash) || last.is_none());
            let has_changed = memtable.has_changed([(hash, &key[..])].into_iter(), seqno);
            assert_eq!(has_changed, last > Some(snapshot));
            let actual = memtable.get(hash, &key, SeqNo(u64::MAX));
            let value = memtable.get(hash, &key, seqno).map(|(value, _)| value);
            assert_eq!(value, history[snapshot].0.get(&key).map(Option::as_deref));
            let write_seqno =
                actual.map(|(_, offset)| memtable.find_seqno(offset, seqno).0 - base_seqno);
            assert_eq!(write_seqno, last.map(|last| last.max(snapshot) as u64));
        }
        assert_net_changes(memtable.as_of(SeqNo(u64::MAX)), &history[1000].0);
    }
}

#[test]
fn hash_index_distinguishes_keys_with_equal_hashes() {
    let (mut batch, mut index) = (WriteBatch::default(), HashIndex::default());
    let keys = Vec::from_iter((0..100).map(|number| make_key(KEYSPACES[0], number)));
    for key in &keys {
        batch.stage(ChangeKind::Remove, key, |_| ()).unwrap();
    }
    let log = Log(batch.as_record());
    // The last group overflows into the first.
    assert!(log.offsets(0).all(|offset| index.insert(log, u64::MAX, offset).is_none()));
    assert!(
        keys.iter()
            .map(|key| index.find_latest(log, u64::MAX, key, 0))
            .eq(log.offsets(0).map(Some))
    );
    assert_eq!(index.find_latest(log, u64::MAX, &make_key(KEYSPACES[0], 100), 0), None);
}

#[test]
fn memtable_keeps_its_changes_when_it_exceeds_its_mapping() {
    let (mut memtable, mut batch) = (MemtableInner::default(), WriteBatch::default());
    let mut fill = |memtable: &mut MemtableInner, commit_count| {
        memtable.reset(SEED, SeqNo(0));
        for number in 0..commit_count {
            batch.reset(SEED);
            let encode_value = |out: &mut Vec<u8>| out.extend(vec![number as u8; HUGE_PAGE_SIZE]);
            batch.stage(ChangeKind::Put, &make_key(KEYSPACES[0], number), encode_value).unwrap();
            memtable.apply(&batch);
        }
    };
    fill(&mut memtable, 2);
    let mut next = MemtableInner::default();
    next.reserve(memtable.capacity_hint(), 3 * HUGE_PAGE_SIZE);
    assert_eq!(next.capacity(), 3 * HUGE_PAGE_SIZE);
    fill(&mut next, 4);
    let values = next.net_changes().map(|change| change.value.unwrap().to_vec());
    assert!(values.eq((0..4).map(|number| vec![number; HUGE_PAGE_SIZE])));
}

#[test]
fn mapping_grows_in_place_and_is_freed_when_much_too_large() {
    let mut arena = Arena::default();
    // Returns whether no allocation was predicted, and whether the mapping was kept.
    let mut refill = |expected_pages, written_pages| {
        let is_reusable = arena.is_reusable_for(expected_pages * HUGE_PAGE_SIZE);
        arena.clear();
        arena.reserve(expected_pages * HUGE_PAGE_SIZE, 32 * HUGE_PAGE_SIZE);
        let is_kept = matches!(&arena, Arena::Mapped { pages, .. } if pages[1] == 1);
        arena.extend(&vec![1; written_pages * HUGE_PAGE_SIZE]);
        (is_reusable, is_kept)
    };
    assert_eq!(refill(8, 8), (false, false));
    assert_eq!([refill(9, 9), refill(2, 12), refill(12, 12)], [(true, true); 3]);
    assert_eq!(refill(20, 20), (false, true));
    assert_eq!(refill(0, 0), (false, false));
    assert_eq!(arena.capacity(), 0);
}

//! Scans compared with a sorted map, and bounds on the keys that reads examine after a long history.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;

use super::Txn;
use crate::engine::Engine;
use crate::journal::SyncMode;
use crate::keyspaces::{KEY_QUEUE_MEMBERS, TABLES};
use crate::store::key::{Direction, Key, KeyRange, Keyspace};
use crate::store::work_counter::count_examined_keys;
use crate::store::{BlockingPolicy, CommitError, Store};
use crate::testing::Sim;

const DIRECTIONS: [Direction; 2] = [Direction::Forward, Direction::Reverse];
/// One is in the memtable's eager index, and one is not.
const KEYSPACES: [Keyspace; 2] = [TABLES, KEY_QUEUE_MEMBERS];
const HISTORY_LENGTH: u32 = 10_000;
/// For one read that follows another of the same range.
const MAX_REPEATED_KEYS: u64 = 100;
/// A first read also partitions and sorts the last few kilobytes of the log.
const MAX_FIRST_KEYS: u64 = 700;

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

struct TestStore(Engine);

impl TestStore {
    fn new() -> Self {
        Self(Sim::new(0).builder("store").checkpoint_bytes(16 << 20).open().unwrap())
    }

    fn store(&self) -> &Store {
        &self.0.services.store
    }

    /// Returns `false` after a conflict.
    fn try_commit(&self, mut txn: Txn) -> bool {
        let (store, policy) = (self.store(), BlockingPolicy::Always);
        let conflicts = &mut store.track_conflicts(None);
        match store.commit(&mut txn, conflicts, &mut (), SyncMode::Flusher, policy) {
            Ok(_) => true,
            Err(CommitError::Conflict) => false,
            Err(_) => panic!("the commit failed"),
        }
    }

    /// Commits one transaction for each number.
    fn write_each(&self, numbers: Range<u32>, mut write: impl FnMut(&mut Txn, u32)) {
        for number in numbers {
            let mut txn = self.store().begin(None);
            write(&mut txn, number);
            assert!(self.try_commit(txn));
        }
    }
}

fn make_prefix(keyspace: Keyspace, name: &str) -> Key {
    keyspace.key().name(name)
}

fn make_key(prefix: &Key, number: u32) -> Key {
    prefix.clone().bytes(&number.to_be_bytes())
}

/// Returns the key that a scan in `direction` reaches after `number` others.
fn make_nth_key(prefix: &Key, number: u32, direction: Direction) -> Key {
    make_key(prefix, if direction == Direction::Forward { number } else { !number })
}

fn put_key(txn: &mut Txn, key: &Key) {
    txn.put(key, |out| out.push(0)).unwrap();
}

fn find_first_key(txn: &Txn, prefix: &Key, direction: Direction) -> Vec<u8> {
    let mut scan = txn.scan(KeyRange::prefix(prefix));
    scan.read_next(direction, |key, _| Ok(key.to_vec())).unwrap().unwrap()
}

#[track_caller]
fn assert_first_key(txn: &Txn, prefix: &Key, direction: Direction, expected: &Key, max_keys: u64) {
    let key_count =
        count_examined_keys(|| assert_eq!(find_first_key(txn, prefix, direction), **expected));
    assert!(key_count <= max_keys, "examined {key_count} keys, expected at most {max_keys}");
}

/// Reads a random range from random ends, and stops at a random row.
fn assert_scan_matches(rng: &mut Rng, txn: &Txn, model: &Model, prefixes: &[Key]) {
    let prefix = &prefixes[rng.usize(..prefixes.len())];
    let range = match rng.u8(..4) {
        0 => KeyRange::prefix(&prefix[..1]),
        1 => KeyRange::prefix(prefix),
        _ => {
            let start = rng.u32(..300);
            let [start, end] = [start, start + rng.u32(..200)].map(|end| make_key(prefix, end));
            KeyRange { start: start.to_vec(), end: end.to_vec() }
        }
    };
    let mut expected = model.range(range.start.clone()..range.end.clone());
    let (mut scan, back_weight) = (txn.scan(range), rng.u8(..=2));
    for _ in 0..[2, 30, 1000][rng.usize(..3)] {
        let direction = DIRECTIONS[usize::from(rng.u8(..2) < back_weight)];
        let row = direction.take_next(&mut scan).transpose().unwrap();
        let row = row.as_ref().map(|row| (&row.key, &row.value));
        assert_eq!(row, direction.take_next(&mut expected));
    }
}

/// Puts or removes adjacent keys, so that scans cache ranges that later puts fall into.
fn change_random_keys(rng: &mut Rng, txn: &mut Txn, model: &mut Model, prefixes: &[Key]) {
    let (prefix, is_put) = (&prefixes[rng.usize(..prefixes.len())], rng.bool());
    let (start, max_count) = (rng.u32(..300), if rng.bool() { 3 } else { 120 });
    for key in (start..start + rng.u32(1..max_count)).map(|number| make_key(prefix, number)) {
        if is_put {
            let value = vec![rng.u8(..); if rng.u8(..100) == 0 { 2000 } else { rng.usize(..3) }];
            txn.put(&key, |out| out.extend(&value)).unwrap();
            model.insert(key.to_vec(), value);
        } else {
            txn.remove(&key).unwrap();
            model.remove(&*key);
        }
    }
}

#[test]
fn scans_match_a_map_across_checkpoints_rollbacks_and_old_snapshots() {
    let short_names = ["a", "b", "a name that is longer than the head of a prefix"];
    // Their lengths take two bytes, and the first two tables share a partition.
    let long_names = [format!("{:0>128}", 1), format!("{:0>128}", 2), "0".repeat(256)];
    for (seed, keyspace) in (0..5).zip(KEYSPACES.into_iter().cycle()) {
        let names = if seed < 4 { short_names } else { long_names.each_ref().map(String::as_str) };
        let (store, rng) = (TestStore::new(), &mut Rng::with_seed(seed));
        let prefixes = &names.map(|name| make_prefix(keyspace, name));
        let (mut model, mut snapshots) = (Model::new(), Vec::new());
        for _ in 0..150 {
            let (mut txn, mut savepoints) = (store.store().begin(None), Vec::new());
            for _ in 0..rng.u8(..16) {
                match rng.u8(..8) {
                    0 => savepoints.push((txn.savepoint(), model.clone())),
                    1 if let Some((savepoint, saved_model)) = savepoints.pop() => {
                        txn.roll_back(savepoint);
                        model = saved_model;
                    }
                    2..5 => change_random_keys(rng, &mut txn, &mut model, prefixes),
                    _ => assert_scan_matches(rng, &txn, &model, prefixes),
                }
            }
            assert!(store.try_commit(txn));
            if rng.u8(..20) == 0 {
                store.store().checkpoint().unwrap();
            }
            snapshots.push((store.store().read_latest(), model.clone()));
            if snapshots.len() > 6 {
                snapshots.swap_remove(rng.usize(..snapshots.len()));
            }
            for _ in 0..4 {
                let (snapshot, model) = &snapshots[rng.usize(..snapshots.len())];
                assert_scan_matches(rng, snapshot, model, prefixes);
            }
        }
    }
}

#[test]
fn a_scan_after_the_snapshot_advances_sees_a_new_row_among_its_own_removals() {
    let (store, prefix) = (TestStore::new(), &make_prefix(TABLES, "t"));
    store.write_each(0..50, |txn, number| put_key(txn, &make_key(prefix, 2 * number)));
    let mut txn = store.store().begin(None);
    for number in 0..49 {
        txn.remove(&make_key(prefix, 2 * number)).unwrap();
    }
    assert_eq!(find_first_key(&txn, prefix, Direction::Forward), *make_key(prefix, 98));
    store.write_each(51..52, |txn, number| put_key(txn, &make_key(prefix, number)));
    txn.advance_snapshot(None, store.store().applied_seqno());
    assert_eq!(find_first_key(&txn, prefix, Direction::Forward), *make_key(prefix, 51));
}

#[test]
fn a_first_scan_does_not_examine_the_rows_that_the_memtable_added_and_removed() {
    let prefix = &make_prefix(TABLES, "t");
    // A multiplier of 1 is a FIFO queue, and the other gives the keys of a priority queue.
    for (multiplier, direction) in [1, 0x9e37_79b9].into_iter().zip(DIRECTIONS) {
        let get_key = |number: u32| make_key(prefix, number.wrapping_mul(multiplier));
        let store = TestStore::new();
        store.write_each(0..10, |txn, number| put_key(txn, &get_key(number)));
        store.write_each(0..HISTORY_LENGTH, |txn, number| {
            txn.remove(&get_key(number)).unwrap();
            put_key(txn, &get_key(number + 10));
        });
        let live_keys = (HISTORY_LENGTH..HISTORY_LENGTH + 10).map(get_key);
        let expected = &live_keys.min_by(|left, right| direction.compare(left, right)).unwrap();
        for max_keys in [MAX_FIRST_KEYS, MAX_REPEATED_KEYS] {
            assert_first_key(&store.store().read_latest(), prefix, direction, expected, max_keys);
        }
    }
}

#[test]
fn a_first_scan_sorts_many_puts_as_of_its_snapshot() {
    const ROW_COUNT: u32 = 2 * HISTORY_LENGTH;
    let (store, prefix) = (TestStore::new(), &make_prefix(TABLES, "t"));
    // A third of the keys are equal in the first eight bytes after the prefix.
    let get_key = |number: u32| {
        let padding = &[0; 8][..number as usize % 3 * 4];
        make_key(&prefix.clone().bytes(padding), number.wrapping_mul(0x9e37_79b9))
    };
    let list_keys =
        |txn: &Txn| Vec::from_iter(txn.scan(KeyRange::prefix(prefix)).map(|row| row.unwrap().key));
    store.write_each(0..ROW_COUNT, |txn, number| put_key(txn, &get_key(number)));
    let snapshot = store.store().read_latest();
    store.write_each(0..1000, |txn, number| txn.remove(&get_key(number)).unwrap());
    for (view, first_number) in [(snapshot, 0), (store.store().read_latest(), 1000)] {
        let mut expected =
            Vec::from_iter((first_number..ROW_COUNT).map(|row| get_key(row).to_vec()));
        expected.sort();
        assert_eq!(list_keys(&view), expected);
    }
}

#[test]
fn a_pop_does_not_examine_the_rows_of_earlier_pops() {
    const POP_COUNT: u32 = 1000;
    for (keyspace, direction) in KEYSPACES.into_iter().zip(DIRECTIONS) {
        let (store, prefix) = (TestStore::new(), &make_prefix(keyspace, "t"));
        let get_key = |number| make_nth_key(prefix, number, direction);
        let pop_row = |txn: &mut Txn, number| {
            assert_first_key(txn, prefix, direction, &get_key(number), MAX_REPEATED_KEYS);
            txn.remove(&get_key(number)).unwrap();
        };
        store.write_each(0..3 * POP_COUNT + 1, |txn, number| put_key(txn, &get_key(number)));
        store.store().checkpoint().unwrap();
        store.write_each(0..POP_COUNT, pop_row);
        let old_snapshot = store.store().read_latest();
        store.write_each(POP_COUNT..2 * POP_COUNT, pop_row);
        assert_first_key(&old_snapshot, prefix, direction, &get_key(POP_COUNT), MAX_REPEATED_KEYS);

        let mut txn = store.store().begin(None);
        for number in 2 * POP_COUNT..3 * POP_COUNT {
            pop_row(&mut txn, number);
        }
    }
}

#[test]
fn only_the_first_scan_examines_the_tombstones_of_a_newer_run() {
    const REMOVED_COUNT: u32 = 500;
    for direction in DIRECTIONS {
        let (store, prefix) = (TestStore::new(), &make_prefix(TABLES, "t"));
        let get_key = |number| make_nth_key(prefix, number, direction);
        store.write_each(0..HISTORY_LENGTH, |txn, number| put_key(txn, &get_key(number)));
        store.store().checkpoint().unwrap();
        store.write_each(0..REMOVED_COUNT, |txn, number| txn.remove(&get_key(number)).unwrap());
        store.store().checkpoint().unwrap();
        let snapshot = &store.store().read_latest();
        let first_count = count_examined_keys(|| _ = find_first_key(snapshot, prefix, direction));
        assert_eq!(first_count, u64::from(REMOVED_COUNT));
        assert_first_key(snapshot, prefix, direction, &get_key(REMOVED_COUNT), 1);
    }
}

#[test]
fn an_old_snapshot_does_not_examine_the_later_overwrites_of_a_key() {
    let (store, prefix) = (TestStore::new(), &make_prefix(TABLES, "t"));
    let mut snapshots = Vec::new();
    for start in (0..HISTORY_LENGTH).step_by(1000) {
        store.write_each(start..start + 1000, |txn, number| {
            for key_number in 0..3 {
                txn.put(&make_key(prefix, key_number), |out| out.extend(number.to_be_bytes()))
                    .unwrap();
            }
        });
        snapshots.push((store.store().read_latest(), start + 999));
    }
    let key = &make_key(prefix, 0);
    for (snapshot, number) in &snapshots {
        let assert_value = || assert_eq!(snapshot.get(key).unwrap().unwrap(), number.to_be_bytes());
        assert!(count_examined_keys(assert_value) <= MAX_REPEATED_KEYS);
    }
    for (snapshot, _) in &snapshots {
        find_first_key(snapshot, prefix, Direction::Forward);
        assert_first_key(snapshot, prefix, Direction::Forward, key, MAX_REPEATED_KEYS);
    }
}

#[test]
fn a_scan_and_its_validation_do_not_examine_the_writes_to_another_table() {
    let store = TestStore::new();
    let [prefix, other_prefix] = &["t", "u"].map(|name| make_prefix(TABLES, name));
    let write_other_table = || {
        store.write_each(0..HISTORY_LENGTH, |txn, row| put_key(txn, &make_key(other_prefix, row)));
    };
    let key = &make_key(prefix, 5);
    store.write_each(0..1, |txn, _| put_key(txn, key));
    write_other_table();
    // The scan reads up to key 5, so only a put of a lower key conflicts with it.
    for (number, should_commit) in [(6, true), (4, false)] {
        let mut txn = store.store().begin(None);
        assert_first_key(&txn, prefix, Direction::Forward, key, MAX_FIRST_KEYS);
        put_key(&mut txn, key);
        store.write_each(0..1, |txn, _| put_key(txn, &make_key(prefix, number)));
        write_other_table();
        let key_count = count_examined_keys(|| assert_eq!(store.try_commit(txn), should_commit));
        assert!(key_count <= MAX_FIRST_KEYS);
    }
}

//! The index compared with a sorted map, using blocks and shards of a few rows.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;

use super::manifest::KeyspaceManifest;
use super::run::RunStats;
use super::{Index, LsmTree, OnCorruption, TreeVersion, decode_record_time};
use crate::env::BLOCK_SIZE;
use crate::error::Result;
use crate::journal::RecoveryPoint;
use crate::keyspaces::{DEAD_LETTERS, DEDUP, TABLES};
use crate::message::Timestamp;
use crate::store::golden_tests::{IDENTITY, new_index, sizes};
use crate::store::key::{Direction, KeyRange, Keyspace, hash_key};
use crate::store::memtable::Change;
use crate::testing::SimDisk;

const PATH: &str = "index";
const KEYSPACE: Keyspace = TABLES;
/// Results in blocks of 64 bytes, shards of 128, and blobs for values of over 16.
const TINY_CHECKPOINT_BYTES: u64 = 1 << 10;

type Model = BTreeMap<Vec<u8>, Vec<u8>>;
type Batch = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

struct TestHarness {
    disk: SimDisk,
    checkpoint_bytes: u64,
    index: Index,
    model: Model,
}

impl TestHarness {
    fn new(checkpoint_bytes: u64) -> Self {
        let disk = SimDisk::new(0);
        let index = new_index(&disk, PATH, checkpoint_bytes);
        Self { disk, checkpoint_bytes, index, model: Model::new() }
    }

    fn try_write_batch(&mut self, batch: &Batch, cutoff: Option<Timestamp>) -> Result<()> {
        let changes =
            batch.iter().rev().map(|(key, value)| Change { key, value: value.as_deref() });
        let seqno = self.index.recovery_point().seqno.next();
        self.index.checkpoint(
            changes,
            Default::default(),
            RecoveryPoint { seqno, position: 0 },
            cutoff,
        )?;
        self.index.sync_commit().map(drop)
    }

    fn write_batch(&mut self, batch: Batch, cutoff: Option<Timestamp>) {
        self.try_write_batch(&batch, cutoff).unwrap();
        self.update_model(batch);
    }

    fn update_model(&mut self, batch: Batch) {
        for (key, value) in batch {
            match value {
                Some(value) => self.model.insert(key, value),
                None => self.model.remove(&key),
            };
        }
        let floor = self.index.tree_version().dedup_retention.floor();
        self.model.retain(|key, value| {
            Keyspace::of(key) == KEYSPACE || decode_record_time(value) > floor
        });
    }

    /// Simulates a power failure after `operation_count` disk operations of a checkpoint, which
    /// must be atomic.
    fn crash_during_write(&mut self, batch: Batch, operation_count: u64) {
        let seqno_before = self.index.recovery_point().seqno;
        self.disk.halt_after(operation_count);
        let has_succeeded = self.try_write_batch(&batch, None).is_ok();
        self.index.stop_writes();
        self.disk.crash();
        self.index = open_index(&self.disk, self.checkpoint_bytes, OnCorruption::Fail).unwrap();
        self.index.make_writable().unwrap();
        if has_succeeded || self.index.recovery_point().seqno > seqno_before {
            self.update_model(batch);
        }
    }

    fn compact_until_idle(&mut self) {
        while self.index.needs_compaction() {
            self.index.compact(None).unwrap();
            self.index.sync_commit().unwrap();
        }
    }

    fn manifest(&self) -> Arc<KeyspaceManifest> {
        self.index.tree_version().trees[KEYSPACE.index()].manifest.clone()
    }
}

fn open_index(disk: &SimDisk, checkpoint_bytes: u64, on_corruption: OnCorruption) -> Result<Index> {
    Index::open(disk.open_file(PATH), Path::new(PATH), sizes(checkpoint_bytes), on_corruption)
}

fn get_value(version: &TreeVersion, key: &[u8]) -> Option<Vec<u8>> {
    version.get(hash_key(key, IDENTITY.salt), key, <[u8]>::to_vec).unwrap()
}

fn collect_rows(tree: &LsmTree, range: &KeyRange, direction: Direction) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut rows = Vec::new();
    let visit = |key: &[u8], value: &[u8]| {
        rows.push((key.to_vec(), value.to_vec()));
        Ok(true)
    };
    tree.scan(range, direction, visit).unwrap();
    rows
}

fn read_model(tree: &LsmTree) -> Model {
    Model::from_iter(collect_rows(tree, &tree.key_range(), Direction::Forward))
}

fn make_key(keyspace: Keyspace, number: u64) -> Vec<u8> {
    keyspace.key().bytes(&number.to_be_bytes()).to_vec()
}

/// Keys that often repeat, are prefixes of one another, or differ only near the end or in length.
fn key_strategy(keyspace: Keyspace) -> impl Strategy<Value = Vec<u8>> {
    let segment = prop::sample::select(vec![&b"\0"[..], b"a", b"b", b"\xff", b"a/long/path/"]);
    vec(segment, 0..5).prop_map(move |segments| keyspace.key().bytes(&segments.concat()).to_vec())
}

fn batch_strategy() -> impl Strategy<Value = Batch> {
    let value = prop_oneof![5 => vec(any::<u8>(), 0..8), 1 => vec(any::<u8>(), 15..19)];
    let rows =
        |size| btree_map(key_strategy(KEYSPACE), prop::option::weighted(0.85, value.clone()), size);
    prop_oneof![4 => rows(0..12), 1 => rows(0..150)]
}

#[derive(Clone, Debug)]
enum Step {
    Write(Batch),
    CrashDuringWrite(Batch, u64),
    /// Deletes this many of the first rows, as a queue does.
    DeleteFirst(usize),
    PutDedupRecords(Vec<Vec<u8>>),
    /// Expires the records that are at least this many steps old.
    ExpireDedupRecords(i64),
    Compact,
}

fn step_strategy() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => batch_strategy().prop_map(Step::Write),
        2 => (batch_strategy(), 0..16u64)
            .prop_map(|(batch, operation_count)| Step::CrashDuringWrite(batch, operation_count)),
        1 => (0..100usize).prop_map(Step::DeleteFirst),
        4 => vec(key_strategy(DEDUP), 0..40).prop_map(Step::PutDedupRecords),
        1 => (0..20i64).prop_map(Step::ExpireDedupRecords),
        1 => Just(Step::Compact),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..crate::proptest_config::config() })]

    #[test]
    fn the_index_behaves_as_a_sorted_map(
        steps in vec((step_strategy(), key_strategy(KEYSPACE), key_strategy(KEYSPACE)), 0..60),
    ) {
        let mut harness = TestHarness::new(TINY_CHECKPOINT_BYTES);
        for ((step, start, end), now) in steps.into_iter().zip(0..) {
            let mut extra_keys = Vec::from_iter(harness.model.keys().cloned());
            match step {
                Step::Write(batch) => harness.write_batch(batch, None),
                Step::CrashDuringWrite(batch, count) => harness.crash_during_write(batch, count),
                Step::DeleteFirst(count) => {
                    let keys = harness.model.keys().filter(|key| Keyspace::of(key) == KEYSPACE);
                    let batch = keys.take(count).map(|key| (key.clone(), None)).collect();
                    harness.write_batch(batch, None);
                }
                Step::PutDedupRecords(keys) => {
                    let time = Timestamp::from_micros(now).to_bytes().to_vec();
                    let batch = keys.into_iter().map(|key| (key, Some(time.clone()))).collect();
                    harness.write_batch(batch, None);
                }
                Step::ExpireDedupRecords(age) => {
                    harness.write_batch(Batch::new(), Some(Timestamp::from_micros(now - age)));
                }
                Step::Compact => harness.compact_until_idle(),
            }

            let (version, range) = (harness.index.tree_version(), KeyRange { start, end });
            extra_keys.extend([range.start.clone(), range.end.clone()]);
            for key in harness.model.keys().chain(&extra_keys) {
                prop_assert_eq!(get_value(&version, key), harness.model.get(key).cloned());
            }
            let tree = &version.trees[KEYSPACE.index()];
            for range in [range, tree.key_range()] {
                let mut expected = Vec::from_iter(harness.model.clone());
                expected.retain(|(key, _)| range.contains(key));
                prop_assert_eq!(&collect_rows(tree, &range, Direction::Forward), &expected);
                expected.reverse();
                prop_assert_eq!(collect_rows(tree, &range, Direction::Reverse), expected);
            }
            for tree in &version.trees {
                tree.verify(IDENTITY.salt).unwrap();
            }
        }
    }
}

/// Each checkpoint changes twenty of `key_count` keys, chosen at random.
fn write_random_rows(harness: &mut TestHarness, checkpoint_count: u64, key_count: u64) {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..checkpoint_count {
        let make_row = |_| {
            let value = (rng.u8(..10) > 0).then(|| round.to_be_bytes().repeat(5));
            (make_key(KEYSPACE, rng.u64(..key_count)), value)
        };
        harness.write_batch((0..20).map(make_row).collect(), None);
    }
}

/// Writes `batch`, and returns the totals of the runs that its checkpoint has added to `keyspace`.
fn measure_checkpoint(harness: &mut TestHarness, keyspace: Keyspace, batch: &Batch) -> RunStats {
    let previous = harness.index.tree_version().trees[keyspace.index()].manifest.clone();
    harness.try_write_batch(batch, None).unwrap();
    let next_block = previous.runs().map(|run| run.all_block_numbers().end).max().unwrap_or(0);
    let version = harness.index.tree_version();
    let runs = version.trees[keyspace.index()].manifest.runs();
    RunStats::of_runs(runs.filter(|run| run.first_block >= next_block))
}

#[test]
fn random_keys_are_rewritten_only_a_few_times_and_leave_few_runs() {
    let mut harness = TestHarness::new(1 << 20);
    let (mut rng, mut written_rows) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..100 {
        let rows = (0..200).map(|_| (make_key(KEYSPACE, rng.u64(..)), Some(vec![0; 200])));
        written_rows += measure_checkpoint(&mut harness, KEYSPACE, &rows.collect()).row_count;
        assert!(harness.manifest().shards.iter().all(|runs| runs.len() <= 8));
    }
    assert!(harness.manifest().shards.len() >= 16);
    assert!(written_rows <= 8 * 100 * 200, "{written_rows} rows were written");
}

#[test]
fn messages_with_random_keys_are_written_less_than_three_times() {
    let mut harness = TestHarness::new(1 << 20);
    let (mut rng, mut written_rows) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..40 {
        let rows = (0..400).map(|_| (make_key(DEAD_LETTERS, rng.u64(..)), Some(vec![0; 200])));
        written_rows += measure_checkpoint(&mut harness, DEAD_LETTERS, &rows.collect()).row_count;
    }
    assert!(written_rows < 3 * 40 * 400, "{written_rows} rows were written");
}

#[test]
fn a_log_is_written_about_once_and_consumed_without_tombstones() {
    const ROW_COUNT: u64 = 3000;
    let (mut harness, mut written) = (TestHarness::new(16 << 20), RunStats::default());
    for round in 0..14 {
        let list_keys = |round| (0..ROW_COUNT).map(move |row| round * ROW_COUNT + row);
        let puts = (round < 8).then_some(round).into_iter().flat_map(list_keys);
        let deletions = round.checked_sub(6).into_iter().flat_map(list_keys);
        let batch = (puts.map(|number| (make_key(KEYSPACE, number), Some(vec![0; 600]))))
            .chain(deletions.map(|number| (make_key(KEYSPACE, number), None)));
        written = written + measure_checkpoint(&mut harness, KEYSPACE, &batch.collect());
    }
    assert!(harness.manifest().is_empty());
    assert_eq!(written.tombstone_count, 0);
    assert!(written.row_count <= 8 * ROW_COUNT * 5 / 4, "{written:?}");
}

#[test]
fn scans_of_the_current_version_cause_a_shard_to_be_merged_into_one_run() {
    let mut harness = TestHarness::new(16 << 20);
    let (sender, receiver) = crossbeam_channel::bounded(1);
    harness.index.enable_read_compaction(sender);
    let mut write_rows = |row_count| {
        let rows = (0..row_count).map(|number| (make_key(KEYSPACE, number), Some(vec![0; 100])));
        harness.write_batch(rows.collect(), None);
        harness.index.tree_version()
    };
    let [_, replaced, current] = [1000, 100, 50].map(&mut write_rows);
    let seek_repeatedly = |version: &TreeVersion, seek_count| {
        let tree = &version.trees[KEYSPACE.index()];
        assert!(tree.manifest.shards[0].len() > 1);
        for _ in 0..seek_count {
            tree.scan(&tree.key_range(), Direction::Forward, |_, _| Ok(false)).unwrap();
        }
        (receiver.try_recv().is_ok(), harness.index.needs_compaction())
    };
    assert_eq!(seek_repeatedly(&replaced, 2000), (false, false));
    assert_eq!(seek_repeatedly(&current, 100), (false, false));
    assert_eq!(seek_repeatedly(&current, 1000), (true, true));
    harness.compact_until_idle();
    assert_eq!(harness.manifest().runs().count(), 1);
    assert_eq!(read_model(&harness.index.tree_version().trees[KEYSPACE.index()]), harness.model);
}

#[test]
fn a_queue_accumulates_neither_tombstones_nor_shards() {
    let mut harness = TestHarness::new(16 << 10);
    let make_entry = |number| (make_key(KEYSPACE, number), Some(vec![0; 20]));
    harness.write_batch((0..1000).map(make_entry).collect(), None);
    let initial_shards = harness.manifest().shards.len();
    for first in (0..4000).step_by(25) {
        // One entry in a hundred is never deleted.
        let completed = (first..first + 25).filter(|number| number % 100 > 0);
        let deletions = completed.map(|number| (make_key(KEYSPACE, number), None));
        let insertions = (first + 1000..first + 1025).map(make_entry);
        harness.write_batch(deletions.chain(insertions).collect(), None);
        let manifest = harness.manifest();
        assert!(RunStats::of_runs(manifest.runs()).tombstone_count <= 25);
        let shard_count = manifest.shards.len();
        assert!(shard_count <= initial_shards * 3 / 2, "{shard_count} of {initial_shards}");
    }
}

#[test]
fn a_lost_block_never_exposes_rows_that_it_overwrote_or_deleted() {
    let mut harness = TestHarness::new(64 << 10);
    write_random_rows(&mut harness, 30, 600);
    assert!(harness.manifest().shards.iter().any(|runs| runs.len() > 1));
    let TestHarness { disk, checkpoint_bytes, index, model } = harness;
    index.close().unwrap();

    let (intact_file, mut cases_with_loss) = (disk.read(PATH).unwrap(), 0);
    for page in 4..intact_file.len() / BLOCK_SIZE {
        let mut corrupt_file = intact_file.clone();
        corrupt_file[page * BLOCK_SIZE + 9] ^= 1;
        disk.write(PATH, corrupt_file);
        let Ok(index) = open_index(&disk, checkpoint_bytes, OnCorruption::Skip) else { continue };
        let mut version = index.open_tree_version().unwrap();
        let corrupt_ranges = version.trees[KEYSPACE.index()].repair().unwrap();
        cases_with_loss += usize::from(!corrupt_ranges.is_empty());

        let saved = read_model(&version.trees[KEYSPACE.index()]);
        for key in (0..600).map(|number| make_key(KEYSPACE, number)) {
            let is_reported = corrupt_ranges.iter().any(|corrupt| corrupt.range.contains(&key));
            assert_eq!(get_value(&version, &key).as_ref(), saved.get(&key));
            assert!(saved.get(&key) == model.get(&key) || is_reported && !saved.contains_key(&key));
        }
    }
    assert!(cases_with_loss >= 5, "{cases_with_loss}");
}

#[test]
fn a_lost_block_of_dedup_records_hides_no_record_with_a_later_time() {
    let make_record = |number, time, suffix: &[u8]| {
        let value = [&Timestamp::from_micros(time).to_bytes(), suffix].concat();
        (make_key(DEDUP, number), Some(value))
    };
    let mut harness = TestHarness::new(16 << 20);
    harness.write_batch((0..5000).map(|number| make_record(2 * number, 2000, b"")).collect(), None);
    harness.write_batch([make_record(1, 1000, b"a late retry")].into(), None);
    let TestHarness { disk, checkpoint_bytes, index, mut model } = harness;
    index.close().unwrap();
    let mut file = disk.read(PATH).unwrap();
    let offset = file.windows(12).position(|bytes| bytes == b"a late retry").unwrap();
    file[offset] ^= 1;
    disk.write(PATH, file);

    let index = open_index(&disk, checkpoint_bytes, OnCorruption::Skip).unwrap();
    let mut version = index.open_tree_version().unwrap();
    let tree = &mut version.trees[DEDUP.index()];
    let corrupt_ranges = tree.repair().unwrap();
    let lost_times = Vec::from_iter(corrupt_ranges.iter().map(|range| range.newest_record_time));
    assert_eq!(lost_times, [Some(Timestamp::from_micros(1000))]);
    model.remove(&make_key(DEDUP, 1));
    assert_eq!(read_model(tree), model);
    assert!(model.iter().all(|(key, value)| get_value(&version, key).as_ref() == Some(value)));
}

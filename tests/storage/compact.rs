//! `compact` erases deleted data from every file, and loses nothing else.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use onceward::testing::{Fault, Sim};
use onceward::{
    Answer, Builder, CompactionProgress, Engine, Envelope, Error, Filter, Inbox, Raw, Reject,
    Table, Transaction,
};

use crate::support::*;

/// In every deleted key and value.
const MARKER: &str = "SECRET";
const CUSTOMERS: Table<str, [u8], Raw> = Table::new("customers");
const INBOX: &str = "in";
/// Inline, a blob within a page, and a blob of several pages.
const VALUE_SIZES: [usize; 3] = [20, 1500, 9000];
const CUSTOMER_COUNT: usize = 90;

type Files = BTreeMap<PathBuf, Vec<u8>>;

fn configure(builder: Builder) -> Builder {
    builder.checkpoint_bytes(64 << 10).inbox(Inbox::new(INBOX).pull())
}

fn open_configured(sim: &Sim) -> Engine {
    configure(sim.builder(DIR)).open().unwrap()
}

fn read_simulated_files(sim: &Sim) -> Files {
    let files = sim.disk().files().into_iter();
    files.filter_map(|path| Some((path.clone(), sim.disk().read(path)?))).collect()
}

fn read_real_files(directory: &Path) -> Files {
    let paths = directory.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter_map(|path| Some((path.clone(), std::fs::read(path).ok()?))).collect()
}

fn find_text(files: Files, text: &str) -> Vec<PathBuf> {
    let has_text = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains(text);
    files.into_iter().filter(|(_, bytes)| has_text(bytes)).map(|(path, _)| path).collect()
}

#[track_caller]
fn assert_erased(files: Files) {
    assert_eq!(find_text(files, MARKER), Vec::<PathBuf>::new());
}

fn make_secret(size: usize) -> Vec<u8> {
    MARKER.repeat(size / MARKER.len()).into_bytes()
}

/// Returns the keys of a row that is deleted, and of its neighbour, which is overwritten. The long
/// common prefix puts the marker into fences and into redb's branch keys.
fn make_keys(index: usize) -> [[String; 2]; 2] {
    [MARKER, "kept"].map(|text| ["a", "b"].map(|suffix| format!("{index:04}-{text}-{suffix}")))
}

/// Writes marked rows, messages and dead letters over many checkpoints, and deletes them. The last
/// deletions are only in the journal.
fn write_and_delete_secrets(engine: &Engine) {
    for index in 0..CUSTOMER_COUNT {
        let secret = make_secret(VALUE_SIZES[index % VALUE_SIZES.len()]);
        let make_message = |tx: &Transaction, kind: &str| {
            Envelope::new(make_id(format!("{kind}-{index}")), secret.clone()).sent_at(tx.now())
        };
        let write = |tx: &mut Transaction| {
            for key in make_keys(index).as_flattened() {
                tx.put(CUSTOMERS, key, &secret)?;
            }
            tx.deliver(INBOX, make_message(tx, "pending"))?;
            tx.add_dead_letter(INBOX, make_message(tx, "dead"), Reject::new("declined"))
        };
        engine.transact(write).unwrap();
    }
    engine.discard_all(Filter::all()).unwrap();
    for index in 0..CUSTOMER_COUNT {
        let [deleted, overwritten] = make_keys(index);
        let delete = |tx: &mut Transaction| {
            deleted.iter().try_for_each(|key| tx.remove(CUSTOMERS, key).map(drop))?;
            let value = vec![b'x'; VALUE_SIZES[index / 3 % VALUE_SIZES.len()]];
            overwritten.iter().try_for_each(|key| tx.put(CUSTOMERS, key, &value))?;
            tx.cancel(INBOX, &make_id(format!("pending-{index}")))
        };
        engine.transact(delete).unwrap();
    }
}

#[track_caller]
fn assert_customers_intact(engine: &Engine) {
    let view = engine.snapshot().unwrap();
    let rows: Vec<_> = view.range(CUSTOMERS, ..).unwrap().map(Result::unwrap).collect();
    let expected = (0..CUSTOMER_COUNT).flat_map(|index| {
        let [_, keys] = make_keys(index);
        keys.map(|key| (key, vec![b'x'; VALUE_SIZES[index / 3 % VALUE_SIZES.len()]]))
    });
    assert!(rows == Vec::from_iter(expected));
}

fn create_store_with_secrets(seed: u64) -> (Sim, Engine) {
    let sim = Sim::new(seed);
    let engine = open_configured(&sim);
    write_and_delete_secrets(&engine);
    (sim, engine)
}

/// Compacts while two threads commit, and checks that all their commits are kept.
fn compact_with_concurrent_writers(engine: &Engine, read_files: impl Fn() -> Files) -> u64 {
    write_and_delete_secrets(engine);
    assert!(find_text(read_files(), MARKER).len() > 1);
    let (next_row, is_done) = (AtomicU64::new(0), AtomicBool::new(false));
    let files = std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_done.load(Ordering::SeqCst) {
                    let row = next_row.fetch_add(1, Ordering::SeqCst);
                    put_row(engine, row, [100, 2000][row as usize % 2]).unwrap();
                }
            });
        }
        let result = engine.compact_with(Duration::MAX, |_| {
            let row = next_row.load(Ordering::SeqCst);
            wait_until(|| next_row.load(Ordering::SeqCst) > row + 2);
        });
        let files = read_files();
        is_done.store(true, Ordering::SeqCst);
        result.map(|_| files)
    });
    assert_erased(files.unwrap());
    assert_rows(engine, 0..next_row.load(Ordering::SeqCst));
    next_row.into_inner()
}

#[test]
fn deleted_data_is_in_no_file_of_a_real_store_with_concurrent_writers() {
    let directory = tempfile::tempdir().unwrap();
    let make_builder = || configure(Engine::builder(directory.path()));
    let engine = make_builder().open().unwrap();
    let row_count = compact_with_concurrent_writers(&engine, || read_real_files(directory.path()));
    assert!(matches!(make_builder().open(), Err(Error::InUse(_))));
    let index = std::fs::File::open(directory.path().join("index")).unwrap();
    assert!(index.try_lock().is_err(), "the new index is not locked");
    engine.close().unwrap();

    make_builder().verify().unwrap();
    let engine = make_builder().open().unwrap();
    assert_customers_intact(&engine);
    assert_rows(&engine, 0..row_count);
    assert_erased(read_real_files(directory.path()));
}

#[test]
fn deleted_data_is_in_no_file_after_a_power_failure() {
    let sim = Sim::new(1);
    let engine = configure(sim.threaded_builder(DIR)).open().unwrap();
    let row_count = compact_with_concurrent_writers(&engine, || read_simulated_files(&sim));
    sim.crash();
    assert_erased(read_simulated_files(&sim));
    drop(engine);
    sim.builder(DIR).verify().unwrap();
    let engine = open_configured(&sim);
    assert_customers_intact(&engine);
    assert_rows(&engine, 0..row_count);
}

#[test]
fn progress_is_reported_in_order_and_the_files_shrink() {
    let (sim, engine) = create_store_with_secrets(1);
    let (mut phases, stats) = (Vec::new(), engine.stats());
    let compacted = engine.compact_with(Duration::ZERO, |it| phases.push(it)).unwrap();
    let [CompactionProgress::Checkpointing, copying @ .., CompactionProgress::ReplacingJournal] =
        &phases[..]
    else {
        panic!("unexpected phases: {phases:?}")
    };
    let sizes = Vec::from_iter(copying.iter().map(|phase| match *phase {
        CompactionProgress::Copying { copied_bytes, total_bytes, .. } => {
            (copied_bytes, total_bytes)
        }
        _ => panic!("unexpected phases: {phases:?}"),
    }));
    let ((first_copied, first_total), (last_copied, last_total)) =
        (sizes[0], sizes[sizes.len() - 1]);
    assert!(sizes.len() > 10 && sizes.is_sorted_by_key(|it| it.0), "{sizes:?}");
    assert!(first_copied == 0 && last_copied == last_total, "{sizes:?}");
    assert!(first_total.abs_diff(last_total) < last_total / 8, "{sizes:?}");
    assert!(compacted.bytes_after < compacted.bytes_before / 2, "{compacted:?}");
    assert!(engine.stats().checkpoints > stats.checkpoints);
    assert_erased(read_simulated_files(&sim));
}

#[test]
fn a_deduplication_record_keeps_its_id_until_it_expires() {
    let sim = Sim::new(1);
    let engine = open_configured(&sim);
    let message = make_envelope(MARKER).sent_at(engine.now());
    engine.deliver(INBOX, &message).unwrap();
    engine.transact(|tx| tx.cancel(INBOX, message.id())).unwrap();
    engine.compact().unwrap();
    assert_eq!(find_text(read_simulated_files(&sim), MARKER), [Path::new(INDEX)]);
    assert_eq!(engine.deliver(INBOX, &message).unwrap(), Answer::Duplicate);

    sim.advance(8 * DAY);
    engine.compact().unwrap();
    assert_erased(read_simulated_files(&sim));
    assert_eq!(engine.deliver(INBOX, &message).unwrap(), Answer::Expired);
}

#[test]
fn a_held_snapshot_fails_the_call_and_stays_readable() {
    let sim = Sim::new(1);
    let engine = sim.threaded_builder(DIR).open().unwrap();
    engine.transact(|tx| tx.put(CUSTOMERS, "a", &make_secret(9000))).unwrap();
    engine.close().unwrap();
    let engine = sim.threaded_builder(DIR).open().unwrap();
    let mut snapshot = Some(engine.snapshot().unwrap());
    engine.transact(|tx| tx.remove(CUSTOMERS, "a")).unwrap();

    let timeout = Duration::from_millis(20);
    let error = engine.compact_with(timeout, |_| ()).unwrap_err();
    assert!(matches!(error, Error::SnapshotInUse(waited) if waited == timeout), "{error}");
    assert_eq!(snapshot.as_ref().unwrap().get(CUSTOMERS, "a").unwrap(), Some(make_secret(9000)));

    let release = |progress| {
        snapshot.take_if(|_| progress == CompactionProgress::WaitingForSnapshots);
    };
    engine.compact_with(Duration::MAX, release).unwrap();
    assert!(snapshot.is_none());
    assert_erased(read_simulated_files(&sim));
}

#[test]
fn a_call_during_a_rewrite_erases_what_that_has_copied() {
    let sim = Sim::new(1);
    let engine = open_configured(&sim);
    engine.transact(|tx| tx.put(CUSTOMERS, "a", &make_secret(20))).unwrap();
    engine.transact(|tx| tx.put(Table::<u8, u8>::new("last of the tables"), &0, &0)).unwrap();
    put_rows(&engine, 0..100, 1000);
    let filler = vec![0; 100_000];
    engine.transact(|tx| tx.put(CUSTOMERS, "b", &filler)).unwrap();
    let mut has_deleted = false;
    let delete_once_copied = |_| {
        let copy = sim.disk().read("store/index-rewrite").unwrap_or_default();
        if !has_deleted && String::from_utf8_lossy(&copy).contains(MARKER) {
            engine.transact(|tx| tx.remove(CUSTOMERS, "a")).unwrap();
            engine.compact().unwrap();
            assert_erased(read_simulated_files(&sim));
            has_deleted = true;
        }
    };
    engine.compact_with(Duration::ZERO, delete_once_copied).unwrap();
    assert!(has_deleted);
    assert_rows(&engine, 0..100);
}

#[test]
fn the_copy_finishes_while_writers_append_more_than_a_batch_at_each_step() {
    let (sim, mut row_count) = (Sim::new(1), 50);
    let engine = open_configured(&sim);
    put_rows(&engine, 0..row_count, 1000);
    let append_rows = |_| {
        assert!(row_count < 2000, "the copy has not caught up");
        put_rows(&engine, row_count..row_count + 40, 1000);
        engine.checkpoint().unwrap();
        row_count += 40;
    };
    engine.compact_with(Duration::ZERO, append_rows).unwrap();
    assert_rows(&engine, 0..row_count);
}

/// Otherwise the next batch, which is held in memory, grows with every checkpoint.
#[test]
fn the_copy_advances_while_checkpoints_run_back_to_back() {
    let (sim, mut row_count) = (Sim::new(1), 50);
    let engine = open_configured(&sim);
    put_rows(&engine, 0..row_count, 1000);
    let append_rows = |_| {
        while sim.disk().read("store/index-rewrite").is_some() {
            assert!(row_count < 2000, "checkpoints have starved the copy");
            put_rows(&engine, row_count..row_count + 40, 1000);
            engine.checkpoint().unwrap();
            row_count += 40;
        }
    };
    engine.compact_with(Duration::ZERO, append_rows).unwrap();
    assert!(row_count > 50);
    assert_rows(&engine, 0..row_count);
}

#[test]
fn closing_fails_the_call_and_leaves_no_copy() {
    for close_at in [0, 1, 5, usize::MAX] {
        let (sim, engine) = create_store_with_secrets(1);
        let mut step = 0;
        let close = |progress| {
            if step == close_at || progress == CompactionProgress::ReplacingJournal {
                engine.close().unwrap();
            }
            step += 1;
        };
        assert!(matches!(engine.compact_with(Duration::ZERO, close), Err(Error::Closed)));
        assert_eq!(sim.disk().read("store/index-rewrite"), None);
        assert_customers_intact(&open_configured(&sim));
    }
}

/// Runs `compact` on a small store with a commit at each step, after `arm_fault` with 0, 1, 2 and
/// so on, until calls succeed. Each acknowledged commit must survive a power failure.
fn compact_with_each_fault(arm_fault: impl Fn(&Sim, u64), check_failure: impl Fn(&Sim, &Engine)) {
    let mut last_failure = None;
    // A commit can absorb a fault by retrying, so one success does not end the search.
    for skip_count in 0.. {
        if skip_count > last_failure.unwrap_or(0) + 5 {
            return assert!(last_failure.is_some(), "no fault had any effect");
        }
        let sim = Sim::new(skip_count);
        let engine = open_small(&sim);
        engine.transact(|tx| tx.put(CUSTOMERS, MARKER, &make_secret(5000))).unwrap();
        put_rows(&engine, 0..6, 900);
        engine.checkpoint().unwrap();
        engine.transact(|tx| tx.remove(CUSTOMERS, MARKER)).unwrap();

        arm_fault(&sim, skip_count);
        let mut acknowledged = Vec::from_iter(0..6);
        let mut new_rows = 6..;
        let result = engine.compact_with(Duration::ZERO, |_| {
            let row = new_rows.next().unwrap();
            acknowledged.extend(put_row(&engine, row, 100).is_ok().then_some(row));
        });
        sim.disk().clear_faults();
        if result.is_err() {
            check_failure(&sim, &engine);
            last_failure = Some(skip_count);
        }
        sim.crash();
        drop(engine);
        sim.builder(DIR).verify().unwrap();
        let engine = open_small(&sim);
        assert!(read_rows(&engine).starts_with(&acknowledged), "fault {skip_count}");
        assert_eq!(sim.disk().read("store/index-rewrite"), None);
        if result.is_err() {
            engine.compact().unwrap();
        }
        assert_erased(read_simulated_files(&sim));
    }
}

#[test]
fn a_power_failure_at_any_operation_loses_no_commit() {
    compact_with_each_fault(|sim, count| sim.disk().halt_after(count), |_, _| ());
}

#[test]
fn a_failed_directory_sync_loses_no_commit() {
    compact_with_each_fault(|sim, count| sim.disk().fail(Fault::SyncDir, "", count), |_, _| ());
}

#[test]
fn an_error_in_the_copy_does_not_stop_the_engine() {
    let arm_fault = |sim: &Sim, count| sim.disk().fail(Fault::Sync, "index-rewrite", count);
    compact_with_each_fault(arm_fault, |sim, engine| {
        engine.health().unwrap();
        assert_eq!(sim.disk().read("store/index-rewrite"), None);
    });
}

#[test]
fn a_full_disk_is_enough_if_the_deleted_data_makes_space_for_the_copy() {
    let (sim, engine) = create_store_with_secrets(1);
    sim.disk().set_capacity(Some(sim.disk().used()));
    engine.compact().unwrap();
    assert_erased(read_simulated_files(&sim));
    assert_customers_intact(&engine);
}

#[test]
fn a_disk_without_space_for_the_live_data_fails_the_call_and_not_the_commits() {
    let sim = Sim::new(1);
    let engine = open_configured(&sim);
    put_rows(&engine, 0..300, 8000);
    sim.disk().set_capacity(Some(sim.disk().used() + (200 << 10)));
    let error = engine.compact().unwrap_err();
    assert!(
        matches!(&error, Error::Io { cause, .. } if cause.kind() == ErrorKind::StorageFull)
            && error.to_string().contains("a copy of its live data needs about"),
        "{error}"
    );
    put_row(&engine, 300, 8000).unwrap();
    assert_rows(&engine, 0..=300);
}

#[test]
fn a_disk_that_fills_during_the_copy_fails_the_call_and_not_the_commits() {
    let sim = Sim::new(1);
    let engine = open_configured(&sim);
    put_rows(&engine, 0..300, 8000);
    let (mut is_full, mut row_count) = (false, 300);
    let fill_disk = |progress| {
        if matches!(progress, CompactionProgress::Copying { copied_bytes: 1_000_000.., .. })
            && !is_full
        {
            sim.disk().set_capacity(Some(sim.disk().used()));
            put_rows(&engine, 300..350, 8000);
            (is_full, row_count) = (true, 350);
        }
    };
    let error = engine.compact_with(Duration::ZERO, fill_disk).unwrap_err();
    assert!(matches!(&error, Error::Io { cause, .. } if cause.kind() == ErrorKind::StorageFull));
    assert_eq!(row_count, 350);
    assert_rows(&engine, 0..row_count);
}

#[test]
fn a_passive_engine_compacts_and_a_read_only_one_refuses() {
    let (sim, engine) = create_store_with_secrets(1);
    engine.close().unwrap();
    sim.builder(DIR).open_passive().unwrap().compact().unwrap();
    assert_erased(read_simulated_files(&sim));
    assert_customers_intact(&open_configured(&sim));

    sim.disk().set_read_only(DIR);
    let result = sim.builder(DIR).open_passive().unwrap().compact();
    assert!(matches!(result, Err(Error::ReadOnly(_))));
}

#[test]
fn repeated_calls_do_not_grow_the_journal() {
    let sim = Sim::new(1);
    let sizes = [(); 5].map(|()| {
        let engine = open(&sim);
        put_row(&engine, 0, 100).unwrap();
        engine.compact().unwrap();
        sim.run_until_idle();
        sim.disk().used()
    });
    assert!(sizes[4] <= sizes[0] + (64 << 10), "{sizes:?}");
}

//! Opening a store of format 1.

use std::collections::BTreeSet;

use onceward::testing::{Fault, Sim};

use crate::fixture::{boot_fixture, check_fixture, load_fixture};
use crate::image::Image;
use crate::support::*;

/// The disk chooses one of six persistence models for each crash.
const SEEDS_PER_CRASH_POINT: u64 = 12;

fn format_of(header: &[u8]) -> u32 {
    u32::from_le_bytes(header[8..12].try_into().unwrap())
}

/// The format in each copy of the index's superblock. An older release may read either copy, so it
/// is certain to reject the store only if both are newer than it supports.
fn read_index_formats(sim: &Sim) -> [u32; 2] {
    let index = sim.disk().read(INDEX).unwrap();
    [0, BLOCK_SIZE].map(|offset| format_of(&index[offset..]))
}

fn count_commits(sim: &Sim) -> u64 {
    sim.builder(DIR).verify().unwrap().commits
}

/// Opens the store, migrates it with one commit that leaves the fixture's contents as they are, and
/// closes it. Returns whether the commit was acknowledged.
fn migrate(sim: &Sim) -> bool {
    let engine = sim.builder(DIR).checkpoint_bytes(64 << 10).open_passive();
    engine.and_then(|engine| engine.transact(|tx| tx.remove(ROWS, &0))).is_ok()
}

#[test]
fn opening_migrates_the_store() {
    let sim = boot_fixture(&load_fixture(1));
    let _engine = open(&sim);
    sim.crash();
    assert_eq!(read_index_formats(&sim), [FORMAT_VERSION; 2]);
}

#[test]
fn reading_leaves_the_store_in_format_1() {
    let sim = boot_fixture(&load_fixture(1));
    let engine = sim.builder(DIR).open_passive().unwrap();
    sim.run_until_idle();
    engine.backup("copy").unwrap();
    engine.close().unwrap();
    sim.builder(DIR).verify().unwrap();

    let headers = sim.disk().files().into_iter().map(|path| sim.disk().read(path).unwrap());
    assert_eq!(BTreeSet::from_iter(headers.map(|header| format_of(&header))), [1].into());
    check_fixture(&sim, "copy");
}

#[test]
fn crash_at_any_operation_of_the_migration_loses_nothing() {
    let image = load_fixture(1);
    let old_commits = count_commits(&image.boot());
    let (mut checked_images, mut seen_formats) = (Vec::new(), BTreeSet::new());
    for operations in 0.. {
        let mut is_finished = false;
        for seed in 0..=SEEDS_PER_CRASH_POINT {
            let sim = boot_fixture(&image);
            sim.disk().reseed(operations * 100 + seed);
            sim.disk().halt_after(operations);
            let is_acknowledged = migrate(&sim);
            is_finished = !sim.disk().is_halted();
            if seed == 0 {
                sim.kill()
            } else {
                sim.crash()
            }

            // Many seeds leave the same bytes.
            let outcome = (is_acknowledged, Image::capture(&sim));
            if checked_images.contains(&outcome) {
                continue;
            }
            checked_images.push(outcome);
            let has_new_commit = count_commits(&sim) > old_commits;
            assert!(has_new_commit || !is_acknowledged, "operation {operations}, seed {seed}");
            let formats = read_index_formats(&sim);
            assert!(
                !(has_new_commit && formats.contains(&1)),
                "operation {operations}, seed {seed}"
            );
            seen_formats.insert(formats);

            assert!(migrate(&sim));
            assert_eq!(read_index_formats(&sim), [FORMAT_VERSION; 2]);
            check_fixture(&sim, DIR);
        }
        checked_images.clear();
        if is_finished {
            break;
        }
    }
    assert!(
        seen_formats
            .is_superset(&[[1, 1], [1, FORMAT_VERSION], [FORMAT_VERSION, FORMAT_VERSION]].into())
    );
}

/// After a failed sync the new format may read back from the page cache without being on the disk.
#[test]
fn format_is_durable_before_a_commit_even_after_a_failed_sync() {
    let image = load_fixture(1);
    for skipped_syncs in 0.. {
        for seed in 0..SEEDS_PER_CRASH_POINT {
            let sim = boot_fixture(&image);
            sim.disk().reseed(seed);
            sim.disk().fail(Fault::Sync, INDEX, skipped_syncs);
            if migrate(&sim) {
                return assert!(skipped_syncs > 2);
            }
            let engine = sim.builder(DIR).open_passive().unwrap();
            put_row(&engine, 0, 100).unwrap();
            sim.crash();
            assert_eq!(read_index_formats(&sim), [FORMAT_VERSION; 2]);
        }
    }
}

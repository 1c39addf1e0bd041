//! A salvaged copy is valid, holds only data from its source, and comes with a report of what was
//! lost.

use std::collections::BTreeMap;
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{Answer, Engine, Result, Salvaged};

use crate::image::Image;
use crate::index_corruption::FIRST_PAGE;
use crate::journal_corruption::create_store_with_100_commits;
use crate::sample::{Contents, INBOX, MESSAGE_COUNT, SAMPLE, with_queues};
use crate::support::*;

const COPY: &str = "copy";

/// Salvages and opens the copy, which must pass `verify` after a power failure.
fn salvage(image: &Image) -> Result<(Salvaged, Sim, Engine)> {
    let sim = image.boot();
    let salvaged = with_small_checkpoints(sim.builder(DIR)).salvage(COPY);
    assert!(Image::capture(&sim) == *image, "the source changed");
    let salvaged = salvaged?;
    sim.crash();
    assert_eq!(sim.builder(COPY).verify().unwrap().commits, salvaged.commits);
    let copy = with_queues(sim.builder(COPY)).open().unwrap();
    Ok((salvaged, sim, copy))
}

/// Handles every message of the inbox, and checks that each ordering key keeps its order.
fn drain_inbox(sim: &Sim, engine: &Engine) {
    let (puller, mut latest) = (engine.puller(INBOX).unwrap(), BTreeMap::new());
    sim.advance(Duration::from_secs(5));
    while let Some(lease) = puller.receive_timeout(Duration::ZERO).unwrap() {
        let key = lease.ordering_key().unwrap().to_owned();
        assert!(latest.insert(key, lease.id().clone()) < Some(lease.id().clone()));
        engine.submit(|tx| tx.complete(&lease)).map(drop).unwrap();
    }
    assert_eq!(engine.stats().inbox_pending, 0);
}

#[test]
fn valid_store_is_copied_completely_including_its_journal() {
    let sim = SAMPLE.image.boot();
    let engine = with_queues(sim.builder(DIR)).open().unwrap();
    let late_message = make_envelope("on the day").with_ordering_key("key-0").sent_at(engine.now());
    engine.deliver(INBOX, &late_message).unwrap();
    engine.transact(|tx| tx.remove(ROWS, &7)).unwrap();

    let (salvaged, sim, copy) = salvage(&Image::capture(&sim)).unwrap();
    assert!(salvaged.is_whole());
    assert_eq!((salvaged.commits, salvaged.floor), (engine.stats().commits, None));
    assert_eq!(Contents::read(&copy).unwrap(), Contents::read(&engine).unwrap());
    drain_inbox(&sim, &copy);
    assert_eq!(copy.deliver(INBOX, &late_message).unwrap(), Answer::Duplicate);
}

#[test]
fn journal_is_salvaged_up_to_its_first_corruption() {
    let image = create_store_with_100_commits();
    let (path, group) = image.find_group(50);
    let (salvaged, _, copy) = salvage(&image.with_flipped_bit(&path, group + 60)).unwrap();
    assert_rows(&copy, 1..50);
    assert!(!salvaged.is_whole());
    assert_eq!(corruption_location(&salvaged.journal_damage.unwrap()), (path, group));
}

#[test]
fn index_is_salvaged_when_the_whole_journal_is_missing() {
    let mut image = SAMPLE.image.clone();
    image.0.retain(|path, _| path == INDEX);
    let (salvaged, _, copy) = salvage(&image).unwrap();
    assert!(salvaged.journal_damage.is_some());
    assert_eq!(Contents::read(&copy).unwrap(), SAMPLE.contents);
}

#[test]
fn corrupt_page_loses_only_its_rows_and_is_reported_with_the_adjacent_keys() {
    let offset = SAMPLE.image.find(INDEX, &row_label(45)).unwrap();
    let page = offset / BLOCK_SIZE;
    let is_intact =
        |row: &u64| SAMPLE.image.find(INDEX, &row_label(*row)).unwrap() / BLOCK_SIZE != page;
    let (salvaged, _, copy) = salvage(&SAMPLE.image.with_flipped_bit(INDEX, offset)).unwrap();

    assert_rows(&copy, (0..MESSAGE_COUNT).filter(is_intact));
    let [lost_range] = &salvaged.lost[..] else { panic!("{salvaged:?}") };
    assert!(
        lost_range.starts_with("table rows after \"rows\"/")
            && lost_range.contains(" before \"rows\"/")
    );
    assert!(lost_range.contains(&format!("at byte {}", page * BLOCK_SIZE)), "{lost_range}");
}

fn is_subset<T: PartialEq>(subset: &[T], original: &[T]) -> bool {
    subset.iter().all(|item| original.contains(item))
}

#[test]
fn copy_is_valid_and_loss_is_reported_for_any_corrupt_page() {
    let original = &SAMPLE.contents;
    let (mut failure_count, mut with_lost_messages, mut with_floor) = (0, 0, 0);
    for page in FIRST_PAGE..SAMPLE.image.index_block_count() {
        let image = SAMPLE.image.with_flipped_bit(INDEX, page * BLOCK_SIZE + 9);
        let Ok((salvaged, sim, copy)) = salvage(&image) else {
            failure_count += 1;
            continue;
        };
        sim.run_until_idle();
        let recovered = Contents::read(&copy).unwrap();
        assert!(
            is_subset(&recovered.rows, &original.rows)
                && is_subset(&recovered.dead, &original.dead)
        );
        assert!(is_subset(&recovered.pending, &original.pending));
        assert_eq!(recovered.pending.len() + salvaged.lost_messages.len(), original.pending.len());
        assert!(recovered == *original || !salvaged.is_whole(), "page {page}: {salvaged:?}");

        assert!(!SAMPLE.accept_all_ids(&copy).unwrap().contains(&Answer::Accepted));
        assert_eq!(copy.stats().floor, salvaged.floor);
        with_floor += u32::from(salvaged.floor == Some(SAMPLE.sent_at));
        if !salvaged.lost_messages.is_empty() {
            with_lost_messages += 1;
            drain_inbox(&sim, &copy);
        }
    }
    // All the records are in one block.
    assert_eq!(with_floor, 1);
    assert!(with_lost_messages >= 10, "{with_lost_messages}");
    // Salvage needs the list of tables, the manifest, and redb's list of free pages.
    assert!(failure_count <= 6, "salvage failed for {failure_count} pages");
}

//! Flipped bits in the index: in its superblock, its checksum blocks and its pages.

use std::collections::BTreeSet;

use onceward::testing::Sim;
use onceward::{Answer, Result};

use crate::image::Image;
use crate::sample::{Contents, MESSAGE_COUNT, SAMPLE, with_queues};
use crate::support::*;

/// Block indexes in the file. The superblock and each checksum block are stored twice.
const SUPERBLOCK: usize = 0;
const FIRST_CHECKSUM_BLOCK: usize = 2;
pub const FIRST_PAGE: usize = 4;

/// Reads the whole sample, and asserts that all data that can be read is correct.
fn read_sample(sim: &Sim) -> Result<()> {
    let before = Image::capture(sim);
    let engine = with_queues(sim.builder(DIR)).open().inspect_err(|error| {
        assert!(Image::capture(sim) == before, "a file changed although opening failed: {error}");
    })?;
    let read = || {
        assert_eq!(Contents::read(&engine)?, SAMPLE.contents);
        assert_eq!(
            SAMPLE.accept_all_ids(&engine)?,
            vec![Answer::Duplicate; MESSAGE_COUNT as usize]
        );
        Ok(())
    };
    let result: Result<()> = read();
    if let Err(error) = &result {
        assert_eq!(engine.health().unwrap_err().to_string(), error.to_string());
    }
    result
}

#[test]
fn superblock_or_checksum_block_is_recovered_from_its_other_copy() {
    for block in SUPERBLOCK..FIRST_PAGE {
        for byte in [0, 8, 60, BLOCK_SIZE - 4, BLOCK_SIZE - 1] {
            read_sample(&SAMPLE.image.with_flipped_bit(INDEX, block * BLOCK_SIZE + byte).boot())
                .unwrap();
        }
    }
}

#[test]
fn corruption_of_both_copies_fails_with_its_offset() {
    for offset in [SUPERBLOCK * BLOCK_SIZE, FIRST_CHECKSUM_BLOCK * BLOCK_SIZE] {
        let image = SAMPLE
            .image
            .with_flipped_bit(INDEX, offset + 20)
            .with_flipped_bit(INDEX, offset + BLOCK_SIZE + 20);
        assert_eq!(corruption_location(&image.expect_open_error()), (INDEX.into(), offset));
    }
}

#[test]
fn flipped_bit_in_any_page_is_harmless_or_is_reported_with_its_offset() {
    let mut outcomes = BTreeSet::new();
    for page in FIRST_PAGE..SAMPLE.image.index_block_count() {
        let sim =
            SAMPLE.image.with_flipped_bit(INDEX, page * BLOCK_SIZE + page * 61 % BLOCK_SIZE).boot();
        let verified = sim.builder(DIR).verify().map(drop);
        let read = read_sample(&sim);
        for error in [&verified, &read].into_iter().filter_map(|result| result.as_ref().err()) {
            assert_eq!(corruption_location(error), (INDEX.into(), page * BLOCK_SIZE));
        }
        assert!(verified.is_err() || read.is_ok(), "`verify` missed page {page}");
        outcomes.insert((verified.is_ok(), read.is_ok()));
    }
    // Pages that were read, pages that only `verify` reads, and free pages.
    assert_eq!(outcomes, [(false, false), (false, true), (true, true)].into());
}

#[test]
fn misdirected_page_write_is_reported() {
    let mut image = SAMPLE.image.clone();
    let [first, last] = [0, MESSAGE_COUNT - 1]
        .map(|row| image.find(INDEX, &row_label(row)).unwrap() / BLOCK_SIZE * BLOCK_SIZE);
    image.file_mut(INDEX).copy_within(first..first + BLOCK_SIZE, last);
    assert_eq!(corruption_location(&read_sample(&image.boot()).unwrap_err()), (INDEX.into(), last));
}

//! Recovery drops a torn tail, and fails if synced data is corrupt.

use std::path::PathBuf;

use onceward::testing::Sim;

use crate::image::Image;
use crate::support::*;

/// The offsets of the body's length and checksum in a group's header.
const LENGTH_OFFSET: usize = 28;
const CHECKSUM_OFFSET: usize = 32;
const HEADER_SIZE: usize = 40;

/// Returns a store that was killed after one commit for each of a hundred rows, with no checkpoint.
pub fn create_store_with_100_commits() -> Image {
    let sim = Sim::new(1);
    let engine = open(&sim);
    put_rows(&engine, 1..101, 100);
    Image::capture(&sim)
}

/// Returns a store in which row 0 is acknowledged and row 1, of `size` bytes, is in the last group.
/// Also returns that group's segment and offset.
fn create_store_with_last_group(size: usize) -> (Image, PathBuf, usize) {
    let sim = Sim::new(1);
    let engine = open_small(&sim);
    put_row(&engine, 0, 100).unwrap();
    put_row(&engine, 1, size).unwrap();
    let image = Image::capture(&sim);
    let (path, group_offset) = image.find_group(1);
    (image, path, group_offset)
}

/// Asserts that `image` opens with the `expected` rows, accepts another commit, and keeps all of
/// them after a power failure.
#[track_caller]
fn assert_recovers(image: &Image, expected: &[u64]) {
    let sim = image.boot();
    let engine = open_small(&sim);
    assert_eq!(read_rows(&engine), expected);
    put_row(&engine, 7, 100).unwrap();
    sim.crash();
    let verified = sim.builder(DIR).verify().unwrap();
    assert_eq!(verified.rows, expected.len() as u64 + 1);
}

#[test]
fn flipped_bit_in_a_synced_group_fails_with_its_offset() {
    let image = create_store_with_100_commits();
    let (path, group_offset) = image.find_group(50);
    for field in [LENGTH_OFFSET, CHECKSUM_OFFSET, HEADER_SIZE + 60] {
        let error = image.with_flipped_bit(&path, group_offset + field).expect_open_error();
        assert_eq!(corruption_location(&error), (path.clone(), group_offset));
    }
}

#[test]
fn last_group_torn_at_any_byte_is_dropped() {
    let (image, path, group_offset) = create_store_with_last_group(0);
    let end = image.find(&path, &row_label(1)).unwrap() + row_label(1).len();
    for tear_offset in group_offset..end {
        let mut image = image.clone();
        image.file_mut(&path)[tear_offset..end].fill(0);
        assert_recovers(&image, &[0]);
    }
}

#[test]
fn last_group_is_applied_only_with_all_its_sectors() {
    const SECTOR_COUNT: usize = 6;
    let (image, path, group_offset) =
        create_store_with_last_group(SECTOR_COUNT * SECTOR_SIZE - 200);
    for lost in 0..1 << SECTOR_COUNT {
        let mut image = image.clone();
        for sector in (0..SECTOR_COUNT).filter(|sector| lost >> sector & 1 == 1) {
            image.file_mut(&path)[group_offset + sector * SECTOR_SIZE..][..SECTOR_SIZE].fill(0);
        }
        assert_recovers(&image, if lost == 0 { &[0, 1] } else { &[0] });
    }
}

#[test]
fn last_group_with_a_huge_length_field_is_dropped() {
    let (image, path, group_offset) = create_store_with_last_group(100);
    // The group's own length, and that of its first record.
    for field in [LENGTH_OFFSET, HEADER_SIZE] {
        let mut image = image.clone();
        image.file_mut(&path)[group_offset + field..][..4].fill(0xff);
        assert_recovers(&image, &[0]);
    }
}

#[test]
fn intact_commit_after_a_torn_one_is_never_replayed() {
    const VALUE_BYTES: usize = BLOCK_SIZE + 1000;
    let sim = Sim::new(1);
    let engine = open(&sim);
    let tickets = [1, 2].map(|row| engine.submit(|tx| stage_row(tx, row, VALUE_BYTES)).unwrap());
    for ticket in tickets {
        ticket.wait().unwrap();
    }
    let image = Image::capture(&sim);
    let (path, group_offset) = image.find_group(1);

    for sector in [0, 1] {
        let mut image = image.clone();
        image.file_mut(&path)[group_offset + sector * SECTOR_SIZE..][..SECTOR_SIZE].fill(0);
        let sim = image.boot();
        let engine = open(&sim);
        put_row(&engine, 3, VALUE_BYTES).unwrap();
        sim.crash();
        assert_rows(&open(&sim), [3]);
    }
}

#[test]
fn valid_group_embedded_in_a_torn_payload_is_ignored() {
    let sim = Sim::new(1);
    let _engine = open(&sim);
    let start = Image::capture(&sim);
    let capture_after_put = |value: &[u8]| {
        let sim = start.boot();
        let engine = open(&sim);
        engine.transact(|tx| tx.put(ROWS, &9, value)).unwrap();
        Image::capture(&sim)
    };

    // A group of this store, with exactly the sequence number that recovery will expect.
    let mut source = capture_after_put(&row_label(9));
    let (path, group_offset) = source.find_group(9);
    let padding = group_offset + BLOCK_SIZE - source.find(&path, &row_label(9)).unwrap();
    let valid = source.file_mut(&path)[group_offset..][..BLOCK_SIZE].to_vec();

    let mut image = capture_after_put(&[vec![0; padding], valid.clone()].concat());
    assert_eq!(image.find(&path, &valid), Some(group_offset + BLOCK_SIZE));
    image.file_mut(&path)[group_offset..][..SECTOR_SIZE].fill(0);
    assert_recovers(&image, &[]);
}

#[test]
fn missing_truncated_or_swapped_middle_segment_fails_with_its_path() {
    let image = create_store_with_100_commits();
    let [_, middle, next, ..] = &image.segment_paths()[..] else { panic!("too few segments") };

    let mut deleted = image.clone();
    deleted.0.remove(middle);
    assert_eq!(corruption_location(&deleted.expect_open_error()), (middle.clone(), 0));

    let mut truncated = image.clone();
    truncated.file_mut(middle).truncate(5 * BLOCK_SIZE);
    assert_eq!(
        corruption_location(&truncated.expect_open_error()),
        (middle.clone(), 5 * BLOCK_SIZE)
    );

    let mut swapped = image.clone();
    swapped.file_mut(middle).clone_from(&image.0[next]);
    swapped.file_mut(next).clone_from(&image.0[middle]);
    assert_eq!(corruption_location(&swapped.expect_open_error()), (middle.clone(), 0));
}

#[test]
fn loss_of_the_newest_segments_is_detected() {
    let mut image = create_store_with_100_commits();
    let (newest, _) = image.find_group(100);
    for lost in image.segment_paths().into_iter().rev().skip_while(|path| *path != newest) {
        image.0.retain(|path, _| *path < lost);
        assert_eq!(corruption_location(&image.expect_open_error()), (lost, 0));
    }
}

#[test]
fn recycled_segment_replays_only_its_new_commits() {
    let sim = Sim::new(1);
    let engine = open_small(&sim);
    for row in 0..40 {
        put_row(&engine, row, 100).unwrap();
        sim.run_until_idle();
    }
    engine.transact(|tx| (0..40).try_for_each(|row| tx.remove(ROWS, &row))).unwrap();
    engine.checkpoint().unwrap();
    put_rows(&engine, 100..103, 100);
    sim.crash();

    let image = Image::capture(&sim);
    let (last, _) = image.find_group(102);
    let later_segments = || image.segment_paths().into_iter().filter(|path| *path >= last);
    let has_stale_copy =
        |row| later_segments().any(|path| image.find(path, &row_label(row)).is_some());
    assert!((0..40).rev().any(has_stale_copy), "no segment was recycled");
    assert_eq!(sim.builder(DIR).verify().unwrap().replayed, 3);
    assert_rows(&open_small(&sim), 100..103);
}

#[test]
fn nothing_depends_on_the_last_group_after_a_clean_close() {
    let sim = Sim::new(1);
    put_rows(&open(&sim), 0..3, 100);
    let mut image = Image::capture(&sim);
    let (path, group_offset) = image.find_group(2);
    image.file_mut(path)[group_offset..].fill(0);
    assert_recovers(&image, &[0, 1, 2]);
}

//! Files that are missing, truncated, stale, from another store or of a newer format.

use std::assert_matches;
use std::path::Path;

use onceward::Error;
use onceward::testing::Sim;

use crate::image::Image;
use crate::support::*;

/// Returns a store that was killed with rows in both the index and the journal.
fn create_killed_store(seed: u64) -> Image {
    let sim = Sim::new(seed);
    let engine = open(&sim);
    put_rows(&engine, 0..3, 100);
    engine.checkpoint().unwrap();
    put_rows(&engine, 3..6, 100);
    Image::capture(&sim)
}

#[test]
fn missing_or_truncated_file_fails_with_its_path() {
    let image = create_killed_store(1);
    for path in image.0.keys() {
        let mut missing = image.clone();
        missing.0.remove(path);
        // Without the first segment, recovery knows only the position at which replay starts.
        let expected_path = if path == FIRST_SEGMENT {
            "store/journal-0000000000004000".into()
        } else {
            path.clone()
        };
        assert_eq!(corruption_location(&missing.expect_open_error()), (expected_path, 0));

        for length in [0, image.0[path].len() / 2] {
            let mut truncated = image.clone();
            truncated.file_mut(path).truncate(length);
            assert_eq!(corruption_location(&truncated.expect_open_error()), (path.clone(), length));
        }
    }
}

#[test]
fn zeroed_file_fails_with_its_path() {
    let image = create_killed_store(1);
    for path in image.0.keys() {
        let mut zeroed = image.clone();
        zeroed.file_mut(path).fill(0);
        assert_eq!(corruption_location(&zeroed.expect_open_error()), (path.clone(), 0));
    }
}

#[test]
fn any_remaining_file_prevents_creation_of_a_new_store() {
    let mut image = create_killed_store(1);
    // A segment that was being prepared.
    image.0.insert("store/journal-new".into(), vec![0; BLOCK_SIZE]);
    for kept in image.0.keys() {
        let mut partial = image.clone();
        partial.0.retain(|path, _| path == kept);
        assert_matches!(partial.expect_open_error(), Error::Corrupt { .. });
    }
}

#[test]
fn file_of_another_store_is_rejected() {
    let (image, other) = (create_killed_store(1), create_killed_store(2));
    for path in image.0.keys() {
        let mut mixed = image.clone();
        mixed.file_mut(path).clone_from(&other.0[path]);
        let error = mixed.expect_open_error();
        assert!(error.to_string().contains("belongs to another store"), "{error}");
    }
}

/// Returns images of one store before and after enough commits to recycle the segments in between.
fn create_old_and_new_images() -> (Image, Image) {
    let sim = Sim::new(1);
    put_rows(&open_small(&sim), 0..3, 100);
    let old = Image::capture(&sim);
    put_rows(&open_small(&sim), 3..100, 100);
    (old, Image::capture(&sim))
}

#[test]
fn stale_index_is_rejected_after_its_segments_are_recycled() {
    let (mut old, mut new) = create_old_and_new_images();
    new.file_mut(INDEX).clone_from(old.file_mut(INDEX));
    assert_matches!(new.expect_open_error(), Error::Corrupt { .. });
}

#[test]
fn stale_journal_is_rejected() {
    let (mut old, mut new) = create_old_and_new_images();
    old.file_mut(INDEX).clone_from(new.file_mut(INDEX));
    assert_matches!(old.expect_open_error(), Error::Corrupt { .. });
}

#[test]
fn stale_index_is_recovered_while_the_journal_holds_all_later_commits() {
    let sim = Sim::new(1);
    put_rows(&open(&sim), 0..3, 100);
    let stale = sim.disk().read(INDEX).unwrap();
    put_rows(&open(&sim), 3..6, 100);
    sim.disk().write(INDEX, stale);
    assert_rows(&open(&sim), 0..6);
}

/// Sets the format version of a header, and updates the checksum that follows its first `length`
/// bytes.
fn set_format(header: &mut [u8], length: usize, version: u32) {
    header[8..12].copy_from_slice(&version.to_le_bytes());
    let crc = crc32fast::hash(&header[..length]);
    header[length..][..4].copy_from_slice(&crc.to_le_bytes());
}

#[test]
fn newer_format_is_rejected_without_modification() {
    let (mut index, mut segment) = (create_killed_store(1), create_killed_store(1));
    for superblock in index.file_mut(INDEX).chunks_mut(BLOCK_SIZE).take(2) {
        set_format(superblock, BLOCK_SIZE - 4, 3);
    }
    set_format(segment.file_mut(FIRST_SEGMENT), 36, 3);

    for (image, file) in [(index, INDEX), (segment, FIRST_SEGMENT)] {
        let salvage = image.boot().builder(DIR).salvage("copy").unwrap_err();
        for error in [image.expect_open_error(), salvage] {
            let Error::NewerFormat { path, version } = error else { panic!("{error}") };
            assert_eq!((&*path, version), (Path::new(file), 3));
        }
    }
}

#[test]
fn only_open_creates_a_store() {
    let sim = Sim::new(1);
    assert_matches!(sim.builder(DIR).open_passive(), Err(Error::NoStore(_)));
    assert_matches!(sim.builder(DIR).verify(), Err(Error::NoStore(_)));
    assert_matches!(sim.builder(DIR).salvage("copy"), Err(Error::NoStore(_)));
    assert_eq!(sim.disk().operations(), 0);
}

#[test]
fn index_with_a_huge_length_field_is_rejected() {
    let mut image = create_killed_store(1);
    for superblock in image.file_mut(INDEX).chunks_mut(BLOCK_SIZE).take(2) {
        superblock[28..36].copy_from_slice(&(1_u64 << 46).to_le_bytes());
        set_format(superblock, BLOCK_SIZE - 4, FORMAT_VERSION);
    }
    assert_eq!(corruption_location(&image.expect_open_error()), (INDEX.into(), 0));
}

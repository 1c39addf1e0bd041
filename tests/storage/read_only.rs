//! A store that cannot be written to can be read, and rejects every change.

use std::assert_matches;
use std::ops::ControlFlow;

use onceward::Error;

use crate::fixture::{boot_fixture, check_fixture, load_fixture};
use crate::image::Image;
use crate::support::*;

#[test]
fn read_only_store_with_commits_in_its_journal_is_read_copied_and_salvaged() {
    let image = load_fixture(1);
    let sim = boot_fixture(&image);
    sim.disk().set_read_only(DIR);
    check_fixture(&sim, DIR);
    sim.builder(DIR).read_journal(|_| ControlFlow::Continue(())).unwrap();
    assert_eq!(sim.disk().operations(), 0);

    assert!(sim.builder(DIR).salvage("salvaged").unwrap().is_whole());
    sim.threaded_builder(DIR).open_passive().unwrap().backup("copy").unwrap();
    check_fixture(&sim, "salvaged");
    check_fixture(&sim, "copy");
    assert!(Image::capture(&sim) == image);
}

#[test]
fn changes_fail_if_the_directory_or_any_file_is_read_only() {
    let image = load_fixture(1);
    for path in image.0.keys().cloned().chain([DIR.into()]) {
        let sim = boot_fixture(&image);
        sim.disk().set_read_only(path);
        assert_matches!(sim.builder(DIR).open(), Err(Error::ReadOnly(_)));

        let engine = sim.builder(DIR).open_passive().unwrap();
        assert_matches!(put_row(&engine, 0, 100), Err(Error::ReadOnly(_)));
        assert_matches!(engine.try_submit(|tx| stage_row(tx, 0, 100)), Err(Error::ReadOnly(_)));
        assert_matches!(engine.checkpoint(), Err(Error::ReadOnly(_)));
        sim.run_until_idle();
        assert_rows(&engine, []);
        engine.close().unwrap();
        assert!(Image::capture(&sim) == image);
    }
}

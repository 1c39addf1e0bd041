//! The stored bytes of the catalog, and of a table row.

use std::time::Duration;

use super::{CatalogEntry, CatalogFlags, read_crash_history};
use crate::golden_tests::{Rows, assert_rows, bytes, time, with_rows};
use crate::keyspaces::{CATALOG, KEY_TYPES, TABLES};
use crate::poison::CrashHistory;
use crate::testing::Sim;
use crate::{Destination, Raw, Table};

#[test]
fn each_flag_of_a_catalog_entry() {
    let none = CatalogFlags::default();
    let cases = [
        (0x01, CatalogFlags { is_destination: true, ..none }),
        (0x02, CatalogFlags { is_paused: true, ..none }),
        (0x04, CatalogFlags { honours_deliver_at: true, ..none }),
        (0x08, CatalogFlags { has_sinks: true, ..none }),
        (0x40, CatalogFlags { has_hooks: true, ..none }),
    ];
    for (stored, flags) in cases {
        assert_eq!(flags.to_byte(), stored);
        assert_eq!(CatalogFlags::decode(&[stored]), Some(flags));
    }
}

#[test]
fn each_optional_field_of_a_catalog_entry() {
    let (plain, retry_timeout) = (CatalogEntry::default(), Some(Duration::from_nanos(300)));
    for (stored, entry) in [
        ("00", plain),
        ("10 ac02", CatalogEntry { retry_timeout, ..plain }),
        ("20 T1", CatalogEntry { last_token_at: Some(time(1)), ..plain }),
    ] {
        let mut encoded = Vec::new();
        entry.encode(&mut encoded);
        assert_eq!(encoded, bytes(stored));
        assert_eq!(CatalogEntry::decode(&encoded), Some(entry));
    }
}

#[test]
fn the_run_state_of_both_formats() {
    for (stored, count, is_recovering, had_suspect) in [
        ("", 1, true, false),
        ("01 04", 5, true, false),
        ("03 04", 5, true, true),
        ("00 04", 4, false, false),
    ] {
        with_rows(&[("02", stored)], |txn| {
            let expected = CrashHistory { count, is_recovering, had_suspect };
            assert_eq!(read_crash_history(&txn.store).unwrap(), expected);
        });
    }
}

#[test]
fn the_catalog_of_a_running_engine() {
    let destination = Destination::new("out").retry_timeout(Duration::from_nanos(7));
    let engine = Sim::new(0).builder("store").destination_with(destination).open();
    let view = engine.as_ref().unwrap().services.store.read_latest();
    assert_rows(&view, &[CATALOG], &[("02", "01 00"), ("02 'out'", "11 07")]);
}

#[test]
fn a_row_of_a_table() {
    const STORED: Rows<'_> = &[("01 05 'stock' 'pen'", "'forty'"), ("0e 05 'stock'", "02")];
    let engine = Sim::new(0).builder("store").open().unwrap();
    engine.transact(|tx| tx.put(Table::<str, str, Raw>::new("stock"), "pen", "forty")).unwrap();
    assert_rows(&engine.services.store.read_latest(), &[TABLES, KEY_TYPES], STORED);
}

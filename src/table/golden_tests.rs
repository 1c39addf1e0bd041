//! The exact bytes of index entries and of the schema's records.

use super::schema::{DroppedIndex, IndexId};
use super::{Index, IndexRecord, MigrationRecord, Progress, Table};
use crate::golden_tests::assert_rows;
use crate::keyspaces::{INDEX_ENTRIES, SCHEMA};
use crate::message::Raw;
use crate::testing::Sim;

const STOCK: Table<str, str, Raw> = Table::new("stock");
const UNIQUE: Index<str, str, u16, Raw> = Index::unique(STOCK, "u", |_, _| Some(7)).version(3);
const COVERING: Index<str, str, str, Raw> =
    Index::new(STOCK, "c", |_, _| Some("k".to_owned())).covering();

#[test]
fn index_entries() {
    let engine = Sim::new(0).builder("store").index(UNIQUE).index(COVERING).open().unwrap();
    engine.transact(|tx| tx.put(STOCK, "pen", "forty")).unwrap();
    let expected = [
        ("10 00 00 00 00 00 ff 07 00 00", "03 'pen'"),
        ("10 00 00 00 01 'k' 00 00 'pen'", "01 'forty'"),
    ];
    assert_rows(&engine.services.store.read_latest(), &[INDEX_ENTRIES], &expected);
}

#[test]
fn schema_records() {
    let engine = Sim::new(0).builder("store").index(UNIQUE).index(COVERING).open().unwrap();
    let (mut txn, progress) = (engine.services.store.begin(None), Progress::ResumeAt("pen".into()));
    let record = IndexRecord::load(&txn, "stock", "c").unwrap();
    IndexRecord { backfill: progress.clone(), ..record }.save(&mut txn).unwrap();
    DroppedIndex::save(&mut txn, IndexId([0, 0, 0, 9]), &progress).unwrap();
    MigrationRecord::save(&mut txn, "a", &[], &Progress::Finished).unwrap();
    MigrationRecord::save(&mut txn, "b", &["stock".to_owned()], &progress).unwrap();
    let expected = [
        ("11 00 05 'stock' 01 'c'", "00 00 00 01 02 00 02 00 'pen'"),
        ("11 00 05 'stock' 01 'u'", "00 00 00 00 01 03 04 02 01"),
        ("11 01 00 00 00 09", "'pen'"),
        ("11 02 'a'", ""),
        ("11 02 'b'", "01 05 'stock' 'pen'"),
    ];
    assert_rows(&txn, &[SCHEMA], &expected);
}

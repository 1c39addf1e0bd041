//! The stored bytes of the manifest and of runs.

use super::Manifest;
use crate::golden_tests::{bytes, time};
use crate::journal::{RecoveryPoint, SeqNo};
use crate::store::golden_tests::{IDENTITY, new_index};
use crate::store::key::hash_key;
use crate::store::memtable::Change;
use crate::testing::SimDisk;

const PATH: &str = "index";
const RECOVERY_POINT: RecoveryPoint = RecoveryPoint { seqno: SeqNo(7), position: 0x3000 };
/// Results in blocks of 32 bytes, and in blobs for values of over 8.
const CHECKPOINT_BYTES: u64 = 512;

const ROWS: [(&str, &str); 5] = [
    ("00 'a'", "T2"),
    ("00 'b'", "T3"),
    ("01 'key-1'", "'one'"),
    ("01 'key-2'", "'long-value'"),
    ("01 'key-33'", "'three'"),
];
/// The recovery point; a floor and two buckets of one record; two keyspaces, each with one run.
const MANIFEST: &str = "07 8060 T1 02 T2 T2 01 T3 T3 01
                        00 00 00 01 00 01 02 1c 02 00 00 T2 T3
                        01 00 00 01 00 02 09 27 03 00 01";
/// For each table: the data blocks, the fences and the filter.
const RUNS: [(&str, &[&str]); 2] = [
    (
        "runs-0",
        &[
            "00 02 00 'a' T2 04 01 'b' T3 0000 0c00 0200",
            "00 00",
            "0000000000808000 0204000000000000 0000100000000000 4000000000100000
             4000000000000400 0040800000000000 0002000020000000 0000001000400000",
        ],
    ),
    (
        "runs-1",
        &[
            "00 06 01 'key-1' 'one' 15 01 '2' 0000 0b00 0200",
            "00 07 01 'key-33' 'three' 0000 0100",
            "01 06 01 'key-3' 00",
            "8004040000000000 0040000040040000 0020000201020000 00408000c0000000
             0200180000020000 0000028000000300 0000004148000000 0001400000002080",
        ],
    ),
];

#[test]
fn rows_are_written_as_blocks_fences_a_filter_and_a_manifest_entry() {
    let mut index = new_index(&SimDisk::new(0), PATH, CHECKPOINT_BYTES);
    let rows = ROWS.map(|(key, value)| (bytes(key), bytes(value)));
    let expired = (bytes("00 'c'"), bytes("T1"));
    let changes = rows.iter().chain([&expired]);
    let changes = changes.map(|(key, value)| Change { key, value: Some(value) });
    index.checkpoint(changes, Default::default(), RECOVERY_POINT, Some(time(1))).unwrap();

    let snapshot = index.data_file.snapshot().unwrap();
    let get_blob = |table, key: &[u8]| snapshot.open_blobs(table)?.get(key, <[u8]>::to_vec);
    assert_eq!(get_blob("checkpoint", &[]).unwrap(), Some(bytes(MANIFEST)));
    assert_eq!(get_blob("large-1", &rows[3].0).unwrap().as_ref(), Some(&rows[3].1));
    for (table, expected) in RUNS {
        let blocks = snapshot.open_blocks(table).unwrap().table;
        let actual = (0..blocks.len()).map(|number| blocks.get(number, <[u8]>::to_vec).unwrap());
        assert_eq!(
            Vec::from_iter(actual),
            Vec::from_iter(expected.iter().map(|block| Some(bytes(block)))),
            "in {table}"
        );
    }
}

#[test]
fn rows_are_read_through_the_manifest_filter_fences_and_block() {
    let mut index = new_index(&SimDisk::new(0), PATH, CHECKPOINT_BYTES);
    let committed = index.data_file.commit(|txn| {
        for (table, blocks) in RUNS {
            let blocks = Vec::from_iter(blocks.iter().copied().map(bytes));
            txn.open_blocks(table, 0)?.append(blocks.iter().map(Vec::as_slice))?;
        }
        let (key, value) = (bytes(ROWS[3].0), bytes(ROWS[3].1));
        txn.write_blobs("large-1", [(&key[..], Some(&value[..]))]).map(drop)
    });
    committed.and_then(|()| index.data_file.sync_commit()).unwrap();
    index.install_manifest(Manifest::decode(&bytes(MANIFEST)).unwrap()).unwrap();

    let version = index.tree_version();
    let row_counts = version.trees[..2].iter().map(|tree| tree.verify(IDENTITY.salt).unwrap());
    assert_eq!(Vec::from_iter(row_counts), [2, 3]);
    let retention = &version.dedup_retention;
    let records = (retention.floor(), retention.earliest_cutoff(), retention.count());
    assert_eq!((version.recovery_point, records), (RECOVERY_POINT, (time(1), Some(time(2)), 2)));
    for (key, value) in ROWS.map(|(key, value)| (bytes(key), bytes(value))) {
        let actual = version.get(hash_key(&key, IDENTITY.salt), &key, <[u8]>::to_vec).unwrap();
        assert_eq!(actual, Some(value));
    }
}

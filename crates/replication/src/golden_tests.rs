//! The exact names and bytes of each object. Changing them requires a new format version.

use onceward::Timestamp;

use crate::format::{EpochRecord, Fields, LogFields, SnapshotManifest, encode_prefix};
use crate::keys::{EpochKey, Key, LogKey, PartKey, SnapshotKey};
use crate::marker::{EpochId, Marker};

const STORE_ID: u64 = 7;

fn format_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[track_caller]
fn assert_object(key: impl Key, fields: impl Fields, body: &[u8], expected: [&str; 2]) {
    let name = key.format();
    let bytes = [&encode_prefix(&name, STORE_ID, &fields, body), body].concat();
    assert_eq!([&name, &format_hex(&bytes)], expected);
    assert!(Key::parse(&name) == Some(key));
}

#[test]
fn epochs_and_log_objects_keep_their_format() {
    let record = EpochRecord {
        claim_id: 1.into(),
        base_commit: 2.into(),
        inherited_commit: 3.into(),
        lease_micros: 4.into(),
        started_at_micros: 5.into(),
        is_root: 1,
    };
    assert_object(
        EpochKey(1),
        record,
        b"",
        [
            "epochs/0000000000000001",
            "4f4e434557524550020000000700000000000000e1f975ba0100000000000000020000000000000003000000000000000400000000000000050000000000000001",
        ],
    );
    let key = LogKey { epoch: 1, first_commit: 0x8003, renewal_count: 4 };
    let name = "log/0000000000000001/0000000000000002/0000000000008003-0000000000000004";
    let fields = LogFields { commit_count: 1.into(), floor_micros: (-2).into(), is_seal: 0 };
    assert_object(
        key,
        fields,
        b"data",
        [
            name,
            "4f4e434557524550020000000700000000000000556ba7f601000000feffffffffffffff0064617461",
        ],
    );
    assert_object(
        key,
        LogFields::SEAL,
        b"",
        [name, "4f4e434557524550020000000700000000000000d2d6ea8300000000000000000000000001"],
    );
}

#[test]
fn snapshots_and_the_marker_keep_their_format() {
    let snapshot =
        SnapshotKey { epoch: 1, commit: 2, time: Timestamp::from_micros(3), claim_id: 4 };
    assert_object(
        snapshot,
        SnapshotManifest { size_bytes: 4096.into() },
        b"",
        [
            "snapshots/0000000000000001-0000000000000002-0000000000000003-0000000000000004",
            "4f4e43455752455002000000070000000000000076a7b9640010000000000000",
        ],
    );
    assert_object(
        PartKey { snapshot, index: 5 },
        (),
        b"data",
        [
            "parts/0000000000000001-0000000000000002-0000000000000003-0000000000000004/0000000000000005",
            "4f4e434557524550020000000700000000000000101101c464617461",
        ],
    );
    let marker =
        Marker { store_id: STORE_ID, epoch: Some(EpochId { number: 1, claim_id: 2 }), claim_id: 3 };
    assert_eq!(
        format_hex(&marker.encode()),
        "4f4e4345575245500200000007000000000000009dff74bc010000000000000002000000000000000300000000000000"
    );
}

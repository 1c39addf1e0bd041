//! The stored bytes of a commit's changes.

use std::path::Path;

use super::StoreOptions;
use super::lsm::Index;
use super::memtable::{ChangeKind, WriteBatch};
use crate::golden_tests::bytes;
use crate::journal::{FORMAT_VERSION, Identity};
use crate::testing::SimDisk;

pub(super) const IDENTITY: Identity = Identity { id: 0x1817_1615_1413_1211, salt: SALT };
const SALT: u64 = 0x2827_2625_2423_2221;

pub(super) fn sizes(checkpoint: u64) -> StoreOptions {
    StoreOptions { checkpoint_bytes: checkpoint, cache_bytes: 1 << 20, max_unsynced_bytes: 0 }
}

pub(super) fn new_index(disk: &SimDisk, path: &str, checkpoint: u64) -> Index {
    disk.write(path, []);
    let file = disk.open_file(path);
    Index::create(file, Path::new(path), (IDENTITY, FORMAT_VERSION), sizes(checkpoint)).unwrap()
}

fn make_batch(changes: &[(ChangeKind, &str, &str)]) -> WriteBatch {
    let mut batch = WriteBatch::default();
    for &(kind, key, value) in changes {
        batch.stage(kind, &bytes(key), |out| out.extend(bytes(value))).unwrap();
    }
    batch
}

#[test]
fn each_change_kind_has_its_stored_encoding() {
    let stored = bytes(
        "01 0200 03000000 01 'p' 'put'
         02 0200 00000000 01 'i'
         03 0200 00000000 01 'r'",
    );
    let changes = [
        (ChangeKind::Put, "01 'p'", "'put'"),
        (ChangeKind::Insert, "01 'i'", ""),
        (ChangeKind::Remove, "01 'r'", ""),
    ];
    assert_eq!(make_batch(&changes).as_record(), stored);

    let mut loaded = WriteBatch::default();
    assert!(loaded.load(&stored, SALT));
    let expected: [(&[u8], Option<&[u8]>); 3] =
        [(b"\x01p", Some(b"put")), (b"\x01i", Some(b"")), (b"\x01r", None)];
    let net_changes = loaded.changes().net_changes().map(|change| (change.key, change.value));
    assert_eq!(Vec::from_iter(net_changes), expected);
}

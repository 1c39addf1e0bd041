//! Helpers for the golden tests of stored bytes. A failing golden test means that the format has
//! changed.

use crate::message::{MessageId, Timestamp};
use crate::queue::QueueTxn;
use crate::store::{KeyRange, Keyspace, Txn};
use crate::testing::Sim;

/// Parses whitespace-separated tokens: hex digits, `'text'`, or `T1` to `T9` for an encoded
/// [`time`].
pub(crate) fn bytes(tokens: &str) -> Vec<u8> {
    let parse_token = |token: &str| match token.split_at(1) {
        ("'", text) => text.trim_end_matches('\'').as_bytes().to_vec(),
        ("T", digit) => bytes(&format!("800000000000000{digit}")),
        _ => {
            let byte = |offset| u8::from_str_radix(&token[offset..offset + 2], 16).unwrap();
            (0..token.len()).step_by(2).map(byte).collect()
        }
    };
    tokens.split_whitespace().flat_map(parse_token).collect()
}

/// Like [`bytes`], but padded with zeros to `length`.
pub(crate) fn padded(tokens: &str, length: usize) -> Vec<u8> {
    let mut bytes = bytes(tokens);
    bytes.resize(length, 0);
    bytes
}

pub(crate) fn encoded(encode: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    encode(&mut out);
    out
}

pub(crate) fn time(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros)
}

pub(crate) fn id(name: &str) -> MessageId {
    MessageId::new(name).unwrap()
}

/// Pairs of key and value, in the notation of [`bytes`].
pub(crate) type Rows<'a> = &'a [(&'a str, &'a str)];

/// Runs `work` at `time(9)`, in a transaction on a new store that contains `rows`.
pub(crate) fn with_rows(rows: Rows<'_>, work: impl FnOnce(&mut QueueTxn)) {
    let engine = Sim::new(0).builder("store").open().unwrap();
    let mut queue_txn = QueueTxn::new(engine.services.store.begin(None), time(9));
    for (key, value) in rows {
        queue_txn.store.put(&bytes(key), |out| out.extend(bytes(value))).unwrap();
    }
    work(&mut queue_txn);
}

/// Asserts that `keyspaces` contain exactly the rows in `expected`.
#[track_caller]
pub(crate) fn assert_rows(txn: &Txn, keyspaces: &[Keyspace], expected: Rows<'_>) {
    let rows = keyspaces.iter().flat_map(|keyspace| txn.scan(KeyRange::prefix(&keyspace.key())));
    let rows = rows.map(|row| row.map(|row| (row.key, row.value)).unwrap());
    let expected = expected.iter().map(|(key, value)| (bytes(key), bytes(value)));
    assert_eq!(Vec::from_iter(rows), Vec::from_iter(expected));
}

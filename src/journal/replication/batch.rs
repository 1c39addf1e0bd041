//! A batch: consecutive commits that are replicated in one request.
//!
//! ```text
//! data:  | group | group | ...
//! group: | time 8 | length 4 | record length 4 | record | ... `length` bytes in all |
//! ```
//!
//! `time` is when the group was synced, by the wall clock. The lengths are little-endian.

use std::ops::Range;

use bytes::Bytes;

use crate::message::Timestamp;
use crate::util::encoding::{Decoder, Encoder};

/// Consecutive commits, in the form in which they are replicated. An empty one renews the lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    /// The numbers of its commits. A store's first commit is 1.
    pub commits: Range<u64>,
    /// The primary's admission floor, which no commit records.
    pub floor: Timestamp,
    /// The encoded commits.
    pub data: Bytes,
}

/// One commit of a batch.
pub(crate) struct BatchRecord<'a> {
    pub(crate) commit: u64,
    pub(crate) synced_at: Timestamp,
    pub(crate) record: &'a [u8],
}

impl Batch {
    /// Returns `None` unless `data` holds exactly one record for each of `commits`.
    pub(crate) fn decode_records(&self) -> Option<Vec<BatchRecord<'_>>> {
        let (mut groups, mut commits) = (Decoder(&self.data), self.commits.clone());
        let mut records = Vec::new();
        while !groups.is_empty() {
            let synced_at = groups.time()?;
            let mut group = Decoder(decode_prefixed(&mut groups)?);
            while !group.is_empty() {
                let record = decode_prefixed(&mut group)?;
                records.push(BatchRecord { commit: commits.next()?, synced_at, record });
            }
        }
        commits.is_empty().then_some(records)
    }
}

fn decode_prefixed<'a>(decoder: &mut Decoder<'a>) -> Option<&'a [u8]> {
    let length = u32::from_le_bytes(decoder.array()?);
    decoder.bytes(length as usize)
}

/// Appends a group to a batch's `data`. Each of its `records` already has its length prefix.
pub(super) fn encode_group(synced_at: Timestamp, records: &[u8], data: &mut Vec<u8>) {
    data.put_time(synced_at);
    data.extend_from_slice(&(records.len() as u32).to_le_bytes());
    data.extend_from_slice(records);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_keeps_its_format_and_must_match_its_commits() {
        let (mut data, time) = (Vec::new(), Timestamp::from_micros(3));
        encode_group(time, b"\x02\0\0\0ab\0\0\0\0", &mut data);
        assert_eq!(data, b"\x80\0\0\0\0\0\0\x03\x0a\0\0\0\x02\0\0\0ab\0\0\0\0");

        let batch = Batch { commits: 5..7, floor: Timestamp::MIN, data: data.into() };
        let records = batch.decode_records().unwrap();
        let records: Vec<_> =
            records.iter().map(|it| (it.commit, it.synced_at, it.record)).collect();
        assert_eq!(records, [(5, time, &b"ab"[..]), (6, time, b"")]);
        for commits in [5..6, 5..8] {
            assert!(Batch { commits, ..batch.clone() }.decode_records().is_none());
        }
        for length in 0..batch.data.len() {
            let data = batch.data.slice(..length);
            assert!(Batch { data, ..batch.clone() }.decode_records().is_none());
        }
    }
}

//! The stored bytes of a group and of a segment's header.

use super::SeqNo;
use super::group::{Group, Header};
use super::segment::{self, Segment};
use crate::env::BLOCK_SIZE;
use crate::golden_tests::padded;

const STORE_ID: u64 = 0x1817_1615_1413_1211;
const SALT: u64 = 0x2827_2625_2423_2221;
const POSITION: u64 = 0x3000;

#[test]
fn group_encoding_is_stable() {
    let stored = padded(
        "2122232425262728 0030000000000000 0700000000000000 02000000 0b000000 7ff8cdb2 af138b7e
         02000000 'ab' 01000000 'c'",
        BLOCK_SIZE,
    );
    let records: [&[u8]; 2] = [b"ab", b"c"];
    let mut group = Group::new(SeqNo(7), Vec::new());
    assert_eq!(records.map(|record| group.push(record)), [SeqNo(7), SeqNo(8)]);
    assert_eq!(group.seal(SALT, POSITION), stored);

    let header = Header::parse(&stored, SALT, POSITION).unwrap();
    assert_eq!((header.first_seqno(), header.next_seqno()), (SeqNo(7), SeqNo(9)));
    assert_eq!(header.decode_records(&stored).unwrap(), records);
}

#[test]
fn segment_header_encoding_is_stable() {
    let name = "journal-0000000000003000";
    let stored = padded(
        "'ONCEWJNL' 01000000 1112131415161718 0030000000000000 0010000000000000 63cbbec9",
        2 * BLOCK_SIZE,
    );
    assert_eq!(segment::format_file_name(POSITION), name);
    let written = Segment { path: name.into(), start: POSITION, length: 0x1000 };
    assert_eq!(written.encode_header(STORE_ID, 1), stored[..BLOCK_SIZE]);

    assert_eq!(segment::parse_file_name(name), Some(POSITION));
    let read = Segment::parse(&written.path, &stored, STORE_ID, POSITION).unwrap();
    assert_eq!((read.end(), read.file_offset(POSITION)), (0x4000, BLOCK_SIZE as u64));
}

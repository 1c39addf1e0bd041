//! Recovery of a synthetic journal: random bytes, and groups with arbitrary headers.

#![no_main]

use arbitrary::Arbitrary;
use onceward_fuzz::journal::{BLOCK, Change, Header, overwrite, prefix_with_length};
use onceward_fuzz::sample::{SAMPLE, recover};
use onceward_fuzz::script::Script;

#[derive(Arbitrary, Debug)]
enum Fragment {
    /// A group with valid checksums. `count` and `length` override the correct values.
    Group { first: FirstSeqNo, records: Vec<Record>, count: Option<u32>, length: Option<u32> },
    /// Written last, so that it can tear a group.
    Noise { offset: u8, bytes: Vec<u8> },
}

#[derive(Arbitrary, Debug)]
enum FirstSeqNo {
    Next,
    Near(i8),
    Any(u64),
}

#[derive(Arbitrary, Debug)]
enum Record {
    Changes(Vec<Change>),
    Bytes(Vec<u8>),
}

impl Record {
    fn encode(&self) -> Vec<u8> {
        match self {
            Self::Changes(changes) => prefix_with_length(&Change::encode_record(changes)),
            Self::Bytes(bytes) => prefix_with_length(bytes),
        }
    }
}

libfuzzer_sys::fuzz_target!(|fragments: Script<(u8, Fragment)>| {
    let (mut segments, salt) = (SAMPLE.segments.clone(), SAMPLE.last().salt);
    let fragments =
        || fragments.0.iter().map(|(block, fragment)| (usize::from(block % 64) * BLOCK, fragment));
    segments.edit(|journal| {
        journal.fill(0);
        let mut next = SAMPLE.checkpointed + 1;
        for (position, fragment) in fragments() {
            let Fragment::Group { first, records, count, length } = fragment else { continue };
            let body: Vec<_> = records.iter().flat_map(Record::encode).collect();
            let first = match *first {
                FirstSeqNo::Next => next,
                FirstSeqNo::Near(offset) => next.wrapping_add_signed(offset.into()),
                FirstSeqNo::Any(first) => first,
            };
            let count = count.unwrap_or(records.len() as u32);
            let length = length.unwrap_or(body.len() as u32);
            let header = Header { salt, position: position as u64, first, count, length };
            overwrite(journal, position, &header.encode_group(&body));
            next = first.wrapping_add(count.into());
        }
    });
    segments.repair_checksums(salt);
    segments.edit(|journal| {
        for (position, fragment) in fragments() {
            if let Fragment::Noise { offset, bytes } = fragment {
                overwrite(journal, position + usize::from(*offset), bytes);
            }
        }
    });
    if let Some((seqno, _)) = recover(&SAMPLE.with_journal(&segments)) {
        assert!(seqno >= SAMPLE.checkpointed);
    }
});

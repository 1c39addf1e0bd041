//! Recovery of a real journal after corruption, with or without repaired checksums.

#![no_main]

use arbitrary::Arbitrary;
use onceward_fuzz::journal::{BLOCK, HEADER, Segments, overwrite};
use onceward_fuzz::sample::{SAMPLE, recover};
use onceward_fuzz::script::Script;

#[derive(Arbitrary, Debug)]
enum Corruption {
    Flip { location: Location, mask: [u8; 4] },
    Fill { location: Location, length: u16, byte: u8 },
    Copy { from: Location, to: Location, length: u16 },
    Truncate(Location),
    Delete { file: u8 },
    Swap { files: [u8; 2] },
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Location {
    file: u8,
    block: u8,
    block_offset: BlockOffset,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum BlockOffset {
    Start,
    Header(u8),
    Anywhere(u16),
}

impl Location {
    /// Returns the file and the offset in it.
    fn resolve(self, segments: &mut Segments) -> (&mut Vec<u8>, usize) {
        let index = usize::from(self.file) % segments.0.len();
        let file = &mut segments.0[index].1;
        let block_offset = match self.block_offset {
            BlockOffset::Start => 0,
            BlockOffset::Header(offset) => usize::from(offset) % HEADER,
            BlockOffset::Anywhere(offset) => usize::from(offset) % BLOCK,
        };
        let offset = (usize::from(self.block) * BLOCK + block_offset) % file.len().max(1);
        (file, offset)
    }
}

impl Corruption {
    fn apply(&self, segments: &mut Segments) {
        let count = segments.0.len();
        match *self {
            _ if count == 0 => {}
            Self::Flip { location, mask } => {
                let (file, offset) = location.resolve(segments);
                for (byte, mask) in file[offset..].iter_mut().zip(mask) {
                    *byte ^= mask;
                }
            }
            Self::Fill { location, length, byte } => {
                let (file, offset) = location.resolve(segments);
                overwrite(file, offset, &vec![byte; length.into()]);
            }
            Self::Copy { from, to, length } => {
                let (file, offset) = from.resolve(segments);
                let bytes = file[offset..file.len().min(offset + usize::from(length))].to_vec();
                let (file, offset) = to.resolve(segments);
                overwrite(file, offset, &bytes);
            }
            Self::Truncate(location) => {
                let (file, offset) = location.resolve(segments);
                file.truncate(offset);
            }
            Self::Delete { file } => {
                segments.0.remove(usize::from(file) % count);
            }
            Self::Swap { files } => {
                let files = files.map(|file| usize::from(file) % count);
                if let Ok([one, other]) = segments.0.get_disjoint_mut(files) {
                    std::mem::swap(&mut one.1, &mut other.1);
                }
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, Script<Corruption>)| {
    let (is_repaired, Script(corruptions)) = input;
    let mut segments = SAMPLE.segments.clone();
    for corruption in &corruptions {
        corruption.apply(&mut segments);
    }
    if is_repaired {
        segments.repair_checksums(SAMPLE.last().salt);
    }
    let Some((seqno, ledger)) = recover(&SAMPLE.with_journal(&segments)) else {
        return assert!(!corruptions.is_empty(), "an intact store failed to open");
    };
    if is_repaired {
        return;
    }
    assert_eq!(Some(&ledger), SAMPLE.ledger_at(seqno), "wrong ledger for commit {seqno}");
    let (before, after) = (SAMPLE.segments.concatenate(), segments.concatenate());
    for (header, _) in &SAMPLE.groups {
        let header_range = header.position as usize..header.position as usize + HEADER;
        let is_confirmed = before.get(header_range.clone()) == after.get(header_range);
        assert!(!is_confirmed || seqno + 1 >= header.first, "a confirmed commit is lost");
    }
});

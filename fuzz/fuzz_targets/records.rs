//! Row decoding: a commit with valid checksums stores mutated copies of the engine's rows, and an
//! engine then reads, handles, sends, replays and expires them.

#![no_main]

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use onceward_fuzz::edit::Edit;
use onceward_fuzz::journal::{Change, Header, Kind, overwrite, prefix_with_length};
use onceward_fuzz::sample::{SAMPLE, exercise};
use onceward_fuzz::script::Script;

/// Every row that the sample has held, grouped by keyspace so that each kind is equally likely.
static ROWS: LazyLock<Vec<Vec<Change>>> = LazyLock::new(|| {
    let mut rows: Vec<_> = SAMPLE.groups.iter().flat_map(|(_, changes)| changes.clone()).collect();
    rows.retain(|row| !matches!(row.kind, Kind::Remove));
    rows.sort_by_key(|row| row.key[0]);
    rows.chunk_by(|left, right| left.key[0] == right.key[0]).map(<[_]>::to_vec).collect()
});

#[derive(Arbitrary, Debug)]
struct Forgery {
    keyspace: u8,
    row: u8,
    kind: Kind,
    edit: Edit,
    more_edits: Vec<Edit>,
    key_edits: Vec<Edit>,
}

impl Forgery {
    fn to_change(&self) -> Change {
        let rows = &ROWS[usize::from(self.keyspace) % ROWS.len()];
        let mut change =
            Change { kind: self.kind, ..rows[usize::from(self.row) % rows.len()].clone() };
        for edit in &self.key_edits {
            edit.apply(&mut change.key);
        }
        for edit in self.more_edits.iter().chain([&self.edit]) {
            edit.apply(&mut change.value);
        }
        change
    }
}

libfuzzer_sys::fuzz_target!(|forgeries: Script<Forgery>| {
    let changes: Vec<_> = forgeries.0.iter().map(Forgery::to_change).collect();
    let (body, last) = (prefix_with_length(&Change::encode_record(&changes)), SAMPLE.last());
    let (position, length) = (last.next_position(), body.len() as u32);
    let header =
        Header { position: position as u64, first: last.next_seqno(), count: 1, length, ..last };
    let mut segments = SAMPLE.segments.clone();
    segments.edit(|journal| overwrite(journal, position, &header.encode_group(&body)));
    segments.repair_checksums(header.salt);
    exercise(&SAMPLE.with_journal(&segments));
});

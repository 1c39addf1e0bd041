//! Corrupts the index file, and checks how the store behaves afterwards.
//!
//! Checksums are repaired only for the store's own structures: the file header, the manifest, and
//! the blocks, fences and filters of runs. redb's B-tree pages are not forged, since redb trusts a
//! page that has passed its checksum.

mod file;

use std::path::Path;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use onceward::testing::Sim;
use redb::{Key, ReadableTable, TableDefinition, TableHandle, WriteTransaction};

use crate::DIR;
use crate::edit::Edit;
use crate::journal::BLOCK;
use crate::sample::{self, Files, Ledger};
use crate::script::generate_short_list;

/// The files of a closed store, with the index first, and its ledger.
static STORE: LazyLock<(Files, Ledger)> =
    LazyLock::new(|| sample::build_closed_store().expect("a valid store"));

#[derive(Arbitrary, Debug)]
pub enum Input {
    /// Checksums are not repaired.
    Bytes(#[arbitrary(with = generate_short_list)] Vec<ByteCorruption>),
    /// The fields before redb's header.
    Header(Edit),
    Manifest(Edit, #[arbitrary(with = generate_short_list)] Vec<Edit>),
    Rows(RowCorruption, #[arbitrary(with = generate_short_list)] Vec<RowCorruption>),
}

#[derive(Arbitrary, Debug)]
pub enum ByteCorruption {
    Flip { offset: u32, mask: u8 },
    CopyBlock { from: u16, to: u16 },
    Truncate { length: u32 },
}

#[derive(Arbitrary, Debug)]
pub struct RowCorruption {
    table: u8,
    row: u16,
    change: RowChange,
}

#[derive(Arbitrary, Debug)]
enum RowChange {
    Edit(Edit, #[arbitrary(with = generate_short_list)] Vec<Edit>),
    /// Replaces the value with that of another row of the table.
    Copy(u16),
    Remove,
}

impl ByteCorruption {
    fn apply(&self, file: &mut Vec<u8>) {
        let length = file.len();
        match *self {
            _ if length < BLOCK => {}
            Self::Flip { offset, mask } => file[offset as usize % length] ^= mask,
            Self::CopyBlock { from, to } => {
                // File headers and checksum blocks contain their own checksum, so a copy of one
                // would pass it.
                let pages = 4..length / BLOCK;
                let find = |page: u16| pages.clone().cycle().nth(page.into());
                if let (Some(from), Some(to)) = (find(from), find(to)) {
                    file.copy_within(from * BLOCK..(from + 1) * BLOCK, to * BLOCK);
                }
            }
            Self::Truncate { length: new_length } => file.truncate(new_length as usize % length),
        }
    }
}

impl RowCorruption {
    fn apply(&self, txn: &WriteTransaction) -> Result<(), redb::Error> {
        let names = Vec::from_iter(txn.list_tables()?.map(|table| table.name().to_owned()));
        match &names[usize::from(self.table) % names.len()] {
            name if name.starts_with("runs-") => self.apply_to_table::<u64>(txn, name),
            name => self.apply_to_table::<&[u8]>(txn, name),
        }
    }

    fn apply_to_table<K: Key + 'static>(
        &self,
        txn: &WriteTransaction,
        name: &str,
    ) -> Result<(), redb::Error> {
        let mut table = txn.open_table(TableDefinition::<K, &[u8]>::new(name))?;
        let rows = table.iter()?.map(|row| {
            let (key, value) = row?;
            Ok((K::as_bytes(&key.value()).as_ref().to_vec(), value.value().to_vec()))
        });
        let rows: Vec<_> = rows.collect::<Result<_, redb::Error>>()?;
        let find = |row: u16| rows.get(usize::from(row) % rows.len().max(1)).cloned();
        let Some((key, mut value)) = find(self.row) else { return Ok(()) };
        match &self.change {
            RowChange::Edit(first, others) => apply_edits(first, others, &mut value),
            RowChange::Copy(row) => value = find(*row).unwrap_or_default().1,
            RowChange::Remove => return Ok(table.remove(K::from_bytes(&key)).map(drop)?),
        }
        Ok(table.insert(K::from_bytes(&key), &value[..]).map(drop)?)
    }
}

fn apply_edits(first: &Edit, others: &[Edit], bytes: &mut Vec<u8>) {
    for edit in others.iter().chain([first]) {
        edit.apply(bytes);
    }
}

fn edit_manifest(txn: &WriteTransaction, first: &Edit, others: &[Edit]) -> Result<(), redb::Error> {
    let mut table = txn.open_table(TableDefinition::<&[u8], &[u8]>::new("checkpoint"))?;
    let mut manifest = table.get(&[][..])?.expect("a manifest").value().to_vec();
    apply_edits(first, others, &mut manifest);
    Ok(table.insert(&[][..], &manifest[..]).map(drop)?)
}

fn edit_tables(
    file: &[u8],
    edit: impl FnOnce(&WriteTransaction) -> Result<(), redb::Error>,
) -> Vec<u8> {
    let commit = |database: &redb::Database| {
        let txn = database.begin_write().expect("a transaction");
        edit(&txn).expect("an edit");
        txn.commit().expect("a commit");
    };
    file::edit_database(file, commit).expect("a valid database")
}

impl Input {
    fn apply(&self, intact: &[u8]) -> Vec<u8> {
        match self {
            Self::Bytes(corruptions) => {
                let mut file = intact.to_vec();
                for corruption in corruptions {
                    corruption.apply(&mut file);
                }
                file
            }
            Self::Header(edit) => {
                let mut header = intact[..file::REDB_HEADER].to_vec();
                edit.apply(&mut header);
                header.resize(file::REDB_HEADER, 0);
                header.extend_from_slice(&intact[file::REDB_HEADER..BLOCK]);
                [&file::encode_double_write_block(&header), &intact[2 * BLOCK..]].concat()
            }
            Self::Manifest(first, others) => {
                edit_tables(intact, |txn| edit_manifest(txn, first, others))
            }
            Self::Rows(first, others) => edit_tables(intact, |txn| {
                for corruption in others.iter().chain([first]) {
                    corruption.apply(txn)?;
                }
                Ok(())
            }),
        }
    }
}

/// No call may panic, hang or allocate without bound. Unless checksums were repaired, every
/// successful read must also return correct data.
pub fn check_corrupt_index(input: &Input) {
    let (files, expected_ledger) = &*STORE;
    let sim = Sim::new(0);
    for (path, bytes) in files {
        sim.disk().write(path, bytes);
    }
    sim.disk().write(Path::new(DIR).join("index"), input.apply(&files[0].1));

    let _ = sim.builder(DIR).salvage("salvaged");
    let ledger = sim.builder(DIR).open_passive().and_then(|engine| {
        let _ = engine.backup("backup");
        sample::look_up_ledger(&engine, expected_ledger)
    });
    match (input, ledger) {
        (Input::Bytes(_), Ok(ledger)) => {
            assert!(ledger == *expected_ledger, "wrong rows were read")
        }
        (Input::Bytes(corruptions), Err(error)) => assert!(!corruptions.is_empty(), "{error}"),
        _ => {}
    }
    sample::exercise(&sim);
}

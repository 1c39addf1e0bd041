//! Operations on a whole store: backup, verification, salvage and a dump of the journal.

mod backup;
mod bulk_loader;
mod dump;
mod read_only;
mod salvage;

pub(super) use backup::{copy_rows, fill_index};
pub(crate) use bulk_loader::BulkLoader;
pub(crate) use dump::dump_journal;
pub(crate) use read_only::ReadOnlyStore;
pub(crate) use salvage::LostRange;

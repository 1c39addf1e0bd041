//! The index: all checkpointed rows, as one LSM tree for each keyspace, stored in the data file.
//!
//! Keys are often random, so a single B-tree would write one page for each change. Instead a
//! keyspace is split by key into *shards*, and a shard is a few *runs*: immutable sorted rows,
//! packed into blocks, with a Bloom filter. A checkpoint adds a run to each shard that it changes,
//! merged with some of the shard's newest runs. A shard's size is bounded, so any compaction fits
//! in one commit of the data file. A large value is stored out of line, as a *blob*.
//!
//! | Role                      | Modules                                                    |
//! |---------------------------|------------------------------------------------------------|
//! | Entry point               | `index`, `reclaim`                                         |
//! | What one checkpoint holds | `manifest`, `tree_version`, `dedup_retention`              |
//! | Read path                 | `tree`, `run`, `block`, `fences`, `filter`, `merge`        |
//! | Write path                | `change_batch`, `picker`, `compaction`, `run_writer`       |
//! | Rewriting the data file   | `index_copy`, `live_size`                                  |
//! | Offline checks            | `verify`, `repair`                                         |

mod block;
mod change_batch;
mod compaction;
mod dedup_retention;
mod fences;
mod filter;
#[cfg(test)]
mod golden_tests;
mod index;
mod index_copy;
mod live_size;
mod log_changes;
mod manifest;
mod merge;
mod picker;
mod reclaim;
mod repair;
mod run;
mod run_writer;
#[cfg(test)]
mod tests;
mod tree;
mod tree_cursor;
mod tree_version;
mod verify;

pub(super) use dedup_retention::{DedupRetention, decode_record_time};
pub(super) use fences::abbreviate_key;
pub(super) use index::{Index, OnCorruption};
pub(super) use index_copy::{CopyStatus, IndexCopy};
pub(super) use log_changes::LogChanges;
pub(super) use manifest::Manifest;
pub(super) use picker::MergePolicy;
pub(super) use reclaim::Urgency;
pub(super) use repair::CorruptRange;
pub(super) use tree::LsmTree;
pub(super) use tree_cursor::TreeCursor;
pub(super) use tree_version::TreeVersion;

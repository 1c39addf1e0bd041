//! Tests of the journal and the index file under faults, threads and real processes, and of the
//! maintenance operations.

mod backup;
mod compact;
mod deduplication;
mod directory;
mod failed_io;
mod files;
mod fixture;
mod format_2_records;
mod full_disk;
mod image;
mod index_corruption;
mod journal_corruption;
mod large_commits;
mod migration;
mod processes;
mod read_only;
mod reserve;
mod salvage;
mod sample;
mod serializability;
mod shrink;
mod space;
mod support;

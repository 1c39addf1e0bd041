//! SQLite in WAL mode with `synchronous=FULL`.
//!
//! It has one writer and no group commit, so concurrent clients go through the writer thread.

use std::path::Path;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use rusqlite::Connection;

use super::peer::{CACHE_BYTES, Peer};
use crate::system::Contents;
use crate::workload::{self, Id, Relay, get_payload, increment_counter, read_counter};

/// Pages in the log that start a checkpoint. One batch of random ids can exceed the default of
/// 1,000, and a longer log lets a checkpoint copy a page once for many changes.
const CHECKPOINT_PAGES: u32 = 32_768;

const SCHEMA: &str = "
    CREATE TABLE ids (id BLOB PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE state (key INTEGER PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE sends (number INTEGER PRIMARY KEY, payload BLOB NOT NULL);
";
const RECORD_ID: &str = "INSERT OR IGNORE INTO ids VALUES (?1)";
const ADD_SEND: &str = "INSERT INTO sends VALUES (?1, ?2)";

pub struct Sqlite(Mutex<Connection>);

pub fn open(dir: &Path) -> Result<Connection> {
    let db = Connection::open(dir.join("sqlite"))?;
    // Set before the journal mode, this keeps the log's index on the heap and takes no file locks.
    db.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    db.pragma_update(None, "journal_mode", "WAL")?;
    db.pragma_update(None, "synchronous", "FULL")?;
    db.pragma_update(None, "wal_autocheckpoint", CHECKPOINT_PAGES)?;
    db.pragma_update(None, "cache_size", -(CACHE_BYTES as i64 / 1024))?;
    db.pragma_update(None, "temp_store", "MEMORY")?;
    Ok(db)
}

impl Peer for Sqlite {
    const COMMITS_PAGES: bool = true;

    fn create(dir: &Path) -> Result<Self> {
        let mut db = open(dir)?;
        let tx = db.transaction()?;
        tx.execute_batch(SCHEMA)?;
        for id in workload::preloaded_ids() {
            tx.prepare_cached(RECORD_ID)?.execute([id])?;
        }
        for row in workload::preloaded_values() {
            tx.prepare_cached("INSERT INTO state VALUES (?1, ?2)")?.execute(row)?;
        }
        for (send, payload) in workload::preloaded_sends() {
            tx.prepare_cached(ADD_SEND)?.execute((send.cast_signed(), payload))?;
        }
        // Grow the log to its steady-state size, because overwriting it syncs faster than extending
        // it.
        let pad = "CREATE TABLE pad AS SELECT zeroblob(page_size * ?1) FROM pragma_page_size";
        tx.execute(pad, [CHECKPOINT_PAGES])?;
        tx.commit()?;
        db.execute("DROP TABLE pad", [])?;
        Ok(Self(Mutex::new(db)))
    }

    fn commit(&self, relays: &[Relay]) -> Result<()> {
        let db = self.0.lock();
        let mut record_id = db.prepare_cached(RECORD_ID)?;
        let mut read = db.prepare_cached("SELECT value FROM state WHERE key = ?1")?;
        let mut write = db.prepare_cached("UPDATE state SET value = ?2 WHERE key = ?1")?;
        let mut add_send = db.prepare_cached(ADD_SEND)?;
        let mut remove_send = db.prepare_cached("DELETE FROM sends WHERE number = ?1")?;
        // `Connection::transaction` would parse these two statements every time.
        db.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
        for relay in relays {
            ensure!(record_id.execute([relay.id])? == 1, "duplicate id");
            let value = read.query_row([relay.key], |row| row.get(0))?;
            write.execute((relay.key, increment_counter(value)))?;
            add_send.execute((relay.send.cast_signed(), get_payload(relay.send)))?;
            ensure!(remove_send.execute([relay.older_send.cast_signed()])? == 1, "missing send");
        }
        db.prepare_cached("COMMIT")?.execute([])?;
        Ok(())
    }

    fn drain(&self) -> Result<()> {
        // Not `TRUNCATE`, which would make the log grow again.
        Ok(self.0.lock().pragma_update(None, "wal_checkpoint", "RESTART")?)
    }

    fn close(self) -> Result<()> {
        self.0.into_inner().close().map_err(|(_, error)| error.into())
    }

    fn read_contents(dir: &Path, ids: &[Id]) -> Result<Contents> {
        let db = open(dir)?;
        let mut find_id = db.prepare("SELECT 1 FROM ids WHERE id = ?1")?;
        let mut values = db.prepare("SELECT value FROM state")?;
        let mut sends = db.prepare("SELECT number FROM sends")?;
        let counters = values.query_map([], |row| Ok(read_counter(&row.get(0)?)))?;
        let sends = sends.query_map([], |row| row.get(0).map(i64::cast_unsigned))?;
        Ok(Contents::Store {
            known: ids.iter().map(|id| find_id.exists([id])).collect::<Result<_, _>>()?,
            counter_sum: counters.sum::<Result<_, _>>()?,
            sends: sends.collect::<Result<_, _>>()?,
        })
    }
}

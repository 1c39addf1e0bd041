//! Two SQLite databases with a thread each. Every commit moves a batch through each of its steps.

use std::path::Path;
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, anyhow};
use rusqlite::Connection;

use super::{BATCH_SIZE, COUNT_PENDING_SQL, Outcome};
use crate::support::measure_rate;
use crate::systems::sqlite::open;
use crate::workload::{self, Id, increment_counter, read_counter};

const SCHEMA: &str = "
    CREATE TABLE ids (id BLOB PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE inbox (id BLOB NOT NULL, payload BLOB NOT NULL);
    CREATE TABLE outbox (number INTEGER PRIMARY KEY, id BLOB NOT NULL, payload BLOB NOT NULL);
    CREATE TABLE state (key INTEGER PRIMARY KEY, value NOT NULL);
";

type Message = (Id, Vec<u8>);

fn create_database(dir: &Path) -> Result<Connection> {
    std::fs::create_dir(dir)?;
    let db = open(dir)?;
    db.execute_batch(SCHEMA)?;
    Ok(db)
}

fn accept_messages(db: &Connection, messages: impl IntoIterator<Item = Message>) -> Result<()> {
    let mut record = db.prepare_cached("INSERT OR IGNORE INTO ids VALUES (?1)")?;
    let mut add = db.prepare_cached("INSERT INTO inbox VALUES (?1, ?2)")?;
    for (id, payload) in messages {
        if record.execute([id])? == 1 {
            add.execute((id, payload))?;
        }
    }
    Ok(())
}

/// Removes and returns all messages in the inbox.
fn take_inbox(db: &Connection) -> Result<Vec<Message>> {
    let mut select_all = db.prepare_cached("SELECT id, payload FROM inbox")?;
    let messages = select_all.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
    db.prepare_cached("DELETE FROM inbox")?.execute([])?;
    Ok(messages)
}

fn run_first_store(
    db: &mut Connection,
    message_count: u64,
    sends: mpsc::Sender<Vec<Message>>,
    acks: &mpsc::Receiver<u64>,
) -> Result<()> {
    let (mut accepted, mut sent, mut retired) = (0, 0, 0);
    while retired < message_count {
        while sent - retired > BATCH_SIZE || sent == message_count && retired < sent {
            retired += acks.recv()?;
        }
        let tx = db.transaction()?;
        tx.prepare_cached("DELETE FROM outbox WHERE number <= ?1")?
            .execute([retired.cast_signed()])?;
        let batch = take_inbox(&tx)?;
        for (id, payload) in &batch {
            let key = workload::key_for_id(id);
            let value = tx
                .prepare_cached("SELECT value FROM state WHERE key = ?1")?
                .query_row([key], |row| row.get(0))?;
            tx.prepare_cached("UPDATE state SET value = ?2 WHERE key = ?1")?
                .execute((key, increment_counter(value)))?;
            sent += 1;
            tx.prepare_cached("INSERT INTO outbox VALUES (?1, ?2, ?3)")?.execute((
                sent.cast_signed(),
                id,
                payload,
            ))?;
        }
        let new = accepted..message_count.min(accepted + BATCH_SIZE);
        accepted = new.end;
        accept_messages(
            &tx,
            new.map(|n| (workload::make_id(n), workload::get_payload(n).to_vec())),
        )?;
        tx.commit()?;
        sends.send(batch)?;
    }
    Ok(())
}

fn run_second_store(
    db: &mut Connection,
    sends: mpsc::Receiver<Vec<Message>>,
    acks: &mpsc::Sender<u64>,
) -> Result<()> {
    for batch in sends.into_iter().chain([Vec::new()]) {
        let (tx, size) = (db.transaction()?, batch.len() as u64);
        for _ in take_inbox(&tx)? {
            tx.prepare_cached("UPDATE state SET value = value + 1 WHERE key = 0")?.execute([])?;
        }
        accept_messages(&tx, batch)?;
        tx.commit()?;
        acks.send(size)?;
    }
    Ok(())
}

pub fn run(dir: &Path, message_count: u64) -> Result<Outcome> {
    let dirs = [dir.join("first"), dir.join("second")];
    let (mut first, mut second) = (create_database(&dirs[0])?, create_database(&dirs[1])?);
    let tx = first.transaction()?;
    for row in workload::preloaded_values() {
        tx.prepare_cached("INSERT INTO state VALUES (?1, ?2)")?.execute(row)?;
    }
    tx.commit()?;
    second.execute("INSERT INTO state VALUES (0, 0)", [])?;

    // Dropping a connection checkpoints it, as closing an engine does.
    let rate = measure_rate(message_count, || {
        let ((send, sends), (ack, acks)) = (mpsc::channel(), mpsc::channel());
        let receiver = thread::spawn(move || run_second_store(&mut second, sends, &ack));
        run_first_store(&mut first, message_count, send, &acks)?;
        drop(first);
        receiver.join().map_err(|_| anyhow!("the second store panicked"))?
    })?;

    let (first, second) = (open(&dirs[0])?, open(&dirs[1])?);
    let number =
        |db: &Connection, sql| db.query_row(sql, [], |row| row.get(0)).map(i64::cast_unsigned);
    let mut values = first.prepare("SELECT value FROM state")?;
    let counter_sum =
        values.query_map([], |row| Ok(read_counter(&row.get(0)?)))?.sum::<Result<_, _>>()?;
    let received = number(&second, "SELECT value FROM state")?;
    Ok(Outcome {
        rate,
        counter_sum,
        received,
        pending: number(&first, COUNT_PENDING_SQL)? + number(&second, COUNT_PENDING_SQL)?,
    })
}

//! Two databases on one PostgreSQL server. One thread runs the first database's handler. Another
//! relays its outbox, and runs the second database's handler. Each statement processes a batch.

mod server;

use std::collections::HashMap;
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use postgres::{Client, Row, Statement, Transaction};

use self::server::{Cluster, Server};
use super::{BATCH_SIZE, COUNT_PENDING_SQL, Outcome};
use crate::support::measure_rate;
use crate::workload::{self, Value, increment_counter, read_counter};

const DATABASES: [&str; 2] = ["first", "second"];

const SCHEMA: &str = "
    CREATE TABLE ids (id bytea PRIMARY KEY);
    CREATE TABLE inbox (
        number bigint GENERATED ALWAYS AS IDENTITY (CACHE 4096) PRIMARY KEY,
        id bytea NOT NULL,
        payload bytea NOT NULL
    );
    CREATE TABLE outbox (LIKE inbox INCLUDING ALL);
    CREATE TABLE state (key integer PRIMARY KEY, value bytea NOT NULL) WITH (fillfactor = 70);
    CREATE TABLE received (count bigint NOT NULL);
    INSERT INTO received VALUES (0);
";

/// The ids within one batch must be distinct. `IS TRUE` makes the planner hash `recorded`, where a
/// plain `IN` would be a join.
const ACCEPT: &str = "
    WITH recorded AS (
        INSERT INTO ids SELECT unnest($1::bytea[]) ON CONFLICT DO NOTHING RETURNING id
    )
    INSERT INTO inbox (id, payload)
    SELECT * FROM unnest($1::bytea[], $2::bytea[]) AS batch (id, payload)
    WHERE (id IN (SELECT id FROM recorded)) IS TRUE
";
const SEND: &str =
    "INSERT INTO outbox (id, payload) SELECT * FROM unnest($1::bytea[], $2::bytea[])";
const READ_VALUES: &str = "SELECT key, value FROM state WHERE key = ANY($1) FOR NO KEY UPDATE";
const WRITE_VALUES: &str = "
    UPDATE state SET value = batch.value
    FROM unnest($1::integer[], $2::bytea[]) AS batch (key, value) WHERE state.key = batch.key
";

/// Prepares the statement that removes and returns the oldest unlocked batch in `table`.
fn prepare_dequeue(client: &mut Client, table: &str) -> Result<Statement> {
    Ok(client.prepare(&format!(
        "DELETE FROM {table} WHERE ctid = ANY(ARRAY(
             SELECT ctid FROM {table} ORDER BY number LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED
         )) RETURNING id, payload"
    ))?)
}

/// Executes `statement` with an array of the ids and an array of the payloads of `messages`.
fn insert_messages<'a>(
    tx: &mut Transaction,
    statement: &Statement,
    messages: impl Iterator<Item = (&'a [u8], &'a [u8])>,
) -> Result<()> {
    let (ids, payloads): (Vec<_>, Vec<_>) = messages.unzip();
    tx.execute(statement, &[&ids, &payloads])?;
    Ok(())
}

fn decode_message(row: &Row) -> (&[u8], &[u8]) {
    (row.get("id"), row.get("payload"))
}

fn decode_value(row: &Row) -> Result<Value> {
    Ok(row.get::<_, &[u8]>("value").try_into()?)
}

fn write_values(tx: &mut Transaction, statement: &Statement, rows: &[(i32, Value)]) -> Result<()> {
    let (keys, values): (Vec<i32>, Vec<&[u8]>) =
        rows.iter().map(|(key, value)| (key, &value[..])).unzip();
    tx.execute(statement, &[&keys, &values])?;
    Ok(())
}

/// Each commit handles one batch and accepts the next. `notifications` has no buffer, which bounds
/// the outbox at two batches.
fn run_first_store(
    client: &mut Client,
    message_count: u64,
    notifications: mpsc::SyncSender<()>,
) -> Result<()> {
    let dequeue = prepare_dequeue(client, "inbox")?;
    let (accept, send) = (client.prepare(ACCEPT)?, client.prepare(SEND)?);
    let (read, write) = (client.prepare(READ_VALUES)?, client.prepare(WRITE_VALUES)?);
    for batch_index in 0..=message_count.div_ceil(BATCH_SIZE) {
        let mut tx = client.transaction()?;
        let batch = tx.query(&dequeue, &[])?;
        let keys: Vec<_> =
            batch.iter().map(|row| workload::key_for_id(row.get("id")).cast_signed()).collect();
        let mut values: HashMap<i32, Value> = tx
            .query(&read, &[&keys])?
            .iter()
            .map(|row| Ok((row.get("key"), decode_value(row)?)))
            .collect::<Result<_>>()?;
        for key in &keys {
            let value = values.get_mut(key).with_context(|| format!("key {key} has no value"))?;
            *value = increment_counter(*value);
        }
        let mut values = Vec::from_iter(values);
        values.sort_unstable_by_key(|(key, _)| *key);
        write_values(&mut tx, &write, &values)?;
        insert_messages(&mut tx, &send, batch.iter().map(decode_message))?;

        let numbers = batch_index * BATCH_SIZE..message_count.min((batch_index + 1) * BATCH_SIZE);
        let ids: Vec<_> = numbers.clone().map(workload::make_id).collect();
        let messages = ids.iter().zip(numbers).map(|(id, n)| (&id[..], workload::get_payload(n)));
        insert_messages(&mut tx, &accept, messages)?;
        tx.commit()?;
        notifications.send(())?;
    }
    Ok(())
}

/// Locks a batch of the first database's outbox, and retires it once the second has committed it.
fn run_second_store(
    relay: &mut Client,
    client: &mut Client,
    notifications: mpsc::Receiver<()>,
) -> Result<()> {
    let dequeue_outbox = prepare_dequeue(relay, "outbox")?;
    let (dequeue_inbox, accept) = (prepare_dequeue(client, "inbox")?, client.prepare(ACCEPT)?);
    let add_received = client.prepare("UPDATE received SET count = count + $1")?;
    for () in notifications.into_iter().chain([()]) {
        let (mut relay_tx, mut tx) = (relay.transaction()?, client.transaction()?);
        let sends = relay_tx.query(&dequeue_outbox, &[])?;
        let handled_count = i64::try_from(tx.query(&dequeue_inbox, &[])?.len())?;
        tx.execute(&add_received, &[&handled_count])?;
        insert_messages(&mut tx, &accept, sends.iter().map(decode_message))?;
        tx.commit()?;
        relay_tx.commit()?;
    }
    Ok(())
}

fn create_databases(server: &Server) -> Result<()> {
    let mut admin = server.connect("postgres")?;
    for name in DATABASES {
        admin.batch_execute(&format!("CREATE DATABASE {name}"))?;
        server.connect(name)?.batch_execute(SCHEMA)?;
    }
    let mut first = server.connect(DATABASES[0])?;
    let mut tx = first.transaction()?;
    let insert =
        tx.prepare("INSERT INTO state SELECT * FROM unnest($1::integer[], $2::bytea[])")?;
    let rows = workload::preloaded_values().map(|(key, value)| (key.cast_signed(), value));
    write_values(&mut tx, &insert, &Vec::from_iter(rows))?;
    tx.commit()?;
    first.batch_execute("VACUUM ANALYZE state")?;
    Ok(admin.batch_execute("CHECKPOINT")?)
}

fn measure_throughput(server: &Server, message_count: u64) -> Result<f64> {
    let (mut first, mut relay) = (server.connect(DATABASES[0])?, server.connect(DATABASES[0])?);
    let mut second = server.connect(DATABASES[1])?;
    measure_rate(message_count, || {
        let (sender, receiver) = mpsc::sync_channel(0);
        let relay_thread =
            thread::spawn(move || run_second_store(&mut relay, &mut second, receiver));
        let first_result = run_first_store(&mut first, message_count, sender);
        // An error in the relay thread also disconnects the channel, so it is reported first.
        relay_thread.join().map_err(|_| anyhow!("the relay thread panicked"))??;
        first_result?;
        // The other systems checkpoint when they close.
        Ok(first.batch_execute("CHECKPOINT")?)
    })
}

pub fn run(dir: &Path, message_count: u64, bin_dir: Option<&Path>) -> Result<Outcome> {
    let cluster = Cluster::create(dir, bin_dir)?;
    let server = cluster.start_server()?;
    create_databases(&server)?;
    let rate = measure_throughput(&server, message_count)?;
    drop(server);

    let server = cluster.start_server()?;
    let (mut first, mut second) = (server.connect(DATABASES[0])?, server.connect(DATABASES[1])?);
    let query_count = |client: &mut Client, sql| {
        client.query_one(sql, &[]).map(|row| row.get::<_, i64>(0).cast_unsigned())
    };
    let values = first.query("SELECT value FROM state", &[])?;
    Ok(Outcome {
        rate,
        counter_sum: values
            .iter()
            .map(|row| Ok(read_counter(&decode_value(row)?)))
            .sum::<Result<_>>()?,
        received: query_count(&mut second, "SELECT count FROM received")?,
        pending: query_count(&mut first, COUNT_PENDING_SQL)?
            + query_count(&mut second, COUNT_PENDING_SQL)?,
    })
}

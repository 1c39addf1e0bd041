//! One partition of the bank: a store that holds the accounts whose names hash to it.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use onceward::{
    Answer, Backoff, BoxError, Context, Destination, Engine, Failure, Inbox, MessageId,
    MessageType, Table, Transaction,
};
use onceward_nats::{Partitions, async_nats};
use serde_json::json;

use crate::protocol::{Account, Request, Summary, Transfer, create_partitions};

const STARTUP_TIMEOUT: Duration = Duration::from_secs(60);
const CREDIT: MessageType<Transfer> = MessageType::new("credit");
const ACCOUNTS: Table<str, Account> = Table::new("accounts");

/// The transfer's id, the debit and the send to the payee's partition are one commit.
fn debit_payer(
    tx: &mut Transaction,
    bank: &Partitions,
    transfer: &Transfer,
) -> onceward::Result<Answer> {
    let Transfer { id, from, to, amount } = transfer;
    let id = MessageId::new(id)?;
    let answer = tx.accept("transfers", &id, tx.now())?;
    if answer == Answer::Accepted {
        tx.update(ACCOUNTS, from, |account| account.balance -= i64::from(*amount))?;
        // A partition deduplicates only its own transfer ids, so the send's id includes the
        // partition.
        let id = id.child(bank.destination(from))?;
        tx.send(bank.destination(to), CREDIT.envelope(id, transfer)?.with_ordering_key(from))?;
    }
    Ok(answer)
}

fn credit_payee(
    Transfer { id, from, to, amount }: Transfer,
    ctx: &mut Context,
) -> Result<(), Failure> {
    ctx.update(ACCOUNTS, &to, |account| {
        account.balance += i64::from(amount);
        account.credits.entry(from).or_default().push(id);
    })?;
    Ok(())
}

fn read_summary(engine: &Engine) -> onceward::Result<Summary> {
    let (stats, snapshot) = (engine.stats(), engine.snapshot()?);
    let accounts = snapshot.range(ACCOUNTS, ..)?.collect::<Result<_, _>>()?;
    Ok(Summary { accounts, pending: stats.pending(), dead: stats.dead })
}

/// Serves requests until standard input ends.
pub fn serve(url: &str, dir: &Path, index: u32) -> Result<(), BoxError> {
    let runtime = tokio::runtime::Runtime::new()?;
    let _runtime_guard = runtime.enter();
    let jetstream = async_nats::jetstream::new(runtime.block_on(async_nats::connect(url))?);
    let bank = create_partitions()?;
    // A cluster does not reply during a leader election.
    let started_at = Instant::now();
    while let Err(error) = runtime.block_on(jetstream.get_or_create_stream(bank.stream_config())) {
        if started_at.elapsed() > STARTUP_TIMEOUT {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_millis(100));
    }

    let partition = bank.partition(index)?;
    let builder = Engine::builder(dir).inbox(Inbox::new("credits").on(CREDIT, credit_payee));
    // The demonstration's broker restarts at once, so retries use short delays.
    let backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
    let configure_fast_retries =
        |destination: Destination| destination.backoff(backoff).breaker(None);
    let engine = partition.join_with(builder, &jetstream, configure_fast_retries)?.open()?;
    let consumer = runtime.spawn(partition.consumer(&jetstream, "credits")?.run(engine.clone()));

    for line in io::stdin().lines().take_while(|_| !consumer.is_finished()) {
        let response = match serde_json::from_str(&line?) {
            Ok(Request::Summary) => json!(read_summary(&engine)?),
            Ok(Request::Transfer(transfer)) if partition.owns(&transfer.from) => {
                match engine.transact(|tx| debit_payer(tx, &bank, &transfer)) {
                    Ok(answer) => json!(answer.name()),
                    Err(error) => json!({ "error": error.to_string() }),
                }
            }
            Ok(Request::Transfer(Transfer { from, .. })) => {
                json!({ "error": format!("the payer is in partition {}", bank.index_of(from)) })
            }
            Err(error) => json!({ "error": error.to_string() }),
        };
        writeln!(io::stdout(), "{response}")?;
    }
    engine.close()?;
    Ok(runtime.block_on(consumer)??)
}

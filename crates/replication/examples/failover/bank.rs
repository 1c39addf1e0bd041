//! One node of the bank. It follows the primary, takes over, and then serves transfers from standard
//! input. Each line of its output is an event for the supervisor.

use std::io::stdin;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use onceward::{
    Answer, Blocking, BoxError, Engine, Envelope, Error, Inbox, MessageId, Table, Ticket, Timestamp,
};

use crate::minio::make_replication;

const BALANCES: Table<u32, i64> = Table::new("balances");
/// The exit code of a node that was silent for a whole lease, so that its standby took over.
pub const FENCED_EXIT_CODE: i32 = 3;

/// Each receipt has the payer's new balance and the process, so a transfer that ran twice would have
/// two different ones.
fn make_inbox() -> Inbox {
    Inbox::new("transfers")
        .on_any(|message, context| {
            let fields: Vec<u32> = str::from_utf8(message.payload())?
                .split(' ')
                .map(str::parse)
                .collect::<Result<_, _>>()?;
            let &[payer, payee, amount] = &fields[..] else {
                return Err("expected three numbers".into());
            };
            context.update(BALANCES, &payee, |balance| *balance += i64::from(amount))?;
            let balance =
                context.update(BALANCES, &payer, |balance| *balance -= i64::from(amount))?;
            let receipt = format!("balance {balance}, by process {}", std::process::id());
            Ok(context.send("receipts", Envelope::new(message.id().clone(), receipt))?)
        })
        // A handler that starts within minutes of a crash waits for a request, so several run at once.
        .max_concurrent_calls(16)
}

pub fn run_node(server: SocketAddr, dir: &Path) -> Result<(), BoxError> {
    let replication = make_replication(server, "bank")
        .standby()
        .lease(Duration::from_secs(1))
        .snapshot_interval(Duration::from_secs(2))
        .retention(Duration::from_secs(4));
    let print_receipt = Blocking::new(|send| {
        println!("receipt {} {}", send.message.id(), send.message.payload().escape_ascii());
        Ok(Answer::Accepted)
    });
    // This blocks for as long as another node is the primary.
    let engine = Engine::builder(dir)
        .replication(replication)
        .inbox(make_inbox())
        .destination("receipts", print_receipt)
        .open()?;
    println!("primary");
    let watched = engine.clone();
    thread::spawn(move || {
        loop {
            exit_if_fenced(&watched);
            thread::sleep(Duration::from_millis(100));
        }
    });
    serve_transfers(&engine).inspect_err(|_| exit_if_fenced(&engine))
}

fn exit_if_fenced(engine: &Engine) {
    if let Err(Error::Fenced { .. }) = engine.health() {
        std::process::exit(FENCED_EXIT_CODE);
    }
}

fn serve_transfers(engine: &Engine) -> Result<(), BoxError> {
    let (tickets, pending) = mpsc::channel::<(MessageId, Ticket<Answer>)>();
    let acknowledger = thread::spawn(move || {
        for (id, ticket) in pending {
            if let Ok(Answer::Accepted | Answer::Duplicate) = ticket.wait() {
                println!("accepted {id}");
            }
        }
    });
    for line in stdin().lines() {
        let line = line?;
        let (id, transfer) = line.split_once(' ').ok_or("expected an id and a transfer")?;
        let message =
            Envelope::new(MessageId::new(id)?, transfer.to_owned()).sent_at(Timestamp::now());
        tickets.send((message.id().clone(), engine.submit_delivery("transfers", message)?))?;
    }
    drop(tickets);
    acknowledger.join().map_err(|_| "the acknowledging thread panicked")?;

    engine.wait_idle(Duration::from_secs(60))?;
    for row in engine.snapshot()?.range(BALANCES, ..)? {
        let (account, balance) = row?;
        println!("balance {account} {balance}");
    }
    Ok(engine.close()?)
}

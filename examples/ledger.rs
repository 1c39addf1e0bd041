//! A ledger that applies every transfer exactly once, despite duplicates and crashes.
//!
//! The `bank` engine accepts transfers. In one commit, its handler updates the balances and sends a
//! receipt to a second engine, which maintains totals. This file has the business logic, and
//! `ledger/` has the command-line interface.
//!
//! ```text
//! ledger                 a demonstration in a temporary directory
//! ledger DIR < FILE      applies JSON Lines: {"id":"t-1","from":"ann","to":"bo","amount":5}
//! ledger DIR --audit     prints the balances and totals
//! ```

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use onceward::{
    BoxError, Context, Destination, Engine, Failure, Inbox, MessageId, MessageType, Reject, Result,
    Table,
};
use serde::{Deserialize, Serialize};

use crate::ledger::watchdog::Watchdog;

mod ledger {
    pub mod command;
    mod demo;
    mod input;
    mod serve;
    pub mod watchdog;
}

const TRANSFER: MessageType<Transfer> = MessageType::new("transfer");
const RECEIPT: MessageType<Receipt> = MessageType::new("receipt");

const BALANCES: Table<str, i64> = Table::new("balances");
const COUNTS: Table<str, u64> = Table::new("counts");
const TOTALS: Table<str, Totals> = Table::new("totals");

/// The bank retries a receipt for almost the receiver's deduplication window. No outage may lose a
/// receipt, so that window is effectively unlimited, independent of the window for transfers.
const RECEIPT_WINDOW: Duration = Duration::from_hours(100 * 365 * 24);

#[derive(Serialize, Deserialize)]
struct Transfer {
    from: String,
    to: String,
    amount: i64,
    memo: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Receipt {
    amount: i64,
    memo: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Totals {
    receipts: u64,
    receipt_total: i128,
    memo_crc: u64,
}

/// Updates both balances and the count, sends the receipt and completes the transfer in one commit.
fn apply_transfer(transfer: Transfer, ctx: &mut Context) -> Result<(), Failure> {
    let Transfer { from, to, amount, memo } = transfer;
    if amount < 1 {
        return Err(Reject::new("the amount is below 1").into());
    }
    for (account, delta) in [(&from, -amount), (&to, amount)] {
        let balance = ctx.get(BALANCES, account)?.unwrap_or(0).checked_add(delta);
        ctx.put(BALANCES, account, &balance.ok_or_else(|| Reject::new("a balance overflows"))?)?;
    }
    // Receipts are numbered, because a transfer's id can be reused after its window has passed.
    let number = ctx.update(COUNTS, "applied", |applied| *applied += 1)?;
    let id = MessageId::new(number.to_string())?;
    ctx.send("receipts", RECEIPT.envelope(id, &Receipt { amount, memo })?)?;
    Ok(())
}

fn count_receipt(receipt: Receipt, ctx: &mut Context) -> Result<(), Failure> {
    let memo_crc = crc32fast::hash(receipt.memo.unwrap_or_default().as_bytes());
    ctx.update(TOTALS, "all", |totals| {
        totals.receipts += 1;
        totals.receipt_total += i128::from(receipt.amount);
        totals.memo_crc = totals.memo_crc.wrapping_add(memo_crc.into());
    })?;
    Ok(())
}

struct Ledger {
    bank: Engine,
    receipts: Engine,
    watchdog: Watchdog,
}

impl Ledger {
    /// `make_destination` returns the destination through which the bank sends to the receipts
    /// engine.
    fn open(
        dir: &Path,
        window: Duration,
        make_destination: fn(&Engine) -> Destination,
    ) -> Result<Self> {
        let watchdog = Watchdog::default();
        let receipts = Engine::builder(dir.join("receipts"))
            .window(RECEIPT_WINDOW)
            .inbox(Inbox::new("receipts").on(RECEIPT, count_receipt))
            .on_error(watchdog.make_error_callback())
            .open()?;
        let bank = Engine::builder(dir.join("bank"))
            .window(window)
            .inbox(Inbox::new("transfers").on(TRANSFER, apply_transfer))
            .destination_with(make_destination(&receipts))
            .on_error(watchdog.make_error_callback())
            .open()?;
        Ok(Self { bank, receipts, watchdog })
    }

    /// Waits for all work except transfers scheduled for later, then closes both engines.
    fn drain_and_close(self) -> Result<(), BoxError> {
        for engine in [&self.bank, &self.receipts] {
            self.watchdog.wait_until_idle(engine)?;
            engine.close()?;
        }
        Ok(())
    }
}

fn make_direct_destination(receipts: &Engine) -> Destination {
    Destination::new("receipts").transport(receipts.link("receipts"))
}

#[derive(Serialize)]
struct Audit {
    balances: BTreeMap<String, i64>,
    applied: u64,
    #[serde(flatten)]
    totals: Totals,
    pending: u64,
    dead: u64,
}

/// Reads the balances and totals. A passive engine runs no handler and creates no store.
fn read_audit(dir: &Path) -> Result<Audit> {
    let bank = Engine::builder(dir.join("bank")).open_passive()?;
    let receipts = Engine::builder(dir.join("receipts")).open_passive()?;
    let snapshot = bank.snapshot()?;
    Ok(Audit {
        balances: snapshot.range(BALANCES, ..)?.collect::<Result<_>>()?,
        applied: snapshot.get(COUNTS, "applied")?.unwrap_or(0),
        totals: receipts.snapshot()?.get(TOTALS, "all")?.unwrap_or_default(),
        pending: bank.stats().pending() + receipts.stats().pending(),
        dead: bank.stats().dead + receipts.stats().dead,
    })
}

fn main() -> ExitCode {
    ledger::command::run_command()
}

//! A short run with duplicates, lost replies and a reopen.

use std::io::{self, Cursor, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use onceward::{Backoff, Blocking, BoxError, Destination, Engine};
use serde_json::json;

use super::command::print_audit;
use super::serve::serve_lines;
use crate::Ledger;

const TRANSFER_COUNT: usize = 30_000;

pub fn run_demo(window: Duration) -> Result<(), BoxError> {
    let (dir, started) = (tempfile::tempdir()?, Instant::now());
    // The second run reopens both stores, and repeats half of what the first one sent.
    for numbers in [0..TRANSFER_COUNT * 2 / 3, TRANSFER_COUNT / 3..TRANSFER_COUNT] {
        let (input, mut answers) =
            (numbers.map(format_transfer_line).collect::<String>(), Vec::new());
        let ledger = Ledger::open(dir.path(), window, make_lossy_destination)?;
        serve_lines(&ledger.bank, Cursor::new(input), &mut answers)?;
        // The watchdog would treat the lost replies as a fault on a slow machine, so wait here.
        ledger.bank.wait_idle(Duration::from_mins(10))?;
        ledger.drain_and_close()?;

        let answers = String::from_utf8(answers)?;
        let [accepted, duplicates] =
            ["accepted", "duplicate"].map(|answer| answers.matches(answer).count());
        writeln!(io::stdout(), "{accepted} accepted, {duplicates} duplicates")?;
    }
    let rate = TRANSFER_COUNT as f64 / started.elapsed().as_secs_f64();
    print_audit(dir.path())?;
    Ok(writeln!(io::stdout(), "{rate:.0} transfers a second, each applied and receipted once")?)
}

fn format_transfer_line(number: usize) -> String {
    let accounts = ["ann", "bo", "cy", "di"];
    let (from, to, amount) = (accounts[number % 4], accounts[number % 3], number % 9 + 1);
    format!(
        "{}\n",
        json!({ "id": format!("t-{number}"), "from": from, "to": to, "amount": amount })
    )
}

/// Returns a destination that loses the reply to every thousandth receipt after delivering it.
fn make_lossy_destination(receipts: &Engine) -> Destination {
    let (receipts, call_count) = (receipts.clone(), AtomicU64::new(1));
    let transport = Blocking::new(move |send| {
        let answer = receipts.deliver("receipts", &send.message)?;
        match call_count.fetch_add(1, Ordering::Relaxed) % 1000 {
            0 => Err("the reply was lost".into()),
            _ => Ok(answer),
        }
    });
    let backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(50));
    Destination::new("receipts").transport(transport.concurrency(64)).backoff(backoff)
}

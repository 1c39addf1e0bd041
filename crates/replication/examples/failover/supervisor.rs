//! Runs a primary and a standby, plays their clients, destroys the primary, and audits the result.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader, Lines, Write};
use std::net::SocketAddr;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::Instant;

use onceward::BoxError;
use tempfile::TempDir;

use crate::bank::FENCED_EXIT_CODE;

const ACCOUNT_COUNT: u32 = 20;
const MAX_IN_FLIGHT: usize = 200;

struct Node {
    process: Child,
    input: Option<ChildStdin>,
    events: Lines<BufReader<ChildStdout>>,
    _directory: TempDir,
}

impl Node {
    fn start(server: SocketAddr) -> Result<Self, BoxError> {
        let directory = tempfile::tempdir()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(server.to_string()).arg(directory.path());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let events = BufReader::new(process.stdout.take().ok_or("no pipe")?).lines();
        Ok(Self { input: process.stdin.take(), events, process, _directory: directory })
    }

    /// Returns `true` if the node, whose pipe has failed, has exited because it was fenced.
    fn was_fenced(&mut self) -> Result<bool, BoxError> {
        Ok(self.process.wait()?.code() == Some(FENCED_EXIT_CODE))
    }

    fn read_event(&mut self) -> io::Result<String> {
        self.events.next().unwrap_or_else(|| Err(io::Error::other("the node has exited")))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// What the clients have sent and seen.
#[derive(Default)]
struct Books {
    transfers: Vec<String>,
    unacknowledged: BTreeSet<usize>,
    receipts: BTreeMap<usize, String>,
    expected_balances: BTreeMap<u32, i64>,
    reported_balances: BTreeMap<u32, i64>,
}

impl Books {
    fn create_transfer(&mut self) -> usize {
        let [payer, payee] = [(); 2].map(|()| fastrand::u32(..ACCOUNT_COUNT));
        let amount = fastrand::i64(1..1000);
        *self.expected_balances.entry(payer).or_default() -= amount;
        *self.expected_balances.entry(payee).or_default() += amount;
        self.unacknowledged.insert(self.transfers.len());
        self.transfers.push(format!("{payer} {payee} {amount}"));
        self.transfers.len() - 1
    }

    fn send_transfer(&self, id: usize, node: &mut Node) -> Result<(), BoxError> {
        let input = node.input.as_mut().ok_or("no pipe")?;
        Ok(input.write_all(format!("{id} {}\n", self.transfers[id]).as_bytes())?)
    }

    fn record_event(&mut self, event: &str) -> Result<(), BoxError> {
        match event.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["accepted", id] => {
                self.unacknowledged.remove(&id.parse()?);
            }
            ["receipt", id, receipt] => {
                let first = self.receipts.entry(id.parse()?).or_insert_with(|| receipt.to_owned());
                if first != receipt {
                    return Err(
                        format!("transfer {id} has receipts {first:?} and {receipt:?}").into()
                    );
                }
            }
            ["balance", account, balance] => {
                self.reported_balances.insert(account.parse()?, balance.parse()?);
            }
            _ => return Err(format!("unknown event {event:?}").into()),
        }
        Ok(())
    }

    /// Keeps transfers in flight until a few hundred more have their receipts.
    fn apply_load(&mut self, node: &mut Node) -> Result<(), BoxError> {
        let last_receipt_count = self.receipts.len() + fastrand::usize(200..600);
        while self.receipts.len() < last_receipt_count {
            while self.unacknowledged.len() < MAX_IN_FLIGHT
                && self.transfers.len() < self.receipts.len() + 2 * MAX_IN_FLIGHT
            {
                let id = self.create_transfer();
                self.send_transfer(id, node)?;
            }
            self.record_event(&node.read_event()?)?;
        }
        Ok(())
    }

    fn drain_events(&mut self, node: &mut Node) -> Result<(), BoxError> {
        node.events.try_for_each(|event| self.record_event(&event?))
    }
}

/// Destroys the primary `failover_count` times, with transfers in flight.
pub fn run_failovers(server: SocketAddr, failover_count: u32) -> Result<(), BoxError> {
    let (mut books, mut primary) = (Books::default(), Node::start(server)?);
    wait_for_takeover(&mut primary, &mut books)?;
    for round in 1..=failover_count {
        let standby = Node::start(server)?;
        if let Err(error) = books.apply_load(&mut primary) {
            // On a loaded machine, the standby can take over from a primary that is only slow.
            if !error.is::<io::Error>() || !primary.was_fenced()? {
                return Err(error);
            }
        }
        primary.process.kill()?;
        let killed_at = Instant::now();
        books.drain_events(&mut primary)?;
        // This deletes the old primary's directory.
        primary = standby;
        wait_for_takeover(&mut primary, &mut books)?;
        println!("failover {round}: the standby took over after {:.1?}", killed_at.elapsed());
    }
    primary.input = None;
    books.drain_events(&mut primary)?;

    let Books { transfers, unacknowledged, receipts, expected_balances, reported_balances } = books;
    if !unacknowledged.is_empty()
        || receipts.len() != transfers.len()
        || reported_balances != expected_balances
    {
        let (count, expected) = (receipts.len(), transfers.len());
        return Err(format!("{count} of {expected} receipts, with balances {reported_balances:?}, expected {expected_balances:?}").into());
    }
    println!("the books agree: {} transfers, each applied once, with one receipt", transfers.len());
    Ok(())
}

/// Waits until `node` is the primary, and then repeats the transfers that have no answer.
fn wait_for_takeover(node: &mut Node, books: &mut Books) -> Result<(), BoxError> {
    loop {
        match &*node.read_event()? {
            "primary" => break,
            event => books.record_event(event)?,
        }
    }
    books.unacknowledged.iter().try_for_each(|&id| books.send_transfer(id, node))
}

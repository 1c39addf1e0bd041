//! Runs a broker and each partition as child processes, and kills them during transfers.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use onceward::BoxError;
use serde::de::DeserializeOwned;

use crate::broker::{Broker, Process};
use crate::protocol::{PARTITION_COUNT, Request, Summary, Transfer, create_partitions};

#[derive(Clone, Copy, Debug)]
pub enum KillTarget {
    Partition(u32),
    Broker,
}

impl KillTarget {
    pub const ALL: [Self; 4] =
        [Self::Partition(0), Self::Partition(1), Self::Partition(2), Self::Broker];
}

/// Returns `count` transfers between 24 accounts, numbered from `first_number`.
pub fn generate_transfers(
    rng: &mut fastrand::Rng,
    first_number: usize,
    count: usize,
) -> Vec<Transfer> {
    let generate_transfer = |number| {
        let [from, to] = [(); 2].map(|()| format!("account-{}", rng.u32(..24)));
        Transfer { id: format!("transfer-{number}"), from, to, amount: rng.u32(1..100) }
    };
    (first_number..first_number + count).map(generate_transfer).collect()
}

struct Node {
    process: Process,
    requests: ChildStdin,
    responses: BufReader<ChildStdout>,
}

impl Node {
    fn start(program: &Path, broker: &Broker, index: u32) -> Result<Self, BoxError> {
        let mut command = Command::new(program);
        let dir = broker.dir.path().join(format!("partition-{index}"));
        command.args(["serve", &broker.url, &index.to_string()]).arg(dir);
        let mut process = Process(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        let requests = process.0.stdin.take().ok_or("the child process has no stdin")?;
        let responses =
            BufReader::new(process.0.stdout.take().ok_or("the child process has no stdout")?);
        let mut node = Self { process, requests, responses };
        node.fetch_summary()?;
        Ok(node)
    }

    fn send_request(&mut self, request: &Request) -> Result<(), BoxError> {
        Ok(writeln!(self.requests, "{}", serde_json::to_string(request)?)?)
    }

    fn read_response<T: DeserializeOwned>(&mut self) -> Result<T, BoxError> {
        let mut line = String::new();
        self.responses.read_line(&mut line)?;
        serde_json::from_str(&line)
            .map_err(|_| format!("invalid response from a partition: {line:?}").into())
    }

    fn fetch_summary(&mut self) -> Result<Summary, BoxError> {
        self.send_request(&Request::Summary)?;
        self.read_response()
    }
}

pub struct Cluster {
    nodes: Vec<Node>,
    broker: Broker,
    /// This example's executable.
    program: PathBuf,
}

impl Cluster {
    pub fn start(program: PathBuf, broker: Broker) -> Result<Self, BoxError> {
        let start_node = |index| Node::start(&program, &broker, index);
        Ok(Self {
            nodes: (0..PARTITION_COUNT).map(start_node).collect::<Result<_, _>>()?,
            broker,
            program,
        })
    }

    /// Submits `transfers`, of which a few hundred fit the pipes. After `kill_after` responses,
    /// kills and restarts `kill_target`. Then resubmits every transfer, as a client does when it
    /// has no response.
    pub fn transfer_and_kill(
        &mut self,
        transfers: &[Transfer],
        kill_target: KillTarget,
        kill_after: usize,
    ) -> Result<(), BoxError> {
        let mut pending_nodes = self.submit_transfers(transfers)?;
        self.read_responses(pending_nodes.drain(..kill_after))?;
        match kill_target {
            KillTarget::Broker => self.broker.restart()?,
            KillTarget::Partition(index) => {
                let node = &mut self.nodes[index as usize];
                node.process.kill();
                *node = Node::start(&self.program, &self.broker, index)?;
                pending_nodes.retain(|&node| node != index as usize);
            }
        }
        pending_nodes.extend(self.submit_transfers(transfers)?);
        self.read_responses(pending_nodes)
    }

    /// Returns the combined summary of all partitions, once no message is pending and
    /// `expected_credit_count` credits are applied.
    pub fn wait_for_credits(&mut self, expected_credit_count: usize) -> Result<Summary, BoxError> {
        let started_at = Instant::now();
        loop {
            let mut total = Summary::default();
            for node in &mut self.nodes {
                let summary = node.fetch_summary()?;
                total.accounts.extend(summary.accounts);
                total.pending += summary.pending;
                total.dead += summary.dead;
            }
            let credit_lists = total.accounts.values().flat_map(|account| account.credits.values());
            let (credit_count, pending) =
                (credit_lists.map(Vec::len).sum::<usize>(), total.pending);
            if credit_count >= expected_credit_count && pending == 0 {
                return Ok(total);
            }
            if started_at.elapsed() > Duration::from_secs(120) {
                return Err(format!(
                    "timed out with {credit_count} of {expected_credit_count} credits applied \
                     and {pending} messages pending"
                )
                .into());
            }
            thread::sleep(Duration::from_millis(200));
        }
    }

    /// Returns, for each transfer, the index of the node that will respond.
    fn submit_transfers(&mut self, transfers: &[Transfer]) -> Result<Vec<usize>, BoxError> {
        let bank = create_partitions()?;
        let submit_transfer = |transfer: &Transfer| {
            let node = bank.index_of(&transfer.from) as usize;
            self.nodes[node].send_request(&Request::Transfer(transfer.clone())).map(|()| node)
        };
        transfers.iter().map(submit_transfer).collect()
    }

    fn read_responses(
        &mut self,
        pending_nodes: impl IntoIterator<Item = usize>,
    ) -> Result<(), BoxError> {
        pending_nodes
            .into_iter()
            .try_for_each(|node| self.nodes[node].read_response::<String>().map(drop))
    }
}

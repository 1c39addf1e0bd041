//! A bank in three processes, each with its own store, and a broker that routes between them.
//!
//! A transfer debits the payer in one partition, and credits the payee in another. Each is applied
//! exactly once, even if any process is killed at any time. Start with `node.rs`.
//!
//! ```text
//! partitions                        starts nats-server and three partitions, and kills each in
//! turn partitions serve URL INDEX DIR    one partition, which serves JSON Lines:
//! {"transfer":{"id":"t-1","from":"ann","to":"bo","amount":5}}
//! "books" ```

mod broker;
mod cluster;
mod node;
mod protocol;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use onceward::BoxError;

use crate::broker::Broker;
use crate::cluster::{Cluster, KillTarget, generate_transfers};

/// A bank in three partitions. With no command, runs a demonstration, which needs nats-server.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Runs one partition, which serves JSON Lines requests until standard input ends.
    Serve {
        /// The broker's URL.
        url: String,
        /// The partition's index: 0, 1 or 2.
        index: u32,
        /// The directory of the partition's store.
        dir: PathBuf,
    },
}

fn run_demo() -> Result<(), BoxError> {
    const TRANSFERS_PER_ROUND: usize = 250;
    let mut cluster = Cluster::start(std::env::current_exe()?, Broker::start("")?)?;
    let mut rng = fastrand::Rng::new();
    for (round, kill_target) in KillTarget::ALL.into_iter().enumerate() {
        let transfers =
            generate_transfers(&mut rng, round * TRANSFERS_PER_ROUND, TRANSFERS_PER_ROUND);
        cluster.transfer_and_kill(&transfers, kill_target, TRANSFERS_PER_ROUND / 2)?;
        println!(
            "sent {TRANSFERS_PER_ROUND} transfers twice, and killed {kill_target:?} among them"
        );
    }
    let summary = cluster.wait_for_credits(KillTarget::ALL.len() * TRANSFERS_PER_ROUND)?;
    let accounts = summary.accounts.values();
    let sum: i64 = accounts.clone().map(|account| account.balance).sum();
    let credit_count = accounts.flat_map(|account| account.credits.values().flatten()).count();
    println!(
        "{credit_count} credits, {} dead letters, and the balances sum to {sum}",
        summary.dead
    );
    Ok(())
}

fn main() -> ExitCode {
    let result = match Args::parse().command {
        Some(Command::Serve { url, index, dir }) => node::serve(&url, &dir, index),
        None => run_demo(),
    };
    result.map_or_else(
        |error| {
            eprintln!("partitions: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

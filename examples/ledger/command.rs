//! Command-line arguments and the exit status.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, value_parser};
use onceward::BoxError;

use super::demo::run_demo;
use super::serve::serve_lines;
use crate::{Ledger, make_direct_destination, read_audit};

const WEEK: Duration = Duration::from_hours(7 * 24);

/// A ledger that applies every transfer exactly once.
///
/// It reads JSON Lines such as {"id":"t-1","from":"ann","to":"bo","amount":5}, with an optional
/// memo, sent_at and deliver_at, and prints each id with its answer once that is durable.
/// The exit status is 2 if a line was invalid, and 1 after a fatal error.
#[derive(Parser)]
#[command(name = "ledger")]
struct Args {
    /// The directory of the two stores. Without it, runs a demonstration.
    dir: Option<PathBuf>,
    /// Prints the balances and totals, and runs no handler.
    #[arg(long, requires = "dir")]
    audit: bool,
    /// The deduplication window for transfer ids.
    #[arg(long, value_name = "SECONDS", default_value_t = WEEK.as_secs())]
    #[arg(requires = "dir", value_parser = value_parser!(u64).range(1..))]
    window: u64,
}

pub fn run_command() -> ExitCode {
    let args = Args::parse();
    let window = Duration::from_secs(args.window);
    let status = match args.dir {
        None => run_demo(window).map(|()| ExitCode::SUCCESS),
        Some(dir) if args.audit => print_audit(&dir).map(|()| ExitCode::SUCCESS),
        Some(dir) => apply_input(&dir, window),
    };
    status.unwrap_or_else(|error| {
        // If stderr is closed, the exit status still reports the failure.
        let _ = writeln!(io::stderr(), "ledger: {error}");
        ExitCode::FAILURE
    })
}

fn apply_input(dir: &Path, window: Duration) -> Result<ExitCode, BoxError> {
    let ledger = Ledger::open(dir, window, make_direct_destination)?;
    let serve_result = serve_lines(&ledger.bank, io::stdin(), io::stdout().lock());
    // Apply the accepted transfers even if stdout is closed.
    let close_result = ledger.drain_and_close();
    let invalid_line_count = serve_result?;
    close_result?;
    Ok(if invalid_line_count == 0 { ExitCode::SUCCESS } else { ExitCode::from(2) })
}

pub fn print_audit(dir: &Path) -> Result<(), BoxError> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&read_audit(dir)?)?)?)
}

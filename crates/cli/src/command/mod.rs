//! Argument parsing, and dispatch to each subcommand.

mod batch;
mod bench;
mod causes;
mod change;
mod compact;
mod edit_row;
mod filter;
mod input;
mod journal;
mod maintenance;
mod messages;
mod output;
mod replication;
mod schedules;
mod secrets;
mod send;
mod spool;
mod state;
mod status;
mod store;
mod table;
mod terminal;
mod top;
mod ui;
mod workflows;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use onceward_admin::error::Result;
use onceward_admin::request::change::Action;
use onceward_admin::request::message::PENDING_STATUSES;

use output::Output;

/// Inspects and repairs an onceward store, closed or running.
#[derive(Parser)]
#[command(name = "onceward", version, after_help = EXIT_CODES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print a line of JSON for each result, instead of tables
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

const EXIT_CODES: &str = "\
Exit codes:
  0  done                  3  not found               6  some messages were refused
  1  failed                4  in use, or not running  7  not confirmed
  2  bad usage or input    5  damaged or stopped      8  outcome unknown";

#[derive(Subcommand)]
enum Command {
    /// Show health, disk use, and each queue's backlog and why it waits
    Status(status::StatusArgs),
    /// Watch a running service's rates, latency and backlogs
    Top(top::Top),
    /// Serve a web dashboard on this machine
    Ui(ui::Ui),
    /// List pending, scheduled or dead messages
    List(messages::List),
    /// Show a message with its headers and payload
    Show(messages::Show),
    /// Count dead letters by cause
    Causes(causes::Causes),
    /// Make dead letters pending again
    Replay {
        /// Give sends a new sent_at. A receiver whose deduplication record has expired will run it again
        #[arg(long)]
        as_new: bool,
        #[command(flatten)]
        change: change::BulkChange,
    },
    /// Remove dead letters permanently
    Discard(change::BulkChange),
    /// Remove pending messages permanently
    Cancel {
        #[command(flatten)]
        change: change::BulkChange,
        /// Only messages with this status
        #[arg(long, value_parser = PENDING_STATUSES)]
        status: Option<String>,
    },
    /// End the backoff of retrying and retiring messages
    Retry {
        #[command(flatten)]
        change: change::BulkChange,
        /// Retry only the hooks of retiring messages
        #[arg(long)]
        hooks: bool,
    },
    /// Close a destination's circuit breaker
    ResetBreaker(change::QueueArgs),
    /// List, pause, resume or remove schedules
    Schedules(schedules::Schedules),
    /// Stop work on an inbox or a destination, until it is resumed
    Pause(change::QueueArgs),
    /// Resume a paused inbox or destination
    Resume(change::Resume),
    /// Send one message, or many from JSON Lines
    Send(Box<send::Send>),
    /// Print the value of a key in a table
    Get(state::Get),
    /// Print a table's rows, or the names of the tables
    Scan(state::Scan),
    /// Store a row in a table
    Put(edit_row::Put),
    /// Delete a row of a table
    Delete(edit_row::RowTarget),
    /// List, show, signal, cancel, terminate, resume and remove workflow runs
    #[command(subcommand)]
    Workflow(workflows::WorkflowCommand),
    /// Print the commits in a closed store's journal
    Journal(journal::Journal),
    /// Check every checksum and cross-reference of a closed store
    Verify(maintenance::Verify),
    /// Copy the readable data of a corrupt store into a new one
    Salvage(maintenance::Salvage),
    /// Write a consistent copy of a store
    Backup(maintenance::Backup),
    /// Show a replica's primary, last commit and snapshots
    Replication(replication::ReplicaArgs),
    /// Restore a store from its replica, to a time or a commit
    Restore(replication::Restore),
    /// Restore a temporary copy from a replica, and verify it
    Rehearse(replication::Rehearse),
    /// Erase deleted data from a store's files, and shrink them
    Compact(compact::Compact),
    /// Measure a disk's sync rate, and the engine's commit rate on it
    Bench(bench::Bench),
    /// Print a script that completes commands in a shell
    Completions {
        /// Which shell
        shell: clap_complete::Shell,
    },
}

/// Runs the `onceward` command with this process's arguments, and returns its exit code.
pub fn run() -> ExitCode {
    let Arguments { command, json } = Arguments::parse();
    let mut out = Output::new(json);
    let result = command.run(&mut out);
    match result.and(out.flush()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            out.print_error(&error);
            ExitCode::from(error.kind as u8)
        }
    }
}

impl Command {
    fn run(self, out: &mut Output) -> Result<()> {
        match self {
            Self::Status(status) => status.run(out),
            Self::Top(top) => top.run(out),
            Self::Ui(ui) => ui.run(out),
            Self::List(list) => list.run(out),
            Self::Show(show) => show.run(out),
            Self::Replay { change, as_new: false } => change.run(Action::Replay, None, out),
            Self::Replay { change, as_new: true } => change.run(Action::ReplayAsNew, None, out),
            Self::Discard(change) => change.run(Action::Discard, None, out),
            Self::Cancel { change, status } => change.run(Action::Cancel, status, out),
            Self::Retry { change, hooks } => {
                change.run(Action::Retry, hooks.then(|| "retiring".to_owned()), out)
            }
            Self::ResetBreaker(destination) => destination.reset_breaker(out),
            Self::Causes(causes) => causes.run(out),
            Self::Schedules(schedules) => schedules.run(out),
            Self::Pause(pause) => pause.set_paused(change::PauseState::Paused, out),
            Self::Resume(resume) => resume.run(out),
            Self::Send(send) => send.run(out),
            Self::Get(get) => get.run(out),
            Self::Scan(scan) => scan.run(out),
            Self::Put(put) => put.run(out),
            Self::Delete(row) => row.delete_row(out),
            Self::Workflow(command) => command.run(out),
            Self::Journal(journal) => journal.run(out),
            Self::Verify(verify) => verify.run(out),
            Self::Salvage(salvage) => salvage.run(out),
            Self::Backup(backup) => backup.run(out),
            Self::Replication(replica) => replica.print_status(out),
            Self::Restore(restore) => restore.run(out),
            Self::Rehearse(rehearse) => rehearse.run(out),
            Self::Compact(compact) => compact.run(out),
            Self::Bench(bench) => bench.run(out),
            Self::Completions { shell } => {
                // Buffered, because the generator panics on a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "onceward", &mut script);
                out.print_raw(&script)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_arguments_contradict_each_other() {
        Arguments::command().debug_assert();
    }
}

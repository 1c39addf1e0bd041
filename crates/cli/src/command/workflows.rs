//! `workflow` and its subcommands.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use onceward::{MessageId, Timestamp};
use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::json_types::HexBytes;
use onceward_admin::request::workflows::{
    ControlRun, GetRun, ListRuns, ReadRunHistory, RunAction, RunEvent, RunSummary,
};
use onceward_admin::text::{format_relative_time, format_time};
use onceward_admin::value::encoding::{DecodedValue, Encoding};
use onceward_workflow::RunStatus;
use serde::Serialize;
use serde_json::json;

use super::output::{Output, make_fields};
use super::store::StoreArgs;
use super::table::Column::{self, Left, Right};
use super::table::{Row, truncate_text};

const MAX_CELL_WIDTH: usize = 200;

#[derive(clap::Subcommand)]
pub(super) enum WorkflowCommand {
    /// List runs, in order of id
    List {
        #[command(flatten)]
        store: StoreArgs,
        /// Only runs with this status
        #[arg(value_parser = make_status_parser())]
        status: Option<RunStatus>,
        /// Print no more than this many runs
        #[arg(long, short = 'n')]
        limit: Option<usize>,
    },
    /// Show a run with its history
    Show(RunArgs),
    /// Send a signal to a run
    Signal {
        #[command(flatten)]
        run: RunArgs,
        /// The signal's name
        name: String,
        /// Its value, as JSON
        #[arg(default_value = "null", allow_negative_numbers = true)]
        value: String,
    },
    /// Make a run's next wait fail, so that it can compensate. This passes to its children
    Cancel(RunArgs),
    /// End a run and its children at once, with no compensation
    Terminate {
        #[command(flatten)]
        run: RunArgs,
        /// The reason, which is stored and passed to those who wait for the run
        #[arg(long, default_value = "by an operator")]
        reason: String,
    },
    /// Replay a suspended run, and continue it if its code allows
    Resume(RunArgs),
    /// Remove a finished run before its retention time, so that its id can start again
    Remove(RunArgs),
}

#[derive(clap::Args)]
pub(super) struct RunArgs {
    #[command(flatten)]
    store: StoreArgs,
    /// The run's id
    id: MessageId,
}

fn make_status_parser() -> impl TypedValueParser<Value = RunStatus> {
    PossibleValuesParser::new(RunStatus::ALL.map(RunStatus::name))
        .try_map(|name| RunStatus::from_name(&name).ok_or("unknown status"))
}

impl WorkflowCommand {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let (run, action, result) = match self {
            Self::List { store, status, limit } => {
                return store.with_store(|store| {
                    let mut runs = store.paginate(|after| ListRuns { status, after }).peekable();
                    if runs.peek().is_none() {
                        return out.print_note("No runs match.");
                    }
                    out.print_rows(runs.take(limit.unwrap_or(usize::MAX)))
                });
            }
            Self::Show(run) => return show_run(&run, out),
            Self::Signal { run, name, value } => {
                let value = Encoding::Msgpack.encode(&value).map(HexBytes);
                let value = value
                    .map_err(ErrorKind::Invalid.with_context("the value is not valid JSON"))?;
                (run, RunAction::Signal { name, value }, "signalled")
            }
            Self::Cancel(run) => (run, RunAction::Cancel, "cancelling"),
            Self::Terminate { run, reason } => (run, RunAction::Terminate { reason }, "terminated"),
            Self::Resume(run) => (run, RunAction::Resume, "resuming"),
            Self::Remove(run) => (run, RunAction::Remove, "removed"),
        };
        let RunArgs { store, id } = run;
        let is_signal = matches!(action, RunAction::Signal { .. });
        let is_running = store.with_store(|store| {
            store.call(ControlRun { id: id.clone(), action })?;
            Ok(store.is_running())
        })?;
        out.print_result(&json!({ "id": id, "result": result }), &format!("{result} {id}"))?;
        if is_signal && !is_running {
            out.print_note("The service is not running, so the signal waits until it starts.")?;
        }
        Ok(())
    }
}

#[derive(Serialize)]
struct RunDetail<'a> {
    #[serde(flatten)]
    summary: &'a RunSummary,
    output: &'a Option<DecodedValue>,
}

/// With `--json`, the run is the first line, and each event is one more.
fn show_run(RunArgs { store, id }: &RunArgs, out: &mut Output) -> Result<()> {
    let decode = |value: HexBytes| DecodedValue::new(&value.0, Some(Encoding::Msgpack));
    store.with_store(|store| {
        let (run, output) = store.call(GetRun { id: id.clone() })?;
        let (output, now) = (output.map(decode), Timestamp::now());
        let fields = make_fields([
            ("id", run.id.to_string()),
            ("workflow", run.workflow.clone()),
            ("status", describe_status(&run)),
            ("parent", format_optional(&run.parent)),
            ("started", format_time(run.started_at, now)),
            ("updated", format_time(run.updated_at, now)),
            ("waiting for", format_optional(&run.waiting_for)),
            ("suspension", run.suspension.as_ref().map_or_default(|it| it.message.clone())),
            ("error", format_optional(&run.error)),
            ("output", format_optional(&output)),
        ]);
        out.print_record(&RunDetail { summary: &run, output: &output }, fields)?;
        if !out.is_json {
            out.print_line("")?;
        }
        let events = store.paginate(|start| ReadRunHistory { id: id.clone(), start });
        out.print_rows(events.map(|event| Ok(event?.map_value(decode))))
    })
}

fn format_optional(value: &Option<impl ToString>) -> String {
    value.as_ref().map_or_default(ToString::to_string)
}

fn describe_status(run: &RunSummary) -> String {
    let is_cancelling = run.cancel_requested && !run.status.is_finished();
    format!("{}{}", run.status, if is_cancelling { ", cancelling" } else { "" })
}

impl Row for RunSummary {
    const COLUMNS: &[Column] = &[
        Left("ID"),
        Left("WORKFLOW"),
        Left("STATUS"),
        Right("UPDATED"),
        Left("WAITING FOR"),
        Left("PROBLEM"),
    ];

    fn to_cells(&self) -> Vec<String> {
        let problem = self.suspension.as_ref().map(|it| &it.message).or(self.error.as_ref());
        vec![
            self.id.to_string(),
            self.workflow.clone(),
            describe_status(self),
            format_relative_time(self.updated_at, Timestamp::now()),
            format_optional(&self.waiting_for),
            truncate_text(&format_optional(&problem), MAX_CELL_WIDTH),
        ]
    }
}

impl Row for RunEvent<DecodedValue> {
    const COLUMNS: &[Column] = &[
        Right("INDEX"),
        Left("TIME"),
        Left("EVENT"),
        Right("STEP"),
        Left("DETAIL"),
        Left("VALUE"),
    ];

    fn to_cells(&self) -> Vec<String> {
        let detail = format!("{} {}", format_optional(&self.label), format_optional(&self.detail));
        let value = self
            .error
            .as_ref()
            .map_or_else(|| format_optional(&self.value), |it| format!("error: {it}"));
        vec![
            self.index.to_string(),
            self.time.0.to_string(),
            self.event.clone(),
            format_optional(&self.step),
            detail.trim().into(),
            truncate_text(&value, MAX_CELL_WIDTH),
        ]
    }
}

//! Listing, showing and controlling workflow runs.

use onceward::{Engine, MessageId};
use onceward_workflow::{self as workflow, Completion, Event, HistoryEntry, RunInfo, RunStatus};
use onceward_workflow::{StepLabel, Suspension, Value};
use serde::{Deserialize, Serialize};

use super::json_types::{HexBytes, JsonTimestamp};
use super::{Budget, Operation, Page, Session};
use crate::error::{Error, ErrorKind, Result};

impl From<workflow::Error> for Error {
    fn from(error: workflow::Error) -> Self {
        use workflow::Error::*;
        match error {
            Engine(error) => error.into(),
            RunNotFound(_) | NotInstalled => ErrorKind::NotFound.with_message(error),
            WrongStatus { .. } | HistoryFull(_) => ErrorKind::Refused.with_message(error),
            _ => ErrorKind::Failed.with_message(error),
        }
    }
}

/// A run, without its values.
#[derive(Serialize, Deserialize)]
pub struct RunSummary {
    pub id: MessageId,
    pub workflow: String,
    pub status: RunStatus,
    pub parent: Option<MessageId>,
    pub started_at: JsonTimestamp,
    pub updated_at: JsonTimestamp,
    pub event_count: u32,
    pub cancel_requested: bool,
    pub waiting_for: Option<StepLabel>,
    pub suspension: Option<Suspension>,
    /// Why it has failed or was terminated, or else the last error of an external step.
    pub error: Option<String>,
}

/// Returns the summary of `run`, and its output if it has one.
fn summarize_run(run: RunInfo) -> (RunSummary, Option<HexBytes>) {
    let (output, error) = run.completion.map_or((None, run.last_error), split_completion);
    let summary = RunSummary {
        id: run.id,
        workflow: run.workflow,
        status: run.status,
        parent: run.parent,
        started_at: JsonTimestamp(run.started_at),
        updated_at: JsonTimestamp(run.updated_at),
        event_count: run.event_count,
        cancel_requested: run.is_cancel_requested,
        waiting_for: run.waiting_for,
        suspension: run.suspension,
        error,
    };
    (summary, output)
}

/// Returns the value and the error of `completion`.
fn split_completion(completion: Completion) -> (Option<HexBytes>, Option<String>) {
    match completion {
        Completion::Returned(value) => (Some(to_hex_bytes(&value)), None),
        Completion::Elapsed => (None, None),
        Completion::Failed { reason, .. } => (None, Some(reason)),
        Completion::Unconfirmed(reason) => (None, Some(format!("unconfirmed: {reason}"))),
        Completion::Cancelled => (None, Some("cancelled".into())),
        Completion::Terminated(reason) => (None, Some(format!("terminated: {reason}"))),
    }
}

fn to_hex_bytes(value: &Value) -> HexBytes {
    HexBytes(value.as_bytes().into())
}

/// One event of a history. `V` is the form of its MessagePack value.
#[derive(Serialize, Deserialize)]
pub struct RunEvent<V = HexBytes> {
    pub index: u32,
    pub time: JsonTimestamp,
    /// The name of an [`Event`] variant, in snake case.
    pub event: String,
    pub step: Option<u64>,
    pub label: Option<StepLabel>,
    /// A signal's name, the id of a child or a send, a deadline, or the signal that is discarded.
    pub detail: Option<String>,
    pub value: Option<V>,
    pub error: Option<String>,
}

impl From<HistoryEntry> for RunEvent {
    fn from(HistoryEntry { index, time, event, .. }: HistoryEntry) -> Self {
        let (name, step, label, detail, (value, error)) = match event {
            Event::Started { input } => {
                ("started", None, None, None, (Some(to_hex_bytes(&input)), None))
            }
            Event::StepStarted { step, label, detail, completion } => (
                "step_started",
                Some(step),
                Some(label),
                detail,
                completion.map_or_default(split_completion),
            ),
            Event::StepEnded { step, completion } => {
                ("step_ended", Some(step), None, None, split_completion(completion))
            }
            Event::SignalReceived { name, value } => {
                ("signal_received", None, None, Some(name), (Some(to_hex_bytes(&value)), None))
            }
            Event::SignalDiscarded { index, reason } => (
                "signal_discarded",
                None,
                None,
                Some(format!("event {index}")),
                (None, Some(reason)),
            ),
            Event::CancelRequested => ("cancel_requested", None, None, None, (None, None)),
        };
        Self {
            index,
            time: JsonTimestamp(time),
            event: name.into(),
            step,
            label,
            detail,
            value,
            error,
        }
    }
}

impl RunEvent {
    pub fn map_value<V>(self, convert: impl FnOnce(HexBytes) -> V) -> RunEvent<V> {
        let Self { index, time, event, step, label, detail, value, error } = self;
        RunEvent { index, time, event, step, label, detail, value: value.map(convert), error }
    }
}

/// Returns a page of the runs that have `status`, or of all runs, in order of id.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListRuns {
    pub status: Option<RunStatus>,
    pub after: Option<MessageId>,
}

impl Operation for ListRuns {
    type Reply = Page<RunSummary, MessageId>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        let view = engine.snapshot()?;
        let runs = workflow::list_runs(&view, self.status, self.after.as_ref())?;
        collect_page(runs, |run| {
            let (summary, output) = summarize_run(run);
            (count_bytes(&output, &summary.error), summary.id.clone(), summary)
        })
    }
}

/// Returns a run, and its output if it has completed.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GetRun {
    pub id: MessageId,
}

impl Operation for GetRun {
    type Reply = (RunSummary, Option<HexBytes>);

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        let run = workflow::get_run(&engine.snapshot()?, &self.id)?;
        Ok(summarize_run(run.ok_or(workflow::Error::RunNotFound(self.id))?))
    }
}

/// Returns a page of a run's history, from the event with the index `start`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReadRunHistory {
    pub id: MessageId,
    pub start: Option<u32>,
}

impl Operation for ReadRunHistory {
    type Reply = Page<RunEvent, u32>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        let view = engine.snapshot()?;
        collect_page(workflow::read_history(&view, &self.id, self.start.unwrap_or(0))?, |entry| {
            let event = RunEvent::from(entry);
            (count_bytes(&event.value, &event.error), event.index + 1, event)
        })
    }
}

fn count_bytes(value: &Option<HexBytes>, error: &Option<String>) -> usize {
    value.as_ref().map_or(0, |value| value.0.len()) + error.as_ref().map_or(0, String::len)
}

/// `convert` returns a row's size, the cursor that follows it, and its item.
fn collect_page<R, T, Cursor>(
    rows: impl Iterator<Item = workflow::Result<R>>,
    convert: impl Fn(R) -> (usize, Cursor, T),
) -> Result<Page<T, Cursor>> {
    let (mut items, mut budget) = (Vec::new(), Budget::default());
    for row in rows {
        let (byte_count, cursor, item) = convert(row?);
        items.push(item);
        if budget.add_item(byte_count) {
            return Ok(Page { items, next: Some(cursor) });
        }
    }
    Ok(Page { items, next: None })
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunAction {
    /// `value` is MessagePack.
    Signal {
        name: String,
        value: HexBytes,
    },
    Cancel,
    Terminate {
        reason: String,
    },
    Resume,
    Remove,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ControlRun {
    pub id: MessageId,
    pub action: RunAction,
}

impl Operation for ControlRun {
    type Reply = ();

    fn run(self, engine: &Engine, _: &mut Session) -> Result<()> {
        let id = &self.id;
        Ok(engine.transact_with(|tx| match &self.action {
            RunAction::Signal { name, value } => {
                workflow::send_signal(tx, id, name, &Value::from_bytes(value.0.clone())?)
            }
            RunAction::Cancel => workflow::cancel_run(tx, id),
            RunAction::Terminate { reason } => workflow::terminate_run(tx, id, reason),
            RunAction::Resume => workflow::resume_run(tx, id),
            RunAction::Remove => workflow::remove_run(tx, id),
        })?)
    }
}

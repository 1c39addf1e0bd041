//! Reading runs and their histories, which needs no workflow code.

use onceward::{MessageId, Timestamp, View};

use crate::error::Result;
use crate::history::{Completion, HistoryEntry, StepLabel};
use crate::run::{CancelState, Run, RunStatus, Suspension};

/// The state of a run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunInfo {
    /// The id that it was started with.
    pub id: MessageId,
    /// The name of its workflow.
    pub workflow: String,
    /// Its status.
    pub status: RunStatus,
    /// The run that started it as a child.
    pub parent: Option<MessageId>,
    /// When it was started.
    pub started_at: Timestamp,
    /// When it last changed. For a finished run, that is when it finished.
    pub updated_at: Timestamp,
    /// The number of events in its history.
    pub event_count: u32,
    /// Whether it has been [cancelled](crate::cancel_run).
    pub is_cancel_requested: bool,
    /// The first of the steps that it waits for.
    pub waiting_for: Option<StepLabel>,
    /// The error of the last failed attempt of an external step, until a step ends.
    pub last_error: Option<String>,
    /// Why it is suspended.
    pub suspension: Option<Suspension>,
    /// How it ended.
    pub completion: Option<Completion>,
}

impl From<Run> for RunInfo {
    fn from(run: Run) -> Self {
        let (status, record) = (run.get_status(), run.record);
        Self {
            id: run.address.id,
            workflow: record.workflow,
            status,
            parent: record.parent.map(|parent| parent.run.id),
            started_at: record.started_at.into(),
            updated_at: record.updated_at.into(),
            event_count: record.event_count,
            is_cancel_requested: record.cancel_state != CancelState::None,
            waiting_for: record.waiting_for,
            last_error: record.last_error,
            suspension: record.suspension,
            completion: record.completion,
        }
    }
}

/// Returns the run with this id, if there is one.
pub fn get_run(view: &View, id: &MessageId) -> Result<Option<RunInfo>> {
    Ok(Run::find(view, id)?.map(RunInfo::from))
}

/// Returns the runs that have `status`, or all runs, in order of id. They are read as they are
/// needed: `take` a page, and pass its last id as `after` for the next.
pub fn list_runs<'a>(
    view: &'a View,
    status: Option<RunStatus>,
    after: Option<&MessageId>,
) -> Result<impl Iterator<Item = Result<RunInfo>> + use<'a>> {
    Ok(Run::list(view, status, after)?.map(|run| run.map(RunInfo::from)))
}

/// Returns a run's events since its start or its last continue-as-new, from the index `start`.
/// They are read as they are needed.
pub fn read_history<'a>(
    view: &'a View,
    id: &MessageId,
    start: u32,
) -> Result<impl Iterator<Item = Result<HistoryEntry>> + use<'a>> {
    Run::load(view, id)?.read_history(view, start)
}

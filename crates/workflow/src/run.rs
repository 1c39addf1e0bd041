//! The stored state of a run: its record, its history and its row in the status index.

use std::fmt;
use std::ops::Bound;

use onceward::{MessageId, Table, Transaction, View};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, truncate_reason};
use crate::history::{Completion, Event, HistoryEntry, StepLabel};
use crate::message::{ActivationId, EndedAttempt, RunAddress, RunToken, StepAddress};
use crate::value::{Positional, StoredTime};

const RUNS: Table<MessageId, RunRecord, Positional> = Table::new("onceward-workflow/runs");
const HISTORY: Table<(RunToken, u32), (StoredTime, Event), Positional> =
    Table::new("onceward-workflow/history");
/// A table and not an `Index`, because a passive engine cannot write a table that has one.
const BY_STATUS: Table<(u8, MessageId), (), Positional> = Table::new("onceward-workflow/by-status");

/// Up to this many events are read by key, which is faster than a scan.
const MAX_POINT_READS: u32 = 8;

/// The status of a run.
// Each discriminant is stored in the status index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunStatus {
    /// It is executing, or waiting for a step.
    Running = 0,
    /// Its code cannot continue it. It keeps the signals and results that arrive.
    Suspended = 1,
    /// It returned an output.
    Completed = 2,
    /// It returned an error.
    Failed = 3,
    /// It returned [`Error::Cancelled`].
    Cancelled = 4,
    /// It was [terminated](crate::terminate_run).
    Terminated = 5,
}

impl RunStatus {
    /// Every status.
    pub const ALL: [Self; 6] = [
        Self::Running,
        Self::Suspended,
        Self::Completed,
        Self::Failed,
        Self::Cancelled,
        Self::Terminated,
    ];

    /// Returns the status as one lower-case word.
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Suspended => "suspended",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Terminated => "terminated",
        }
    }

    /// Returns the status that has this [`name`](Self::name).
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|status| status.name() == name)
    }

    /// Returns `true` if the run has ended.
    pub fn is_finished(self) -> bool {
        !matches!(self, Self::Running | Self::Suspended)
    }
}

impl fmt::Display for RunStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Why a run is suspended. [`resume_run`](crate::resume_run) resumes it, and so does the next
/// `open`, unless the cause is `Aborted`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Suspension {
    /// The class of the problem.
    pub cause: SuspensionCause,
    /// A description, which names the steps involved.
    pub message: String,
}

/// The class of a [`Suspension`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SuspensionCause {
    /// The code's steps differ from the recorded ones.
    Mismatch,
    /// The code awaits a future that is not a step.
    ForeignFuture,
    /// The workflow function panicked.
    Panic,
    /// The engine has no workflow with the run's name.
    UnknownWorkflow,
    /// A recorded value does not decode as the code's type, or the output does not encode.
    Codec,
    /// The history is at its limit.
    HistoryLimit,
    /// A step failed in its transaction, with another error than a rejection. It is retried.
    StepFailed,
    /// The run repeatedly crashed the process, outlived its lease or failed to commit.
    Aborted,
}

impl SuspensionCause {
    pub(crate) fn with_message(self, message: impl fmt::Display) -> Suspension {
        Suspension { cause: self, message: truncate_reason(message.to_string()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CancelState {
    None,
    Requested,
    /// The workflow has received the error, and its children have been cancelled.
    Delivered,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RunRecord {
    pub(crate) workflow: String,
    pub(crate) token: RunToken,
    pub(crate) parent: Option<StepAddress>,
    pub(crate) started_at: StoredTime,
    pub(crate) updated_at: StoredTime,
    /// The last activation that committed. A cached execution from any other is invalid.
    pub(crate) activation: ActivationId,
    /// The number of the first step since the last continue-as-new.
    pub(crate) first_step: u64,
    pub(crate) event_count: u32,
    pub(crate) history_bytes: u64,
    /// Stored for engines that do not know the limits.
    pub(crate) is_history_full: bool,
    pub(crate) cancel_state: CancelState,
    pub(crate) waiting_for: Option<StepLabel>,
    pub(crate) last_error: Option<String>,
    /// The external steps that need another attempt, which only the code's policy can schedule.
    pub(crate) ended_attempts: Vec<EndedAttempt>,
    /// The consecutive `StepFailed` suspensions, for their backoff.
    pub(crate) failure_count: u32,
    pub(crate) suspension: Option<Suspension>,
    pub(crate) completion: Option<Completion>,
}

/// A run's record, as one transaction or view has it.
pub(crate) struct Run {
    pub(crate) address: RunAddress,
    pub(crate) record: RunRecord,
    /// The status under which the index has it.
    indexed_status: Option<RunStatus>,
}

impl Run {
    /// Returns a run that is not stored yet.
    pub(crate) fn new(
        tx: &Transaction,
        id: &MessageId,
        workflow: &str,
        parent: Option<StepAddress>,
    ) -> Self {
        // A child that a restored parent starts again must have the same idempotency keys.
        let token = parent.as_ref().map_or_else(|| tx.generate_random(), StepAddress::derive_token);
        let now = tx.now().into();
        let record = RunRecord {
            workflow: workflow.to_owned(),
            token,
            parent,
            started_at: now,
            updated_at: now,
            activation: 0,
            first_step: 0,
            event_count: 0,
            history_bytes: 0,
            is_history_full: false,
            cancel_state: CancelState::None,
            waiting_for: None,
            last_error: None,
            ended_attempts: Vec::new(),
            failure_count: 0,
            suspension: None,
            completion: None,
        };
        Self { address: RunAddress { id: id.clone(), token }, record, indexed_status: None }
    }

    fn from_row((id, record): (MessageId, RunRecord)) -> Self {
        let address = RunAddress { id, token: record.token };
        let run = Self { address, record, indexed_status: None };
        Self { indexed_status: Some(run.get_status()), ..run }
    }

    pub(crate) fn find(view: &View, id: &MessageId) -> Result<Option<Self>> {
        Ok(view.get(RUNS, id)?.map(|record| Self::from_row((id.clone(), record))))
    }

    pub(crate) fn load(view: &View, id: &MessageId) -> Result<Self> {
        Self::find(view, id)?.ok_or_else(|| Error::RunNotFound(id.clone()))
    }

    /// Returns `None` if the run has been removed, even if another has its id now.
    pub(crate) fn find_at(view: &View, address: &RunAddress) -> Result<Option<Self>> {
        Ok(Self::find(view, &address.id)?.filter(|run| run.address == *address))
    }

    /// Returns the runs in order of id, from the one after `after`.
    pub(crate) fn list<'a>(
        view: &'a View,
        status: Option<RunStatus>,
        after: Option<&MessageId>,
    ) -> Result<Box<dyn Iterator<Item = Result<Self>> + 'a>> {
        let Some(status) = status else {
            let start = after.cloned().map_or(Bound::Unbounded, Bound::Excluded);
            let rows = view.range(RUNS, (start, Bound::Unbounded))?;
            return Ok(Box::new(rows.map(|row| Ok(Self::from_row(row?)))));
        };
        let code = status as u8;
        let rows = match after {
            Some(id) => {
                view.range(BY_STATUS, (Bound::Excluded((code, id.clone())), Bound::Unbounded))?
            }
            None => view.prefix(BY_STATUS, &code)?,
        };
        let rows =
            rows.take_while(move |row| !matches!(row, Ok(((other, _), ())) if *other != code));
        Ok(Box::new(rows.map(|row| Self::load(view, &row?.0.1))))
    }

    pub(crate) fn get_status(&self) -> RunStatus {
        match &self.record.completion {
            None if self.record.suspension.is_some() => RunStatus::Suspended,
            None => RunStatus::Running,
            Some(Completion::Returned(_)) => RunStatus::Completed,
            Some(Completion::Cancelled) => RunStatus::Cancelled,
            Some(Completion::Terminated(_)) => RunStatus::Terminated,
            Some(_) => RunStatus::Failed,
        }
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.record.completion.is_some()
    }

    /// Fails unless `is_allowed` accepts the run's status.
    pub(crate) fn require_status(
        self,
        action: &'static str,
        is_allowed: fn(RunStatus) -> bool,
    ) -> Result<Self> {
        let status = self.get_status();
        if is_allowed(status) {
            return Ok(self);
        }
        Err(Error::WrongStatus { action, id: self.address.id, status: status.name() })
    }

    pub(crate) fn save(&mut self, tx: &mut Transaction) -> Result<()> {
        let status = self.get_status();
        if self.indexed_status != Some(status) {
            self.remove_from_index(tx)?;
            tx.put(BY_STATUS, &(status as u8, self.address.id.clone()), &())?;
            self.indexed_status = Some(status);
        }
        self.record.updated_at = tx.now().into();
        Ok(tx.put(RUNS, &self.address.id, &self.record)?)
    }

    pub(crate) fn remove(mut self, tx: &mut Transaction) -> Result<()> {
        self.clear_history(tx)?;
        self.remove_from_index(tx)?;
        Ok(tx.remove(RUNS, &self.address.id)?)
    }

    fn remove_from_index(&self, tx: &mut Transaction) -> Result<()> {
        let Some(status) = self.indexed_status else { return Ok(()) };
        Ok(tx.remove(BY_STATUS, &(status as u8, self.address.id.clone()))?)
    }

    /// Adds `event` to the history, and returns it with its index. The caller must save the run.
    pub(crate) fn append(&mut self, tx: &mut Transaction, event: Event) -> Result<HistoryEntry> {
        let (record, time) = (&mut self.record, tx.now());
        let (index, row) = (record.event_count, (time.into(), event));
        tx.put(HISTORY, &(record.token, index), &row)?;
        record.event_count = index.saturating_add(1);
        record.history_bytes = record.history_bytes.saturating_add(row.1.get_size() as u64);
        Ok(HistoryEntry { index, time, event: row.1 })
    }

    pub(crate) fn clear_history(&mut self, tx: &mut Transaction) -> Result<()> {
        for index in 0..self.record.event_count {
            tx.remove(HISTORY, &(self.record.token, index))?;
        }
        (self.record.event_count, self.record.history_bytes) = (0, 0);
        Ok(())
    }

    /// Returns the events from the index `start`. A missing one is an error.
    pub(crate) fn read_history<'a>(
        &self,
        view: &'a View,
        start: u32,
    ) -> Result<impl Iterator<Item = Result<HistoryEntry>> + use<'a>> {
        let (id, token, end) =
            (self.address.id.clone(), self.record.token, self.record.event_count);
        let is_scan = end.saturating_sub(start) > MAX_POINT_READS;
        let mut scan =
            is_scan.then(|| view.range(HISTORY, (token, start)..(token, end))).transpose()?;
        Ok((start..end).map(move |index| {
            let key = (token, index);
            let row = match &mut scan {
                Some(rows) => rows.next().transpose()?.filter(|row| row.0 == key).map(|row| row.1),
                None => view.get(HISTORY, &key)?,
            };
            let (time, event) = row.ok_or_else(|| {
                onceward::Error::Malformed(format!("run {id:?} has no event {index}, of {end}"))
            })?;
            Ok(HistoryEntry { index, time: time.into(), event })
        }))
    }
}

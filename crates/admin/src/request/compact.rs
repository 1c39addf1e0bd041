//! Compacting a store, as a series of requests that each return its progress.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use onceward::{CompactionProgress, Engine};
use serde::{Deserialize, Serialize};

use super::{Operation, Session};
use crate::error::{ErrorKind, Result};

/// The longest that a request waits for the state to change.
const POLL_TIMEOUT: Duration = Duration::from_millis(200);

/// Starts a compaction unless the session has one, and returns its state. The compaction continues
/// if the session ends.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Compact {
    pub snapshot_timeout: Duration,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CompactionState {
    Checkpointing,
    Copying { copied_bytes: u64, total_bytes: u64 },
    ReplacingJournal,
    WaitingForSnapshots,
    Finished { bytes_before: u64, bytes_after: u64 },
}

/// A compaction on a thread of its own.
pub(super) struct CompactionJob {
    updates: Receiver<Result<CompactionState>>,
    last_state: CompactionState,
}

impl CompactionJob {
    fn start(engine: Engine, snapshot_timeout: Duration) -> Result<Self> {
        let (sender, updates) = mpsc::channel();
        let run = move || {
            let result = engine.compact_with(snapshot_timeout, |progress| {
                if let Some(state) = convert_progress(progress) {
                    let _ = sender.send(Ok(state));
                }
            });
            drop(engine);
            let _ = sender.send(result.map_err(Into::into).map(|it| CompactionState::Finished {
                bytes_before: it.bytes_before,
                bytes_after: it.bytes_after,
            }));
        };
        (thread::Builder::new().name("onceward-compact".to_owned()).spawn(run))
            .map_err(ErrorKind::Failed.with_context("cannot start a thread for the compaction"))?;
        Ok(Self { updates, last_state: CompactionState::Checkpointing })
    }

    fn wait_for_update(&mut self) -> Result<CompactionState> {
        self.last_state = match self.updates.recv_timeout(POLL_TIMEOUT) {
            Ok(update) => self.updates.try_iter().last().unwrap_or(update)?,
            Err(RecvTimeoutError::Timeout) => self.last_state,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(ErrorKind::Failed.with_message("the compaction thread has panicked"));
            }
        };
        Ok(self.last_state)
    }
}

/// Returns `None` for a phase that a later release of the engine has added.
fn convert_progress(progress: CompactionProgress) -> Option<CompactionState> {
    Some(match progress {
        CompactionProgress::Checkpointing => CompactionState::Checkpointing,
        CompactionProgress::Copying { copied_bytes, total_bytes, .. } => {
            CompactionState::Copying { copied_bytes, total_bytes }
        }
        CompactionProgress::ReplacingJournal => CompactionState::ReplacingJournal,
        CompactionProgress::WaitingForSnapshots => CompactionState::WaitingForSnapshots,
        _ => return None,
    })
}

impl Operation for Compact {
    type Reply = CompactionState;

    fn run(self, engine: &Engine, session: &mut Session) -> Result<CompactionState> {
        let start = || CompactionJob::start(engine.clone(), self.snapshot_timeout);
        let mut job = session.compaction.take().map_or_else(start, Ok)?;
        let state = job.wait_for_update()?;
        if !matches!(state, CompactionState::Finished { .. }) {
            session.compaction = Some(job);
        }
        Ok(state)
    }
}

//! The catalog row with the empty name, from which the next start learns of a crash.
//!
//! ```text
//! | |  →  | flags 1 | crash count |      empty in format 1, where it means running
//! ```
//!
//! The flags, from bit 0: an engine is running, it is isolating suspect messages, it has finished
//! isolating them.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::keyspaces::CATALOG;
use crate::poison::CrashHistory;
use crate::services::Services;
use crate::store::Txn;
use crate::transaction::{CommitMode, Transaction, commit_change};
use crate::util::encoding::{Decoder, Encoder, flags};

#[derive(Clone, Copy, PartialEq, Eq)]
enum RunState {
    Running,
    RunningWithSuspect,
    RunningAfterSuspect,
    Stopped,
}

pub(crate) fn read_crash_history(view: &Txn) -> Result<CrashHistory> {
    let key = CATALOG.key();
    let decode = |value: &[u8]| {
        decode_crash_history(value)
            .ok_or_else(|| Error::malformed_row(&key, value.len(), "the engine's run state"))
    };
    view.read(&key, decode)?.unwrap_or_else(|| Ok(CrashHistory::default()))
}

/// Decodes the row as the next engine to open the store sees it.
pub(crate) fn decode_crash_history(value: &[u8]) -> Option<CrashHistory> {
    let mut fields = Decoder(value);
    let ([is_running, had_suspect, _], count) = if value.is_empty() {
        ([true, false, false], 0)
    } else {
        (fields.flags()?, fields.count()?)
    };
    let count = count + u64::from(is_running);
    fields.is_empty().then_some(CrashHistory { count, is_recovering: is_running, had_suspect })
}

/// Returns `true` if the row was written when an engine opened or closed the store.
pub(crate) fn is_start_or_stop(value: &[u8]) -> bool {
    value.is_empty() || matches!(Decoder(value).flags(), Some([_, false, false]))
}

/// A store that cannot be written to still opens, since it then runs no callback to completion.
pub(crate) fn mark_running(services: &Arc<Services>) -> Result<()> {
    match commit_run_state(services, RunState::Running, CommitMode::Blocking) {
        Err(Error::NotCommitted(_)) => services.store.check_health(),
        result => result,
    }
}

/// If this fails, the next start only marks messages that it need not.
pub(crate) fn mark_stopped(services: &Arc<Services>) {
    let _ = commit_run_state(services, RunState::Stopped, CommitMode::Ticket);
}

pub(crate) fn mark_suspect_started(tx: &mut Transaction) -> Result<()> {
    put_run_state(tx, RunState::RunningWithSuspect)
}

pub(crate) fn mark_isolation_ended(services: &Arc<Services>) -> Result<()> {
    commit_run_state(services, RunState::RunningAfterSuspect, CommitMode::Ticket)
}

fn commit_run_state(services: &Arc<Services>, state: RunState, mode: CommitMode) -> Result<()> {
    commit_change(services, mode, |tx| put_run_state(tx, state))
}

fn put_run_state(tx: &mut Transaction, state: RunState) -> Result<()> {
    let crash_count = tx.services().poison.crashes.count;
    tx.view.txn.store.put(&CATALOG.key(), |out| {
        out.push(flags([
            state != RunState::Stopped,
            state == RunState::RunningWithSuspect,
            state == RunState::RunningAfterSuspect,
        ]));
        out.put_varint(crash_count);
    })
}

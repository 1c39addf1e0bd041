//! `status`.

use onceward::{QueueKind, is_internal_name};
use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::queues::QueueStatus;
use onceward_admin::request::status::{GetStatus, Status};
use onceward_admin::text::{format_bytes, format_count, format_duration, format_time};
use serde::Serialize;

use super::output::{Fields, Output, make_fields};
use super::store::StoreArgs;
use super::table::Column::{self, Left, Right};
use super::table::Table;

pub(super) const COLUMNS: &[Column] = &[
    Left("KIND"),
    Left("QUEUE"),
    Right("DUE"),
    Right("SCHEDULED"),
    Right("ACTIVE"),
    Right("DEAD"),
    Right("OLDEST"),
    Left("BREAKER"),
    Left("STATE"),
];

#[derive(Serialize)]
pub(super) struct StatusReport {
    pub(super) running: bool,
    #[serde(flatten)]
    pub(super) status: Status,
}

#[derive(clap::Args)]
pub(super) struct StatusArgs {
    #[command(flatten)]
    pub(super) store: StoreArgs,
    /// Also list the queues that onceward keeps for itself
    #[arg(long)]
    internal: bool,
}

impl StatusArgs {
    pub(super) fn make_report(&self, mut status: Status, running: bool) -> StatusReport {
        status.queues.retain(|queue| self.internal || !is_internal_name(&queue.name));
        StatusReport { running, status }
    }

    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let report = self
            .store
            .with_store(|store| Ok(self.make_report(store.call(GetStatus)?, store.is_running())))?;
        out.print_record(&report, report.to_fields())?;
        if !out.is_json && !report.status.queues.is_empty() {
            let mut table = Table::new(COLUMNS);
            for queue in &report.status.queues {
                table.push(report.to_queue_cells(queue));
            }
            out.print_line("")?;
            out.end_table(&mut table)?;
        }
        match report.status.failure {
            Some(cause) => Err(ErrorKind::Damaged.with_context("the engine has stopped")(cause)),
            None => Ok(()),
        }
    }
}

impl StatusReport {
    pub(super) fn to_fields(&self) -> Fields {
        let status = &self.status;
        let health = match (&status.failure, self.running) {
            (Some(cause), _) => format!("STOPPED: {cause}"),
            (None, true) => "running".to_owned(),
            (None, false) => "closed".to_owned(),
        };
        let (journal, index) =
            (format_bytes(status.journal_bytes), format_bytes(status.index_bytes));
        let free =
            status.free_bytes.map_or_default(|free| format!(", {} free", format_bytes(free)));
        let backlog = status.backlog.map_or_default(|backlog| {
            let [due, scheduled] = backlog.format_counts();
            format!("{due} due, {scheduled} scheduled, {} deferred", format_count(backlog.deferred))
        });
        let internal = status.internal.as_ref().map_or_default(|internal| {
            let ([due, scheduled], dead) =
                (internal.backlog.format_counts(), format_count(internal.dead));
            format!("{due} due, {scheduled} scheduled, {dead} dead; --internal lists these queues")
        });
        let replication = status.replication.as_ref().map_or_default(|state| {
            let lease = if state.has_lease { "" } else { ", no lease" };
            let error = state.error.as_ref().map_or_default(|error| format!("; {error}"));
            format!("epoch {}, lag {}{lease}{error}", state.epoch, state.describe_lag())
        });
        make_fields([
            ("health", health),
            (
                "messages",
                format!(
                    "{} pending, {} dead",
                    format_count(status.pending),
                    format_count(status.dead)
                ),
            ),
            ("backlog", backlog),
            ("internal", internal),
            ("commits", format_count(status.commits)),
            ("ids", format!("{} remembered", format_count(status.remembered_ids))),
            (
                "floor",
                status.floor.map_or("none".to_owned(), |floor| format_time(floor, status.now.0)),
            ),
            ("disk", format!("{journal} journal, {index} index{free}")),
            ("replication", replication),
        ])
    }

    pub(super) fn to_queue_cells(&self, queue: &QueueStatus) -> Vec<String> {
        let kind = QueueKind::from(queue.kind);
        let cause = queue.wait_cause.as_ref().map(|wait| wait.describe(self.status.now.0));
        let [due, scheduled] = queue
            .backlog
            .map_or([format_count(queue.pending), String::new()], |it| it.format_counts());
        let state = match kind {
            _ if queue.paused => "paused",
            // A closed store has no handlers, transports or breakers.
            _ if !self.running => cause.as_deref().unwrap_or_default(),
            _ if queue.isolating => "isolating",
            _ if queue.stuck_calls > 0 => "stuck calls",
            QueueKind::Inbox if !queue.attached => "no handler",
            QueueKind::Outbox if !queue.attached => "no transport",
            _ => cause.as_deref().unwrap_or_default(),
        };
        vec![
            kind.to_string(),
            queue.name.clone(),
            due,
            scheduled,
            format_count(queue.active as u64),
            format_count(queue.dead),
            queue
                .oldest
                .map_or_default(|oldest| format_duration(self.status.now.0.since(oldest.0))),
            queue.breaker.clone().filter(|_| self.running).unwrap_or_default(),
            state.to_owned(),
        ]
    }
}

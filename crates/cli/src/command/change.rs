//! `replay`, `discard`, `cancel`, `retry`, `pause`, `resume` and `reset-breaker`.

use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::change::{Action, Change, ResumeAll, SetPaused};
use onceward_admin::request::list::Selection;
use onceward_admin::request::message::Target;
use onceward_admin::store::Store;
use serde_json::json;

use super::batch::{BatchItem, Label, call_in_batches};
use super::filter::{FilterArgs, explain_no_match};
use super::output::Output;
use super::store::StoreArgs;
use super::terminal::{confirm, with_spinner};

#[derive(clap::Args)]
pub(super) struct BulkChange {
    #[command(flatten)]
    store: StoreArgs,
    /// Select every message, with no filter
    #[arg(long, conflicts_with = "FilterArgs")]
    all: bool,
    /// List what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    filter: FilterArgs,
}

impl BulkChange {
    /// `status` narrows a cancellation or a retry. The other actions are on dead letters.
    pub(super) fn run(
        self,
        action: Action,
        status: Option<String>,
        out: &mut Output,
    ) -> Result<()> {
        let mut selection = self.filter.into_selection(status);
        if selection
            == (Selection { with_internal: selection.with_internal, ..Selection::default() })
            && !self.all
        {
            let message = "select messages with a filter such as --id or --queue, or give --all";
            return Err(ErrorKind::Invalid.with_message(message));
        }
        action.narrow_selection(&mut selection);
        let is_named = selection.id.is_some() || selection.key.is_some();
        self.store.with_store(|store| {
            if self.dry_run {
                return print_dry_run(store, selection, action, out);
            }
            let mut targets = with_spinner("searching", || store.find_targets(&selection))?;
            match targets.len() {
                0 if is_named => {
                    let message = explain_no_match(store, &selection, "no message matches");
                    return Err(ErrorKind::NotFound.with_message(message));
                }
                0 => return out.print_note("No messages match."),
                1 if is_named => {}
                _ if self.yes => {}
                message_count => confirm(
                    &format!("Really {}?", action.describe_change(message_count)),
                    "Add --yes to do it, or --dry-run to see which",
                )?,
            }
            store.sort_targets(action, selection, &mut targets)?;
            let first_retried = targets.first().filter(|_| action == Action::Retry).cloned();
            let items = targets.into_iter().map(|target| {
                let byte_count = target.id.as_str().len();
                Ok(BatchItem { label: target.clone(), item: target, byte_count })
            });
            call_in_batches(store, "changing", items, |targets| Change { action, targets }, out)?;
            let note =
                first_retried.map(|target| store.describe_remaining_wait(&target)).transpose()?;
            note.flatten().map_or(Ok(()), |note| out.print_note(&note))
        })
    }
}

impl Label for Target {
    fn describe_item(&self) -> String {
        format!("{} in {}", self.id, self.queue)
    }
}

fn print_dry_run(
    store: &mut Store,
    selection: Selection,
    action: Action,
    out: &mut Output,
) -> Result<()> {
    let mut message_count = 0;
    let matches = store.find_summaries(selection).inspect(|_| message_count += 1);
    out.print_rows(matches)?;
    out.print_note(&format!(
        "This would {}. Nothing was changed.",
        action.describe_change(message_count)
    ))
}

#[derive(clap::Args)]
pub(super) struct QueueArgs {
    #[command(flatten)]
    store: StoreArgs,
    /// The inbox or destination
    name: String,
}

#[derive(clap::Args)]
pub(super) struct Resume {
    #[command(flatten)]
    store: StoreArgs,
    /// The inbox or destination
    #[arg(required_unless_present = "all")]
    name: Option<String>,
    /// Resume every queue, the internal ones too, as after a restore
    #[arg(long, conflicts_with = "name")]
    all: bool,
}

impl Resume {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let Self { store, name, .. } = self;
        if let Some(name) = name {
            return QueueArgs { store, name }.set_paused(PauseState::Resumed, out);
        }
        store.with_store(|store| store.call(ResumeAll))?;
        out.print_result(&json!({ "paused": false }), "resumed every queue")
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PauseState {
    Paused,
    Resumed,
}

impl QueueArgs {
    pub(super) fn reset_breaker(self, out: &mut Output) -> Result<()> {
        let name = &self.name;
        self.store.with_store(|store| store.reset_breaker(name))?;
        out.print_result(
            &json!({ "name": name, "breaker": "closed" }),
            &format!("closed the breaker of {name}"),
        )
    }

    pub(super) fn set_paused(self, state: PauseState, out: &mut Output) -> Result<()> {
        let (name, is_paused) = (&self.name, state == PauseState::Paused);
        self.store.with_store(|store| store.call(SetPaused { name: name.clone(), is_paused }))?;
        let text = format!("{} {name}", if is_paused { "paused" } else { "resumed" });
        out.print_result(&json!({ "name": name, "paused": is_paused }), &text)
    }
}

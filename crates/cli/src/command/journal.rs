//! `journal`.

use std::ops::ControlFlow;
use std::path::PathBuf;

use onceward::{Engine, JournalChange, JournalRecord};
use onceward_admin::error::Result;
use onceward_admin::request::secrets::{REDACTED, SecretPolicy};
use onceward_admin::value::encoding::DecodedValue;
use onceward_admin::value::keys::KeyFormat;
use serde::Serialize;

use super::output::Output;
use super::secrets::SecretArgs;
use super::store::append_in_use_advice;
use super::table::Column::{self, Left, Right};
use super::table::truncate_text;
use super::table::{Row, Table};

#[derive(clap::Args)]
pub(super) struct Journal {
    /// The store's directory
    dir: PathBuf,
    /// Begin at the commit with this number
    #[arg(long, value_name = "COMMIT", default_value_t = 0, hide_default_value = true)]
    from: u64,
    /// Print no more than this many commits
    #[arg(long, short = 'n')]
    limit: Option<usize>,
    /// Also print the engine's internal records
    #[arg(long)]
    internal: bool,
    #[command(flatten)]
    secrets: SecretArgs,
}

/// One change, with the commit that made it.
#[derive(Serialize)]
struct ChangeRow {
    commit: u64,
    checkpointed: bool,
    #[serde(flatten)]
    change: Change,
}

#[derive(Default, Serialize)]
struct Change {
    change: &'static str,
    /// The kind of object that `name` identifies.
    kind: Option<&'static str>,
    name: Option<String>,
    key: Option<String>,
    detail: Option<String>,
    #[serde(flatten)]
    value: Option<DecodedValue>,
}

impl Journal {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let (mut table, mut print_result) = (Table::new(ChangeRow::COLUMNS), Ok(()));
        let mut remaining_count = self.limit.unwrap_or(usize::MAX);
        let read_result = Engine::builder(&self.dir).read_journal(|record| {
            if record.commit >= self.from && remaining_count > 0 {
                remaining_count -= 1;
                print_result =
                    self.make_rows(record).try_for_each(|row| out.print_row(&mut table, &row));
            }
            let is_done = remaining_count == 0 || print_result.is_err() || out.is_closed();
            if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        print_result.and(out.end_table(&mut table))?;
        read_result.map_err(append_in_use_advice("now: stop its service first"))
    }

    fn make_rows(&self, record: JournalRecord) -> impl Iterator<Item = ChangeRow> {
        let JournalRecord { commit, is_checkpointed: checkpointed, changes, .. } = record;
        let is_shown = |it: &_| self.internal || !matches!(it, JournalChange::Internal { .. });
        let changes = changes
            .into_iter()
            .filter(is_shown)
            .map(|it| Change::describe(it, self.secrets.policy()));
        changes.map(move |change| ChangeRow { commit, checkpointed, change })
    }
}

impl Change {
    fn new(change: &'static str) -> Self {
        Self { change, ..Self::default() }
    }

    fn for_target(change: &'static str, kind: &'static str, name: impl Into<String>) -> Self {
        Self { kind: Some(kind), name: Some(name.into()), ..Self::new(change) }
    }

    fn key(self, key: impl ToString) -> Self {
        Self { key: Some(key.to_string()), ..self }
    }

    fn detail(self, detail: impl Into<Option<String>>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    fn describe(change: JournalChange, secrets: SecretPolicy) -> Self {
        let get_verb = |value: &Option<_>| if value.is_some() { "put" } else { "remove" };
        match change {
            JournalChange::Row { table, key, value } => {
                let key = KeyFormat::default().format_key(&key).concat();
                let change = Self::for_target(get_verb(&value), "table", &table).key(key);
                let value = value.map(|value| secrets.filter_row(&table, value));
                Self {
                    value: value.map(|it| DecodedValue::from_row(&table, &it, None, secrets)),
                    ..change
                }
            }
            JournalChange::Remembered { inbox, id, sent_at } => {
                Self::for_target("remember", "inbox", inbox)
                    .key(id)
                    .detail(format!("sent at {sent_at}"))
            }
            JournalChange::Message { kind, queue, id, status, last_error } => {
                let change = status.map_or("remove", |status| status.name());
                Self::for_target(change, kind.name(), queue).key(id).detail(last_error)
            }
            JournalChange::DeadLettered(letter) => {
                let change = Self::for_target("dead", letter.key.kind().name(), letter.key.queue());
                change
                    .key(letter.message.id())
                    .detail(format!("{} as {}", letter.reason, letter.key))
            }
            JournalChange::DeadLetterRemoved(key) => {
                Self::for_target("remove_dead", key.kind().name(), key.queue()).key(&key)
            }
            JournalChange::Listed { name, is_destination, is_paused } => {
                let kind = if is_destination { "destination" } else { "inbox" };
                Self::for_target("register", kind, name)
                    .detail(is_paused.then(|| "paused".to_owned()))
            }
            JournalChange::Unlisted(name) => Self::for_target("unregister", "destination", name),
            JournalChange::Subscription { topic, subscriber, is_subscribed } => {
                let change = if is_subscribed { "subscribe" } else { "unsubscribe" };
                Self::for_target(change, "topic", topic).key(subscriber)
            }
            JournalChange::Started => Self::new("start"),
            JournalChange::Stopped => Self::new("stop"),
            JournalChange::Internal { key, value } => {
                let change = Self { kind: Some("internal"), ..Self::new(get_verb(&value)) };
                let detail = value.map(|value| {
                    if secrets.redacts_record(&value) {
                        REDACTED.into()
                    } else {
                        hex::encode(value)
                    }
                });
                change.key(hex::encode(key)).detail(detail)
            }
            unknown => Self::new("other").detail(format!("{unknown:?}")),
        }
    }
}

impl Row for ChangeRow {
    const COLUMNS: &[Column] =
        &[Right("COMMIT"), Left("CHANGE"), Left("KIND"), Left("NAME"), Left("KEY"), Left("DETAIL")];

    fn to_cells(&self) -> Vec<String> {
        let Change { change, kind, name, key, detail, value } = &self.change;
        let detail = value.as_ref().map(DecodedValue::to_string).or_else(|| detail.clone());
        vec![
            self.commit.to_string(),
            (*change).to_owned(),
            kind.map_or_default(str::to_owned),
            name.clone().unwrap_or_default(),
            key.clone().unwrap_or_default(),
            detail.map_or_default(|detail| truncate_text(&detail, 200)),
        ]
    }
}

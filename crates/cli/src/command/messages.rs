//! `list` and `show`.

use std::collections::BTreeMap;

use onceward::{DeadLetterKey, QueueKind, Timestamp};
use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::list::{ListedMessage, Selection};
use onceward_admin::request::message::{DEAD_STATUS, PENDING_STATUSES, Summary};
use onceward_admin::text::{format_bytes, format_relative_time, format_time};
use onceward_admin::value::encoding::{DecodedValue, Encoding};
use serde::Serialize;

use super::filter::{FilterArgs, explain_no_match};
use super::output::{Fields, Output, make_fields};
use super::secrets::SecretArgs;
use super::store::StoreArgs;
use super::table::Column::{self, Left, Right};
use super::table::Row;
use super::table::truncate_text;

const PENDING: &str = "pending";

#[derive(clap::Args)]
pub(super) struct List {
    #[command(flatten)]
    store: StoreArgs,
    /// The status to list. Every message that is not dead is pending
    #[arg(default_value = PENDING, value_parser = list_statuses())]
    status: String,
    /// Print no more than this many
    #[arg(long, short = 'n')]
    limit: Option<usize>,
    #[command(flatten)]
    filter: FilterArgs,
}

fn list_statuses() -> Vec<&'static str> {
    [PENDING, DEAD_STATUS].into_iter().chain(PENDING_STATUSES).collect()
}

impl List {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let selection =
            self.filter.into_selection(Some(self.status).filter(|status| status != PENDING));
        self.store.with_store(|store| {
            let mut match_count = 0;
            let found =
                store.find_summaries(selection.clone()).take(self.limit.unwrap_or(usize::MAX));
            out.print_rows(found.inspect(|_| match_count += 1))?;
            if match_count > 0 || out.is_json {
                return Ok(());
            }
            out.print_note(&format!(
                "{}.",
                explain_no_match(store, &selection, "No messages match")
            ))
        })
    }
}

impl Row for Summary {
    const COLUMNS: &[Column] = &[
        Left("KIND"),
        Left("QUEUE"),
        Left("ID"),
        Left("SUBJECT"),
        Left("STATUS"),
        Right("DUE/DIED"),
        Right("ATTEMPTS"),
        Left("WAIT CAUSE"),
        Left("LAST ERROR"),
    ];

    fn to_cells(&self) -> Vec<String> {
        vec![
            QueueKind::from(self.target.kind).to_string(),
            self.target.queue.clone(),
            self.target.id.to_string(),
            self.subject.clone().unwrap_or_default(),
            self.reason.as_ref().unwrap_or(&self.status).clone(),
            self.died_at
                .or(self.due_at)
                .map_or_default(|time| format_relative_time(time, Timestamp::now())),
            self.attempts.to_string(),
            self.wait_cause
                .as_ref()
                .map_or_default(|it| truncate_text(&it.describe(Timestamp::now()), 60)),
            self.last_error.as_deref().map_or_default(|error| truncate_text(error, 80)),
        ]
    }
}

#[derive(clap::Args)]
pub(super) struct Show {
    #[command(flatten)]
    store: StoreArgs,
    /// A message's id, or a dead letter's key
    id: String,
    /// Look only in the inbox, destination or topic with this name
    #[arg(long, short, value_name = "NAME")]
    queue: Option<String>,
    /// How the payload is stored [default: the first that fits]
    #[arg(long, short)]
    encoding: Option<Encoding>,
    #[command(flatten)]
    secrets: SecretArgs,
}

#[derive(Serialize)]
struct MessageDetail {
    #[serde(flatten)]
    summary: Summary,
    headers: BTreeMap<String, DecodedValue>,
    payload: DecodedValue,
}

impl Show {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let mut pending = Selection { queue: self.queue.clone(), ..Selection::default() };
        match self.id.parse::<DeadLetterKey>() {
            Ok(_) => pending.key = Some(self.id.clone()),
            Err(_) => pending.id = Some(self.id.parse()?),
        }
        let dead = Selection { status: Some(DEAD_STATUS.to_owned()), ..pending.clone() };
        let policy = Some(self.secrets.policy());
        let found = self.store.with_store(|store| {
            let mut found = Vec::new();
            if pending.id.is_some() {
                found.extend(store.find_messages(pending, policy));
            }
            let found = found.into_iter().chain(store.find_messages(dead.clone(), policy));
            let found = found.collect::<Result<Vec<_>>>()?;
            if found.is_empty() {
                let summary = format!("no message {:?} is pending or dead", self.id);
                return Err(
                    ErrorKind::NotFound.with_message(explain_no_match(store, &dead, &summary))
                );
            }
            Ok(found)
        })?;
        for (index, message) in found.into_iter().enumerate() {
            if index > 0 && !out.is_json {
                out.print_line("")?;
            }
            let detail = MessageDetail::new(message, self.encoding);
            out.print_record(&detail, detail.to_fields())?;
        }
        Ok(())
    }
}

impl MessageDetail {
    fn new(ListedMessage { summary, content }: ListedMessage, encoding: Option<Encoding>) -> Self {
        let headers = content.headers.into_iter();
        let headers =
            headers.map(|(name, it)| (name, DecodedValue::new(&it.0, Some(Encoding::Text))));
        let payload = DecodedValue::new(&content.payload.0, encoding);
        Self { summary, headers: headers.collect(), payload }
    }

    fn to_fields(&self) -> Fields {
        let Self { summary: message, headers, payload } = self;
        let (target, wait) = (&message.target, message.wait_cause.as_ref());
        let text = |text: &Option<String>| text.clone().unwrap_or_default();
        let time =
            |time: Option<_>| time.map_or_default(|time| format_time(time, Timestamp::now()));
        let mut fields = make_fields([
            ("id", target.id.to_string()),
            (QueueKind::from(target.kind).name(), target.queue.clone()),
            ("status", message.status.clone()),
            ("wait cause", wait.map_or_default(|wait| wait.describe(Timestamp::now()))),
            ("advice", wait.and_then(|wait| wait.get_advice()).unwrap_or_default().to_owned()),
            ("key", text(&target.key)),
            ("subject", text(&message.subject)),
            ("ordering key", text(&message.ordering_key)),
            ("fairness key", text(&message.fairness_key)),
            ("priority", message.priority.map_or_default(|priority| priority.to_string())),
            ("sent", time(Some(message.sent_at))),
            ("deliver at", time(message.deliver_at)),
            ("expires", time(message.expires_at)),
            ("due", time(message.due_at)),
            ("first failed", time(message.first_failed_at)),
            ("died", time(message.died_at)),
            ("attempts", message.attempts.to_string()),
            ("reason", text(&message.reason)),
            ("code", message.code.map_or_default(|code| code.to_string())),
            ("last error", text(&message.last_error)),
        ]);
        fields.extend(
            headers.iter().map(|(name, value)| ("header".into(), format!("{name}: {value}"))),
        );
        fields.extend(make_fields([
            (
                "size",
                format!(
                    "{}, read as {}",
                    format_bytes(message.payload_bytes as u64),
                    payload.encoding
                ),
            ),
            ("payload", payload.to_string()),
        ]));
        fields
    }
}

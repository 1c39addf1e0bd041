//! The options that select messages.

use clap::builder::NonEmptyStringValueParser;
use onceward::{DeadLetterKey, MessageId, WaitCause};
use onceward_admin::request::json_types::{JsonQueueKind, JsonTimestamp};
use onceward_admin::request::list::Selection;
use onceward_admin::store::Store;
use onceward_admin::text::parse_past_time;

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub(super) struct FilterArgs {
    /// In the inbox, destination or topic with this name
    #[arg(long, short, value_name = "NAME")]
    queue: Option<String>,
    /// In this kind of queue
    #[arg(long)]
    kind: Option<JsonQueueKind>,
    /// With exactly this id
    #[arg(long)]
    id: Option<MessageId>,
    /// With this id or one below it: order-7 finds order-7/ship
    #[arg(long, value_name = "ID")]
    under: Option<MessageId>,
    /// The dead letter with this key, from `show` or `list --json`
    #[arg(long)]
    key: Option<DeadLetterKey>,
    /// With this subject
    #[arg(long)]
    subject: Option<String>,
    /// Whose reason or last error contains this text
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    error: Option<String>,
    /// With exactly this reason, last error, or cause from `causes`. Repeat it for alternatives
    #[arg(long = "reason", value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    reasons: Vec<String>,
    /// Without this reason, last error or cause. It can be repeated
    #[arg(long = "exclude-reason", value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    excluded_reasons: Vec<String>,
    /// Pending, and waiting for this cause
    #[arg(long, value_name = "CAUSE", value_parser = WaitCause::NAMES.to_vec())]
    wait_cause: Option<String>,
    /// With this ordering key
    #[arg(long, value_name = "KEY")]
    ordering_key: Option<String>,
    /// Also in the queues that onceward keeps for itself
    #[arg(long = "internal")]
    with_internal: bool,
    /// Dead-lettered, or if pending sent, at or after this time or this long ago
    #[arg(long, value_name = "TIME", value_parser = parse_past_time)]
    since: Option<JsonTimestamp>,
    /// Dead-lettered, or if pending sent, before this time or this long ago
    #[arg(long, value_name = "TIME", value_parser = parse_past_time)]
    before: Option<JsonTimestamp>,
}

impl FilterArgs {
    pub(super) fn into_selection(self, status: Option<String>) -> Selection {
        Selection {
            status,
            kind: self.kind,
            queue: self.queue,
            id: self.id,
            key: self.key.map(|key| key.to_string()),
            under: self.under,
            subject: self.subject,
            error: self.error,
            since: self.since,
            before: self.before,
            ordering_key: self.ordering_key,
            reasons: self.reasons,
            excluded_reasons: self.excluded_reasons,
            cause: None,
            wait_cause: self.wait_cause,
            with_internal: self.with_internal,
            with_retiring: false,
        }
    }
}

/// Returns `summary`, and the state of the id that `selection` names, if it names one.
pub(super) fn explain_no_match(store: &mut Store, selection: &Selection, summary: &str) -> String {
    // An older service cannot describe an id, which must not hide that nothing matched.
    let state = selection.id.as_ref().and_then(|id| store.describe_id(id).ok());
    state.map_or_else(|| summary.to_owned(), |state| format!("{summary}: {state}"))
}

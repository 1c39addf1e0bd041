//! `send`.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use onceward::MessageId;
use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::json_types::JsonTimestamp;
use onceward_admin::request::message::estimate_size;
use onceward_admin::request::send::{NewMessage, SendBatch};
use onceward_admin::text::{parse_future_time, pluralize_count};
use onceward_admin::value::encoding::Encoding;
use serde::Serialize;

use super::batch::{BatchItem, Label, call_in_batches};
use super::input::{InputMessage, MessageReader};
use super::output::Output;
use super::spool::Spool;
use super::store::StoreArgs;
use super::table::Column::{self, Left, Right};
use super::table::Row;

#[derive(clap::Args)]
pub(super) struct Send {
    #[command(flatten)]
    store: StoreArgs,
    /// The inbox, destination or topic
    to: String,
    /// JSON Lines with a message on each, or - for standard input
    #[arg(required_unless_present = "id", conflicts_with = "SingleMessageArgs")]
    file: Option<PathBuf>,
    /// Publish to the topic of that name
    #[arg(long)]
    topic: bool,
    /// How payloads are stored
    #[arg(long, short, default_value = "msgpack")]
    encoding: Encoding,
    /// Check the messages and the name, and send nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    single_message: SingleMessageArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "One message")]
struct SingleMessageArgs {
    /// The message id. An inbox accepts each id once
    #[arg(long)]
    id: Option<MessageId>,
    /// JSON, or with --encoding text or hex, the text or the digits
    #[arg(long, short, allow_hyphen_values = true)]
    payload: Option<String>,
    /// The subject, which selects the handler
    #[arg(long)]
    subject: Option<String>,
    /// A header. Repeat the option for more
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_header)]
    header: Vec<(String, String)>,
    /// Messages with one ordering key are handled in order
    #[arg(long, value_name = "KEY")]
    ordering_key: Option<String>,
    /// An inbox takes one message from each fairness key in turn
    #[arg(long, value_name = "KEY")]
    fairness_key: Option<String>,
    /// lowest, low, normal (the default), high or highest
    #[arg(long)]
    priority: Option<onceward::Priority>,
    /// Handle it at this time, or this long from now
    #[arg(long, value_name = "TIME", value_parser = parse_future_time)]
    deliver_at: Option<JsonTimestamp>,
    /// Dead-letter it if it is still pending at this time, or this long from now
    #[arg(long, value_name = "TIME", value_parser = parse_future_time)]
    expires_at: Option<JsonTimestamp>,
}

fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// Identifies a message in the results.
#[derive(Serialize)]
struct MessageLabel {
    line: usize,
    id: MessageId,
    subject: Option<String>,
    payload_bytes: usize,
    #[serde(skip)]
    is_from_file: bool,
}

impl Send {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        // Read to the end first: a bad line then sends nothing, and a slow writer holds no store open.
        let messages = match &self.file {
            Some(file) => {
                Spool::collect_messages(MessageReader::new(open_input(file)?, self.encoding))?
            }
            None => Spool::collect_messages([Ok((
                1,
                self.single_message.into_message(self.encoding)?,
            ))])?,
        };
        let message_count = messages.len();
        let items = messages.map(|entry| {
            let (line, message) = entry?;
            let label = MessageLabel {
                line,
                id: message.id.clone(),
                subject: message.subject.clone(),
                payload_bytes: message.content.payload.0.len(),
                is_from_file: self.file.is_some(),
            };
            Ok(BatchItem { label, byte_count: estimate_size(&message.envelope()), item: message })
        });
        let make_request =
            |messages| SendBatch { to: self.to.clone(), is_topic: self.topic, messages };
        self.store.with_store(|store| {
            store.call(make_request(Vec::new()))?;
            if self.dry_run || message_count == 0 {
                out.print_rows(items.map(|item: Result<_>| Ok(item?.label)))?;
                return out.print_note(&format!(
                    "Read {}. Nothing was sent.",
                    pluralize_count(message_count, "message")
                ));
            }
            call_in_batches(store, "sending", items, make_request, out)
        })
    }
}

fn open_input(path: &Path) -> Result<Box<dyn Read>> {
    if path == "-" {
        return Ok(Box::new(io::stdin()));
    }
    let file = std::fs::File::open(path);
    Ok(Box::new(file.map_err(ErrorKind::Invalid.with_context(format!("cannot read {path:?}")))?))
}

impl SingleMessageArgs {
    fn into_message(self, encoding: Encoding) -> Result<NewMessage> {
        let to_json = |text: String| {
            if encoding.is_string() { serde_json::Value::from(text).to_string() } else { text }
        };
        let payload = self.payload.map(to_json);
        let input = InputMessage {
            id: self.id.ok_or_else(|| ErrorKind::Invalid.with_message("give a file, or --id"))?,
            subject: self.subject,
            ordering_key: self.ordering_key,
            fairness_key: self.fairness_key,
            priority: self.priority,
            deliver_at: self.deliver_at.map(|time| time.0),
            expires_at: self.expires_at.map(|time| time.0),
            sent_at: None,
            headers: Some(self.header.into_iter().collect()),
            encoding: None,
            payload: payload.as_deref(),
        };
        input.into_message(encoding).map_err(|message| ErrorKind::Invalid.with_message(message))
    }
}

impl Label for MessageLabel {
    fn describe_item(&self) -> String {
        if self.is_from_file {
            format!("line {}: {}", self.line, self.id)
        } else {
            self.id.to_string()
        }
    }
}

impl Row for MessageLabel {
    const COLUMNS: &[Column] = &[Right("LINE"), Left("ID"), Left("SUBJECT"), Right("BYTES")];

    fn to_cells(&self) -> Vec<String> {
        let subject = self.subject.as_deref().map_or_default(str::to_owned);
        vec![self.line.to_string(), self.id.to_string(), subject, self.payload_bytes.to_string()]
    }
}

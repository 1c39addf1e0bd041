//! Fetching one entry from the stream, without a consumer.
//!
//! The response is wrapped in JSON, so it arrives even if the client cannot parse the message
//! itself.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use onceward::{BoxError, Timestamp};

use super::Consumer;
use super::ingest::Entry;
use crate::stream;
use crate::wire::{self, Headers, StoredMessage};

/// Returns the first entry that matches the consumer's filter at or after `sequence`.
pub(super) async fn fetch_next_entry(
    consumer: &Consumer,
    stream_created: Timestamp,
    sequence: u64,
) -> Result<Option<Entry>, BoxError> {
    let Consumer { jetstream, stream, .. } = consumer;
    let filter = consumer.filter_or_wildcard();
    let Some(raw) = stream::fetch_next_message(jetstream, stream, filter, sequence).await? else {
        return Ok(None);
    };
    let block = BASE64_STANDARD.decode(raw.headers.unwrap_or_default())?;
    let parsed = wire::parse_header_block(&block);
    let stored = StoredMessage {
        stream,
        sequence: raw.sequence,
        time: SystemTime::from(raw.time).into(),
        subject: &raw.subject.into(),
        headers: if parsed.is_some() {
            Headers::Parsed(parsed.as_ref())
        } else {
            Headers::Malformed(&block)
        },
        payload: &BASE64_STANDARD.decode(raw.payload)?.into(),
    };
    Ok(Some(Entry::new(&stored, stream_created)?))
}

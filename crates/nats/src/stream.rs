//! Fetching a stream's settings, and finding those that lose acknowledged messages.

use std::time::{Duration, SystemTime};

use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{
    Config, DiscardPolicy, Info, PersistenceMode, RawMessage, RetentionPolicy, StorageType,
};
use async_nats::jetstream::{Context, ErrorCode};
use onceward::{BoxError, Timestamp};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// The default deduplication window. An older message may become a dead letter even if it is kept.
const MIN_SAFE_MAX_AGE: Duration = Duration::from_hours(7 * 24);

/// Whether to use a stream whose settings can lose an acknowledged message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LossPolicy {
    Reject,
    Allow,
}

pub(crate) struct StreamInfo {
    pub(crate) config: Config,
    pub(crate) created: Timestamp,
    pub(crate) first_sequence: u64,
    /// Whether the stream can store subjects that `config.subjects` does not match.
    pub(crate) has_other_subjects: bool,
}

/// Returns `None` if no stream is called `stream`.
pub(crate) async fn fetch_info(
    jetstream: &Context,
    stream: &str,
) -> Result<Option<StreamInfo>, BoxError> {
    let subject = format!("STREAM.INFO.{stream}");
    let response =
        send_request::<Value>(jetstream, subject, json!({}), ErrorCode::STREAM_NOT_FOUND);
    let Some(response) = response.await? else { return Ok(None) };
    // The client's `Config` has this field only with a feature that changes the API subjects too.
    let has_transform = !response["config"]["subject_transform"].is_null();
    let Info { config, created, state, .. } = serde_json::from_value(response)?;
    Ok(Some(StreamInfo {
        created: SystemTime::from(created).into(),
        first_sequence: state.first_sequence,
        has_other_subjects: has_transform || config.mirror.is_some() || config.sources.is_some(),
        config,
    }))
}

/// Returns the name of the stream that stores `subject`, without regard to subject mappings.
pub(crate) async fn find_by_subject(
    jetstream: &Context,
    subject: &str,
) -> Result<Option<String>, BoxError> {
    #[derive(Deserialize)]
    struct Names {
        streams: Option<Vec<String>>,
    }
    let body = json!({ "subject": subject });
    let names =
        send_request::<Names>(jetstream, "STREAM.NAMES".into(), body, ErrorCode::STREAM_NOT_FOUND);
    Ok(names.await?.and_then(|names| names.streams?.pop()))
}

/// Returns the first message of `stream` that matches `filter`, at or after `sequence`.
pub(crate) async fn fetch_next_message(
    jetstream: &Context,
    stream: &str,
    filter: &str,
    sequence: u64,
) -> Result<Option<RawMessage>, BoxError> {
    #[derive(Deserialize)]
    struct Body {
        message: RawMessage,
    }
    let subject = format!("STREAM.MSG.GET.{stream}");
    let request = json!({ "seq": sequence, "next_by_subj": filter });
    let body = send_request::<Body>(jetstream, subject, request, ErrorCode::NO_MESSAGE_FOUND);
    Ok(body.await?.map(|body| body.message))
}

/// Sends an API request. Returns `None` if the server responds with the error `not_found`.
async fn send_request<T: DeserializeOwned>(
    jetstream: &Context,
    subject: String,
    body: Value,
    not_found: ErrorCode,
) -> Result<Option<T>, BoxError> {
    let cause = match jetstream.request(subject.clone(), &body).await {
        Ok(Response::Ok(response)) => return Ok(Some(response)),
        Ok(Response::Err { error }) if error.error_code() == not_found => return Ok(None),
        Ok(Response::Err { error }) => error.to_string(),
        Err(error) => error.to_string(),
    };
    Err(format!("the {subject} request failed: {cause}").into())
}

/// Describes the first setting that can lose an acknowledged message, as a predicate of the stream.
pub(crate) fn find_lossy_setting(config: &Config) -> Option<String> {
    let Config { max_messages, max_bytes, max_messages_per_subject, max_age, .. } = *config;
    let discards_old = config.discard == DiscardPolicy::Old;
    let setting = if config.storage == StorageType::Memory {
        "`storage: memory`".to_owned()
    } else if config.persist_mode == Some(PersistenceMode::Async) {
        "`persist_mode: async`".to_owned()
    } else if config.retention == RetentionPolicy::Interest {
        "`retention: interest`".to_owned()
    } else if discards_old && max_messages > 0 {
        format!("`discard: old` with `max_msgs: {max_messages}`")
    } else if discards_old && max_bytes > 0 {
        format!("`discard: old` with `max_bytes: {max_bytes}`")
    } else if max_messages_per_subject > 0 && (discards_old || !config.discard_new_per_subject) {
        format!(
            "`max_msgs_per_subject: {max_messages_per_subject}` without `discard_new_per_subject`"
        )
    } else if !max_age.is_zero() && max_age < MIN_SAFE_MAX_AGE {
        format!("a `max_age` of {max_age:?} (under 7 days)")
    } else {
        return None;
    };
    Some(format!(
        "has {setting}, which can lose acknowledged messages: \
         change the setting, or call `allow_message_loss`"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_settings_that_lose_messages_are_reported() {
        const DAY_NANOS: u64 = 24 * 3600 * 1_000_000_000;
        for (settings, expected) in [
            (json!({}), None),
            (json!({ "max_msgs": -1, "max_bytes": -1, "max_msgs_per_subject": -1 }), None),
            (json!({ "discard": "new", "max_msgs": 5, "max_bytes": 5 }), None),
            (json!({ "retention": "workqueue", "persist_mode": "default" }), None),
            (json!({ "max_age": 7 * DAY_NANOS }), None),
            (json!({ "max_age": 7 * DAY_NANOS - 1 }), Some("`max_age`")),
            (json!({ "storage": "memory" }), Some("`storage: memory`")),
            (json!({ "persist_mode": "async" }), Some("`persist_mode: async`")),
            (json!({ "retention": "interest" }), Some("`retention: interest`")),
            (json!({ "max_msgs": 5 }), Some("`max_msgs: 5`")),
            (json!({ "max_bytes": 5 }), Some("`max_bytes: 5`")),
            (json!({ "discard": "new", "max_msgs_per_subject": 5 }), Some("per_subject: 5`")),
            (
                json!({ "discard": "new", "max_msgs_per_subject": 5, "discard_new_per_subject": true }),
                None,
            ),
        ] {
            let mut config = json!(Config::default());
            config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
            let problem = find_lossy_setting(&serde_json::from_value(config).unwrap());
            match (&problem, expected) {
                (None, None) => {}
                (Some(problem), Some(expected)) if problem.contains(expected) => {}
                _ => panic!("{settings}: got {problem:?}, expected {expected:?}"),
            }
        }
    }
}

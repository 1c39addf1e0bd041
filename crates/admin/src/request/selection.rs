//! The conditions that select messages.

use onceward::{Filter, MessageId, is_internal_name};
use serde::{Deserialize, Serialize};

use super::json_types::{JsonQueueKind, JsonTimestamp};
use super::message::{DUE_STATUS, Summary};

/// Selects messages. A service rejects unknown fields, so it never ignores a newer command's filter.
/// The newer fields are omitted while they are unset, so that an older service accepts the rest.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    /// `None` selects all pending messages.
    pub status: Option<String>,
    pub kind: Option<JsonQueueKind>,
    pub queue: Option<String>,
    pub id: Option<MessageId>,
    pub key: Option<String>,
    pub under: Option<MessageId>,
    pub subject: Option<String>,
    /// Part of the reason or of the last error.
    pub error: Option<String>,
    /// Bounds on a dead letter's `died_at`, or a pending message's `sent_at`.
    pub since: Option<JsonTimestamp>,
    pub before: Option<JsonTimestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ordering_key: Option<String>,
    /// Alternatives for [`Filter::reason`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reasons: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub excluded_reasons: Vec<String>,
    /// Exactly this [`DeadLetter::cause`](onceward::DeadLetter::cause), unlike a reason.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// The name of a pending message's wait cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_cause: Option<String>,
    /// Whether internal queues are selected even if they are not named.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub with_internal: bool,
    /// Whether retiring messages are selected in addition to those with `status`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub with_retiring: bool,
}

impl Selection {
    pub(super) fn includes_queue(&self, kind: JsonQueueKind, name: &str) -> bool {
        self.kind.is_none_or(|expected| expected == kind)
            && match &self.queue {
                Some(expected) => expected == name,
                None => self.with_internal || self.key.is_some() || !is_internal_name(name),
            }
    }

    pub(super) fn to_queue_filter(&self) -> Filter {
        let filter = self.kind.map(Into::into).into_iter().fold(Filter::all(), Filter::kind);
        self.queue.iter().fold(filter, Filter::queue)
    }

    pub(super) fn to_filter(&self) -> Filter {
        let filter = self.under.iter().fold(self.to_queue_filter(), Filter::under);
        let filter = self.subject.iter().fold(filter, Filter::subject);
        let filter = self.error.iter().fold(filter, Filter::error_contains);
        let filter = self.ordering_key.iter().fold(filter, Filter::ordering_key);
        let filter = self.reasons.iter().fold(filter, Filter::reason);
        let filter = self.excluded_reasons.iter().fold(filter, Filter::exclude_reason);
        let filter = self.since.iter().map(|time| time.0).fold(filter, Filter::since);
        self.before.iter().map(|time| time.0).fold(filter, Filter::before)
    }

    /// Also narrows by `id` and `cause`. A [`Filter`] has no exact form of either, so it can match
    /// more dead letters than this selection does.
    pub(super) fn into_replay_filter(self) -> Filter {
        let under = self.id.clone().or(self.under);
        let reasons = self.cause.clone().map_or(self.reasons, |cause| vec![cause]);
        Self { under, reasons, ..self }.to_filter()
    }

    /// Checks the status and the wait cause, which a [`Filter`] does not have.
    pub(super) fn matches_state(&self, summary: &Summary) -> bool {
        let cause = summary.wait_cause.as_ref().map(|wait| wait.name.as_str());
        let matches_status = |expected: &str| match expected {
            DUE_STATUS => !matches!(cause, Some("scheduled" | "deferred")),
            _ => expected == summary.status || self.with_retiring && summary.status == "retiring",
        };
        self.status.as_deref().is_none_or(matches_status)
            && (self.cause.is_none() || summary.died_at.is_some())
            && self.wait_cause.as_deref().is_none_or(|expected| cause == Some(expected))
    }
}

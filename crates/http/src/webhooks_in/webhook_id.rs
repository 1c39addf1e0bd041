//! Keeping distinct `webhook-id` values distinct.
//!
//! [`decode_id`] maps at most two values to one message id: the literal `a.b` of another sender, and
//! `a%2Eb`, which is how this crate sends that id. Either may already be recorded under the id, so
//! neither can be remapped unconditionally. Instead, the value that arrives first keeps the id, and
//! also records its *alias*, an id derived from its digest. A value that finds the other's alias
//! recorded is delivered under its own alias.
//!
//! A record without an alias does not say which value wrote it, so it deduplicates both.

use std::borrow::Cow;

use onceward::{Answer, Envelope, InboxMessage, MessageId, Result, Transaction};

use crate::id_encoding::{decode_id, encode_id, sha256_hex};

/// The first segment of every alias.
const ALIAS_PREFIX: &str = "webhook-id-sha256";

/// Delivers `message`, whose id was decoded from `header_value`.
pub(super) fn deliver(
    tx: &mut Transaction,
    inbox: &str,
    message: &InboxMessage,
    header_value: &str,
) -> Result<Answer> {
    let id = message.id();
    // A sender's own id must not be mistaken for an alias.
    if id.as_str().strip_prefix(ALIAS_PREFIX).is_some_and(|suffix| suffix.starts_with('/')) {
        return tx.deliver(inbox, replace_id(message, derive_alias(header_value)?));
    }
    let Some(colliding_value) = find_colliding_value(id, header_value) else {
        return tx.deliver(inbox, message);
    };
    let alias = derive_alias(header_value)?;
    let is_id_recorded = tx.is_duplicate(inbox, id)?;
    let is_alias_recorded = tx.is_duplicate(inbox, &alias)?;
    let is_collision = tx.is_duplicate(inbox, &derive_alias(&colliding_value)?)?;
    if is_collision || (is_alias_recorded && !is_id_recorded) {
        return tx.deliver(inbox, replace_id(message, alias));
    }
    let answer = tx.deliver(inbox, message)?;
    let owns_id = is_alias_recorded || !is_id_recorded;
    if owns_id && matches!(answer, Answer::Accepted | Answer::Duplicate | Answer::DeadLettered(_)) {
        tx.accept(inbox, &alias, message.sent_at)?;
    }
    Ok(answer)
}

/// Returns the value other than `header_value` that decodes to `id`, if there is one.
fn find_colliding_value<'a>(id: &'a MessageId, header_value: &str) -> Option<Cow<'a, str>> {
    let literal = id.key().segments().next()?;
    [literal, encode_id(id).into()]
        .into_iter()
        .find(|value| value != header_value && decode_id(value).is_ok_and(|decoded| decoded == *id))
}

fn derive_alias(header_value: &str) -> Result<MessageId> {
    MessageId::new(ALIAS_PREFIX)?.child(sha256_hex(header_value))
}

fn replace_id(message: &InboxMessage, id: MessageId) -> InboxMessage {
    let mut envelope = Envelope::new(id, message.payload().clone());
    if let Some(subject) = message.subject() {
        envelope = envelope.with_subject(subject.to_owned());
    }
    for (name, value) in message.headers() {
        envelope = envelope.with_header(name, value.to_vec());
    }
    if let Some(ordering_key) = message.ordering_key() {
        envelope = envelope.with_ordering_key(ordering_key);
    }
    if let Some(fairness_key) = message.fairness_key() {
        envelope = envelope.with_fairness_key(fairness_key);
    }
    let envelope = envelope.with_priority(message.priority()).with_deliver_at(message.deliver_at());
    envelope.with_expires_at(message.expires_at()).sent_at(message.sent_at)
}

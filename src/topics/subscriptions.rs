//! Durable subscriptions, and the deliveries that a publish makes to them.
//!
//! ```text
//! | topic | subscriber |  →  | group, or nothing |
//! ```

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::keyspaces::SUBSCRIPTIONS;
use crate::message::{Envelope, MessageId, limits};
use crate::store::{Key, KeyRange, Txn};
use crate::util::encoding::Decoder;

/// An inbox or a destination that gets what is published to a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Subscription {
    /// The topic.
    pub topic: String,
    /// The inbox or destination.
    pub subscriber: String,
    /// The group whose members share the messages, if it is in one.
    pub group: Option<String>,
}

fn make_subscription_key(topic: &str, subscriber: &str) -> Result<Key> {
    limits::check_name("topic name", topic)?;
    limits::check_name("subscriber name", subscriber)?;
    Ok(SUBSCRIPTIONS.key().name(topic).bytes(subscriber.as_bytes()))
}

pub(crate) fn subscribe(
    txn: &mut Txn,
    topic: &str,
    subscriber: &str,
    group: Option<&str>,
) -> Result<()> {
    group.map_or(Ok(()), |group| limits::check_name("group name", group))?;
    txn.put(&make_subscription_key(topic, subscriber)?, |out| {
        out.extend_from_slice(group.unwrap_or_default().as_bytes())
    })
}

pub(crate) fn unsubscribe(txn: &mut Txn, topic: &str, subscriber: &str) -> Result<bool> {
    let key = make_subscription_key(topic, subscriber)?;
    let existed = txn.contains(&key)?;
    if existed {
        txn.remove(&key)?;
    }
    Ok(existed)
}

pub(crate) fn is_subscribed_to(txn: &Txn, topic: &str) -> Result<bool> {
    Ok(txn.scan(KeyRange::prefix(&SUBSCRIPTIONS.key().name(topic))).next().transpose()?.is_some())
}

/// The subscriptions to one topic, or to all.
pub(crate) fn list_subscriptions(txn: &Txn, topic: Option<&str>) -> Result<Vec<Subscription>> {
    let prefix = topic.into_iter().fold(SUBSCRIPTIONS.key(), Key::name);
    let decode = |key: &[u8], group: Vec<u8>| {
        let mut key = Decoder(&key[1..]);
        let (topic, subscriber) = (key.text()?.to_owned(), str::from_utf8(key.0).ok()?.to_owned());
        let group = Some(String::from_utf8(group).ok()?).filter(|group| !group.is_empty());
        Some(Subscription { topic, subscriber, group })
    };
    let rows = txn.scan(KeyRange::prefix(&prefix));
    rows.map(|row| {
        let row = row?;
        let value_len = row.value.len();
        decode(&row.key, row.value).ok_or_else(|| {
            Error::malformed_row(
                &row.key,
                value_len,
                "a subscription's topic, subscriber and group",
            )
        })
    })
    .collect()
}

/// The subscriber and the id of each delivery of a publish.
///
/// The id is the published one, the topic, and `to:` and the subscriber or `group:` and the group.
pub(crate) fn list_deliveries(
    txn: &Txn,
    topic: &str,
    envelope: &Envelope,
) -> Result<Vec<(String, MessageId)>> {
    let published = envelope.id.child(topic)?;
    let mut deliveries = Vec::new();
    let mut groups: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for Subscription { subscriber, group, .. } in list_subscriptions(txn, Some(topic))? {
        match group {
            Some(group) => groups.entry(group).or_default().push(subscriber),
            None => {
                let id = published.child(format!("to:{subscriber}"))?;
                deliveries.push((subscriber, id));
            }
        }
    }
    // Rendezvous hashing: one ordering key stays with one member, and a change of members moves as
    // few keys as possible.
    let routing_key = envelope.ordering_key().map_or(envelope.id.as_bytes(), str::as_bytes);
    let seed = xxhash_rust::xxh3::xxh3_64(routing_key);
    for (group, members) in groups {
        let id = published.child(format!("group:{group}"))?;
        let chosen = members
            .into_iter()
            .max_by_key(|member| xxhash_rust::xxh3::xxh3_64_with_seed(member.as_bytes(), seed));
        deliveries.extend(chosen.map(|member| (member, id)));
    }
    Ok(deliveries)
}

pub(crate) fn unsubscribe_from_all(txn: &mut Txn, subscriber: &str) -> Result<()> {
    for subscription in list_subscriptions(txn, None)? {
        if subscription.subscriber == subscriber {
            unsubscribe(txn, &subscription.topic, subscriber)?;
        }
    }
    Ok(())
}

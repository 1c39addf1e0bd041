//! The messages that the application sends, and the names of its queues.

use std::time::Duration;

use onceward::{Envelope, MessageId, MessageType, Result, Timestamp};
use serde::{Deserialize, Serialize};

use crate::event_log::EntryId;
use crate::flows::with_derived_fields;
use crate::rng::SimRng;

/// The typical deduplication window. It is short, so that records expire several times in every run.
pub const WINDOW: Duration = Duration::from_secs(60);
/// Longer than every window, so that a scheduled message can outlast its first record.
pub const MAX_SCHEDULE_DELAY: Duration = Duration::from_secs(150);

/// An inbox with a handler and a sink.
pub const WORK: &str = "work";
/// An inbox that is pulled from.
pub const PULL: &str = "pull";
/// The name under which requests accept ids in their own transactions.
pub const DIRECT: &str = "direct";
/// A destination: the next node's `WORK`, over a lossy link.
pub const NEXT: &str = "next";
/// A destination that is no inbox.
pub const MAIL: &str = "mail";
/// A topic. `NEXT` subscribes alone, and the inboxes as the group `WORKER_GROUP`.
pub const NEWS: &str = "news";
pub const WORKER_GROUP: &str = "workers";
/// A topic for acknowledged publishes, to which only `WORK` subscribes.
pub const OFFERS: &str = "offers";

pub const INBOXES: [&str; 2] = [WORK, PULL];
pub const DESTINATIONS: [&str; 2] = [NEXT, MAIL];
pub const RECEIVERS: [&str; 4] = [WORK, PULL, NEXT, MAIL];

pub const HANDLER_JOB: MessageType<Job> = MessageType::new("handled");
pub const SINK_JOB: MessageType<Job> = MessageType::new("sunk");

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    /// The id that it was written for.
    pub id: MessageId,
    /// The sender's entry that staged it.
    pub cause: Option<EntryId>,
    pub kind: Kind,
    padding: String,
}

/// What a message makes its receiver do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Plain,
    /// It fails often, and may exhaust its attempts.
    Flaky,
    Rejected,
    Deferred,
    /// Its handler sends a reply to the next node.
    Forwarded,
    /// Other content for an id that has been accepted. No callback may receive it.
    ConflictingDuplicate,
    /// Its handler reschedules it once, and applies it on the next run.
    SelfRescheduling,
    /// Its handler applies it and cancels it.
    SelfCancelling,
    /// This callback kills the process each time that it is called with the message.
    Poison(Callback),
}

impl Kind {
    /// Returns the subject with which the source provides a message of this kind.
    pub fn get_source_subject(self) -> &'static str {
        if self == Self::Poison(Callback::Sink) { SINK_JOB } else { HANDLER_JOB }.subject()
    }
}

/// The callbacks that run on a stored message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Callback {
    /// A handler, or the holder of a pulled lease.
    Handler,
    Transport,
    Source,
    Sink,
    OnRetired,
}

impl Callback {
    pub const ALL: [Self; 5] =
        [Self::Handler, Self::Transport, Self::Source, Self::Sink, Self::OnRetired];
}

/// A message that lacks only its cause.
pub struct MessageSpec {
    /// Its envelope without a payload.
    pub stub: Envelope,
    subject: MessageType<Job>,
    pub kind: Kind,
    pub padding: usize,
}

impl MessageSpec {
    pub fn plain(id: MessageId) -> Self {
        Self {
            stub: with_derived_fields(Envelope::new(id, "")),
            subject: HANDLER_JOB,
            kind: Kind::Plain,
            padding: 0,
        }
    }

    pub fn conflicting_duplicate(id: MessageId) -> Self {
        Self { kind: Kind::ConflictingDuplicate, ..Self::plain(id) }
    }

    pub fn random_id(rng: &SimRng) -> MessageId {
        MessageId::new(format!("{:x}", rng.gen_range(0..1 << 60))).expect("the id is short")
    }

    /// Returns a random message. With a `key_prefix`, it may have one of two ordering keys.
    pub fn random(rng: &SimRng, now: Timestamp, key_prefix: Option<&str>) -> Self {
        let mut spec = Self::plain(Self::random_id(rng));
        spec.kind = rng.pick_weighted(&[
            (6, Kind::Plain),
            (2, Kind::Flaky),
            (1, Kind::Rejected),
            (2, Kind::Forwarded),
        ]);
        spec.padding = rng.pick_weighted(&[(12, 0), (4, 700), (1, 9000)]);
        match (rng.gen_range(0..13), key_prefix) {
            (0..6, Some(key_prefix)) => {
                spec.stub =
                    spec.stub.with_ordering_key(format!("{key_prefix}-{}", rng.gen_range(0..2)))
            }
            (6, _) => spec.subject = SINK_JOB,
            (7 | 8, _) => {
                spec.stub = spec.stub.with_deliver_at(now + rng.gen_duration(MAX_SCHEDULE_DELAY))
            }
            (9, _) => spec.kind = Kind::Deferred,
            (10, _) => spec.kind = rng.pick(&[Kind::SelfRescheduling, Kind::SelfCancelling]),
            _ => {}
        }
        if rng.one_in(8) {
            spec.stub = spec.stub.with_expires_at(now + rng.gen_duration(WINDOW));
        }
        spec
    }

    pub fn id(&self) -> MessageId {
        self.stub.id().clone()
    }

    pub fn ordering_key(&self) -> Option<String> {
        self.stub.ordering_key().map(str::to_owned)
    }

    pub fn envelope(&self, cause: Option<EntryId>) -> Result<Envelope> {
        let job = Job { id: self.id(), cause, kind: self.kind, padding: "-".repeat(self.padding) };
        let envelope = with_derived_fields(self.subject.envelope(self.id(), &job)?);
        let envelope = envelope
            .with_deliver_at(self.stub.deliver_at())
            .with_expires_at(self.stub.expires_at());
        Ok(self.ordering_key().into_iter().fold(envelope, Envelope::with_ordering_key))
    }
}

/// The id under which a publish reaches a recipient, which is `to:NAME` or `group:NAME`.
pub fn make_delivery_id(published: &MessageId, topic: &str, recipient: &str) -> MessageId {
    published.child(topic).and_then(|id| id.child(recipient)).expect("the ids are short")
}

/// The id under which an offer reaches its one subscriber.
pub fn make_offer_id(published: &MessageId) -> MessageId {
    make_delivery_id(published, OFFERS, &format!("to:{WORK}"))
}

//! `Idempotency-Key` for the application's own endpoints.
//!
//! The first request *claims* its key by writing a record in the transaction that does its work.
//! Concurrent duplicates conflict on that record, are rerun, and then read it. The same transaction
//! schedules a message that deletes the record one window later, so keys also expire in an idle
//! store.

mod record;
mod request;

use std::borrow::Cow;
use std::time::Duration;

use axum::http::header::LINK;
use axum::http::{HeaderName, HeaderValue, StatusCode};
use onceward::{
    Answer, Durability, Engine, Envelope, Inbox, MessageId, ReplicationMode, Table, Transaction,
};
use tokio::time::{Instant, sleep};

pub use record::Reply;
pub use request::KeyedRequest;

use crate::client::parse_url;
use crate::error::Error;
use crate::server::{BodyLimits, Refusal};
use record::Record;

pub(crate) const IDEMPOTENCY_KEY: &str = "idempotency-key";
/// The maximum key length, the same as most providers'.
pub(crate) const MAX_KEY_LENGTH: usize = 255;

const REPLAYED_HEADER: HeaderName = HeaderName::from_static("idempotent-replayed");

const RECORDS: Table<str, Record, Record> = Table::new("onceward-http/keys");
const EXPIRY_INBOX: &str = "onceward-http/key-expiry";

/// A waiting request polls its record after 1 ms, and doubles the interval up to this value.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The state of a request after its own transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// The request is complete. This reply, success or error, commits with the work, and is
    /// returned to every duplicate.
    Done(Reply),
    /// A later transaction will [finish](Idempotency::finish) the request. If none does within
    /// [`max_wait`](Idempotency::max_wait), the request gets this interim reply, such as a 202,
    /// which is not stored.
    Started(Reply),
}

/// Makes endpoints idempotent: for each client and `Idempotency-Key`, the work commits once,
/// together with its reply. A key expires one window after its first use, and a request that uses
/// it after that runs again.
#[derive(Clone, Debug)]
#[must_use]
pub struct Idempotency {
    engine: Engine,
    limits: BodyLimits,
    max_wait: Duration,
    /// The `Link` to the documentation.
    link: Option<HeaderValue>,
    /// In the low-latency mode, a snapshot has commits that are not replicated yet.
    is_low_latency: bool,
}

/// The result of looking up a request's key.
enum KeyLookup {
    New(Progress),
    Duplicate(Option<Reply>),
}

impl Idempotency {
    /// Stores keys in `engine`, and adds an inbox to it that expires them.
    pub fn open(engine: &Engine) -> crate::Result<Self> {
        let expiry = Inbox::new(EXPIRY_INBOX).capacity(u64::MAX).on_any(|message, context| {
            if let Some((key_digest, _)) = find_claim(context, message.id())? {
                context.remove(RECORDS, &key_digest)?;
            }
            Ok(())
        });
        engine.add_inbox(expiry)?;
        let mode = engine.replication_status().map(|status| status.mode);
        Ok(Self {
            engine: engine.clone(),
            limits: BodyLimits::default(),
            max_wait: Duration::from_secs(10),
            link: None,
            is_low_latency: matches!(mode, Some(ReplicationMode::LowLatency { .. })),
        })
    }

    /// The maximum body size; a larger body gets 413. The default is 1 MiB.
    pub fn max_body_bytes(mut self, bytes: usize) -> Self {
        self.limits.max_bytes = bytes;
        self
    }

    /// The timeout for receiving the body, after which the request gets 408. The default is 10
    /// seconds.
    pub fn body_timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = timeout;
        self
    }

    /// The timeout for waiting on the reply to a key that is in progress. After it, a duplicate
    /// gets 409. The default is 10 seconds.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// The URL of the documentation of this service's key policy. Each key error (400, 409 or 422)
    /// then has a `Link` to it, as the IETF draft recommends.
    pub fn documented_at(self, url: &str) -> crate::Result<Self> {
        parse_url(url)?;
        let link = HeaderValue::try_from(format!("<{url}>; rel=\"describedby\"")).ok();
        // `parse_url` does not validate the fragment.
        let is_escaped = url.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'>');
        let link = link.filter(|_| is_escaped).ok_or(Error::InvalidUrl(
            "a space, `>` or non-ASCII character is not percent-encoded",
        ))?;
        Ok(Self { link: Some(link), ..self })
    }

    /// Runs `work` in a transaction, unless `client` has already used the request's key.
    ///
    /// `client` is the authenticated identity of the caller. `work` is called with an id that is
    /// unique to this use of the key: derive the ids of its sends as children of that id. Like any
    /// transaction, `work` may run more than once, and it runs on the runtime's thread. If it
    /// fails, nothing is stored and the key remains unused.
    ///
    /// A duplicate gets the stored reply, with `Idempotent-Replayed: true`. The same key with another
    /// method, path, query or body gets 422.
    pub async fn run(
        &self,
        client: &str,
        request: &KeyedRequest,
        mut work: impl FnMut(&mut Transaction, &MessageId) -> Result<Progress, Refusal>,
    ) -> Result<Reply, Refusal> {
        let (key_digest, fingerprint) =
            (request.compute_key_digest(client), request.compute_fingerprint());
        let mut transaction = |tx: &mut Transaction| match tx.get(RECORDS, &key_digest)? {
            Some(record) if record.fingerprint == fingerprint => {
                Ok((record.claim, KeyLookup::Duplicate(record.reply)))
            }
            Some(_) => Err(self.build_key_error(
                StatusCode::UNPROCESSABLE_ENTITY,
                "this Idempotency-Key was used for a different request",
            )),
            None => {
                let id = self.claim_key(tx, &key_digest, &fingerprint)?;
                let progress = work(tx, &id)?;
                if let Progress::Done(reply) = &progress {
                    Self::finish(tx, &id, reply.clone())?;
                }
                Ok((id.to_string(), KeyLookup::New(progress)))
            }
        };
        // The reply lets the client stop retrying.
        let replicated_transaction = |tx: &mut Transaction| {
            tx.set_durability(Durability::Replicated);
            transaction(tx)
        };
        let mark_replayed =
            |reply: Reply| reply.with_header(REPLAYED_HEADER, HeaderValue::from_static("true"));
        match self.engine.transact_with_async(replicated_transaction).await? {
            (_, KeyLookup::New(Progress::Done(reply))) => Ok(reply),
            (_, KeyLookup::Duplicate(Some(reply))) => Ok(mark_replayed(reply)),
            (claim, KeyLookup::New(Progress::Started(interim))) => {
                Ok(self.await_reply(&key_digest, &claim).await?.unwrap_or(interim))
            }
            (claim, KeyLookup::Duplicate(None)) => {
                self.await_reply(&key_digest, &claim).await?.map(mark_replayed).ok_or_else(|| {
                    let detail = "the request with this Idempotency-Key is still in progress";
                    self.build_key_error(StatusCode::CONFLICT, detail)
                        .with_retry_after(Duration::from_secs(1))
                })
            }
        }
    }

    /// Stores the reply to a key that is in progress, in any transaction, such as `on_retired`'s.
    ///
    /// `id` is the id passed to `work`, or any descendant, such as the id of one of its sends.
    /// Returns `true` if the reply was stored, and `false` if the key already has a reply, has
    /// expired, or does not exist.
    pub fn finish(tx: &mut Transaction, id: &MessageId, reply: Reply) -> onceward::Result<bool> {
        match find_claim(tx, id)? {
            Some((key_digest, record)) if record.reply.is_none() => tx
                .put(RECORDS, &key_digest, &Record { reply: Some(reply), ..record })
                .map(|()| true),
            _ => Ok(false),
        }
    }

    /// Builds an error response about the key, with the documentation `Link` if one is set.
    fn build_key_error(&self, status: StatusCode, detail: impl Into<Cow<'static, str>>) -> Refusal {
        let refusal = Refusal::new(status, detail);
        match &self.link {
            Some(link) => refusal.with_header(LINK, link.clone()),
            None => refusal,
        }
    }

    /// Records a key as in progress. The returned id includes the time, so that the sends of a key
    /// that is reused after expiry are not deduplicated against the earlier ones.
    fn claim_key(
        &self,
        tx: &mut Transaction,
        key_digest: &str,
        fingerprint: &str,
    ) -> Result<MessageId, Refusal> {
        let now = tx.now();
        let id = MessageId::new(format!("{key_digest}-{}", now.as_micros()))?;
        let expiry = Envelope::new(&id, "").with_deliver_at(now + self.engine.window());
        // Uses `deliver`, because `send` would call the application's `on_retired` hook.
        if tx.deliver(EXPIRY_INBOX, expiry.sent_at(now))? != Answer::Accepted {
            return Err(Refusal::unavailable(
                "the expiry of the Idempotency-Key cannot be scheduled",
            ));
        }
        let record = Record { claim: id.to_string(), fingerprint: fingerprint.into(), reply: None };
        tx.put(RECORDS, key_digest, &record)?;
        Ok(id)
    }

    /// Polls for the durable reply of `claim`. Returns `None` after `max_wait`.
    async fn await_reply(&self, key_digest: &str, claim: &str) -> onceward::Result<Option<Reply>> {
        let (started, mut poll_interval) = (Instant::now(), Duration::from_millis(1));
        loop {
            let record = self.engine.snapshot()?.get(RECORDS, key_digest)?;
            let reply =
                record.filter(|record| record.claim == claim).and_then(|record| record.reply);
            let time_left = self.max_wait.saturating_sub(started.elapsed());
            if reply.is_some() && self.is_low_latency {
                let wait_for_replication = |tx: &mut Transaction| {
                    tx.set_durability(Durability::Replicated);
                    Ok(())
                };
                self.engine.transact_async(wait_for_replication).await?;
            }
            if reply.is_some() || time_left.is_zero() {
                return Ok(reply);
            }
            sleep(poll_interval.min(time_left)).await;
            poll_interval = MAX_POLL_INTERVAL.min(poll_interval * 2);
        }
    }
}

/// Returns the key digest and the record of the claim whose id is `id` or an ancestor of it.
fn find_claim(tx: &Transaction, id: &MessageId) -> onceward::Result<Option<(String, Record)>> {
    let claim = id.key().segments().next().unwrap_or_default();
    let Some((key_digest, _)) = claim.split_once('-') else { return Ok(None) };
    let record = tx.get(RECORDS, key_digest)?.filter(|record| record.claim == claim);
    Ok(record.map(|record| (key_digest.to_owned(), record)))
}

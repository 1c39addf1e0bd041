//! The task that publishes batches of attempts, and matches the broker's replies to them.
//!
//! The client's acknowledged publish allocates a channel, two timers and a random token for each
//! message. Here all messages share one subscription and one timer, and a reply's subject ends in a
//! batch id and an index into that batch.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fmt::Write as _;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::context::traits::TimeoutProvider;
use async_nats::{Client, Message};
use futures_util::StreamExt;
use onceward::{Attempt, OutboxMessage, Report};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, timeout};

use super::ack_handler::{self, AckHandler};
use super::{Options, Target};
use crate::stream::LossPolicy;
use crate::wire;

/// The maximum number of decimal digits in an index into a batch.
const MAX_INDEX_DIGITS: usize = usize::MAX.ilog10() as usize + 1;
/// The server acknowledges a record of over 32 MiB, and then treats its file as corrupt. The margin
/// is for the headers, and for the other messages in the same replication log entry.
const MAX_PAYLOAD_BYTES: usize = 31 << 20;

/// The attempts of one `Transport::send` call. They share one timeout.
pub(super) struct Batch {
    /// An element is `None` once its attempt has a result.
    attempts: Vec<Option<Attempt>>,
    pending_count: usize,
    started_at: Instant,
    options: Options,
}

impl Batch {
    pub(super) fn new(attempts: Vec<Attempt>, options: Options) -> Self {
        let pending_count = attempts.len();
        Self {
            attempts: attempts.into_iter().map(Some).collect(),
            pending_count,
            started_at: Instant::now(),
            options,
        }
    }

    pub(super) fn fail(self, cause: &str) {
        let report = Report::failure(cause);
        for attempt in self.attempts.into_iter().flatten() {
            attempt.report(report.clone());
        }
    }

    /// Returns `None` if the attempt at `index` already has a result.
    fn take_attempt(&mut self, index: usize) -> Option<Attempt> {
        self.attempts.get_mut(index)?.take().inspect(|_| self.pending_count -= 1)
    }

    fn remaining_time(&self, timeout: Duration) -> Duration {
        timeout.saturating_sub(self.started_at.elapsed())
    }
}

pub(super) struct PublishTask {
    client: Client,
    target: Arc<Target>,
    timeout: Duration,
    /// The part of a reply's subject before the batch id.
    reply_prefix: String,
    /// Ids are never reused, so a late reply cannot match another send.
    next_batch_id: u64,
    in_flight: BTreeMap<u64, (Batch, AckHandler)>,
}

impl PublishTask {
    pub(super) fn new(target: Target) -> Self {
        let client = target.jetstream.client();
        Self {
            reply_prefix: client.new_inbox() + ".",
            client,
            timeout: target.jetstream.timeout(),
            target: Arc::new(target),
            next_batch_id: 0,
            in_flight: BTreeMap::new(),
        }
    }

    /// Runs until the client is closed, or the publisher is dropped and its last attempt has ended.
    pub(super) async fn run(mut self, mut batch_receiver: UnboundedReceiver<Batch>) {
        // A store has a publisher for every partition, and may never use most of them.
        let Some(first_batch) = batch_receiver.recv().await else { return };
        let mut replies = match self.client.subscribe(format!("{}*", self.reply_prefix)).await {
            Ok(replies) => replies,
            Err(error) => return first_batch.fail(&error.to_string()),
        };
        self.publish_batch(first_batch).await;
        // The timer fires no later than the oldest batch's deadline.
        let mut timer = pin!(sleep(Duration::ZERO));
        let mut is_open = true;
        while is_open || !self.in_flight.is_empty() {
            tokio::select! {
                biased;
                reply = replies.next() => match reply {
                    Some(reply) => self.handle_ack(reply),
                    None => return,
                },
                () = &mut timer, if !self.in_flight.is_empty() => {
                    timer.set(sleep(self.fail_expired_batches()));
                }
                batch = batch_receiver.recv(), if is_open => match batch {
                    Some(batch) => self.publish_batch(batch).await,
                    None => is_open = false,
                },
            }
        }
    }

    /// Publishes `batch` until its deadline. Attempts that are unpublished by then time out.
    async fn publish_batch(&mut self, mut batch: Batch) {
        let verified_stream = match self.verify_stream(&batch).await {
            Ok(stream) => stream,
            Err(cause) => return batch.fail(&cause),
        };
        let (batch_id, remaining_time) = (self.next_batch_id, batch.remaining_time(self.timeout));
        self.next_batch_id += 1;
        if !remaining_time.is_zero() {
            let _ = timeout(remaining_time, self.publish_attempts(batch_id, &mut batch)).await;
        }
        if batch.pending_count > 0 {
            let (target, options) = (self.target.clone(), batch.options);
            self.in_flight
                .insert(batch_id, (batch, AckHandler { target, options, verified_stream }));
        }
    }

    async fn verify_stream(&self, batch: &Batch) -> Result<Option<Arc<str>>, String> {
        if batch.options.loss_policy == LossPolicy::Allow {
            return Ok(None);
        }
        let Target { subject, verifier, .. } = &*self.target;
        match timeout(batch.remaining_time(self.timeout), verifier.verify_subject(subject)).await {
            Ok(result) => result.map_err(|error| error.to_string()),
            Err(_) => Err(format!(
                "checking the stream for \"{subject}\" timed out: JetStream is unavailable, or the \
                 client has no permission for `STREAM.NAMES` and `STREAM.INFO`"
            )),
        }
    }

    async fn publish_attempts(&self, batch_id: u64, batch: &mut Batch) {
        let reply_prefix = format!("{}{batch_id}-", self.reply_prefix);
        for index in 0..batch.attempts.len() {
            let Some(send) = &batch.attempts[index] else { continue };
            let mut reply = String::with_capacity(reply_prefix.len() + MAX_INDEX_DIGITS);
            let _ = write!(reply, "{reply_prefix}{index}");
            if let Err(report) = self.publish_message(send, reply).await
                && let Some(attempt) = batch.take_attempt(index)
            {
                attempt.report(*report);
            }
        }
    }

    async fn publish_message(
        &self,
        send: &OutboxMessage,
        reply: String,
    ) -> Result<(), Box<Report>> {
        let (subject, payload) = (self.target.subject.clone(), send.payload().clone());
        if payload.len() > MAX_PAYLOAD_BYTES {
            return Err(Box::new(ack_handler::reject_as_too_large(format!(
                "payload is {} bytes, and JetStream can store at most {MAX_PAYLOAD_BYTES}",
                payload.len()
            ))));
        }
        let headers = wire::encode_headers(&subject, send);
        let published =
            self.client.publish_with_reply_and_headers(subject, reply, headers, payload);
        published.await.map_err(|error| Box::new(ack_handler::convert_publish_error(&error)))
    }

    fn handle_ack(&mut self, reply: Message) {
        if let Some((batch_id, index)) = self.parse_reply_subject(&reply)
            && let Entry::Occupied(mut entry) = self.in_flight.entry(batch_id)
            && let (batch, handler) = entry.get_mut()
            && let Some(attempt) = batch.take_attempt(index)
        {
            handler.handle_reply(attempt, reply);
            if batch.pending_count == 0 {
                entry.remove();
            }
        }
    }

    /// Returns the batch id and the index that the subject of `reply` encodes.
    fn parse_reply_subject(&self, reply: &Message) -> Option<(u64, usize)> {
        let (batch_id, index) = reply.subject.strip_prefix(&self.reply_prefix)?.split_once('-')?;
        Some((batch_id.parse().ok()?, index.parse().ok()?))
    }

    /// Fails the batches that have timed out. Returns the remaining time of the oldest other batch.
    fn fail_expired_batches(&mut self) -> Duration {
        while let Some(oldest) = self.in_flight.first_entry() {
            match oldest.get().0.remaining_time(self.timeout) {
                Duration::ZERO => oldest.remove().0.fail(&format!(
                    "the {:?} timeout expired: no acknowledgement arrived in time",
                    self.timeout
                )),
                remaining_time => return remaining_time,
            }
        }
        Duration::ZERO
    }
}

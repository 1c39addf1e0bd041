//! One uninterrupted sequence of deliveries from the broker.

use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use async_nats::connection::State;
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull};
use async_nats::jetstream::stream::{
    ConsumerError, ConsumerErrorKind, RetentionPolicy, StorageType, Stream,
};
use async_nats::jetstream::{ErrorCode, Message};
use async_nats::{Client, Subject};
use futures_util::{FutureExt, StreamExt};
use onceward::{BoxError, Bytes};

use super::ingest::{Entry, Ingester};
use super::{Consumer, lookup};
use crate::error::Error;
use crate::names;
use crate::stream::{self, LossPolicy, StreamInfo};
use crate::wire::{Headers, StoredMessage};

/// The maximum number of messages in one commit.
const MAX_BATCH_MESSAGES: usize = 1024;
/// A batch ends once its messages total this many bytes.
const MAX_BATCH_BYTES: usize = 4 << 20;
/// The message limit of a pull. Prefetched messages arrive while a commit syncs.
const PREFETCH_MESSAGES: usize = 4 * MAX_BATCH_MESSAGES;
/// The byte limit of a pull. It exceeds the largest message in file storage, 32 MiB. Up to 1.5
/// pulls are outstanding, and the server disconnects a client that has 64 MiB pending.
const PREFETCH_BYTES: usize = 33 << 20;
/// How often an idle session checks its connection and its engine.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The client fails a pull after two missed heartbeats.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// After this many failed pulls at one position, the session fetches entries by lookup.
const MAX_FAILED_PULLS: u32 = 2;

/// The reason that a session ended.
pub(super) enum SessionError {
    /// A new session can resume.
    Interrupted(BoxError),
    Fatal(Error),
}

impl SessionError {
    fn interrupted(cause: impl Into<BoxError>) -> Self {
        Self::Interrupted(cause.into())
    }

    fn unsuitable_stream(consumer: &Consumer, problem: String) -> Self {
        Self::Fatal(Error::UnsuitableStream { stream: consumer.stream.clone(), problem })
    }
}

impl From<onceward::Error> for SessionError {
    fn from(error: onceward::Error) -> Self {
        Self::Fatal(error.into())
    }
}

pub(super) struct Session<'a, 'b> {
    consumer: &'a Consumer,
    ingester: &'a mut Ingester<'b>,
    client: Client,
    /// The client's connection count when the session began.
    connect_count: u64,
    stream: Stream<()>,
    stream_info: StreamInfo,
    /// A work queue removes acknowledged messages, and is always read from its start.
    is_work_queue: bool,
    /// The number of deliveries that this session has received.
    delivery_count: u64,
}

/// The deliveries for one commit.
#[derive(Default)]
struct Batch {
    entries: Vec<Entry>,
    /// The subjects to publish to once the entries are durable.
    ack_subjects: Vec<Subject>,
}

impl<'a, 'b> Session<'a, 'b> {
    /// Delivers messages until an error occurs. `failed_pull_count` persists across sessions.
    pub(super) async fn run(
        consumer: &'a Consumer,
        ingester: &'a mut Ingester<'b>,
        failed_pull_count: &mut u32,
    ) -> Result<!, SessionError> {
        let mut session = Self::open(consumer, ingester).await?;
        if *failed_pull_count >= MAX_FAILED_PULLS {
            *failed_pull_count = 0;
            session.ingest_by_lookup().await?;
        }
        let deliveries = session.subscribe().await?;
        session.run_pull_loop(deliveries).await.inspect_err(|_| *failed_pull_count += 1)
    }

    async fn open(
        consumer: &'a Consumer,
        ingester: &'a mut Ingester<'b>,
    ) -> Result<Self, SessionError> {
        let client = consumer.jetstream.client();
        let connect_count = get_connect_count(&client);
        if client.connection_state() != State::Connected {
            return Err(SessionError::interrupted("not connected to a NATS server"));
        }
        let Consumer { jetstream, stream: name, .. } = consumer;
        let stream_info =
            stream::fetch_info(jetstream, name).await.map_err(SessionError::Interrupted)?;
        let stream_info = stream_info
            .ok_or_else(|| SessionError::interrupted(format!("stream {name:?} not found")))?;
        let stream = jetstream.get_stream_no_info(name).await.map_err(SessionError::interrupted)?;
        let is_work_queue = stream_info.config.retention == RetentionPolicy::WorkQueue;
        if is_work_queue {
            // Skipping an entry in error would delete it. The inbox deduplicates any repeats.
            ingester.positions.discard_legacy();
        }
        let session = Self {
            consumer,
            ingester,
            client,
            connect_count,
            stream,
            stream_info,
            is_work_queue,
            delivery_count: 0,
        };
        session.validate_stream_config()?;
        session.validate_filter().await?;
        session.log_removed_entries();
        Ok(session)
    }

    fn validate_stream_config(&self) -> Result<(), SessionError> {
        let (consumer, config) = (self.consumer, &self.stream_info.config);
        let problem = if config.retention == RetentionPolicy::Interest {
            Some("has interest retention, which drops messages when a consumer is replaced".into())
        } else if consumer.loss_policy == LossPolicy::Reject
            && let Some(problem) = stream::find_lossy_setting(config)
        {
            Some(problem)
        } else {
            consumer
                .partition
                .as_ref()
                .and_then(|partition| partition.find_subject_mismatch(config))
        };
        problem.map_or(Ok(()), |problem| Err(SessionError::unsuitable_stream(consumer, problem)))
    }

    /// Rejects a filter that can never match. Since 2.10, the server accepts one.
    async fn validate_filter(&self) -> Result<(), SessionError> {
        let filter = self.consumer.filter_or_wildcard();
        let subjects = &self.stream_info.config.subjects;
        let can_match = self.stream_info.has_other_subjects
            || subjects.iter().any(|subject| names::filters_overlap(subject, filter))
            || self.fetch_next_entry(1).await?.is_some();
        can_match.ok_or_else(|| {
            let problem = format!("has the subjects {subjects:?}, and none matches {filter:?}");
            SessionError::unsuitable_stream(self.consumer, problem)
        })
    }

    /// Logs the entries that were purged or expired unread. With a filter, they may not have
    /// matched.
    fn log_removed_entries(&self) {
        let Consumer { stream, name, filter, .. } = self.consumer;
        if let Some(position) = self.ingester.positions.current
            && filter.is_empty()
            && position.stream_created == Some(self.stream_info.created)
            && let removed = (position.sequence.saturating_add(1)..self.stream_info.first_sequence)
            && !removed.is_empty()
        {
            tracing::error!(?stream, ?name, ?removed, "the stream removed unread messages");
        }
    }

    async fn fetch_next_entry(&self, sequence: u64) -> Result<Option<Entry>, SessionError> {
        let entry = lookup::fetch_next_entry(self.consumer, self.stream_info.created, sequence);
        entry.await.map_err(SessionError::Interrupted)
    }

    /// Returns the sequence to read from. If the stream no longer has the entry at the stored
    /// position, its sequence numbers may have been reused, so it is read from the start and the
    /// entries that the position covers are skipped.
    async fn find_start_sequence(&self) -> Result<u64, SessionError> {
        let Some(position) = self.ingester.positions.current.filter(|_| !self.is_work_queue) else {
            return Ok(1);
        };
        let entry = self.fetch_next_entry(position.sequence).await?;
        let is_intact = entry.is_some_and(|entry| {
            (entry.position.sequence, entry.position.time) == (position.sequence, position.time)
        });
        Ok(if is_intact { position.sequence.saturating_add(1) } else { 1 })
    }

    /// Commits up to `2 * PREFETCH_MESSAGES` entries by lookup, which is as far as pulls prefetch.
    ///
    /// The client disconnects at a message whose headers it cannot parse, and treats one with a
    /// status line as a control message. A pull cannot advance past either.
    async fn ingest_by_lookup(&mut self) -> Result<(), SessionError> {
        let (mut sequence, mut ingested_count) = (self.find_start_sequence().await?, 0);
        while ingested_count < 2 * PREFETCH_MESSAGES
            && let Some(entry) = self.fetch_next_entry(sequence).await?
        {
            let (entry_sequence, previous_position) =
                (entry.position.sequence, self.ingester.positions.current);
            self.check_connection()?;
            self.ingester.commit_entries(&[entry]).await?;
            if self.is_work_queue {
                self.check_connection()?;
                // If this fails, a pull delivers the entry again, and acknowledges it if it can be
                // parsed.
                let _ = self.stream.delete_message(entry_sequence).await;
            }
            ingested_count += usize::from(self.ingester.positions.current != previous_position);
            sequence = entry_sequence.saturating_add(1);
        }
        Ok(())
    }

    async fn run_pull_loop(&mut self, mut deliveries: pull::Stream) -> Result<!, SessionError> {
        let mut batch = Batch::default();
        loop {
            self.fill_batch(&mut batch, &mut deliveries).await?;
            self.check_connection()?;
            self.ingester.engine.health()?;
            self.ingester.commit_entries(&batch.entries).await?;
            batch.entries.clear();
            // After a reconnection, these sequence numbers may belong to other messages.
            self.check_connection()?;
            for subject in batch.ack_subjects.drain(..) {
                self.client
                    .publish(subject, Bytes::new())
                    .await
                    .map_err(SessionError::interrupted)?;
            }
        }
    }

    /// Waits up to `IDLE_CHECK_INTERVAL` for a delivery, and adds it to `batch` with those that are
    /// already buffered.
    async fn fill_batch(
        &mut self,
        batch: &mut Batch,
        deliveries: &mut pull::Stream,
    ) -> Result<(), SessionError> {
        let mut batch_bytes = 0;
        let mut next = tokio::time::timeout(IDLE_CHECK_INTERVAL, deliveries.next()).await.ok();
        while let Some(delivery) = next {
            let delivery =
                delivery.ok_or_else(|| SessionError::interrupted("the pull subscription ended"))?;
            let message = delivery.map_err(SessionError::interrupted)?;
            self.delivery_count += 1;
            batch_bytes += message.length;
            batch.entries.push(self.decode_delivery(&message)?);
            if !self.is_work_queue {
                // With `AckPolicy::All`, the last acknowledgement covers all earlier deliveries.
                batch.ack_subjects.clear();
            }
            batch.ack_subjects.extend(message.message.reply);
            if batch.entries.len() == MAX_BATCH_MESSAGES || batch_bytes >= MAX_BATCH_BYTES {
                break;
            }
            // Tokio's cooperative budget would limit each batch to 128 messages.
            next = tokio::task::unconstrained(deliveries.next()).now_or_never();
        }
        Ok(())
    }

    /// Recreates the broker's consumer, which discards the delivery state of earlier sessions.
    async fn subscribe(&self) -> Result<pull::Stream, SessionError> {
        let Consumer { name, filter, .. } = self.consumer;
        let deliver_policy = match self.find_start_sequence().await? {
            1 => DeliverPolicy::All,
            start_sequence => DeliverPolicy::ByStartSequence { start_sequence },
        };
        if let Err(error) = self.stream.delete_consumer(name).await
            && !has_error_code(&error, ErrorCode::CONSUMER_NOT_FOUND)
        {
            return Err(SessionError::interrupted(error));
        }
        let config = pull::Config {
            durable_name: Some(name.clone()),
            filter_subject: filter.clone(),
            deliver_policy,
            ack_policy: if self.is_work_queue { AckPolicy::Explicit } else { AckPolicy::All },
            // The pull limits bound this. The default, 1,000, would stall pulls during each sync.
            max_ack_pending: -1,
            ..Default::default()
        };
        let broker_consumer = self.stream.create_consumer(config).await.map_err(|error| {
            if has_error_code(&error, ErrorCode::CONSUMER_FILTER_NOT_SUBSET) {
                SessionError::unsuitable_stream(
                    self.consumer,
                    format!("does not store every subject that matches {filter:?}"),
                )
            } else {
                SessionError::interrupted(error)
            }
        })?;
        // The server's `max_request_batch` limit, if it has one.
        let server_limit = usize::try_from(broker_consumer.cached_info().config.max_batch);
        let max_messages =
            server_limit.ok().filter(|&limit| limit > 0).unwrap_or(PREFETCH_MESSAGES);
        let max_bytes = match self.stream_info.config.storage {
            StorageType::File => PREFETCH_BYTES,
            StorageType::Memory => PREFETCH_BYTES.max(self.client.max_payload().saturating_mul(2)),
        };
        let pull_builder = broker_consumer
            .stream()
            .max_messages_per_batch(max_messages.min(PREFETCH_MESSAGES))
            .max_bytes_per_batch(max_bytes)
            .heartbeat(HEARTBEAT_INTERVAL);
        pull_builder.messages().await.map_err(SessionError::interrupted)
    }

    /// The broker numbers deliveries from 1, including redeliveries, so a gap means a lost one.
    fn decode_delivery(&self, message: &Message) -> Result<Entry, SessionError> {
        let info = message.info().map_err(SessionError::Interrupted)?;
        let (actual, expected) = (info.consumer_sequence, self.delivery_count);
        if actual != expected {
            return Err(SessionError::interrupted(format!(
                "consumer sequence is {actual}, expected {expected}"
            )));
        }
        let stored = StoredMessage {
            stream: &self.consumer.stream,
            sequence: info.stream_sequence,
            time: SystemTime::from(info.published).into(),
            subject: &message.subject,
            headers: Headers::Parsed(message.headers.as_ref()),
            payload: &message.payload,
        };
        Ok(Entry::new(&stored, self.stream_info.created)?)
    }

    /// Fails after a reconnection, which may have lost deliveries or reached a broker that lost
    /// data.
    fn check_connection(&self) -> Result<(), SessionError> {
        let is_same_connection = get_connect_count(&self.client) == self.connect_count;
        is_same_connection.ok_or_else(|| SessionError::interrupted("the client has reconnected"))
    }
}

fn has_error_code(error: &ConsumerError, code: ErrorCode) -> bool {
    matches!(error.kind(), ConsumerErrorKind::JetStream(api_error) if api_error.error_code() == code)
}

fn get_connect_count(client: &Client) -> u64 {
    client.statistics().connects.load(Ordering::Relaxed)
}

//! Delivering a stream's messages to an inbox.
//!
//! The store holds the consumer's position, and commits it with the accepted messages. The broker's
//! redelivery does not preserve order: a missed message arrives after later ones. Whenever a
//! delivery may have been missed, the session therefore ends, and the next session replaces the
//! broker's consumer with one that starts at the stored position.

mod ingest;
mod lookup;
mod position;
mod session;

use std::time::Duration;

use async_nats::jetstream::Context;
use onceward::{Engine, limits};

use self::ingest::Ingester;
use self::session::{Session, SessionError};
use crate::error::{Error, Result};
use crate::stream::LossPolicy;
use crate::{Partition, names};

/// Delivers the messages of a JetStream stream to an inbox, in stream order.
///
/// A message is acknowledged only after it is durable in the store, either accepted or as a dead
/// letter. While the inbox is full or commits fail, the consumer keeps its position and stops
/// pulling.
#[derive(Clone, Debug)]
#[must_use = "a consumer does nothing until `run` is awaited"]
pub struct Consumer {
    jetstream: Context,
    stream: String,
    name: String,
    inbox: String,
    filter: String,
    partition: Option<Partition>,
    loss_policy: LossPolicy,
}

impl Consumer {
    /// Creates a consumer that delivers every message of `stream` to `inbox`.
    ///
    /// It deletes and recreates the broker's durable consumer `name` as needed, so no other store
    /// or program may use that name.
    pub fn new(
        jetstream: &Context,
        stream: &str,
        name: &str,
        inbox: impl Into<String>,
    ) -> Result<Self> {
        names::validate_name("stream name", stream)?;
        names::validate_name("consumer name", name)?;
        let inbox = inbox.into();
        names::require_valid("inbox name", &inbox, (1..=limits::NAME).contains(&inbox.len()))?;
        Ok(Self {
            jetstream: jetstream.clone(),
            stream: stream.to_owned(),
            name: name.to_owned(),
            inbox,
            filter: String::new(),
            partition: None,
            loss_policy: LossPolicy::Reject,
        })
    }

    /// Delivers only the messages that match `subject`, such as `orders.*`.
    ///
    /// After a change of filter, the consumer delivers the earlier messages that are still in the
    /// stream and that it has not yet delivered. A [partition's](Partition::consumer) filter is
    /// fixed.
    pub fn filter(self, subject: &str) -> Result<Self> {
        names::validate_filter(subject)?;
        if self.partition.is_some() && subject != self.filter {
            return Err(Error::InvalidPartitions(format!(
                "the consumer of partition {:?} cannot have the filter {subject:?}",
                self.filter
            )));
        }
        Ok(Self { filter: subject.to_owned(), ..self })
    }

    /// Consumes a stream even if it has memory storage, `discard: old` with a limit, or another
    /// setting that loses acknowledged messages. Otherwise [`run`](Self::run) fails with
    /// [`UnsuitableStream`](Error::UnsuitableStream), as it always does for interest retention.
    pub fn allow_message_loss(self) -> Self {
        Self { loss_policy: LossPolicy::Allow, ..self }
    }

    pub(crate) fn for_partition(self, partition: Partition, loss_policy: LossPolicy) -> Self {
        Self { partition: Some(partition), loss_policy, ..self }
    }

    fn filter_or_wildcard(&self) -> &str {
        if self.filter.is_empty() { ">" } else { &self.filter }
    }

    /// Runs until `engine` is closed. Dropping the future stops the consumer, and is safe at any
    /// time.
    ///
    /// While the broker or the stream is unavailable, it logs the cause and retries. It returns an
    /// error if the engine stops, if the stream is unsuitable, or if the store belongs to another
    /// partition. The inbox's sinks run in this future, so they should not block.
    pub async fn run(self, engine: Engine) -> Result<()> {
        match self.run_sessions(&engine).await {
            Err(Error::Engine(onceward::Error::Closed)) => Ok(()),
            result => result,
        }
    }

    async fn run_sessions(&self, engine: &Engine) -> Result<()> {
        let mut ingester = Ingester::open(self, engine).await?;
        let (mut retry_delay, mut failed_pull_count) = (RetryDelay::default(), 0);
        let (stream, name) = (&self.stream, &self.name);
        loop {
            let previous_position = ingester.positions.current;
            let cause = match Session::run(self, &mut ingester, &mut failed_pull_count).await {
                Err(SessionError::Fatal(error)) => return Err(error),
                Err(SessionError::Interrupted(cause)) => cause.to_string(),
            };
            tracing::warn!(
                ?stream,
                ?name,
                ?cause,
                "consumer session interrupted; resuming from the stored position"
            );
            if ingester.positions.current != previous_position {
                (retry_delay, failed_pull_count) = (RetryDelay::default(), 0);
            }
            retry_delay.wait().await;
            engine.health()?;
        }
    }
}

/// The delay before a retry. It starts at 5 ms and doubles up to 1 s.
struct RetryDelay(Duration);

impl Default for RetryDelay {
    fn default() -> Self {
        Self(Duration::from_millis(5))
    }
}

impl RetryDelay {
    async fn wait(&mut self) {
        tokio::time::sleep(self.0).await;
        self.0 = (self.0 * 2).min(Duration::from_secs(1));
    }
}

//! Measures throughput from one store to another through JetStream, compared with the bare client.
//!
//! ```text
//! cargo bench -p onceward-nats [-- SECONDS]     for each of eight runs; needs nats-server
//! ```
//!
//! Each run has a new broker and a connection for each end. Both modes publish with a
//! `Nats-Msg-Id`, await every acknowledgement, and use the same ack policy. The bare client runs
//! with the stores' in-flight and prefetch limits and with a quarter of them, and the higher rate
//! is reported.

#[path = "../examples/partitions/broker.rs"]
#[expect(dead_code, reason = "this broker is never restarted")]
mod broker;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::{AckPolicy, pull};
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{Config, RetentionPolicy};
use async_nats::jetstream::{self, Context};
use futures_util::{StreamExt, TryStreamExt, stream};
use onceward::{BoxError, Bytes, Destination, Engine, Envelope, Inbox, MessageId, SinkAnswer};
use onceward_nats::{Consumer, Publisher};
use tokio::task::JoinSet;

use crate::broker::Broker;

/// The name of the stream, its subject, the consumer, the destination and the inbox.
const NAME: &str = "bench";
const PAYLOAD: Bytes = Bytes::from_static(&[7; 256]);
const MAX_IN_FLIGHT: usize = 4096;
const SENDS_PER_COMMIT: u64 = 64;
/// The maximum number of published but unconsumed messages, so that a run measures both ends.
const MAX_PUBLISHER_LEAD: u64 = 8192;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Bare { in_flight: usize },
    Sink,
    Handler,
}

/// Counts the messages that the consuming end has received.
#[derive(Clone, Default)]
struct DeliveryCounter(Arc<AtomicU64>);

impl DeliveryCounter {
    fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    fn count(&self) -> u64 {
        self.0.load(Relaxed)
    }

    async fn wait_for_capacity(&self, number: u64) {
        while number > self.count() + MAX_PUBLISHER_LEAD {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

async fn publish_bare(
    jetstream: Context,
    in_flight: usize,
    delivered: DeliveryCounter,
) -> Result<(), BoxError> {
    let (jetstream, delivered) = (&jetstream, &delivered);
    let publish = |number: u64| async move {
        delivered.wait_for_capacity(number).await;
        let message = PublishMessage::build().message_id(number.to_string()).payload(PAYLOAD);
        jetstream.send_publish(NAME, message).await?.await.map(drop)
    };
    Ok(stream::iter(0..).map(Ok).try_for_each_concurrent(in_flight, publish).await?)
}

async fn consume_bare(
    jetstream: Context,
    in_flight: usize,
    delivered: DeliveryCounter,
) -> Result<(), BoxError> {
    let stream = jetstream.get_stream(NAME).await?;
    let is_explicit_ack = stream.cached_info().config.retention == RetentionPolicy::WorkQueue;
    let config = pull::Config {
        durable_name: Some(NAME.into()),
        ack_policy: if is_explicit_ack { AckPolicy::Explicit } else { AckPolicy::All },
        max_ack_pending: -1,
        ..Default::default()
    };
    let consumer = stream.create_consumer(config).await?;
    let messages = consumer.stream().max_messages_per_batch(in_flight).messages().await?;
    let mut batches = messages.try_ready_chunks(in_flight / 2);
    while let Some(batch) = batches.try_next().await? {
        for message in &batch[if is_explicit_ack { 0 } else { batch.len() - 1 }..] {
            message.ack().await?;
        }
        delivered.add(batch.len());
    }
    Ok(())
}

async fn commit_sends(sender: Engine, delivered: DeliveryCounter) -> Result<(), BoxError> {
    for first_number in (0..).step_by(SENDS_PER_COMMIT as usize) {
        delivered.wait_for_capacity(first_number).await;
        let commit = sender.submit_async(|tx| {
            (first_number..first_number + SENDS_PER_COMMIT).try_for_each(|number| {
                tx.send(NAME, Envelope::new(MessageId::new(number.to_string())?, PAYLOAD))
            })
        });
        drop(commit.await?);
        tokio::task::yield_now().await;
    }
    Ok(())
}

fn create_inbox(mode: Mode, delivered: DeliveryCounter) -> Inbox {
    if mode == Mode::Sink {
        let sink = move |_: &_, _: &mut onceward::MessageContext<'_>| {
            delivered.add(1);
            Ok(SinkAnswer::Accepted)
        };
        return Inbox::new(NAME).sink_match(|_| true, sink);
    }
    Inbox::new(NAME).on_any(move |_, _| {
        delivered.add(1);
        Ok(())
    })
}

/// Returns the messages per second, measured after a warm-up of one sixth of `duration`.
async fn measure_rate(
    mode: Mode,
    retention: RetentionPolicy,
    duration: Duration,
) -> Result<f64, BoxError> {
    let broker = Broker::start("")?;
    let publisher_context = jetstream::new(async_nats::connect(&broker.url).await?);
    let consumer_context = jetstream::new(async_nats::connect(&broker.url).await?);
    publisher_context
        .create_stream(Config { name: NAME.into(), retention, ..Config::default() })
        .await?;

    let (delivered, mut tasks) = (DeliveryCounter::default(), JoinSet::new());
    if let Mode::Bare { in_flight } = mode {
        tasks.spawn(publish_bare(publisher_context, in_flight, delivered.clone()));
        tasks.spawn(consume_bare(consumer_context, in_flight, delivered.clone()));
    } else {
        let store_builder = |name| Engine::builder(broker.dir.path().join(name));
        let destination =
            Destination::new(NAME).transport(Publisher::new(&publisher_context, NAME)?);
        let sender = store_builder("sender")
            .destination_with(destination.max_in_flight(MAX_IN_FLIGHT))
            .open()?;
        let receiver =
            store_builder("receiver").inbox(create_inbox(mode, delivered.clone())).open()?;
        let consumer = Consumer::new(&consumer_context, NAME, NAME, NAME)?;
        tasks.spawn(commit_sends(sender, delivered.clone()));
        tasks.spawn(async { Ok(consumer.run(receiver).await?) });
    }

    tokio::time::sleep(duration / 6).await;
    let (initial_count, started_at) = (delivered.count(), Instant::now());
    tokio::time::sleep(duration - duration / 6).await;
    let rate = (delivered.count() - initial_count) as f64 / started_at.elapsed().as_secs_f64();
    tasks.try_join_next().transpose()?.transpose()?;
    tasks.shutdown().await;
    Ok(rate)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let seconds = std::env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let duration = Duration::try_from_secs_f64(seconds.map_or(Ok(3.0), |text| text.parse())?)?;
    println!("messages a second, {} bytes each", PAYLOAD.len());
    println!("{:<12}{:>12}{:>20}{:>20}", "retention", "bare client", "to a sink", "to a handler");
    for (name, retention) in
        [("work queue", RetentionPolicy::WorkQueue), ("limits", RetentionPolicy::Limits)]
    {
        let measure_bare = |in_flight| measure_rate(Mode::Bare { in_flight }, retention, duration);
        let bare_rate =
            measure_bare(MAX_IN_FLIGHT / 4).await?.max(measure_bare(MAX_IN_FLIGHT).await?);
        let format_rate = |rate: f64| format!("{rate:.0} ({:.0}%)", 100.0 * rate / bare_rate);
        let sink = format_rate(measure_rate(Mode::Sink, retention, duration).await?);
        let handler = format_rate(measure_rate(Mode::Handler, retention, duration).await?);
        println!("{name:<12}{bare_rate:>12.0}{sink:>20}{handler:>20}");
    }
    Ok(())
}

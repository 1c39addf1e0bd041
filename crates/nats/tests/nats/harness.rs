//! A broker with one stream, and helpers that open sending and receiving stores.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy};
use async_nats::jetstream::{self, Context, consumer};
use async_nats::{ConnectOptions, HeaderMap};
use futures_util::TryStreamExt;
use onceward::testing::Sim;
use onceward::{
    Backoff, BoxError, Builder, DeadLetter, DeadReason, Destination, Engine, Envelope, Filter,
    Inbox, InboxMessage, MessageId, Outcome, QueueKind,
};
use onceward_nats::{Consumer, Publisher};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use crate::broker::Broker;

pub const STREAM: &str = "shop";
pub const SUBJECT: &str = "shop.orders";
pub const INBOX: &str = "orders";
pub const RETENTION_POLICIES: [RetentionPolicy; 2] =
    [RetentionPolicy::Limits, RetentionPolicy::WorkQueue];
/// The time limit of every wait. It only detects a hang.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);

pub type ConsumerTask = JoinHandle<onceward_nats::Result<()>>;

pub struct TestHarness {
    pub jetstream: Context,
    pub runtime: Runtime,
    /// The server that the client connects to first.
    pub broker: Broker,
    /// The other servers of a cluster.
    pub peers: Vec<Broker>,
    pub sim: Sim,
}

impl TestHarness {
    pub fn new() -> Self {
        Self::with_retention(RetentionPolicy::Limits)
    }

    pub fn with_retention(retention: RetentionPolicy) -> Self {
        Self::with_config("", make_stream_config(retention))
    }

    /// Starts one server, or a cluster if `NATS_TEST_CLUSTER` is set.
    pub fn with_config(server_config: &str, stream: Config) -> Self {
        if std::env::var_os("NATS_TEST_CLUSTER").is_some() {
            Self::with_cluster(server_config, stream)
        } else {
            Self::with_single_server(server_config, stream)
        }
    }

    pub fn with_single_server(server_config: &str, stream: Config) -> Self {
        let harness = Self::connect(vec![Broker::start(server_config).unwrap()]);
        harness.create_stream(stream);
        harness
    }

    /// About one new cluster in ten never adds its third server to the meta group, so a cluster
    /// that cannot create the stream in time is replaced.
    pub fn with_cluster(server_config: &str, stream: Config) -> Self {
        let mut timeout = Duration::from_secs(3);
        loop {
            let harness = Self::connect(start_cluster(server_config));
            match harness.try_create_stream(stream.clone(), timeout) {
                Ok(()) => return harness,
                Err(error) => assert!(timeout < TEST_TIMEOUT, "{error}"),
            }
            timeout = timeout.mul_f32(1.5);
        }
    }

    fn connect(mut peers: Vec<Broker>) -> Self {
        let (broker, runtime) = (peers.remove(0), Runtime::new().unwrap());
        let jetstream = runtime.block_on(async {
            let options = ConnectOptions::new().connection_timeout(TEST_TIMEOUT);
            let mut jetstream = jetstream::new(options.connect(&broker.url).await.unwrap());
            // A cluster does not reply to the requests that arrive during an election.
            jetstream.set_timeout(Duration::from_secs(if peers.is_empty() { 20 } else { 5 }));
            jetstream
        });
        let harness = Self { jetstream, runtime, broker, peers, sim: Sim::new(1) };
        harness.sim.clock().set(onceward::Timestamp::now());
        harness
    }

    /// Repeats an idempotent API request until it succeeds.
    #[track_caller]
    pub fn retry_request<T, E: Into<BoxError>>(
        &self,
        request: impl AsyncFn(&Context) -> Result<T, E>,
    ) -> T {
        self.retry_request_for(TEST_TIMEOUT, request).unwrap()
    }

    fn retry_request_for<T, E: Into<BoxError>>(
        &self,
        timeout: Duration,
        request: impl AsyncFn(&Context) -> Result<T, E>,
    ) -> Result<T, BoxError> {
        let (mut jetstream, started_at) = (self.jetstream.clone(), Instant::now());
        loop {
            jetstream.set_timeout(Duration::from_millis(250) + started_at.elapsed() / 2);
            let result = self.runtime.block_on(request(&jetstream));
            if result.is_ok() || started_at.elapsed() > timeout {
                return result.map_err(E::into);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Adds the name and subjects of [`STREAM`] if `config` has no name, and a replica per server.
    fn complete_config(&self, mut config: Config) -> Config {
        if config.name.is_empty() {
            (config.name, config.subjects) = (STREAM.into(), vec!["shop.*".into()]);
        }
        Config { num_replicas: 1 + self.peers.len(), ..config }
    }

    pub fn create_stream(&self, config: Config) {
        self.try_create_stream(config, TEST_TIMEOUT).unwrap();
    }

    fn try_create_stream(&self, config: Config, timeout: Duration) -> Result<(), BoxError> {
        let config = self.complete_config(config);
        self.retry_request_for(timeout, async |jetstream| {
            jetstream.create_stream(config.clone()).await
        })?;
        if config.no_ack {
            return Ok(());
        }
        // The leader's subscription reaches the other servers later. It rejects this probe.
        self.retry_request_for(timeout, async |jetstream| {
            let probe = PublishMessage::build().expected_stream("none");
            let subject = config.subjects[0].replace('*', "probe");
            match jetstream.send_publish(subject, probe).await?.await {
                Err(error) if error.to_string().contains("expected stream") => Ok(()),
                other => Err(BoxError::from(format!("unexpected reply to the probe: {other:?}"))),
            }
        })
    }

    pub fn update_stream(&self, config: Config) {
        let config = self.complete_config(config);
        self.retry_request(async |jetstream| jetstream.update_stream(&config).await);
    }

    pub fn recreate_stream(&self, config: Config) {
        // A cluster does not always reply to a deletion.
        self.retry_request(async |jetstream| {
            let _ = jetstream.delete_stream(STREAM).await;
            let names: Vec<_> = jetstream.stream_names().try_collect().await?;
            names.iter().all(|name| name != STREAM).ok_or(BoxError::from("the stream still exists"))
        });
        self.create_stream(config);
    }

    /// Returns the builder of a store that uses the real disk and clock.
    pub fn store_builder(&self, name: &str) -> Builder {
        Engine::builder(self.broker.dir.path().join(name))
    }

    pub fn create_publisher(&self, subject: &str) -> Publisher {
        let _runtime_guard = self.runtime.enter();
        Publisher::new(&self.jetstream, subject).unwrap()
    }

    /// Opens a store whose destination `out` publishes to [`SUBJECT`], with short retry delays.
    pub fn open_sender(&self) -> Engine {
        self.open_sender_with(self.create_publisher(SUBJECT))
    }

    pub fn open_sender_with(&self, publisher: Publisher) -> Engine {
        let backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(200));
        let destination = Destination::new("out").transport(publisher);
        self.store_builder("sender")
            .destination_with(destination.backoff(backoff).breaker(None))
            .open()
            .unwrap()
    }

    pub fn start_consumer(&self, engine: &Engine) -> ConsumerTask {
        self.spawn_consumer(
            Consumer::new(&self.jetstream, STREAM, "reader", INBOX).unwrap(),
            engine,
        )
    }

    pub fn spawn_consumer(&self, consumer: Consumer, engine: &Engine) -> ConsumerTask {
        self.runtime.spawn(consumer.run(engine.clone()))
    }

    pub fn start_filtered_consumer(&self, filter: &str, engine: &Engine) -> ConsumerTask {
        let consumer = Consumer::new(&self.jetstream, STREAM, "reader", INBOX).unwrap();
        self.spawn_consumer(consumer.filter(filter).unwrap(), engine)
    }

    /// Opens a store that consumes the stream, and records the messages that it handles.
    pub fn start_receiver(&self) -> (Engine, MessageRecorder, ConsumerTask) {
        let recorder = MessageRecorder::default();
        let engine = self.store_builder("receiver").inbox(recorder.create_inbox()).open().unwrap();
        let consumer_task = self.start_consumer(&engine);
        (engine, recorder, consumer_task)
    }

    pub fn join_consumer(&self, consumer_task: ConsumerTask) -> onceward_nats::Result<()> {
        wait_until("the consumer ends", || consumer_task.is_finished());
        self.runtime.block_on(consumer_task).unwrap()
    }

    /// Returns a context for publishes that cannot be retried, because they have no id.
    fn create_publish_context(&self) -> Context {
        let mut jetstream = self.jetstream.clone();
        jetstream.set_timeout(TEST_TIMEOUT);
        jetstream
    }

    /// Publishes with the bare client, and waits for the acknowledgement.
    pub fn publish(&self, subject: &str, headers: &[(&str, &str)], payload: &str) {
        let mut header_map = HeaderMap::new();
        for &(name, value) in headers {
            header_map.append(name, value);
        }
        let (subject, payload) = (subject.to_owned(), payload.to_owned().into());
        let jetstream = self.create_publish_context();
        let publish = jetstream.publish_with_headers(subject, header_map, payload);
        self.runtime.block_on(async { publish.await.unwrap().await.unwrap() });
    }

    /// Publishes each number as a payload, with no headers.
    pub fn publish_numbers(&self, numbers: impl IntoIterator<Item = u32>) {
        let jetstream = self.create_publish_context();
        self.runtime.block_on(async {
            // Chunks stay below the client's limit on unacknowledged publishes.
            for chunk in Vec::from_iter(numbers).chunks(50) {
                let mut acks = Vec::new();
                for number in chunk {
                    let ack = jetstream.publish(SUBJECT, number.to_string().into()).await;
                    acks.push(ack.unwrap().into_future());
                }
                futures_util::future::try_join_all(acks).await.unwrap();
            }
        });
    }

    pub fn get_stream(&self) -> jetstream::stream::Stream {
        self.retry_request(async |jetstream| jetstream.get_stream(STREAM).await)
    }

    pub fn get_message_count(&self) -> u64 {
        self.get_stream().cached_info().state.messages
    }

    /// Waits until the broker's information on its consumer satisfies `predicate`.
    ///
    /// A replicated consumer reports zero counts until its leader has started, even if it already
    /// names that leader.
    pub fn wait_for_consumer_info(
        &self,
        predicate: impl Fn(&consumer::Info) -> bool,
    ) -> consumer::Info {
        let (stream, mut info) = (self.get_stream(), None);
        wait_until("the consumer info satisfies the predicate", || {
            // Any member replies while there is no leader, with its own stale state.
            let has_leader = |info: &consumer::Info| {
                self.peers.is_empty()
                    || info.cluster.as_ref().is_some_and(|cluster| cluster.leader.is_some())
            };
            let response = self.runtime.block_on(stream.consumer_info("reader"));
            info = response.ok().filter(has_leader).filter(&predicate);
            info.is_some()
        });
        info.unwrap()
    }

    /// Call this only after a delivery, which shows that the broker's consumer has started.
    pub fn wait_until_acknowledged(&self) {
        self.wait_for_consumer_info(|info| info.num_pending == 0 && info.num_ack_pending == 0);
    }

    pub fn servers_mut(&mut self) -> impl Iterator<Item = &mut Broker> {
        std::iter::once(&mut self.broker).chain(&mut self.peers)
    }

    pub fn kill_broker(&mut self) {
        for server in self.servers_mut() {
            server.process.kill();
        }
    }

    /// Restarts every server, and waits until the client has reconnected.
    pub fn restart_broker(&mut self) {
        let statistics = self.jetstream.client().statistics();
        let get_connect_count = || statistics.connects.load(std::sync::atomic::Ordering::Relaxed);
        let initial_count = get_connect_count();
        for server in self.servers_mut() {
            server.restart().unwrap();
        }
        wait_until("the client reconnects", || get_connect_count() > initial_count);
    }
}

/// Starts three servers with the recommended settings and `extra_config`.
fn start_cluster(extra_config: &str) -> Vec<Broker> {
    // Routes name their ports before the servers bind them. On a loopback address of the cluster's
    // own, no concurrent test can take a port in between.
    let host = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
    let listeners = [(); 3].map(|()| TcpListener::bind((host, 0)).unwrap());
    let addresses = listeners.map(|listener| listener.local_addr().unwrap());
    let routes = addresses.map(|address| format!("nats://{address}"));
    let start_server = |(index, address)| {
        let config = format!(
            "jetstream {{ sync_interval: always }}
             cluster {{ name: test, listen: \"{address}\", routes: {routes:?} }}
             {extra_config}"
        );
        Broker::start_at(host, &format!("server-{index}"), &config).unwrap()
    };
    addresses.into_iter().enumerate().map(start_server).collect()
}

/// Returns the stream settings that the manual recommends.
pub fn make_stream_config(retention: RetentionPolicy) -> Config {
    Config { retention, discard: DiscardPolicy::New, ..Config::default() }
}

/// Records the messages that a handler receives, in order.
#[derive(Clone, Default)]
pub struct MessageRecorder(Arc<Mutex<Vec<InboxMessage>>>);

impl MessageRecorder {
    pub fn create_inbox(&self) -> Inbox {
        let recorder = self.clone();
        Inbox::new(INBOX).on_any(move |message, _| {
            recorder.0.lock().unwrap().push(message.clone());
            Ok(())
        })
    }

    pub fn wait_for_messages(&self, count: usize) -> Vec<InboxMessage> {
        wait_until("the messages are handled", || self.0.lock().unwrap().len() >= count);
        self.0.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn assert_numbers(&self, expected: impl IntoIterator<Item = u32>) {
        let expected = Vec::from_iter(expected);
        assert_eq!(
            Vec::from_iter(self.wait_for_messages(expected.len()).iter().map(parse_number)),
            expected
        );
    }
}

pub fn parse_number(message: &InboxMessage) -> u32 {
    str::from_utf8(message.payload()).unwrap().parse().unwrap()
}

pub fn make_envelope(id: &str, payload: impl Into<onceward::Bytes>) -> Envelope {
    Envelope::new(MessageId::new(id).unwrap(), payload)
}

/// Sends a message, and waits for it to leave the outbox.
pub fn send_and_wait(engine: &Engine, destination: &str, envelope: &Envelope) -> Outcome {
    let watch = engine.transact(|tx| tx.send_and_watch(destination, envelope));
    watch.unwrap().wait_timeout(TEST_TIMEOUT).unwrap()
}

/// Waits until the last error of the send `id` to `out` contains `expected`, and returns that
/// error.
#[track_caller]
pub fn wait_for_send_error(sender: &Engine, id: &str, expected: &str) -> String {
    let (id, mut error) = (MessageId::new(id).unwrap(), String::new());
    wait_until(&format!("an attempt fails with {expected:?}"), || {
        let pending = sender.snapshot().unwrap().find_pending(QueueKind::Outbox, "out", &id);
        error = pending.unwrap().expect("the send was retired").last_error.unwrap_or_default();
        error.contains(expected)
    });
    error
}

/// Returns each dead letter's rejection code and message.
pub fn read_dead_letters(engine: &Engine) -> Vec<(u32, InboxMessage)> {
    let extract_code = |dead_letter: DeadLetter| match dead_letter.reason {
        DeadReason::Rejected(reject) => (reject.code(), dead_letter.message),
        other => panic!("{other}"),
    };
    let snapshot = engine.snapshot().unwrap();
    snapshot.dead_letters(Filter::default()).map(Result::unwrap).map(extract_code).collect()
}

#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let started_at = Instant::now();
    while !condition() {
        assert!(
            started_at.elapsed() < TEST_TIMEOUT,
            "timed out after {TEST_TIMEOUT:?} waiting until {description}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

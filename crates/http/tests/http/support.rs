//! Test servers, a raw HTTP client, and engines.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use onceward::{
    Backoff, Builder, Destination, Engine, Envelope, Inbox, InboxMessage, MessageId, Outcome,
    Pending, QueueKind, Timestamp, Transport,
};
use onceward_http::{Client, ClientBuilder, Secret, Server};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

/// The time limit of every wait. It only detects hangs.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);
pub const FAST_BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(20));
/// Long enough that a test observes only the first attempt.
pub const NO_RETRY_BACKOFF: Backoff =
    Backoff::new(Duration::from_hours(24), Duration::from_hours(24));

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub fn make_client_builder() -> ClientBuilder {
    Client::builder().runtime(RUNTIME.handle().clone())
}

pub fn make_client() -> Client {
    make_client_builder().build().unwrap()
}

pub fn make_secret(byte: u8) -> Secret {
    Secret::new([byte; 32]).unwrap()
}

pub fn make_id(text: &str) -> MessageId {
    text.parse().unwrap()
}

pub fn make_envelope(text: &str) -> Envelope {
    Envelope::new(make_id(text), "{}")
}

pub fn wait_until<T>(mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(
            started.elapsed() < TEST_TIMEOUT,
            "the condition was not met within {TEST_TIMEOUT:?}"
        );
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// An engine in its own temporary directory.
pub struct TestEngine {
    pub engine: Engine,
    pub dir: TempDir,
}

impl TestEngine {
    pub fn open(configure: impl FnOnce(Builder) -> Builder) -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { engine: configure(Engine::builder(dir.path())).open().unwrap(), dir }
    }

    /// Opens an engine with a pulled inbox `in`, so that messages stay pending.
    pub fn open_receiver() -> Self {
        Self::open(|builder| builder.inbox(Inbox::new("in").pull()))
    }

    /// Opens an engine with a destination `out` that has no circuit breaker.
    pub fn open_sender(transport: impl Transport, backoff: Backoff) -> Self {
        let destination =
            Destination::new("out").transport(transport).backoff(backoff).breaker(None);
        Self::open(|builder| builder.destination_with(destination))
    }

    pub fn reopen(self) -> Self {
        self.engine.close().unwrap();
        Self { engine: Engine::open(self.dir.path()).unwrap(), dir: self.dir }
    }

    /// Returns the pending messages of the inbox `in`, sorted by id.
    pub fn list_received(&self) -> Vec<InboxMessage> {
        let view = self.engine.snapshot().unwrap();
        view.pending(QueueKind::Inbox, "in", None).map(|pending| pending.unwrap().message).collect()
    }

    /// Sends `envelope`, and returns its outcome.
    pub fn send_and_wait(&self, destination: &str, envelope: Envelope) -> Outcome {
        let watch = self.engine.transact(|tx| tx.send_and_watch(destination, &envelope)).unwrap();
        watch.wait_timeout(TEST_TIMEOUT).unwrap()
    }

    /// Sends `envelope`, and returns the pending send once an attempt has failed.
    pub fn send_until_failure(&self, destination: &str, envelope: Envelope) -> Pending {
        self.engine.transact(|tx| tx.send(destination, &envelope)).unwrap();
        wait_until(|| {
            let view = self.engine.snapshot().unwrap();
            let send = view.find_pending(QueueKind::Outbox, destination, envelope.id()).unwrap();
            Some(send.expect("the send retired without a failed attempt"))
                .filter(|send| send.last_error.is_some())
        })
    }

    /// Sends `envelope`, and returns the error of the first attempt.
    pub fn send_and_get_error(&self, destination: &str, envelope: Envelope) -> String {
        self.send_until_failure(destination, envelope).last_error.unwrap()
    }
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{text:?} does not contain {part:?}");
}

/// Asserts that the next attempt of `send` is due after `delay`, plus at most as much jitter.
#[track_caller]
pub fn assert_retry_delay(send: &Pending, delay: Duration) {
    let expected = send.message.sent_at + delay..=Timestamp::now() + 2 * delay;
    assert!(expected.contains(&send.due_at), "{} is outside {expected:?}", send.due_at);
}

/// The address of a server that runs until the process exits, so that its port is never reused.
#[derive(Clone, Copy)]
pub struct TestServer(pub SocketAddr);

impl TestServer {
    pub fn serve(router: Router) -> Self {
        Self::serve_with(Server::new(router))
    }

    pub fn serve_with(server: Server) -> Self {
        let (test_server, listener) = Self::listen();
        RUNTIME.spawn(server.serve(listener));
        test_server
    }

    pub fn listen() -> (Self, TcpListener) {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        (Self(listener.local_addr().unwrap()), listener)
    }

    pub fn url(self) -> String {
        format!("http://{}", self.0)
    }

    /// Writes `bytes` to a new connection.
    pub fn send_raw(self, bytes: impl AsRef<[u8]>) -> TcpStream {
        let mut stream = TcpStream::connect(self.0).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        // The server may respond and close before it has read all of them.
        let _ = stream.write_all(bytes.as_ref());
        stream
    }

    /// Returns `None` if the connection closes before a complete response.
    pub fn try_request(
        self,
        line: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Option<TestResponse> {
        let headers: String =
            headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head =
            format_request_head(line, &format!("{headers}content-length: {}\r\n", body.len()));
        TestResponse::read(self.send_raw([head.as_bytes(), body].concat()))
    }

    pub fn post(
        self,
        path: &str,
        headers: &[(&str, &str)],
        body: impl AsRef<[u8]>,
    ) -> TestResponse {
        self.try_request(&format!("POST {path}"), headers, body.as_ref()).unwrap()
    }
}

/// Formats a request head with `Connection: close`.
pub fn format_request_head(line: &str, headers: &str) -> String {
    format!("{line} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n{headers}\r\n")
}

/// A parsed HTTP response.
#[derive(Clone, Debug)]
pub struct TestResponse {
    pub status: u16,
    head: String,
    pub body: String,
}

impl TestResponse {
    pub fn read(mut stream: TcpStream) -> Option<Self> {
        let mut bytes = Vec::new();
        // A reset can follow a complete response.
        let _ = stream.read_to_end(&mut bytes);
        let text = String::from_utf8_lossy(&bytes);
        let (head, body) = text.split_once("\r\n\r\n")?;
        let response =
            Self { status: head[9..12].parse().ok()?, head: head.into(), body: body.into() };
        (response.header("content-length")?.parse() == Ok(body.len())).then_some(response)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

/// A request that a [`MockServer`] received.
#[derive(Clone)]
pub struct RecordedRequest {
    pub line: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// A server that records each request, and responds through a callback.
pub struct MockServer {
    pub server: TestServer,
    requests: Arc<Mutex<Vec<RecordedRequest>>>,
}

impl MockServer {
    /// `respond` is called with the index of the request, and the request.
    pub fn new<R: IntoResponse>(
        respond: impl Fn(usize, &RecordedRequest) -> R + Send + Sync + 'static,
    ) -> Self {
        let (requests, respond) =
            (Arc::<Mutex<Vec<RecordedRequest>>>::default(), Arc::new(respond));
        let log = requests.clone();
        let handler = async move |request: Request| -> Response {
            let (head, body) = request.into_parts();
            let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
            let recorded = RecordedRequest {
                line: format!("{} {}", head.method, head.uri),
                headers: head.headers,
                body,
            };
            let mut log = log.lock();
            log.push(recorded.clone());
            respond(log.len() - 1, &recorded).into_response()
        };
        let router = Router::new().fallback(move |request| {
            let handler = handler.clone();
            async move { handler(request).await }
        });
        Self { server: TestServer::serve(router), requests }
    }

    pub fn requests(&self) -> Vec<RecordedRequest> {
        self.requests.lock().clone()
    }
}

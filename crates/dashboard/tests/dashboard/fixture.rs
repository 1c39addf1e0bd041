//! A store whose every text is markup, and a dashboard for it on loopback.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use onceward::{
    Backoff, Blocking, Breaker, Destination, Engine, Envelope, Failure, Inbox, MessageId, Reject,
    Schedule, Table, Timestamp, Transaction,
};
use onceward_dashboard::{Access, Dashboard};
use onceward_workflow::{Context, Signal, Workflow, Workflows};

use crate::http::{Response, send_request, serve_app};

/// It would add an element if it were not escaped, in text or in an attribute.
pub const MARKUP: &str = "\"'><img id=injected src=x>&amp;?#";
pub const TOKEN: &str = "a token that is long enough";
pub const MOUNT_PATH: &str = "/ops/store";
pub const NOTES: Table<str, String> = Table::new("notes");
pub const HOUR: Duration = Duration::from_hours(1);
const APPROVAL: Workflow<String, String> = Workflow::new("approval");

pub fn make_id(name: &str) -> MessageId {
    MessageId::new(name).unwrap()
}

pub fn encode_parameter(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition did not become true");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn add_dead_letter(tx: &mut Transaction, id: &str, reason: &str) -> onceward::Result<()> {
    tx.add_dead_letter(
        "orders",
        Envelope::new(make_id(id), MARKUP).sent_at(tx.now()),
        Reject::new(reason),
    )
}

async fn await_approval(ctx: Context, input: String) -> Result<String, Failure> {
    ctx.transact(MARKUP, |_| Ok(input)).await?;
    Ok(ctx.receive(Signal::new("approved")).await?)
}

fn seed_store(tx: &mut Transaction) -> onceward_workflow::Result<()> {
    for id in [format!("head{MARKUP}"), "next".to_owned()] {
        let envelope =
            Envelope::new(make_id(&id), MARKUP).with_subject(MARKUP).with_ordering_key(MARKUP);
        tx.send(
            "orders",
            envelope.with_header(MARKUP, MARKUP).with_header("Authorization", "Bearer hunter2"),
        )?;
    }
    tx.send("orders", Envelope::new(make_id("never"), "").with_deliver_at(Timestamp::MAX))?;
    tx.send("bank", Envelope::new(make_id("charge"), ""))?;
    for (id, reason) in [("dead-a", MARKUP), ("dead-b", MARKUP), ("dead-c", "declined")] {
        add_dead_letter(tx, id, reason)?;
    }
    tx.put(NOTES, MARKUP, &MARKUP.to_owned())?;
    tx.put(Table::<str, String>::new("onceward-http/keys"), "key", &"hunter2".to_owned())?;
    tx.set_schedule("orders", Envelope::new(make_id(MARKUP), ""), &Schedule::every(HOUR))?;
    APPROVAL.start(tx, &make_id(MARKUP), &MARKUP.to_owned()).map(drop)
}

/// In `orders`, `head…` is retrying and `next` is behind it. The breaker of `bank` is open.
pub fn open_seeded_store(dir: &std::path::Path) -> Engine {
    let backoff = Backoff::new(HOUR, HOUR);
    let bank = Destination::new("bank")
        .transport(Blocking::new(|_| Err::<onceward::Answer, _>(MARKUP.into())))
        .backoff(backoff);
    let builder = Engine::builder(dir)
        .inbox(Inbox::new("orders").pull().backoff(backoff))
        .inbox(Inbox::new(MARKUP).pull())
        .destination_with(bank.breaker(Breaker {
            failures: 1,
            open_for: 2 * HOUR,
            ..Breaker::default()
        }));
    let engine =
        Workflows::new().register(APPROVAL, await_approval).install(builder).open().unwrap();
    engine.transact_with(seed_store).unwrap();
    let lease = engine.puller("orders").unwrap().receive_timeout(HOUR).unwrap().unwrap();
    engine.transact(|tx| tx.abandon(&lease, MARKUP)).unwrap();
    wait_until(|| {
        let view = engine.snapshot().unwrap();
        let run = onceward_workflow::get_run(&view, &make_id(MARKUP)).unwrap().unwrap();
        run.waiting_for.is_some()
            && view.retrying(onceward::QueueKind::Outbox, "bank", None).count() == 1
    });
    engine
}

pub struct TestSite {
    pub engine: Engine,
    pub address: SocketAddr,
    _dir: Option<tempfile::TempDir>,
}

impl TestSite {
    /// Serves the seeded store to anyone.
    pub fn start() -> Self {
        Self::start_with(Access::anyone(), |dashboard| dashboard)
    }

    pub fn start_with(access: Access, configure: fn(Dashboard) -> Dashboard) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let engine = open_seeded_store(dir.path());
        let address = Self::mount(configure(Dashboard::new(&engine, access)));
        Self { engine, address, _dir: Some(dir) }
    }

    pub fn for_engine(engine: Engine) -> Self {
        Self { address: Self::mount(Dashboard::new(&engine, Access::anyone())), engine, _dir: None }
    }

    fn mount(dashboard: Dashboard) -> SocketAddr {
        serve_app(axum::Router::new().nest_service(MOUNT_PATH, dashboard.into_router()))
    }

    pub fn send(&self, method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Response {
        send_request(self.address, &format!("{method} {MOUNT_PATH}/{url}"), headers, body)
    }

    /// Follows a long search to its end, as a browser does.
    pub fn get(&self, url: &str) -> Response {
        let mut response = self.send("GET", url, &[], "");
        while let Some(url) = response.list_urls("content=\"0; url=").pop() {
            response = self.send("GET", &url, &[], "");
        }
        response
    }

    /// Submits a form from the dashboard's own page, and follows the redirect.
    pub fn post(&self, url: &str, body: &str) -> Response {
        let response = self.send("POST", url, &[("Sec-Fetch-Site", "same-origin")], body);
        response.get_header("location").map(|url| self.get(url)).unwrap_or(response)
    }
}

impl Response {
    /// Returns the rest of each attribute that starts with `prefix`.
    pub fn list_urls(&self, prefix: &str) -> Vec<String> {
        let values =
            self.body.split(prefix).skip(1).map(|suffix| suffix.split('"').next().unwrap());
        values.map(|url| url.replace("&amp;", "&")).collect()
    }

    /// Returns the target of the first link or form whose URL contains `part`.
    #[track_caller]
    pub fn find_url(&self, part: &str) -> String {
        let mut urls = self.list_urls("action=\"").into_iter().chain(self.list_urls("href=\""));
        urls.find(|url| url.contains(part))
            .unwrap_or_else(|| panic!("no {part:?} in {}", self.body))
    }

    #[track_caller]
    pub fn assert_page(self, status: u16, text: &str) -> Self {
        assert!(
            self.status == status && self.body.contains(text),
            "expected {status} and {text:?} in {self:?}"
        );
        self
    }
}

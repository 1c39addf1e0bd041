//! The order example, with its two processes killed at random.
//!
//! Each process is this test binary, running [`run_service`]. The test owns both listening sockets
//! and passes them as standard input, so that no other process can bind their ports during a
//! restart.

#[path = "../../examples/orders/provider.rs"]
mod provider;
#[path = "../../examples/orders/shop.rs"]
mod shop;

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;
use std::{env, thread};

use onceward_http::Server;
use serde_json::{Value, json};

use crate::support::*;

const DIRECTORY_VARIABLE: &str = "ORDERS_TEST_DIR";
const PROVIDER_VARIABLE: &str = "ORDERS_TEST_PROVIDER";
const KILL_COUNT: usize = 16;
const CUSTOMER_COUNT: usize = 12;

#[test]
#[ignore = "runs as a child process of the kill test"]
fn run_service() {
    let Ok(dir) = env::var(DIRECTORY_VARIABLE) else { return };
    let listener = TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    listener.set_nonblocking(true).unwrap();
    RUNTIME.block_on(async {
        let router = match env::var(PROVIDER_VARIABLE) {
            Ok(url) => shop::open(Path::new(&dir), &url),
            Err(_) => provider::open(Path::new(&dir)),
        };
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        // Exits after a timeout, in case the parent test is killed.
        let lifetime = tokio::time::sleep(5 * TEST_TIMEOUT);
        Server::new(router.unwrap()).serve_until(listener, lifetime).await;
    });
}

struct Process {
    server: TestServer,
    command: Command,
    child: Child,
}

impl Process {
    fn start(dir: &Path, provider: Option<TestServer>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = TestServer(listener.local_addr().unwrap());
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--exact", "orders::run_service", "--ignored", "--nocapture"])
            .env(DIRECTORY_VARIABLE, dir);
        command.envs(provider.map(|server| (PROVIDER_VARIABLE, server.url())));
        command.stdin(OwnedFd::from(listener)).stdout(Stdio::null());
        Self { server, child: command.spawn().unwrap(), command }
    }

    fn kill_and_restart(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "the process exited before it was killed");
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        self.child = self.command.spawn().unwrap();
    }

    fn get_totals(&self) -> Value {
        serde_json::from_str(&self.server.try_request("GET /books", &[], b"").unwrap().body)
            .unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Returns 1 to 8. The provider declines the charge for more than 6.
fn get_pen_count(order: u64) -> u64 {
    order % 8 + 1
}

/// Retries an order until it has a final reply, as a client should.
fn place_order(shop: TestServer, order: u64) -> (u16, String) {
    let (key, body) = (order.to_string(), json!({ "pens": get_pen_count(order) }).to_string());
    wait_until(|| {
        let headers = [("x-customer", "ada"), ("idempotency-key", &key)];
        let response = shop.try_request("POST /orders", &headers, body.as_bytes())?;
        (![202, 409].contains(&response.status)).then_some((response.status, response.body))
    })
}

/// Sets the stop flag on drop, so that a panic fails the test instead of hanging it.
struct StopGuard<'a>(&'a AtomicBool);

impl Drop for StopGuard<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

#[test]
fn each_order_is_placed_and_charged_once_across_random_kills() {
    let dir = tempfile::tempdir().unwrap();
    let mut provider = Process::start(&dir.path().join("provider"), None);
    let mut shop = Process::start(&dir.path().join("shop"), Some(provider.server));
    let (server, next_order, is_stopped) = (shop.server, AtomicU64::new(0), AtomicBool::new(false));

    let customer = || {
        let take_order = || {
            (!is_stopped.load(Ordering::SeqCst)).then(|| next_order.fetch_add(1, Ordering::SeqCst))
        };
        std::iter::from_fn(take_order)
            .map(|order| (order, place_order(server, order)))
            .collect::<Vec<_>>()
    };
    let replies: Vec<_> = thread::scope(|scope| {
        let (stop_guard, mut random) = (StopGuard(&is_stopped), fastrand::Rng::with_seed(7));
        let customers = [(); CUSTOMER_COUNT].map(|()| scope.spawn(customer));
        for _ in 0..KILL_COUNT {
            // Most kills occur during orders, and some while a process is still recovering.
            let target_order = next_order.load(Ordering::SeqCst) + random.u64(0..4) * 4;
            wait_until(|| (next_order.load(Ordering::SeqCst) >= target_order).then_some(()));
            thread::sleep(Duration::from_micros(random.u64(0..10_000)));
            if random.u8(0..3) == 0 { provider.kill_and_restart() } else { shop.kill_and_restart() }
        }
        drop(stop_guard);
        customers.into_iter().flat_map(|customer| customer.join().unwrap()).collect()
    });

    let (mut charges, mut pens_sold) = (BTreeSet::new(), 0);
    for (order, reply) in &replies {
        assert_eq!(reply.0, if get_pen_count(*order) <= 6 { 201 } else { 402 }, "{}", reply.1);
        assert_eq!(&place_order(server, *order), reply);
        if reply.0 == 201 {
            assert!(charges.insert(&reply.1), "two orders share {}", reply.1);
            pens_sold += get_pen_count(*order);
        }
    }
    let (paid, declined, cents) = (charges.len(), replies.len() - charges.len(), pens_sold * 150);
    assert_eq!(provider.get_totals(), json!({ "charges": paid, "cents": cents }));
    let expected =
        json!({ "pens_taken": pens_sold, "paid": paid, "declined": declined, "cents": cents });
    assert_eq!(shop.get_totals(), expected);
}

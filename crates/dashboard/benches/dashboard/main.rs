//! How long pages take on a large store, and what an open overview costs a busy engine.
//!
//! ```text
//! cargo bench -p onceward-dashboard -- pages DIRECTORY DELAY_SECONDS
//! cargo bench -p onceward-dashboard -- relay
//! ```

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/dashboard/http.rs"]
mod http;
mod pages;
mod relay;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use onceward::{BoxError, Engine};
use onceward_dashboard::{Access, Dashboard};

fn serve_dashboard(engine: &Engine) -> SocketAddr {
    http::serve_app(Dashboard::new(engine, Access::anyone()).into_router())
}

/// Returns the time from connecting until the whole page has arrived.
fn time_page(address: SocketAddr, url: &str) -> Duration {
    let start = Instant::now();
    let response = http::send_request(address, &format!("GET /{url}"), &[], "");
    assert_eq!(response.status, 200, "{url}: {}", response.body);
    start.elapsed()
}

fn main() -> Result<(), BoxError> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"));
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["pages", dir, delay] => {
            pages::measure_pages(dir.as_ref(), Duration::from_secs(delay.parse()?))
        }
        ["relay"] | [] => relay::measure_overhead(),
        other => {
            Err(format!("expected `pages DIRECTORY DELAY_SECONDS` or `relay`, found {other:?}")
                .into())
        }
    }
}

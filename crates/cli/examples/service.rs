//! A busy service with failures, to try the command on.
//!
//! ```text
//! cargo run -p onceward-cli --example service -- ./data
//! onceward top ./data
//! ```
//!
//! Some of its orders are rejected, and its bank is down for ten seconds in every thirty.

use std::time::{Duration, Instant};

use onceward::{Answer, Blocking, BoxError, Engine, Inbox, MessageId, MessageType, Reject, Table};
use onceward_cli::ControlSocket;

const PLACE: MessageType<u64> = MessageType::new("order.place");
const CHARGE: MessageType<u64> = MessageType::new("order.charge");
const TOTALS: Table<str, u64> = Table::new("totals");

fn main() -> Result<(), BoxError> {
    let dir = std::env::args_os().nth(1).ok_or("expected the store directory as an argument")?;
    let orders = Inbox::new("orders").on(PLACE, |cents, ctx| {
        if cents == 0 {
            return Err(Reject::new("the order is empty").into());
        }
        ctx.update(TOTALS, "cents", |total| *total += cents)?;
        let charge = CHARGE.envelope(ctx.id().child("charge")?, &cents)?;
        Ok(ctx.send("bank", charge)?)
    });
    let started = Instant::now();
    let bank = Blocking::new(move |_| match started.elapsed().as_secs() % 30 {
        10..20 => Err("connection refused".into()),
        _ => Ok(Answer::Accepted),
    });
    let engine =
        Engine::builder(dir).inbox(orders).destination("bank", bank).control_socket().open()?;

    for cents in (0..500).cycle() {
        let now = engine.now();
        let id = MessageId::new(format!("order-{}", now.as_micros()))?;
        engine.deliver("orders", PLACE.envelope(id, &cents)?.sent_at(now))?;
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

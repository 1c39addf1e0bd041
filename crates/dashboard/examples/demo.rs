//! A shop with stuck, scheduled and dead messages and running workflows, to try the dashboard on.
//!
//! ```text
//! cargo run -p onceward-dashboard --example demo
//! ```
//!
//! It prints a link to open. Its store is in a temporary directory.

use std::time::Duration;

use onceward::{
    Answer, Backoff, Blocking, BoxError, Breaker, Builder, Destination, Engine, Envelope, Failure,
    Inbox, MessageId, MessageType, Reject, Schedule, Table, Transaction,
};
use onceward_dashboard::{Access, Dashboard};
use onceward_workflow::{Context, Signal, Workflow, Workflows};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
struct Order {
    sku: String,
    count: u64,
    cents: u64,
}

const PLACE: MessageType<Order> = MessageType::new("order.place");
const CHARGE: MessageType<u64> = MessageType::new("card.charge");
const POST: MessageType<i64> = MessageType::new("ledger.post");
const UNITS_SOLD: Table<str, u64> = Table::new("units-sold");
const SHIPMENTS: Table<MessageId, Order> = Table::new("shipments");
const FULFIL: Workflow<Order, String> = Workflow::new("fulfil");
const PICKED_UP: Signal<String> = Signal::new("picked-up");

fn make_order(number: u64) -> Order {
    let sku = ["pen", "notebook", "stapler"][number as usize % 3].to_owned();
    Order { sku, count: number % 4 + 1, cents: 250 * (number % 7 + 1) }
}

async fn fulfil(ctx: Context, order: Order) -> Result<String, Failure> {
    ctx.transact("reserve stock", |tx| Ok(tx.put(SHIPMENTS, ctx.id(), &order)?)).await?;
    let print_label = move |_| match order.count {
        4 => Err(Reject::new("the parcel is too heavy").into()),
        _ => Ok(format!("label-{}", order.cents)),
    };
    ctx.call_blocking("print label", print_label).await?;
    ctx.sleep(Duration::from_secs(2)).await?;
    ctx.send("email", Envelope::new(ctx.id().child("shipped")?, "Your parcel is ready.")).await?;
    Ok(ctx.receive(PICKED_UP).await?)
}

fn configure_shop(builder: Builder) -> Builder {
    let slow_backoff = Backoff::new(Duration::from_mins(10), Duration::from_hours(1));
    let orders = Inbox::new("orders").on(PLACE, |order, ctx| {
        ctx.update(UNITS_SOLD, &order.sku, |total| *total += order.count)?;
        if order.cents > 1500 {
            ctx.send("payments", CHARGE.envelope(ctx.id().child("charge")?, &order.cents)?)?;
        }
        Ok(())
    });
    // A negative amount fails, and blocks the later entries of its account.
    let ledger = Inbox::new("ledger").backoff(slow_backoff).on(POST, |cents, _| match cents {
        ..0 => Err("the account would be overdrawn".into()),
        _ => Ok(()),
    });
    let payments = Destination::new("payments")
        .transport(Blocking::new(|_| Err::<Answer, _>("connection refused".into())))
        .breaker(Breaker { open_for: Duration::from_secs(45), ..Breaker::default() });
    let builder = builder
        .inbox(orders)
        .inbox(ledger)
        .inbox(Inbox::new("reminders").on_any(|_, _| Ok(())))
        .inbox(Inbox::new("exports").on_any(|_, _| Ok(())))
        .destination_with(payments)
        .destination("email", Blocking::new(|_| Ok(Answer::Accepted)));
    Workflows::new().register(FULFIL, fulfil).install(builder)
}

fn seed_shop(tx: &mut Transaction) -> onceward_workflow::Result<()> {
    let (now, make_id) =
        (tx.now(), |prefix: &str, number: u64| MessageId::new(format!("{prefix}-{number}")));
    for (number, cents) in (1..).zip([-900, 1200, 350, 80, 4100]) {
        tx.send(
            "ledger",
            POST.envelope(make_id("entry", number)?, &cents)?.with_ordering_key("account-17"),
        )?;
    }
    for number in 1..=240 {
        let reminder = Envelope::new(make_id("cart", number)?, "Your cart is waiting.");
        tx.send("reminders", reminder.with_deliver_at(now + Duration::from_mins(5 * number)))?;
    }
    for number in 1..=31 {
        let reason = match number % 5 {
            0 => "the sku is discontinued".to_owned(),
            1 => format!("no customer {}", 48_200 + number),
            _ => "the card was declined".to_owned(),
        };
        let order = PLACE.envelope(make_id("order", number)?, &make_order(number))?;
        tx.add_dead_letter("orders", order.sent_at(now), Reject::new(reason))?;
    }
    for number in 1..=12 {
        tx.send(
            "exports",
            Envelope::new(make_id("export", number)?, "").with_subject("export.csv"),
        )?;
        FULFIL.start(tx, &make_id("fulfil", number)?, &make_order(number))?;
        if number % 3 == 0 {
            PICKED_UP.send(tx, &make_id("fulfil", number)?, &format!("locker {number}"))?;
        }
    }
    for (name, to, schedule) in [
        ("nightly-export", "exports", Schedule::cron("0 2 * * *").time_zone("Europe/Oslo")),
        ("stock-check", "reminders", Schedule::every(Duration::from_secs(30))),
    ] {
        tx.set_schedule(to, Envelope::new(MessageId::new(name)?, ""), &schedule)?;
    }
    Ok(())
}

/// Places orders at a rate that rises and falls.
fn place_orders(engine: &Engine) -> onceward::Result<()> {
    for number in 1000_u64.. {
        let order =
            PLACE.envelope(MessageId::new(format!("order-{number}"))?, &make_order(number))?;
        engine.deliver("orders", order.sent_at(engine.now()))?;
        std::thread::sleep(Duration::from_millis(20 + (number % 400).abs_diff(200) / 3));
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let dir = tempfile::tempdir()?;
    let engine = configure_shop(Engine::builder(dir.path().join("shop"))).open()?;
    engine.pause("exports")?;
    engine.transact_with(seed_shop)?;

    let (access, link) = Access::one_time_link()?;
    let app = axum::Router::new()
        .nest_service("/dashboard", Dashboard::new(&engine, access).into_router());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("Open http://{}/dashboard/{link}", listener.local_addr()?);
    tokio::select! {
        served = axum::serve(listener, app) => served?,
        placed = tokio::task::spawn_blocking(move || place_orders(&engine)) => placed??,
    }
    Ok(())
}

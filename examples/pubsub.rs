//! One topic with each kind of subscriber.
//!
//! - A **subscription** durably delivers every publish to an inbox: billing receives every sale.
//! - A **group** delivers each publish to one of its members: one packer packs each parcel.
//! - An **observer** is an in-memory subscriber, such as a WebSocket: a dashboard that disconnects
//!   receives the messages that it missed, in order, when it reconnects.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use onceward::{
    BoxError, Context, Engine, Envelope, Failure, Inbox, MessageId, MessageType, Observer, Result,
    Table,
};
use serde::{Deserialize, Serialize};

const SOLD: MessageType<Sale> = MessageType::new("sold");

/// Keyed by customer.
const BILLS: Table<str, u64> = Table::new("bills");
/// Keyed by packer and customer.
const PARCELS: Table<(String, String), u64> = Table::new("parcels");

const MINUTE: Duration = Duration::from_mins(1);

#[derive(Serialize, Deserialize)]
struct Sale {
    customer: String,
    price: u64,
}

/// The ordering key keeps a customer's sales in order and assigns them to one member of a group.
fn make_sale(id: &str, customer: &str, price: u64) -> Result<Envelope> {
    let sale = Sale { customer: customer.into(), price };
    Ok(SOLD.envelope(MessageId::new(id)?, &sale)?.with_ordering_key(customer))
}

fn bill_customer(sale: Sale, ctx: &mut Context) -> Result<(), Failure> {
    ctx.update(BILLS, &sale.customer, |owed| *owed += sale.price)?;
    Ok(())
}

fn make_packer_inbox(name: &'static str) -> Inbox {
    Inbox::new(name).on(SOLD, move |sale, ctx| {
        ctx.update(PARCELS, &(name.into(), sale.customer), |parcels| *parcels += 1)?;
        Ok(())
    })
}

/// An acknowledged publish is stored until the topic has a subscriber.
fn publish_without_subscribers(engine: &Engine) -> Result<()> {
    let first = make_sale("sale-1", "ann", 30)?;
    let acknowledgement = engine.transact(|tx| tx.publish_acknowledged("sales", &first, MINUTE))?;
    println!("publishes waiting for a subscriber: {}", engine.stats().topic_pending);

    engine.transact(|tx| {
        tx.subscribe("sales", "billing")?;
        tx.subscribe_in_group("sales", "packing", "east")?;
        tx.subscribe_in_group("sales", "packing", "west")
    })?;
    println!("sale-1: {:?}", acknowledgement.wait()?);

    // Each subscription has already received this id, so the repeated publish is deduplicated.
    engine.transact(|tx| tx.publish("sales", &first))?;
    Ok(())
}

/// Messages for a failing observer are buffered for its grace period.
fn publish_while_dashboard_is_offline(engine: &Engine) -> Result<(), BoxError> {
    let is_online = Arc::new(AtomicBool::new(false));
    let (socket, displayed_ids) = mpsc::channel();
    let dashboard = Observer::new({
        let is_online = is_online.clone();
        move |sale| {
            if !is_online.load(Ordering::SeqCst) {
                return Err("the socket is down".into());
            }
            Ok(socket.send(sale.id().clone())?)
        }
    });
    let dashboard = engine.observe("sales", dashboard)?;

    let sales = [
        make_sale("sale-2", "bo", 5)?,
        make_sale("sale-3", "ann", 12)?,
        make_sale("sale-4", "cy", 8)?,
    ];
    for sale in &sales {
        let subscriber_count = engine.transact(|tx| tx.publish("sales", sale))?;
        println!("{} reaches {subscriber_count} listeners", sale.id());
    }

    is_online.store(true, Ordering::SeqCst);
    dashboard.report_alive();
    for id in displayed_ids.iter().take(sales.len()) {
        println!("the dashboard shows {id}");
    }
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let dir = tempfile::tempdir()?;
    let engine = Engine::builder(dir.path())
        .inbox(Inbox::new("billing").on(SOLD, bill_customer))
        .inbox(make_packer_inbox("east"))
        .inbox(make_packer_inbox("west"))
        .open()?;

    publish_without_subscribers(&engine)?;
    publish_while_dashboard_is_offline(&engine)?;
    engine.wait_idle(MINUTE)?;

    let snapshot = engine.snapshot()?;
    for row in snapshot.range(BILLS, ..)? {
        let (customer, owed) = row?;
        println!("{customer} owes {owed}");
    }
    for row in snapshot.range(PARCELS, ..)? {
        let ((packer, customer), parcels) = row?;
        println!("{packer} packed {parcels} for {customer}");
    }
    Ok(engine.close()?)
}

//! A saga: an order reserves stock and takes payment, by request and reply between three services.
//!
//! Each step changes the order's stage and stages the resulting sends in one commit, so a crash
//! cannot leave an order between stages. A timeout message, scheduled with the order and cancelled
//! when it ends, compensates for the completed steps. A send that is dead-lettered is recorded for
//! manual reconciliation.
//!
//! The example runs on the test kit, with a simulated clock and links that lose and duplicate
//! messages. For real stores, configure the same services with `Engine::builder(dir)` and real
//! transports.

use std::time::Duration;

use onceward::testing::{LinkFaults, Sim};
use onceward::{
    Builder, Context, Destination, Failure, Inbox, MessageId, MessageType, Result, Retirement,
    Table, Transaction, Transport,
};
use serde::{Deserialize, Serialize};

const PLACE: MessageType<Order> = MessageType::new("order.place");
const TIMEOUT: MessageType<Order> = MessageType::new("order.timeout");
const RESERVE: MessageType<Order> = MessageType::new("stock.reserve");
const RESERVED: MessageType<Reply> = MessageType::new("stock.reserved");
const RELEASE: MessageType<Order> = MessageType::new("stock.release");
const CHARGE: MessageType<Order> = MessageType::new("payment.charge");
const CHARGED: MessageType<Reply> = MessageType::new("payment.charged");
const REFUND: MessageType<Order> = MessageType::new("payment.refund");

// The shop owns the first two tables, the warehouse `STOCK`, and the payment service `FUNDS`.
const STAGES: Table<MessageId, Stage> = Table::new("stages");
const TO_RECONCILE: Table<MessageId, String> = Table::new("to-reconcile");
const STOCK: Table<str, u64> = Table::new("stock");
const FUNDS: Table<str, u64> = Table::new("funds");

/// The time after which an unfinished order is compensated.
const ORDER_TIMEOUT: Duration = Duration::from_mins(15);

#[derive(Serialize, Deserialize)]
struct Order {
    id: MessageId,
    customer: String,
    item: String,
    count: u64,
    price: u64,
}

/// The reply to a request.
#[derive(Serialize, Deserialize)]
struct Reply {
    order: Order,
    is_granted: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Stage {
    Reserving,
    Charging,
    Confirmed,
    OutOfStock,
    Declined,
    TimedOut,
}

fn configure_shop(
    builder: Builder,
    warehouse: impl Transport,
    payments: impl Transport,
) -> Builder {
    let inbox = Inbox::new("shop")
        .on(PLACE, place_order)
        .on(RESERVED, handle_reserve_reply)
        .on(CHARGED, handle_charge_reply)
        .on(TIMEOUT, handle_timeout);
    let payments = Destination::new("payments").transport(payments);
    builder
        .inbox(inbox)
        .destination("warehouse", warehouse)
        .destination_with(payments.retry_timeout(Duration::from_hours(1)))
        .on_retired(record_undelivered_send)
}

fn place_order(order: Order, ctx: &mut Context) -> Result<(), Failure> {
    let timeout = TIMEOUT.envelope(order.id.child(TIMEOUT.subject())?, &order)?;
    let deadline = ctx.now() + ORDER_TIMEOUT;
    ctx.send("shop", timeout.with_deliver_at(deadline))?;
    send_request(ctx, "warehouse", RESERVE, &order)?;
    Ok(ctx.put(STAGES, &order.id, &Stage::Reserving)?)
}

fn handle_reserve_reply(
    Reply { order, is_granted }: Reply,
    ctx: &mut Context,
) -> Result<(), Failure> {
    match (ctx.get(STAGES, &order.id)?, is_granted) {
        (Some(Stage::Reserving), true) => {
            send_request(ctx, "payments", CHARGE, &order)?;
            ctx.put(STAGES, &order.id, &Stage::Charging)?;
        }
        (Some(Stage::Reserving), false) => finish_order(ctx, &order, Stage::OutOfStock)?,
        (Some(Stage::TimedOut), true) => send_request(ctx, "warehouse", RELEASE, &order)?,
        _ => {}
    }
    Ok(())
}

fn handle_charge_reply(
    Reply { order, is_granted }: Reply,
    ctx: &mut Context,
) -> Result<(), Failure> {
    match (ctx.get(STAGES, &order.id)?, is_granted) {
        (Some(Stage::Charging), true) => finish_order(ctx, &order, Stage::Confirmed)?,
        (Some(Stage::Charging), false) => {
            send_request(ctx, "warehouse", RELEASE, &order)?;
            finish_order(ctx, &order, Stage::Declined)?;
        }
        (Some(Stage::TimedOut), true) => send_request(ctx, "payments", REFUND, &order)?,
        _ => {}
    }
    Ok(())
}

/// Compensates for the confirmed steps. An unanswered request is compensated when its reply
/// arrives.
fn handle_timeout(order: Order, ctx: &mut Context) -> Result<(), Failure> {
    if let Some(Stage::Charging) = ctx.get(STAGES, &order.id)? {
        send_request(ctx, "warehouse", RELEASE, &order)?;
    }
    Ok(ctx.put(STAGES, &order.id, &Stage::TimedOut)?)
}

/// The message id is derived from the order id and `step`, so a repeated step is deduplicated.
fn send_request(
    tx: &mut Transaction,
    receiver: &str,
    step: MessageType<Order>,
    order: &Order,
) -> Result<()> {
    tx.send(receiver, step.envelope(order.id.child(step.subject())?, order)?)
}

fn finish_order(tx: &mut Transaction, order: &Order, stage: Stage) -> Result<()> {
    tx.cancel("shop", &order.id.child(TIMEOUT.subject())?)?;
    tx.put(STAGES, &order.id, &stage)
}

/// A send that is retired undelivered may still have arrived. The reconciliation task commits
/// together with the retirement.
fn record_undelivered_send(retirement: &Retirement, tx: &mut Transaction) -> Result<(), Failure> {
    if !retirement.outcome.is_delivered() {
        let task = format!("ask {} whether it arrived", retirement.message.receiver);
        tx.put(TO_RECONCILE, retirement.message.id(), &task)?;
    }
    Ok(())
}

fn configure_warehouse(builder: Builder, shop: impl Transport) -> Builder {
    let inbox = Inbox::new("warehouse")
        .on(RESERVE, |order, ctx| {
            let is_granted = try_debit(ctx, STOCK, &order.item, order.count)?;
            Ok(ctx.reply("shop", RESERVED, &Reply { order, is_granted })?)
        })
        .on(RELEASE, |order, ctx| Ok(credit(ctx, STOCK, &order.item, order.count)?));
    builder.inbox(inbox).destination("shop", shop)
}

fn configure_payments(builder: Builder, shop: impl Transport) -> Builder {
    let inbox = Inbox::new("payments")
        .on(CHARGE, |order, ctx| {
            let is_granted = try_debit(ctx, FUNDS, &order.customer, order.price)?;
            Ok(ctx.reply("shop", CHARGED, &Reply { order, is_granted })?)
        })
        .on(REFUND, |order, ctx| Ok(credit(ctx, FUNDS, &order.customer, order.price)?));
    builder.inbox(inbox).destination("shop", shop)
}

/// Subtracts `amount` from the value at `key`. Returns `false`, with no change, if the value is
/// less than `amount`.
fn try_debit(tx: &mut Transaction, table: Table<str, u64>, key: &str, amount: u64) -> Result<bool> {
    match tx.get(table, key)?.unwrap_or(0).checked_sub(amount) {
        Some(remaining) => tx.put(table, key, &remaining).map(|()| true),
        None => Ok(false),
    }
}

fn credit(tx: &mut Transaction, table: Table<str, u64>, key: &str, amount: u64) -> Result<()> {
    tx.update(table, key, |balance| *balance += amount).map(drop)
}

fn main() -> Result<()> {
    let sim = Sim::new(1);
    let [to_shop, to_warehouse, to_payments] = ["shop", "warehouse", "payments"].map(|inbox| {
        let link = sim.link(inbox);
        link.set_faults(LinkFaults { lose_reply: 0.2, repeat: 0.2, ..LinkFaults::default() });
        link
    });
    let shop =
        configure_shop(sim.builder("shop"), to_warehouse.clone(), to_payments.clone()).open()?;
    let warehouse = configure_warehouse(sim.builder("warehouse"), to_shop.clone()).open()?;
    let payments = configure_payments(sim.builder("payments"), to_shop.clone()).open()?;
    to_shop.connect(&shop);
    to_warehouse.connect(&warehouse);
    warehouse.transact(|tx| credit(tx, STOCK, "pen", 10))?;
    payments.transact(|tx| credit(tx, FUNDS, "ann", 100))?;

    // Each order's id, item count and price, and the payment service's outage in minutes.
    let scenarios = [
        ("all-is-well", 2, 30, 0),
        ("too-many-pens", 50, 10, 0),
        ("too-dear", 1, 500, 0),
        ("charged-late", 3, 45, 30),
        ("never-answered", 1, 15, 120),
    ];
    for (name, count, price, outage_minutes) in scenarios {
        let id = MessageId::new(name)?;
        let order = Order { id, customer: "ann".into(), item: "pen".into(), count, price };
        to_payments.disconnect();
        shop.deliver("shop", PLACE.envelope(&order.id, &order)?.sent_at(shop.now()))?;
        sim.advance(Duration::from_mins(outage_minutes));
        to_payments.connect(&payments);
        sim.advance(ORDER_TIMEOUT * 2);

        let stage = shop.snapshot()?.get(STAGES, &order.id)?.expect("the order has been placed");
        let pens = warehouse.snapshot()?.get(STOCK, "pen")?.unwrap_or(0);
        let funds = payments.snapshot()?.get(FUNDS, "ann")?.unwrap_or(0);
        println!("{name}: {stage:?}; {pens} pens are left, and ann has {funds}");
    }
    for row in shop.snapshot()?.range(TO_RECONCILE, ..)? {
        let (send, task) = row?;
        println!("to reconcile: {send}: {task}");
    }
    Ok(())
}

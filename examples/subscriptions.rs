//! A subscription-billing service: sign-up, monthly renewals in each customer's time zone, dunning,
//! cancelling and undoing that, batched analytics, and erasing a customer.
//!
//! It runs four months on the simulated clock. In production, replace `sim.builder(dir)` with
//! `Engine::builder(dir).spawner(move |task| runtime.spawn(task))`.

use std::time::Duration;

use onceward::testing::Sim;
use onceward::{
    Answer, Async, AsyncContext, BatchContext, Batching, BoxError, Builder, Commit, Context,
    Destination, Engine, Failure, Filter, Inbox, Index, MessageId, MessageType, MissedTicks,
    Reject, Result, Schedule, Table, Transaction, View,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Status {
    Active,
    PastDue,
    Cancelling,
    Ended,
}

#[derive(Serialize, Deserialize)]
struct Subscription {
    customer: String,
    cents: u64,
    status: Status,
    declined_count: u32,
}

const EMAILS: Table<str, String> = Table::new("emails");
const BY_EMAIL: Index<str, String, str> =
    Index::unique(EMAILS, "by_email", |_, email| Some(email.clone()));
/// Keyed by `customer/plan`, which is the prefix of every id of that subscription.
const SUBSCRIPTIONS: Table<MessageId, Subscription> = Table::new("subscriptions");
const BY_CUSTOMER: Index<MessageId, Subscription, str> =
    Index::new(SUBSCRIPTIONS, "by_customer", |_, it| Some(it.customer.clone()));
const BY_STATUS: Index<MessageId, Subscription, u8> =
    Index::new(SUBSCRIPTIONS, "by_status", |_, it| Some(it.status as u8));
const REVENUE: Table<str, u64> = Table::new("revenue");

/// These two carry the id of a subscription.
const CHARGE: MessageType<MessageId> = MessageType::new("charge");
const END: MessageType<MessageId> = MessageType::new("end");
const PAID: MessageType<u64> = MessageType::new("paid");
/// An address and a text.
const MAIL: MessageType<(String, String)> = MessageType::new("mail");

const DAY: Duration = Duration::from_hours(24);
const MAX_DECLINES: u32 = 3;

fn sign_up(tx: &mut Transaction, id: &MessageId, email: &str, time_zone: &str) -> Result<()> {
    let customer = id.key().segments().next().unwrap_or_default().into_owned();
    tx.put(EMAILS, &customer, &email.to_owned())?;
    let subscription =
        Subscription { customer, cents: 900, status: Status::Active, declined_count: 0 };
    tx.put(SUBSCRIPTIONS, id, &subscription)?;
    let monthly =
        Schedule::cron("0 9 1 * *").time_zone(time_zone).missed_ticks(MissedTicks::SendAll);
    tx.set_schedule("billing", CHARGE.envelope(id, id)?, &monthly)
}

/// The subscription ends after two weeks, unless this is undone.
fn cancel(tx: &mut Transaction, id: &MessageId) -> Result<()> {
    set_status(tx, id, Status::Cancelling)?;
    tx.pause_schedule(id)?;
    tx.set_timer("billing", END.envelope(id.child("end")?, id)?, tx.now() + 14 * DAY)
}

fn undo_cancel(tx: &mut Transaction, id: &MessageId) -> Result<()> {
    if tx.cancel_timer("billing", &id.child("end")?)? {
        set_status(tx, id, Status::Active)?;
        tx.resume_schedule(id)?;
    }
    Ok(())
}

fn end_subscription(tx: &mut Transaction, id: &MessageId) -> Result<()> {
    tx.remove_schedule(id)?;
    // Renewals that became due during downtime may still be pending.
    tx.cancel_prefix("billing", id)?;
    set_status(tx, id, Status::Ended)
}

fn set_status(tx: &mut Transaction, id: &MessageId, status: Status) -> Result<()> {
    let subscription = tx.get(SUBSCRIPTIONS, id)?;
    subscription.map_or(Ok(()), |it| tx.put(SUBSCRIPTIONS, id, &Subscription { status, ..it }))
}

fn erase_customer(engine: &Engine, customer: &str) -> Result<()> {
    let prefix = MessageId::new(customer)?;
    engine.transact(|tx| {
        for id in list_ids(tx.index_range(BY_CUSTOMER, customer..=customer)?)? {
            tx.remove(SUBSCRIPTIONS, &id)?;
        }
        tx.remove_schedules_by_prefix(&prefix)?;
        tx.cancel_prefix("billing", &prefix)?;
        tx.withdraw_prefix("mail", &prefix)?;
        tx.remove(EMAILS, customer)
    })?;
    engine.discard_all(Filter::all().under(&prefix))?;
    engine.compact().map(drop)
}

fn list_ids<V>(rows: impl Iterator<Item = Result<(MessageId, V)>>) -> Result<Vec<MessageId>> {
    rows.map(|row| Ok(row?.0)).collect()
}

/// Stands in for a payment provider's client.
#[derive(Clone)]
struct Provider(Sim);

impl Provider {
    /// Returns `false` if the card is declined. A real provider would deduplicate by `key`.
    async fn charge(&self, key: &MessageId, _cents: u64) -> Result<bool, Failure> {
        self.0.sleep(Duration::from_millis(300)).await;
        Ok(!key.as_str().starts_with("c2/"))
    }
}

async fn charge(provider: Provider, id: MessageId, ctx: AsyncContext) -> Result<Commit, Failure> {
    let subscription = ctx.read(|view| view.get(SUBSCRIPTIONS, &id)).await?;
    let cents = subscription.ok_or(Reject::new("there is no such subscription"))?.cents;
    let is_paid = provider.charge(ctx.id(), cents).await?;
    Ok(Commit::new(move |ctx| record_charge(ctx, &id, is_paid)))
}

fn record_charge(ctx: &mut Context<'_>, id: &MessageId, is_paid: bool) -> Result<(), Failure> {
    let mut subscription = ctx.get(SUBSCRIPTIONS, id)?.ok_or("the subscription is gone")?;
    subscription.declined_count = if is_paid { 0 } else { subscription.declined_count + 1 };
    if subscription.status != Status::Cancelling {
        subscription.status = if is_paid { Status::Active } else { Status::PastDue };
    }
    ctx.put(SUBSCRIPTIONS, id, &subscription)?;
    if is_paid {
        return Ok(ctx.send("analytics", PAID.envelope(ctx.id(), &subscription.cents)?)?);
    }
    let email = ctx.get(EMAILS, &subscription.customer)?.unwrap_or_default();
    let text = format!("decline {} of {MAX_DECLINES}", subscription.declined_count);
    ctx.send("mail", MAIL.envelope(ctx.id(), &(email, text))?)?;
    if subscription.declined_count == MAX_DECLINES {
        return Ok(end_subscription(ctx, id)?);
    }
    let retry_at = ctx.now() + 3 * DAY;
    Ok(ctx.set_timer("billing", CHARGE.envelope(id.child("dunning")?, id)?, retry_at)?)
}

fn add_revenue(payments: Vec<u64>, batch: &mut BatchContext<'_>) -> Result<(), Failure> {
    batch.update(REVENUE, "cents", |total| *total += payments.iter().sum::<u64>())?;
    batch.update(REVENUE, "batches", |count| *count += 1)?;
    Ok(())
}

fn open(builder: Builder, provider: Provider) -> Result<Engine> {
    let billing = Inbox::new("billing")
        .on_async(CHARGE, move |id, ctx| charge(provider, id, ctx))
        .on(END, |id, ctx| Ok(end_subscription(ctx, &id)?))
        .on_dead_letter(|letter, tx| match CHARGE.decode(&letter.message) {
            Ok(id) if CHARGE.matches(&letter.message) => Ok(set_status(tx, &id, Status::PastDue)?),
            _ => Ok(()),
        })
        .max_concurrent_calls(1000);
    let analytics = Inbox::new("analytics").on_batch(PAID, Batching::new(500, DAY), add_revenue);
    let mailer = Async::new(async |message| {
        let (address, text) = MAIL.decode(&message)?;
        println!("  mail to {address}: {text}");
        Ok(Answer::Accepted)
    });
    // A dead letter would keep the address of a customer who is later erased.
    let mail = Destination::new("mail")
        .transport(mailer)
        .on_retired(|retired, tx| Ok(retired.mark_handled(tx)?));
    let builder = builder.index(BY_EMAIL).index(BY_CUSTOMER).index(BY_STATUS);
    builder.inbox(billing).inbox(analytics).destination_with(mail).open()
}

fn print_report(view: &View) -> Result<()> {
    let [cents, batches] = ["cents", "batches"].map(|key| view.get(REVENUE, key));
    println!("{}: {} cents in {} batches", view.now(), cents?.unwrap_or(0), batches?.unwrap_or(0));
    for status in [Status::Active, Status::PastDue, Status::Cancelling, Status::Ended] {
        let ids = list_ids(view.index_range(BY_STATUS, status as u8..=status as u8)?)?;
        if !ids.is_empty() {
            println!("  {status:?}: {ids:?}");
        }
    }
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let sim = Sim::new(1);
    let open_engine = || open(sim.builder("billing"), Provider(sim.clone()));
    let engine = open_engine()?;
    for (id, email, time_zone) in [
        ("c1/music", "ann@example.com", "Europe/Oslo"),
        ("c1/video", "ann@example.com", "Europe/Oslo"),
        ("c2/music", "bo@example.com", "America/New_York"),
        ("c3/music", "cy@example.com", "Asia/Tokyo"),
        ("c4/music", "cy@example.com", "UTC"),
        ("c5/music", "di@example.com", "Europe/Atlantis"),
    ] {
        if let Err(error) = engine.transact(|tx| sign_up(tx, &id.parse()?, email, time_zone)) {
            println!("{id}: {error}");
        }
    }
    for schedule in engine.snapshot()?.schedules(None) {
        let schedule = schedule?;
        println!("{} renews at {}", schedule.envelope.id(), schedule.next_tick.ok_or("paused")?);
    }
    sim.advance(5 * DAY);
    print_report(&engine.snapshot()?)?;

    let (music, video) = ("c1/music".parse()?, "c1/video".parse()?);
    engine.transact(|tx| [&music, &video].into_iter().try_for_each(|id| cancel(tx, id)))?;
    sim.advance(5 * DAY);
    print_report(&engine.snapshot()?)?;
    engine.transact(|tx| undo_cancel(tx, &music))?;

    // Two renewal dates pass while the service is down.
    sim.crash();
    sim.skip(60 * DAY);
    let engine = open_engine()?;
    sim.advance(30 * DAY);
    print_report(&engine.snapshot()?)?;

    let count_files_with_address = || {
        let has_address = |bytes: &Vec<u8>| bytes.windows(15).any(|it| it == b"ann@example.com");
        sim.disk()
            .files()
            .iter()
            .filter_map(|path| sim.disk().read(path))
            .filter(has_address)
            .count()
    };
    println!("c1's address is on disk: {}", count_files_with_address() > 0);
    erase_customer(&engine, "c1")?;
    println!("c1's address is on disk: {}", count_files_with_address() > 0);
    print_report(&engine.snapshot()?)?;
    Ok(engine.close()?)
}

//! The core crate's `saga` example as a workflow: an order takes stock and payment from two other
//! services, over links that lose and duplicate messages, and compensates if it cannot.

use std::time::Duration;

use onceward::testing::{LinkFaults, Sim};
use onceward::{Builder, Destination, Failure, Inbox, MessageId, MessageType, Reject};
use onceward::{SinkAnswer, Table, Transport};
use onceward_workflow::{Context, Either, Error, Workflow, Workflows, select};

/// The input is an order's item count and price, and the output its final stage.
pub(crate) const ORDER: Workflow<(u64, u64), String> = Workflow::new("order");
const DEBIT: MessageType<u64> = MessageType::new("debit");
const CREDIT: MessageType<u64> = MessageType::new("credit");
/// The warehouse's stock and the payment service's funds, each in its own store.
pub(crate) const BALANCE: Table<str, u64> = Table::new("balance");
const TO_RECONCILE: Table<MessageId, String> = Table::new("to-reconcile");

pub(crate) async fn order(ctx: Context, (count, price): (u64, u64)) -> Result<String, Failure> {
    let mut deadline = ctx.sleep(Duration::from_mins(15));
    let mut credits = Vec::new();
    let requests = [("warehouse", count, "OutOfStock"), ("payments", price, "Declined")];
    for (service, amount, refusal) in requests {
        let id = ctx.derive_id(service)?;
        let credit = CREDIT.envelope(id.child("credit")?, &amount)?;
        let mut debit = ctx.send(service, DEBIT.envelope(&id, &amount)?);
        let (stage, failure) = match select(&mut debit, &mut deadline).await {
            Either::Left(Ok(_)) => {
                credits.push((service, credit));
                continue;
            }
            Either::Left(Err(Error::Cancelled)) => ("Cancelled", None),
            Either::Left(Err(error)) => (refusal, Some(error)),
            Either::Right(_) => ("TimedOut", None),
        };
        for (service, credit) in credits {
            ctx.transact("compensate", |tx| Ok(tx.send(service, credit)?)).await?;
        }
        // An unanswered request is compensated when its outcome is known.
        let failure = if failure.is_some() { failure } else { debit.await.err() };
        let settle = ctx.transact("settle", |tx| match failure {
            None => Ok(tx.send(service, credit)?),
            Some(Error::Rejected { .. }) => Ok(()),
            Some(_) => Ok(tx.put(TO_RECONCILE, &id, &format!("ask {service} if it arrived"))?),
        });
        return Ok(settle.await.map(|()| stage.into())?);
    }
    Ok("Confirmed".into())
}

pub(crate) fn configure_shop(builder: Builder, [stock, funds]: [impl Transport; 2]) -> Builder {
    let payments = Destination::new("payments").retry_timeout(Duration::from_hours(1));
    builder.destination("warehouse", stock).destination_with(payments.transport(funds))
}

/// Returns the inbox of the warehouse or of the payment service.
pub(crate) fn make_account_inbox() -> Inbox {
    Inbox::new("account")
        .on(CREDIT, |amount, ctx| Ok(ctx.update(BALANCE, "left", |it| *it += amount).map(drop)?))
        .sink(DEBIT, |amount, ctx| {
            let left = ctx.get(BALANCE, "left")?.unwrap_or(0).checked_sub(amount);
            ctx.put(BALANCE, "left", &left.ok_or(Reject::new("too little is left"))?)?;
            Ok(SinkAnswer::Accepted)
        })
}

pub(crate) fn main() -> Result<(), Error> {
    let sim = Sim::new(1);
    let faults = LinkFaults { lose_reply: 0.2, repeat: 0.2, ..LinkFaults::default() };
    let links = [sim.link("account"), sim.link("account")];
    let open_account = |index: usize, name: &str, balance| {
        let engine = sim.builder(name).inbox(make_account_inbox()).open()?;
        links[index].connect(&engine).set_faults(faults);
        engine.transact(|tx| tx.put(BALANCE, "left", &balance)).map(|()| engine)
    };
    let (warehouse, payments) = (open_account(0, "stock", 10)?, open_account(1, "funds", 100)?);
    let builder = configure_shop(sim.builder("shop"), links.clone());
    let shop = Workflows::new().register(ORDER, order).install(builder).open()?;

    // Each order's id, item count and price, and the payment service's outage in minutes.
    for (name, count, price, outage_minutes) in [
        ("all-is-well", 2, 30, 0),
        ("too-many-pens", 50, 10, 0),
        ("too-dear", 1, 500, 0),
        ("charged-late", 3, 45, 30),
        ("never-answered", 1, 15, 120),
    ] {
        let id = MessageId::new(name)?;
        links[1].disconnect();
        shop.transact_with(|tx| ORDER.start(tx, &id, &(count, price)))?;
        sim.advance(Duration::from_mins(outage_minutes));
        links[1].connect(&payments);
        sim.advance(Duration::from_mins(30));

        let stage = ORDER.wait(&shop, &id)?;
        let pens = warehouse.snapshot()?.get(BALANCE, "left")?.unwrap_or(0);
        let funds = payments.snapshot()?.get(BALANCE, "left")?.unwrap_or(0);
        println!("{name}: {stage}; {pens} pens are left, and ann has {funds}");
    }
    for row in shop.snapshot()?.range(TO_RECONCILE, ..)? {
        let (send, task) = row?;
        println!("to reconcile: {send}: {task}");
    }
    Ok(())
}

//! The records of a fixture that format 1 does not have, other than indexes and flows.

use std::time::Duration;

use onceward::{Builder, Debounce, Engine, Envelope, Inbox, Migration, Result, Schedule, Table};

use crate::support::{DAY, make_id};

/// A timer, a debounced message, a schedule and two deliveries, in each half.
pub const PENDING_COUNT: u64 = 10;
/// Large enough for two deliveries to share it.
const SHARED_PAYLOAD: [u8; 200] = [0xcd; _];
/// The payloads that each inbox has handled, in order.
const HANDLED: Table<str, Vec<Vec<u8>>> = Table::new("handled");

fn get_inbox_names(half: &str) -> [String; 2] {
    ["later", "copy"].map(|kind| format!("{half}-{kind}"))
}

pub fn declare_migration(builder: Builder, run: fn() -> Result<()>) -> Builder {
    builder.migration("first", Migration::transaction(move |_| Ok(run()?)))
}

pub fn write_half(engine: &Engine, half: &str) -> Result<()> {
    let (inboxes, topic) = (get_inbox_names(half), format!("{half}-shared"));
    for inbox in &inboxes {
        engine.add_inbox(Inbox::new(inbox).pull())?;
    }
    let [later, _] = &inboxes;
    let make_named = |name: &str| Envelope::new(make_id(format!("{half}-{name}")), name.to_owned());
    engine.transact(|tx| {
        inboxes.iter().try_for_each(|inbox| tx.subscribe(&topic, inbox).map(drop))?;
        tx.publish(&topic, Envelope::new(make_id("news"), SHARED_PAYLOAD.to_vec()))?;
        tx.debounce(later, make_named("debounced"), Debounce::new(Duration::from_mins(1), DAY))?;
        tx.set_timer(later, make_named("timer"), tx.now() + DAY / 4)?;
        let schedule = Schedule::cron("0 12 * * *").time_zone("Europe/Paris");
        tx.set_schedule(later, make_named("tick"), &schedule)
    })
}

pub fn add_handlers(mut builder: Builder, half: &str) -> Builder {
    for name in get_inbox_names(half) {
        builder = builder.inbox(Inbox::new(&name).on_any(move |message, context| {
            context.update(HANDLED, &name, |payloads| payloads.push(message.payload().to_vec()))?;
            Ok(())
        }));
    }
    builder
}

/// Checks the work of one day.
pub fn check_handled(engine: &Engine, half: &str) -> Result<()> {
    let (view, [later, copy]) = (engine.snapshot()?, get_inbox_names(half));
    let expected: [&[u8]; _] = [&SHARED_PAYLOAD, b"debounced", b"timer", b"tick"];
    assert_eq!(view.get(HANDLED, &later)?.unwrap(), expected);
    assert_eq!(view.get(HANDLED, &copy)?.unwrap(), expected[..1]);
    Ok(())
}

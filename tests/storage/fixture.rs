//! A checked-in store of each released format, which every later release must be able to read.
//!
//! Each fixture holds every kind of record twice: checkpointed, under names that begin with
//! `index`, and only in the journal, under names that begin with `journal`.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{
    Answer, Blocking, DeadReason, Destination, Engine, Envelope, Filter, Inbox, Index, QueueKind,
    Reject, Report, Result, SinkAnswer, Status, Table, Timestamp, Transaction,
};

use crate::format_2_records;
use crate::image::Image;
use crate::support::{DAY, DIR, FORMAT_VERSION, make_envelope, make_id};

/// The formats that have a `format-N` directory.
const STORED_FORMATS: [u32; 2] = [1, 2];
const HALVES: [&str; 2] = ["index", "journal"];
/// 2030-01-01, the `sent_at` of the only expired id. Everything else is written eight days later.
const FLOOR: Timestamp = Timestamp::from_micros(1_893_456_000_000_000);

fn now() -> Timestamp {
    FLOOR + 8 * DAY
}

fn fixture_directory(format: u32) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests", "storage", &format!("format-{format}")].iter().collect()
}

/// Returns the names of one half's inbox, destination and topic. Its table is named `half`.
fn queue_names(half: &str) -> [String; 3] {
    ["inbox", "destination", "topic"].map(|kind| format!("{half}-{kind}"))
}

fn make_rejection() -> Reject {
    Reject::new("no thanks").with_code(7)
}

/// Returns an envelope with every optional field, and a payload that is stored out of line.
fn make_full_envelope() -> Envelope {
    Envelope::new(make_id("elaborate"), vec![0xab; 600])
        .with_subject("greeting")
        .with_header("language", "en")
        .with_deliver_at(now() + DAY)
        .with_expires_at(now() + 2 * DAY)
        .with_ordering_key("later")
}

fn make_ordered_envelope(name: &str) -> Envelope {
    make_envelope(name).with_ordering_key("line")
}

/// Sets the fields that format 2 added.
fn with_flow(envelope: Envelope) -> Envelope {
    envelope.with_priority(onceward::Priority::Low).with_fairness_key("tenant")
}

fn write_half(sim: &Sim, engine: &Engine, half: &str) -> Result<()> {
    let [inbox, destination, topic] = &queue_names(half);
    let sink = Inbox::new(inbox).pull().sink_match(
        |message| message.id().as_str() == "refused",
        |_, _| Ok(SinkAnswer::DeadLettered(make_rejection())),
    );
    engine.add_inbox(sink)?;
    let transport = Blocking::new(|send| match send.id().as_str() {
        "retiring" => Ok(Report::from(Answer::Accepted).with_reply("receipt")),
        _ => Ok(Report::failure("no route")),
    });
    engine.add_destination(Destination::new(destination).transport(transport).breaker(None))?;

    let table = Table::<str, u64>::new(half);
    engine.transact(|tx| {
        tx.put(table, "kept", &42)?;
        tx.put(table, "removed", &0)?;
        let unordered = ["deferred", "failed", "refused"].map(make_envelope);
        for message in unordered.into_iter().chain(
            [make_ordered_envelope("head"), make_ordered_envelope("next"), make_full_envelope()]
                .map(with_flow),
        ) {
            tx.deliver(inbox, message.sent_at(now()))?;
        }
        tx.accept(inbox, &make_id("handled"), now())?;
        tx.send(destination, make_envelope("failed"))?;
        tx.send(destination, make_envelope("retiring"))
    })?;
    sim.run_until_idle();

    format_2_records::write_half(engine, half)?;
    let puller = engine.puller(inbox)?;
    let (deferred, failed) = (puller.receive()?, puller.receive()?);
    engine.pause(destination)?;
    engine.transact(|tx: &mut Transaction| {
        tx.remove(table, "removed")?;
        tx.defer(&deferred)?;
        tx.abandon(&failed, "not yet")?;
        tx.send_from_source(destination, make_envelope("sourced"))?;
        drop(tx.publish_acknowledged(topic, make_envelope("buffered"), DAY)?);
        tx.subscribe(half, inbox)?;
        tx.subscribe_in_group(half, "workers", destination)
    })
}

/// Generates a fixture in the current format.
fn generate_fixture() -> Image {
    let sim = Sim::new(1);
    let builder = sim.builder(DIR).checkpoint_bytes(64 << 10);
    let make_index = |half| {
        Index::<str, u64, u64>::unique(Table::new(half), "by_value", |_, value| Some(*value))
    };
    let builder = builder.index(make_index(HALVES[0])).index(make_index(HALVES[1]).covering());
    let builder = format_2_records::declare_migration(builder, || Ok(()));
    let builder = builder.on_retired(|retirement, _| {
        (retirement.message.id().as_str() != "retiring").ok_or("not now".into())
    });
    let engine = builder.open().unwrap();
    engine.transact(|tx| tx.accept("gone", &make_id("forgotten"), FLOOR)).unwrap();
    sim.advance(8 * DAY);
    write_half(&sim, &engine, HALVES[0]).unwrap();
    engine.checkpoint().unwrap();
    let checkpoints = engine.stats().checkpoints;
    write_half(&sim, &engine, HALVES[1]).unwrap();
    assert_eq!(engine.stats().checkpoints, checkpoints);
    Image::capture(&sim)
}

#[test]
#[ignore = "run once for each new format, and fails if that has a fixture"]
fn write_the_fixture() {
    let (image, directory) = (generate_fixture(), fixture_directory(FORMAT_VERSION));
    fs::create_dir(&directory).unwrap();
    for (path, bytes) in image.0 {
        fs::write(directory.join(path.file_name().unwrap()), bytes).unwrap();
    }
}

pub fn load_fixture(format: u32) -> Image {
    let files = fs::read_dir(fixture_directory(format)).unwrap().map(|file| {
        let file = file.unwrap();
        (PathBuf::from(DIR).join(file.file_name()), fs::read(file.path()).unwrap())
    });
    Image(files.collect())
}

/// Returns a simulation with the fixture's files, and its clock at the time when they were written.
pub fn boot_fixture(image: &Image) -> Sim {
    let sim = image.boot();
    sim.skip(8 * DAY);
    sim
}

/// Returns the format and a simulation for each stored fixture, and one for a newly generated one.
fn boot_all_fixtures() -> impl Iterator<Item = (u32, Sim)> {
    let stored = STORED_FORMATS.map(|format| (format, load_fixture(format)));
    let images = stored.into_iter().chain([(FORMAT_VERSION, generate_fixture())]);
    images.map(|(format, image)| (format, boot_fixture(&image)))
}

/// Asserts that the queue holds exactly the `expected` envelopes, statuses and last errors.
#[track_caller]
fn assert_queue(
    engine: &Engine,
    kind: QueueKind,
    name: &str,
    expected: &[(Envelope, Status, Option<&str>)],
) {
    let view = engine.snapshot().unwrap();
    let found = view.pending(kind, name, None).map(|pending| pending.unwrap());
    let found = found.map(|entry| (entry.message, entry.status, entry.last_error));
    let expected = expected.iter().map(|(envelope, status, error)| {
        (envelope.clone().sent_at(now()), *status, error.map(str::to_owned))
    });
    assert_eq!(Vec::from_iter(found), Vec::from_iter(expected));
}

fn check_half(engine: &Engine, half: &str) -> Result<()> {
    let [inbox, destination, topic] = &queue_names(half);
    let view = engine.snapshot()?;
    let rows: Vec<_> = view.range(Table::<str, u64>::new(half), ..)?.collect::<Result<_>>()?;
    assert_eq!(rows, [("kept".to_owned(), 42)]);

    let head = view.find_pending(QueueKind::Inbox, inbox, &make_id("head"))?.unwrap();
    // A fixture from before flows has them on no message.
    let as_written =
        if head.message.fairness_key().is_some() { with_flow } else { std::convert::identity };
    let received = [
        (make_envelope("deferred"), Status::Deferred, None),
        (as_written(make_full_envelope()), Status::Scheduled, None),
        (make_envelope("failed"), Status::Retrying, Some("not yet")),
        (as_written(make_ordered_envelope("head")), Status::Ready, None),
        (as_written(make_ordered_envelope("next")), Status::Ready, None),
    ];
    assert_queue(engine, QueueKind::Inbox, inbox, &received);
    let sent = [
        (make_envelope("failed"), Status::Retrying, Some("no route")),
        (make_envelope("retiring"), Status::Retiring, Some("on_retired failed: not now")),
        (make_envelope("sourced"), Status::Ready, None),
    ];
    assert_queue(engine, QueueKind::Outbox, destination, &sent);
    assert_queue(
        engine,
        QueueKind::Topic,
        topic,
        &[(make_envelope("buffered"), Status::Ready, None)],
    );

    let dead =
        view.dead_letters(Filter::all().queue(inbox)).map(|dead_letter| dead_letter.unwrap());
    let dead = Vec::from_iter(dead.map(|dead_letter| (dead_letter.message, dead_letter.reason)));
    assert_eq!(
        dead,
        [(make_envelope("refused").sent_at(now()), DeadReason::Rejected(make_rejection()))]
    );

    let subscriptions = view.subscriptions(Some(half))?.into_iter();
    let mut subscriptions =
        Vec::from_iter(subscriptions.map(|entry| (entry.subscriber, entry.group)));
    subscriptions.sort();
    assert_eq!(
        subscriptions,
        [(destination.clone(), Some("workers".into())), (inbox.clone(), None)]
    );

    let paused =
        engine.queues()?.into_iter().filter(|queue| queue.is_paused).map(|queue| queue.name);
    assert_eq!(Vec::from_iter(paused.filter(|name| name.starts_with(half))), [&**destination]);

    let accept_again = |name| engine.transact(|tx| tx.accept(inbox, &make_id(name), now()));
    assert_eq!(accept_again("handled")?, Answer::Duplicate);
    assert_eq!(accept_again("refused")?, Answer::DeadLettered(make_rejection()));
    Ok(())
}

/// Checks that the store in `directory` holds exactly what the fixture of format 1 does.
pub fn check_fixture(sim: &Sim, directory: &str) {
    check_fixture_of(1, sim, directory);
}

fn check_fixture_of(format: u32, sim: &Sim, directory: &str) {
    let found = sim.builder(directory).verify().unwrap();
    let pending_count = if format == 1 { 18 } else { 18 + format_2_records::PENDING_COUNT };
    assert_eq!((found.rows, found.pending, found.dead), (2, pending_count, 2));

    let engine = sim.builder(directory).open_passive().unwrap();
    assert_eq!(engine.stats().floor, Some(FLOOR));
    for half in HALVES {
        check_half(&engine, half).unwrap();
    }
}

#[test]
fn store_of_each_format_is_read_completely() {
    for (format, sim) in boot_all_fixtures() {
        let found = sim.builder(DIR).verify().unwrap();
        assert_eq!(found.remembered_ids, if format == 1 { 7 } else { 11 });
        assert!(found.replayed > 0);
        check_fixture_of(format, &sim, DIR);
    }
}

#[test]
fn pending_work_in_a_store_of_each_format_completes() {
    for (format, sim) in boot_all_fixtures() {
        finish_work(format, &sim);
    }
}

fn finish_work(format: u32, sim: &Sim) {
    let outcomes = Table::<str, String>::new("outcomes");
    let mut builder = sim.builder(DIR).source(|_, _| Ok(Some(make_envelope("sourced"))));
    builder = builder.on_retired(move |retirement, tx| {
        let key = format!("{} {}", retirement.message.receiver, retirement.message.id());
        Ok(tx.put(outcomes, &key, &format!("{:?}", retirement.outcome))?)
    });
    for [inbox, destination, _] in HALVES.map(queue_names) {
        builder = builder.inbox(Inbox::new(inbox).on_any(|_, _| Ok(())));
        builder = builder.destination(destination, Blocking::new(|_| Ok(Answer::Accepted)));
    }
    if format > 1 {
        builder = format_2_records::declare_migration(builder, || panic!("it has run already"));
        builder = HALVES.into_iter().fold(builder, format_2_records::add_handlers);
    }
    let engine = builder.open().unwrap();
    for [_, destination, _] in HALVES.map(queue_names) {
        engine.resume(&destination).unwrap();
    }
    sim.advance(DAY + Duration::from_secs(1));

    // The remaining messages are deferred or are schedules, and the new dead letters had no subscriber.
    let (stats, pending_count) = (engine.stats(), if format == 1 { 2 } else { 4 });
    assert_eq!(
        (stats.inbox_pending, stats.pending(), stats.dead),
        (pending_count, pending_count, 4)
    );
    for half in HALVES.into_iter().filter(|_| format > 1) {
        format_2_records::check_handled(&engine, half).unwrap();
    }
    let view = engine.snapshot().unwrap();
    for [_, destination, _] in HALVES.map(queue_names) {
        let outcome = view.get(outcomes, &format!("{destination} retiring")).unwrap().unwrap();
        assert!(outcome.contains("receipt"), "{outcome}");
    }
}

//! A killed store whose journal has every kind of record, and the checks to run on a corrupt copy.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{
    Answer, Blocking, Builder, ByteTable, Engine, Envelope, Error, Filter, Inbox, MessageId,
    Reject, Replay, Report, Result, SinkAnswer, Table, Transaction,
};

use crate::DIR;
use crate::journal::{Change, Header, Segments};

const LEDGER: ByteTable = Table::new("ledger");
const HOUR: Duration = Duration::from_secs(3600);
/// The first segment of a message's id selects how it is handled.
const SCENARIOS: [&str; 7] =
    ["done", "failed", "rejected", "deferred", "sunk", "unhooked", "large"];

/// The rows of the one table that no handler writes to.
pub type Ledger = Vec<(Vec<u8>, Vec<u8>)>;

/// The path and the contents of each file of a store.
pub type Files = Vec<(PathBuf, Vec<u8>)>;

/// Built once per process.
pub static SAMPLE: LazyLock<Sample> = LazyLock::new(|| Sample::build().expect("a valid store"));

pub struct Sample {
    pub segments: Segments,
    pub groups: Vec<(Header, Vec<Change>)>,
    /// The last sequence number in the index.
    pub checkpointed: u64,
    index: (PathBuf, Vec<u8>),
    /// The ledger after each commit that changed it.
    ledgers: BTreeMap<u64, Ledger>,
}

impl Sample {
    fn build() -> Result<Self> {
        let sim = Sim::new(0);
        let engine = make_builder(&sim).open()?;
        let (mut ledgers, mut checkpointed) = (BTreeMap::new(), 0);
        for round in 0..4u8 {
            // Not awaited, so that it shares a group with the next commit.
            drop(engine.submit(|tx| stage_messages(tx, round))?);
            engine.transact(|tx| {
                tx.remove(LEDGER, &[round / 2])?;
                tx.put(LEDGER, &[round + 1], &vec![round; 1 << (5 * round)])
            })?;
            ledgers.insert(engine.stats().commits, read_ledger(&engine)?);
            if round == 0 {
                engine.checkpoint()?;
                checkpointed = engine.stats().commits;
            }
            if round < 3 {
                sim.advance(Duration::from_millis(300));
            }
        }
        sim.kill();

        let mut files = read_files(&sim).into_iter();
        let index = files.next().expect("the index, which sorts first");
        let segments = Segments(files.collect());
        Ok(Self { groups: segments.parse_groups(), segments, checkpointed, index, ledgers })
    }

    /// Returns the header of the last group.
    pub fn last(&self) -> Header {
        self.groups.last().expect("a group").0
    }

    /// Returns the ledger as of commit `seqno`.
    pub fn ledger_at(&self, seqno: u64) -> Option<&Ledger> {
        self.ledgers.range(..=seqno).next_back().map(|(_, ledger)| ledger)
    }

    /// Returns a simulation with the sample's index, and `segments` as its journal.
    pub fn with_journal(&self, segments: &Segments) -> Sim {
        let sim = Sim::new(0);
        for (path, bytes) in segments.0.iter().chain([&self.index]) {
            sim.disk().write(path, bytes);
        }
        sim
    }
}

/// Returns the files and the ledger of a closed store whose index has every kind of row, in several
/// shards, runs and blocks.
pub fn build_closed_store() -> Result<(Files, Ledger)> {
    let sim = SAMPLE.with_journal(&SAMPLE.segments);
    let engine = make_builder(&sim).checkpoint_bytes(16 << 10).open()?;
    for step in [1, 7, 31] {
        engine.transact(|tx| {
            for row in (0..=u8::MAX).step_by(step) {
                tx.put(LEDGER, &[row, row], &vec![row; if row % 64 == 0 { 500 } else { 20 }])?;
            }
            tx.remove(LEDGER, &[step as u8 + 1; 2])
        })?;
        engine.checkpoint()?;
    }
    let ledger = read_ledger(&engine)?;
    engine.close().map(|()| (read_files(&sim), ledger))
}

/// Scans the ledger from both ends, and then reads those of `expected`'s keys that it has.
pub fn look_up_ledger(engine: &Engine, expected: &Ledger) -> Result<Ledger> {
    let view = engine.snapshot()?;
    let _ = (read_ledger(engine), view.range(LEDGER, ..)?.rev().count());
    let look_up = |key: &Vec<u8>| Ok(view.get(LEDGER, key)?.map(|value| (key.clone(), value)));
    expected.iter().filter_map(|(key, _)| look_up(key).transpose()).collect()
}

fn get_scenario(message: &Envelope) -> &str {
    message.id().as_str().split('/').next().unwrap_or_default()
}

fn make_builder(sim: &Sim) -> Builder {
    let inbox = Inbox::new("in")
        .sink_match(
            |message| get_scenario(message) == "sunk",
            |_, _| Ok(SinkAnswer::DeadLettered(Reject::new("sunk").with_code(7))),
        )
        .on_any(|message, context| match get_scenario(message) {
            "failed" | "large" => Err("failed".into()),
            "rejected" => Err(Reject::new("rejected").into()),
            "deferred" => {
                context.defer();
                Ok(())
            }
            _ => Ok(()),
        });
    let transport = Blocking::new(|message| match get_scenario(message) {
        "failed" | "large" => Ok(Report::failure("failed")),
        "rejected" => Err(Reject::new("rejected").into()),
        _ => Ok(Report::from(Answer::Accepted).with_reply("reply")),
    });
    // Small segments, so that the journal spans several.
    let builder = sim.builder(DIR).checkpoint_bytes(256 << 10).max_dead_letters(8);
    builder.inbox(inbox).destination("out", transport).on_retired(|retirement, _| {
        if get_scenario(&retirement.message) == "unhooked" {
            Err("unhooked".into())
        } else {
            Ok(())
        }
    })
}

fn stage_messages(tx: &mut Transaction, round: u8) -> Result<()> {
    let now = tx.now();
    for scenario in SCENARIOS {
        let id = MessageId::new(scenario)?.child(round.to_string())?;
        let plain = Envelope::new(id, vec![round; if scenario == "large" { 3000 } else { 3 }]);
        let envelope = match round % 4 {
            0 => plain.with_subject("subject").with_header("name", "value"),
            1 => plain.with_ordering_key("fifo").with_expires_at(now + HOUR),
            2 => plain.with_ordering_key("fifo").with_deliver_at(now + HOUR),
            _ => plain,
        };
        tx.send("out", &envelope)?;
        tx.deliver("in", envelope.sent_at(now))?;
    }
    let event = Envelope::new(MessageId::new(round.to_string())?, "news");
    tx.subscribe("heard", "in")?;
    tx.subscribe_in_group("heard", "group", "out")?;
    tx.publish("heard", &event)?;
    tx.publish_acknowledged("unheard", &event, HOUR).map(drop)
}

fn read_files(sim: &Sim) -> Files {
    let with_bytes = |path| sim.disk().read(&path).map(|bytes| (path, bytes));
    sim.disk()
        .files()
        .into_iter()
        .filter(|path| !path.ends_with("reserve"))
        .filter_map(with_bytes)
        .collect()
}

fn read_ledger(engine: &Engine) -> Result<Ledger> {
    engine.snapshot()?.range(LEDGER, ..)?.collect()
}

/// Returns the sequence number and the ledger that recovery finds, or `None` if opening fails.
///
/// Opening may fail only for corruption, and must modify no file if the journal is corrupt. A
/// second recovery after a power loss must find the same state.
pub fn recover(sim: &Sim) -> Option<(u64, Ledger)> {
    let open = || {
        let engine = make_builder(sim).open_passive()?;
        let found = (engine.stats().commits, read_ledger(&engine)?);
        sim.crash();
        Ok(found)
    };
    match open() {
        Ok(found) => {
            assert_eq!(open().expect("a second recovery"), found);
            Some(found)
        }
        Err(Error::Corrupt { .. } | Error::NewerFormat { .. }) => {
            assert_eq!(sim.disk().operations(), 0, "a failed open modified the store");
            None
        }
        Err(Error::Malformed(_)) => None,
        Err(error) => panic!("expected a corruption error, found: {error}"),
    }
}

/// Reads and processes everything in a store. Any call may fail, but none may panic or hang.
pub fn exercise(sim: &Sim) {
    let _ = make_builder(sim).verify();
    let Ok(engine) = make_builder(sim).open() else { return };
    let _ = read_everything(&engine);
    for round in [1, 5] {
        let _ = engine.transact(|tx| stage_messages(tx, round));
    }
    let _ = engine.transact(|tx| tx.subscribe("unheard", "in"));
    let _ = engine.replay_all(Filter::all(), Replay::AsSent);
    for delay in [Duration::ZERO, 2 * HOUR, 200 * HOUR] {
        sim.skip(delay);
        sim.run_until_idle();
    }
    let _ = engine.close();
}

fn read_everything(engine: &Engine) -> Result<()> {
    let view = engine.snapshot()?;
    let _ = (view.tables(), view.subscriptions(None), view.dead_letters(Filter::all()).count());
    for queue in engine.queues()? {
        view.pending(queue.kind, &queue.name, None).for_each(drop);
    }
    Ok(())
}

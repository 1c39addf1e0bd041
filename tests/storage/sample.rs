//! A closed store with several pages of each kind of data, for tests to corrupt.

use std::sync::LazyLock;

use onceward::testing::Sim;
use onceward::{
    Answer, Builder, DeadLetter, Destination, Engine, Envelope, Filter, Inbox, Pending, QueueKind,
    Reject, Result, Subscription, Timestamp, Transaction,
};

use crate::image::Image;
use crate::support::{DIR, make_id, stage_row, try_read_rows};

pub const INBOX: &str = "orders";
pub const DESTINATION: &str = "mail";
pub const MESSAGE_COUNT: u64 = 60;

pub static SAMPLE: LazyLock<Sample> = LazyLock::new(Sample::build);

pub struct Sample {
    pub image: Image,
    pub contents: Contents,
    pub sent_at: Timestamp,
}

#[derive(Debug, PartialEq)]
pub struct Contents {
    pub rows: Vec<u64>,
    pub pending: Vec<Pending>,
    pub dead: Vec<DeadLetter>,
    pub subscriptions: Vec<Subscription>,
}

pub fn with_queues(builder: Builder) -> Builder {
    let builder = builder.checkpoint_bytes(64 << 10).inbox(Inbox::new(INBOX).pull());
    builder.destination_with(Destination::new(DESTINATION))
}

/// Messages cycle through three ordering keys, and every twentieth is stored out of line.
fn make_message(number: u64) -> Envelope {
    let size = if number % 20 == 19 { 3000 } else { 100 };
    Envelope::new(make_id(format!("message-{number:03}")), vec![number as u8; size])
        .with_ordering_key(format!("key-{}", number % 3))
}

fn stage_row_and_messages(tx: &mut Transaction, number: u64, sent_at: Timestamp) -> Result<()> {
    stage_row(tx, number, 300)?;
    tx.send(DESTINATION, make_message(number))?;
    tx.deliver(INBOX, make_message(number).sent_at(sent_at)).map(drop)
}

impl Sample {
    fn build() -> Self {
        let sim = Sim::new(1);
        let engine = with_queues(sim.builder(DIR)).open().unwrap();
        let sent_at = engine.now();
        // In two checkpoints, so that the index has free pages.
        for half in [0..MESSAGE_COUNT / 2, MESSAGE_COUNT / 2..MESSAGE_COUNT] {
            engine
                .transact(|tx| {
                    half.clone().try_for_each(|number| stage_row_and_messages(tx, number, sent_at))
                })
                .unwrap();
            engine.checkpoint().unwrap();
        }
        let puller = engine.puller(INBOX).unwrap();
        let leases = [(); 2].map(|()| puller.receive().unwrap());
        let settle = |tx: &mut Transaction| {
            tx.abandon(&leases[0], "try again")?;
            tx.reject(&leases[1], Reject::new("never"))?;
            tx.subscribe("news", INBOX)
        };
        engine.transact(settle).unwrap();
        let contents = Contents::read(&engine).unwrap();
        engine.close().unwrap();
        Self { image: Image::capture(&sim), contents, sent_at }
    }

    /// Returns the inbox's answer when each id is offered again.
    pub fn accept_all_ids(&self, engine: &Engine) -> Result<Vec<Answer>> {
        engine.transact(|tx| {
            (0..MESSAGE_COUNT)
                .map(|number| tx.accept(INBOX, make_message(number).id(), self.sent_at))
                .collect()
        })
    }
}

impl Contents {
    pub fn read(engine: &Engine) -> Result<Self> {
        let view = engine.snapshot()?;
        let received = view.pending(QueueKind::Inbox, INBOX, None);
        let sent = view.pending(QueueKind::Outbox, DESTINATION, None);
        Ok(Self {
            rows: try_read_rows(engine)?,
            pending: received.chain(sent).collect::<Result<_>>()?,
            dead: view.dead_letters(Filter::all()).collect::<Result<_>>()?,
            subscriptions: view.subscriptions(None)?,
        })
    }
}

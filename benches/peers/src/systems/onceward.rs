//! onceward, through its public interface and with its default options.

use core::fmt::NumBuffer;
use std::path::Path;

use anyhow::{Result, ensure};
use onceward::{
    Answer, Builder, Destination, Engine, Envelope, MessageId, QueueKind, Raw, Table, Ticket,
    Transaction,
};

use crate::mode::Mode;
use crate::system::{Contents, Counters, System};
use crate::workload::{self, Id, Relay, Value};

const VALUES: Table<u32, Value, Raw> = Table::new("values");
const INBOX: &str = "in";
/// This destination has no transport, so its sends stay pending until they are withdrawn.
const OUTBOX: &str = "out";

#[derive(Clone)]
pub struct Onceward(Engine);

impl Onceward {
    /// Like [`System::create`], with the options of `builder`.
    pub fn open(builder: Builder) -> Result<Self> {
        let engine = builder.destination_with(Destination::new(OUTBOX)).open()?;
        for id in workload::preloaded_ids() {
            let id = message_id(&id)?;
            drop(engine.submit(|tx| tx.accept(INBOX, &id, tx.now()))?);
        }
        engine.transact(|tx| {
            workload::preloaded_values()
                .try_for_each(|(key, value)| tx.put(VALUES, &key, &value))?;
            workload::preloaded_sends().try_for_each(|(send, _)| stage_send(tx, send))
        })?;
        engine.checkpoint()?;
        Ok(Self(engine))
    }

    /// Like [`System::relay`], but awaits the sync.
    pub async fn relay_async(&self, relay: &Relay) -> Result<()> {
        let id = message_id(&relay.id)?;
        ensure_applied(self.0.transact_async(|tx| stage_relay(tx, &id, relay)).await?)
    }
}

fn message_id(id: &Id) -> Result<MessageId> {
    Ok(MessageId::new(str::from_utf8(id)?)?)
}

fn send_id(send: u64) -> onceward::Result<MessageId> {
    MessageId::new(send.format_into(&mut NumBuffer::new()))
}

fn stage_send(tx: &mut Transaction, send: u64) -> onceward::Result<()> {
    tx.send(OUTBOX, Envelope::new(send_id(send)?, workload::get_payload(send)))
}

/// Stages `relay`. Returns `true` if `id` was new and both the value and the older send existed.
fn stage_relay(tx: &mut Transaction, id: &MessageId, relay: &Relay) -> onceward::Result<bool> {
    let is_new = tx.accept(INBOX, id, tx.now())? == Answer::Accepted;
    let Some(value) = tx.get(VALUES, &relay.key)? else {
        return Ok(false);
    };
    tx.put(VALUES, &relay.key, &workload::increment_counter(value))?;
    stage_send(tx, relay.send)?;
    Ok(tx.withdraw(OUTBOX, &send_id(relay.older_send)?)? && is_new)
}

fn ensure_applied(is_applied: bool) -> Result<()> {
    ensure!(is_applied, "an id was repeated, or a value or a send is missing");
    Ok(())
}

impl System for Onceward {
    type Ticket = Ticket<bool>;

    fn create(dir: &Path, _: Mode) -> Result<Self> {
        Self::open(Engine::builder(dir))
    }

    fn submit(&self, relay: &Relay) -> Result<Self::Ticket> {
        let id = message_id(&relay.id)?;
        Ok(self.0.submit(|tx| stage_relay(tx, &id, relay))?)
    }

    fn wait(&self, ticket: Self::Ticket) -> Result<()> {
        ensure_applied(ticket.wait()?)
    }

    fn relay(&self, relay: &Relay) -> Result<()> {
        let id = message_id(&relay.id)?;
        ensure_applied(self.0.transact(|tx| stage_relay(tx, &id, relay))?)
    }

    fn drain(&self) -> Result<()> {
        Ok(self.0.checkpoint()?)
    }

    fn read_counters(&self) -> Option<Counters> {
        let stats = self.0.stats();
        Some(Counters {
            syncs: stats.syncs,
            checkpoints: stats.checkpoints,
            compactions: stats.merges,
        })
    }

    fn close(self) -> Result<()> {
        Ok(self.0.close()?)
    }

    fn read_contents(dir: &Path, ids: &[Id]) -> Result<Contents> {
        let engine = Engine::builder(dir).open_passive()?;
        let view = engine.snapshot()?;
        let mut counter_sum = 0;
        for row in view.range(VALUES, ..)? {
            counter_sum += workload::read_counter(&row?.1);
        }
        let sends = view.pending(QueueKind::Outbox, OUTBOX, None);
        let sends =
            sends.map(|send| Ok(send?.message.id().as_str().parse()?)).collect::<Result<_>>()?;
        let ids: Vec<_> = ids.iter().map(message_id).collect::<Result<_>>()?;
        let is_known =
            |id| engine.submit(|tx| Ok(tx.accept(INBOX, id, tx.now())? == Answer::Duplicate));
        let tickets: Vec<_> = ids.iter().map(is_known).collect::<Result<_, _>>()?;
        let known = tickets.into_iter().map(Ticket::wait).collect::<Result<_, _>>()?;
        Ok(Contents::Store { known, counter_sum, sends })
    }
}

//! The application, and what the outside world has seen of it.

use std::collections::BTreeMap;

use onceward::{Engine, Envelope, Inbox, MessageId, Result, Table, View};

pub const INBOX: &str = "orders";
pub const DESTINATION: &str = "warehouse";
/// Each commit of a caller takes the next serial number, and stores its process under it.
pub const SERIALS: Table<u64, u64> = Table::new("serials");
pub const LAST_SERIAL: Table<str, u64> = Table::new("last_serial");
/// The processes whose handler has committed each order.
const HANDLERS: Table<str, Vec<u64>> = Table::new("handlers");

/// Returns an inbox whose sends differ between processes, so that a second run is visible.
pub fn make_inbox(process_id: u64) -> Inbox {
    Inbox::new(INBOX).on_any(move |message, context| {
        context.update(HANDLERS, message.id().as_str(), |it| it.push(process_id))?;
        context.send(DESTINATION, Envelope::new(message.id().clone(), process_id.to_string()))?;
        Ok(())
    })
}

pub fn make_order_id(number: u64) -> MessageId {
    MessageId::new(format!("order-{number}")).unwrap()
}

#[derive(Default)]
pub struct Model {
    /// The process and the epoch of each acknowledged serial number.
    serials: BTreeMap<u64, (u64, u64)>,
    /// Every order before this one has been acknowledged.
    pub next_order: u64,
    /// The first content that left under each id.
    sends: BTreeMap<String, String>,
    pub violations: Vec<String>,
}

impl Model {
    pub fn record_serial(&mut self, serial: u64, process_id: u64, epoch: u64) {
        if let Some((_, other)) = self.serials.insert(serial, (process_id, epoch)) {
            self.violations
                .push(format!("epochs {other} and {epoch} acknowledged serial {serial}"));
        }
    }

    pub fn record_send(&mut self, envelope: &Envelope) {
        let (id, content) = (envelope.id().as_str(), String::from_utf8_lossy(envelope.payload()));
        if *self.sends.entry(id.to_owned()).or_insert_with(|| content.to_string()) != content {
            self.violations.push(format!("{id} left with two contents"));
        }
    }

    /// Checks that the primary of `epoch` has what earlier epochs have acknowledged so far.
    pub fn check_serials(&mut self, view: &View, epoch: u64) -> Result<()> {
        let stored: BTreeMap<_, _> = view.range(SERIALS, ..)?.collect::<Result<_>>()?;
        for (serial, (process_id, _)) in self.serials.iter().filter(|(_, it)| it.1 < epoch) {
            if stored.get(serial) != Some(process_id) {
                self.violations
                    .push(format!("epoch {epoch} has lost acknowledged serial {serial}"));
            }
        }
        Ok(())
    }

    /// Checks an engine that has finished all its work.
    pub fn check_final_state(&mut self, engine: &Engine) -> Result<()> {
        let view = engine.snapshot()?;
        self.check_serials(&view, u64::MAX)?;
        let mut expected_sends = BTreeMap::new();
        for row in view.range(HANDLERS, ..)? {
            match row? {
                (id, process_ids) if process_ids.len() == 1 => {
                    expected_sends.insert(id, process_ids[0].to_string());
                }
                (id, _) => self.violations.push(format!("the effect of {id} committed twice")),
            }
        }
        let ids = (0..self.next_order).map(make_order_id);
        let lost = ids.filter(|id| !expected_sends.contains_key(id.as_str()));
        self.violations.extend(lost.map(|id| format!("acknowledged {id} was never handled")));
        if expected_sends != self.sends {
            self.violations.push("the sends that left are not those that committed".to_owned());
        }
        Ok(())
    }

    pub fn count_acknowledgements(&self) -> u64 {
        self.serials.len() as u64 + self.next_order
    }
}

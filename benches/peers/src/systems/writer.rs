//! A writer thread that commits all queued relays as one batch, with one sync.

use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Result, anyhow};
use parking_lot::{Condvar, Mutex};

use crate::workload::Relay;

/// The result of a batch. Its relays share it, so one call wakes exactly their clients.
#[derive(Clone, Default)]
pub struct Ticket(Arc<OnceLock<Result<()>>>);

impl Ticket {
    pub fn wait(self) -> Result<()> {
        self.0.wait().as_ref().copied().map_err(|error| anyhow!("{error:#}"))
    }
}

/// When the writer starts the next batch.
#[derive(Clone, Copy, PartialEq)]
pub enum BatchPolicy {
    /// As soon as a relay is queued.
    Immediate,
    /// After the previous batch's clients have submitted again. Otherwise the clients form two
    /// alternating groups, which halves the relays per sync.
    WaitForClients,
}

pub struct Writer {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    relays: Vec<Relay>,
    ticket: Ticket,
    is_closed: bool,
}

impl Writer {
    pub fn spawn(
        policy: BatchPolicy,
        commit: impl Fn(&[Relay]) -> Result<()> + Send + 'static,
    ) -> Self {
        let shared = Arc::<Shared>::default();
        let thread = thread::spawn({
            let shared = Arc::clone(&shared);
            move || {
                let mut batch = Vec::new();
                while let Some(ticket) = shared.next_batch(&mut batch) {
                    let started = Instant::now();
                    // A panic must also complete the ticket, or the batch's clients would block
                    // forever.
                    let outcome = panic::catch_unwind(AssertUnwindSafe(|| commit(&batch)));
                    let in_flight = batch.len() + shared.queued_count();
                    ticket.0.get_or_init(|| outcome.map_err(|_| anyhow!("the commit panicked"))?);
                    // A wait longer than one commit would cost more than it saves.
                    let deadline = Instant::now() + started.elapsed();
                    while policy == BatchPolicy::WaitForClients
                        && shared.queued_count() < in_flight
                        && Instant::now() < deadline
                    {
                        thread::yield_now();
                    }
                }
            }
        });
        Self { shared, thread: Some(thread) }
    }

    pub fn submit(&self, relay: &Relay) -> Ticket {
        let mut queue = self.shared.queue.lock();
        queue.relays.push(*relay);
        self.shared.changed.notify_one();
        queue.ticket.clone()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.shared.queue.lock().is_closed = true;
        self.shared.changed.notify_one();
        if let Some(thread) = self.thread.take() {
            thread.join().expect("the writer catches panics");
        }
    }
}

impl Shared {
    fn queued_count(&self) -> usize {
        self.queue.lock().relays.len()
    }

    /// Replaces `batch` with the queued relays. Returns `None` once closed and empty.
    fn next_batch(&self, batch: &mut Vec<Relay>) -> Option<Ticket> {
        let mut queue = self.queue.lock();
        self.changed.wait_while(&mut queue, |queue| queue.relays.is_empty() && !queue.is_closed);
        batch.clear();
        mem::swap(batch, &mut queue.relays);
        (!batch.is_empty()).then(|| mem::take(&mut queue.ticket))
    }
}

//! Implements [`System`] for any store that can commit a batch, in its fastest configuration for
//! the mode.

use std::path::Path;
use std::slice;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::writer::{BatchPolicy, Ticket, Writer};
use crate::mode::Mode;
use crate::system::{Contents, System};
use crate::workload::{Id, Relay};

/// Each store's cache size, which is enough for all of its data.
pub const CACHE_BYTES: usize = 1 << 30;

pub trait Peer: Sized + Send + Sync + 'static {
    /// Whether a commit writes whole pages, and so costs far more than waking its clients.
    const COMMITS_PAGES: bool = false;

    /// See [`System::create`].
    fn create(dir: &Path) -> Result<Self>;

    /// Applies the relays in order, atomically, and syncs. Calls never overlap.
    fn commit(&self, relays: &[Relay]) -> Result<()>;

    /// See [`System::drain`].
    fn drain(&self) -> Result<()> {
        Ok(())
    }

    fn close(self) -> Result<()> {
        Ok(())
    }

    /// See [`System::read_contents`].
    fn read_contents(dir: &Path, ids: &[Id]) -> Result<Contents>;
}

pub struct PeerAdapter<P> {
    peer: Arc<P>,
    writer: Option<Writer>,
}

impl<P: Peer> System for PeerAdapter<P> {
    /// `None` if the relay was committed directly.
    type Ticket = Option<Ticket>;

    fn create(dir: &Path, mode: Mode) -> Result<Self> {
        let peer = Arc::new(P::create(dir)?);
        peer.drain()?;
        // One client has nothing to batch, and a writer thread would add two wake-ups. With more
        // clients, the writer thread measured faster for every peer, even those with their own
        // group commit.
        let writer = (mode != Mode::Threads1).then(|| {
            let policy = match mode {
                // Arrivals are independent of results, so waiting would not enlarge the batch.
                Mode::Paced => BatchPolicy::Immediate,
                Mode::Threads8 => BatchPolicy::WaitForClients,
                _ if P::COMMITS_PAGES => BatchPolicy::WaitForClients,
                // A cheap commit is faster if it overlaps with waking this many clients.
                _ => BatchPolicy::Immediate,
            };
            let peer = Arc::clone(&peer);
            Writer::spawn(policy, move |relays| peer.commit(relays))
        });
        Ok(Self { peer, writer })
    }

    fn submit(&self, relay: &Relay) -> Result<Self::Ticket> {
        match &self.writer {
            Some(writer) => Ok(Some(writer.submit(relay))),
            None => self.peer.commit(slice::from_ref(relay)).map(|()| None),
        }
    }

    fn wait(&self, ticket: Self::Ticket) -> Result<()> {
        ticket.map_or(Ok(()), Ticket::wait)
    }

    fn drain(&self) -> Result<()> {
        self.peer.drain()
    }

    fn close(self) -> Result<()> {
        drop(self.writer);
        Arc::into_inner(self.peer).context("the writer still holds the store")?.close()
    }

    fn read_contents(dir: &Path, ids: &[Id]) -> Result<Contents> {
        P::read_contents(dir, ids)
    }
}

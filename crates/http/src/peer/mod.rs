//! Batched delivery from one engine's outbox to another engine's inbox.

mod router;
mod transport;
mod wire;

pub use router::PeerRouter;
pub use transport::Peer;

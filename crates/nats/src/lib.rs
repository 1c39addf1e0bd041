#![doc = include_str!("../README.md")]

mod consumer;
mod error;
mod names;
mod partition;
mod publisher;
mod stream;
mod wire;

/// The NATS client that this crate uses.
pub use async_nats;

pub use consumer::Consumer;
pub use error::{Error, Result, code};
pub use partition::{Partition, Partitions};
pub use publisher::Publisher;

/// Compiles the manual's examples as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/nats.md")]
struct Manual;

//! A test kit: engines with no threads, on a simulated disk and a manual clock.
//!
//! ```
//! use std::time::Duration;
//!
//! use onceward::testing::Sim;
//! use onceward::{Blocking, Envelope, MessageId, Report};
//!
//! let sim = Sim::new(7);
//! let failing =  Blocking::new(|_| Ok(Report::failure("no route")));
//! let engine = sim.builder("shop").destination("mail", failing).open()?;
//! let envelope = Envelope::new(MessageId::new("welcome")?, "hello");
//! engine.transact(|tx| tx.send("mail", &envelope))?;
//!
//! sim.advance(Duration::from_secs(6 * 24 * 3600));
//! assert_eq!(engine.stats().dead, 1);
//! # Ok::<(), onceward::Error>(())
//! ```

mod clock;
mod disk;
mod link;
mod sim;
mod sleep;

pub use clock::ManualClock;
pub use disk::{Fault, SimDisk, Stall};
pub use link::{LinkFaults, LossyLink};
pub use sim::{Machine, Sim};

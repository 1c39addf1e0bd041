//! Stored values and keys read back as they were written, or the write fails.

mod codec;
mod indexes;
mod json;
mod key_types;
mod migrations;
mod round_trip;
mod serde_changes;

use onceward::testing::Sim;
use onceward::{Engine, Result};

const STORE: &str = "store";

fn open_engine() -> Result<(Sim, Engine)> {
    let sim = Sim::new(1);
    let engine = sim.builder(STORE).open()?;
    Ok((sim, engine))
}

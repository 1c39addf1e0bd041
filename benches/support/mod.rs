//! Helpers shared by the benchmarks.

use std::ops::Deref;
use std::time::Duration;

use onceward::{Builder, Engine, MessageId};
use tempfile::TempDir;

/// An engine on a new store, which is deleted on drop.
pub struct TempEngine {
    engine: Engine,
    _dir: TempDir,
}

impl TempEngine {
    /// The store is under `target/`, because the system's temporary directory can be in memory.
    pub fn open(configure: impl FnOnce(Builder) -> Builder) -> Self {
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self { engine: configure(Engine::builder(dir.path())).open().unwrap(), _dir: dir }
    }

    /// Waits until the engine is idle, and asserts that no message is pending or dead-lettered.
    pub fn drain(&self) {
        self.wait_idle(Duration::from_mins(5)).unwrap();
        assert_eq!((self.stats().pending(), self.stats().dead), (0, 0));
    }
}

impl Deref for TempEngine {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

pub fn make_id(number: u64) -> MessageId {
    MessageId::new(format!("m-{number}")).unwrap()
}

//! A bucket that a test can edit and take away, and the helpers that all tests share.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::TryStreamExt;
use object_store::memory::InMemory;
use object_store::{ObjectStore, ObjectStoreExt};
use onceward::testing::{Machine, Sim};
use onceward::{Attempt, Builder, Engine, Envelope, MessageId, Result, Table, Transport};
use onceward_replication::{Error, Replication};
use parking_lot::Mutex;
use pollster::block_on;

use crate::hooked_store::{HookedStore, Verdict};

pub const VALUES: Table<u64, u64> = Table::new("values");
pub const SECOND: Duration = Duration::from_secs(1);
pub const HOUR: Duration = Duration::from_hours(1);

#[derive(Clone)]
pub struct TestBucket {
    pub objects: Arc<InMemory>,
    verdict: Arc<Mutex<Verdict>>,
}

impl TestBucket {
    pub fn new() -> Self {
        Self { objects: Arc::default(), verdict: Arc::new(Mutex::new(Verdict::Apply)) }
    }

    /// Returns a second connection to the same objects, whose requests fail separately.
    pub fn connect(&self) -> Self {
        Self { objects: self.objects.clone(), ..Self::new() }
    }

    pub fn set_verdict(&self, verdict: Verdict) {
        *self.verdict.lock() = verdict;
    }

    pub fn make_replication(&self) -> Replication {
        let verdict = self.verdict.clone();
        Replication::with_store(HookedStore::new(&self.objects, move |_| *verdict.lock()))
    }

    pub fn make_builder(&self, machine: &Machine) -> Builder {
        machine.builder("store").replication(self.make_replication())
    }

    pub fn open(&self, machine: &Machine) -> Result<Engine> {
        self.make_builder(machine).open()
    }

    /// Returns the values that a new machine finds.
    pub fn read_values(&self, sim: &Sim) -> Result<Vec<u64>> {
        list_values(&self.connect().open(&sim.add_machine())?)
    }

    pub fn list_keys(&self, prefix: &str) -> Vec<String> {
        let listing = self.objects.list(Some(&prefix.into())).map_ok(|it| it.location.into());
        block_on(listing.try_collect()).unwrap()
    }

    pub fn read(&self, key: &str) -> Vec<u8> {
        block_on(async { self.objects.get(&key.into()).await?.bytes().await }).unwrap().into()
    }

    pub fn write(&self, key: &str, bytes: Vec<u8>) {
        block_on(self.objects.put(&key.into(), bytes.into())).unwrap();
    }

    pub fn delete(&self, key: &str) {
        block_on(self.objects.delete(&key.into())).unwrap();
    }

    /// Returns a bucket with a copy of the objects.
    pub fn fork(&self) -> Self {
        Self { objects: Arc::new(self.objects.fork()), ..Self::new() }
    }
}

pub fn put_value(engine: &Engine, value: u64) -> Result<()> {
    engine.transact(|tx| tx.put(VALUES, &value, &value))
}

pub fn put_values(engine: &Engine, values: impl IntoIterator<Item = u64>) -> Result<()> {
    values.into_iter().try_for_each(|value| put_value(engine, value))
}

pub fn list_values(engine: &Engine) -> Result<Vec<u64>> {
    engine.snapshot()?.range(VALUES, ..)?.map(|row| Ok(row?.1)).collect()
}

pub fn make_envelope(id: &str) -> Envelope {
    Envelope::new(MessageId::new(id).unwrap(), "payload")
}

/// Returns a function that sets a flag, and one that reads it.
pub fn make_flag() -> (impl Fn() + Clone + Send + Sync, impl Fn() -> bool) {
    let flag = Arc::new(AtomicBool::new(false));
    let reader = flag.clone();
    (move || flag.store(true, Ordering::SeqCst), move || reader.load(Ordering::SeqCst))
}

/// Returns the replica's error, and panics for any other result.
#[track_caller]
pub fn expect_error<T: Debug>(result: Result<T>) -> Error {
    let error = result.unwrap_err();
    Error::find(&error).unwrap_or_else(|| panic!("not a replica's error: {error}")).clone()
}

/// A transport that accepts and records every attempt.
#[derive(Clone, Default)]
pub struct Receiver(Arc<Mutex<Vec<Envelope>>>);

impl Receiver {
    pub fn list_envelopes(&self) -> Vec<Envelope> {
        self.0.lock().clone()
    }

    pub fn count_attempts(&self) -> usize {
        self.0.lock().len()
    }
}

impl Transport for Receiver {
    fn send(&self, attempts: Vec<Attempt>) {
        for attempt in attempts {
            self.0.lock().push(attempt.message().message.envelope.clone());
            attempt.report(onceward::Answer::Accepted);
        }
    }
}

//! A check that a workflow survives a replay after every step, and a crash at every commit.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{BoxError, Builder, Engine, Table, Transaction};

use crate::error::{Error, Result};
use crate::inspect::list_runs;
use crate::run::RunStatus;
use crate::setup::Workflows;

const STORE_DIRECTORY: &str = "workflows-under-test";
/// The number of the last call of [`TestStore::transact`] that has committed.
const LAST_CALL: Table<str, u64> = Table::new("onceward-workflow/test");

/// Runs `scenario` once for each write and sync of its [store](CrashTest::open), with a power
/// failure at that one, and finally with none. Returns the number of crashes.
///
/// Each transactional step is a commit of its own, and every commit is followed by a replay. The
/// check fails if `scenario` does, or if it leaves a run suspended. Assert the effects in it.
pub fn check_crashes(
    mut scenario: impl FnMut(&CrashTest) -> Result<(), BoxError>,
) -> Result<u64, BoxError> {
    let mut crash_point = 0;
    loop {
        let test = CrashTest {
            sim: Sim::new(1),
            crash_point,
            has_crashed: Cell::new(false),
            suspension: Cell::new(None),
        };
        let result = scenario(&test);
        // A suspension is the cause of any other failure.
        let result = test.suspension.take().map_or(result, |suspension| Err(suspension.into()));
        result.map_err(|error| format!("with a crash at disk operation {crash_point}: {error}"))?;
        if !test.has_crashed.get() {
            return Ok(crash_point);
        }
        crash_point += 1;
    }
}

/// One pass of [`check_crashes`].
pub struct CrashTest {
    sim: Sim,
    crash_point: u64,
    has_crashed: Cell<bool>,
    suspension: Cell<Option<String>>,
}

impl CrashTest {
    /// The simulation. Its first machine crashes, so open other services on added ones.
    pub fn sim(&self) -> &Sim {
        &self.sim
    }

    /// Opens the store under test. `configure` adds the application's inboxes and destinations, and
    /// is called again after the crash.
    pub fn open<'a>(
        &'a self,
        workflows: Workflows,
        configure: impl Fn(Builder) -> Builder + 'a,
    ) -> Result<TestStore<'a>> {
        let workflows = workflows.max_cached_runs(0).max_steps_per_commit(1);
        let open =
            move || workflows.clone().install(configure(self.sim.builder(STORE_DIRECTORY))).open();
        let engine = open()?;
        self.sim.run_until_idle();
        self.sim.disk().reseed(self.crash_point);
        self.sim.disk().halt_after(self.crash_point);
        Ok(TestStore { test: self, open: Box::new(open), engine, call_count: 0 })
    }
}

/// A store that crashes once, and is reopened at once.
pub struct TestStore<'a> {
    test: &'a CrashTest,
    open: Box<dyn Fn() -> onceward::Result<Engine> + 'a>,
    engine: Engine,
    call_count: u64,
}

impl TestStore<'_> {
    /// The current engine, for reading. The crash replaces it.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Commits `work` exactly once, even if the crash interrupts it.
    pub fn transact<T>(
        &mut self,
        mut work: impl FnMut(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        self.call_count += 1;
        let mut output = None;
        loop {
            let result = self.engine.transact_with(|tx| {
                if tx.get(LAST_CALL, "call")? != Some(self.call_count) {
                    output = Some(work(tx)?);
                    tx.put(LAST_CALL, "call", &self.call_count)?;
                }
                Ok::<_, Error>(())
            });
            if !self.recover()? {
                return result.and_then(|()| Ok(output.ok_or(onceward::Error::Closed)?));
            }
        }
    }

    /// Advances the simulation by `duration`, as [`Sim::advance`] does.
    pub fn advance(&mut self, mut duration: Duration) -> Result<()> {
        let sim = &self.test.sim;
        loop {
            duration = sim.advance_until(duration, || sim.disk().is_halted());
            if !self.recover()? {
                break;
            }
        }
        let view = self.engine.snapshot()?;
        let suspended = list_runs(&view, Some(RunStatus::Suspended), None)?.next().transpose()?;
        self.test.suspension.set(suspended.and_then(|run| {
            Some(format!("run {:?} is suspended: {}", run.id, run.suspension?.message))
        }));
        Ok(())
    }

    /// Returns `true` if the crash point had been reached, and the store has been reopened.
    fn recover(&mut self) -> Result<bool> {
        let sim = &self.test.sim;
        if !sim.disk().is_halted() {
            return Ok(false);
        }
        sim.crash();
        self.test.has_crashed.set(true);
        // The engine has stopped, so closing it only releases its resources.
        let _ = self.engine.close_within(Duration::ZERO);
        self.engine = (self.open)()?;
        Ok(true)
    }
}

impl fmt::Debug for CrashTest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CrashTest").field("crash_point", &self.crash_point).finish_non_exhaustive()
    }
}

impl fmt::Debug for TestStore<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestStore").field("test", self.test).finish_non_exhaustive()
    }
}

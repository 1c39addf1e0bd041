//! Deterministic simulation: runs engines step by step on the caller's thread.

use std::fmt;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::link::SimConnection;
use super::sleep::{Sleep, Sleepers};
use super::{LossyLink, ManualClock, SimDisk};
use crate::engine::{Builder, Engine};
use crate::env::{Driver, Env, Random};
use crate::error::Error;
use crate::message::Timestamp;
use crate::runtime::Spawner;
use crate::services::Services;

/// 2030-01-01T00:00:00Z.
const START: Timestamp = Timestamp::from_micros(1_893_456_000_000_000);

/// A deterministic simulation of machines, in which one seed decides every random choice.
///
/// It starts with one [`Machine`], and dereferences to it. Blocking calls on its engines work as
/// usual. Handlers, sends and timers run only in [`step`](Self::step),
/// [`run_until_idle`](Self::run_until_idle) and [`advance`](Self::advance).
#[derive(Clone)]
pub struct Sim {
    first_machine: Machine,
}

pub(super) struct SimState {
    pub(super) random: Random,
    /// The simulated time since the start.
    pub(super) elapsed: Mutex<Duration>,
    clocks: Mutex<Vec<ManualClock>>,
    /// Each engine with its machine's clock, which identifies the machine.
    engines: Mutex<Vec<(Weak<Services>, ManualClock)>>,
    connections: Mutex<Vec<Weak<SimConnection>>>,
    pub(super) sleepers: Mutex<Sleepers>,
}

/// A disk and a clock, which any number of stores can share.
#[derive(Clone)]
pub struct Machine {
    sim_state: Arc<SimState>,
    disk: SimDisk,
    clock: ManualClock,
}

impl Machine {
    fn new(sim_state: &Arc<SimState>) -> Self {
        let clock = ManualClock::new(START + *sim_state.elapsed.lock());
        sim_state.clocks.lock().push(clock.clone());
        Self { sim_state: sim_state.clone(), disk: SimDisk::new(sim_state.random.next()), clock }
    }

    /// The machine's disk.
    pub fn disk(&self) -> &SimDisk {
        &self.disk
    }

    /// The machine's clock. To advance time, prefer [`Sim::advance`], which fires each timer at its
    /// deadline.
    pub fn clock(&self) -> &ManualClock {
        &self.clock
    }

    /// Simulates a power failure. Unsynced data may be lost, and the machine's engines stop. Open
    /// their stores again to recover them.
    pub fn crash(&self) {
        self.disk.crash();
        self.sim_state.fail_engines_on(&self.clock);
    }

    /// Kills the processes of the machine's engines. Their unsynced writes stay in the page cache.
    pub fn kill(&self) {
        self.disk.kill();
        self.sim_state.fail_engines_on(&self.clock);
    }

    /// Returns a builder for an engine on this machine.
    pub fn builder(&self, dir: impl Into<PathBuf>) -> Builder {
        self.builder_with(dir.into(), Driver::Steps)
    }

    /// Returns a builder for an engine on this machine that has real threads, for tests of blocking
    /// behaviour. The simulation does not step that engine.
    pub fn threaded_builder(&self, dir: impl Into<PathBuf>) -> Builder {
        self.builder_with(dir.into(), Driver::Threads)
    }

    fn builder_with(&self, dir: PathBuf, driver: Driver) -> Builder {
        let random = Arc::new(Random::new(self.sim_state.random.next()));
        let mut builder = Engine::builder(dir);
        builder.env = Some(Env {
            disk: self.disk.mount(),
            clock: Arc::new(self.clock.clone()),
            random,
            driver,
        });
        builder.spawner = Spawner::Pool;
        let (sim_state, clock) = (self.sim_state.clone(), self.clock.clone());
        builder.on_open(move |engine| {
            sim_state.engines.lock().push((Arc::downgrade(&engine.services), clock));
            Ok(())
        })
    }
}

impl SimState {
    fn fail_engines_on(&self, clock: &ManualClock) {
        let stopped: Vec<_> =
            self.engines.lock().extract_if(.., |(_, other)| other.ptr_eq(clock)).collect();
        for services in stopped.iter().filter_map(|(services, _)| services.upgrade()) {
            let cause = std::io::Error::other("the simulated machine went down");
            services.store.journal().fail(Error::io("use", services.store.dir())(cause));
        }
    }

    /// Returns the live engines that the simulation steps.
    fn stepped_engines(&self) -> Vec<Arc<Services>> {
        let mut engines = self.engines.lock();
        engines.retain(|(services, _)| services.strong_count() > 0);
        let live = engines.iter().filter_map(|(services, _)| services.upgrade());
        live.filter(|services| services.env.driver == Driver::Steps).collect()
    }

    fn live_connections(&self) -> Vec<Arc<SimConnection>> {
        let mut connections = self.connections.lock();
        connections.retain(|connection| connection.strong_count() > 0);
        connections.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Sim {
    /// Creates a simulation with one machine, whose clock is at the start of 2030.
    pub fn new(seed: u64) -> Self {
        let sim_state = SimState {
            random: Random::new(seed),
            elapsed: Mutex::default(),
            clocks: Mutex::default(),
            engines: Mutex::default(),
            connections: Mutex::default(),
            sleepers: Mutex::default(),
        };
        Self { first_machine: Machine::new(&Arc::new(sim_state)) }
    }

    /// Adds a machine with its own disk and clock.
    pub fn add_machine(&self) -> Machine {
        Machine::new(&self.sim_state)
    }

    /// Returns a transport to `inbox` that can drop, duplicate and delay messages.
    /// [Connect](LossyLink::connect) it to the inbox's engine.
    pub fn link(&self, inbox: impl Into<String>) -> LossyLink {
        let connection = Arc::new(SimConnection::new(&self.sim_state, inbox.into()));
        self.sim_state.connections.lock().push(Arc::downgrade(&connection));
        LossyLink(connection)
    }

    /// Returns a future that completes after `duration` of simulated time, for async handlers and
    /// transports. Under the test kit they run without an async runtime, so its timers do not work.
    pub fn sleep(&self, duration: Duration) -> impl Future<Output = ()> + Send + use<> {
        Sleep::new(&self.sim_state, duration)
    }

    /// Runs one ready task, chosen by the seed. Returns `false` if none was ready.
    pub fn step(&self) -> bool {
        self.step_with(self.sim_state.random.next() as usize)
    }

    fn step_with(&self, choice: usize) -> bool {
        let (engines, connections) =
            (self.sim_state.stepped_engines(), self.sim_state.live_connections());
        let actor_count = engines.len() + connections.len();
        (0..actor_count).any(|offset| match (choice % actor_count + offset) % actor_count {
            actor if actor < engines.len() => engines[actor].runtime.step(choice / actor_count),
            actor => connections[actor - engines.len()].step(),
        })
    }

    /// Runs ready tasks, oldest first, until none is left. Time does not advance.
    pub fn run_until_idle(&self) {
        while self.step_with(0) {}
    }

    /// Advances time on every machine by `duration`, and runs each task at the time when it is due.
    pub fn advance(&self, duration: Duration) {
        self.advance_until(duration, || false);
    }

    /// As [`advance`](Self::advance), but stops at the first time at which `is_done` returns `true`
    /// and no task is ready. Returns the part of `duration` that is left.
    pub fn advance_until(&self, duration: Duration, mut is_done: impl FnMut() -> bool) -> Duration {
        let mut remaining = duration;
        self.run_until_idle();
        while !remaining.is_zero() && !is_done() {
            let time_to_next_timer = |services: &Arc<Services>| {
                let deadline = services.runtime.timers.next_deadline()?;
                Some(deadline.saturating_sub(services.env.clock.elapsed()))
            };
            let (engines, connections) =
                (self.sim_state.stepped_engines(), self.sim_state.live_connections());
            let timer_delays = engines
                .iter()
                .filter(|services| services.store.check_health().is_ok())
                .filter_map(time_to_next_timer);
            let arrival_delays = connections.iter().filter_map(|link| link.time_to_next_arrival());
            let wake_time = self.sim_state.sleepers.lock().get_next_deadline();
            let sleep_delay = wake_time.map(|it| it.saturating_sub(*self.sim_state.elapsed.lock()));
            let next_event = timer_delays.chain(arrival_delays).chain(sleep_delay).min();
            let interval =
                next_event.unwrap_or(remaining).max(Duration::from_micros(1)).min(remaining);
            self.skip(interval);
            remaining -= interval;
            self.run_until_idle();
        }
        remaining
    }

    /// Advances every clock by `duration` and runs no tasks, as if all machines had been suspended.
    pub fn skip(&self, duration: Duration) {
        let mut elapsed = self.sim_state.elapsed.lock();
        *elapsed = elapsed.saturating_add(duration);
        let wakers = self.sim_state.sleepers.lock().take_due(*elapsed);
        drop(elapsed);
        let clocks = self.sim_state.clocks.lock().clone();
        for clock in clocks {
            clock.advance(duration);
        }
        for waker in wakers {
            waker.wake();
        }
    }
}

impl Deref for Sim {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.first_machine
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim")
            .field("elapsed", &*self.sim_state.elapsed.lock())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machine").field("now", &self.clock.now()).finish_non_exhaustive()
    }
}

//! A machine that opens the store as a standby, serves while it is the primary, fails, and starts again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use object_store::{ObjectStore, PutMode};
use onceward::testing::Sim;
use onceward::{Answer, Attempt, Builder, Durability, Engine, Envelope, Report, Result, Transport};
use onceward_replication::{Error, Replication};

use super::model::*;
use super::{PlantedFault, World};
use crate::hooked_store::{HookedStore, Request, Verdict};

const LEASE: Duration = Duration::from_secs(2);

/// One run of the service on a node.
pub struct Process {
    world: Arc<World>,
    /// `None` for the last process, which runs alone and without faults.
    node: Option<usize>,
    id: u64,
    sim: Sim,
    is_killed: Arc<AtomicBool>,
}

pub fn run_node(world: &Arc<World>, node: usize) {
    let _guard = world.scheduler.enter(node);
    let mut sim = Sim::new(world.generate(..));
    while !world.is_finished() {
        let process = Process::new(world, Some(node), &sim);
        if world.roll(8) {
            sim.disk().halt_after(world.generate(..200));
        }
        let result = process.make_builder().open().and_then(|engine| process.serve(&engine));
        if let Err(error) = result
            && !process.is_expected(&error)
        {
            world.state.lock().model.violations.push(format!("node {node}: {error}"));
        }
        process.kill();
        if world.roll(3) {
            sim = Sim::new(world.generate(..));
            world.state.lock().counts.destroyed_disks += 1;
        }
        world.scheduler.yield_turn(node, world.generate(..100));
    }
}

impl Process {
    pub fn new(world: &Arc<World>, node: Option<usize>, sim: &Sim) -> Arc<Self> {
        let (id, is_killed) = (world.generate(..), Arc::default());
        let process = Self { world: world.clone(), node, id, sim: sim.clone(), is_killed };
        process.synchronize_clock();
        Arc::new(process)
    }

    pub fn make_replication(self: &Arc<Self>) -> Replication {
        let process = self.clone();
        let store = HookedStore::new(&self.world.objects, move |it| process.decide_request(it));
        let replication = Replication::with_store(store)
            .lease(LEASE)
            .timeout(LEASE * 2)
            .cancel_on(self.is_killed.clone());
        if self.node.is_none() {
            return replication;
        }
        let replication = replication.retention(LEASE).snapshot_interval(LEASE);
        let replication = if self.world.roll(8) { replication } else { replication.standby() };
        if self.world.is_low_latency { replication.low_latency(LEASE) } else { replication }
    }

    pub fn make_builder(self: &Arc<Self>) -> Builder {
        self.sim
            .builder("store")
            .checkpoint_bytes(16 << 10)
            .replication(self.make_replication())
            .inbox(make_inbox(self.id))
            .destination(DESTINATION, Warehouse(self.clone()))
    }

    /// A node's clock runs ahead while it sleeps, and the others then catch up.
    fn synchronize_clock(&self) {
        let (clock, mut state) = (self.sim.clock(), self.world.state.lock());
        state.now = state.now.max(clock.now());
        let lag = state.now.since(clock.now());
        drop(state);
        self.sim.skip(lag);
    }

    fn kill(&self) {
        if !self.is_killed.swap(true, Ordering::SeqCst) {
            if self.world.roll(2) { self.sim.crash() } else { self.sim.kill() }
        }
    }

    fn is_dead(&self) -> bool {
        self.is_killed.load(Ordering::SeqCst) || self.sim.disk().is_halted()
    }

    fn is_expected(&self, error: &onceward::Error) -> bool {
        use onceward::Error as Engine;
        match (error, Error::find(error)) {
            (_, Some(error)) => {
                matches!(
                    error,
                    Error::Request { .. } | Error::Cancelled | Error::PrimaryRunning { .. }
                )
            }
            (Engine::NotCommitted(cause) | Engine::OutcomeUnknown(cause), _) => {
                self.is_expected(cause)
            }
            (Engine::Fenced { .. } | Engine::ReplicationUnavailable { .. }, _) => true,
            _ => self.is_dead(),
        }
    }

    /// Lets the other nodes run, sometimes for long enough to take over and to clean up.
    fn pause(&self) {
        let (world, Some(node)) = (&self.world, self.node) else { return };
        let is_long = world.roll(100);
        self.synchronize_clock();
        world.scheduler.yield_turn(node, if is_long { world.generate(..1000) } else { 0 });
        if is_long && world.roll(50) {
            self.sim.skip(Duration::from_hours(1));
        }
        self.synchronize_clock();
        if world.roll(400) || world.is_finished() {
            self.kill();
        }
    }

    fn decide_request(&self, request: Request<'_>) -> Verdict {
        if self.node.is_none() {
            return Verdict::Apply;
        }
        if !self.is_dead() {
            self.pause();
        }
        let world = &self.world;
        if self.is_dead() {
            self.is_killed.store(true, Ordering::SeqCst);
            return Verdict::Fail;
        }
        let late_write = world.state.lock().late_writes.pop_if(|_| self.id.is_multiple_of(2));
        if let Some((path, payload)) = late_write.filter(|_| world.roll(2)) {
            let _ =
                pollster::block_on(world.objects.put_opts(&path, payload, PutMode::Create.into()));
        }
        world.state.lock().counts.deletions += u64::from(matches!(request, Request::Delete));
        match (request, world.generate(..60)) {
            (_, 0) => Verdict::Fail,
            (_, 1) => Verdict::ApplyThenFail,
            // The request outlives its timeout, and reaches the server much later.
            (Request::Put(path, payload), 2) => {
                world.state.lock().late_writes.insert(0, (path.clone(), payload.clone()));
                Verdict::Fail
            }
            (Request::Put(path, payload), _)
                if world.planted_fault == Some(PlantedFault::MissingFence)
                    && path.as_ref().starts_with("log/")
                    && payload.content_length() > 64
                    && pollster::block_on(object_store::ObjectStoreExt::head(
                        &*world.objects,
                        path,
                    ))
                    .is_ok() =>
            {
                Verdict::Discard
            }
            _ => Verdict::Apply,
        }
    }

    fn serve(&self, engine: &Engine) -> Result<()> {
        let (world, epoch) = (&self.world, engine.replication_status().unwrap().epoch);
        world.record_promotion(self.node, epoch);
        world.state.lock().model.check_serials(&engine.snapshot()?, epoch)?;
        for _ in 0..world.generate(1..40) {
            self.sim.skip(Duration::from_millis(world.generate(..300)));
            if world.roll(2) {
                self.take_serial(engine, epoch)
            } else {
                self.deliver_order(engine)
            }
            .or_else(|error| self.check_survivable(engine, error))?;
            for _ in 0..world.generate(..12) {
                self.sim.step();
            }
            self.pause();
        }
        if world.roll(4) {
            return engine.close();
        }
        self.kill();
        Ok(())
    }

    /// Ends the process if `error` has stopped its engine or must not happen.
    fn check_survivable(&self, engine: &Engine, error: onceward::Error) -> Result<()> {
        let health = engine.health();
        let is_fenced = matches!(health, Err(onceward::Error::Fenced { .. }));
        self.world.state.lock().counts.fenced_primaries += u64::from(is_fenced);
        if self.is_expected(&error) { health } else { Err(error) }
    }

    fn take_serial(&self, engine: &Engine, epoch: u64) -> Result<()> {
        let must_survive = !self.world.is_low_latency || self.world.roll(2);
        let serial = engine.transact(|tx| {
            if self.world.is_low_latency && must_survive {
                tx.set_durability(Durability::Replicated);
            }
            let serial = tx.update(LAST_SERIAL, "last", |serial| *serial += 1)?;
            tx.put(SERIALS, &serial, &self.id).map(|()| serial)
        })?;
        if must_survive {
            self.world.state.lock().model.record_serial(serial, self.id, epoch);
        }
        Ok(())
    }

    /// Delivers the next order, or repeats a recent one.
    fn deliver_order(&self, engine: &Engine) -> Result<()> {
        let next_order = self.world.state.lock().model.next_order;
        let number = next_order.saturating_sub(self.world.generate(..6).saturating_sub(2));
        let order = Envelope::new(make_order_id(number), "").sent_at(self.world.started_at);
        let answer = engine.deliver(INBOX, order)?;
        let model = &mut self.world.state.lock().model;
        if number < next_order && answer != Answer::Duplicate {
            model.violations.push(format!("acknowledged order {number} was answered {answer}"));
        }
        model.next_order = model.next_order.max(number + 1);
        Ok(())
    }
}

struct Warehouse(Arc<Process>);

impl Transport for Warehouse {
    fn send(&self, attempts: Vec<Attempt>) {
        let Process { world, node, .. } = &*self.0;
        for attempt in attempts {
            if !self.0.is_dead() {
                world.state.lock().model.record_send(&attempt.message().message.envelope);
            }
            let is_lost = self.0.is_dead() || node.is_some() && world.roll(8);
            attempt.report(if is_lost {
                Report::failure("no answer")
            } else {
                Answer::Accepted.into()
            });
        }
    }
}

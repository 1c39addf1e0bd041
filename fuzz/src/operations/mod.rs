//! Sequences of operations, faults and crashes on a real engine, checked against a model.

mod model;
mod service;
mod step;

use std::time::Duration;

use arbitrary::Arbitrary;
use onceward::testing::{Fault, Sim};
use onceward::{Engine, Error, Result, Ticket, View};

use crate::script::generate_short_list;
use model::History;
use service::{MockReceiver, WINDOW};
use step::{ClientState, Step};

#[derive(Arbitrary, Debug)]
pub enum Operation {
    /// The interruptions run between the closure's first run and its commit.
    Transact(#[arbitrary(with = generate_short_list)] Vec<Step>, CommitMode, Vec<Interruption>),
    Other(Event),
}

#[derive(Arbitrary, Debug)]
pub enum Event {
    WaitForTickets,
    /// Checks a new snapshot, and rechecks the previous one.
    Snapshot,
    /// Runs this many background steps.
    Work(u8),
    AdvanceSeconds(u8),
    Checkpoint,
    /// Halts the machine after this many more disk operations.
    HaltAfter(u8),
    Fail(Failure, u8),
    FillDisk,
    FreeDisk,
    /// For each number, interrupts recovery after that many disk operations.
    Restart(Stop, Vec<u8>),
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommitMode {
    Commit,
    Submit,
    Abort,
}

#[derive(Arbitrary, Debug)]
pub enum Interruption {
    Commit(#[arbitrary(with = generate_short_list)] Vec<Step>),
    Checkpoint,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Failure {
    Write,
    Sync,
    SyncDir,
    Open,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Stop {
    Close,
    Kill,
    PowerCut,
}

/// Panics if the engine and the model diverge.
pub fn run(seed: u8, operations: &[Operation]) {
    let (sim, receiver) = (Sim::new(seed.into()), MockReceiver::default());
    let mut run = Runner {
        engine: receiver.builder(&sim).open().expect("a new store"),
        sim,
        receiver,
        history: History::default(),
        client: ClientState::default(),
        tickets: Vec::new(),
        snapshot: None,
        may_fail: false,
    };
    for operation in operations {
        run.apply_operation(operation);
    }
    run.finish().expect("no error once the faults have stopped");
}

struct Runner {
    sim: Sim,
    engine: Engine,
    receiver: MockReceiver,
    history: History,
    client: ClientState,
    /// Each ticket, with the tag of its commit.
    tickets: Vec<(Ticket<()>, u32)>,
    snapshot: Option<View>,
    /// Whether a fault has been injected since the last restart.
    may_fail: bool,
}

impl Runner {
    fn apply_operation(&mut self, operation: &Operation) {
        let result = match operation {
            Operation::Transact(steps, mode, interruptions) => {
                self.transact(steps, *mode, interruptions)
            }
            Operation::Other(event) => self.apply_event(event),
        };
        if let Err(error) = result.and_then(|()| self.engine.health()) {
            assert!(self.may_fail, "an error with no fault: {error}");
        }
        if self.sim.disk().is_halted() {
            self.restart(Stop::PowerCut, &[]);
        } else if self.engine.health().is_err() {
            self.restart(Stop::Close, &[]);
        }
    }

    fn apply_event(&mut self, event: &Event) -> Result<()> {
        use Event::*;
        let disk = self.sim.disk();
        self.may_fail |= matches!(event, HaltAfter(_) | Fail(..) | FillDisk);
        match *event {
            WaitForTickets => {
                for (ticket, tag) in self.tickets.drain(..) {
                    ticket.wait()?;
                    self.history.acknowledge(tag);
                }
            }
            Snapshot => {
                let view = self.engine.snapshot()?;
                self.history.check_durable(&view)?;
                if let Some(earlier) = self.snapshot.replace(view) {
                    self.history.check(&earlier)?;
                }
            }
            Work(steps) => {
                for _ in 0..steps {
                    if !self.sim.step() {
                        break;
                    }
                }
            }
            AdvanceSeconds(seconds) => self.sim.advance(Duration::from_secs(seconds.into())),
            Checkpoint => self.engine.checkpoint()?,
            HaltAfter(changes) => disk.halt_after(changes.into()),
            Fail(failure, skip) => {
                let faults = [Fault::Write, Fault::Sync, Fault::SyncDir, Fault::Open];
                disk.fail(faults[failure as usize], "", u64::from(skip % 16));
            }
            FillDisk => disk.set_capacity(Some(disk.used())),
            FreeDisk => disk.set_capacity(None),
            Restart(stop, ref crash_points) => self.restart(stop, crash_points),
        }
        Ok(())
    }

    fn transact(
        &mut self,
        steps: &[Step],
        mode: CommitMode,
        mut interruptions: &[Interruption],
    ) -> Result<()> {
        let (engine, tag, mut observation) = (self.engine.clone(), self.client.next_tag(), None);
        let work = |tx: &mut _| {
            observation = None;
            let staged = step::stage_steps(tx, steps, tag, &mut self.client)?;
            if mode == CommitMode::Abort {
                self.history.simulate_transaction(tag, steps, &staged);
                return Err(Error::Busy);
            }
            for interruption in std::mem::take(&mut interruptions) {
                match interruption {
                    Interruption::Commit(steps) => self.transact(steps, CommitMode::Submit, &[])?,
                    Interruption::Checkpoint => engine.checkpoint()?,
                }
            }
            observation = Some(staged);
            Ok(())
        };
        let outcome = match mode {
            CommitMode::Submit => engine.submit(work).map(Some),
            _ => engine.transact(work).map(|()| None),
        };
        if let (Ok(_) | Err(Error::OutcomeUnknown(_)), Some(observation)) = (&outcome, &observation)
        {
            self.history.push(self.history.simulate_transaction(tag, steps, observation));
        }
        match outcome {
            // The ticket holds the closure's error.
            Ok(Some(ticket)) if observation.is_none() => ticket.wait()?,
            Ok(Some(ticket)) => self.tickets.push((ticket, tag)),
            Ok(None) => self.history.acknowledge(tag),
            // The closure's error is also a result, so everything that it read is durable.
            Err(Error::Busy) => self.history.acknowledge(self.history.latest().tag),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn restart(&mut self, stop: Stop, crash_points: &[u8]) {
        (self.tickets, self.snapshot) = (Vec::new(), None);
        match stop {
            Stop::Close => match self.engine.close() {
                Ok(()) => self.history.acknowledge(self.history.latest().tag),
                Err(error) => assert!(self.may_fail, "closing failed with no fault: {error}"),
            },
            Stop::Kill => self.sim.kill(),
            Stop::PowerCut => self.sim.crash(),
        }
        // Cancels a halt that has not been triggered.
        self.sim.kill();
        self.sim.disk().clear_faults();
        self.sim.disk().set_capacity(None);
        for &changes in crash_points.iter().take(3) {
            self.sim.disk().halt_after(u64::from(changes % 16));
            let _engine = self.receiver.builder(&self.sim).open();
            if changes < 128 { self.sim.crash() } else { self.sim.kill() }
        }
        self.engine = self.receiver.builder(&self.sim).open().expect("recovery");
        self.may_fail = false;
        let view = self.engine.snapshot().expect("a snapshot");
        self.history.check_durable(&view).expect("a readable store");
        self.history.drop_unacknowledged();
    }

    /// Simulates a final power loss, lets all work finish, and checks the effects.
    fn finish(mut self) -> Result<()> {
        self.restart(Stop::PowerCut, &[]);
        self.sim.advance(WINDOW);
        assert_eq!(self.engine.stats().pending(), 0, "messages are still pending");
        self.receiver.check(&self.engine.snapshot()?, self.history.latest())?;
        self.engine.close()?;
        self.receiver.builder(&self.sim).verify().map(drop)
    }
}

//! One machine, and the successive processes that run on it.

use onceward::testing::LossyLink;
use onceward::{Engine, Error, Result};

use crate::app::App;
use crate::audit::audit;
use crate::client::{Client, Deliveries};
use crate::model::Model;

pub const STORE: &str = "store";

/// How a process ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    PowerCut,
    /// The operating system keeps what was written, synced or not.
    Kill,
    /// The engine is closed, whether or not it has failed.
    Close,
}

pub struct Node {
    pub app: App,
    /// The link from the previous node.
    pub inbound: LossyLink,
    /// Opens that succeeded after a power cut or a kill, and passed their audit.
    pub recovery_count: u64,
    has_crashed: bool,
    client: Option<Client>,
    deliveries: Deliveries,
    backup_count: u64,
}

impl Node {
    pub fn new(app: App, inbound: LossyLink) -> Self {
        let deliveries = Deliveries::new();
        Self {
            app,
            inbound,
            recovery_count: 0,
            has_crashed: false,
            client: None,
            deliveries,
            backup_count: 0,
        }
    }

    /// Returns `None` unless the engine is open and healthy.
    pub fn client(&self) -> Option<&Client> {
        self.client.as_ref().filter(|client| client.engine.health().is_ok() && !self.is_killed())
    }

    /// Returns `true` if a callback has killed the current process.
    pub fn is_killed(&self) -> bool {
        self.app.oracle.lock().crashes.killer.is_some()
    }

    pub fn engine(&self) -> &Engine {
        &self.client.as_ref().expect("the node is up").engine
    }

    /// Opens the store and audits it. Only a disk fault or a poison message may make that fail.
    pub fn open(&mut self) -> Result<()> {
        let opened = self.app.open_engine(self.app.machine.builder(STORE)).and_then(|engine| {
            self.inbound.connect(&engine);
            self.client = Some(Client::new(&self.app, engine));
            self.audit()
        });
        self.check_error_allowed(opened)?;
        self.recovery_count += u64::from(std::mem::take(&mut self.has_crashed));
        self.poll_and_check();
        Ok(())
    }

    /// Verifies the closed store. The disk must have no fault armed.
    pub fn verify(&self) {
        let commits = match self.app.machine.builder(STORE).verify() {
            Ok(verified) => verified.commits,
            Err(Error::NoStore(_)) => 0,
            Err(error) => panic!("corruption: {} does not verify: {error}", self.app.name),
        };
        let observed = self.app.oracle.lock().commits;
        assert!(
            commits >= observed,
            "lost commit: the store has {commits} commits, expected at least {observed}"
        );
    }

    pub fn stop(&mut self, stop: Stop) {
        self.poll_and_check();
        let is_closed = match (stop, &self.client) {
            (Stop::Close, Some(client)) => self.check_error_allowed(client.engine.close()).is_ok(),
            (Stop::Close, None) => false,
            (Stop::PowerCut, _) => {
                self.app.machine.crash();
                false
            }
            (Stop::Kill, _) => {
                self.app.machine.kill();
                false
            }
        };
        self.has_crashed |= stop != Stop::Close || self.is_killed();
        // Pending calls must receive the results of their commits.
        if let Some(mut client) = self.client.take() {
            client.poll();
        }
        // To the next process, a failed open or close is a crash too.
        if !is_closed || self.is_killed() {
            self.app.oracle.lock().crashes.record_crash();
        } else {
            self.app.oracle.lock().crashes.record_clean_close();
        }
    }

    /// Makes one call on the engine, if there is one.
    pub fn make_random_call(&mut self) {
        if let Some(client) = &mut self.client {
            let result = client.make_random_call(&mut self.deliveries);
            _ = self.check_error_allowed(result);
            self.poll_and_check();
        }
    }

    /// Polls pending calls, and panics if the oracle has recorded a violation.
    pub fn poll_and_check(&mut self) {
        if let Some(client) = &mut self.client {
            client.poll();
            let (engine, mut observations) = (&client.engine, self.app.oracle.lock());
            observations.check_stats(engine.stats());
            _ = engine.health().inspect_err(|error| observations.check_error(error));
        }
        if let Some(violation) = self.app.oracle.lock().violations.first() {
            panic!("{violation}, on {}", self.app.name);
        }
    }

    pub fn audit(&self) -> Result<Model> {
        audit(&self.engine().snapshot()?, &self.app)
    }

    /// Takes a backup, which must pass the same audit as the store.
    pub fn audit_backup(&mut self) -> Result<()> {
        self.backup_count += 1;
        let (dir, disk) = (format!("backup-{}", self.backup_count), self.app.machine.disk());
        let audited = self.engine().backup(&dir).and_then(|()| {
            let copy = self.app.machine.builder(&dir).checkpoint_bytes(16 << 10).open_passive()?;
            audit(&copy.snapshot()?, &self.app).map(drop)
        });
        disk.files()
            .iter()
            .filter(|path| path.starts_with(&dir))
            .for_each(|path| disk.delete(path));
        self.check_error_allowed(audited)
    }

    /// Passes an error to the oracle, which records a violation if no injected fault can cause it.
    pub fn check_error_allowed<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.app.oracle.lock().check_error(error))
    }
}

//! One store with workflows, on a simulated machine.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{BoxError, Builder, Engine, Failure, MessageId, Table};
use onceward_workflow::*;

pub type TestResult = Result<(), BoxError>;

pub const STORE: &str = "store";
pub const SECOND: Duration = Duration::from_secs(1);
pub const HOUR: Duration = Duration::from_hours(1);
pub const DAY: Duration = Duration::from_hours(24);
/// The limit of a wait on real threads.
pub const TEST_TIMEOUT: Duration = Duration::from_mins(2);

pub const MAIN: Workflow<u64, u64> = Workflow::new("main");
pub const CHILD: Workflow<u64, u64> = Workflow::new("child");
pub const NUMBER: Signal<u64> = Signal::new("number");
pub const COUNTERS: Table<str, u64> = Table::new("counters");

pub fn parse_id(text: &str) -> MessageId {
    text.parse().unwrap()
}

/// A transactional step that increments the counter `name`, and returns its value.
pub fn increment(ctx: &Context, name: &str) -> Step<u64> {
    ctx.transact(name, |tx| Ok(tx.update(COUNTERS, name, |count| *count += 1)?))
}

pub fn register_main<F>(
    function: impl FnOnce(Context, u64) -> F + Clone + Send + Sync + 'static,
) -> Workflows
where
    F: Future<Output = Result<u64, Failure>> + Send + 'static,
{
    Workflows::new().register(MAIN, function)
}

/// A list that callbacks append to.
#[derive(Clone)]
pub struct SharedLog<T>(Arc<Mutex<Vec<T>>>);

impl<T> SharedLog<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn push(&self, item: T) {
        self.0.lock().unwrap().push(item);
    }

    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

pub struct Harness {
    pub sim: Sim,
    pub engine: Engine,
    /// The errors that `on_error` has received.
    pub errors: SharedLog<String>,
    configure: Box<dyn Fn(Builder) -> Builder>,
}

impl Harness {
    pub fn new(workflows: Workflows) -> Self {
        Self::with_builder(workflows, |builder| builder)
    }

    pub fn with_builder(
        workflows: Workflows,
        configure: impl Fn(Builder) -> Builder + 'static,
    ) -> Self {
        let (sim, errors) = (Sim::new(1), SharedLog::new());
        let engine = open_engine(configure(sim.builder(STORE)), workflows, errors.clone());
        Self { sim, engine, errors, configure: Box::new(configure) }
    }

    /// Closes the engine, opens the store with `workflows`, and runs what is due.
    pub fn reopen(&mut self, workflows: Workflows) {
        let _ = self.engine.close_within(Duration::ZERO);
        let builder = (self.configure)(self.sim.builder(STORE));
        self.engine = open_engine(builder, workflows, self.errors.clone());
        self.sim.run_until_idle();
    }

    /// Commits `work`, and runs what is due.
    pub fn apply<T>(&self, work: impl FnMut(&mut onceward::Transaction) -> Result<T>) -> Result<T> {
        let result = self.engine.transact_with(work);
        self.sim.run_until_idle();
        result
    }

    pub fn start(&self, id: &str, input: u64) {
        assert_eq!(
            self.apply(|tx| MAIN.start(tx, &parse_id(id), &input)).unwrap(),
            StartOutcome::Started
        );
    }

    pub fn signal(&self, id: &str, value: u64) {
        self.apply(|tx| NUMBER.send(tx, &parse_id(id), &value)).unwrap();
    }

    pub fn cancel(&self, id: &str) {
        self.apply(|tx| cancel_run(tx, &parse_id(id))).unwrap();
    }

    pub fn get_output(&self, id: &str) -> Result<Option<u64>> {
        MAIN.get_output(&self.engine.snapshot()?, &parse_id(id))
    }

    pub fn get_run(&self, id: &str) -> RunInfo {
        get_run(&self.engine.snapshot().unwrap(), &parse_id(id)).unwrap().unwrap()
    }

    #[track_caller]
    pub fn expect_suspension(&self, id: &str, cause: SuspensionCause) -> String {
        let run = self.get_run(id);
        assert_eq!(run.status, RunStatus::Suspended, "{run:?}");
        let suspension = run.suspension.unwrap();
        assert_eq!(suspension.cause, cause, "{}", suspension.message);
        suspension.message
    }

    pub fn get_counter(&self, name: &str) -> u64 {
        self.engine.snapshot().unwrap().get(COUNTERS, name).unwrap().unwrap_or(0)
    }

    /// Returns the number of pending messages that are not retention timers.
    pub fn count_pending_work(&self) -> u64 {
        let queues = self.engine.queues().unwrap().into_iter();
        queues
            .filter(|queue| !queue.name.ends_with("/maintenance"))
            .map(|queue| queue.pending)
            .sum()
    }
}

fn open_engine(builder: Builder, workflows: Workflows, errors: SharedLog<String>) -> Engine {
    let builder = builder.on_error(move |incident| errors.push(incident.error.to_owned()));
    workflows.install(builder).open().unwrap()
}

/// Asserts that no row, message or dead letter of any run is left.
#[track_caller]
pub fn assert_no_workflow_state(engine: &Engine) {
    let mut tables = engine.snapshot().unwrap().tables().unwrap();
    tables.retain(|name| name.starts_with("onceward-workflow/"));
    assert_eq!((tables, engine.stats().pending(), engine.stats().dead), (Vec::new(), 0, 0));
}

//! Registering workflows, and adding their inboxes and hooks to an engine.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use onceward::{Builder, DeadLetter, Engine, Failure, Inbox, SinkAnswer, Transaction};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::activation::Runtime;
use crate::attempts::{handle_failed_attempt, run_async_attempt, run_blocking_attempt};
use crate::cache::Cache;
use crate::client::Workflow;
use crate::context::Context;
use crate::error::{Error, Result, check_name};
use crate::execution::WorkflowFunction;
use crate::history::Completion;
use crate::machine::Limits;
use crate::maintenance::{Task, remove_expired, resume_batch, schedule_resumption};
use crate::message::{
    ASYNC_STEPS_INBOX, BLOCKING_STEPS_INBOX, INLINE_INBOX, MAINTENANCE_INBOX, RUNS_INBOX,
};
use crate::run::SuspensionCause;
use crate::sends::{check_send, handle_retirement};
use crate::value::{Value, decode_record};

/// With more, removing a history could exceed the engine's transaction limit.
const HIGHEST_MAX_HISTORY_EVENTS: u32 = 500_000;
/// The failed activations of one message after which its run is suspended.
const MAX_ACTIVATION_ATTEMPTS: u32 = 10;

/// The workflow functions of an application, and their options.
#[derive(Clone)]
#[must_use]
pub struct Workflows {
    functions: Vec<(&'static str, WorkflowFunction)>,
    retention: Duration,
    limits: Limits,
    max_cached_runs: usize,
    max_cached_bytes: u64,
    max_concurrent_runs: usize,
    max_concurrent_blocking_steps: usize,
    max_concurrent_async_steps: usize,
}

impl Default for Workflows {
    fn default() -> Self {
        Self {
            functions: Vec::new(),
            retention: Duration::from_hours(7 * 24),
            limits: Limits {
                max_history_events: 50_000,
                max_history_bytes: 32 << 20,
                max_steps_per_commit: 64,
                allows_async_steps: false,
            },
            max_cached_runs: 4096,
            max_cached_bytes: 64 << 20,
            max_concurrent_runs: 4,
            max_concurrent_blocking_steps: 16,
            max_concurrent_async_steps: 1024,
        }
    }
}

impl Workflows {
    /// Returns the default options, with no workflow.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the function of `workflow`. It is cloned for each replay, so it can be an `async move`
    /// closure that owns a client. If it returns an error, the run has failed.
    pub fn register<I, O, F>(
        mut self,
        workflow: Workflow<I, O>,
        function: impl FnOnce(Context, I) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        I: Serialize + DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + 'static,
        F: Future<Output = Result<O, Failure>> + Send + 'static,
    {
        let function = Arc::new(function);
        let erased: WorkflowFunction = Arc::new(move |context, input: Value| {
            let function = function.clone();
            Box::pin(async move {
                let suspend = |what, error| {
                    SuspensionCause::Codec.with_message(format!("the {what}: {error}"))
                };
                let input = input.decode().map_err(|error| suspend("input", error))?;
                match Arc::unwrap_or_clone(function)(context, input).await {
                    Ok(output) => Value::encode(&output)
                        .map(Completion::Returned)
                        .map_err(|error| suspend("output", error)),
                    Err(failure) => Ok(Completion::from_run_failure(failure)),
                }
            })
        });
        self.functions.push((workflow.name(), erased));
        self
    }

    /// How long a finished run is kept, and so how long its id is deduplicated. The default is 7
    /// days. A change applies to the runs that finish afterwards.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// The number of events at which a history is full, up to 500,000. The default is 50,000.
    pub fn max_history_events(mut self, event_count: u32) -> Self {
        self.limits.max_history_events = event_count;
        self
    }

    /// The size at which a history is full. The default is 32 MiB.
    pub fn max_history_bytes(mut self, bytes: u64) -> Self {
        self.limits.max_history_bytes = bytes;
        self
    }

    /// The number of consecutive transactional steps that share one commit. The default is 64. With
    /// 1, each is durable before the workflow gets its result.
    pub fn max_steps_per_commit(mut self, step_count: u32) -> Self {
        self.limits.max_steps_per_commit = step_count;
        self
    }

    /// The maximum number of runs whose futures are kept in memory. The default is 4,096.
    pub fn max_cached_runs(self, max_cached_runs: usize) -> Self {
        Self { max_cached_runs, ..self }
    }

    /// The maximum total size of the histories of those runs. The default is 64 MiB.
    pub fn max_cached_bytes(self, max_cached_bytes: u64) -> Self {
        Self { max_cached_bytes, ..self }
    }

    /// The number of threads that run workflow code and transactional steps. The default is 4. It
    /// does not limit the runs that are waiting.
    pub fn max_concurrent_runs(self, max_concurrent_runs: usize) -> Self {
        Self { max_concurrent_runs, ..self }
    }

    /// The maximum number of blocking external steps in progress. The default is 16.
    pub fn max_concurrent_blocking_steps(self, max_concurrent_blocking_steps: usize) -> Self {
        Self { max_concurrent_blocking_steps, ..self }
    }

    /// The maximum number of async external steps in progress. The default is 1,024.
    pub fn max_concurrent_async_steps(self, max_concurrent_async_steps: usize) -> Self {
        Self { max_concurrent_async_steps, ..self }
    }

    /// Adds the workflows to an engine, once. Invalid options make its `open` fail.
    ///
    /// It adds inboxes and tables whose names begin with `onceward-workflow/`, and a
    /// [`Builder::on_retired`] hook.
    pub fn install(self, builder: Builder) -> Builder {
        if let Err(error) = self.validate() {
            return builder.on_open(|_| Err(onceward::Error::InvalidOptions(error)));
        }
        let runtime = Arc::new(Runtime {
            functions: self.functions.into_iter().collect(),
            running_calls: Default::default(),
            cache: Cache::new(self.max_cached_runs, self.max_cached_bytes),
            limits: self.limits,
            retention: self.retention,
            has_spawner: false.into(),
        });
        let blocking_runtime = runtime.clone();
        let blocking_steps =
            make_steps_inbox(BLOCKING_STEPS_INBOX, self.max_concurrent_blocking_steps)
                .on_any(move |_, context| run_blocking_attempt(&blocking_runtime, context));
        builder
            .inbox(make_runs_inbox(runtime.clone()).max_concurrent_calls(self.max_concurrent_runs))
            .inbox(make_inline_inbox(runtime.clone()))
            .inbox(blocking_steps)
            .inbox(make_maintenance_inbox())
            .on_retired(|retirement, tx| Ok(handle_retirement(tx, retirement)?))
            .on_open(move |engine| start_runtime(engine, &runtime, self.max_concurrent_async_steps))
    }

    fn validate(&self) -> Result<(), String> {
        let mut names = HashSet::new();
        for (name, _) in &self.functions {
            check_name("workflow name", name).map_err(|error| error.to_string())?;
            if !names.insert(name) {
                return Err(format!("two workflows are named {name:?}"));
            }
        }
        let event_count = self.limits.max_history_events;
        if !(2..=HIGHEST_MAX_HISTORY_EVENTS).contains(&event_count) {
            return Err(format!(
                "`max_history_events` is {event_count}, expected 2 to {HIGHEST_MAX_HISTORY_EVENTS}"
            ));
        }
        let zeros = [
            ("max_history_bytes", self.limits.max_history_bytes == 0),
            ("max_steps_per_commit", self.limits.max_steps_per_commit == 0),
            ("max_concurrent_runs", self.max_concurrent_runs == 0),
            ("max_concurrent_blocking_steps", self.max_concurrent_blocking_steps == 0),
            ("max_concurrent_async_steps", self.max_concurrent_async_steps == 0),
        ];
        let zero = zeros.into_iter().find(|(_, is_zero)| *is_zero);
        zero.map_or(Ok(()), |(option, _)| Err(format!("`{option}` must not be zero")))
    }
}

fn make_inbox(name: &str) -> Inbox {
    Inbox::new(name).capacity(u64::MAX)
}

fn make_runs_inbox(runtime: Arc<Runtime>) -> Inbox {
    let hook_runtime = runtime.clone();
    let suspend_run = move |letter: &DeadLetter, tx: &mut Transaction| {
        // A payload that does not decode stays visible as a dead letter.
        let Ok(message) = decode_record(letter.message.payload()) else { return Ok(()) };
        let error = letter.last_error.clone().unwrap_or_else(|| letter.reason.to_string());
        hook_runtime.abort_message(tx, message, &error)?;
        Ok(letter.mark_handled(tx)?)
    };
    make_inbox(RUNS_INBOX)
        .max_attempts(MAX_ACTIVATION_ATTEMPTS)
        .on_any(move |message, tx| {
            Ok(runtime.handle_message(tx, decode_record(message.payload())?)?)
        })
        .on_dead_letter(suspend_run)
}

fn make_inline_inbox(runtime: Arc<Runtime>) -> Inbox {
    make_inbox(INLINE_INBOX).sink_match(
        |_| true,
        move |message, tx| {
            runtime.handle_message(tx, decode_record(message.payload())?)?;
            Ok(SinkAnswer::Accepted)
        },
    )
}

/// Each step has a retry policy of its own, so a failed message is not retried by its inbox.
fn make_steps_inbox(name: &str, concurrency: usize) -> Inbox {
    make_inbox(name)
        // Like a send, an attempt must not leave before its run would survive a failover.
        .durability(onceward::Durability::Replicated)
        .max_concurrent_calls(concurrency)
        .max_attempts(1)
        .on_dead_letter(|letter, tx| Ok(handle_failed_attempt(letter, tx)?))
}

fn make_maintenance_inbox() -> Inbox {
    make_inbox(MAINTENANCE_INBOX).on_any(|message, tx| {
        Ok(match decode_record(message.payload())? {
            Task::Remove(run) => remove_expired(tx, &run),
            Task::Resume(after) => resume_batch(tx, after.as_ref()),
            Task::CheckSend(step, to, id) => check_send(tx, step, to, id),
        }?)
    })
}

fn start_runtime(
    engine: &Engine,
    runtime: &Arc<Runtime>,
    async_concurrency: usize,
) -> onceward::Result<()> {
    if engine.is_passive() {
        return Ok(());
    }
    let handler_runtime = runtime.clone();
    let async_steps = make_steps_inbox(ASYNC_STEPS_INBOX, async_concurrency)
        .on_match_async(|_| true, |context| run_async_attempt(handler_runtime, context));
    match engine.add_inbox(async_steps) {
        Ok(()) => runtime.has_spawner.store(true, Ordering::Relaxed),
        // The other options are valid, so the engine has no spawner. Only async steps need one.
        Err(onceward::Error::InvalidOptions(_)) => {}
        Err(error) => return Err(error),
    }
    match engine.transact_with(schedule_resumption) {
        // The store must open on a full volume. Its suspended runs then wait for the next start.
        Err(Error::Engine(onceward::Error::NotCommitted(_))) | Ok(()) => Ok(()),
        Err(Error::Engine(error)) => Err(error),
        Err(error) => Err(onceward::Error::Malformed(error.to_string())),
    }
}

impl fmt::Debug for Workflows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.functions.iter().map(|(name, _)| name).collect();
        f.debug_struct("Workflows").field("names", &names).finish_non_exhaustive()
    }
}

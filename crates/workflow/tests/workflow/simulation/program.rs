//! A workflow that interprets a random program, and logs what it sees.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use onceward::{Envelope, Failure, Inbox, MessageId, Table, Timestamp, Transaction, WeakEngine};
use onceward_workflow::*;
use serde::{Deserialize, Serialize};

use crate::fixture::{COUNTERS, NUMBER};

/// The input is the instructions, and the values of those before the last continue-as-new. The
/// output is the value of each instruction.
pub const PROGRAM: Workflow<(Vec<Instruction>, Vec<u64>), Vec<u64>> = Workflow::new("program");
/// By run and instruction: each commit of its log step.
pub const LOG: Table<(MessageId, u64), Vec<LogEntry>> = Table::new("log");
/// By message id: how often the log step's send has been handled.
pub const RECEIVED: Table<MessageId, u64> = Table::new("received");
/// By run: the time of each commit of its compensation.
pub const COMPENSATIONS: Table<MessageId, Vec<Timestamp>> = Table::new("compensations");

pub const SLEEP_DURATION: Duration = Duration::from_secs(20);
pub const TIMED_OUT: u64 = u64::MAX;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Instruction {
    /// Increments a counter that all runs share, and that other transactions write too.
    Increment,
    Random,
    CallBlocking,
    CallAsync,
    /// A blocking and an async call. The value is that of the first to end.
    Race,
    Sleep,
    Receive,
    ReceiveTimeout,
    Send,
    /// The value is the sum of the child's values.
    Child(Vec<Instruction>),
    ContinueAsNew,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogEntry {
    /// The values of the instructions up to this one, as the execution had them.
    pub values: Vec<u64>,
    pub time: Timestamp,
}

#[derive(Clone, Debug)]
pub struct ExternalCall {
    pub key: MessageId,
    pub value: u64,
}

/// The state outside the store, which survives crashes.
pub struct Environment {
    pub rng: Rng,
    pub has_faults: bool,
    pub engine: WeakEngine,
    /// By run, instruction and branch of a race.
    pub calls: BTreeMap<(MessageId, u64, u8), Vec<ExternalCall>>,
    pub conflict_count: u64,
}

pub type SharedEnvironment = Arc<Mutex<Environment>>;

impl Environment {
    fn should_fail(&mut self) -> bool {
        self.has_faults && self.rng.u8(..8) == 0
    }
}

pub fn generate_program(rng: &mut Rng, is_child: bool) -> Vec<Instruction> {
    use Instruction::*;
    let generate = |_| match rng.u8(..if is_child { 9 } else { 12 }) {
        0 | 1 => Increment,
        2 => Random,
        3 => CallBlocking,
        4 => CallAsync,
        5 => Race,
        6 => Sleep,
        7 => Send,
        8 => ContinueAsNew,
        9 => Receive,
        10 => ReceiveTimeout,
        _ => Child(generate_program(rng, true)),
    };
    (0..if is_child { 3 } else { 8 }).map(generate).collect()
}

pub fn sum_values(values: &[u64]) -> u64 {
    values.iter().fold(0, |sum, value| sum.wrapping_add(*value))
}

pub fn make_receiving_inbox() -> Inbox {
    Inbox::new("receiver")
        .on_any(|message, ctx| Ok(ctx.update(RECEIVED, message.id(), |it| *it += 1).map(drop)?))
}

pub async fn interpret(
    environment: SharedEnvironment,
    ctx: Context,
    (program, mut values): (Vec<Instruction>, Vec<u64>),
) -> Result<Vec<u64>, Failure> {
    for instruction in &program[values.len()..] {
        let index = values.len() as u64;
        match execute(&environment, &ctx, index, instruction).await {
            Ok(value) => values.push(value),
            Err(error) => {
                let compensate = |tx: &mut Transaction| {
                    let now = tx.now();
                    Ok(tx.update(COMPENSATIONS, ctx.id(), |times| times.push(now))?)
                };
                ctx.transact("compensate", compensate).await?;
                ctx.sleep(SLEEP_DURATION).await?;
                return Err(error.into());
            }
        }
        let log = ctx.transact("log", |tx| {
            let entry = LogEntry { values: values.clone(), time: tx.now() };
            tx.update(LOG, &(ctx.id().clone(), index), |entries| entries.push(entry))?;
            tx.send("receiver", Envelope::new(ctx.id().child(format!("log-{index}"))?, ""))?;
            if environment.lock().unwrap().should_fail() {
                Err("an injected error".into())
            } else {
                Ok(())
            }
        });
        log.await?;
        if *instruction == Instruction::ContinueAsNew {
            return ctx.continue_as_new(PROGRAM, &(program.clone(), values)).await;
        }
    }
    Ok(values)
}

async fn execute(
    environment: &SharedEnvironment,
    ctx: &Context,
    index: u64,
    instruction: &Instruction,
) -> Result<u64> {
    let make_call = |branch| {
        let (environment, call_id) = (environment.clone(), (ctx.id().clone(), index, branch));
        move |attempt: Attempt| -> Result<u64, Failure> {
            let mut environment = environment.lock().unwrap();
            // Each attempt returns another value, so a result that is recorded twice shows.
            let call = ExternalCall {
                key: attempt.idempotency_key().clone(),
                value: environment.rng.u64(..),
            };
            environment.calls.entry(call_id.clone()).or_default().push(call.clone());
            if environment.should_fail() { Err("an injected error".into()) } else { Ok(call.value) }
        }
    };
    let call_async = |branch| {
        let call = make_call(branch);
        ctx.call("async", async move |attempt| call(attempt))
    };
    match instruction {
        Instruction::Increment => {
            ctx.transact("increment", |tx| increment_contended(environment, tx)).await
        }
        Instruction::Random => ctx.generate_random().await,
        Instruction::CallBlocking => ctx.call_blocking("blocking", make_call(0)).await,
        Instruction::CallAsync => call_async(0).await,
        Instruction::Race => {
            match select(ctx.call_blocking("blocking", make_call(0)), call_async(1)).await {
                Either::Left(result) | Either::Right(result) => result,
            }
        }
        Instruction::Sleep => ctx.sleep(SLEEP_DURATION).await.map(|()| 0),
        Instruction::Receive => ctx.receive(NUMBER).await,
        Instruction::ReceiveTimeout => {
            Ok(ctx.receive_timeout(NUMBER, SLEEP_DURATION).await?.unwrap_or(TIMED_OUT))
        }
        Instruction::Send => {
            let reply = ctx
                .send("echo", Envelope::new(ctx.id().child(index.to_string())?, index.to_string()))
                .await?;
            Ok(String::from_utf8_lossy(&reply).parse().unwrap())
        }
        Instruction::Child(program) => {
            let id = ctx.id().child(index.to_string())?;
            Ok(sum_values(&ctx.run_child(PROGRAM, &id, &(program.clone(), Vec::new())).await?))
        }
        Instruction::ContinueAsNew => Ok(0),
    }
}

/// Sometimes commits another increment meanwhile, so that the activation conflicts after its
/// workflow has seen the result.
fn increment_contended(
    environment: &SharedEnvironment,
    tx: &mut Transaction,
) -> Result<u64, Failure> {
    let value = tx.update(COUNTERS, "shared", |it| *it += 1)?;
    let mut environment = environment.lock().unwrap();
    let is_contended = environment.has_faults && environment.rng.u8(..3) == 0;
    if let Some(engine) = environment.engine.upgrade().filter(|_| is_contended) {
        let increment = |tx: &mut Transaction| {
            tx.update(COUNTERS, "shared", |it| *it += 1)?;
            tx.update(COUNTERS, "foreign", |it| *it += 1)
        };
        let is_committed =
            std::thread::scope(|scope| scope.spawn(|| engine.try_submit(increment).is_ok()).join());
        environment.conflict_count += u64::from(is_committed.unwrap());
    }
    Ok(value)
}

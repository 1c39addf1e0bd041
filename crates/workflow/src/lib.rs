//! Durable workflows as async functions, for an [onceward] store. A step can commit together with
//! the application's tables and sends, so that it takes effect exactly once.
//!
//! ```
//! use onceward::{Engine, Failure, MessageId, Table};
//! use onceward_workflow::{Context, Workflow, Workflows};
//!
//! const CREDITS: Table<str, u64> = Table::new("credits");
//! const WELCOME: Workflow<String, u64> = Workflow::new("welcome");
//!
//! async fn welcome(ctx: Context, user: String) -> Result<u64, Failure> {
//!     let grant = ctx.transact("grant", |tx| Ok(tx.update(CREDITS, &user, |it| *it += 10)?));
//!     Ok(grant.await?)
//! }
//!
//! # let dir = tempfile::tempdir()?;
//! let workflows = Workflows::new().register(WELCOME, welcome);
//! let engine = workflows.install(Engine::builder(dir.path())).open()?;
//! for _ in 0..2 {
//!     assert_eq!(WELCOME.run(&engine, &MessageId::new("welcome-ann")?, &"ann".into())?, 10);
//! }
//! # Ok::<(), onceward::BoxError>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | Write a workflow | [`Context`], [`join`], [`select`] |
//! | Add workflows to an engine | [`Workflows`] |
//! | Start a run, and get its result | [`Workflow`] |
//! | Inspect runs, on any engine | [`get_run`], [`list_runs`], [`read_history`] |
//! | Control runs, on any engine | [`Signal::send`], [`send_signal`], [`cancel_run`], [`terminate_run`], [`resume_run`], [`remove_run`] |
//!
//! The `testing` feature adds a check that crashes a workflow at every commit.

// Each module imports only from the groups above its own.
mod error;
mod history;
mod value;

mod message;
mod run;

mod control;
mod inspect;
mod policy;
mod running_calls;

mod client;
mod machine;
mod maintenance;
mod sends;

mod combinators;
mod join_all;
mod step;

mod context;

mod execution;

mod cache;

mod activation;

mod attempts;

mod setup;

#[cfg(feature = "testing")]
pub mod testing;

pub use client::{RunWatch, Signal, StartOutcome, Workflow};
pub use combinators::{Either, join, select};
pub use context::Context;
pub use control::{cancel_run, remove_run, resume_run, send_signal, terminate_run};
pub use error::{Error, Result};
pub use history::{Completion, Event, HistoryEntry, StepKind, StepLabel};
pub use inspect::{RunInfo, get_run, list_runs, read_history};
pub use join_all::join_all;
pub use policy::{Attempt, RetryPolicy};
pub use run::{RunStatus, Suspension, SuspensionCause};
pub use setup::Workflows;
pub use step::Step;
pub use value::Value;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

/// Includes the manual, so that its examples run as doctests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/workflows.md")]
struct Manual;

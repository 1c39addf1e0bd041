//! Every operation on an engine, as a request and its reply.
//!
//! The command runs a request itself on a closed store, and has the service run it on a running
//! one. A request releases the engine before its reply is written, so a slow reader pins no
//! snapshot and keeps no store open. Only a backup and a replay's ordering do unbounded work; other
//! long jobs are many requests.

pub mod causes;
pub mod change;
pub mod compact;
pub mod history;
pub mod item_result;
pub mod json_types;
pub mod key_schema;
pub mod list;
pub mod message;
pub mod queues;
pub mod schedules;
pub mod secrets;
mod selection;
pub mod send;
pub mod state;
pub mod status;
pub mod wait;
pub mod workflows;

use std::path::{Path, PathBuf};

use std::fs::File;
use std::sync::Arc;

use onceward::Engine;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{ErrorKind, Result};

/// State that persists across one client's requests.
#[derive(Default)]
pub struct Session {
    /// A running service's store directory, whose path may have changed since it was opened.
    directory: Option<Arc<File>>,
    last_sample: Option<status::Sample>,
    compaction: Option<compact::CompactionJob>,
}

impl Session {
    pub fn new(directory: Arc<File>) -> Self {
        Self { directory: Some(directory), ..Self::default() }
    }
}

pub trait Operation: Into<Request> {
    type Reply: Serialize + DeserializeOwned;

    fn run(self, engine: &Engine, session: &mut Session) -> Result<Self::Reply>;
}

macro_rules! requests {
    ($($name:ident($operation:ty),)+) => {
        /// Any operation, as it crosses the socket.
        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Request {
            $($name($operation),)+
        }

        impl Request {
            /// Runs the operation, and returns the `Result` of its reply as JSON.
            pub fn execute(
                self,
                engine: &Engine,
                session: &mut Session,
            ) -> serde_json::Result<Vec<u8>> {
                match self {
                    $(Self::$name(it) => serde_json::to_vec(&it.run(engine, session)),)+
                }
            }
        }

        $(impl From<$operation> for Request {
            fn from(operation: $operation) -> Self {
                Self::$name(operation)
            }
        })+
    };
}

requests! {
    Status(status::GetStatus),
    Overview(status::GetOverview),
    Queues(queues::ListQueues),
    Queue(queues::GetQueue),
    List(list::List),
    Causes(causes::GroupByCause),
    Records(history::DescribeRecords),
    ReplayOrder(list::ListReplayOrder),
    Change(change::Change),
    SetPaused(change::SetPaused),
    ResumeAll(change::ResumeAll),
    ResetBreaker(change::ResetBreaker),
    Schedules(schedules::ListSchedules),
    ChangeSchedule(schedules::ChangeSchedule),
    Send(send::SendBatch),
    Tables(state::ListTables),
    KeySchema(state::GetKeySchema),
    Get(state::Get),
    Scan(state::Scan),
    SetRow(state::SetRow),
    Backup(Backup),
    Compact(compact::Compact),
    ListRuns(workflows::ListRuns),
    GetRun(workflows::GetRun),
    RunHistory(workflows::ReadRunHistory),
    ControlRun(workflows::ControlRun),
}

/// Part of a listing.
#[derive(Serialize, Deserialize)]
pub struct Page<T, Cursor> {
    pub items: Vec<T>,
    /// The cursor of the next page, or `None` on the last. An empty page need not be the last.
    pub next: Option<Cursor>,
}

impl<T, Cursor> Page<T, Cursor> {
    /// Returns the first `max_count` items, and the cursor of those that follow.
    pub fn truncate(
        mut self,
        max_count: usize,
        get_cursor: impl FnOnce(&T) -> Cursor,
    ) -> (Vec<T>, Option<Cursor>) {
        if self.items.len() > max_count {
            self.items.truncate(max_count);
            self.next = self.items.last().map(get_cursor);
        }
        (self.items, self.next)
    }
}

/// How much one request has read or written.
#[derive(Default)]
pub struct Budget {
    item_count: usize,
    byte_count: usize,
}

impl Budget {
    pub const MAX_ITEM_COUNT: usize = 1000;
    const MAX_BYTE_COUNT: usize = 1 << 20;

    /// Counts an item of `byte_count` bytes. Returns `true` if the budget is now exhausted.
    pub fn add_item(&mut self, byte_count: usize) -> bool {
        self.add_items(1, byte_count)
    }

    fn add_items(&mut self, item_count: usize, byte_count: usize) -> bool {
        (self.item_count, self.byte_count) =
            (self.item_count + item_count, self.byte_count + byte_count);
        self.item_count >= Self::MAX_ITEM_COUNT || self.byte_count >= Self::MAX_BYTE_COUNT
    }
}

/// Copies the store into the directory `into`, which is an absolute path.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backup {
    pub into: PathBuf,
}

impl Operation for Backup {
    type Reply = ();

    fn run(self, engine: &Engine, _: &mut Session) -> Result<()> {
        check_parent_exists(&self.into)?;
        Ok(engine.backup(&self.into)?)
    }
}

/// The engine would create every missing directory of a mistyped path, perhaps on the wrong volume.
pub fn check_parent_exists(absolute_path: &Path) -> Result<()> {
    match absolute_path.parent().filter(|parent| !parent.is_dir()) {
        Some(parent) => {
            Err(ErrorKind::NotFound.with_message(format!("there is no directory {parent:?}")))
        }
        None => Ok(()),
    }
}

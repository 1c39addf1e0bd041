//! Durable cron and interval schedules.
//!
//! A schedule is one entry of an internal inbox, which is due at its next tick. That inbox's handler
//! sends the tick and moves the entry in one transaction, so each tick is sent once, and an idle
//! schedule costs what any scheduled message does.
//!
//! | Part | File |
//! |---|---|
//! | What the application specifies | `options` |
//! | The times of the ticks | `timing` |
//! | Which of them are sent | `state` |
//! | The entry | `stored` |
//! | Setting, pausing, removing and listing | `management` |
//! | Sending ticks, and following the clock | `runner` |

mod management;
mod options;
mod runner;
mod state;
mod stored;
mod timing;

pub use management::ScheduleStatus;
pub use options::{MissedTicks, Overlap, Schedule};
pub(crate) use runner::resume_schedules;

/// The name of the internal inbox. It is part of the stored format.
pub(crate) const SCHEDULE_INBOX: &str = "onceward/schedules";

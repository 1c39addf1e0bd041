//! Detects work that makes no progress.
//!
//! On a full disk an engine retries until space is free, which suits a service. A command must exit
//! and report the cause.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use onceward::{Action, BoxError, Engine, Error, Incident};

/// How long the backlog may stay unchanged after an error.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct Watchdog {
    last_error: Arc<Mutex<Option<String>>>,
}

impl Watchdog {
    /// Returns a callback for `Builder::on_error`.
    pub fn make_error_callback(&self) -> impl Fn(&Incident) + use<> {
        let watchdog = self.clone();
        move |incident| {
            // A rejected transfer is a normal result.
            if incident.action != Action::Handle {
                watchdog.replace_last_error(Some(incident.to_string()));
            }
        }
    }

    /// Waits until `engine` is idle. Returns the last reported error if the backlog is unchanged
    /// for `STALL_TIMEOUT`.
    pub fn wait_until_idle(&self, engine: &Engine) -> Result<(), BoxError> {
        let get_backlog = || (engine.stats().inbox_pending, engine.stats().outbox_pending);
        loop {
            let before = get_backlog();
            match engine.wait_idle(STALL_TIMEOUT) {
                Err(Error::TimedOut) if get_backlog() != before => {}
                Err(Error::TimedOut) => {
                    if let Some(error) = self.replace_last_error(None) {
                        return Err(error.into());
                    }
                }
                result => return Ok(result?),
            }
        }
    }

    fn replace_last_error(&self, error: Option<String>) -> Option<String> {
        let mut last = self.last_error.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut last, error)
    }
}

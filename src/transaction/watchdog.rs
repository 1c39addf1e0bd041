//! Reporting a hook, sink or source that blocks its queue's task.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::catalog::MessagingEntity;
use crate::runtime::{Action, Severity, Task};
use crate::services::Services;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    /// `deadline` is by the monotonic clock.
    Armed {
        deadline: Duration,
        timeout: Duration,
    },
    Fired,
}

pub(crate) struct Watchdog {
    state: Mutex<State>,
    task: Arc<Task>,
}

impl Watchdog {
    /// `get_watchdog` returns the result from `entity`. `format_error` is called with the timeout.
    pub(crate) fn new(
        services: &Arc<Services>,
        entity: &Weak<MessagingEntity>,
        get_watchdog: fn(&MessagingEntity) -> &Self,
        format_error: fn(Duration) -> String,
    ) -> Self {
        let task = services.create_task(entity, move |services, entity| {
            if let Some(timeout) = get_watchdog(entity).check_deadline(services) {
                let (errors, error) = (&services.runtime.errors, format_error(timeout));
                errors.report(Severity::Error, &entity.name, Action::Retire, None, &error);
            }
        });
        Self { state: Mutex::new(State::Idle), task }
    }

    /// Reports an error unless [`disarm`](Self::disarm) is called within `timeout`.
    pub(crate) fn arm(&self, services: &Services, timeout: Duration) {
        let deadline = services.env.clock.elapsed().saturating_add(timeout);
        *self.state.lock() = State::Armed { deadline, timeout };
        self.task.schedule_at(deadline);
    }

    pub(crate) fn disarm(&self) {
        *self.state.lock() = State::Idle;
    }

    pub(crate) fn has_fired(&self) -> bool {
        *self.state.lock() == State::Fired
    }

    /// Fires if the deadline has passed, and then returns the timeout.
    fn check_deadline(&self, services: &Services) -> Option<Duration> {
        let mut state = self.state.lock();
        let State::Armed { deadline, timeout } = *state else { return None };
        if services.env.clock.elapsed() < deadline {
            self.task.schedule_at(deadline);
            return None;
        }
        *state = State::Fired;
        Some(timeout)
    }
}

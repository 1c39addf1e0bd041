//! Why an inbox leases no message. These are the conditions of `consumer` and `acquire`.

use super::InboxState;
use crate::queue::WaitCause;
use crate::timers::Now;

/// Returns what keeps a due message from being leased at `now`, except a pause or isolation.
pub(crate) fn find_wait_cause(inbox: &InboxState, now: &Now) -> Option<WaitCause> {
    let Some(options) = inbox.get_options().filter(|options| options.has_consumer()) else {
        return Some(WaitCause::NoHandler);
    };
    let (mut state, concurrency) = (inbox.state.lock(), options.get_concurrency());
    let active = if options.is_pumped() { state.worker_count } else { state.leases.len() };
    let next_token = state.rate_limit.and_then(|it| it.get_next_token_time(now.monotonic));
    if let Some(time) = inbox.timer_task.get_backoff(|| now.monotonic) {
        Some(WaitCause::EngineBackoff { until: now.to_wall(time) })
    } else if options.is_pumped() && state.stuck_calls.is_at_limit(concurrency) {
        Some(WaitCause::StuckCalls)
    } else if active >= concurrency && !state.leases.is_empty() {
        Some(WaitCause::ConcurrencyLimit { active })
    } else if let Some(time) = next_token {
        Some(WaitCause::RateLimit { until: now.to_wall(time) })
    } else if !options.is_pumped() {
        Some(WaitCause::AwaitingPull)
    } else if !options.routes.is_async_only() && !inbox.threads.has_capacity() {
        Some(WaitCause::EngineLimit)
    } else {
        None
    }
}

//! Why an outbox starts no attempt. These are the conditions of `dispatcher`.

use super::InFlightLimiter;
use crate::catalog::MessagingEntity;
use crate::queue::WaitCause;
use crate::timers::{Now, Permit};

/// Returns what keeps a due send from being attempted at `now`, except a pause or isolation.
pub(crate) fn find_wait_cause(
    entity: &MessagingEntity,
    limiter: &InFlightLimiter,
    now: &Now,
) -> Option<WaitCause> {
    let outbox = &entity.outbox;
    if let Some(time) = outbox.dispatcher.get_backoff(|| now.monotonic) {
        return Some(WaitCause::EngineBackoff { until: now.to_wall(time) });
    }
    if outbox.watchdog.has_fired() {
        return Some(WaitCause::StuckCalls);
    }
    if entity.is_inbox() {
        let may_accept = entity.inbox.has_sinks() || entity.inbox.queue.has_capacity();
        let cause = if entity.is_attached() { WaitCause::InboxFull } else { WaitCause::NoHandler };
        return (!entity.is_attached() || !may_accept).then_some(cause);
    }
    let (destination, state) = (outbox.get_options(), outbox.state.lock());
    let active = state.in_flight.len();
    if destination.transport.is_none() {
        Some(WaitCause::NoTransport)
    } else if now.monotonic < state.retry_after {
        Some(WaitCause::ReceiverDelay { until: now.to_wall(state.retry_after) })
    } else if let Permit::NotBefore(time) = state.breaker.get_permit(now.monotonic) {
        Some(WaitCause::BreakerOpen { until: now.to_wall(time) })
    } else if !state.in_flight.has_capacity(destination.get_in_flight_limit()) {
        Some(WaitCause::ConcurrencyLimit { active })
    } else if !outbox.results.threads.has_capacity() || !limiter.has_permit(active) {
        Some(WaitCause::EngineLimit)
    } else {
        None
    }
}

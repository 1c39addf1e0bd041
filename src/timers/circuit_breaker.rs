//! The circuit breaker of a destination or an observer.
//!
//! ```text
//! closed ── enough failures ──► open ── time ──► probing ── success ──► closed
//!                                 ▲── failure, 2x delay ────┘
//! ```

use std::collections::VecDeque;
use std::time::Duration;

use crate::error::{Result, require_option};

/// Circuit breaker options: when to stop calling a failing receiver, and when to probe it.
///
/// Override individual fields of the default: `Breaker { failures: 10, ..Breaker::default() }`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Breaker {
    /// The number of consecutive failures that opens the circuit. The default is 3.
    pub failures: u32,
    /// The period within which those failures must occur. The default is 30 seconds.
    pub within: Duration,
    /// How long the circuit initially stays open. Each failed probe doubles the duration, up to the
    /// cap of the backoff. The default is 5 seconds.
    pub open_for: Duration,
    /// The interval between probes. The default is 1 second.
    pub probe_every: Duration,
}

impl Default for Breaker {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { failures: 3, within: seconds(30), open_for: seconds(5), probe_every: seconds(1) }
    }
}

impl Breaker {
    /// `owner` is the destination or topic to name in the error.
    pub(crate) fn validate(&self, owner: &str) -> Result<()> {
        let is_valid = self.failures > 0 && !self.open_for.is_zero() && !self.probe_every.is_zero();
        require_option(is_valid, || {
            format!(
                "the `breaker` of {owner:?} needs `failures`, `open_for` and `probe_every` \
                 above zero, found {self:?}"
            )
        })
    }
}

/// The state of a circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Circuit {
    /// All calls are allowed.
    Closed,
    /// No calls are allowed.
    Open,
    /// Half-open: one message at a time is sent, to test whether the receiver has recovered.
    Probing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Permit {
    Any,
    Probe,
    NotBefore(Duration),
}

#[derive(Debug, Default)]
pub(crate) struct BreakerState {
    /// The times of the failures since the last success.
    failure_times: VecDeque<Duration>,
    open: Option<OpenState>,
}

#[derive(Debug)]
struct OpenState {
    duration: Duration,
    next_probe: Duration,
    has_probed: bool,
}

impl BreakerState {
    pub(crate) fn get_permit(&self, now: Duration) -> Permit {
        match &self.open {
            None => Permit::Any,
            Some(open) if open.next_probe <= now => Permit::Probe,
            Some(open) => Permit::NotBefore(open.next_probe),
        }
    }

    pub(crate) fn get_circuit(&self, now: Duration) -> Circuit {
        match &self.open {
            None => Circuit::Closed,
            Some(open) if open.has_probed || open.next_probe <= now => Circuit::Probing,
            Some(_) => Circuit::Open,
        }
    }

    pub(crate) fn record_probe(&mut self, settings: &Breaker, now: Duration) {
        if let Some(open) = &mut self.open {
            (open.next_probe, open.has_probed) = (now.saturating_add(settings.probe_every), true);
        }
    }

    pub(crate) fn record_success(&mut self) {
        self.failure_times.clear();
        self.open = None;
    }

    /// Records a failure. `cap` is the maximum open duration.
    pub(crate) fn record_failure(&mut self, settings: &Breaker, cap: Duration, now: Duration) {
        let duration = match &self.open {
            Some(open) if open.has_probed => {
                open.duration.saturating_mul(2).min(cap.max(settings.open_for))
            }
            // The call started before the circuit opened, so its failure adds no information.
            Some(_) => return,
            None => {
                self.failure_times.retain(|&time| now.saturating_sub(time) <= settings.within);
                self.failure_times.push_back(now);
                if self.failure_times.len() < settings.failures as usize {
                    return;
                }
                settings.open_for
            }
        };
        self.open = Some(OpenState {
            duration,
            next_probe: now.saturating_add(duration),
            has_probed: false,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAP: Duration = secs(64);

    const fn secs(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn make_state_after_failures(seconds: &[u64]) -> BreakerState {
        let mut state = BreakerState::default();
        for &time in seconds {
            state.record_failure(&Breaker::default(), CAP, secs(time));
        }
        state
    }

    /// Returns the open duration, in seconds, after each of six failed probes.
    fn measure_open_durations(settings: &Breaker, cap: Duration) -> [u64; 6] {
        let mut state = make_state_after_failures(&[0, 0, 0]);
        [(); 6].map(|()| {
            state.record_probe(settings, secs(0));
            state.record_failure(settings, cap, secs(0));
            let Permit::NotBefore(time) = state.get_permit(secs(0)) else {
                panic!("expected an open circuit")
            };
            time.as_secs()
        })
    }

    #[test]
    fn the_circuit_opens_after_enough_failures_within_the_period() {
        assert_eq!(make_state_after_failures(&[0, 1]).get_permit(secs(1)), Permit::Any);
        assert_eq!(
            make_state_after_failures(&[0, 1, 30]).get_permit(secs(30)),
            Permit::NotBefore(secs(35))
        );
        assert_eq!(make_state_after_failures(&[0, 20, 31]).get_permit(secs(31)), Permit::Any);
        assert_eq!(
            make_state_after_failures(&[0, 20, 31, 40]).get_permit(secs(40)),
            Permit::NotBefore(secs(45))
        );
    }

    #[test]
    fn a_success_closes_the_circuit_and_resets_the_failures() {
        let mut state = make_state_after_failures(&[0, 0, 0]);
        state.record_success();
        state.record_failure(&Breaker::default(), CAP, secs(1));
        assert_eq!(
            (state.get_permit(secs(1)), state.get_circuit(secs(1))),
            (Permit::Any, Circuit::Closed)
        );
    }

    #[test]
    fn probes_start_after_the_open_duration_and_respect_the_interval() {
        let mut state = make_state_after_failures(&[0, 0, 0]);
        assert_eq!(
            [4, 5].map(|time| state.get_circuit(secs(time))),
            [Circuit::Open, Circuit::Probing]
        );
        assert_eq!(state.get_permit(secs(5)), Permit::Probe);
        state.record_probe(&Breaker::default(), secs(5));
        assert_eq!(state.get_circuit(secs(5)), Circuit::Probing);
        assert_eq!(
            [5, 6].map(|time| state.get_permit(secs(time))),
            [Permit::NotBefore(secs(6)), Permit::Probe]
        );
    }

    #[test]
    fn failures_of_earlier_calls_do_not_extend_the_open_duration() {
        assert_eq!(make_state_after_failures(&[0, 0, 0, 1, 4]).get_permit(secs(5)), Permit::Probe);
    }

    #[test]
    fn each_failed_probe_doubles_the_open_duration_up_to_the_cap() {
        assert_eq!(measure_open_durations(&Breaker::default(), CAP), [10, 20, 40, 64, 64, 64]);
        assert_eq!(measure_open_durations(&Breaker::default(), secs(1)), [5; 6]);
    }

    #[test]
    fn the_maximum_open_duration_does_not_overflow() {
        let settings = Breaker { failures: 1, open_for: Duration::MAX, ..Breaker::default() };
        let mut state = BreakerState::default();
        for _ in 0..2 {
            state.record_failure(&settings, CAP, secs(1));
            assert_eq!(state.get_permit(secs(2)), Permit::NotBefore(Duration::MAX));
            state.record_probe(&settings, secs(2));
        }
    }
}

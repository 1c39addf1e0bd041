//! The timer wheel and its thread, and time-based policies. A policy takes the time as an argument.

mod backoff;
mod circuit_breaker;
mod clock_jump;
mod driver;
mod rate_limit;
mod wheel;

pub use backoff::Backoff;
pub use circuit_breaker::{Breaker, Circuit};
pub(crate) use circuit_breaker::{BreakerState, Permit};
pub(crate) use clock_jump::Now;
pub(crate) use driver::{TimerDriver, TimerEntry};
pub(crate) use rate_limit::RateLimit;

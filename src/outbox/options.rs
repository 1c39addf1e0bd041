//! A destination's transport and options.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Retirement, RetirementHook, Transport};
use crate::error::{Result, require_nonzero_options, require_option};
use crate::message::{Failure, limits};
use crate::runtime::Spawner;
use crate::timers::{Backoff, Breaker};
use crate::transaction::Transaction;

/// A named receiver outside the engine, and how sends to it are attempted.
///
/// The name is durable. The transport and the options are given each time that the engine opens.
/// Until they are, its sends wait under the retry timeout that it last had.
#[must_use]
pub struct Destination {
    pub(crate) name: String,
    pub(crate) transport: Option<Box<dyn Transport>>,
    pub(crate) hooks: Vec<RetirementHook>,
    pub(crate) backoff: Backoff,
    pub(super) capacity: u64,
    pub(super) max_in_flight: usize,
    pub(super) attempt_timeout: Duration,
    pub(super) breaker: Option<Breaker>,
    retry_timeout: Option<Duration>,
    transport_retry_timeout: Option<Duration>,
    transport_max_in_flight: usize,
    receiver_window: Option<Duration>,
}

impl Destination {
    /// A destination with no transport yet. Sends to it wait until it has one.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            transport: None,
            hooks: Vec::new(),
            backoff: Backoff::default(),
            capacity: 10_000_000,
            max_in_flight: 256,
            attempt_timeout: Duration::from_secs(30),
            breaker: Some(Breaker::default()),
            retry_timeout: None,
            transport_retry_timeout: None,
            transport_max_in_flight: usize::MAX,
            receiver_window: None,
        }
    }

    /// Sets the transport that carries its sends.
    pub fn transport(self, transport: impl Transport) -> Self {
        Self {
            transport_retry_timeout: transport.default_retry_timeout(),
            transport_max_in_flight: transport.max_in_flight().unwrap_or(usize::MAX),
            receiver_window: transport.receiver_window(),
            transport: Some(Box::new(transport)),
            ..self
        }
    }

    /// As [`Builder::on_retired`](crate::Builder::on_retired), for this destination's sends only.
    /// While the destination has not been added, a send that ends waits for the hook.
    pub fn on_retired(
        mut self,
        hook: impl Fn(&Retirement, &mut Transaction) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.push(Arc::new(hook));
        self
    }

    /// The maximum number of pending sends. The default is 10 million.
    pub fn capacity(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }

    /// The maximum number of attempts in flight. The default is 256, and the transport may allow
    /// fewer.
    pub fn max_in_flight(self, max_in_flight: usize) -> Self {
        Self { max_in_flight, ..self }
    }

    /// How long an attempt may go unanswered. The default is 30 seconds.
    pub fn attempt_timeout(self, attempt_timeout: Duration) -> Self {
        Self { attempt_timeout, ..self }
    }

    /// The delays between attempts. The default is 1 second, doubling to 64.
    pub fn backoff(self, backoff: Backoff) -> Self {
        Self { backoff, ..self }
    }

    /// For how long a send is attempted after it became due or was replayed. The default is the
    /// [transport's](Transport::default_retry_timeout), or else six sevenths of the
    /// window. For an onceward inbox it must be shorter than the window. That is the
    /// [receiver's](Transport::receiver_window) if the transport knows it, and else this engine's.
    pub fn retry_timeout(self, timeout: Duration) -> Self {
        Self { retry_timeout: Some(timeout), ..self }
    }

    /// Its circuit breaker, or `None` for none.
    pub fn breaker(self, breaker: impl Into<Option<Breaker>>) -> Self {
        Self { breaker: breaker.into(), ..self }
    }

    pub(crate) fn validate(&self, window: Duration, spawner: &Spawner) -> Result<()> {
        let name = &self.name;
        limits::check_name("destination name", name)?;
        spawner
            .check_present(name, self.transport.as_ref().is_some_and(|it| it.needs_spawner()))?;
        self.backoff.validate(name)?;
        self.breaker.map_or(Ok(()), |breaker| breaker.validate(name))?;
        let window = self.receiver_window.unwrap_or(window);
        let is_inbox = self.transport.as_ref().is_some_and(|transport| transport.is_inbox());
        require_option(!is_inbox || self.get_retry_timeout(window) < window, || {
            format!(
                "the `retry_timeout` of {name:?} must be shorter than the `window`, since it is an inbox"
            )
        })?;
        let zeros = [
            ("capacity", self.capacity == 0),
            ("max_in_flight", self.get_in_flight_limit() == 0),
            ("attempt_timeout", self.attempt_timeout.is_zero()),
            ("retry_timeout", self.retry_timeout == Some(Duration::ZERO)),
        ];
        require_nonzero_options(name, &zeros)
    }

    pub(super) fn get_in_flight_limit(&self) -> usize {
        self.max_in_flight.min(self.transport_max_in_flight)
    }

    /// Returns `false` if the retry timeout is left to a transport that is yet to be given.
    pub(crate) fn defines_retry_timeout(&self) -> bool {
        self.retry_timeout.is_some() || self.transport.is_some()
    }

    pub(crate) fn get_retry_timeout(&self, window: Duration) -> Duration {
        let window = self.receiver_window.unwrap_or(window);
        self.retry_timeout.or(self.transport_retry_timeout).unwrap_or(window - window / 7)
    }

    /// Returns `None` if there is no transport.
    pub(crate) fn honours_deliver_at(&self) -> Option<bool> {
        self.transport.as_ref().map(|transport| transport.honours_deliver_at())
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Destination").field("name", &self.name).finish_non_exhaustive()
    }
}

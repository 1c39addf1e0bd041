//! The client loops, which submit relays and record their latencies.
//!
//! The harness's overhead per relay is one clock read, three hashes and one increment in a
//! per-thread histogram. Clients share only the stop flag.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;

use crate::mode::Mode;
use crate::system::System;
use crate::systems::onceward::Onceward;
use crate::workload::Relay;

pub const MAX_IN_FLIGHT: usize = 1024;
const MAX_LATENCY: Duration = Duration::from_secs(3600);

pub struct Client<'a> {
    mode: Mode,
    /// The number of this client's next relay. Numbers are assigned to clients round-robin.
    next_number: u64,
    stop: &'a AtomicBool,
    /// One sample in nanoseconds for each committed relay.
    pub latencies: Histogram<u64>,
}

impl<'a> Client<'a> {
    pub fn new(mode: Mode, index: u64, stop: &'a AtomicBool) -> Result<Self> {
        let latencies = Histogram::new_with_max(MAX_LATENCY.as_nanos() as u64, 3)?;
        Ok(Self { mode, next_number: index, stop, latencies })
    }

    /// Starts each relay when the previous one has finished.
    pub fn run_blocking(&mut self, system: &impl System) -> Result<()> {
        let mut now = Instant::now();
        while !self.is_stopped() {
            system.relay(&self.next_relay())?;
            now = self.record_since(now);
        }
        Ok(())
    }

    /// Like [`run_blocking`](Self::run_blocking), but awaits each relay.
    pub async fn run_async(&mut self, system: &Onceward) -> Result<()> {
        let mut now = Instant::now();
        while !self.is_stopped() {
            system.relay_async(&self.next_relay()).await?;
            now = self.record_since(now);
        }
        Ok(())
    }

    /// Keeps `MAX_IN_FLIGHT` relays in flight, and waits for the oldest.
    pub fn run_pipelined(&mut self, system: &impl System) -> Result<()> {
        let mut in_flight = VecDeque::with_capacity(MAX_IN_FLIGHT);
        let mut now = Instant::now();
        loop {
            while in_flight.len() < MAX_IN_FLIGHT && !self.is_stopped() {
                in_flight.push_back((now, system.submit(&self.next_relay())?));
            }
            let Some((submitted, ticket)) = in_flight.pop_front() else { return Ok(()) };
            system.wait(ticket)?;
            now = self.record_since(submitted);
        }
    }

    /// Runs this client's share of `rate` arrivals per second from `start`. Latency is measured
    /// from the scheduled time and no arrival is skipped, which avoids coordinated omission.
    pub fn run_paced(
        &mut self,
        system: &impl System,
        start: Instant,
        duration: Duration,
        rate: f64,
    ) -> Result<()> {
        let arrival_count = (duration.as_secs_f64() * rate) as u64;
        while self.next_number < arrival_count {
            let due = start + Duration::from_secs_f64(self.next_number as f64 / rate);
            thread::sleep(due.saturating_duration_since(Instant::now()));
            system.relay(&self.next_relay())?;
            self.record_since(due);
        }
        Ok(())
    }

    fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    fn next_relay(&mut self) -> Relay {
        let relay = Relay::new(self.next_number, self.mode.key_count());
        self.next_number += self.mode.client_count();
        relay
    }

    /// Records a latency, and returns the time so that the next relay need not read the clock.
    fn record_since(&mut self, start: Instant) -> Instant {
        let now = Instant::now();
        self.latencies.saturating_record((now - start).as_nanos() as u64);
        now
    }
}

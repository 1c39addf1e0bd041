//! The summary of a run, medians over rounds, and the two output formats.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::support::compute_median;
use crate::system::Counters;

#[derive(Clone, Copy, Serialize)]
pub struct Summary {
    pub tx_per_s: f64,
    pub p50_us: f64,
    p99_us: f64,
    pub p999_us: f64,
    #[serde(flatten)]
    activity: Option<Activity>,
}

/// What a system that has [`Counters`] did while the clients ran.
#[derive(Clone, Copy, Serialize)]
struct Activity {
    tx_per_sync: f64,
    checkpoints: f64,
    compactions: f64,
}

impl Summary {
    /// Summarizes a run from its latencies in nanoseconds.
    pub fn new(latencies: &Histogram<u64>, elapsed: Duration, counters: Option<Counters>) -> Self {
        let micros = |quantile| latencies.value_at_quantile(quantile) as f64 / 1e3;
        Self {
            tx_per_s: (latencies.len() as f64 / elapsed.as_secs_f64()).round(),
            p50_us: micros(0.5),
            p99_us: micros(0.99),
            p999_us: micros(0.999),
            activity: counters.map(|counters| Activity {
                tx_per_sync: (latencies.len() as f64 / counters.syncs as f64 * 10.0).round() / 10.0,
                checkpoints: counters.checkpoints as f64,
                compactions: counters.compactions as f64,
            }),
        }
    }

    /// Returns the median of each field, computed independently. `rounds` must not be empty.
    pub fn median(rounds: &[Self]) -> Self {
        let median = |get_field: fn(&Self) -> f64| compute_median(rounds.iter().map(get_field));
        let activities: Option<Vec<_>> = rounds.iter().map(|round| round.activity).collect();
        Self {
            tx_per_s: median(|round| round.tx_per_s),
            p50_us: median(|round| round.p50_us),
            p99_us: median(|round| round.p99_us),
            p999_us: median(|round| round.p999_us),
            activity: activities.map(|rounds| Activity {
                tx_per_sync: compute_median(rounds.iter().map(|round| round.tx_per_sync)),
                checkpoints: compute_median(rounds.iter().map(|round| round.checkpoints)),
                compactions: compute_median(rounds.iter().map(|round| round.compactions)),
            }),
        }
    }
}

/// One result: a JSON object when serialized, and a row under [`Row::HEADING`] when displayed.
#[derive(Serialize)]
pub struct Row {
    pub system: &'static str,
    pub mode: String,
    #[serde(flatten)]
    pub summary: Summary,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub log_only: bool,
}

impl Row {
    pub const HEADING: &str =
        "mode        system             tx/s      p50 µs      p99 µs    p99.9 µs";
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Summary { tx_per_s, p50_us, p99_us, p999_us, activity } = self.summary;
        let note = match activity {
            Some(Activity { tx_per_sync, checkpoints, compactions }) => format!(
                "  ({tx_per_sync:.1} a sync, {checkpoints} checkpoints, {compactions} compactions)"
            ),
            None if self.log_only => "  (log only)".to_owned(),
            None => String::new(),
        };
        write!(f, "{:<12}{:<12}", self.mode, self.system)?;
        write!(f, "{tx_per_s:>11.0}{p50_us:>12.1}{p99_us:>12.1}{p999_us:>12.1}{note}")
    }
}

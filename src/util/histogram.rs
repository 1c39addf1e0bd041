//! A log-linear histogram with four buckets for each power of two.

use std::fmt;
use std::time::Duration;

/// Covers values up to more than 33 million. Larger values go in the last bucket.
const BUCKET_COUNT: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Histogram([u64; BUCKET_COUNT]);

impl Default for Histogram {
    fn default() -> Self {
        Self([0; BUCKET_COUNT])
    }
}

impl Histogram {
    pub(crate) fn record(&mut self, value: u64) {
        // Each value up to 7 has its own bucket. Above that, the top three bits select the bucket.
        let shift = value.max(4).ilog2() - 2;
        let bucket = (value >> shift) + 4 * u64::from(shift);
        self.0[(bucket as usize).min(BUCKET_COUNT - 1)] += 1;
    }

    pub(crate) fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|bucket| self.0[bucket].saturating_sub(earlier.0[bucket])))
    }

    /// Returns the upper bound and the count of each non-empty bucket.
    pub(crate) fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        let upper_bound = |bucket: u64| match (bucket / 4).checked_sub(1) {
            Some(shift) => ((bucket % 4 + 5) << shift) - 1,
            None => bucket,
        };
        (0..).map(upper_bound).zip(self.0).filter(|&(_, count)| count > 0)
    }
}

/// A cumulative latency histogram, accurate to within 25%.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Latencies(pub(crate) Histogram);

impl Latencies {
    pub(crate) fn record(&mut self, latency: Duration) {
        self.0.record(latency.as_micros() as u64);
    }

    /// Returns the samples recorded since the copy `earlier` was taken.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self(self.0.since(&earlier.0))
    }

    /// Returns the number of samples.
    pub fn count(&self) -> u64 {
        self.0.buckets().map(|(_, count)| count).sum()
    }

    /// Returns the latency at `quantile`, from 0 to 1, or `None` if there are no samples.
    pub fn quantile(&self, quantile: f64) -> Option<Duration> {
        let (rank, mut cumulative_count) =
            ((self.count() as f64 * quantile.clamp(0.0, 1.0)).ceil() as u64, 0);
        self.0.buckets().find_map(|(micros, count)| {
            cumulative_count += count;
            (cumulative_count >= rank).then(|| Duration::from_micros(micros))
        })
    }
}

impl fmt::Debug for Latencies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (median, p99) = (self.quantile(0.5), self.quantile(0.99));
        f.debug_struct("Latencies")
            .field("count", &self.count())
            .field("median", &median)
            .field("p99", &p99)
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_bound_is_within_25_percent_of_the_value() {
        for value in (0..5000).chain([1 << 20, 33_000_000]) {
            let mut histogram = Histogram::default();
            histogram.record(value);
            let (upper_bound, count) = histogram.buckets().next().unwrap();
            assert!(
                (value..=value + value / 4).contains(&upper_bound),
                "{value} became {upper_bound}"
            );
            assert_eq!(count, 1);
        }
    }

    #[test]
    fn since_excludes_earlier_samples() {
        let mut latencies = Latencies::default();
        latencies.record(Duration::from_secs(9));
        let earlier = latencies;
        for micros in [1, 2, 3, 7] {
            latencies.record(Duration::from_micros(micros));
        }
        let recent = latencies.since(&earlier);
        assert_eq!(recent.quantile(0.5), Some(Duration::from_micros(2)));
        assert_eq!(recent.quantile(1.0), Some(Duration::from_micros(7)));
        assert_eq!(earlier.since(&earlier).quantile(0.5), None);
    }
}

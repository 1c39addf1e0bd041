//! The admission floor, and a histogram of the times of the deduplication records in the index.
//!
//! ```text
//! | floor 8 | bucket count | for each bucket: oldest 8, newest 8, record count |
//! ```
//!
//! The counts are varints. The floor is only ever raised to the newest time of a bucket, so it
//! never exceeds the newest recorded time, however far the clock has jumped.

use crate::message::Timestamp;
use crate::store::key::Keyspace;
use crate::util::encoding::{Decoder, Encoder};

const MAX_BUCKETS: usize = 128;

/// Records that expire together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct TimeBucket {
    oldest: Timestamp,
    newest: Timestamp,
    record_count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::store) struct DedupRetention {
    floor: Timestamp,
    /// Sorted by `newest`, which is always above `floor`.
    buckets: Vec<TimeBucket>,
}

impl Default for DedupRetention {
    fn default() -> Self {
        Self::with_floor(Timestamp::MIN)
    }
}

impl DedupRetention {
    /// Starts with no records.
    pub(in crate::store) fn with_floor(floor: Timestamp) -> Self {
        Self { floor, buckets: Vec::new() }
    }

    pub(in crate::store) fn floor(&self) -> Timestamp {
        self.floor
    }

    /// Returns `false` only for a deduplication record that has expired.
    #[inline]
    pub(in crate::store) fn is_live(&self, key: &[u8], value: &[u8]) -> bool {
        !Keyspace::of(key).expires_at_floor() || decode_record_time(value) > self.floor
    }

    /// The earliest cutoff at which any record would expire.
    pub(in crate::store) fn earliest_cutoff(&self) -> Option<Timestamp> {
        self.buckets.first().map(|bucket| bucket.newest)
    }

    /// An upper bound on the live records: one that was extended counts once for each of its times.
    pub(in crate::store) fn count(&self) -> u64 {
        self.buckets.iter().map(|bucket| bucket.record_count).sum()
    }

    pub(super) fn add_times(&mut self, times: impl IntoIterator<Item = Timestamp>) {
        let (floor, mut width_micros) = (self.floor, 0);
        for time in times.into_iter().filter(|&time| time > floor) {
            match self.buckets.last_mut() {
                Some(last)
                    if time >= last.newest && micros_between(last.oldest, time) <= width_micros =>
                {
                    last.newest = time;
                    last.record_count += 1;
                }
                _ => self.buckets.push(TimeBucket { oldest: time, newest: time, record_count: 1 }),
            }
            if self.buckets.len() > 2 * MAX_BUCKETS {
                self.merge_buckets(&mut width_micros);
            }
        }
        self.merge_buckets(&mut width_micros);
    }

    /// Merges adjacent buckets into buckets of up to `width_micros`, which it doubles until at most
    /// `MAX_BUCKETS` remain.
    fn merge_buckets(&mut self, width_micros: &mut u64) {
        self.buckets.sort_by_key(|bucket| bucket.newest);
        loop {
            self.buckets.dedup_by(|later, earlier| {
                let oldest = earlier.oldest.min(later.oldest);
                let should_merge = micros_between(oldest, later.newest) <= *width_micros;
                if should_merge {
                    let record_count = earlier.record_count + later.record_count;
                    *earlier = TimeBucket { oldest, newest: later.newest, record_count };
                }
                should_merge
            });
            if self.buckets.len() <= MAX_BUCKETS {
                return;
            }
            *width_micros = width_micros.saturating_mul(2).max(1);
        }
    }

    /// Raises the floor over the buckets whose newest time is at or before `cutoff`.
    pub(super) fn expire_until(&mut self, cutoff: Timestamp) {
        let expired_count = self.buckets.partition_point(|bucket| bucket.newest <= cutoff);
        for bucket in self.buckets.drain(..expired_count) {
            self.floor = self.floor.max(bucket.newest);
        }
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_time(self.floor);
        out.put_varint(self.buckets.len() as u64);
        for bucket in &self.buckets {
            out.put_time(bucket.oldest);
            out.put_time(bucket.newest);
            out.put_varint(bucket.record_count);
        }
    }

    pub(super) fn decode(decoder: &mut Decoder<'_>) -> Option<Self> {
        let floor = decoder.time()?;
        let bucket_count = decoder.number().filter(|&count| count <= MAX_BUCKETS)?;
        let buckets = (0..bucket_count).map(|_| {
            let (oldest, newest) = (decoder.time()?, decoder.time()?);
            Some(TimeBucket { oldest, newest, record_count: decoder.count()? })
        });
        Some(Self { floor, buckets: buckets.collect::<Option<_>>()? })
    }
}

/// Returns the time at the start of a deduplication record's `value`.
#[inline]
pub(in crate::store) fn decode_record_time(value: &[u8]) -> Timestamp {
    Decoder(value).time().unwrap_or(Timestamp::MIN)
}

fn micros_between(left: Timestamp, right: Timestamp) -> u64 {
    left.as_micros().abs_diff(right.as_micros())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_far_future_record_does_not_delay_the_expiry_of_the_others() {
        let time = Timestamp::from_micros;
        let mut retention = DedupRetention::default();
        retention.add_times([time(1 << 60)]);
        for checkpoint in 0..100 {
            retention.add_times((0..1000).map(|index| time(checkpoint * 1000 + index)));
        }
        assert_eq!(retention.count(), 100_001);

        retention.expire_until(time(50_000));
        let floor = retention.floor().as_micros();
        assert!((48_000..=50_000).contains(&floor), "{floor}");
        assert_eq!(retention.count(), 100_000 - floor as u64);
    }
}

//! Wall-clock timestamps.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// A wall-clock time, in microseconds since the Unix epoch. Its text form is RFC 3339.
///
/// Arithmetic saturates, so `now + Duration::MAX` is [`Timestamp::MAX`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(i64);

impl Timestamp {
    /// The minimum timestamp.
    pub const MIN: Self = Self(i64::MIN);
    /// The maximum timestamp.
    pub const MAX: Self = Self(i64::MAX);

    /// Reads the system clock. Inside an engine, prefer [`Engine::now`](crate::Engine::now), which
    /// a test can control.
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    /// Creates a timestamp from microseconds since the Unix epoch.
    pub const fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    /// Returns the microseconds since the Unix epoch.
    pub const fn as_micros(self) -> i64 {
        self.0
    }

    /// Returns the time from `earlier` to `self`, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.max(earlier.0).abs_diff(earlier.0))
    }

    /// Returns the timestamp one microsecond later.
    pub(crate) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    fn to_datetime(self) -> Result<jiff::civil::DateTime, jiff::Error> {
        EPOCH.checked_add(jiff::SignedDuration::from_micros(self.0))
    }

    /// Returns an order-preserving encoding.
    pub(crate) fn to_bytes(self) -> [u8; 8] {
        (self.0 ^ i64::MIN).to_be_bytes()
    }

    pub(crate) fn from_bytes(bytes: [u8; 8]) -> Self {
        Self(i64::from_be_bytes(bytes) ^ i64::MIN)
    }
}

#[inline]
fn to_micros_saturating(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1_000_000).saturating_add(duration.subsec_micros().into())
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add_unsigned(to_micros_saturating(duration)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub_unsigned(to_micros_saturating(duration)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        match time.duration_since(UNIX_EPOCH) {
            Ok(after) => Self(0) + after,
            Err(before) => Self(0) - before.duration(),
        }
    }
}

/// The error for text that is not an RFC 3339 time.
#[derive(Clone, Debug, thiserror::Error)]
#[error("not an RFC 3339 time: {0}")]
pub struct ParseTimestampError(jiff::Error);

impl FromStr for Timestamp {
    type Err = ParseTimestampError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Parsed as `Pieces`, because the range of `jiff::Timestamp` ends a day before the year
        // 9999 does.
        let parse = || {
            let pieces = jiff::fmt::temporal::Pieces::parse(text)?;
            let (Some(time), Some(offset)) = (pieces.time(), pieces.to_numeric_offset()) else {
                return Err(jiff::Error::from_args(format_args!(
                    "expected a time of day and a UTC offset"
                )));
            };
            let local = pieces.date().to_datetime(time).duration_since(EPOCH);
            Ok(Self(local.as_micros() as i64 - i64::from(offset.seconds()) * 1_000_000))
        };
        parse().map_err(ParseTimestampError)
    }
}

const EPOCH: jiff::civil::DateTime = jiff::civil::date(1970, 1, 1).at(0, 0, 0, 0);

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_datetime() {
            Ok(time) => write!(f, "{time}Z"),
            Err(_) => write!(f, "{} µs from the Unix epoch", self.0),
        }
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Timestamp {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // Fails for a timestamp that could not be deserialized again.
        let time = self.to_datetime().map_err(serde::ser::Error::custom)?;
        serializer.collect_str(&format_args!("{time}Z"))
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Timestamp {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn parse_micros(text: &str) -> i64 {
        text.parse::<Timestamp>().unwrap().as_micros()
    }

    #[test]
    fn arithmetic_saturates() {
        assert_eq!(Timestamp(1) + Duration::MAX, Timestamp::MAX);
        assert_eq!(Timestamp(1) - Duration::MAX, Timestamp::MIN);
        assert_eq!(Timestamp::MAX.next(), Timestamp::MAX);
        assert_eq!(Timestamp::MAX.since(Timestamp::MIN), Duration::from_micros(u64::MAX));
        assert_eq!(Timestamp::MIN.since(Timestamp::MAX), Duration::ZERO);
    }

    #[test]
    fn encoding_preserves_order_and_round_trips() {
        let times = [i64::MIN, -256, -1, 0, 1, 256, i64::MAX].map(Timestamp);
        let bytes = times.map(Timestamp::to_bytes);
        assert!(bytes.is_sorted_by(|a, b| a < b));
        assert_eq!(bytes.map(Timestamp::from_bytes), times);
        assert_eq!(Timestamp(1).to_bytes(), [0x80, 0, 0, 0, 0, 0, 0, 1]);
    }

    #[test]
    fn system_times_convert_on_both_sides_of_the_epoch() {
        let times = [UNIX_EPOCH - SECOND, UNIX_EPOCH + SECOND].map(Timestamp::from);
        assert_eq!(times, [Timestamp(-1_000_000), Timestamp(1_000_000)]);
    }

    #[test]
    fn text_round_trips_over_all_four_digit_years() {
        for (text, micros) in [
            ("0000-01-01T00:00:00Z", -62_167_219_200_000_000),
            ("1969-12-31T23:59:59.999999Z", -1),
            ("2030-01-01T00:00:00.5Z", 1_893_456_000_500_000),
            ("9999-12-31T23:59:59.999999Z", 253_402_300_799_999_999),
        ] {
            assert_eq!((parse_micros(text), &*Timestamp(micros).to_string()), (micros, text));
        }
    }

    #[test]
    fn parsing_applies_the_offset_and_truncates_to_microseconds() {
        assert_eq!(parse_micros("1970-01-01T05:30:00+05:30"), 0);
        assert_eq!(parse_micros("1969-12-31T23:00:00-01:00"), 0);
        assert_eq!(parse_micros("1970-01-01T00:00:00.000001999Z"), 1);
    }

    #[test]
    fn ambiguous_or_invalid_text_is_rejected() {
        for text in ["", "now", "2030-01-01", "2030-01-01T00:00:00", "2030-02-30T00:00:00Z"] {
            assert!(text.parse::<Timestamp>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_timestamp_outside_the_calendar_range_can_be_displayed() {
        assert_eq!(Timestamp::MAX.to_string(), "9223372036854775807 µs from the Unix epoch");
    }

    #[cfg(feature = "serde")]
    #[test]
    fn serde_uses_the_text_form_and_rejects_out_of_range_timestamps() {
        let json = serde_json::to_string(&Timestamp(1)).unwrap();
        assert_eq!(json, r#""1970-01-01T00:00:00.000001Z""#);
        assert_eq!(serde_json::from_str::<Timestamp>(&json).unwrap(), Timestamp(1));
        assert!(serde_json::to_string(&Timestamp::MAX).is_err());
    }
}

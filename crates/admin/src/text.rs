//! Escaping control codes, and formatting and parsing numbers and times.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use onceward::Timestamp;

use crate::request::json_types::JsonTimestamp;

/// Returns `true` for a control code, a line separator, or a mark that reorders
/// the text around it.
fn is_terminal_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn replace_terminal_controls(
    text: &str,
    escape_character: impl Fn(char) -> String,
) -> Cow<'_, str> {
    if !text.contains(is_terminal_control) {
        return text.into();
    }
    text.chars()
        .map(|c| if is_terminal_control(c) { escape_character(c) } else { c.into() })
        .collect()
}

/// Escapes control codes as `\n` or `\u{1b}`. Backslashes stay, so that ids can be copied.
pub fn escape_text(text: &str) -> Cow<'_, str> {
    replace_terminal_controls(text, |c| c.escape_default().collect())
}

/// JSON need only escape the first 32 control codes. In compact JSON the rest can only be inside
/// strings, where escaping them changes no value.
pub fn escape_json(json: &str) -> Cow<'_, str> {
    replace_terminal_controls(json, |c| format!("\\u{:04x}", u32::from(c)))
}

/// Such as `1,234,567`.
pub fn format_count(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", format_count(count / 1000), count % 1000),
    }
}

/// Such as `1 dead letter` or `2,000 dead letters`.
pub fn pluralize_count(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", format_count(number as u64), if number == 1 { "" } else { "s" })
}

/// Such as `bank, mail and 7 more`.
pub fn summarize_names(names: &BTreeSet<String>) -> String {
    let first_names = Vec::from_iter(names.iter().take(2).map(String::as_str)).join(", ");
    match names.len() {
        ..=2 => first_names,
        count => format!("{first_names} and {} more", format_count(count as u64 - 2)),
    }
}

/// Such as `512 B` or `1.50 MiB`.
pub fn format_bytes(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.checked_ilog(1024).unwrap_or(0) {
        0 => format!("{bytes} B"),
        power => {
            format!("{:.2} {}", bytes as f64 / 1024_f64.powf(power.into()), UNITS[power as usize])
        }
    }
}

/// A duration in its two largest units.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// Such as `5m02s ago` or `in 3h00m`.
pub fn format_relative_time(JsonTimestamp(time): JsonTimestamp, now: Timestamp) -> String {
    if time > now {
        format!("in {}", format_duration(time.since(now)))
    } else {
        format!("{} ago", format_duration(now.since(time)))
    }
}

/// Formats `time` in full, and relative to `now`.
pub fn format_time(time: JsonTimestamp, now: Timestamp) -> String {
    format!("{} ({})", time.0, format_relative_time(time, now))
}

/// Parses a duration from 1 ms to 1 day.
pub fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let is_in_range = (Duration::from_millis(1)..=Duration::from_secs(86_400)).contains(&interval);
    if is_in_range { Ok(interval) } else { Err(format!("{text} is not from 1ms to 1day")) }
}

/// Parses a time, or a duration that long ago.
pub fn parse_past_time(text: &str) -> Result<JsonTimestamp, String> {
    parse_time(text, |duration| Timestamp::now() - duration)
}

/// Parses a time, or a duration from now.
pub fn parse_future_time(text: &str) -> Result<JsonTimestamp, String> {
    parse_time(text, |duration| Timestamp::now() + duration)
}

fn parse_time(
    text: &str,
    offset: impl FnOnce(Duration) -> Timestamp,
) -> Result<JsonTimestamp, String> {
    let time = text.parse().ok().or_else(|| humantime::parse_duration(text).ok().map(offset));
    time.map(JsonTimestamp).ok_or_else(|| {
        "expected a time such as 2030-01-31T09:00:00Z, or a duration such as 90m".into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_json_has_the_same_value() {
        let text = "\u{1b}[2J\u{7f}\u{9b}\u{202e}é\\";
        let json = serde_json::to_string(text).unwrap();
        assert_eq!(escape_json(&json), r#""\u001b[2J\u007f\u009b\u202eé\\""#);
        assert_eq!(serde_json::from_str::<String>(&escape_json(&json)).unwrap(), text);
    }

    #[test]
    fn counts_have_separators_and_sizes_have_units() {
        assert_eq!([0, 999, 1_002_003].map(format_count), ["0", "999", "1,002,003"]);
        let sizes = [0, 1023, 1536, u64::MAX].map(format_bytes);
        assert_eq!(sizes, ["0 B", "1023 B", "1.50 KiB", "16.00 EiB"]);
    }

    #[test]
    fn a_duration_has_its_two_largest_units() {
        let durations =
            [59, 61, 3660, 90_000].map(|seconds| format_duration(Duration::from_secs(seconds)));
        assert_eq!(durations, ["59s", "1m01s", "1h01m", "1d01h"]);
    }
}

//! Mapping an unsuccessful response to a retry.

use std::num::IntErrorKind;
use std::time::{Duration, SystemTime};

use axum::http::header::{DATE, RETRY_AFTER};
use axum::http::{Response, StatusCode};
use httpdate::parse_http_date;
use onceward::Report;

use crate::headers::get_single_header;

/// Prevents a busy loop on `Retry-After: 0` or a date in the past.
const MIN_RETRY_AFTER: Duration = Duration::from_secs(1);

/// Returns the error text to store. Omits the response's own text, which may contain a secret.
pub(crate) fn describe_status(status: StatusCode) -> String {
    format!("the receiver answered HTTP {status}")
}

/// Returns a report that requests a retry. Only a 5xx counts against the circuit breaker: any other
/// status shows that the receiver is available, and one rejected message must not block the others.
pub(crate) fn build_retry_report<B>(response: &Response<B>, reason: String) -> Report {
    let is_failure = response.status().is_server_error();
    let report = if is_failure { Report::failure(reason) } else { Report::declined(reason) };
    report.with_retry_after(get_retry_delay(response))
}

/// Returns the delay that `response` requests: the longest valid `Retry-After`, or the minimum for a
/// 429 without one. A date is relative to the response's `Date`, which cancels clock skew.
pub(crate) fn get_retry_delay<B>(response: &Response<B>) -> Option<Duration> {
    let headers = response.headers();
    let date = get_single_header(headers, DATE).and_then(|date| parse_http_date(date).ok());
    let now = date.unwrap_or_else(SystemTime::now);
    let values = headers.get_all(RETRY_AFTER).into_iter().filter_map(|value| value.to_str().ok());
    let delay = values.filter_map(|value| parse_retry_after(value, now)).max();
    let is_rate_limited = response.status() == StatusCode::TOO_MANY_REQUESTS;
    delay.or(is_rate_limited.then_some(MIN_RETRY_AFTER)).map(|delay| delay.max(MIN_RETRY_AFTER))
}

fn parse_retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    match value.parse::<u32>() {
        Ok(seconds) => Some(Duration::from_secs(seconds.into())),
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => {
            Some(Duration::from_secs(u32::MAX.into()))
        }
        Err(_) => Some(parse_http_date(value).ok()?.duration_since(now).unwrap_or_default()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_delay_seconds(status: u16, values: &[&str]) -> Option<u64> {
        let builder =
            Response::builder().status(status).header(DATE, "Thu, 01 Jan 1970 00:01:00 GMT");
        let builder =
            values.iter().fold(builder, |builder, value| builder.header(RETRY_AFTER, *value));
        get_retry_delay(&builder.body(()).unwrap()).map(|delay| delay.as_secs())
    }

    #[test]
    fn retry_after_is_parsed_as_seconds_or_a_date_and_is_never_zero() {
        for (value, expected) in [
            ("120", Some(120)),
            ("Thu, 01 Jan 1970 00:10:00 GMT", Some(540)),
            ("Thursday, 01-Jan-70 00:10:00 GMT", Some(540)),
            ("Thu Jan  1 00:10:00 1970", Some(540)),
            ("Thu, 01 Jan 1970 00:00:00 GMT", Some(1)),
            ("0", Some(1)),
            ("99999999999999999999999", Some(u32::MAX.into())),
            ("-5", None),
            ("soon", None),
        ] {
            assert_eq!(get_delay_seconds(503, &[value]), expected, "{value}");
        }
    }

    #[test]
    fn the_longest_retry_after_applies_and_429_implies_the_minimum() {
        assert_eq!(get_delay_seconds(503, &["5", "soon", "60", "7"]), Some(60));
        assert_eq!(get_delay_seconds(429, &[]), Some(1));
        assert_eq!(get_delay_seconds(503, &[]), None);
    }
}

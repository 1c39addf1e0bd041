//! Reading HTTP headers.

use axum::http::HeaderMap;
use axum::http::header::{AsHeaderName, CONTENT_ENCODING, CONTENT_TYPE, TRANSFER_ENCODING};

/// Returns the value of `name` if it occurs exactly once and is UTF-8. With two values, a proxy and
/// this server could disagree about which applies.
pub(crate) fn get_single_header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    let mut values = headers.get_all(name).into_iter();
    let value = values.next().filter(|_| values.next().is_none())?;
    str::from_utf8(value.as_bytes()).ok()
}

/// Returns the content and transfer codings that hyper has not removed, in lowercase, in the order
/// in which they were applied.
pub(crate) fn list_codings(headers: &HeaderMap) -> Vec<String> {
    [CONTENT_ENCODING, TRANSFER_ENCODING]
        .into_iter()
        .flat_map(|name| headers.get_all(name))
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
        .map(|coding| String::from_utf8_lossy(coding.trim_ascii()).to_ascii_lowercase())
        .filter(|coding| !matches!(coding.as_str(), "" | "identity" | "chunked"))
        .collect()
}

/// Returns `content_type` in lowercase, without its parameters.
pub(crate) fn parse_media_type(content_type: &str) -> String {
    content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

/// Returns the media type of `Content-Type`, or an empty string if there is none.
pub(crate) fn get_media_type(headers: &HeaderMap) -> String {
    get_single_header(headers, CONTENT_TYPE).map_or_default(parse_media_type)
}

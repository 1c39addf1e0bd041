//! Defences against other sites: DNS rebinding, cross-site requests, framing and injected content.

use std::net::IpAddr;

use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, ORIGIN, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

pub(crate) fn add_security_headers(headers: &mut HeaderMap) {
    headers.entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    // `no-referrer` would also make the `Origin` of the dashboard's own forms `null`.
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
    ] {
        headers.insert(name, HeaderValue::from_static(value));
    }
}

/// Returns the host and the port that the request names. HTTP/2 has them in the URI.
fn get_authority(request: &Parts) -> Option<Authority> {
    request
        .uri
        .authority()
        .cloned()
        .or_else(|| request.headers.get(HOST)?.to_str().ok()?.parse().ok())
}

/// Another site can point its own name at this server, but cannot serve its pages from this
/// server's address or from `localhost`.
pub(crate) fn check_host(request: &Parts, allowed_hosts: &[String]) -> Result<(), String> {
    let authority = get_authority(request).ok_or("The request has no valid Host header.")?;
    let host = authority.host();
    let is_allowed = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || allowed_hosts
            .iter()
            .map(String::as_str)
            .chain(["localhost"])
            .any(|it| it.eq_ignore_ascii_case(host));
    is_allowed.ok_or_else(|| {
        format!("The host {host:?} is not allowed. Use an IP address, or pass this name to Dashboard::allow_host.")
    })
}

/// Browsers send `Sec-Fetch-Site` to HTTPS and loopback origins, and `Origin` with every POST.
pub(crate) fn is_same_origin(request: &Parts) -> bool {
    if let Some(site) = request.headers.get("sec-fetch-site") {
        return site == "same-origin";
    }
    let origin = request.headers.get(ORIGIN).and_then(|it| it.to_str().ok()?.split_once("://"));
    origin.zip(get_authority(request)).is_some_and(|((_, origin), authority)| authority == origin)
}

/// Returns `true` if the page that made a POST was served over HTTPS, perhaps by a proxy.
pub(crate) fn is_https(request: &Parts) -> bool {
    request.headers.get(ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https://"))
}

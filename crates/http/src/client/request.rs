//! Building requests.

use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING, USER_AGENT};
use axum::http::{HeaderValue, Method, Request, Uri};
use bytes::Bytes;

use crate::error::{Error, Result};

const USER_AGENT_VALUE: &str = concat!("onceward/", env!("CARGO_PKG_VERSION"));

pub(crate) fn parse_url(text: &str) -> Result<Uri> {
    let url: Uri = text.parse().map_err(|_| Error::InvalidUrl("the syntax is invalid"))?;
    validate_url(&url)?;
    Ok(url)
}

/// Rejects a URL that hyper would silently alter: it drops the userinfo, and replaces a port that
/// is out of range with the scheme's default.
pub(super) fn validate_url(url: &Uri) -> Result<()> {
    let authority = url.authority().map_or("", |authority| authority.as_str());
    let cause = match url.host().unwrap_or_default() {
        _ if !matches!(url.scheme_str(), Some("http" | "https")) => {
            "the scheme must be http or https"
        }
        "" => "the host is missing",
        _ if authority.contains('@') => "a user name or password is not allowed",
        host if host != authority && url.port().is_none() => {
            "the port must be a number from 0 to 65535"
        }
        _ => return Ok(()),
    };
    Err(Error::InvalidUrl(cause))
}

pub(crate) fn build_post_request(
    url: &Uri,
    content_type: HeaderValue,
    body: Bytes,
) -> Request<Bytes> {
    let mut request = Request::new(body);
    *request.method_mut() = Method::POST;
    *request.uri_mut() = url.clone();
    request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(USER_AGENT_VALUE));
    request.headers_mut().insert(CONTENT_TYPE, content_type);
    request
}

/// Sets `Content-Length` from the body. hyper omits it for an empty body, but RFC 9110 (8.6) expects
/// it with every method that defines content, and servers answer 411 without it.
pub(super) fn set_content_length(request: &mut Request<Bytes>) {
    let length = request.body().len();
    let defines_content = matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH);
    let headers = request.headers_mut();
    headers.remove(TRANSFER_ENCODING);
    if length > 0 || defines_content {
        headers.insert(CONTENT_LENGTH, length.into());
    } else {
        headers.remove(CONTENT_LENGTH);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_url_rejects_urls_that_hyper_would_alter() {
        let urls = [
            "",
            "/hook",
            "localhost:80",
            "ftp://localhost/",
            "http://:80/",
            "http://user:password@localhost/",
            "http://localhost:65536/",
            "http://localhost/a\r\nHost: b",
        ];
        for url in urls {
            assert!(matches!(parse_url(url), Err(Error::InvalidUrl(_))), "{url:?}");
        }
        assert_eq!(parse_url("https://[::1]:8443/a?b").unwrap().port_u16(), Some(8443));
    }
}

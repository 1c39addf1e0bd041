//! Bearer token authentication.

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Uri};

use super::Refusal;
use crate::headers::get_single_header;
use crate::secret::Keyring;

/// The authentication that a route requires. There is no default: choose a token, or explicitly
/// none.
#[derive(Clone, Debug)]
pub struct Access(Option<Keyring>);

impl Access {
    /// Requires `Authorization: Bearer` with the given secret, or with any secret of the given
    /// keyring.
    pub fn bearer(tokens: impl Into<Keyring>) -> Self {
        Self(Some(tokens.into()))
    }

    /// Requires no authentication. Use this when another layer authenticates, such as mutual TLS.
    pub fn anyone() -> Self {
        Self(None)
    }

    /// Returns a 401 error unless `headers` contain the required credential.
    pub fn check(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let token = get_single_header(headers, AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("Bearer"))
            .map(|(_, token)| token.trim_start_matches(' '));
        self.check_token(token)
    }

    /// Like [`check`](Self::check), but also accepts one `access_token` query parameter
    /// (RFC 6750, 2.3).
    pub(crate) fn check_header_or_query(
        &self,
        headers: &HeaderMap,
        uri: &Uri,
    ) -> Result<(), Refusal> {
        self.check(headers).or_else(|_| {
            let parameters = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
            let mut tokens = parameters.filter(|(name, _)| name == "access_token");
            let token = tokens.next().filter(|_| tokens.next().is_none());
            self.check_token(token.as_ref().map(|(_, token)| token.as_ref()))
        })
    }

    fn check_token(&self, offered: Option<&str>) -> Result<(), Refusal> {
        let Some(tokens) = &self.0 else { return Ok(()) };
        if tokens.verifies(offered.as_slice(), |token| token.as_bytes().to_vec()) {
            Ok(())
        } else {
            Err(Refusal::unauthenticated("Bearer", "the bearer token is missing or invalid"))
        }
    }
}

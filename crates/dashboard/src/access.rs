//! Credentials, and the sessions that they open.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use axum::http::header::COOKIE;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;

pub(crate) const COOKIE_NAME: &str = "onceward_session";
/// Too long to guess, so that failed sign-ins need no rate limit.
const MIN_TOKEN_BYTES: usize = 16;
const SESSION_LIFETIME: Duration = Duration::from_hours(12);
/// One more sign-in ends the oldest session.
const MAX_SESSION_COUNT: usize = 1000;

/// Who may use a dashboard. There is no default: choose a token, or explicitly none.
pub struct Access {
    credential: Credential,
    sessions: Mutex<VecDeque<Session>>,
}

enum Credential {
    None,
    Token(String),
    /// Empty once it has been used.
    OneTime(Mutex<Option<String>>),
}

struct Session {
    id: String,
    /// `None` for the session of a one-time token, which could not be opened again.
    expires_at: Option<Instant>,
}

/// How a visitor without a session gets one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SignInMethod {
    Form,
    Link,
}

/// Why an [`Access`] could not be created.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AccessError {
    /// The token has this many bytes, which is too few.
    #[error("the dashboard's token has {0} bytes, expected at least {MIN_TOKEN_BYTES}")]
    TokenTooShort(usize),
    /// The operating system gave no random bytes.
    #[error("cannot generate a random token: {0}")]
    Random(#[source] std::io::Error),
}

pub(crate) fn generate_token() -> Result<String, AccessError> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| AccessError::Random(error.into()))?;
    Ok(hex::encode(bytes))
}

fn is_same_secret(expected: &str, offered: &str) -> bool {
    expected.as_bytes().ct_eq(offered.as_bytes()).into()
}

fn list_session_ids(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let cookies =
        headers.get_all(COOKIE).iter().flat_map(|it| it.as_bytes().split(|&byte| byte == b';'));
    cookies.filter_map(|it| {
        str::from_utf8(it).ok()?.trim().strip_prefix(COOKIE_NAME)?.strip_prefix('=')
    })
}

impl Access {
    /// Requires signing in with `token`, which must have at least 16 bytes and should be random.
    /// Whitespace around it is ignored. A session lasts 12 hours, or until the process exits.
    pub fn token(token: impl AsRef<str>) -> Result<Self, AccessError> {
        match token.as_ref().trim() {
            token if token.len() < MIN_TOKEN_BYTES => Err(AccessError::TokenTooShort(token.len())),
            token => Ok(Self::new(Credential::Token(token.to_owned()))),
        }
    }

    /// Returns an access for one browser, and the link that signs it in. The link is relative to the
    /// dashboard's path, and works once.
    pub fn one_time_link() -> Result<(Self, String), AccessError> {
        let token = generate_token()?;
        let link = format!("sign-in?token={token}");
        Ok((Self::new(Credential::OneTime(Mutex::new(Some(token)))), link))
    }

    /// Requires no credential. Use this only behind a layer that authenticates every request.
    pub fn anyone() -> Self {
        Self::new(Credential::None)
    }

    fn new(credential: Credential) -> Self {
        Self { credential, sessions: Mutex::default() }
    }

    /// Returns `None` if no session is needed.
    pub(crate) fn get_sign_in_method(&self) -> Option<SignInMethod> {
        match self.credential {
            Credential::None => None,
            Credential::Token(_) => Some(SignInMethod::Form),
            Credential::OneTime(_) => Some(SignInMethod::Link),
        }
    }

    pub(crate) fn is_authorized(&self, headers: &HeaderMap) -> bool {
        let (sessions, now) = (self.sessions.lock(), Instant::now());
        let is_open = |id| {
            let mut open = sessions.iter().filter(|it| it.expires_at.is_none_or(|time| now < time));
            open.any(|session| is_same_secret(&session.id, id))
        };
        matches!(self.credential, Credential::None) || list_session_ids(headers).any(is_open)
    }

    /// Returns the id of a new session, or `None` if `offered` is not the token.
    pub(crate) fn sign_in(&self, offered: &str) -> Result<Option<String>, AccessError> {
        let (id, offered) = (generate_token()?, offered.trim());
        let expires_at = match &self.credential {
            Credential::Token(token) if is_same_secret(token, offered) => {
                Some(Instant::now() + SESSION_LIFETIME)
            }
            Credential::OneTime(token)
                if token.lock().take_if(|it| is_same_secret(it, offered)).is_some() =>
            {
                None
            }
            _ => return Ok(None),
        };
        let mut sessions = self.sessions.lock();
        sessions.push_front(Session { id: id.clone(), expires_at });
        sessions.truncate(MAX_SESSION_COUNT);
        Ok(Some(id))
    }

    pub(crate) fn sign_out(&self, headers: &HeaderMap) {
        self.sessions
            .lock()
            .retain(|it| !list_session_ids(headers).any(|id| is_same_secret(&it.id, id)));
    }
}

/// Omits the token.
impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_ends_at_its_expiry() {
        let access = Access::token("0123456789abcdef").unwrap();
        let id = access.sign_in("0123456789abcdef").unwrap().unwrap();
        let headers =
            HeaderMap::from_iter([(COOKIE, format!("a=b; {COOKIE_NAME}={id}").parse().unwrap())]);
        assert!(access.is_authorized(&headers));
        access.sessions.lock()[0].expires_at = Some(Instant::now());
        assert!(!access.is_authorized(&headers));
    }
}

//! The HTTP client that every transport uses.
//!
//! It wraps hyper's pooling client, which does not handle proxies, redirects, cookies or
//! compression, and repeats a request only if no byte of it was written. This module adds the
//! timeout and the response size limit.

mod address_guard;
mod body;
mod connector;
mod request;
mod response;
mod sender;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::http::header::ACCEPT_ENCODING;
use axum::http::{HeaderValue, Request, Response};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use onceward::BoxError;
use rustls::{ClientConfig, RootCertStore};
use tokio::runtime::Handle;
use tokio::time::timeout;

pub use address_guard::{AddressGuard, is_public};
pub(crate) use body::BodyError;
pub(crate) use request::{build_post_request, parse_url};
pub(crate) use response::{build_retry_report, describe_status, get_retry_delay};
pub(crate) use sender::RequestSender;

use crate::error::{Error, Result};
use crate::tls::{HTTP_1_1, create_crypto_provider, parse_certificates};
use body::decode_body;
use connector::Connector;
use request::{set_content_length, validate_url};

/// Shorter than the 5 seconds after which many servers close an idle connection, so that a request
/// rarely races with the close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

type Pool = legacy::Client<Connector, Full<Bytes>>;

/// A pool of HTTP/1.1 connections, and the runtime that drives them. Clones share both.
///
/// The client follows no redirect and uses no proxy. Retries are left to the engine.
#[derive(Clone)]
pub struct Client {
    runtime: Handle,
    timeout: Duration,
    tls: Arc<ClientConfig>,
    guard: AddressGuard,
    pool: Pool,
}

impl Client {
    /// Creates a client with the default options, on the current Tokio runtime.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Returns a builder with the default options.
    pub fn builder() -> ClientBuilder {
        ClientBuilder { runtime: None, timeout: Duration::from_secs(20), tls: None }
    }

    /// Returns a client with the same options and its own pool, which connects only to addresses
    /// that `guard` allows. [`Webhooks`](crate::Webhooks) calls this itself.
    #[must_use]
    pub fn guarded(&self, guard: AddressGuard) -> Self {
        Self { pool: build_pool(&self.tls, &guard, self.timeout), guard, ..self.clone() }
    }

    pub(crate) fn guard(&self) -> &AddressGuard {
        &self.guard
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// Sends `request` and reads a response body of at most `max_body_bytes`. Returns the response
    /// head even if the body cannot be read, since the status may show that the request took effect.
    pub(crate) async fn execute(
        &self,
        mut request: Request<Bytes>,
        max_body_bytes: usize,
    ) -> Result<Response<Result<Bytes, BodyError>>, BoxError> {
        validate_url(request.uri())?;
        self.guard.check_literal(request.uri())?;
        set_content_length(&mut request);
        // An application that asks for a coding itself also decodes it.
        let should_decode = !request.headers().contains_key(ACCEPT_ENCODING);
        if should_decode {
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }

        let started = tokio::time::Instant::now();
        let timeout_message = |_| format!("no complete response within {:?}", self.timeout);
        let response = timeout(self.timeout, self.pool.request(request.map(Full::new)));
        let (mut head, body) = response.await.map_err(timeout_message)??.into_parts();
        let time_left = self.timeout.saturating_sub(started.elapsed());
        let body = match timeout(time_left, Limited::new(body, max_body_bytes).collect()).await {
            Ok(Ok(body)) if should_decode => {
                decode_body(&mut head.headers, body.to_bytes(), max_body_bytes)
            }
            Ok(Ok(body)) => Ok(body.to_bytes()),
            Ok(Err(error)) if error.is::<LengthLimitError>() => {
                Err(BodyError::TooLarge(max_body_bytes))
            }
            Ok(Err(error)) => Err(BodyError::Incomplete(error.to_string())),
            Err(elapsed) => Err(BodyError::Incomplete(timeout_message(elapsed))),
        };
        Ok(Response::from_parts(head, body))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}

fn build_pool(tls: &Arc<ClientConfig>, guard: &AddressGuard, timeout: Duration) -> Pool {
    legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .build(Connector::new(tls, guard, timeout))
}

/// A [`Client`]'s options.
#[derive(Debug)]
#[must_use]
pub struct ClientBuilder {
    runtime: Option<Handle>,
    timeout: Duration,
    tls: Option<ClientConfig>,
}

impl ClientBuilder {
    /// The runtime that runs requests, with its I/O and time drivers enabled. The default is the
    /// current runtime.
    pub fn runtime(self, runtime: Handle) -> Self {
        Self { runtime: Some(runtime), ..self }
    }

    /// The timeout of a request, from name resolution to the last byte of the response. Keep it
    /// below the destination's `attempt_timeout`. The default is 20 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Trusts only the certificates in `pem`. The default is Mozilla's root certificates.
    pub fn trust_only(self, pem: impl AsRef<[u8]>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in parse_certificates(pem.as_ref())? {
            roots.add(certificate).map_err(Error::tls)?;
        }
        Ok(self.tls(build_tls_config(roots)?))
    }

    /// Uses a custom TLS configuration, such as one with a client certificate.
    pub fn tls(self, mut config: ClientConfig) -> Self {
        config.alpn_protocols = vec![HTTP_1_1.to_vec()];
        Self { tls: Some(config), ..self }
    }

    /// Builds the client.
    pub fn build(self) -> Result<Client> {
        let Self { runtime, timeout, tls } = self;
        let runtime = runtime.or_else(|| Handle::try_current().ok()).ok_or(Error::NoRuntime)?;
        let build_default_config =
            || build_tls_config(webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect());
        let tls = Arc::new(tls.map_or_else(build_default_config, Ok)?);
        let guard = AddressGuard::new(|_| true);
        Ok(Client { runtime, timeout, pool: build_pool(&tls, &guard, timeout), tls, guard })
    }
}

fn build_tls_config(roots: RootCertStore) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(create_crypto_provider())
        .with_safe_default_protocol_versions();
    Ok(builder.map_err(Error::tls)?.with_root_certificates(roots).with_no_client_auth())
}

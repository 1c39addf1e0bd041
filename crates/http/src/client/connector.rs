//! Opening connections.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::http::Uri;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use onceward::BoxError;
use rustls::ClientConfig;
use tower_service::Service;

use super::address_guard::{AddressGuard, Resolver};

type InnerConnector = HttpsConnector<HttpConnector<Resolver>>;

/// Opens TCP or TLS connections, each with its own timeout. The request timeout is not sufficient:
/// if another connection becomes idle first, the pool continues to open this one in the background.
#[derive(Clone)]
pub(super) struct Connector {
    inner: InnerConnector,
    timeout: Duration,
}

impl Connector {
    pub(super) fn new(tls: &Arc<ClientConfig>, guard: &AddressGuard, timeout: Duration) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(Resolver(guard.clone()));
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // hyper divides this timeout among a host's addresses, so an unresponsive one cannot use
        // all of it.
        tcp.set_connect_timeout(Some(timeout));
        Self { inner: HttpsConnector::from((tcp, tls.clone())), timeout }
    }
}

impl Service<Uri> for Connector {
    type Response = <InnerConnector as Service<Uri>>::Response;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let connection = tokio::time::timeout(self.timeout, self.inner.call(url));
        Box::pin(async { connection.await? })
    }
}

//! The HTTP server, and the request handling shared by all routes.

mod access;
mod body;
mod budget;
mod refusal;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use onceward::BoxError;
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower_service::Service;

pub use access::Access;
pub(crate) use body::BodyLimits;
pub(crate) use budget::BodyBudget;
pub use refusal::Refusal;

use crate::error::{Error, Result};
use crate::tls::{HTTP_1_1, create_crypto_provider, parse_certificates};

/// The delay after `accept` fails, which it does repeatedly while no file descriptor is available.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// The read buffer of one connection, which also limits the size of a request head.
const MAX_BUFFER_BYTES: usize = 128 << 10;

/// Serves an axum [`Router`] over HTTP/1.1, with optional TLS, a connection limit and timeouts.
///
/// Handlers can extract `ConnectInfo<SocketAddr>`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Server {
    router: Router,
    tls: Option<Arc<ServerConfig>>,
    head_timeout: Duration,
    shutdown_timeout: Duration,
    max_connections: usize,
}

impl Server {
    /// Creates a plain HTTP server with the default options.
    pub fn new(router: Router) -> Self {
        Self {
            router,
            tls: None,
            head_timeout: Duration::from_secs(10),
            shutdown_timeout: Duration::from_secs(10),
            max_connections: 10_000,
        }
    }

    /// Serves HTTPS, with a certificate chain and its private key in PEM.
    pub fn certificate(self, chain: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Result<Self> {
        let chain = parse_certificates(chain.as_ref())?;
        // The parser's error can quote the key.
        let key = PrivateKeyDer::from_pem_slice(key.as_ref())
            .map_err(|_| Error::tls("the PEM text contains no valid private key"))?;
        let builder = ServerConfig::builder_with_provider(create_crypto_provider())
            .with_safe_default_protocol_versions()
            .map_err(Error::tls)?
            .with_no_client_auth();
        Ok(self.tls(builder.with_single_cert(chain, key).map_err(Error::tls)?))
    }

    /// Serves HTTPS with a custom configuration, such as one that requires client certificates.
    pub fn tls(self, mut config: ServerConfig) -> Self {
        config.alpn_protocols = vec![HTTP_1_1.to_vec()];
        Self { tls: Some(Arc::new(config)), ..self }
    }

    /// The timeout for the TLS handshake, and for receiving each request head. The default is 10
    /// seconds, and the maximum is 24 hours.
    pub fn head_timeout(self, timeout: Duration) -> Self {
        // hyper adds the timeout to the current `Instant`, which must not overflow.
        Self { head_timeout: timeout.min(Duration::from_hours(24)), ..self }
    }

    /// The time that requests in progress have to finish at shutdown. The default is 10 seconds.
    pub fn shutdown_timeout(self, shutdown_timeout: Duration) -> Self {
        Self { shutdown_timeout, ..self }
    }

    /// The maximum number of open connections, at least 1. Further connections wait in the listen
    /// backlog. Keep it below the process's file descriptor limit, since the engine also opens
    /// files. The default is 10,000.
    pub fn max_connections(self, connections: usize) -> Self {
        Self { max_connections: connections.max(1), ..self }
    }

    /// Serves until this future is dropped, which closes every connection.
    pub async fn serve(self, listener: TcpListener) {
        self.serve_until(listener, std::future::pending()).await;
    }

    /// Serves until `shutdown` completes, and then lets the requests in progress finish.
    pub async fn serve_until(self, listener: TcpListener, shutdown: impl Future<Output = ()>) {
        let (server, mut shutdown) = (Arc::new(self), pin!(shutdown));
        let (stop_sender, stop_receiver) = watch::channel(());
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                () = &mut shutdown => break,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < server.max_connections => {
                    match accepted {
                        Ok((stream, client_address)) => {
                            connections.spawn(server.clone().handle_connection(stream, client_address, stop_receiver.clone()));
                        }
                        Err(error) => {
                            tracing::warn!(%error, "cannot accept a connection");
                            sleep(ACCEPT_RETRY_DELAY).await;
                        }
                    }
                }
            }
        }
        drop((listener, stop_sender));
        let join_all = async { while connections.join_next().await.is_some() {} };
        if timeout(server.shutdown_timeout, join_all).await.is_err() {
            tracing::warn!("requests were still in progress at the end of the shutdown timeout");
        }
    }

    async fn handle_connection(
        self: Arc<Self>,
        stream: TcpStream,
        client_address: SocketAddr,
        stop: watch::Receiver<()>,
    ) {
        let connection = async {
            stream.set_nodelay(true)?;
            let Some(tls) = self.tls.clone() else {
                return self.serve_requests(stream, client_address, stop).await;
            };
            let stream =
                timeout(self.head_timeout, TlsAcceptor::from(tls).accept(stream)).await??;
            self.serve_requests(stream, client_address, stop).await
        };
        if let Err(error) = connection.await {
            tracing::debug!(client = %client_address, %error, "a connection failed");
        }
    }

    async fn serve_requests(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        client_address: SocketAddr,
        mut stop: watch::Receiver<()>,
    ) -> Result<(), BoxError> {
        let router = self.router.clone();
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(ConnectInfo(client_address));
            router.clone().call(request)
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(self.head_timeout);
        builder.max_buf_size(MAX_BUFFER_BYTES);
        let mut connection =
            pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
        tokio::select! {
            result = &mut connection => return Ok(result?),
            _ = stop.changed() => connection.as_mut().graceful_shutdown(),
        }
        Ok(connection.await?)
    }
}

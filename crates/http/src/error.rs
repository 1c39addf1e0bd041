//! Configuration errors.

/// The result of a configuration call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of a failed configuration call. No message includes a URL or a secret.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A URL is invalid or unsupported.
    #[error("invalid URL: {0}")]
    InvalidUrl(&'static str),

    /// A secret is empty, or has an invalid encoding or length.
    #[error("invalid secret: {0}")]
    InvalidSecret(&'static str),

    /// A certificate or a private key is invalid.
    #[error("cannot set up TLS: {0}")]
    Tls(String),

    /// A client needs a Tokio runtime. Build it inside one, or call
    /// [`ClientBuilder::runtime`](crate::ClientBuilder::runtime).
    #[error("no Tokio runtime is running on this thread, and `ClientBuilder::runtime` was not set")]
    NoRuntime,

    /// The operating system's random number generator failed. The call can be retried.
    #[error("the operating system's random number generator failed")]
    NoRandomness,

    /// The address is not public. Use another, or allow it in the [guard](crate::AddressGuard).
    #[error("{0} is not a public address")]
    NotPublic(std::net::IpAddr),

    /// A webhook endpoint with this name exists. Update it, or remove it first.
    #[error("there is already a webhook endpoint named {0:?}")]
    EndpointExists(String),

    /// No webhook endpoint has this name. Add it first.
    #[error("there is no webhook endpoint named {0:?}")]
    NoEndpoint(String),

    /// The engine returned an error.
    #[error(transparent)]
    Engine(#[from] onceward::Error),
}

impl Error {
    pub(crate) fn tls(cause: impl std::fmt::Display) -> Self {
        Self::Tls(cause.to_string())
    }
}

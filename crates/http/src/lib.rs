//! HTTP for [`onceward`], on axum, hyper and rustls.
//!
//! | To | Use |
//! |---|---|
//! | send to an inbox of another engine | [`Peer`] here, and [`PeerRouter`] there |
//! | send webhooks to customers | [`Webhooks`] |
//! | call a third-party API | [`Api`] |
//! | receive webhooks or CloudEvents into an inbox | [`WebhookRoute`] with a [`Scheme`] |
//! | make your own endpoints idempotent | [`Idempotency`] |
//!
//! Every transport sends through a [`Client`]. A [`Server`] serves the routes, optionally with TLS.

mod api;
mod client;
mod encoding;
mod error;
mod headers;
mod id_encoding;
mod idempotency;
mod peer;
mod secret;
mod server;

mod tls;
mod trace_context;
mod webhooks_in;
mod webhooks_out;

pub use {axum, rustls};

pub use api::Api;
pub use client::{AddressGuard, Client, ClientBuilder, is_public};
pub use error::{Error, Result};
pub use id_encoding::encode_text;
pub use idempotency::{Idempotency, KeyedRequest, Progress, Reply};
pub use peer::{Peer, PeerRouter};
pub use secret::{Keyring, Secret};
pub use server::{Access, Refusal, Server};
pub use webhooks_in::{CloudEvents, GitHub, Scheme, StandardWebhooks, WebhookRoute};
pub use webhooks_out::{Endpoint, Webhooks, WebhooksBuilder};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/http.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

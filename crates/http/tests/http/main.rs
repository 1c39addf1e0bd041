//! Integration tests of the public API. Every server is started by its test, on loopback.

mod api;
mod cloud_events;
mod idempotency;
mod orders;
mod peer;
mod retry_after;
mod server;
mod support;
mod webhooks_in;
mod webhooks_out;

//! The operations that the `onceward` command and the dashboard share.
//!
//! Depend on `onceward-cli` or `onceward-dashboard` instead. This API may change in any release.

#![allow(missing_docs, reason = "only this workspace uses the API")]

#[cfg(feature = "client")]
mod bulk;
pub mod error;
pub mod request;
pub mod socket;
#[cfg(feature = "client")]
pub mod store;
#[cfg(feature = "client")]
pub mod text;
#[cfg(feature = "client")]
pub mod value;

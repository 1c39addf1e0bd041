//! Deterministic simulation: real engines, stepped on one thread from one seed.
//!
//! Each node runs an application ([`app`], [`client`]) that logs each operation in its own store
//! ([`event_log`]). An [`oracle`] outside the store records every externally visible result. After
//! each recovery an [`audit`] replays the log through a [`model`], and compares the store with both.

mod administration;
mod app;
mod audit;
mod callbacks;
mod client;
mod cluster;
mod config;
mod crash_points;
mod crashes;
mod dead_letters;
mod disk_full;
mod erasure;
mod event_log;
mod flows;
mod messages;
mod model;
mod node;
mod operations;
mod oracle;
mod poison;
mod random_faults;
mod reproduce;
mod resends;
mod rng;
mod schema;
mod service;
mod timeline;

//! The `onceward` command, run as a user runs it.

mod changing;
mod diagnosing;
mod fixture;
mod maintenance;
mod reading;
mod replication;
mod sending;
mod socket;
mod terminal;
mod ui;
mod values;
mod workflows;

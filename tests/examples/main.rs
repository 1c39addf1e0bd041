//! The examples, run as programs.

mod expected_output;
mod ledger;
mod program;

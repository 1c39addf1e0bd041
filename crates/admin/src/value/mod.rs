//! Stored keys and values, as an operator reads and writes them.

pub mod encoding;
mod json;
pub mod keys;

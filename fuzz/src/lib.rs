//! Shared code of the fuzz targets. It depends only on onceward's public API and stored format.

pub mod edit;
pub mod index;
pub mod journal;
pub mod operations;
pub mod sample;
pub mod script;

/// The store's directory on the simulated disk.
const DIR: &str = "store";

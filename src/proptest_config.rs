//! The configuration of every property test.

use proptest::test_runner::{Config, RngSeed};

/// Uses a fixed seed, and writes no regression file.
pub(crate) fn config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

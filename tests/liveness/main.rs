//! Liveness: every wait ends, and every resource is released.

mod closing;
mod contention;
mod recovery;

use std::time::Duration;

use onceward::Table;

const NUMBERS: Table<u32, u64> = Table::new("numbers");
/// The real time after which a wait fails the test.
const TEST_TIMEOUT: Duration = Duration::from_secs(120);

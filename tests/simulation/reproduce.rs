//! Selecting cases with environment variables, and printing the command that reproduces a failure.

use std::ops::Range;

/// Parses the range in an environment variable, which holds `N` or `FROM..TO`.
pub fn read_range_from_env(variable: &str) -> Option<Range<u64>> {
    let text = std::env::var(variable).ok()?;
    let parse = |number: &str| {
        number.parse::<u64>().unwrap_or_else(|_| panic!("{variable} must be N or FROM..TO"))
    };
    Some(match text.split_once("..") {
        Some((from, to)) => parse(from)..parse(to),
        None => parse(&text)..parse(&text) + 1,
    })
}

/// Runs one case of a test. If that panics, this panics with the command that runs it alone.
pub fn run_reproducibly<T>(variable: &str, case: u64, test: &str, run: impl FnOnce() -> T) -> T {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).unwrap_or_else(|_| {
        panic!("to reproduce: {variable}={case} cargo test --test simulation {test}")
    })
}

#[test]
#[should_panic(expected = "to reproduce: SEEDS=7 cargo test --test simulation random_faults")]
fn a_failure_names_the_command_that_reproduces_it() {
    run_reproducibly("SEEDS", 7, "random_faults", || panic!("a check failed"));
}

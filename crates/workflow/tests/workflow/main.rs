//! Workflows, tested through the public API. All but `processes` and `threads` use the test kit.

mod cancellation;
mod code_changes;
mod durability_barrier;
mod external_steps;
mod fan_out;
mod fixture;
mod golden_tests;
mod interactions;
mod limits;
mod processes;
mod runs;
mod saga;
#[path = "../../examples/saga_workflow.rs"]
mod saga_example;
mod simulation;
mod threads;
mod waits;

//! Transactions, messages, disk faults and crashes in any order, against a model.

#![no_main]

use onceward_fuzz::operations::{Operation, run};
use onceward_fuzz::script::Script;

libfuzzer_sys::fuzz_target!(|input: (u8, Script<Operation>)| run(input.0, &input.1.0));

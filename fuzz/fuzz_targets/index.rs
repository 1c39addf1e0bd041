//! Opens, reads, compacts, backs up and salvages a corrupt index, with or without repaired
//! checksums.

#![no_main]

use onceward_fuzz::index::{Input, check_corrupt_index};

libfuzzer_sys::fuzz_target!(|input: Input| check_corrupt_index(&input));

//! The record that a log-only reference appends for a relay: every byte that a store would log.

use crate::workload::{Relay, get_payload, initial_value};

pub const RECORD_LEN: usize = 8 + 8 + 32 + 4 + 64 + 256;

pub fn encode_record(relay: &Relay, out: &mut Vec<u8>) {
    out.extend_from_slice(&relay.send.to_le_bytes());
    out.extend_from_slice(&relay.older_send.to_le_bytes());
    out.extend_from_slice(&relay.id);
    out.extend_from_slice(&relay.key.to_le_bytes());
    out.extend_from_slice(&initial_value(relay.key));
    out.extend_from_slice(get_payload(relay.send));
}

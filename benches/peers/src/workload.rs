//! The relay transaction and the data that every store starts with.
//!
//! All data is a pure function of a number, so every system gets the same bytes and the check after
//! reopening needs only each client's commit count.

use std::iter::repeat_with;
use std::sync::LazyLock;

/// Ids in a store before the run.
pub const PRELOADED_IDS: u64 = 1_000_000;
/// Values in a store, keyed from zero.
pub const VALUES: u32 = 100_000;
/// Sends in a store, numbered from zero before the run. This is a multiple of every client count
/// and exceeds any client's in-flight limit, so a client removes only sends that have committed.
pub const PENDING_SENDS: u64 = 4096;

const PAYLOAD_LEN: usize = 256;

/// 128 random bits as the letters `a` to `p`, much like a UUID in hexadecimal.
pub type Id = [u8; 32];
/// A little-endian `u64` counter, then filler.
pub type Value = [u8; 64];

/// One transaction: check and record `id`, call [`increment_counter`] on the value at `key`, add
/// the send numbered `send` with its [`get_payload`] bytes, remove the send numbered `older_send`, and sync.
#[derive(Clone, Copy)]
pub struct Relay {
    pub id: Id,
    pub key: u32,
    pub send: u64,
    pub older_send: u64,
}

impl Relay {
    /// The relay numbered `n`, on one of the first `key_count` values.
    pub fn new(n: u64, key_count: u32) -> Self {
        Self {
            id: make_id(PRELOADED_IDS + n),
            key: (((mix_bits(n) >> 32) * u64::from(key_count)) >> 32) as u32,
            send: PENDING_SENDS + n,
            older_send: n,
        }
    }
}

/// The ids that a store starts with, in no order.
pub fn preloaded_ids() -> impl Iterator<Item = Id> {
    (0..PRELOADED_IDS).map(make_id)
}

/// The values that a store starts with, by key. Their counters are zero.
pub fn preloaded_values() -> impl Iterator<Item = (u32, Value)> {
    (0..VALUES).map(|key| (key, initial_value(key)))
}

/// The sends that a store starts with, by number.
pub fn preloaded_sends() -> impl Iterator<Item = (u64, &'static [u8])> {
    (0..PENDING_SENDS).map(|send| (send, get_payload(send)))
}

pub fn initial_value(key: u32) -> Value {
    let mut value = [0; size_of::<Value>()];
    value[8..].copy_from_slice(&get_payload(key.into())[..size_of::<Value>() - 8]);
    value
}

pub fn read_counter(value: &Value) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|i| value[i]))
}

/// Returns `value` with its counter incremented.
pub fn increment_counter(mut value: Value) -> Value {
    let next = read_counter(&value) + 1;
    value[..8].copy_from_slice(&next.to_le_bytes());
    value
}

/// The 256-byte payload of `send`: a slice of random bytes, which compress poorly.
pub fn get_payload(send: u64) -> &'static [u8] {
    const OFFSET_COUNT: usize = 1 << 18;
    static RANDOM_BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut rng = fastrand::Rng::with_seed(0);
        repeat_with(|| rng.u8(..)).take(OFFSET_COUNT + PAYLOAD_LEN).collect()
    });
    &RANDOM_BYTES[mix_bits(send) as usize % OFFSET_COUNT..][..PAYLOAD_LEN]
}

/// The key of the value that the message with `id` updates.
pub fn key_for_id(id: &[u8]) -> u32 {
    id.iter().take(8).fold(0_u32, |key, letter| key << 4 | u32::from(letter & 0xf)) % VALUES
}

pub fn make_id(n: u64) -> Id {
    const NIBBLES: u64 = u64::from_ne_bytes([0x0f; 8]);
    const LETTER_A: u64 = u64::from_ne_bytes([b'a'; 8]);
    let (first, second) = (mix_bits(n), mix_bits(!n));
    let mut id = Id::default();
    for (letters, bits) in
        id.as_chunks_mut().0.iter_mut().zip([first, first >> 4, second, second >> 4])
    {
        *letters = ((bits & NIBBLES) + LETTER_A).to_le_bytes();
    }
    id
}

/// SplitMix64's output function. It is a bijection, so ids never repeat.
pub fn mix_bits(n: u64) -> u64 {
    let n = n.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let n = (n ^ (n >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let n = (n ^ (n >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    n ^ (n >> 31)
}

//! Encoding keys, and ranges of keys. The first byte of a key is the id of its keyspace.

use std::cmp::Ordering;
use std::ops::Deref;

use super::queue_log::{HintedKey, LogPosition};
pub(crate) use crate::keyspaces::Keyspace;
use crate::message::Timestamp;
use crate::util::encoding::Encoder;

impl Keyspace {
    /// Starts a key in this keyspace.
    pub(crate) fn key(self) -> Key {
        Key(vec![self.byte()])
    }

    /// Equivalent to `key().bytes(head)`, then `name` for each of `names`, then `bytes(tail)`, but
    /// without an allocation.
    #[inline(always)]
    pub(crate) fn key_of<const HEAD: usize, const NAMES: usize, Tail>(
        self,
        head: [u8; HEAD],
        names: [&str; NAMES],
        tail: Tail,
    ) -> KeyParts<'_, HEAD, NAMES, Tail> {
        const { assert!(HEAD <= 2) };
        KeyParts { keyspace: self, head, names, tail }
    }
}

/// A key that can be encoded directly into its destination buffer.
pub(crate) trait EncodeKey {
    fn keyspace(&self) -> Keyspace;

    /// Appends the key to `out`.
    fn encode_key(&self, out: &mut Vec<u8>);

    /// See [`HintedKey`].
    fn position_hints(&self) -> &[LogPosition] {
        &[]
    }
}

impl EncodeKey for &[u8] {
    fn keyspace(&self) -> Keyspace {
        Keyspace::of(self)
    }

    fn encode_key(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }
}

impl<Encoded: Deref<Target = [u8]>> EncodeKey for &Encoded {
    fn keyspace(&self) -> Keyspace {
        Keyspace::of(self)
    }

    fn encode_key(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }
}

impl<K: EncodeKey> EncodeKey for HintedKey<'_, K> {
    #[inline(always)]
    fn keyspace(&self) -> Keyspace {
        self.0.keyspace()
    }

    #[inline(always)]
    fn encode_key(&self, out: &mut Vec<u8>) {
        self.0.encode_key(out);
    }

    fn position_hints(&self) -> &[LogPosition] {
        self.1
    }
}

/// A key that is not encoded yet.
#[derive(Clone, Copy)]
pub(crate) struct KeyParts<'a, const HEAD: usize, const NAMES: usize, Tail> {
    keyspace: Keyspace,
    head: [u8; HEAD],
    names: [&'a str; NAMES],
    tail: Tail,
}

impl<const HEAD: usize, const NAMES: usize, Tail: AsRef<[u8]>> KeyParts<'_, HEAD, NAMES, Tail> {
    pub(crate) fn build(&self) -> Key {
        let mut key = Vec::new();
        self.encode_key(&mut key);
        Key(key)
    }
}

impl<const HEAD: usize, const NAMES: usize, Tail: AsRef<[u8]>> EncodeKey
    for KeyParts<'_, HEAD, NAMES, Tail>
{
    #[inline(always)]
    fn keyspace(&self) -> Keyspace {
        self.keyspace
    }

    #[inline(always)]
    fn encode_key(&self, out: &mut Vec<u8>) {
        let mut names = self.names.iter().map(|name| name.as_bytes()).peekable();
        // The keyspace id, the head and a one-byte name length are appended in one call.
        let mut prefix = [self.keyspace.byte(); 4];
        prefix[1..=HEAD].copy_from_slice(&self.head);
        if let Some(name) = names.next_if(|name| name.len() < 0x80) {
            prefix[HEAD + 1] = name.len() as u8;
            out.extend_from_slice(&prefix[..HEAD + 2]);
            out.extend_from_slice(name);
        } else {
            out.extend_from_slice(&prefix[..=HEAD]);
        }
        for name in names {
            out.put_field(name);
        }
        out.extend_from_slice(self.tail.as_ref());
    }
}

/// An encoded key, with builder methods that append fields.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[must_use]
pub(crate) struct Key(Vec<u8>);

impl Key {
    pub(crate) fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Appends `name` with a length prefix, so that no encoded name is a prefix of another.
    pub(crate) fn name(mut self, name: &str) -> Self {
        self.0.put_field(name.as_bytes());
        self
    }

    pub(crate) fn time(self, time: Timestamp) -> Self {
        self.bytes(&time.to_bytes())
    }
}

impl Deref for Key {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// The order in which a range is iterated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Forward,
    Reverse,
}

impl Direction {
    /// Compares two keys in iteration order.
    #[inline]
    pub(super) fn compare(self, left: &[u8], right: &[u8]) -> Ordering {
        match self {
            Self::Forward => left.cmp(right),
            Self::Reverse => right.cmp(left),
        }
    }

    /// Returns `true` if an iteration reaches `key` before `bound`, which is an end of a range.
    #[inline]
    pub(super) fn is_before_bound(self, key: &[u8], bound: &[u8]) -> bool {
        (key < bound) == (self == Self::Forward)
    }

    #[inline]
    pub(super) fn take_next<I: DoubleEndedIterator>(self, iterator: &mut I) -> Option<I::Item> {
        match self {
            Self::Forward => iterator.next(),
            Self::Reverse => iterator.next_back(),
        }
    }
}

/// The half-open range `start..end`, within one keyspace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct KeyRange {
    pub(crate) start: Vec<u8>,
    pub(crate) end: Vec<u8>,
}

impl KeyRange {
    /// Returns the range of all keys that start with `prefix`.
    pub(crate) fn prefix(prefix: &[u8]) -> Self {
        // A keyspace id is never 0xff, so there is a byte to increment.
        let last = prefix.iter().rposition(|&byte| byte != 0xff).unwrap_or(0);
        let mut end = prefix[..=last].to_vec();
        end[last] += 1;
        Self { start: prefix.to_vec(), end }
    }

    /// Returns the range that contains only `key`.
    pub(super) fn single(key: &[u8]) -> Self {
        Self { start: key.to_vec(), end: Self::successor(key) }
    }

    /// Returns the smallest key that is greater than `key`.
    pub(crate) fn successor(key: &[u8]) -> Vec<u8> {
        [key, &[0]].concat()
    }

    pub(crate) fn starting_at(self, start: Vec<u8>) -> Self {
        Self { start: self.start.max(start), ..self }
    }

    pub(crate) fn ending_before(self, end: Vec<u8>) -> Self {
        Self { end: self.end.min(end), ..self }
    }

    /// Returns the bound at which an iteration in `direction` starts, and the one at which it ends.
    #[inline]
    pub(super) fn get_bounds(&self, direction: Direction) -> (&[u8], &[u8]) {
        match direction {
            Direction::Forward => (&self.start, &self.end),
            Direction::Reverse => (&self.end, &self.start),
        }
    }

    /// Sets the bound at which an iteration in `direction` starts: the inclusive `start`, or the
    /// exclusive `end`.
    pub(super) fn set_near_bound(&mut self, bound: &[u8], direction: Direction) {
        match direction {
            Direction::Forward => bound.clone_into(&mut self.start),
            Direction::Reverse => bound.clone_into(&mut self.end),
        }
    }

    /// Removes `key`, and the keys that precede it in `direction`.
    pub(super) fn advance_past(&mut self, key: &[u8], direction: Direction) {
        self.set_near_bound(key, direction);
        if direction == Direction::Forward {
            self.start.push(0);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.start >= self.end
    }

    pub(super) fn contains(&self, key: &[u8]) -> bool {
        *self.start <= *key && *key < *self.end
    }

    /// Sorts `ranges`, joins those that overlap or are adjacent, and drops the empty ones.
    pub(super) fn merge(ranges: &mut Vec<Self>) {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by(|left, right| left.start.cmp(&right.start));
        ranges.dedup_by(|later, earlier| {
            let is_contiguous = later.start <= earlier.end;
            if is_contiguous && later.end > earlier.end {
                earlier.end = std::mem::take(&mut later.end);
            }
            is_contiguous
        });
    }

    /// Returns `true` if one of the [merged](Self::merge) ranges contains `key`.
    pub(super) fn any_contains(merged: &[Self], key: &[u8]) -> bool {
        let index = merged.partition_point(|range| *range.end <= *key);
        merged.get(index).is_some_and(|range| range.contains(key))
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.start < other.end && other.start < self.end
    }
}

/// Each store has a random `seed`, so that an attacker cannot choose colliding keys.
#[inline(never)]
pub(super) fn hash_key(key: &[u8], seed: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(key, seed)
}

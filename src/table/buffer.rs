//! Buffers for the application's [`Key::encode`](super::Key::encode) and [`Codec::encode`].
//!
//! Each call has a buffer of its own, so it cannot modify the bytes of another change.

use std::cell::Cell;
use std::thread::LocalKey;

use super::key::escape_member;
use crate::error::{BoxError, Error, Result};
use crate::message::Codec;
use crate::store::{EncodeKey, Txn};

/// A key's buffer begins with these bytes, to detect an encoder that does more than append. Such
/// an encoder would overwrite the preceding members of a tuple.
const CANARY: [u8; 8] = *b"\xf7\x9c\xe1\xb3\xd5\x8a\xc6\x91";

/// A key that is encoded while another holds the pooled buffer gets a new buffer. With this
/// capacity, most keys need no reallocation.
const MIN_KEY_CAPACITY: usize = 64;

/// A thread reuses a buffer up to this capacity.
const MAX_POOLED_CAPACITY: usize = 256 << 10;

thread_local! {
    static KEY_POOL: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static VALUE_POOL: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A buffer that starts empty, and returns to its thread's pool when dropped.
struct PooledBuffer {
    bytes: Vec<u8>,
    pool: &'static LocalKey<Cell<Vec<u8>>>,
}

impl PooledBuffer {
    #[inline(always)]
    fn take_from(pool: &'static LocalKey<Cell<Vec<u8>>>) -> Self {
        let mut bytes = pool.try_with(Cell::take).unwrap_or_default();
        bytes.clear();
        Self { bytes, pool }
    }
}

impl Drop for PooledBuffer {
    #[inline(always)]
    fn drop(&mut self) {
        if self.bytes.capacity() <= MAX_POOLED_CAPACITY {
            let _ = self.pool.try_with(|pool| pool.set(std::mem::take(&mut self.bytes)));
        }
    }
}

/// The bytes of a key or of a key prefix.
pub(super) struct EncodedKey(PooledBuffer);

impl EncodedKey {
    #[inline(always)]
    pub(super) fn new(table_name: &str, encode: impl FnOnce(&mut Vec<u8>)) -> Result<Self> {
        let mut buffer = PooledBuffer::take_from(&KEY_POOL);
        buffer.bytes.reserve(MIN_KEY_CAPACITY);
        buffer.bytes.extend_from_slice(&CANARY);
        encode(&mut buffer.bytes);
        if buffer.bytes.first_chunk() == Some(&CANARY) {
            Ok(Self(buffer))
        } else {
            Err(make_overwrite_error(table_name))
        }
    }

    #[inline(always)]
    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0.bytes[CANARY.len()..]
    }

    /// Converts the key to the form of a tuple's leading member.
    #[inline]
    pub(super) fn escape(&mut self) {
        escape_member(&mut self.0.bytes, CANARY.len());
    }
}

#[cold]
fn make_overwrite_error(table_name: &str) -> Error {
    let problem = format!("the key of table {table_name:?} must append to `out`, but overwrote it");
    Error::callback("`Key::encode`", problem)
}

/// A copy of a stored value. A codec is application code, so it must not run under the store's lock.
pub(super) struct ValueCopy<const INLINE_LENGTH: usize = 128> {
    inline_buffer: [u8; INLINE_LENGTH],
    heap_buffer: Vec<u8>,
    length: usize,
}

impl<const INLINE_LENGTH: usize> ValueCopy<INLINE_LENGTH> {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self { inline_buffer: [0; _], heap_buffer: Vec::new(), length: 0 }
    }

    /// Copies the value of `key`, and returns `true` if there is one.
    #[inline(always)]
    pub(super) fn load(&mut self, txn: &Txn, key: impl EncodeKey) -> Result<bool> {
        txn.visit(key, |value| {
            self.length = value.len();
            match self.inline_buffer.get_mut(..value.len()) {
                Some(buffer) => buffer.copy_from_slice(value),
                None => self.heap_buffer = value.to_vec(),
            }
        })
    }

    #[inline(always)]
    pub(super) fn as_bytes(&self) -> &[u8] {
        self.inline_buffer.get(..self.length).unwrap_or(&self.heap_buffer)
    }
}

/// The bytes of a value.
pub(super) struct EncodedValue<'a>(ValueBytes<'a>);

enum ValueBytes<'a> {
    Borrowed(&'a [u8]),
    Buffered(PooledBuffer),
}

impl<'a> EncodedValue<'a> {
    #[inline(always)]
    pub(super) fn new<V: ?Sized, C: Codec<V>>(value: &'a V) -> Result<Self, BoxError> {
        if let Some(bytes) = C::as_encoded(value) {
            return Ok(Self(ValueBytes::Borrowed(bytes)));
        }
        let mut buffer = PooledBuffer::take_from(&VALUE_POOL);
        C::encode(value, &mut buffer.bytes)?;
        Ok(Self(ValueBytes::Buffered(buffer)))
    }

    #[inline(always)]
    pub(super) fn as_bytes(&self) -> &[u8] {
        match &self.0 {
            ValueBytes::Borrowed(bytes) => bytes,
            ValueBytes::Buffered(buffer) => &buffer.bytes,
        }
    }
}

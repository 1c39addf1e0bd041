//! Primitives of this crate's binary formats. Integers are big-endian. A *field* is a 32-bit length
//! followed by that many bytes.

use bytes::{Buf, BufMut, Bytes};

pub(crate) trait Encoder: BufMut {
    /// Writes a count or a length. The engine's limits keep both far below `u32::MAX`.
    fn put_count(&mut self, count: usize) {
        self.put_u32(u32::try_from(count).unwrap_or(u32::MAX));
    }

    fn put_field(&mut self, field: impl AsRef<[u8]>) {
        self.put_count(field.as_ref().len());
        self.put_slice(field.as_ref());
    }
}

impl Encoder for Vec<u8> {}

/// Decodes untrusted bytes. Each method returns `None` if the input is truncated or invalid.
pub(crate) struct Decoder(pub(crate) Bytes);

impl Decoder {
    pub(crate) fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let mut array = [0; N];
        self.0.try_copy_to_slice(&mut array).ok().map(|()| array)
    }

    pub(crate) fn read_u8(&mut self) -> Option<u8> {
        self.0.try_get_u8().ok()
    }

    /// Reads a count or a length. Returns `None` if it exceeds `max_count`.
    pub(crate) fn read_count(&mut self, max_count: usize) -> Option<usize> {
        usize::try_from(self.0.try_get_u32().ok()?).ok().filter(|&count| count <= max_count)
    }

    pub(crate) fn read_field(&mut self) -> Option<Bytes> {
        let length = self.read_count(self.0.len().checked_sub(size_of::<u32>())?)?;
        Some(self.0.split_to(length))
    }

    pub(crate) fn read_string(&mut self) -> Option<String> {
        str::from_utf8(&self.read_field()?).ok().map(str::to_owned)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

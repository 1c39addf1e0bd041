//! The primitive encodings of stored rows.

use crate::message::Timestamp;

/// Appends fields to a record.
pub(crate) trait Encoder {
    /// Appends a LEB128 varint: seven bits per byte, least significant first.
    fn put_varint(&mut self, value: u64);
    /// Appends a varint length, then the bytes.
    fn put_field(&mut self, bytes: &[u8]);
    fn put_time(&mut self, time: Timestamp);
}

impl Encoder for Vec<u8> {
    #[inline]
    fn put_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    #[inline]
    fn put_field(&mut self, bytes: &[u8]) {
        self.put_varint(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }

    #[inline]
    fn put_time(&mut self, time: Timestamp) {
        self.extend_from_slice(&time.to_bytes());
    }
}

/// Consumes fields from the front of a record. Each method returns `None` if the record is
/// malformed.
#[derive(Clone, Copy)]
pub(crate) struct Decoder<'a>(pub(crate) &'a [u8]);

impl<'a> Decoder<'a> {
    #[inline]
    pub(crate) fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    #[inline]
    pub(crate) fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    #[inline]
    pub(crate) fn varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                // A tenth byte holds only the top bit.
                return (shift < 63 || byte <= 1).then_some(value);
            }
        }
        None
    }

    /// Reads a varint below 2⁴⁰, so that callers can add counts without overflow checks.
    #[inline]
    pub(crate) fn count(&mut self) -> Option<u64> {
        self.varint().filter(|&count| count < 1 << 40)
    }

    /// Reads a varint that must fit in `T`.
    #[inline]
    pub(crate) fn number<T: TryFrom<u64>>(&mut self) -> Option<T> {
        self.varint()?.try_into().ok()
    }

    #[inline]
    pub(crate) fn field(&mut self) -> Option<&'a [u8]> {
        let len = self.number()?;
        self.bytes(len)
    }

    pub(crate) fn text(&mut self) -> Option<&'a str> {
        str::from_utf8(self.field()?).ok()
    }

    #[inline]
    pub(crate) fn time(&mut self) -> Option<Timestamp> {
        self.array().map(Timestamp::from_bytes)
    }

    /// Reads the byte that [`flags`] wrote. Fails if any bit above the first `N` is set.
    #[inline]
    pub(crate) fn flags<const N: usize>(&mut self) -> Option<[bool; N]> {
        let byte = self.byte().filter(|&byte| u32::from(byte) >> N == 0)?;
        Some(std::array::from_fn(|bit| byte >> bit & 1 == 1))
    }

    /// Calls `read` only if `is_present`.
    #[inline]
    pub(crate) fn optional<T>(
        &mut self,
        is_present: bool,
        read: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Option<Option<T>> {
        if is_present { read(self).map(Some) } else { Some(None) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Packs `flags` into a byte, from the lowest bit.
#[inline]
pub(crate) fn flags<const N: usize>(flags: [bool; N]) -> u8 {
    flags.iter().rev().fold(0, |byte, &flag| byte << 1 | u8::from(flag))
}

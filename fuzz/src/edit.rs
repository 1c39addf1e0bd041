//! Mutations of the bytes of one stored row.

use arbitrary::Arbitrary;

use crate::journal::overwrite;

#[derive(Arbitrary, Debug)]
pub enum Edit {
    Flip {
        offset: u16,
        mask: u8,
    },
    Overwrite {
        offset: u16,
        bytes: Vec<u8>,
    },
    Truncate {
        offset: u16,
    },
    /// Replaces one byte with a varint that is large enough to overflow sums.
    LargeVarint {
        offset: u16,
        bits: u8,
    },
    /// Sets a time or a serial to its minimum or maximum.
    Extreme {
        offset: u16,
        is_max: bool,
    },
}

impl Edit {
    pub fn apply(&self, bytes: &mut Vec<u8>) {
        let wrap_offset = |offset: u16| usize::from(offset) % bytes.len().max(1);
        match *self {
            Self::Flip { offset, mask } => {
                let offset = wrap_offset(offset);
                if let Some(byte) = bytes.get_mut(offset) {
                    *byte ^= mask;
                }
            }
            Self::Overwrite { offset, bytes: ref replacement } => {
                let offset = wrap_offset(offset);
                bytes.splice(
                    offset..bytes.len().min(offset + replacement.len()),
                    replacement.iter().copied(),
                );
            }
            Self::Truncate { offset } => bytes.truncate(wrap_offset(offset)),
            Self::LargeVarint { offset, bits } => {
                let (offset, bits) = (wrap_offset(offset), bits % 64 + 1);
                let varint = (0..bits / 7).map(|_| 0xff).chain([(1 << (bits % 7)) - 1]);
                bytes.splice(offset..bytes.len().min(offset + 1), varint);
            }
            Self::Extreme { offset, is_max } => {
                let offset = wrap_offset(offset);
                overwrite(bytes, offset, &[if is_max { 0xff } else { 0 }; 8]);
            }
        }
    }
}

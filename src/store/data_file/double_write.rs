//! A block that is overwritten in place, and is therefore stored twice.
//!
//! ```text
//! | body 4,092 | CRC 4 | body 4,092 | CRC 4 |
//! ```
//!
//! The copies are written one sync apart, so one of them is intact whenever the power fails. Each
//! CRC-32 covers its body, is little-endian, and is XORed with a generation that counts writes
//! modulo 3.
//!
//! After a failed sync, the copy written last can read back intact and yet be torn on disk. The
//! other copy is durable, or that write would not have begun. So the *older* copy is the one that
//! is read, and the one that is overwritten last.

use super::write_back::WriteBackFile;
use crate::env::BLOCK_SIZE;
use crate::error::{Error, Result};

pub(super) const BODY_BYTES: usize = BLOCK_SIZE - size_of::<u32>();
const GENERATION_COUNT: u32 = 3;

#[derive(Clone)]
pub(super) struct DoubleWriteBlock {
    offset: u64,
    pub(super) body: Box<[u8; BODY_BYTES]>,
    /// The index, 0 or 1, of the copy that is known to be intact on disk.
    durable_copy: u64,
    /// The generation of that copy.
    generation: u32,
}

impl DoubleWriteBlock {
    pub(super) fn zeroed(offset: u64) -> Self {
        Self { offset, body: Box::new([0; BODY_BYTES]), durable_copy: 0, generation: 0 }
    }

    pub(super) fn read(file: &WriteBackFile, offset: u64) -> Result<Self> {
        let mut copies = [0; 2 * BLOCK_SIZE];
        file.read(offset, &mut copies)?;
        let parse_copy = |index: u64| {
            let (body, crc) =
                copies[index as usize * BLOCK_SIZE..].split_first_chunk::<BODY_BYTES>()?;
            let generation = u32::from_le_bytes(*crc.first_chunk()?) ^ crc32fast::hash(body);
            (generation < GENERATION_COUNT).then(|| Self {
                offset,
                body: Box::new(*body),
                durable_copy: index,
                generation,
            })
        };
        match (parse_copy(0), parse_copy(1)) {
            (Some(newer), Some(older))
                if newer.generation == (older.generation + 1) % GENERATION_COUNT =>
            {
                Ok(older)
            }
            (Some(intact), _) | (None, Some(intact)) => Ok(intact),
            (None, None) => {
                let problem = format!(
                    "both copies of the block, at offsets {offset} and {}, fail their checksums",
                    offset + BLOCK_SIZE as u64
                );
                Err(Error::corrupt(&file.path, offset, problem))
            }
        }
    }

    /// Returns the value to pass to [`write_all`](Self::write_all), and advances the generation as
    /// if that had been called.
    pub(super) fn prepare_write(&mut self) -> Self {
        let pending = self.clone();
        self.generation = (self.generation + 2) % GENERATION_COUNT;
        pending
    }

    /// Writes one copy of each of `blocks`, syncs, writes the other, and syncs. The first sync also
    /// covers all earlier writes.
    pub(super) fn write_all(file: &WriteBackFile, blocks: &[Self]) -> Result<()> {
        for (copy_mask, generation_step) in [(1, 1), (0, 2)] {
            for Self { offset, body, durable_copy, generation } in blocks {
                let generation = (generation + generation_step) % GENERATION_COUNT;
                let crc = crc32fast::hash(&body[..]) ^ generation;
                let bytes = [&body[..], &crc.to_le_bytes()].concat();
                file.write(offset + (durable_copy ^ copy_mask) * BLOCK_SIZE as u64, &bytes)?;
            }
            file.sync()?;
        }
        Ok(())
    }
}

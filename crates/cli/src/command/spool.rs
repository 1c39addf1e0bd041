//! Holding validated messages until the whole input has been read, in constant memory.

use std::io::{BufReader, BufWriter, Seek};

use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::send::NewMessage;
use tempfile::SpooledTempFile;

/// Beyond this, messages go to an anonymous temporary file.
const MAX_MEMORY_BYTES: usize = 8 << 20;

/// Messages with their line numbers, in input order.
pub(super) struct Spool {
    file: BufReader<SpooledTempFile>,
    remaining_count: usize,
}

impl Spool {
    /// Fails with the first error in `messages`.
    pub(super) fn collect_messages(
        messages: impl IntoIterator<Item = Result<(usize, NewMessage)>>,
    ) -> Result<Self> {
        let context = format!("cannot buffer the input in {:?}", std::env::temp_dir());
        let (mut writer, mut count) = (BufWriter::new(SpooledTempFile::new(MAX_MEMORY_BYTES)), 0);
        for message in messages {
            // With field names, because a message omits some of its fields.
            rmp_serde::encode::write_named(&mut writer, &message?)
                .map_err(ErrorKind::Failed.with_context(&context))?;
            count += 1;
        }
        let file = writer.rewind().and_then(|()| Ok(writer.into_inner()?));
        let file = BufReader::new(file.map_err(ErrorKind::Failed.with_context(&context))?);
        Ok(Self { file, remaining_count: count })
    }
}

impl Iterator for Spool {
    type Item = Result<(usize, NewMessage)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.remaining_count = self.remaining_count.checked_sub(1)?;
        let message = rmp_serde::from_read(&mut self.file);
        Some(message.map_err(ErrorKind::Failed.with_context("cannot read the buffered input")))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.remaining_count, Some(self.remaining_count))
    }
}

impl ExactSizeIterator for Spool {}

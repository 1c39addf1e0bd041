//! redb's storage backend, and the conversion of redb's errors to the engine's.

use std::collections::BTreeSet;
use std::fmt;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::page_cache::{Page, PageCache, PageNumber};
use super::pages::Pages;
use crate::env::BLOCK_SIZE;
use crate::error::{Error, Result, catch_panic};
use crate::journal::Journal;

/// The first byte of a leaf page in redb's file format. Followed by zeros, it is an empty leaf.
pub(super) const LEAF_TAG: u8 = 1;

pub(super) struct Backend {
    pub(super) pages: Pages,
    cache: PageCache,
    /// Set when redb closes. Another engine may then change the file.
    is_closed: AtomicBool,
    /// redb reports an error at most once, and afterwards only that there was one.
    first_error: OnceLock<Error>,
    /// Failed by the first error, because redb cannot continue after one.
    pub(super) journal: OnceLock<Weak<Journal>>,
    /// `Some` while a [`SkipCorruptGuard`] exists.
    skipped_pages: Mutex<Option<SkippedPages>>,
}

/// The pages that could not be read, and were skipped.
#[derive(Default)]
struct SkippedPages {
    offsets: BTreeSet<u64>,
    /// The first error since the last [`Backend::take_corruption`].
    first_unreported_error: Option<Error>,
    last_error: Option<Error>,
}

/// While this exists, an unreadable page is not an error, and the rows under it read as absent.
pub(super) struct SkipCorruptGuard(Arc<Backend>);

impl SkipCorruptGuard {
    pub(super) fn new(backend: &Arc<Backend>) -> Self {
        *backend.skipped_pages.lock() = Some(SkippedPages::default());
        Self(backend.clone())
    }
}

impl Drop for SkipCorruptGuard {
    fn drop(&mut self) {
        *self.0.skipped_pages.lock() = None;
    }
}

impl Backend {
    pub(super) fn new(pages: Pages, cache_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            pages,
            cache: PageCache::new(cache_bytes),
            is_closed: AtomicBool::new(false),
            first_error: OnceLock::new(),
            journal: OnceLock::new(),
            skipped_pages: Mutex::default(),
        })
    }

    /// Returns the error of the first page that has been skipped since the last call.
    pub(super) fn take_corruption(&self) -> Option<Error> {
        self.skipped_pages.lock().as_mut()?.first_unreported_error.take()
    }

    /// The error of the last page that was skipped, if any was.
    pub(super) fn last_corruption(&self) -> Option<Error> {
        self.skipped_pages.lock().as_ref()?.last_error.clone()
    }

    /// Reads a page for a caller other than redb. It never skips a corrupt page.
    #[inline]
    pub(super) fn read_page(&self, number: PageNumber) -> Result<Arc<Page>> {
        self.cache.get(number).map_or_else(|| self.load_page(number), Ok)
    }

    #[inline(never)]
    fn load_page(&self, number: PageNumber) -> Result<Arc<Page>> {
        self.cache.insert_with(number, |page| {
            let offset = number.saturating_mul(BLOCK_SIZE as u64);
            let result = catch_io_panic(|| self.pages.read(offset, page));
            // Checked last, because the file may have been closed during the read.
            if self.is_closed.load(Ordering::SeqCst) {
                return Err(Error::Closed);
            }
            result.map_err(|error| self.record_error(error))
        })
    }

    /// Reads for redb, through the page cache.
    fn read_cached(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let numbers = to_page_numbers(offset, out.len());
        let is_hit = numbers
            .clone()
            .zip(out.as_chunks_mut().0)
            .all(|(number, out)| self.cache.peek(number).map(|page| *out = *page).is_some());
        if is_hit && !numbers.is_empty() {
            return Ok(());
        }
        self.pages.read(offset, out)?;
        self.cache_pages(offset, out);
        Ok(())
    }

    /// Writes through the page cache, because redb reads each page back to compute its checksum.
    /// It then writes the page again, unchanged.
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.pages.file.yield_if_due();
        let numbers = to_page_numbers(offset, bytes.len());
        let is_unchanged = |(number, page): (PageNumber, &Page)| {
            self.pages.is_unsynced(number * BLOCK_SIZE as u64)
                && self.cache.peek(number).is_some_and(|cached| *cached == *page)
        };
        if !numbers.is_empty() && numbers.zip(bytes.as_chunks().0).all(is_unchanged) {
            return Ok(());
        }
        self.cache_pages(offset, bytes);
        self.pages.write(offset, bytes)
    }

    fn cache_pages(&self, offset: u64, bytes: &[u8]) {
        for (number, page) in to_page_numbers(offset, bytes.len()).zip(bytes.as_chunks().0) {
            self.cache.insert(number, page);
        }
    }

    /// Under a [`SkipCorruptGuard`], substitutes an empty leaf for an unreadable page. A page that
    /// has failed once is always substituted, or two scans of a table could disagree.
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let mut guard = self.skipped_pages.lock();
        let Some(skipped) = &mut *guard else {
            drop(guard);
            return self.read_cached(offset, out);
        };
        if !skipped.offsets.contains(&offset) {
            let Err(cause) = self.pages.read(offset, out) else { return Ok(()) };
            skipped.offsets.insert(offset);
            skipped.first_unreported_error.get_or_insert(cause.clone());
            skipped.last_error = Some(cause);
        }
        out.fill(0);
        if let Some(tag) = out.first_mut() {
            *tag = LEAF_TAG;
        }
        Ok(())
    }

    fn convert_error(&self, error: redb::Error) -> Error {
        match error {
            redb::Error::DatabaseClosed => Error::Closed,
            error => self.record_error(Error::corrupt(&self.pages.file.path, 0, error.to_string())),
        }
    }

    /// Fails the journal with the first error, which may be `error`, and returns that one.
    fn record_error(&self, error: Error) -> Error {
        let first_error = self.first_error.get_or_init(|| error);
        if let Some(journal) = self.journal.get().and_then(Weak::upgrade) {
            journal.fail(first_error.clone());
        }
        first_error.clone()
    }
}

/// Empty for an access to redb's header, which is smaller than a page.
fn to_page_numbers(offset: u64, length: usize) -> Range<PageNumber> {
    let first = offset / BLOCK_SIZE as u64;
    first..first + (length / BLOCK_SIZE) as u64
}

fn catch_io_panic(operation: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_panic(operation).unwrap_or_else(|panic| Err(Error::Panicked(panic)))
}

/// Converts the error of a call to redb into the engine's, and records it in the backend.
pub(super) trait MapRedbError<T> {
    fn map_redb_error(self, backend: &Backend) -> Result<T>;
}

impl<T, E: Into<redb::Error>> MapRedbError<T> for Result<T, E> {
    #[inline]
    fn map_redb_error(self, backend: &Backend) -> Result<T> {
        self.map_err(|error| backend.convert_error(error.into()))
    }
}

/// The reference to the [`Backend`] that redb owns.
pub(super) struct RedbStorage(pub(super) Arc<Backend>);

impl RedbStorage {
    /// Runs `operation` and records its error. A panic must not unwind through redb, because it
    /// would poison the locks that closing the database takes.
    fn run_io(&self, operation: impl FnOnce() -> Result<()>) -> Result<(), BackendError> {
        catch_io_panic(operation)
            .map_err(|error| io::Error::other(self.0.record_error(error)).into())
    }
}

impl StorageBackend for RedbStorage {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.pages.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.run_io(|| self.0.read(offset, out))
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.0.pages.set_len(length);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.run_io(|| self.0.pages.sync())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.run_io(|| self.0.write(offset, bytes))
    }

    fn close(&self) -> Result<(), BackendError> {
        self.0.is_closed.store(true, Ordering::SeqCst);
        self.0.cache.clear();
        Ok(())
    }
}

impl fmt::Debug for RedbStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.pages.file.path.fmt(f)
    }
}

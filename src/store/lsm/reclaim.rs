//! Deciding when the data file's free pages may be returned to the file system.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::tree_version::TreeVersion;
use crate::env::{Driver, Env};
use crate::error::Result;
use crate::store::data_file::DataFile;

/// A rate-limited scan waits this many times as long as the previous one took.
const SCAN_INTERVAL_FACTOR: u32 = 10;
const READER_TIMEOUT: Duration = Duration::from_secs(1);
const READER_POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum Urgency {
    Immediate,
    /// A scan reads the whole data file, so commits that fail repeatedly must not each cause one.
    RateLimited,
}

#[derive(Default)]
pub(super) struct Reclaimer {
    /// Replaced tree versions that readers may still hold. Their pages are free in the current one.
    older_versions: Vec<Weak<TreeVersion>>,
    last_scan: Option<LastScan>,
}

struct LastScan {
    /// Whether pages may have become free since the scan.
    is_outdated: bool,
    row_count: u64,
    /// By the monotonic clock.
    next_due: Duration,
}

impl Reclaimer {
    pub(super) fn record_replaced_version(&mut self, version: &Arc<TreeVersion>) {
        self.older_versions.retain(|version| version.strong_count() > 0);
        self.older_versions.push(Arc::downgrade(version));
        if let Some(scan) = &mut self.last_scan {
            scan.is_outdated = true;
        }
    }

    pub(super) fn has_older_readers(&self) -> bool {
        self.older_versions.iter().any(|version| version.strong_count() > 0)
    }

    /// Returns `true` once no reader holds a replaced tree version, or `false` after
    /// `READER_TIMEOUT`. A version that has timed out once is not waited for again.
    pub(super) fn wait_for_older_readers(&self, driver: Driver) -> bool {
        let deadline = Instant::now() + READER_TIMEOUT;
        while let Some(version) = self.older_versions.iter().find_map(Weak::upgrade) {
            if driver == Driver::Steps || Instant::now() > deadline {
                let _ = version.has_slow_reader.set(());
            }
            if version.has_slow_reader.get().is_some() {
                return false;
            }
            drop(version);
            std::thread::sleep(READER_POLL_INTERVAL);
        }
        true
    }

    /// Punches holes in the free pages of `data_file`, whose runs hold `row_count` rows, if a scan
    /// is due. Does nothing while a reader holds a replaced tree version.
    pub(super) fn release_free_pages(
        &mut self,
        data_file: &DataFile,
        row_count: u64,
        env: &Env,
        urgency: Urgency,
    ) -> Result<()> {
        let started = env.clock.elapsed();
        let is_due = self.last_scan.as_ref().is_none_or(|scan| {
            let has_shrunk = row_count < scan.row_count - scan.row_count / 16;
            scan.is_outdated
                && (urgency == Urgency::Immediate || has_shrunk || started >= scan.next_due)
        });
        if is_due && self.wait_for_older_readers(env.driver) && data_file.punch_free_pages()? {
            let next_due = started + (env.clock.elapsed() - started) * SCAN_INTERVAL_FACTOR;
            self.last_scan = Some(LastScan { is_outdated: false, row_count, next_due });
        }
        Ok(())
    }
}

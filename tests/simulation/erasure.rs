//! `compact`, and the check that it leaves no deleted data in any file.

use std::collections::BTreeSet;
use std::time::Duration;

use onceward::{Error, Result};

use crate::client::Client;
use crate::event_log::{Event, LOG, ROWS, append_event};
use crate::node::STORE;

/// A nonce is also in the log, once. Only a value of [`ROWS`] repeats it.
const MARKER_BYTES: usize = 2 * size_of::<u64>();

impl Client {
    /// Compacts the store while other work continues, and sometimes halts the disk meanwhile.
    pub fn compact_and_check(&self) -> Result<()> {
        let (app, disk) = (&self.app, self.app.machine.disk());
        let markers = self.list_deleted_markers()?;
        if app.rng.should_fail(3) {
            disk.halt_after(app.rng.gen_range(0..150));
        }
        let mut held_snapshot = None;
        if app.rng.one_in(8) {
            held_snapshot = Some(self.engine.snapshot()?);
        }
        let result = self.engine.compact_with(Duration::ZERO, |_| {
            if app.rng.one_in(2) {
                let committed =
                    self.engine.transact(|tx| append_event(tx, &app.rng, Event::RowsChanged));
                let checkpointed = committed.and_then(|_| self.engine.checkpoint());
                _ = checkpointed.inspect_err(|error| app.oracle.lock().check_error(error));
            }
        });

        let mut observations = app.oracle.lock();
        if let Err(error) = result {
            let is_blocked = matches!(error, Error::SnapshotInUse(_));
            observations.require(!is_blocked || held_snapshot.is_some(), || {
                "stuck: compact waits for a snapshot that the application does not hold".to_owned()
            });
            observations.coverage.extend(disk.is_halted().then_some("crash_in_compact"));
            return Err(error);
        }
        observations.require(held_snapshot.is_none(), || {
            "not erased: compact succeeded while a snapshot was held".to_owned()
        });
        observations.coverage.insert("compacted");
        for path in disk.files().iter().filter(|path| path.starts_with(STORE)) {
            let bytes = disk.read(path).unwrap_or_default();
            observations.require(!contains_marker(&bytes, &markers), || {
                format!("not erased: {path:?} has a row that was deleted before compact")
            });
        }
        Ok(())
    }

    /// Returns the start of each value that the log shows to have been removed or overwritten.
    fn list_deleted_markers(&self) -> Result<BTreeSet<Vec<u8>>> {
        let (view, mut markers) = (self.engine.snapshot()?, BTreeSet::new());
        for row in view.range(LOG, ..)? {
            markers.extend(row?.1.nonce.value().get(..MARKER_BYTES).map(<[u8]>::to_vec));
        }
        for row in view.range(ROWS, ..)? {
            if let Some(marker) = row?.1.get(..MARKER_BYTES) {
                markers.remove(marker);
            }
        }
        Ok(markers)
    }
}

fn contains_marker(bytes: &[u8], markers: &BTreeSet<Vec<u8>>) -> bool {
    // Indexing is several times faster than an iterator in an unoptimized build.
    let mut offset = 0;
    while offset + MARKER_BYTES <= bytes.len() {
        let (first, second) = (bytes[offset], bytes[offset + 1]);
        if first == bytes[offset + MARKER_BYTES / 2]
            && (first != 0 || second != 0)
            && markers.contains(&bytes[offset..offset + MARKER_BYTES])
        {
            return true;
        }
        offset += 1;
    }
    false
}

//! `compact`.

use std::time::Duration;

use onceward_admin::error::Result;
use onceward_admin::request::compact::{self, CompactionState};
use onceward_admin::store::Store;
use onceward_admin::text::{format_bytes, parse_interval};
use serde_json::json;

use super::output::Output;
use super::store::StoreArgs;
use super::terminal::make_byte_progress_bar;

#[derive(clap::Args)]
pub(super) struct Compact {
    #[command(flatten)]
    store: StoreArgs,
    /// How long to wait for the service's snapshots and handlers that can still read deleted data
    #[arg(long, default_value = "5m", value_parser = parse_interval)]
    snapshot_timeout: Duration,
}

impl Compact {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let (before, after) = self.store.with_store(|store| self.run_to_completion(store))?;
        out.print_result(
            &json!({ "bytes_before": before, "bytes_after": after }),
            &format!(
                "compacted the store from {} to {}",
                format_bytes(before),
                format_bytes(after)
            ),
        )
    }

    /// Returns the store's size before and after.
    fn run_to_completion(&self, store: &mut Store) -> Result<(u64, u64)> {
        let bar = make_byte_progress_bar("checkpointing");
        loop {
            let request = compact::Compact { snapshot_timeout: self.snapshot_timeout };
            bar.set_message(match store.call(request)? {
                CompactionState::Checkpointing => "checkpointing",
                CompactionState::Copying { copied_bytes, total_bytes } => {
                    bar.set_length(total_bytes);
                    bar.set_position(copied_bytes);
                    "copying live data"
                }
                CompactionState::ReplacingJournal => "replacing the journal",
                CompactionState::WaitingForSnapshots => "waiting for snapshots",
                CompactionState::Finished { bytes_before, bytes_after } => {
                    return Ok((bytes_before, bytes_after));
                }
            });
        }
    }
}

//! `verify`, `salvage` and `backup`.

use std::path::{Path, PathBuf};

use onceward::{Engine, Verified};
use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::json_types::JsonTimestamp;
use onceward_admin::request::{self, check_parent_exists};
use onceward_admin::text::format_count;
use serde_json::json;

use super::output::{Output, make_fields};
use super::store::{StoreArgs, append_in_use_advice};
use super::terminal::with_spinner;

#[derive(clap::Args)]
pub(super) struct Verify {
    /// The store's directory
    dir: PathBuf,
}

impl Verify {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let Verified { commits, replayed, rows, pending, dead, remembered_ids, .. } =
            with_spinner("verifying", || Engine::builder(self.dir).verify())
                .map_err(append_in_use_advice("now: stop its service, or verify a backup"))?;
        let json = json!({ "commits": commits, "replayed": replayed, "rows": rows,
            "pending": pending, "dead": dead, "remembered_ids": remembered_ids });
        let fields = make_fields([
            ("verified", "the store is valid".to_owned()),
            (
                "commits",
                format!(
                    "{}, of which {} in the journal alone",
                    format_count(commits),
                    format_count(replayed)
                ),
            ),
            ("rows", format_count(rows)),
            ("pending", format_count(pending)),
            ("dead", format_count(dead)),
            ("remembered ids", format_count(remembered_ids)),
        ]);
        out.print_record(&json, fields)
    }
}

#[derive(clap::Args)]
pub(super) struct Salvage {
    /// The corrupt store's directory, which is not changed
    dir: PathBuf,
    /// A new or empty directory for the copy
    into: PathBuf,
}

impl Salvage {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let into = make_absolute(&self.into)?;
        check_parent_exists(&into)?;
        let salvaged = with_spinner("salvaging", || Engine::builder(self.dir).salvage(&into))
            .map_err(append_in_use_advice("now: stop its service first"))?;
        let corruption = salvaged.journal_damage.as_ref().map(ToString::to_string);
        let json = json!({ "whole": salvaged.is_whole(), "commits": salvaged.commits,
            "journal_damage": corruption, "lost": salvaged.lost,
            "lost_messages": salvaged.lost_messages, "floor": salvaged.floor.map(JsonTimestamp) });
        let mut fields = make_fields([
            ("copy", into.display().to_string()),
            ("commits", format_count(salvaged.commits)),
            ("floor", salvaged.floor.map_or_default(|floor| floor.to_string())),
            ("journal", corruption.unwrap_or_default()),
        ]);
        for (name, losses) in [("lost", &salvaged.lost), ("lost message", &salvaged.lost_messages)]
        {
            fields.extend(losses.iter().map(|loss| (name.to_owned(), loss.clone())));
        }
        out.print_record(&json, fields)?;
        if salvaged.is_whole() {
            return out.print_note("Nothing was lost.");
        }
        Err(ErrorKind::Damaged.with_message("the copy can be opened, but does not have everything"))
    }
}

#[derive(clap::Args)]
pub(super) struct Backup {
    #[command(flatten)]
    store: StoreArgs,
    /// A new or empty directory for the copy. A running service writes it itself
    into: PathBuf,
}

impl Backup {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let into = make_absolute(&self.into)?;
        let displayed_path = into.display().to_string();
        self.store
            .with_store(|store| with_spinner("copying", || store.call(request::Backup { into })))?;
        out.print_result(
            &json!({ "backup": displayed_path }),
            &format!("copied the store into {displayed_path}"),
        )
    }
}

fn make_absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path)
        .map_err(ErrorKind::Invalid.with_context(format!("cannot use {path:?}")))
}

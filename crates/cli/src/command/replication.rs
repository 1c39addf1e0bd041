//! `replication`, `restore` and `rehearse`.

use std::path::PathBuf;

use indicatif::ProgressBar;
use onceward::{Engine, Timestamp};
use onceward_admin::error::{Error, ErrorKind, Result};
use onceward_admin::request::json_types::JsonTimestamp;
use onceward_admin::text::{
    format_bytes, format_count, format_duration, format_time, parse_past_time,
};
use onceward_replication::{Progress, Replication, RestorePoint, Restored};
use serde_json::json;

use super::output::{Output, make_fields};
use super::terminal::{SignalFlag, confirm, make_byte_progress_bar, with_spinner};

#[derive(clap::Args)]
pub(super) struct ReplicaArgs {
    /// The replica: s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX or a directory
    url: String,
    /// An option of the provider, such as endpoint=URL. Pass credentials in its environment variables
    #[arg(long = "option", short, value_name = "KEY=VALUE")]
    options: Vec<String>,
}

#[derive(clap::Args)]
struct PointArgs {
    /// Stop at this time, or this long ago [default: the last commit]
    #[arg(long, value_name = "TIME", value_parser = parse_past_time)]
    to_time: Option<JsonTimestamp>,
    /// Stop after the commit with this number
    #[arg(long, value_name = "NUMBER", conflicts_with = "to_time")]
    to_commit: Option<u64>,
}

#[derive(clap::Args)]
pub(super) struct Restore {
    #[command(flatten)]
    replica: ReplicaArgs,
    /// A new or empty directory for the store
    into: PathBuf,
    #[command(flatten)]
    point: PointArgs,
    /// Make a store that is not replicated, and leave the replica as it is
    #[arg(long)]
    copy: bool,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
}

#[derive(clap::Args)]
pub(super) struct Rehearse {
    #[command(flatten)]
    replica: ReplicaArgs,
    #[command(flatten)]
    point: PointArgs,
    /// Where to make the temporary copy
    #[arg(long, value_name = "DIR", default_value_os_t = std::env::temp_dir())]
    temp_dir: PathBuf,
}

fn convert_error(error: onceward::Error) -> Error {
    use onceward_replication::Error::*;
    let kind = match onceward_replication::Error::find(&error) {
        None => return error.into(),
        Some(InvalidLocation(_) | DirectoryNotEmpty(_)) => ErrorKind::Invalid,
        Some(NoReplica(_) | PointUnavailable(_)) => ErrorKind::NotFound,
        Some(PrimaryRunning { .. }) => ErrorKind::Unavailable,
        Some(MissingObject(_) | CorruptObject { .. } | ForeignObject(_)) => ErrorKind::Damaged,
        Some(_) => ErrorKind::Failed,
    };
    kind.with_message(error)
}

fn show_progress(bar: &ProgressBar, progress: Progress) {
    let (activity, done_bytes, total_bytes) = match progress {
        Progress::DownloadingSnapshot { done_bytes, total_bytes } => {
            ("downloading the snapshot", done_bytes, total_bytes)
        }
        Progress::ReplayingLog { done_bytes, total_bytes } => {
            ("replaying the log", done_bytes, total_bytes)
        }
        Progress::UploadingSnapshot { done_bytes, total_bytes } => {
            ("uploading the snapshot", done_bytes, total_bytes)
        }
        Progress::Following { .. } => {
            return bar.set_message("waiting for the primary's lease to end");
        }
        _ => return bar.set_message("verifying"),
    };
    bar.set_message(activity);
    bar.set_length(total_bytes);
    bar.set_position(done_bytes);
}

impl ReplicaArgs {
    fn make_replication(&self) -> Result<Replication> {
        self.options.iter().try_fold(Replication::new(&self.url), |replication, option| {
            // Not quoted, because it may be a credential.
            let malformed = || ErrorKind::Invalid.with_message("each --option must be KEY=VALUE");
            let (key, value) = option.split_once('=').ok_or_else(malformed)?;
            Ok(replication.option(key, value))
        })
    }

    /// Runs `operation` with a progress bar.
    fn run_with_progress<T>(
        &self,
        operation: impl FnOnce(Replication) -> onceward::Result<T>,
    ) -> Result<T> {
        let bar = make_byte_progress_bar("reading the replica");
        let replication = self.make_replication()?.on_progress(move |it| show_progress(&bar, it));
        operation(replication).map_err(convert_error)
    }

    pub(super) fn print_status(&self, out: &mut Output) -> Result<()> {
        let replication = self.make_replication()?;
        let status = with_spinner("reading the replica", || replication.read_status())
            .map_err(convert_error)?;
        let now = Timestamp::now();
        let is_silent =
            status.last_write_at.unwrap_or(status.epoch_started_at) + status.lease < now;
        let primary = match (status.is_released, is_silent) {
            (true, _) => "none",
            (false, true) => "lease expired",
            (false, false) => "running",
        };
        let last_write_at = status.last_write_at.map(JsonTimestamp);
        let snapshots = status.snapshots.iter().map(|it| {
            json!({ "epoch": it.epoch, "commit": it.commit, "time": JsonTimestamp(it.time), "bytes": it.size_bytes })
        });
        let json = json!({ "epoch": status.epoch, "primary": primary, "last_commit": status.last_commit,
            "last_write_at": last_write_at, "lease_seconds": status.lease.as_secs_f64(),
            "snapshots": snapshots.collect::<Vec<_>>() });
        let mut fields = make_fields([
            (
                "epoch",
                format!(
                    "{}, since {}",
                    status.epoch,
                    format_time(JsonTimestamp(status.epoch_started_at), now)
                ),
            ),
            ("primary", primary.to_owned()),
            ("lease", format_duration(status.lease)),
            ("last commit", status.last_commit.to_string()),
            ("last write", last_write_at.map_or_default(|time| format_time(time, now))),
            ("snapshots", format_count(status.snapshots.len() as u64)),
        ]);
        let ends = [("oldest", status.snapshots.first()), ("newest", status.snapshots.last())];
        fields.extend(ends.into_iter().filter_map(|(name, snapshot)| {
            let (snapshot, name) = (snapshot?, name.to_owned());
            let (time, size) =
                (format_time(JsonTimestamp(snapshot.time), now), format_bytes(snapshot.size_bytes));
            Some((name, format!("commit {}, {time}, {size}", snapshot.commit)))
        }));
        out.print_record(&json, fields)
    }
}

impl PointArgs {
    fn to_point(&self) -> RestorePoint {
        let by_time = self.to_time.map(|time| RestorePoint::Time(time.0));
        by_time.or(self.to_commit.map(RestorePoint::Commit)).unwrap_or(RestorePoint::Latest)
    }
}

impl Restore {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        if !self.copy && !self.yes {
            confirm(
                "Make the restored store the replica's current history, for every node?",
                "Add --yes to do it, or --copy to leave the replica as it is",
            )?;
        }
        let (target, point) = (Engine::builder(&self.into), self.point.to_point());
        let restore = if self.copy { Replication::restore_copy } else { Replication::restore };
        let Restored { commit, epoch, .. } =
            self.replica.run_with_progress(|it| restore(&it, &target, point))?;
        let role = epoch.map_or("a copy".to_owned(), |epoch| format!("epoch {epoch}"));
        out.print_result(
            &json!({ "commit": commit, "epoch": epoch }),
            &format!("restored commit {commit} into {}, as {role}", self.into.display()),
        )?;
        out.print_note("Every queue is paused. Start the service, check it, and run `onceward resume DIR --all`.")
    }
}

impl Rehearse {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        // The copy holds all the store's data, so an interruption must delete it too.
        let (signal, started_at) = (SignalFlag::register()?, std::time::Instant::now());
        let directory = tempfile::tempdir_in(&self.temp_dir)
            .map_err(ErrorKind::Invalid.with_context("cannot create a temporary directory"))?;
        let (Restored { commit, .. }, verified) =
            self.replica.run_with_progress(|replication| {
                let target = Engine::builder(directory.path().join("store"));
                replication.cancel_on(signal.share()).rehearse(target, self.point.to_point())
            })?;
        let elapsed = started_at.elapsed();
        let json = json!({ "commit": commit, "rows": verified.rows, "pending": verified.pending,
            "dead": verified.dead, "seconds": elapsed.as_secs_f64() });
        let fields = make_fields([
            (
                "verified",
                format!(
                    "commit {commit} was restored and is valid, in {}",
                    format_duration(elapsed)
                ),
            ),
            ("rows", format_count(verified.rows)),
            ("pending", format_count(verified.pending)),
            ("dead", format_count(verified.dead)),
        ]);
        out.print_record(&json, fields)
    }
}

//! Progress bars, prompts and signals. Progress is drawn only if standard error is a terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use onceward_admin::error::{ErrorKind, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// Returns a bar of `step_count` steps, which is cleared on drop.
pub(super) fn make_progress_bar(activity: &'static str, step_count: usize) -> ProgressBar {
    let template = "{msg} {wide_bar} {human_pos}/{human_len}, {eta} left";
    apply_style(ProgressBar::new(step_count as u64), activity, template)
}

/// Returns a bar that counts bytes, and is cleared on drop. Its length is set later.
pub(super) fn make_byte_progress_bar(activity: &'static str) -> ProgressBar {
    let template = "{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}, {elapsed}";
    apply_style(ProgressBar::no_length(), activity, template)
}

/// Shows a spinner while `operation` runs.
pub(super) fn with_spinner<T>(activity: &'static str, operation: impl FnOnce() -> T) -> T {
    let _spinner = apply_style(ProgressBar::new_spinner(), activity, "{spinner} {msg}, {elapsed}");
    operation()
}

fn apply_style(bar: ProgressBar, activity: &'static str, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| bar.style());
    let bar = bar.with_style(style).with_message(activity).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

/// Fails unless standard input is a terminal and the user answers yes. `advice` is for a script.
pub(super) fn confirm(question: &str, advice: &str) -> Result<()> {
    if !io::stdin().is_terminal() {
        let message = format!("{question} {advice}");
        return Err(ErrorKind::Unconfirmed.with_message(message));
    }
    let mut answer = String::new();
    write!(io::stderr(), "{question} [y/N] ")
        .and_then(|()| io::stdin().read_line(&mut answer))
        .map_err(ErrorKind::Unconfirmed.with_context("cannot read the confirmation"))?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(ErrorKind::Unconfirmed.with_message("nothing was changed")),
    }
}

/// Set by `SIGHUP`, `SIGINT` or `SIGTERM`, for a command that must clean up before it exits.
pub(super) struct SignalFlag(Arc<AtomicBool>);

impl SignalFlag {
    pub(super) fn register() -> Result<Self> {
        let flag = Arc::<AtomicBool>::default();
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            // A second signal terminates the process immediately.
            signal_hook::flag::register_conditional_default(signal, flag.clone())
                .and_then(|_| signal_hook::flag::register(signal, flag.clone()))
                .map_err(ErrorKind::Failed.with_context("cannot register signal handlers"))?;
        }
        Ok(Self(flag))
    }

    pub(super) fn share(&self) -> Arc<AtomicBool> {
        self.0.clone()
    }

    pub(super) fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

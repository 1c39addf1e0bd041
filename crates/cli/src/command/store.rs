//! Accessing a store: through its service if that runs, and otherwise by opening it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use onceward::Engine;
use onceward_admin::error::{Error, ErrorKind, Result};
use onceward_admin::socket::Client;
use onceward_admin::store::Store;
use onceward_admin::text::parse_interval;

use super::terminal::with_spinner;

#[derive(clap::Args)]
pub(super) struct StoreArgs {
    /// The store's directory
    pub(super) dir: PathBuf,
    /// How long to wait for each reply from a running service
    #[arg(long, default_value = "60s", value_parser = parse_interval, display_order = 99)]
    pub(super) timeout: Duration,
}

impl StoreArgs {
    /// Runs `operation` on the store. A closed one is opened passively, and closed again.
    pub(super) fn with_store<T>(
        &self,
        operation: impl FnOnce(&mut Store) -> Result<T>,
    ) -> Result<T> {
        if let Some(client) = self.connect()? {
            return operation(&mut Store::Running(client));
        }
        let engine = self.open_passive()?;
        let result = operation(&mut Store::Closed(engine.clone(), Box::default()));
        let close_result = engine.close();
        result.and_then(|value| Ok(close_result.map(|()| value)?))
    }

    pub(super) fn open_passive(&self) -> Result<Engine> {
        check_owner(&self.dir)?;
        let advice = "by another command, or by a service that does not call control_socket()";
        with_spinner("opening", || Engine::builder(&self.dir).open_passive())
            .map_err(append_in_use_advice(advice))
    }

    pub(super) fn connect(&self) -> Result<Option<Client>> {
        if !self.dir.is_dir() && self.dir.try_exists().is_ok() {
            return Err(onceward::Error::NoStore(self.dir.clone()).into());
        }
        Client::connect(&self.dir, self.timeout)
    }
}

/// For `map_err`: appends `advice` to an `InUse` error.
pub(super) fn append_in_use_advice(advice: &str) -> impl FnOnce(onceward::Error) -> Error {
    move |error| match error {
        onceward::Error::InUse(_) => {
            ErrorKind::Unavailable.with_message(format!("{error} {advice}"))
        }
        _ => error.into(),
    }
}

/// Opening may add a journal file. The service could not open another user's, and would not start.
/// A directory that this process cannot write to is opened read-only, so anyone may read it.
fn check_owner(dir: &Path) -> Result<()> {
    let is_writable = rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok();
    match dir.join("index").metadata().map(|index| index.uid()) {
        Ok(owner) if is_writable && owner != rustix::process::geteuid().as_raw() => {
            Err(ErrorKind::Unavailable.with_message(format!(
                "the store in {dir:?} belongs to user {owner}: run this as that user"
            )))
        }
        _ => Ok(()),
    }
}

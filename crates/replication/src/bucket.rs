//! Blocking requests to an object store.
//!
//! A request's future is polled on the calling thread, which may belong to any runtime or to none. A
//! private runtime drives the connections.

use std::ops::ControlFlow;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt, PutMode, PutPayload};
use onceward::{Result, Timestamp};
use tokio::runtime::{Builder, Handle, Runtime};
use walkdir::WalkDir;

use crate::Error;
use crate::directory_sync::UnsyncedDirectories;
use crate::keys::{self, Key};
use crate::location::Connection;

/// A staging file of this age belongs to no running write.
const MAX_WRITE_DURATION: Duration = Duration::from_hours(1);

pub(crate) struct Bucket {
    connection: Connection,
    handle: Handle,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
    unsynced_directories: UnsyncedDirectories,
}

/// An object's contents, and when it was written by the server's clock.
pub(crate) struct Object {
    pub(crate) bytes: Bytes,
    pub(crate) written_at: Timestamp,
}

/// One line of a listing.
#[derive(Clone, Copy)]
pub(crate) struct Listed<K> {
    pub(crate) key: K,
    pub(crate) size_bytes: u64,
}

impl Drop for Bucket {
    fn drop(&mut self) {
        // Dropping a runtime blocks, and so panics inside another one.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Bucket {
    pub(crate) fn new(connection: Connection) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(1).thread_name("onceward-bucket").enable_all();
        let runtime = builder.build().map_err(|cause| Error::Request {
            action: "start a thread for",
            key: connection.name.clone(),
            message: cause.to_string(),
        })?;
        Ok(Self {
            connection,
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
            unsynced_directories: UnsyncedDirectories::default(),
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.connection.name
    }

    pub(crate) fn is_directory(&self) -> bool {
        self.connection.directory.is_some()
    }

    /// Fails if the replica would be lost together with the store in `dir`.
    pub(crate) fn check_is_outside(&self, dir: &std::path::Path) -> Result<()> {
        let directories = self.connection.directory.as_ref().zip(dir.canonicalize().ok());
        if directories.is_some_and(|(replica, store)| replica.starts_with(store)) {
            let problem = format!("{:?} is inside the store's directory {dir:?}", self.name());
            return Err(Error::InvalidLocation(problem).into());
        }
        Ok(())
    }

    fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let _guard = self.handle.enter();
        // If the caller is a task, its budget would otherwise run out and never be renewed.
        pollster::block_on(tokio::task::unconstrained(future))
    }

    fn convert_error(&self, action: &'static str, key: &str, error: &object_store::Error) -> Error {
        let key = format!("{}/{key}", self.name().trim_end_matches('/'));
        Error::Request { action, key, message: format_without_body(error) }
    }

    async fn fetch(&self, key: &str) -> Result<Option<Object>> {
        let request = async {
            let response = self.connection.store.get(&Path::from(key)).await?;
            let written_at = Timestamp::from_micros(response.meta.last_modified.timestamp_micros());
            Ok(Object { bytes: response.bytes().await?, written_at })
        };
        match request.await {
            Ok(object) => Ok(Some(object)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.convert_error("read", key, &error).into()),
        }
    }

    pub(crate) fn get(&self, key: &str) -> Result<Option<Object>> {
        self.block_on(self.fetch(key))
    }

    pub(crate) fn exists(&self, key: &str) -> Result<bool> {
        match self.block_on(self.connection.store.head(&Path::from(key))) {
            Ok(_) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(error) => Err(self.convert_error("read", key, &error).into()),
        }
    }

    /// Reads up to `concurrency` objects at a time, and calls `visit` with each in order.
    pub(crate) fn get_each<K: Key, B>(
        &self,
        keys: impl Iterator<Item = K>,
        concurrency: usize,
        mut visit: impl FnMut(K, Option<Object>) -> Result<ControlFlow<B>>,
    ) -> Result<Option<B>> {
        let fetch = async |key: K| self.fetch(&key.format()).await.map(|object| (key, object));
        let mut objects = pin!(stream::iter(keys).map(fetch).buffered(concurrency));
        while let Some((key, object)) = self.block_on(objects.try_next())? {
            if let ControlFlow::Break(result) = visit(key, object)? {
                return Ok(Some(result));
            }
        }
        Ok(None)
    }

    /// Returns `false`, and changes nothing, if the object exists.
    fn put_if_absent(&self, key: &str, payload: PutPayload) -> Result<bool> {
        let (path, options) = (Path::from(key), PutMode::Create.into());
        let result = self.block_on(self.connection.store.put_opts(&path, payload, options));
        if result.is_err()
            && let Some(root) = &self.connection.directory
        {
            self.unsynced_directories.add_parents(root, key);
        }
        let is_created = match result {
            Ok(_) => true,
            Err(object_store::Error::AlreadyExists { .. }) => false,
            Err(error) => return Err(self.convert_error("write", key, &error).into()),
        };
        self.unsynced_directories.sync_all().map_err(|cause| {
            let error = object_store::Error::Generic { store: "directory", source: cause.into() };
            self.convert_error("sync", key, &error)
        })?;
        Ok(is_created)
    }

    /// Creates an object of the concatenated `chunks`, or returns the different one that exists. An
    /// equal one counts as created, because a request can succeed although it reports a failure.
    pub(crate) fn create(&self, key: &str, chunks: [Bytes; 2]) -> Result<Option<Object>> {
        if self.put_if_absent(key, PutPayload::from_iter(chunks.clone()))? {
            return Ok(None);
        }
        let existing = self.get(key)?.ok_or_else(|| {
            let source = "another write or a deletion of the object is in progress".into();
            self.convert_error(
                "write",
                key,
                &object_store::Error::Generic { store: "bucket", source },
            )
        })?;
        let is_equal = existing.bytes.strip_prefix(&*chunks[0]) == Some(&chunks[1]);
        Ok((!is_equal).then_some(existing))
    }

    /// Fails unless the server refuses to create an object twice.
    pub(crate) fn check_conditional_writes(&self) -> Result<()> {
        let create_probe = || self.put_if_absent(keys::PROBE, PutPayload::from_static(b"onceward"));
        if create_probe()? && create_probe()? {
            return Err(Error::ConditionalWritesIgnored(self.name().to_owned()).into());
        }
        Ok(())
    }

    /// Returns the objects under `prefix` from `start` on, in order.
    pub(crate) fn list<K: Key>(&self, prefix: &str, start: Option<K>) -> Result<Vec<Listed<K>>> {
        let mut listed = Vec::new();
        let mut foreign_name = None;
        let add = |meta: ObjectMeta| match K::parse(meta.location.as_ref()) {
            Some(key) if start.is_some_and(|start| key < start) => {}
            Some(key) => listed.push(Listed { key, size_bytes: meta.size }),
            // File managers and consoles leave hidden files and empty markers of directories.
            None if meta.size == 0
                || meta.location.filename().is_some_and(|it| it.starts_with('.')) => {}
            None => foreign_name = Some(meta.location.into()),
        };
        self.block_on(self.visit_listing(prefix, start.map(K::format), add))
            .map_err(|error| self.convert_error("list", prefix, &error))?;
        listed.sort_unstable_by_key(|it| it.key);
        foreign_name.map_or(Ok(listed), |name| Err(Error::ForeignObject(name).into()))
    }

    async fn visit_listing(
        &self,
        prefix: &str,
        start: Option<String>,
        mut visit: impl FnMut(ObjectMeta),
    ) -> object_store::Result<()> {
        let (store, prefix) = (&self.connection.store, Path::from(prefix));
        // The offset is exclusive, and a name without its last digit precedes that name.
        let offset = start.as_ref().map(|name| Path::from(&name[..name.len() - 1]));
        let prefixes = match &offset {
            // A file system reads every name to find the later ones, so earlier shards are skipped.
            Some(offset) if self.is_directory() => {
                let mut shards = store.list_with_delimiter(Some(&prefix)).await?.common_prefixes;
                shards.retain(|shard| shard > offset || offset.prefix_matches(shard));
                shards
            }
            _ => vec![prefix],
        };
        for prefix in prefixes {
            let mut listing = match &offset {
                Some(offset) => store.list_with_offset(Some(&prefix), offset),
                None => store.list(Some(&prefix)),
            };
            while let Some(meta) = listing.try_next().await? {
                visit(meta);
            }
        }
        Ok(())
    }

    /// Deletes what the interrupted writes to a directory have left. No listing shows those files,
    /// and they can hold deleted data.
    pub(crate) fn delete_staging_files(&self) {
        let Some(directory) = &self.connection.directory else { return };
        let prefixes = [keys::EPOCHS, keys::LOG, keys::SNAPSHOTS, keys::PARTS];
        let entries = prefixes.iter().flat_map(|it| WalkDir::new(directory.join(it))).flatten();
        for entry in entries.filter(|it| it.file_name().as_encoded_bytes().contains(&b'#')) {
            let age = entry.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok());
            if age.is_some_and(|age| age >= MAX_WRITE_DURATION)
                && let Err(error) = std::fs::remove_file(entry.path())
            {
                tracing::warn!(path = ?entry.path(), %error, "cannot delete an unfinished object");
            }
        }
    }

    /// Deletes the objects, in any order. One that does not exist is no error.
    pub(crate) fn delete(&self, keys: Vec<impl Key + Send + 'static>) -> Result<()> {
        let Some(first) = keys.first().map(|key| key.format()) else { return Ok(()) };
        let paths = stream::iter(keys).map(|key| Ok(Path::from(key.format()))).boxed();
        self.block_on(async {
            let mut results = self.connection.store.delete_stream(paths);
            while let Some(result) = results.next().await {
                match result {
                    Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                    Err(error) => return Err(self.convert_error("delete", &first, &error).into()),
                }
            }
            Ok(())
        })
    }
}

/// Formats `error` and its root cause on one line. A server's response can quote the request's
/// credentials, so only its error code is kept.
fn format_without_body(error: &object_store::Error) -> String {
    let text = error.to_string();
    // The text is "... status code: 403 Forbidden: BODY", or has the body of a success that failed.
    let after_status = text.split_once("status code: ").and_then(|(_, rest)| rest.split_once(": "));
    let body_start = after_status
        .map(|(_, body)| text.len() - body.len())
        .or_else(|| text.find(['<', '{', '\n']));
    let (summary, body) = text.split_at(body_start.unwrap_or(text.len()));
    let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<'));
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
    let root_cause = causes.last().map(ToString::to_string).filter(|it| !text.contains(it));
    let detail = match (code, root_cause) {
        (Some((code, _)), _) => code.to_owned(),
        (None, Some(cause)) if body.is_empty() => format!(": {cause}"),
        _ => String::new(),
    };
    format!("{summary}{detail}").replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use object_store::memory::InMemory;

    use super::*;

    #[test]
    fn an_equal_object_counts_as_created_only_after_its_directories_are_synced() -> Result<()> {
        const KEY: &str = "log/shard/object";
        for name in ["log", "log/shard"] {
            let root = tempfile::tempdir().unwrap();
            let directory = Some(root.path().to_owned());
            let store = Arc::new(InMemory::new());
            let bucket = Bucket::new(Connection { store, name: "replica".into(), directory })?;
            let create_object = || bucket.create(KEY, ["head".into(), "body".into()]);
            assert!(create_object()?.is_none());

            // A link to itself cannot be opened, even by root.
            let link = root.path().join(name);
            std::fs::create_dir_all(link.parent().unwrap()).unwrap();
            std::os::unix::fs::symlink(&link, &link).unwrap();
            let error = create_object().err().expect("the sync was skipped");
            assert!(matches!(Error::find(&error), Some(Error::Request { action: "sync", .. })));

            std::fs::remove_file(&link).unwrap();
            assert!(create_object()?.is_none());
        }
        Ok(())
    }
}

//! An in-memory object store whose hook decides the fate of each request.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream, StreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

pub enum Request<'a> {
    Put(&'a Path, &'a PutPayload),
    Get,
    List,
    Delete,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Apply,
    Fail,
    ApplyThenFail,
    /// A put overwrites, whatever its condition.
    IgnoreCondition,
    /// A put succeeds, and stores nothing.
    Discard,
}

type Hook = dyn Fn(Request<'_>) -> Verdict + Send + Sync;

#[derive(Clone)]
pub struct HookedStore {
    objects: Arc<InMemory>,
    hook: Arc<Hook>,
}

impl HookedStore {
    pub fn new(
        objects: &Arc<InMemory>,
        hook: impl Fn(Request<'_>) -> Verdict + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { objects: objects.clone(), hook: Arc::new(hook) })
    }

    async fn run<T>(verdict: Verdict, apply: impl Future<Output = Result<T>>) -> Result<T> {
        match verdict {
            Verdict::Fail => Err(make_error()),
            Verdict::ApplyThenFail => {
                let _ = apply.await;
                Err(make_error())
            }
            _ => apply.await,
        }
    }
}

fn make_error() -> Error {
    Error::Generic { store: "test", source: "the server is unavailable".into() }
}

#[async_trait]
impl ObjectStore for HookedStore {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        match (self.hook)(Request::Put(path, &payload)) {
            Verdict::IgnoreCondition => self.objects.put(path, payload).await,
            Verdict::Discard => InMemory::new().put(path, payload).await,
            verdict => Self::run(verdict, self.objects.put_opts(path, payload, options)).await,
        }
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        Self::run((self.hook)(Request::Get), self.objects.get_opts(path, options)).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let store = self.clone();
        let delete = move |path: Result<Path>| {
            let store = store.clone();
            async move {
                let path = path?;
                Self::run((store.hook)(Request::Delete), store.objects.delete(&path)).await?;
                Ok(path)
            }
        };
        paths.then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        match (self.hook)(Request::List) {
            Verdict::Fail | Verdict::ApplyThenFail => stream::iter([Err(make_error())]).boxed(),
            _ => self.objects.list(prefix),
        }
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        Err(make_error())
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        Err(make_error())
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        Err(make_error())
    }
}

impl fmt::Display for HookedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("test")
    }
}

impl fmt::Debug for HookedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

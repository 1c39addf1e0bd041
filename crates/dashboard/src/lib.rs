//! A web dashboard for an [onceward] store: why messages are waiting, dead letters by cause,
//! schedules, workflow runs and tables.
//!
//! It is an axum router, which a service mounts under any path:
//!
//! ```
//! use onceward_dashboard::{Access, Dashboard};
//!
//! # let dir = tempfile::tempdir()?;
//! # let token = "a long random secret";
//! let engine = onceward::Engine::open(dir.path())?;
//! let dashboard = Dashboard::new(&engine, Access::token(token)?).allow_host("ops.example.com");
//! let app: axum::Router = axum::Router::new().nest_service("/queues", dashboard.into_router());
//! # Ok::<(), onceward::BoxError>(())
//! ```

// Each module imports only from the groups above its own.
mod access;
mod guard;
mod history;
mod notices;
mod query;

mod context;
mod html;

mod pages;

mod router;

use std::fmt;
use std::sync::Arc;

use onceward::Engine;
use onceward_admin::error::Result;
use onceward_admin::store::Store;

pub use access::{Access, AccessError};
use context::Site;

/// The dashboard's options. [`into_router`](Self::into_router) makes it a service.
#[must_use]
pub struct Dashboard(Site);

impl Dashboard {
    /// Returns a dashboard for `engine`, which it does not keep open.
    pub fn new(engine: &Engine, access: Access) -> Self {
        let weak = engine.downgrade();
        let connect = move || Ok(Store::InProcess(weak.clone(), Box::default()));
        Self::with_connector(engine.dir(), access, connect.clone(), move || connect().map(Some))
    }

    /// For the `onceward` command, which reaches a store in another process. Polls use
    /// `connect_if_running`, which must not open a closed store.
    #[doc(hidden)]
    pub fn with_connector(
        dir: &std::path::Path,
        access: Access,
        connect: impl Fn() -> Result<Store> + Send + Sync + 'static,
        connect_if_running: impl Fn() -> Result<Option<Store>> + Send + Sync + 'static,
    ) -> Self {
        let dir = std::path::absolute(dir).unwrap_or_else(|_| dir.to_owned());
        Self(Site {
            title: dir.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            access,
            allowed_hosts: Vec::new(),
            is_read_only: false,
            connect: Box::new(connect),
            connect_if_running: Box::new(connect_if_running),
            history: Default::default(),
            notices: Default::default(),
        })
    }

    /// Sets the name on every page. The default is the name of the store's directory.
    pub fn title(mut self, title: impl Into<String>) -> Self {
        self.0.title = title.into();
        self
    }

    /// Hides every action, and refuses every change.
    pub fn read_only(mut self) -> Self {
        self.0.is_read_only = true;
        self
    }

    /// Answers requests for the host `name`, on any port. By default it answers only those for
    /// `localhost` and IP addresses, which prevents DNS rebinding.
    pub fn allow_host(mut self, name: impl Into<String>) -> Self {
        self.0.allowed_hosts.push(name.into());
        self
    }

    /// Returns the router. Mount it with `nest_service`, or serve it as it is. It needs a Tokio runtime.
    pub fn into_router(self) -> axum::Router {
        router::make_router(Arc::new(self.0))
    }
}

impl fmt::Debug for Dashboard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dashboard").field("title", &self.0.title).finish_non_exhaustive()
    }
}

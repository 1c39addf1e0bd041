//! What a page receives, and what it returns.

use maud::Html;
use onceward_admin::error::Result;
use onceward_admin::store::Store;
use parking_lot::Mutex;

use crate::access::Access;
use crate::history::History;
use crate::notices::{Notice, Notices};
use crate::query::Query;

/// The state that all requests share.
pub(crate) struct Site {
    pub(crate) title: String,
    pub(crate) access: Access,
    pub(crate) allowed_hosts: Vec<String>,
    pub(crate) is_read_only: bool,
    pub(crate) connect: Box<dyn Fn() -> Result<Store> + Send + Sync>,
    /// Returns `None` instead of opening a closed store.
    pub(crate) connect_if_running: Box<dyn Fn() -> Result<Option<Store>> + Send + Sync>,
    pub(crate) history: Mutex<History>,
    pub(crate) notices: Notices,
}

/// One authorized request.
pub(crate) struct Context<'a> {
    pub(crate) site: &'a Site,
    pub(crate) query: Query,
    /// The body of a POST. What identifies a message or a row is in `query`, because browsers
    /// change the line breaks in form fields.
    pub(crate) form: Query,
}

impl Context<'_> {
    pub(crate) fn connect(&self) -> Result<Store> {
        (self.site.connect)()
    }

    pub(crate) fn can_change(&self) -> bool {
        !self.site.is_read_only
    }
}

pub(crate) struct Page {
    pub(crate) title: String,
    pub(crate) body: Html,
    /// A URL that the browser loads at once, to continue a long search.
    pub(crate) continuation: Option<String>,
}

impl Page {
    pub(crate) fn new(title: impl Into<String>, body: Html) -> Self {
        Self { title: title.into(), body, continuation: None }
    }
}

/// The page that follows a change, so that reloading it does not repeat the change.
pub(crate) struct Redirect {
    pub(crate) page: &'static str,
    pub(crate) query: Query,
    pub(crate) notice: Notice,
}

//! Running operations on a store, in this process or through its service.

use onceward::{Engine, WeakEngine};

use crate::error::{ErrorKind, Result};
use crate::request::change::ResetBreaker;
use crate::request::json_types::HexBytes;
use crate::request::list::{List, ListedMessage, Selection};
use crate::request::message::Summary;
use crate::request::secrets::SecretPolicy;
use crate::request::state::Scan;
use crate::request::{Operation, Page, Session};
use crate::socket::Client;

pub enum Store {
    /// A passive engine on a store whose service is not running.
    Closed(Engine, Box<Session>),
    /// A service in another process.
    Running(Client),
    /// A service in this process, which can close while this exists.
    InProcess(WeakEngine, Box<Session>),
}

impl Store {
    pub fn is_running(&self) -> bool {
        !matches!(self, Self::Closed(..))
    }

    pub fn call<O: Operation>(&mut self, operation: O) -> Result<O::Reply> {
        match self {
            Self::Closed(engine, session) => operation.run(engine, session),
            Self::Running(client) => client.call(operation),
            Self::InProcess(engine, session) => {
                operation.run(&engine.upgrade().ok_or(onceward::Error::Closed)?, session)
            }
        }
    }

    /// Fails on a closed store, whose breakers do not exist.
    pub fn reset_breaker(&mut self, name: &str) -> Result<()> {
        if !self.is_running() {
            let message = "the service is not running, and every breaker is closed when it starts";
            return Err(ErrorKind::Unavailable.with_message(message));
        }
        self.call(ResetBreaker { name: name.to_owned() })
    }

    /// Returns the value of the first row of `table`, or `None` if it has no row.
    pub fn read_first_value(&mut self, table: &str) -> Result<Option<HexBytes>> {
        let (prefix, secrets) = (HexBytes::default(), SecretPolicy::Redact);
        match self.call(Scan { table: table.to_owned(), prefix, after: None, secrets }) {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            page => Ok(page?.items.into_iter().next().map(|(_, value)| value)),
        }
    }

    /// Returns all items of a listing, and requests each page lazily.
    pub fn paginate<T, Cursor, O: Operation<Reply = Page<T, Cursor>>>(
        &mut self,
        make_request: impl Fn(Option<Cursor>) -> O,
    ) -> impl Iterator<Item = Result<T>> {
        let mut request = Some(make_request(None));
        let pages = std::iter::from_fn(move || {
            Some(match self.call(request.take()?) {
                Ok(Page { items, next }) => {
                    request = next.map(|cursor| make_request(Some(cursor)));
                    items.into_iter().map(Ok).collect()
                }
                Err(error) => vec![Err(error)],
            })
        });
        pages.flatten()
    }

    /// Returns the selected messages without their headers and payloads.
    pub fn find_summaries(
        &mut self,
        selection: Selection,
    ) -> impl Iterator<Item = Result<Summary>> {
        self.find_messages(selection, None).map(|message| Ok(message?.summary))
    }

    /// Returns the selected messages, with their content if there is a `content_policy`.
    pub fn find_messages(
        &mut self,
        selection: Selection,
        content_policy: Option<SecretPolicy>,
    ) -> impl Iterator<Item = Result<ListedMessage>> {
        self.paginate(move |after| List {
            selection: selection.clone().into(),
            after,
            with_content: content_policy.is_some(),
            secrets: content_policy.unwrap_or_default(),
            limit: None,
        })
    }
}

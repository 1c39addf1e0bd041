//! An inbox's sinks and handlers, and the choice of one for a message.

use super::batch::{BatchContext, Batching};
use super::{AsyncContext, Commit, Context, MessageContext, SinkAnswer};
use crate::error::catch_panic;
use crate::message::{Failure, InboxMessage};
use crate::runtime::BoxFuture;
use crate::transaction::Transaction;

pub(super) type Predicate = Box<dyn Fn(&InboxMessage) -> bool + Send + Sync>;
pub(super) type Sink = Box<
    dyn Fn(&InboxMessage, &mut MessageContext<'_>) -> Result<SinkAnswer, Failure> + Send + Sync,
>;
pub(super) type BlockingHandler =
    Box<dyn Fn(&InboxMessage, &mut Context<'_>) -> Result<(), Failure> + Send + Sync>;
pub(super) type AsyncHandler =
    Box<dyn Fn(AsyncContext) -> BoxFuture<Result<Commit, Failure>> + Send + Sync>;
pub(super) type BatchHandler =
    Box<dyn Fn(&mut BatchContext<'_>) -> Result<(), Failure> + Send + Sync>;

/// The callback for a message, as an index into the list of its kind.
#[derive(Clone, Copy)]
pub(super) enum Route {
    Sink(usize),
    Blocking(usize),
    Async(usize),
    Batch(usize),
}

#[derive(Default)]
pub(super) struct Routes {
    pub(super) sinks: Vec<(Predicate, Sink)>,
    /// The handlers of all kinds, in the order in which they were added.
    handlers: Vec<(Predicate, Route)>,
    pub(super) blocking: Vec<BlockingHandler>,
    pub(super) asynchronous: Vec<AsyncHandler>,
    pub(super) batch: Vec<(Batching, BatchHandler)>,
}

impl Routes {
    pub(super) fn add_blocking(&mut self, predicate: Predicate, handler: BlockingHandler) {
        self.handlers.push((predicate, Route::Blocking(self.blocking.len())));
        self.blocking.push(handler);
    }

    pub(super) fn add_async(&mut self, predicate: Predicate, handler: AsyncHandler) {
        self.handlers.push((predicate, Route::Async(self.asynchronous.len())));
        self.asynchronous.push(handler);
    }

    pub(super) fn add_batch(
        &mut self,
        predicate: Predicate,
        limits: Batching,
        handler: BatchHandler,
    ) {
        self.handlers.push((predicate, Route::Batch(self.batch.len())));
        self.batch.push((limits, handler));
    }

    pub(super) fn has_handlers(&self) -> bool {
        !self.handlers.is_empty()
    }

    /// Returns `true` if there are handlers, and none of them needs a thread.
    pub(super) fn is_async_only(&self) -> bool {
        self.has_handlers() && self.handlers.len() == self.asynchronous.len()
    }

    /// A predicate that panics counts as a match.
    pub(super) fn matches_sink(&self, message: &InboxMessage) -> bool {
        catch_panic(|| self.find_sink(message).is_some()).unwrap_or(true)
    }

    /// Runs the first matching sink, if there is one.
    pub(super) fn run_sink(
        &self,
        message: &InboxMessage,
        tx: &mut Transaction,
    ) -> Result<Option<SinkAnswer>, Failure> {
        Failure::catch(|| {
            let sink = self.find_sink(message).map(|index| &self.sinks[index].1);
            sink.map(|sink| sink(message, &mut MessageContext { tx, message })).transpose()
        })
    }

    /// Returns the matching sink, as for a replayed dead letter, or else the first matching handler.
    pub(super) fn find_route(&self, message: &InboxMessage) -> Result<Route, Failure> {
        Failure::catch(|| {
            let find_handler = || self.handlers.iter().find(|(predicate, _)| predicate(message));
            let route = self.find_sink(message).map(Route::Sink);
            route.or_else(|| Some(find_handler()?.1)).ok_or_else(|| match message.subject() {
                Some(subject) => format!("no handler matches the subject {subject:?}").into(),
                None => "no handler matches the message, which has no subject".into(),
            })
        })
    }

    fn find_sink(&self, message: &InboxMessage) -> Option<usize> {
        self.sinks.iter().position(|(predicate, _)| predicate(message))
    }
}

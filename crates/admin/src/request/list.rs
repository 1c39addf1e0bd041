//! Finding messages.

use std::sync::Arc;

use onceward::{
    DeadLetter, DeadLetterKey, DueCursor, Engine, Envelope, Filter, MessageId, Pending, QueueKind,
    View,
};
use serde::{Deserialize, Serialize};

use super::json_types::JsonQueueKind;
use super::message::{Content, DEAD_STATUS, Summary, estimate_size};
use super::secrets::SecretPolicy;
pub use super::selection::Selection;
use super::{Budget, Operation, Page, Session};
use crate::error::{ErrorKind, Result};

/// Returns a page of messages, queue by queue. Dead letters are ordered by age, a selection of only
/// retrying or scheduled messages by due time, and any other by id.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct List {
    pub selection: Box<Selection>,
    pub after: Option<ListCursor>,
    pub with_content: bool,
    #[serde(default)]
    pub secrets: SecretPolicy,
    /// Ends the page at this many matches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<usize>,
}

/// Where a listing continues: in this queue, after `id` or `key`, or else at its start.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListCursor {
    kind: JsonQueueKind,
    queue: String,
    id: Option<MessageId>,
    /// A dead letter's key, or a [`DueCursor`].
    key: Option<String>,
}

impl From<&DeadLetterKey> for ListCursor {
    fn from(key: &DeadLetterKey) -> Self {
        let (kind, queue) = (key.kind().into(), key.queue().to_owned());
        Self { kind, queue, id: None, key: Some(key.to_string()) }
    }
}

#[derive(Serialize, Deserialize)]
pub struct ListedMessage {
    pub summary: Summary,
    /// Empty unless `with_content` is set.
    pub content: Content,
}

/// The seeks into one queue, even if it has no match, take about as long as reading this many messages.
const QUEUE_COST: usize = 4;

type Scan<'a, T> = Box<dyn Iterator<Item = onceward::Result<T>> + 'a>;

impl Operation for List {
    type Reply = Page<ListedMessage, ListCursor>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        if self.after.is_none() {
            self.selection.check_queue_exists(engine)?;
        }
        let mut builder =
            PageBuilder { request: &self, items: Vec::new(), budget: Budget::default() };
        let next = match self.selection.status.as_deref() {
            Some(DEAD_STATUS) => builder.add_dead_letters(&engine.snapshot()?)?,
            _ => builder.add_pending(engine)?,
        };
        Ok(Page { items: builder.items, next })
    }
}

/// Its `add` methods return the cursor of the next page if they fill this one.
struct PageBuilder<'a> {
    request: &'a List,
    items: Vec<ListedMessage>,
    budget: Budget,
}

impl PageBuilder<'_> {
    /// Counts a scanned message, and adds it if it has a `summary` that matches. Returns `true` if the
    /// page is now full.
    fn record_message(&mut self, summary: Option<Summary>, message: &Envelope) -> bool {
        let List { selection, with_content, secrets, limit, .. } = self.request;
        if let Some(summary) = summary.filter(|summary| selection.matches_state(summary)) {
            let content = with_content.then(|| Content::from_envelope(message, *secrets));
            self.items.push(ListedMessage { summary, content: content.unwrap_or_default() });
        }
        self.budget.add_item(estimate_size(message))
            || limit.is_some_and(|it| self.items.len() >= it)
    }

    fn add_dead_letters(&mut self, view: &View) -> Result<Option<ListCursor>> {
        for row in self.request.selection.scan_dead_letters(view, self.request.after.as_ref())? {
            let (letter, is_selected) = row?;
            let summary = is_selected.then(|| Summary::from_dead_letter(&letter));
            if self.record_message(summary, &letter.message) {
                return Ok(Some(ListCursor::from(&letter.key)));
            }
        }
        Ok(None)
    }

    fn add_pending(&mut self, engine: &Engine) -> Result<Option<ListCursor>> {
        let List { selection, after, .. } = self.request;
        let (queues, view) = (selection.list_queues(engine)?, engine.snapshot()?);
        let filter = selection.to_filter();
        for (kind, name) in queues {
            let start = ListCursor { kind, queue: name.to_string(), id: None, key: None };
            let start = match after {
                Some(cursor) if (cursor.kind, &*cursor.queue) > (kind, &*name) => continue,
                Some(cursor) if (cursor.kind, &*cursor.queue) == (kind, &*name) => cursor,
                _ if self.budget.add_items(QUEUE_COST, 0) => return Ok(Some(start)),
                _ => &start,
            };
            if let next @ Some(_) = self.add_queue(&view, &filter, start)? {
                return Ok(next);
            }
        }
        Ok(None)
    }

    fn add_queue(
        &mut self,
        view: &View,
        filter: &Filter,
        start: &ListCursor,
    ) -> Result<Option<ListCursor>> {
        let (kind, name) = (QueueKind::from(start.kind), &*start.queue);
        let mut messages = self.request.selection.scan_pending(view, start)?.peekable();
        if messages.peek().is_none() {
            return Ok(None);
        }
        let mut diagnosis = view.diagnose(kind, name)?;
        for row in messages {
            let (due_cursor, pending) = row?;
            let id = pending.message.id();
            let summary = if filter.matches_pending(kind, name, &pending) {
                Some(Summary::from_pending(kind, name, &pending, diagnosis.find_wait_cause(id)?))
            } else {
                None
            };
            if self.record_message(summary, &pending.message) {
                let (id, key) = (Some(id.clone()), due_cursor.map(|cursor| cursor.to_string()));
                return Ok(Some(ListCursor { id, key, ..start.clone() }));
            }
        }
        Ok(None)
    }
}

const QUEUE_KINDS: [QueueKind; 3] = [QueueKind::Inbox, QueueKind::Outbox, QueueKind::Topic];

impl Selection {
    pub(super) fn check_queue_exists(&self, engine: &Engine) -> Result<()> {
        match &self.queue {
            Some(name)
                if engine.select_queues(QUEUE_KINDS.map(|kind| (kind, &**name)))?.is_empty() =>
            {
                Err(ErrorKind::NotFound.with_message(format!("there is no queue {name:?}")))
            }
            _ => Ok(()),
        }
    }

    /// Returns the selected queues that may have a pending message, by kind and name.
    fn list_queues(&self, engine: &Engine) -> Result<Vec<(JsonQueueKind, Arc<str>)>> {
        let mut queues: Vec<_> = match &self.queue {
            Some(name) => QUEUE_KINDS.map(|kind| (kind.into(), Arc::from(&**name))).into(),
            None => {
                let summaries = engine.queue_summaries()?.into_iter();
                let non_empty = summaries.filter(|queue| queue.backlog != Default::default());
                non_empty.map(|queue| (queue.kind.into(), queue.name)).collect()
            }
        };
        queues.retain(|(kind, name)| self.key.is_none() && self.includes_queue(*kind, name));
        queues.sort();
        Ok(queues)
    }

    fn scan_pending<'a>(
        &self,
        view: &'a View,
        start: &'a ListCursor,
    ) -> Result<Scan<'a, (Option<DueCursor>, Pending)>> {
        let (kind, name) = (start.kind.into(), &*start.queue);
        let due_cursor = start.key.as_deref().map(str::parse).transpose()?;
        let with_cursor = |row: onceward::Result<_>| row.map(|(cursor, it)| (Some(cursor), it));
        let without_cursor = |row: onceward::Result<_>| row.map(|pending| (None, pending));
        Ok(match (&self.id, self.status.as_deref()) {
            (Some(_), _) if start.id.is_some() => Box::new(std::iter::empty()),
            (Some(id), _) => Box::new(
                view.find_pending(kind, name, id).transpose().into_iter().map(without_cursor),
            ),
            (None, Some("retrying")) if self.can_use_retry_index(view, start)? => {
                Box::new(view.retrying(kind, name, due_cursor).map(with_cursor))
            }
            (None, Some("scheduled")) => {
                Box::new(view.scheduled(kind, name, due_cursor).map(with_cursor))
            }
            (None, _) => Box::new(view.pending(kind, name, start.id.as_ref()).map(without_cursor)),
        })
    }

    /// The index omits retiring messages. A queue's later pages continue the scan of its first.
    fn can_use_retry_index(&self, view: &View, start: &ListCursor) -> Result<bool> {
        if start.id.is_some() {
            return Ok(start.key.is_some());
        }
        Ok(!self.with_retiring || !view.has_retiring(start.kind.into(), &start.queue)?)
    }

    /// Returns the dead letters in the selection's key range, each with whether it is selected.
    pub(super) fn scan_dead_letters<'a>(
        &'a self,
        view: &'a View,
        after: Option<&ListCursor>,
    ) -> Result<impl Iterator<Item = onceward::Result<(DeadLetter, bool)>> + use<'a>> {
        let letters: Scan<'a, DeadLetter> = if let Some(key) = &self.key {
            let letter = view.dead_letter(&key.parse()?).transpose();
            Box::new(letter.filter(|_| after.is_none()).into_iter())
        } else {
            // The engine receives only the conditions that narrow its key range. With the others, it
            // would scan past this request's budget in search of a match.
            let after = after.and_then(|cursor| cursor.key.as_deref());
            let after = after.map(str::parse::<DeadLetterKey>).transpose()?;
            Box::new(
                view.dead_letters(after.into_iter().fold(self.to_queue_filter(), Filter::after)),
            )
        };
        let filter = self.to_filter();
        Ok(letters.map(move |letter| {
            let letter = letter?;
            let is_selected = filter.matches(&letter)
                && self.includes_queue(letter.key.kind().into(), letter.key.queue())
                && self.wait_cause.is_none()
                && self.cause.as_ref().is_none_or(|cause| *cause == letter.cause())
                && self.id.as_ref().is_none_or(|id| id == letter.message.id());
            Ok((letter, is_selected))
        }))
    }
}

/// Returns the keys of the dead letters that the selection may match, in queue order.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListReplayOrder {
    pub selection: Box<Selection>,
}

impl Operation for ListReplayOrder {
    type Reply = Vec<String>;

    fn run(self, engine: &Engine, _: &mut Session) -> Result<Self::Reply> {
        let keys = engine
            .snapshot()?
            .dead_letter_keys_in_queue_order(self.selection.into_replay_filter())?;
        Ok(keys.map(|key| key.to_string()).collect())
    }
}

//! A transport to an inbox of another engine in this process.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;

use super::Engine;
use crate::error::{Error, Result};
use crate::journal::Journal;
use crate::message::Answer;
use crate::outbox::{Attempt, Transport};
use crate::store::{Barrier, Durability, SyncMode};
use crate::transaction::{CommitMode, PendingCommit, Transaction, run_transaction};

/// The maximum number of messages of up to `MAX_BATCHED_PAYLOAD` bytes in one commit.
const MAX_BATCH_LEN: usize = 32;
const MAX_BATCHED_PAYLOAD: usize = 16 << 10;

/// A [`Transport`] to an inbox of another engine in this process. It keeps that engine open.
#[derive(Clone, Debug)]
pub struct Link {
    pub(crate) receiver: Engine,
    pub(crate) inbox: String,
}

impl Engine {
    /// Returns a transport with which other engines can send to `inbox` of this engine.
    pub fn link(&self, inbox: impl Into<String>) -> Link {
        Link { receiver: self.clone(), inbox: inbox.into() }
    }
}

impl Transport for Link {
    fn send(&self, attempts: Vec<Attempt>) {
        let services = &self.receiver.services;
        let has_sinks = services
            .catalog
            .find_entity(&self.inbox)
            .is_some_and(|entity| entity.inbox.has_sinks());
        // A sink is application code, which may be slow or conflict often, so it is not batched.
        let max_batch_len = if has_sinks { 1 } else { MAX_BATCH_LEN };
        let (mut attempts, mut batches) = (attempts.into_iter(), Vec::new());
        while attempts.len() > 0 {
            let is_small = |attempt: &&Attempt| attempt.payload.len() <= MAX_BATCHED_PAYLOAD;
            let count = attempts.as_slice().iter().take(max_batch_len).take_while(is_small).count();
            let batch: Vec<_> = attempts.by_ref().take(count.max(1)).collect();
            let deliver = |tx: &mut Transaction| {
                Ok(batch
                    .iter()
                    .map(|attempt| tx.deliver(&self.inbox, &attempt.message.message))
                    .collect())
            };
            let mode = if attempts.len() > 0 { CommitMode::Deferred } else { CommitMode::Ticket };
            match run_transaction(services, mode, None, deliver) {
                Ok(answers) => batches.push((batch, answers)),
                Err(error) => report_answers(batch, Err(error)),
            }
        }
        Arc::new(PendingAnswers {
            journal: services.store.journal().clone(),
            batches: Mutex::new(batches),
        })
        .wake();
    }

    fn is_inbox(&self) -> bool {
        true
    }

    fn receiver_window(&self) -> Option<Duration> {
        Some(self.receiver.window())
    }
}

/// Reports the answers once the receiver's last commit is durable.
struct PendingAnswers {
    journal: Arc<Journal>,
    batches: Mutex<Vec<Batch>>,
}

/// Attempts that were delivered in one commit, and the answer to each.
type Batch = (Vec<Attempt>, PendingCommit<Vec<Result<Answer>>, Error>);

impl Wake for PendingAnswers {
    fn wake(self: Arc<Self>) {
        let last = self.batches.lock().iter().map(|(_, answers)| answers.seqno).max();
        let barrier = Barrier::for_task(last.unwrap_or_default(), Durability::Replicated);
        if self.journal.poll_at(barrier, Some(&Waker::from(self.clone()))).is_ready() {
            let batches = std::mem::take(&mut *self.batches.lock());
            for (attempts, answers) in batches {
                report_answers(attempts, answers.wait(&self.journal, SyncMode::Flusher));
            }
        }
    }
}

fn report_answers(attempts: Vec<Attempt>, answers: Result<Vec<Result<Answer>>>) {
    let answers = answers.unwrap_or_else(|error| vec![Err(error); attempts.len()]);
    for (attempt, answer) in attempts.into_iter().zip(answers) {
        attempt.report(answer);
    }
}

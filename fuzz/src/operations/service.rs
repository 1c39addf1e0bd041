//! The handler and the receiver that the engine calls, and the final check of their effects.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{
    Answer, Blocking, Builder, Context, Destination, Envelope, Failure, Filter, Inbox,
    InboxMessage, Result, Table, View,
};

use super::model::State;
use super::step::Message;
use crate::DIR;

/// Short, so that deduplication records expire within a run.
pub const WINDOW: Duration = Duration::from_secs(400);
/// The key `true` holds the number of each handled message, in order.
const HANDLED: Table<bool, Vec<u8>> = Table::new("handled");

/// The external receiver: the distinct ids that it has accepted, in order.
#[derive(Default)]
pub struct MockReceiver(Arc<Mutex<Vec<String>>>);

impl MockReceiver {
    pub fn builder(&self, sim: &Sim) -> Builder {
        let received = self.0.clone();
        let transport = Blocking::new(move |message| {
            let (mut received, id) = (received.lock().unwrap(), message.id().to_string());
            if received.contains(&id) {
                return Ok(Answer::Duplicate);
            }
            received.push(id);
            Ok(Answer::Accepted)
        });
        let out = Destination::new("out").transport(transport).retry_timeout(Duration::MAX);
        let inbox = Inbox::new("in").on_any(handle_message).max_concurrent_calls(2);
        let builder = sim.builder(DIR).window(WINDOW).checkpoint_bytes(32 << 10);
        builder.inbox(inbox.retry_timeout(Duration::MAX)).destination_with(out)
    }

    /// Asserts that each committed message took effect exactly once and in order, and that no other
    /// did.
    pub fn check(&self, view: &View, state: &State) -> Result<()> {
        let handled = view.get(HANDLED, &true)?.unwrap_or_default();
        let mut handled: Vec<_> = handled.into_iter().map(Message).collect();
        // A message that was in progress during repeated crashes is correctly classified as poison.
        let mut accepted = state.accepted.clone();
        for letter in view.dead_letters(Filter::all()) {
            let letter = letter?;
            assert_eq!(letter.reason, onceward::DeadReason::Poison);
            accepted.retain(|message| message.id() != letter.message.id().as_str());
        }
        for messages in [&mut handled, &mut accepted] {
            messages.sort_by_key(|message| message.ordering_key().ok_or(*message));
        }
        assert_eq!(handled, accepted);

        let received = self.0.lock().unwrap();
        let (replies, sends): (Vec<_>, Vec<_>) =
            received.iter().cloned().partition(|id| id.ends_with("/result"));
        assert_eq!(sends, state.sent);
        let expected = handled.iter().map(|message| format!("{}/result", message.id()));
        assert_eq!(BTreeSet::from_iter(replies), expected.collect());
        Ok(())
    }
}

fn handle_message(message: &InboxMessage, context: &mut Context<'_>) -> Result<(), Failure> {
    let number = message.payload()[0];
    context.update(HANDLED, &true, |handled| handled.push(number))?;
    context.send("out", Envelope::new(message.id().reply()?, "done"))?;
    if Message(number).fails_first_attempt() && context.attempt() == 1 {
        return Err("not yet".into());
    }
    Ok(())
}

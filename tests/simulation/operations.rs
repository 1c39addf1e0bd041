//! The operations that a request's transaction may stage.

use onceward::{
    Answer, DeadLetter, Envelope, Error, Filter, InboxMessage, MessageId, Pending, QueueKind,
    Replay, Result, Status, Transaction,
};

use crate::app::{App, MAX_WAITING_OFFERS, SOURCE_PAYLOADS};
use crate::dead_letters::{SEND_STARTS, SendStart, is_poison_send};
use crate::event_log::{EntryId, Event, append_event};
use crate::messages::{
    Callback, INBOXES, Kind, MAIL, MessageSpec, NEWS, NEXT, OFFERS, PULL, RECEIVERS, WINDOW, WORK,
    WORKER_GROUP, make_delivery_id, make_offer_id,
};
use crate::oracle::Offer;
use crate::resends::{ExitKind, record_exit};
use crate::timeline::TimePoint;

type Operation = fn(&App, &mut Transaction) -> Result<()>;

const OPERATIONS: [(u64, Operation); 19] = [
    (16, App::send),
    (3, App::send_from_source),
    (3, App::admit),
    (4, App::publish),
    (2, App::offer_some),
    (3, App::toggle_subscription),
    (1, App::withdraw),
    (2, App::cancel),
    (2, App::resend_pending),
    (4, App::resend_finished),
    (1, App::resend_dead_letter),
    (1, App::send_ordered_mail),
    (1, App::send_random_poison),
    (1, App::reschedule),
    (2, App::retry_now),
    (2, App::replay),
    (1, App::discard),
    (2, |_, _| Ok(())),
    (1, |_, _| Err(Error::TimedOut)),
];

impl App {
    /// Stages one to three operations. The transaction may be read-only, and may fail after staging some.
    pub fn stage_operations(&self, tx: &mut Transaction) -> Result<()> {
        (0..self.rng.gen_range(1..4))
            .try_for_each(|_| self.rng.pick_weighted(&OPERATIONS)(self, tx))
    }

    fn log_event(&self, tx: &mut Transaction, event: Event) -> Result<()> {
        append_event(tx, &self.rng, event).map(drop)
    }

    /// Precedes the call that stages the send, because a send to a local inbox retires in that call.
    pub fn log_send(
        &self,
        tx: &mut Transaction,
        id: MessageId,
        ordering_key: Option<String>,
    ) -> Result<EntryId> {
        self.record_send_start(tx, &id, SendStart::Staged)?;
        append_event(tx, &self.rng, Event::Sent(id, ordering_key))
    }

    fn record_send_start(
        &self,
        tx: &mut Transaction,
        id: &MessageId,
        make_start: fn(TimePoint) -> SendStart,
    ) -> Result<()> {
        let now = self.oracle.lock().timeline.read_clock();
        tx.put(SEND_STARTS, id, &make_start(now))
    }

    /// Returns a random receiver and a random message for it.
    pub fn plan_send(&self, tx: &Transaction) -> (&'static str, MessageSpec) {
        let to = self.rng.pick_weighted(&[(4, NEXT), (2, WORK), (1, PULL), (1, MAIL)]);
        (to, MessageSpec::random(&self.rng, tx.now(), Some(&format!("{}-{to}", self.name))))
    }

    /// Logs the send of `spec`, and returns its envelope.
    pub fn prepare_send(&self, tx: &mut Transaction, spec: &MessageSpec) -> Result<Envelope> {
        spec.envelope(Some(self.log_send(tx, spec.id(), spec.ordering_key())?))
    }

    pub fn send_message(&self, tx: &mut Transaction, to: &str, spec: &MessageSpec) -> Result<()> {
        let envelope = self.prepare_send(tx, spec)?;
        tx.send(to, envelope)
    }

    fn send(&self, tx: &mut Transaction) -> Result<()> {
        let (to, spec) = self.plan_send(tx);
        self.send_message(tx, to, &spec)
    }

    fn send_from_source(&self, tx: &mut Transaction) -> Result<()> {
        let (to, spec) = self.plan_send(tx);
        let envelope = self.prepare_send(tx, &spec)?;
        if !self.rng.should_fail(8) {
            tx.put(SOURCE_PAYLOADS, &spec.id(), envelope.payload())?;
        }
        tx.send_from_source(to, &spec.stub)
    }

    /// Sends three messages with one ordering key to `MAIL`.
    pub fn send_ordered_mail(&self, tx: &mut Transaction) -> Result<()> {
        (0..3).try_for_each(|_| {
            let mut spec = MessageSpec::plain(MessageSpec::random_id(&self.rng));
            spec.stub = spec.stub.with_ordering_key(format!("{}-{MAIL}-0", self.name));
            self.send_message(tx, MAIL, &spec)
        })
    }

    fn send_random_poison(&self, tx: &mut Transaction) -> Result<()> {
        if self.sends_poison && self.rng.one_in(3) {
            self.send_poison(tx, self.rng.pick(&Callback::ALL))?;
        }
        Ok(())
    }

    /// Sends a message that kills the process in `callback`, and returns its id.
    pub fn send_poison(&self, tx: &mut Transaction, callback: Callback) -> Result<MessageId> {
        let to = self.rng.pick(match callback {
            Callback::Handler => &[WORK, PULL, NEXT][..],
            Callback::Transport => &[NEXT, MAIL],
            Callback::Sink => &[WORK],
            Callback::Source | Callback::OnRetired => &RECEIVERS,
        });
        let mut spec = MessageSpec::plain(MessageSpec::random_id(&self.rng));
        spec.kind = Kind::Poison(callback);
        let envelope = self.prepare_send(tx, &spec)?;
        // A plain send to a local inbox would call the sink and the hook before it is stored.
        if callback == Callback::Source || callback != Callback::Handler && INBOXES.contains(&to) {
            tx.put(SOURCE_PAYLOADS, &spec.id(), envelope.payload())?;
            tx.send_from_source(to, &spec.stub)?;
        } else {
            tx.send(to, envelope)?;
        }
        Ok(spec.id())
    }

    fn admit(&self, tx: &mut Transaction) -> Result<()> {
        let inbox = self.rng.pick(&INBOXES);
        let spec =
            MessageSpec::random(&self.rng, tx.now(), Some(&format!("{}-into-{inbox}", self.name)));
        match tx.deliver(inbox, spec.envelope(None)?.sent_at(tx.now()))? {
            Answer::Accepted => self.log_event(tx, Event::Admitted(spec.id(), spec.ordering_key())),
            _ => Ok(()),
        }
    }

    fn publish(&self, tx: &mut Transaction) -> Result<()> {
        let spec = MessageSpec::random(&self.rng, tx.now(), None);
        for recipient in [format!("to:{NEXT}"), format!("group:{WORKER_GROUP}")] {
            self.record_send_start(
                tx,
                &make_delivery_id(&spec.id(), NEWS, &recipient),
                SendStart::Staged,
            )?;
        }
        let cause = append_event(tx, &self.rng, Event::Published(spec.id()))?;
        let envelope = spec.envelope(Some(cause))?;
        (0..self.rng.gen_range(1..3)).try_for_each(|_| tx.publish(NEWS, &envelope).map(drop))
    }

    /// Sometimes stages enough offers to overflow the topic.
    fn offer_some(&self, tx: &mut Transaction) -> Result<()> {
        let offer_count = self.rng.pick_weighted(&[(5, 1), (1, MAX_WAITING_OFFERS + 1)]);
        (0..offer_count).try_for_each(|_| self.offer(tx))
    }

    fn offer(&self, tx: &mut Transaction) -> Result<()> {
        let spec = MessageSpec::random(&self.rng, tx.now(), None);
        let cause = self.log_send(tx, make_offer_id(&spec.id()), None)?;
        let timeout = self.rng.gen_duration(WINDOW);
        let deadline = spec.stub.expires_at().into_iter().fold(tx.now() + timeout, Ord::min);
        let staged_at = self.oracle.lock().timeline.read_clock();
        self.oracle.lock().offers.push(Offer { id: spec.id(), staged_at, deadline });
        tx.publish_acknowledged(OFFERS, spec.envelope(Some(cause))?, timeout).map(drop)
    }

    fn toggle_subscription(&self, tx: &mut Transaction) -> Result<()> {
        let (topic, name) =
            self.rng.pick(&[(NEWS, NEXT), (NEWS, WORK), (NEWS, PULL), (OFFERS, WORK)]);
        let subscription = format!("{topic}/{name}");
        if tx.unsubscribe(topic, name)? {
            return self.log_event(tx, Event::Unsubscribed(subscription));
        }
        if topic == NEWS && name != NEXT {
            tx.subscribe_in_group(topic, WORKER_GROUP, name)?;
        } else {
            tx.subscribe(topic, name)?;
        }
        self.log_event(tx, Event::Subscribed(subscription))
    }

    fn withdraw(&self, tx: &mut Transaction) -> Result<()> {
        let to = self.rng.pick(&RECEIVERS);
        let Some(pending) = self.pick_item(tx.pending(QueueKind::Outbox, to, None))? else {
            return Ok(());
        };
        tx.withdraw(to, pending.message.id())?;
        self.log_event(tx, Event::Withdrawn(pending.message.id().clone()))
    }

    fn cancel(&self, tx: &mut Transaction) -> Result<()> {
        let Some((inbox, Pending { message, .. })) = self.pick_accepted(tx)? else { return Ok(()) };
        self.drop_message(tx, inbox, &message)
    }

    /// Cancels a pending message that has not been applied.
    pub fn drop_message(
        &self,
        tx: &mut Transaction,
        inbox: &str,
        message: &InboxMessage,
    ) -> Result<()> {
        self.log_event(tx, Event::DroppedFromInbox(message.id().clone()))?;
        self.cancel_message(tx, inbox, message)
    }

    pub fn cancel_message(
        &self,
        tx: &mut Transaction,
        inbox: &str,
        message: &InboxMessage,
    ) -> Result<()> {
        // `cancel` also withdraws a replayed send with this id, unless that has ended.
        let send = tx.find_pending(QueueKind::Outbox, inbox, message.id())?;
        if send.is_some_and(|it| it.status != Status::Retiring) {
            self.log_event(tx, Event::Withdrawn(message.id().clone()))?;
        }
        tx.cancel(inbox, message.id())?;
        record_exit(tx, inbox, message, ExitKind::Cancelled)
    }

    fn reschedule(&self, tx: &mut Transaction) -> Result<()> {
        let Some((inbox, Pending { message, .. })) = self.pick_accepted(tx)? else { return Ok(()) };
        if message.ordering_key().is_none() && !tx.recall(inbox, message.id())? {
            // It resets the crash count.
            self.oracle.lock().crashes.kill_counts.remove(message.id());
            tx.reschedule(inbox, message.id(), tx.now() + self.rng.gen_duration(WINDOW))?;
        }
        Ok(())
    }

    /// The model needs no event for it: it must keep the message, its attempts and its order.
    fn retry_now(&self, tx: &mut Transaction) -> Result<()> {
        let (kind, queues) =
            self.rng.pick(&[(QueueKind::Inbox, &INBOXES[..]), (QueueKind::Outbox, &RECEIVERS)]);
        let queue = self.rng.pick(queues);
        let Some(before) = self.pick_item(tx.pending(kind, queue, None))? else { return Ok(()) };
        let (id, now) = (before.message.id(), tx.now());
        let is_moved = tx.retry_now(kind, queue, id)?;
        let (mut expected, after) = (before.clone(), tx.find_pending(kind, queue, id)?);
        let mut observations = self.oracle.lock();
        if is_moved {
            observations.coverage.insert("retry_now");
            expected.due_at = after.as_ref().map_or(now, |after| after.due_at.min(now));
        }
        let may_move =
            matches!(before.status, Status::Retrying | Status::Retiring) && before.due_at > now;
        observations.require(after.as_ref() == Some(&expected) && (may_move || !is_moved), || {
            format!(
                "wrong result: retry_now returned {is_moved}, and made {before:?} into {after:?}"
            )
        });
        Ok(())
    }

    fn replay(&self, tx: &mut Transaction) -> Result<()> {
        let Some(DeadLetter { key, message, .. }) = self.pick_dead_letter(tx)? else {
            return Ok(());
        };
        if key.kind() == QueueKind::Outbox {
            self.record_send_start(tx, message.id(), SendStart::Replayed)?;
        }
        tx.replay(&key, Replay::AsSent)?;
        match key.kind() {
            QueueKind::Inbox => self.log_event(tx, Event::ReplayedInInbox(message.id().clone())),
            QueueKind::Outbox => self.log_event(tx, Event::ReplayedSend(message.id().clone())),
            QueueKind::Topic => Ok(()),
        }
    }

    fn discard(&self, tx: &mut Transaction) -> Result<()> {
        let Some(DeadLetter { key, message, .. }) = self.pick_dead_letter(tx)? else {
            return Ok(());
        };
        tx.discard(&key)?;
        let event = match key.kind() {
            QueueKind::Inbox => Event::DroppedFromInbox(message.id().clone()),
            QueueKind::Outbox => Event::DiscardedSend(message.id().clone()),
            QueueKind::Topic => Event::Withdrawn(make_offer_id(message.id())),
        };
        self.log_event(tx, event)
    }

    fn pick_dead_letter(&self, tx: &mut Transaction) -> Result<Option<DeadLetter>> {
        let filter = Filter::all().kind(self.rng.pick(&[
            QueueKind::Inbox,
            QueueKind::Outbox,
            QueueKind::Topic,
        ]));
        let Some(letter) = self.pick_item(tx.dead_letters(filter))? else { return Ok(None) };
        self.prepare_dead_letter_removal(tx, &letter).map(|()| Some(letter))
    }

    /// Checks a dead letter that a replay or a discard may remove before the next audit.
    pub fn prepare_dead_letter_removal(
        &self,
        tx: &mut Transaction,
        letter: &DeadLetter,
    ) -> Result<()> {
        let id = letter.message.id();
        self.check_dead_letter(tx, letter)?;
        self.oracle.lock().crashes.kill_counts.remove(id);
        if is_poison_send(letter) {
            self.log_event(tx, Event::PoisonSendFound(id.clone()))?;
        }
        Ok(())
    }

    pub fn pick_accepted(&self, tx: &Transaction) -> Result<Option<(&'static str, Pending)>> {
        let inbox = self.rng.pick(&INBOXES);
        Ok(self
            .pick_item(tx.pending(QueueKind::Inbox, inbox, None))?
            .map(|pending| (inbox, pending)))
    }

    pub fn pick_item<T>(&self, items: impl Iterator<Item = Result<T>>) -> Result<Option<T>> {
        let mut items = items.take(self.rng.gen_range(1..12) as usize);
        items.try_fold(None, |_, item| item.map(Some))
    }
}

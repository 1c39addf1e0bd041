//! Calls that change a running engine's queues, and bulk operations.

use std::time::Duration;

use onceward::{DeadLetter, Error, Filter, Inbox, QueueKind, Replay, Result};

use crate::client::Client;
use crate::dead_letters::{SEND_STARTS, SendStart};
use crate::event_log::{Event, append_event};
use crate::messages::{DESTINATIONS, INBOXES, MAIL, RECEIVERS, WORK};

impl Client {
    /// Makes one random administrative call.
    pub fn administer(&self) -> Result<()> {
        let (rng, engine) = (&self.app.rng, &self.engine);
        match rng.gen_range(0..15) {
            0 => engine.pause(rng.pick(&RECEIVERS)),
            1 => self.remove_mail(),
            2 => engine.stop_inbox(WORK, Duration::ZERO),
            3 => engine.checkpoint(),
            4 => self.replay_all(QueueKind::Outbox, MAIL),
            5 => self.replay_all(QueueKind::Inbox, rng.pick(&INBOXES)),
            6 | 7 => self.remove_and_replay_mail(),
            8 => self.check_name_conflict(),
            9 => engine.reset_breaker(rng.pick(&DESTINATIONS)),
            _ => self.restore_queues(),
        }
    }

    /// Adds and resumes every inbox and destination.
    pub fn restore_queues(&self) -> Result<()> {
        for name in INBOXES {
            self.engine.add_inbox(self.app.make_inbox(name))?;
        }
        for name in DESTINATIONS {
            self.app.add_destination(&self.engine, name)?;
        }
        RECEIVERS.iter().try_for_each(|name| self.engine.resume(name))
    }

    fn remove_mail(&self) -> Result<()> {
        self.app.oracle.lock().timeline.start_period().has_removal = true;
        self.engine.remove_destination(MAIL)
    }

    fn remove_and_replay_mail(&self) -> Result<()> {
        self.engine.transact(|tx| self.app.send_ordered_mail(tx))?;
        self.remove_mail()?;
        self.app.add_destination(&self.engine, MAIL)?;
        self.replay_all(QueueKind::Outbox, MAIL)
    }

    /// `replay_all` makes commits that the application cannot log, so one event precedes the call
    /// and another confirms its success.
    fn replay_all(&self, kind: QueueKind, queue: &str) -> Result<()> {
        let (app, engine) = (&self.app, &self.engine);
        // An attempt that started before its send was dead-lettered may arrive in any order.
        app.sim.run_until_idle();
        let filter = Filter::all().kind(kind).queue(queue);
        let ids = engine.transact(|tx| {
            let letters: Vec<DeadLetter> =
                tx.dead_letters(filter.clone()).collect::<Result<_>>()?;
            for letter in &letters {
                app.prepare_dead_letter_removal(tx, letter)?;
            }
            let ids: Vec<_> = letters.iter().map(|letter| letter.message.id().clone()).collect();
            append_event(tx, &app.rng, Event::BulkReplayStarted(kind.into(), ids.clone()))?;
            Ok(ids)
        })?;
        let start = SendStart::Replayed(app.oracle.lock().timeline.read_clock());
        let replayed_count = engine.replay_all(filter, Replay::AsSent)?;

        let mut observations = app.oracle.lock();
        observations.require(replayed_count == ids.len() as u64, || {
            format!("wrong result: replay_all replayed {replayed_count} of {ids:?} in {queue}")
        });
        let mut unapplied = ids.clone();
        unapplied.retain(|id| !observations.mailed.contains(id));
        drop(observations);
        engine.transact(|tx| {
            for id in ids.iter().filter(|_| kind == QueueKind::Outbox) {
                tx.put(SEND_STARTS, id, &start)?;
            }
            append_event(tx, &app.rng, Event::BulkReplayFinished(kind.into(), unapplied.clone()))
                .map(drop)
        })
    }

    /// An inbox may not take the name of a destination that has a backlog, nor the reverse.
    fn check_name_conflict(&self) -> Result<()> {
        for queue in self.engine.queues()?.into_iter().filter(|queue| queue.pending > 0) {
            let name = &*queue.name;
            let result = match queue.kind {
                QueueKind::Inbox => self.engine.add_destination(self.app.make_destination(name)),
                QueueKind::Outbox if queue.circuit.is_some() => {
                    self.engine.add_inbox(Inbox::new(name).pull())
                }
                _ => continue,
            };
            match result {
                Err(Error::InvalidOptions(_)) => {
                    _ = self.app.oracle.lock().coverage.insert("name_conflict")
                }
                Err(error) => return Err(error),
                Ok(()) => {
                    panic!("wrong result: {name} changed its kind with {} pending", queue.pending)
                }
            }
        }
        Ok(())
    }
}

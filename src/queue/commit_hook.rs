//! Queue updates that run under the commit lock, and therefore cause no conflicts.

use std::sync::atomic::Ordering;

use super::changes::{QueueChanges, QueueDelta, ScheduleChange};
use super::counts::{Counts, get_implied_serial};
use super::key_queue::apply_key_queue_ops;
use super::schedule::ScheduleKind;
use super::shared_content::apply_reference_changes;
use super::{Queue, QueueEvent};
use crate::error::Result;
use crate::keyspaces::COUNTS;
use crate::store::{CommitError, Txn};

impl QueueChanges {
    /// Enforces capacities, and writes the counts, the reference counts, the key queues and the flows.
    #[inline]
    pub(crate) fn prepare(&mut self, txn: &mut Txn) -> Result<(), CommitError> {
        if !self.key_queue_ops.is_empty() {
            self.savepoint_before_prepare = Some(self.savepoint());
            apply_key_queue_ops(txn, self)?;
        }
        // After the key queues, whose heads are members, and before the next serial is read.
        if !self.flow_changes.log.is_empty() {
            self.flow_changes.prepare(txn, &self.queues)?;
        }
        let implied_serial = get_implied_serial(txn.seqno().next());
        for QueueDelta { queue, counts: change, .. } in &self.queues {
            // Rolled-back transactions consume serials without advancing the sequence number.
            let next_serial = Some(queue.next_serial.load(Ordering::Relaxed))
                .filter(|&serial| serial > implied_serial);
            if *change == Counts::default() && next_serial.is_none() {
                continue;
            }
            let mut after = queue.counts();
            after.apply_change(*change);
            if change.pending > 0
                && (after.pending > queue.capacity.load(Ordering::Relaxed) || queue.is_sealed())
            {
                return Err(CommitError::Conflict);
            }
            let key = COUNTS.key_of([queue.kind as u8], [&queue.name], []);
            if after == Counts::default() {
                txn.remove(key)?;
            } else {
                txn.put(key, |out| after.encode(next_serial, out))?;
            }
        }
        if !self.reference_changes.is_empty() {
            apply_reference_changes(txn, &self.reference_changes)?;
        }
        Ok(())
    }

    /// Undoes [`prepare`](Self::prepare) after the store has rolled back its writes.
    #[cold]
    pub(crate) fn undo_prepare(&mut self) {
        if let Some(savepoint) = self.savepoint_before_prepare.take() {
            self.roll_back(savepoint);
            for op in self.key_queue_ops.iter().take(std::mem::take(&mut self.applied_op_count)) {
                self.queues[op.queue_index].queue.successor_cache.lock().clear();
            }
        }
    }

    /// Updates the in-memory state once the commit has its sequence number.
    #[inline]
    pub(crate) fn apply(&mut self) {
        for QueueDelta { queue, counts: change, .. } in &self.queues {
            queue.atomic_counts.add(*change);
            queue.shared.totals[queue.kind as usize].add(*change);
        }
        if !self.flow_changes.log.is_empty() {
            self.flow_changes.apply(&mut self.queues);
        }
        for changes in self
            .schedule_changes
            .chunk_by_mut(|previous, next| previous.queue_index == next.queue_index)
        {
            let QueueDelta { queue, inserted_kinds, expiry, .. } =
                &mut self.queues[changes[0].queue_index];
            let mut cache = queue.lock_schedule_cache();
            for ScheduleChange { schedule_key, id, .. } in changes {
                let Some(id) = id.take() else {
                    cache.remove(*schedule_key);
                    continue;
                };
                *inserted_kinds |= 1 << schedule_key.kind as u8;
                if schedule_key.kind == ScheduleKind::Expiry {
                    *expiry = Some(expiry.map_or(schedule_key.sort_key.time, |first| {
                        first.min(schedule_key.sort_key.time)
                    }));
                }
                cache.insert(*schedule_key, id, queue.cache_quota());
            }
        }
    }

    /// Returns what the applied commit did to each queue whose owner may have to act.
    #[inline]
    pub(crate) fn events(&self) -> impl Iterator<Item = (&Queue, QueueEvent)> {
        self.queues.iter().filter_map(
            |&QueueDelta { ref queue, counts, inserted_kinds, expiry, .. }| {
                let has_shrunk = counts.pending < 0;
                (inserted_kinds != 0 || has_shrunk)
                    .then_some((&**queue, QueueEvent { inserted_kinds, expiry, has_shrunk }))
            },
        )
    }

    /// Returns `true` if the dead-letter count of any queue has increased.
    #[inline]
    pub(crate) fn has_new_dead_letters(&self) -> bool {
        self.queues.iter().any(|delta| delta.counts.dead > 0)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering;

    use crate::error::Result;
    use crate::message::{Envelope, MessageId};
    use crate::queue::QueueKind;
    use crate::testing::Sim;
    use crate::{Destination, Engine};

    #[test]
    fn serials_that_rolled_back_transactions_skipped_are_not_reused_after_a_restart() -> Result<()>
    {
        let sim = Sim::new(1);
        let open = || sim.builder("store").destination_with(Destination::new("out")).open();
        // The payloads are large enough to be stored under their serials.
        let send = |engine: &Engine, name: &str| {
            let envelope = Envelope::new(MessageId::new(name)?, name.repeat(1000));
            engine.transact(|tx| tx.send("out", &envelope))
        };
        let engine = open()?;
        // The next engine's first serial, if it were derived only from the sequence number.
        let seqno = crate::store::SeqNo(engine.stats().commits + 2);
        let queue = engine.services.catalog.get_queue(&engine.services, QueueKind::Outbox, "out");
        queue.next_serial.store(super::get_implied_serial(seqno), Ordering::Relaxed);
        send(&engine, "a")?;
        engine.close()?;

        let engine = open()?;
        send(&engine, "b")?;
        let view = engine.snapshot()?;
        let pending = view.pending(QueueKind::Outbox, "out", None);
        let payloads =
            pending.map(|entry| Ok(entry?.message.payload()[0])).collect::<Result<Vec<_>>>()?;
        assert_eq!(payloads, b"ab");
        Ok(())
    }
}

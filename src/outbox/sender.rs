//! The sender task, which passes attempts to the transport once they are durable.

use std::sync::Arc;
use std::time::Duration;

use super::source::spawn_loaders;
use super::{Attempt, OutboxState};
use crate::catalog::MessagingEntity;
use crate::error::catch_panic;
use crate::queue::Origin;
use crate::services::Services;
use crate::store::{Durability, SeqNo};

const LEASE_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct OutgoingAttempt {
    pub(super) attempt: Attempt,
    /// It may leave the engine once this is durable.
    pub(super) seqno: SeqNo,
    pub(super) origin: Origin,
}

impl OutgoingAttempt {
    pub(super) fn awaits_replication(&self, services: &Services) -> bool {
        let replication = services.store.journal().replication();
        replication.is_some_and(|it| self.seqno > it.replicated_seqno() || !it.has_lease())
    }
}

pub(super) fn run_sender(services: &Arc<Services>, entity: &Arc<MessagingEntity>) {
    let (mut attempts, mut stubs) = (Vec::new(), Vec::new());
    for OutgoingAttempt { attempt, origin, .. } in take_durable(services, &entity.outbox) {
        if origin == Origin::Source { &mut stubs } else { &mut attempts }.push(attempt);
    }
    spawn_loaders(services, entity, stubs);
    if let Some(transport) =
        entity.outbox.get_options().transport.as_ref().filter(|_| !attempts.is_empty())
    {
        let _span =
            tracing::debug_span!("send", destination = ?entity.name, attempts = attempts.len())
                .entered();
        // The attempts that a panic drops report themselves.
        if let Err(panic) = catch_panic(|| transport.send(attempts)) {
            tracing::error!(destination = ?entity.name, ?panic, "a transport panicked");
        }
    }
}

/// Removes and returns the durable attempts. The rest stay where the dispatcher can time them out.
fn take_durable(services: &Services, outbox: &OutboxState) -> Vec<OutgoingAttempt> {
    let (mut outgoing, journal) = (outbox.outgoing.lock(), services.store.journal());
    // A new primary may have withdrawn or finished these sends.
    if !outgoing.is_empty() && journal.replication().is_some_and(|it| !it.has_lease()) {
        outbox.sender.schedule_at(services.env.clock.elapsed() + LEASE_POLL_INTERVAL);
        return Vec::new();
    }
    let durable = journal.get_watermark(Durability::Replicated);
    let ready = outgoing.iter().take_while(|it| it.seqno <= durable).count();
    let later = outgoing.split_off(ready);
    if let Some(next) = later.first() {
        outbox.sender.schedule_when_durable(next.seqno, Durability::Replicated);
    }
    std::mem::replace(&mut *outgoing, later)
}

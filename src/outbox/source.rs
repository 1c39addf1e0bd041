//! Loading the content of a send from the application's sources.

use std::sync::Arc;

use super::sender::OutgoingAttempt;
use super::{Attempt, Report};
use crate::catalog::MessagingEntity;
use crate::message::{Envelope, Failure, OutboxMessage};
use crate::queue::Origin;
use crate::services::Services;
use crate::store::{Durability, SeqNo};
use crate::transaction::View;

/// Each call holds a thread and a snapshot, and hung ones must leave threads for the transport.
const MAX_RUNNING_CALLS: usize = 512;

/// Loads `stubs` in the background, so that a source that hangs does not block the sender, and
/// returns each to it. A stub whose earlier call has not returned gets a job of its own.
pub(super) fn spawn_loaders(
    services: &Arc<Services>,
    entity: &Arc<MessagingEntity>,
    mut stubs: Vec<Attempt>,
) {
    for stub in stubs.extract_if(.., |stub| entity.outbox.source_calls.has_stuck_call(stub)) {
        spawn_loader(services, entity, vec![stub]);
    }
    if !stubs.is_empty() {
        spawn_loader(services, entity, stubs);
    }
}

fn spawn_loader(services: &Arc<Services>, entity: &Arc<MessagingEntity>, stubs: Vec<Attempt>) {
    let Some(thread) = entity.outbox.results.threads.try_acquire() else {
        for stub in stubs {
            stub.report_not_started();
        }
        return;
    };
    let (pool, services, entity) = (&services.runtime.pool, services.clone(), entity.clone());
    pool.spawn(Box::new(move || {
        let snapshot = services.store.snapshot_with(Durability::Replicated);
        let (outbox, view) = (&entity.outbox, View::new(&services, snapshot));
        let is_in_flight =
            |attempt: &Attempt| outbox.state.lock().in_flight.get(attempt.token).is_some();
        for mut attempt in stubs.into_iter().filter(is_in_flight) {
            let result =
                outbox.source_calls.register(&attempt, MAX_RUNNING_CALLS).and_then(|_call| {
                    load_from_source(&services, &mut attempt.message, &view)
                        .map_err(|it| it.format_message())
                });
            match result {
                Ok(true) => {
                    // Under this lock, an attempt that times out is left out here or removed later.
                    let mut outgoing = outbox.outgoing.lock();
                    if is_in_flight(&attempt) {
                        let (seqno, origin) = (SeqNo::default(), Origin::Stored);
                        outgoing.push(OutgoingAttempt { attempt, seqno, origin });
                    }
                    drop(outgoing);
                    outbox.sender.schedule();
                }
                Ok(false) => attempt.report_no_source(),
                Err(error) => attempt.report(Report::failure(error)),
            }
        }
        drop((view, thread));
    }));
}

/// Fills in a stub from the first source that owns it. Returns `false` if none does.
pub(super) fn load_from_source(
    services: &Services,
    send: &mut OutboxMessage,
    view: &View,
) -> Result<bool, Failure> {
    for source in &services.get_callbacks().sources {
        if let Some(provided) = Failure::catch(|| source(send, view))? {
            let stub = &mut send.message.envelope;
            // The stub decided the id, the ordering key and the times, and carries the trace.
            let mut headers = std::mem::take(&mut stub.headers);
            headers.extend(provided.headers);
            let subject = provided.subject.or(stub.subject.take());
            *stub = Envelope { payload: provided.payload, subject, headers, ..stub.clone() };
            stub.validate()?;
            return Ok(true);
        }
    }
    Ok(false)
}

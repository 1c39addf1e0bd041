//! What the engine promises, tested through its public interface on a simulated disk and clock.

mod admission;
mod awaiting;
mod breakers;
mod callbacks;
mod dead_letters;
mod destinations;
mod envelopes;
mod fixture;
mod forgetting;
mod handlers;
mod local_sends;
mod observers;
mod opening;
mod ordering;
mod outbox;
mod poison;
mod pull;
mod pump;
mod retirement;
mod scans;
mod scheduling;
mod sinks;
mod stopping;
mod topics;
mod traces;
mod transactions;

//! The transport that publishes sends to a stream, and retires them when the broker acknowledges.

mod ack_handler;
mod task;
mod verifier;

use async_nats::connection::State;
use async_nats::jetstream::Context;
use async_nats::{Client, Subject};
use onceward::{Attempt, Transport};
use tokio::runtime::Handle;
use tokio::sync::mpsc::{self, UnboundedSender};

use self::task::{Batch, PublishTask};
pub(crate) use self::verifier::StreamVerifier;
use crate::error::{Error, Result};
use crate::names;
use crate::stream::LossPolicy;

/// A [`Transport`] that publishes to one subject of a JetStream stream.
///
/// A send is delivered once the broker acknowledges it. The stream then has the message, but has
/// synced it to disk only if the server is configured to. An attempt fails after the context's
/// timeout, which is 5 seconds by default.
///
/// It checks the stream's settings before the first publish, and every 5 seconds while it
/// publishes. If they can lose an acknowledged message, attempts fail and the sends stay in the
/// outbox.
#[derive(Clone, Debug)]
pub struct Publisher {
    client: Client,
    batch_sender: UnboundedSender<Batch>,
    options: Options,
}

#[derive(Clone, Copy, Debug)]
struct Options {
    is_inbox: bool,
    loss_policy: LossPolicy,
}

/// The subject that a publisher publishes to.
struct Target {
    jetstream: Context,
    subject: Subject,
    verifier: StreamVerifier,
}

impl Publisher {
    /// Creates a transport to the inboxes whose [`Consumer`](crate::Consumer)s read `subject`. It
    /// spawns its task on the current Tokio runtime.
    pub fn new(jetstream: &Context, subject: &str) -> Result<Self> {
        Self::with_verifier(jetstream, subject, StreamVerifier::new(jetstream))
    }

    pub(crate) fn with_verifier(
        jetstream: &Context,
        subject: &str,
        verifier: StreamVerifier,
    ) -> Result<Self> {
        names::validate_subject(subject)?;
        let runtime = Handle::try_current().map_err(|_| Error::NoRuntime)?;
        // The engine bounds the attempts in flight.
        let (batch_sender, batch_receiver) = mpsc::unbounded_channel();
        let target = Target { jetstream: jetstream.clone(), subject: subject.into(), verifier };
        runtime.spawn(PublishTask::new(target).run(batch_receiver));
        let options = Options { is_inbox: true, loss_policy: LossPolicy::Reject };
        Ok(Self { client: jetstream.client(), batch_sender, options })
    }

    /// Declares that the subject's consumers are not onceward inboxes. A scheduled send then stays
    /// in the outbox until it is due, the destination may have any retry timeout, and the broker's
    /// deduplication is never bypassed.
    #[must_use]
    pub fn for_other_consumers(mut self) -> Self {
        self.options.is_inbox = false;
        self
    }

    /// Publishes without checking the stream's settings, so that it may have memory storage,
    /// `discard: old` with a limit, or another setting that loses acknowledged messages. The client
    /// then needs no permission for `STREAM.NAMES` and `STREAM.INFO`.
    #[must_use]
    pub fn allow_message_loss(mut self) -> Self {
        self.options.loss_policy = LossPolicy::Allow;
        self
    }
}

impl Transport for Publisher {
    fn send(&self, attempts: Vec<Attempt>) {
        let batch = Batch::new(attempts, self.options);
        // A disconnected client would buffer the messages beyond their attempts' timeout. Before
        // its first connection it also lacks the server's `max_payload`, by which sends are
        // rejected permanently.
        if self.client.connection_state() != State::Connected {
            return batch.fail("not connected to a NATS server");
        }
        if let Err(error) = self.batch_sender.send(batch) {
            error.0.fail("the NATS client or its runtime has shut down");
        }
    }

    fn is_inbox(&self) -> bool {
        self.options.is_inbox
    }
}

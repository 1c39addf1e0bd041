//! The crate's error type, and the rejection codes of its dead letters.

/// The result of a call to this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error in setting up a publisher, a consumer or partitions, or one that stops a consumer.
///
/// An unavailable broker is not an error: publishers and consumers retry.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name or subject is invalid, or NATS would interpret it differently.
    #[error("{text:?} is not a valid {kind}")]
    #[non_exhaustive]
    InvalidName {
        /// The kind of value, such as `"stream name"`.
        kind: &'static str,
        /// The name or subject.
        text: String,
    },

    /// A partition's name, index, count or filter is invalid. The text names which.
    #[error("invalid partitions: {0}")]
    InvalidPartitions(String),

    /// The stream's configuration would lose or misroute messages.
    #[error("the stream {stream:?} {problem}")]
    #[non_exhaustive]
    UnsuitableStream {
        /// The stream's name.
        stream: String,
        /// A description of the unsuitable setting.
        problem: String,
    },

    /// A publisher was created outside a Tokio runtime. Create it in a task, or under
    /// `Runtime::enter`.
    #[error("a publisher must be created inside a Tokio runtime")]
    NoRuntime,

    /// The engine returned an error or has stopped. No uncommitted message has been acknowledged.
    #[error(transparent)]
    Engine(#[from] onceward::Error),
}

/// The [codes](onceward::Reject::code) of this crate's rejections.
pub mod code {
    /// A message's headers are malformed, or the message exceeds one of the engine's limits.
    pub const UNDECODABLE: u32 = 400;
    /// The inbox answered [`Expired`](onceward::Answer::Expired): the message is older than the
    /// deduplication window. **It may have been handled before.**
    pub const EXPIRED: u32 = 410;
    /// A send exceeds the server's `max_payload`, the stream's `max_msg_size`, the header limit or
    /// the 31 MiB that JetStream can store.
    pub const TOO_LARGE: u32 = 413;
    /// A message's `sent_at` is more than one deduplication window ahead of both the broker's clock
    /// and the local clock.
    pub const SENT_IN_FUTURE: u32 = 425;
}

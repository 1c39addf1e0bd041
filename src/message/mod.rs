//! Keys, ids, envelopes, answers and limits. No I/O.

mod answer;
mod codec;
mod envelope;
#[cfg(test)]
mod golden_tests;
mod id;
mod key;
pub mod limits;
mod outcome;
mod priority;
mod text;
mod time;
mod typed;

pub use answer::{Answer, Failure, Reject};
#[cfg(feature = "json")]
pub use codec::Json;
pub(crate) use codec::encode_error;
pub use codec::{Codec, MessagePack, Raw};
pub use envelope::{Envelope, InboxMessage, OutboxMessage};
pub use id::MessageId;
pub use key::{HierarchicalKey, KeyError};
pub use outcome::{DeadReason, Outcome};
pub use priority::Priority;
pub use time::{ParseTimestampError, Timestamp};
pub use typed::MessageType;

//! Topics: durable subscriptions, fan-out of a publish, and in-memory observers.

mod buffer;
#[cfg(test)]
mod golden_tests;
mod observer;
mod observer_buffer;
mod options;
mod publish;
mod subscriptions;

pub(crate) use buffer::TopicState;
pub use observer::{Observed, Observer, ObserverHandle};
pub(crate) use observer::{ObserverList, ObserverRegistry, add_observer};
pub use observer_buffer::{Grace, Removal};
pub use options::Topic;
pub(crate) use publish::Callbacks;
pub use publish::{Acknowledgement, PublishFailure};
pub use subscriptions::Subscription;
pub(crate) use subscriptions::{list_subscriptions, unsubscribe_from_all};

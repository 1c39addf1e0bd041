//! Small utilities that are independent of messaging and storage.

pub(crate) mod encoding;
pub(crate) mod histogram;
pub(crate) mod merge;
pub(crate) mod notifier;
pub(crate) mod prefetch;
pub(crate) mod spin;
pub(crate) mod striped;

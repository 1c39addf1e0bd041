//! A topic's options.

use std::sync::Arc;

use crate::error::{Result, require_nonzero_options};
use crate::message::limits;
use crate::services::Services;

/// A topic's options.
#[derive(Clone, Debug)]
#[must_use]
pub struct Topic {
    name: String,
    options: TopicOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TopicOptions {
    pub(super) dead_letters_unreceived: bool,
    pub(super) max_waiting: u64,
}

impl Default for TopicOptions {
    fn default() -> Self {
        Self { dead_letters_unreceived: false, max_waiting: 1000 }
    }
}

impl Topic {
    /// A topic with the default options.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), options: TopicOptions::default() }
    }

    /// Keeps a publish that reaches nobody as a dead letter. By default nothing is stored.
    pub fn dead_letter_unreceived(mut self) -> Self {
        self.options.dead_letters_unreceived = true;
        self
    }

    /// The maximum number of acknowledged publishes that wait for a subscriber. Beyond it, the
    /// oldest fails. The default is 1,000.
    pub fn max_waiting(mut self, publishes: u64) -> Self {
        self.options.max_waiting = publishes;
        self
    }

    pub(crate) fn validate(&self) -> Result<()> {
        limits::check_name("topic name", &self.name)?;
        require_nonzero_options(&self.name, &[("max_waiting", self.options.max_waiting == 0)])
    }

    pub(crate) fn install(self, services: &Arc<Services>) {
        services.catalog.get_or_create_topic(services, &self.name).set_options(self.options);
    }
}

//! The result for each message of a batch.

use onceward::{Engine, Transaction};
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};

#[derive(Serialize, Deserialize)]
pub struct ItemResult {
    /// One word, such as `replayed`, `duplicate` or `refused`.
    pub result: String,
    /// The reason, if `result` is `refused`.
    pub error: Option<String>,
}

impl ItemResult {
    pub(super) fn succeeded(result: &str) -> Self {
        Self { result: result.to_owned(), error: None }
    }

    pub(super) fn refused(reason: impl Into<String>) -> Self {
        Self { result: "refused".to_owned(), error: Some(reason.into()) }
    }
}

/// Makes a commit for each item, and returns once all are durable. They share their syncs. An error
/// that concerns one item is that item's result, and does not stop the others.
pub(super) fn commit_items<T>(
    engine: &Engine,
    items: &[T],
    stage: impl Fn(&mut Transaction, &T) -> onceward::Result<ItemResult>,
) -> Result<Vec<ItemResult>> {
    let submit = |item| engine.submit(|tx| stage(tx, item));
    let tickets: Vec<_> = items.iter().map(submit).collect();
    let results = tickets.into_iter().map(|ticket| Ok(ticket?.wait()?));
    results.map(|result| result.or_else(convert_item_error)).collect()
}

fn convert_item_error(error: Error) -> Result<ItemResult> {
    match error.kind {
        ErrorKind::Invalid | ErrorKind::NotFound | ErrorKind::Refused => {
            Ok(ItemResult::refused(error.message))
        }
        _ => Err(error),
    }
}

/// The totals of the results so far. It displays as `2 refused, 1,200 replayed`.
#[cfg(feature = "client")]
#[derive(Default)]
pub struct ResultCounts {
    counts_by_result: std::collections::BTreeMap<String, u64>,
    pub item_count: usize,
    pub refused_count: usize,
}

#[cfg(feature = "client")]
impl ResultCounts {
    pub fn add_results(&mut self, results: &[ItemResult]) {
        for ItemResult { result, error } in results {
            *self.counts_by_result.entry(result.clone()).or_default() += 1;
            self.refused_count += usize::from(error.is_some());
        }
        self.item_count += results.len();
    }

    /// Adds to `error` how many of `total_count` messages had been processed.
    pub fn add_progress(&self, error: Error, total_count: usize) -> Error {
        let total = crate::text::pluralize_count(total_count, "message");
        error.kind.with_context(format!("stopped after {} of {total}", self.item_count))(error)
    }
}

#[cfg(feature = "client")]
impl std::fmt::Display for ResultCounts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let totals = self.counts_by_result.iter();
        let totals =
            totals.map(|(result, &total)| format!("{} {result}", crate::text::format_count(total)));
        f.write_str(&Vec::from_iter(totals).join(", "))
    }
}

//! Processing many messages in batches, and reporting the result for each.

use onceward_admin::error::{ErrorKind, Result};
use onceward_admin::request::item_result::{ItemResult, ResultCounts};
use onceward_admin::request::{Budget, Operation};
use onceward_admin::store::Store;
use onceward_admin::text::pluralize_count;
use serde::Serialize;

use super::output::Output;
use super::terminal::make_progress_bar;

/// Identifies an item in the output.
pub(super) trait Label: Serialize {
    fn describe_item(&self) -> String;
}

/// One unit of work, and about how many bytes it adds to a request.
pub(super) struct BatchItem<L, T> {
    pub(super) label: L,
    pub(super) item: T,
    pub(super) byte_count: usize,
}

/// Sends `items` in bounded requests. Prints every result as JSON, or the refusals and totals as text. Fails unless every item succeeded.
pub(super) fn call_in_batches<L: Label, T, O: Operation<Reply = Vec<ItemResult>>>(
    store: &mut Store,
    activity: &'static str,
    mut items: impl ExactSizeIterator<Item = Result<BatchItem<L, T>>>,
    make_request: impl Fn(Vec<T>) -> O,
    out: &mut Output,
) -> Result<()> {
    let item_count = items.len();
    let (bar, mut summary) = (make_progress_bar(activity, item_count), ResultCounts::default());
    // A failure to print does not interrupt the change.
    let (mut call_result, mut print_result) = (Ok(()), Ok(()));
    while items.len() > 0 && call_result.is_ok() {
        call_result = take_batch(&mut items).and_then(|(labels, batch)| {
            let results = store.call(make_request(batch))?;
            summary.add_results(&results);
            if print_result.is_ok() {
                print_result = bar.suspend(|| print_results(&labels, &results, out));
            }
            bar.set_position(summary.item_count as u64);
            Ok(())
        });
    }
    drop(bar);
    print_result?;
    if !out.is_json && summary.item_count > 0 {
        out.print_line(&summary.to_string())?;
    }
    call_result.map_err(|error| summary.add_progress(error, item_count))?;
    let (refused_count, total) = (summary.refused_count, pluralize_count(item_count, "message"));
    (refused_count == 0).ok_or_else(|| {
        ErrorKind::Refused.with_message(format!("refused {refused_count} of {total}"))
    })
}

fn take_batch<L, T>(
    items: impl Iterator<Item = Result<BatchItem<L, T>>>,
) -> Result<(Vec<L>, Vec<T>)> {
    let (mut labels, mut batch, mut budget) = (Vec::new(), Vec::new(), Budget::default());
    for item in items {
        let BatchItem { label, item, byte_count } = item?;
        labels.push(label);
        batch.push(item);
        if budget.add_item(byte_count) {
            break;
        }
    }
    Ok((labels, batch))
}

#[derive(Serialize)]
struct LabeledResult<'a, L> {
    #[serde(flatten)]
    label: &'a L,
    #[serde(flatten)]
    result: &'a ItemResult,
}

fn print_results(labels: &[impl Label], results: &[ItemResult], out: &mut Output) -> Result<()> {
    for (label, result) in labels.iter().zip(results) {
        if out.is_json {
            out.print_json(&LabeledResult { label, result })?;
        } else if let Some(error) = &result.error {
            out.print_line(&format!("{} was refused: {error}", label.describe_item()))?;
        }
    }
    out.flush()
}

//! `causes`.

use onceward::Timestamp;
use onceward_admin::error::Result;
use onceward_admin::request::causes::{CauseGroup, CauseGroups, GroupByCause};
use onceward_admin::text::{format_count, format_relative_time, summarize_names};

use super::filter::FilterArgs;
use super::output::Output;
use super::store::StoreArgs;
use super::table::Column::{self, Left, Right};
use super::table::Row;
use super::terminal::with_spinner;

#[derive(clap::Args)]
pub(super) struct Causes {
    #[command(flatten)]
    store: StoreArgs,
    #[command(flatten)]
    filter: FilterArgs,
}

impl Causes {
    pub(super) fn run(self, out: &mut Output) -> Result<()> {
        let (selection, mut groups) = (self.filter.into_selection(None), CauseGroups::default());
        self.store.with_store(|store| {
            let mut pages =
                store.paginate(|after| GroupByCause { selection: selection.clone().into(), after });
            with_spinner("grouping", || {
                pages.try_for_each(|it| it.map(|group| groups.add_group(group)))
            })
        })?;
        match groups.into_sorted() {
            groups if groups.is_empty() => out.print_note("No dead letters match."),
            groups => out.print_rows(groups.into_iter().map(Ok)),
        }
    }
}

impl Row for CauseGroup {
    const COLUMNS: &[Column] =
        &[Right("COUNT"), Left("QUEUES"), Right("FIRST"), Right("LAST"), Left("CAUSE")];

    fn to_cells(&self) -> Vec<String> {
        let [first, last] = [self.first_died_at, self.last_died_at]
            .map(|it| format_relative_time(it, Timestamp::now()));
        // The cause is not truncated, so that it can be copied into `--reason`.
        vec![
            format_count(self.count),
            summarize_names(&self.queues),
            first,
            last,
            self.cause.clone(),
        ]
    }
}

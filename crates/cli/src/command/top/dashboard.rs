//! Rendering the samples of `top` as lines of text.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::time::Duration;

use onceward_admin::error::Result;
use onceward_admin::request::json_types::JsonQueueKind;
use onceward_admin::request::queues::QueueStatus;
use onceward_admin::text::format_count;

use super::screen::LineStyle;
use crate::command::output::{Fields, make_fields};
use crate::command::status::{COLUMNS, StatusReport};
use crate::command::table::truncate_text;
use crate::command::table::{Column, Table};

/// The number of samples that a graph retains.
const MAX_SAMPLE_COUNT: usize = 120;
/// The columns to the left of a graph.
const GRAPH_MARGIN: usize = 42;
const NAME_WIDTH: usize = 32;

pub(super) struct Dashboard {
    title: String,
    latest: Option<StatusReport>,
    /// Why the latest sample is stale, if it is.
    connection_error: Option<String>,
    /// Each queue's backlog at the sample before the latest.
    previous_pending_counts: BTreeMap<(JsonQueueKind, String), u64>,
    history: VecDeque<Point>,
    scroll_offset: usize,
}

struct Point {
    commit_rate: f64,
    p99_latency_seconds: f64,
    pending: u64,
}

impl Dashboard {
    pub(super) fn new(dir: &Path) -> Self {
        Self {
            title: format!("onceward top  (q quits, arrows scroll)  {}", dir.display()),
            latest: None,
            connection_error: None,
            previous_pending_counts: BTreeMap::new(),
            history: VecDeque::new(),
            scroll_offset: 0,
        }
    }

    pub(super) fn update(&mut self, sample: Result<StatusReport>) {
        self.connection_error = sample.as_ref().err().map(|error| format!("{error}; trying again"));
        let Ok(mut report) = sample else { return };
        let status = &mut report.status;
        status.queues.sort_by_key(|queue| Reverse((queue.pending, queue.dead)));
        self.history.extend(status.activity.as_ref().map(|activity| Point {
            commit_rate: activity.compute_rate(activity.commits as f64),
            p99_latency_seconds: activity.p99_latency_seconds.unwrap_or_default(),
            pending: status.pending,
        }));
        self.history.drain(..self.history.len().saturating_sub(MAX_SAMPLE_COUNT));
        let previous = self.latest.replace(report).into_iter().flat_map(|it| it.status.queues);
        self.previous_pending_counts =
            previous.map(|it| ((it.kind, it.name), it.pending)).collect();
    }

    pub(super) fn scroll(&mut self, rows: isize) {
        self.scroll_offset = self.scroll_offset.saturating_add_signed(rows);
    }

    pub(super) fn render_lines(&mut self, width: usize, height: usize) -> Vec<(LineStyle, String)> {
        let plain = |line| (LineStyle::Plain, line);
        let mut lines = vec![(LineStyle::Heading, self.title.clone())];
        let Some(report) = &self.latest else {
            lines.extend(
                self.connection_error
                    .clone()
                    .map(|connection_error| (LineStyle::Error, connection_error)),
            );
            return lines;
        };
        let mut summary = report.to_fields();
        if let Some((connection_error, (_, health))) =
            self.connection_error.as_ref().zip(summary.first_mut())
        {
            health.clone_from(connection_error);
        }
        lines.extend(Table::format_fields(summary).into_iter().map(plain));
        if self.connection_error.is_some() || report.status.failure.is_some() {
            lines[1].0 = LineStyle::Error;
        }
        lines.push(plain(String::new()));
        let rates = self.format_rates(report, width.saturating_sub(GRAPH_MARGIN));
        lines.extend(Table::format_fields(rates).into_iter().map(plain));
        lines.push(plain(String::new()));

        let mut queues = self.format_queue_lines(report).into_iter();
        lines.extend(queues.next());
        let hidden_count = queues.len().saturating_sub(height.saturating_sub(lines.len()));
        self.scroll_offset = self.scroll_offset.min(hidden_count);
        lines.extend(queues.skip(self.scroll_offset));
        lines
    }

    fn format_rates(&self, report: &StatusReport, graph_width: usize) -> Fields {
        let Some(activity) = &report.status.activity else {
            return make_fields([("rates", "available after the next sample".to_owned())]);
        };
        let with_graph = |text: String, value: fn(&Point) -> f64| {
            let recent = self.history.iter().skip(self.history.len().saturating_sub(graph_width));
            format!("{text:<30}  {}", draw_graph(&recent.map(value).collect::<Vec<_>>()))
        };
        let per_second =
            |total: u64| format_count(activity.compute_rate(total as f64).round() as u64);
        let duration = |seconds: Option<f64>| Duration::try_from_secs_f64(seconds?).ok();
        let median = duration(activity.median_latency_seconds);
        let latency = match median.zip(duration(activity.p99_latency_seconds)) {
            Some((median, p99)) => format!("p50 {median:.1?}, p99 {p99:.1?}"),
            None => "-".to_owned(),
        };
        let group = Some(activity.syncs).filter(|&syncs| syncs > 0).map_or_default(|syncs| {
            format!(", {:.1} commits in each", activity.commits as f64 / syncs as f64)
        });
        let sync_percent = activity.compute_rate(activity.sync_seconds).min(1.0) * 100.0;
        let commits = format!("{} commits/s", per_second(activity.commits));
        let backlog = format!("{} pending", format_count(report.status.pending));
        make_fields([
            ("rate", with_graph(commits, |point| point.commit_rate)),
            ("latency", with_graph(latency, |point| point.p99_latency_seconds)),
            ("backlog", with_graph(backlog, |point| point.pending as f64)),
            (
                "syncing",
                format!(
                    "{} groups/s{group}, {sync_percent:.0}% of the time",
                    per_second(activity.syncs)
                ),
            ),
        ])
    }

    /// The headings, and then a line for each queue.
    fn format_queue_lines(&self, report: &StatusReport) -> Vec<(LineStyle, String)> {
        let mut columns = COLUMNS.to_vec();
        columns.insert(4, Column::Right("GROWTH"));
        let mut table = Table::new(&columns);
        for queue in &report.status.queues {
            let mut cells = report.to_queue_cells(queue);
            cells[1] = truncate_text(&queue.name, NAME_WIDTH);
            let growth = self.compute_growth(report, queue);
            cells.insert(4, growth.map_or_default(|rate| format!("{rate:+.0}/s")));
            table.push(cells);
        }
        let styles =
            [LineStyle::Heading].into_iter().chain(report.status.queues.iter().map(choose_style));
        styles.zip(table.take_lines()).collect()
    }

    fn compute_growth(&self, report: &StatusReport, queue: &QueueStatus) -> Option<f64> {
        let previous =
            self.previous_pending_counts.get(&(queue.kind, queue.name.clone())).unwrap_or(&0);
        let change =
            Some(queue.pending as f64 - *previous as f64).filter(|&change| change != 0.0)?;
        Some(report.status.activity.as_ref()?.compute_rate(change))
    }
}

fn choose_style(queue: &QueueStatus) -> LineStyle {
    match queue.breaker.as_deref() {
        Some("open" | "probing") => LineStyle::Error,
        _ if queue.paused || !queue.attached || queue.dead > 0 => LineStyle::Warning,
        _ => LineStyle::Plain,
    }
}

/// A bar for each value, from zero to the largest.
fn draw_graph(values: &[f64]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let largest = values.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    values.iter().map(|value| BARS[(value / largest * 7.0).ceil() as usize]).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use onceward_admin::error::ErrorKind;

    fn make_report(pending: u64) -> StatusReport {
        let queue = |name, pending, breaker| {
            json!({ "kind": "outbox", "name": name, "pending": pending, "active": 0, "dead": 0,
                "paused": false, "attached": true, "breaker": breaker })
        };
        let status = json!({
            "now": 0, "pending": pending, "dead": 0, "remembered_ids": 0, "commits": 0,
            "journal_bytes": 0, "index_bytes": 0,
            "queues": [queue("idle", 0, "closed"), queue("bank", pending, "open")],
            "activity": { "seconds": 2.0, "commits": 3000, "syncs": 200, "checkpoints": 0,
                "sync_seconds": 0.5, "median_latency_seconds": 0.001, "p99_latency_seconds": 0.004 },
        });
        StatusReport { running: true, status: serde_json::from_value(status).unwrap() }
    }

    fn render_compact(dashboard: &mut Dashboard, height: usize) -> Vec<(LineStyle, String)> {
        let collapse_spaces = |line: String| line.split_whitespace().collect::<Vec<_>>().join(" ");
        dashboard
            .render_lines(80, height)
            .into_iter()
            .map(|(style, line)| (style, collapse_spaces(line)))
            .collect()
    }

    #[test]
    fn rates_are_per_second_and_the_longest_backlog_is_first() {
        let mut dashboard = Dashboard::new(Path::new("store"));
        dashboard.update(Ok(make_report(0)));
        dashboard.update(Ok(make_report(50)));
        let lines = render_compact(&mut dashboard, 24);
        assert_eq!(lines[8].1, "rate 1,500 commits/s ██");
        assert_eq!(lines[9].1, "latency p50 1.0ms, p99 4.0ms ██");
        assert_eq!(lines[10].1, "backlog 50 pending ▁█");
        assert_eq!(lines[11].1, "syncing 100 groups/s, 15.0 commits in each, 25% of the time");
        assert_eq!(lines[14], (LineStyle::Error, "outbox bank 50 - +25/s 0 0 - open -".to_owned()));
    }

    #[test]
    fn scrolling_stops_at_the_last_queue() {
        let mut dashboard = Dashboard::new(Path::new("store"));
        dashboard.update(Ok(make_report(50)));
        dashboard.scroll(10);
        assert!(render_compact(&mut dashboard, 15)[14].1.starts_with("outbox idle"));
    }

    #[test]
    fn an_unreachable_service_is_not_shown_as_running() {
        let mut dashboard = Dashboard::new(Path::new("store"));
        dashboard.update(Ok(make_report(50)));
        dashboard.update(Err(ErrorKind::Unavailable.with_message("gone")));
        let health = (LineStyle::Error, "health gone; trying again".to_owned());
        assert_eq!(render_compact(&mut dashboard, 24)[1], health);
    }
}

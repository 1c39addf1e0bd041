//! A time series as inline SVG.

use std::time::Duration;

use maud::{Html, html};
use onceward_admin::text::format_duration;

use crate::history::Sample;

/// The time axis grows from this length with the history.
const MIN_TIME_SPAN: Duration = Duration::from_secs(30);
/// A longer interval means that polls were missed, so no line crosses it.
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) fn render_chart(
    title: &str,
    samples: &[Sample],
    get_value: fn(&Sample) -> f64,
    format_value: fn(f64) -> String,
) -> Html {
    let [first, .., last] = samples else {
        return html! { figure.card { figcaption { (title) } p.placeholder { "Collecting samples…" } } };
    };
    let span = (last.taken_at - first.taken_at).max(MIN_TIME_SPAN);
    let peak = samples.iter().map(get_value).fold(0.0, f64::max);
    let get_x =
        |sample: &Sample| 100.0 * (1.0 - (last.taken_at - sample.taken_at).div_duration_f64(span));
    let get_y = |sample| 98.0 - 90.0 * get_value(sample) / peak.max(f64::MIN_POSITIVE);
    let segments =
        samples.chunk_by(|previous, next| next.taken_at - previous.taken_at <= MAX_SAMPLE_INTERVAL);
    let (current, peak) = (format_value(get_value(last)), format_value(peak));
    html! {
        figure.card {
            figcaption { (title) strong { (current) } }
            svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label={ (title) ": now " (current) ", peak " (peak) } {
                @for segment in segments {
                    @let points = String::from_iter(segment.iter().map(|it| format!("{:.2},{:.1} ", get_x(it), get_y(it))));
                    @let (start_x, end_x) = (get_x(&segment[0]), get_x(&segment[segment.len() - 1]));
                    polygon points=(format!("{points}{end_x:.2},100 {start_x:.2},100")) {}
                    polyline points=(points) {}
                }
            }
            p.axis { span { (format_duration(span)) " ago" } span { "peak " (peak) } span { "now" } }
        }
    }
}

//! Stored text, values and times.

use maud::{Html, html};
use onceward::Timestamp;
use onceward_admin::request::json_types::JsonTimestamp;
use onceward_admin::text::{escape_text, format_bytes, format_relative_time};
use onceward_admin::value::encoding::{DecodedValue, Encoding};

/// A larger value is not decoded for a preview.
const MAX_PREVIEW_BYTES: usize = 8 << 10;
/// Only the start of a larger value is shown.
pub(crate) const MAX_DISPLAY_BYTES: usize = 64 << 10;
const PREVIEW_CHARACTER_COUNT: usize = 140;

/// Shows control codes and direction marks escaped, so that they cannot disguise the text.
pub(crate) fn render_text(text: impl AsRef<str>) -> Html {
    html! { (escape_text(text.as_ref())) }
}

pub(crate) fn render_excerpt(text: &str) -> Html {
    match text.char_indices().nth(PREVIEW_CHARACTER_COUNT) {
        Some((end_index, _)) => html! { (render_text(&text[..end_index])) "…" },
        None => render_text(text),
    }
}

/// Keeps line breaks and indentation.
pub(crate) fn render_block(text: &str) -> Html {
    html! { pre { code { @for line in text.split('\n') { (render_text(line)) "\n" } } } }
}

pub(crate) fn render_preview(bytes: &[u8]) -> Html {
    match bytes.len() {
        0 => html! {},
        1..=MAX_PREVIEW_BYTES => {
            html! { code { (render_excerpt(&DecodedValue::new(bytes, None).to_string())) } }
        }
        size => html! { span.muted { (format_bytes(size as u64)) } },
    }
}

/// Renders a whole value, in `encoding` or else in the first that fits.
pub(crate) fn render_value(bytes: &[u8], encoding: Option<Encoding>) -> Html {
    let shown = &bytes[..bytes.len().min(MAX_DISPLAY_BYTES)];
    let value = DecodedValue::new(shown, encoding);
    html! {
        p.muted {
            (format_bytes(bytes.len() as u64)) ", read as " (value.encoding)
            @if shown.len() < bytes.len() {
                ". Only the first " (format_bytes(shown.len() as u64)) " are shown; the onceward command prints all of it."
            }
        }
        @if !bytes.is_empty() { (render_block(&value.to_indented_string())) }
    }
}

/// Such as `5m02s ago`, with the full time as its tooltip.
pub(crate) fn render_relative_time(time: impl Into<Option<JsonTimestamp>>) -> Html {
    html! {
        @if let Some(time) = time.into() {
            time datetime=(time.0) title=(time.0) { (format_relative_time(time, Timestamp::now())) }
        }
    }
}

/// Such as `5m02s ago`, followed by the time to the second.
pub(crate) fn render_time(time: impl Into<Option<JsonTimestamp>>) -> Html {
    let Some(time) = time.into() else { return html! {} };
    let text = time.0.to_string();
    let whole_seconds = text.split_once('.').map(|(prefix, _)| format!("{prefix}Z"));
    html! { (render_relative_time(time)) " " time.muted { (whole_seconds.unwrap_or(text)) } }
}

pub(crate) fn render_optional(text: Option<impl ToString>) -> Html {
    render_text(text.map_or_default(|text| text.to_string()))
}

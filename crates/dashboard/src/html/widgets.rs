//! Tables, field lists, badges and states.

use maud::{Html, html};
use onceward::Timestamp;
use onceward_admin::request::wait::Wait;
use onceward_admin::text::format_count;

use super::text::render_text;
use crate::context::Page;
use crate::query::Query;

/// The number of rows on a page.
pub(crate) const PAGE_SIZE: usize = 50;

/// A column's heading, and the kind of its cells.
#[derive(Clone, Copy)]
pub(crate) enum Column {
    Text(&'static str),
    Number(&'static str),
    /// Short text that is never wrapped.
    Label(&'static str),
    Actions,
}

impl Column {
    fn get_heading_and_class(self) -> (&'static str, &'static str) {
        match self {
            Self::Text(heading) => (heading, "text"),
            Self::Number(heading) => (heading, "number"),
            Self::Label(heading) => (heading, "label"),
            Self::Actions => ("Actions", "buttons"),
        }
    }
}

fn is_empty(html: &Html) -> bool {
    html.clone().into_string().is_empty()
}

/// Omits each column whose cells are all empty. On a narrow screen, a row is laid out as a list.
pub(crate) fn render_table<const N: usize>(
    columns: [Column; N],
    rows: impl IntoIterator<Item = [Html; N]>,
) -> Html {
    let rows = Vec::from_iter(rows);
    let is_used = |index: &usize| rows.iter().any(|cells| !is_empty(&cells[*index]));
    let columns = Vec::from_iter(
        (0..N).filter(is_used).map(|index| (index, columns[index].get_heading_and_class())),
    );
    html! {
        @if !rows.is_empty() {
            table {
                thead { tr { @for (_, (heading, class)) in &columns { th scope="col" class=(class) { (heading) } } } }
                tbody { @for cells in &rows { tr {
                    @for &(index, (heading, class)) in &columns {
                        td class=(class) data-heading=(heading) { (cells[index]) }
                    }
                } } }
            }
        }
    }
}

/// Omits each field whose value is empty.
pub(crate) fn render_fields<'a>(fields: impl IntoIterator<Item = (&'a str, Html)>) -> Html {
    html! {
        dl.fields {
            @for (name, value) in fields {
                @if !is_empty(&value) { dt { (render_text(name)) } dd { (value) } }
            }
        }
    }
}

/// How much attention a badge calls for.
#[derive(Clone, Copy)]
pub(crate) enum Tone {
    Neutral,
    Good,
    Warning,
    Bad,
}

pub(crate) fn render_badge(text: &str, tone: Tone) -> Html {
    let class = ["", "good", "warning", "bad"][tone as usize];
    html! { span class={ "badge " (class) } { (render_text(text)) } }
}

pub(crate) fn render_wait(wait: &Wait) -> Html {
    html! { span.wait.attention[wait.needs_attention] { (render_text(wait.describe(Timestamp::now()))) } }
}

pub(crate) fn render_link(url: &str, text: impl AsRef<str>) -> Html {
    html! { a href=(url) { (render_text(text)) } }
}

/// Renders a count that links to what it counts, unless it is zero.
pub(crate) fn render_count_link(url: &str, count: u64) -> Html {
    if count == 0 {
        html! { span.muted { "0" } }
    } else {
        render_link(url, format_count(count))
    }
}

/// Renders a page's heading, with its `buttons` beside it.
pub(crate) fn render_heading(title: &str, buttons: Html) -> Html {
    html! { div.heading { h1 { (render_text(title)) } div.buttons { (buttons) } } }
}

pub(crate) fn render_empty_state(title: &str, advice: Html) -> Html {
    html! { div.empty { h2 { (title) } p { (advice) } } }
}

/// Returns a page that shows `progress`, and continues at `url`.
pub(crate) fn make_loading_page(
    title: &str,
    progress: &str,
    url: String,
    cancel_url: &str,
) -> Page {
    let advice = html! { (progress) " " a href=(url) { "Continue" } " if this page does not, or " a href=(cancel_url) { "stop" } "." };
    let body = html! { (render_heading(title, html! {})) div role="status" { (render_empty_state("Working…", advice)) } };
    Page { continuation: Some(url), ..Page::new(title, body) }
}

/// Renders links to the first page, and to the one that starts at `next`.
pub(crate) fn render_pager(
    page: &'static str,
    query: &Query,
    next: Option<impl std::fmt::Display>,
) -> Html {
    html! {
        nav.pager aria-label="Pages" {
            @if query.get("after").is_some() { a.button href=(query.without(&["after"]).to_url(page)) { "First page" } }
            @if let Some(next) = next { a.button rel="next" href=(query.with("after", next).to_url(page)) { "Next page" } }
        }
    }
}

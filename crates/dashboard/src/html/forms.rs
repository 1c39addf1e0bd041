//! Filter fields, and the forms that make changes.

use maud::{Html, html};

use super::text::render_text;
use super::widgets::render_heading;
use crate::context::Page;
use crate::query::Query;

pub(crate) fn render_input(query: &Query, name: &str, label: &str) -> Html {
    html! { label { (label) input name=(name) value=[query.get(name)] autocapitalize="off" spellcheck="false"; } }
}

/// `default_label` names the choice of no value.
pub(crate) fn render_select(
    query: &Query,
    name: &str,
    (label, default_label): (&str, &str),
    values: &[&str],
) -> Html {
    html! {
        label { (label)
            select name=(name) {
                option value="" { (default_label) }
                @for &value in values {
                    option value=(value) selected[query.get(name) == Some(value)] { (value.replace('_', " ")) }
                }
            }
        }
    }
}

pub(crate) fn render_checkbox(query: &Query, name: &str, label: &str) -> Html {
    html! { label.checkbox { input type="checkbox" name=(name) checked[query.get(name).is_some()]; (label) } }
}

/// Renders a form that reloads `page` with its `fields` as the query.
pub(crate) fn render_filter_form(page: &str, fields: Html) -> Html {
    html! { form.filters action=(page) role="search" { (fields) button { "Apply" } } }
}

/// Renders a button that makes a change without confirmation.
pub(crate) fn render_post_button(url: &str, label: &str) -> Html {
    html! { form method="post" action=(url) { button { (label) } } }
}

/// Renders a button that leads to another page, such as a confirmation.
pub(crate) fn render_link_button(url: &str, label: &str) -> Html {
    html! { a.button href=(url) { (label) } }
}

/// A question whose answer makes a change.
pub(crate) struct Confirmation<'a> {
    pub(crate) question: &'a str,
    /// What will change. It is inside the form, so it can have fields.
    pub(crate) details: Html,
    pub(crate) button_label: &'a str,
    pub(crate) is_destructive: bool,
    pub(crate) post_url: String,
    pub(crate) cancel_url: String,
}

impl From<Confirmation<'_>> for Page {
    fn from(confirmation: Confirmation<'_>) -> Self {
        let Confirmation { question, details, button_label, is_destructive, post_url, cancel_url } =
            confirmation;
        let body = html! {
            form.card.confirmation method="post" action=(post_url) {
                (render_heading(question, html! {}))
                (details)
                div.buttons { button.primary.destructive[is_destructive] { (render_text(button_label)) } (render_link_button(&cancel_url, "Go back")) }
            }
        };
        Self::new(question, body)
    }
}

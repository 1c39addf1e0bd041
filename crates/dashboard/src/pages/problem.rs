//! Errors, and the sign-in page.

use maud::html;
use onceward_admin::error::{Error, ErrorKind};

use crate::access::SignInMethod;
use crate::context::Page;
use crate::html::text::render_text;
use crate::query::Query;

pub(crate) fn render_problem(title: &str, message: &str) -> Page {
    let body = html! {
        div.card.confirmation role="alert" {
            h1 { (title) }
            p { (render_text(message)) }
            p { a href="overview" { "Go to the overview" } }
        }
    };
    Page::new(title, body)
}

pub(crate) fn render_error(error: &Error) -> Page {
    let (title, advice) = match error.kind {
        ErrorKind::Invalid => ("Invalid input", "Go back and correct it."),
        ErrorKind::NotFound => ("Not found", "Check the name. It may also have been removed."),
        ErrorKind::Refused | ErrorKind::Unconfirmed => {
            ("Nothing was changed", "Go back and reload to see the current state.")
        }
        ErrorKind::Unavailable => {
            ("The store is unavailable", "Check that its service is running, then reload.")
        }
        ErrorKind::Damaged => {
            ("The store is damaged", "Keep a copy of its directory, and run onceward verify on it.")
        }
        ErrorKind::OutcomeUnknown => {
            ("The outcome is unknown", "Check the result before you repeat the change.")
        }
        ErrorKind::Failed => ("The request failed", "Check the service's log, then reload."),
    };
    render_problem(title, &format!("Cause: {}. {advice}", error.message))
}

/// `next` has the page to return to, and its parameters.
pub(crate) fn render_sign_in(
    method: Option<SignInMethod>,
    next: &Query,
    error: Option<&str>,
) -> Page {
    let body = html! {
        form.card.confirmation method="post" action=(next.to_url("sign-in")) {
            h1 { "Sign in" }
            @if let Some(error) = error { p.notice.warning role="alert" { (error) } }
            @if method == Some(SignInMethod::Form) {
                label { "Dashboard token" input type="password" name="token" autocomplete="current-password" required autofocus; }
                div.buttons { button.primary { "Sign in" } }
            } @else {
                p { "Open the link that was printed at the start. It works once, so restart the dashboard to get another." }
            }
        }
    };
    Page::new("Sign in", body)
}

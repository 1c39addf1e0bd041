//! The document around every page.

use maud::{DOCTYPE, Html, html};

use super::assets::make_asset_url;
use super::text::render_text;
use crate::access::SignInMethod;
use crate::context::{Page, Site};
use crate::notices::Notice;

/// The page and the label of each section.
const SECTIONS: [(&str, &str); 7] = [
    ("overview", "Overview"),
    ("queues", "Queues"),
    ("messages", "Messages"),
    ("dead-letters", "Dead letters"),
    ("schedules", "Schedules"),
    ("runs", "Workflows"),
    ("tables", "Tables"),
];

/// The parts of a document that only an authorized visitor sees.
pub(crate) struct Navigation<'a> {
    pub(crate) site: &'a Site,
    pub(crate) section: &'static str,
    pub(crate) notice: Option<Notice>,
}

pub(crate) fn render_document(page: &Page, navigation: Option<Navigation<'_>>) -> Html {
    let site_title = navigation.as_ref().map_or("onceward", |it| &it.site.title);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if let Some(url) = &page.continuation {
                    meta http-equiv="refresh" content={ "0; url=" (url) };
                }
                title { (render_text(&page.title)) " · " (site_title) }
                link rel="icon" href=(make_asset_url("icon.svg"));
                link rel="stylesheet" href=(make_asset_url("style.css"));
                script defer src=(make_asset_url("script.js")) {}
            }
            body {
                @if let Some(navigation) = &navigation { (render_header(navigation)) }
                main #content tabindex="-1" {
                    @if let Some(notice) = navigation.and_then(|it| it.notice) {
                        div.notice.warning[notice.is_warning] role="status" {
                            @for line in &notice.lines { p { (render_text(line)) } }
                        }
                    }
                    (page.body)
                }
            }
        }
    }
}

fn render_header(&Navigation { site, section, .. }: &Navigation<'_>) -> Html {
    html! {
        a.skip href="#content" { "Skip to content" }
        header {
            a.brand href="overview" { img src=(make_asset_url("icon.svg")) alt=""; (site.title) }
            nav aria-label="Sections" {
                @for (page, label) in SECTIONS {
                    a href=(page) aria-current=[(page == section).then_some("page")] { (label) }
                }
            }
            @if site.is_read_only { span.badge { "read-only" } }
            @if site.access.get_sign_in_method() == Some(SignInMethod::Form) {
                form method="post" action="sign-out" { button { "Sign out" } }
            }
        }
    }
}

//! An operator's main jobs, in Chromium.

use onceward::{Filter, QueueKind};
use onceward_dashboard::Access;
use serde_json::{Value, json};

use crate::fixture::{
    MARKUP, MOUNT_PATH, NOTES, TOKEN, TestSite, add_dead_letter, encode_parameter, make_id,
    wait_until,
};
use crate::http::serve_app;
use crate::webdriver::{Browser, ENTER, TAB};

fn make_url(site: &TestSite, page: &str) -> String {
    format!("http://{}{MOUNT_PATH}/{page}", site.address)
}

fn count_dead_letters(site: &TestSite) -> usize {
    site.engine.snapshot().unwrap().dead_letters(Filter::all()).count()
}

#[test]
#[ignore = "needs Chromium"]
fn an_operator_follows_a_link_and_repairs_the_store() {
    let site = TestSite::start_with(Access::token(TOKEN).unwrap(), |dashboard| dashboard);
    let browser = Browser::start();
    browser.open_url(&make_url(&site, "message?queue=orders&id=next"));
    browser.fill_field("token", TOKEN);
    browser.click("Sign in");
    let messages = browser.take_console_messages();
    assert!(messages.iter().all(|it| it.to_string().contains("401")), "{messages:?}");
    browser.assert_text(&format!("behind head{MARKUP}"));
    browser.click("head");
    browser.assert_text(&format!("Last error\n{MARKUP}"));
    browser.click("Retry now");
    browser.assert_text("1 retried.");
    let lease =
        site.engine.puller("orders").unwrap().receive_timeout(std::time::Duration::ZERO).unwrap();
    assert_eq!(lease.unwrap().id(), &make_id(&format!("head{MARKUP}")));

    browser.click("Dead letters");
    browser.fill_field("error", MARKUP);
    browser.click("Apply");
    browser.click("Replay…");
    browser.assert_text("Replay 2 dead letters?");
    browser.navigate_with(|| drop(browser.call("/back", json!({}))));
    assert_eq!(browser.evaluate("document.querySelector('[name=error]').value"), MARKUP);
    assert_eq!(count_dead_letters(&site), 3);
    browser.click("Replay…");
    browser.click("Replay 2");
    browser.assert_text("2 replayed.");
    assert_eq!(count_dead_letters(&site), 1);

    for link in ["Tables", "notes", "\"", "Edit…"] {
        browser.click(link);
    }
    browser.fill_field("value", "\"</textarea>\"");
    browser.click("Store the row");
    assert_eq!(site.engine.snapshot().unwrap().get(NOTES, MARKUP).unwrap().unwrap(), "</textarea>");

    browser.click("Schedules");
    browser.click("Pause");
    browser.assert_text(&format!("The schedule {MARKUP} is paused."));
    browser.click("Workflows");
    browser.click("\"");
    browser.assert_text("signal \"approved\"\nwaiting");
    assert_eq!(browser.take_console_messages(), [] as [Value; 0]);
}

#[test]
#[ignore = "needs Chromium"]
fn the_overview_updates_itself_and_the_pages_suit_a_keyboard_a_phone_and_dark_mode() {
    let (site, browser) = (TestSite::start(), Browser::start());
    browser.open_url(&make_url(&site, ""));
    site.engine.transact(|tx| add_dead_letter(tx, "dead-d", "declined")).unwrap();
    wait_until(|| browser.evaluate("document.querySelectorAll('figure svg').length") == 3);
    wait_until(|| browser.evaluate("document.body.innerText.includes('Dead letters\\n4')") == true);
    browser.assert_text("Dead letters\n4");

    let activate_with_keyboard = |text: &str| {
        let is_focused = || browser.evaluate("document.activeElement.textContent") == text;
        assert!(
            (0..60).any(|_| {
                browser.press_key(TAB);
                is_focused()
            }),
            "cannot reach {text:?}"
        );
        browser.navigate_with(|| browser.press_key(ENTER));
    };
    ["bank", "Pause"].into_iter().for_each(activate_with_keyboard);
    assert!(site.engine.select_queues([(QueueKind::Outbox, "bank")]).unwrap()[0].is_paused);

    let backgrounds = ["light", "dark"].map(|scheme| {
        browser.set_color_scheme(scheme);
        browser.evaluate("getComputedStyle(document.body).backgroundColor")
    });
    assert_ne!(backgrounds[0], backgrounds[1]);

    browser.set_viewport_width(360);
    let run_page = format!("run?id={}", encode_parameter(MARKUP));
    for page in [
        "overview",
        "queues",
        "messages",
        "message?queue=orders&id=next",
        "dead-letters",
        "schedules",
        "runs",
        &run_page,
        "table?table=notes",
    ] {
        browser.open_url(&make_url(&site, page));
        browser.assert_text("Overview");
        let overflow = browser.evaluate(
            "document.documentElement.scrollWidth - document.documentElement.clientWidth",
        );
        assert_eq!(overflow, 0, "{page}");
    }
    assert_eq!(browser.take_console_messages(), [] as [Value; 0]);

    browser.open_url(&make_url(&site, "overview"));
    site.engine.close().unwrap();
    wait_until(|| {
        browser.evaluate("document.body.innerText.includes('figures are stale')") == true
    });
}

#[test]
#[ignore = "needs Chromium"]
fn a_form_on_another_origin_changes_nothing() {
    let (site, browser) = (TestSite::start(), Browser::start());
    let target = make_url(&site, "change-messages?action=discard&count=3");
    let form = axum::response::Html(format!(
        "<form method=post action='{target}'><button>Submit</button></form>"
    ));
    browser.open_url(&format!(
        "http://{}",
        serve_app(axum::Router::new().fallback(async move || form))
    ));
    browser.click("Submit");
    browser.assert_text("nothing was changed");
    assert_eq!(count_dead_letters(&site), 3);
}

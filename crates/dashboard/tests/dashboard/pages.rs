//! What the pages show.

use std::collections::BTreeSet;

use onceward::testing::{Fault, Sim};
use onceward::{Destination, Envelope, Inbox};
use onceward_dashboard::Access;

use crate::fixture::{HOUR, MOUNT_PATH, NOTES, TestSite, add_dead_letter, make_id};
use crate::http::send_request;

/// Returns the URL and the body of every page that links lead to from the overview.
fn crawl_site(site: &TestSite) -> Vec<(String, String)> {
    let (mut seen, mut pages) = (BTreeSet::new(), Vec::new());
    let mut unvisited = vec!["overview".to_owned(), "tables?internal=on".to_owned()];
    while let Some(url) = unvisited.pop() {
        // One page for each set of parameter names, and for each queue, table and id.
        let identify = |pair: &str| match pair.split_once('=') {
            Some((name @ ("cause" | "exclude-reason" | "encoding" | "key"), _)) => name.to_owned(),
            _ => pair.to_owned(),
        };
        if url.starts_with('#')
            || !seen.insert(BTreeSet::from_iter(url.split(['?', '&']).map(identify)))
        {
            continue;
        }
        let response = site.get(&url);
        assert_eq!(response.status, 200, "{url}: {}", response.body);
        unvisited
            .extend(response.list_urls("href=\"").into_iter().chain(response.list_urls(" src=\"")));
        pages.push((url, response.body));
    }
    pages
}

#[test]
fn every_link_works_and_no_page_has_stored_markup_or_a_secret() {
    let pages = crawl_site(&TestSite::start());
    for (url, body) in &pages {
        assert!(!body.contains("<img id=") && !body.contains("hunter2"), "{url}: {body}");
    }
    let names = BTreeSet::from_iter(pages.iter().map(|(url, _)| url.split('?').next().unwrap()));
    let expected = "change-messages change-run change-schedule dead-letters delete-row icon.svg message \
        messages overview put-row queue queues row run runs schedules script.js style.css table tables";
    assert_eq!(Vec::from_iter(names).join(" "), expected);
    let count_redacted = |page| {
        pages
            .iter()
            .filter(|(url, body)| url.starts_with(page) && body.contains("[redacted]"))
            .count()
    };
    assert!(count_redacted("message?") > 0 && count_redacted("row?") > 0);
}

#[test]
fn a_read_only_dashboard_offers_and_accepts_no_change() {
    let site = TestSite::start_with(Access::anyone(), |dashboard| dashboard.read_only());
    for (url, body) in crawl_site(&site) {
        assert!(!body.contains("method=\"post\"") && !body.contains("…</a>"), "{url}: {body}");
    }
    for page in [
        "change-queue",
        "change-messages",
        "change-schedule",
        "change-run",
        "put-row",
        "delete-row",
    ] {
        site.post(&format!("{page}?queue=orders&action=pause"), "").assert_page(403, "read-only");
    }
    assert!(site.engine.queues().unwrap().iter().all(|queue| !queue.is_paused));
}

#[test]
fn the_mount_path_leads_to_the_overview_with_or_without_a_slash() {
    let site = TestSite::start();
    for (suffix, expected) in [("", "./store/overview"), ("/", "overview")] {
        let response = send_request(site.address, &format!("GET {MOUNT_PATH}{suffix}"), &[], "");
        assert_eq!(response.get_header("location"), Some(expected));
    }
}

#[test]
fn queues_and_messages_say_why_they_wait() {
    let site = TestSite::start();
    let overview = site.get("overview").assert_page(200, "breaker open, next probe in 1h");
    assert!(!overview.body.contains("onceward/schedules"));
    site.get("queues?internal=on").assert_page(200, "onceward/schedules");
    site.get("queue?kind=inbox&queue=orders").assert_page(200, "backoff, next attempt in");
    site.get("messages?wait-cause=ordering_key").assert_page(200, "behind <a");
    site.get("message?id=dead-c").assert_page(200, "declined");
    site.get("message?id=other").assert_page(200, "there is no record of");
}

#[test]
fn invalid_parameters_are_named() {
    let site = TestSite::start();
    for (url, status, text) in [
        ("messages?status=stuck", 400, "expected one of due, ready"),
        ("messages?since=yesterday", 400, "is not a valid since"),
        ("messages?after=%7B", 400, "is not a valid after"),
        ("messages?queue=ordres", 404, "there is no queue"),
        ("queues?after=18446744073709551615", 200, "No queues match"),
        ("queue?queue=orders", 400, "is missing"),
        ("row?table=notes&key=zz", 400, "is not a valid key"),
        ("change-messages?action=cancel&id=next&cause=rejected", 200, "No messages match"),
        ("dead-letters?wait-cause=paused", 200, "No dead letters match"),
        ("run?id=other", 404, "other"),
        ("change-messages?action=cancel&status=dead", 400, "can only be replayed or discarded"),
        ("queues/orders", 404, "no such page"),
    ] {
        site.get(url).assert_page(status, text);
    }
}

#[test]
fn paging_visits_each_message_queue_and_row_once() {
    let site = TestSite::start();
    for number in 0..60 {
        site.engine.add_destination(Destination::new(format!("item-{number}"))).unwrap();
    }
    let add_item = |tx: &mut onceward::Transaction, name: &str| {
        tx.send("orders", Envelope::new(make_id(name), "").with_deliver_at(tx.now() + HOUR))?;
        tx.put(NOTES, name, &String::new())?;
        add_dead_letter(tx, &format!("{name}-dead"), "no")
    };
    site.engine
        .transact(|tx| (0..60).try_for_each(|number| add_item(tx, &format!("item-{number}"))))
        .unwrap();
    for first_url in [
        "messages",
        "messages?status=scheduled",
        "messages?status=dead",
        "queues",
        "table?table=notes",
    ] {
        let (mut url, mut names) = (Some(first_url.to_owned()), Vec::new());
        while let Some(page) = url.map(|url| site.get(&url)) {
            names.extend(
                page.body
                    .split(">item-")
                    .skip(1)
                    .map(|it| it.split('<').next().unwrap().to_owned()),
            );
            url = page.list_urls("rel=\"next\" href=\"").pop();
        }
        assert_eq!((names.len(), BTreeSet::from_iter(&names).len()), (60, 60), "{first_url}");
    }
}

#[test]
fn pages_show_only_durable_state_and_report_a_stopped_or_closed_engine() {
    let sim = Sim::new(1);
    let site = TestSite::for_engine(
        sim.builder("store").inbox(Inbox::new("orders").pull()).open().unwrap(),
    );
    let stage_changes = |tx: &mut onceward::Transaction| {
        tx.send("orders", Envelope::new(make_id("unsynced"), ""))?;
        add_dead_letter(tx, "dead", "unsynced")?;
        tx.put(onceward::Table::<str, u64>::new("unsynced"), "key", &1)
    };
    drop(site.engine.submit(stage_changes).unwrap());
    for is_durable in [false, true] {
        for url in ["messages", "dead-letters", "tables"] {
            assert_eq!(site.get(url).body.contains("unsynced"), is_durable, "{url}");
        }
        sim.run_until_idle();
    }
    sim.disk().fail(Fault::Sync, "journal", 0);
    site.engine.pause("orders").unwrap_err();
    site.get("overview").assert_page(200, "The engine has stopped");
    drop(site.engine);
    let response = send_request(site.address, &format!("GET {MOUNT_PATH}/queues"), &[], "");
    response.assert_page(503, "Check that its service is running");
}

#[test]
fn a_chart_has_no_line_across_unsampled_time() {
    let site = TestSite::start();
    // The first request takes no sample, because rates are measured between two requests.
    site.get("overview");
    site.get("overview");
    std::thread::sleep(std::time::Duration::from_secs(6));
    assert_eq!(site.get("overview").body.matches("<polyline").count(), 3 * 2);
}

#[test]
fn a_change_is_not_confirmed_if_its_sync_fails() {
    let sim = Sim::new(0);
    let engine = sim.builder("store").inbox(Inbox::new("orders").pull()).open().unwrap();
    let site = TestSite::for_engine(engine);
    let url = site.get("queue?kind=inbox&queue=orders").find_url("action=pause");
    sim.run_until_idle();
    sim.disk().fail(Fault::Sync, "journal", 0);
    let response = site.send("POST", &url, &[("Sec-Fetch-Site", "same-origin")], "");
    assert_eq!(response.status, 500, "{response:?}");
}

//! What the forms change.

use onceward::{Backoff, ByteTable, Circuit, Engine, Envelope, Filter, Inbox, QueueKind, Reject};
use onceward_admin::request::change::Action;
use onceward_admin::request::list::{List, Selection};
use onceward_admin::request::secrets::SecretPolicy;
use onceward_admin::request::{Budget, Operation, Session};

use crate::fixture::{HOUR, MARKUP, NOTES, TestSite, add_dead_letter, encode_parameter, make_id};

fn list_dead_ids(site: &TestSite) -> Vec<String> {
    let view = site.engine.snapshot().unwrap();
    view.dead_letters(Filter::all())
        .map(|letter| letter.unwrap().message.id().to_string())
        .collect()
}

#[test]
fn a_bulk_change_reaches_only_the_dead_letters_that_were_counted() {
    let site = TestSite::start();
    let add_many = |tx: &mut _| {
        (0..2500).try_for_each(|it| add_dead_letter(tx, &format!("m{it}"), &format!("no m{it}")))
    };
    site.engine.transact(add_many).unwrap();
    let cause = encode_parameter("rejected: no {id}");
    let confirmation = site.get(&format!("change-messages?action=discard&cause={cause}"));
    let url =
        confirmation.assert_page(200, "Discard 2,500 dead letters permanently?").find_url("count=");
    site.engine.transact(|tx| add_dead_letter(tx, "later", "no later")).unwrap();

    site.post(&url.replace("count=2500", "count=2499"), "")
        .assert_page(409, "now selects 2,500 messages");
    site.post(&url, "").assert_page(200, "2,500 discarded.");
    assert_eq!(list_dead_ids(&site), ["dead-a", "dead-b", "dead-c", "later"]);
    site.post(&url, "").assert_page(200, "nothing was changed");
}

#[test]
fn a_refused_replay_is_reported_with_its_cause() {
    let site = TestSite::start();
    site.engine.transact(|tx| add_dead_letter(tx, "next", "declined")).unwrap();
    let url = site.get("change-messages?action=replay&reason=declined").find_url("count=2");
    site.post(&url, "")
        .assert_page(200, "1 refused, 1 replayed.")
        .assert_page(200, "next was refused: ");
    assert_eq!(list_dead_ids(&site), ["dead-a", "dead-b", "next"]);
}

#[test]
fn a_retry_behind_an_open_breaker_says_so_and_the_breaker_can_be_reset() {
    let site = TestSite::start();
    let retry_url = site.get("message?queue=bank&id=charge").find_url("action=retry");
    site.post(&retry_url, "").assert_page(200, "charge is still waiting: breaker open");
    let queue = site.get("queue?kind=outbox&queue=bank");
    site.post(&queue.find_url("action=pause"), "").assert_page(200, "Resume the queue.");
    site.post(&queue.find_url("action=reset-breaker"), "")
        .assert_page(200, "Closed the breaker of bank.");
    let stats = &site.engine.select_queues([(QueueKind::Outbox, "bank")]).unwrap()[0];
    assert_eq!((stats.is_paused, stats.circuit), (true, Some(Circuit::Closed)));
}

#[test]
fn a_cancelled_message_shows_what_has_become_of_it() {
    let site = TestSite::start();
    let confirmation =
        site.get(&site.get("message?queue=orders&id=next").find_url("action=cancel"));
    site.post(&confirmation.find_url("action=cancel"), "")
        .assert_page(200, "was cancelled in inbox");
}

#[test]
fn a_row_that_changes_after_it_was_shown_is_not_overwritten_or_deleted() {
    let site = TestSite::start();
    let row = site.get(&site.get("table?table=notes").find_url("row?table=notes&key="));
    let urls =
        ["put-row", "delete-row"].map(|page| site.get(&row.find_url(page)).find_url("version="));
    site.engine.transact(|tx| tx.put(NOTES, MARKUP, &"newer".to_owned())).unwrap();
    for url in urls {
        site.post(&url, "encoding=msgpack&value=1").assert_page(409, "the row has changed");
    }
    let add_url = "put-row?table=notes&new=on";
    let body = format!("encoding=msgpack&value=1&key1={}", encode_parameter(MARKUP));
    site.post(add_url, &body).assert_page(409, "a row with that key exists");
    site.post(add_url, "encoding=msgpack&value=%7B&key1=a")
        .assert_page(400, "not valid for the encoding");
    assert_eq!(site.engine.snapshot().unwrap().get(NOTES, MARKUP).unwrap().unwrap(), "newer");
}

#[test]
fn a_value_that_text_would_alter_is_edited_in_hexadecimal() {
    let site = TestSite::start();
    let half_as_f32 = [0xca, 0x3f, 0, 0, 0];
    for (value, digits) in [(&half_as_f32[..], "0xca3f000000"), (b"a\r\nb", "0x610d0a62")] {
        site.engine.transact(|tx| tx.put(ByteTable::new("raw"), b"k", value)).unwrap();
        site.get("put-row?table=raw&key=6b")
            .assert_page(200, digits)
            .assert_page(200, "selected>hex");
    }
}

#[test]
fn a_schedule_is_removed_and_a_run_is_terminated_after_confirmation() {
    let site = TestSite::start();
    let run_url = site.get("runs").find_url("run?id=");
    for (page, action, result) in [
        ("schedules", "action=remove", "No schedules"),
        (&run_url, "action=terminate", "terminated"),
    ] {
        let confirmation = site.get(&site.get(page).find_url(action));
        site.post(&confirmation.find_url(action), "").assert_page(200, result);
    }
    let run = onceward_workflow::get_run(&site.engine.snapshot().unwrap(), &make_id(MARKUP));
    assert_eq!(run.unwrap().unwrap().status, onceward_workflow::RunStatus::Terminated);
}

#[test]
fn a_change_refuses_unknown_and_empty_parameters() {
    let site = TestSite::start();
    site.post("change-queue?kind=inbox&queue=orders&action=pause&x=1", "")
        .assert_page(400, "is unknown");
    for (url, expected) in [
        ("change-messages?status=dead&action=discard&count=3&queu=ledger", "is unknown"),
        ("change-schedule?name=a&action=remove&x=1", "is unknown"),
        ("change-run?id=a&action=terminate&x=1", "is unknown"),
        ("put-row?table=notes&new=on&x=1", "is unknown"),
        ("delete-row?table=notes&kye=61", "is unknown"),
        ("change-messages?action=discard&count=3&reason=", "is empty"),
        ("change-messages?action=discard&count=3&exclude-reason=", "is empty"),
        ("change-messages?action=discard&count=3&status=pending", "only dead letters"),
    ] {
        site.get(url).assert_page(400, expected);
        site.post(url, "").assert_page(400, expected);
    }
    assert_eq!(list_dead_ids(&site).len(), 3);
    // The filter form sends its blank fields.
    site.get("messages?status=pending&reason=&exclude-reason=").assert_page(200, "id=next");
}

#[test]
fn a_cancellation_requires_an_id() {
    let site = TestSite::start();
    let url = "change-messages?action=cancel&queue=orders&count=100";
    site.get(url).assert_page(400, "cancel requires the parameter");
    site.post(url, "").assert_page(400, "cancel requires the parameter");
}

#[test]
fn a_bulk_retry_includes_retiring_messages() {
    let dir = tempfile::tempdir().unwrap();
    let inbox = Inbox::new("orders").pull().backoff(Backoff::new(HOUR, HOUR));
    let inbox = inbox.on_dead_letter(|_, _| Err("failed".into()));
    let site = TestSite::for_engine(Engine::builder(dir.path()).inbox(inbox).open().unwrap());
    let lease_message = |id| {
        let envelope = Envelope::new(make_id(id), "");
        site.engine
            .transact(|tx| tx.deliver("orders", envelope.clone().sent_at(tx.now())))
            .unwrap();
        site.engine.puller("orders").unwrap().receive_timeout(HOUR).unwrap().unwrap()
    };
    let lease = lease_message("retiring");
    site.engine.transact(|tx| tx.reject(&lease, Reject::new("declined"))).unwrap();
    let url = site.get("queue?kind=inbox&queue=orders").find_url("action=retry");
    site.get(&url).assert_page(200, "Retry 1 pending message now");

    let lease = lease_message("retrying");
    site.engine.transact(|tx| tx.abandon(&lease, "failed")).unwrap();
    let _lease = lease_message("ready");
    site.get(&url).assert_page(200, "Retry 2 pending messages now");
    site.get(&format!("{url}&status=retrying")).assert_page(200, "Retry 1 pending message now");
}

#[test]
fn a_bulk_retry_does_not_read_the_scheduled_messages() {
    let site = TestSite::start();
    let add_timer = |tx: &mut onceward::Transaction, index| {
        let timer = Envelope::new(make_id(&format!("timer-{index}")), "");
        tx.send("orders", timer.with_deliver_at(tx.now() + HOUR))
    };
    let timer_count = 2 * Budget::MAX_ITEM_COUNT;
    site.engine.transact(|tx| (0..timer_count).try_for_each(|it| add_timer(tx, it))).unwrap();
    let mut selection = Selection { queue: Some("orders".into()), ..Selection::default() };
    Action::Retry.narrow_selection(&mut selection);
    let request = List {
        selection: selection.into(),
        after: None,
        with_content: false,
        secrets: SecretPolicy::Redact,
        limit: None,
    };
    let page = request.run(&site.engine, &mut Session::default()).unwrap();
    assert_eq!((page.items.len(), page.next.is_none()), (1, true));
}

#[test]
fn the_row_form_detects_json_escapes_controls_and_selects_no_ambiguous_encoding() {
    let site = TestSite::start();
    for (value, selection, text) in [
        ("7", "selected>Choose an encoding", "is ambiguous"),
        ("50", "selected>json", ">50</textarea>"),
        ("\"a\u{202e}\"", "selected>json", "a\\u202e"),
        ("a\u{202e}", "selected>hex", "0x61e280ae"),
        ("a\u{1b}", "selected>hex", "0x611b"),
        ("a\n\tb", "selected>text", "a\n\tb"),
    ] {
        site.engine.transact(|tx| tx.put(ByteTable::new("raw"), b"k", value.as_bytes())).unwrap();
        site.get("put-row?table=raw&key=6b").assert_page(200, selection).assert_page(200, text);
    }
    site.post("put-row?table=raw&new=on", "key1=a&value=50&encoding=")
        .assert_page(400, "is missing");
}

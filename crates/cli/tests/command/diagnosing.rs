//! Finding why messages wait, and the commands that end a wait or repair a row.

use std::time::Duration;

use onceward::{
    Answer, Backoff, Blocking, Breaker, Destination, Engine, Inbox, Schedule, Table, Timestamp,
    Transaction,
};
use onceward_cli::ControlSocket;
use serde_json::json;

use crate::fixture::{
    TestStore, add_dead_letter, deliver_order, make_envelope, test_running_and_closed,
};

const HOUR: Duration = Duration::from_secs(3600);

/// The order `head` has failed, `next` is behind it, and `done` has been completed.
fn open_with_blocked_key() -> TestStore {
    let store = TestStore::open("store", |dir| {
        let orders = Inbox::new("orders").pull().backoff(Backoff::new(HOUR, HOUR));
        Engine::builder(dir).inbox(orders).control_socket()
    });
    let engine = store.engine();
    for id in ["done", "head", "next"] {
        engine.transact(|tx| deliver_order(tx, make_envelope(id).with_ordering_key("k"))).unwrap();
    }
    let receive =
        || engine.puller("orders").unwrap().receive_timeout(Duration::ZERO).unwrap().unwrap();
    let lease = receive();
    engine.transact(|tx| tx.complete(&lease)).unwrap();
    let lease = receive();
    engine.transact(|tx| tx.abandon(&lease, "timed out")).unwrap();
    store
}

#[test]
fn a_blocked_message_names_the_one_to_retry() {
    for is_running in [true, false] {
        let mut store = open_with_blocked_key();
        store.engine.take_if(|_| !is_running);
        let wait = &store.run_json("show next")[0]["wait_cause"];
        assert_eq!((&wait["name"], &wait["behind"]), (&json!("ordering_key"), &json!("head")));
        store.run("show next").assert_printed("wait cause behind head");
        assert!(store.run("list").stdout.contains("behind head"));
        let (cause, text) = match is_running {
            true => ("backoff", "backoff, next attempt in"),
            false => ("not_running", "service not running"),
        };
        assert!(store.run("status").stdout.contains(text));
        assert_eq!(
            store.run_for_ids(&format!("list --wait-cause {cause} --ordering-key k")),
            ["head"]
        );

        let refusal = store.run("retry --id next").assert_failure(6, "refused 1 of 1");
        assert!(refusal.stdout.contains("it is ready (behind head)"), "{refusal:?}");
        store.run("retry --queue orders").assert_failure(7, "retry 1 pending message now");
        store.run("retry --id head").assert_success().assert_printed("1 retried");
        store.run("retry --all --yes").assert_success().assert_printed("1 already_due");
        assert!(store.run_for_ids("list --wait-cause backoff").is_empty());
    }
}

#[test]
fn a_command_that_matches_nothing_gives_the_state_of_the_id() {
    let store = open_with_blocked_key();
    store.engine().transact(|tx| add_dead_letter(tx, make_envelope("bad"), "no")).unwrap();
    store.run("replay --id next").assert_failure(3, "is ready in inbox \"orders\" (behind head)");
    store.run("retry --id bad").assert_failure(3, "is dead in inbox \"orders\" (rejected)");
    store.run("show done").assert_failure(3, "was completed or discarded in inbox \"orders\"");
    store.run("cancel --id next").assert_success();
    store.run("cancel --id next").assert_failure(3, "was cancelled in inbox \"orders\"");
    store.run("show other").assert_failure(3, "there is no record of \"other\"");
    store.run("list dead --id head").assert_failure(0, "is retrying in inbox \"orders\"");
}

#[test]
fn a_send_is_retried_once_its_breaker_is_reset() {
    let mut store = TestStore::open("store", |dir| {
        let has_failed = std::sync::atomic::AtomicBool::new(false);
        let transport = Blocking::new(move |_| {
            match has_failed.swap(true, std::sync::atomic::Ordering::SeqCst) {
                false => Err("refused".into()),
                true => Ok(Answer::Accepted),
            }
        });
        let breaker = Breaker { failures: 1, open_for: 2 * HOUR, ..Breaker::default() };
        let bank = Destination::new("bank").transport(transport).backoff(Backoff::new(HOUR, HOUR));
        Engine::builder(dir).destination_with(bank.breaker(breaker)).control_socket()
    });
    let watch =
        store.engine().transact(|tx| tx.send_and_watch("bank", make_envelope("a"))).unwrap();
    while store.run_for_ids("list retrying --wait-cause breaker_open").is_empty() {}
    assert!(store.run("status").stdout.contains("breaker open, next probe in 1h"));
    store.run("retry --id a").assert_failure(0, "a is still waiting: breaker open");
    store.run("reset-breaker bnak").assert_failure(3, "bnak");
    store.run("reset-breaker bank").assert_success();
    assert!(watch.wait().unwrap().is_delivered());
    store.engine = None;
    store.run("reset-breaker bank").assert_failure(4, "the service is not running");
}

#[test]
fn dead_letters_are_grouped_and_selected_by_cause() {
    let seed = |tx: &mut Transaction| {
        (0..1200).try_for_each(|it| {
            add_dead_letter(tx, make_envelope(&format!("m{it}")), &format!("no:m{it}"))
        })?;
        add_dead_letter(tx, make_envelope("a"), "declined")?;
        add_dead_letter(tx, make_envelope("b"), "declined-twice")
    };
    test_running_and_closed(seed, |store| {
        let groups = store.run_json("causes");
        assert_eq!((groups.len(), &groups[0]["count"]), (3, &json!(1200)));
        assert_eq!(groups[0]["cause"], "rejected: no:{id}");
        assert_eq!(store.run_for_ids("list dead --reason declined"), ["a"]);
        let mut command =
            store.make_command("discard --yes --exclude-reason declined --exclude-reason");
        command.arg("rejected: no:{id}");
        crate::fixture::run_command(command, b"").assert_success().assert_printed("1 discarded");
        store.run("causes --queue ordres").assert_failure(3, "there is no queue");
    });
}

#[test]
fn timers_and_schedules_are_not_due_and_internal_queues_are_hidden() {
    let seed = |tx: &mut Transaction| {
        deliver_order(tx, make_envelope("now"))?;
        (0..1100).try_for_each(|it| {
            deliver_order(tx, make_envelope(&format!("t{it}")).with_deliver_at(Timestamp::MAX))
        })?;
        tx.set_schedule("orders", make_envelope("report"), &Schedule::every(HOUR))
    };
    test_running_and_closed(seed, |store| {
        let status = &store.run_json("status")[0];
        assert_eq!([&status["pending"], &status["due"], &status["scheduled"]], [1102, 1, 1100]);
        assert_eq!(status["internal"]["scheduled"], 1);
        assert!(!store.run("status").stdout.contains("onceward/schedules"));
        assert!(store.run("status --internal").stdout.contains("onceward/schedules"));
        assert_eq!(store.run_for_ids("list due"), ["now"]);
        assert_eq!(store.run_for_ids("list scheduled --internal").len(), 1101);
        store.run("cancel --all --yes").assert_success().assert_printed("1,101 cancelled");

        store.run("schedules pause report").assert_success().assert_printed("paused report");
        assert_eq!(store.run_json("schedules")[0]["paused"], true);
        store.run("schedules resume report").assert_success();
        assert!(store.run_json("schedules")[0]["next_tick"].is_string());
        store.run("schedules remove report").assert_failure(7, "--yes");
        store.run("schedules remove report --yes").assert_success();
        store.run("schedules pause report").assert_failure(3, "there is no schedule \"report\"");
    });
}

#[test]
fn a_row_is_written_in_its_tables_encoding_after_confirmation() {
    const COUNTS: Table<(String, u64), u64> = Table::new("counts");
    const RATIOS: Table<str, f32> = Table::new("ratios");
    let seed = |tx: &mut Transaction| {
        tx.put(RATIOS, "a", &0.5)?;
        tx.put(COUNTS, &("pen".to_owned(), 1), &5)
    };
    test_running_and_closed(seed, |store| {
        let get_count = |number| {
            store.engine().snapshot().unwrap().get(COUNTS, &("pen".to_owned(), number)).unwrap()
        };
        store
            .run("put counts pen 1 --value 300")
            .assert_failure(7, "replace 5 with 300 as msgpack");
        store
            .run("put counts pen 1 --value { --yes")
            .assert_failure(2, "not valid for the encoding");
        store.run("delete counts pen 1").assert_failure(7, "delete 5");
        assert_eq!(get_count(1), Some(5));
        store.run("put counts pen 2 --value 300 --yes").assert_success();
        store.run("delete counts pen 1 --yes").assert_success();
        assert_eq!([get_count(1), get_count(2)], [None, Some(300)]);
        store.run("delete counts pen 1 --yes").assert_failure(3, "has no key");
        store
            .run("put conuts pen --value 1 --yes")
            .assert_failure(3, "give --encoding to create it");
        store.run("put ratios a --value 0.1 --yes").assert_failure(2, "give --encoding");
        store.run("delete onceward-http/endpoints a --yes").assert_failure(2, "is internal");
    });
}

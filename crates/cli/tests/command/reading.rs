//! `status`, `list`, `show`, `get` and `scan`.

use std::time::Duration;

use onceward::testing::Sim;
use onceward::{Backoff, Inbox, Table, Timestamp, Transaction};
use onceward_cli::ControlSocket;
use serde_json::json;

use crate::fixture::{
    TestStore, add_dead_letter, deliver_order, make_builder, make_envelope, test_running_and_closed,
};

fn seed_each_status(tx: &mut Transaction) -> onceward::Result<()> {
    deliver_order(tx, make_envelope("a").with_subject("place").with_header("tenant", "acme"))?;
    deliver_order(tx, make_envelope("a/1"))?;
    deliver_order(tx, make_envelope("ab").with_deliver_at(Timestamp::MAX))?;
    tx.send("bank", make_envelope("charge"))?;
    add_dead_letter(tx, make_envelope("a"), "out of stock")?;
    add_dead_letter(tx, make_envelope("d").with_subject("place"), "no such customer")
}

#[test]
fn status_reports_the_depth_of_each_queue() {
    test_running_and_closed(seed_each_status, |store| {
        let status = &store.run_json("status")[0];
        assert_eq!(status["running"], store.engine.is_some());
        assert_eq!((&status["pending"], &status["dead"]), (&json!(4), &json!(2)));
        let queues = status["queues"].as_array().unwrap();
        let orders = queues.iter().find(|queue| queue["name"] == "orders").unwrap();
        assert_eq!((&orders["pending"], &orders["dead"]), (&json!(3), &json!(2)));
        assert_eq!(orders["oldest"], store.run_json("show a")[0]["sent_at"]);
        let table =
            store.run("status").assert_success().assert_printed("messages 4 pending, 2 dead");
        assert_eq!(table.stdout.contains("no transport"), store.engine.is_some());
    });
}

#[test]
fn each_filter_narrows_a_list() {
    test_running_and_closed(seed_each_status, |store| {
        for (arguments, ids) in [
            ("list", &["a", "a/1", "ab", "charge"][..]),
            ("list scheduled", &["ab"]),
            ("list --queue bank", &["charge"]),
            ("list --kind inbox --limit 2", &["a", "a/1"]),
            ("list --under a", &["a", "a/1"]),
            ("list --id a", &["a"]),
            ("list --subject place", &["a"]),
            ("list --before 1day", &[]),
            ("list dead", &["a", "d"]),
            ("list dead --error customer", &["d"]),
            ("list dead --since 1day --subject place", &["d"]),
            ("list dead --since 2999-01-01T00:00:00Z", &[]),
            ("list dead --kind outbox", &[]),
        ] {
            assert_eq!(store.run_for_ids(arguments), ids, "{arguments}");
        }
        store.run("list --queue ordres").assert_failure(3, "there is no queue \"ordres\"");
    });
}

#[test]
fn paginated_listings_return_each_item_once() {
    const NUMBERS: Table<u32, u32> = Table::new("numbers");
    let ids: Vec<_> = (0..1100).map(|number| format!("{number:04}")).collect();
    let seed = |tx: &mut Transaction| {
        (0..).zip(&ids).try_for_each(|(number, id)| {
            deliver_order(tx, make_envelope(id))?;
            tx.send("bank", make_envelope(id))?;
            tx.put(NUMBERS, &number, &number)?;
            add_dead_letter(tx, make_envelope(id), "no")
        })
    };
    test_running_and_closed(seed, |store| {
        assert_eq!(store.run_for_ids("list"), [&ids[..], &ids].concat());
        assert_eq!(store.run_for_ids("list dead"), ids);
        assert_eq!(store.run_for_ids("list dead --id 1099"), ["1099"]);
        let values = store.run_json("scan numbers").into_iter().map(|row| row["value"].clone());
        assert!(values.eq(0..1100));
    });
}

#[test]
fn show_finds_an_id_wherever_it_is_and_a_dead_letter_by_its_key() {
    test_running_and_closed(seed_each_status, |store| {
        let [pending, dead] = &store.run_json("show a")[..] else {
            panic!("expected two messages")
        };
        assert_eq!(pending["headers"], json!({"tenant": {"encoding": "text", "value": "acme"}}));
        assert_eq!(pending["payload"], json!({"encoding": "text", "value": "two pens"}));
        assert_eq!((&dead["reason"], &dead["code"]), (&json!("rejected"), &json!(7)));
        let by_key = format!("show {}", dead["key"].as_str().unwrap());
        assert_eq!(&store.run_json(&by_key)[0], dead);
        store
            .run(&by_key)
            .assert_printed("last error out of stock")
            .assert_printed("payload two pens");
        store.run("show z").assert_failure(3, "no message \"z\"");
    });
}

#[test]
fn a_stuck_message_is_listed_with_its_error() {
    let store = TestStore::open("store", |dir| {
        let hour = Duration::from_secs(3600);
        let inbox = Inbox::new("flaky").on_any(|_, _| Err("the database is down".into()));
        make_builder(dir).inbox(inbox.backoff(Backoff::new(hour, hour))).control_socket()
    });
    store.run("send flaky --id m").assert_success();
    let found = (0..6000).find_map(|_| {
        std::thread::sleep(Duration::from_millis(10));
        store.run_json("list retrying").pop()
    });
    let found = found.expect("the handler never ran");
    assert_eq!(found["last_error"], "the database is down");
    assert_eq!(found["attempts"], 1);
}

#[test]
fn state_is_read_by_typed_keys() {
    const STOCK: Table<str, u64> = Table::new("stock");
    const LINES: Table<(String, i32), Vec<String>> = Table::new("lines");
    let seed = |tx: &mut Transaction| {
        ["ink", "pen", "pencil", "quill"].iter().try_for_each(|key| tx.put(STOCK, key, &40))?;
        tx.put(LINES, &("ann".to_owned(), -1), &vec!["pen".to_owned()])?;
        tx.put(LINES, &("anna".to_owned(), 2), &vec![])
    };
    test_running_and_closed(seed, |store| {
        assert_eq!(store.run("scan").lines(), ["lines", "stock"]);
        assert_eq!(store.run("get stock pen").stdout, "40\n");
        assert_eq!(store.run("get stock pen -e hex").stdout, "0x28\n");
        assert_eq!(
            store.run("scan stock pen").lines()[1..],
            ["pen msgpack 40", "pencil msgpack 40"]
        );
        assert_eq!(store.run("get lines ann -1 -k text,i32").stdout, "[\"pen\"]\n");
        assert_eq!(
            store.run("scan lines ann -k text,i32").lines()[1..],
            ["ann -1 msgpack [\"pen\"]"]
        );
        store.run("get stock nib").assert_failure(3, "no key \"nib\"");
        store.run("get lines ann x -k text,i32").assert_failure(2, "\"x\" is no i32");
        store.run("get lines ann -k text,i32").assert_failure(2, "--key-type names 2");
        store.run("scan stok").assert_failure(3, "no table \"stok\"");
    });
}

#[test]
fn a_closed_store_expires_and_sends_nothing() {
    let store = TestStore::create_closed(|_| Ok(()));
    store.run("send orders --id late --expires-at 2000-01-01T00:00:00Z").assert_success();
    store.run("send bank --id late --expires-at 2000-01-01T00:00:00Z").assert_success();
    store.run("status").assert_printed("messages 2 pending, 0 dead");
    assert_eq!(store.run_for_ids("list ready"), ["late", "late"]);
}

#[test]
fn status_reports_why_the_engine_has_stopped() {
    let sim = Sim::new(1);
    let store = TestStore::open("store", |dir| {
        // The store is simulated, and only its socket is in the real directory.
        std::fs::create_dir(dir).unwrap();
        sim.threaded_builder(dir).inbox(Inbox::new("orders").pull()).control_socket()
    });
    sim.disk().halt_after(0);
    store.run("send orders --id a").assert_failure(8, "outcome unknown");
    let output = store.run("status").assert_failure(5, "the engine has stopped");
    assert!(output.lines()[0].starts_with("health STOPPED: "), "{output:?}");
}

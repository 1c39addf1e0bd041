//! `replay`, `discard`, `cancel`, `pause` and `resume`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use onceward::{Destination, Reject, Timestamp, Transaction};

use crate::fixture::{
    TestStore, add_dead_letter, deliver_order, make_envelope, seed_nothing, test_running_and_closed,
};

fn seed_three_dead_letters(tx: &mut Transaction) -> onceward::Result<()> {
    let dead_letters = [("a", "timeout"), ("b", "timeout"), ("c", "malformed")];
    dead_letters
        .into_iter()
        .try_for_each(|(id, reason)| add_dead_letter(tx, make_envelope(id), reason))
}

#[test]
fn replay_and_discard_change_only_selected_messages() {
    test_running_and_closed(seed_three_dead_letters, |store| {
        store.run("replay --error timeout --yes").assert_success().assert_printed("2 replayed");
        assert_eq!(store.run_for_ids("list"), ["a", "b"]);
        assert_eq!(store.run_for_ids("list dead"), ["c"]);
        store.run("discard --id c").assert_success().assert_printed("1 discarded");
        store.run("status").assert_printed("messages 2 pending, 0 dead");
        store.run("discard --id c").assert_failure(3, "no message matches");
        store.run("discard --all").assert_success();
    });
}

#[test]
fn a_bulk_change_requires_a_filter_and_confirmation() {
    test_running_and_closed(seed_three_dead_letters, |store| {
        store.run("discard --yes").assert_failure(2, "--all");
        store.run("discard --all --id a --yes").assert_failure(2, "cannot be used with");
        store.run("discard --all").assert_failure(7, "discard 3 dead letters");
        assert_eq!(store.run_for_ids("discard --error timeout --dry-run --yes"), ["a", "b"]);
        assert_eq!(store.run_for_ids("list dead"), ["a", "b", "c"]);
    });
}

#[test]
fn a_key_distinguishes_dead_letters_with_one_id() {
    let seed = |tx: &mut Transaction| {
        seed_three_dead_letters(tx).and(add_dead_letter(tx, make_envelope("a"), "again"))
    };
    test_running_and_closed(seed, |store| {
        store.run("discard --id a").assert_failure(7, "2 dead letters");
        let key = store.run_json("list dead --error again")[0]["key"].as_str().unwrap().to_owned();
        store.run(&format!("discard --key {key}")).assert_success();
        assert_eq!(store.run_for_ids("list dead"), ["a", "b", "c"]);
    });
}

#[test]
fn one_refusal_is_reported_and_stops_no_other() {
    let seed = |tx: &mut Transaction| {
        seed_three_dead_letters(tx).and(deliver_order(tx, make_envelope("b")))
    };
    test_running_and_closed(seed, |store| {
        let output = store.run("replay --all --yes --json").assert_failure(6, "refused 1 of 3");
        let results: Vec<_> =
            output.parse_json().iter().map(|line| line["result"].clone()).collect();
        assert_eq!(results, ["replayed", "refused", "replayed"]);
        assert_eq!(store.run_for_ids("list dead"), ["b"]);
    });
}

#[test]
fn a_change_spans_several_batches() {
    let seed = |tx: &mut Transaction| {
        (0..1100)
            .try_for_each(|number| add_dead_letter(tx, make_envelope(&number.to_string()), "no"))
    };
    test_running_and_closed(seed, |store| {
        store.run("replay --all --yes").assert_success().assert_printed("1,100 replayed");
        store.run("status").assert_printed("messages 1,100 pending, 0 dead");
    });
}

#[test]
fn cancel_removes_pending_messages_and_sends() {
    let seed = |tx: &mut Transaction| {
        deliver_order(tx, make_envelope("now"))?;
        deliver_order(tx, make_envelope("later").with_deliver_at(Timestamp::MAX))?;
        tx.send("bank", make_envelope("charge"))
    };
    test_running_and_closed(seed, |store| {
        assert_eq!(store.run_for_ids("cancel --status scheduled --yes"), ["later"]);
        assert_eq!(store.run_for_ids("cancel --id charge"), ["charge"]);
        assert_eq!(store.run_for_ids("list"), ["now"]);
    });
}

#[test]
fn a_pause_lasts_until_it_is_resumed() {
    test_running_and_closed(seed_nothing, |store| {
        let paused = || -> Vec<_> {
            let queues = store.engine().queues().unwrap().into_iter();
            queues.filter(|queue| queue.is_paused).map(|queue| queue.name).collect()
        };
        store.run("pause bank").assert_success();
        assert_eq!(paused(), ["bank"]);
        store.run("resume bank").assert_success();
        assert!(paused().is_empty());
        store.run("pause bnak").assert_failure(3, "\"bnak\"");
    });
}

#[test]
fn a_replayed_send_keeps_its_sent_at_without_as_new() {
    let store = TestStore::open_running(|tx| {
        ["kept", "new"].iter().try_for_each(|id| tx.send("bank", make_envelope(id)))
    });
    store.engine().remove_destination("bank").unwrap();
    store.engine().add_destination(Destination::new("bank")).unwrap();
    let dead = store.run_json("list dead");
    store.run("replay --id kept").assert_success();
    store.run("replay --id new --as-new").assert_success();
    let pending = store.run_json("list");
    assert_eq!(pending[0]["sent_at"], dead[0]["sent_at"]);
    assert_ne!(pending[1]["sent_at"], dead[1]["sent_at"]);
}

#[test]
fn replay_keeps_queue_order() {
    let store = TestStore::open_running(|tx| {
        ["first", "second"].iter().try_for_each(|id| deliver_order(tx, make_envelope(id)))
    });
    let puller = store.engine().puller("orders").unwrap();
    for lease in [(); 2].map(|()| puller.receive().unwrap()).iter().rev() {
        store.engine().transact(|tx| tx.reject(lease, Reject::new("no"))).unwrap();
    }
    assert_eq!(store.run_for_ids("list dead"), ["second", "first"]);
    assert_eq!(store.run_for_ids("replay --all --yes"), ["first", "second"]);
    assert_eq!(puller.receive().unwrap().id().as_str(), "first");
}

#[test]
fn an_empty_reason_is_not_a_filter() {
    let store = TestStore::open_running(seed_three_dead_letters);
    for option in ["--reason", "--exclude-reason"] {
        store.run(&format!("discard --yes {option}=")).assert_failure(2, "a value is required");
    }
    assert_eq!(store.run_for_ids("list dead"), ["a", "b", "c"]);
}

#[test]
fn a_replay_by_cause_or_id_sorts_only_the_matching_dead_letters() {
    let store = TestStore::open_running(seed_three_dead_letters);
    for (selection, expected_count) in [
        (r#"{"cause":"rejected: timeout"}"#, 2),
        (r#"{"cause":"rejected: timeout","reasons":["rejected"]}"#, 2),
        (r#"{"id":"c"}"#, 1),
    ] {
        let mut client = UnixStream::connect(store.dir.join("control.sock")).unwrap();
        writeln!(client, r#"{{"replay_order":{{"selection":{selection}}}}}"#).unwrap();
        let reply = BufReader::new(client).lines().next().unwrap().unwrap();
        assert_eq!(reply.matches(":orders").count(), expected_count, "{selection}: {reply}");
    }
}

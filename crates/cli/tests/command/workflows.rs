//! `workflow` and its subcommands.

use std::path::Path;
use std::time::Duration;

use onceward::{Builder, Engine, MessageId};
use onceward_cli::ControlSocket;
use onceward_workflow::{Signal, Workflow, Workflows};
use serde_json::json;

use crate::fixture::*;

const APPROVAL: Workflow<String, i64> = Workflow::new("approval");
const AMOUNT: Signal<i64> = Signal::new("amount");
const TEST_TIMEOUT: Duration = Duration::from_mins(2);

fn make_workflow_builder(dir: &Path) -> Builder {
    let workflows = Workflows::new().register(APPROVAL, async |ctx, step_name| {
        ctx.transact(&step_name, |_| Ok("noted".to_owned())).await?;
        Ok(ctx.receive(AMOUNT).await?)
    });
    workflows.install(Engine::builder(dir)).control_socket()
}

/// Runs a test on a running and on a closed store, with runs `a` to `c` and a suspended one.
fn test_with_runs(test: impl Fn(&mut TestStore)) {
    for is_running in [true, false] {
        let mut store = TestStore::open("store", make_workflow_builder);
        let engine = store.engine();
        let start = engine.transact_with(|tx| {
            for (id, step_name) in [("a", "note"), ("b", "note"), ("c", "red\u{1b}[31m")] {
                APPROVAL.start(tx, &MessageId::new(id)?, &step_name.into())?;
            }
            Workflow::<(), ()>::new("unknown").start(tx, &MessageId::new("stranded")?, &())
        });
        start.unwrap();
        engine.wait_idle(TEST_TIMEOUT).unwrap();
        drop(engine);
        store.engine.take_if(|_| !is_running);
        test(&mut store);
    }
}

/// Splits `arguments` at spaces, and inserts the store's directory after the first.
fn run_workflow_command(store: &TestStore, arguments: &str) -> CommandOutput {
    let (action, arguments) = arguments.split_once(' ').unwrap_or((arguments, ""));
    let mut command = make_command("workflow", action.as_ref());
    command.arg(&store.dir).args(arguments.split_terminator(' '));
    run_command(command, b"")
}

#[test]
fn runs_are_listed_and_shown_with_their_history() {
    test_with_runs(|store| {
        let run = |arguments| run_workflow_command(store, arguments).assert_success();
        assert_eq!(run("list --json").parse_json().len(), 4);
        assert_eq!(run("list running -n 2 --json").parse_json()[1]["id"], "b");
        let suspended = run("list suspended").lines();
        assert!(
            suspended[1].ends_with(r#"this engine has no workflow named "unknown""#),
            "{suspended:?}"
        );

        let [summary, started, step, wait] = &run("show a --json").parse_json()[..] else {
            panic!()
        };
        assert_eq!(summary["waiting_for"], json!({ "kind": "signal", "name": "amount" }));
        assert_eq!(
            (&started["value"]["value"], &step["value"]["value"]),
            (&json!("note"), &json!("noted"))
        );
        assert_eq!((&wait["event"], &wait["step"]), (&json!("step_started"), &json!(1)));
        let output = run("show c").assert_printed(r#"waiting for signal "amount""#);
        assert!(!output.stdout.contains('\u{1b}') && output.stdout.contains("[31m"));
    });
}

#[test]
fn runs_are_signalled_cancelled_terminated_resumed_and_removed() {
    test_with_runs(|store| {
        for (arguments, expected) in [
            ("signal a amount -7", "signalled a"),
            ("cancel b", "cancelling b"),
            ("terminate c --reason stuck", "terminated c"),
            ("resume stranded", "resuming stranded"),
        ] {
            run_workflow_command(store, arguments).assert_success().assert_printed(expected);
        }
        let engine =
            store.engine.get_or_insert_with(|| make_workflow_builder(&store.dir).open().unwrap());
        engine.wait_idle(TEST_TIMEOUT).unwrap();

        let run = |arguments| run_workflow_command(store, arguments).assert_success();
        run("show a").assert_printed("output -7");
        run("show c").assert_printed("error terminated: stuck");
        run("remove c");
        let runs = run("list --json").parse_json();
        let statuses: Vec<_> = runs.iter().map(|run| &run["status"]).collect();
        assert_eq!(statuses, ["completed", "cancelled", "suspended"]);
    });
}

#[test]
fn a_change_that_does_not_apply_has_an_exit_code_and_a_cause() {
    test_with_runs(|store| {
        for (arguments, code, expected_error) in [
            ("show nobody", 3, r#"there is no run with the id "nobody""#),
            ("cancel nobody", 3, r#"there is no run with the id "nobody""#),
            ("resume a", 6, "because it is running"),
            ("remove a", 6, "because it is running"),
            ("signal a amount seven", 2, "the value is not valid JSON"),
            ("list asleep", 2, "possible values: running"),
        ] {
            run_workflow_command(store, arguments).assert_failure(code, expected_error);
        }
    });
}

#[test]
fn an_empty_list_and_a_signal_to_a_closed_store_print_a_note() {
    test_with_runs(|store| {
        let run = |arguments| run_workflow_command(store, arguments).assert_success();
        assert!(run("list terminated").stderr.contains("No runs match."));
        assert_eq!(run("list terminated --json").stdout, "");
        let has_note = run("signal a amount 1").stderr.contains("the signal waits");
        assert_eq!(has_note, store.engine.is_none());
    });
}

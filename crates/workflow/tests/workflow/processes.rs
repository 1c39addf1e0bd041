//! The saga example in child processes: its output, and its effects on real files through kills.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, thread};

use onceward::{Engine, MessageId};
use onceward_workflow::*;

use crate::fixture::*;
use crate::saga_example::*;

/// The environment variable that passes the stores' parent directory to the child process.
const DIRECTORY_VARIABLE: &str = "ONCEWARD_TEST_STORE";
const INITIAL_BALANCE: u64 = 1_000_000;
const CLIENT_COUNT: u64 = 4;

/// Returns the shop, the warehouse and the payment service.
fn open_services(directory: &Path) -> [Engine; 3] {
    let [warehouse, payments] = ["stock", "funds"].map(|name| {
        let seed =
            onceward::Migration::transaction(|tx| Ok(tx.put(BALANCE, "left", &INITIAL_BALANCE)?));
        let builder = Engine::builder(directory.join(name)).migration("seed", seed);
        builder.inbox(make_account_inbox()).open().unwrap()
    });
    let links = [warehouse.link("account"), payments.link("account")];
    let builder = configure_shop(Engine::builder(directory.join("shop")), links);
    [Workflows::new().register(ORDER, order).install(builder).open().unwrap(), warehouse, payments]
}

fn make_test_command(ignored_test: &str) -> std::io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--exact", ignored_test, "--ignored", "--nocapture"]);
    Ok(command)
}

#[test]
#[ignore = "the child process of the output test"]
fn example_process() -> Result<()> {
    println!();
    crate::saga_example::main()
}

#[test]
fn the_example_ends_each_order_as_the_state_machine_does() -> TestResult {
    let output =
        String::from_utf8(make_test_command("processes::example_process")?.output()?.stdout)?;
    let expected = "
all-is-well: Confirmed; 8 pens are left, and ann has 70
too-many-pens: OutOfStock; 8 pens are left, and ann has 70
too-dear: Declined; 8 pens are left, and ann has 70
charged-late: TimedOut; 8 pens are left, and ann has 70
never-answered: TimedOut; 8 pens are left, and ann has 70
to reconcile: never-answered/run:";
    assert!(output.contains(expected), "{output}");
    assert!(output.contains("/payments: ask payments if it arrived"), "{output}");
    Ok(())
}

/// Runs orders, of which every third is declined, and prints each result, until it is killed.
#[test]
#[ignore = "the child process of the kill loop"]
fn shop_process() {
    let Some(directory) = env::var_os(DIRECTORY_VARIABLE) else { return };
    let [shop, _warehouse, _payments] = open_services(directory.as_ref());
    for client in 0..CLIENT_COUNT {
        let shop = shop.clone();
        thread::spawn(move || {
            for number in 0..u64::MAX {
                let id = parse_id(&format!("{}-{client}-{number}", std::process::id()));
                let price = if number % 3 == 0 { 2 * INITIAL_BALANCE } else { 7 };
                println!("finished {id} {}", ORDER.run(&shop, &id, &(2, price)).unwrap());
            }
        });
    }
    // Exit when stdin closes, so that this process does not outlive a failed parent.
    let _ = std::io::stdin().read(&mut [0]);
    std::process::exit(1);
}

#[test]
fn the_examples_effects_happen_once_through_real_kills() -> TestResult {
    let directory = tempfile::tempdir()?;
    let mut acknowledged: Vec<(MessageId, String)> = Vec::new();
    for round in 0..8 {
        let mut child = make_test_command("processes::shop_process")?
            .env(DIRECTORY_VARIABLE, directory.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let results = lines.by_ref().filter_map(|line| {
            let line = line.unwrap();
            let (id, stage) = line.split_once("finished ")?.1.split_once(' ')?;
            Some((parse_id(id), stage.to_owned()))
        });
        let results: Vec<_> = results.take(6 + round).collect();
        child.kill()?;
        child.wait()?;
        assert_eq!(results.len(), 6 + round, "the child process has failed");
        acknowledged.extend(results);
    }

    let [shop, warehouse, payments] = open_services(directory.path());
    let ids: Vec<_> =
        list_runs(&shop.snapshot()?, None, None)?.map(|run| run.unwrap().id).collect();
    let mut confirmed_count = 0;
    for id in &ids {
        let stage = shop.transact_with(|tx| ORDER.watch(tx, id))?.wait_timeout(TEST_TIMEOUT)?;
        confirmed_count += u64::from(stage == "Confirmed");
    }
    for (id, stage) in acknowledged {
        assert_eq!(ORDER.get_output(&shop.snapshot()?, &id)?, Some(stage));
    }
    shop.wait_idle(TEST_TIMEOUT)?;
    warehouse.wait_idle(TEST_TIMEOUT)?;
    assert!(0 < confirmed_count && confirmed_count < ids.len() as u64);
    for (engine, amount) in [(warehouse, 2), (payments, 7)] {
        assert_eq!(
            engine.snapshot()?.get(BALANCE, "left")?,
            Some(INITIAL_BALANCE - amount * confirmed_count)
        );
    }
    Ok(())
}

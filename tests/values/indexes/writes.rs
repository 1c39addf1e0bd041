//! Every write updates the indexes, or fails and stages nothing.

use std::assert_matches;
use std::sync::Barrier;

use onceward::testing::Sim;
use onceward::{
    Answer, Codec, Envelope, Error, Inbox, Index, MessageId, MessagePack, Raw, Reject, Result,
    Table, limits,
};

use super::*;

#[test]
fn puts_updates_and_removals_are_visible_in_their_transaction() -> Result<()> {
    let (sim, engine) = open_indexed(4)?;
    engine.transact(|tx| {
        tx.update(USERS, &0, |user| user.email = None)?;
        tx.update(USERS, &1, |user| user.email = Some("0@a".into()))?;
        tx.remove(USERS, &2)?;
        tx.put(USERS, &9, &make_user(2))?;
        tx.remove(USERS, &77)?;
        assert_eq!(collect_ids(tx.index_range(BY_EMAIL, ..)?)?, [1, 9, 3]);
        assert_eq!(tx.get_by(BY_EMAIL, "1@a")?, None);
        Ok(())
    })?;
    assert_indexes_match(&sim, engine)
}

#[test]
fn a_unique_violation_names_both_rows_and_stages_nothing() -> Result<()> {
    let (sim, engine) = open_indexed(4)?;
    engine.transact(|tx| {
        let error = tx.put(USERS, &1, &make_user(2)).unwrap_err();
        assert_eq!(
            error.to_string(),
            r#"unique index "by_email" of table "users" already has key "2@a", in row 2"#
        );
        assert_eq!(tx.get(USERS, &1)?, Some(make_user(1)));
        tx.put(USERS, &4, &make_user(4))
    })?;
    assert_eq!(find_id(&engine, "1@a")?, Some(1));
    assert_indexes_match(&sim, engine)
}

#[test]
fn concurrent_puts_of_one_unique_key_have_one_winner() -> Result<()> {
    let sim = Sim::new(1);
    let engine = sim.threaded_builder(STORE).index(BY_EMAIL).index(BY_TEAM).open()?;
    let barrier = Barrier::new(4);
    let put_user = |id: u32| {
        let mut is_first_run = true;
        engine.transact(|tx| {
            tx.put(USERS, &id, &make_user(0))?;
            if std::mem::take(&mut is_first_run) {
                barrier.wait();
            }
            Ok(())
        })
    };
    let results = std::thread::scope(|scope| {
        [0, 1, 2, 3].map(|id| scope.spawn(move || put_user(id))).map(|it| it.join().unwrap())
    });
    let is_violation = |result: &&Result<()>| matches!(result, Err(Error::UniqueViolation { .. }));
    assert_eq!(results.iter().filter(is_violation).count(), 3, "{results:?}");
    assert_indexes_match(&sim, engine)
}

#[test]
fn a_byte_table_maintains_the_indexes() -> Result<()> {
    let (sim, engine) = open_indexed(4)?;
    let mut encoded = Vec::new();
    MessagePack::encode(&make_user(8), &mut encoded).unwrap();
    engine.transact(|tx| {
        tx.put(RAW_USERS, &1_u32.to_be_bytes(), &encoded)?;
        tx.remove(RAW_USERS, &2_u32.to_be_bytes())?;
        assert_matches!(tx.put(RAW_USERS, &[0; 4], &encoded), Err(Error::UniqueViolation { .. }));
        assert_matches!(tx.put(RAW_USERS, &[0; 4], b"\xc1"), Err(Error::Decode { .. }));
        Ok(())
    })?;
    assert_eq!((find_id(&engine, "8@a")?, find_id(&engine, "2@a")?), (Some(1), None));
    assert_indexes_match(&sim, engine)
}

#[test]
fn a_savepoint_rolls_back_index_entries() -> Result<()> {
    let sim = create_store(4)?;
    let inbox = Inbox::new("signups").sink_match(
        |_| true,
        |_, context| {
            context.put(USERS, &1, &make_user(8))?;
            Err(Reject::new("declined").into())
        },
    );
    let engine = make_indexed_builder(&sim).inbox(inbox).open()?;
    let message = Envelope::new(MessageId::new("m")?, "").sent_at(engine.now());
    assert_matches!(engine.deliver("signups", &message)?, Answer::DeadLettered { .. });
    assert_eq!((find_id(&engine, "1@a")?, find_id(&engine, "8@a")?), (Some(1), None));
    assert_indexes_match(&sim, engine)
}

#[test]
fn a_covering_index_returns_the_current_value_of_any_size() -> Result<()> {
    const BLOBS: Table<u8, [u8], Raw> = Table::new("blobs");
    const UNIQUE: Index<u8, [u8], u8, Raw> =
        Index::unique(BLOBS, "unique", |&key, _| Some(key)).covering();
    const CONSTANT: Index<u8, [u8], u8, Raw> =
        Index::new(BLOBS, "constant", |_, _| Some(0)).covering();
    let sim = Sim::new(1);
    let builder = || sim.builder(STORE).index(UNIQUE).index(CONSTANT);
    for (byte, length) in (0..).zip([0, 1, 1, 512, 513, 513, 512, 0]) {
        let (engine, value) = (builder().open()?, vec![byte; length]);
        engine.transact(|tx| tx.put(BLOBS, &7, &value))?;
        let view = engine.snapshot()?;
        assert_eq!(view.get_by(UNIQUE, 7)?, Some((7, value.clone())));
        assert_eq!(view.index_range(CONSTANT, ..)?.collect::<Result<Vec<_>>>()?, [(7, value)]);
        drop((view, engine));
        assert_eq!(builder().verify()?.recomputed_indexes, 2);
    }
    Ok(())
}

const TEXTS: Table<str, str, Raw> = Table::new("texts");
const BY_TEXT: Index<str, str, str, Raw> = Index::new(TEXTS, "by_text", |_, text| {
    assert_ne!(text, "panic");
    Some(text.to_owned())
});

#[test]
fn a_panic_or_an_oversized_index_key_fails_only_that_put() -> Result<()> {
    let sim = Sim::new(1);
    let engine = sim.builder(STORE).index(BY_TEXT).open()?;
    // Each zero byte is escaped, so this is the longest possible entry.
    let longest = "\0".repeat(limits::KEY);
    engine.transact(|tx| {
        let error = tx.put(TEXTS, "a", "panic").unwrap_err().to_string();
        assert!(error.contains(r#"index "by_text" of table "texts" panicked"#), "{error}");
        let result = tx.put(TEXTS, "a", &"x".repeat(limits::KEY + 1));
        assert_matches!(result, Err(Error::TooLarge { field: "index key", .. }));
        assert_eq!(tx.key_type("texts")?, None);
        tx.put(TEXTS, &longest, &longest)?;
        tx.put(TEXTS, "b", "b")
    })?;
    engine.checkpoint()?;
    let page = engine.snapshot()?.index_range(BY_TEXT, ..)?.page(None, 1)?;
    assert_eq!(page.rows, [(longest.clone(), longest)]);
    let cursor = page.next.unwrap().to_string().parse()?;
    assert_eq!(engine.snapshot()?.index_range(BY_TEXT, ..)?.page(Some(&cursor), 9)?.rows.len(), 1);
    drop(engine);
    assert_eq!(sim.builder(STORE).index(BY_TEXT).verify()?.rows, 2);
    Ok(())
}

#[test]
fn a_put_over_the_transaction_limit_stages_no_entry() -> Result<()> {
    const BY_LENGTH: Index<str, str, u64, Raw> =
        Index::unique(TEXTS, "by_length", |_, text| Some(text.len() as u64));
    let engine = Sim::new(1).builder(STORE).index(BY_LENGTH).open()?;
    let text = "x".repeat(limits::VALUE);
    let result = engine.transact(|tx| {
        tx.put(TEXTS, "a", &text)?;
        let result = tx.put(TEXTS, "b", &text[1..]);
        assert_matches!(result, Err(Error::TooLarge { field: "transaction", .. }));
        assert_eq!(tx.get_by(BY_LENGTH, limits::VALUE as u64 - 1)?, None);
        result
    });
    assert!(result.is_err());
    Ok(())
}

#[test]
fn a_row_whose_key_can_no_longer_be_computed_can_be_replaced() -> Result<()> {
    const LENIENT: Index<str, str, str, Raw> =
        Index::new(TEXTS, "by_text", |_, text| Some(text.to_owned()));
    let sim = Sim::new(1);
    sim.builder(STORE)
        .index(LENIENT)
        .open()?
        .transact(|tx| ["a", "b"].iter().try_for_each(|key| tx.put(TEXTS, key, "panic")))?;
    let engine = sim.builder(STORE).index(BY_TEXT).open()?;
    let first_row = engine.snapshot()?.index_range(BY_TEXT, ..)?.next();
    assert_matches!(first_row, Some(Err(Error::Callback { .. })));
    engine.transact(|tx| tx.put(TEXTS, "a", "fixed").and_then(|()| tx.remove(TEXTS, "b")))?;
    let rows: Vec<_> = engine.snapshot()?.index_range(BY_TEXT, ..)?.collect::<Result<_>>()?;
    assert_eq!(rows, [("a".into(), "fixed".into())]);
    Ok(())
}

//! Migrations run once, resume after a crash, and keep key types and indexes consistent.

use std::assert_matches;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use onceward::testing::Sim;
use onceward::{Builder, Engine, Error, Index, Json, KeyType, Migration, Raw, Result, Table};

use crate::indexes::{
    BY_EMAIL, LARGE_ROW_COUNT, RAW_USERS, TIMEOUT, USERS, User, assert_indexes_match, create_store,
    find_id, make_builder, make_indexed_builder, make_user,
};

const COUNTS: Table<str, u64> = Table::new("counts");
const EMAILS: Table<u32, String, Json> = Table::new("users");
const PEOPLE: Table<u32, User> = Table::new("people");

/// Returns a migration that appends `digit` to a number.
fn append_digit(digit: u64) -> Migration {
    Migration::transaction(move |tx| {
        tx.update(COUNTS, "digits", |digits| *digits = *digits * 10 + digit)?;
        Ok(())
    })
}

fn add_migrations(builder: Builder, digits: &[u64]) -> Builder {
    digits
        .iter()
        .fold(builder, |builder, &digit| builder.migration(digit.to_string(), append_digit(digit)))
}

fn read_digits(engine: &Engine) -> Result<Option<u64>> {
    engine.snapshot()?.get(COUNTS, "digits")
}

fn keep_even_emails() -> Migration {
    Migration::rewrite(USERS, EMAILS, |id, user| Ok(user.email.filter(|_| id % 2 == 0)))
}

fn create_indexed_store() -> Result<Sim> {
    let sim = create_store(LARGE_ROW_COUNT)?;
    make_indexed_builder(&sim).open()?.wait_idle(TIMEOUT)?;
    Ok(sim)
}

fn count_rows(engine: &Engine, table: &str) -> Result<usize> {
    Ok(engine.snapshot()?.range(onceward::ByteTable::new(table), ..)?.count())
}

#[test]
fn each_migration_runs_once_in_order_and_before_on_open() -> Result<()> {
    let sim = Sim::new(1);
    let open = |digits| read_digits(&add_migrations(make_builder(&sim), digits).open()?);
    assert_eq!(open(&[2, 1])?, Some(21));
    assert_eq!(open(&[2, 1])?, Some(21));
    assert_eq!(open(&[3, 2, 1])?, Some(213));
    let builder =
        make_builder(&sim).on_open(|it| read_digits(it).map(|it| assert_eq!(it, Some(2134))));
    add_migrations(builder, &[3, 2, 1, 4]).open().map(drop)
}

#[test]
fn a_store_with_an_undeclared_migration_opens_only_passively() -> Result<()> {
    let sim = Sim::new(1);
    add_migrations(make_builder(&sim), &[1, 2]).open()?.backup("backup")?;
    make_builder(&sim).salvage("salvaged")?;
    for directory in [crate::STORE, "backup", "salvaged"] {
        let result = add_migrations(sim.builder(directory), &[1, 3]).open();
        assert_matches!(result, Err(Error::UnknownMigration(name)) if name == "2");
        let passive = add_migrations(sim.builder(directory), &[3]).open_passive()?;
        assert_eq!(read_digits(&passive)?, Some(12));
    }
    Ok(())
}

#[test]
fn invalid_declarations_fail_open() {
    let sim = Sim::new(1);
    assert_matches!(
        add_migrations(make_builder(&sim), &[1, 1]).open(),
        Err(Error::InvalidOptions(_))
    );
    let open = |name: &str, migration| make_builder(&sim).migration(name, migration).open();
    assert_matches!(open("", append_digit(1)), Err(Error::Empty("migration name")));
    assert_matches!(open("m", Migration::drop_table("")), Err(Error::Empty("table name")));
    assert_matches!(open("m", Migration::rename_table("a", "a")), Err(Error::InvalidOptions(_)));
    let rewrite = Migration::rewrite(USERS, PEOPLE, |_, user| Ok(Some(user)));
    assert_matches!(open("m", rewrite), Err(Error::InvalidOptions(_)));
}

#[test]
fn a_migration_that_fails_changes_nothing() -> Result<()> {
    let sim = create_indexed_store()?;
    make_indexed_builder(&sim).open()?.transact(|tx| tx.put(COUNTS, "a", &1))?;
    let fail_late = |fail: fn() -> Result<(), &'static str>| {
        Migration::rewrite(USERS, EMAILS, move |id, user| {
            if id == 1900 {
                fail()?;
            }
            Ok(user.email)
        })
    };
    let signed: Table<i32, User> = Table::new("users");
    let cases = [
        (fail_late(|| Err("no email")), "row 1900: no email"),
        (fail_late(|| panic!("a bug")), "row 1900: panicked: a bug"),
        (Migration::rewrite(EMAILS, EMAILS, |_, it| Ok(Some(it))), "row 0: cannot decode a value"),
        (Migration::rewrite(signed, signed, |_, _| Ok(None)), "table \"users\" has key type u32"),
        (Migration::rename_table("users", "counts"), "table \"counts\" already has rows"),
        (
            Migration::transaction(|tx| {
                tx.remove(USERS, &1)?;
                Ok(tx.get_by(BY_EMAIL, "2@a").map(drop)?)
            }),
            "index \"by_email\" of table \"users\" is not ready",
        ),
    ];
    for (migration, expected) in cases {
        let error = make_indexed_builder(&sim).migration("m", migration).open().unwrap_err();
        let expected = format!("migration \"m\" failed: {expected}");
        assert!(error.to_string().starts_with(&expected), "{error}");
    }
    let engine = make_indexed_builder(&sim).open()?;
    assert_eq!(count_rows(&engine, "users")?, LARGE_ROW_COUNT as usize);
    assert_indexes_match(&sim, engine)
}

#[test]
fn a_rewrite_converts_and_removes_rows_and_rebuilds_indexes() -> Result<()> {
    const BY_NEW_EMAIL: Index<u32, String, str, Json> =
        Index::unique(EMAILS, "by_email", |_, email| Some(email.clone()));
    let sim = create_indexed_store()?;
    let builder = || make_builder(&sim).index(BY_NEW_EMAIL).migration("m", keep_even_emails());
    let engine = builder().open()?;
    let view = engine.snapshot()?;
    assert_eq!(view.get(RAW_USERS, &[0, 0, 0, 2])?.as_deref(), Some(&b"\"2@a\""[..]));
    assert_eq!(view.get_by(BY_NEW_EMAIL, "1998@a")?, Some((1998, "1998@a".into())));
    assert_eq!(view.get_by(BY_NEW_EMAIL, "1001@a")?, None);
    drop((view, engine));
    assert_eq!(builder().verify()?.rows, u64::from(LARGE_ROW_COUNT / 2));
    Ok(())
}

#[test]
fn a_transaction_leaves_the_indexes_of_its_tables_rebuilt() -> Result<()> {
    let sim = create_indexed_store()?;
    let migration = Migration::transaction(|tx| Ok(tx.put(USERS, &1000, &make_user(7777))?));
    let engine = make_indexed_builder(&sim).migration("m", migration).open()?;
    assert_eq!(find_id(&engine, "7777@a")?, Some(1000));
    assert_indexes_match(&sim, engine)
}

#[test]
fn a_rewrite_commits_in_bounded_batches() -> Result<()> {
    const BLOBS: Table<u32, [u8; 1 << 18], Raw> = Table::new("users");
    // The new values total more than the transaction limit.
    let sim = create_store(260)?;
    let migration = Migration::rewrite(USERS, BLOBS, |_, _| Ok(Some([0; _])));
    let open = move || sim.builder(crate::STORE).migration("m", migration).open();
    let thread = std::thread::Builder::new().stack_size(32 << 20).spawn(open).unwrap();
    assert_eq!(count_rows(&thread.join().unwrap()?, "users")?, 260);
    Ok(())
}

#[test]
fn a_rename_moves_the_key_type_and_the_indexes() -> Result<()> {
    static CALL_COUNT: AtomicU32 = AtomicU32::new(0);
    const PEOPLE_BY_EMAIL: Index<u32, User, str> = Index::unique(PEOPLE, "by_email", |_, user| {
        CALL_COUNT.fetch_add(1, Ordering::Relaxed);
        user.email.clone()
    });
    let sim = create_indexed_store()?;
    let engine = make_builder(&sim)
        .index(PEOPLE_BY_EMAIL)
        .migration("read", Migration::transaction(|tx| Ok(tx.get(USERS, &0).map(drop)?)))
        .migration("rename", Migration::rename_table("users", "people"))
        .open()?;
    assert!(CALL_COUNT.load(Ordering::Relaxed) < 100, "the index was rebuilt");
    let view = engine.snapshot()?;
    assert_eq!(view.tables()?, ["people"]);
    assert_eq!(view.key_type("people")?, Some(KeyType::Unsigned(4)));
    assert_eq!(view.get_by(PEOPLE_BY_EMAIL, "1999@a")?, Some((1999, make_user(1999))));
    // The old name is a new table, which records its key type again.
    engine.transact(|tx| tx.put(USERS, &1, &make_user(1)))?;
    assert_eq!(engine.snapshot()?.key_type("users")?, Some(KeyType::Unsigned(4)));
    Ok(())
}

#[test]
fn a_dropped_table_leaves_no_rows_key_type_or_index_entries() -> Result<()> {
    let sim = create_indexed_store()?;
    let engine =
        make_indexed_builder(&sim).migration("m", Migration::drop_table("users")).open()?;
    assert_eq!(engine.snapshot()?.tables()?, [""; 0]);
    assert_eq!(find_id(&engine, "1000@a")?, None);
    assert_indexes_match(&sim, engine)?;
    let engine = make_builder(&sim).migration("m", Migration::drop_table("users")).open()?;
    engine.transact(|tx| tx.put(RAW_USERS, &[0; 4], b""))?;
    assert_eq!(engine.snapshot()?.key_type("users")?, None);
    Ok(())
}

#[test]
fn an_interrupted_rewrite_resumes_first_and_excludes_other_writers() -> Result<()> {
    let sim = create_store(LARGE_ROW_COUNT)?;
    let call_count = Arc::new(AtomicU32::new(0));
    let make_rewrite = || {
        let (sim, call_count) = (sim.clone(), call_count.clone());
        Migration::rewrite(USERS, USERS, move |_, user| {
            // Half way through the second pass, which is the one that writes.
            if call_count.fetch_add(1, Ordering::Relaxed) == LARGE_ROW_COUNT * 3 / 2 {
                sim.crash();
            }
            Ok(Some(User { level: user.level + 10, ..user }))
        })
    };
    let result = make_builder(&sim).migration("m", make_rewrite()).open();
    assert_matches!(result, Err(Error::MigrationFailed { .. }));

    assert_matches!(make_builder(&sim).open(), Err(Error::UnknownMigration(_)));
    let result = make_builder(&sim).migration("m", append_digit(1)).open();
    assert_matches!(result, Err(Error::MigrationUnfinished(_)));
    let result = make_builder(&sim).open_passive()?.transact(|tx| tx.remove(USERS, &0));
    assert_matches!(result, Err(Error::MigrationUnfinished(_)));

    let check_levels = Migration::transaction(|tx| {
        for row in tx.range(USERS, ..)? {
            let (id, user) = row?;
            assert_eq!(user.level, make_user(id).level + 10);
        }
        Ok(())
    });
    make_builder(&sim).migration("check", check_levels).migration("m", make_rewrite()).open()?;
    assert!(call_count.load(Ordering::Relaxed) < LARGE_ROW_COUNT * 5 / 2, "{call_count:?}");
    Ok(())
}

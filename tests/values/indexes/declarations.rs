//! Engines whose declarations differ from the stored indexes, and copies of a store.

use std::assert_matches;

use onceward::{Error, Index, Result, Table};

use super::*;

#[test]
fn invalid_declarations_fail_open() -> Result<()> {
    let sim = create_store(1)?;
    assert_matches!(
        make_indexed_builder(&sim).index(BY_TEAM).open(),
        Err(Error::InvalidOptions(_))
    );
    let unnamed: Index<u32, User, u8> = Index::new(USERS, "", |_, _| None);
    assert_matches!(make_builder(&sim).index(unnamed).open(), Err(Error::Empty("index name")));
    let signed: Index<i32, User, u8> = Index::new(Table::new("users"), "signed", |_, _| None);
    assert_matches!(make_builder(&sim).index(signed).open(), Err(Error::KeyTypeMismatch { .. }));
    Ok(())
}

#[test]
fn a_query_requires_the_declared_definition() -> Result<()> {
    let sim = create_store(1)?;
    let engine = make_builder(&sim).index(BY_EMAIL).open()?;
    let view = engine.snapshot()?;
    assert_matches!(view.index_range(BY_TEAM, ..), Err(Error::IndexNotDeclared { .. }));
    assert_matches!(view.get_by(BY_EMAIL.version(1), "0@a"), Err(Error::IndexNotDeclared { .. }));
    Ok(())
}

#[test]
fn a_build_without_the_declaration_drops_the_index() -> Result<()> {
    let (sim, engine) = open_indexed(300)?;
    drop(engine);
    let engine = make_builder(&sim).open()?;
    engine.transact(|tx| tx.put(USERS, &150, &make_user(777)))?;
    drop(engine);
    assert_eq!(make_builder(&sim).verify()?.undeclared_indexes, 0);

    let engine = make_indexed_builder(&sim).open()?;
    assert_eq!((find_id(&engine, "777@a")?, find_id(&engine, "150@a")?), (Some(150), None));
    assert_indexes_match(&sim, engine)
}

#[test]
fn the_entries_of_a_dropped_index_are_removed() -> Result<()> {
    const SECRET: Index<u32, User, str> =
        Index::new(USERS, "x", |id, _| Some(format!("secret{id}")));
    let sim = create_store(500)?;
    let backup_has_entries = |engine: Engine, directory: &str| {
        sim.run_until_idle();
        engine.backup(directory)?;
        let bytes = sim.disk().read(format!("{directory}/index")).unwrap();
        Ok::<_, Error>(bytes.array_windows().any(|window| window == b"secret"))
    };
    assert!(backup_has_entries(make_builder(&sim).index(SECRET).open()?, "before")?);
    assert!(!backup_has_entries(make_builder(&sim).open()?, "after")?);
    Ok(())
}

const TOKENS: Table<str, u8> = Table::new("tokens");
const KEPT: Index<str, u8, u8> = Index::new(TOKENS, "kept", |_, _| Some(0));
const UNFINISHED: Index<str, u8, u8> = Index::new(TOKENS, "unfinished", |_, _| Some(0));
const LIVE_TOKENS: [&str; 2] = ["first", "the last"];

/// Returns an engine in which a dropped index and a backfill's position hold removed keys.
fn open_with_removed_tokens(sim: &Sim) -> Result<Engine> {
    const DROPPED: Index<str, u8, u8> = Index::new(TOKENS, "dropped", |_, _| Some(0));
    let keys: Vec<_> = (0..LARGE_ROW_COUNT).map(|number| format!("secret{number:030}")).collect();
    let engine = make_builder(sim).index(KEPT).index(DROPPED).open()?;
    let all_keys = Vec::from_iter(keys.iter().map(String::as_str).chain(LIVE_TOKENS));
    engine.transact(|tx| all_keys.iter().try_for_each(|key| tx.put(TOKENS, *key, &0)))?;
    drop(engine);
    // No background task runs.
    let engine = make_builder(sim).index(KEPT).index(UNFINISHED).open()?;
    assert_matches!(
        engine.snapshot()?.index_range(UNFINISHED, ..),
        Err(Error::IndexNotReady { .. })
    );
    engine.transact(|tx| keys.iter().try_for_each(|key| tx.remove(TOKENS, key)))?;
    Ok(engine)
}

/// Checks the files in `directory`, and the indexes of the store that they hold.
fn assert_only_live_tokens(sim: &Sim, directory: &str) -> Result<()> {
    let paths =
        Vec::from_iter(sim.disk().files().into_iter().filter(|it| it.starts_with(directory)));
    assert!(!paths.is_empty());
    for path in paths {
        let bytes = sim.disk().read(&path).unwrap();
        assert!(!bytes.array_windows().any(|window| window == b"secret"), "{path:?}");
    }
    let make_builder = || sim.builder(directory).index(KEPT).index(UNFINISHED);
    assert_eq!(make_builder().verify()?.recomputed_indexes, 2);
    let engine = make_builder().open()?;
    for index in [KEPT, UNFINISHED] {
        let rows: Vec<_> = engine.snapshot()?.index_range(index, ..)?.collect::<Result<_>>()?;
        assert_eq!(rows, LIVE_TOKENS.map(|key| (key.to_owned(), 0)));
    }
    Ok(())
}

#[test]
fn compaction_erases_removed_rows_from_dropped_and_unfinished_indexes() -> Result<()> {
    let sim = Sim::new(1);
    let engine = open_with_removed_tokens(&sim)?;
    engine.compact()?;
    sim.crash();
    drop(engine);
    assert_only_live_tokens(&sim, STORE)
}

#[test]
fn a_backup_has_no_removed_rows_in_dropped_and_unfinished_indexes() -> Result<()> {
    let sim = Sim::new(1);
    open_with_removed_tokens(&sim)?.backup("backup")?;
    assert_only_live_tokens(&sim, "backup")
}

#[test]
fn a_passive_engine_writes_only_if_it_declares_the_indexes() -> Result<()> {
    let (sim, engine) = open_indexed(4)?;
    drop(engine);
    let engine = make_builder(&sim).index(BY_EMAIL).open_passive()?;
    assert_eq!(find_id(&engine, "1@a")?, Some(1));
    for result in [put_users(&engine, 5..6), engine.transact(|tx| tx.remove(RAW_USERS, &[0; 4]))] {
        assert_matches!(result, Err(Error::IndexNotDeclared { index, .. }) if index == "by_team");
    }
    engine.transact(|tx| tx.put(Table::<u32, u32>::new("other"), &1, &1))?;
    drop(engine);
    let engine = make_indexed_builder(&sim).open_passive()?;
    put_users(&engine, 5..6)?;
    assert_indexes_match(&sim, engine)
}

#[test]
fn an_unchanged_declaration_commits_nothing() -> Result<()> {
    let count_commits = |sim: &Sim, builder: fn(&Sim) -> Builder| {
        builder(sim).open()?.wait_idle(TIMEOUT)?;
        let before = builder(sim).verify()?.commits;
        builder(sim).open()?.wait_idle(TIMEOUT)?;
        Ok::<_, Error>(builder(sim).verify()?.commits - before)
    };
    let sim = create_store(100)?;
    assert_eq!(count_commits(&sim, make_builder)?, count_commits(&sim, make_indexed_builder)?);
    Ok(())
}

#[test]
fn a_changed_extractor_is_detected() -> Result<()> {
    const UPPERCASE: Index<u32, User, str> =
        Index::unique(USERS, "by_email", |_, user| Some(user.email.as_ref()?.to_uppercase()));
    /// Differs from `BY_EMAIL` only for a row that `open` does not sample.
    const SPARSE: Index<u32, User, str> =
        Index::unique(USERS, "by_email", |&id, user| user.email.clone().filter(|_| id != 50));
    let (sim, engine) = open_indexed(100)?;
    drop(engine);
    let assert_mismatch = |error: Error| {
        let expected = r#"index "by_email" of table "users" does not match row 50"#;
        assert!(error.to_string().contains(expected), "{error}");
    };
    assert_mismatch(make_builder(&sim).index(SPARSE).verify().unwrap_err());
    let look_up =
        |index, key| make_builder(&sim).index(index).open()?.snapshot()?.get_by(index, key);
    assert_mismatch(look_up(SPARSE, "50@a").unwrap_err());
    assert_eq!(look_up(SPARSE.version(1), "50@a")?, None);
    assert_mismatch(make_builder(&sim).index(BY_EMAIL.version(1)).verify().unwrap_err());
    assert_eq!(look_up(UPPERCASE.version(1), "50@A")?, Some((50, make_user(50))));
    Ok(())
}

#[test]
fn a_backup_has_the_indexes_and_a_salvage_rebuilds_them() -> Result<()> {
    let (sim, engine) = open_indexed(LARGE_ROW_COUNT)?;
    engine.wait_for_index(BY_EMAIL, TIMEOUT)?;
    engine.backup("backup")?;
    drop(engine);
    assert!(make_builder(&sim).salvage("salvaged")?.is_whole());
    for (directory, index_count) in [("backup", 2), ("salvaged", 0)] {
        assert_eq!(sim.builder(directory).verify()?.undeclared_indexes, index_count);
        let builder = || sim.builder(directory).index(BY_EMAIL).index(BY_TEAM);
        assert_eq!(find_id(&builder().open()?, "1999@a")?, Some(1999));
        assert_eq!(builder().verify()?.recomputed_indexes, 2);
    }
    Ok(())
}

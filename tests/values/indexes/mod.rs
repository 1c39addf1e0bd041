//! Secondary indexes always agree with their tables.

mod backfill;
mod declarations;
mod queries;
mod writes;

use std::ops::Range;
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{Builder, ByteTable, Engine, Index, Result, Table};
use serde::{Deserialize, Serialize};

use crate::STORE;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub email: Option<String>,
    pub team: String,
    pub level: u8,
}

pub const USERS: Table<u32, User> = Table::new("users");
pub const RAW_USERS: ByteTable = Table::new("users");
pub const BY_EMAIL: Index<u32, User, str> =
    Index::unique(USERS, "by_email", |_, user| user.email.clone());
pub const BY_TEAM: Index<u32, User, (String, u8)> =
    Index::new(USERS, "by_team", |_, user| Some((user.team.clone(), user.level)));

/// More rows than `open` backfills with the options of `make_builder`.
pub const LARGE_ROW_COUNT: u32 = 2000;
pub const TIMEOUT: Duration = Duration::from_secs(300);

/// Returns a builder whose batches have about 100 users.
pub fn make_builder(sim: &Sim) -> Builder {
    sim.builder(STORE).checkpoint_bytes(16 << 10)
}

pub fn make_indexed_builder(sim: &Sim) -> Builder {
    make_builder(sim).index(BY_EMAIL).index(BY_TEAM)
}

pub fn make_user(id: u32) -> User {
    User { email: Some(format!("{id}@a")), team: format!("t{}", id % 3), level: (id % 2) as u8 }
}

pub fn put_users(engine: &Engine, ids: Range<u32>) -> Result<()> {
    engine.transact(|tx| ids.clone().try_for_each(|id| tx.put(USERS, &id, &make_user(id))))
}

/// Returns a simulation whose closed store has `row_count` users and no index.
pub fn create_store(row_count: u32) -> Result<Sim> {
    let sim = Sim::new(1);
    put_users(&make_builder(&sim).open()?, 0..row_count)?;
    Ok(sim)
}

fn open_indexed(row_count: u32) -> Result<(Sim, Engine)> {
    let sim = create_store(row_count)?;
    let engine = make_indexed_builder(&sim).open()?;
    Ok((sim, engine))
}

pub fn collect_ids<V>(rows: impl Iterator<Item = Result<(u32, V)>>) -> Result<Vec<u32>> {
    rows.map(|row| Ok(row?.0)).collect()
}

pub fn find_id(engine: &Engine, email: &str) -> Result<Option<u32>> {
    Ok(engine.snapshot()?.get_by(BY_EMAIL, email)?.map(|(id, _)| id))
}

/// Compares both indexes with a scan of the table, then closes the store and verifies it.
pub fn assert_indexes_match(sim: &Sim, engine: Engine) -> Result<()> {
    let view = engine.snapshot()?;
    let mut rows: Vec<_> = view.range(USERS, ..)?.collect::<Result<_>>()?;
    rows.sort_by_key(|(id, user)| (user.team.clone(), user.level, *id));
    assert_eq!(view.index_range(BY_TEAM, ..)?.collect::<Result<Vec<_>>>()?, rows);
    rows.retain(|(_, user)| user.email.is_some());
    rows.sort_by_key(|(_, user)| user.email.clone());
    assert_eq!(view.index_range(BY_EMAIL, ..)?.collect::<Result<Vec<_>>>()?, rows);
    drop(view);
    engine.close()?;
    assert_eq!(make_indexed_builder(sim).verify()?.recomputed_indexes, 2);
    Ok(())
}

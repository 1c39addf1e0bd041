//! The `indexes` command: writes to a table with two secondary indexes, and lookups through them,
//! compared with SQLite.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use onceward::{Engine, Index, Table};
use rusqlite::{Connection, Row};
use serde::{Deserialize, Serialize};

use crate::support::{DiskOptions, compute_median, measure_rate};
use crate::systems::sqlite;

type UserIndex<I> = Index<'static, u32, User, I>;

const USERS: Table<u32, User> = Table::new("users");
const BY_EMAIL: UserIndex<str> =
    Index::unique(USERS, "by_email", |_, user| Some(user.email.clone()));
const BY_TEAM: UserIndex<u32> = Index::new(USERS, "by_team", |_, user| Some(user.team));

const SCHEMA: &str = "
    CREATE TABLE users (
        id INTEGER PRIMARY KEY, email TEXT NOT NULL, team INTEGER NOT NULL, name TEXT NOT NULL,
        balance INTEGER NOT NULL
    );
    CREATE UNIQUE INDEX by_email ON users (email);
    CREATE INDEX by_team ON users (team);
";
const PUT_USER: &str = "
    INSERT INTO users VALUES (?1, ?2, ?3, ?4, ?5)
    ON CONFLICT (id) DO UPDATE SET email = ?2, team = ?3, name = ?4, balance = ?5
";

/// The average number of users in a team.
const TEAM_SIZE: u32 = 10;
const LOOKUP_COUNT: u32 = 100_000;
/// The writes in flight, and the number of writes in a round with that many.
const WRITE_CASES: [(usize, u32); 3] = [(1, 500), (64, 15_000), (1024, 40_000)];

/// onceward with plain indexes, onceward with covering indexes, and SQLite.
type Stores<'a> = [&'a dyn Store; 3];

#[derive(Args)]
pub struct Options {
    /// Rows in each store
    #[arg(long, default_value_t = 200_000, value_parser = value_parser!(u32).range(2048..=1 << 30))]
    rows: u32,
    /// The cache size of each store. The default holds all rows
    #[arg(long, default_value_t = 1024)]
    cache_mib: u32,
    /// Give SQLite its default locking mode, in which each transaction takes file locks
    #[arg(long)]
    normal_locking: bool,
    /// Rounds to take the median of
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    #[command(flatten)]
    disk: DiskOptions,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct User {
    email: String,
    team: u32,
    name: String,
    balance: u32,
}

/// Write number `n` replaces the row that write `n - row_count` put, and changes both index keys.
#[derive(Clone, Copy)]
struct Workload {
    row_count: u32,
}

impl Workload {
    /// Visits the ids in a scattered order. The multiplier is a prime above any `row_count`.
    fn get_id(self, n: u32) -> u32 {
        (u64::from(n) * 2_654_435_761 % u64::from(self.row_count)) as u32
    }

    fn make_email(n: u32) -> String {
        format!("{:08x}@example.com", n.wrapping_mul(0x9e37_79b9))
    }

    fn get_team(self, n: u32) -> u32 {
        fastrand::Rng::with_seed(n.into()).u32(..self.row_count / TEAM_SIZE)
    }

    fn make_user(self, n: u32) -> User {
        let (email, team) = (Self::make_email(n), self.get_team(n));
        User { email, team, name: "Alexandra Example-Name".to_owned(), balance: n }
    }
}

impl Options {
    pub fn run(&self) -> Result<()> {
        self.disk.with_temp_dir(|dir| {
            let workload = Workload { row_count: self.rows };
            let cache_bytes = u64::from(self.cache_mib) << 20;
            let stores: Stores<'_> = [
                &Onceward::open(&dir.join("plain"), cache_bytes, BY_EMAIL, BY_TEAM)?,
                &Onceward::open(
                    &dir.join("covering"),
                    cache_bytes,
                    BY_EMAIL.covering(),
                    BY_TEAM.covering(),
                )?,
                &open_sqlite(dir, self)?,
            ];
            for store in stores {
                store.write_users(workload, 0..self.rows, 1 << 16)?;
                store.checkpoint()?;
            }
            println!("operation                SQLite/s  onceward/s   ratio  covering/s   ratio");
            let mut write_count = self.rows;
            for (in_flight, round_size) in WRITE_CASES {
                self.compare(&format!("write, {in_flight} in flight"), stores, |store, round| {
                    let start = write_count + round * round_size;
                    let write =
                        || store.write_users(workload, start..start + round_size, in_flight);
                    // With one in flight, a round has too few writes to cause a checkpoint.
                    let checkpoint = || if in_flight > 1 { store.checkpoint() } else { Ok(()) };
                    measure_rate(round_size.into(), || write().and_then(|()| checkpoint()))
                })?;
                write_count += self.rounds.get() as u32 * round_size;
            }
            self.compare_lookups(workload, write_count - self.rows..write_count, stores)
        })
    }

    /// `live_writes` are the writes whose rows have not been replaced.
    fn compare_lookups(
        &self,
        workload: Workload,
        live_writes: Range<u32>,
        stores: Stores<'_>,
    ) -> Result<()> {
        let mut team_sizes = vec![0; (self.rows / TEAM_SIZE) as usize];
        for n in live_writes.clone() {
            team_sizes[workload.get_team(n) as usize] += 1;
        }
        // This verifies every row, and fills each cache.
        for store in stores {
            for n in live_writes.clone() {
                let row = store.find_by_email(&Workload::make_email(n))?;
                ensure!(row == (workload.get_id(n), workload.make_user(n)), "unexpected {row:?}");
            }
        }
        self.compare("unique lookup", stores, |store, round| {
            let mut rng = fastrand::Rng::with_seed(round.into());
            let writes = (0..LOOKUP_COUNT).map(|_| rng.u32(live_writes.clone()));
            let queries: Vec<_> = writes.map(|n| (n, Workload::make_email(n))).collect();
            measure_rate(LOOKUP_COUNT.into(), || {
                queries.iter().try_for_each(|(n, email)| {
                    let (id, user) = store.find_by_email(email)?;
                    ensure!((id, user.balance) == (workload.get_id(*n), *n), "unexpected {user:?}");
                    Ok(())
                })
            })
        })?;
        self.compare(&format!("lookup of {TEAM_SIZE} rows"), stores, |store, round| {
            let mut rng = fastrand::Rng::with_seed(round.into());
            measure_rate((LOOKUP_COUNT / TEAM_SIZE).into(), || {
                (0..LOOKUP_COUNT / TEAM_SIZE).try_for_each(|_| {
                    let team = rng.u32(..team_sizes.len() as u32);
                    let rows = store.list_team(team)?;
                    let is_expected = rows.len() == team_sizes[team as usize]
                        && rows.iter().all(|(_, user)| user.team == team);
                    ensure!(is_expected, "team {team} has the unexpected rows {rows:?}");
                    Ok(())
                })
            })
        })
    }

    /// Calls `measure` with each store and round, alternating between the stores.
    fn compare(
        &self,
        operation: &str,
        stores: Stores<'_>,
        measure: impl Fn(&dyn Store, u32) -> Result<f64>,
    ) -> Result<()> {
        let mut rates = stores.map(|_| Vec::new());
        for round in 0..self.rounds.get() as u32 {
            for (store, rates) in stores.into_iter().zip(&mut rates) {
                rates.push(measure(store, round)?);
            }
        }
        let [plain, covering, sqlite] = rates.map(compute_median);
        let format_rate = |rate: f64| format!("{rate:>12.0}{:>7.2}×", rate / sqlite);
        println!("{operation:<23}{sqlite:>10.0}{}{}", format_rate(plain), format_rate(covering));
        Ok(())
    }
}

trait Store {
    /// Durably applies `writes`, with at most `in_flight` of them unacknowledged.
    fn write_users(&self, workload: Workload, writes: Range<u32>, in_flight: usize) -> Result<()>;

    fn checkpoint(&self) -> Result<()>;

    fn find_by_email(&self, email: &str) -> Result<(u32, User)>;

    fn list_team(&self, team: u32) -> Result<Vec<(u32, User)>>;
}

struct Onceward {
    engine: Engine,
    by_email: UserIndex<str>,
    by_team: UserIndex<u32>,
}

impl Onceward {
    fn open(
        dir: &Path,
        cache_bytes: u64,
        by_email: UserIndex<str>,
        by_team: UserIndex<u32>,
    ) -> Result<Self> {
        let builder = Engine::builder(dir).cache_bytes(cache_bytes);
        Ok(Self { engine: builder.index(by_email).index(by_team).open()?, by_email, by_team })
    }
}

/// Each write is a transaction of its own, and each lookup takes a new snapshot.
impl Store for Onceward {
    fn write_users(&self, workload: Workload, writes: Range<u32>, in_flight: usize) -> Result<()> {
        let mut tickets = VecDeque::<onceward::Ticket<()>>::new();
        for n in writes {
            let (id, user) = (workload.get_id(n), workload.make_user(n));
            if in_flight == 1 {
                self.engine.transact(|tx| tx.put(USERS, &id, &user))?;
                continue;
            }
            if tickets.len() == in_flight
                && let Some(oldest) = tickets.pop_front()
            {
                oldest.wait()?;
            }
            tickets.push_back(self.engine.submit(|tx| tx.put(USERS, &id, &user))?);
        }
        Ok(tickets.into_iter().try_for_each(|ticket| ticket.wait())?)
    }

    fn checkpoint(&self) -> Result<()> {
        Ok(self.engine.checkpoint()?)
    }

    fn find_by_email(&self, email: &str) -> Result<(u32, User)> {
        let row = self.engine.snapshot()?.get_by(self.by_email, email)?;
        row.with_context(|| format!("no row has {email}"))
    }

    fn list_team(&self, team: u32) -> Result<Vec<(u32, User)>> {
        let view = self.engine.snapshot()?;
        Ok(view.index_range(self.by_team, team..=team)?.collect::<Result<_, _>>()?)
    }
}

fn open_sqlite(dir: &Path, options: &Options) -> Result<Connection> {
    let connection = sqlite::open(dir)?;
    connection.pragma_update(None, "cache_size", -1024 * i64::from(options.cache_mib))?;
    if options.normal_locking {
        // A database that entered WAL mode with exclusive locking must leave it to change that.
        connection.execute_batch(
            "PRAGMA journal_mode = DELETE; PRAGMA locking_mode = NORMAL; PRAGMA journal_mode = WAL",
        )?;
    }
    connection.execute_batch(SCHEMA)?;
    Ok(connection)
}

fn read_user(row: &Row<'_>) -> rusqlite::Result<(u32, User)> {
    let (id, email, team, name, balance) = row.try_into()?;
    Ok((id, User { email, team, name, balance }))
}

/// SQLite has no group commit, so the writes in flight share one transaction.
impl Store for Connection {
    fn write_users(&self, workload: Workload, writes: Range<u32>, in_flight: usize) -> Result<()> {
        let mut put_user = self.prepare_cached(PUT_USER)?;
        for start in writes.clone().step_by(in_flight) {
            self.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
            for n in (start..writes.end).take(in_flight) {
                let User { email, team, name, balance } = workload.make_user(n);
                put_user.execute((workload.get_id(n), email, team, name, balance))?;
            }
            self.prepare_cached("COMMIT")?.execute([])?;
        }
        Ok(())
    }

    fn checkpoint(&self) -> Result<()> {
        Ok(self.pragma_update(None, "wal_checkpoint", "RESTART")?)
    }

    fn find_by_email(&self, email: &str) -> Result<(u32, User)> {
        let mut select = self.prepare_cached("SELECT * FROM users WHERE email = ?1")?;
        Ok(select.query_row([email], read_user)?)
    }

    fn list_team(&self, team: u32) -> Result<Vec<(u32, User)>> {
        let mut select = self.prepare_cached("SELECT * FROM users WHERE team = ?1")?;
        Ok(select.query_map([team], read_user)?.collect::<Result<_, _>>()?)
    }
}

//! Indexes and migrations: successive releases of one application, crashed at random, against a map.

use std::collections::BTreeMap;
use std::time::Duration;

use onceward::testing::Sim;
use onceward::{Builder, Engine, Error, Index, Migration, Result, Table, View};

use crate::node::STORE;
use crate::reproduce::{read_range_from_env, run_reproducibly};
use crate::rng::SimRng;

const SEEDS: &str = "ONCEWARD_SCHEMA_SEEDS";
const PROCESS_COUNT: usize = 24;
/// More rows than `open` backfills.
const ROW_COUNT: u64 = 300;
/// The first migration renames the first table to the second, and the fourth renames it back.
const TABLE_NAMES: [&str; 2] = ["items", "products"];
const MIGRATION_COUNT: usize = 4;

/// A unique serial number, a group, and padding that decides whether a covering index copies the row.
type Item = (u64, u8, String);
type Items = Table<'static, u64, Item>;
type Model = BTreeMap<u64, Item>;

/// What one process declares.
#[derive(Clone, Copy)]
struct Release {
    migration_count: usize,
    by_serial: Option<Index<'static, u64, Item, u64>>,
    by_group: Option<Index<'static, u64, Item, u8>>,
    /// Makes the extractor of `by_group` leave out group 0.
    skips_first_group: bool,
}

fn get_table(migration_count: usize) -> Items {
    Table::new(TABLE_NAMES[usize::from((1..4).contains(&migration_count))])
}

/// Is not idempotent, so a row that is converted twice or never differs from the model.
fn convert_item(key: u64, (serial, group, padding): Item) -> Option<Item> {
    (!key.is_multiple_of(10)).then_some((serial, group + 1, padding))
}

fn make_migration(number: usize) -> Migration {
    let table = get_table(number);
    match number {
        0 | 3 => Migration::rename_table(table.name(), get_table(number + 1).name()),
        1 => Migration::rewrite(table, table, |key, item| Ok(convert_item(key, item))),
        _ => Migration::drop_table("obsolete"),
    }
}

impl Release {
    /// The indexes change only if `variant` does.
    fn new(migration_count: usize, variant: u64) -> Self {
        let (table, has_flag) = (get_table(migration_count), |bit: u64| variant >> bit & 1 == 1);
        let by_serial = Index::unique(table, "by_serial", |_, item| Some(item.0));
        let by_group = if has_flag(0) {
            Index::new(table, "by_group", |_, item| (item.1 > 0).then_some(item.1)).version(1)
        } else {
            Index::new(table, "by_group", |_, item| Some(item.1)).covering()
        };
        let by_serial = if has_flag(1) { by_serial.covering() } else { by_serial };
        Self {
            migration_count,
            by_serial: (has_flag(2) || has_flag(3)).then_some(by_serial),
            by_group: (has_flag(4) || has_flag(5)).then_some(by_group),
            skips_first_group: has_flag(0),
        }
    }

    fn make_builder(self, sim: &Sim) -> Builder {
        let mut builder = sim.builder(STORE).checkpoint_bytes(16 << 10);
        for number in 0..self.migration_count {
            builder = builder.migration(number.to_string(), make_migration(number));
        }
        builder = self.by_serial.into_iter().fold(builder, Builder::index);
        self.by_group.into_iter().fold(builder, Builder::index)
    }

    /// Compares each index that is ready with `model`. Returns how many are.
    fn audit_indexes(self, view: &View, model: &Model) -> Result<usize> {
        let mut expected = Vec::from_iter(model.clone());
        let mut ready_count = 0;
        let mut compare = |rows: Result<Vec<_>>, expected: &[_]| match rows {
            Err(Error::IndexNotReady { .. }) => Ok(()),
            rows => {
                assert!(rows? == expected, "stale index: a query differs from the model");
                ready_count += 1;
                Ok::<_, Error>(())
            }
        };
        if let Some(index) = self.by_serial {
            expected.sort_by_key(|(_, item)| item.0);
            compare(view.index_range(index, ..).and_then(Iterator::collect), &expected)?;
        }
        if let Some(index) = self.by_group {
            expected.retain(|(_, item)| item.1 > 0 || !self.skips_first_group);
            expected.sort_by_key(|(key, item)| (item.1, *key));
            compare(view.index_range(index, ..).and_then(Iterator::collect), &expected)?;
        }
        Ok(ready_count)
    }
}

struct Run {
    sim: Sim,
    rng: SimRng,
    release: Release,
    /// The possible contents of the table: two after a commit with an unknown outcome.
    candidates: Vec<Model>,
    next_serial: u64,
    interrupted_open_count: usize,
    unready_write_count: usize,
}

impl Run {
    fn make_item(&mut self) -> Item {
        self.next_serial += 1;
        let padding = "x".repeat(self.rng.pick_weighted(&[(5, 60), (1, 600)]));
        (self.next_serial, self.rng.gen_range(0..8) as u8, padding)
    }

    fn upgrade(&mut self, variant: u64) {
        let old_count = self.release.migration_count;
        let new_count = MIGRATION_COUNT.min(old_count + usize::from(self.rng.one_in(4)));
        self.release = Release::new(new_count, variant);
        if (old_count, new_count) == (1, 2) {
            let convert = |(key, item)| Some((key, convert_item(key, item)?));
            for model in &mut self.candidates {
                *model = std::mem::take(model).into_iter().filter_map(convert).collect();
            }
        }
    }

    fn open_and_audit(&mut self) -> Result<Engine> {
        let engine = self.release.make_builder(&self.sim).open();
        let engine = engine.inspect_err(|_| self.interrupted_open_count += 1)?;
        let (view, table) = (engine.snapshot()?, get_table(self.release.migration_count));
        let rows: Model = view.range(table, ..)?.collect::<Result<_>>()?;
        assert!(self.candidates.contains(&rows), "lost commit: the rows differ from the model");
        let mut expected_tables = vec![table.name()];
        expected_tables.extend((self.release.migration_count < 3).then_some("obsolete"));
        expected_tables.sort();
        assert_eq!(view.tables()?, expected_tables, "partial migration");
        self.release.audit_indexes(&view, &rows)?;
        self.candidates = vec![rows];
        Ok(engine)
    }

    /// Commits a put and a removal, while background tasks run inside the transaction.
    fn write_rows(&mut self, engine: &Engine) -> Result<()> {
        let [written, removed] = [(); 2].map(|()| self.rng.gen_range(0..2 * ROW_COUNT));
        let (mut item, mut model) = (self.make_item(), self.candidates[0].clone());
        if let Some(old_item) = model.get(&written).filter(|_| self.rng.one_in(2)) {
            (item.0, item.1) = (old_item.0, old_item.1);
        }
        let duplicate = model.iter().find(|(key, _)| **key != written).map(|(_, it)| it.clone());
        model.insert(written, item.clone());
        model.remove(&removed);
        self.candidates.push(model);
        let table = get_table(self.release.migration_count);
        engine.transact(|tx| {
            if let Some((index, duplicate)) = self.release.by_serial.zip(duplicate.as_ref()) {
                match tx.get_by(index, duplicate.0) {
                    Err(Error::IndexNotReady { .. }) => self.unready_write_count += 1,
                    found => match found.and_then(|_| tx.put(table, &written, duplicate)) {
                        Err(Error::UniqueViolation { .. }) => {}
                        result => {
                            result.map(|()| panic!("stale index: a duplicate was accepted"))?
                        }
                    },
                }
            }
            tx.put(table, &written, &item)?;
            for _ in 0..self.rng.pick(&[0, 0, 2]) {
                self.sim.step();
            }
            tx.remove(table, &removed)
        })?;
        self.candidates.remove(0);
        Ok(())
    }

    fn run_process(&mut self) -> Result<()> {
        let engine = self.open_and_audit()?;
        for _ in 0..self.rng.gen_range(0..20) {
            self.write_rows(&engine)?;
            for _ in 0..self.rng.pick(&[0, 1, 4]) {
                self.sim.step();
            }
        }
        self.release.audit_indexes(&engine.snapshot()?, &self.candidates[0])?;
        if self.rng.one_in(2) {
            self.sim.crash();
        }
        Ok(())
    }
}

/// Returns how many opens were interrupted, and how many writes ran during a backfill.
fn run_seed(seed: u64) -> Result<[usize; 2]> {
    let (sim, rng) = (Sim::new(seed), SimRng::new(seed));
    let mut variant = rng.gen_range(0..64);
    let mut run = Run {
        sim: sim.clone(),
        rng: rng.clone(),
        release: Release::new(0, variant),
        candidates: Vec::new(),
        next_serial: 0,
        interrupted_open_count: 0,
        unready_write_count: 0,
    };
    let model: Model = (0..ROW_COUNT).map(|key| (2 * key, run.make_item())).collect();
    run.release.make_builder(&sim).open()?.transact(|tx| {
        let tables = [get_table(0), Table::new("obsolete")];
        model
            .iter()
            .try_for_each(|(key, item)| tables.iter().try_for_each(|it| tx.put(*it, key, item)))
    })?;
    run.candidates.push(model);

    for _ in 0..PROCESS_COUNT {
        if rng.one_in(3) {
            variant = rng.gen_range(0..64);
        }
        run.upgrade(variant);
        sim.disk().halt_after(rng.gen_range(0..rng.pick(&[100, 400, 10_000])));
        if let Err(error) = run.run_process() {
            assert!(sim.disk().is_halted(), "stuck: a process failed on a healthy disk: {error}");
        }
        if rng.one_in(3) {
            sim.kill()
        } else {
            sim.crash()
        }
        run.release.make_builder(&sim).verify().expect("corruption");
    }

    let engine = run.open_and_audit()?;
    engine.wait_idle(Duration::MAX)?;
    let Release { by_serial, by_group, .. } = run.release;
    assert_eq!(
        run.release.audit_indexes(&engine.snapshot()?, &run.candidates[0])?,
        usize::from(by_serial.is_some()) + usize::from(by_group.is_some()),
        "stuck: a backfill never finished"
    );
    Ok([run.interrupted_open_count, run.unready_write_count])
}

#[test]
fn indexes_and_migrations_match_the_model_through_crashes() {
    let (seeds, mut counts) = (read_range_from_env(SEEDS), Vec::new());
    for seed in seeds.clone().unwrap_or(0..8) {
        run_reproducibly(SEEDS, seed, "indexes_and_migrations", || {
            counts.push(run_seed(seed).expect("stuck: a store on a healthy disk does not work"));
        });
    }
    let totals = [0, 1].map(|column| counts.iter().map(|row| row[column]).sum::<usize>());
    assert!(seeds.is_some() || totals.iter().all(|&total| total > 10), "{totals:?}");
}

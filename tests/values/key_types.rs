//! The store records each table's key type, and checks every use against it.

use std::assert_matches;
use std::sync::Barrier;

use onceward::{
    ByteTable, Engine, Error, HierarchicalKey, Key, KeyType, MessageId, Result, Table, Transaction,
};

use crate::{STORE, open_engine};

const NARROW: Table<u32, u64> = Table::new("counts");
const WIDE: Table<u64, u64> = Table::new("counts");
const SIGNED: Table<i32, u64> = Table::new("counts");
const RAW: ByteTable = Table::new("counts");

/// Defines a newtype key that leaves `key_type` at its default, as released programs do.
macro_rules! define_custom_key {
    ($name:ident($inner:ty), $width:expr) => {
        struct $name($inner);

        impl Key for $name {
            type Owned = Self;
            const WIDTH: Option<usize> = $width;

            fn encode(&self, out: &mut Vec<u8>) {
                self.0.encode(out);
            }

            fn decode(bytes: &[u8]) -> Option<Self> {
                <$inner>::decode(bytes).map(Self)
            }
        }
    };
}

fn make_table<K: Key + ?Sized>() -> Table<'static, K, u64> {
    Table::new("counts")
}

fn put_row<K: Key + ?Sized>(engine: &Engine, key: &K) -> Result<()> {
    engine.transact(|tx| tx.put(make_table(), key, &100))
}

fn get_row<K: Key + ?Sized>(engine: &Engine, key: &K) -> Result<Option<u64>> {
    engine.snapshot()?.get(make_table(), key)
}

fn get_key_type(engine: &Engine) -> Option<KeyType> {
    engine.snapshot().unwrap().key_type("counts").unwrap()
}

/// Writes rows and no record, which is what a table from format 1 has.
fn put_unrecorded_rows(engine: &Engine, keys: &[&[u8]]) -> Result<()> {
    engine.transact(|tx| keys.iter().try_for_each(|key| tx.put(RAW, key, &[100])))
}

#[track_caller]
fn assert_mismatch<T: std::fmt::Debug>(result: Result<T>) {
    assert_matches!(result, Err(Error::KeyTypeMismatch { .. }));
}

#[test]
fn every_operation_with_another_key_type_fails() -> Result<()> {
    let (sim, engine) = open_engine()?;
    put_row(&engine, &7_u32)?;
    let assert_type_is_enforced = |engine: &Engine| {
        engine.transact(|tx| {
            let errors = [
                tx.get(WIDE, &7).err(),
                tx.contains(WIDE, &7).err(),
                tx.range(WIDE, ..).err(),
                tx.put(WIDE, &7, &1).err(),
                tx.update(WIDE, &7, |count| *count += 1).err(),
                tx.remove(WIDE, &7).err(),
            ];
            let expected = r#"table "counts" has key type u32, but is used with key type u64"#;
            assert_eq!(errors.map(|error| error.unwrap().to_string()), [expected; 6]);
            assert_mismatch(tx.prefix(make_table::<str>(), ""));
            assert_mismatch(tx.get(make_table::<[u8]>(), &[0, 0, 0, 7]));
            assert_mismatch(tx.get(SIGNED, &7));
            assert_eq!(tx.range(NARROW, ..)?.collect::<Result<Vec<_>>>()?, [(7, 100)]);
            Ok(())
        })
    };
    assert_type_is_enforced(&engine)?;
    sim.crash();
    let engine = sim.builder(STORE).open()?;
    assert_type_is_enforced(&engine)?;
    engine.backup("backup")?;
    engine.close()?;
    assert!(sim.builder(STORE).salvage("salvaged")?.is_whole());
    for directory in [STORE, "backup", "salvaged"] {
        assert_type_is_enforced(&sim.builder(directory).open()?)?;
    }
    Ok(())
}

#[test]
fn borrowed_and_owned_forms_are_one_type() -> Result<()> {
    fn assert_same_type<A: Key + ?Sized, B: Key>(written: &A, read: B) -> Result<()> {
        let (_sim, engine) = open_engine()?;
        put_row(&engine, written)?;
        assert_eq!(get_row(&engine, &read)?, Some(100));
        Ok(())
    }
    assert_same_type("a", "a".to_owned())?;
    assert_same_type(&b"a"[..], b"a".to_vec())?;
    assert_same_type(&MessageId::new("a")?, HierarchicalKey::new("a")?)
}

#[test]
fn a_byte_table_reads_and_removes_any_row_and_puts_only_valid_keys() -> Result<()> {
    let (_sim, engine) = open_engine()?;
    put_row(&engine, &7_u32)?;
    engine.transact(|tx| {
        assert_eq!(tx.get(RAW, &[0, 0, 0, 7])?, Some(vec![100]));
        assert_mismatch(tx.put(RAW, b"seven", &[1]));
        tx.put(RAW, &[0, 0, 0, 8], &[1])?;
        tx.remove(RAW, &[0, 0, 0, 7])?;
        assert_eq!(tx.range(NARROW, ..)?.collect::<Result<Vec<_>>>()?, [(8, 1)]);
        tx.remove(NARROW, &8)?;
        tx.put(RAW, b"seven", &[1])
    })?;
    assert_mismatch(put_row(&engine, &7_u32));
    assert_eq!(get_row(&engine, "seven")?, Some(1));
    Ok(())
}

#[test]
fn an_emptied_table_takes_another_type() -> Result<()> {
    let (_sim, engine) = open_engine()?;
    put_row(&engine, &7_u32)?;
    let old_snapshot = engine.snapshot()?;
    let migrate = |tx: &mut Transaction| {
        tx.remove(NARROW, &7)?;
        tx.put(WIDE, &7, &100)?;
        assert_mismatch(tx.put(NARROW, &8, &1));
        Ok(())
    };
    assert!(engine.transact(|tx| migrate(tx).and(Err::<(), _>(Error::TimedOut))).is_err());
    assert_mismatch(get_row(&engine, &7_u64));
    engine.transact(migrate)?;
    assert_mismatch(put_row(&engine, &7_u32));
    assert_eq!(get_row(&engine, &7_u64)?, Some(100));
    assert_eq!(old_snapshot.get(NARROW, &7)?, Some(100));
    assert_mismatch(old_snapshot.get(WIDE, &7));
    Ok(())
}

#[test]
fn a_put_that_relied_on_the_old_type_does_not_commit_after_a_type_change() -> Result<()> {
    let (_sim, engine) = open_engine()?;
    put_row(&engine, &7_u32)?;
    engine.transact(|tx| tx.remove(NARROW, &7))?;
    assert_mismatch(engine.transact(|tx| {
        tx.put(NARROW, &8, &1)?;
        put_row(&engine, &9_u64)
    }));
    assert_eq!(engine.snapshot()?.range(RAW, ..)?.count(), 1);
    Ok(())
}

#[test]
fn a_rolled_back_put_records_nothing() -> Result<()> {
    let (_sim, engine) = open_engine()?;
    let aborted = engine.transact(|tx| {
        tx.put(NARROW, &1, &1).and(tx.put(NARROW, &2, &1))?;
        assert_mismatch(tx.put(WIDE, &1, &1));
        Err::<(), _>(Error::TimedOut)
    });
    assert_matches!(aborted, Err(Error::TimedOut));
    put_row(&engine, &7_u64)?;
    assert_mismatch(put_row(&engine, &7_u32));
    Ok(())
}

#[test]
fn of_two_concurrent_first_puts_one_fails() -> Result<()> {
    let sim = onceward::testing::Sim::new(1);
    let engine = sim.threaded_builder(STORE).open()?;
    let both_staged = Barrier::new(2);
    let put_concurrently = |put: fn(&mut Transaction) -> Result<()>| {
        let mut barrier = Some(&both_staged);
        engine.transact(|tx| put(tx).inspect(|()| _ = barrier.take().map(Barrier::wait)))
    };
    let (narrow, wide) = std::thread::scope(|scope| {
        let narrow = scope.spawn(|| put_concurrently(|tx| tx.put(NARROW, &1, &1)));
        let wide = put_concurrently(|tx| tx.put(WIDE, &1, &1));
        (narrow.join().unwrap(), wide)
    });
    assert_ne!(narrow.is_ok(), wide.is_ok());
    assert_mismatch(narrow.and(wide));
    assert_eq!(engine.snapshot()?.range(RAW, ..)?.count(), 1);
    Ok(())
}

#[test]
fn a_first_put_conflicts_only_with_keys_of_another_type() -> Result<()> {
    let (_sim, engine) = open_engine()?;
    let mut run_count = 0;
    engine.transact(|tx| {
        run_count += 1;
        tx.put(NARROW, &1, &1).and_then(|()| put_row(&engine, &2_u32))
    })?;
    assert_eq!(run_count, 1);

    let (_sim, engine) = open_engine()?;
    assert_mismatch(engine.transact(|tx| {
        tx.put(NARROW, &1, &1).and_then(|()| put_unrecorded_rows(&engine, &[b"seven"]))
    }));
    Ok(())
}

#[test]
fn engines_on_one_thread_do_not_share_checks() -> Result<()> {
    let ((_first_sim, first), (_second_sim, second)) = (open_engine()?, open_engine()?);
    for _ in 0..2 {
        put_row(&first, &7_u32).and(put_row(&second, &7_u64))?;
    }
    assert_mismatch(put_row(&second, &7_u32));
    Ok(())
}

#[test]
fn an_unrecorded_table_takes_the_first_type_that_agrees_with_its_rows() -> Result<()> {
    type FirstUse = fn(&Engine) -> Result<()>;
    let first_uses: [FirstUse; 2] =
        [|engine| put_row(engine, &8_u32), |engine| get_row(engine, &8_u32).map(drop)];
    for first_use in first_uses {
        let (sim, engine) = open_engine()?;
        put_unrecorded_rows(&engine, &[&[0, 0, 0, 7]])?;
        assert_mismatch(get_row(&engine, &7_u64));
        assert_mismatch(put_row(&engine, &7_u64));
        assert_eq!(get_key_type(&engine), None);
        first_use(&engine)?;
        assert_mismatch(get_row(&engine, &7_i32));
        assert_mismatch(put_row(&engine, &7_i32));
        engine.close()?;
        let engine = sim.builder(STORE).open()?;
        assert_eq!(get_key_type(&engine), Some(KeyType::Unsigned(4)));
        assert_eq!(get_row(&engine, &7_u32)?, Some(100));
    }
    Ok(())
}

#[test]
fn an_unrecorded_table_with_keys_of_two_types_fails_until_it_is_repaired() -> Result<()> {
    let (_sim, engine) = open_engine()?;
    let wide_key = [0, 0, 0, 2, 0, 0, 0, 0];
    put_unrecorded_rows(&engine, &[&[0, 0, 0, 1], &wide_key, &[0, 0, 0, 3]])?;
    assert_mismatch(get_row(&engine, &1_u32));
    assert_mismatch(put_row(&engine, &1_u32));
    engine.transact(|tx| tx.remove(RAW, &wide_key))?;
    assert_eq!(get_row(&engine, &1_u32)?, Some(100));
    Ok(())
}

#[test]
fn a_custom_key_can_be_renamed_but_cannot_change_its_encoding() -> Result<()> {
    define_custom_key!(Account(u32), Some(4));
    define_custom_key!(Renamed(u32), Some(4));
    define_custom_key!(Widened(u64), Some(8));
    let (_sim, engine) = open_engine()?;
    put_row(&engine, &Account(7))?;
    assert_eq!(get_row(&engine, &Renamed(7))?, Some(100));
    assert_mismatch(get_row(&engine, &Widened(7)));

    define_custom_key!(NoWidth(u32), None);
    define_custom_key!(WidenedNoWidth(u64), None);
    let (_sim, engine) = open_engine()?;
    put_row(&engine, &NoWidth(7))?;
    assert_mismatch(get_row(&engine, &WidenedNoWidth(7)));
    assert_mismatch(put_row(&engine, &WidenedNoWidth(7)));
    Ok(())
}

#[test]
fn a_custom_key_that_cannot_be_decoded_is_not_written() -> Result<()> {
    define_custom_key!(WrongWidth(String), Some(2));
    let (_sim, engine) = open_engine()?;
    for _ in 0..2 {
        put_row(&engine, &(WrongWidth("ab".into()), 1_u8))?;
        assert_matches!(
            put_row(&engine, &(WrongWidth("abc".into()), 1_u8)),
            Err(Error::Encode { .. })
        );
    }
    Ok(())
}

#[test]
fn the_transaction_that_records_a_custom_key_type_does_not_scan_for_each_put() -> Result<()> {
    use std::sync::atomic::{AtomicUsize, Ordering};

    const PUT_COUNT: usize = 100;
    static DECODE_COUNT: AtomicUsize = AtomicUsize::new(0);
    struct CountedKey(u64);

    impl Key for CountedKey {
        type Owned = Self;

        fn encode(&self, out: &mut Vec<u8>) {
            self.0.encode(out);
        }

        fn decode(bytes: &[u8]) -> Option<Self> {
            DECODE_COUNT.fetch_add(1, Ordering::Relaxed);
            u64::decode(bytes).map(Self)
        }
    }

    let (_sim, engine) = open_engine()?;
    engine.transact(|tx| {
        (0..PUT_COUNT as u64).try_for_each(|key| tx.put(make_table(), &CountedKey(key), &1))
    })?;
    // Each put decodes its own key, and a scan would decode a stored one too.
    assert_eq!(DECODE_COUNT.load(Ordering::Relaxed), PUT_COUNT);
    Ok(())
}

//! Generated serde values of every shape read back equal, or their write fails.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use onceward::{Codec, Error, Json, MessagePack, Table};
use proptest::collection::{btree_map, hash_map, hash_set, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde::{Deserialize, Serialize};

use crate::open_engine;

const CASE_COUNT: u32 = 2000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Value {
    Unit,
    Bool(bool),
    Char(char),
    Integers(u8, i16, u32, i64),
    Float(f64),
    Text(String),
    Address(IpAddr),
    Socket(SocketAddr),
    Duration(Duration),
    Set(HashSet<u16>),
    Wide(u128, i128),
    UnitOption(Option<()>),
    NestedOption(Option<Option<u32>>),
    Optional(Option<Box<Value>>),
    List(Vec<Value>),
    TextMap(HashMap<String, Value>),
    AddressMap(BTreeMap<(IpAddr, i8), Value>),
    OptionMap(BTreeMap<Option<Option<bool>>, Value>),
    Struct { first: Box<Value>, second: Option<u64> },
    Internal(Box<InternallyTagged>),
    Adjacent(Box<AdjacentlyTagged>),
    Untagged(Box<Untagged>),
    Flattened(Box<Flattened>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum InternallyTagged {
    Empty,
    Fields { value: Value },
    Map(BTreeMap<String, u8>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", content = "content")]
enum AdjacentlyTagged {
    Newtype(Value),
    Pair(Value, u8),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Small(u8),
    Large(u64),
    Address(IpAddr),
    Text(String),
    Short { value: Value },
    Long { value: Value, count: u8 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flattened {
    id: u8,
    #[serde(flatten)]
    extra: BTreeMap<String, Value>,
}

/// Leaves that round-trip wherever they are nested.
fn generate_ordinary_leaf() -> impl Strategy<Value = Value> {
    prop_oneof![
        Just(Value::Unit),
        any::<bool>().prop_map(Value::Bool),
        any::<char>().prop_map(Value::Char),
        any::<(u8, i16, u32, i64)>().prop_map(|(a, b, c, d)| Value::Integers(a, b, c, d)),
        (prop::num::f64::NORMAL | prop::num::f64::INFINITE).prop_map(Value::Float),
        "[a-zé\0]{0,40}".prop_map(Value::Text),
        any::<IpAddr>().prop_map(Value::Address),
        any::<(IpAddr, u16)>().prop_map(|address| Value::Socket(address.into())),
        any::<(Ipv6Addr, u16, u32)>().prop_map(|(address, port, scope_id)| {
            Value::Socket(SocketAddrV6::new(address, port, 0, scope_id).into())
        }),
        any::<Duration>().prop_map(Value::Duration),
        hash_set(any::<u16>(), 0..6).prop_map(Value::Set),
    ]
}

fn generate_ordinary_branch(inner: BoxedStrategy<Value>) -> impl Strategy<Value = Value> {
    let wrap_internal = |value| Value::Internal(Box::new(value));
    let wrap_adjacent = |value| Value::Adjacent(Box::new(value));
    prop_oneof![
        option::of(inner.clone().prop_map(Box::new)).prop_map(Value::Optional),
        vec(inner.clone(), 0..4).prop_map(Value::List),
        hash_map("[a-c]", inner.clone(), 0..4).prop_map(Value::TextMap),
        btree_map(any::<(IpAddr, i8)>(), inner.clone(), 0..3).prop_map(Value::AddressMap),
        (inner.clone().prop_map(Box::new), any::<Option<u64>>())
            .prop_map(|(first, second)| Value::Struct { first, second }),
        Just(InternallyTagged::Empty).prop_map(wrap_internal),
        inner.clone().prop_map(|value| InternallyTagged::Fields { value }).prop_map(wrap_internal),
        inner.clone().prop_map(AdjacentlyTagged::Newtype).prop_map(wrap_adjacent),
        inner.clone().prop_map(|value| AdjacentlyTagged::Pair(value, 1)).prop_map(wrap_adjacent),
        inner.clone().prop_map(|value| Value::Untagged(Untagged::Short { value }.into())),
        btree_map("[a-c]", inner, 0..3)
            .prop_map(|extra| Value::Flattened(Flattened { id: 1, extra }.into())),
    ]
}

/// Shapes of which only some values round-trip, or only in some positions.
fn generate_ambiguous_branch(inner: BoxedStrategy<Value>) -> impl Strategy<Value = Value> {
    let untagged = prop_oneof![
        any::<u8>().prop_map(Untagged::Small),
        (0..512_u64).prop_map(Untagged::Large),
        any::<IpAddr>().prop_map(Untagged::Address),
        "::1|name".prop_map(Untagged::Text),
        inner.clone().prop_map(|value| Untagged::Long { value, count: 1 }),
    ];
    prop_oneof![
        any::<(u128, i128)>().prop_map(|(unsigned, signed)| Value::Wide(unsigned, signed)),
        any::<Option<()>>().prop_map(Value::UnitOption),
        any::<Option<Option<u32>>>().prop_map(Value::NestedOption),
        btree_map(any::<Option<Option<bool>>>(), inner.clone(), 0..3).prop_map(Value::OptionMap),
        btree_map("type|a", any::<u8>(), 0..2)
            .prop_map(|map| Value::Internal(InternallyTagged::Map(map).into())),
        untagged.prop_map(|value| Value::Untagged(value.into())),
        btree_map("id|a", inner, 0..2)
            .prop_map(|extra| Value::Flattened(Flattened { id: 1, extra }.into())),
    ]
}

/// Checks each generated value, and returns the number of writes that failed.
fn count_failed_writes<C: Codec<Value, Decoded = Value>>(
    values: impl Strategy<Value = Value>,
) -> u32 {
    let table = Table::<u8, Value, C>::new("values");
    let (_sim, engine) = open_engine().unwrap();
    let failure_count = Cell::new(0);
    let mut runner = TestRunner::new(Config {
        cases: CASE_COUNT,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    });
    let result = runner.run(&values, |value| {
        match engine.transact(|tx| tx.put(table, &0, &value)) {
            Ok(()) => prop_assert_eq!(engine.snapshot()?.get(table, &0)?, Some(value)),
            Err(error @ Error::Encode { .. }) => {
                prop_assert!(error.to_string().contains("round_trip::Value"));
                failure_count.update(|count| count + 1);
            }
            Err(other) => return Err(other.into()),
        }
        Ok(())
    });
    result.unwrap();
    failure_count.get()
}

#[test]
fn ordinary_values_are_written_and_read_back_equal() {
    let values = generate_ordinary_leaf().prop_recursive(4, 24, 3, generate_ordinary_branch);
    assert_eq!(count_failed_writes::<MessagePack>(values), 0);
}

#[test]
fn any_value_reads_back_equal_or_is_not_written() {
    let values = generate_ordinary_leaf().prop_recursive(4, 24, 3, |inner| {
        prop_oneof![generate_ordinary_branch(inner.clone()), generate_ambiguous_branch(inner)]
    });
    for failure_count in
        [count_failed_writes::<MessagePack>(&values), count_failed_writes::<Json>(&values)]
    {
        assert!(
            (CASE_COUNT / 20..CASE_COUNT / 2).contains(&failure_count),
            "{failure_count} failed"
        );
    }
}

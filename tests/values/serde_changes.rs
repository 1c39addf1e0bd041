//! The guide's table of changes to a stored type, for both serde codecs.

use std::collections::BTreeSet;
use std::fmt::Debug;

use onceward::{Codec, Json, MessagePack};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Asserts that `old` reads as `expected` in both codecs. `None` stands for an error.
#[track_caller]
fn assert_reads_as<Old, New>(old: Old, expected: Option<New>)
where
    Old: Serialize + DeserializeOwned,
    New: Serialize + DeserializeOwned + PartialEq + Debug,
{
    fn convert<Old, New, C: Codec<Old> + Codec<New, Decoded = New>>(old: &Old) -> Option<New> {
        let mut encoded = Vec::new();
        <C as Codec<Old>>::encode(old, &mut encoded).unwrap();
        <C as Codec<New>>::decode(&encoded).ok()
    }
    assert_eq!(convert::<Old, New, MessagePack>(&old), expected, "MessagePack");
    assert_eq!(convert::<Old, New, Json>(&old), expected, "JSON");
}

macro_rules! define_types {
    ($($item:item)+) => { $(#[derive(Debug, PartialEq, Serialize, Deserialize)] $item)+ };
}

define_types! {
    struct Account { id: u32, balance: i32 }
    enum Plan { Free, Paid(u8) }
}

const ACCOUNT: Account = Account { id: 1, balance: -2 };

#[test]
fn safe_changes_to_a_struct() {
    define_types! {
        struct Extended { id: u32, note: Option<u8>, balance: i32, #[serde(default)] tags: Vec<u8> }
        struct Reduced { balance: i32 }
        struct Reordered { balance: i32, id: u32 }
        struct Aliased { id: u32, #[serde(alias = "balance")] total: i32 }
    }
    assert_reads_as(ACCOUNT, Some(Extended { id: 1, note: None, balance: -2, tags: vec![] }));
    assert_reads_as(ACCOUNT, Some(Reduced { balance: -2 }));
    assert_reads_as(ACCOUNT, Some(Reordered { balance: -2, id: 1 }));
    assert_reads_as(ACCOUNT, Some(Aliased { id: 1, total: -2 }));
}

#[test]
fn safe_changes_to_an_enum() {
    define_types! {
        enum Reordered { Trial, Paid(u8), #[serde(alias = "Free")] Basic }
    }
    assert_reads_as([Plan::Paid(3), Plan::Free], Some([Reordered::Paid(3), Reordered::Basic]));
}

#[test]
fn safe_changes_to_a_field_type() {
    define_types! { struct Cents(u32); }
    assert_reads_as((u32::MAX, i8::MIN), Some((u64::from(u32::MAX), i64::from(i8::MIN))));
    assert_reads_as((u64::MAX, i64::MIN), Some((u128::from(u64::MAX), i128::from(i64::MIN))));
    assert_reads_as(7_u32, Some(Some(7_u32)));
    assert_reads_as(7_u32, Some(Cents(7)));
    assert_reads_as(BTreeSet::from([1_u8, 2]), Some(vec![1_u8, 2]));
}

#[test]
fn changes_that_make_reads_fail() {
    define_types! {
        struct Required { id: u32, balance: i32, currency: String }
        struct Renamed { id: u32, total: i32 }
        enum Reduced { Paid(u8) }
        #[serde(tag = "type", content = "value")]
        enum Retagged { Free, Paid(u8) }
    }
    assert_reads_as(ACCOUNT, None::<Required>);
    assert_reads_as(ACCOUNT, None::<Renamed>);
    assert_reads_as(Plan::Free, None::<Reduced>);
    assert_reads_as(Plan::Paid(1), None::<Retagged>);
    assert_reads_as(256_u16, None::<u8>);
    assert_reads_as(-1_i32, None::<u32>);
    assert_reads_as(1_u8, None::<String>);
    assert_reads_as(None::<u8>, None::<u8>);
    assert_reads_as((1_u8, 2_u8), None::<(u8, u8, u8)>);
    assert_reads_as((1_u8, 2_u8, 3_u8), None::<(u8, u8)>);
}

#[test]
fn changes_that_silently_read_other_values() {
    define_types! {
        struct Renamed { id: u32, total: Option<i32> }
    }
    assert_reads_as(ACCOUNT, Some(Renamed { id: 1, total: None }));
    assert_reads_as(16_777_217.0_f64, Some(16_777_216.0_f32));
}

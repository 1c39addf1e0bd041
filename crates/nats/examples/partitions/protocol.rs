//! A partition's requests and responses, as JSON Lines.

use std::collections::BTreeMap;

use onceward_nats::{Partitions, Result};
use serde::{Deserialize, Serialize};

pub const PARTITION_COUNT: u32 = 3;

pub fn create_partitions() -> Result<Partitions> {
    Partitions::new("bank", PARTITION_COUNT)
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Must be sent to the partition that owns `from`. The response is a string, such as
    /// `"accepted"`.
    Transfer(Transfer),
    /// The response is the partition's [`Summary`].
    #[serde(rename = "books")]
    Summary,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Transfer {
    pub id: String,
    pub from: String,
    pub to: String,
    pub amount: u32,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    pub accounts: BTreeMap<String, Account>,
    pub pending: u64,
    pub dead: u64,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub balance: i64,
    /// For each payer, the ids of its transfers in the order in which they were credited.
    pub credits: BTreeMap<String, Vec<String>>,
}

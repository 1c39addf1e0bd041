//! Lists retrying or scheduled messages by due time, without reading the rest of their queue.

use std::fmt;
use std::str::FromStr;

use super::schedule::{ScheduleKind, SortKey, scan_all_flows};
use super::{Pending, QueueKind};
use crate::error::{Error, Result};
use crate::message::Timestamp;
use crate::store::Txn;

/// A position in a listing by due time. Its text form can be parsed back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DueCursor(SortKey);

impl fmt::Display for DueCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{:x}", self.0.time.as_micros(), self.0.serial)
    }
}

impl FromStr for DueCursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (time, serial) = text.split_once('-')?;
            let time = Timestamp::from_micros(u64::from_str_radix(time, 16).ok()?.cast_signed());
            Some(Self(SortKey { time, serial: u64::from_str_radix(serial, 16).ok()? }))
        };
        parse().ok_or_else(|| Error::not_found("cursor", text))
    }
}

/// Lists the committed messages that have a work key of `schedule_kind`.
pub(crate) fn list_by_time<'a>(
    txn: &'a Txn,
    kind: QueueKind,
    name: &'a str,
    schedule_kind: ScheduleKind,
    after: Option<DueCursor>,
) -> impl Iterator<Item = Result<(DueCursor, Pending)>> {
    let start = after.map_or(SortKey::FIRST, |DueCursor(key)| key.successor().unwrap_or(key));
    scan_all_flows(txn, kind, name, schedule_kind, start).filter_map(move |row| {
        let load =
            |(key, id)| Ok(Pending::load(txn, kind, name, &id)?.map(|it| (DueCursor(key), it)));
        row.and_then(load).transpose()
    })
}

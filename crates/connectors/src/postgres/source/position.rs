//! Positions in PostgreSQL's log.
//!
//! A snapshot does not correspond to one LSN, because a transaction becomes visible shortly after its commit record.
//! The position after a copy is therefore an earlier LSN together with the snapshot, and transactions that the snapshot
//! saw are skipped. Two transactions that write one row commit and become visible in the same order, so changes stay in
//! order.
//!
//! Invariant: these types are stored as JSON, so their serialized field names never change.

use std::fmt;
use std::str::FromStr;

use nightload_core::model::Position;
use nightload_core::{Error, Result};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (high, low) = text.split_once('/').unwrap_or_default();
        Ok(Self(u64::from(u32::from_str_radix(high, 16)?) << 32 | u64::from(u32::from_str_radix(low, 16)?)))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PostgresPosition {
    /// The cluster and the database in it.
    pub system: String,
    /// Transactions whose commit record starts before this are loaded.
    pub lsn: Lsn,
    /// The LSN and time of the last published commit before `lsn`. A restored source will not have the same one.
    #[serde(rename = "last")]
    pub last_commit: Option<(Lsn, i64)>,
    /// Where reading began. A crash can move the slot back before it, to commits that `last_commit` never recorded.
    pub since: Lsn,
    /// Transactions after `lsn` that are loaded because a snapshot saw them.
    #[serde(rename = "seen")]
    pub snapshot: Option<SnapshotVisibility>,
}

impl PostgresPosition {
    pub fn to_position(&self) -> Result<Position> {
        Position::new(self.get_upper_bound(), self)
    }

    /// No loaded transaction commits at or after this.
    pub fn get_upper_bound(&self) -> Lsn {
        self.snapshot.as_ref().map_or(self.lsn, |snapshot| snapshot.until.max(self.lsn))
    }

    pub fn contains_transaction(&self, commit: Lsn, xid: u32) -> bool {
        commit < self.lsn
            || self.snapshot.as_ref().is_some_and(|snapshot| commit < snapshot.until && snapshot.is_visible(xid))
    }
}

/// The position from which the log is replayed over a copy.
#[derive(Serialize, Deserialize)]
pub struct CopyBase {
    #[serde(flatten)]
    pub position: PostgresPosition,
    /// Copied rows are newer than `position`, so only a restart shows that a restore may have undone them.
    #[serde(default)]
    pub server_start: Option<String>,
}

/// The transactions that a snapshot saw.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotVisibility {
    next_xid: u32,
    running: Vec<u32>,
    pub until: Lsn,
}

impl SnapshotVisibility {
    /// `snapshot` is `pg_current_snapshot()` as text; `until` is an LSN taken after it.
    pub fn parse(snapshot: &str, until: Lsn) -> Result<Self> {
        // The log has only the low half of a transaction number.
        let parts = snapshot.split([':', ',']).filter(|part| !part.is_empty());
        let numbers = parts.map(|part| part.parse().map(|xid: u64| xid as u32));
        match numbers.collect::<Result<Vec<_>, _>>().as_deref() {
            Ok([_, next_xid, running @ ..]) => Ok(Self { next_xid: *next_xid, running: running.to_vec(), until }),
            _ => Err(Error::failed(format!("the server gave the unexpected snapshot {snapshot}"))),
        }
    }

    fn is_visible(&self, xid: u32) -> bool {
        (xid.wrapping_sub(self.next_xid) as i32) < 0 && !self.running.contains(&xid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snapshot_contains_visible_transactions_across_wraparound() {
        let snapshot = SnapshotVisibility::parse("4294967290:4294967299:4294967290,4294967297", Lsn(200)).unwrap();
        let position = PostgresPosition { lsn: Lsn(100), snapshot: Some(snapshot), ..PostgresPosition::default() };
        let contained = [u32::MAX - 5, u32::MAX, 1, 2, 3].map(|xid| position.contains_transaction(Lsn(150), xid));
        assert_eq!(contained, [false, true, false, true, false]);
        assert!(position.contains_transaction(Lsn(99), 3) && !position.contains_transaction(Lsn(200), 2));
    }
}

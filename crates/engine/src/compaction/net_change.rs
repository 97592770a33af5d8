//! The output of compaction.
//!
//! Invariant: the numbers of `Operation` and `Rank` are those that the generated SQL expects in staging tables.

use nightload_core::model::{DateTimeValue, Row};

/// The net effect on one key, or on one key in one source transaction if versions are kept.
pub struct NetChange<'a> {
    pub operation: Operation,
    pub time: DateTimeValue,
    pub row: Row<'a>,
    /// Set if `row` has unchanged cells. Its key cells identify the warehouse row that has their values.
    pub origin: Option<Row<'a>>,
    pub rank: Rank,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Insert = 1,
    Update = 2,
    /// Deleted. The row has the last values.
    Delete = 3,
    /// Inserted and deleted again.
    InsertThenDelete = 4,
    /// Deleted. The row has only the key, and the last values are in the warehouse.
    KeyOnlyDelete = 5,
}

impl Operation {
    pub fn is_delete(self) -> bool {
        !matches!(self, Self::Insert | Self::Update)
    }
}

/// The order of a net change among those of its key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rank {
    /// Not the last.
    Earlier = 0,
    /// The last of several.
    Last = 1,
    /// The only one.
    Sole = 2,
}

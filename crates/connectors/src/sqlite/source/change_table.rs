//! The names and operation codes of a package's tables in the source.
//!
//! Invariant: installed triggers contain these, so they never change.

use nightload_core::model::name;
use nightload_core::sql::join_list;

pub const INSERT: i64 = 1;

pub const UPDATE: i64 = 2;

pub const DELETE: i64 = 3;

/// Several rows have the logged key. A later change of that key says what is left of them.
pub const DUPLICATE: i64 = 4;

/// Only functions that every SQLite has, since the application's own library runs these.
pub const NOW: &str = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)";

/// The names of a package's own tables in the source.
pub struct Names {
    pub capture: String,
    pub changes: String,
    /// The keys of rows that a pending write conflicts with, and that REPLACE may remove.
    pub suspects: String,
    pub layouts: String,
    /// A view that is created after the triggers. A trigger after it in the schema was dropped and created again.
    pub seal: String,
}

impl Names {
    pub fn new(capture: &str) -> Self {
        let add_prefix = |suffix| format!("{capture}_{suffix}");
        Self {
            capture: capture.to_owned(),
            changes: add_prefix("changes"),
            suspects: add_prefix("suspects"),
            layouts: add_prefix("layouts"),
            seal: add_prefix("seal"),
        }
    }

    /// What the names of one table's triggers start with.
    pub fn trigger_prefix(&self, table: &str) -> String {
        format!("{}_{}_", self.capture, name::build_short_hash(table))
    }
}

/// Returns the names of the value columns at `indexes`, as a list.
pub fn slots(indexes: impl Iterator<Item = usize>) -> String {
    join_list(indexes, |index| format!("v{index}"))
}

//! The connection and lock that a SQLite source keeps between calls.
//!
//! Invariant: no transaction stays open between calls, since it would block WAL checkpoints.

use std::time::Instant;

use jiff::tz::TimeZone;
use nightload_core::{Error, Result};

use super::change_table::Names;
use super::position::SqlitePosition;
use crate::sqlite::client::Sqlite;

pub struct SqliteSource {
    pub sqlite: Sqlite,
    pub names: Names,
    pub timezone: Option<TimeZone>,
    /// When loaded changes were last deleted.
    pub acknowledged_at: Option<Instant>,
    /// The shared lock that `pin_position` took.
    pub changes_lock: Option<std::fs::File>,
}

impl SqliteSource {
    /// Fails with a gap unless the change table has the row at `position`.
    pub fn require_position(&self, position: SqlitePosition) -> Result<()> {
        let changes = &self.names.changes;
        if !self.sqlite.has_table(changes)? {
            return Err(Error::gap([], format!("the change table {changes} is gone")));
        }
        let sql = format!("SELECT 1 FROM {changes} WHERE id = ?1 AND at = ?2");
        if self.sqlite.query(&sql, (position.id, position.time))?.is_empty() {
            let cause = format!(
                "the change table lacks the last loaded change, {}: the source or the warehouse was restored, or capture was set up again",
                position.id
            );
            return Err(Error::gap([], cause));
        }
        Ok(())
    }

    pub fn is_in_wal_mode(&self) -> Result<bool> {
        Ok(self.sqlite.query("PRAGMA journal_mode", ())?.iter().any(|row| row.get_text(0) == "wal"))
    }
}

//! Positions in the change table.
//!
//! Invariant: positions are stored as JSON, so their serialized field names never change.

use nightload_core::Result;
use nightload_core::model::Position;
use serde::{Deserialize, Serialize};

use super::change_table::Names;
use crate::sqlite::client::Sqlite;

/// A row of the change table. After a restore, the row with this id has another time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct SqlitePosition {
    pub id: i64,
    /// Milliseconds since 1970.
    #[serde(rename = "at")]
    pub time: i64,
}

impl SqlitePosition {
    pub fn to_position(self) -> Result<Position> {
        Position::new(self.id, &self)
    }
}

/// Returns the position of the newest row, or zeros if there is none.
pub fn read_last_position(sqlite: &Sqlite, names: &Names) -> Result<SqlitePosition> {
    if !sqlite.has_table(&names.changes)? {
        return Ok(SqlitePosition::default());
    }
    let rows = sqlite.query(&format!("SELECT id, at FROM {} ORDER BY id DESC LIMIT 1", names.changes), ())?;
    let Some(row) = rows.first() else { return Ok(SqlitePosition::default()) };
    Ok(SqlitePosition { id: row.parse(0)?, time: row.parse(1)? })
}

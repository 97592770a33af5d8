//! A position in the binary log.
//!
//! Invariant: the GTIDs are the position, and hold on every server of a replication group. The coordinates spare one
//! server the scan of a file, and reveal a reset of its log; every transaction before them is among the GTIDs.

use nightload_core::Result;
use nightload_core::model::{DateTimeValue, Position};
use serde::{Deserialize, Serialize};

use crate::mysql::binlog::gtid::GtidSet;
use crate::mysql::binlog::stream::Coordinates;

/// The field names are those of the stored JSON.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MysqlPosition {
    pub gtids: GtidSet,
    pub coordinates: Option<Coordinates>,
    /// No later transaction was committed before this.
    pub complete_at: Option<DateTimeValue>,
}

impl MysqlPosition {
    pub fn to_position(&self) -> Result<Position> {
        let label = self.gtids.to_string();
        Position::new(if label.is_empty() { "(no GTIDs)" } else { &label }, self)
    }

    /// The coordinates, if they are in the log of the server `server_id`.
    pub fn get_coordinates_on(&self, server_id: &str) -> Option<&Coordinates> {
        self.coordinates.as_ref().filter(|coordinates| coordinates.server == server_id)
    }
}

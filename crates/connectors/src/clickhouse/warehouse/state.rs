//! The contents of a row of the commit table: which batches are visible, and where each table's rows are.
//!
//! Invariant: these types are stored as JSON, so their serialized field names never change.

use std::collections::{BTreeMap, BTreeSet};

use nightload_core::model::TableName;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct DatabaseState {
    /// Counts the rows ever inserted into the commit table. A batch has the sequence of the row that opened it.
    pub sequence: u64,
    pub cluster: Option<String>,
    /// Each batch that may still commit, with its package.
    #[serde(rename = "open")]
    pub open_batches: BTreeMap<u64, Option<String>>,
    /// They stay listed, since a loader that hung may write to them at any later time.
    #[serde(rename = "abandoned")]
    pub aborted_batches: BTreeSet<u64>,
    /// Aborted batches whose rows have not been deleted yet.
    #[serde(rename = "unswept")]
    pub uncollected_batches: BTreeSet<u64>,
    /// By package.
    #[serde(rename = "holders")]
    pub lock_owners: BTreeMap<String, LockOwner>,
    pub tables: Vec<StoredTable>,
    /// Tables that were dropped, renamed or rebuilt, until their views and backing tables are dropped too.
    #[serde(rename = "retired")]
    pub retired_tables: Vec<StoredTable>,
    /// By backing table.
    #[serde(rename = "tallies")]
    pub counters: BTreeMap<String, RowCounters>,
    #[serde(rename = "horizon")]
    pub gc_horizon: Option<GcHorizon>,
}

/// The process that may write for a package.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LockOwner {
    #[serde(rename = "process")]
    pub process_id: u64,
    #[serde(rename = "lease")]
    pub lease_id: u64,
}

/// A logical table, which users read through a view of its name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredTable {
    pub name: TableName,
    /// The physical table that holds its rows, in the database of the commit table.
    #[serde(rename = "store")]
    pub backing_table: String,
    pub key: Vec<String>,
    /// Further columns of the backing table were added by a batch that did not commit.
    #[serde(rename = "width")]
    pub column_count: usize,
    /// The package that last changed its definition, and so maintains its view.
    pub package: Option<String>,
    /// The columns of each data skipping index, by its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub indexes: BTreeMap<String, Vec<String>>,
}

/// Totals over the lifetime of a backing table.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RowCounters {
    /// Rows inserted by committed batches.
    #[serde(rename = "added")]
    pub inserted: u64,
    /// Tombstones inserted by committed batches.
    #[serde(rename = "ended")]
    pub deleted: u64,
    /// `deleted` at the last garbage collection.
    #[serde(rename = "swept")]
    pub collected: u64,
    /// `deleted` when the table's parts were last rewritten.
    pub rewritten: u64,
    #[serde(rename = "numbered")]
    pub max_surrogate_key: u64,
    /// Set while the rows that are dead in this snapshot are being deleted.
    #[serde(rename = "sweeping")]
    pub pending_collection: Option<Snapshot>,
}

/// The batches that had finished at one point in time.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub sequence: u64,
    #[serde(rename = "open")]
    pub open_batches: Vec<u64>,
}

/// What will be collected once no query can be reading an older snapshot.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GcHorizon {
    pub snapshot: Snapshot,
    /// By the server's clock, in milliseconds.
    pub taken_at: u64,
    /// The sequence of the last snapshot that was collected. Older ones can no longer be read.
    pub oldest_readable: u64,
    /// `RowCounters::deleted` in `snapshot`, for each backing table that has enough tombstones to be collected.
    #[serde(rename = "due")]
    pub due_tables: BTreeMap<String, u64>,
}

impl DatabaseState {
    pub fn find_table(&self, name: &TableName) -> Option<&StoredTable> {
        self.tables.iter().find(|table| table.name == *name)
    }

    pub fn take_snapshot(&self) -> Snapshot {
        Snapshot { sequence: self.sequence, open_batches: self.open_batches.keys().copied().collect() }
    }

    /// The batches up to the sequence of `snapshot` that are not visible in it.
    pub fn list_invisible_batches(&self, snapshot: &Snapshot) -> BTreeSet<u64> {
        snapshot.open_batches.iter().chain(&self.aborted_batches).copied().collect()
    }

    pub fn abort_batch(&mut self, batch: u64) {
        if self.open_batches.remove(&batch).is_some() {
            self.aborted_batches.insert(batch);
            self.uncollected_batches.insert(batch);
        }
    }

    pub fn get_counters_mut(&mut self, backing_table: &str) -> &mut RowCounters {
        self.counters.entry(backing_table.to_owned()).or_default()
    }
}

impl RowCounters {
    pub fn count_live_rows(&self) -> u64 {
        self.inserted.saturating_sub(self.deleted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_json_keeps_its_field_names() {
        let json = concat!(
            r#"{"sequence":9,"cluster":"main","open":{"8":"shop"},"abandoned":[3],"unswept":[3],"#,
            r#""holders":{"shop":{"process":1,"lease":2}},"#,
            r#""tables":[{"name":{"schema":"dw","name":"t"},"store":"s","key":["id"],"width":2,"package":"shop"}],"#,
            r#""retired":[],"tallies":{"s":{"added":5,"ended":4,"swept":3,"rewritten":2,"numbered":1,"#,
            r#""sweeping":{"sequence":6,"open":[5]}}},"#,
            r#""horizon":{"snapshot":{"sequence":7,"open":[]},"taken_at":1,"oldest_readable":6,"due":{"s":4}}}"#,
        );
        let state: DatabaseState = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&state).unwrap(), json);
    }
}

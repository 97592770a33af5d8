//! Tracks the keys that several rows share, while the change table is read.
//!
//! Invariant: the change table marks no commits, so a key counts as duplicated only if it still is at the end of a read,
//! which is a commit.

use std::collections::BTreeMap;

use nightload_core::connector::CapturedTable;
use nightload_core::error::RowLocation;
use nightload_core::model::{Row, Value, describe_key};
use nightload_core::{Error, Result};

#[derive(Default)]
pub struct DuplicateKeys {
    /// What messages call each key, by its table's index and its encoding.
    descriptions: BTreeMap<(usize, Vec<u8>), String>,
}

impl DuplicateKeys {
    pub fn is_empty(&self) -> bool {
        self.descriptions.is_empty()
    }

    pub fn insert(&mut self, table_index: usize, table: &CapturedTable, row: Row<'_>) -> Result<()> {
        self.descriptions.insert((table_index, encode_key(table, row)?), describe_key(row, &table.columns, &table.key));
        Ok(())
    }

    pub fn remove(&mut self, table_index: usize, table: &CapturedTable, row: Row<'_>) -> Result<()> {
        if !self.is_empty() {
            self.descriptions.remove(&(table_index, encode_key(table, row)?));
        }
        Ok(())
    }

    /// Fails with a gap in each table that still has a duplicate key.
    pub fn require_empty(&self, tables: &[CapturedTable]) -> Result<()> {
        let Some(((first_index, _), key)) = self.descriptions.first_key_value() else { return Ok(()) };
        let mut lost_tables: Vec<_> = self.descriptions.keys().map(|(index, _)| &tables[*index].table.name).collect();
        lost_tables.dedup();
        let table = tables[*first_index].table.name.clone();
        let error = Error::gap(lost_tables.into_iter().cloned(), format!("{table}: two rows have the key {key}"))
            .remedy("delete one of them or correct `key`, and run again");
        // The engine removes a masked key from the cause by this.
        let location = RowLocation { table, key: Some(key.clone()), column: String::new() };
        Err(Error { row_location: Some(Box::new(location)), ..error })
    }
}

fn encode_key(table: &CapturedTable, row: Row<'_>) -> Result<Vec<u8>> {
    let mut encoded = Vec::new();
    for index in &table.key {
        let column = &table.columns[*index];
        column.write_key(Value::decode(row.cell(*index), column)?, &mut encoded);
    }
    Ok(encoded)
}

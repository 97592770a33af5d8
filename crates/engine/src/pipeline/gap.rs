//! The set of source tables whose log has lost changes.

use nightload_core::model::TableName;

/// Source tables whose log cannot be used.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GapScope {
    /// The checkpoint's position is itself unusable, so every table is affected.
    pub is_total: bool,
    pub tables: Vec<TableName>,
}

impl GapScope {
    pub fn is_empty(&self) -> bool {
        !self.is_total && self.tables.is_empty()
    }

    pub fn contains(&self, table: &TableName) -> bool {
        self.is_total || self.tables.contains(table)
    }

    /// Whether all of `tables` are in the scope. An empty list means every table.
    pub fn covers(&self, tables: &[TableName]) -> bool {
        if tables.is_empty() { self.is_total } else { tables.iter().all(|table| self.contains(table)) }
    }

    /// An empty list means every table.
    pub fn add_tables(&mut self, tables: &[TableName]) {
        self.is_total |= tables.is_empty();
        for table in tables {
            if !self.contains(table) {
                self.tables.push(table.clone());
            }
        }
    }
}

//! A CDC capture instance, and the columns that it captures.
//!
//! Invariant: a column that was dropped and added again is never taken for the one that the instance captures.

use std::collections::HashMap;

use nightload_core::Result;
use nightload_core::connector::Record;
use nightload_core::model::{Column, TableName};
use nightload_core::sql::Dialect;

use super::position::Lsn;
use super::registry;
use crate::sqlserver::client::SqlServerDialect;

/// The queries whose rows `Instance::parse` and `Instance::add_column` take. The latter's start with the instance's id.
pub const QUERIES: &str = "
    SELECT object_id AS instance, capture_instance, source_object_id, OBJECT_SCHEMA_NAME(source_object_id),
           OBJECT_NAME(source_object_id), start_lsn,
           (SELECT COUNT(*) FROM sys.columns c WHERE c.object_id = t.object_id AND c.name = N'__$command_id'),
           (SELECT COUNT(*) FROM sys.index_columns k
            JOIN sys.columns c ON c.object_id = k.object_id AND c.column_id = k.column_id
            WHERE k.object_id = t.object_id AND k.index_id = 1 AND k.key_ordinal = 2 AND c.name = N'__$command_id'),
           (SELECT COUNT(*) FROM sys.tables s WHERE s.object_id = t.source_object_id AND s.is_tracked_by_cdc = 0)
    FROM cdc.change_tables t ORDER BY create_date, object_id;
    SELECT c.object_id AS captured, c.column_name, c.column_id, c.column_ordinal,
           CASE WHEN c.column_id IS NULL THEN COLUMNPROPERTY(t.source_object_id, c.column_name, 'ColumnId') END
    FROM cdc.captured_columns c JOIN cdc.change_tables t ON t.object_id = c.object_id;";

pub struct Instance {
    pub id: i32,
    pub name: String,
    pub table_id: i32,
    pub table: TableName,
    /// The low-water mark: the change table has every commit from here on. A new instance may not have one yet.
    pub start: Option<Lsn>,
    pub has_command_id: bool,
    /// Whether the change table's clustered index has `__$command_id` right after the commit's LSN.
    pub is_command_id_indexed: bool,
    /// `sp_cdc_enable_table` failed before it marked the table as tracked, so the instance gets no changes.
    pub is_incomplete: bool,
    columns: HashMap<String, CapturedColumn>,
}

struct CapturedColumn {
    /// The source column's id, which may be NULL once it is dropped.
    id: Option<i64>,
    /// If `id` is NULL, the id of the source column that now has the name.
    successor_id: Option<i64>,
    /// Its ordinal in the update mask.
    ordinal: usize,
}

impl Instance {
    pub fn parse(row: &Record) -> Result<Self> {
        Ok(Self {
            id: row.parse(0)?,
            name: row.get_text(1).to_owned(),
            table_id: row.parse(2)?,
            table: TableName::new(row.get_text(3), row.get_text(4)),
            start: row.parse_optional(5)?.filter(|start| *start != Lsn::default()),
            has_command_id: row.is_true(6),
            is_command_id_indexed: row.is_true(7),
            is_incomplete: row.is_true(8),
            columns: HashMap::new(),
        })
    }

    pub fn add_column(&mut self, row: &Record) -> Result<()> {
        let column =
            CapturedColumn { id: row.parse_optional(2)?, ordinal: row.parse(3)?, successor_id: row.parse_optional(4)? };
        self.columns.insert(row.get_text(1).to_owned(), column);
        Ok(())
    }

    pub fn is_owned(&self) -> bool {
        self.name.starts_with(registry::PREFIX)
    }

    pub fn has_changes_after(&self, loaded: Lsn) -> bool {
        self.start.is_some_and(|start| start <= loaded.next())
    }

    pub fn get_ordinal(&self, column: &Column) -> Option<usize> {
        let captured = self.columns.get(&column.name)?;
        let is_same = captured.id.map_or(captured.successor_id != Some(column.id), |id| id == column.id);
        is_same.then_some(captured.ordinal)
    }

    pub fn render_change_table(&self) -> String {
        format!("[cdc].{}", SqlServerDialect.quote_identifier(&format!("{}_CT", self.name)))
    }
}

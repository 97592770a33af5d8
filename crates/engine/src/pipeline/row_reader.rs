//! Scans source rows and converts them to a target's fields, for snapshots, polls and `verify`.
//!
//! Invariant: every row has passed the table's key guards, and has its normalized columns and its hash.

use std::collections::HashSet;
use std::sync::Arc;

use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{Connection, Scan, Warehouse};
use nightload_core::model::{
    Cell, Column, KeyGuard, Normalizer, Row, RowConverter, RowWriter, Rows, TableName, describe_key,
};
use nightload_core::sql::{Select, Statement, TableKind};
use nightload_core::{Error, ErrorKind, Result};

use super::threads::run_overlapped;
use crate::apply::{CopyScreen, diagnose_load};
use crate::compaction::{compute_row_hash, describe_null};
use crate::plan::Input;

/// The size of one bulk load.
pub const BLOCK_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct RowReader {
    source_table: TableName,
    columns: Vec<Column>,
    normalizer: Normalizer,
    guards: Vec<KeyGuard>,
    adds_hash: bool,
    converter: RowConverter,
    key_filter: Option<KeyFilter>,
    /// Takes out the bad rows, which otherwise end the read.
    pub screen: Option<Arc<CopyScreen>>,
}

/// Selects rows in the loader, by a key that the source cannot search for.
#[derive(Clone)]
struct KeyFilter {
    key_indexes: Vec<usize>,
    /// Each is a row of the key's cells.
    keys: HashSet<Vec<u8>>,
}

impl KeyFilter {
    fn accepts_row(&self, row: Row<'_>, buffer: &mut Vec<u8>) -> bool {
        let mut key = RowWriter::reuse(buffer, self.key_indexes.len());
        self.key_indexes.iter().for_each(|index| key.write_cell(row.cell(*index)));
        self.keys.contains(key.finish().bytes())
    }
}

/// A bad value that a scan has met is one that the source still has.
pub fn mark_row_as_current(error: Error) -> Error {
    Error { is_row_current: error.kind == ErrorKind::InvalidData, ..error }
}

impl RowReader {
    pub fn new(input: &Input, converter: RowConverter) -> Self {
        Self {
            source_table: input.table.name.clone(),
            columns: input.columns.iter().filter(|column| column.normalization.is_none()).cloned().collect(),
            normalizer: Normalizer::new(&input.columns),
            guards: input.guards.clone(),
            adds_hash: input.key.is_empty(),
            converter,
            key_filter: None,
            screen: None,
        }
    }

    pub fn with_screen(self, screen: Option<Arc<CopyScreen>>) -> Self {
        Self { screen, ..self }
    }

    /// A reader of only those rows whose key in `input` is among `keys`.
    pub fn with_key_filter(&self, input: &Input, keys: &Rows) -> Self {
        let keys = keys.iter().map(|key| key.bytes().to_vec()).collect();
        Self { key_filter: Some(KeyFilter { key_indexes: input.key.clone(), keys }), ..self.clone() }
    }

    /// A scan of the whole source table, whose rows are for `convert_row`.
    pub fn build_scan(&self) -> Scan {
        let from = Select::scan_unaliased(&self.source_table);
        Scan { table: self.source_table.clone(), columns: self.columns.clone(), from }
    }

    /// Appends the fields for `source_row` to `rows`, unless it is filtered out. Returns whether it did.
    #[inline]
    pub fn convert_row(&self, source_row: Row<'_>, buffer: &mut Vec<u8>, rows: &mut Rows) -> Result<bool> {
        if self.key_filter.as_ref().is_some_and(|filter| !filter.accepts_row(source_row, buffer)) {
            return check_cancellation().map(|()| false);
        }
        let column_count = self.converter.columns().len();
        let mut row = source_row;
        self.guards.iter().try_for_each(|guard| guard.check_row(row))?;
        if self.adds_hash || self.normalizer.count_columns() > 0 {
            let mut writer = RowWriter::reuse(buffer, column_count);
            writer.write_cells(row);
            self.normalizer.write_cells(|index| row.cell(index), &mut writer);
            if self.adds_hash {
                writer.write_cell(Cell::Value(&compute_row_hash(row)));
            }
            row = writer.finish();
        }
        if let Some(screen) = &self.screen
            && !screen.accept_row(source_row, row)?
        {
            return Ok(false);
        }
        self.converter.write(row, true, &mut rows.start_row(column_count)).map(|()| true)
    }

    /// Appends each row of `query` to `rows`, and then calls `on_row`.
    pub fn read_rows(
        &self,
        source: &mut dyn Connection,
        query: &Select,
        rows: &mut Rows,
        mut on_row: impl FnMut(&mut Rows) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = Vec::new();
        let mut has_callback_failed = false;
        let result = source.scan_rows(&self.columns, query, &mut |row: Row<'_>| {
            if !self.convert_row(row, &mut buffer, rows)? {
                return Ok(());
            }
            on_row(rows).inspect_err(|_| has_callback_failed = true)
        });
        result.map_err(|error| if has_callback_failed { error } else { error.add_context(&self.source_table) })
    }

    pub fn get_source_table(&self) -> &TableName {
        &self.source_table
    }

    /// Sends the rows of `query` in blocks of about `BLOCK_BYTES`.
    pub fn read_blocks(
        &self,
        source: &mut dyn Connection,
        query: &Select,
        send: &mut dyn FnMut(Rows) -> Result<()>,
    ) -> Result<()> {
        let mut rows = Rows::default();
        self.read_rows(source, query, &mut rows, |rows| {
            if rows.bytes().len() >= BLOCK_BYTES { send(std::mem::take(rows)) } else { Ok(()) }
        })?;
        if rows.is_empty() { Ok(()) } else { send(rows) }
    }

    /// Bulk-loads the rows of `query` into `table`, and calls `on_block` with the row count of each block.
    pub fn copy_rows(
        &self,
        source: &mut dyn Connection,
        query: &Select,
        warehouse: &mut dyn Warehouse,
        table: &TableName,
        kind: TableKind,
        on_block: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let read_blocks = |send: &mut dyn FnMut(Rows) -> Result<()>| self.read_blocks(source, query, send);
        let result = run_overlapped(read_blocks, |blocks| {
            for rows in blocks {
                let rows = Arc::new(rows);
                self.load_block(warehouse, table, kind, &rows)?;
                on_block(rows.len() as u64);
                check_cancellation()?;
            }
            Ok(())
        });
        result.map_err(mark_row_as_current)
    }

    /// An error for a bad value names its key and column.
    pub fn load_block(
        &self,
        warehouse: &mut dyn Warehouse,
        table: &TableName,
        kind: TableKind,
        rows: &Arc<Rows>,
    ) -> Result<()> {
        let columns = self.converter.columns();
        let key = self.converter.key();
        let load = Statement::BulkLoad {
            table: table.clone(),
            kind,
            columns: columns.to_vec(),
            key: key.to_vec(),
            rows: rows.clone(),
        };
        // A work table allows NULL even where its target does not.
        for (index, (source_column, column)) in self.columns.iter().zip(columns).enumerate() {
            if source_column.nullable
                && !column.nullable
                && let Some(row) = rows.iter().find(|row| row.cell(index) == Cell::Null)
            {
                let cause = format!("key {}: {}", describe_key(row, columns, key), describe_null(&column.name));
                return Err(load.add_table_context(Error::invalid_data(cause)));
            }
        }
        match warehouse.execute_statements(std::slice::from_ref(&load)) {
            Err(error) if error.kind == ErrorKind::InvalidData => {
                Err(load.add_table_context(diagnose_load(warehouse, columns, key, rows)?.unwrap_or(error)))
            }
            result => result.map(drop),
        }
    }
}

//! The two ways by which rows leave a source: a scan of a connection, and the sink of a change log.
//!
//! Invariant: a cell is masked if the column that the caller asked for has a mask.

#![deny(clippy::missing_trait_methods)]

use std::sync::Arc;

use nightload_core::connector::{
    CapturedTable, ChangeSink, Connection, ReadLimit, RowSink, Scan, ScanSink, TableUsage, execute_scans_separately,
};
use nightload_core::error::RowLocation;
use nightload_core::model::{Change, Column, DateTimeValue, Diagnostic, Position, Table, TableName};
use nightload_core::sql::{Dialect, Select};
use nightload_core::{Error, Result};

use super::masker::{Masker, has_masks, unmask_columns};

/// Wraps the connection that `owner` is or has.
pub struct MaskedConnection<T> {
    pub owner: T,
    pub masker: Arc<Masker>,
    get_connection: fn(&mut T) -> &mut dyn Connection,
    dialect: &'static dyn Dialect,
}

impl<T> MaskedConnection<T> {
    pub fn new(mut owner: T, get_connection: fn(&mut T) -> &mut dyn Connection, masker: Arc<Masker>) -> Self {
        Self { dialect: get_connection(&mut owner).dialect(), owner, masker, get_connection }
    }

    fn get_inner(&mut self) -> &mut dyn Connection {
        (self.get_connection)(&mut self.owner)
    }
}

impl<T: Send> Connection for MaskedConnection<T> {
    fn dialect(&self) -> &'static dyn Dialect {
        self.dialect
    }

    fn get_table_dialect(&self, _table: &TableName) -> &'static dyn Dialect {
        self.dialect
    }

    fn get_default_schema(&mut self) -> Result<String> {
        self.get_inner().get_default_schema()
    }

    fn list_tables(&mut self) -> Result<Vec<TableName>> {
        self.get_inner().list_tables()
    }

    fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        let mut tables = self.get_inner().describe_tables(names)?;
        tables.iter_mut().flatten().for_each(|table| self.masker.mask_table(table));
        Ok(tables)
    }

    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
        if !has_masks(columns) {
            return self.get_inner().scan_rows(columns, from, sink);
        }
        let masker = self.masker.clone();
        let mut buffer = Vec::new();
        let mut has_sink_failed = false;
        let result = self.get_inner().scan_rows(&unmask_columns(columns), from, &mut |row| {
            sink(masker.mask_row(row, columns, &mut buffer)).inspect_err(|_| has_sink_failed = true)
        });
        result.map_err(|error| if has_sink_failed { error } else { redact_error(error) })
    }

    fn execute_scans(&mut self, scans: &[Scan], sink: &mut ScanSink<'_>) -> Result<()> {
        if scans.iter().any(|scan| has_masks(&scan.columns)) {
            return execute_scans_separately(self, scans, sink);
        }
        self.get_inner().execute_scans(scans, sink)
    }

    fn check_lock_capacity(&mut self, role: &str, tables: &[TableUsage]) -> Result<Option<Diagnostic>> {
        self.get_inner().check_lock_capacity(role, tables)
    }
}

/// A connector's failed conversion quotes a value that has not been masked yet.
pub fn redact_error(error: Error) -> Error {
    if error.conversion.is_none() {
        return error;
    }
    let cause = "a source value does not fit its column's type; it is not shown, since the column may have a mask";
    Error { cause: cause.to_owned(), conversion: None, source: None, ..error }
}

/// Removes the key that a connector's `error` quotes, if one of its columns has a mask.
pub fn redact_key(error: Error, captured_tables: &[CapturedTable]) -> Error {
    let Some(RowLocation { table, key: Some(key), .. }) = error.row_location.as_deref() else { return error };
    let has_masked_key = |captured: &CapturedTable| {
        captured.table.name == *table && captured.key.iter().any(|index| captured.columns[*index].mask.is_some())
    };
    if !captured_tables.iter().any(has_masked_key) {
        return error;
    }
    let cause = error.cause.replace(key, "(not shown, since it has a mask)");
    Error { cause, row_location: None, ..error }
}

pub struct MaskedSink<'a> {
    /// `sink` has returned an error.
    pub has_failed: bool,
    sink: &'a mut dyn ChangeSink,
    change_masker: ChangeMasker<'a>,
}

struct ChangeMasker<'a> {
    masker: &'a Masker,
    /// For each captured table, its columns if one of them has a mask.
    masked_columns: Vec<Option<&'a [Column]>>,
    old_row: Vec<u8>,
    new_row: Vec<u8>,
}

impl ChangeMasker<'_> {
    fn mask_change<'c>(&'c mut self, table_index: usize, change: Change<'c>) -> Change<'c> {
        let Some(columns) = self.masked_columns[table_index] else { return change };
        let masker = self.masker;
        match change {
            Change::Insert(new) => Change::Insert(masker.mask_row(new, columns, &mut self.new_row)),
            Change::Update { old, new } => Change::Update {
                old: old.map(|old| masker.mask_row(old, columns, &mut self.old_row)),
                new: masker.mask_row(new, columns, &mut self.new_row),
            },
            Change::Delete(old) => Change::Delete(masker.mask_row(old, columns, &mut self.old_row)),
            Change::Truncate => change,
        }
    }
}

impl<'a> MaskedSink<'a> {
    pub fn new(sink: &'a mut dyn ChangeSink, masker: &'a Masker, captured_tables: &'a [CapturedTable]) -> Self {
        let columns = captured_tables.iter().map(|captured| captured.columns.as_slice());
        let masked_columns = columns.map(|columns| has_masks(columns).then_some(columns)).collect();
        Self {
            has_failed: false,
            sink,
            change_masker: ChangeMasker { masker, masked_columns, old_row: Vec::new(), new_row: Vec::new() },
        }
    }
}

impl ChangeSink for MaskedSink<'_> {
    fn accepts_transaction(&self, time: DateTimeValue) -> bool {
        self.sink.accepts_transaction(time)
    }

    fn get_read_limit(&self) -> ReadLimit {
        self.sink.get_read_limit()
    }

    fn prefers_low_latency(&self) -> bool {
        self.sink.prefers_low_latency()
    }

    fn begin_transaction(&mut self, time: DateTimeValue) -> Result<()> {
        self.sink.begin_transaction(time).inspect_err(|_| self.has_failed = true)
    }

    fn write_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        let masked = self.change_masker.mask_change(table_index, change);
        self.sink.write_change(table_index, masked).inspect_err(|_| self.has_failed = true)
    }

    fn add_complete_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        let masked = self.change_masker.mask_change(table_index, change);
        self.sink.add_complete_change(table_index, masked).inspect_err(|_| self.has_failed = true)
    }

    fn set_cascading(&mut self, is_cascading: bool) {
        self.sink.set_cascading(is_cascading);
    }

    fn mark_rewritten(&mut self, table_index: usize) -> Result<()> {
        self.sink.mark_rewritten(table_index).inspect_err(|_| self.has_failed = true)
    }

    fn end_transaction(&mut self, position: &dyn Fn() -> Result<Position>, is_pausing: bool) -> Result<()> {
        self.sink.end_transaction(position, is_pausing).inspect_err(|_| self.has_failed = true)
    }
}

//! Connections, catalogs, types and quoting: what a database's source and warehouse share.

use crate::model::{Column, DateTimeValue, Diagnostic, Row, Table, TableName, Type, Value};
use crate::sql::{Dialect, Function, Select, TableAlias};
use crate::{Error, Result};

pub type RowSink<'a> = dyn FnMut(Row<'_>) -> Result<()> + 'a;

/// Receives each row with the index of its `Scan`.
pub type ScanSink<'a> = dyn FnMut(usize, Row<'_>) -> Result<()> + 'a;

/// The arguments of one `Connection::scan_rows`.
pub struct Scan {
    /// What an error names.
    pub table: TableName,
    pub columns: Vec<Column>,
    pub from: Select,
}

pub trait Connection: Send {
    fn dialect(&self) -> &'static dyn Dialect;

    /// The dialect of queries over `table`, which differs only in a connection to several sources.
    fn get_table_dialect(&self, _table: &TableName) -> &'static dyn Dialect {
        self.dialect()
    }

    fn get_default_schema(&mut self) -> Result<String>;

    /// Every user table and view.
    fn list_tables(&mut self) -> Result<Vec<TableName>>;

    /// One answer for each name, in a number of round trips that does not grow with the names.
    fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>>;

    /// Streams `columns` of the rows of `from`, which has no columns of its own, each cell encoded for its column.
    /// A column with no `engine` is ours: the database's value is converted to its type.
    /// After the sink has failed, the connection may be unusable.
    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()>;

    /// Like `scan_rows` for each of `scans` in turn, in as few round trips as it can.
    fn execute_scans(&mut self, scans: &[Scan], sink: &mut ScanSink<'_>) -> Result<()> {
        execute_scans_separately(self, scans, sink)
    }

    /// Returns a diagnostic if the server has a limit on locks that one transaction on all of `tables` may exceed.
    /// `role` is how the message names the server.
    fn check_lock_capacity(&mut self, _role: &str, _tables: &[TableUsage]) -> Result<Option<Diagnostic>> {
        Ok(None)
    }
}

/// `Connection::execute_scans`, with one round trip for each of `scans`.
pub fn execute_scans_separately(
    connection: &mut (impl Connection + ?Sized),
    scans: &[Scan],
    sink: &mut ScanSink<'_>,
) -> Result<()> {
    for (index, scan) in scans.iter().enumerate() {
        let result = connection.scan_rows(&scan.columns, &scan.from, &mut |row| sink(index, row));
        result.map_err(|error| error.add_context(&scan.table))?;
    }
    Ok(())
}

/// One table that a transaction uses.
pub struct TableUsage {
    pub columns: Vec<Column>,
    pub index_count: usize,
    /// The number of tables with the same columns that the transaction creates and drops.
    pub temporary_table_count: usize,
}

/// One row of a small query, as text.
#[derive(Debug, Clone)]
pub struct Record(pub Vec<Option<String>>);

impl Record {
    pub fn get_optional(&self, index: usize) -> Option<&str> {
        self.0.get(index)?.as_deref()
    }

    /// NULL reads as the empty text.
    pub fn get_text(&self, index: usize) -> &str {
        self.get_optional(index).unwrap_or_default()
    }

    pub fn is_true(&self, index: usize) -> bool {
        matches!(self.get_text(index), "t" | "true" | "1")
    }

    pub fn parse<T: std::str::FromStr>(&self, index: usize) -> Result<T> {
        self.get_text(index).parse().map_err(|_| self.build_unexpected_value_error(index))
    }

    pub fn parse_optional<T: std::str::FromStr>(&self, index: usize) -> Result<Option<T>> {
        self.get_optional(index).map(|_| self.parse(index)).transpose()
    }

    pub fn parse_instant(&self, index: usize) -> Result<DateTimeValue> {
        DateTimeValue::parse_instant(self.get_text(index)).ok_or_else(|| self.build_unexpected_value_error(index))
    }

    fn build_unexpected_value_error(&self, index: usize) -> Error {
        Error::failed(format!("the database gave the unexpected answer {:?}", self.get_optional(index)))
    }
}

/// Collects a small result.
pub fn query_records(connection: &mut dyn Connection, columns: &[(&str, Type)], from: &Select) -> Result<Vec<Record>> {
    let columns: Vec<_> = columns.iter().map(|(name, ty)| Column::new(*name, *ty)).collect();
    let mut records = Vec::new();
    connection.scan_rows(&columns, from, &mut |row| {
        let values = row.cells().zip(&columns).map(|(cell, column)| {
            Value::decode(cell, column).map(|value| (value != Value::Null).then(|| value.to_string()))
        });
        records.push(Record(values.collect::<Result<_, _>>()?));
        Ok(())
    })?;
    Ok(records)
}

/// Counts `rows`, which has no columns and no groups.
pub fn count_rows(connection: &mut dyn Connection, rows: Select) -> Result<u64> {
    let count = Select::scan(rows.add_named_column("n", Function::Count.call([])), TableAlias("c"));
    query_records(connection, &[("n", Type::Int64)], &count)?.first().map_or(Ok(0), |row| row.parse(0))
}

//! Executes simple statements on a few rows in the loader, since the server takes as long to plan one as to write
//! thousands of rows. A package's state is then read once, and each state table takes one insert for each commit.
//!
//! Invariant: a cached table is used only at the `TableVersion` that it was read or written at, and its buffered writes
//! are sent before any statement that the server executes can read or write a stored table.

use std::collections::{BTreeMap, HashSet};

use nightload_core::connector::RowSink;
use nightload_core::model::{Cell, Column, OwnedValue, RowWriter, Rows, TableName, Type, Value};
use nightload_core::sql::{Expr, Query, Relation, Select, Statement, TableAlias, render_column_list};
use nightload_core::{Error, Result};

use super::ClickHouseWarehouse;
use super::dml::encode_rows;
use super::layout::{DELETED_BY, ROW_ID};
use super::row_filter::{RowFilter, parse_constant};
use super::state::StoredTable;
use super::transaction::{TableVersion, Transaction};
use crate::clickhouse::dialect::ClickHouseDialect;

/// A table with more rows and filters than this is not kept for the next transaction.
const MAX_RETAINED_ENTRIES: usize = 2000;

/// By backing table.
#[derive(Default)]
pub struct RowCache(BTreeMap<String, CachedTable>);

struct CachedTable {
    table: StoredTable,
    version: TableVersion,
    /// `rows` has every visible row that one of these accepts.
    complete_filters: Vec<RowFilter>,
    rows: Vec<CachedRow>,
    /// Stored rows whose tombstones have not been sent.
    deleted_rows: Vec<CachedRow>,
}

#[derive(Clone)]
struct CachedRow {
    /// `None` until the row has been sent.
    id: Option<u64>,
    /// One for each column of the table.
    values: Vec<OwnedValue>,
}

impl RowCache {
    pub fn has_buffered_writes(&self) -> bool {
        self.0.values().any(CachedTable::has_buffered_writes)
    }

    pub fn remove_large_tables(&mut self) {
        self.0.retain(|_, cached| cached.rows.len() + cached.complete_filters.len() <= MAX_RETAINED_ENTRIES);
    }
}

impl CachedTable {
    fn has_buffered_writes(&self) -> bool {
        !self.deleted_rows.is_empty() || self.rows.iter().any(|row| row.id.is_none())
    }

    /// Returns the values of the rows that it deletes.
    fn delete_rows(&mut self, filter: &RowFilter) -> Vec<Vec<OwnedValue>> {
        let rows: Vec<_> = self.rows.extract_if(.., |row| filter.accepts_row(&row.values)).collect();
        self.deleted_rows.extend(rows.iter().filter(|row| row.id.is_some()).cloned());
        rows.into_iter().map(|row| row.values).collect()
    }

    fn insert_rows(&mut self, rows: Vec<Vec<OwnedValue>>) -> u64 {
        let row_count = rows.len() as u64;
        self.rows.extend(rows.into_iter().map(|values| CachedRow { id: None, values }));
        row_count
    }
}

impl Transaction {
    /// The entry is empty if `table` has been written since, other than through the cache.
    fn get_cached_table(&mut self, table: &StoredTable) -> &mut CachedTable {
        let version = self.get_table_version(table);
        let create_entry = || CachedTable {
            table: table.clone(),
            version,
            complete_filters: Vec::new(),
            rows: Vec::new(),
            deleted_rows: Vec::new(),
        };
        let cached = self.row_cache.0.entry(table.backing_table.clone()).or_insert_with(create_entry);
        if cached.version != version {
            *cached = create_entry();
        }
        cached
    }
}

impl ClickHouseWarehouse {
    /// Returns the row count of `statement`, or `None` if the server must execute it.
    pub(super) fn execute_in_cache(
        &mut self,
        transaction: &mut Transaction,
        statement: &Statement,
    ) -> Result<Option<u64>> {
        match statement {
            Statement::Insert { table, columns, query: Query::Values(rows), .. } => {
                Ok(self.insert_cached_rows(transaction, table, columns, rows))
            }
            Statement::Update { table, from: None, set, filter } => {
                self.update_cached_rows(transaction, table, set, filter)
            }
            Statement::Delete { table, from: None, filter } => {
                let Some((table, filter)) = self.cache_rows(transaction, table, filter)? else { return Ok(None) };
                Ok(Some(transaction.get_cached_table(&table).delete_rows(&filter).len() as u64))
            }
            _ => Ok(None),
        }
    }

    fn insert_cached_rows(
        &self,
        transaction: &mut Transaction,
        name: &TableName,
        columns: &[Column],
        rows: &[Vec<Expr>],
    ) -> Option<u64> {
        let table = transaction.state.find_table(name)?.clone();
        let stored_columns = self.get_columns(&table);
        if !columns.iter().map(|column| &column.name).eq(stored_columns.iter().map(|column| &column.name)) {
            return None;
        }
        let parse_value = |(expr, column)| parse_constant(expr, column).map(OwnedValue::from);
        let rows = rows.iter().map(|row| row.iter().zip(stored_columns).map(parse_value).collect());
        let rows = rows.collect::<Option<_>>()?;
        Some(transaction.get_cached_table(&table).insert_rows(rows))
    }

    fn update_cached_rows(
        &mut self,
        transaction: &mut Transaction,
        name: &TableName,
        assignments: &[(String, Expr)],
        filter: &Expr,
    ) -> Result<Option<u64>> {
        let Some(table) = transaction.state.find_table(name) else { return Ok(None) };
        let columns = self.get_columns(table);
        let mut new_values = Vec::new();
        for (column_name, expr) in assignments {
            let index = columns.iter().position(|column| column.name == *column_name);
            let Some(new_value) = index.and_then(|index| Some((index, parse_constant(expr, &columns[index])?))) else {
                return Ok(None);
            };
            new_values.push(new_value);
        }
        let Some((table, filter)) = self.cache_rows(transaction, name, filter)? else { return Ok(None) };
        let cached = transaction.get_cached_table(&table);
        let mut rows = cached.delete_rows(&filter);
        for values in &mut rows {
            new_values.iter().for_each(|(index, value)| values[*index] = OwnedValue::from(*value));
        }
        Ok(Some(cached.insert_rows(rows)))
    }

    /// Like `Connection::scan_rows`. Returns false, and calls no `sink`, if the server must execute the scan.
    pub(super) fn scan_cached_rows(
        &mut self,
        transaction: &mut Transaction,
        columns: &[Column],
        from: &Select,
        sink: &mut RowSink<'_>,
    ) -> Result<bool> {
        let is_plain_scan =
            from.joins.is_empty() && from.group_by.is_empty() && from.having.is_none() && from.order_by.is_empty();
        let Some(Relation::Table(name)) = from.from.as_ref().map(|from| &from.relation) else { return Ok(false) };
        let Some(table) = transaction.state.find_table(name).filter(|_| is_plain_scan) else { return Ok(false) };
        let stored_columns = self.get_columns(table);
        let find_index = |column: &Column| stored_columns.iter().position(|stored| stored.name == column.name);
        let Some(indexes) = columns.iter().map(find_index).collect::<Option<Vec<_>>>() else { return Ok(false) };
        let Some((table, filter)) = self.cache_rows(transaction, name, &Expr::all(from.filters.clone()))? else {
            return Ok(false);
        };
        let mut buffer = Vec::new();
        for row in transaction.get_cached_table(&table).rows.iter().filter(|row| filter.accepts_row(&row.values)) {
            let mut writer = RowWriter::reuse(&mut buffer, columns.len());
            for (index, column) in indexes.iter().zip(columns) {
                write_value(row.values[*index].as_value(), column, &mut writer)?;
            }
            sink(writer.finish())?;
        }
        Ok(true)
    }

    /// Reads the rows that `filter` accepts, unless they are cached. `None` if only the server can evaluate it.
    fn cache_rows(
        &mut self,
        transaction: &mut Transaction,
        name: &TableName,
        filter: &Expr,
    ) -> Result<Option<(StoredTable, RowFilter)>> {
        let Some(table) = transaction.state.find_table(name).cloned() else { return Ok(None) };
        let mut columns = self.get_columns(&table).to_vec();
        let Some(row_filter) = table.key.first().and_then(|key| RowFilter::parse(filter, &columns, key)) else {
            return Ok(None);
        };
        let cached = transaction.get_cached_table(&table);
        if cached.complete_filters.iter().any(|complete| row_filter.implies(complete)) {
            return Ok(Some((table, row_filter)));
        }
        // Without their tombstones, the rows that the cache has deleted are read again.
        let known_ids: HashSet<_> = cached.rows.iter().chain(&cached.deleted_rows).filter_map(|row| row.id).collect();
        columns.push(Column::new(ROW_ID, Type::Int64));
        let mut new_rows = Vec::new();
        let rows = Select::scan(name, TableAlias::TARGET).add_filter(filter.clone());
        self.stream_rows(transaction, Some(&table), &columns, &rows, &mut |row| {
            let values =
                row.cells().zip(&columns).map(|(cell, column)| Value::decode(cell, column).map(OwnedValue::from));
            let mut values = values.collect::<Result<Vec<_>, _>>()?;
            let id = values.pop().and_then(|id| id.as_value().as_int());
            let id = id.ok_or_else(|| Error::failed(format!("a row of {name} has no {ROW_ID}")))? as u64;
            new_rows.extend((!known_ids.contains(&id)).then_some(CachedRow { id: Some(id), values }));
            Ok(())
        })?;
        let cached = transaction.get_cached_table(&table);
        cached.rows.extend(new_rows);
        cached.complete_filters.push(row_filter.clone());
        Ok(Some((table, row_filter)))
    }

    /// Sends the buffered writes, with one insert for each table.
    pub(super) fn flush_row_cache(&self, transaction: &mut Transaction) -> Result<()> {
        let mut row_cache = std::mem::take(&mut transaction.row_cache);
        let written_tables = row_cache.0.values_mut().filter(|cached| cached.has_buffered_writes());
        let inserts = written_tables.map(|cached| self.take_buffered_writes(transaction, cached));
        self.client.insert_rows_concurrently(inserts.collect::<Result<_>>()?)?;
        transaction.row_cache = row_cache;
        Ok(())
    }

    /// Returns their INSERT and its rows, and counts them as sent.
    fn take_buffered_writes(
        &self,
        transaction: &mut Transaction,
        cached: &mut CachedTable,
    ) -> Result<(String, Vec<u8>)> {
        let table = &cached.table;
        let columns = self.get_columns(table);
        let batch = self.open_batch(transaction)?;
        let mut rows = Rows::default();
        // For each of `rows`: its `ROW_ID` and its `DELETED_BY`.
        let mut suffixes = Vec::new();
        for row in cached.rows.iter_mut().filter(|row| row.id.is_none()) {
            let id = self.get_next_row_id(transaction, table)?;
            transaction.get_writes_mut(table).add_inserted(1)?;
            row.id = Some(id);
            append_row(&row.values, columns, |_| true, &mut rows)?;
            suffixes.push([id, 0]);
        }
        for row in cached.deleted_rows.drain(..) {
            transaction.get_writes_mut(table).deleted += 1;
            let is_required = |column: &Column| !column.nullable || table.key.contains(&column.name);
            append_row(&row.values, columns, is_required, &mut rows)?;
            suffixes.extend(row.id.map(|id| [id, batch]));
        }
        let data = encode_rows(&rows, columns, &[], columns, |index, output| {
            output.extend(suffixes[index as usize].into_iter().flat_map(u64::to_le_bytes));
        })?;
        let column_list = render_column_list(&ClickHouseDialect, columns);
        let backing_table = self.layout.render_table(&table.backing_table);
        cached.version = transaction.get_table_version(table);
        Ok((format!("INSERT INTO {backing_table} ({column_list}, {ROW_ID}, {DELETED_BY})"), data))
    }
}

/// Writes NULL for each column that `is_written` rejects.
fn append_row(
    values: &[OwnedValue],
    columns: &[Column],
    is_written: impl Fn(&Column) -> bool,
    rows: &mut Rows,
) -> Result<()> {
    let mut writer = rows.start_row(columns.len());
    for (value, column) in values.iter().zip(columns) {
        write_value(if is_written(column) { value.as_value() } else { Value::Null }, column, &mut writer)?;
    }
    Ok(())
}

fn write_value(value: Value<'_>, column: &Column, writer: &mut RowWriter<'_>) -> Result<()> {
    match value {
        Value::Null => writer.write_cell(Cell::Null),
        _ => writer.write_cell_with(|bytes| value.encode(column, bytes))?,
    }
    Ok(())
}

//! Inserts, updates and deletes of stored tables, all executed as inserts into their backing tables.
//!
//! Invariant: each new row gets an unused id within its batch's range, and `Transaction::writes` counts every row and
//! tombstone of the batch.

use nightload_core::model::{Column, Rows, TableName, describe_key};
use nightload_core::sql::{Expr, RowMatch, Select, TableAlias, join_list, render_column_list};
use nightload_core::{Error, Result};

use super::ClickHouseWarehouse;
use super::layout::{DELETED_BY, ROW_ID, ROW_IDS_PER_BATCH};
use super::state::StoredTable;
use super::transaction::Transaction;
use super::translate::TranslatedQuery;
use crate::clickhouse::client::{codec, types};
use crate::clickhouse::dialect::{ClickHouseDialect, quote_identifier, quote_text};

const T: TableAlias<'_> = TableAlias::TARGET;

/// The rows that an update or delete affects.
#[derive(Clone, Copy)]
pub struct RowSelection<'a> {
    pub from: Option<&'a RowMatch>,
    pub filter: &'a Expr,
}

impl RowSelection<'_> {
    /// A query over the affected rows of `table`, with no columns yet.
    pub fn scan_rows(self, table: &TableName) -> Select {
        let rows = match self.from {
            Some(from) => {
                Select::scan(&from.relation, TableAlias::SOURCE).add_inner_join(table, T, build_join_condition(from))
            }
            None => Select::scan(table, T),
        };
        rows.add_filter(self.filter.clone())
    }

    /// The list of the table's columns that `from` matches, and a query for their values. `None` unless each is compared
    /// with a column of its own name, and so of its own type.
    fn select_matched_keys(self) -> Option<(String, Select)> {
        let from = self.from?;
        let mut names = Vec::new();
        for pair in &from.on {
            match pair {
                (Expr::Column { name, .. }, Expr::Column { name: other_name, .. }) if name == other_name => {
                    names.push(name)
                }
                _ => return None,
            }
        }
        let keys =
            Select::scan(&from.relation, TableAlias::SOURCE).add_columns(from.on.iter().map(|(_, key)| key.clone()));
        (!names.is_empty()).then(|| (join_list(names, |name| format!("t.{}", quote_identifier(name))), keys))
    }
}

pub fn build_join_condition(from: &RowMatch) -> Expr {
    Expr::all(from.on.iter().map(|(target, source)| target.clone().eq(source.clone())))
}

/// What an insert into a backing table writes for each of its input rows.
#[derive(Clone, Copy, PartialEq)]
enum WriteKind {
    Row,
    Tombstone,
    RowAndTombstone,
}

/// Encodes `rows` as RowBinary for a table that has `table_columns`. `append_suffix` gets the index of each row.
pub fn encode_rows(
    rows: &Rows,
    columns: &[Column],
    key: &[usize],
    table_columns: &[Column],
    mut append_suffix: impl FnMut(u64, &mut Vec<u8>),
) -> Result<Vec<u8>> {
    let mut nullability = Vec::new();
    for column in columns {
        let stored = table_columns.iter().find(|stored| stored.name == column.name && stored.native == column.native);
        let stored =
            stored.ok_or_else(|| Error::transient(format!("`{}` has changed in the warehouse", column.name)))?;
        nullability.push(stored.nullable);
    }
    let mut output = Vec::with_capacity(rows.bytes().len());
    for (index, row) in (0..).zip(rows.iter()) {
        for ((cell, column), is_nullable) in row.cells().zip(columns).zip(&nullability) {
            codec::write_cell(cell, column, *is_nullable, &mut output)
                .map_err(|error| Error::from(error).add_context(format!("key {}", describe_key(row, columns, key))))?;
        }
        append_suffix(index, &mut output);
    }
    Ok(output)
}

impl ClickHouseWarehouse {
    /// The value of `column` after an update with `assignments`.
    pub(super) fn build_updated_value(
        &self,
        transaction: &Transaction,
        column: &Column,
        assignments: &[(String, Expr)],
        row_id_table: Option<&StoredTable>,
    ) -> Result<Expr> {
        let Some((_, value)) = assignments.iter().find(|(name, _)| *name == column.name) else {
            return Ok(T.column(column));
        };
        let value = self.create_translator(transaction, row_id_table).translate_expr(value.clone())?;
        Ok(Expr::Native(format!("CAST({value} AS {})", types::render_type(column))))
    }

    pub(super) fn get_next_row_id(&self, transaction: &mut Transaction, table: &StoredTable) -> Result<u64> {
        let batch = self.open_batch(transaction)?;
        Ok(batch * ROW_IDS_PER_BATCH + transaction.get_writes_mut(table).inserted)
    }

    /// Executes an insert into the backing table, and returns the number of its input rows.
    fn execute_write(
        &self,
        transaction: &mut Transaction,
        table: &StoredTable,
        sql: &str,
        kind: WriteKind,
    ) -> Result<u64> {
        let batch = self.open_batch(transaction)?;
        let first_id = self.get_next_row_id(transaction, table)?;
        let last_id = (batch + 1) * ROW_IDS_PER_BATCH - 1;
        // The server's figure also counts what a materialized view writes, and on a cluster what the shards do.
        if self.client.execute_insert(sql)? == Some(0) && self.layout.cluster.is_none() {
            return Ok(0);
        }

        let count_rows = |condition: String| {
            let backing_table = self.layout.render_table(&table.backing_table);
            self.client.query_value::<u64>(&format!("SELECT count() FROM {backing_table} WHERE {condition}"))
        };
        let writes = transaction.get_writes_mut(table);
        let row_count = match kind {
            WriteKind::Tombstone => count_rows(format!("{DELETED_BY} = {batch}"))?.saturating_sub(writes.deleted),
            _ => count_rows(format!("{DELETED_BY} = 0 AND {ROW_ID} BETWEEN {first_id} AND {last_id}"))?,
        };
        if kind != WriteKind::Row {
            writes.deleted += row_count;
        }
        if kind != WriteKind::Tombstone {
            writes.add_inserted(row_count)?;
        }
        Ok(row_count)
    }

    /// The table's identity column, unless it is among the inserted `columns`.
    fn find_generated_column(&self, table: &StoredTable, columns: &[Column]) -> Option<&Column> {
        let is_omitted = |name: &str| columns.iter().all(|column| column.name != name);
        self.get_columns(table).iter().find(|column| column.identity && is_omitted(&column.name))
    }

    /// Returns the first of `count` keys, which stay reserved even if the transaction aborts.
    fn reserve_surrogate_keys(&self, table: &StoredTable, count: u64) -> Result<u64> {
        let mut state = self.update_state(|latest| {
            latest.get_counters_mut(&table.backing_table).max_surrogate_key += count;
            Ok(())
        })?;
        Ok(state.get_counters_mut(&table.backing_table).max_surrogate_key - count + 1)
    }

    pub(super) fn load_rows(
        &self,
        transaction: &mut Transaction,
        table: &StoredTable,
        columns: &[Column],
        key: &[usize],
        rows: &Rows,
    ) -> Result<u64> {
        let row_count = rows.len() as u64;
        let mut column_list = format!("{}, {ROW_ID}", render_column_list(&ClickHouseDialect, columns));
        let mut first_ids = vec![self.get_next_row_id(transaction, table)?];
        if let Some(column) = self.find_generated_column(table, columns) {
            column_list += &format!(", {}", quote_identifier(&column.name));
            first_ids.push(self.reserve_surrogate_keys(table, row_count)?);
        }
        transaction.get_writes_mut(table).add_inserted(row_count)?;
        let data = encode_rows(rows, columns, key, self.get_columns(table), |index, output| {
            for first_id in &first_ids {
                output.extend_from_slice(&(first_id + index).to_le_bytes());
            }
        })?;
        let backing_table = self.layout.render_table(&table.backing_table);
        self.client.insert_rows(&format!("INSERT INTO {backing_table} ({column_list})"), data)?;
        Ok(row_count)
    }

    pub(super) fn insert_rows(
        &self,
        transaction: &mut Transaction,
        table: &StoredTable,
        columns: &[Column],
        query: &TranslatedQuery,
    ) -> Result<u64> {
        let mut column_list = format!("{}, {ROW_ID}", render_column_list(&ClickHouseDialect, columns));
        let mut surrogate_key = String::new();
        let mut known_count = query.row_count;
        if let Some(column) = self.find_generated_column(table, columns) {
            let row_count = self.count_query_rows(query)?;
            if row_count == 0 {
                return Ok(0);
            }
            known_count = Some(row_count);
            column_list += &format!(", {}", quote_identifier(&column.name));
            surrogate_key = format!(", {} + n", self.reserve_surrogate_keys(table, row_count)?);
        }
        let backing_table = self.layout.render_table(&table.backing_table);
        let first_id = self.get_next_row_id(transaction, table)?;
        let values = join_list(0..columns.len(), |index| format!("v{index}"));
        let sql = format!(
            "INSERT INTO {backing_table} ({column_list}) SELECT {values}, {first_id} + n{surrogate_key} \
             FROM (SELECT *, rowNumberInAllBlocks() AS n FROM ({}) AS r ({values}))",
            query.sql
        );
        let Some(row_count) = known_count else { return self.execute_write(transaction, table, &sql, WriteKind::Row) };
        transaction.get_writes_mut(table).add_inserted(row_count)?;
        self.client.execute(&sql)?;
        Ok(row_count)
    }

    pub(super) fn delete_rows(
        &self,
        transaction: &mut Transaction,
        table: &StoredTable,
        selection: RowSelection<'_>,
    ) -> Result<u64> {
        let names: Vec<_> = table.key.iter().map(String::as_str).chain([ROW_ID]).collect();
        let values: Vec<_> = names.iter().map(|name| T.named(name)).collect();
        let translator = self.create_translator(transaction, Some(table));
        let join = selection.scan_rows(&table.name).set_distinct().add_columns(values.clone());
        let mut query = translator.translate_query(join)?;
        if query.is_known_empty() {
            return Ok(0);
        }
        // A set of keys takes half the time of a join. A shard cannot read the temporary table that they are in.
        if let Some((key_columns, keys)) = selection.select_matched_keys().filter(|_| self.layout.cluster.is_none()) {
            let keys = translator.translate_query(keys)?.sql;
            let is_matched = Expr::Native(format!("({key_columns}) IN ({keys})"));
            let rows = Select::scan(&table.name, T).add_filter(is_matched).add_filter(selection.filter.clone());
            query = translator.translate_query(rows.add_columns(values))?;
        }
        drop(translator);
        let batch = self.open_batch(transaction)?;
        let sql = format!(
            "INSERT INTO {} ({}, {DELETED_BY}) SELECT *, {batch} FROM ({})",
            self.layout.render_table(&table.backing_table),
            join_list(names, quote_identifier),
            query.sql
        );
        self.execute_write(transaction, table, &sql, WriteKind::Tombstone)
    }

    pub(super) fn update_rows(
        &self,
        transaction: &mut Transaction,
        table: &StoredTable,
        assignments: &[(String, Expr)],
        selection: RowSelection<'_>,
    ) -> Result<u64> {
        let columns = self.get_columns(table);
        let mut select = selection.scan_rows(&table.name);
        for (index, column) in columns.iter().enumerate() {
            let value = self.build_updated_value(transaction, column, assignments, Some(table))?;
            select = select.add_named_column(&format!("nightload_new_{index}"), value);
        }
        for (index, name) in table.key.iter().enumerate() {
            select = select.add_named_column(&format!("nightload_key_{index}"), T.named(name));
        }
        select = select.add_named_column("nightload_old", T.named(ROW_ID));
        let query = self.create_translator(transaction, Some(table)).translate_query(select)?;
        if query.is_known_empty() {
            return Ok(0);
        }
        // A tombstone has only the key, which routes it to the shard of its row.
        let values = join_list(columns.iter().enumerate(), |(index, column)| {
            let tombstone_value = match table.key.iter().position(|name| *name == column.name) {
                Some(key_index) => format!("nightload_key_{key_index}"),
                None => format!("defaultValueOfTypeName({})", quote_text(&types::render_type(column))),
            };
            format!("if(is_tombstone, {tombstone_value}, nightload_new_{index})")
        });
        let first_id = self.get_next_row_id(transaction, table)?;
        let batch = self.open_batch(transaction)?;
        let sql = format!(
            "INSERT INTO {} ({}, {ROW_ID}, {DELETED_BY}) \
             SELECT {values}, if(is_tombstone, nightload_old, {first_id} + n), is_tombstone * {batch} \
             FROM (SELECT *, rowNumberInAllBlocks() AS n FROM ({})) ARRAY JOIN [0, 1] AS is_tombstone",
            self.layout.render_table(&table.backing_table),
            render_column_list(&ClickHouseDialect, columns),
            query.sql
        );
        self.execute_write(transaction, table, &sql, WriteKind::RowAndTombstone)
    }
}

//! Temporary tables, in the server's memory. An update or delete replaces the whole table.
//!
//! Invariant: `TemporaryTable::row_count` is exact, so that statements over an empty table can be skipped.

use nightload_core::model::{Column, Rows, TableName};
use nightload_core::sql::{Dialect, Expr, Select, TableAlias, join_list, render_column_list};
use nightload_core::{Error, Result};

use super::ClickHouseWarehouse;
use super::dml::{RowSelection, build_join_condition, encode_rows};
use super::transaction::{TemporaryTable, Transaction};
use super::translate::TranslatedQuery;
use crate::clickhouse::dialect::{ClickHouseDialect, quote_identifier};

impl Transaction {
    fn require_temporary_table(&mut self, name: &TableName) -> Result<&mut TemporaryTable> {
        self.temporary_tables.get_mut(name).ok_or_else(|| Error::failed(format!("there is no scratch table {name}")))
    }
}

impl ClickHouseWarehouse {
    /// Creates or replaces the table on the server, with the rows of `query` if there is one.
    fn create_temporary_table(
        &mut self,
        transaction: &mut Transaction,
        name: &TableName,
        query: Option<&str>,
    ) -> Result<()> {
        let columns = &transaction.require_temporary_table(name)?.columns;
        let definitions = join_list(columns, |column| ClickHouseDialect.render_column_definition(column));
        let contents = query.map(|query| format!(" AS {query}")).unwrap_or_default();
        self.client.execute_in_session(&format!(
            "CREATE OR REPLACE TEMPORARY TABLE {} ({definitions}) ENGINE = Memory{contents}",
            quote_identifier(&name.name)
        ))
    }

    /// Creates the table on the server if necessary, and returns an INSERT up to its column list.
    fn prepare_insert(
        &mut self,
        transaction: &mut Transaction,
        name: &TableName,
        columns: &[Column],
    ) -> Result<String> {
        if transaction.require_temporary_table(name)?.row_count == 0 {
            self.create_temporary_table(transaction, name, None)?;
        }
        let column_list = render_column_list(&ClickHouseDialect, columns);
        Ok(format!("INSERT INTO {} ({column_list})", quote_identifier(&name.name)))
    }

    /// Returns by how many rows the table has grown or shrunk.
    fn refresh_row_count(&self, transaction: &mut Transaction, name: &TableName) -> Result<u64> {
        let row_count = self.client.query_value(&format!("SELECT count() FROM {}", quote_identifier(&name.name)))?;
        let previous_count = std::mem::replace(&mut transaction.require_temporary_table(name)?.row_count, row_count);
        Ok(previous_count.abs_diff(row_count))
    }

    pub(super) fn load_temporary_rows(
        &mut self,
        transaction: &mut Transaction,
        name: &TableName,
        columns: &[Column],
        key: &[usize],
        rows: &Rows,
    ) -> Result<u64> {
        let data = encode_rows(rows, columns, key, &transaction.require_temporary_table(name)?.columns, |_, _| {})?;
        let insert = self.prepare_insert(transaction, name, columns)?;
        self.client.insert_rows(&insert, data)?;
        transaction.require_temporary_table(name)?.row_count += rows.len() as u64;
        Ok(rows.len() as u64)
    }

    pub(super) fn insert_temporary_rows(
        &mut self,
        transaction: &mut Transaction,
        name: &TableName,
        columns: &[Column],
        query: &TranslatedQuery,
    ) -> Result<u64> {
        let insert = self.prepare_insert(transaction, name, columns)?;
        // No materialized view reads a temporary table, so the server's figure is that table's alone.
        match self.client.execute_insert(&format!("{insert} {}", query.sql))? {
            Some(row_count) if self.layout.cluster.is_none() => {
                transaction.require_temporary_table(name)?.row_count += row_count;
                Ok(row_count)
            }
            _ => self.refresh_row_count(transaction, name),
        }
    }

    pub(super) fn delete_temporary_rows(
        &mut self,
        transaction: &mut Transaction,
        name: &TableName,
        selection: RowSelection<'_>,
    ) -> Result<u64> {
        let columns = transaction.require_temporary_table(name)?.columns.clone();
        if self.count_rows(transaction, selection.scan_rows(name))? == 0 {
            return Ok(0);
        }
        let remaining_rows = self.render_unaffected_rows(transaction, name, &columns, selection)?;
        self.create_temporary_table(transaction, name, Some(&remaining_rows))?;
        self.refresh_row_count(transaction, name)
    }

    pub(super) fn update_temporary_rows(
        &mut self,
        transaction: &mut Transaction,
        name: &TableName,
        assignments: &[(String, Expr)],
        selection: RowSelection<'_>,
    ) -> Result<u64> {
        let columns = transaction.require_temporary_table(name)?.columns.clone();
        let row_count = self.count_rows(transaction, selection.scan_rows(name))?;
        if row_count == 0 {
            return Ok(0);
        }
        let mut select = selection.scan_rows(name);
        for column in &columns {
            let value = self.build_updated_value(transaction, column, assignments, None)?;
            select = select.add_named_column(&column.name, value);
        }
        let updated_rows = self.create_translator(transaction, None).translate_query(select)?.sql;
        let unaffected_rows = self.render_unaffected_rows(transaction, name, &columns, selection)?;
        self.create_temporary_table(transaction, name, Some(&format!("{unaffected_rows} UNION ALL {updated_rows}")))?;
        self.refresh_row_count(transaction, name)?;
        Ok(row_count)
    }

    /// A query for the rows of the table that are not in `selection`.
    fn render_unaffected_rows(
        &self,
        transaction: &Transaction,
        name: &TableName,
        columns: &[Column],
        selection: RowSelection<'_>,
    ) -> Result<String> {
        let translator = self.create_translator(transaction, None);
        let filter = format!("ifNull({}, 0)", translator.translate_expr(selection.filter.clone())?);
        let exclusion = match selection.from {
            Some(from) => {
                let source = translator.translate_relation(from.relation.clone())?;
                let condition = translator.translate_expr(build_join_condition(from))?;
                format!("LEFT ANTI JOIN {source} AS s ON {condition} AND {filter}")
            }
            None => format!("WHERE NOT ({filter})"),
        };
        let mut select = Select::scan(name, TableAlias::TARGET);
        for column in columns {
            select = select.add_named_column(&column.name, TableAlias::TARGET.column(column));
        }
        Ok(format!("{} {exclusion}", translator.translate_query(select)?.sql))
    }
}

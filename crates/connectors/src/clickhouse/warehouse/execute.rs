//! Executes statements and scans within a transaction.
//!
//! Invariant: every query passes through the transaction's translator, and so reads the transaction's snapshot.

use nightload_core::connector::RowSink;
use nightload_core::model::{Column, RowWriter};
use nightload_core::sql::{Dialect, Expr, IndexKind, JoinHint, Select, Statement};
use nightload_core::{Error, Result};

use super::ClickHouseWarehouse;
use super::dml::RowSelection;
use super::state::StoredTable;
use super::transaction::{TemporaryTable, Transaction};
use super::translate::TranslatedQuery;
use crate::clickhouse::client::{codec, types};
use crate::clickhouse::dialect::{ClickHouseDialect, quote_identifier};

impl ClickHouseWarehouse {
    /// Returns the number of rows that `statement` affected or counted.
    pub(super) fn execute_statement(&mut self, transaction: &mut Transaction, statement: &Statement) -> Result<u64> {
        if let Some(row_count) = self.execute_in_cache(transaction, statement)? {
            return Ok(row_count);
        }
        if may_access_rows(statement) {
            self.flush_row_cache(transaction)?;
        }
        self.apply_join_hint(statement.get_join_hint().flatten());
        match statement {
            Statement::CreateSchema(name) => self.create_database(name)?,
            Statement::CreateTable { table, kind, columns, key } => {
                self.create_table(transaction, table, *kind, columns, key)?
            }
            Statement::AddColumn { table, column, .. } => self.add_column(transaction, table, column)?,
            Statement::AlterColumn { table, column } => self.alter_column(transaction, table, column)?,
            Statement::RenameTable { table, to, .. } => self.rename_table(transaction, table, to)?,
            Statement::DropTable { table, .. } => self.drop_table(transaction, table)?,
            Statement::CreateTemporaryTable { table, columns, .. } => {
                let empty_table = TemporaryTable { columns: columns.clone(), row_count: 0 };
                transaction.temporary_tables.insert(table.clone(), empty_table);
            }
            Statement::CreateIndex { table, name, parts, kind: IndexKind::Declared } => {
                self.create_index(transaction, table, name, parts)?;
            }
            Statement::DropIndex { table, name } => self.drop_index(transaction, table, name)?,
            // A backing table is sorted by its key, and loading needs no other index.
            Statement::CreateIndex { .. } | Statement::Analyze(_) => {}
            // The dialect rejects it.
            Statement::Hook(_) => ClickHouseDialect.render_statement(statement).map(drop)?,
            Statement::Count { rows, .. } => return self.count_rows(transaction, rows.clone()),
            Statement::BulkLoad { table, columns, key, rows, .. } => {
                return match table.schema {
                    None => self.load_temporary_rows(transaction, table, columns, key, rows),
                    Some(_) => self.load_rows(transaction, &transaction.require_table(table)?, columns, key, rows),
                };
            }
            Statement::Insert { table, columns, query, .. } | Statement::BulkInsert { table, columns, query, .. } => {
                let query = self.create_translator(transaction, None).translate_query(query.clone())?;
                return match table.schema {
                    _ if query.is_known_empty() => Ok(0),
                    None => self.insert_temporary_rows(transaction, table, columns, &query),
                    Some(_) => self.insert_rows(transaction, &transaction.require_table(table)?, columns, &query),
                };
            }
            Statement::Update { table, from, set, filter } => {
                let selection = RowSelection { from: from.as_ref(), filter };
                return match table.schema {
                    None => self.update_temporary_rows(transaction, table, set, selection),
                    Some(_) => self.update_rows(transaction, &transaction.require_table(table)?, set, selection),
                };
            }
            Statement::Delete { table, from, filter } => {
                let selection = RowSelection { from: from.as_ref(), filter };
                return match table.schema {
                    None => self.delete_temporary_rows(transaction, table, selection),
                    Some(_) => self.delete_rows(transaction, &transaction.require_table(table)?, selection),
                };
            }
        }
        Ok(0)
    }

    /// With the few rows on the hashed side, the server looks their keys up in the other side's index.
    fn apply_join_hint(&mut self, hint: Option<JoinHint>) {
        self.client.set_setting("query_plan_join_swap_table", if hint == Some(JoinHint::Seek) { "1" } else { "auto" });
    }

    pub(super) fn count_rows(&self, transaction: &Transaction, rows: Select) -> Result<u64> {
        let select = replace_columns(rows, [Expr::Integer(1)]);
        let query = self.create_translator(transaction, None).translate_query(select)?;
        self.count_query_rows(&query)
    }

    pub(super) fn count_query_rows(&self, query: &TranslatedQuery) -> Result<u64> {
        match query.row_count {
            Some(row_count) => Ok(row_count),
            None => self.client.query_value(&format!("SELECT count() FROM ({})", query.sql)),
        }
    }

    /// The rows of `row_id_table` also have the column `ROW_ID`.
    pub(super) fn stream_rows(
        &mut self,
        transaction: &Transaction,
        row_id_table: Option<&StoredTable>,
        columns: &[Column],
        from: &Select,
        sink: &mut RowSink<'_>,
    ) -> Result<()> {
        let mut column_types = Vec::new();
        let mut values = Vec::new();
        for column in columns {
            let (ty, native) = types::map_type(column.ty);
            column_types.push(ty);
            values.push(Expr::Native(format!("CAST({} AS Nullable({native}))", quote_identifier(&column.name))));
        }
        let query =
            self.create_translator(transaction, row_id_table).translate_query(replace_columns(from.clone(), values))?;
        self.apply_join_hint(None);

        let mut pending_bytes = Vec::new();
        let mut row_buffer = Vec::new();
        self.client.stream_result(&query.sql, "RowBinary", |chunk| {
            pending_bytes.extend_from_slice(chunk);
            let mut remaining = &pending_bytes[..];
            loop {
                let mut input = remaining;
                let mut row = RowWriter::reuse(&mut row_buffer, column_types.len());
                if column_types.iter().try_for_each(|ty| codec::read_cell(&mut input, *ty, &mut row)).is_none() {
                    break;
                }
                sink(row.finish())?;
                remaining = input;
            }
            pending_bytes.drain(..pending_bytes.len() - remaining.len());
            Ok(())
        })?;
        if pending_bytes.is_empty() { Ok(()) } else { Err(Error::transient("ClickHouse's answer ended within a row")) }
    }
}

fn may_access_rows(statement: &Statement) -> bool {
    !matches!(
        statement,
        Statement::CreateSchema(_)
            | Statement::CreateTable { .. }
            | Statement::CreateTemporaryTable { .. }
            | Statement::DropTable { .. }
            | Statement::Analyze(_)
    )
}

fn replace_columns(rows: Select, values: impl IntoIterator<Item = Expr>) -> Select {
    Select { is_distinct: false, projection: Vec::new(), ..rows }.add_columns(values)
}

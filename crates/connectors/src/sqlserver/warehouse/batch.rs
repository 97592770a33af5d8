//! Groups statements into as few T-SQL batches as possible.
//!
//! Invariant: a batch is compiled against the tables as they are when it starts, so no statement uses a table that
//! an earlier one in its batch has altered.

use nightload_core::Result;
use nightload_core::model::TableName;
use nightload_core::sql::{Dialect, Statement, TableKind};

use super::bulk_load::{build_inline_insert, load_rows};
use super::parameters::ParameterizedStatement;
use super::schema_change::{alter_column, with_lock_timeout};
use super::{SqlServerWarehouse, TransactionState, privileges};
use crate::common::row_counts::{RowCountCollector, STATEMENT_MARKER};
use crate::common::temporary_tables::Preparation;
use crate::sqlserver::client::{Client, Reply};
use crate::sqlserver::dialect::{SqlServerDialect, render_drop_table};

/// A batch is sent before it grows past this many characters, unless it has only one statement.
const MAX_BATCH_LENGTH: usize = 32_000;

/// Statements that have not been sent yet.
#[derive(Default)]
struct Batch<'a> {
    sql: String,
    statements: Vec<&'a Statement>,
    has_altered_table: bool,
}

pub(super) struct BatchExecutor<'w, 'a> {
    warehouse: &'w mut SqlServerWarehouse,
    batch: Batch<'a>,
    /// Of the statements that have been executed.
    row_counts: Vec<u64>,
}

impl<'w, 'a> BatchExecutor<'w, 'a> {
    /// Returns the row count of each statement.
    pub(super) fn execute_statements(
        warehouse: &'w mut SqlServerWarehouse,
        statements: &'a [Statement],
    ) -> Result<Vec<u64>> {
        let mut executor = Self { warehouse, batch: Batch::default(), row_counts: Vec::new() };
        for statement in statements {
            executor.add_statement(statement)?;
        }
        executor.flush_batch()?;
        Ok(executor.row_counts)
    }

    fn add_statement(&mut self, statement: &'a Statement) -> Result<()> {
        let add_context = |error| statement.add_table_context(error);
        let sql = match statement {
            Statement::BulkLoad { rows, .. } if rows.is_empty() => add_marker(""),
            Statement::BulkLoad { table, kind, columns, key, rows } => {
                let Some(insert) = build_inline_insert(table, *kind, columns, rows) else {
                    self.flush_batch()?;
                    let server = self.warehouse.send_pending_begin().map_err(add_context)?;
                    load_rows(&mut server.client, table, *kind, columns, key, rows).map_err(add_context)?;
                    self.row_counts.push(rows.len() as u64);
                    return Ok(());
                };
                self.render_marked_statement(&insert)?
            }
            Statement::CreateTemporaryTable { table, .. } => {
                add_marker(&self.prepare_temporary_table(table, SqlServerDialect.render_statement(statement)?)?)
            }
            Statement::AlterColumn { table, column } if table.schema.is_some() => {
                self.flush_batch()?;
                alter_column(self.warehouse.send_pending_begin()?, table, column).map_err(add_context)?;
                add_marker("")
            }
            _ => self.render_marked_statement(statement)?,
        };
        let altered_table = get_altered_table(statement);
        if let Some(table) = altered_table {
            self.warehouse.temporary_tables.invalidate_definition(table);
        }
        if let Statement::Hook(hook) = statement {
            self.warehouse.invalidate_temporary_tables_in(hook);
        }
        let needs_columns = !matches!(statement, Statement::DropTable { .. } | Statement::RenameTable { .. });
        if self.batch.has_altered_table && needs_columns || self.batch.sql.len() + sql.len() > MAX_BATCH_LENGTH {
            self.flush_batch()?;
        }
        self.batch.has_altered_table |= altered_table.is_some();
        self.batch.sql += &format!("{sql};\n");
        self.batch.statements.push(statement);
        Ok(())
    }

    /// The SQL for `statement` and its marker, after that for the tables of offsets that the session still lacks.
    fn render_marked_statement(&mut self, statement: &Statement) -> Result<String> {
        let Some(parameterized) = ParameterizedStatement::new(statement)? else {
            return Ok(add_marker(&self.render_statement(statement)?));
        };
        let mut sql = String::new();
        for (table, creation) in &parameterized.zone_tables {
            if self.warehouse.zone_tables.insert(table.clone()) {
                sql += &format!("{creation};\n");
            }
        }
        Ok(sql + &parameterized.render_call(&add_marker("")))
    }

    /// The dialect's SQL, with the permissions, lock timeout or transaction check that `statement` needs.
    fn render_statement(&self, statement: &Statement) -> Result<String> {
        let sql = SqlServerDialect.render_statement(statement)?;
        Ok(match statement {
            Statement::CreateTable { table, kind, .. } if kind.is_private() => {
                format!("{sql};\n{}", privileges::render_restrict(table, &self.warehouse.server.user))
            }
            Statement::RenameTable { table, kind, new_kind, .. } if kind.is_private() && !new_kind.is_private() => {
                format!("{};\n{sql}", privileges::render_unrestrict(table))
            }
            Statement::AddColumn { kind: TableKind::Target, .. }
            | Statement::DropTable { kind: TableKind::Target, .. } => with_lock_timeout(&sql),
            Statement::Hook(_) if self.warehouse.state != TransactionState::Idle => {
                format!("{sql}; IF @@TRANCOUNT <> 1 THROW 50000, 'a step must not begin or end a transaction', 1")
            }
            _ => sql,
        })
    }

    /// Returns the SQL that is still needed for an empty `table` with `definition`.
    fn prepare_temporary_table(&mut self, table: &TableName, definition: String) -> Result<String> {
        Ok(match self.warehouse.temporary_tables.acquire_table(table, &definition) {
            Preparation::Create => definition,
            Preparation::Recreate => {
                self.batch.sql += &render_drop_table(table);
                self.flush_batch()?;
                definition
            }
            Preparation::Truncate => format!("TRUNCATE TABLE {}", SqlServerDialect.render_table_name(table)),
            Preparation::Reuse => String::new(),
        })
    }

    fn flush_batch(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        if batch.sql.is_empty() {
            return Ok(());
        }
        let begin = self.warehouse.take_pending_begin().unwrap_or_default();
        let mut collector = RowCountCollector::new(batch.statements);
        execute_batch(&mut self.warehouse.server.client, format!("{begin}{}", batch.sql), &mut collector)
            .map_err(|error| collector.add_table_context(error))?;
        self.row_counts.extend(collector.into_row_counts()?);
        Ok(())
    }
}

fn add_marker(sql: &str) -> String {
    let separator = if sql.is_empty() { "" } else { ";\n" };
    format!("{sql}{separator}SELECT 0 AS [{STATEMENT_MARKER}]")
}

fn execute_batch(client: &mut Client, sql: String, collector: &mut RowCountCollector<'_>) -> Result<()> {
    client.send_batch(sql)?;
    while let Some(reply) = client.read_reply()? {
        match reply {
            Reply::RowsAffected(row_count) => collector.record_row_count(row_count),
            Reply::Rows if client.get_first_column_name() == STATEMENT_MARKER => collector.record_marker(),
            Reply::Rows if collector.expects_count_row() => {
                collector.record_row_count(client.read_records()?.first().map_or(Ok(0), |row| row.parse(0))?);
            }
            Reply::Rows => {}
        }
    }
    Ok(())
}

fn get_altered_table(statement: &Statement) -> Option<&TableName> {
    match statement {
        Statement::DropTable { table, .. }
        | Statement::AddColumn { table, .. }
        | Statement::AlterColumn { table, .. }
        | Statement::RenameTable { table, .. } => Some(table),
        _ => None,
    }
}

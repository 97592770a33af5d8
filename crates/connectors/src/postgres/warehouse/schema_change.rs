//! Changes a column's type or replaces a table, so that its views, grants, indexes and open readers survive.
//!
//! All of it happens in the loader's transaction: readers see the table with everything attached, before or after.

use std::slice::from_ref;

use nightload_core::connector::Connection;
use nightload_core::model::{Column, TableName};
use nightload_core::sql::{Dialect, Statement, TableKind};
use nightload_core::{Error, ErrorKind, Result};

use super::dependents::{View, drop_foreign_keys, find_obstacles, read_attachments, read_views};
use super::privileges::render_revoke;
use super::snapshots::{RunLog, can_freeze, freeze_rows, wait_for_readers, wait_until_no_readers};
use crate::common::DDL_LOCK_TIMEOUT;
use crate::common::attachment::{Attachment, explain_unrestorable};
use crate::postgres::client::{Postgres, PostgresDialect, build_oid_relation};

/// What the open transaction has changed, and still has to complete.
#[derive(Default)]
pub struct SchemaChanges {
    /// Tables that the statements at hand drop in order to create them again.
    replaced: Vec<TableName>,
    /// Columns whose new type has the server rewrite their table.
    rewritten: Vec<(TableName, String)>,
    replacements: Vec<Replacement>,
    /// Tables that were rewritten and cannot be frozen.
    unfrozen: Vec<TableName>,
    /// Materialized views to fill before the commit.
    refreshed: Vec<TableName>,
}

struct Replacement {
    table: TableName,
    /// Empty once the new table exists.
    views: Vec<(View, Vec<Attachment>)>,
    attachments: Vec<Attachment>,
    foreign_keys: Vec<Attachment>,
    /// False for a work table, whose rows were committed earlier.
    is_filled_in_transaction: bool,
}

/// New readers queue behind a statement that waits for an exclusive lock, so it waits only briefly.
pub fn with_lock_timeout(sql: &str) -> String {
    format!("SET LOCAL lock_timeout = {}; {sql}; SET LOCAL lock_timeout TO DEFAULT", DDL_LOCK_TIMEOUT.as_millis())
}

/// Whether `statement` may alter or drop a table that has readers.
pub fn is_schema_change(statement: &Statement) -> bool {
    match statement {
        Statement::AlterColumn { table, .. } => table.schema.is_some(),
        Statement::DropTable { kind, .. } => *kind == TableKind::Target,
        _ => false,
    }
}

impl SchemaChanges {
    /// Finds out what `statements` rewrite or replace, and waits for old snapshots before they take any lock.
    pub fn prepare(&mut self, postgres: &mut Postgres, statements: &[Statement], run_log: &RunLog) -> Result<()> {
        let mut dropped = Vec::new();
        for statement in statements.iter().filter(|statement| is_schema_change(statement)) {
            match statement {
                Statement::AlterColumn { table, column } if needs_rewrite(postgres, table, column)? => {
                    let run_log = can_freeze(postgres, table)?.then_some(run_log);
                    wait_for_readers(postgres, table, run_log)?;
                    self.rewritten.push((table.clone(), column.name.clone()));
                }
                Statement::DropTable { table, .. } => dropped.push(table),
                _ => {}
            }
        }
        for row in
            postgres.query(&format!("SELECT ordinal - 1 FROM {}", build_oid_relation(dropped.iter().copied())))?
        {
            self.replaced.push(dropped[row.parse::<usize>(0)?].clone());
        }
        self.replaced.first().map_or(Ok(()), |table| wait_for_readers(postgres, table, None))
    }

    /// Whether `statement` must go through `execute`.
    pub fn handles(&self, statement: &Statement) -> bool {
        match statement {
            Statement::AlterColumn { table, .. } => table.schema.is_some(),
            Statement::DropTable { table, .. } | Statement::CreateTable { table, .. } => self.replaced.contains(table),
            Statement::RenameTable { table, to, .. } => self.replaced.contains(&table.with_name(to)),
            _ => false,
        }
    }

    pub fn execute(&mut self, postgres: &mut Postgres, statement: &Statement) -> Result<()> {
        // Dropping a view or a foreign key needs an exclusive lock too.
        postgres.execute(&format!("SET LOCAL lock_timeout = {}", DDL_LOCK_TIMEOUT.as_millis()))?;
        match statement {
            Statement::AlterColumn { table, column } => self.alter_column(postgres, table, column)?,
            Statement::DropTable { table, .. } => self.drop_table(postgres, table)?,
            _ => self.create_table(postgres, statement)?,
        }
        postgres.execute("SET LOCAL lock_timeout TO DEFAULT")
    }

    fn alter_column(&mut self, postgres: &mut Postgres, table: &TableName, column: &Column) -> Result<()> {
        if has_type(postgres, table, column)? {
            let action = if column.nullable { "DROP" } else { "SET" };
            let name = PostgresDialect.quote_identifier(&column.name);
            return postgres.execute(&format!(
                "ALTER TABLE {} ALTER {name} {action} NOT NULL",
                PostgresDialect.render_table_name(table)
            ));
        }
        let views = drop_views(postgres, table, Some(&column.name))?;
        postgres.execute(&render_alter_column(table, column)?)?;
        if let Some(index) = self.rewritten.iter().position(|(other, name)| other == table && *name == column.name) {
            self.unfrozen.push(self.rewritten.remove(index).0);
        }
        // One pass over the rows serves all of the table's columns.
        let is_last_rewrite = self.rewritten.iter().all(|(other, _)| other != table);
        if is_last_rewrite && self.unfrozen.contains(table) && can_freeze(postgres, table)? {
            freeze_rows(postgres, table)?;
            self.unfrozen.retain(|other| other != table);
        }
        self.create_views(postgres, views)
    }

    fn drop_table(&mut self, postgres: &mut Postgres, table: &TableName) -> Result<()> {
        let views = drop_views(postgres, table, None)?;
        let attachments = read_attachments(postgres, table)?;
        let foreign_keys = drop_foreign_keys(postgres, table)?;
        postgres.execute(&format!("DROP TABLE {}", PostgresDialect.render_table_name(table))).map_err(|error| {
            match error.kind {
                ErrorKind::Failed => Error::setup(error.cause, "drop that object, run again, and then create it again"),
                _ => error,
            }
        })?;
        let table = table.clone();
        self.replacements.push(Replacement {
            table,
            views,
            attachments,
            foreign_keys,
            is_filled_in_transaction: false,
        });
        Ok(())
    }

    /// `statement` creates the table that was dropped last, or renames a work table to it.
    fn create_table(&mut self, postgres: &mut Postgres, statement: &Statement) -> Result<()> {
        postgres.execute(&PostgresDialect.render_statement(statement)?)?;
        let Some(replacement) = self.replacements.last_mut() else { return Ok(()) };
        replacement.is_filled_in_transaction = matches!(statement, Statement::CreateTable { .. });
        self.replaced.retain(|table| *table != replacement.table);
        let views = std::mem::take(&mut replacement.views);
        self.create_views(postgres, views)
    }

    fn create_views(&mut self, postgres: &mut Postgres, views: Vec<(View, Vec<Attachment>)>) -> Result<()> {
        for (view, attachments) in views {
            let label = format!("view {}", view.name);
            postgres.execute(&view.render_create()).map_err(|error| explain_unrestorable(&label, error))?;
            postgres.execute(&render_revoke(from_ref(&view.name)))?;
            restore_attachments(postgres, &view.name, &attachments)?;
            // A view that is created a second time moves behind the views that it reads.
            if view.is_materialized && (view.is_populated || self.refreshed.contains(&view.name)) {
                self.refreshed.retain(|name| *name != view.name);
                self.refreshed.push(view.name);
            }
        }
        Ok(())
    }

    /// Completes the changes just before the commit, when the tables have their rows.
    pub fn finish(mut self, postgres: &mut Postgres) -> Result<()> {
        for replacement in &self.replacements {
            let table = &replacement.table;
            if replacement.is_filled_in_transaction && can_freeze(postgres, table)? {
                freeze_rows(postgres, table)?;
            } else if replacement.is_filled_in_transaction {
                self.unfrozen.push(table.clone());
            }
            // The old table's privileges replace the default ones.
            postgres.execute(&render_revoke(from_ref(table)))?;
            restore_attachments(postgres, table, &replacement.attachments)?;
        }
        for replacement in &self.replacements {
            restore_attachments(postgres, &replacement.table, &replacement.foreign_keys)?;
        }
        for view in &self.refreshed {
            let refresh = format!("REFRESH MATERIALIZED VIEW {}", PostgresDialect.render_table_name(view));
            postgres.execute(&refresh).map_err(|error| explain_unrestorable(&format!("view {view}"), error))?;
        }
        self.unfrozen.first().map_or(Ok(()), |table| wait_until_no_readers(postgres, table))
    }
}

fn restore_attachments(postgres: &mut Postgres, relation: &TableName, attachments: &[Attachment]) -> Result<()> {
    let Some(described) = postgres.describe_tables(from_ref(relation))?.pop().flatten() else { return Ok(()) };
    Attachment::restore_all(attachments, &described, |sql| postgres.execute(sql))
}

/// The views that must be dropped for the change. Fails if something else is in its way.
fn require_droppable_views(postgres: &mut Postgres, table: &TableName, column: Option<&str>) -> Result<Vec<View>> {
    let views = read_views(postgres, table, column)?;
    let obstacles = find_obstacles(postgres, table, column, &views)?;
    if obstacles.is_empty() {
        return Ok(views);
    }
    let change = column.map_or("the table cannot be replaced".to_owned(), |name| format!("`{name}` cannot be widened"));
    Err(Error::setup(
        format!("{change}, because it is used by {}", obstacles.join(", ")),
        "drop each of those, run again, and then create them again",
    ))
}

fn drop_views(
    postgres: &mut Postgres,
    table: &TableName,
    column: Option<&str>,
) -> Result<Vec<(View, Vec<Attachment>)>> {
    let mut views = Vec::new();
    for view in require_droppable_views(postgres, table, column)? {
        let attachments = read_attachments(postgres, &view.name)?;
        views.push((view, attachments));
    }
    views.iter().rev().try_for_each(|(view, _)| postgres.execute(&view.render_drop()))?;
    Ok(views)
}

fn render_alter_column(table: &TableName, column: &Column) -> Result<String> {
    PostgresDialect.render_statement(&Statement::AlterColumn { table: table.clone(), column: column.clone() })
}

/// Whether only the column's nullability would change.
fn has_type(postgres: &mut Postgres, table: &TableName, column: &Column) -> Result<bool> {
    let described = postgres.describe_tables(from_ref(table))?;
    let mut columns = described.iter().flatten().flat_map(|table| &table.columns);
    Ok(columns.any(|old| old.name == column.name && old.native == column.native && old.collation == column.collation))
}

/// Only the server knows which changes of type rewrite a table, so the change is tried on an empty one.
fn needs_rewrite(postgres: &mut Postgres, table: &TableName, column: &Column) -> Result<bool> {
    if has_type(postgres, table, column)? {
        return Ok(false);
    }
    let probe = TableName::new_temporary("nightload_probe");
    let probe_name = PostgresDialect.render_table_name(&probe);
    let read_file_node = "SELECT pg_relation_filenode('pg_temp.nightload_probe')";
    let name = PostgresDialect.quote_identifier(&column.name);
    let select = format!("SELECT {name} FROM {}", PostgresDialect.render_table_name(table));
    let before =
        postgres.query_row(&format!("CREATE TABLE {probe_name} AS {select} WITH NO DATA; {read_file_node}"))?;
    let after = postgres.query_row(&format!("{}; {read_file_node}", render_alter_column(&probe, column)?))?;
    postgres.execute(&format!("DROP TABLE {probe_name}"))?;
    Ok(before.get_text(0) != after.get_text(0))
}

/// Fails as changing the column would. The change is made on a temporary table, and no reader is blocked.
pub fn rehearse_alter_column(postgres: &mut Postgres, table: &TableName, column: &Column) -> Result<()> {
    if has_type(postgres, table, column)? {
        return Ok(());
    }
    postgres.execute("BEGIN")?;
    let result = create_temporary_views(postgres, table, column);
    postgres.execute("ROLLBACK")?;
    result
}

fn create_temporary_views(postgres: &mut Postgres, table: &TableName, column: &Column) -> Result<()> {
    // The views' queries then name the table without its schema, so that a temporary one of that name hides it.
    let schema = PostgresDialect.quote_identifier(table.schema.as_deref().unwrap_or_default());
    postgres.execute(&format!("SET LOCAL search_path = {schema}"))?;
    let views = require_droppable_views(postgres, table, Some(&column.name))?;
    let copy = TableName::new_temporary(&table.name);
    postgres.execute(&format!(
        "CREATE TABLE {} (LIKE {} INCLUDING INDEXES); {}",
        PostgresDialect.render_table_name(&copy),
        PostgresDialect.render_table_name(table),
        render_alter_column(&copy, column)?
    ))?;
    for (number, view) in views.iter().enumerate() {
        let name =
            if view.name.schema == table.schema { view.name.name.clone() } else { format!("nightload_{number}") };
        let create = format!("CREATE TEMP VIEW {} AS {}", PostgresDialect.quote_identifier(&name), view.query);
        postgres.execute(&create).map_err(|error| explain_unrestorable(&format!("view {}", view.name), error))?;
    }
    Ok(())
}

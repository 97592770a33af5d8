//! Changes a column's type or replaces a table, so that its views, permissions, indexes and CHECKs survive.
//!
//! Invariant: attachments are restored in the transaction that dropped them.

use std::slice::from_ref;

use nightload_core::Result;
use nightload_core::connector::Connection;
use nightload_core::model::{Column, TableName};
use nightload_core::sql::{Dialect, Statement, TableKind};

use super::dependents::{
    read_attachments, read_check_constraints, read_column_indexes, refresh_views, require_no_bound_views,
    require_no_triggers_or_foreign_keys,
};
use crate::common::DDL_LOCK_TIMEOUT;
use crate::common::attachment::Attachment;
use crate::sqlserver::client::SqlServer;
use crate::sqlserver::dialect::SqlServerDialect;

/// A table that is dropped in order to be created again, and what it had.
pub struct Replacement {
    table: TableName,
    attachments: Vec<Attachment>,
}

/// New readers queue behind a statement that waits for a schema lock, so it waits only briefly.
pub fn with_lock_timeout(sql: &str) -> String {
    format!("SET LOCK_TIMEOUT {};\n{sql};\nSET LOCK_TIMEOUT -1", DDL_LOCK_TIMEOUT.as_millis())
}

pub fn alter_column(server: &mut SqlServer, table: &TableName, column: &Column) -> Result<()> {
    require_no_bound_views(&mut server.client, table, Some(&column.name))?;
    let (mut statements, indexes) = read_column_indexes(&mut server.client, table, column)?;
    statements.push(
        SqlServerDialect.render_statement(&Statement::AlterColumn { table: table.clone(), column: column.clone() })?,
    );
    server.client.execute(&with_lock_timeout(&statements.join(";\n")))?;
    restore_attachments(server, table, &indexes)
}

pub fn list_dropped_targets(statements: &[Statement]) -> Vec<TableName> {
    let dropped = statements.iter().filter_map(|statement| match statement {
        Statement::DropTable { table, kind: TableKind::Target } => Some(table.clone()),
        _ => None,
    });
    dropped.collect()
}

/// Reads what is attached to those of `tables` that exist.
pub fn prepare_replacements(server: &mut SqlServer, tables: &[TableName]) -> Result<Vec<Replacement>> {
    let mut replacements = Vec::new();
    for table in server.describe_tables(tables)?.into_iter().flatten() {
        require_no_bound_views(&mut server.client, &table.name, None)
            .and_then(|()| require_no_triggers_or_foreign_keys(&mut server.client, &table.name))
            .map_err(|error| error.add_context(&table.name))?;
        let mut attachments = read_attachments(&mut server.client, &table.name)?;
        attachments.extend(read_check_constraints(&mut server.client, &table)?);
        replacements.push(Replacement { table: table.name, attachments });
    }
    Ok(replacements)
}

/// Called once the new tables exist.
pub fn finish_replacements(server: &mut SqlServer, replacements: &[Replacement]) -> Result<()> {
    replacements
        .iter()
        .try_for_each(|replacement| restore_attachments(server, &replacement.table, &replacement.attachments))
}

fn restore_attachments(server: &mut SqlServer, table: &TableName, attachments: &[Attachment]) -> Result<()> {
    let Some(described) = server.describe_tables(from_ref(table))?.pop().flatten() else { return Ok(()) };
    Attachment::restore_all(attachments, &described, |sql| server.client.execute(sql))?;
    refresh_views(&mut server.client, table)
}

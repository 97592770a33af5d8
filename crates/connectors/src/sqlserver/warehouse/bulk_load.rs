//! Loads rows with a bulk load, or a few of them with an INSERT.
//!
//! Invariant: either way, a NULL stays NULL and an omitted column gets its default.

use nightload_core::Result;
use nightload_core::model::{Cell, Column, Row, Rows, TableName};
use nightload_core::sql::{Dialect, JoinHint, Query, Select, Statement, TableKind};

use crate::sqlserver::client::Client;
use crate::sqlserver::dialect::{SqlServerDialect, build_exact_literal, render_drop_table};

/// A bulk load costs three round trips, so fewer bytes than this are sent as an INSERT.
const MIN_BULK_BYTES: usize = 4 << 10;
/// The server's limit for a VALUES list.
const MAX_INLINE_ROWS: usize = 1000;

/// `None` if `rows` need a bulk load.
pub fn build_inline_insert(table: &TableName, kind: TableKind, columns: &[Column], rows: &Rows) -> Option<Statement> {
    // An INSERT into a table that parallel bulk loads have locked would deadlock with them.
    if kind == TableKind::Work || rows.bytes().len() >= MIN_BULK_BYTES || rows.len() > MAX_INLINE_ROWS {
        return None;
    }
    let mut tuples = Vec::new();
    for row in rows.iter() {
        let literals = row.cells().zip(columns).map(|(cell, column)| build_exact_literal(cell, column));
        tuples.push(literals.collect::<Option<Vec<_>>>()?);
    }
    let query = Query::Values(tuples);
    Some(Statement::Insert { table: table.clone(), columns: columns.to_vec(), query, joins: JoinHint::Seek })
}

pub fn load_rows(
    client: &mut Client,
    table: &TableName,
    kind: TableKind,
    columns: &[Column],
    key: &[usize],
    rows: &Rows,
) -> Result<()> {
    let has_default = |column: &Column| column.default.is_some();
    let overrides_default =
        |row: Row<'_>| row.cells().zip(columns).any(|(cell, column)| cell == Cell::Null && has_default(column));
    if !columns.iter().any(has_default) || !rows.iter().any(overrides_default) {
        return client.load_rows(table, kind, columns, key, rows);
    }
    // A bulk load cannot be relied on both to keep these NULLs and to give other columns their defaults.
    let staging_table = TableName::new_temporary("nightload_detour");
    let create = SqlServerDialect.render_statement(&Statement::CreateTemporaryTable {
        table: staging_table.clone(),
        columns: columns.iter().map(|column| column.copy_without_constraints(&column.name)).collect(),
        index: Vec::new(),
    })?;
    let insert = SqlServerDialect.render_statement(&Statement::Insert {
        table: table.clone(),
        columns: columns.to_vec(),
        query: Select::scan_unaliased(&staging_table).add_all_columns().into(),
        joins: JoinHint::Scan,
    })?;
    client.execute(&create)?;
    client.load_rows(&staging_table, TableKind::Temporary, columns, key, rows)?;
    client.execute(&format!("{insert};\n{}", render_drop_table(&staging_table)))
}

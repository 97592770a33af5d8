//! Loads rows with prepared inserts of many rows each, since opening a statement's cursors costs more than a row does.
//!
//! Invariant: rows are inserted in their order.

use nightload_core::model::{Column, Row, Rows, TableName, Value, describe_key};
use nightload_core::sql::{Dialect, render_column_list};
use nightload_core::{Error, Result};
use rusqlite::types::ValueRef;

use crate::sqlite::client::convert_error;
use crate::sqlite::dialect::SqliteDialect;

/// The most parameters in an insert of several rows. A longer one takes more time to compile than it saves.
const MAX_PARAMETER_COUNT: usize = 256;

pub fn load_rows(
    db: &rusqlite::Connection,
    table: &TableName,
    columns: &[Column],
    key: &[usize],
    rows: &Rows,
) -> Result<u64> {
    let group_size = (MAX_PARAMETER_COUNT / columns.len()).max(1);
    let mut remaining_rows = rows.iter();
    for (rows_per_insert, insert_count) in [(group_size, rows.len() / group_size), (1, rows.len() % group_size)] {
        if insert_count == 0 {
            continue;
        }
        let mut insert = db.prepare(&render_insert(table, columns, rows_per_insert)).map_err(convert_error)?;
        for _ in 0..insert_count {
            for (index, row) in remaining_rows.by_ref().take(rows_per_insert).enumerate() {
                bind_row(&mut insert, index * columns.len(), row, columns, key)?;
            }
            insert.raw_execute().map_err(convert_error)?;
        }
    }
    Ok(rows.len() as u64)
}

fn render_insert(table: &TableName, columns: &[Column], row_count: usize) -> String {
    let tuple = format!("({})", vec!["?"; columns.len()].join(", "));
    format!(
        "INSERT INTO {} ({}) VALUES {}",
        SqliteDialect.render_table_name(table),
        render_column_list(&SqliteDialect, columns),
        vec![tuple; row_count].join(", ")
    )
}

/// Binds the cells of `row` to the parameters that follow the first `offset`.
#[inline]
fn bind_row(
    insert: &mut rusqlite::Statement<'_>,
    offset: usize,
    row: Row<'_>,
    columns: &[Column],
    key: &[usize],
) -> Result<()> {
    for (index, (cell, column)) in row.cells().zip(columns).enumerate() {
        let add_key_context =
            |error| Error::from(error).add_context(format!("key {}", describe_key(row, columns, key)));
        let value = match Value::decode(cell, column).map_err(add_key_context)? {
            Value::Null => ValueRef::Null,
            Value::Int(number) => ValueRef::Integer(number),
            Value::Float(number) => ValueRef::Real(number),
            Value::Text(text) => ValueRef::Text(text.as_bytes()),
            Value::Bytes(bytes) => ValueRef::Blob(bytes),
            other => return Err(Error::failed(format!("{other} was not encoded for SQLite"))),
        };
        insert.raw_bind_parameter(offset + index + 1, value).map_err(convert_error)?;
    }
    Ok(())
}

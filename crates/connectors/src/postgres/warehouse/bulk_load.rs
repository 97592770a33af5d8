//! Loads rows with COPY, or a few of them with an INSERT.
//!
//! Invariant: binary COPY is used only if every column has a logical type, and so a known binary format.

use std::io::Write;

use nightload_core::model::{Cell, Column, ConversionError, Row, Rows, TableName, Type, Value, describe_key};
use nightload_core::sql::{Dialect, Statement, render_column_list, try_join};
use nightload_core::{Error, Result};

use crate::postgres::client::libpq::Client;
use crate::postgres::client::{COPY_HEADER, COPY_TRAILER};
use crate::postgres::dialect::PostgresDialect;

/// A COPY costs a round trip, so fewer bytes than this are sent as an INSERT.
const MIN_COPY_BYTES: usize = 8 << 10;

pub enum CopyInput<'a> {
    Binary(&'a Rows),
    Text(Vec<u8>),
}

impl CopyInput<'_> {
    pub fn send_data(&self, client: &mut Client) -> Result<()> {
        match self {
            Self::Binary(rows) => {
                client.put_copy_data(COPY_HEADER)?;
                client.put_copy_data(rows.bytes())?;
                client.put_copy_data(COPY_TRAILER)?;
            }
            Self::Text(text) => client.put_copy_data(text)?,
        }
        client.put_copy_end()
    }
}

/// Returns the statement, and its input if it is a COPY.
pub fn render_bulk_load<'a>(
    table: &TableName,
    columns: &[Column],
    key: &[usize],
    rows: &'a Rows,
) -> Result<(String, Option<CopyInput<'a>>)> {
    let table = PostgresDialect.render_table_name(table);
    let column_list = render_column_list(&PostgresDialect, columns);
    if !rows.is_empty() && rows.bytes().len() < MIN_COPY_BYTES {
        let tuples = try_join(rows.iter(), ", ", |row| {
            render_tuple(row, columns).map_err(|error| add_key_context(error, row, columns, key))
        })?;
        return Ok((format!("INSERT INTO {table} ({column_list}) VALUES {tuples}"), None));
    }
    let (format, input) = if columns.iter().all(|column| column.ty != Type::Other) {
        ("binary", CopyInput::Binary(rows))
    } else {
        ("text", CopyInput::Text(encode_copy_text(columns, rows)?))
    };
    Ok((format!("COPY {table} ({column_list}) FROM STDIN (FORMAT {format})"), Some(input)))
}

fn render_tuple(row: Row<'_>, columns: &[Column]) -> Result<String> {
    let literals = try_join(row.cells().zip(columns), ", ", |(cell, column)| {
        PostgresDialect.render_literal(Value::decode(cell, column)?, column)
    })?;
    Ok(format!("({literals})"))
}

fn encode_copy_text(columns: &[Column], rows: &Rows) -> Result<Vec<u8>> {
    let mut output = Vec::with_capacity(rows.bytes().len());
    for row in rows.iter() {
        for (index, (cell, column)) in row.cells().zip(columns).enumerate() {
            match Value::decode(cell, column)? {
                Value::Null => output.extend_from_slice(b"\\N"),
                Value::Text(text) => text.bytes().for_each(|byte| match byte {
                    b'\\' => output.extend_from_slice(b"\\\\"),
                    b'\t' => output.extend_from_slice(b"\\t"),
                    b'\n' => output.extend_from_slice(b"\\n"),
                    b'\r' => output.extend_from_slice(b"\\r"),
                    _ => output.push(byte),
                }),
                bytes @ Value::Bytes(_) => write!(output, "\\{bytes}")?,
                value => write!(output, "{value}")?,
            }
            output.push(if index + 1 == columns.len() { b'\n' } else { b'\t' });
        }
    }
    Ok(output)
}

/// The server's error for a NUL character names no key, so after a failure the rows are searched for one.
pub fn find_nul_error(statement: &Statement) -> Option<Error> {
    let Statement::BulkLoad { columns, key, rows, .. } = statement else { return None };
    for row in rows.iter() {
        for (cell, column) in row.cells().zip(columns) {
            if let (Cell::Value(bytes), Ok(text @ Value::Text(_))) = (cell, Value::decode(cell, column))
                && bytes.contains(&0)
            {
                return Some(add_key_context(ConversionError::new(text, column).into(), row, columns, key));
            }
        }
    }
    None
}

fn add_key_context(error: Error, row: Row<'_>, columns: &[Column], key: &[usize]) -> Error {
    error.add_context(format!("key {}", describe_key(row, columns, key)))
}

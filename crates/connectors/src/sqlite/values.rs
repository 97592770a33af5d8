//! Converts SQLite's stored values to cells.
//!
//! Invariant: a dynamically typed column keeps each value's own storage class.

use nightload_core::model::{Cell, Column, ConversionError, RowWriter, Value};
use rusqlite::types::ValueRef;

/// `None` for text that is not UTF-8.
pub fn read_value(value: ValueRef<'_>) -> Option<Value<'_>> {
    Some(match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => Value::Int(number),
        ValueRef::Real(number) => Value::Float(number),
        ValueRef::Text(text) => Value::Text(std::str::from_utf8(text).ok()?),
        ValueRef::Blob(bytes) => Value::Bytes(bytes),
    })
}

/// Returns `None` for NULL, and for text that is not UTF-8.
pub fn format_value(stored: ValueRef<'_>) -> Option<String> {
    read_value(stored).filter(|value| *value != Value::Null).map(|value| value.to_string())
}

#[inline]
pub fn write_cell(stored: ValueRef<'_>, column: &Column, out: &mut RowWriter<'_>) -> Result<(), ConversionError> {
    match read_value(stored) {
        Some(Value::Null) => out.write_cell(Cell::Null),
        Some(value) if column.is_dynamically_typed => {
            out.write_cell_with(|out| value.write_tagged(out)).ok_or_else(|| ConversionError::new(value, column))?
        }
        Some(value) => out.write_cell_with(|out| value.encode(column, out))?,
        // The invalid text is kept, and fails later where the row's key is known.
        None if column.is_dynamically_typed => out
            .write_cell_with(|out| {
                Value::Text("")
                    .write_tagged(out)
                    .zip(stored.as_bytes().ok())
                    .map(|((), bytes)| out.extend_from_slice(bytes))
            })
            .ok_or_else(|| ConversionError::new(Value::Null, column))?,
        None => return Err(ConversionError(format!("column `{}` holds text that is not UTF-8", column.name))),
    }
    Ok(())
}

//! Hashes of decoded values, by which `verify` decides whether a row differs.
//!
//! Invariant: two values have different hashes only if a load would replace one with the other.

use nightload_core::Result;
use nightload_core::model::{Cell, Column, Row, Value};
use xxhash_rust::xxh3::xxh3_64;

use crate::plan::model::Field;
use crate::sqlgen::StatementBuilder;

/// The same for equal values, however those are spelled.
pub fn hash_values<'a>(cells: impl IntoIterator<Item = (Cell<'a>, &'a Column)>, buffer: &mut Vec<u8>) -> Result<u64> {
    buffer.clear();
    for (cell, column) in cells {
        Value::decode(cell, column)?.write_canonical(buffer);
    }
    Ok(xxh3_64(buffer))
}

/// Like `hash_values` for a target's fields. It also differs for equal numbers that the warehouse keeps apart: 1.0 and
/// 1.00, 1 and 1.0, or 0 and -0.
pub fn hash_fields(builder: StatementBuilder<'_>, row: Row<'_>, buffer: &mut Vec<u8>) -> Result<u64> {
    buffer.clear();
    for (cell, field) in row.cells().zip(&builder.target.fields) {
        let value = Value::decode(cell, &field.column)?;
        value.write_canonical(buffer);
        buffer.extend(get_number_variant(value, field, builder.dialect.has_signed_zero()).to_be_bytes());
    }
    Ok(xxh3_64(buffer))
}

/// Which of several equal numbers `value` is.
fn get_number_variant(value: Value<'_>, field: &Field, has_signed_zero: bool) -> i32 {
    match value {
        Value::Decimal(number) if field.column.has_variable_scale() && field.has_source_type() => number.get_scale(),
        Value::Float(_) if field.column.keeps_number_types() && field.source_column.keeps_number_types() => 1,
        Value::Float(number) if number == 0.0 && has_signed_zero => number.is_sign_negative().into(),
        _ => 0,
    }
}

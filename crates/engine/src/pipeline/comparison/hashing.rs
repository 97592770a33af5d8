//! Hashes of keys and rows in the warehouse's types, by which source rows are compared with a target's.
//!
//! Invariant: both sides are hashed in the loader, so no collation or hash function has to agree between two databases.

use nightload_core::Result;
use nightload_core::model::{Cell, Column, Conversion, Row, Type, Value};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::compaction::write_key;
use crate::plan::Target;
use crate::plan::model::Field;

#[derive(Default)]
pub struct KeyHasher {
    buffer: Vec<u8>,
}

impl KeyHasher {
    #[inline]
    pub fn hash_key(&mut self, row: Row<'_>, columns: &[Column], key: &[usize]) -> Result<u128> {
        write_key(row, columns, key, &mut self.buffer)?;
        Ok(xxh3_128(&self.buffer))
    }
}

/// Rows with the same hash are equal. Equal rows nearly always have the same hash.
pub struct RowHasher {
    /// For each field, its column if the two sides may encode one value differently. Empty if there is no such field.
    decoded_columns: Vec<Option<Column>>,
    buffer: Vec<u8>,
}

impl RowHasher {
    pub fn new(target: &Target) -> Self {
        let get_decoded_column = |field: &Field| has_several_encodings(field).then(|| field.column.clone());
        let has_decoded_column = target.fields.iter().any(has_several_encodings);
        let fields = target.fields.iter().filter(|_| has_decoded_column);
        Self { decoded_columns: fields.map(get_decoded_column).collect(), buffer: Vec::new() }
    }

    #[inline]
    pub fn hash_row(&mut self, row: Row<'_>) -> Result<u64> {
        if self.decoded_columns.is_empty() {
            return Ok(xxh3_64(row.bytes()));
        }
        self.buffer.clear();
        for (cell, decoded_column) in row.cells().zip(&self.decoded_columns) {
            let value = match (decoded_column, cell) {
                (Some(column), _) => Value::decode(cell, column)?,
                (None, Cell::Value(bytes)) => Value::Bytes(bytes),
                (None, Cell::Null | Cell::Unchanged) => Value::Null,
            };
            value.write_canonical(&mut self.buffer);
        }
        Ok(xxh3_64(&self.buffer))
    }
}

/// A warehouse returns a decimal or a time with its own number of digits, which need not be the source's.
fn has_several_encodings(field: &Field) -> bool {
    let column = &field.column;
    let has_digits =
        matches!(column.ty, Type::Decimal(Some(_)) | Type::Time(_) | Type::Timestamp(_) | Type::Instant(_));
    let has_fixed_source_digits = !field.source_column.is_dynamically_typed && field.conversion == Conversion::Exact;
    let has_source_digits = field.has_source_type() || has_fixed_source_digits && field.source_column.ty == column.ty;
    has_digits && !has_source_digits && !column.is_dynamically_typed
}

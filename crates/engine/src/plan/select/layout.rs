//! The fields and the key of a block's table.
//!
//! Invariant: the first key field is never NULL, because statements find by it whether an outer join has matched a row.
//! The fields are the block's values, then the marker if there is one, then a multiset's hash and copy number.

use nightload_core::model::{Column, Conversion, Type};
use nightload_core::sql::Dialect;

use crate::plan::model::Field;

/// Always 1.
pub const MARKER_COLUMN: &str = "nightload_present";
pub const ROW_HASH_COLUMN: &str = "nightload_hash";
/// Numbers equal rows, from 1.
const COPY_COLUMN: &str = "nightload_copy";

#[derive(Clone)]
pub struct Layout {
    pub fields: Vec<Field>,
    pub key: Vec<usize>,
}

/// Whether nightload adds the column to the values of a query.
pub fn is_generated_column(name: &str) -> bool {
    [MARKER_COLUMN, ROW_HASH_COLUMN, COPY_COLUMN].contains(&name)
}

impl Layout {
    /// `key` has indexes in `values`; without it, the table is a multiset.
    pub fn new(dialect: &dyn Dialect, mut values: Vec<Column>, key: Option<&[usize]>, needs_marker: bool) -> Self {
        let generate = |name: &str, ty| Column { nullable: false, ..dialect.map_column(&Column::new(name, ty), true) };
        let mut physical_key = key.unwrap_or_default().to_vec();
        let required_position = physical_key.iter().position(|index| !values[*index].nullable);
        match required_position {
            Some(position) => physical_key[..=position].rotate_right(1),
            None if key.is_some() => physical_key.insert(0, values.len()),
            None => {}
        }
        if needs_marker || physical_key.contains(&values.len()) {
            values.push(generate(MARKER_COLUMN, Type::Int16));
        }
        if key.is_none() {
            physical_key = vec![values.len(), values.len() + 1];
            values.extend([generate(ROW_HASH_COLUMN, Type::Uuid), generate(COPY_COLUMN, Type::Int64)]);
        }
        let build_field = |(index, source_column): (usize, Column)| {
            let is_key = physical_key.contains(&index);
            Field {
                column: Column {
                    nullable: source_column.nullable || !is_key,
                    ..dialect.map_column(&source_column, is_key)
                },
                source_column,
                conversion: Conversion::Exact,
                is_stored: true,
                is_tracked: true,
            }
        };
        Self { fields: values.into_iter().enumerate().map(build_field).collect(), key: physical_key }
    }
}

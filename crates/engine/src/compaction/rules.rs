//! What a warehouse column does not accept, and the records of the rows that it has not accepted.
//!
//! Invariant: a rule reports an error only for a value whose load would fail.

use std::collections::HashMap;

use nightload_core::model::time::MICROS_PER_DAY;
use nightload_core::model::{Cell, DateTimeValue, Row, RowConverter, RowWriter, Value};
use nightload_core::sql::Dialect;
use nightload_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// From 1980 to 2070, in days since 2000. Every warehouse can store these.
const ORDINARY_DAYS: std::ops::Range<i64> = -7305..25_568;

/// A version of a row that could not be loaded. The field names are those of the stored JSON.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reject {
    /// As `describe_key` writes it.
    pub key: String,
    /// Empty if a constraint has refused the row.
    pub column: String,
    /// Starts with the column's name, if that is known.
    pub error: String,
    pub committed_at: DateTimeValue,
}

/// A row that owns its bytes, which are stored as hex digits.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct OwnedRow(Vec<u8>);

/// A source row with a value that the warehouse cannot store. The field names are those of the stored JSON.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UnstorableRow {
    /// A cell for each source column that its target reads.
    pub row: OwnedRow,
    /// The warehouse has no row with its key.
    pub is_new: bool,
    /// The row as it was before a change of its key, if the warehouse still has it under that key.
    pub origin: Option<OwnedRow>,
    pub reject: Reject,
}

#[derive(Clone)]
pub struct ColumnRule {
    pub name: String,
    pub is_required: bool,
    /// The error for each source cell that a trial has shown not to be storable.
    pub bad_values: HashMap<Vec<u8>, String>,
    /// Finds most bad values without a trial. The converter has one column.
    pub local_check: Option<(RowConverter, &'static dyn Dialect)>,
}

impl OwnedRow {
    pub fn from_cells<'c>(cells: impl IntoIterator<Item = Cell<'c>>) -> Self {
        let cells: Vec<_> = cells.into_iter().collect();
        let mut bytes = Vec::new();
        let mut writer = RowWriter::append(&mut bytes, cells.len());
        cells.into_iter().for_each(|cell| writer.write_cell(cell));
        Self(bytes)
    }

    pub fn as_row(&self) -> Row<'_> {
        Row::new(&self.0)
    }
}

impl From<OwnedRow> for String {
    fn from(row: OwnedRow) -> Self {
        hex::encode(row.0)
    }
}

impl TryFrom<String> for OwnedRow {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::decode(text).map(Self)
    }
}

pub fn describe_null(column_name: &str) -> String {
    format!("column `{column_name}`: the value is NULL, which the warehouse column does not allow")
}

/// The cause of `error`, starting with the column's name and without the context of the trial.
pub fn describe_failure(column_name: &str, error: &Error) -> String {
    match &error.conversion {
        Some(conversion_error) => conversion_error.0.clone(),
        None => format!("column `{column_name}`: {}", error.cause),
    }
}

/// The rows of one cell that a conversion reads and writes. Reusing them spares each value two allocations.
#[derive(Default)]
pub struct CellBuffers {
    source: Vec<u8>,
    stored: Vec<u8>,
}

impl CellBuffers {
    /// The cell that `converter`, which has one column, makes of `source_cell`.
    pub fn convert_cell(&mut self, converter: &RowConverter, source_cell: &[u8]) -> Result<Cell<'_>> {
        let mut source_row = RowWriter::reuse(&mut self.source, 1);
        source_row.write_cell(Cell::Value(source_cell));
        let mut stored_row = RowWriter::reuse(&mut self.stored, 1);
        converter.write(source_row.finish(), true, &mut stored_row)?;
        Ok(stored_row.finish().cell(0))
    }
}

impl ColumnRule {
    pub fn find_error(&self, cell: Cell<'_>, buffers: &mut CellBuffers) -> Option<String> {
        match cell {
            Cell::Null if self.is_required => Some(describe_null(&self.name)),
            Cell::Value(bytes) => self.bad_values.get(bytes).cloned().or_else(|| {
                let (converter, dialect) = self.local_check.as_ref()?;
                check_value(converter, *dialect, bytes, buffers).err().map(|error| describe_failure(&self.name, &error))
            }),
            Cell::Null | Cell::Unchanged => None,
        }
    }
}

/// The first of `rules` that its cell in `row` breaks, with the error.
pub fn find_bad_cell<'r>(
    rules: &'r [ColumnRule],
    row: Row<'_>,
    buffers: &mut CellBuffers,
) -> Option<(&'r ColumnRule, String)> {
    row.cells().zip(rules).find_map(|(cell, rule)| Some((rule, rule.find_error(cell, buffers)?)))
}

fn check_value(
    converter: &RowConverter,
    dialect: &dyn Dialect,
    source_cell: &[u8],
    buffers: &mut CellBuffers,
) -> Result<()> {
    let column = &converter.columns()[0];
    let stored_cell = if converter.is_identity() {
        Cell::Value(source_cell)
    } else {
        buffers.convert_cell(converter, source_cell)?
    };
    let value = Value::decode(stored_cell, column)?;
    // What the dialect cannot write as a constant, it cannot load either.
    if is_ordinary(value) { Ok(()) } else { dialect.render_literal(value, column).map(drop) }
}

/// Whether every warehouse column of the value's type can store it.
fn is_ordinary(value: Value<'_>) -> bool {
    match value {
        Value::Text(text) => !text.contains('\0'),
        Value::Float(number) => number.is_normal() || number == 0.0,
        Value::Decimal(number) => number.is_finite(),
        Value::Date(day) => ORDINARY_DAYS.contains(&day.into()),
        Value::Timestamp(time) | Value::Instant(time) => ORDINARY_DAYS.contains(&(time.micros / MICROS_PER_DAY)),
        Value::Time(time) => time.micros < MICROS_PER_DAY,
        Value::Null | Value::Bool(_) | Value::Int(_) | Value::Bytes(_) | Value::Uuid(_) => true,
    }
}

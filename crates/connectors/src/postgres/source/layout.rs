//! Converts the tuples of a relation, as it was when a change was logged, to rows of the table as it is now.
//!
//! Invariant: a logged value that cannot be matched to a column, or converted to its type, is a gap.

use nightload_core::connector::CapturedTable;
use nightload_core::model::{Cell, Column, ConversionError, InitialValue, Row, RowWriter, Table, Type, Value};
use nightload_core::{Error, Result};

use super::pgoutput::{Field, RelationColumn, Tuple};
use crate::postgres::types;

/// Maps the fields of one relation's tuples to the columns of a captured table.
pub struct TupleLayout {
    pub table_index: usize,
    /// For each captured column. `None` for one that was added later, or is generated.
    fields: Vec<Option<FieldSource>>,
    /// Whether the columns are in the tuple's order, so that one pass reads them all.
    is_in_order: bool,
    /// Whether updates and deletes have the row's old key.
    pub has_old_key: bool,
    /// Whether the replica identity is `FULL`, or has every column.
    pub has_old_row: bool,
}

struct FieldSource {
    index: usize,
    /// The column with the type under which it was logged, if that may differ from its current type.
    logged_as: Option<Column>,
}

impl FieldSource {
    fn new(index: usize, type_oid: u32, column: &Column) -> Self {
        // A domain is sent under its own OID, and encoded as its base type.
        let is_built_in = type_oid < types::FIRST_USER_OID;
        let ty = if is_built_in { types::to_logical_type(type_oid, -1) } else { column.ty };
        let is_same_type = is_built_in && std::mem::discriminant(&ty) == std::mem::discriminant(&column.ty);
        Self { index, logged_as: (!is_same_type).then(|| Column { ty, ..column.clone() }) }
    }
}

impl TupleLayout {
    pub fn new(table_index: usize, captured_table: &CapturedTable, logged: &[RelationColumn]) -> Result<Self> {
        let indexes = match_captured_columns(captured_table, logged)?;
        let mut fields = Vec::new();
        for (column, index) in captured_table.columns.iter().zip(&indexes) {
            fields.push(index.map(|index| FieldSource::new(index, logged[index].type_oid, column)));
        }
        let is_in_identity = |column_index: usize| indexes[column_index].is_some_and(|index| logged[index].is_identity);
        Ok(Self {
            table_index,
            fields,
            is_in_order: indexes.iter().flatten().is_sorted(),
            has_old_key: captured_table.list_identity().into_iter().all(is_in_identity),
            has_old_row: logged.iter().all(|column| column.is_identity),
        })
    }

    /// Writes `tuple` to `buffer`. An unchanged TOAST value is taken from `old`, if that has it.
    #[inline]
    pub fn decode_row<'r>(
        &self,
        captured_table: &CapturedTable,
        tuple: Tuple<'_>,
        old: Option<Row<'_>>,
        buffer: &'r mut Vec<u8>,
    ) -> Result<Row<'r>> {
        let mut out = RowWriter::reuse(buffer, captured_table.columns.len());
        let mut fields = tuple.fields();
        let mut next_index = 0;
        for (column_index, (column, source)) in captured_table.columns.iter().zip(&self.fields).enumerate() {
            let Some(FieldSource { index, logged_as }) = source else {
                out.write_cell(match &column.initial_value {
                    InitialValue::Cell(cell) => Cell::Value(cell),
                    _ => Cell::Null,
                });
                continue;
            };
            let field = if self.is_in_order { fields.nth(index - next_index) } else { tuple.fields().nth(*index) };
            next_index = index + 1;
            let mut result = Ok(());
            match (field.unwrap_or(Field::Null), logged_as) {
                (Field::Null, _) => out.write_cell(Cell::Null),
                (Field::Unchanged, _) => {
                    let old_cell = old.map(|old| old.cell(column_index)).filter(|cell| *cell != Cell::Null);
                    out.write_cell(old_cell.unwrap_or(Cell::Unchanged));
                }
                (Field::Binary(cell), None) => out.write_cell(Cell::Value(cell)),
                (Field::Binary(cell), Some(logged)) if logged.ty == Type::Other => {
                    result = Err(ConversionError::new(Value::Bytes(cell), column));
                }
                (Field::Binary(cell), Some(logged)) => {
                    result = out.write_cell_with(|out| Value::decode(Cell::Value(cell), logged)?.encode(column, out));
                }
                (Field::Text(text), _) => result = out.write_cell_with(|out| types::parse_text(text, column, out)),
            }
            result.map_err(|error| build_type_gap(captured_table, error))?;
        }
        Ok(out.finish())
    }
}

#[cold]
fn build_type_gap(captured_table: &CapturedTable, error: ConversionError) -> Error {
    let name = &captured_table.table.name;
    let cause = format!("{name}: a change was logged under a type that the table no longer has; {}", error.0);
    Error { conversion: Some(error.into()), ..Error::gap([name.clone()], cause) }
}

pub fn build_missing_key_gap(captured_table: &CapturedTable) -> Error {
    let name = &captured_table.table.name;
    Error::gap([name.clone()], format!("{name}: a change was logged while its replica identity lacked part of the key"))
}

/// Returns the index in `logged` of each captured column; `None` for one that was added later, or is generated.
fn match_captured_columns(captured_table: &CapturedTable, logged: &[RelationColumn]) -> Result<Vec<Option<usize>>> {
    let table = &captured_table.table;
    let all_indexes = match_table_columns(table, logged);
    let mut indexes = Vec::new();
    for captured in &captured_table.columns {
        let column_index = table.columns.iter().position(|column| column.name == captured.name).unwrap_or(0);
        // Columns are added at the end, so this one existed if a later one did.
        let has_existed = all_indexes[column_index..].iter().any(Option::is_some);
        if all_indexes[column_index].is_none() && !captured.computed && has_existed {
            let name = &captured.name;
            let cause = format!("{}: a change was logged without `{name}`, which was renamed or generated", table.name);
            return Err(Error::gap([table.name.clone()], cause));
        }
        indexes.push(all_indexes[column_index]);
    }
    Ok(indexes)
}

/// Matches by name. A renamed column is the one after its predecessor, unless a column between them was dropped.
fn match_table_columns(table: &Table, logged: &[RelationColumn]) -> Vec<Option<usize>> {
    let has_unknown_name = |index: &usize| {
        logged.get(*index).is_some_and(|logged| table.columns.iter().all(|column| column.name != logged.name))
    };
    let mut indexes = Vec::new();
    let mut expected_index = Some(0);
    let mut previous_id = 0;
    for column in &table.columns {
        if column.id != previous_id + 1 {
            expected_index = None;
        }
        let renamed_index = expected_index.filter(|index| !column.computed && has_unknown_name(index));
        let index = logged.iter().position(|logged| logged.name == column.name).or(renamed_index);
        expected_index = match index {
            Some(index) => Some(index + 1),
            None if column.computed => expected_index,
            None => None,
        };
        previous_id = column.id;
        indexes.push(index);
    }
    indexes
}

//! Decodes row events into changes of a captured table, as that table is defined now.
//!
//! Invariant: a row that lacks a captured value, or has one that cannot be read exactly, is a gap.

use std::mem::discriminant;
use std::ops::Range;

use nightload_core::connector::CapturedTable;
use nightload_core::model::{Cell, Change, Column, Conversion, InitialValue, Row, RowWriter, Type, Value};
use nightload_core::{Error, Result};

use super::cursor::Cursor;
use super::event_type::*;
use super::fields::{FieldDecoder, Size};
use super::table_map::{Encoding, LoggedColumn};
use crate::mysql::charset::Charset;

const NO_FOREIGN_KEY_CHECKS_FLAG: u64 = 0x02;
/// The actions of foreign keys ran in the SQL layer, which logs their rows.
const SQL_FOREIGN_KEYS_FLAG: u64 = 0x10;

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Insert,
    Update,
    Delete,
}

pub struct RowsEvent<'a> {
    pub table_id: u64,
    /// The actions of foreign keys ran, and their rows were not logged.
    pub has_unlogged_cascades: bool,
    event_type: u8,
    operation: Operation,
    column_count: usize,
    /// For the first and the second image of each row, a bit for each column that it has.
    present_columns: [&'a [u8]; 2],
    rows: &'a [u8],
}

impl<'a> RowsEvent<'a> {
    /// `None` if the event is malformed, or is of another kind.
    pub fn parse(event_type: u8, body: &'a [u8]) -> Option<Self> {
        let operation = match event_type {
            WRITE_ROWS | WRITE_ROWS_V1 | COMPRESSED_WRITE_ROWS_V1 => Operation::Insert,
            UPDATE_ROWS | UPDATE_ROWS_V1 | COMPRESSED_UPDATE_ROWS_V1 | PARTIAL_UPDATE_ROWS => Operation::Update,
            DELETE_ROWS | DELETE_ROWS_V1 | COMPRESSED_DELETE_ROWS_V1 => Operation::Delete,
            _ => return None,
        };
        let mut cursor = Cursor(body);
        let table_id = cursor.read_number(6)?;
        let has_unlogged_cascades = cursor.read_number(2)? & (NO_FOREIGN_KEY_CHECKS_FLAG | SQL_FOREIGN_KEYS_FLAG) == 0;
        if matches!(event_type, WRITE_ROWS | UPDATE_ROWS | DELETE_ROWS | PARTIAL_UPDATE_ROWS) {
            let extra_bytes = cursor.read_number(2)?.checked_sub(2)?;
            cursor.read_bytes(extra_bytes as usize)?;
        }
        let column_count = usize::try_from(cursor.read_packed_number()?).ok()?;
        let first = cursor.read_bytes(column_count.div_ceil(8))?;
        let second = if operation == Operation::Update { cursor.read_bytes(first.len())? } else { first };
        let present_columns = [first, second];
        Some(Self {
            table_id,
            has_unlogged_cascades,
            event_type,
            operation,
            column_count,
            present_columns,
            rows: cursor.0,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }
}

#[inline]
fn is_bit_set(bitmap: &[u8], index: usize) -> bool {
    bitmap.get(index / 8).is_some_and(|byte| byte & 1 << (index % 8) != 0)
}

/// Where the cells of one captured column come from.
struct FieldSource {
    /// In the row image.
    index: usize,
    decoder: FieldDecoder,
    /// The column has another type now.
    is_retyped: bool,
}

/// Reused for every row.
#[derive(Default)]
pub struct RowBuffers {
    decompressed: Vec<u8>,
    rows: [Vec<u8>; 2],
    image: ImageBuffers,
}

#[derive(Default)]
struct ImageBuffers {
    /// For each logged column, its bytes within the image; `None` for NULL.
    values: Vec<Option<Range<usize>>>,
    digits: Vec<u8>,
    logged_cell: Vec<u8>,
}

/// Maps the row images of one version of a table to the columns of a captured table.
pub struct RowLayout<'t> {
    captured_table: &'t CapturedTable,
    /// For each logged column.
    sizes: Vec<Size>,
    /// For each captured column; `None` for one that was added later.
    fields: Vec<Option<FieldSource>>,
}

pub fn build_table_gap(captured_table: &CapturedTable, cause: impl std::fmt::Display) -> Error {
    let name = &captured_table.table.name;
    Error::gap([name.clone()], format!("{name}: {cause}"))
}

impl<'t> RowLayout<'t> {
    pub fn new(
        captured_table: &'t CapturedTable,
        logged: &[LoggedColumn],
        mut get_charset: impl FnMut(u64) -> Result<Charset>,
    ) -> Result<Self> {
        if logged.iter().any(|column| column.name.is_empty()) {
            let cause = "a change was logged without column names, since binlog_row_metadata was not FULL";
            return Err(build_table_gap(captured_table, cause));
        }
        let identity = captured_table.list_identity();
        let mut fields = Vec::new();
        for (column_index, column) in captured_table.columns.iter().enumerate() {
            let Some(index) = find_logged_column(captured_table, column, logged) else {
                if identity.contains(&column_index) {
                    return Err(build_table_gap(
                        captured_table,
                        format!("a change was logged without `{}`", column.name),
                    ));
                }
                fields.push(None);
                continue;
            };
            if matches!(logged[index].encoding, Encoding::Compressed { .. }) {
                let cause = format!("`{}` was logged as a COMPRESSED column, which cannot be read", column.name);
                return Err(build_table_gap(captured_table, cause));
            }
            let charset = logged[index].collation_id.map_or(Ok(Charset::Binary), &mut get_charset)?;
            let decoder = FieldDecoder::new(&logged[index], charset, column);
            let is_retyped = !has_same_cells(decoder.column.ty, column.ty);
            fields.push(Some(FieldSource { index, decoder, is_retyped }));
        }
        let sizes = logged.iter().map(|column| Size::from_encoding(column.encoding)).collect();
        Ok(Self { captured_table, sizes, fields })
    }

    /// Visits each change in `event`, with its old row complete.
    pub fn decode_changes(
        &self,
        event: &RowsEvent<'_>,
        buffers: &mut RowBuffers,
        mut visit: impl FnMut(Change<'_>) -> Result<()>,
    ) -> Result<()> {
        self.require_complete_images(event)?;
        let RowBuffers { decompressed, rows: [first_row, second_row], image } = buffers;
        let mut cursor = Cursor(event.rows);
        if (COMPRESSED_WRITE_ROWS_V1..=COMPRESSED_DELETE_ROWS_V1).contains(&event.event_type) {
            cursor.decompress(decompressed).ok_or_else(|| self.build_malformed_error())?;
            cursor = Cursor(decompressed);
        }
        while !cursor.is_empty() {
            let row = self.decode_row(&mut cursor, event.present_columns[0], image, first_row)?;
            visit(match event.operation {
                Operation::Insert => Change::Insert(row),
                Operation::Delete => Change::Delete(row),
                Operation::Update => {
                    let new = self.decode_row(&mut cursor, event.present_columns[1], image, second_row)?;
                    Change::Update { old: Some(row), new }
                }
            })?;
        }
        Ok(())
    }

    fn require_complete_images(&self, event: &RowsEvent<'_>) -> Result<()> {
        let is_present =
            |field: &FieldSource| event.present_columns.iter().all(|bitmap| is_bit_set(bitmap, field.index));
        let cause = if event.column_count != self.sizes.len() {
            return Err(self.build_malformed_error());
        } else if event.event_type == PARTIAL_UPDATE_ROWS {
            "an update was logged in part, since a session had binlog_row_value_options = PARTIAL_JSON"
        } else if !self.fields.iter().flatten().all(is_present) {
            "a change was logged without some columns, since a session's binlog_row_image was not FULL"
        } else {
            return Ok(());
        };
        Err(build_table_gap(self.captured_table, cause))
    }

    /// Fills `values` from the next image, and returns that image.
    #[inline]
    fn split_image<'a>(
        &self,
        cursor: &mut Cursor<'a>,
        present_columns: &[u8],
        values: &mut Vec<Option<Range<usize>>>,
    ) -> Option<&'a [u8]> {
        let image = cursor.0;
        let present_count = (0..self.sizes.len()).filter(|index| is_bit_set(present_columns, *index)).count();
        let null_flags = cursor.read_bytes(present_count.div_ceil(8)).filter(|flags| !flags.is_empty())?;
        let mut flag_index = 0;
        values.clear();
        for (index, size) in self.sizes.iter().enumerate() {
            let is_present = is_bit_set(present_columns, index);
            let has_value = is_present && !is_bit_set(null_flags, flag_index);
            flag_index += usize::from(is_present);
            let length = if has_value { Some(size.read_value(cursor)?.len()) } else { None };
            let end = image.len() - cursor.0.len();
            values.push(length.map(|length| end - length..end));
        }
        Some(image)
    }

    #[inline]
    fn decode_row<'r>(
        &self,
        cursor: &mut Cursor<'_>,
        present_columns: &[u8],
        buffers: &mut ImageBuffers,
        row: &'r mut Vec<u8>,
    ) -> Result<Row<'r>> {
        let ImageBuffers { values, digits, logged_cell } = buffers;
        let image = self.split_image(cursor, present_columns, values).ok_or_else(|| self.build_malformed_error())?;
        let mut out = RowWriter::reuse(row, self.fields.len());
        for (column, field) in self.captured_table.columns.iter().zip(&self.fields) {
            let Some(FieldSource { index, decoder, is_retyped }) = field else {
                out.write_cell(if let InitialValue::Cell(cell) = &column.initial_value {
                    Cell::Value(cell)
                } else {
                    Cell::Null
                });
                continue;
            };
            let Some(range) = values[*index].clone() else {
                out.write_cell(Cell::Null);
                continue;
            };
            if !is_retyped {
                decoder.write_cell(&image[range], digits, &mut out).ok_or_else(|| self.build_malformed_error())?;
                continue;
            }
            let mut logged = RowWriter::reuse(logged_cell, 1);
            decoder.write_cell(&image[range], digits, &mut logged).ok_or_else(|| self.build_malformed_error())?;
            self.convert_cell(logged.finish().cell(0), &decoder.column, column, &mut out)?;
        }
        Ok(out.finish())
    }

    /// Converts `cell` as `ALTER TABLE` has converted the stored values, which may round.
    fn convert_cell(&self, cell: Cell<'_>, logged: &Column, column: &Column, out: &mut RowWriter<'_>) -> Result<()> {
        let conversion = Conversion::Declared { ty: column.ty, may_round: true };
        let converted = Value::decode(cell, logged).and_then(|value| match value {
            Value::Null => {
                out.write_cell(Cell::Null);
                Ok(())
            }
            _ => out.write_cell_with(|out| conversion.encode(value, column, out)),
        });
        converted.map_err(|error| {
            let cause = format!("a change was logged under a type that the table no longer has; {}", error.0);
            Error { conversion: Some(error.into()), ..build_table_gap(self.captured_table, cause) }
        })
    }

    #[cold]
    fn build_malformed_error(&self) -> Error {
        build_table_gap(self.captured_table, "the binary log has a row that cannot be decoded")
    }
}

/// Whether a cell that was logged as `logged` is a cell of `current`, with the same bytes that a copy would give it.
fn has_same_cells(logged: Type, current: Type) -> bool {
    match (logged, current) {
        (Type::Decimal(Some((_, logged_scale))), Type::Decimal(Some((_, scale)))) => logged_scale == scale,
        (Type::Timestamp(logged_digits), Type::Timestamp(digits))
        | (Type::Instant(logged_digits), Type::Instant(digits)) => logged_digits <= digits,
        _ => discriminant(&logged) == discriminant(&current),
    }
}

/// Matches by name, which MySQL compares without case. A renamed column has kept its index.
fn find_logged_column(captured_table: &CapturedTable, column: &Column, logged: &[LoggedColumn]) -> Option<usize> {
    let current_columns = &captured_table.table.columns;
    let is_same_name = |left: &str, right: &str| left == right || left.to_lowercase() == right.to_lowercase();
    let find_renamed = || {
        let index = current_columns.iter().position(|current| current.name == column.name)?;
        let old_name = &logged.get(index).filter(|_| logged.len() == current_columns.len())?.name;
        current_columns.iter().all(|current| !is_same_name(&current.name, old_name)).then_some(index)
    };
    let exact_index = logged.iter().position(|logged| logged.name == column.name);
    exact_index
        .or_else(|| logged.iter().position(|logged| is_same_name(&logged.name, &column.name)))
        .or_else(find_renamed)
}

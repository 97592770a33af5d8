//! Converts rows from one database's columns to another's.

use super::{Cell, Column, Conversion, ConversionError, Row, RowWriter, Type, Value};
use crate::{Error, Result};

/// Converts rows cell by cell, and passes bytes through where both columns use one encoding.
#[derive(Debug, Clone)]
pub struct RowConverter {
    source_columns: Vec<Column>,
    target_columns: Vec<Column>,
    conversions: Vec<Conversion>,
    is_passed_through: Vec<bool>,
    is_all_passed_through: bool,
    key: Vec<usize>,
}

impl RowConverter {
    /// `key` is only for naming the row in an error.
    pub fn new(from: Vec<Column>, to: Vec<Column>, key: Vec<usize>) -> Self {
        let passes: Vec<bool> = std::iter::zip(&from, &to)
            .map(|(from, to)| {
                let may_have_offset = matches!(from.ty, Type::Instant(_)) && from.engine != to.engine;
                // A dynamically typed text column would convert a number itself.
                let becomes_text = matches!(to.ty, Type::Text(_)) && !matches!(from.ty, Type::Text(_));
                let is_same_encoding = match from.is_dynamically_typed {
                    true => !becomes_text,
                    false => to.ty.has_same_encoding(from.ty) && !may_have_offset,
                };
                from.is_dynamically_typed == to.is_dynamically_typed
                    && is_same_encoding
                    && !from.wire_format.needs_validation()
            })
            .collect();
        let conversions = vec![Conversion::Exact; to.len()];
        Self {
            is_all_passed_through: passes.iter().all(|pass| *pass),
            source_columns: from,
            target_columns: to,
            conversions,
            is_passed_through: passes,
            key,
        }
    }

    /// `conversions` has one item for each column.
    pub fn with_conversions(mut self, conversions: impl IntoIterator<Item = Conversion>) -> Self {
        self.conversions = conversions.into_iter().collect();
        for (passes, conversion) in self.is_passed_through.iter_mut().zip(&self.conversions) {
            *passes &= *conversion == Conversion::Exact;
            self.is_all_passed_through &= *passes;
        }
        self
    }

    /// Whether every cell is written as it is.
    pub fn is_identity(&self) -> bool {
        self.is_all_passed_through
    }

    pub fn key(&self) -> &[usize] {
        &self.key
    }

    pub fn columns(&self) -> &[Column] {
        &self.target_columns
    }

    /// Writes the cells of `row`, an unchanged one as NULL. `whole` promises that there is none.
    #[inline]
    pub fn write(&self, row: Row<'_>, whole: bool, out: &mut RowWriter<'_>) -> Result<()> {
        if whole && self.is_all_passed_through {
            out.write_cells(row);
            return Ok(());
        }
        self.convert(row, out).map_err(|conversion_error| {
            Error::from(conversion_error)
                .add_context(format!("key {}", describe_key(row, &self.source_columns, &self.key)))
        })
    }

    fn convert(&self, row: Row<'_>, out: &mut RowWriter<'_>) -> Result<(), ConversionError> {
        for (index, cell) in row.cells().enumerate().take(self.target_columns.len()) {
            match cell {
                Cell::Null | Cell::Unchanged => out.write_cell(Cell::Null),
                _ if self.is_passed_through[index] => out.write_cell(cell),
                _ => {
                    let from = &self.source_columns[index];
                    out.write_cell_with(|out| {
                        self.conversions[index].encode(Value::decode(cell, from)?, &self.target_columns[index], out)
                    })
                    .map_err(|conversion_error| add_hint(conversion_error, cell, from))?
                }
            }
        }
        Ok(())
    }
}

/// Adds the remedy for a `cell` of `source` whose meaning only the user knows.
#[cold]
fn add_hint(conversion_error: ConversionError, cell: Cell<'_>, source: &Column) -> ConversionError {
    let hint = match Value::decode(cell, source) {
        Err(_) if source.wire_format.may_be_invalid_utf8() => {
            "the database is SQL_ASCII, so name its encoding in the source's url, as in ?client_encoding=LATIN1"
        }
        Err(_) if source.wire_format.needs_validation() && source.ty.is_date_or_timestamp() => {
            "to load such dates outside the primary key as NULL, add ?zero-dates=null to the source's url"
        }
        Ok(Value::Int(_) | Value::Float(_)) if source.ty.is_date_or_timestamp() => {
            "a number has no unit of time, so declare a numeric type in `types`, or convert it in `select`"
        }
        _ => return conversion_error,
    };
    ConversionError(format!("{} ({hint})", conversion_error.0))
}

/// A row's key as users read it: `(order_id=7, line_no=1)`.
pub fn describe_key(row: Row<'_>, columns: &[Column], key: &[usize]) -> String {
    let parts = key.iter().map(|index| {
        let value = Value::decode(row.cell(*index), &columns[*index])
            .map_or_else(|conversion_error| conversion_error.0, |value| value.to_string());
        format!("{}={}", columns[*index].name, value.escape_debug())
    });
    format!("({})", parts.collect::<Vec<_>>().join(", "))
}

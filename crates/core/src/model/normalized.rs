//! Normalized columns: values that the loader computes from a source column, so that the warehouse's `=` on them
//! agrees with the source's `=` on the original.
//!
//! Invariant: in a list of columns, the normalized ones come last, and each one's source column is in the list.

use std::sync::Arc;

use lazy_regex::regex_is_match;
use xxhash_rust::xxh3::xxh3_128;

use super::{
    Cell, Column, ConversionError, Equality, InitialValue, Row, RowWriter, StableEncode, TableName, Type, Value,
    decimal, name,
};
use crate::{Error, ErrorKind, Result};

#[derive(Debug, Clone, PartialEq)]
pub struct Normalization {
    /// The column that is read.
    pub source: Column,
    /// The key column whose type and equality apply: `source` itself, or the one that `source` refers to.
    pub key: Column,
    pub form: NormalForm,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum NormalForm {
    /// A 128-bit digest. NULL has one too, so that NULL matches NULL.
    KeyDigest,
    /// The digest of the key that a foreign key refers to. NULL refers to no key.
    ReferenceDigest,
    /// A foreign key in the type of the key. It is NULL if no value of that type equals it.
    Converted,
}

impl Normalization {
    /// The column's name depends on the comparison, so that stored values are recomputed when that changes.
    pub fn into_column(self) -> Column {
        let key = &self.key;
        let (prefix, template) = match self.form {
            NormalForm::KeyDigest => ("key", Column::new("", Type::Uuid)),
            NormalForm::ReferenceDigest => ("ref", Column::new("", Type::Uuid)),
            NormalForm::Converted => ("cast", key.copy_without_constraints("")),
        };
        let mut rule = vec![
            self.source.name.clone(),
            key.equality.describe(),
            StableEncode::encode_stable(&key.text_comparison),
            describe_domain(key.ty, self.form),
        ];
        // A value that the key's type cannot hold becomes NULL. Text is kept at any length.
        if !key.ty.can_hold(self.source.ty) && !matches!(key.ty, Type::Text(_)) {
            rule.push(key.ty.encode_stable());
        }
        Column {
            name: format!(
                "nightload_{prefix}_{}_{}",
                name::build_slug(&self.source.name),
                name::build_short_hash(&rule.join("/"))
            ),
            id: self.source.id,
            initial_value: InitialValue::Unknown,
            normalization: Some(Arc::new(self)),
            ..template
        }
    }

    /// Writes the normalized cell for a cell of the source column.
    pub fn write_cell(&self, cell: Cell<'_>, out: &mut RowWriter<'_>) {
        if cell == Cell::Unchanged || cell == Cell::Null && self.form != NormalForm::KeyDigest {
            return out.write_cell(cell);
        }
        let mut buffer = Vec::new();
        let converted = match self.form {
            NormalForm::KeyDigest => cell,
            _ => self.convert(cell, &mut buffer).map_or(Cell::Null, |()| Cell::Value(&buffer)),
        };
        match (self.form, converted) {
            (NormalForm::Converted, _) | (NormalForm::ReferenceDigest, Cell::Null) => out.write_cell(converted),
            _ => out.write_cell(Cell::Value(&self.compute_digest(converted))),
        }
    }

    pub fn compute_digest(&self, key_cell: Cell<'_>) -> [u8; 16] {
        let mut bytes = Vec::new();
        match Value::decode(key_cell, &self.key) {
            Ok(value) => self.key.write_key(value, &mut bytes),
            // Converting the source column reports the malformed value, with its row's key.
            Err(ConversionError(description)) => bytes = description.into_bytes(),
        }
        xxh3_128(&bytes).to_be_bytes()
    }

    /// Appends the cell of the key column that equals `cell`, if there is one.
    fn convert(&self, cell: Cell<'_>, out: &mut Vec<u8>) -> Option<()> {
        let mut digits = Vec::new();
        let value = match (Value::decode(cell, &self.source).ok()?, self.key.ty) {
            (Value::Text(text), _) if is_blank_padded(&self.source) => Value::Text(text.trim_end_matches(' ')),
            (Value::Text(text), ty) if self.key.is_dynamically_typed && ty.is_number() => {
                let number = parse_number(text)?;
                if ty.is_integer() { Value::Int(number.as_int()?) } else { number }
            }
            (Value::Decimal(number), Type::Float32 | Type::Float64) => Value::Float(number.to_string().parse().ok()?),
            (value, Type::Decimal(Some((_, scale @ 0..=38)))) if !self.key.is_dynamically_typed => {
                // As text, a number equals the key only if it has the key's scale.
                value.encode(&self.key, &mut digits).ok()?;
                if let Some(units) = decimal::Decimal::new(&digits)?.to_scaled(scale) {
                    digits.clear();
                    decimal::from_scaled(units, scale as u8, &mut digits);
                }
                Value::Decimal(decimal::Decimal::new(&digits)?)
            }
            (Value::Float(number), ty) if ty.is_integer() => Value::Int(Value::Float(number).as_int()?),
            (value, _) => value,
        };
        match value {
            // A text that is too long for the key's type can still equal a key, such as by its trailing spaces.
            Value::Text(text) if matches!(self.key.ty, Type::Text(_)) && !self.key.is_dynamically_typed => {
                out.extend_from_slice(text.as_bytes());
                Some(())
            }
            _ => value.encode(&self.key, out).ok(),
        }
    }

    /// Whether comparing the source column with `LOWER` and `RTRIM` alone is right for `value`.
    pub fn is_redundant_for(&self, value: Value<'_>) -> bool {
        match (value, &self.key.equality) {
            _ if self.key.has_text_spellings() => false,
            (Value::Text(text), Equality::Windows(collation)) => text.is_ascii() && !collation.is_turkic(),
            (Value::Text(text), Equality::Lowercase(_)) => text.is_ascii(),
            (Value::Text(text), Equality::Plain) => {
                let has_padding = text.ends_with(' ') && !self.key.text_comparison.trailing_spaces;
                !has_padding && (text.is_ascii() || self.key.text_comparison.is_exact())
            }
            (Value::Bytes(bytes), Equality::PaddedBytes) => !bytes.ends_with(&[0]),
            (Value::Float(_), _) => false,
            (_, Equality::Plain) => self.source.ty == self.key.ty && !self.key.has_variable_scale(),
            _ => false,
        }
    }
}

/// The number that SQLite's numeric affinity converts `text` to.
fn parse_number(text: &str) -> Option<Value<'static>> {
    let text = text.trim_ascii();
    match text.parse() {
        Ok(integer) => Some(Value::Int(integer)),
        Err(_) => text.parse().ok().filter(|number: &f64| number.is_finite()).map(Value::Float),
    }
}

/// Whether the column's padding is no part of its value, as in PostgreSQL's `char(n)`.
/// Where a collation ignores trailing spaces, the key's collation decides.
pub fn is_blank_padded(column: &Column) -> bool {
    column.text_comparison.trailing_spaces && column.collation.is_none()
}

/// Differs between types whose equal values have different normalized cells.
fn describe_domain(ty: Type, form: NormalForm) -> String {
    match ty {
        Type::Decimal(Some((_, scale))) if form == NormalForm::Converted => format!("decimal {scale}"),
        Type::Decimal(_) => "decimal".to_owned(),
        Type::Bool | Type::Int16 | Type::Int32 | Type::Int64 | Type::Float32 | Type::Float64 => "number".to_owned(),
        Type::Date => "date".to_owned(),
        Type::Time(_) | Type::Timestamp(_) | Type::Instant(_) => "time".to_owned(),
        Type::Text(_) | Type::Other => "text".to_owned(),
        Type::Bytes(_) => "bytes".to_owned(),
        Type::Uuid => "uuid".to_owned(),
    }
}

/// Computes the normalized cells of a list of columns.
#[derive(Debug, Clone, Default)]
pub struct Normalizer {
    /// Each normalized column's source index and rule.
    rules: Vec<(usize, Arc<Normalization>)>,
}

impl Normalizer {
    pub fn new(columns: &[Column]) -> Self {
        let resolve_rule = |column: &Column| {
            let rule = column.normalization.clone()?;
            let source_index = columns.iter().position(|source| source.name == rule.source.name)?;
            Some((source_index, rule))
        };
        Self { rules: columns.iter().filter_map(resolve_rule).collect() }
    }

    pub fn count_columns(&self) -> usize {
        self.rules.len()
    }

    /// Appends the normalized cells, given the cell of each source column by its index.
    #[inline]
    pub fn write_cells<'a>(&self, get_cell: impl Fn(usize) -> Cell<'a>, out: &mut RowWriter<'_>) {
        for (source_index, rule) in &self.rules {
            rule.write_cell(get_cell(*source_index), out);
        }
    }
}

/// A rare value for which the warehouse's `=` is wrong. A key is normalized only once such a value has been read.
#[derive(Debug, Clone)]
pub struct KeyGuard {
    pub column_index: usize,
    pub irregularity: Irregularity,
    /// The source table whose key the column holds, or refers to.
    pub keyed_table: TableName,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Irregularity {
    Null,
    TrailingSpace,
    /// Text that the warehouse converts to this type, and that another text could be converted to as well.
    Spelling(Type),
}

/// Whether the dynamically typed `cell` is what a value of type `ty` is converted back to. No two such cells are equal.
fn has_canonical_spelling(cell: Cell<'_>, ty: Type) -> bool {
    let column = Column { is_dynamically_typed: true, ..Column::new("", ty) };
    let Ok(Value::Text(text)) = Value::decode(cell, &column) else { return true };
    let is_date = |text: &str| regex_is_match!("^[0-9]{4}-[0-9]{2}-[0-9]{2}$", text);
    let is_time = |text: &str| regex_is_match!(r"^([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]*[1-9])?$", text);
    match ty {
        Type::Uuid => regex_is_match!("^[0-9a-f-]{36}$", text),
        Type::Date => is_date(text),
        Type::Time(_) => is_time(text),
        _ => text.split_once(' ').is_some_and(|(date, time)| is_date(date) && is_time(time)),
    }
}

impl KeyGuard {
    /// Fails with `ErrorKind::IrregularKey` if `row` has the value.
    #[inline]
    pub fn check_row(&self, row: Row<'_>) -> Result<()> {
        let description = match (self.irregularity, row.cell(self.column_index)) {
            (Irregularity::Null, Cell::Null) => "contains NULL",
            (Irregularity::TrailingSpace, Cell::Value([.., b' '])) => "ends in a space",
            (Irregularity::Spelling(ty), cell) if !has_canonical_spelling(cell, ty) => "is not in its canonical form",
            _ => return Ok(()),
        };
        let cause = format!("a key of {} {description}, so its keys must be stored normalized", self.keyed_table);
        let error = Error::new(ErrorKind::IrregularKey, cause).remedy("run `nightload run`, which does that");
        Err(Error { lost_tables: vec![self.keyed_table.clone()], ..error })
    }
}

//! The one definition of key equality: when a database's `=` is true for two values of a column.
//!
//! Invariant: `Column::write_key` gives two values the same bytes exactly if the column's database compares them as
//! equal. Warehouses store digests of those bytes, so a change to them needs a change to `Equality::describe` too.

mod icu;
mod postgres;
mod weighted;
mod windows;

pub use icu::IcuCollation;
pub use postgres::CaseMapping;
use serde::{Deserialize, Serialize};
pub use weighted::{CharacterWeights, WeightedCollation};
pub use windows::WindowsCollation;

use super::{CaseSensitivity, Cell, Column, StableEncode, TextComparison, Type, Value};

/// The part of a column's comparison that `TextComparison` cannot express, and that SQL of another database cannot reproduce.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum Equality {
    /// By value. Text is compared by code point, after the column's `TextComparison`.
    #[default]
    Plain,
    /// Trailing zero bytes are ignored, as in SQL Server's `varbinary`.
    PaddedBytes,
    /// PostgreSQL's `interval`, in which a month is 30 days and a day is 24 hours.
    Interval,
    /// A text form that contains numbers of any scale, such as that of `jsonb` or `numrange`.
    EmbeddedNumbers,
    /// PostgreSQL's `citext`.
    Lowercase(CaseMapping),
    /// A nondeterministic collation of PostgreSQL.
    Icu(IcuCollation),
    /// A SQL Server collation that is not binary.
    Windows(WindowsCollation),
    /// A MySQL collation that is not binary.
    Weighted(WeightedCollation),
    /// SQLite's primary key has another collation than the column. It applies to keys, and not to expressions.
    PrimaryKey(TextComparison),
    /// Text is compared by the value of this type that it spells, as a warehouse does that stores it as one.
    Parsed(Type),
    /// Only the column's own database can evaluate the comparison. The text names it for an error message.
    Unsupported(String),
}

impl Equality {
    /// A stable text that differs if the bytes of a key may differ.
    pub fn describe(&self) -> String {
        match self {
            Self::Plain => "plain".to_owned(),
            Self::PaddedBytes => "padded bytes".to_owned(),
            Self::Interval => "interval".to_owned(),
            Self::EmbeddedNumbers => "embedded numbers".to_owned(),
            Self::Lowercase(mapping) => mapping.describe(),
            Self::Icu(collation) => collation.describe(),
            Self::Windows(collation) => collation.describe(),
            Self::Weighted(collation) => collation.describe(),
            Self::PrimaryKey(comparison) => format!("primary key {}", comparison.encode_stable()),
            Self::Parsed(ty) => format!("parsed {}", ty.encode_stable()),
            Self::Unsupported(name) => name.clone(),
        }
    }
}

impl Column {
    /// Appends the bytes by which `value` is compared in this column. NULL equals NULL.
    #[inline]
    pub fn write_key(&self, value: Value<'_>, out: &mut Vec<u8>) {
        match value {
            Value::Text(text) => self.write_text_key(text, out),
            Value::Bytes(bytes) if self.equality == Equality::PaddedBytes => {
                let length = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
                Value::Bytes(&bytes[..length]).write_canonical(out);
            }
            _ => value.write_canonical(out),
        }
    }

    fn write_text_key(&self, text: &str, out: &mut Vec<u8>) {
        let comparison = match self.equality {
            Equality::PrimaryKey(comparison) => comparison,
            _ => self.text_comparison,
        };
        let text = if comparison.trailing_spaces { text.trim_end_matches(' ') } else { text };
        match &self.equality {
            Equality::Interval => postgres::write_interval_key(text, out),
            Equality::Parsed(ty) => write_parsed_key(text, *ty, out),
            Equality::EmbeddedNumbers => Value::Text(&postgres::trim_scales(text)).write_canonical(out),
            Equality::Lowercase(mapping) => Value::Text(&mapping.to_lowercase(text)).write_canonical(out),
            Equality::Icu(collation) => Value::Bytes(&collation.compute_sort_key(text)).write_canonical(out),
            Equality::Windows(collation) => Value::Text(&collation.normalize(text)).write_canonical(out),
            Equality::Weighted(collation) => {
                Value::Bytes(&collation.compute_key(text, comparison.trailing_spaces)).write_canonical(out);
            }
            Equality::Plain | Equality::PaddedBytes | Equality::PrimaryKey(_) | Equality::Unsupported(_) => {
                let start = out.len();
                Value::Text(text).write_canonical(out);
                if comparison.case != CaseSensitivity::Exact {
                    out[start..].make_ascii_lowercase();
                }
            }
        }
    }

    /// Whether equal values are always identical, so that an update cannot change a key and keep it equal.
    pub fn has_unique_representation(&self) -> bool {
        let has_number_variants = self.has_variable_scale() || self.keeps_number_types();
        self.text_comparison.is_exact() && self.equality == Equality::Plain && !has_number_variants
    }

    /// Whether a foreign key can refer from this column to `key` although one is text and the other is not.
    pub fn converts_to_key(&self, key: &Self) -> bool {
        let converts = |text: &Self, other: &Self| {
            let has_numeric_affinity = other.is_dynamically_typed && other.ty.is_number();
            matches!(text.ty, Type::Text(_))
                && (has_numeric_affinity || matches!(other.equality, Equality::Lowercase(_)))
        };
        converts(self, key) || converts(key, self)
    }

    /// Whether the source compares its values as text, although one value of the declared type has several spellings.
    pub fn has_text_spellings(&self) -> bool {
        self.is_dynamically_typed && (self.ty.is_date_or_timestamp() || matches!(self.ty, Type::Time(_) | Type::Uuid))
    }

    /// Whether it keeps 1 and 1.0 as they were written, since it has no declared type that would convert them.
    pub fn keeps_number_types(&self) -> bool {
        self.is_dynamically_typed && (self.native.is_empty() || self.native.eq_ignore_ascii_case("ANY"))
    }

    /// Whether it keeps 1.0 and 1.00 as they were written.
    pub fn has_variable_scale(&self) -> bool {
        self.ty == Type::Decimal(None) && !self.is_dynamically_typed
    }
}

/// A text that is no value of type `ty` equals only itself.
fn write_parsed_key(text: &str, ty: Type, out: &mut Vec<u8>) {
    let column = Column::new("", ty);
    let mut cell = Vec::new();
    let parsed = Value::Text(text).encode(&column, &mut cell).and_then(|()| Value::decode(Cell::Value(&cell), &column));
    parsed.unwrap_or(Value::Text(text)).write_canonical(out);
}

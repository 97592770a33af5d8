//! T-SQL values, held as SQLite values that SQLite can order.
//!
//! | T-SQL | Held as |
//! |---|---|
//! | bit, integers | integer |
//! | date and time types | integer: 100 ns ticks since 0001-01-01 |
//! | datetimeoffset | text: UTC ticks, then the offset; collated by the ticks |
//! | decimal, money | text; collated by number |
//! | uniqueidentifier | blob, its bytes in sort order |
//! | sql_variant | blob, as on the wire |

pub mod bytes;
pub mod collation;
pub mod convert;
pub mod time;
pub mod types;

use bigdecimal::BigDecimal;
pub use collation::Collation;
pub use rusqlite::types::Value;
pub use types::{Kind, MAX, Type};

use crate::error::{Error, Result};

pub type Row = Vec<Value>;

/// Reads a value as the class that its T-SQL type is held in.
pub trait Held {
    fn int(&self) -> Result<i64>;
    fn real(&self) -> Result<f64>;
    fn text(&self) -> Result<&str>;
    fn blob(&self) -> Result<&[u8]>;
    fn decimal(&self) -> Result<BigDecimal>;
    fn is_null(&self) -> bool;
    /// The value in SQLite's syntax.
    fn literal(&self) -> String;
}

fn mismatch(value: &Value, wanted: &str) -> Error {
    Error::not_modelled(format!("{value:?} where {wanted} is expected"))
}

impl Held for Value {
    fn int(&self) -> Result<i64> {
        if let Value::Integer(n) = self { Ok(*n) } else { Err(mismatch(self, "an integer")) }
    }

    fn real(&self) -> Result<f64> {
        if let Value::Real(n) = self { Ok(*n) } else { Err(mismatch(self, "a float")) }
    }

    fn text(&self) -> Result<&str> {
        if let Value::Text(text) = self { Ok(text) } else { Err(mismatch(self, "a string")) }
    }

    fn blob(&self) -> Result<&[u8]> {
        if let Value::Blob(bytes) = self { Ok(bytes) } else { Err(mismatch(self, "a binary string")) }
    }

    fn decimal(&self) -> Result<BigDecimal> {
        match self {
            Value::Integer(n) => Ok(BigDecimal::from(*n)),
            _ => self.text()?.parse().map_err(|_| mismatch(self, "a decimal")),
        }
    }

    fn is_null(&self) -> bool {
        matches!(self, Value::Null)
    }

    fn literal(&self) -> String {
        match self {
            Value::Null => "NULL".into(),
            Value::Integer(n) => format!("({n})"),
            // SQLite's own parsing of floats can be off by a bit.
            Value::Real(n) => format!("float_from_bits({})", n.to_bits().cast_signed()),
            Value::Text(text) if text.contains('\0') => format!("(x'{}' || '')", hex::encode(text)),
            Value::Text(text) => format!("'{}'", text.replace('\'', "''")),
            Value::Blob(bytes) => format!("x'{}'", hex::encode(bytes)),
        }
    }
}

/// What the [`row!`] macro accepts.
pub trait IntoValue {
    fn into_value(self) -> Value;
}

macro_rules! into_value {
    ($($from:ty => |$it:ident| $value:expr),* $(,)?) => {
        $(impl IntoValue for $from {
            fn into_value(self) -> Value {
                let $it = self;
                $value
            }
        })*
    };
}

into_value! {
    Value => |it| it,
    bool => |it| Value::Integer(it.into()),
    u8 => |it| Value::Integer(it.into()),
    i32 => |it| Value::Integer(it.into()),
    i64 => |it| Value::Integer(it),
    usize => |it| Value::Integer(it as i64),
    &str => |it| Value::Text(it.into()),
    &String => |it| Value::Text(it.clone()),
    String => |it| Value::Text(it),
    Vec<u8> => |it| Value::Blob(it),
}

impl<T: IntoValue> IntoValue for Option<T> {
    fn into_value(self) -> Value {
        self.map_or(Value::Null, T::into_value)
    }
}

macro_rules! row {
    ($($value:expr),* $(,)?) => { vec![$($crate::value::IntoValue::into_value($value)),*] };
}
pub(crate) use row;

/// Compares names as a case-insensitive server does.
pub fn same_name(a: &str, b: &str) -> bool {
    a.eq_ignore_ascii_case(b) || (!a.is_ascii() && a.to_lowercase() == b.to_lowercase())
}

//! A value that owns its bytes, for constants that outlive the row that they came from.

use super::Value;
use super::decimal::Decimal;

#[derive(Debug, Clone)]
pub enum OwnedValue {
    /// A value that borrows nothing.
    Scalar(Value<'static>),
    /// The bytes of a valid `Decimal`.
    Decimal(Vec<u8>),
    Text(String),
    Bytes(Vec<u8>),
}

impl OwnedValue {
    pub fn as_value(&self) -> Value<'_> {
        match self {
            Self::Scalar(value) => *value,
            Self::Decimal(bytes) => Decimal::new(bytes).map_or(Value::Bytes(bytes), Value::Decimal),
            Self::Text(text) => Value::Text(text),
            Self::Bytes(bytes) => Value::Bytes(bytes),
        }
    }
}

impl From<Value<'_>> for OwnedValue {
    fn from(value: Value<'_>) -> Self {
        match value {
            Value::Decimal(number) => Self::Decimal(number.bytes().to_vec()),
            Value::Text(text) => Self::Text(text.to_owned()),
            Value::Bytes(bytes) => Self::Bytes(bytes.to_vec()),
            Value::Null => Self::Scalar(Value::Null),
            Value::Bool(bit) => Self::Scalar(Value::Bool(bit)),
            Value::Int(number) => Self::Scalar(Value::Int(number)),
            Value::Float(number) => Self::Scalar(Value::Float(number)),
            Value::Date(day) => Self::Scalar(Value::Date(day)),
            Value::Time(time) => Self::Scalar(Value::Time(time)),
            Value::Timestamp(time) => Self::Scalar(Value::Timestamp(time)),
            Value::Instant(time) => Self::Scalar(Value::Instant(time)),
            Value::Uuid(id) => Self::Scalar(Value::Uuid(id)),
        }
    }
}

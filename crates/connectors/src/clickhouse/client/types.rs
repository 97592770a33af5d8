//! Maps logical types to ClickHouse's, and back.
//!
//! Invariant: `parse_column` recovers the mapped type of a column from its type name and its comment.

use lazy_regex::regex_captures;
use nightload_core::model::{Column, Type};

pub const ENGINE: &str = "ClickHouse";
const MAX_PRECISION: u16 = 76;
/// For a decimal with no declared limits; each value is checked.
const DEFAULT_DECIMAL: (u16, i16) = (MAX_PRECISION, 30);

// A column's comment says what its type cannot.
const BYTES_COMMENT: &str = "bytes";
const NO_ZONE_COMMENT: &str = "no time zone";
const IDENTITY_COMMENT: &str = "surrogate key";

/// The type that holds the values of `ty`, and its name.
pub fn map_type(ty: Type) -> (Type, String) {
    let name = match ty {
        Type::Bool => "Bool".into(),
        Type::Int16 => "Int16".into(),
        Type::Int32 => "Int32".into(),
        Type::Int64 => "Int64".into(),
        Type::Float32 => "Float32".into(),
        Type::Float64 => "Float64".into(),
        Type::Decimal(limits) => {
            let (precision, scale) = limits.unwrap_or(DEFAULT_DECIMAL);
            let (integer_digits, scale) = (precision.saturating_add_signed(-scale), scale.max(0));
            return match integer_digits + scale.unsigned_abs() {
                precision @ 1..=MAX_PRECISION => {
                    (Type::Decimal(Some((precision, scale))), format!("Decimal({precision}, {scale})"))
                }
                _ => map_type(Type::TEXT),
            };
        }
        Type::Date => "Date32".into(),
        Type::Timestamp(digits) | Type::Instant(digits) => format!("DateTime64({digits}, 'UTC')"),
        Type::Uuid => "UUID".into(),
        Type::Bytes(_) => return (Type::Bytes(None), "String".into()),
        Type::Text(_) | Type::Time(_) | Type::Other => return (Type::TEXT, "String".into()),
    };
    (ty, name)
}

pub fn get_comment(column: &Column) -> Option<&'static str> {
    match column.ty {
        _ if column.identity => Some(IDENTITY_COMMENT),
        Type::Bytes(_) => Some(BYTES_COMMENT),
        Type::Timestamp(_) => Some(NO_ZONE_COMMENT),
        _ => None,
    }
}

/// A column as the catalog or DESCRIBE has it.
pub fn parse_column(name: &str, type_name: &str, comment: &str) -> Column {
    let strip_wrapper = |text: &'_ str, wrapper| Some(text.strip_prefix(wrapper)?.strip_suffix(')')?.to_owned());
    let plain = strip_wrapper(type_name, "LowCardinality(").unwrap_or(type_name.to_owned());
    let nullable = strip_wrapper(&plain, "Nullable(");
    let native = nullable.clone().unwrap_or(plain);
    let (_, family, first, second) = regex_captures!(r"^(\w*)(?:\((\d+)(?:, (\d+))?)?", &native).unwrap_or_default();
    let ty = match family {
        "Bool" => Type::Bool,
        "Int8" | "UInt8" | "Int16" => Type::Int16,
        "UInt16" | "Int32" => Type::Int32,
        "UInt32" | "Int64" => Type::Int64,
        "UInt64" => Type::Decimal(Some((20, 0))),
        "Float32" => Type::Float32,
        "Float64" => Type::Float64,
        "Decimal" => Type::Decimal(first.parse().ok().zip(second.parse().ok())),
        "Date" | "Date32" => Type::Date,
        "DateTime" => Type::Instant(0),
        "DateTime64" => match first.parse() {
            Ok(digits @ ..=7) if comment == NO_ZONE_COMMENT => Type::Timestamp(digits),
            Ok(digits @ ..=7) => Type::Instant(digits),
            _ => Type::Other,
        },
        "UUID" => Type::Uuid,
        "String" if comment == BYTES_COMMENT => Type::Bytes(None),
        "String" => Type::TEXT,
        _ => Type::Other,
    };
    let identity = comment == IDENTITY_COMMENT;
    Column { engine: ENGINE, native, nullable: nullable.is_some(), identity, ..Column::new(name, ty) }
}

/// The column's type with its nullability.
pub fn render_type(column: &Column) -> String {
    if column.nullable { format!("Nullable({})", column.native) } else { column.native.clone() }
}

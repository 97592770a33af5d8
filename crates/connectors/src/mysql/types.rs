//! The logical type of each MySQL and MariaDB type.
//!
//! Invariant: the logical type holds every value of the native one, so `tinyint(1)` is a number and `time` is text.

use nightload_core::model::Type;

/// `bigint unsigned` and `bit(64)`.
pub const UNSIGNED_64: Type = Type::Decimal(Some((20, 0)));
const MAX_ENUM_LABEL_LENGTH: u32 = 255;

/// `native` is the catalog's `COLUMN_TYPE`, such as `decimal(10,2) unsigned`.
pub fn to_logical_type(native: &str) -> Type {
    let is_unsigned = native.contains(" unsigned");
    let (length, scale) = parse_arguments(native);
    let fraction_digits = length.unwrap_or(0) as u8;
    match get_base_name(native) {
        "tinyint" => get_integer_type(1, is_unsigned),
        "smallint" => get_integer_type(2, is_unsigned),
        "mediumint" => get_integer_type(3, is_unsigned),
        "int" => get_integer_type(4, is_unsigned),
        "bigint" => get_integer_type(8, is_unsigned),
        "year" => Type::Int16,
        "bit" => get_bit_type(length.unwrap_or(1) as usize),
        "float" => Type::Float32,
        "double" => Type::Float64,
        "decimal" => Type::Decimal(Some((length.unwrap_or(10) as u16, scale.unwrap_or(0) as i16))),
        // No warehouse has a type of length 0.
        "char" | "varchar" => Type::Text(length.map(|length| length.max(1))),
        "enum" => Type::Text(Some(MAX_ENUM_LABEL_LENGTH)),
        "tinytext" | "text" | "mediumtext" | "longtext" | "set" => Type::TEXT,
        "binary" | "varbinary" => Type::Bytes(length.map(|length| length.max(1))),
        "date" => Type::Date,
        "datetime" => Type::Timestamp(fraction_digits),
        "timestamp" => Type::Instant(fraction_digits),
        "uuid" => Type::Uuid,
        "time" | "json" | "inet4" | "inet6" => Type::Other,
        // Blobs, spatial types and vectors.
        _ => Type::Bytes(None),
    }
}

pub fn get_integer_type(byte_count: usize, is_unsigned: bool) -> Type {
    match (byte_count, is_unsigned) {
        (1, _) | (2, false) => Type::Int16,
        (2 | 3, _) | (4, false) => Type::Int32,
        (4, _) | (_, false) => Type::Int64,
        (_, true) => UNSIGNED_64,
    }
}

pub fn get_bit_type(bit_count: usize) -> Type {
    match bit_count {
        1 => Type::Bool,
        64 => UNSIGNED_64,
        _ => Type::Int64,
    }
}

/// `native` without its arguments and attributes.
pub fn get_base_name(native: &str) -> &str {
    native.split(['(', ' ']).next().unwrap_or_default()
}

/// The numbers in the parentheses of `native`.
pub fn parse_arguments(native: &str) -> (Option<u32>, Option<u32>) {
    let list = native.split(['(', ')']).nth(1).unwrap_or_default();
    let mut numbers = list.split(',').map(|number| number.parse().ok());
    (numbers.next().flatten(), numbers.next().flatten())
}

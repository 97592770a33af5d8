//! How a source value becomes the value of a warehouse column.
//!
//! Invariant: a value is rounded only by `Conversion::Declared` with `may_round`, and an overflow is always an error.

use std::borrow::Cow;

use bigdecimal::{BigDecimal, RoundingMode};
use lazy_regex::regex_replace;

use super::decimal::Decimal;
use super::time::MICROS_PER_DAY;
use super::{Cell, Column, ConversionError, DateTimeValue, Type, Value, decimal};

/// 10000-01-01, which most warehouses cannot store.
const CALENDAR_END: i64 = 2_921_940 * MICROS_PER_DAY;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Conversion {
    #[default]
    Exact,
    /// To a type that the package file names in `types`. `ty` has its limits, which SQLite does not enforce.
    Declared { ty: Type, may_round: bool },
    /// A time without its seventh fractional digit, which another column stores.
    Microseconds,
    /// The seventh fractional digit of a time.
    SeventhDigit,
}

impl Conversion {
    pub fn is_declared(self) -> bool {
        matches!(self, Self::Declared { .. })
    }

    /// Appends `value`, which is not NULL, as a cell of `column`.
    #[inline]
    pub fn encode(self, value: Value<'_>, column: &Column, out: &mut Vec<u8>) -> Result<(), ConversionError> {
        match (self, value) {
            (Self::Declared { ty, may_round }, _) => encode_declared(value, ty, may_round, column, out),
            (Self::Microseconds, Value::Time(time)) => Value::Time(time.floor(6)).encode(column, out),
            (Self::Microseconds, Value::Timestamp(time)) => Value::Timestamp(time.floor(6)).encode(column, out),
            (Self::Microseconds, Value::Instant(time)) => Value::Instant(time.floor(6)).encode(column, out),
            (Self::SeventhDigit, Value::Time(time) | Value::Timestamp(time) | Value::Instant(time)) => {
                Value::Int(time.tenths.into()).encode(column, out)
            }
            _ => value.encode(column, out),
        }
    }
}

fn encode_declared(
    value: Value<'_>,
    ty: Type,
    may_round: bool,
    column: &Column,
    out: &mut Vec<u8>,
) -> Result<(), ConversionError> {
    let typed = Column::new(String::new(), ty);
    let mut cell = Vec::new();
    let mut convert = || {
        let mut digits = Vec::new();
        let converted = convert_value(value, ty, may_round, &mut digits)?;
        converted.encode(&typed, &mut cell).ok()?;
        let stored = Value::decode(Cell::Value(&cell), &typed).ok()?;
        // The keys '7' and '007' would become one key.
        let merges_keys =
            !may_round && ty.is_number() && matches!(value, Value::Text(text) if text != stored.to_string());
        if merges_keys {
            return None;
        }
        stored.encode(column, out).ok()
    };
    convert().ok_or_else(|| ConversionError::new(value, column))
}

/// The value of type `ty` for `value`. A decimal result borrows `digits`.
fn convert_value<'a>(value: Value<'a>, ty: Type, may_round: bool, digits: &'a mut Vec<u8>) -> Option<Value<'a>> {
    match ty {
        Type::Int16 | Type::Int32 | Type::Int64 if matches!(value, Value::Int(_)) => Some(value),
        Type::Int16 | Type::Int32 | Type::Int64 => convert_to_decimal(value, may_round.then_some(0), digits),
        Type::Decimal(limits) => {
            let scale = limits.map(|(_, scale)| scale).filter(|_| may_round);
            convert_to_decimal(value, scale, digits)
        }
        _ if !may_round => Some(value),
        Type::Float32 | Type::Float64 => round_to_float(value, ty),
        Type::Date => match value {
            Value::Date(_) => Some(value),
            _ => parse_time_value(value, Type::Timestamp(7))?.floor_to_day().as_day().map(Value::Date),
        },
        Type::Time(precision) => {
            Some(Value::Time(round_time_value(parse_time_value(value, ty)?, precision, MICROS_PER_DAY)))
        }
        Type::Timestamp(precision) | Type::Instant(precision) => {
            Some(Value::Timestamp(round_time_value(parse_time_value(value, ty)?, precision, CALENDAR_END)))
        }
        _ => Some(value),
    }
}

fn format_number(value: Value<'_>) -> Option<Cow<'_, str>> {
    Some(match value {
        // PostgreSQL's `money` is read in its text form.
        Value::Text(text) if text.starts_with('$') || text.starts_with("-$") => text.replace(['$', ','], "").into(),
        Value::Text(text) => text.trim().into(),
        Value::Bool(bit) => u8::from(bit).to_string().into(),
        Value::Int(_) | Value::Float(_) | Value::Decimal(_) => value.to_string().into(),
        _ => return None,
    })
}

/// Rounds half away from zero if `scale` is given.
fn convert_to_decimal<'a>(value: Value<'_>, scale: Option<i16>, digits: &'a mut Vec<u8>) -> Option<Value<'a>> {
    let text = format_number(value)?;
    // This also bounds the exponent before `BigDecimal` expands it.
    decimal::parse(&text, digits)?;
    if let Some(scale) = scale
        && Decimal::new(digits)?.is_finite()
    {
        let rounded = text.parse::<BigDecimal>().ok()?.with_scale_round(scale.into(), RoundingMode::HalfUp);
        digits.clear();
        decimal::parse(&rounded.to_plain_string(), digits)?;
    }
    Decimal::new(digits).map(Value::Decimal)
}

fn round_to_float(value: Value<'_>, ty: Type) -> Option<Value<'static>> {
    let text = format_number(value)?;
    let number = match ty {
        Type::Float32 => text.parse::<f32>().ok()?.into(),
        _ => text.parse::<f64>().ok()?,
    };
    let overflows = f64::is_infinite(number) && !text.ends_with("Infinity");
    (!overflows).then_some(Value::Float(number))
}

/// Like `Value::as_moment`, but text may have more than seven fractional digits.
fn parse_time_value(value: Value<'_>, ty: Type) -> Option<DateTimeValue> {
    match value {
        Value::Text(text) => Value::Text(&regex_replace!(r"(\.\d{7})\d+", text, "$1")).as_time_value(ty),
        _ => value.as_time_value(ty),
    }
}

/// Rounds half up to `precision` fractional digits. A time just below `end`, such as 9999-12-31 23:59:59.9999999,
/// stays below it.
fn round_time_value(time: DateTimeValue, precision: u8, end: i64) -> DateTimeValue {
    let rounded = match precision {
        7.. => return time,
        _ if !time.is_finite() => return time,
        6 => time.floor(6).plus_micros((time.tenths >= 5).into()),
        _ => time.plus_micros(10_i64.pow(u32::from(6 - precision)) / 2).floor(precision),
    };
    if rounded.micros == end { time.floor(precision) } else { rounded }
}

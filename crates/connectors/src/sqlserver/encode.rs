//! Encodes cells as the values of a TDS bulk load.
//!
//! Invariant: a value that its column would round, truncate or replace is refused.

use mssql_tds::datatypes::sql_string::ResolvedEncoding;
use nightload_core::model::time::MICROS_PER_DAY;
use nightload_core::model::{Cell, Column, ConversionError, DateTimeValue, Value};

use super::types::{DAYS_FROM_1900, DAYS_FROM_YEAR_1, NativeType, Size};

/// 9999-12-31 and 1753-01-01, in days since 2000.
const MAX_DAY: i64 = 2_921_939;
const MIN_DATETIME_DAY: i64 = -90_214;
const UNKNOWN_LENGTH: u64 = u64::MAX - 1;
/// What precedes the text of a `sql_variant`: nvarchar, 7 bytes of properties, Latin1_General, 8,000 bytes at most.
const VARIANT_HEADER: [u8; 9] = [0xE7, 7, 0x09, 0x04, 0xD0, 0, 0, 0x40, 0x1F];

pub struct Encoder {
    pub native: NativeType,
    /// Without one, any text counts as UTF-8.
    pub code_page: Option<ResolvedEncoding>,
}

impl Encoder {
    #[inline]
    pub fn encode_cell(&self, cell: Cell<'_>, column: &Column, out: &mut Vec<u8>) -> Result<(), ConversionError> {
        let value = Value::decode(cell, column)?;
        self.encode_value(value, get_utc_offset(cell), out).ok_or_else(|| ConversionError::new(value, column))
    }

    /// `offset` is in minutes, and counts only for an instant.
    #[inline]
    pub fn encode_value(&self, value: Value<'_>, offset: i16, out: &mut Vec<u8>) -> Option<()> {
        match (self.native, value) {
            (native, Value::Null) => out.extend_from_slice(get_null_marker(native)),
            (NativeType::Bit, _) => {
                write_with_byte_length(out, &[u8::try_from(value.as_int()?).ok().filter(|bit| *bit <= 1)?])
            }
            (NativeType::Int(1), _) => write_with_byte_length(out, &[u8::try_from(value.as_int()?).ok()?]),
            (NativeType::Int(2), _) => write_with_byte_length(out, &i16::try_from(value.as_int()?).ok()?.to_le_bytes()),
            (NativeType::Int(4), _) => write_with_byte_length(out, &i32::try_from(value.as_int()?).ok()?.to_le_bytes()),
            (NativeType::Int(_), _) => write_with_byte_length(out, &value.as_int()?.to_le_bytes()),
            (NativeType::Float(_), Value::Float(number)) if !number.is_finite() => return None,
            (NativeType::Float(4), Value::Float(number)) => {
                write_with_byte_length(
                    out,
                    &Some(number as f32).filter(|narrow| f64::from(*narrow) == number)?.to_le_bytes(),
                );
            }
            (NativeType::Float(_), Value::Float(number)) => write_with_byte_length(out, &number.to_le_bytes()),
            (NativeType::Money(4), _) => {
                write_with_byte_length(out, &i32::try_from(to_scaled_units(value, 4)?).ok()?.to_le_bytes())
            }
            (NativeType::Money(_), _) => write_with_byte_length(
                out,
                &i64::try_from(to_scaled_units(value, 4)?).ok()?.rotate_left(32).to_le_bytes(),
            ),
            (NativeType::Decimal(precision, scale), _) => {
                let units = to_scaled_units(value, scale)
                    .filter(|units| units.unsigned_abs() < 10_u128.pow(precision.into()))?;
                let width = [9, 19, 28].iter().filter(|limit| precision > **limit).count() * 4 + 4;
                out.extend_from_slice(&[width as u8 + 1, u8::from(units >= 0)]);
                out.extend_from_slice(&units.unsigned_abs().to_le_bytes()[..width]);
            }
            (NativeType::Date, Value::Date(day)) => write_with_byte_length(out, &encode_date(day.into())?),
            (NativeType::Time(digits), Value::Time(time)) if (0..MICROS_PER_DAY).contains(&time.micros) => {
                out.push(get_time_width(digits));
                write_time(time, digits, out)?;
            }
            (NativeType::DateTime2(digits), Value::Timestamp(date_time) | Value::Instant(date_time)) => {
                out.push(get_time_width(digits) + 3);
                write_timestamp(date_time, digits, out)?;
            }
            (NativeType::DateTimeOffset(digits), Value::Timestamp(date_time) | Value::Instant(date_time)) => {
                out.push(get_time_width(digits) + 5);
                write_timestamp(date_time, digits, out)?;
                out.extend_from_slice(&offset.to_le_bytes());
            }
            (NativeType::DateTime, Value::Timestamp(date_time) | Value::Instant(date_time)) => {
                let (day, time) = split_date_time(date_time);
                let ticks = (time.micros * 3 + 5000) / 10_000;
                let is_exact = time == DateTimeValue::from_micros((ticks * 10 + 1) / 3 * 1000);
                (is_exact && (MIN_DATETIME_DAY..=MAX_DAY).contains(&day)).then_some(())?;
                write_with_byte_length(
                    out,
                    [(day + DAYS_FROM_1900) as i32, ticks as i32].map(i32::to_le_bytes).as_flattened(),
                );
            }
            (NativeType::SmallDateTime, Value::Timestamp(date_time) | Value::Instant(date_time)) => {
                let (day, time) = split_date_time(date_time);
                let minutes = time.micros / 60_000_000;
                (time == DateTimeValue::from_micros(minutes * 60_000_000)).then_some(())?;
                let parts = [u16::try_from(day + DAYS_FROM_1900).ok()?, minutes as u16];
                write_with_byte_length(out, parts.map(u16::to_le_bytes).as_flattened());
            }
            (NativeType::Uuid, Value::Uuid(id)) => write_with_byte_length(out, &id.to_bytes_le()),
            (NativeType::Text { wide: true, size }, Value::Text(text)) => {
                write_with_length(size, 2, out, |out| write_utf16(text, out))?
            }
            // The server's XML parser tells UTF-16 by its byte order mark.
            (NativeType::Xml, Value::Text(text)) => {
                write_with_length(Size::Max, 2, out, |out| write_utf16(&format!("\u{FEFF}{text}"), out))?
            }
            (NativeType::Newer, Value::Text(text)) => {
                write_with_length(Size::Max, 2, out, |out| write_utf16(text, out))?
            }
            (NativeType::Text { size, .. }, Value::Text(text)) => {
                let bytes = match self.code_page.filter(|_| !text.is_ascii()) {
                    // Some characters encode as a similar one, which only a round trip detects.
                    Some(page) => {
                        Some(page.encode(text).0).filter(|bytes| page.decode_without_bom_handling(bytes).0 == text)?
                    }
                    None => text.as_bytes().into(),
                };
                write_with_length(size, 1, out, |out| out.extend_from_slice(&bytes))?;
            }
            (NativeType::Bytes(Size::Fixed(size)), Value::Bytes(bytes)) if bytes.len() != size as usize => return None,
            (NativeType::Bytes(size), Value::Bytes(bytes)) => {
                write_with_length(size, 1, out, |out| out.extend_from_slice(bytes))?
            }
            (NativeType::Clr | NativeType::RowVersion, Value::Bytes(bytes)) => {
                write_with_length(Size::Max, 1, out, |out| out.extend_from_slice(bytes))?;
            }
            (NativeType::Variant, Value::Text(text)) => {
                let length = Some(text.encode_utf16().count() * 2).filter(|length| *length <= 8000)?;
                out.extend_from_slice(&((VARIANT_HEADER.len() + length) as u32).to_le_bytes());
                out.extend_from_slice(&VARIANT_HEADER);
                write_utf16(text, out);
            }
            _ => return None,
        }
        Some(())
    }
}

/// The minutes east of UTC that the cell of an instant was written with.
pub fn get_utc_offset(cell: Cell<'_>) -> i16 {
    match cell {
        Cell::Value(&[_, _, _, _, _, _, _, _, _, high, low]) => i16::from_be_bytes([high, low]),
        _ => 0,
    }
}

fn get_null_marker(native: NativeType) -> &'static [u8] {
    match native {
        NativeType::Variant => &[0; 4],
        _ if native.is_legacy() => &[0],
        _ if native.is_large() => &[0xFF; 8],
        NativeType::Text { .. } | NativeType::Bytes(_) => &[0xFF; 2],
        _ => &[0],
    }
}

#[inline]
fn write_with_byte_length(out: &mut Vec<u8>, bytes: &[u8]) {
    out.push(bytes.len() as u8);
    out.extend_from_slice(bytes);
}

/// Prefixes what `write` appends with its length. Fails if that exceeds `size`, counted in units of `unit` bytes.
#[inline]
fn write_with_length(size: Size, unit: usize, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) -> Option<()> {
    match size {
        Size::Max => out.extend_from_slice(&UNKNOWN_LENGTH.to_le_bytes()),
        // A text pointer and a timestamp, which the server ignores.
        Size::Legacy => out.extend([16].into_iter().chain([0xFF; 24])),
        Size::Fixed(_) | Size::UpTo(_) => {}
    }
    let start = out.len();
    let width = if size.get_max_length().is_some() { 2 } else { 4 };
    out.resize(start + width, 0);
    write(out);
    let length = out.len() - start - width;
    (length <= size.get_max_length().map_or(i32::MAX as usize, |limit| limit as usize * unit)).then_some(())?;
    out[start..start + width].copy_from_slice(&length.to_le_bytes()[..width]);
    // A `(max)` value is a series of chunks that ends with an empty one.
    if size == Size::Max && length > 0 {
        out.extend_from_slice(&[0; 4]);
    }
    Some(())
}

#[inline]
fn write_utf16(text: &str, out: &mut Vec<u8>) {
    if text.is_ascii() {
        out.extend(text.bytes().flat_map(|byte| [byte, 0]));
    } else {
        out.extend(text.encode_utf16().flat_map(u16::to_le_bytes));
    }
}

fn to_scaled_units(value: Value<'_>, scale: u8) -> Option<i128> {
    match value {
        Value::Decimal(number) => number.to_scaled(scale.into()),
        _ => i128::from(value.as_int()?).checked_mul(10_i128.checked_pow(scale.into())?),
    }
}

fn split_date_time(date_time: DateTimeValue) -> (i64, DateTimeValue) {
    (
        date_time.micros.div_euclid(MICROS_PER_DAY),
        DateTimeValue { micros: date_time.micros.rem_euclid(MICROS_PER_DAY), ..date_time },
    )
}

fn encode_date(day: i64) -> Option<[u8; 3]> {
    let [low, middle, high, ..] = (day + DAYS_FROM_YEAR_1).to_le_bytes();
    (-DAYS_FROM_YEAR_1..=MAX_DAY).contains(&day).then_some([low, middle, high])
}

fn get_time_width(digits: u8) -> u8 {
    match digits {
        ..=2 => 3,
        3..=4 => 4,
        _ => 5,
    }
}

fn write_time(time: DateTimeValue, digits: u8, out: &mut Vec<u8>) -> Option<()> {
    let ticks = time.micros * 10 + i64::from(time.tenths);
    let unit = 10_i64.pow(7_u32.checked_sub(digits.into())?);
    out.extend_from_slice(&(ticks / unit).to_le_bytes()[..get_time_width(digits).into()]);
    (ticks % unit == 0).then_some(())
}

fn write_timestamp(date_time: DateTimeValue, digits: u8, out: &mut Vec<u8>) -> Option<()> {
    let (day, time) = split_date_time(date_time);
    write_time(time, digits, out)?;
    out.extend_from_slice(&encode_date(day)?);
    Some(())
}

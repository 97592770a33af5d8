//! Converts cells to and from RowBinary.
//!
//! Invariant: the server validates nothing in that format, so every limit is checked here.

use bnum::cast::CastFrom;
use bnum::types::I256;
use nightload_core::model::time::MICROS_PER_DAY;
use nightload_core::model::{Cell, Column, ConversionError, DateTimeValue, RowWriter, Type, Value, decimal};

/// From ClickHouse's epoch, 1970, to that of `Value`, 2000.
const EPOCH_DAYS: i32 = 10_957;
/// The years 1 to 9999, in days since 2000.
const SUPPORTED_DAYS: std::ops::Range<i64> = -730_119..2_921_940;

/// Whether any ClickHouse type can hold `value`.
pub fn is_representable(value: Value<'_>) -> bool {
    match value {
        Value::Decimal(number) => number.is_finite(),
        Value::Date(day) => SUPPORTED_DAYS.contains(&day.into()),
        Value::Timestamp(time) | Value::Instant(time) => {
            SUPPORTED_DAYS.contains(&time.micros.div_euclid(MICROS_PER_DAY))
        }
        _ => true,
    }
}

fn get_decimal_size(precision: u16) -> usize {
    match precision {
        ..=9 => 4,
        10..=18 => 8,
        19..=38 => 16,
        _ => 32,
    }
}

/// The resolution of a time with `digits` fractional digits, in tenths of a microsecond.
fn get_tick_length(digits: u8) -> i64 {
    10_i64.pow(7_u32.saturating_sub(digits.into()))
}

/// Appends a cell that is encoded for `column`. `is_nullable` is that of the column in the table.
pub fn write_cell(
    cell: Cell<'_>,
    column: &Column,
    is_nullable: bool,
    output: &mut Vec<u8>,
) -> Result<(), ConversionError> {
    let Cell::Value(bytes) = cell else {
        output.push(1);
        return if is_nullable { Ok(()) } else { Err(ConversionError::new(Value::Null, column)) };
    };
    if is_nullable {
        output.push(0);
    }
    let value = match column.ty {
        Type::Bool | Type::Int16 | Type::Int32 | Type::Int64 | Type::Float32 | Type::Float64 => {
            output.extend(bytes.iter().rev());
            return Ok(());
        }
        // A String takes any bytes, so text that is not UTF-8 has to be refused here.
        Type::Text(_) => Value::decode(cell, column).map(|_| Value::Bytes(bytes))?,
        Type::Bytes(_) => Value::Bytes(bytes),
        _ => Value::decode(cell, column)?,
    };
    write_value(value, column.ty, output).ok_or_else(|| ConversionError::new(value, column))
}

fn write_value(value: Value<'_>, ty: Type, output: &mut Vec<u8>) -> Option<()> {
    match (value, ty) {
        _ if !is_representable(value) => return None,
        (Value::Bytes(bytes), _) => {
            let mut length = bytes.len();
            while length >= 0x80 {
                output.push(length as u8 | 0x80);
                length >>= 7;
            }
            output.push(length as u8);
            output.extend_from_slice(bytes);
        }
        (Value::Decimal(number), Type::Decimal(Some((precision, scale)))) => {
            let units = number.to_scaled(scale).map(I256::cast_from).or_else(|| {
                let text = number.to_string();
                let (integer_part, fraction) = text.split_once('.').unwrap_or((&text, ""));
                format!("{integer_part}{:0<1$}", fraction.trim_end_matches('0'), scale as usize).parse().ok()
            })?;
            output.extend_from_slice(&units.to_le_bytes()[..get_decimal_size(precision)]);
        }
        (Value::Date(day), _) => output.extend_from_slice(&(day + EPOCH_DAYS).to_le_bytes()),
        (Value::Timestamp(time) | Value::Instant(time), Type::Timestamp(digits) | Type::Instant(digits)) => {
            let tenths = (time.micros + i64::from(EPOCH_DAYS) * MICROS_PER_DAY) * 10 + i64::from(time.tenths);
            output.extend_from_slice(&(tenths / get_tick_length(digits)).to_le_bytes());
        }
        (Value::Uuid(id), _) => {
            let (high, low) = id.as_u64_pair();
            output.extend([high, low].into_iter().flat_map(u64::to_le_bytes));
        }
        _ => return None,
    }
    Some(())
}

/// Consumes one nullable value of `ty`, a type from `map_type`, from `input`. `None` if `input` ends within it.
pub fn read_cell(input: &mut &[u8], ty: Type, row: &mut RowWriter<'_>) -> Option<()> {
    if *input.split_off_first()? != 0 {
        row.write_cell(Cell::Null);
        return Some(());
    }
    let length = match ty {
        Type::Bool => 1,
        Type::Int16 => 2,
        Type::Int32 | Type::Float32 | Type::Date => 4,
        Type::Int64 | Type::Float64 | Type::Timestamp(_) | Type::Instant(_) => 8,
        Type::Uuid => 16,
        Type::Decimal(limits) => get_decimal_size(limits?.0),
        Type::Text(_) | Type::Bytes(_) | Type::Time(_) | Type::Other => {
            let groups = input.split_off(..=input.iter().position(|byte| *byte < 0x80)?)?;
            groups.iter().rev().fold(0, |length, byte| length << 7 | usize::from(byte & 0x7F))
        }
    };
    let bytes = input.split_off(..length)?;
    row.write_cell_with(|output| {
        match ty {
            Type::Text(_) | Type::Bytes(_) | Type::Time(_) | Type::Other => output.extend_from_slice(bytes),
            Type::Date => {
                output.extend(i32::from_le_bytes(bytes.try_into().ok()?).saturating_sub(EPOCH_DAYS).to_be_bytes())
            }
            Type::Timestamp(digits) | Type::Instant(digits) => {
                let tenths = i64::from_le_bytes(bytes.try_into().ok()?).saturating_mul(get_tick_length(digits));
                output.extend(DateTimeValue::from_unix_micros(tenths.div_euclid(10)).micros.to_be_bytes());
                output.extend(Some(tenths.rem_euclid(10) as u8).filter(|digit| *digit != 0));
            }
            Type::Uuid => output.extend(bytes.chunks(8).flat_map(|half| half.iter().rev())),
            Type::Decimal(limits) => {
                let (units, scale) = (I256::from_le_slice(bytes)?, limits?.1);
                match i128::try_from(units) {
                    Ok(units) if scale <= 38 => decimal::from_scaled(units, scale as u8, output),
                    _ => decimal::parse(&format!("{units}e-{scale}"), output)?,
                }
            }
            _ => output.extend(bytes.iter().rev()),
        }
        Some(())
    })
}

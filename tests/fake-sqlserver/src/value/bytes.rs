//! Each type's bytes as TDS carries them, without their length prefix.

use bigdecimal::num_bigint::{BigInt, Sign};
use bigdecimal::{BigDecimal, ToPrimitive};

use super::collation::{from_utf16, to_utf16};
use super::time::{DAY, MINUTE, Moment, YEAR_1900, from_300ths, to_300ths};
use super::types::KINDS;
use super::{Collation, Held, Kind, Type, Value};
use crate::error::{Error, Result, fail};

/// Wire positions of a uniqueidentifier's bytes, most significant first.
const GUID_ORDER: [usize; 16] = [10, 11, 12, 13, 14, 15, 8, 9, 6, 7, 4, 5, 0, 1, 2, 3];

fn little_endian(number: i64, width: i64) -> Vec<u8> {
    number.to_le_bytes()[..width as usize].to_vec()
}

pub fn unsigned(bytes: &[u8]) -> i64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | i64::from(byte))
}

fn signed(bytes: &[u8]) -> i64 {
    let spare = 64 - 8 * bytes.len().clamp(1, 8);
    unsigned(bytes) << spare >> spare
}

pub fn encode(value: &Value, ty: Type) -> Result<Vec<u8>> {
    let width = ty.max_length();
    let scaled = || Ok::<_, Error>(value.decimal()?.with_scale(ty.scale.into()).into_bigint_and_scale().0);
    let time = |ticks: i64| {
        let width = Type { kind: Kind::Time, ..ty }.max_length();
        little_endian(ticks % DAY / 10_i64.pow(7 - u32::from(ty.scale)), width)
    };
    Ok(match ty.kind {
        kind if kind.is_integer() => little_endian(value.int()?, width),
        kind if kind.is_unicode() => to_utf16(value.text()?),
        kind if kind.is_string() => ty.collation.encode(value.text()?),
        Kind::Real => (value.real()? as f32).to_le_bytes().into(),
        Kind::Float => value.real()?.to_le_bytes().into(),
        Kind::SmallMoney | Kind::Money => {
            let units = scaled()?.to_i64().ok_or_else(|| super::convert::overflow(ty))?;
            let mut bytes = little_endian(units, width);
            bytes.rotate_left(4);
            bytes
        }
        Kind::Decimal | Kind::Numeric => {
            let (sign, mut bytes) = scaled()?.to_bytes_le();
            bytes.insert(0, u8::from(sign != Sign::Minus));
            bytes.resize(width as usize, 0);
            bytes
        }
        Kind::Date => little_endian(value.int()? / DAY, 3),
        Kind::Time => time(value.int()?),
        Kind::DateTime2 => [time(value.int()?), little_endian(value.int()? / DAY, 3)].concat(),
        Kind::DateTimeOffset => {
            let moment = Moment::of(value, ty.kind)?;
            [time(moment.utc()), little_endian(moment.utc() / DAY, 3), little_endian(moment.offset, 2)].concat()
        }
        Kind::SmallDateTime | Kind::DateTime => {
            let (days, time) = (value.int()? / DAY - YEAR_1900 / DAY, value.int()? % DAY);
            let time = if ty.kind == Kind::DateTime { to_300ths(time) } else { time / MINUTE };
            [little_endian(days, width / 2), little_endian(time, width / 2)].concat()
        }
        Kind::Guid => {
            let mut wire = vec![0; 16];
            GUID_ORDER.iter().zip(value.blob()?).for_each(|(&at, &byte)| wire[at] = byte);
            wire
        }
        _ => value.blob()?.into(),
    })
}

pub fn decode(bytes: &[u8], ty: Type) -> Result<Value> {
    let invalid = || Error::new(4815, format!("Received an invalid column length or value for type {ty}."));
    let fits = match ty.kind {
        Kind::Decimal | Kind::Numeric => (2..=17).contains(&bytes.len()),
        kind if kind.is_number() || kind.is_temporal() || kind == Kind::Guid => bytes.len() as i64 == ty.max_length(),
        _ => ty.max_length() < 0 || !ty.kind.has_length() || bytes.len() as i64 <= ty.max_length(),
    };
    if !fits {
        return Err(invalid());
    }
    let decimal = |units: BigInt| Value::Text(BigDecimal::new(units, ty.scale.into()).to_plain_string());
    let time = |bytes: &[u8]| match unsigned(bytes) * 10_i64.pow(7 - u32::from(ty.scale)) {
        ticks @ 0..DAY => Ok(ticks),
        _ => Err(invalid()),
    };
    let date_time = |bytes: &[u8]| {
        let (clock, days) = bytes.split_at(bytes.len() - 3);
        Ok::<_, Error>(unsigned(days).saturating_mul(DAY).saturating_add(time(clock)?))
    };
    Ok(match ty.kind {
        Kind::Bit => Value::Integer((bytes[0] != 0).into()),
        Kind::TinyInt => Value::Integer(unsigned(bytes)),
        kind if kind.is_integer() => Value::Integer(signed(bytes)),
        Kind::Xml => Value::Text(from_utf16(bytes.strip_prefix(&[0xff, 0xfe]).unwrap_or(bytes))),
        kind if kind.is_unicode() => Value::Text(from_utf16(bytes)),
        kind if kind.is_string() => Value::Text(ty.collation.decode(bytes)),
        Kind::Real | Kind::Float => {
            let bits = unsigned(bytes).cast_unsigned();
            let number = if ty.kind == Kind::Real { f32::from_bits(bits as u32).into() } else { f64::from_bits(bits) };
            if number.is_finite() { Value::Real(number) } else { return Err(invalid()) }
        }
        Kind::SmallMoney => decimal(signed(bytes).into()),
        Kind::Money => decimal((signed(&bytes[..4]) << 32 | unsigned(&bytes[4..])).into()),
        Kind::Decimal | Kind::Numeric => {
            decimal(BigInt::from_bytes_le(if bytes[0] == 0 { Sign::Minus } else { Sign::Plus }, &bytes[1..]))
        }
        Kind::Time => Value::Integer(time(bytes)?),
        Kind::Date | Kind::DateTime2 => Moment::at(date_time(bytes)?).store(ty)?,
        Kind::DateTimeOffset => {
            let (utc, offset) = bytes.split_at(bytes.len() - 2);
            let offset = signed(offset);
            Moment { local: date_time(utc)?.saturating_add(offset * MINUTE), offset }.store(ty)?
        }
        Kind::SmallDateTime => {
            Moment::at(YEAR_1900 + unsigned(&bytes[..2]) * DAY + unsigned(&bytes[2..]) * MINUTE).store(ty)?
        }
        Kind::DateTime => {
            let time = YEAR_1900 + from_300ths(unsigned(&bytes[4..]));
            Moment::at(signed(&bytes[..4]).saturating_mul(DAY).saturating_add(time)).store(ty)?
        }
        Kind::Guid => Value::Blob(GUID_ORDER.iter().map(|&at| bytes[at]).collect()),
        _ => Value::Blob(bytes.into()),
    })
}

/// The fixed-length TDS type of a kind, which is its `system_type_id` except for bit.
pub fn base_type(kind: Kind) -> u8 {
    match kind {
        Kind::Bit => 0x32,
        Kind::RowVersion => Kind::Binary.id(),
        _ => kind.id(),
    }
}

pub fn kind_of_base_type(byte: u8) -> Option<Kind> {
    KINDS.iter().map(|facts| facts.0).find(|&kind| base_type(kind) == byte)
}

pub fn to_variant(value: &Value, ty: Type) -> Result<Value> {
    if ty.is_max() || ty.kind.is_legacy_lob() {
        fail!(206, "Operand type clash: {ty}(max) is incompatible with sql_variant");
    }
    let properties = match ty.kind {
        Kind::Decimal | Kind::Numeric => vec![ty.precision, ty.scale],
        kind if kind.has_time_scale() => vec![ty.scale],
        kind if kind.is_string() => [ty.collation.to_wire().into(), little_endian(ty.max_length(), 2)].concat(),
        kind if kind.is_binary() => little_endian(ty.max_length(), 2),
        _ => Vec::new(),
    };
    Ok(Value::Blob([vec![base_type(ty.kind), properties.len() as u8], properties, encode(value, ty)?].concat()))
}

pub fn from_variant(value: &Value) -> Result<(Value, Type)> {
    let broken = || Error::protocol("a malformed sql_variant");
    let [base, count, rest @ ..] = value.blob()? else { return Err(broken()) };
    let (properties, data) = rest.split_at_checked(usize::from(*count)).ok_or_else(broken)?;
    let kind = kind_of_base_type(*base).ok_or_else(broken)?;
    let ty = match *properties {
        [precision, scale] if kind.is_decimal() => Type { kind, ..Type::decimal(precision, scale) },
        [scale @ 0..=7] => Type { scale, ..kind.into() },
        [.., low, high] => {
            let length = unsigned(&[low, high]) as usize / if kind.is_unicode() { 2 } else { 1 };
            Type::sized(kind, length).collate(Collation::from_wire(properties))
        }
        _ => kind.into(),
    };
    Ok((decode(data, ty)?, ty))
}

//! Conversions between types, with SQL Server's rounding, cutting and errors.

use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive, Zero};
use uuid::Uuid;

use super::collation::{from_units, to_units};
use super::time::{DAY, Moment, YEAR_1900};
use super::{Held, Kind, MAX, Type, Value, bytes};
use crate::error::{Error, Result, fail};

pub fn overflow(to: Type) -> Error {
    Error::new(8115, format!("Arithmetic overflow error converting expression to data type {to}."))
}

/// Refuses the conversions that need a CAST, or that no CAST allows.
pub fn check_implicit(from: Type, to: Type) -> Result<()> {
    let (a, b) = (from.kind, to.kind);
    let legacy_time = |kind| matches!(kind, Kind::DateTime | Kind::SmallDateTime);
    let needs_cast = a == Kind::Variant && b != Kind::Variant
        || b.is_binary() && (a.is_string() || a.is_temporal())
        || legacy_time(a) && b.is_number()
        || a == Kind::Xml && b != Kind::Xml;
    if needs_cast {
        fail!(257, "Implicit conversion from data type {from} to {to} is not allowed. Use the CONVERT function.");
    }
    let clash = |a: Kind, b: Kind| {
        a.is_number() && (b.is_temporal() && !legacy_time(b) || b == Kind::Guid) || a == Kind::Guid && b.is_temporal()
    };
    if clash(a, b) || clash(b, a) {
        fail!(206, "Operand type clash: {from} is incompatible with {to}");
    }
    Ok(())
}

/// Whether every value of `from` is held unchanged as a value of `to`.
pub fn is_widening(from: Type, to: Type) -> bool {
    let (a, b) = (from.kind, to.kind);
    let whole = |ty: Type| ty.precision - ty.scale;
    from == to
        || a == Kind::Null
        || a.is_integer() && b.is_integer() && a <= b
        || a.is_decimal() && b.is_decimal() && a <= b && from.scale <= to.scale && whole(from) <= whole(to)
        || a.is_string() && b == Kind::NVarChar && from.length <= to.length
        || a.is_binary() && b == Kind::VarBinary && from.length <= to.length
        || matches!((a, b), (Kind::Char | Kind::VarChar, Kind::VarChar))
            && from.length <= to.length
            && from.collation.code_page() == to.collation.code_page()
}

/// Converts for storing in a column, where cutting a string is an error.
pub fn assign(value: &Value, from: Type, to: Type) -> Result<Value> {
    let stored = cast(value, from, to, None)?;
    if to.kind.has_length() && from.length > to.length && (from.kind.is_string() || from.kind.is_binary()) {
        let cut = match (value, &stored) {
            (Value::Text(whole), Value::Text(kept)) => {
                to_units(whole.trim_end_matches(' ')).len() > to_units(kept).len()
            }
            (Value::Blob(whole), Value::Blob(kept)) => {
                whole[kept.len().min(whole.len())..].iter().any(|&byte| byte != 0)
            }
            _ => false,
        };
        if cut {
            fail!(8152, "String or binary data would be truncated.");
        }
    }
    Ok(stored)
}

pub fn cast(value: &Value, from: Type, to: Type, style: Option<i64>) -> Result<Value> {
    let forbidden = || Error::new(529, format!("Explicit conversion from data type {from} to {to} is not allowed."));
    match (from.kind, to.kind) {
        _ if value.is_null() => Ok(Value::Null),
        (Kind::Variant, Kind::Variant) | (Kind::Guid, Kind::Guid) => Ok(value.clone()),
        (Kind::Variant, _) => bytes::from_variant(value).and_then(|(value, from)| cast(&value, from, to, style)),
        (_, Kind::Variant) => bytes::to_variant(value, from),
        (Kind::Text | Kind::NText, kind) if !kind.is_string() && kind != Kind::Xml => Err(forbidden()),
        (_, kind) if kind.is_string() || kind == Kind::Xml => fit_text(to_text(value, from, to, style)?, from, to),
        (_, kind) if kind.is_binary() => to_binary(value, from, to, style),
        (a, b) if a.is_string() && b.is_temporal() => Moment::parse(value.text()?, b)?.store(to),
        (a, b) if a.is_temporal() && b.is_temporal() => Moment::of(value, a)?.store(to),
        (a, Kind::DateTime | Kind::SmallDateTime) if a.is_integer() => {
            Moment::at(value.int()?.saturating_mul(DAY).saturating_add(YEAR_1900)).store(to)
        }
        (a, Kind::Guid) if a.is_string() => match Uuid::parse_str(value.text()?.trim_end()) {
            Ok(uuid) => bytes::decode(&uuid.to_bytes_le(), to),
            Err(_) => fail!(8169, "Conversion failed when converting from a character string to uniqueidentifier."),
        },
        (a, Kind::Guid) if a.is_binary() => bytes::decode(value.blob()?, to),
        (a, b) if a.is_binary() && b.is_integer() => {
            let mut low_first: Vec<u8> = value.blob()?.iter().rev().copied().collect();
            low_first.resize(to.max_length() as usize, 0);
            bytes::decode(&low_first, to)
        }
        (a, b) if b.is_number() && (a.is_number() || a.is_string()) => to_number(value, from, to),
        _ => Err(forbidden()),
    }
}

fn to_number(value: &Value, from: Type, to: Type) -> Result<Value> {
    let number = match value {
        Value::Integer(n) if to.kind.is_integer() => return fit_integer(*n, to),
        Value::Real(n) if to.kind.is_float() => return fit_float(*n, to),
        Value::Real(n) => BigDecimal::try_from(*n).map_err(|_| overflow(to))?,
        Value::Text(text) if from.kind.is_string() => parse_number(text, from, to)?,
        _ => value.decimal()?,
    };
    if to.kind.is_float() {
        return fit_float(number.to_string().parse().map_err(|_| overflow(to))?, to);
    }
    if to.kind == Kind::Bit {
        return Ok(Value::Integer((!number.is_zero()).into()));
    }
    if to.kind.is_integer() {
        let money = matches!(from.kind, Kind::Money | Kind::SmallMoney);
        let whole = number.with_scale_round(0, if money { RoundingMode::HalfUp } else { RoundingMode::Down });
        return fit_integer(whole.to_i64().ok_or_else(|| overflow(to))?, to);
    }
    fit_decimal(&number, to)
}

fn parse_number(text: &str, from: Type, to: Type) -> Result<BigDecimal> {
    let digits = match text.trim() {
        "" if !matches!(to.kind, Kind::Decimal | Kind::Numeric) => "0",
        word if to.kind == Kind::Bit && word.eq_ignore_ascii_case("true") => "1",
        word if to.kind == Kind::Bit && word.eq_ignore_ascii_case("false") => "0",
        digits => digits,
    };
    let allowed = if to.kind.is_float() {
        "+-.eE"
    } else if to.kind.is_integer() {
        "+-"
    } else {
        "+-."
    };
    match digits.parse() {
        Ok(number) if digits.chars().all(|c| c.is_ascii_digit() || allowed.contains(c)) => Ok(number),
        _ if to.kind.is_integer() => fail!(245, "Conversion failed when converting the {from} value '{text}' to {to}."),
        _ => fail!(8114, "Error converting data type {from} to {to}."),
    }
}

pub fn fit_integer(number: i64, to: Type) -> Result<Value> {
    let fits = match to.kind {
        Kind::Bit => return Ok(Value::Integer((number != 0).into())),
        Kind::TinyInt => u8::try_from(number).is_ok(),
        Kind::SmallInt => i16::try_from(number).is_ok(),
        Kind::Int => i32::try_from(number).is_ok(),
        _ => true,
    };
    if fits { Ok(Value::Integer(number)) } else { Err(overflow(to)) }
}

pub fn fit_float(number: f64, to: Type) -> Result<Value> {
    let number = if to.kind == Kind::Real { f64::from(number as f32) } else { number };
    if number.is_finite() { Ok(Value::Real(number)) } else { Err(overflow(to)) }
}

pub fn fit_decimal(number: &BigDecimal, to: Type) -> Result<Value> {
    let rounded = number.with_scale_round(to.scale.into(), RoundingMode::HalfUp);
    let units = rounded.as_bigint_and_scale().0;
    let fits = match to.kind {
        Kind::Money => units.to_i64().is_some(),
        Kind::SmallMoney => units.to_i32().is_some(),
        _ => rounded.digits() <= to.precision.into(),
    };
    if fits { Ok(Value::Text(rounded.to_plain_string())) } else { Err(overflow(to)) }
}

fn to_text(value: &Value, from: Type, to: Type, style: Option<i64>) -> Result<String> {
    Ok(match from.kind {
        kind if kind.is_integer() => value.int()?.to_string(),
        kind if kind.is_decimal() => {
            let cents = matches!(kind, Kind::Money | Kind::SmallMoney) && style != Some(2);
            let scale = if cents { 2 } else { from.scale.into() };
            value.decimal()?.with_scale_round(scale, RoundingMode::HalfUp).to_plain_string()
        }
        kind if kind.is_float() => {
            // By default only six digits survive.
            let decimals = if style.unwrap_or(0) == 0 { 5 } else { 15 };
            let rounded: f64 = format!("{:.decimals$e}", value.real()?).parse().map_err(|_| overflow(to))?;
            rounded.to_string()
        }
        kind if kind.is_temporal() => Moment::of(value, kind)?.format(from, style)?,
        Kind::Guid => match Uuid::from_slice_le(&bytes::encode(value, from)?) {
            Ok(uuid) => uuid.to_string().to_uppercase(),
            Err(error) => return Err(Error::protocol(error)),
        },
        kind if kind.is_binary() => match style {
            Some(1) => format!("0x{}", hex::encode_upper(value.blob()?)),
            Some(2) => hex::encode_upper(value.blob()?),
            _ => bytes::decode(value.blob()?, Type { length: MAX, ..to })?.text()?.into(),
        },
        _ if to.kind == Kind::Xml => value.text()?.trim_start_matches('\u{feff}').into(),
        _ => value.text()?.into(),
    })
}

fn fit_text(text: String, from: Type, to: Type) -> Result<Value> {
    let padded = matches!(to.kind, Kind::Char | Kind::NChar);
    if from.kind.is_number() && text.len() > to.length {
        return Err(overflow(to));
    }
    Ok(Value::Text(if text.is_ascii() && text.len() <= to.length && !padded {
        text
    } else if to.kind.is_unicode() {
        from_units(resized(to_units(&text), to.length, padded.then_some(32)))
    } else {
        to.collation.decode(&resized(to.collation.encode(&text), to.length, padded.then_some(b' ')))
    }))
}

fn resized<T: Clone>(mut items: Vec<T>, length: usize, padding: Option<T>) -> Vec<T> {
    match padding {
        Some(padding) => items.resize(length, padding),
        None => items.truncate(length),
    }
    items
}

fn to_binary(value: &Value, from: Type, to: Type, style: Option<i64>) -> Result<Value> {
    let padding = matches!(to.kind, Kind::Binary | Kind::RowVersion).then_some(0);
    let data = match (from.kind.is_string(), style) {
        (true, Some(1 | 2)) => hex::decode(value.text()?.trim_start_matches("0x"))
            .map_err(|_| Error::new(8114, format!("Error converting data type {from} to {to}.")))?,
        _ => bytes::encode(value, from)?,
    };
    let mut data = resized(data, to.length, padding);
    // Numbers are big-endian, and so are padded and cut on the left.
    if from.kind.is_integer() || from.kind.is_float() {
        data.reverse();
    }
    Ok(Value::Blob(data))
}

/// A value as text that loses nothing, for messages and for tests to compare.
pub fn display(value: &Value, ty: Type) -> Result<String> {
    let style = match ty.kind {
        _ if value.is_null() => return Ok("NULL".into()),
        Kind::Variant => return bytes::from_variant(value).and_then(|(value, ty)| display(&value, ty)),
        kind if kind.is_float() => return Ok(value.real()?.to_string()),
        kind if kind.is_temporal() => 121,
        kind if kind.is_binary() => 1,
        _ => 2,
    };
    to_text(value, ty, Kind::NVarChar.into(), Some(style))
}

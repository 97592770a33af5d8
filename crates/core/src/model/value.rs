//! One value, read from a cell or written to one. Every conversion here is exact or refused.

use std::fmt;
use std::io::Write;

use uuid::Uuid;

use super::decimal::Decimal;
use super::{Cell, Column, DateTimeValue, Type, decimal, time};
pub use crate::error::ConversionError;

/// The most digits that survive a trip through a 64-bit float.
pub const FLOAT_DIGITS: u16 = 15;

// A dynamically typed cell starts with one of these.
const INT: u8 = b'i';
const FLOAT: u8 = b'f';
const TEXT: u8 = b't';
const BYTES: u8 = b'b';

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Decimal(Decimal<'a>),
    Text(&'a str),
    Bytes(&'a [u8]),
    /// Days since 2000-01-01.
    Date(i32),
    Time(DateTimeValue),
    Timestamp(DateTimeValue),
    Instant(DateTimeValue),
    Uuid(Uuid),
}

impl ConversionError {
    /// Starts a text cell that has the source's own bytes, since they are invalid in its encoding. No UTF-8 text has
    /// this byte, so whoever reads the cell refuses it, and knows the row's key.
    pub const UNDECODED_TEXT: u8 = 0xFF;

    /// The cell for a date that no calendar has. No date or time has its length, so whoever reads it refuses it.
    pub fn encode_invalid_date(year: u16, month: u8, day: u8) -> [u8; 5] {
        let [year_high, year_low] = year.to_be_bytes();
        [Self::UNDECODED_TEXT, year_high, year_low, month, day]
    }

    #[cold]
    fn from_unreadable(cell: &[u8], column: &Column) -> Self {
        let text = match (column.is_dynamically_typed, column.ty, cell) {
            (false, ty, &[Self::UNDECODED_TEXT, year_high, year_low, month, day]) if ty.is_date_or_timestamp() => {
                let year = u16::from_be_bytes([year_high, year_low]);
                return Self(format!("column `{}`: {year:04}-{month:02}-{day:02} is not a valid date", column.name));
            }
            (true, _, [TEXT, text @ ..]) => text,
            (false, Type::Text(_) | Type::Other, [Self::UNDECODED_TEXT, text @ ..] | text) => text,
            _ => return Self::new(Value::Bytes(cell), column),
        };
        let start = hex::encode(&text[..text.len().min(60)]);
        Self(format!("column `{}`: the text that starts 0x{start} is not valid in its encoding", column.name))
    }

    pub fn new(value: Value<'_>, column: &Column) -> Self {
        let text = value.to_string();
        let shown: String = text.chars().take(60).flat_map(char::escape_debug).collect();
        let more = if text.chars().nth(60).is_some() { "…" } else { "" };
        let ty = if column.native.is_empty() { format!("{:?}", column.ty) } else { column.native.clone() };
        Self(format!("column `{}`: the value '{shown}{more}' does not fit {ty}", column.name))
    }
}

impl<'a> Value<'a> {
    /// An unchanged cell reads as NULL.
    #[inline]
    pub fn decode(cell: Cell<'a>, column: &Column) -> Result<Self, ConversionError> {
        let Cell::Value(bytes) = cell else { return Ok(Self::Null) };
        let value =
            if column.is_dynamically_typed { Self::from_tagged(bytes) } else { Self::from_typed(bytes, column.ty) };
        value.ok_or_else(|| ConversionError::from_unreadable(bytes, column))
    }

    fn from_tagged(bytes: &'a [u8]) -> Option<Self> {
        let (tag, bytes) = bytes.split_first()?;
        let ty = match *tag {
            INT => Type::Int64,
            FLOAT => Type::Float64,
            TEXT => Type::TEXT,
            _ => Type::Bytes(None),
        };
        Self::from_typed(bytes, ty)
    }

    #[inline]
    fn from_typed(bytes: &'a [u8], ty: Type) -> Option<Self> {
        let moment = || {
            let (micros, rest) = bytes.split_first_chunk()?;
            Some(DateTimeValue { micros: i64::from_be_bytes(*micros), tenths: rest.first().copied().unwrap_or(0) })
        };
        Some(match ty {
            Type::Bool => Self::Bool(*bytes.first()? != 0),
            Type::Int16 => Self::Int(i16::from_be_bytes(bytes.try_into().ok()?).into()),
            Type::Int32 => Self::Int(i32::from_be_bytes(bytes.try_into().ok()?).into()),
            Type::Int64 => Self::Int(i64::from_be_bytes(bytes.try_into().ok()?)),
            Type::Float32 => Self::Float(f32::from_be_bytes(bytes.try_into().ok()?).into()),
            Type::Float64 => Self::Float(f64::from_be_bytes(bytes.try_into().ok()?)),
            Type::Decimal(_) => Self::Decimal(Decimal::new(bytes)?),
            Type::Text(_) | Type::Other => Self::Text(std::str::from_utf8(bytes).ok()?),
            Type::Bytes(_) => Self::Bytes(bytes),
            Type::Date => Self::Date(i32::from_be_bytes(bytes.try_into().ok()?)),
            Type::Time(_) => Self::Time(moment()?),
            Type::Timestamp(_) => Self::Timestamp(moment()?),
            Type::Instant(_) => Self::Instant(moment()?),
            Type::Uuid => Self::Uuid(Uuid::from_slice(bytes).ok()?),
        })
    }

    /// Appends the bytes of a cell of `column`. NULL has no bytes, so it is refused.
    pub fn encode(self, column: &Column, out: &mut Vec<u8>) -> Result<(), ConversionError> {
        let done =
            if column.is_dynamically_typed { self.to_tagged(column.ty, out) } else { self.to_typed(column.ty, out) };
        done.ok_or_else(|| ConversionError::new(self, column))
    }

    /// Appends an integer, float, text or bytes as a dynamically typed cell, whatever type was declared.
    #[inline]
    pub fn write_tagged(self, out: &mut Vec<u8>) -> Option<()> {
        let (tag, ty) = match self {
            Self::Int(_) | Self::Bool(_) => (INT, Type::Int64),
            Self::Float(number) if !number.is_nan() => (FLOAT, Type::Float64),
            Self::Bytes(_) => (BYTES, Type::Bytes(None)),
            _ => (TEXT, Type::TEXT),
        };
        out.push(tag);
        self.to_typed(ty, out)
    }

    fn to_tagged(self, declared: Type, out: &mut Vec<u8>) -> Option<()> {
        let start = out.len();
        match (declared, self) {
            (Type::Text(_), Self::Bytes(_)) => self.write_tagged(out),
            (Type::Text(_), _) => {
                out.push(TEXT);
                self.to_typed(Type::TEXT, out)
            }
            (_, Self::Decimal(number)) if number.is_finite() => match self.as_int() {
                Some(whole) => Self::Int(whole).write_tagged(out),
                None => {
                    write!(out, "{number}").ok()?;
                    let text = std::str::from_utf8(&out[start..]).ok()?;
                    let digits = text.trim_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count();
                    let float = text.parse::<f64>().ok().filter(|f| f.is_normal() && digits <= FLOAT_DIGITS.into())?;
                    out.truncate(start);
                    Self::Float(float).write_tagged(out)
                }
            },
            // Times without a suffix sort as text, and count as UTC in SQLite's date functions.
            (_, Self::Instant(moment)) => Self::Timestamp(moment).write_tagged(out),
            _ => self.write_tagged(out),
        }
    }

    #[inline]
    fn to_typed(self, ty: Type, out: &mut Vec<u8>) -> Option<()> {
        let start = out.len();
        match ty {
            _ if self == Self::Null => return None,
            Type::Bool => out.push(u8::try_from(self.as_int()?).ok().filter(|bit| *bit <= 1)?),
            Type::Int16 => out.extend_from_slice(&i16::try_from(self.as_int()?).ok()?.to_be_bytes()),
            Type::Int32 => out.extend_from_slice(&i32::try_from(self.as_int()?).ok()?.to_be_bytes()),
            Type::Int64 => out.extend_from_slice(&self.as_int()?.to_be_bytes()),
            Type::Float32 => {
                let wide = self.as_float().filter(|wide| f64::from(*wide as f32) == *wide || wide.is_nan())?;
                out.extend_from_slice(&(wide as f32).to_be_bytes());
            }
            Type::Float64 => out.extend_from_slice(&self.as_float()?.to_be_bytes()),
            Type::Decimal(limits) => {
                match self {
                    Self::Decimal(number) => out.extend_from_slice(number.bytes()),
                    Self::Int(number) => decimal::from_scaled(number.into(), 0, out),
                    Self::Text(text) => decimal::parse(text, out)?,
                    Self::Float(number) => decimal::parse(ryu::Buffer::new().format(number), out)?,
                    _ => return None,
                }
                let number = Decimal::new(&out[start..])?;
                limits.is_none_or(|(precision, scale)| number.fits(precision, scale)).then_some(())?;
            }
            Type::Text(_) | Type::Other => {
                match self {
                    Self::Text(text) => out.extend_from_slice(text.as_bytes()),
                    Self::Bytes(_) => return None,
                    _ => write!(out, "{self}").ok()?,
                }
                if let Type::Text(Some(maximum)) = ty {
                    let text = std::str::from_utf8(&out[start..]).ok()?;
                    (text.len() <= maximum as usize || text.chars().count() <= maximum as usize).then_some(())?;
                }
            }
            Type::Bytes(maximum) => match self {
                Self::Bytes(bytes) if maximum.is_none_or(|maximum| bytes.len() <= maximum as usize) => {
                    out.extend_from_slice(bytes)
                }
                _ => return None,
            },
            Type::Date => out.extend_from_slice(&self.as_day()?.to_be_bytes()),
            Type::Time(digits) | Type::Timestamp(digits) | Type::Instant(digits) => {
                let moment = self.as_time_value(ty).filter(|moment| moment.floor(digits) == *moment)?;
                out.extend_from_slice(&moment.micros.to_be_bytes());
                out.extend((moment.tenths != 0).then_some(moment.tenths));
            }
            Type::Uuid => match self {
                Self::Uuid(id) => out.extend_from_slice(id.as_bytes()),
                Self::Text(text) => out.extend_from_slice(Uuid::parse_str(text).ok()?.as_bytes()),
                _ => return None,
            },
        }
        Some(())
    }

    pub fn as_int(self) -> Option<i64> {
        match self {
            Self::Int(number) => Some(number),
            Self::Bool(bit) => Some(bit.into()),
            Self::Float(number) => Some(number as i64).filter(|whole| *whole as f64 == number && *whole != i64::MAX),
            Self::Decimal(number) => number.to_scaled(0)?.try_into().ok(),
            _ => None,
        }
    }

    fn as_float(self) -> Option<f64> {
        match self {
            Self::Float(number) => Some(number),
            Self::Int(number) => Some(number as f64).filter(|float| *float as i128 == i128::from(number)),
            Self::Text("NaN") => Some(f64::NAN),
            _ => None,
        }
    }

    fn as_day(self) -> Option<i32> {
        match self {
            Self::Date(day) => Some(day),
            Self::Timestamp(moment) => moment.as_day(),
            Self::Text(text) => time::parse_date(text),
            _ => None,
        }
    }

    /// The value as a time of type `ty`. An instant goes into a column without a zone as UTC.
    pub fn as_time_value(self, ty: Type) -> Option<DateTimeValue> {
        match (self, ty) {
            (Self::Time(moment), Type::Time(_)) => Some(moment),
            (Self::Text(text), Type::Time(_)) => DateTimeValue::parse_time(text),
            (_, Type::Time(_)) => None,
            (Self::Timestamp(moment) | Self::Instant(moment), _) => Some(moment),
            (Self::Date(day), _) => DateTimeValue::from_day(day),
            (Self::Text(text), Type::Instant(_)) => DateTimeValue::parse_instant(text),
            (Self::Text(text), _) => {
                DateTimeValue::parse(text).filter(|(_, offset)| offset.unwrap_or(0) == 0).map(|(index, _)| index)
            }
            _ => None,
        }
    }

    /// Appends bytes that are the same for equal values of one column, and mostly sort as the values do.
    #[inline]
    pub fn write_canonical(self, out: &mut Vec<u8>) {
        let mut signed = |tag: u8, number: i64| {
            out.push(tag);
            out.extend_from_slice(&(number ^ i64::MIN).to_be_bytes());
        };
        match self {
            Self::Null => out.push(0),
            Self::Bool(bit) => signed(1, bit.into()),
            Self::Int(number) => signed(1, number),
            Self::Date(day) => signed(1, day.into()),
            Self::Float(number) => match self.as_int() {
                Some(whole) => signed(1, whole),
                None => signed(2, if number.is_nan() { f64::NAN } else { number }.to_bits() as i64),
            },
            Self::Time(moment) | Self::Timestamp(moment) | Self::Instant(moment) => {
                signed(3, moment.micros);
                out.push(moment.tenths);
            }
            Self::Decimal(number) => {
                signed(4, number.bytes().len() as i64);
                number.write_canonical(out);
            }
            Self::Bytes(bytes) => {
                signed(5, bytes.len() as i64);
                out.extend_from_slice(bytes);
            }
            Self::Uuid(id) => {
                out.push(6);
                out.extend_from_slice(id.as_bytes());
            }
            Self::Text(text) => {
                out.push(7);
                out.extend_from_slice(text.as_bytes());
                // No UTF-8 text contains this byte.
                out.push(0xFF);
            }
        }
    }

    pub fn to_json(self) -> serde_json::Value {
        match self {
            Self::Null => serde_json::Value::Null,
            Self::Bool(bit) => bit.into(),
            Self::Int(number) => number.into(),
            Self::Float(number) if number.is_finite() => number.into(),
            _ => self.to_string().into(),
        }
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Null => f.write_str("NULL"),
            Self::Bool(bit) => bit.fmt(f),
            Self::Int(number) => number.fmt(f),
            Self::Float(f64::INFINITY) => f.write_str("Infinity"),
            Self::Float(f64::NEG_INFINITY) => f.write_str("-Infinity"),
            Self::Float(number) => f.write_str(ryu::Buffer::new().format(number)),
            Self::Decimal(number) => number.fmt(f),
            Self::Text(text) => f.write_str(text),
            Self::Bytes(bytes) => write!(f, "\\x{}", hex::encode(bytes)),
            Self::Date(day) => time::write_date(f, day),
            Self::Time(moment) => moment.write_time(f),
            Self::Timestamp(moment) => moment.fmt(f),
            Self::Instant(moment) => moment.write(f, "+00:00"),
            Self::Uuid(id) => id.fmt(f),
        }
    }
}

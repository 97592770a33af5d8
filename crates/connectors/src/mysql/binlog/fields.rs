//! Decodes one value of a row image into a cell, without allocating.
//!
//! Invariant: a value gets the same bytes as from a copy. One that is malformed yields `None`.

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};

use nightload_core::model::{Cell, Column, DateTimeValue, RowWriter, Type, Value, decimal};

use super::cursor::{Cursor, parse_big_endian, parse_little_endian};
use super::json::write_json;
use super::numbers::{BinaryDecimal, count_decimal_bytes, parse_fraction, parse_time};
use super::table_map::{Encoding, LoggedColumn};
use crate::mysql::charset::Charset;
use crate::mysql::temporal::{CivilTime, Clock};
use crate::mysql::types;

/// The most digits that always fit an `i128`.
const MAX_SCALED_DIGITS: u8 = 38;
/// The sign bit of a `datetime`, which is always set.
const DATETIME_BIAS: u64 = 1 << 39;

/// How to find the end of a value.
#[derive(Clone, Copy)]
pub enum Size {
    Fixed(usize),
    /// The number of bytes that hold its length.
    Prefixed(usize),
}

impl Size {
    pub fn from_encoding(encoding: Encoding) -> Self {
        let count_fraction_bytes = |digits: u8| usize::from(digits.div_ceil(2));
        match encoding {
            Encoding::Integer { byte_count } | Encoding::Enum { byte_count } | Encoding::Set { byte_count } => {
                Self::Fixed(byte_count)
            }
            Encoding::Year => Self::Fixed(1),
            Encoding::Float => Self::Fixed(4),
            Encoding::Double => Self::Fixed(8),
            Encoding::Decimal { precision, scale } => Self::Fixed(count_decimal_bytes(precision, scale)),
            Encoding::Bit { bit_count } => Self::Fixed(bit_count.div_ceil(8)),
            Encoding::Date => Self::Fixed(3),
            Encoding::Time(digits) => Self::Fixed(3 + count_fraction_bytes(digits)),
            Encoding::Timestamp(digits) => Self::Fixed(4 + count_fraction_bytes(digits)),
            Encoding::DateTime(digits) => Self::Fixed(5 + count_fraction_bytes(digits)),
            Encoding::Padded { max_bytes } => Self::Prefixed(if max_bytes > 255 { 2 } else { 1 }),
            Encoding::String { prefix_bytes }
            | Encoding::Geometry { prefix_bytes }
            | Encoding::Json { prefix_bytes }
            | Encoding::Compressed { prefix_bytes } => Self::Prefixed(prefix_bytes),
        }
    }

    #[inline]
    pub fn read_value<'a>(self, cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
        match self {
            Self::Fixed(byte_count) => cursor.read_bytes(byte_count),
            Self::Prefixed(prefix_bytes) => cursor.read_prefixed_bytes(prefix_bytes),
        }
    }
}

pub struct FieldDecoder {
    encoding: Encoding,
    is_unsigned: bool,
    charset: Charset,
    /// As UTF-8.
    labels: Vec<Vec<u8>>,
    /// The column with the type under which it was logged.
    pub column: Column,
}

impl FieldDecoder {
    /// `current` is the column as the catalog describes it now.
    pub fn new(logged: &LoggedColumn, charset: Charset, current: &Column) -> Self {
        let is_binary = matches!(charset, Charset::Binary);
        let ty = match logged.encoding {
            Encoding::Integer { byte_count } => types::get_integer_type(byte_count, logged.is_unsigned),
            Encoding::Year => Type::Int16,
            Encoding::Float => Type::Float32,
            Encoding::Double => Type::Float64,
            Encoding::Decimal { precision, scale } => Type::Decimal(Some((precision.into(), scale.into()))),
            Encoding::Bit { bit_count } => types::get_bit_type(bit_count),
            Encoding::Date => Type::Date,
            Encoding::DateTime(digits) => Type::Timestamp(digits),
            Encoding::Timestamp(digits) => Type::Instant(digits),
            Encoding::Time(_) | Encoding::Json { .. } => Type::Other,
            Encoding::Enum { .. } | Encoding::Set { .. } => Type::TEXT,
            // MariaDB logs these types as `binary(n)`.
            Encoding::Padded { max_bytes: 16 } if is_binary && current.ty == Type::Uuid => Type::Uuid,
            Encoding::Padded { max_bytes: 4 | 16 } if is_binary && current.native.starts_with("inet") => Type::Other,
            _ if is_binary => Type::Bytes(None),
            _ => Type::TEXT,
        };
        let decode_label = |label: &Vec<u8>| {
            let mut text = Vec::new();
            charset.write_text(label, &mut text);
            text
        };
        let labels = logged.labels.iter().map(decode_label).collect();
        let column = Column { ty, ..current.clone() };
        Self { encoding: logged.encoding, is_unsigned: logged.is_unsigned, charset, labels, column }
    }

    /// `bytes` is what `Size::read_value` has returned for this field.
    #[inline]
    pub fn write_cell(&self, bytes: &[u8], scratch: &mut Vec<u8>, out: &mut RowWriter<'_>) -> Option<()> {
        match self.encoding {
            Encoding::Date => {
                let packed = parse_little_endian(bytes);
                let (year, month, day) = ((packed >> 9) as u16, (packed >> 5 & 15) as u8, (packed & 31) as u8);
                CivilTime { year, month, day, clock: Clock::default() }.write_cell(&self.column, out);
            }
            Encoding::DateTime(_) => {
                let (whole, fraction) = bytes.split_at_checked(5)?;
                let packed = parse_big_endian(whole).checked_sub(DATETIME_BIAS)?;
                CivilTime::from_packed(packed, parse_fraction(fraction)?).write_cell(&self.column, out);
            }
            Encoding::Timestamp(_) => {
                let (seconds, fraction) = bytes.split_at_checked(4)?;
                match parse_big_endian(seconds).cast_signed() * 1_000_000 + i64::from(parse_fraction(fraction)?) {
                    0 => CivilTime::default().write_cell(&self.column, out),
                    micros => {
                        out.write_cell(Cell::Value(&DateTimeValue::from_unix_micros(micros).micros.to_be_bytes()))
                    }
                }
            }
            _ => out.write_cell_with(|out| self.write_value(bytes, scratch, out))?,
        }
        Some(())
    }

    #[inline]
    fn write_value(&self, bytes: &[u8], scratch: &mut Vec<u8>, out: &mut Vec<u8>) -> Option<()> {
        match self.encoding {
            Encoding::Integer { .. } if self.is_unsigned => self.write_unsigned(parse_little_endian(bytes), out)?,
            Encoding::Integer { byte_count } => {
                let unused_bits = 64 - 8 * byte_count;
                let number = (parse_little_endian(bytes) << unused_bits).cast_signed() >> unused_bits;
                Value::Int(number).encode(&self.column, out).ok()?;
            }
            Encoding::Year => match parse_little_endian(bytes) {
                0 => self.write_unsigned(0, out)?,
                years => self.write_unsigned(1900 + years, out)?,
            },
            Encoding::Bit { .. } => self.write_unsigned(parse_big_endian(bytes), out)?,
            Encoding::Float | Encoding::Double => out.extend(bytes.iter().rev()),
            Encoding::Decimal { precision: precision @ ..=MAX_SCALED_DIGITS, scale } => {
                decimal::from_scaled(BinaryDecimal { bytes, precision, scale }.to_scaled()?, scale, out);
            }
            Encoding::Decimal { precision, scale } => {
                scratch.clear();
                BinaryDecimal { bytes, precision, scale }.write_text(scratch)?;
                decimal::parse(str::from_utf8(scratch).ok()?, out)?;
            }
            Encoding::Time(digits) => {
                let (is_negative, clock) = parse_time(bytes)?;
                clock.write_text(is_negative, digits, out).ok()?;
            }
            // Index 0 is what an invalid label is stored as, and reads as the empty text.
            Encoding::Enum { .. } => match parse_little_endian(bytes) as usize {
                0 => {}
                index => out.extend_from_slice(self.labels.get(index - 1)?),
            },
            Encoding::Set { .. } => self.write_set(parse_little_endian(bytes), out)?,
            Encoding::Padded { max_bytes } => self.write_padded(bytes, max_bytes, out)?,
            Encoding::String { .. } | Encoding::Geometry { .. } => self.charset.write_text(bytes, out),
            Encoding::Json { .. } => write_json(bytes, out)?,
            Encoding::Compressed { .. } | Encoding::Date | Encoding::DateTime(_) | Encoding::Timestamp(_) => {
                return None;
            }
        }
        Some(())
    }

    #[inline]
    fn write_unsigned(&self, number: u64, out: &mut Vec<u8>) -> Option<()> {
        if self.column.ty == types::UNSIGNED_64 {
            decimal::from_scaled(number.into(), 0, out);
            return Some(());
        }
        Value::Int(number.try_into().ok()?).encode(&self.column, out).ok()
    }

    fn write_set(&self, mut members: u64, out: &mut Vec<u8>) -> Option<()> {
        let start = out.len();
        while members != 0 {
            out.extend((out.len() > start).then_some(b','));
            out.extend_from_slice(self.labels.get(members.trailing_zeros() as usize)?);
            members &= members - 1;
        }
        Some(())
    }

    /// The log omits the padding. `SELECT` omits it too for text, but not for bytes.
    fn write_padded(&self, bytes: &[u8], max_bytes: usize, out: &mut Vec<u8>) -> Option<()> {
        let start = out.len();
        self.charset.write_text(bytes, out);
        if self.column.ty == Type::TEXT {
            let length = out[start..].iter().rposition(|byte| *byte != b' ').map_or(0, |index| index + 1);
            out.truncate(start + length);
            return Some(());
        }
        out.resize(out.len() + max_bytes.checked_sub(bytes.len())?, 0);
        if self.column.ty == Type::Other {
            let octets = out[start..].iter().fold(0, |number, byte| number << 8 | u128::from(*byte));
            out.truncate(start);
            match max_bytes {
                4 => write!(out, "{}", Ipv4Addr::from_bits(octets as u32)).ok()?,
                _ => write!(out, "{}", Ipv6Addr::from_bits(octets)).ok()?,
            }
        }
        Some(())
    }
}

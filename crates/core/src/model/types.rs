//! The logical types that every database maps to and from.

use serde::{Deserialize, Serialize};

/// A logical type, which also fixes how a cell is encoded: as PostgreSQL's binary format has it, except that
/// a time with a seventh fractional digit carries that digit in a ninth byte. Two more bytes may give the minutes
/// east of UTC that an instant was written with, which only its own kind of database keeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Type {
    Bool,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
    /// Precision and scale, if it has them.
    Decimal(Option<(u16, i16)>),
    /// UTF-8, with the most characters that it holds.
    Text(Option<u32>),
    Bytes(Option<u32>),
    Date,
    /// The number of fractional digits, here and in the next two.
    Time(u8),
    /// A date and time without a zone.
    Timestamp(u8),
    /// A point in time.
    Instant(u8),
    Uuid,
    /// A type that only its own database knows, carried in that database's text form.
    Other,
}

impl Type {
    pub const TEXT: Self = Self::Text(None);
    pub const INSTANT: Self = Self::Instant(6);

    /// Whether every value of `other` is also a value of this type, or has one exact spelling in it.
    pub fn can_hold(self, other: Self) -> bool {
        use Type::*;
        match (self, other) {
            (Text(None), Bytes(_)) => false,
            (Text(None) | Other, _) => true,
            (Text(Some(maximum)), Uuid) => maximum >= 36,
            (Text(Some(maximum)), Text(Some(length))) | (Bytes(Some(maximum)), Bytes(Some(length))) => {
                maximum >= length
            }
            (Bytes(None), Bytes(_)) => true,
            (Int16 | Int32 | Int64, Bool | Int16) | (Int32 | Int64, Int32) | (Float64, Float32 | Int16 | Int32) => true,
            (Decimal(None), _) => other.get_digit_limits().is_some() || other == Decimal(None),
            (Decimal(Some(_)), _) => {
                matches!((self.get_digit_limits(), other.get_digit_limits()), (Some(ours), Some(theirs)) if ours.0 >= theirs.0 && ours.1 >= theirs.1)
            }
            (Int16 | Int32 | Int64, Decimal(Some(_))) => {
                matches!((self.get_digit_limits(), other.get_digit_limits()), (Some(ours), Some(theirs)) if ours.0 > theirs.0 && theirs.1 <= 0)
            }
            (Time(ours), Time(theirs)) | (Timestamp(ours), Timestamp(theirs)) | (Instant(ours), Instant(theirs)) => {
                ours >= theirs
            }
            (Timestamp(_), Date) => true,
            _ => self == other,
        }
    }

    /// Whether values of `other` can be stored here if each is checked on its way.
    /// A declared limit that is too narrow is refused outright instead.
    pub fn can_hold_if_checked(self, other: Self) -> bool {
        use Type::*;
        self.can_hold(other)
            || matches!(
                (self, other),
                (Text(_) | Uuid, Text(None) | Other)
                    | (Uuid, Text(_))
                    | (Bytes(_), Bytes(None))
                    | (Decimal(_) | Int16 | Int32 | Int64, Decimal(None))
                    | (Timestamp(_), Instant(_))
                    | (Time(_), Time(_))
                    | (Timestamp(_), Timestamp(_))
                    | (Instant(_), Instant(_))
            )
    }

    /// Whether a cell of `other` is, byte for byte, a valid cell of this type.
    pub fn has_same_encoding(self, other: Self) -> bool {
        let is_text = |ty| matches!(ty, Self::Text(_) | Self::Other);
        let alike = std::mem::discriminant(&self) == std::mem::discriminant(&other) || is_text(self) && is_text(other);
        alike && self.can_hold(other)
    }

    /// Whether SQL compares and assigns values of the two types without a cast.
    pub fn has_same_category(self, other: Self) -> bool {
        std::mem::discriminant(&self) == std::mem::discriminant(&other)
            || self.is_number() && other.is_number()
            || self.is_date_or_timestamp() && other.is_date_or_timestamp()
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Int16 | Self::Int32 | Self::Int64)
    }

    pub fn is_number(self) -> bool {
        self.is_integer() || matches!(self, Self::Float32 | Self::Float64 | Self::Decimal(_))
    }

    pub fn is_date_or_timestamp(self) -> bool {
        matches!(self, Self::Date | Self::Timestamp(_) | Self::Instant(_))
    }

    /// The most digits before and after the point.
    fn get_digit_limits(self) -> Option<(i32, i32)> {
        match self {
            Self::Int16 => Some((5, 0)),
            Self::Int32 => Some((10, 0)),
            Self::Int64 => Some((19, 0)),
            Self::Decimal(Some((precision, scale))) => Some((i32::from(precision) - i32::from(scale), scale.into())),
            _ => None,
        }
    }
}

//! Declared T-SQL types, and which type wins when two meet.

use std::fmt;

use super::Collation;
use crate::error::{Error, Result, fail};

/// The length of a `(max)` type.
pub const MAX: usize = usize::MAX;

/// In rising order of data type precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The literal NULL, which takes any type.
    Null,
    Binary,
    VarBinary,
    Char,
    VarChar,
    NChar,
    NVarChar,
    Guid,
    RowVersion,
    Image,
    Text,
    NText,
    Bit,
    TinyInt,
    SmallInt,
    Int,
    BigInt,
    SmallMoney,
    Money,
    Numeric,
    Decimal,
    Real,
    Float,
    Time,
    Date,
    SmallDateTime,
    DateTime,
    DateTime2,
    DateTimeOffset,
    Xml,
    Variant,
}
use Kind::*;

/// Each kind's name, `system_type_id`, and default precision and scale.
pub const KINDS: [(Kind, &str, u8, u8, u8); 30] = [
    (Binary, "binary", 173, 0, 0),
    (VarBinary, "varbinary", 165, 0, 0),
    (Char, "char", 175, 0, 0),
    (VarChar, "varchar", 167, 0, 0),
    (NChar, "nchar", 239, 0, 0),
    (NVarChar, "nvarchar", 231, 0, 0),
    (Guid, "uniqueidentifier", 36, 0, 0),
    (RowVersion, "timestamp", 189, 0, 0),
    (Image, "image", 34, 0, 0),
    (Text, "text", 35, 0, 0),
    (NText, "ntext", 99, 0, 0),
    (Bit, "bit", 104, 1, 0),
    (TinyInt, "tinyint", 48, 3, 0),
    (SmallInt, "smallint", 52, 5, 0),
    (Int, "int", 56, 10, 0),
    (BigInt, "bigint", 127, 19, 0),
    (SmallMoney, "smallmoney", 122, 10, 4),
    (Money, "money", 60, 19, 4),
    (Numeric, "numeric", 108, 18, 0),
    (Decimal, "decimal", 106, 18, 0),
    (Real, "real", 59, 24, 0),
    (Float, "float", 62, 53, 0),
    (Time, "time", 41, 0, 7),
    (Date, "date", 40, 10, 0),
    (SmallDateTime, "smalldatetime", 58, 16, 0),
    (DateTime, "datetime", 61, 23, 3),
    (DateTime2, "datetime2", 42, 0, 7),
    (DateTimeOffset, "datetimeoffset", 43, 0, 7),
    (Xml, "xml", 241, 0, 0),
    (Variant, "sql_variant", 98, 0, 0),
];

impl Kind {
    fn facts(self) -> (Kind, &'static str, u8, u8, u8) {
        KINDS.into_iter().find(|facts| facts.0 == self).unwrap_or((Int, "int", 56, 10, 0))
    }

    pub fn name(self) -> &'static str {
        self.facts().1
    }

    pub fn id(self) -> u8 {
        self.facts().2
    }

    pub fn is_integer(self) -> bool {
        (Bit..=BigInt).contains(&self)
    }

    pub fn is_decimal(self) -> bool {
        (SmallMoney..=Decimal).contains(&self)
    }

    pub fn is_float(self) -> bool {
        matches!(self, Real | Float)
    }

    pub fn is_number(self) -> bool {
        (Bit..=Float).contains(&self)
    }

    pub fn is_temporal(self) -> bool {
        (Time..=DateTimeOffset).contains(&self)
    }

    pub fn has_time_scale(self) -> bool {
        matches!(self, Time | DateTime2 | DateTimeOffset)
    }

    pub fn is_string(self) -> bool {
        matches!(self, Char | VarChar | NChar | NVarChar | Text | NText)
    }

    pub fn is_unicode(self) -> bool {
        matches!(self, NChar | NVarChar | NText | Xml)
    }

    pub fn is_binary(self) -> bool {
        matches!(self, Binary | VarBinary | Image | RowVersion)
    }

    pub fn has_length(self) -> bool {
        (Binary..=NVarChar).contains(&self)
    }

    pub fn is_legacy_lob(self) -> bool {
        matches!(self, Text | NText | Image)
    }

    pub fn is_comparable(self) -> bool {
        !self.is_legacy_lob() && self != Xml
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Type {
    pub kind: Kind,
    /// As declared: UTF-16 units for Unicode strings, else bytes.
    pub length: usize,
    pub precision: u8,
    pub scale: u8,
    pub collation: Collation,
}

impl From<Kind> for Type {
    fn from(kind: Kind) -> Self {
        let (.., precision, scale) = kind.facts();
        let length = if kind == RowVersion { 8 } else { MAX };
        Self { kind, length, precision, scale, collation: Collation::DEFAULT }
    }
}

impl Type {
    pub fn sized(kind: Kind, length: usize) -> Self {
        let limit = if kind.is_unicode() { 4000 } else { 8000 };
        Self { length: if length > limit { MAX } else { length.max(1) }, ..kind.into() }
    }

    pub fn decimal(precision: u8, scale: u8) -> Self {
        Self { precision, scale, ..Numeric.into() }
    }

    pub fn collate(self, collation: Collation) -> Self {
        if self.kind.is_string() { Self { collation, ..self } } else { self }
    }

    /// Parses `decimal(10, 2)`. A string without a length is 1 long in a declaration and 30 in a cast.
    pub fn parse(text: &str, default_length: usize) -> Result<Self> {
        let text = text.to_lowercase().replace(['[', ']', ')'], "");
        let (name, arguments) = text.split_once('(').unwrap_or((&text, ""));
        let number = |text: &str| match text.trim() {
            "max" => Ok(MAX),
            digits => digits.parse::<usize>().map_err(|_| Error::syntax(digits)),
        };
        let arguments = arguments.split_terminator(',').map(number).collect::<Result<Vec<_>>>()?;
        let kind = match name.trim() {
            "sysname" => return Ok(Self::sized(NVarChar, 128)),
            "integer" => Int,
            "dec" => Decimal,
            "double precision" => Float,
            "rowversion" => RowVersion,
            name @ ("hierarchyid" | "geography" | "geometry") => return Err(Error::not_modelled(name)),
            name => match KINDS.iter().find(|facts| facts.1 == name) {
                Some(facts) => facts.0,
                None => fail!(2715, "Cannot find data type {name}."),
            },
        };
        Ok(match (kind, arguments.as_slice()) {
            (_, []) if kind.has_length() => Self::sized(kind, default_length),
            (_, []) | (Float, [25..=53]) => kind.into(),
            (Float, [1..=24]) => Real.into(),
            (VarBinary | VarChar | NVarChar, [MAX]) => kind.into(),
            (_, &[length @ 1..=8000]) if kind.has_length() && Self::sized(kind, length).length != MAX => {
                Self::sized(kind, length)
            }
            (Decimal | Numeric, &[precision @ 1..=38]) => Self { kind, ..Self::decimal(precision as u8, 0) },
            (Decimal | Numeric, &[precision @ 1..=38, scale]) if scale <= precision => {
                Self { kind, ..Self::decimal(precision as u8, scale as u8) }
            }
            (_, &[scale @ 0..=7]) if kind.has_time_scale() => Self { scale: scale as u8, ..kind.into() },
            _ => fail!(131, "The size, precision or scale given to the type '{name}' is invalid."),
        })
    }

    pub fn is_max(self) -> bool {
        self.kind.has_length() && self.length == MAX || self.kind == Xml
    }

    /// Bytes of storage, as `sys.columns.max_length` gives them.
    pub fn max_length(self) -> i64 {
        let time = [3, 3, 3, 4, 4, 5, 5, 5][usize::from(self.scale.min(7))];
        match self.kind {
            _ if self.is_max() => -1,
            Binary | VarBinary | Char | VarChar => self.length as i64,
            NChar | NVarChar => self.length as i64 * 2,
            Bit | TinyInt => 1,
            SmallInt => 2,
            Date => 3,
            Null | Int | SmallMoney | Real | SmallDateTime => 4,
            BigInt | Money | Float | DateTime | RowVersion => 8,
            Guid | Image | Text | NText | Xml => 16,
            Decimal | Numeric => 5 + 4 * [9, 19, 28].iter().filter(|&&limit| self.precision > limit).count() as i64,
            Time => time,
            DateTime2 => time + 3,
            DateTimeOffset => time + 5,
            Variant => 8016,
        }
    }

    /// As `sys.columns.precision` gives it: for times, the length of their text.
    pub fn catalog_precision(self) -> u8 {
        let fraction = if self.scale > 0 { self.scale + 1 } else { 0 };
        match self.kind {
            Time => 8 + fraction,
            DateTime2 => 19 + fraction,
            DateTimeOffset => 26 + fraction,
            _ => self.precision,
        }
    }

    /// The type that holds the values of both.
    pub fn common(self, other: Self) -> Self {
        let (low, high) = if self.kind <= other.kind { (self, other) } else { (other, self) };
        match high.kind {
            _ if low.kind == Null => high,
            kind if kind.has_length() => {
                let kind = if kind == NChar && low.kind == VarChar { NVarChar } else { kind };
                Self::sized(kind, low.length.max(high.length)).collate(high.collation)
            }
            Decimal | Numeric if low.kind.is_number() => {
                let whole = (low.precision - low.scale).max(high.precision - high.scale);
                let scale = low.scale.max(high.scale).min(38 - whole);
                Self { precision: whole + scale, scale, ..high }
            }
            kind if kind.has_time_scale() && low.kind.is_temporal() => {
                Self { scale: low.scale.max(high.scale), ..high }
            }
            _ => high,
        }
    }

    /// The SQLite clause that orders values of this type, if its own order will not do.
    pub fn ordering(self) -> String {
        match self.kind {
            kind if kind.is_string() => format!(" COLLATE {}", self.collation.sensitivity()),
            kind if kind.is_decimal() => " COLLATE number".into(),
            DateTimeOffset => " COLLATE instant".into(),
            _ => String::new(),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.name())
    }
}

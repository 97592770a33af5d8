//! Maps SQL Server's types to logical types and back.
//!
//! Invariant: a native type name is in lower case, with all of its sizes written out.

use nightload_core::model::{CaseSensitivity, Column, Equality, TextComparison, Type, WindowsCollation};

/// The value of `Column::engine` for a column of this database.
pub const ENGINE: &str = "SQL Server";

/// Days from SQL Server's two epochs to ours.
pub const DAYS_FROM_YEAR_1: i64 = 730_119;
pub const DAYS_FROM_1900: i64 = 36_524;

/// Compares code unit by code unit, though like every collation it pads with spaces first.
pub const EXACT_COLLATION: &str = "Latin1_General_100_BIN2";
pub const CASELESS_COLLATION: &str = "Latin1_General_100_CI_AS";

const MAX_PRECISION: i32 = 38;
/// The longest value that is not `(max)`, and the longest index key of SQL Server 2012.
const MAX_INLINE_BYTES: u32 = 8000;
const MAX_KEY_BYTES: u32 = 900;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NativeType {
    Bit,
    /// With its width in bytes, here and in the next two.
    Int(u8),
    Float(u8),
    Money(u8),
    Decimal(u8, u8),
    Date,
    Time(u8),
    SmallDateTime,
    DateTime,
    DateTime2(u8),
    DateTimeOffset(u8),
    Uuid,
    /// `wide` is UTF-16, and otherwise the collation's code page.
    Text {
        wide: bool,
        size: Size,
    },
    Bytes(Size),
    RowVersion,
    Xml,
    Variant,
    /// Carried as the bytes that the server stores, since the text forms drop digits and spatial references.
    Clr,
    /// A type that 2012 lacks, such as `json`, carried as text.
    Newer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Size {
    Fixed(u32),
    UpTo(u32),
    Max,
    /// `text`, `ntext` and `image`.
    Legacy,
}

impl Size {
    pub fn get_max_length(self) -> Option<u32> {
        match self {
            Self::Fixed(length) | Self::UpTo(length) => Some(length),
            Self::Max | Self::Legacy => None,
        }
    }
}

impl NativeType {
    /// The type that `column` has, or would be given, in this database.
    pub fn from_column(column: &Column) -> Self {
        if column.engine == ENGINE {
            Self::parse(&column.native)
        } else {
            Self::parse(&find_closest_type(column.ty, false))
        }
    }

    /// Reads a type in lower case, with all its sizes written out.
    pub fn parse(native: &str) -> Self {
        let (name, sizes) = native.trim_end_matches(')').split_once('(').unwrap_or((native, ""));
        let size = |index| sizes.split(',').nth(index).and_then(|size: &str| size.trim().parse::<u32>().ok());
        let digits = |index| size(index).unwrap_or(0) as u8;
        let fixed = Size::Fixed(size(0).unwrap_or(1));
        let varying = size(0).map_or(Size::Max, Size::UpTo);
        let wide = name.starts_with('n');
        match name {
            "bit" => Self::Bit,
            "tinyint" => Self::Int(1),
            "smallint" => Self::Int(2),
            "int" => Self::Int(4),
            "bigint" => Self::Int(8),
            "real" => Self::Float(4),
            "float" => Self::Float(8),
            "smallmoney" => Self::Money(4),
            "money" => Self::Money(8),
            "decimal" | "numeric" => Self::Decimal(digits(0), digits(1)),
            "date" => Self::Date,
            "time" => Self::Time(digits(0)),
            "smalldatetime" => Self::SmallDateTime,
            "datetime" => Self::DateTime,
            "datetime2" => Self::DateTime2(digits(0)),
            "datetimeoffset" => Self::DateTimeOffset(digits(0)),
            "uniqueidentifier" => Self::Uuid,
            "char" | "nchar" => Self::Text { wide, size: fixed },
            "varchar" | "nvarchar" => Self::Text { wide, size: varying },
            "text" | "ntext" => Self::Text { wide, size: Size::Legacy },
            "binary" => Self::Bytes(fixed),
            "varbinary" => Self::Bytes(varying),
            "image" => Self::Bytes(Size::Legacy),
            "rowversion" => Self::RowVersion,
            "xml" => Self::Xml,
            "sql_variant" => Self::Variant,
            "hierarchyid" | "geometry" | "geography" => Self::Clr,
            _ => Self::Newer,
        }
    }

    pub fn to_logical_type(self) -> Type {
        match self {
            Self::Bit => Type::Bool,
            Self::Int(..=2) => Type::Int16,
            Self::Int(4) => Type::Int32,
            Self::Int(_) => Type::Int64,
            Self::Float(4) => Type::Float32,
            Self::Float(_) => Type::Float64,
            Self::Money(4) => Type::Decimal(Some((10, 4))),
            Self::Money(_) => Type::Decimal(Some((19, 4))),
            Self::Decimal(precision, scale) => Type::Decimal(Some((precision.into(), scale.into()))),
            Self::Date => Type::Date,
            Self::Time(digits) => Type::Time(digits),
            Self::SmallDateTime => Type::Timestamp(0),
            Self::DateTime => Type::Timestamp(3),
            Self::DateTime2(digits) => Type::Timestamp(digits),
            Self::DateTimeOffset(digits) => Type::Instant(digits),
            Self::Uuid => Type::Uuid,
            Self::Text { size, .. } => Type::Text(size.get_max_length()),
            Self::Bytes(size) => Type::Bytes(size.get_max_length()),
            Self::RowVersion => Type::Bytes(Some(8)),
            Self::Clr => Type::Bytes(None),
            Self::Xml | Self::Variant | Self::Newer => Type::Other,
        }
    }

    /// Whether values may be stored apart from their row.
    pub fn is_large(self) -> bool {
        match self {
            Self::Text { size, .. } | Self::Bytes(size) => size.get_max_length().is_none(),
            _ => matches!(self, Self::Xml | Self::Clr | Self::Newer),
        }
    }

    pub fn is_legacy(self) -> bool {
        matches!(self, Self::Text { size: Size::Legacy, .. } | Self::Bytes(Size::Legacy))
    }

    /// The type to copy values into, where this one cannot be written or compared.
    pub fn get_substitute(self) -> Option<&'static str> {
        match self {
            Self::Text { wide: false, size: Size::Legacy } => Some("varchar(max)"),
            Self::Text { size: Size::Legacy, .. } | Self::Newer => Some("nvarchar(max)"),
            Self::Bytes(Size::Legacy) => Some("varbinary(max)"),
            Self::RowVersion => Some("binary(8)"),
            _ => None,
        }
    }
}

/// A column of this database, given its type and collation.
pub fn build_column(name: &str, native: String, collation: Option<&str>) -> Column {
    let ty = NativeType::parse(&native).to_logical_type();
    let collation = collation.filter(|_| matches!(ty, Type::Text(_)));
    let text_comparison = collation.map_or_else(TextComparison::default, |collation| {
        let ignores_case = collation.split('_').any(|part| part.eq_ignore_ascii_case("ci"));
        TextComparison {
            case: if ignores_case { CaseSensitivity::Ignore } else { CaseSensitivity::Exact },
            trailing_spaces: true,
        }
    });
    let is_unicode = matches!(NativeType::parse(&native), NativeType::Text { wide: true, .. });
    let equality = match collation.and_then(|collation| WindowsCollation::parse(collation, is_unicode)) {
        Some(collation) => Equality::Windows(collation),
        None if native.starts_with("varbinary") => Equality::PaddedBytes,
        None => Equality::Plain,
    };
    let collation = collation.map(str::to_owned);
    Column { engine: ENGINE, native, collation, text_comparison, equality, ..Column::new(name, ty) }
}

/// The name of the type that holds every value of `ty`. Where there is none, values are checked as they are loaded.
pub fn find_closest_type(ty: Type, indexed: bool) -> String {
    match ty {
        Type::Bool => "bit".into(),
        Type::Int16 => "smallint".into(),
        Type::Int32 => "int".into(),
        Type::Int64 => "bigint".into(),
        Type::Float32 => "real".into(),
        Type::Float64 => "float".into(),
        Type::Decimal(None) => format!("decimal({MAX_PRECISION},10)"),
        Type::Decimal(Some((precision, scale))) => {
            let (integer_digits, fraction) =
                ((i32::from(precision) - i32::from(scale)).max(0), i32::from(scale).max(0));
            match integer_digits + fraction {
                precision @ ..=MAX_PRECISION => format!("decimal({precision},{fraction})"),
                _ => find_closest_type(Type::TEXT, indexed),
            }
        }
        // A character may take two UTF-16 units.
        Type::Text(Some(length)) if indexed => {
            let units = length.saturating_mul(2).min(length.max(MAX_KEY_BYTES / 2));
            format!("nvarchar({})", units.clamp(1, MAX_INLINE_BYTES / 2))
        }
        Type::Text(Some(length)) if length <= MAX_INLINE_BYTES / 4 => format!("nvarchar({})", length.max(1) * 2),
        Type::Text(_) | Type::Other if indexed => format!("nvarchar({})", MAX_KEY_BYTES / 2),
        Type::Text(_) | Type::Other => "nvarchar(max)".into(),
        Type::Bytes(Some(length @ 1..=MAX_INLINE_BYTES)) => format!("varbinary({length})"),
        Type::Bytes(_) if indexed => format!("varbinary({MAX_KEY_BYTES})"),
        Type::Bytes(_) => "varbinary(max)".into(),
        Type::Date => "date".into(),
        Type::Time(digits) => format!("time({digits})"),
        Type::Timestamp(digits) => format!("datetime2({digits})"),
        Type::Instant(digits) => format!("datetimeoffset({digits})"),
        Type::Uuid => "uniqueidentifier".into(),
    }
}

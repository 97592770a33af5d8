//! Positions, values, schemas and changes. No I/O.

mod capture;
mod change;
mod conversion;
pub mod decimal;
mod diagnostic;
mod equality;
mod mask;
pub mod name;
mod normalized;
mod owned_value;
mod row_converter;
mod rows;
mod schema;
mod stable;
pub mod time;
mod types;
mod value;
mod wire_format;

pub use capture::CaptureMethod;
pub use change::{Change, Position, RowCounts, Watermark};
pub use conversion::Conversion;
pub use diagnostic::{Diagnostic, Severity};
pub use equality::{CaseMapping, Equality, IcuCollation, WindowsCollation};
pub use mask::{ColumnMask, MaskKind};
pub use name::TableName;
pub use normalized::{Irregularity, KeyGuard, NormalForm, Normalization, Normalizer, is_blank_padded};
pub use owned_value::OwnedValue;
pub use row_converter::{RowConverter, describe_key};
pub use rows::{Cell, Cells, Row, RowWriter, Rows};
pub use schema::{CaseSensitivity, Column, ForeignKey, Index, InitialValue, SystemVersioning, Table, TextComparison};
pub use stable::{StableEncode, encode_record};
pub use time::DateTimeValue;
pub use types::Type;
pub use value::{ConversionError, FLOAT_DIGITS, Value};
pub use wire_format::WireFormat;

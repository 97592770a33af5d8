//! Parses the event that describes a table as it was when its rows were logged.
//!
//! Invariant: names, signedness, character sets and labels come from the event, never from today's catalog.

use super::cursor::Cursor;
use crate::mysql::client::Flavor;

/// How a value is laid out in a row image.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Encoding {
    Integer {
        byte_count: usize,
    },
    Year,
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Bit {
        bit_count: usize,
    },
    Date,
    /// Each with its number of fractional digits.
    Time(u8),
    DateTime(u8),
    Timestamp(u8),
    Enum {
        byte_count: usize,
    },
    Set {
        byte_count: usize,
    },
    /// `char` or `binary`, without its padding.
    Padded {
        max_bytes: usize,
    },
    /// `varchar`, `varbinary`, `text` or `blob`.
    String {
        prefix_bytes: usize,
    },
    Geometry {
        prefix_bytes: usize,
    },
    Json {
        prefix_bytes: usize,
    },
    /// MariaDB's `COMPRESSED`.
    Compressed {
        prefix_bytes: usize,
    },
}

#[derive(Debug, Clone)]
pub struct LoggedColumn {
    /// Empty unless `binlog_row_metadata` was `FULL`.
    pub name: String,
    pub encoding: Encoding,
    pub is_unsigned: bool,
    pub collation_id: Option<u64>,
    /// Those of an `enum` or a `set`, in the column's character set.
    pub labels: Vec<Vec<u8>>,
}

pub struct TableMap<'a> {
    pub table_id: u64,
    pub schema: &'a [u8],
    pub table: &'a [u8],
    columns: Cursor<'a>,
}

impl<'a> TableMap<'a> {
    pub fn parse(body: &'a [u8]) -> Option<Self> {
        let mut cursor = Cursor(body);
        let table_id = cursor.read_number(6)?;
        let _flags = cursor.read_bytes(2)?;
        let mut read_name = || cursor.read_prefixed_bytes(1).filter(|_| cursor.read_byte() == Some(0));
        let (schema, table) = (read_name()?, read_name()?);
        Some(Self { table_id, schema, table, columns: cursor })
    }

    /// `None` if the event is malformed, or has a type whose size is unknown.
    pub fn parse_columns(&self, flavor: Flavor) -> Option<Vec<LoggedColumn>> {
        let mut cursor = self.columns;
        let type_codes = cursor.read_packed_bytes()?;
        let mut parameters = Cursor(cursor.read_packed_bytes()?);
        let mut columns = Vec::new();
        for type_code in type_codes {
            let encoding = parse_encoding(*type_code, &mut parameters)?;
            let (name, labels) = Default::default();
            columns.push(LoggedColumn { name, encoding, is_unsigned: false, collation_id: None, labels });
        }
        let _nullability = cursor.read_bytes(columns.len().div_ceil(8))?;
        while !cursor.is_empty() {
            let field_type = cursor.read_byte()?;
            apply_metadata(field_type, Cursor(cursor.read_packed_bytes()?), &mut columns, flavor)?;
        }
        Some(columns)
    }
}

/// The codes are those of `enum_field_types`. The temporal formats from before MySQL 5.6 are not read.
fn parse_encoding(type_code: u8, parameters: &mut Cursor<'_>) -> Option<Encoding> {
    let get_prefix_bytes = |max_bytes: u64| if max_bytes > 255 { 2 } else { 1 };
    let mut read_limited = |limit: u8| parameters.read_byte().filter(|number| *number <= limit);
    Some(match type_code {
        1 | 2 => Encoding::Integer { byte_count: type_code.into() },
        9 => Encoding::Integer { byte_count: 3 },
        3 => Encoding::Integer { byte_count: 4 },
        8 => Encoding::Integer { byte_count: 8 },
        13 => Encoding::Year,
        4 => read_limited(4).map(|_| Encoding::Float)?,
        5 => read_limited(8).map(|_| Encoding::Double)?,
        246 => {
            let precision = read_limited(65).filter(|precision| *precision > 0)?;
            Encoding::Decimal { precision, scale: read_limited(precision)? }
        }
        16 => Encoding::Bit { bit_count: usize::from(read_limited(7)?) + 8 * usize::from(read_limited(8)?) },
        10 | 14 => Encoding::Date,
        17 => Encoding::Timestamp(read_limited(6)?),
        18 => Encoding::DateTime(read_limited(6)?),
        19 => Encoding::Time(read_limited(6)?),
        // A vector is stored as a blob.
        242 | 252 => Encoding::String { prefix_bytes: read_limited(4)?.into() },
        245 => Encoding::Json { prefix_bytes: read_limited(4)?.into() },
        255 => Encoding::Geometry { prefix_bytes: read_limited(4)?.into() },
        140 => Encoding::Compressed { prefix_bytes: read_limited(4)?.into() },
        141 => Encoding::Compressed { prefix_bytes: get_prefix_bytes(parameters.read_number(2)?) },
        15 => Encoding::String { prefix_bytes: get_prefix_bytes(parameters.read_number(2)?) },
        254 => match (parameters.read_byte()?, usize::from(parameters.read_byte()?)) {
            (247, byte_count @ ..=2) => Encoding::Enum { byte_count },
            (248, byte_count @ ..=8) => Encoding::Set { byte_count },
            // Two inverted bits of the real type hold the high bits of the length.
            (real_type, low_bits) if real_type | 0x30 == 254 => {
                Encoding::Padded { max_bytes: usize::from(!real_type & 0x30) << 4 | low_bits }
            }
            _ => return None,
        },
        _ => return None,
    })
}

/// Applies one field of the optional metadata. Each lists only the columns of the types that it concerns.
fn apply_metadata(field_type: u8, mut field: Cursor<'_>, columns: &mut [LoggedColumn], flavor: Flavor) -> Option<()> {
    use Encoding::*;
    let is_listed = |column: &&mut LoggedColumn| match (field_type, column.encoding) {
        (1, Integer { .. } | Year | Float | Double | Decimal { .. }) => true,
        (2 | 3, Padded { .. } | String { .. } | Compressed { .. }) => true,
        (2 | 3, Geometry { .. }) => flavor == Flavor::Mariadb,
        (4, _) | (5 | 10 | 11, Set { .. }) | (6 | 10 | 11, Enum { .. }) => true,
        _ => false,
    };
    let mut listed: Vec<_> = columns.iter_mut().filter(is_listed).collect();
    match field_type {
        1 => {
            for (index, column) in listed.into_iter().enumerate() {
                column.is_unsigned = field.0.get(index / 8)? & 0x80 >> (index % 8) != 0;
            }
            return Some(());
        }
        // A default collation, and then the exceptions.
        2 | 10 => {
            let default_id = field.read_packed_number()?;
            listed.iter_mut().for_each(|column| column.collation_id = Some(default_id));
            while !field.is_empty() {
                let index = usize::try_from(field.read_packed_number()?).ok()?;
                listed.get_mut(index)?.collation_id = Some(field.read_packed_number()?);
            }
        }
        3 | 11 => {
            for column in listed {
                column.collation_id = Some(field.read_packed_number()?);
            }
        }
        4 => {
            for column in listed {
                column.name = str::from_utf8(field.read_packed_bytes()?).ok()?.to_owned();
            }
        }
        5 | 6 => {
            for column in listed {
                for _ in 0..field.read_packed_number()? {
                    column.labels.push(field.read_packed_bytes()?.to_vec());
                }
            }
        }
        _ => return Some(()),
    }
    field.is_empty().then_some(())
}

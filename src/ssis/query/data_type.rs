//! SSIS data types, and their T-SQL equivalents.

use crate::ssis::xml::{Element, ElementExt};

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum TypeFamily {
    Text,
    Integer,
    Decimal,
    Float,
    Boolean,
    Time,
    #[default]
    Other,
}

#[derive(Debug, Default, Clone)]
pub struct DataType {
    pub family: TypeFamily,
    /// Empty if T-SQL has no equivalent.
    pub sql: String,
}

impl DataType {
    /// Reads the attributes of an output column, or the cached ones of an input column.
    pub fn read(column: Element<'_>) -> Self {
        let get_attribute = |name, cached_name| match column.get_attribute(name) {
            "" => column.get_attribute(cached_name),
            value => value,
        };
        let get_number = |name, cached_name| get_attribute(name, cached_name).parse().unwrap_or(0);
        let size = get_number("length", "cachedLength").max(get_number("precision", "cachedPrecision"));
        Self::new(get_attribute("dataType", "cachedDataType"), size, get_number("scale", "cachedScale"))
    }

    /// `name` is that of a cast without `DT_`, and `arguments` are the numbers after it.
    pub fn from_cast(name: &str, arguments: &[u32]) -> Self {
        let get_argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
        let scale_index = usize::from(name.eq_ignore_ascii_case("numeric"));
        Self::new(name, get_argument(0), get_argument(scale_index))
    }

    /// `size` is a length or a precision.
    fn new(name: &str, size: u32, scale: u32) -> Self {
        use TypeFamily::{Boolean, Decimal, Float, Integer, Other, Text, Time};
        let (family, sql) = match name.to_lowercase().as_str() {
            "str" => (Text, format!("varchar({size})")),
            "wstr" => (Text, format!("nvarchar({size})")),
            "text" => (Text, "varchar(max)".to_owned()),
            "ntext" => (Text, "nvarchar(max)".to_owned()),
            "i1" | "i2" | "i4" | "ui1" | "ui2" => (Integer, "int".to_owned()),
            "i8" | "ui4" | "ui8" => (Integer, "bigint".to_owned()),
            "numeric" => (Decimal, format!("decimal({size}, {scale})")),
            "decimal" => (Decimal, format!("decimal(29, {scale})")),
            "cy" => (Decimal, "money".to_owned()),
            "r4" => (Float, "real".to_owned()),
            "r8" => (Float, "float".to_owned()),
            "bool" => (Boolean, "bit".to_owned()),
            "dbdate" => (Time, "date".to_owned()),
            "date" | "dbtimestamp" => (Time, "datetime".to_owned()),
            "dbtimestamp2" => (Time, format!("datetime2({scale})")),
            "dbtimestampoffset" => (Time, format!("datetimeoffset({scale})")),
            "dbtime" | "dbtime2" => (Time, format!("time({scale})")),
            "guid" => (Other, "uniqueidentifier".to_owned()),
            _ => (Other, String::new()),
        };
        Self { family, sql }
    }
}

//! The text from which stored names and fingerprints are hashed.
//!
//! Invariant: the encoding of a value never changes, because a warehouse holds hashes of it. Renaming a Rust type or
//! field must leave every literal here as it is.

use super::{CaseSensitivity, Column, InitialValue, TextComparison, Type};

/// A value with a fixed text encoding, that of format version 1.
pub trait StableEncode {
    fn encode_stable(&self) -> String;
}

/// Encodes a record as `name { field: value, .. }`.
pub fn encode_record(name: &str, fields: &[(&str, &dyn StableEncode)]) -> String {
    let fields: Vec<_> = fields.iter().map(|(field, value)| format!("{field}: {}", value.encode_stable())).collect();
    format!("{name} {{ {} }}", fields.join(", "))
}

macro_rules! encode_as_displayed {
    ($($scalar:ty),+) => {$(
        impl StableEncode for $scalar {
            fn encode_stable(&self) -> String {
                self.to_string()
            }
        }
    )+};
}

encode_as_displayed!(bool, u8, i16, u16, u32, i64);

impl StableEncode for str {
    fn encode_stable(&self) -> String {
        let mut text = String::from('"');
        for character in self.chars() {
            match character {
                '\'' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        text + "\""
    }
}

impl StableEncode for String {
    fn encode_stable(&self) -> String {
        self.as_str().encode_stable()
    }
}

impl<T: StableEncode + ?Sized> StableEncode for &T {
    fn encode_stable(&self) -> String {
        T::encode_stable(self)
    }
}

impl<T: StableEncode> StableEncode for Option<T> {
    fn encode_stable(&self) -> String {
        match self {
            Some(value) => format!("Some({})", value.encode_stable()),
            None => "None".to_owned(),
        }
    }
}

impl<T: StableEncode> StableEncode for Vec<T> {
    fn encode_stable(&self) -> String {
        let items: Vec<_> = self.iter().map(T::encode_stable).collect();
        format!("[{}]", items.join(", "))
    }
}

impl<A: StableEncode, B: StableEncode> StableEncode for (A, B) {
    fn encode_stable(&self) -> String {
        format!("({}, {})", self.0.encode_stable(), self.1.encode_stable())
    }
}

impl StableEncode for Type {
    fn encode_stable(&self) -> String {
        let with_parameter =
            |name: &str, parameter: &dyn StableEncode| format!("{name}({})", parameter.encode_stable());
        match self {
            Self::Bool => "Bool".to_owned(),
            Self::Int16 => "Int16".to_owned(),
            Self::Int32 => "Int32".to_owned(),
            Self::Int64 => "Int64".to_owned(),
            Self::Float32 => "Float32".to_owned(),
            Self::Float64 => "Float64".to_owned(),
            Self::Decimal(limits) => with_parameter("Decimal", limits),
            Self::Text(length) => with_parameter("Text", length),
            Self::Bytes(length) => with_parameter("Bytes", length),
            Self::Date => "Date".to_owned(),
            Self::Time(digits) => with_parameter("Time", digits),
            Self::Timestamp(digits) => with_parameter("Timestamp", digits),
            Self::Instant(digits) => with_parameter("Instant", digits),
            Self::Uuid => "Uuid".to_owned(),
            Self::Other => "Other".to_owned(),
        }
    }
}

impl StableEncode for CaseSensitivity {
    fn encode_stable(&self) -> String {
        match self {
            Self::Exact => "Exact".to_owned(),
            Self::IgnoreAscii => "IgnoreAscii".to_owned(),
            Self::Ignore => "Ignore".to_owned(),
        }
    }
}

impl StableEncode for TextComparison {
    fn encode_stable(&self) -> String {
        encode_record("Fold", &[("case", &self.case), ("trailing_spaces", &self.trailing_spaces)])
    }
}

impl StableEncode for InitialValue {
    fn encode_stable(&self) -> String {
        match self {
            Self::Unknown => "Unknown".to_owned(),
            Self::Null => "Null".to_owned(),
            Self::Cell(bytes) => format!("Cell({})", bytes.encode_stable()),
        }
    }
}

impl StableEncode for Column {
    fn encode_stable(&self) -> String {
        let mask = self.mask.as_ref().map(|mask| mask.describe()).unwrap_or_default();
        let record = encode_record(
            "Column",
            &[
                ("name", &self.name),
                ("ty", &self.ty),
                ("engine", &self.engine),
                ("native", &self.native),
                ("collation", &self.collation),
                ("loose", &self.is_dynamically_typed),
                ("nullable", &self.nullable),
                ("fold", &self.text_comparison),
                ("identity", &self.identity),
                ("computed", &self.computed),
                ("default", &self.default),
                ("initial", &self.initial_value),
                ("id", &self.id),
            ],
        );
        record + &mask
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_has_the_encoding_of_format_1() {
        let column = Column {
            engine: "PostgreSQL",
            native: "numeric(10,-2)".to_owned(),
            default: Some("'a\"\\\n\u{301}ö'".to_owned()),
            initial_value: InitialValue::Cell(vec![0, 255]),
            id: 3,
            ..Column::new("price", Type::Decimal(Some((10, -2))))
        };
        let expected = concat!(
            r#"Column { name: "price", ty: Decimal(Some((10, -2))), engine: "PostgreSQL", native: "numeric(10,-2)", "#,
            r#"collation: None, loose: false, nullable: true, fold: Fold { case: Exact, trailing_spaces: false }, "#,
            r#"identity: false, computed: false, default: Some("'a\"\\\n\u{301}ö'"), initial: Cell([0, 255]), id: 3 }"#,
        );
        assert_eq!(column.encode_stable(), expected);
    }
}

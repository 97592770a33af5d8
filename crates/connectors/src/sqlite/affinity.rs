//! Type affinity: the conversion that a column's declared type applies to each value that is stored in it.
//!
//! Invariant: this follows <https://sqlite.org/datatype3.html#determination_of_column_affinity>.

use nightload_core::model::Value;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Affinity {
    /// SQLite's INTEGER and NUMERIC affinities, which store values alike.
    Numeric,
    Real,
    Text,
    /// No value is converted.
    Blob,
}

impl Affinity {
    pub fn from_type_name(type_name: &str) -> Self {
        let type_name = type_name.to_uppercase();
        let contains_any = |words: &[&str]| words.iter().any(|word| type_name.contains(word));
        match () {
            () if contains_any(&["INT"]) => Self::Numeric,
            () if contains_any(&["CHAR", "CLOB", "TEXT"]) => Self::Text,
            () if type_name.is_empty() || contains_any(&["BLOB"]) => Self::Blob,
            () if contains_any(&["REAL", "FLOA", "DOUB"]) => Self::Real,
            () => Self::Numeric,
        }
    }

    /// Whether `value` becomes a number that is written differently, as `'007'` becomes 7.
    pub fn converts_irreversibly(self, value: Value<'_>) -> bool {
        match (self, value) {
            (Self::Numeric, Value::Text(text)) if let Ok(integer) = text.trim_ascii().parse::<i64>() => {
                integer.to_string() != text
            }
            (Self::Numeric | Self::Real, Value::Text(text)) => {
                text.trim_ascii().parse::<f64>().is_ok_and(|number| number.is_finite() && number.to_string() != text)
            }
            (Self::Real, Value::Int(integer)) => integer as f64 as i128 != i128::from(integer),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_conversion_that_changes_the_spelling_is_irreversible() {
        for (type_name, value, expected) in [
            ("INTEGER", Value::Text("4"), false),
            ("INTEGER", Value::Text("four"), false),
            ("INTEGER", Value::Text("007"), true),
            ("DECIMAL(9,2)", Value::Text("1.50"), true),
            ("FLOATING POINT", Value::Text("9007199254740993"), false),
            ("DOUBLE", Value::Text("9007199254740993"), true),
            ("REAL", Value::Int(9_007_199_254_740_993), true),
            ("VARCHAR(9)", Value::Text("007"), false),
            ("", Value::Text("007"), false),
        ] {
            assert_eq!(
                Affinity::from_type_name(type_name).converts_irreversibly(value),
                expected,
                "{type_name} {value}"
            );
        }
    }
}

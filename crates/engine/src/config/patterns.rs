//! Dotted names in which `*` stands for any text.
//!
//! Invariant: a pattern ignores letter case, and one with fewer parts than a name matches the name's last parts.

use lazy_regex::{Regex, regex};
use nightload_core::model::{TableName, name};
use nightload_core::{Error, Result};

use super::sources::split_source_prefix;

pub const WILDCARD: char = '*';

#[derive(Debug, Clone)]
pub struct NamePattern {
    /// `None` matches every source.
    source_name: Option<String>,
    parts: Vec<Regex>,
}

impl NamePattern {
    /// `form` is the longest form that `text` may have, such as `schema.table`.
    pub fn parse(text: &str, form: &str) -> Result<Self> {
        let (source_name, name_text) = split_source_prefix(text);
        let parts = name::split_qualified_name(name_text);
        if parts.len() > form.split('.').count() || parts.iter().any(String::is_empty) {
            return Err(Error::setup(
                format!("`{text}` is not a name or a pattern"),
                format!("write `{form}` or its last parts, and put double quotes around a part that contains a dot"),
            ));
        }
        Ok(Self { source_name, ..Self::from_parts(&parts)? })
    }

    pub fn from_parts(parts: &[String]) -> Result<Self> {
        let compile_part = |part: &String| {
            let literals: Vec<_> = part.to_lowercase().split(WILDCARD).map(regex::escape).collect();
            Regex::new(&format!("(?s)^{}$", literals.join(".*")))
                .map_err(|error| Error::setup(format!("the pattern cannot be compiled: {error}"), "shorten it"))
        };
        Ok(Self { source_name: None, parts: parts.iter().map(compile_part).collect::<Result<_>>()? })
    }

    /// The only source of a package, which has the empty name, matches any prefix.
    pub fn matches_source(&self, source_name: &str) -> bool {
        source_name.is_empty() || self.source_name.as_ref().is_none_or(|name| name == source_name)
    }

    pub fn matches_table(&self, table: &TableName) -> bool {
        self.matches_source(&table.source_name)
            && self.matches_parts(&[table.schema.as_deref().unwrap_or_default(), &table.name])
    }

    pub fn matches_column(&self, table: &TableName, column_name: &str) -> bool {
        self.matches_source(&table.source_name)
            && self.matches_parts(&[table.schema.as_deref().unwrap_or_default(), &table.name, column_name])
    }

    fn matches_parts(&self, parts: &[&str]) -> bool {
        self.parts.iter().rev().zip(parts.iter().rev()).all(|(pattern, part)| pattern.is_match(&part.to_lowercase()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_asterisk_is_special() {
        let table = TableName::new("Sales", "Tmp_Ö (1)");
        for (text, expected) in [
            ("sales.*", true),
            (" *.tmp_ö (1) ", true),
            ("[sales].\"tmp_*\"", true),
            ("tmp*)", true),
            ("sales.tmp_", false),
            ("sales.tmp_? (1)", false),
            ("sal.*", false),
        ] {
            assert_eq!(NamePattern::parse(text, "schema.table").unwrap().matches_table(&table), expected, "{text}");
        }
        assert!(["a.b.*", "sales.", ""].iter().all(|text| NamePattern::parse(text, "schema.table").is_err()));
    }
}

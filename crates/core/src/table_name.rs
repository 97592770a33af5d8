//! The name of a table. Errors carry one, so this module comes before every other.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    /// The source that has the table, in a package with several. Otherwise empty, as it is for every connector.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub source_name: String,
    /// `None` for a temporary table, which only its own warehouse connection sees.
    pub schema: Option<String>,
    pub name: String,
}

impl TableName {
    pub fn new(schema: impl Into<String>, name: impl Into<String>) -> Self {
        Self { source_name: String::new(), schema: Some(schema.into()), name: name.into() }
    }

    pub fn new_temporary(name: impl Into<String>) -> Self {
        Self { source_name: String::new(), schema: None, name: name.into() }
    }

    /// Another table in the same schema.
    pub fn with_name(&self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self.clone() }
    }

    pub fn with_source_name(&self, source_name: &str) -> Self {
        Self { source_name: source_name.to_owned(), ..self.clone() }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.source_name.is_empty() {
            write!(f, "{}:", self.source_name)?;
        }
        self.schema.as_ref().map_or(Ok(()), |schema| write!(f, "{}.", format_identifier(schema)))?;
        f.write_str(&format_identifier(&self.name))
    }
}

/// Spells one part of a name so that `split_qualified_name` reads it back.
pub fn format_identifier(part: &str) -> String {
    let plain = !part.contains('.') && !part.starts_with(['"', '[', '`']) && part.trim() == part;
    if plain { part.to_owned() } else { double_quote(part) }
}

pub fn double_quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

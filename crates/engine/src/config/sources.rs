//! `[source]` and `[sources.NAME]`, and the prefix with which a table names its source.
//!
//! Invariant: the only source of a package has the empty name, whether or not the file gives it one. So its tables'
//! names have no `source_name`, and nothing that is stored depends on which of the two sections it is.

use std::collections::BTreeMap;

use lazy_regex::{regex_captures, regex_is_match};
use nightload_core::model::{TableName, name};
use nightload_core::{Error, Result};

use super::{Package, SourceSection};

/// Each is read on a thread of its own.
const MAX_SOURCE_COUNT: usize = 32;

/// Splits `crm:accounts`, or the `"crm:".accounts` that stands for `source('crm', 'accounts')` in a parsed query.
/// The prefix is returned in lower case.
pub fn split_source_prefix(text: &str) -> (Option<String>, &str) {
    match regex_captures!(r#"(?s)^\s*(?:(\w+)\s*:|"([^"]*):"\.)(.*)$"#, text) {
        Some((_, prefix, quoted_prefix, rest)) => (Some(format!("{prefix}{quoted_prefix}").to_lowercase()), rest),
        None => (None, text),
    }
}

/// Returns the source that `text` names among `declared_names`, and the rest of `text`.
pub fn resolve_source_prefix<'t>(declared_names: &[String], text: &'t str) -> Result<(String, &'t str)> {
    match (declared_names, split_source_prefix(text)) {
        // Under `[source]` a colon is part of the table's name.
        ([], _) | ([_], (None, _)) => Ok((String::new(), text)),
        (_, (Some(prefix), rest)) => Ok((resolve_source_name(declared_names, &prefix)?, rest)),
        ([first_name, ..], (None, _)) => Err(Error::setup(
            format!("`{text}` does not name its source, and the package has several"),
            format!("write \"{first_name}:{text}\", or in a query source('{first_name}', '{text}')"),
        )),
    }
}

fn resolve_source_name(declared_names: &[String], text: &str) -> Result<String> {
    let index = name::require_name("source", text.trim(), declared_names.iter().map(String::as_str))?;
    Ok(if declared_names.len() == 1 { String::new() } else { declared_names[index].clone() })
}

/// Parses the names of source tables.
pub struct SourceNameParser {
    declared_names: Vec<String>,
    /// By the source's name.
    default_schemas: BTreeMap<String, String>,
}

impl SourceNameParser {
    pub fn new(package: &Package, default_schemas: BTreeMap<String, String>) -> Self {
        Self { declared_names: package.list_declared_sources(), default_schemas }
    }

    pub fn parse_table(&self, text: &str) -> Result<TableName> {
        let (source_name, table_text) = resolve_source_prefix(&self.declared_names, text)?;
        let default_schema = self.default_schemas.get(&source_name).map_or("", String::as_str);
        Ok(TableName { source_name, ..TableName::parse(table_text, default_schema)? })
    }
}

impl Package {
    /// Each source with its name, in the order of the file.
    pub fn list_sources(&self) -> impl Iterator<Item = (&str, &SourceSection)> {
        let named_sources = self.sources.iter().map(|(name, section)| match self.has_several_sources() {
            true => (name.as_str(), section),
            false => ("", section),
        });
        self.source.iter().map(|section| ("", section)).chain(named_sources)
    }

    /// The names under `[sources]`, even if there is only one.
    pub fn list_declared_sources(&self) -> Vec<String> {
        self.sources.keys().cloned().collect()
    }

    pub fn has_several_sources(&self) -> bool {
        self.sources.len() > 1
    }

    pub fn find_source(&self, source_name: &str) -> Option<&SourceSection> {
        self.list_sources().find(|(name, _)| *name == source_name).map(|(_, section)| section)
    }

    /// The source that the option `--source` names, or all without it.
    pub fn select_sources(&self, requested: Option<&str>) -> Result<Vec<String>> {
        match requested {
            Some(_) if self.sources.is_empty() => {
                Err(Error::setup("the package has no [sources]", "leave out --source"))
            }
            Some(text) => Ok(vec![resolve_source_name(&self.list_declared_sources(), text)?]),
            None => Ok(self.list_sources().map(|(name, _)| name.to_owned()).collect()),
        }
    }

    pub fn get_start_at(&self) -> Option<&String> {
        self.list_sources().find_map(|(_, section)| section.start_at.as_ref())
    }

    /// Fails if `pattern` has a prefix that is no source of the package.
    pub(super) fn require_known_prefix(&self, pattern: &str) -> Result<()> {
        split_source_prefix(pattern).0.map_or(Ok(()), |prefix| match self.sources.is_empty() {
            true => Err(Error::setup(
                format!("`{pattern}` names the source `{prefix}`, and the package has no [sources]"),
                "remove the prefix, or put double quotes around a name that contains a colon",
            )),
            false => resolve_source_name(&self.list_declared_sources(), &prefix).map(drop),
        })
    }

    /// Checks the sections, and puts the names under `[sources]` in lower case.
    pub(super) fn normalize_sources(&mut self) -> Result<()> {
        let build_error = |package: &Self, path: &[&str], cause: String, remedy: &str| {
            Err(package.add_location(path, Error::setup(cause, remedy)))
        };
        match (self.source.is_some(), self.sources.len()) {
            (false, 0) => return build_error(self, &[], "missing key `source`".to_owned(), "add it"),
            (true, 1..) => {
                let cause = "the package has both [source] and [sources]".to_owned();
                return build_error(self, &["source"], cause, "give [source] a name too, as in [sources.shop]");
            }
            (_, source_count) if source_count > MAX_SOURCE_COUNT => {
                let cause = format!("a package can have at most {MAX_SOURCE_COUNT} sources");
                return build_error(self, &["sources"], cause, "split the package");
            }
            _ => {}
        }
        for (text, section) in std::mem::take(&mut self.sources) {
            let name = text.trim().to_lowercase();
            if !regex_is_match!(r"^[a-z][a-z0-9_]{0,29}$", &name) {
                let remedy = "use up to 30 ASCII letters, digits and _, starting with a letter";
                return build_error(self, &["sources", &text], format!("`{text}` is not a source name"), remedy);
            }
            if self.sources.insert(name, section).is_some() {
                return build_error(self, &["sources", &text], format!("two sources are named `{text}`"), "rename one");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn parse_package(sources: &str) -> Result<Package> {
        let text = format!("name = 'shop'\nwarehouse.url = 'w'\ntable = [{{ source = 'a' }}]\n{sources}");
        Package::parse(text, Path::new("f"), Default::default())
    }

    #[test]
    fn a_prefix_is_required_only_with_several_sources() {
        const ONE: &str = "sources.Shop.url = 'a'";
        const TWO: &str = "sources.Shop.url = 'a'\nsources.crm.url = 'b'";
        for (sources, text, expected) in [
            ("source.url = 'a'", "crm:orders", "main.crm:orders"),
            (ONE, "orders", "main.orders"),
            (ONE, "shop:app.orders", "app.orders"),
            (ONE, "crm:orders", "there is no source `crm`"),
            (TWO, " CRM : orders", "crm:sales.orders"),
            (TWO, r#""crm:".app."a:b""#, "crm:app.a:b"),
            (TWO, "orders", "`orders` does not name its source, and the package has several"),
        ] {
            let schemas = [("", "main"), ("crm", "sales")].map(|(name, schema)| (name.to_owned(), schema.to_owned()));
            let parsed = SourceNameParser::new(&parse_package(sources).unwrap(), schemas.into()).parse_table(text);
            assert_eq!(parsed.map_or_else(|error| error.cause, |name| name.to_string()), expected);
        }
    }

    #[test]
    fn an_invalid_section_is_reported_with_its_line() {
        for (sources, expected) in [
            ("", "f:1: missing key `source`"),
            ("source.url = 'a'\nsources.crm.url = 'b'", "f:4: the package has both"),
            ("[sources.'a b']\nurl = 'a'", "f:4: `a b` is not a source name"),
            ("[sources.crm]\nurl = 'a'\n[sources.CRM]\nurl = 'b'", "f:6: two sources are named"),
            ("sources.crm.url = 'a'\nmask.columns.'erp:*.email' = 'null'", "f:5: there is no source `erp`"),
        ] {
            let error = parse_package(sources).map(drop).unwrap_err();
            assert!(error.cause.starts_with(expected), "{error}");
        }
    }
}

//! Reading the package file, and pointing at its lines.

use std::fmt;
use std::path::Path;

use nightload_core::connector::{ConnectionString, Registry};
use nightload_core::model::name;
use nightload_core::{Error, Result};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use super::defaults::merge_defaults;
use super::recovery::remove_entry;
use super::variables::expand_variables;
use super::{Diagnostics, Package};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_NAME_LENGTH: usize = 100;
/// Each error costs one more deserialization of the file.
const MAX_FILE_ERRORS: usize = 100;

/// The file's text, which may hold a password.
#[derive(Clone, Default)]
pub struct Text(String);

/// Text in UTF-8, or in the encoding that its byte order mark names.
pub fn decode_text(path: &Path) -> Result<String> {
    let unreadable =
        |cause: &dyn fmt::Display, remedy| Error::setup(format!("cannot read {}: {cause}", path.display()), remedy);
    let failed = |error: std::io::Error| {
        unreadable(&error, "check the path; `nightload init` writes a package file, and -c names one")
    };
    if std::fs::metadata(path).map_err(failed)?.len() > MAX_FILE_BYTES {
        return Err(unreadable(&"it is larger than 16 MiB", "check that this is the right file"));
    }
    match encoding_rs::UTF_8.decode(&std::fs::read(path).map_err(failed)?) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(unreadable(&"it is not UTF-8 text", "save it as UTF-8")),
    }
}

impl Package {
    pub fn read(path: &Path, registry: Registry) -> Result<Self> {
        Self::parse(decode_text(path)?, path, registry)
    }

    pub fn parse(text: String, path: &Path, registry: Registry) -> Result<Self> {
        let diagnostics = Diagnostics::default();
        let package = Self::parse_leniently(text, path, registry, &diagnostics);
        diagnostics.into_result(package)
    }

    /// Records each invalid entry in `diagnostics`, and returns the package without those entries.
    pub fn parse_leniently(text: String, path: &Path, registry: Registry, diagnostics: &Diagnostics) -> Result<Self> {
        let locate = |offset: usize, error: Error| {
            error.add_context(format!("{}:{}", path.display(), get_line_number(&text, offset)))
        };
        // The library's own report quotes the line, which may hold a password.
        let mut document = DeTable::parse(&text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = text.lines().nth(get_line_number(&text, offset) - 1).unwrap_or_default();
            locate(offset, Error::setup(error.message(), get_syntax_remedy(line)))
        })?;
        let mut errors = expand_variables(document.get_mut());
        let mut inherited_keys = merge_defaults(document.get_mut());
        let deserialized = deserialize_with_recovery(document, &mut errors);
        errors.sort_by_key(|(offset, _)| *offset);
        let tables = deserialized.as_ref().map_or(&[][..], |package| &package.tables);
        for (offset, error) in errors {
            match tables.iter().rposition(|table| table.span().start <= offset) {
                Some(table_index) => diagnostics.add_table_error(table_index, locate(offset, error)),
                None => diagnostics.add_error(locate(offset, error)),
            }
        }
        let mut package = deserialized.map_err(|located| locate(located.0, located.1))?;
        for table in &mut package.tables {
            table.get_mut().inherited_keys = inherited_keys.remove(&table.span().start).unwrap_or_default();
            table.get_mut().remove_inapplicable_defaults();
        }
        let mut package =
            Self { name: package.name.trim().to_owned(), path: path.to_owned(), registry, text: Text(text), ..package };
        // An invalid entry has been removed, and may have been the source.
        package.normalize_sources().map_err(|error| diagnostics.get_first_error().unwrap_or(error))?;
        package.read_queries(diagnostics);
        let add_error =
            |cause: &str, remedy| diagnostics.add_error(Error::setup(cause, remedy).add_context(path.display()));
        if package.name.is_empty()
            || package.name.chars().count() > MAX_NAME_LENGTH
            || package.name.contains(char::is_control)
        {
            add_error("`name` must have 1 to 100 printable characters", "write, for example, name = \"shop\"");
        }
        for (table_index, table) in package.tables.iter().map(Spanned::get_ref).enumerate() {
            package.validate_skip(table_index, diagnostics);
            // An invalid entry has been removed, and may have been the table's origin.
            if !table.has_origin() && !diagnostics.has_table_errors(table_index) {
                let error = package.locate_table(table_index).build_error("source", "missing key `source`", "add it");
                diagnostics.add_table_error(table_index, error);
            }
        }
        if !diagnostics.has_errors() {
            package.validate_masks(diagnostics);
        }
        if package.tables.is_empty() && !diagnostics.has_errors() {
            add_error("the package has no tables", "add a [[table]] with source = \"name\"");
        }
        Ok(package)
    }

    pub fn parse_connection_string(&self, url: &str) -> Result<ConnectionString> {
        ConnectionString::new(url, self.path.parent().unwrap_or(Path::new("")))
    }

    /// Puts a line in front of `error`: that of the value at `path`, which starts with a top-level key.
    pub fn add_location(&self, path: &[&str], error: Error) -> Error {
        let find_key_offset = || {
            let document = DeTable::parse(&self.text.0).ok()?;
            let (section, nested_path) = path.split_first()?;
            Some(find_offset(document.get_ref().get(*section)?, nested_path))
        };
        self.add_offset(find_key_offset().unwrap_or_default(), error)
    }

    fn add_offset(&self, offset: usize, error: Error) -> Error {
        error.add_context(format!("{}:{}", self.path.display(), get_line_number(&self.text.0, offset)))
    }

    pub fn locate_table(&self, table: usize) -> ConfigLocation<'_> {
        ConfigLocation { package: self, table }
    }
}

/// An error and its byte offset in the file.
pub type LocatedError = (usize, Error);

/// Deserializes `document`, and adds the errors that it can recover from to `errors`.
fn deserialize_with_recovery(
    mut document: Spanned<DeTable<'_>>,
    errors: &mut Vec<LocatedError>,
) -> Result<Package, Box<LocatedError>> {
    let document_span = document.span();
    // A later error at one of these follows from a recovery.
    let mut edited_spans = Vec::new();
    loop {
        let failure = match Package::deserialize(Deserializer::from(document.clone())) {
            Ok(package) => return Ok(package),
            Err(failure) => failure,
        };
        let span = failure.span().unwrap_or_default();
        let (cause, remedy) = explain_parse_error(failure.message());
        let error = (span.start, Error::setup(cause, remedy));
        let edit = remove_entry(document.get_mut(), &document_span, &span, suggest_name(failure.message()));
        let is_consequence = edited_spans.contains(&span) || errors.iter().any(|(offset, _)| *offset == span.start);
        let Some(edit) = edit.filter(|_| errors.len() < MAX_FILE_ERRORS) else {
            let causing_error = errors.last().filter(|_| is_consequence).cloned();
            return Err(Box::new(causing_error.unwrap_or(error)));
        };
        if !is_consequence {
            errors.push(error);
        }
        edited_spans.extend([edit.parent_span, edit.value_span]);
    }
}

/// One `[[table]]` of the file.
#[derive(Clone, Copy)]
pub struct ConfigLocation<'a> {
    package: &'a Package,
    table: usize,
}

impl ConfigLocation<'_> {
    /// Puts the line of `key` in front of an error, or the table's own if it has no such key.
    /// `key` may go on with a dot and an entry's name or a list item's index.
    pub fn add_location(self, key: &str, error: Error) -> Error {
        let table = &self.package.tables[self.table];
        let path: Vec<_> = key.splitn(2, '.').collect();
        if table.get_ref().is_inherited(key) {
            return self.package.add_location(&[&["defaults"], &path[..]].concat(), error);
        }
        let find_key_offset = || {
            let document = DeTable::parse(&self.package.text.0).ok()?;
            let entries = document.get_ref().get("table")?.get_ref().as_array()?;
            Some(find_offset(entries.iter().find(|entry| entry.span() == table.span())?, &path))
        };
        self.package.add_offset(find_key_offset().unwrap_or(table.span().start), error)
    }

    /// Puts a line of the table's query in front of `error`. `line` counts from 1 within the query, and is 0 if unknown.
    pub fn add_query_location(self, line: u64, error: Error) -> Error {
        let table = &self.package.tables[self.table];
        if let Some(path) = self.package.resolve_query_file(table.get_ref()) {
            let line = if line == 0 { String::new() } else { format!(":{line}") };
            return error.add_context(format!("{}{line}", path.display()));
        }
        let text = &self.package.text.0;
        let find_query_span = || {
            let document = DeTable::parse(text).ok()?;
            let entries = document.get_ref().get("table")?.get_ref().as_array()?;
            Some(entries.iter().find(|entry| entry.span() == table.span())?.get_ref().get("query")?.span())
        };
        let Some(span) = find_query_span().filter(|_| line > 0) else { return self.add_location("query", error) };
        // TOML drops a line break that follows the opening quotes.
        let skipped_count = usize::from(text[span.clone()].trim_start_matches(['"', '\'']).starts_with(['\r', '\n']));
        let line = get_line_number(text, span.start) + skipped_count + line as usize - 1;
        error.add_context(format!("{}:{}", self.package.path.display(), line.min(get_line_number(text, span.end))))
    }

    pub fn build_error(self, key: &str, cause: impl fmt::Display, remedy: impl fmt::Display) -> Error {
        self.add_location(key, Error::setup(cause, remedy))
    }
}

/// The offset of the value that the longest prefix of `path` leads to. Each part is a key or a list item's index.
fn find_offset(mut value: &Spanned<DeValue<'_>>, path: &[&str]) -> usize {
    for part in path {
        let nested = match value.get_ref() {
            DeValue::Table(table) => table.get(*part),
            DeValue::Array(items) => part.parse().ok().and_then(|index: usize| items.get(index)),
            _ => None,
        };
        let Some(nested) = nested else { break };
        value = nested;
    }
    value.span().start
}

fn get_line_number(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

/// The valid key or value that is nearest to the unknown one in a deserializer's `message`.
fn suggest_name(message: &str) -> Option<&str> {
    let mut quoted = message.split('`').skip(1).step_by(2);
    name::find_nearest_name(quoted.next()?, quoted)
}

fn explain_parse_error(message: &str) -> (String, String) {
    let message = message.trim().replace("unknown field", "unknown key").replace("unknown variant", "unknown value");
    let quoted: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    match (message.split_once(", expected"), quoted.as_slice()) {
        (Some((cause, _)), [_, valid @ ..]) if cause.starts_with("unknown") => {
            let remedy = match suggest_name(&message) {
                Some(nearest) => format!("did you mean `{nearest}`?"),
                None => format!("use one of: {}", valid.join(", ")),
            };
            (cause.to_owned(), remedy)
        }
        // A text in the wrong place may be a url.
        (Some((cause, expected)), _) if cause.starts_with("invalid type: string") => {
            (format!("this is a text, expected{expected}"), "correct that line".to_owned())
        }
        _ if message.starts_with("missing field") => {
            (message.replace("missing field", "missing key"), "add it".to_owned())
        }
        _ => (message, "correct that value".to_owned()),
    }
}

/// Text pasted from a web page or a word processor has characters that look right and are not.
fn get_syntax_remedy(line: &str) -> String {
    match line.chars().find(|c| !c.is_ascii() && !c.is_alphanumeric()) {
        Some(odd) => format!("that line has the character U+{:04X}; type its spaces and quotes again", u32::from(odd)),
        None => {
            "correct that line; texts go in straight quotes, and in single ones if they contain a backslash".to_owned()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str =
        "name = 'shop'\n[source]\nurl = 'sqlite:a'\n[warehouse]\nurl = 'sqlite:b'\n[[table]]\nsource = 'a'\n";

    #[test]
    fn a_mistake_gets_its_line_and_a_remedy_that_fits_it() {
        for (right, wrong, words) in [
            ("source = 'a'", "source =\u{a0}'a'", ["f:7", "U+00A0"]),
            ("source = 'a'", "source = “a”", ["f:7", "U+201C"]),
            ("'sqlite:a'", r#""sqlite:C:\data""#, ["f:3", "single ones"]),
            ("source = 'a'", "target = 'a'", ["f:6: missing key `source`", "add it"]),
            ("source = 'a'", "source = 'a'\nopen_until = '31.12.9999'", ["f:8", "such as \"9999-12-31\""]),
            ("source = 'a'", "source = 'a'\nkind = 'fakt'", ["f:8", "did you mean `fact`"]),
            ("[source]\nurl =", "source = 'postgres://etl:hush@db1'\n#", ["f:2", "this is a text"]),
        ] {
            let error = Package::parse(FILE.replace(right, wrong), Path::new("f"), Default::default())
                .map(drop)
                .unwrap_err()
                .to_string();
            assert!(words.iter().all(|word| error.contains(word)) && !error.contains("hush"), "{error}");
        }
    }
}

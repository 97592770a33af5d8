//! Expands `${NAME}` in the strings and quoted keys of the package file.
//!
//! SQL is never expanded. Neither is a `url`: `ConnectionString` does that, and keeps its password out of the text.

use lazy_regex::{Captures, regex, regex_is_match};
use nightload_core::Error;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::file::LocatedError;

/// The keys of a `[[table]]` whose values are SQL.
const SQL_KEYS: [&str; 7] = ["query", "select", "add", "where", "before", "after", "keep"];

struct Expander {
    errors: Vec<LocatedError>,
}

/// Returns an error for each reference that cannot be expanded, and leaves that reference as it is.
pub fn expand_variables(document: &mut DeTable<'_>) -> Vec<LocatedError> {
    let mut expander = Expander { errors: Vec::new() };
    expander.expand_document(document);
    expander.errors
}

/// Spells `text` so that expansion returns it unchanged.
pub fn escape_variables(text: &str) -> String {
    text.replace("${", "$${")
}

impl Expander {
    fn expand_document(&mut self, document: &mut DeTable<'_>) {
        for (name, value) in document.iter_mut() {
            let offset = value.span().start;
            match value.get_mut() {
                DeValue::Array(tables) if name.get_ref() == "table" => {
                    tables.iter_mut().for_each(|table| self.expand_section(table.get_mut(), &SQL_KEYS));
                }
                DeValue::String(text) => self.expand_text(text, offset),
                DeValue::Table(sources) if name.get_ref() == "sources" => {
                    sources.iter_mut().for_each(|(_, source)| self.expand_section(source.get_mut(), &["url"]));
                }
                section if ["defaults", "run"].contains(&name.get_ref().as_ref()) => {
                    self.expand_section(section, &SQL_KEYS)
                }
                section => self.expand_section(section, &["url"]),
            }
        }
    }

    fn expand_section(&mut self, section: &mut DeValue<'_>, verbatim_keys: &[&str]) {
        let DeValue::Table(section) = section else { return };
        for (key, value) in section.iter_mut() {
            if !verbatim_keys.contains(&key.get_ref().as_ref()) {
                self.expand_value(value);
            } else if let DeValue::Table(expressions) = value.get_mut() {
                self.expand_keys(expressions);
            }
        }
    }

    fn expand_value(&mut self, value: &mut Spanned<DeValue<'_>>) {
        let offset = value.span().start;
        match value.get_mut() {
            DeValue::String(text) => self.expand_text(text, offset),
            DeValue::Array(items) => items.iter_mut().for_each(|item| self.expand_value(item)),
            DeValue::Table(table) => {
                self.expand_keys(table);
                table.iter_mut().for_each(|(_, entry)| self.expand_value(entry));
            }
            _ => {}
        }
    }

    fn expand_keys(&mut self, table: &mut DeTable<'_>) {
        for (mut key, value) in std::mem::take(table) {
            let offset = key.span().start;
            self.expand_text(key.get_mut(), offset);
            let name = key.get_ref().to_string();
            if table.insert(key, value).is_some() {
                let error = Error::setup(format!("two keys expand to `{name}`"), "rename or remove one of them");
                self.errors.push((offset, error));
            }
        }
    }

    fn expand_text(&mut self, text: &mut std::borrow::Cow<'_, str>, offset: usize) {
        // Error messages quote names, so a url under the wrong key must not get its password.
        if !text.contains("${") || regex_is_match!(r"(?i)://|(password|pwd)\s*=", text) {
            return;
        }
        let expanded = regex!(r"\$\$\{|\$\{\s*(\w+)\s*\}|\$\{").replace_all(text, |reference: &Captures<'_>| {
            let error = match reference.get(1).map(|name| name.as_str()) {
                Some(name) => match std::env::var(name).ok() {
                    Some(value) => return value,
                    None => Error::setup(
                        format!("the environment variable {name} is not set"),
                        format!("set {name}, or write $${{ for a literal ${{"),
                    ),
                },
                None if &reference[0] == "$${" => return "${".to_owned(),
                None => Error::setup(
                    "a `${` starts no variable",
                    "write ${NAME}, with only letters, digits and _, or $${ for a literal ${",
                ),
            };
            self.errors.push((offset, error));
            reference[0].to_owned()
        });
        *text = expanded.into_owned().into();
    }
}

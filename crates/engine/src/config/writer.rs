//! Writes a package file with comments, for `init` and `import-ssis`.
//!
//! Invariant: reading the file returns each name as it was given, whatever characters it has.

use toml::Value;
use toml_writer::ToTomlKey;

use super::variables::escape_variables;

#[derive(Default)]
pub struct PackageWriter {
    lines: Vec<String>,
}

impl PackageWriter {
    pub fn add_blank_line(&mut self) {
        self.lines.push(String::new());
    }

    /// Control characters in `text` become spaces, since a line break would end the comment.
    pub fn add_comment(&mut self, text: &str) {
        self.lines.push(format!("# {}", text.replace(char::is_control, " ")));
    }

    /// `header` includes its brackets.
    pub fn add_header(&mut self, header: &'static str) {
        self.lines.push(header.to_owned());
    }

    pub fn add_setting(&mut self, key: &str, value: impl Into<Value>) {
        self.add_dotted_setting(&[key], value);
    }

    pub fn add_dotted_setting(&mut self, key_path: &[&str], value: impl Into<Value>) {
        self.add_line(key_path, &escape_value(value.into()));
    }

    /// For SQL, in which variables are not expanded, and for a `url`, whose variables are meant.
    pub fn add_verbatim_setting(&mut self, key: &str, text: &str) {
        self.add_line(&[key], &Value::from(text));
    }

    /// For an entry of a table of SQL expressions, such as `add`.
    pub fn add_sql_entry(&mut self, key: &str, entry_name: &str, sql: &str) {
        self.add_line(&[key, entry_name], &Value::from(sql));
    }

    fn add_line(&mut self, key_path: &[&str], value: &Value) {
        let keys: Vec<_> = key_path.iter().map(|key| escape_variables(key).to_toml_key()).collect();
        self.lines.push(format!("{} = {value}", keys.join(".")));
    }

    pub fn append_section(&mut self, section: Self) {
        self.lines.extend(section.lines);
    }

    /// Appends `section` as comments, for the user to enable.
    pub fn append_disabled_section(&mut self, section: Self) {
        for entry in section.lines {
            if entry.starts_with('#') {
                self.lines.push(entry);
            } else {
                entry.lines().for_each(|line| self.add_comment(line));
            }
        }
    }

    pub fn into_text(self) -> String {
        self.lines.join("\n") + "\n"
    }
}

fn escape_value(value: Value) -> Value {
    match value {
        Value::String(text) => Value::String(escape_variables(&text)),
        Value::Array(items) => Value::Array(items.into_iter().map(escape_value).collect()),
        Value::Table(entries) => {
            let entries = entries.into_iter().map(|(key, entry)| (escape_variables(&key), escape_value(entry)));
            Value::Table(entries.collect())
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::Package;

    fn build_table_section(name: &str) -> PackageWriter {
        let mut section = PackageWriter::default();
        section.add_comment(name);
        section.add_header("[[table]]");
        section.add_setting("source", name);
        section.add_setting("rename", toml::Table::from_iter([(name.to_owned(), Value::from(name))]));
        section.add_header("[table.select]");
        section.add_verbatim_setting(name, name);
        section
    }

    #[test]
    fn names_are_read_back_unchanged() {
        for name in ["plain", "a.b", "it's \"so\"", "${HOME}", "$${HOME}", "two\nlines", "back\\slash", "# é"] {
            let mut writer = PackageWriter::default();
            writer.add_setting("name", "shop");
            for header in ["[source]", "[warehouse]"] {
                writer.add_header(header);
                writer.add_verbatim_setting("url", "sqlite:a");
            }
            writer.append_disabled_section(build_table_section(name));
            writer.append_section(build_table_section(name));

            let package = Package::parse(writer.into_text(), Path::new("f"), Default::default()).unwrap();
            let [table] = &package.tables[..] else { panic!("expected one table for {name:?}") };
            let table = table.get_ref();
            assert_eq!(table.source, name);
            assert_eq!(table.rename[name], name);
            assert_eq!(table.select.as_ref().unwrap()[name], name);
        }
    }
}

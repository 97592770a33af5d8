//! The keys `query` and `query_file`.
//!
//! Invariant: once the package is read, `TableConfig::query` has the text of either, and the table has a `target`.

use std::path::{Path, PathBuf};

use nightload_core::Result;
use nightload_core::model::name;

use super::{Diagnostics, Package, TableConfig, decode_text};

impl TableConfig {
    pub fn has_query(&self) -> bool {
        self.query.is_some() || self.query_file.is_some()
    }

    /// The first key of the table's own that a query takes the place of.
    fn find_key_beside_query(&self) -> Option<&'static str> {
        let keys = [
            ("source", !self.source.is_empty()),
            ("calendar", self.calendar.is_some()),
            ("join", !self.join.is_empty()),
            ("select", self.select.is_some()),
            ("where", self.filter.is_some()),
            ("add", !self.add.is_empty()),
            ("exclude", !self.exclude.is_empty()),
            ("rename", !self.rename.is_empty()),
            ("cursor", self.cursor.is_some()),
            ("lookback", self.lookback.is_some()),
            ("history_from", self.history_from.is_some()),
        ];
        keys.into_iter().find(|(key, is_set)| *is_set && !self.is_inherited(key)).map(|(key, _)| key)
    }
}

impl Package {
    /// Reads each `query_file`. A table with an error is left without `query`.
    pub(super) fn read_queries(&mut self, diagnostics: &Diagnostics) {
        for table_index in 0..self.tables.len() {
            if !self.tables[table_index].get_ref().has_query() {
                continue;
            }
            let resolved = self.read_query(table_index).and_then(|text| Ok((text, self.name_target(table_index)?)));
            let (query, target) = diagnostics.collect_error(table_index, resolved).unzip();
            let table = self.tables[table_index].get_mut();
            table.query = query;
            table.target = target.or(table.target.take());
            table.inherited_keys.retain(|key| key != "target");
        }
    }

    pub(super) fn resolve_query_file(&self, table: &TableConfig) -> Option<PathBuf> {
        Some(self.path.parent().unwrap_or(Path::new("")).join(table.query_file.as_ref()?))
    }

    fn read_query(&self, table_index: usize) -> Result<String> {
        let (table, location) = (self.tables[table_index].get_ref(), self.locate_table(table_index));
        if let Some(key) = table.find_key_beside_query() {
            let remedy = match key {
                "cursor" | "lookback" => "move it to a [[table]] whose `source` is the table that it is meant for",
                _ => "remove it; the query alone gives the table's rows and columns",
            };
            return Err(location.build_error(key, format!("`{key}` has no meaning beside a query"), remedy));
        }
        match (&table.query, self.resolve_query_file(table)) {
            (Some(_), Some(_)) => {
                Err(location.build_error("query_file", "the table has both `query` and `query_file`", "remove one"))
            }
            // A comment ends only at a line feed, and a multi-line constant must not depend on the editor.
            (None, Some(path)) => {
                decode_text(&path).map(|text| text.replace("\r\n", "\n").replace('\r', "\n")).map_err(|error| {
                    let remedy = "check that `query_file` is a UTF-8 file, with a path relative to the package file";
                    location.add_location("query_file", error.remedy(remedy))
                })
            }
            (text, None) => Ok(text.clone().unwrap_or_default()),
        }
    }

    /// The table's own `target`, or else the stem of its `query_file`, which replaces the `*` of a default.
    fn name_target(&self, table_index: usize) -> Result<String> {
        let table = self.tables[table_index].get_ref();
        let stem = table.query_file.as_ref().and_then(|path| path.file_stem()?.to_str()).map(name::format_identifier);
        match (&table.target, stem) {
            (Some(target), _) if !table.is_inherited("target") => Ok(target.clone()),
            (Some(template), Some(stem)) => Ok(template.replace('*', &stem)),
            (None, Some(stem)) => Ok(stem),
            (_, None) => {
                let location = self.locate_table(table_index);
                Err(location.build_error("query", "a table with `query` needs a `target`", "add target = \"name\""))
            }
        }
    }
}

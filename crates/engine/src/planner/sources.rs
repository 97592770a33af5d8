//! Finds the source tables that the package file names, and reads their definitions.
//!
//! Invariant: a missing table that was loaded before is a gap, and any other missing table is an error in the file.

use std::collections::HashMap;

use nightload_core::model::{Table, TableName, name};
use nightload_core::{Error, Result};

use super::Planner;
use super::cascade_ancestors::add_cascade_ancestors;
use crate::config::Diagnostics;
use crate::plan::bind::{TableIndex, list_source_names};
use crate::plan::list_query_sources;

impl Planner<'_> {
    /// The source tables that exist, by the text that names them in the file.
    pub fn describe_sources(&mut self, diagnostics: &Diagnostics) -> Result<HashMap<String, Table>> {
        let known_tables = self.source.connection().list_tables()?;
        let parser = self.source.create_name_parser(self.package)?;
        let table_index = TableIndex::new(&known_tables);
        let resolve_name = |text: &str| {
            let name = parser.parse_table(text)?;
            table_index.find_name(&name)?.cloned().ok_or_else(|| self.build_missing_table_error(name, &known_tables))
        };
        let mut texts = Vec::new();
        let mut names = Vec::new();
        for (config_index, key, text) in list_source_names(self.package) {
            let location = self.package.locate_table(config_index);
            let resolved = resolve_name(text).map_err(|error| location.add_location(&key, error));
            if let Some(name) = diagnostics.collect_error(config_index, resolved) {
                texts.push(text.to_owned());
                names.push(name);
            }
        }
        for (config_index, tables) in list_query_sources(self.package, self.store.dialect) {
            let location = self.package.locate_table(config_index);
            for (text, line) in diagnostics.collect_error(config_index, tables).unwrap_or_default() {
                // The package file has no backticks around names.
                let resolved = resolve_name(&text.replace('`', "\"")).map_err(|error| self.suggest_ref(&text, error));
                let resolved = resolved.map_err(|error| location.add_query_location(line, error));
                if let Some(name) = diagnostics.collect_error(config_index, resolved)
                    && !texts.contains(&text)
                {
                    texts.push(text);
                    names.push(name);
                }
            }
        }
        let mut sources = HashMap::new();
        for (text, table) in texts.into_iter().zip(self.source.connection().describe_tables(&names)?) {
            let table =
                table.ok_or_else(|| Error::transient(format!("{text} vanished while it was being looked at")))?;
            sources.insert(text, table);
        }
        add_cascade_ancestors(self.source.connection(), &mut sources)?;
        // Here, since a plan for an earlier range of the log has the dropped columns again.
        self.require_no_renamed_masks(sources.values(), diagnostics);
        Ok(sources)
    }

    /// Advises `ref` in the `error` about a query's table `text`, if a target has that name.
    fn suggest_ref(&self, text: &str, error: Error) -> Error {
        let get_table_part = |text: &str| name::split_qualified_name(text).pop().map(|part| part.to_lowercase());
        let mut targets = self.package.tables.iter().filter_map(|table| table.get_ref().target.as_ref());
        match targets.find(|target| get_table_part(target) == get_table_part(text)) {
            Some(target) => error.remedy(format!("to read the target of that name, write ref('{target}')")),
            None => error,
        }
    }

    pub(super) fn build_missing_table_error(&self, name: TableName, known_tables: &[TableName]) -> Error {
        // Only the tables that were loaded are known while their source is suspended.
        if let Err(outage) = self.source.require_available([name.source_name.as_str()]) {
            return outage;
        }
        let mut tables = self.package.tables.iter().map(|table| table.get_ref());
        if tables.any(|table| table.wildcard.is_some() && table.source == name.to_string()) {
            return Error::transient(format!("{name}, which a wildcard has matched, is gone from the source"));
        }
        if self.table_metadata.values().any(|stored| stored.source == name) {
            let cause = format!("{name} is gone from the source");
            let remedy = "if it was renamed, edit `source` to match; else bring it back and run `nightload reload`, or take it \
                          out of the package file";
            return Error::gap([name], cause).remedy(remedy);
        }
        let user_tables = known_tables.iter().filter(|table| !table.name.starts_with("nightload_"));
        let known_names: Vec<_> = user_tables.map(TableName::to_string).collect();
        let error =
            name::build_unknown_name_error("source table", &name.to_string(), known_names.iter().map(String::as_str));
        match known_tables.iter().find(|table| table.name.eq_ignore_ascii_case(&name.name)) {
            Some(in_other_schema) => error.remedy(format!("did you mean `{in_other_schema}`?")),
            None => error,
        }
    }
}

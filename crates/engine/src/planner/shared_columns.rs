//! Checks the column names that several tables share, through `[defaults]` or a wildcard.
//!
//! Invariant: one table may lack such a column, but a name that no table has, or has had, is an error.

use std::collections::HashMap;

use indexmap::IndexMap;
use nightload_core::model::Table;

use super::Planner;
use crate::config::Diagnostics;

impl Planner<'_> {
    pub(super) fn require_shared_columns(&self, sources: &HashMap<String, Table>, diagnostics: &Diagnostics) {
        // For each key and name: the first table that has the entry, and whether any table has the column.
        let mut entries = IndexMap::<(&str, &String), (usize, bool)>::new();
        for (config_index, table) in self.package.tables.iter().map(|table| table.get_ref()).enumerate() {
            let Some(source) = sources.get(&table.source) else { continue };
            let excluded = table.exclude.iter().map(|name| ("exclude", name));
            let renamed = table.rename.keys().map(|name| ("rename", name));
            for (key, name) in excluded.chain(renamed).filter(|(key, _)| table.is_shared(key)) {
                let (_, is_found) = entries.entry((key, name)).or_insert((config_index, false));
                *is_found = *is_found || source.require_column_index(name).is_ok();
            }
        }
        for ((key, name), (config_index, is_found)) in entries {
            if !is_found && !self.table_metadata.values().any(|stored| stored.named_columns.contains_key(name)) {
                let cause = format!("none of the tables that share this `{key}` has a column `{name}`");
                let error = self.package.locate_table(config_index).build_error(key, cause, "correct the name");
                diagnostics.add_table_error(config_index, error);
            }
        }
    }
}

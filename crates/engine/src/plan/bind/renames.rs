//! Adds the warehouse columns that are named after a source column's earlier name to a target's values.

use nightload_core::model::TableName;

use super::{Binder, Scope};
use crate::config;
use crate::plan::expression::Expression;
use crate::plan::renames::find_renamed;

impl Binder<'_> {
    /// Returns the warehouse columns whose source column has been renamed. `select` names every column itself.
    pub(super) fn retain_renamed_columns(
        &self,
        table: &config::TableConfig,
        target: &TableName,
        scope: &Scope<'_>,
        values: &mut Vec<(String, Expression)>,
    ) -> Vec<String> {
        let Some(loaded) = self.table_metadata.get(target).filter(|_| table.select.is_none()) else {
            return Vec::new();
        };
        let source = scope.get_base_table();
        // `bind_values` has reported each name that does not resolve.
        let chosen: Vec<_> = table.rename.keys().filter_map(|name| source.require_column_index(name).ok()).collect();
        let columns: Vec<_> = values.iter().map(|(_, value)| value.reads[0].column.clone()).collect();
        let mut names = Vec::new();
        // A derived table has no fingerprint of its own.
        let is_captured = loaded.capture_fingerprint.is_some()
            || table.capture.is_logged()
                && self.table_metadata.iter().any(|(name, stored)| {
                    stored.is_replica(name) && stored.source == source.name && stored.capture_fingerprint.is_some()
                });
        for renamed in find_renamed(source, &columns, loaded, is_captured) {
            let old_name = &renamed.loaded.name;
            let is_chosen = chosen.iter().any(|index| source.columns[*index].name == renamed.column.name);
            let is_taken = values.iter().any(|(name, _)| name.eq_ignore_ascii_case(old_name));
            // The old column goes first, so that a key keeps its warehouse column and its index.
            let position = values.iter().position(|(_, value)| value.reads[0].column == *renamed.column);
            if let Some(index) = position.filter(|_| !is_chosen && !is_taken) {
                let copy_count = values[index..].iter().take_while(|(name, _)| names.contains(name)).count();
                values.insert(index + copy_count, (old_name.clone(), values[index].1.clone()));
            }
            names.push(old_name.clone());
        }
        names
    }
}

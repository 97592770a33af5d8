//! Rejects a source in which the values of a masked column may have moved to a name without a mask.
//!
//! Invariant: only an entry under `[mask]` resolves such an error. No `reload` does, since it would load the values.

use std::collections::{BTreeMap, BTreeSet};

use nightload_core::Error;
use nightload_core::model::{Column, Table, TableName};
use nightload_core::sql::join_list;

use crate::config::{Diagnostics, MaskRule};
use crate::plan::{SourceColumn, find_rename_candidates};
use crate::planner::Planner;

impl Planner<'_> {
    pub(in crate::planner) fn require_no_renamed_masks<'t>(
        &self,
        sources: impl IntoIterator<Item = &'t Table>,
        diagnostics: &Diagnostics,
    ) {
        // The columns of a suspended replica are not kept up to date.
        let active_metadata = self.table_metadata.values().filter(|stored| stored.suspended_at.is_none());
        let masked_tables: BTreeMap<_, _> = active_metadata
            .filter(|stored| !stored.source_columns.is_empty())
            .map(|stored| (&stored.source, stored.source_columns.as_slice()))
            .collect();
        let loaded_names: BTreeSet<_> = self.table_metadata.values().map(|stored| &stored.source).collect();
        let tables: BTreeMap<_, _> = sources.into_iter().map(|table| (&table.name, table)).collect();
        let rules = self.package.list_mask_rules();
        for (name, table) in tables {
            let error = match masked_tables.get(name) {
                Some(stored) => find_renamed_column(stored, table, &rules),
                None if loaded_names.contains(name) => None,
                None => masked_tables.iter().find_map(|(original, stored)| find_copy(original, stored, table, &rules)),
            };
            if let Some(error) = error {
                diagnostics.add_error(self.package.add_location(&["mask", "columns"], error));
            }
        }
    }
}

/// The error for the first masked column of `stored` that `table` may have under a name without a rule.
fn find_renamed_column(stored: &[SourceColumn], table: &Table, rules: &[MaskRule]) -> Option<Error> {
    let mut masked_columns = stored.iter().enumerate().filter(|(_, column)| column.is_masked);
    masked_columns.find_map(|(index, masked)| {
        let mut candidates = find_rename_candidates(stored, index, table);
        candidates.retain(|column| !has_rule(rules, table, column));
        let remedy = build_remedy(table, candidates.first()?);
        let names: Vec<_> = candidates.iter().map(|column| format!("`{}`", column.name)).collect();
        let cause = format!(
            "the masked `{}` of {} may have been renamed to {}, which has no mask",
            masked.name,
            table.name,
            names.join(" or ")
        );
        Some(Error::setup(cause, remedy))
    })
}

/// The error if the new `table` has exactly the columns of `original`, and lacks a rule for a masked one.
fn find_copy(original: &TableName, stored: &[SourceColumn], table: &Table, rules: &[MaskRule]) -> Option<Error> {
    if !stored.iter().map(|known| &known.name).eq(table.columns.iter().map(|column| &column.name)) {
        return None;
    }
    let masked_columns = table.columns.iter().zip(stored).filter(|(_, known)| known.is_masked);
    let clear_columns: Vec<_> =
        masked_columns.map(|(column, _)| column).filter(|column| !has_rule(rules, table, column)).collect();
    let remedy = build_remedy(table, clear_columns.first()?);
    let names = join_list(&clear_columns, |column| format!("`{}`", column.name));
    let cause =
        format!("{} may be {original} under another name, or a copy of it, and has no mask for {names}", table.name);
    Some(Error::setup(cause, format!("{remedy}; or leave the table out of the package")))
}

fn has_rule(rules: &[MaskRule], table: &Table, column: &Column) -> bool {
    rules.iter().any(|rule| rule.pattern.matches_column(&table.name, &column.name))
}

fn build_remedy(table: &Table, column: &Column) -> String {
    format!(
        "add `{}.{}` to `columns` under [mask]: with a mask, or as \"unmasked\" if it has other values",
        table.name, column.name
    )
}

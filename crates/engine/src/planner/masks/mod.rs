//! Rejects masks that would leak a clear value, or leave one in the warehouse.
//!
//! Invariant: each check precedes the first read of a row.

mod clear_inputs;
mod renames;

use std::collections::{HashMap, HashSet};

use nightload_core::model::{Table, TableName};
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

pub(super) use self::clear_inputs::{record_clear_inputs, require_no_masked_input};
use super::Planner;
use super::plan::select_targets;
use crate::config::{DeletePolicy, Diagnostics};
use crate::plan::{Model, TableMetadata, Target};

/// A shorter key can be guessed from one known pair of value and hash.
const MIN_KEY_LENGTH: usize = 16;

impl Planner<'_> {
    /// Records an error for each entry under `[mask]` that matches no column of `sources`.
    pub(super) fn require_masked_columns(&self, sources: &HashMap<String, Table>, diagnostics: &Diagnostics) {
        // A table that could not be described may have the column.
        if diagnostics.has_errors() {
            return;
        }
        for rule in self.package.list_mask_rules() {
            let has_match = |table: &Table| {
                table.columns.iter().any(|column| rule.pattern.matches_column(&table.name, &column.name))
            };
            if !sources.values().any(has_match) {
                let error = Error::setup(
                    format!("the mask `{}` matches no column of a source table that the package reads", rule.text),
                    "correct it, as `schema.table.column`, or remove it",
                );
                diagnostics.add_error(self.package.add_mask_location(&rule.text, error));
            }
        }
    }

    /// `replace` names the tables that are started afresh.
    pub(super) fn check_masks(
        &self,
        model: &Model,
        replace: Option<&[String]>,
        diagnostics: &Diagnostics,
    ) -> Result<()> {
        let is_replaced = match replace {
            Some(names) => select_targets(model, names)?,
            None => vec![false; model.targets.len()],
        };
        // Again, since the metadata of a renamed table has its new name only now.
        if !diagnostics.has_errors() {
            self.require_no_renamed_masks(model.list_source_tables(), diagnostics);
        }
        self.require_same_query_masks(model, &is_replaced, diagnostics);
        let mut remasked_targets = Vec::new();
        for (target, is_replaced) in model.targets.iter().zip(is_replaced) {
            let stored = self.table_metadata.get(&target.name).filter(|_| target.existing.is_some());
            if let Some(stored) = stored.filter(|_| target.replica.is_none() && !is_replaced) {
                remasked_targets.extend((!target.list_remasked_fields(stored).is_empty()).then_some((target, stored)));
            }
            if !is_replaced {
                add_existing_column_notices(target, stored, diagnostics);
            }
        }
        let names: Vec<_> = remasked_targets.iter().map(|(target, _)| target.name.to_string()).collect();
        for (target, stored) in remasked_targets {
            self.record_mask_error(target, require_same_masks(target, stored, &names.join(" ")), diagnostics);
        }
        self.require_masked_references(model, diagnostics);
        let mask = &self.package.mask;
        if mask.has_hash() && mask.get_key().len() < MIN_KEY_LENGTH {
            diagnostics.add_notice(format!("the mask key has under {MIN_KEY_LENGTH} characters, so it can be guessed"));
        }
        Ok(())
    }

    /// Which columns of a `query` depend on a mask is not known. Its live rows are computed again, but not its history.
    fn require_same_query_masks(&self, model: &Model, is_replaced: &[bool], diagnostics: &Diagnostics) {
        let mut has_changed_mask = vec![false; model.targets.len()];
        for (index, target) in model.targets.iter().enumerate() {
            let stored = self.table_metadata.get(&target.name).filter(|_| target.existing.is_some());
            let has_changed_input = target.list_replicas().any(|input| has_changed_mask[input]);
            has_changed_mask[index] =
                has_changed_input || stored.is_some_and(|stored| !target.list_remasked_fields(stored).is_empty());
            let is_query = target.get_query().is_none() && target.replica.is_none();
            let keeps_old_rows = target.history || target.deletes != DeletePolicy::Hard;
            if has_changed_input && is_query && keeps_old_rows && stored.is_some() && !is_replaced[index] {
                let error = Error::setup(
                    format!(
                        "a mask of a column that {} reads has changed: its closed versions and flagged rows may have \
                         clear values, or ones that would not match the new values",
                        target.name
                    ),
                    format!(
                        "undo the change, or discard its history by adding {} to `nightload reload --replace`",
                        target.name
                    ),
                );
                self.record_mask_error(target, Err(error), diagnostics);
            }
        }
    }

    fn record_mask_error(&self, target: &Target, result: Result<()>, diagnostics: &Diagnostics) {
        let located =
            result.map_err(|error| self.package.locate_table(target.config_index).add_location("source", error));
        diagnostics.collect_error(target.config_index, located);
    }

    /// A foreign key holds the values of the column that it refers to.
    fn require_masked_references(&self, model: &Model, diagnostics: &Diagnostics) {
        let mut masked_columns = HashSet::<(&TableName, &String)>::new();
        for table in model.list_source_tables() {
            let columns = table.columns.iter().filter(|column| column.mask.is_some());
            masked_columns.extend(columns.map(|column| (&table.name, &column.name)));
        }
        for target in &model.targets {
            let Some(input) = target.get_input() else { continue };
            let is_read_clear =
                |name: &String| input.columns.iter().any(|column| column.name == *name && column.mask.is_none());
            for foreign_key in &input.table.foreign_keys {
                for (name, parent_name) in foreign_key.columns.iter().zip(&foreign_key.parent_columns) {
                    if is_read_clear(name) && masked_columns.contains(&(&foreign_key.parent, parent_name)) {
                        let error = Error::setup(
                            format!(
                                "`{name}` of {} has the clear values of the masked `{parent_name}` of {}",
                                target.source, foreign_key.parent
                            ),
                            "add it to `columns` under [mask], or `exclude` it",
                        );
                        self.record_mask_error(target, Err(error), diagnostics);
                    }
                }
            }
        }
    }
}

/// Rejects a mask that has changed since `stored`. `replaced_names` is the argument of the `reload` that resolves it.
pub(super) fn require_same_masks(target: &Target, stored: &TableMetadata, replaced_names: &str) -> Result<()> {
    let fields = target.list_remasked_fields(stored);
    if fields.is_empty() {
        return Ok(());
    }
    let changes = join_list(&fields, |(index, column)| {
        let [old_mask, new_mask] = [column.mask.clone(), target.describe_field_masks(*index)];
        format!(
            "`{}` from {} to {}",
            column.name,
            old_mask.as_deref().unwrap_or("none"),
            new_mask.as_deref().unwrap_or("none")
        )
    });
    let has_clear_values = fields.iter().any(|(_, column)| column.mask.is_none());
    let consequence = if has_clear_values { "still have the clear values" } else { "would not match the new values" };
    let has_key_column = fields.iter().any(|(index, _)| target.get_natural_key().contains(index));
    let alternative = match has_key_column {
        true => "",
        false => {
            "; or keep its history: drop the column in the warehouse, and the next run fills it in for the live rows"
        }
    };
    Err(Error::setup(
        format!(
            "a mask has changed since {} was loaded ({changes}): its rows, closed versions and flagged rows {consequence}",
            target.name
        ),
        format!(
            "undo the change; or discard the history with `nightload reload --replace {replaced_names}`{alternative}"
        ),
    ))
}

/// Rejects a new mask for a column that is no longer loaded, and whose clear values the table still has.
pub(super) fn require_no_unwritten_clear_column(target: &Target, stored: &TableMetadata) -> Result<()> {
    let columns = target.list_unwritten_clear_columns(stored);
    if columns.is_empty() {
        return Ok(());
    }
    let names = join_list(&columns, |column| format!("`{}`", column.name));
    Err(Error::setup(
        format!("{} still has the clear values of {names}, now masked and no longer loaded", target.name),
        format!(
            "drop {names} in the warehouse, or discard the history with `nightload reload --replace {}`",
            target.name
        ),
    ))
}

/// An existing column that the last run did not load may have any values.
fn add_existing_column_notices(target: &Target, stored: Option<&TableMetadata>, diagnostics: &Diagnostics) {
    let Some(table) = &target.existing else { return };
    for (index, field) in target.fields.iter().enumerate() {
        let has_name = |name: &str| name.eq_ignore_ascii_case(&field.column.name);
        if target.describe_field_masks(index).is_some()
            && table.columns.iter().any(|column| has_name(&column.name))
            && stored.is_none_or(|stored| !stored.columns.iter().any(|column| has_name(&column.name)))
        {
            diagnostics.add_notice(format!(
                "`{}` of {} is masked in the live rows; old versions and flagged rows keep the values that they have",
                field.column.name, target.name
            ));
        }
    }
}

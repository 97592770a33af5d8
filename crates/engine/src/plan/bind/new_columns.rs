//! Applies `new_columns` to the source columns that a loaded table does not have yet.
//!
//! Invariant: a column is new until a run has loaded it. One that the package file names, or has named, is not.

use nightload_core::Error;
use nightload_core::model::{Column, Table, TableName};
use nightload_core::sql::join_list;

use super::Binder;
use super::values::NamedValue;
use crate::config::NewColumnPolicy;

impl Binder<'_> {
    /// Removes the ignored columns from `values`. `renamed` is from `retain_renamed_columns`.
    pub(super) fn apply_new_column_policy(
        &self,
        config_index: usize,
        target: &TableName,
        source: &Table,
        renamed: &[String],
        values: &mut Vec<NamedValue>,
    ) {
        let config = self.get_config(config_index);
        let loaded = self.table_metadata.get(target).filter(|_| config.select.is_none());
        let Some(loaded) = loaded else { return };
        let get_column = |(_, value): &NamedValue| value.is_column.then(|| value.reads[0].column.name.clone());
        let mut known_names: Vec<_> = loaded.columns.iter().map(|stored| stored.source.clone()).collect();
        known_names.extend(values.iter().filter(|(name, _)| renamed.contains(name)).filter_map(get_column));
        let named_indexes =
            config.rename.keys().chain(loaded.named_columns.keys()).map(|name| source.require_column_index(name));
        known_names.extend(named_indexes.flatten().map(|index| source.columns[index].name.clone()));

        let is_copied = |column: &Column| {
            values.iter().any(|value| value.0 == column.name && get_column(value).as_ref() == Some(&column.name))
        };
        let new_columns =
            source.columns.iter().filter(|column| !known_names.contains(&column.name) && is_copied(column));
        let new_names: Vec<_> = new_columns.map(|column| column.name.clone()).collect();
        let Some(first_name) = new_names.first() else { return };
        let names = join_list(&new_names, |name| format!("`{name}`"));
        match config.new_columns.unwrap_or(self.package.new_columns) {
            NewColumnPolicy::Load => self.diagnostics.add_notice(format!(
                "{} has new columns, which are loaded into {target}: {names}; `new_columns` can prevent that",
                source.name
            )),
            NewColumnPolicy::Ignore => values.retain(|(name, _)| !new_names.contains(name)),
            NewColumnPolicy::Stop => {
                let error = Error::setup(
                    format!("{} has new columns ({names}), and new_columns = \"stop\"", source.name),
                    format!(
                        "add each to `exclude`, or load it by naming it: rename = {{ \"{first_name}\" = \"{first_name}\" }}"
                    ),
                );
                self.collect_error::<()>(config_index, "new_columns", Err(error));
            }
        }
    }
}

//! Binds a target's column list: `select`, or else the source's columns after `exclude` and `rename`, and
//! then those of `add`.

use indexmap::IndexMap;
use nightload_core::Result;
use nightload_core::model::{TableName, name};

use super::named_columns::resolve_named_column;
use super::{Binder, Scope};
use crate::config::HistorySetting;
use crate::plan::{ColumnReference, Expression, ScanId};

/// Stands in for a `select` expression that has an error.
pub const INVALID_VALUE: &str = "(NULL)";

/// The warehouse name and the value of a field.
pub type NamedValue = (String, Expression);

impl Binder<'_> {
    /// One value for each stored field.
    pub(super) fn bind_values(
        &self,
        config_index: usize,
        target: &TableName,
        scope: &Scope<'_>,
    ) -> Result<Vec<NamedValue>> {
        let config = self.get_config(config_index);
        let Some(select) = &config.select else { return Ok(self.bind_source_columns(config_index, target, scope)) };
        if !config.exclude.is_empty() || !config.rename.is_empty() || !config.add.is_empty() {
            let location = self.package.locate_table(config_index);
            let cause = "`select` is the whole column list";
            return Err(location.build_error("select", cause, "remove `exclude`, `rename` and `add`"));
        }
        self.bind_expressions(config_index, "select", select, scope)
    }

    /// Appends the values of `add` to `values`, and returns their names.
    pub(super) fn bind_added_values(
        &self,
        config_index: usize,
        scope: &Scope<'_>,
        values: &mut Vec<NamedValue>,
    ) -> Result<Vec<String>> {
        let added_values = self.bind_expressions(config_index, "add", &self.get_config(config_index).add, scope)?;
        let names = added_values.iter().map(|(name, _)| name.clone()).collect();
        values.extend(added_values);
        Ok(names)
    }

    /// `texts` has the SQL of each column under the table's `key`.
    fn bind_expressions(
        &self,
        config_index: usize,
        key: &str,
        texts: &IndexMap<String, String>,
        scope: &Scope<'_>,
    ) -> Result<Vec<NamedValue>> {
        let mut values = Vec::new();
        for (column_name, text) in texts {
            let parsed = scope.parse_expression(self.dialect, text);
            let value = match self.collect_error(config_index, &format!("{key}.{column_name}"), parsed) {
                Some(value) => value,
                None => Expression { sql: INVALID_VALUE.to_owned(), ..scope.parse_expression(self.dialect, "NULL")? },
            };
            values.push((name::unquote_identifier(column_name), value));
        }
        Ok(values)
    }

    fn bind_source_columns(&self, config_index: usize, target: &TableName, scope: &Scope<'_>) -> Vec<NamedValue> {
        let config = self.get_config(config_index);
        let source = scope.get_base_table();
        let find_column = |key: &str, source_name: &str| {
            let resolved = resolve_named_column(source_name, config, source, self.table_metadata.get(target));
            self.collect_error(config_index, key, resolved).flatten()
        };
        let mut names: Vec<_> = source.columns.iter().map(|column| Some(column.name.clone())).collect();
        for (source_name, new_name) in &config.rename {
            if let Some(column_index) = find_column(&format!("rename.{source_name}"), source_name) {
                names[column_index] = Some(name::unquote_identifier(new_name));
            }
        }
        for (entry_index, source_name) in config.exclude.iter().enumerate() {
            if let Some(column_index) = find_column(&format!("exclude.{entry_index}"), source_name) {
                names[column_index] = None;
            }
        }
        let mut values = Vec::new();
        for (name, column) in names.into_iter().zip(&source.columns) {
            let Some(name) = name else { continue };
            let reference = ColumnReference { scan: ScanId::BASE, column: column.clone() };
            values.push((name, scope.build_column_expression(self.dialect, reference)));
        }
        values
    }

    /// The indexes of the values whose change opens a version.
    pub(super) fn find_tracked_values(&self, config_index: usize, values: &[NamedValue]) -> Vec<usize> {
        let HistorySetting::Of(names) = &self.get_config(config_index).history else {
            return (0..values.len()).collect();
        };
        if names.is_empty() {
            let location = self.package.locate_table(config_index);
            let remedy = "name some, or write true or false";
            let error = location.build_error("history", "`history` lists no columns", remedy);
            self.diagnostics.add_table_error(config_index, error);
        }
        names.iter().filter_map(|name| self.collect_error(config_index, "history", find_value(name, values))).collect()
    }
}

/// `requested` may be the column's name in the warehouse or in the source.
fn find_value(requested: &str, values: &[NamedValue]) -> Result<usize> {
    let warehouse_names = values.iter().map(|(name, _)| name.as_str());
    let source_names = values
        .iter()
        .map(|(name, value)| if value.is_column { value.reads[0].column.name.as_str() } else { name.as_str() });
    match name::find_name(&name::unquote_identifier(requested), warehouse_names)? {
        Some(index) => Ok(index),
        None => name::require_name("loaded column", requested, source_names),
    }
}

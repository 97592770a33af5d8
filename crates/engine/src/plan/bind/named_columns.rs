//! The source columns that `exclude` and `rename` name, which may outlive the columns themselves.
//!
//! Invariant: a name without a column is accepted only if an earlier run resolved it and the column was not renamed.
//! A misspelt or renamed `exclude` entry therefore never lets a column into the warehouse.

use std::collections::BTreeMap;

use nightload_core::model::name::unquote_identifier;
use nightload_core::model::{Column, Table};
use nightload_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::config;
use crate::plan::TableMetadata;

/// By the name as the package file has it.
pub type NamedColumns = BTreeMap<String, NamedColumn>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NamedColumn {
    /// `id` is `Column::id`, which is 0 in a source without column ids.
    Present {
        id: i64,
        /// The column's index, in a source without column ids.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        index: Option<usize>,
    },
    Dropped,
}

/// What is stored about the names, all of which `resolve_named_column` has accepted.
pub fn describe_named_columns(table: &config::TableConfig, source: &Table) -> NamedColumns {
    let describe = |name: &String| match source.require_column_index(name) {
        Ok(index) => {
            let id = source.columns[index].id;
            NamedColumn::Present { id, index: (id == 0).then_some(index) }
        }
        Err(_) => NamedColumn::Dropped,
    };
    table.exclude.iter().chain(table.rename.keys()).map(|name| (name.clone(), describe(name))).collect()
}

/// The index of the column `name` in `source`, or `None` if the source has dropped it.
pub fn resolve_named_column(
    name: &str,
    table: &config::TableConfig,
    source: &Table,
    loaded: Option<&TableMetadata>,
) -> Result<Option<usize>> {
    let loaded = loaded.filter(|loaded| loaded.source == source.name);
    let unresolved = match (source.require_column_index(name), loaded) {
        (Ok(index), Some(loaded)) if is_excluded(table, source, index) => {
            require_not_replaced(name, index, table, source, loaded)?;
            return Ok(Some(index));
        }
        (Ok(index), _) => return Ok(Some(index)),
        (Err(error), _) => error,
    };
    // Two columns that differ only in letter case make the name ambiguous, not dropped.
    source.find_column(&unquote_identifier(name))?;
    let key = if table.rename.contains_key(name) { "rename" } else { "exclude" };
    let (loaded, id) = match loaded.and_then(|loaded| Some((loaded, loaded.named_columns.get(name)?))) {
        // The planner requires that one of the tables which share the name has such a column.
        None if table.is_shared(key) => return Ok(None),
        None => return Err(unresolved),
        Some((_, NamedColumn::Dropped)) => return Ok(None),
        Some((loaded, NamedColumn::Present { id, .. })) => (loaded, *id),
    };
    let is_loaded = |column: &Column| loaded.columns.iter().any(|stored| stored.source == column.name);
    let mut columns = source.columns.iter().enumerate();
    match columns.find(|(index, column)| column.id == id && !is_loaded(column) && !is_excluded(table, source, *index)) {
        None => Ok(None),
        Some((_, column)) => Err(Error::setup(
            format!("{}: there is no column `{name}`, and it may have been renamed to `{}`", source.name, column.name),
            format!("replace `{name}` with `{}`, or remove it if that is another column", column.name),
        )),
    }
}

fn is_excluded(table: &config::TableConfig, source: &Table, index: usize) -> bool {
    table.exclude.iter().any(|name| source.require_column_index(name).is_ok_and(|found| found == index))
}

/// Refuses to load an excluded column that was renamed, and whose `name` the column at `index` has taken.
fn require_not_replaced(
    name: &str,
    index: usize,
    table: &config::TableConfig,
    source: &Table,
    loaded: &TableMetadata,
) -> Result<()> {
    let Some(NamedColumn::Present { id: previous_id, index: previous_index }) = loaded.named_columns.get(name) else {
        return Ok(());
    };
    let has_previous_position = |other_index: usize| match previous_index {
        // A new column is appended, and a dropped one lowers the indexes after it.
        Some(previous_index) => index > *previous_index && other_index <= *previous_index,
        None => *previous_id != 0 && source.columns[other_index].id == *previous_id,
    };
    // A restored table renumbers its columns, so a loaded name is suspect only if the two names were swapped.
    let is_new_or_swapped = |other: &Column| {
        let stored = loaded.columns.iter().find(|stored| stored.source == other.name);
        stored.is_none_or(|stored| stored.id != 0 && stored.id == source.columns[index].id)
    };
    let renamed = source.columns.iter().enumerate().rfind(|(other_index, other)| {
        has_previous_position(*other_index) && is_new_or_swapped(other) && !is_excluded(table, source, *other_index)
    });
    let Some((_, renamed)) = renamed else { return Ok(()) };
    Err(Error::setup(
        format!(
            "{}: `{name}` is a new column, and the excluded one may have been renamed to `{}`",
            source.name, renamed.name
        ),
        format!("add `{}` to `exclude`; if that is another column, remove it again after one run", renamed.name),
    ))
}

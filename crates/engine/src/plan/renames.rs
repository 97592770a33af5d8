//! Source columns that were renamed since the last load.
//!
//! Reports read the old warehouse column, so it is loaded beside the new one until `rename` chooses between them.

use nightload_core::model::{Column, Table};
use nightload_core::sql::join_list;

use super::{ColumnMetadata, TableMetadata};
use crate::plan::Target;

/// A source column that was loaded under another source name, or is still loaded into a column named after one.
pub struct Renamed<'a> {
    pub column: &'a Column,
    pub loaded: &'a ColumnMetadata,
}

/// `columns` are those of `source` that the target loads, in order. With `is_captured`, they were read from a log.
pub fn find_renamed<'a>(
    source: &Table,
    columns: &'a [Column],
    loaded: &'a TableMetadata,
    is_captured: bool,
) -> Vec<Renamed<'a>> {
    // A view's column numbers start over each time it is replaced.
    if source.is_view || source.name != loaded.source {
        return Vec::new();
    }
    let mut renamed = Vec::new();
    for (index, column) in columns.iter().enumerate() {
        let Some(previous_name) = find_previous_name(source, columns, index, loaded, is_captured) else { continue };
        let copies: Vec<_> = loaded.list_copied_columns().filter(|old| old.source == previous_name).collect();
        if previous_name != column.name || copies.len() > 1 {
            renamed.extend(copies.into_iter().map(|loaded| Renamed { column, loaded }));
        }
    }
    renamed
}

/// The source name that `columns[index]` had at the last load; `None` if it was not loaded.
fn find_previous_name<'a>(
    source: &Table,
    columns: &[Column],
    index: usize,
    loaded: &'a TableMetadata,
    is_captured: bool,
) -> Option<&'a str> {
    let column = &columns[index];
    if let Some(old) = loaded.list_copied_columns().find(|old| old.source == column.name) {
        return (old.id == column.id).then_some(&old.source);
    }
    if column.id != 0 {
        // A table that was dropped and created again may number its columns in another way.
        let is_renumbered = |old: &ColumnMetadata| {
            let same_name = source.columns.iter().find(|other| other.name == old.source);
            same_name.is_some_and(|other| other.id != old.id && other.id <= loaded.max_column_id)
        };
        let old = loaded.list_copied_columns().find(|old| old.id == column.id)?;
        return (!loaded.columns.iter().any(is_renumbered)).then_some(&old.source);
    }
    // SQLite has no column numbers. It refuses to drop a column that a capture trigger reads, so the position serves.
    if !is_captured {
        return None;
    }
    let mut previous: Vec<_> = loaded.list_copied_columns().collect();
    previous.dedup_by_key(|old| &old.source);
    let is_gone = |old: &ColumnMetadata| source.columns.iter().all(|other| other.name != old.source);
    let is_new = |column: &Column| previous.iter().all(|old| old.source != column.name);
    let is_same_column = |(old, column): (&&ColumnMetadata, &Column)| {
        old.source == column.name || is_gone(old) && is_new(column) && old.native == column.native
    };
    if previous.len() > columns.len() || !previous.iter().zip(columns).all(is_same_column) {
        return None;
    }
    previous.get(index).map(|old| old.source.as_str())
}

/// `loaded` with today's source names in its key, so that a renamed key column does not count as another key.
pub fn follow_renamed_key(loaded: &TableMetadata, target: &Target) -> TableMetadata {
    let key_fields = || target.get_natural_key().into_iter().map(|index| &target.fields[index]);
    let previous_key = join_list(key_fields(), |field| {
        let is_renamed = |old: &&ColumnMetadata| old.name == field.column.name && target.renamed.contains(&old.name);
        loaded.columns.iter().find(is_renamed).map_or(&field.source_column.name, |old| &old.source).clone()
    });
    let mut followed = loaded.clone();
    if let Some(key) = followed.structure.get_mut("key").filter(|key| **key == previous_key) {
        *key = join_list(key_fields(), |field| field.source_column.name.clone());
    }
    followed
}

/// A warning for each source column that is loaded under both an old name and its new one.
pub fn describe_renames(target: &Target) -> Vec<String> {
    let mut warnings = Vec::new();
    for field in target.fields.iter().filter(|field| target.renamed.contains(&field.column.name)) {
        let (old_name, new_name) = (&field.column.name, &field.source_column.name);
        let has_copy = target
            .fields
            .iter()
            .any(|other| other.source_column == field.source_column && other.column.name == *new_name);
        if has_copy && old_name != new_name {
            warnings.push(format!(
                "`{old_name}` of {} was renamed to `{new_name}`, and {} gets both columns; choose one with \
                 rename = {{ \"{new_name}\" = \"{old_name}\" }} or rename = {{ \"{new_name}\" = \"{new_name}\" }}",
                target.source, target.name
            ));
        }
    }
    warnings
}

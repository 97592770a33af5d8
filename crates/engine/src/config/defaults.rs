//! Merges `[defaults]` into each `[[table]]`.
//!
//! Invariant: a table's own key wins, and a default that has no meaning for a table is not applied to it.

use std::collections::HashMap;

use nightload_core::model::CaptureMethod;
use toml::de::{DeTable, DeValue};

use super::{DeletePolicy, TableConfig};

/// The key whose entries are merged one by one.
const METADATA_COLUMNS: &str = "columns";

/// Returns the keys that each table has inherited, by the table's offset in the file.
pub fn merge_defaults(document: &mut DeTable<'_>) -> HashMap<usize, Vec<String>> {
    let mut inherited_keys = HashMap::new();
    let Some(defaults) = document.get("defaults").and_then(|section| section.get_ref().as_table()).cloned() else {
        return inherited_keys;
    };
    let Some(DeValue::Array(tables)) = document.get_mut("table").map(|tables| tables.get_mut()) else {
        return inherited_keys;
    };
    for table in tables.iter_mut() {
        let offset = table.span().start;
        let DeValue::Table(table) = table.get_mut() else { continue };
        let mut keys = add_missing_entries(table, &defaults);
        let default_columns = defaults.get(METADATA_COLUMNS).and_then(|columns| columns.get_ref().as_table());
        if let Some(default_columns) = default_columns
            && let Some(DeValue::Table(columns)) = table.get_mut(METADATA_COLUMNS).map(|columns| columns.get_mut())
        {
            let entries = add_missing_entries(columns, default_columns);
            keys.extend(entries.iter().map(|entry| format!("{METADATA_COLUMNS}.{entry}")));
        }
        inherited_keys.insert(offset, keys);
    }
    inherited_keys
}

/// Returns the keys that were added.
fn add_missing_entries<'i>(table: &mut DeTable<'i>, defaults: &DeTable<'i>) -> Vec<String> {
    let mut keys = Vec::new();
    for (key, value) in defaults {
        if !table.contains_key(key) {
            table.insert(key.clone(), value.clone());
            keys.push(key.get_ref().to_string());
        }
    }
    keys
}

impl TableConfig {
    /// Whether `key`, or the key that it is an entry of, comes from `[defaults]`.
    pub fn is_inherited(&self, key: &str) -> bool {
        let parent_key = key.split_once('.').map_or(key, |(parent_key, _)| parent_key);
        self.inherited_keys.iter().any(|inherited| inherited == key || inherited == parent_key)
    }

    /// Whether other tables have the same value for `key`, through `[defaults]` or a wildcard.
    pub fn is_shared(&self, key: &str) -> bool {
        self.wildcard.is_some() || self.is_inherited(key)
    }

    pub(super) fn remove_inapplicable_defaults(&mut self) {
        if self.has_query() {
            self.reset_inherited("where", |table| &mut table.filter);
            self.reset_inherited("join", |table| &mut table.join);
            self.reset_inherited("select", |table| &mut table.select);
            self.reset_inherited("history_from", |table| &mut table.history_from);
        }
        if self.calendar.is_some() {
            self.reset_inherited("key", |table| &mut table.key);
            self.reset_inherited("capture", |table| &mut table.capture);
            self.reset_inherited("types", |table| &mut table.types);
            self.reset_inherited("surrogate_key", |table| &mut table.surrogate_key);
            self.reset_inherited("history", |table| &mut table.history);
            self.reset_inherited("lookup", |table| &mut table.lookup);
            self.reset_inherited("join", |table| &mut table.join);
            self.reset_inherited("select", |table| &mut table.select);
            self.reset_inherited("where", |table| &mut table.filter);
            self.reset_inherited("before", |table| &mut table.before);
            self.reset_inherited("after", |table| &mut table.after);
        }
        if self.source.is_empty() || self.select.is_some() {
            self.reset_inherited("exclude", |table| &mut table.exclude);
            self.reset_inherited("rename", |table| &mut table.rename);
            self.reset_inherited("add", |table| &mut table.add);
            self.reset_inherited("new_columns", |table| &mut table.new_columns);
        }
        if self.capture != CaptureMethod::Timestamp {
            self.reset_inherited("cursor", |table| &mut table.cursor);
            self.reset_inherited("lookback", |table| &mut table.lookback);
        }
        if !self.history.is_on() {
            self.reset_inherited("open_until", |table| &mut table.open_until);
            self.reset_inherited("overwrite", |table| &mut table.overwrite);
            self.reset_inherited("history_from", |table| &mut table.history_from);
            self.reset_inherited("columns.valid_from", |table| &mut table.columns.valid_from);
            self.reset_inherited("columns.valid_to", |table| &mut table.columns.valid_to);
            self.reset_inherited("columns.is_current", |table| &mut table.columns.is_current);
        }
        if self.deletes() != DeletePolicy::Soft {
            self.reset_inherited("columns.is_deleted", |table| &mut table.columns.is_deleted);
            self.reset_inherited("columns.deleted_at", |table| &mut table.columns.deleted_at);
        }
    }

    fn reset_inherited<T: Default>(&mut self, key: &str, get_setting: fn(&mut Self) -> &mut T) {
        if self.is_inherited(key) {
            *get_setting(self) = T::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::config::DeletePolicy;
    use crate::test_model::TestModel;

    #[test]
    fn defaults_fill_in_the_keys_that_apply() {
        let bound = TestModel::bind(
            "[defaults]\ndeletes = 'soft'\nexclude = 'name'\nopen_until = '9999-12-31'\n\
             columns = { is_deleted = 'gone', valid_from = 'since' }\n\
             [[table]]\nsource = 'orders'\ndeletes = 'hard'\n\
             [[table]]\nsource = 'customers'\nhistory = true\ncolumns.valid_to = 'until'\n\
             [[table]]\nsource = 'regions'\nselect = { id = 'id', name = 'name' }",
        )
        .unwrap();
        let list_names = |index: usize| {
            let columns = bound.model.targets[index].list_columns();
            let mut names: Vec<_> = columns.into_iter().map(|column| column.name).collect();
            names.sort();
            names.join(" ")
        };
        assert_eq!(bound.model.targets[0].deletes, DeletePolicy::Hard);
        assert_eq!(list_names(0), "amount customer_id id placed_at");
        assert_eq!(list_names(1), "deleted_at gone id is_current region_id since until");
        assert_eq!(list_names(2), "deleted_at gone id name");
    }

    #[test]
    fn an_invalid_default_is_reported_once_with_its_own_line() {
        for (setting, expected) in [("deletes = 'sfot'", "did you mean `soft`?"), ("key = 'code'", "no column `code`")]
        {
            let tables = format!("[defaults]\n{setting}\n[[table]]\nsource = 'orders'");
            let error = TestModel::bind(&tables).map(drop).unwrap_err().to_string();
            assert!(error.starts_with("shop.toml:5: ") && error.contains(expected), "{error}");
            assert!(!error.contains("more"), "{error}");
        }
    }
}

//! Tracks a connection's temporary tables, so that they are reused rather than created again.
//!
//! Invariant: a table is reused only if it is known to exist with the requested definition.

use std::collections::BTreeMap;

use nightload_core::model::TableName;

#[derive(Default)]
pub struct TemporaryTableCache {
    tables: BTreeMap<TableName, CachedTable>,
}

struct CachedTable {
    /// The SQL that created it. `None` if it may have been altered or dropped since.
    definition: Option<String>,
    may_have_rows: bool,
}

/// What the caller must do to get an empty table with the requested definition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Preparation {
    Create,
    /// Drop it if it exists, and then create it.
    Recreate,
    Truncate,
    Reuse,
}

impl TemporaryTableCache {
    /// Records that `table` is about to be filled.
    pub fn acquire_table(&mut self, table: &TableName, definition: &str) -> Preparation {
        let entry = CachedTable { definition: Some(definition.to_owned()), may_have_rows: true };
        match self.tables.insert(table.clone(), entry) {
            None => Preparation::Create,
            Some(cached) if cached.definition.as_deref() != Some(definition) => Preparation::Recreate,
            Some(cached) if cached.may_have_rows => Preparation::Truncate,
            Some(_) => Preparation::Reuse,
        }
    }

    /// Every table that may exist.
    pub fn list_tables(&self) -> impl ExactSizeIterator<Item = &TableName> {
        self.tables.keys()
    }

    #[cfg(feature = "sqlserver")]
    pub fn list_filled_tables(&self) -> impl Iterator<Item = &TableName> {
        self.tables.iter().filter(|(_, cached)| cached.may_have_rows).map(|(table, _)| table)
    }

    pub fn mark_all_empty(&mut self) {
        self.tables.values_mut().for_each(|cached| cached.may_have_rows = false);
    }

    /// Does nothing if `table` is not in the cache.
    #[cfg(feature = "sqlserver")]
    pub fn invalidate_definition(&mut self, table: &TableName) {
        if let Some(cached) = self.tables.get_mut(table) {
            cached.definition = None;
        }
    }

    pub fn invalidate_all_definitions(&mut self) {
        self.tables.values_mut().for_each(|cached| cached.definition = None);
    }

    pub fn clear(&mut self) {
        self.tables.clear();
    }
}

#[cfg(all(test, feature = "postgres", feature = "sqlserver"))]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_reused_only_with_a_known_and_equal_definition() {
        let table = TableName::new_temporary("stage");
        let mut cache = TemporaryTableCache::default();
        assert_eq!(cache.acquire_table(&table, "a"), Preparation::Create);
        assert_eq!(cache.acquire_table(&table, "a"), Preparation::Truncate);
        cache.mark_all_empty();
        assert_eq!(cache.acquire_table(&table, "a"), Preparation::Reuse);
        assert_eq!(cache.acquire_table(&table, "b"), Preparation::Recreate);
        cache.invalidate_definition(&table);
        assert_eq!(cache.acquire_table(&table, "b"), Preparation::Recreate);
    }
}

//! Finds the plain copies that queries can read in place of replicas.
//!
//! Invariant: such a copy has exactly the source's rows, one for each key, and is written only through its stage.

use std::collections::HashSet;

use nightload_core::model::{Conversion, Table, TableName};

use super::{Binder, PackageIndex};
use crate::config::{DeletePolicy, ErrorPolicy};
use crate::plan::Target;
use crate::plan::model::Field;
use crate::plan::select::{LoweredQueries, SharedCopy};

impl Binder<'_> {
    /// `targets` has the target of each `[[table]]`, with its existing table.
    pub(super) fn list_shared_copies(
        &self,
        targets: &[Target],
        queries: &LoweredQueries,
        package_index: &PackageIndex<'_>,
    ) -> Vec<SharedCopy> {
        let quarantines_query = |index: usize| {
            self.get_config(index).query.is_some() && self.package.get_error_policy(index) == ErrorPolicy::Quarantine
        };
        // Without indexes, a narrow replica is cheaper to read. Only a replica keeps the old version of a bad row.
        if !self.dialect.has_indexes() || (0..targets.len()).any(quarantines_query) {
            return Vec::new();
        }
        // The deletes of a table that a foreign key refers to are deferred until after the blocks are evaluated.
        let foreign_keys = targets.iter().flat_map(|target| &target.existing).flat_map(|table| &table.foreign_keys);
        let referenced_tables: HashSet<_> = foreign_keys.map(|key| &key.parent).collect();
        // A copy would have to wait for each source that its readers wait for.
        let cross_source_tables = self.list_cross_source_tables(queries);
        let describe_copy = |target: &Target| {
            let is_dimension = package_index.dimensions.contains(&target.config_index);
            let is_shared = self.is_exact_copy(target) && !is_dimension && !referenced_tables.contains(&target.name);
            let input =
                target.get_input().filter(|_| is_shared && !cross_source_tables.contains(&target.source))?.clone();
            let fields = target.fields.iter().filter(|field| is_unchanged_field(field, target.existing.as_ref()));
            let columns = fields.map(|field| field.column.clone()).collect();
            Some(SharedCopy { config_index: target.config_index, input, columns })
        };
        targets.iter().filter_map(describe_copy).collect()
    }

    /// The source tables that a query reads together with those of another source.
    fn list_cross_source_tables<'q>(&'q self, queries: &'q LoweredQueries) -> HashSet<&'q TableName> {
        let mut cross_source_tables = HashSet::new();
        for config_index in (0..self.package.tables.len()).filter(|index| queries.find_root(*index).is_some()) {
            let tables = self.list_read_tables(queries, config_index);
            if tables.iter().any(|table| table.source_name != tables[0].source_name) {
                cross_source_tables.extend(tables);
            }
        }
        cross_source_tables
    }

    /// The source tables of the `[[table]]` at `config_index`, and of those that it reads by `ref` at any depth.
    fn list_read_tables<'q>(&'q self, queries: &'q LoweredQueries, config_index: usize) -> Vec<&'q TableName> {
        let mut tables = Vec::new();
        let mut visited_indexes = HashSet::new();
        let mut pending_indexes = vec![config_index];
        while let Some(index) = pending_indexes.pop() {
            if !visited_indexes.insert(index) {
                continue;
            }
            let config = self.get_config(index);
            let texts = config.join.values().map(|join| &join.source).chain([&config.source]);
            tables.extend(texts.filter_map(|text| self.sources.get(text)).map(|table| &table.name));
            if let Some(root) = queries.find_root(index) {
                tables.extend(&root.named_inputs.sources);
                pending_indexes.extend(&root.named_inputs.references);
            }
        }
        tables
    }

    fn is_exact_copy(&self, target: &Target) -> bool {
        let is_owned =
            target.existing.is_none() || self.table_metadata.get(&target.name).is_some_and(|stored| stored.is_owned);
        let has_all_rows = target.deletes != DeletePolicy::Ignore
            && self.get_config(target.config_index).keep.is_none()
            && self.package.get_error_policy(target.config_index) != ErrorPolicy::Quarantine;
        let has_exact_key = !target.is_keyless()
            && !target.has_weak_key()
            && !target.merges_keys()
            && target.list_key_fields().all(|field| field.source_column.has_unique_representation());
        // A trigger can store other values than those that were staged.
        let has_triggers = target.existing.as_ref().is_some_and(|table| table.has_triggers);
        let is_plain = !target.history && !target.has_hooks() && !has_triggers && target.lookups.is_empty();
        target.get_captured_table_index().is_some() && is_owned && has_all_rows && has_exact_key && is_plain
    }
}

/// Whether `field` has the name and the values of its source column, also in the `existing` table.
fn is_unchanged_field(field: &Field, existing: Option<&Table>) -> bool {
    let Field { column, source_column, .. } = field;
    let mut existing_columns = existing.into_iter().flat_map(|table| &table.columns);
    let stored = existing_columns.find(|stored| stored.name.eq_ignore_ascii_case(&column.name));
    field.conversion == Conversion::Exact
        && column.name == source_column.name
        && stored.is_none_or(|stored| stored.name == column.name && stored.ty.has_same_category(column.ty))
}

//! Fits a target's normalized columns to the table that the warehouse has.

use nightload_core::model::TextComparison;
use nightload_core::sql::{Expr, Statement, TableAlias};
use nightload_core::{Error, Result};

use super::SchemaDiff;
use crate::plan::bind::KeyEquality;
use crate::plan::model::Target;

impl SchemaDiff<'_> {
    /// Lists in `SchemaMigration::normalize` the new normalized fields that can be computed from a column of the table.
    pub fn plan_normalized_fields(&mut self, target: &Target) -> Result<()> {
        for (index, original_index) in &target.normalized_fields {
            // The stored times may be rounded, so the copy is read from the source.
            if target.is_time_copy(*index) && self.loaded.is_some() {
                continue;
            }
            let field = &target.fields[*index];
            let original = &target.fields[*original_index];
            let is_stored = |name: &str| matches!(self.table.find_column(name), Ok(Some(_)));
            let mut loaded_columns = self.loaded.iter().flat_map(|loaded| &loaded.columns);
            let is_current = is_stored(&field.column.name) && loaded_columns.any(|old| old.name == field.column.name);
            if field.is_stored && !is_current && is_stored(&original.column.name) {
                self.migration.normalize.push(*index);
            }
        }
        self.follow_key_equality(target)
    }

    /// Reconciles a table whose key, or whose dimension's key, the source now compares differently. Refuses a change
    /// that could split the versions or the facts of one key.
    fn follow_key_equality(&mut self, target: &Target) -> Result<()> {
        let stored_collations = self.loaded.and_then(|loaded| loaded.key_equality.collations.clone());
        let is_inferred = stored_collations.is_none();
        let Some(previous) = stored_collations.or_else(|| self.infer_changed_collations(target)) else {
            return Ok(());
        };
        let is_new_digest = |index: &usize| {
            let rule = target.fields[*index].source_column.normalization.as_ref();
            self.migration.normalize.contains(index) && rule.is_some_and(|rule| !rule.key.has_unique_representation())
        };
        // Facts notice a new digest in their own columns. A replica is started afresh, for the tables that join it.
        let is_plain_copy = !target.history && target.metadata_columns.surrogate_key.is_none();
        let can_follow = is_plain_copy || target.replica.is_none() && target.key.iter().any(is_new_digest);
        let lookup_indexes = 0..target.lookups.len();
        let relinked: Vec<_> =
            lookup_indexes.filter(|index| target.lookups[*index].on.iter().any(is_new_digest)).collect();
        self.migration.needs_reconcile |= !relinked.is_empty();
        self.migration.relinked.extend(relinked);

        if KeyEquality::from_target(target).collations.as_ref() == Some(&previous) {
            return Ok(());
        }
        self.migration.needs_reconcile = true;
        // A fact of format 1 cannot tell this change from the digest that every upgraded fact gets.
        self.migration.has_new_key_equality = is_inferred;
        // A key that was compared exactly has one spelling in all of its rows.
        if previous.is_empty() && can_follow {
            return Ok(());
        }
        Err(Error::setup(
            format!(
                "the key of {} has another collation or type, so the loaded keys compare differently",
                target.source
            ),
            format!("undo the change, or start the table afresh with `nightload reload --replace {}`", target.name),
        ))
    }

    /// Format 1 stored only the types of a key. If one of them compared differently than today's type does, returns
    /// those that were not exact.
    fn infer_changed_collations(&self, target: &Target) -> Option<Vec<String>> {
        let mut inexact_types = Vec::new();
        let mut is_changed = false;
        for field in target.get_natural_key().into_iter().map(|index| &target.fields[index]) {
            let source = &field.source_column;
            let loaded = self.find_loaded_column(&field.column.name).filter(|_| !source.is_dynamically_typed)?;
            let comparison = TextComparison::from_type_name(&loaded.native);
            is_changed |= comparison != TextComparison::from_type_name(&source.native);
            if !comparison.is_exact() {
                inexact_types.push(loaded.native.clone());
            }
        }
        is_changed.then_some(inexact_types)
    }

    /// Fills each new copy of a time from the stored column before that is rounded, for the rows that the source lacks.
    pub fn fill_time_copies(&mut self, target: &Target) {
        for (index, original_index) in &target.normalized_fields {
            let copy = &target.fields[*index].column.name;
            let original = &target.fields[*original_index].column.name;
            if !target.is_time_copy(*index) || self.find_loaded_column(original).is_none() {
                continue;
            }
            let alterations = &mut self.migration.alterations;
            let adds_copy = |statement: &Statement| matches!(statement, Statement::AddColumn { column, .. } if column.name == *copy);
            if let Some(position) = alterations.iter().position(adds_copy) {
                let addition = alterations.remove(position);
                let set = vec![(copy.clone(), TableAlias::TARGET.named(original))];
                let update = Statement::Update { table: self.table.name.clone(), from: None, set, filter: Expr::TRUE };
                alterations.splice(..0, [addition, update]);
            }
        }
    }

    /// Lets the original key columns hold NULL if the source's do, and forgets the indexes that will be dropped.
    pub fn release_original_key(&mut self, target: &mut Target) {
        for index in target.key.clone() {
            let original_index = target.get_original_index(index);
            let original = &mut target.fields[original_index];
            if original_index != index
                && target.has_irregular_keys
                && original.source_column.nullable
                && !original.column.nullable
            {
                original.column.nullable = true;
                let (table, column) = (self.table.name.clone(), original.column.clone());
                self.migration.alterations.push(Statement::AlterColumn { table, column });
            }
            if let Some(table) = target.existing.as_mut().filter(|_| self.migration.normalize.contains(&index)) {
                table.indexes.retain(|table_index| !table_index.columns.contains(&original.column.name));
            }
        }
    }
}

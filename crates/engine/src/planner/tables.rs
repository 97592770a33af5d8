//! Plans each target's migration and metadata.
//!
//! Invariant: a table whose rows cannot follow a change is recreated only if nightload created it, and either the user
//! has asked for that or it is a replica.

use nightload_core::model::TableName;
use nightload_core::{ErrorKind, Result};

use super::masks::{require_no_masked_input, require_no_unwritten_clear_column, require_same_masks};
use super::plan::select_targets;
use super::{Planner, TablePlan, column_types};
use crate::config::Diagnostics;
use crate::migration::{SchemaMigration, diff_schemas, plan_adoption, plan_replacement};
use crate::plan::bind::bind_keep;
use crate::plan::renames::follow_renamed_key;
use crate::plan::{Model, TableMetadata, Target};

/// A target with the names and types that its table will have, and how that table gets there.
struct MigratedTarget {
    target: Target,
    migration: SchemaMigration,
    metadata: TableMetadata,
}

impl Planner<'_> {
    /// Also gives the columns of each target their names and types in its existing table, and binds `keep`.
    pub(super) fn plan_tables(
        &mut self,
        model: &mut Model,
        replace: Option<&[String]>,
        diagnostics: &Diagnostics,
    ) -> Result<Vec<TablePlan>> {
        let names = model.list_target_names();
        let selection = match replace {
            Some(replaced_names) => select_targets(model, replaced_names)?,
            None => vec![false; names.len()],
        };
        let mut tables = Vec::new();
        for (target, is_selected) in model.targets.iter_mut().zip(selection) {
            // A replica is shared, and is only ever reconciled.
            let is_replaced = is_selected && target.replica.is_none();
            let config_index = target.config_index;
            let location = self.package.locate_table(config_index);
            // An incomplete target would seem to differ from what was loaded.
            let migrated = if diagnostics.has_table_errors(config_index) {
                None
            } else {
                let result = self.plan_migration(target, &names, is_replaced);
                diagnostics.collect_error(config_index, result.map_err(|error| location.add_location("target", error)))
            };
            let migrated = migrated.unwrap_or_else(|| self.skip_migration(target.clone(), &names));
            *target = migrated.target;
            let mut table = TablePlan { migration: migrated.migration, metadata: migrated.metadata, is_replaced };
            table.metadata.original_source =
                self.table_metadata.get(&target.name).and_then(|stored| stored.original_source.clone());
            self.plan_column_lists(target, &mut table, diagnostics);
            tables.push(table);

            let keep = self.package.tables[config_index].get_ref().keep.as_deref();
            if let Some(keep) = keep.filter(|_| target.replica.is_none() && !target.fields.is_empty()) {
                let result = bind_keep(self.store.dialect, target, keep).and_then(|()| self.validate_keep(target));
                diagnostics.collect_error(config_index, result.map_err(|error| location.add_location("keep", error)));
            }
        }
        Ok(tables)
    }

    fn plan_migration(&mut self, target: &Target, names: &[TableName], is_replaced: bool) -> Result<MigratedTarget> {
        let stored = self.table_metadata.get(&target.name).filter(|_| target.existing.is_some());
        let result = self.compare_with_existing(target, names, stored).and_then(|migrated| {
            column_types::require_stored_values_fit(self.warehouse, &migrated.target, &migrated.migration.retyped)?;
            Ok(migrated)
        });
        match (result, stored) {
            (Err(error), _) if !matches!(error.kind, ErrorKind::Setup | ErrorKind::InvalidData) => Err(error),
            (Err(_), Some(stored)) if stored.is_owned && (is_replaced || target.replica.is_some()) => {
                Ok(self.skip_migration(plan_replacement(target, stored)?, names))
            }
            // A new table has its columns in their usual order, which an edit in place cannot give it.
            (Ok(migrated), Some(stored)) if is_replaced && migrated.migration.rebuilds_key_index => {
                Ok(self.skip_migration(plan_replacement(target, stored)?, names))
            }
            (Err(_), Some(stored)) if self.is_disposable_query(target, stored) => {
                Ok(self.skip_migration(plan_replacement(target, stored)?, names))
            }
            // The table is adopted again.
            (Err(_), Some(_)) if is_replaced => self.compare_with_existing(target, names, None),
            (result, _) => result,
        }
    }

    fn skip_migration(&self, target: Target, names: &[TableName]) -> MigratedTarget {
        let metadata = TableMetadata::from_target(&target, self.package, names, &self.store.schema);
        MigratedTarget { target, migration: SchemaMigration::default(), metadata }
    }

    fn compare_with_existing(
        &self,
        original: &Target,
        names: &[TableName],
        stored: Option<&TableMetadata>,
    ) -> Result<MigratedTarget> {
        if let Some(stored) = stored {
            require_same_masks(original, stored, &original.name.to_string())?;
            require_no_unwritten_clear_column(original, stored)?;
            require_no_masked_input(self.package, original, stored)?;
        }
        let mut target = original.clone();
        let migration = match &original.existing {
            Some(table) if stored.is_none() => plan_adoption(self.store.dialect, self.package, &mut target, table),
            Some(table) => diff_schemas(self.store.dialect, &mut target, table, stored),
            None => Ok(SchemaMigration::default()),
        };
        let mut metadata = TableMetadata::from_target(&target, self.package, names, &self.store.schema);
        // A changed structure is reported first, since it may be why the schemas differ.
        if let Some(stored) = stored {
            follow_renamed_key(stored, &target).require_same_structure(&metadata, &target.name)?;
        }
        let mut migration = migration.map_err(|error| error.add_context(&target.name))?;
        if let Some(stored) = stored {
            migration.relinked.extend(stored.find_edited_lookups(&metadata, &target));
            migration.needs_reconcile |=
                stored.logic_hash != metadata.logic_hash || stored.auxiliary_tables != metadata.auxiliary_tables;
            metadata.capture_fingerprint = stored.capture_fingerprint.clone();
            metadata.cursor = stored.cursor.clone();
            metadata.cursor_tokens = stored.cursor_tokens.clone();
        }
        migration.relinked.sort_unstable();
        migration.relinked.dedup();
        Ok(MigratedTarget { target, migration, metadata })
    }
}

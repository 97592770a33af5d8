//! Prepares the replicas of an edited package for the pending log, so that derived tables keep its versions.
//!
//! Invariant: before that log is applied, a replica's new column has its value at the checkpoint if a plain copy stored
//! it, and otherwise its current value. A logged change that lacks the column gets the current value too.

use nightload_core::model::Column;
use nightload_core::sql::Relation;

use crate::apply::ChangeApplier;
use crate::planner::{FormerCopy, Plan};
use crate::state::TableMetadataMap;

pub struct ReplicaSeeder<'a> {
    pub plan: &'a Plan,
    pub stored: &'a TableMetadataMap,
    pub former_copies: &'a [FormerCopy],
}

impl ReplicaSeeder<'_> {
    /// Whether the replica at `index` is new, and gets a former copy's rows until its work table replaces them.
    pub fn is_seeded(&self, index: usize) -> bool {
        self.plan.model.targets[index].existing.is_none() && self.list_copies(index).next().is_some()
    }

    /// Fills the new columns of the replica at `index`, which exists or is seeded, and whose work table is complete.
    pub fn seed_replica(&self, applier: &mut ChangeApplier<'_>, index: usize) {
        let builder = applier.get_builder(index);
        let replica = builder.target;
        let migration = &self.plan.tables[index].migration;
        let mut live_fields = migration.backfill.clone();
        if let Some(copy_index) = self.list_copies(index).next().filter(|_| self.is_seeded(index)) {
            let (keys, statements) = builder.read_copy_rows(copy_index, &[]);
            applier.add_statements(statements);
            applier.add_statements(builder.create_replica_with_keys(&keys));
            let key_indexes = replica.list_key_indexes();
            live_fields = (0..replica.fields.len()).filter(|field| !key_indexes.contains(field)).collect();
        }

        let current_rows = Relation::from(replica.get_work_table());
        for (fields, in_every_version) in [(&migration.backdated, true), (&live_fields, false)] {
            applier.add_statements(builder.backfill_columns(&current_rows, fields, in_every_version));
            for copy_index in self.list_copies(index) {
                let columns = self.find_copied_columns(index, fields, copy_index);
                if !columns.is_empty() {
                    let (rows, statements) = builder.read_copy_rows(copy_index, &columns);
                    let copied_fields: Vec<_> = columns.iter().map(|(field, _)| *field).collect();
                    applier.add_statements(statements);
                    applier.add_statements(builder.backfill_columns(&rows, &copied_fields, in_every_version));
                }
            }
        }
        live_fields.retain(|field| self.is_unlogged(index, *field));
        applier.targets[index].unlogged_fields = live_fields;
    }

    fn list_copies(&self, replica_index: usize) -> impl Iterator<Item = usize> {
        let copies = self.former_copies.iter().filter(move |copy| copy.replica_index == replica_index);
        copies.map(|copy| copy.target_index)
    }

    /// Those of the replica's `fields` that the target `copy_index` has loaded, each with its column's name there.
    fn find_copied_columns(&self, replica_index: usize, fields: &[usize], copy_index: usize) -> Vec<(usize, &str)> {
        let replica = &self.plan.model.targets[replica_index];
        let copy = &self.plan.model.targets[copy_index];
        let Some((table, metadata)) = copy.existing.as_ref().zip(self.stored.get(&copy.name)) else {
            return Vec::new();
        };
        let key_indexes = replica.list_key_indexes();
        let find_column = |field_index: usize| -> Option<&Column> {
            // Every field of a replica is stored, so the indexes agree.
            let expected = &self.plan.tables[replica_index].metadata.columns[field_index];
            let loaded = metadata.columns.iter().find(|loaded| {
                (&loaded.source, loaded.id, &loaded.native) == (&expected.source, expected.id, &expected.native)
            })?;
            // The migration has run, and may have given the column another type.
            let mut columns = copy.list_data_columns().chain(&table.columns);
            let column = columns.find(|column| column.name == loaded.name)?;
            column.ty.has_same_category(replica.fields[field_index].column.ty).then_some(column)
        };
        let other_fields = fields.iter().copied().filter(|field| !key_indexes.contains(field));
        other_fields.filter_map(|field| Some((field, find_column(field)?.name.as_str()))).collect()
    }

    /// Whether pending changes may lack the replica's field at `field_index`.
    fn is_unlogged(&self, replica_index: usize, field_index: usize) -> bool {
        let replica = &self.plan.model.targets[replica_index];
        let column = replica.fields[field_index].source_column.get_original();
        let mut readers = self
            .stored
            .values()
            .filter(|metadata| metadata.source == replica.source && metadata.capture_fingerprint.is_some());
        // A dynamically typed source is captured by triggers, which log only the columns that were being loaded.
        if column.is_dynamically_typed {
            return readers.all(|reader| reader.columns.iter().all(|loaded| loaded.source != column.name));
        }
        // Without an id, the column may be of any age.
        readers.all(|reader| column.id == 0 || column.id > reader.max_column_id)
    }
}

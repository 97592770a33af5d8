//! `Action::MigrateSchema`: the changes to warehouse tables that need no rows from the source.
//!
//! Invariant: a table's DDL and its metadata commit in one transaction.

use std::collections::HashSet;

use nightload_core::Result;
use nightload_core::connector::query_records;
use nightload_core::model::Type;
use nightload_core::sql::{Statement, TableKind};

use super::context::LoadContext;
use super::inspect::CaptureAssessment;
use crate::apply::{LoadTransaction, drop_key_indexes, prepare_normalized_fields, request_reconcile};
use crate::plan::MetadataRole;
use crate::plan::Target;
use crate::planner::Plan;
use crate::sqlgen::{MAX_BATCH_ID, PlannedStatement, StatementBuilder};
use crate::state::TableMetadataMap;

pub fn migrate_schema(context: &mut LoadContext<'_, '_>, plan: &Plan, assessment: &CaptureAssessment) -> Result<()> {
    let mut transaction = LoadTransaction::new(&mut context.session.warehouse_session, context.run_log, plan);
    let migration = stage_migration(&mut transaction, plan)?;
    migration.commit(transaction, assessment.build_table_metadata(plan))
}

/// A migration whose statements are part of an open transaction.
#[must_use]
pub struct StagedMigration<'a> {
    plan: &'a Plan,
    /// The targets whose rows may have been matched wrongly before they had normalized columns.
    suspect_targets: Vec<usize>,
}

/// Adds the plan's DDL to `transaction`. It must precede the transaction's other changes.
pub fn stage_migration<'a>(transaction: &mut LoadTransaction<'_>, plan: &'a Plan) -> Result<StagedMigration<'a>> {
    let suspect_targets = prepare_normalized_fields(&mut transaction.applier, plan, transaction.package)?;
    drop_key_indexes(&mut transaction.applier)?;
    skip_used_batch_ids(transaction)?;
    let statements = build_migration_statements(transaction, plan);
    transaction.applier.add_statements(statements);
    remove_quoted_values(transaction, plan)?;
    Ok(StagedMigration { plan, suspect_targets })
}

impl StagedMigration<'_> {
    /// Commits `transaction`, with `metadata` as that of the package's tables.
    pub fn commit(self, transaction: LoadTransaction<'_>, mut metadata: TableMetadataMap) -> Result<()> {
        self.plan.notices.iter().for_each(|notice| log::warn!("{notice}"));
        request_reconcile(self.plan, &self.suspect_targets, transaction.table_metadata(), &mut metadata);
        transaction.commit(Some(metadata))
    }
}

/// If a source column has a new mask, removes the errors and rejects that may quote its clear values.
fn remove_quoted_values(transaction: &mut LoadTransaction<'_>, plan: &Plan) -> Result<()> {
    let stored = transaction.table_metadata();
    let mut masked_columns = HashSet::new();
    for metadata in stored.values() {
        let columns = metadata.source_columns.iter().filter(|column| column.is_masked);
        masked_columns.extend(columns.map(|column| (&metadata.source, &column.name)));
    }
    let has_new_mask = |target: &&Target| {
        let mut columns = target.get_input().into_iter().flat_map(|input| &input.table.columns);
        columns.any(|column| column.mask.is_some() && !masked_columns.contains(&(&target.source, &column.name)))
    };
    let targets: Vec<_> = plan.model.targets.iter().filter(has_new_mask).collect();
    if targets.is_empty() {
        return Ok(());
    }
    // A table that has never been loaded can have failed, but has no rejects.
    let loaded_sources: HashSet<_> = stored.values().map(|metadata| &metadata.source).collect();
    let was_loaded =
        |target: &&Target| loaded_sources.contains(&target.source) || transaction.checkpoint().has_released(target);
    if targets.iter().any(was_loaded) {
        transaction.applier.add_statement(transaction.store.build_replaced_reject_removal());
    }
    transaction.redact_past_errors()
}

/// Keeps `batch_id` growing in a table whose column another package or tool has filled.
fn skip_used_batch_ids(transaction: &mut LoadTransaction<'_>) -> Result<()> {
    for (index, target) in transaction.applier.plan.model.targets.iter().enumerate() {
        let stored = transaction.table_metadata().get(&target.name);
        if stored.is_some_and(|stored| stored.has_role(MetadataRole::BatchId)) {
            continue;
        }
        let applier = &mut transaction.applier;
        let Some(query) = applier.get_builder(index).select_max_batch_id() else { continue };
        for row in query_records(applier.get_warehouse()?, &[(MAX_BATCH_ID, Type::Int64)], &query)? {
            applier.batch_id = applier.batch_id.max(row.parse::<i64>(0)?.saturating_add(1));
        }
    }
    Ok(())
}

/// Alters existing targets, their indexes and their auxiliary tables to match the plan.
fn build_migration_statements(transaction: &LoadTransaction<'_>, plan: &Plan) -> Vec<PlannedStatement> {
    let stored = transaction.table_metadata();
    let mut statements = Vec::new();
    for (index, target) in plan.model.targets.iter().enumerate() {
        let Some(table) = &target.existing else { continue };
        let builder = StatementBuilder::new(transaction.store.dialect, &plan.model, index, transaction.applier.run_id);
        let builder = StatementBuilder { batch_id: transaction.applier.batch_id, ..builder };
        let migration = &plan.tables[index].migration;
        let reusable_tables = if plan.tables[index].is_replaced { &[] } else { transaction.tables };
        statements.extend(migration.alterations.iter().cloned().map(PlannedStatement::from));
        statements.extend(builder.stamp_altered_rows(&migration.alterations, !migration.retyped.is_empty()));
        statements.extend(builder.fill_normalized_fields(&migration.normalize));
        statements.extend(builder.rename_stored_labels(&migration.renamed_labels));
        statements.extend(builder.initialize_added_flags());
        let lacks_key_index = migration.rebuilds_key_index || !stored.contains_key(&target.name);
        statements.extend(builder.create_indexes(table, "", lacks_key_index));
        statements.extend(builder.create_future_dated_tables(reusable_tables));
        statements.extend(builder.backdate_replica().filter(|_| migration.needs_reconcile));
        statements.extend(builder.add_null_members());
    }
    let planned = plan.tables.iter().map(|table| &table.metadata).chain(plan.suspended_replicas.values());
    let used_tables: HashSet<_> = planned.flat_map(|metadata| &metadata.auxiliary_tables).collect();
    for table in stored.values().flat_map(|metadata| &metadata.auxiliary_tables) {
        if !used_tables.contains(table) {
            statements.push(Statement::DropTable { table: table.clone(), kind: TableKind::Auxiliary }.into());
        }
    }
    statements
}

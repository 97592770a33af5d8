//! Makes a snapshot visible: migrates tables, applies the pending log, then renames each shadow table, and renames
//! or reconciles each work table.
//!
//! Invariant: all of that commits in one transaction, with the snapshot's end as the checkpoint.

use std::collections::BTreeSet;

use nightload_core::Result;
use nightload_core::model::TableName;
use nightload_core::sql::{Relation, Statement, TableKind};

use super::build::BuiltTable;
use super::fill_method::{FillMethod, get_driving_index};
use super::past_versions::copy_past_versions;
use super::seal::{Seal, get_seal_name};
use super::work_table::{CopyContents, SnapshotTable, SourceCopy};
use crate::apply::{ChangeApplier, LoadTransaction, Refill, Screen};
use crate::config::OnGap;
use crate::pipeline::action::TargetState;
use crate::pipeline::context::LoadContext;
use crate::pipeline::gap::GapScope;
use crate::pipeline::migrate::stage_migration;
use crate::pipeline::stream::collector::LogRange;
use crate::pipeline::stream::pending::{
    apply_pending_log, prepare_edited_queries, remove_new_lookups, select_log_targets,
};
use crate::pipeline::stream::seed::ReplicaSeeder;
use crate::planner::{Plan, list_former_copies, require_unambiguous_joins};
use crate::sources::choose_start_position;
use crate::state::TableMetadataMap;

/// A snapshot whose work tables are complete.
pub struct Publication<'a> {
    pub plan: &'a Plan,
    /// One for each target.
    pub states: &'a [TargetState],
    /// One for each target.
    pub methods: &'a [FillMethod],
    pub copy: &'a SourceCopy,
    pub built_tables: &'a [BuiltTable],
    pub seal: &'a Seal,
    pub on_gap: OnGap,
}

impl Publication<'_> {
    fn list_tables(&self, method: FillMethod) -> impl Iterator<Item = &SnapshotTable> {
        self.copy.tables.iter().filter(move |table| self.methods[table.target_index] == method)
    }
}

/// `metadata` is stored as that of the package's tables.
pub fn publish_snapshot(
    context: &mut LoadContext<'_, '_>,
    publication: &Publication<'_>,
    mut metadata: TableMetadataMap,
) -> Result<()> {
    let Publication { plan, states, copy, .. } = publication;
    let SourceCopy { tables, end, .. } = copy;
    let fencing_token = context.run_log.fencing_token.clone();
    let gaps = &context.recovery.gaps;
    let log_plan = remove_new_lookups(plan);
    let mut transaction = LoadTransaction::new(&mut context.session.warehouse_session, context.run_log, &log_plan);
    let previous_position = transaction.start_snapshot(end.time);
    transaction.open_run();
    transaction.applier.screen = Screen::open(transaction.package, context.recovery.screening)?;
    for table in tables {
        transaction.applier.targets[table.target_index].partial_copy.clone_from(&table.partial_copy);
    }
    let migration = stage_migration(&mut transaction, plan)?;
    for table in tables {
        transaction.applier.targets[table.target_index].has_checked_keys = true;
    }
    let seeded_replicas = prepare_replicas(&mut transaction, plan, tables);

    // Without a usable checkpoint the log is read for no target, which only yields the position to store.
    let resume_position = previous_position.filter(|_| !gaps.is_total && !plan.model.captured_tables.is_empty());
    let mut log_targets = match resume_position {
        Some(_) => list_log_targets(publication, transaction.table_metadata(), gaps, &seeded_replicas),
        None => BTreeSet::new(),
    };
    if let Some(position) = resume_position.as_ref().filter(|_| copy.is_caught_up) {
        transaction.advance_position(position.clone(), transaction.checkpoint().clock);
    } else if let Some(start) = resume_position.as_ref().or(copy.start.as_ref()) {
        if resume_position.is_some() {
            prepare_edited_queries(&mut transaction, &mut log_targets)?;
        }
        let logged_sources = log_targets
            .iter()
            .map(|index| &plan.model.targets[*index])
            .filter(|target| target.get_captured_table_index().is_some());
        let logged_sources = logged_sources.map(|target| target.source.source_name.as_str());
        let start = choose_start_position(transaction.package, start, copy.start.as_ref(), logged_sources)?;
        let range = LogRange::new(&start, &end.position, transaction.checkpoint().clock, transaction.package);
        let reconciled_targets = &Vec::from_iter(tables.iter().map(|table| table.target_index));
        apply_pending_log(
            &mut *context.session.source,
            &mut transaction,
            &log_targets,
            &LogRange { reconciled_targets, ..range },
        )?;
    }

    transaction.applier.plan = plan;
    let clock = transaction.advance_clock(end.time);
    rename_shadow_tables(&mut transaction.applier, publication);
    request_refills(&mut transaction, publication, &seeded_replicas);
    for table in tables {
        transaction.applier.targets[table.target_index].copy_screen.clone_from(&table.reader.screen);
    }
    copy_past_versions(&mut *context.session.source, &mut transaction.applier)?;
    transaction.applier.date_refills(end.time);
    transaction.applier.apply_staged(clock)?;
    for (index, target) in plan.model.targets.iter().enumerate() {
        if publication.on_gap != OnGap::Reload && target.existing.is_some() {
            let clock = transaction.applier.get_clock(index, clock);
            let checks =
                require_unambiguous_joins(transaction.applier.get_builder(index), transaction.table_metadata(), clock)?;
            transaction.applier.add_statements(checks);
        }
    }
    remove_work_tables(&mut transaction, publication);
    seal_deferred_targets(&mut transaction, publication, &mut metadata, &fencing_token)?;
    if !states.contains(&TargetState::Polling) {
        transaction.set_polled_at(end.time);
    }
    migration.commit(transaction, metadata)
}

fn remove_work_tables(transaction: &mut LoadTransaction<'_>, publication: &Publication<'_>) {
    let Publication { methods, copy, built_tables, .. } = publication;
    let published_tables = copy.tables.iter().filter(|table| methods[table.target_index] != FillMethod::Deferred);
    let mut names: Vec<_> = published_tables.map(|table| table.get_name().clone()).collect();
    names.extend(copy.tables.iter().filter_map(|table| Some(table.partial_copy.as_ref()?.keys.clone())));
    names.extend(built_tables.iter().flat_map(|table| table.work_tables.iter().cloned()));
    if copy.is_caught_up || !built_tables.is_empty() {
        names.push(get_seal_name(transaction.store));
    }
    for name in names {
        transaction.applier.add_statements(transaction.store.build_work_table_removal(&name));
    }
}

/// Leaves the deferred targets out of `metadata`, so that the next snapshot is for them and resumes their seal.
fn seal_deferred_targets(
    transaction: &mut LoadTransaction<'_>,
    publication: &Publication<'_>,
    metadata: &mut TableMetadataMap,
    fencing_token: &str,
) -> Result<()> {
    let mut deferred_names = Vec::new();
    for (target, method) in publication.plan.model.targets.iter().zip(publication.methods) {
        if *method == FillMethod::Deferred {
            metadata.remove(&target.name);
            deferred_names.push(target.name.to_string());
        }
    }
    if !deferred_names.is_empty() {
        let seal = publication.seal.defer_targets(&deferred_names, transaction.checkpoint());
        transaction.applier.add_statements(seal.build_inserts(transaction.store, fencing_token)?);
    }
    Ok(())
}

/// The pending versions of a derived target need the rows and columns that are new in its replicas.
/// Returns the indexes of the new replicas that start from the rows of a former copy.
fn prepare_replicas(transaction: &mut LoadTransaction<'_>, plan: &Plan, tables: &[SnapshotTable]) -> Vec<usize> {
    let stored = transaction.table_metadata().clone();
    let seeder = ReplicaSeeder { plan, stored: &stored, former_copies: &list_former_copies(plan, &stored) };
    let mut seeded_replicas = Vec::new();
    for table in tables.iter().filter(|table| plan.model.targets[table.target_index].replica.is_some()) {
        if seeder.is_seeded(table.target_index) {
            seeded_replicas.push(table.target_index);
        } else if table.becomes_target {
            rename_work_table(&mut transaction.applier, table);
            continue;
        }
        seeder.seed_replica(&mut transaction.applier, table.target_index);
    }
    seeded_replicas
}

fn list_log_targets(
    publication: &Publication<'_>,
    stored: &TableMetadataMap,
    gaps: &GapScope,
    seeded_replicas: &[usize],
) -> BTreeSet<usize> {
    let targets = &publication.plan.model.targets;
    let mut log_targets = select_log_targets(publication.plan, stored, gaps, seeded_replicas);
    // A table with no key has no versions to keep, and the hashes of its rows may be outdated.
    log_targets.retain(|index| !(publication.states[*index].needs_snapshot() && targets[*index].is_keyless()));
    log_targets
}

/// Tells the applier where the rows of each target in the snapshot come from.
fn request_refills(transaction: &mut LoadTransaction<'_>, publication: &Publication<'_>, seeded_replicas: &[usize]) {
    for (index, target) in publication.plan.model.targets.iter().enumerate() {
        let settings = transaction.package.tables[target.config_index].get_ref();
        let is_adopted = target.existing.is_some()
            && !transaction.table_metadata().contains_key(&target.name)
            && !transaction.checkpoint().has_released(target)
            && target.replica.is_none();
        let progress = &mut transaction.applier.targets[index];
        progress.unlogged_fields.clear();
        match publication.methods[index] {
            FillMethod::Unchanged => {}
            FillMethod::Deferred => progress.is_idle = true,
            FillMethod::BulkLoad | FillMethod::Build => progress.refill = Some(Refill::Renamed),
            FillMethod::Refill => {
                progress.is_guarded = is_adopted && settings.deletes.is_none() && settings.keep.is_none();
                progress.refill = Some(Refill::Recompute);
            }
        }
    }

    let applier = &mut transaction.applier;
    for table in publication.list_tables(FillMethod::BulkLoad) {
        applier.targets[table.target_index].counts.changes_read += count_copied_rows(table);
        // `prepare_replicas` has renamed the other replicas.
        if applier.get_builder(table.target_index).target.replica.is_none()
            || seeded_replicas.contains(&table.target_index)
        {
            rename_work_table(applier, table);
        }
    }
    for table in publication.list_tables(FillMethod::Refill) {
        let index = table.target_index;
        let builder = applier.get_builder(index);
        let target = builder.target;
        applier.targets[index].counts.changes_read += count_copied_rows(table);
        // The hashes in a table with no key cannot show that someone changed its rows.
        if target.is_keyless() && target.existing.is_some() && !applier.targets[index].is_guarded {
            applier.add_statements([builder.delete_all_rows()]);
        }
        let rows = Relation::from(table.get_name());
        applier.targets[index].refill = Some(Refill::Copy { keys: Some(rows.clone()), rows });
    }
}

/// Unknown, and so 0, if the table was replayed.
fn count_copied_rows(table: &SnapshotTable) -> u64 {
    if let CopyContents::Exact { row_count } = table.contents { row_count + table.compared_row_count } else { 0 }
}

fn rename_shadow_tables(applier: &mut ChangeApplier<'_>, publication: &Publication<'_>) {
    for table in publication.built_tables {
        let index = table.target_index;
        let builder = applier.get_builder(index);
        let driving_table = publication.copy.find_table(get_driving_index(publication.plan, index));
        applier.targets[index].counts.changes_read += driving_table.map_or(0, count_copied_rows);
        rename_to_target(applier, index, builder.target.get_shadow_table(), table.row_count);
        applier.add_statements(builder.publish_future_dated_tables());
    }
}

fn rename_work_table(applier: &mut ChangeApplier<'_>, table: &SnapshotTable) {
    rename_to_target(applier, table.target_index, table.get_name().clone(), table.get_row_count().unwrap_or(0));
}

/// Makes `table` the target at `index`, and counts its rows as inserted.
fn rename_to_target(applier: &mut ChangeApplier<'_>, index: usize, table: TableName, row_count: u64) {
    let target = applier.get_builder(index).target;
    let new_kind = target.get_table_kind();
    applier.targets[index].counts.inserted += row_count;
    applier.add_statements([
        Statement::DropTable { table: target.name.clone(), kind: new_kind },
        Statement::RenameTable { table, kind: TableKind::Work, to: target.name.name.clone(), new_kind },
    ]);
}

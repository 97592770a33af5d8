//! The Plan state, which first loads the changes that were logged before a column was dropped or retyped.
//!
//! A plan is bound to the current catalog, and would discard or convert their values. Invariant: the log up to the DDL
//! is applied with a plan that has the former definition, as a loader that was following would have applied it.

use std::collections::{BTreeSet, HashMap};

use nightload_core::connector::{CapturedTable, FormerColumn};
use nightload_core::model::{Column, Position, Table, Type};
use nightload_core::{Error, ErrorKind, Result};

use super::collector::LogRange;
use super::pending::{apply_pending_log, remove_new_lookups, select_log_targets};
use crate::apply::{LoadTransaction, Screen};
use crate::config::Diagnostics;
use crate::pipeline::context::LoadContext;
use crate::pipeline::gap::GapScope;
use crate::pipeline::migrate::stage_migration;
use crate::plan::ColumnReference;
use crate::plan::bind::list_source_names;
use crate::plan::list_query_sources;
use crate::planner::Plan;
use crate::state::TableMetadataMap;
use crate::state::WarehouseSession;

/// The source tables, by the text that names them in the package file.
type SourceTables = HashMap<String, Table>;

/// Returns the plan for the current catalog, or `None` if `--until` ends the run before the DDL.
pub fn load_former_columns_and_plan(context: &mut LoadContext<'_, '_>) -> Result<Option<Plan>> {
    loop {
        let warehouse_session = &mut context.session.warehouse_session;
        warehouse_session.tables = warehouse_session.warehouse.list_tables()?;
        let diagnostics = Diagnostics::default();
        let sources = context.session.describe_sources(&diagnostics)?;
        let is_skipped = diagnostics.has_errors() || !context.recovery.rewritten_tables.is_empty();
        let former_range = if is_skipped { None } else { plan_former_range(context, &sources)? };
        let Some((plan, end)) = former_range else { return plan_sources(context, sources, diagnostics).map(Some) };
        let start = context.session.warehouse_session.checkpoint.position.clone();
        apply_former_range(context, &plan, &end)?;
        if context.session.warehouse_session.checkpoint.position == start {
            return match context.options.until {
                Some(_) => Ok(None),
                None => Err(Error::failed(format!("the source did not send its log up to {}", end.label))),
            };
        }
    }
}

fn plan_sources(context: &mut LoadContext<'_, '_>, sources: SourceTables, diagnostics: Diagnostics) -> Result<Plan> {
    let replaced_tables = context.options.reload.as_deref().filter(|_| context.options.replace);
    let plan = context.session.plan_sources(sources, replaced_tables, &context.recovery.irregular_tables, &diagnostics);
    diagnostics.into_result(plan)
}

/// The plan and the end of the next range of the log that has former columns.
fn plan_former_range(context: &mut LoadContext<'_, '_>, sources: &SourceTables) -> Result<Option<(Plan, Position)>> {
    let (captured_tables, former_columns) = list_former_columns(context, sources);
    let session = &mut context.session;
    let Some(start) = &session.warehouse_session.checkpoint.position else { return Ok(None) };
    if former_columns.is_empty() {
        return Ok(None);
    }
    let range = match session.source.require_change_log()?.find_former_range(&captured_tables, &former_columns, start) {
        Ok(Some(range)) => range,
        Err(error) if error.kind != ErrorKind::Gap => return Err(error),
        // Inspection finds the gap again, and names its tables and cause.
        Ok(None) | Err(_) => return Ok(None),
    };
    let mut former_sources = sources.clone();
    for (table_index, column) in range.columns {
        let name = &captured_tables[table_index].table.name;
        for table in former_sources.values_mut().filter(|table| table.name == *name) {
            restore_column(table, column.clone());
        }
    }
    match plan_sources(context, former_sources, Diagnostics::default()) {
        Ok(plan) => Ok(Some((plan, range.end))),
        // The package file or the warehouse table has been edited to suit the new definition only.
        Err(error) if error.kind == ErrorKind::Setup => {
            log::warn!("earlier changes are loaded with today's columns: {}", error.cause);
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// The loaded columns that have since been dropped or retyped, and their tables without columns.
fn list_former_columns(
    context: &LoadContext<'_, '_>,
    sources: &SourceTables,
) -> (Vec<CapturedTable>, Vec<FormerColumn>) {
    let warehouse_session = &context.session.warehouse_session;
    let tables: HashMap<_, _> = sources.values().map(|table| (&table.name, table)).collect();
    let mut captured_tables = Vec::<CapturedTable>::new();
    let mut former_columns = Vec::new();
    for metadata in warehouse_session.table_metadata.values() {
        let Some(table) = tables.get(&metadata.source) else { continue };
        if metadata.capture_fingerprint.is_none() || context.recovery.gaps.contains(&metadata.source) {
            continue;
        }
        for column in metadata.columns.iter().filter(|column| column.id > 0) {
            let is_former = match table.columns.iter().find(|current| current.name == column.source) {
                Some(current) => current.id == column.id && current.native != column.native,
                None => table.columns.iter().all(|current| current.id != column.id),
            };
            if !is_former {
                continue;
            }
            let table_index = match captured_tables.iter().position(|captured| captured.table.name == table.name) {
                Some(index) => index,
                None => {
                    let Some(captured) = build_captured_table(warehouse_session, sources, table) else {
                        continue;
                    };
                    captured_tables.push(captured);
                    captured_tables.len() - 1
                }
            };
            former_columns.push(FormerColumn {
                table_index,
                name: column.source.clone(),
                id: column.id,
                native: column.native.clone(),
            });
        }
    }
    (captured_tables, former_columns)
}

/// `None` if `table` is no longer read from a log. A joined table is read as its own `[[table]]` says, if it has one.
fn build_captured_table(
    session: &WarehouseSession<'_>,
    sources: &SourceTables,
    table: &Table,
) -> Option<CapturedTable> {
    let package = session.package;
    let references = list_source_names(package).into_iter().filter(|(_, _, text)| sources[*text].name == table.name);
    let find_query = || {
        let names_table = |(text, _): &(String, u64)| sources[text].name == table.name;
        let mut queries = list_query_sources(package, session.store.dialect).into_iter();
        queries.find(|(_, tables)| tables.iter().flatten().any(names_table)).map(|(config_index, _)| config_index)
    };
    let reference = references.min_by_key(|(_, key, _)| key != "source");
    let config_index = reference.map(|(config_index, ..)| config_index).or_else(find_query)?;
    let capture = package.tables[config_index].get_ref().capture;
    capture.is_logged().then(|| CapturedTable {
        table: table.clone(),
        columns: Vec::new(),
        key: Vec::new(),
        capture,
        source_group: Default::default(),
    })
}

/// Applies the log up to `end` in one transaction. Targets that are yet to be copied are left to their snapshot.
fn apply_former_range(context: &mut LoadContext<'_, '_>, plan: &Plan, end: &Position) -> Result<()> {
    context.session.assess_capture(plan, &context.recovery.gaps)?;
    let warehouse_session = &mut context.session.warehouse_session;
    let Some(start) = warehouse_session.checkpoint.position.clone() else { return Ok(()) };
    let log_targets = select_range_targets(plan, &warehouse_session.table_metadata, &context.recovery.gaps)?;
    let metadata = build_interim_metadata(plan, &log_targets, &warehouse_session.table_metadata);
    let range = LogRange {
        until: context.options.until,
        ..LogRange::new(&start, end, warehouse_session.checkpoint.clock, warehouse_session.package)
    };

    let log_plan = remove_new_lookups(plan);
    let mut transaction = LoadTransaction::new(warehouse_session, context.run_log, &log_plan);
    transaction.open_run();
    transaction.applier.screen = Screen::open(transaction.package, context.recovery.screening)?;
    let migration = stage_migration(&mut transaction, plan)?;
    for (progress, target) in transaction.applier.targets.iter_mut().zip(&plan.model.targets) {
        progress.has_checked_keys = context.recovery.reused_key_tables.contains(&target.source);
    }
    apply_pending_log(&mut *context.session.source, &mut transaction, &log_targets, &range)?;
    let clock = transaction.checkpoint().clock;
    transaction.advance_complete_until(clock);
    migration.commit(transaction, metadata)?;
    context.log_progress.uncommitted_position = None;
    Ok(())
}

/// The targets to which a former range can be applied. Fails if an edit would cost a table the versions in that range.
fn select_range_targets(plan: &Plan, stored: &TableMetadataMap, gaps: &GapScope) -> Result<BTreeSet<usize>> {
    let mut log_targets = select_log_targets(plan, stored, gaps, &[]);
    for (index, target) in plan.model.targets.iter().enumerate() {
        let has_new_replica = target.list_replicas().any(|replica| plan.model.targets[replica].existing.is_none());
        let is_edited = has_new_replica || reads_unfilled_column(plan, index);
        if is_edited || !target.list_replicas().all(|replica| log_targets.contains(&replica)) {
            log_targets.remove(&index);
        }
        let is_loaded = target.existing.is_some() && stored.contains_key(&target.name);
        let keeps_versions = target.history && target.replica.is_none() && !plan.tables[index].is_replaced;
        if is_edited && is_loaded && keeps_versions && !gaps.contains(&target.source) {
            return Err(Error::setup(
                format!(
                    "{} reads new tables or columns, which are not loaded as of the changes that were logged before a \
                     source column was dropped or retyped",
                    target.name
                ),
                "undo the edit of that table, run once to load those versions, and then edit it again",
            ));
        }
    }
    Ok(log_targets)
}

/// Whether the rows or the existing columns of the target at `index` depend on a replica's column that no snapshot has
/// filled yet.
fn reads_unfilled_column(plan: &Plan, index: usize) -> bool {
    let target = &plan.model.targets[index];
    let Some(query) = target.get_query() else {
        return target.list_replicas().any(|replica| !plan.tables[replica].migration.backfill.is_empty());
    };
    let is_unfilled = |reference: &ColumnReference| {
        let replica_index = query.get_replica(reference);
        let fields = &plan.model.targets[replica_index].fields;
        let mut unfilled_fields = plan.tables[replica_index].migration.backfill.iter();
        unfilled_fields.any(|field| fields[*field].source_column.name == reference.column.name)
    };
    plan.list_loaded_inputs(index).into_iter().any(is_unfilled)
}

/// Puts a former column back, in the order of column ids.
fn restore_column(table: &mut Table, column: Column) {
    match table.columns.binary_search_by_key(&column.id, |current| current.id) {
        Ok(index) => {
            let current = &table.columns[index];
            let collation_source = if matches!(column.ty, Type::Text(_)) { current } else { &column };
            let text_comparison = collation_source.text_comparison;
            let equality = collation_source.equality.clone();
            table.columns[index] =
                Column { nullable: current.nullable, identity: current.identity, text_comparison, equality, ..column };
        }
        Err(index) => table.columns.insert(index, column),
    }
}

/// The metadata to commit with the range. Each snapshot that is due must still be due after a crash.
fn build_interim_metadata(plan: &Plan, log_targets: &BTreeSet<usize>, stored: &TableMetadataMap) -> TableMetadataMap {
    let mut interim = stored.clone();
    for (index, target) in plan.model.targets.iter().enumerate() {
        let Some(metadata) = interim.get_mut(&target.name) else { continue };
        let migration = &plan.tables[index].migration;
        let is_log_applied = log_targets.contains(&index);
        if is_log_applied && !migration.needs_reconcile {
            metadata.clone_from(&plan.tables[index].metadata);
            continue;
        }
        // The migration has added its bookkeeping columns.
        metadata.structure.clone_from(&plan.tables[index].metadata.structure);
        metadata.pending_backfill =
            migration.backfill.iter().map(|field| target.fields[*field].column.name.clone()).collect();
        if !is_log_applied {
            metadata.capture_fingerprint = None;
        }
    }
    interim
}

//! `verify --repair`: repairs version chains, reloads the tables that differ, and repairs the lookups of old rows.
//!
//! Invariant: no lookup or join is computed against a table whose keys are still ambiguous. That would replace a
//! right surrogate key with NULL.

use nightload_core::Result;
use nightload_core::sql::{JoinHint, Select, Statement, TableAlias};

use super::verify::{Comparison, verify};
use crate::config::Package;
use crate::pipeline::{Plan, RunOptions, Session, WarehouseSession, load};
use crate::sqlgen::{PlannedStatement, StatementBuilder, VIOLATION_COLUMN, Violation};
use crate::state::{RunLog, execute_in_transaction};

/// Repairs the tables that `comparisons` shows as unequal, and returns the comparisons of those that still are.
pub fn repair_tables(package: &Package, comparisons: &[Comparison]) -> Result<Vec<Comparison>> {
    let mut unequal: Vec<_> = comparisons.iter().filter(|table| !table.is_equal()).cloned().collect();
    // The first pass gives a key without a current version the source's row. The second takes those that have none.
    for reopens_all in [false, true] {
        let names: Vec<_> = unequal.iter().map(|table| table.name.clone()).collect();
        let reloaded = repair_versions(package, &names, reopens_all)?;
        if !reloaded.is_empty() {
            load(package, RunOptions { reload: Some(reloaded), ..RunOptions::default() }, &mut |_| Ok(()))?;
        }
        let dependents = repair_lookups(package, &names)?;
        unequal = verify(package, &[names, dependents].concat())?;
        // A table with no log may have been written since it was read, so only its earlier differences count.
        let is_faulty =
            |table: &Comparison| !table.is_polled || table.invalid > 0 || table.repeats_problem(comparisons);
        unequal.retain(|table| !table.is_equal() && is_faulty(table));
        if unequal.is_empty() {
            break;
        }
    }
    Ok(unequal)
}

fn open_locked(package: &Package) -> Result<(WarehouseSession<'_>, Plan)> {
    let mut session = Session::open(package)?;
    RunLog::acquire_lock(&mut session.warehouse_session)?;
    session.warehouse_session.read_state()?;
    let plan = session.build_plan(None)?;
    Ok((session.warehouse_session, plan))
}

/// A builder for the statements of the next `run_steps`.
fn create_builder<'a>(warehouse_session: &WarehouseSession<'_>, plan: &'a Plan, index: usize) -> StatementBuilder<'a> {
    let checkpoint = &warehouse_session.checkpoint;
    let builder = StatementBuilder::new(warehouse_session.store.dialect, &plan.model, index, checkpoint.last_run);
    StatementBuilder { batch_id: checkpoint.last_batch + 1, ..builder }
}

fn run_steps(warehouse_session: &mut WarehouseSession<'_>, plan: &Plan, steps: Vec<PlannedStatement>) -> Result<()> {
    let mut statements: Vec<_> = steps.into_iter().map(|step| step.statement).collect();
    if statements.is_empty() {
        return Ok(());
    }
    warehouse_session.checkpoint.last_batch += 1;
    statements.push(warehouse_session.store.build_state_update(&warehouse_session.checkpoint)?);
    // Both may have the new name of a source.
    statements.extend(warehouse_session.store.build_metadata_replacement(&warehouse_session.table_metadata)?);
    execute_in_transaction(&mut *warehouse_session.warehouse, &statements)
        .map(drop)
        .map_err(|error| plan.add_target_context(error))
}

/// Returns those of `names` that can be reloaded.
fn repair_versions(package: &Package, names: &[String], reopens_all: bool) -> Result<Vec<String>> {
    let (mut warehouse_session, plan) = open_locked(package)?;
    let selected = plan.select_targets(names)?;
    let mut steps = Vec::new();
    for index in (0..selected.len()).filter(|index| selected[*index]) {
        steps.extend(create_builder(&warehouse_session, &plan, index).repair_versions(reopens_all));
    }
    run_steps(&mut warehouse_session, &plan, steps)?;
    let mut is_blocked = vec![false; selected.len()];
    for (index, target) in plan.model.targets.iter().enumerate() {
        // Reloading a replica recomputes every table that joins it.
        let is_recomputed = selected[index] || target.list_replicas().any(|replica| selected[replica]);
        if is_recomputed && has_ambiguous_keys(&mut warehouse_session, &plan, target.list_dependencies(), &selected)? {
            target.list_replicas().chain([index]).for_each(|blocked| is_blocked[blocked] = true);
        }
    }
    let reloaded = plan.model.targets.iter().enumerate().filter(|(index, target)| {
        selected[*index] && !is_blocked[*index] && !target.list_replicas().any(|replica| is_blocked[replica])
    });
    Ok(reloaded.map(|(_, target)| target.name.to_string()).collect())
}

/// Returns the further tables whose lookups read one of `names`, since its repair can remove or add rows.
fn repair_lookups(package: &Package, names: &[String]) -> Result<Vec<String>> {
    let (mut warehouse_session, plan) = open_locked(package)?;
    let selected = plan.select_targets(names)?;
    let mut dependents = Vec::new();
    let mut steps = Vec::new();
    for (index, target) in plan.model.targets.iter().enumerate() {
        if !selected[index] && !target.list_dependencies().any(|dependency| selected[dependency]) {
            continue;
        }
        dependents.push(target.name.to_string());
        let dimensions = target.lookups.iter().map(|lookup| lookup.dimension);
        if has_ambiguous_keys(&mut warehouse_session, &plan, dimensions, &[])? {
            continue;
        }
        let builder = create_builder(&warehouse_session, &plan, index);
        for (lookup_index, lookup) in target.lookups.iter().enumerate() {
            if has_rows(&mut warehouse_session, builder.find_wrong_lookups(lookup)?)? {
                steps.extend(builder.relink_past_rows(&[lookup_index], warehouse_session.checkpoint.clock)?);
            }
        }
    }
    run_steps(&mut warehouse_session, &plan, steps)?;
    Ok(dependents)
}

/// A key without a current version does not count in a table that `reloaded` marks, since the reload gives it one.
fn has_ambiguous_keys(
    warehouse_session: &mut WarehouseSession<'_>,
    plan: &Plan,
    indexes: impl Iterator<Item = usize>,
    reloaded: &[bool],
) -> Result<bool> {
    let mut violations = Vec::new();
    for index in indexes.filter(|index| plan.model.targets[*index].existing.is_some()) {
        let ignored = if reloaded.get(index) == Some(&true) { Violation::NoCurrentVersion as i64 } else { 0 };
        for query in StatementBuilder::new(warehouse_session.store.dialect, &plan.model, index, 0).find_ambiguous_keys()
        {
            let violation = TableAlias("v");
            violations.push(Select::scan(query, violation).add_filter(violation.named(VIOLATION_COLUMN).ne(ignored)));
        }
    }
    has_rows(warehouse_session, violations)
}

fn has_rows(warehouse_session: &mut WarehouseSession<'_>, sources: impl IntoIterator<Item = Select>) -> Result<bool> {
    let counts: Vec<_> = sources.into_iter().map(|rows| Statement::Count { rows, joins: JoinHint::Scan }).collect();
    Ok(!counts.is_empty()
        && execute_in_transaction(&mut *warehouse_session.warehouse, &counts)?.iter().any(|count| *count > 0))
}

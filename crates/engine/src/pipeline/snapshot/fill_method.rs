//! Decides how each target of a snapshot gets its rows.
//!
//! Invariant: a target is built only from tables that already reflect the snapshot's end.

use super::work_table::{MANY_TABLES, SnapshotTable, SourceCopy};
use crate::config::Package;
use crate::pipeline::action::TargetState;
use crate::plan::Target;
use crate::planner::Plan;
use crate::state::WarehouseSession;

/// The size that a row is assumed to have, when the memory budget is turned into a number of rows.
const TYPICAL_ROW_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FillMethod {
    /// The target is not part of the snapshot.
    Unchanged,
    /// Its work table has all of its columns, and is renamed.
    BulkLoad,
    /// `build` fills its shadow table, which is renamed.
    Build,
    /// It is inserted or reconciled in the publishing transaction.
    Refill,
    /// It reads a table that reaches the snapshot's end only when that is published, so the next snapshot builds it.
    Deferred,
}

/// The most rows that one transaction of a build writes.
pub fn get_rows_per_range(package: &Package) -> u64 {
    (package.memory.0 / TYPICAL_ROW_BYTES) as u64
}

/// Renames that take longer as the schema grows would make a load of many small tables quadratic.
fn is_insert_cheaper_than_rename(session: &WarehouseSession<'_>, plan: &Plan, row_count: u64) -> bool {
    let table_count = plan.model.targets.len();
    table_count > MANY_TABLES && row_count < session.store.dialect.estimate_rename_cost(table_count)
}

/// The index of the target whose source table has one row for each row of the target at `index`.
pub fn get_driving_index(plan: &Plan, index: usize) -> usize {
    plan.model.targets[index].get_query().map_or(index, |query| query.get_key_replica())
}

/// Returns one method for each target of `plan`. Only the publishing transaction can put rows into quarantine, so
/// with `expects_quarantine` no target is built before it.
pub fn choose_fill_methods(
    session: &WarehouseSession<'_>,
    plan: &Plan,
    states: &[TargetState],
    copy: &SourceCopy,
    expects_quarantine: bool,
) -> Vec<FillMethod> {
    let can_defer = list_deferrable_targets(session, plan);
    let mut methods = Vec::new();
    for (index, target) in plan.model.targets.iter().enumerate() {
        let mut dependencies = target.list_dependencies().filter(|dependency| *dependency != index);
        let is_current = |dependency: usize| match methods[dependency] {
            FillMethod::BulkLoad | FillMethod::Build => true,
            FillMethod::Unchanged => copy.is_caught_up,
            FillMethod::Refill | FillMethod::Deferred => false,
        };
        let reads_deferred_table =
            target.list_dependencies().any(|dependency| methods.get(dependency) == Some(&FillMethod::Deferred));
        let method = if !states[index].needs_snapshot() {
            FillMethod::Unchanged
        } else if copy.find_table(index).is_some_and(|table| table.becomes_target) {
            FillMethod::BulkLoad
        } else if reads_deferred_table {
            FillMethod::Deferred
        } else if expects_quarantine || target.existing.is_some() || !target.supports_shadow_build(index) {
            FillMethod::Refill
        } else {
            let row_count = estimate_row_count(plan, copy, get_driving_index(plan, index));
            if is_insert_cheaper_than_rename(session, plan, row_count) {
                FillMethod::Refill
            } else if dependencies.all(is_current) {
                FillMethod::Build
            } else if can_defer[index] && row_count > get_rows_per_range(session.package) {
                FillMethod::Deferred
            } else {
                FillMethod::Refill
            }
        };
        methods.push(method);
    }
    methods
}

/// For each target, whether readers can see neither it nor any table that reads it.
fn list_deferrable_targets(session: &WarehouseSession<'_>, plan: &Plan) -> Vec<bool> {
    let targets = &plan.model.targets;
    let is_absent = |target: &Target| target.existing.is_none() && !session.table_metadata.contains_key(&target.name);
    let mut can_defer: Vec<_> = targets.iter().map(is_absent).collect();
    for (index, target) in targets.iter().enumerate().rev() {
        for dependency in target.list_dependencies() {
            can_defer[dependency] &= can_defer[index];
        }
    }
    can_defer
}

fn estimate_row_count(plan: &Plan, copy: &SourceCopy, index: usize) -> u64 {
    let target = &plan.model.targets[index];
    let source_estimate = target.get_input().map_or(0, |input| input.table.estimated_rows);
    let warehouse_estimate = target.estimate_stored_row_count();
    let copied_count = copy.find_table(index).and_then(SnapshotTable::get_row_count);
    copied_count.unwrap_or(source_estimate.max(warehouse_estimate))
}

//! Applies the pending log within a transaction that also publishes a snapshot or migrates tables.
//!
//! Invariant: a loaded table keeps each version that the log has, whatever else is new, edited or has a gap. For those
//! versions, a joined table that is new has its current rows, and one that has a gap has its rows from before the gap.

use std::collections::BTreeSet;

use nightload_core::Result;
use nightload_core::connector::Source;

use super::batches::{LogEvent, apply_log};
use super::collector::LogRange;
use crate::apply::LoadTransaction;
use crate::pipeline::gap::GapScope;
use crate::plan::select::list_upstream;
use crate::planner::Plan;
use crate::state::TableMetadataMap;

/// Applies `range` to `log_targets` alone, and advances the transaction's position without committing.
pub fn apply_pending_log(
    source: &mut dyn Source,
    transaction: &mut LoadTransaction<'_>,
    log_targets: &BTreeSet<usize>,
    range: &LogRange<'_>,
) -> Result<()> {
    let targets = &transaction.applier.plan.model.targets;
    let logged_targets: Vec<_> =
        log_targets.iter().copied().filter(|index| targets[*index].get_captured_table_index().is_some()).collect();
    for (index, progress) in transaction.applier.targets.iter_mut().enumerate() {
        progress.is_idle = !log_targets.contains(&index);
    }
    apply_log(source, transaction, &logged_targets, range, &mut |transaction, event| {
        if let LogEvent::Boundary { boundary, .. } = event {
            transaction.advance_position(boundary.position, boundary.clock);
        }
        transaction.applier.execute_pending().map(drop)
    })?;
    for progress in &mut transaction.applier.targets {
        progress.is_idle = false;
    }
    Ok(())
}

/// The indexes of the targets to which the pending log can be applied. `seeded_replicas` are new, but have their rows
/// as of the checkpoint.
pub fn select_log_targets(
    plan: &Plan,
    stored: &TableMetadataMap,
    gaps: &GapScope,
    seeded_replicas: &[usize],
) -> BTreeSet<usize> {
    let targets = &plan.model.targets;
    let is_loaded = |index: usize| {
        let is_stored = targets[index].existing.is_some() && stored.contains_key(&targets[index].name);
        is_stored && !plan.tables[index].is_replaced || seeded_replicas.contains(&index)
    };
    let has_usable_log = |index: usize| {
        let target = &targets[index];
        match target.get_query() {
            // A new replica of the driving table has no earlier rows to which its changes could be applied.
            Some(derivation) => is_loaded(derivation.get_key_replica()),
            None => {
                target.is_polled()
                    || plan.tables[index].metadata.capture_fingerprint.is_some() && !gaps.contains(&target.source)
            }
        }
    };
    let mut log_targets = BTreeSet::new();
    for (index, target) in targets.iter().enumerate().filter(|(index, _)| is_loaded(*index)) {
        let is_maintained =
            |input: usize| is_loaded(input) && (targets[input].get_block().is_none() || log_targets.contains(&input));
        let takes_log = match target.get_block() {
            // An edited query is reconciled in any case, so it needs the log only for the versions in it.
            Some(block) => {
                (block.needs_each_commit() || !plan.tables[index].migration.needs_reconcile)
                    && target.list_replicas().all(is_maintained)
            }
            None => has_usable_log(index),
        };
        log_targets.extend(takes_log.then_some(index));
    }
    log_targets
}

/// Adds to `log_targets` each edited query that needs the versions in the log, and fills its new hidden blocks from
/// the replicas as they are before the log is applied.
pub fn prepare_edited_queries(transaction: &mut LoadTransaction<'_>, log_targets: &mut BTreeSet<usize>) -> Result<()> {
    let plan = transaction.applier.plan;
    let targets = &plan.model.targets;
    for (index, target) in targets.iter().enumerate() {
        let is_loaded = target.existing.is_some() && transaction.table_metadata().contains_key(&target.name);
        let needs_versions =
            target.replica.is_none() && target.get_block().is_some_and(|block| block.needs_each_commit());
        if !is_loaded
            || !needs_versions
            || !plan.tables[index].migration.needs_reconcile
            || plan.tables[index].is_replaced
        {
            continue;
        }
        let upstream = list_upstream(targets, index, false);
        // A table that `ref` reads and that the log is not applied to has no rows as of its commits.
        let lacks_log = |other: &usize| targets[*other].is_mirrored && !log_targets.contains(other) && *other != index;
        if upstream.iter().any(lacks_log) {
            continue;
        }
        for block_index in upstream.into_iter().filter(|other| targets[*other].get_block().is_some()) {
            if log_targets.insert(block_index) && block_index != index {
                transaction.applier.refill_block(block_index)?;
            }
        }
    }
    Ok(())
}

/// The plan without the lookups whose dimension does not exist yet. Reconciling their tables fills them in afterwards.
pub fn remove_new_lookups(plan: &Plan) -> Plan {
    let mut log_plan = plan.clone();
    for target in &mut log_plan.model.targets {
        target.lookups.retain(|lookup| plan.model.targets[lookup.dimension].existing.is_some());
    }
    log_plan
}

//! Gives each target its `TargetState`.
//!
//! Invariant: if a replica needs a snapshot, so does every target that is derived from it.

use nightload_core::Result;

use super::capture::CaptureAssessment;
use super::links::list_linked_snapshots;
use super::unlogged::find_unlogged_changes;
use crate::pipeline::action::{SnapshotReason, TargetState};
use crate::pipeline::context::LoadContext;
use crate::planner::Plan;

pub fn inspect_target_states(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    assessment: &CaptureAssessment,
) -> Result<Vec<TargetState>> {
    let targets = &plan.model.targets;
    let mut states = Vec::with_capacity(targets.len());
    for (index, target) in targets.iter().enumerate() {
        states.push(match find_snapshot_reason(context, plan, assessment, index) {
            Some(reason) => TargetState::NeedsSnapshot(reason),
            None if target.is_polled() => TargetState::Polling,
            None => TargetState::Streaming,
        });
    }
    if let Some(names) = &context.options.reload {
        for (state, is_requested) in states.iter_mut().zip(plan.select_targets(names)?) {
            if is_requested {
                *state = TargetState::NeedsSnapshot(SnapshotReason::Requested);
            }
        }
    }
    if context.recovery.reloads_polled_joins {
        for index in list_polled_replicas_joined_to_log(plan) {
            request_snapshot(&mut states[index], SnapshotReason::ScreenedJoin);
        }
    }
    for index in find_unlogged_changes(&mut context.session, plan, assessment, &states)? {
        request_snapshot(&mut states[index], SnapshotReason::UnloggedChanges);
    }
    for index in list_linked_snapshots(&plan.model, &states) {
        request_snapshot(&mut states[index], SnapshotReason::UnloggedChanges);
    }
    for (index, target) in targets.iter().enumerate() {
        if target.list_replicas().any(|replica| states[replica].needs_snapshot()) {
            request_snapshot(&mut states[index], SnapshotReason::ReplicaSnapshot);
        }
    }
    Ok(states)
}

/// Keeps an earlier reason.
fn request_snapshot(state: &mut TargetState, reason: SnapshotReason) {
    if !state.needs_snapshot() {
        *state = TargetState::NeedsSnapshot(reason);
    }
}

/// The reasons that need no query, and depend on no other target's state.
fn find_snapshot_reason(
    context: &LoadContext<'_, '_>,
    plan: &Plan,
    assessment: &CaptureAssessment,
    index: usize,
) -> Option<SnapshotReason> {
    let targets = &plan.model.targets;
    let target = &targets[index];
    let is_logged = target.get_captured_table_index().is_some();
    let quarantine = context.session.warehouse_session.quarantine.get(&target.name);
    if target.existing.is_none() || !context.session.warehouse_session.table_metadata.contains_key(&target.name) {
        Some(SnapshotReason::NewTarget)
    } else if is_logged && context.recovery.gaps.contains(&target.source) {
        Some(SnapshotReason::Gap)
    } else if is_logged && plan.tables[index].metadata.capture_fingerprint.is_none() {
        Some(SnapshotReason::NewCapture)
    } else if target.lookups.iter().any(|lookup| targets[lookup.dimension].existing.is_none()) {
        Some(SnapshotReason::NewDimension)
    } else if plan.tables[index].migration.needs_reconcile || quarantine.is_some_and(|rows| rows.is_outdated(target)) {
        Some(SnapshotReason::DefinitionChanged)
    } else if assessment.rewritten_targets.contains(&index)
        || is_logged && context.recovery.rewritten_tables.contains(&target.source)
    {
        Some(SnapshotReason::SourceRewritten)
    } else if target.has_weak_key() && context.recovery.reused_key_tables.contains(&target.source) {
        Some(SnapshotReason::ReusedKey)
    } else {
        None
    }
}

fn list_polled_replicas_joined_to_log(plan: &Plan) -> Vec<usize> {
    let targets = &plan.model.targets;
    let mut indexes = Vec::new();
    for target in targets.iter().filter(|target| !plan.model.is_held(target)) {
        if target.list_replicas().any(|replica| !targets[replica].is_polled()) {
            indexes.extend(target.list_replicas().filter(|replica| targets[*replica].is_polled()));
        }
    }
    indexes
}

//! The Inspect state: gathers the `Observations` from which `select_action` decides. It changes nothing.
//!
//! Invariant: the end of the log is fixed before the catalog is read, so that no change before that end has a column
//! that the plan lacks.

mod capture;
mod links;
mod target_state;
mod unlogged;

use nightload_core::model::Watermark;
use nightload_core::{ErrorKind, Result};

pub use self::capture::CaptureAssessment;
use self::target_state::inspect_target_states;
use super::action::{Observations, PassState, SourceState};
use super::context::LoadContext;
use crate::planner::Plan;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PlanAge {
    /// It was made in this pass.
    New,
    Cached,
}

pub struct Inspection {
    pub observations: Observations,
    /// Empty unless `observations.source` is `SourceState::Inspected`.
    pub assessment: CaptureAssessment,
}

/// Stops early if the source is idle or altered.
pub fn inspect_source(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    plan_age: PlanAge,
    pass: &PassState,
) -> Result<Inspection> {
    if pass.is_session_outdated {
        let observations = Observations { source: SourceState::Outdated, ..Observations::default() };
        return Ok(Inspection { observations, assessment: CaptureAssessment::default() });
    }
    let end = if can_stream(context, plan) { Some(read_end_position(context, plan, pass)?) } else { None };
    let progress = &context.log_progress;
    let is_end_unchanged = end.as_ref().is_some_and(|end| Some(&end.position) == progress.previous_end.as_ref());
    let needs_catalog_check = end.is_some() || plan_age == PlanAge::Cached && pass.is_poll_due;
    let source = if is_end_unchanged && pass.is_following && !pass.is_poll_due && !progress.is_idle_commit_due() {
        SourceState::Idle
    } else if needs_catalog_check && !context.session.is_plan_current(plan)? {
        SourceState::Altered
    } else {
        return inspect_targets(context, plan, end);
    };
    let observations = Observations { source, end, ..Observations::default() };
    Ok(Inspection { observations, assessment: CaptureAssessment::default() })
}

/// Inspects the capture and each target of a plan that matches the source's catalog.
pub fn inspect_targets(context: &mut LoadContext<'_, '_>, plan: &Plan, end: Option<Watermark>) -> Result<Inspection> {
    let assessment = context.session.assess_capture(plan, &context.recovery.gaps)?;
    let targets = inspect_target_states(context, plan, &assessment)?;
    context
        .session
        .require_not_held(&plan.model, (0..targets.len()).filter(|index| targets[*index].needs_snapshot()))?;
    let warehouse_session = &context.session.warehouse_session;
    let has_alterations = plan.tables.iter().any(|table| !table.migration.alterations.is_empty());
    let observations = Observations {
        source: SourceState::Inspected,
        end,
        targets,
        is_capture_incomplete: assessment.needs_setup,
        has_removed_targets: warehouse_session.table_metadata.len() > plan.tables.len() + plan.suspended_replicas.len(),
        needs_migration: has_alterations || assessment.build_table_metadata(plan) != warehouse_session.table_metadata,
        adoption_position: warehouse_session.package.get_start_at().cloned().filter(|_| !warehouse_session.is_loaded()),
    };
    Ok(Inspection { observations, assessment })
}

/// False if the package has no log, or a snapshot is already known to be due.
fn can_stream(context: &LoadContext<'_, '_>, plan: &Plan) -> bool {
    let mut targets = plan.model.targets.iter().zip(&plan.tables);
    let has_new_capture = targets.any(|(target, table)| {
        target.get_captured_table_index().is_some() && table.metadata.capture_fingerprint.is_none()
    });
    !plan.model.captured_tables.is_empty()
        && !has_new_capture
        && context.options.reload.is_none()
        && context.recovery.gaps.is_empty()
}

fn read_end_position(context: &mut LoadContext<'_, '_>, plan: &Plan, pass: &PassState) -> Result<Watermark> {
    let change_log = context.session.source.require_change_log()?;
    let end = change_log.get_end_position(&plan.model.captured_tables, !pass.is_following);
    // The cause may be that capture is off. The gap is then the more useful error.
    end.map_err(|error| match context.session.assess_capture(plan, &context.recovery.gaps) {
        Err(gap) if gap.kind == ErrorKind::Gap => gap,
        _ => error,
    })
}

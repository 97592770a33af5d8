//! Decides whether a table whose storage has changed gained or lost rows that the log does not have.
//!
//! Most such changes are maintenance, so the source first compares row counts, and only then is the table reconciled.

use nightload_core::Result;
use nightload_core::connector::{CaptureFingerprint, LoadedTable, count_rows};

use super::capture::CaptureAssessment;
use crate::config::DeletePolicy;
use crate::pipeline::action::TargetState;
use crate::planner::Plan;
use crate::sqlgen::StatementBuilder;
use crate::state::Session;

/// The indexes of the targets that must be reconciled, among those that need no snapshot yet.
pub fn find_unlogged_changes(
    session: &mut Session<'_>,
    plan: &Plan,
    assessment: &CaptureAssessment,
    states: &[TargetState],
) -> Result<Vec<usize>> {
    let warehouse_session = &mut session.warehouse_session;
    let Some(position) = &warehouse_session.checkpoint.position else { return Ok(Vec::new()) };
    let mut changed_indexes = Vec::new();
    let mut candidate_indexes = Vec::new();
    let mut candidates = Vec::new();
    for (index, target) in plan.model.targets.iter().enumerate() {
        let Some(table_index) = target.get_captured_table_index() else { continue };
        let stored = get_storage(plan.tables[index].metadata.capture_fingerprint.as_ref());
        if states[index].needs_snapshot()
            || stored.is_none()
            || stored == get_storage(assessment.get_fingerprint(target))
        {
            continue;
        }
        // The count may read a column that is yet to be added.
        if !plan.tables[index].migration.alterations.is_empty() {
            changed_indexes.push(index);
            continue;
        }
        let mut row_count = None;
        if target.deletes != DeletePolicy::Ignore {
            let live_rows =
                StatementBuilder::new(warehouse_session.store.dialect, &plan.model, index, 0).scan_live_rows();
            row_count = Some(count_rows(&mut *warehouse_session.warehouse, live_rows)?.cast_signed());
        }
        candidate_indexes.push(index);
        candidates.push(LoadedTable { captured_table: &plan.model.captured_tables[table_index], row_count });
    }
    if !candidates.is_empty() {
        let results = session.source.require_change_log()?.find_unlogged_changes(&candidates, position)?;
        let results = candidate_indexes.into_iter().zip(results);
        changed_indexes.extend(results.filter_map(|(index, is_changed)| is_changed.then_some(index)));
    }
    Ok(changed_indexes)
}

fn get_storage(fingerprint: Option<&CaptureFingerprint>) -> Option<&str> {
    fingerprint?.storage.as_deref()
}

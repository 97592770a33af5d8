//! Detects gaps, by comparing each table's capture with the fingerprint that was stored when it was loaded.
//!
//! Invariant: after `Session::assess` succeeds, the log has every change since the checkpoint for each loaded table
//! outside the known gaps.

use std::collections::BTreeSet;

use nightload_core::connector::{CaptureFingerprint, CaptureHealth, CaptureStatus, CapturedTable, Rewrite};
use nightload_core::{Error, Result};

use crate::apply::add_gap_context;
use crate::pipeline::gap::GapScope;
use crate::plan::Target;
use crate::planner::Plan;
use crate::state::{Session, TableMetadataMap};

#[derive(Default)]
pub struct CaptureAssessment {
    /// One for each captured table; `None` if its capture is off.
    pub fingerprints: Vec<Option<CaptureFingerprint>>,
    pub needs_setup: bool,
    /// The indexes of the targets whose source values may have changed without being logged.
    pub rewritten_targets: BTreeSet<usize>,
    pub health: CaptureHealth,
}

impl CaptureAssessment {
    /// `None` if `target` has no log, or its capture is off.
    pub fn get_fingerprint(&self, target: &Target) -> Option<&CaptureFingerprint> {
        self.fingerprints[target.get_captured_table_index()?].as_ref()
    }

    /// The plan's metadata, with the current fingerprint of each captured table.
    pub fn build_table_metadata(&self, plan: &Plan) -> TableMetadataMap {
        let mut metadata = plan.collect_metadata();
        for target in &plan.model.targets {
            if let Some(table_metadata) = metadata.get_mut(&target.name) {
                table_metadata.capture_fingerprint = self.get_fingerprint(target).cloned();
            }
        }
        metadata
    }
}

impl Session<'_> {
    /// Fails with a gap that names every table that has lost changes, other than those in `known_gaps`.
    pub fn assess_capture(&mut self, plan: &Plan, known_gaps: &GapScope) -> Result<CaptureAssessment> {
        let captured_tables = &plan.model.captured_tables;
        let mut assessment = CaptureAssessment::default();
        if captured_tables.is_empty() {
            return Ok(assessment);
        }
        for status in self.source.require_change_log()?.inspect_capture(captured_tables)? {
            assessment.needs_setup |= !matches!(status, CaptureStatus::On(_));
            assessment.fingerprints.push(match status {
                CaptureStatus::On(fingerprint) | CaptureStatus::Outdated(fingerprint) => Some(fingerprint),
                CaptureStatus::Off => None,
            });
        }

        let mut gaps = Vec::new();
        let mut intact_indexes = BTreeSet::new();
        for (index, target) in plan.model.targets.iter().enumerate() {
            let Some(table_index) = target.get_captured_table_index() else { continue };
            let Some(stored) = &plan.tables[index].metadata.capture_fingerprint else { continue };
            if known_gaps.contains(&target.source) {
                continue;
            }
            let Some(current) = &assessment.fingerprints[table_index] else {
                gaps.push((&target.source, "it is no longer captured, or was dropped and made again"));
                continue;
            };
            if let Some((cause, _)) = stored.unbroken.iter().find(|token| !current.unbroken.contains(token)) {
                gaps.push((&target.source, cause.as_str()));
            } else {
                intact_indexes.insert(table_index);
            }
            if is_rewritten(stored, current) {
                assessment.rewritten_targets.insert(index);
            }
        }
        if !known_gaps.is_total {
            let intact_tables: Vec<_> = intact_indexes.iter().map(|index| captured_tables[*index].clone()).collect();
            assessment.health =
                self.check_log_health(&intact_tables).map_err(|error| add_gap_context(error, captured_tables))?;
        }

        gaps.dedup();
        if gaps.is_empty() {
            return Ok(assessment);
        }
        let causes: Vec<_> =
            gaps.iter().map(|(table, cause)| format!("changes to {table} were lost: {cause}")).collect();
        Err(Error::gap(gaps.into_iter().map(|(table, _)| table.clone()), causes.join("\n")))
    }

    /// Fails with a gap unless the log of `tables` can be read from the checkpoint.
    fn check_log_health(&mut self, tables: &[CapturedTable]) -> Result<CaptureHealth> {
        let checkpoint = &self.warehouse_session.checkpoint;
        let Some(position) = &checkpoint.position else { return Ok(CaptureHealth::default()) };
        if checkpoint.capture != self.warehouse_session.store.capture {
            let cause = format!(
                "the warehouse was copied or moved, and its position belongs to the original; if that is gone, \
                 `nightload setup --moved` goes on with its capture {} and loses nothing",
                checkpoint.capture
            );
            return Err(Error::gap([], cause));
        }
        self.source.require_change_log()?.check_health(tables, position)
    }
}

/// Whether a part of the table has been attached, or has both new storage and a new definition.
fn is_rewritten(stored: &CaptureFingerprint, current: &CaptureFingerprint) -> bool {
    let is_changed = |new: &Rewrite| {
        stored
            .rewritten
            .iter()
            .any(|old| old.of == new.of && old.storage != new.storage && old.definition != new.definition)
    };
    // A token that is also the table's `storage` is left to `find_unlogged_changes`, which needs both to have one.
    let is_storage = |part: &String| stored.storage.is_some() && current.storage.as_ref() == Some(part);
    let is_attached = |part: &String| !stored.attached.contains(part) && !is_storage(part);
    current.rewritten.iter().any(is_changed) || current.attached.iter().any(is_attached)
}

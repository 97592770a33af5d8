//! Hands a source table's log over between a plain copy and a replica, when an edit turns the copy into a derived table
//! or back.
//!
//! Invariant: the new reader of the log inherits the old reader's capture fingerprint, so that the pending changes are
//! either applied or reported as a gap.

use super::Plan;
use crate::config::DeletePolicy;
use crate::state::TableMetadataMap;

/// A derived table that the last load maintained as a plain copy. Its live rows are the source's at the checkpoint.
#[derive(Debug, Clone, Copy)]
pub struct FormerCopy {
    /// Indexes in `Model::targets`.
    pub target_index: usize,
    pub replica_index: usize,
}

/// Lists only those whose rows depend on more than the source's current state.
pub fn list_former_copies(plan: &Plan, stored: &TableMetadataMap) -> Vec<FormerCopy> {
    let targets = &plan.model.targets;
    let mut copies = Vec::new();
    for (target_index, target) in targets.iter().enumerate() {
        let Some((query, metadata)) = target.get_query().zip(stored.get(&target.name)) else { continue };
        let keeps_rows = target.existing.is_some() && !plan.tables[target_index].is_replaced;
        let keeps_past = target.history || target.deletes != DeletePolicy::Hard;
        if metadata.capture_fingerprint.is_none() || !keeps_rows || !keeps_past {
            continue;
        }
        let replica_index = query.get_key_replica();
        let replica = &targets[replica_index];
        if replica.source == metadata.source && replica.get_captured_table_index().is_some() {
            copies.push(FormerCopy { target_index, replica_index });
        }
    }
    copies
}

pub(super) fn inherit_fingerprints(plan: &mut Plan, stored: &TableMetadataMap) {
    for copy in list_former_copies(plan, stored) {
        if plan.model.targets[copy.replica_index].existing.is_none() {
            let fingerprint = &stored[&plan.model.targets[copy.target_index].name].capture_fingerprint;
            plan.tables[copy.replica_index].metadata.capture_fingerprint.clone_from(fingerprint);
        }
    }
    for (target, table) in plan.model.targets.iter().zip(&mut plan.tables) {
        let is_loaded_copy = target.replica.is_none()
            && target.get_captured_table_index().is_some()
            && target.existing.is_some()
            && stored.contains_key(&target.name);
        if !is_loaded_copy || !target.history || table.is_replaced || table.metadata.capture_fingerprint.is_some() {
            continue;
        }
        let replicas = stored.iter().filter(|(name, metadata)| metadata.auxiliary_tables.contains(name));
        table.metadata.capture_fingerprint = replicas
            .filter(|(_, replica)| replica.source == target.source)
            .find_map(|(_, replica)| replica.capture_fingerprint.clone());
    }
}

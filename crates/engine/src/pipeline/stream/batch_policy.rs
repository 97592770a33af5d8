//! Decides where a range of the log is split into batches, other than at the memory budget.
//!
//! Invariant: the policy affects only the cost of a load, never its result.

use std::collections::HashMap;

use nightload_core::connector::BatchPreference;

use crate::apply::ChangeApplier;
use crate::plan::Target;

/// Where every version of a key is paired with each row that reads it, a batch costs the square of these numbers. They
/// keep that below the fixed cost of one more batch, which is far higher without indexes.
const MAX_INDEXED_VERSION_COUNT: u16 = 256;
const MAX_SCANNED_VERSION_COUNT: u16 = 4096;

#[derive(Debug, Clone, Default)]
pub struct BatchPolicy {
    pub preference: BatchPreference,
    /// The first part of a large transaction is applied while the rest is still being received.
    pub splits_transactions: bool,
    /// By a target's index, the number of versions of one key that ends a batch.
    pub version_limits: HashMap<usize, u16>,
}

impl BatchPolicy {
    pub fn for_applier(applier: &ChangeApplier<'_>, is_one_batch: bool) -> Self {
        let targets = &applier.plan.model.targets;
        let is_plain_copy =
            |target: &Target| target.get_input().is_some() && !target.needs_whole_batch() && !target.has_weak_key();
        let has_only_copies = targets.iter().all(is_plain_copy);
        // Where each batch scans its tables, a second one costs more than starting early saves.
        let preference = if is_one_batch || applier.get_dialect().is_append_only() {
            BatchPreference::Single
        } else if has_only_copies {
            BatchPreference::Balanced
        } else {
            BatchPreference::Large
        };
        let splits_transactions = preference == BatchPreference::Balanced && applier.screen.is_none();
        Self { preference, splits_transactions, version_limits: list_version_limits(applier) }
    }
}

/// Has each target with versions that some reader cannot seek among.
fn list_version_limits(applier: &ChangeApplier<'_>) -> HashMap<usize, u16> {
    let has_indexes = applier.get_dialect().has_indexes();
    let limit = if has_indexes { MAX_INDEXED_VERSION_COUNT } else { MAX_SCANNED_VERSION_COUNT };
    let mut limits = HashMap::new();
    for reader in &applier.plan.model.targets {
        let is_scanned = |input: &usize| reader.get_block().is_some() || !applier.get_builder(*input).seeks_versions();
        limits.extend(reader.list_dependencies().filter(is_scanned).map(|input| (input, limit)));
    }
    limits
}

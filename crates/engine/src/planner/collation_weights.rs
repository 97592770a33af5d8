//! Reads the weights of collations before a load needs them.
//!
//! Invariant: nothing is sent to a source that has no weighted collations.

use nightload_core::Result;
use nightload_core::model::{Equality, MaskKind};

use crate::plan::{Model, Target};

/// Reads the weights of each collation under which the loader computes a key or a hash.
pub fn load_collation_weights(model: &Model) -> Result<()> {
    let read_targets = model.targets.iter().filter(|target| !model.is_held(target));
    for column in read_targets.filter_map(Target::get_input).flat_map(|input| &input.columns) {
        let compared_column = match (&column.normalization, &column.mask) {
            (Some(rule), _) => &rule.key,
            (_, Some(mask)) if mask.kind == MaskKind::Hash => &mask.clear_column,
            _ => continue,
        };
        if let Equality::Weighted(collation) = &compared_column.equality {
            collation.load_weights()?;
        }
    }
    Ok(())
}

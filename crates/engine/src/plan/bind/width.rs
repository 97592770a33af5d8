//! Rejects a target that has more columns than the warehouse can hold or process.

use nightload_core::sql::Dialect;
use nightload_core::{Error, Result};

use crate::plan::Target;

/// The columns that a temporary table has besides the target's data columns and a second copy of its key.
const STAGING_COLUMNS: usize = 4;
/// The columns that a query with window functions needs besides those.
const WINDOW_COLUMNS: usize = 16;

pub fn require_supported_width(dialect: &dyn Dialect, target: &Target) -> Result<()> {
    let Some(limits) = dialect.get_capabilities().column_limits else { return Ok(()) };
    let column_count = target.fields.len() + target.lookups.len();
    let staging_overhead = STAGING_COLUMNS + target.key.len();
    let mut max_count = limits.per_table.saturating_sub(staging_overhead.max(target.metadata_columns.iter().count()));
    if target.history || target.get_input().is_none() {
        max_count = max_count.min(limits.per_select_list.saturating_sub(staging_overhead + WINDOW_COLUMNS));
    }
    if column_count <= max_count {
        return Ok(());
    }
    Err(Error::setup(
        format!(
            "{} columns of {} would be loaded, but at most {max_count} fit: {} allows {} in a table, and the \
             bookkeeping and staging columns count too",
            column_count,
            target.source,
            dialect.engine(),
            limits.per_table
        ),
        "load fewer with `exclude` or `select`, or split them between two targets",
    ))
}

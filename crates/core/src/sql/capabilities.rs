//! What a warehouse supports, as far as planning depends on it.

use crate::Error;

/// The default supports everything, without limits.
#[derive(Debug, Default)]
pub struct Capabilities {
    /// Set if the warehouse cannot run `before` and `after` hooks: the reason, and an alternative.
    pub hook_error: Option<Error>,
    pub column_limits: Option<ColumnLimits>,
}

#[derive(Debug, Clone, Copy)]
pub struct ColumnLimits {
    pub per_table: usize,
    pub per_select_list: usize,
}

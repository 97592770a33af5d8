//! The condition that a reference is not too long or too large for the key of its dimension.

use nightload_core::model::TextComparison;
use nightload_core::sql::{Expr, Function, TableAlias};

use super::StatementBuilder;
use super::keys::normalize_text;
use crate::plan::Lookup;

/// More characters than a key can have. Not every warehouse lets SUBSTRING omit its length.
const MAX_EXCESS_LENGTH: i64 = 1_000_000;

impl StatementBuilder<'_> {
    /// Unknown if a column of `lookup` is NULL in `row`.
    pub(super) fn fits_dimension_key(&self, lookup: &Lookup, row: TableAlias<'_>) -> Expr {
        let mut conditions = Vec::new();
        for limit in self.model.list_reference_limits(self.target, lookup) {
            let reference = row.column(&self.target.fields[limit.field_index].column);
            let excess_start = i64::from(limit.max_length) + 1;
            let excess = Function::Substring.call([reference, excess_start.into(), MAX_EXCESS_LENGTH.into()]);
            let comparison = TextComparison { trailing_spaces: limit.ignores_trailing_spaces, ..Default::default() };
            conditions.push(normalize_text(excess, comparison).eq(Expr::Code(String::new())));
        }
        for range in self.model.list_reference_ranges(self.target, lookup) {
            let reference = row.column(&self.target.fields[range.field_index].column);
            let [lower, upper] = range.bounds;
            conditions.push(reference.clone().gt(lower).and(reference.lt(upper)));
        }
        Expr::all(conditions)
    }
}

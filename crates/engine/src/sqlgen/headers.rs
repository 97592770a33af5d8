//! Headers: joined tables whose integer key starts with the driving table's first key column, such as orders for
//! their lines.
//!
//! Invariant: the rows in a range of that column join only the headers in the same range.

use nightload_core::sql::{Select, TableAlias};

use super::{IntegerRange, StatementBuilder};
use crate::plan::{KeyJoin, QueryPlan, Scan};

impl StatementBuilder<'_> {
    pub fn list_headers<'q>(&self, query: &'q QueryPlan) -> Vec<&'q Scan> {
        let key = self.for_target(query.get_key_replica()).get_first_key_column();
        let is_header = |join: &&KeyJoin| {
            let reference = &join.condition.on[0];
            reference.scan == query.derive_key(query.get_root())
                && reference.column.name == key.name
                && key.ty.is_integer()
                && self.for_replica(query, join.right).has_integer_key()
        };
        query.list_joins().filter(is_header).map(|join| query.get_scan(join.right)).collect()
    }

    /// Repeats the driving table's `range` in the join of each header. Planners do not infer it, and would
    /// hash every header for each range.
    pub(super) fn limit_headers(&self, query: &QueryPlan, rows: &mut Select, range: IntegerRange) {
        for header in self.list_headers(query) {
            let key = TableAlias(&header.alias).column(self.for_target(header.replica).get_first_key_column());
            if let Some(join) = rows.joins.iter_mut().find(|join| join.right.alias.as_ref() == Some(&header.alias)) {
                join.condition = join.condition.clone().and(range.build_condition(key));
            }
        }
    }
}

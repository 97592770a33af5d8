//! The checks on a fact table that is adopted without a column for the source's key.

use nightload_core::Error;
use nightload_core::sql::{Expr, JoinHint, Select, Statement};

use super::{PlannedStatement, StatementBuilder, T, build_count, require_no_rows};

impl StatementBuilder<'_> {
    /// Counts the rows that `keep` protects, and then the others, before `alterations` have added their columns.
    pub fn count_kept_and_replaced_rows(&self, alterations: &[Statement]) -> [PlannedStatement; 2] {
        let mut rows = self.scan_target().add_wildcard(T);
        for statement in alterations {
            if let Statement::AddColumn { column, .. } = statement {
                let value = column.default.clone().map_or_else(|| self.build_null(column), Expr::Native);
                rows = rows.add_named_column(&column.name, value);
            }
        }
        let rows = Select::scan(rows, T);
        [self.is_kept(), !self.is_kept()].map(|filter| build_count(rows.clone().add_filter(filter), JoinHint::Scan))
    }

    /// Fails if a row that was just loaded meets `keep`. A kept row without a key may stand for the same source row.
    pub fn require_no_loaded_row_kept(&self) -> PlannedStatement {
        let error = Error::setup(
            format!(
                "{}: {{n}} source rows are in the range that `keep` protects, and would be counted twice",
                self.target.name
            ),
            "leave them out with `where`, or narrow `keep` to the rows that the source no longer has",
        );
        require_no_rows(
            self.scan_target().add_filter(self.have_same_key(T, T).and(self.is_kept())),
            JoinHint::Scan,
            error,
        )
    }
}

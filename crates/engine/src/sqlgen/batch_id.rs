//! The `batch_id` column: the number of the warehouse commit that last wrote a row.
//!
//! Invariant: `build_insert` and `build_update` set it, so no statement that they build can leave it behind.

use nightload_core::sql::{Expr, Function, Select, Statement, TableAlias};

use super::{Assignment, PlannedStatement, StatementBuilder, T};

/// The column of `select_max_batch_id`.
pub const MAX_BATCH_ID: &str = "nightload_max";

impl StatementBuilder<'_> {
    pub(super) fn add_batch_id(&self, mut assignments: Vec<Assignment>) -> Vec<Assignment> {
        if let Some(batch_id) = &self.target.metadata_columns.batch_id {
            assignments.retain(|(column, _)| column.name != batch_id.name);
            assignments.push((batch_id.clone(), Expr::Variable(self.batch_id)));
        }
        assignments
    }

    /// Sets the column in every row if it is new, or if `alterations`, a new type or new history change the rows' values.
    pub fn stamp_altered_rows(&self, alterations: &[Statement], is_retyped: bool) -> Option<PlannedStatement> {
        let batch_id = self.target.metadata_columns.batch_id.as_ref()?;
        let valid_from = self.target.metadata_columns.valid_from.as_ref();
        let starts_history = valid_from.is_some_and(|column| !self.has_existing_column(column));
        let changes_values = |statement: &Statement| match statement {
            Statement::AddColumn { column, .. } => column.identity,
            other => matches!(other, Statement::Update { .. }),
        };
        let is_needed = is_retyped
            || starts_history
            || !self.has_existing_column(batch_id)
            || alterations.iter().any(changes_values);
        is_needed.then(|| self.build_update(None, Vec::new(), !self.is_kept()))
    }

    /// One row with the greatest value in the column; `None` if the warehouse table has no such column.
    pub fn select_max_batch_id(&self) -> Option<Select> {
        let batch_id = self.target.metadata_columns.batch_id.as_ref()?;
        let maximum = Function::Coalesce.call([Function::Max.call([T.column(batch_id)]), Expr::Integer(0)]);
        let row = self.scan_target().add_named_column(MAX_BATCH_ID, maximum);
        self.has_existing_column(batch_id).then(|| Select::scan(row, TableAlias("m")))
    }
}

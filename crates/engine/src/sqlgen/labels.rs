//! Corrects enum labels that the source has renamed.
//!
//! Invariant: stored and staged rows get the same correction, so a rename opens no version.

use nightload_core::model::{Column, Value};
use nightload_core::sql::{Expr, Statement};

use super::{PlannedStatement, StatementBuilder, T};

#[derive(Debug, Clone)]
pub struct RenamedLabel {
    /// An index in `Target::fields`.
    pub field_index: usize,
    pub old_label: String,
    pub new_label: String,
}

impl StatementBuilder<'_> {
    /// Corrects every version of every row that `keep` does not protect.
    pub fn rename_stored_labels(&self, labels: &[RenamedLabel]) -> Vec<PlannedStatement> {
        let rename_label = |label| {
            let (column, new_label, has_old_label) = self.match_label(label);
            let assignments = self.add_run_id(vec![(column.clone(), new_label)]);
            self.build_update(None, assignments, has_old_label.and(!self.is_kept()))
        };
        labels.iter().map(rename_label).collect()
    }

    /// Corrects the changes that were logged before the rename.
    pub fn rename_staged_labels(&self, labels: &[RenamedLabel]) -> Vec<PlannedStatement> {
        let rename_label = |label| {
            let (column, new_label, filter) = self.match_label(label);
            let set = vec![(column.name.clone(), new_label)];
            Statement::Update { table: self.get_temporary_table("stage"), from: None, set, filter }.into()
        };
        labels.iter().map(rename_label).collect()
    }

    /// Returns the column, its new value, and the condition that `T` has the old one.
    fn match_label(&self, label: &RenamedLabel) -> (&Column, Expr, Expr) {
        let column = &self.target.fields[label.field_index].column;
        let old_label = self.build_constant(Value::Text(&label.old_label), column);
        let new_label = self.build_constant(Value::Text(&label.new_label), column);
        (column, new_label, !T.column(column).is_distinct_from(old_label, column))
    }
}

//! Brings a work table, whose rows were copied at various times, up to date with a batch of the log.
//!
//! Every statement here follows `load_incoming_rows`.

use nightload_core::model::TableName;
use nightload_core::sql::{Expr, JoinHint, Select, Statement};

use super::intake::UNCHANGED_MASK;
use super::stage::is_upsert;
use super::{PlannedStatement, S, StatementBuilder, T, build_delete};
use crate::compaction::ChangeBatch;

/// Where a replay finds the values that the log left out as unchanged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UnchangedValues {
    /// The work table has exactly one row for each partial row.
    WorkTable,
    /// The partial rows are left out, for the caller to read again.
    Source,
}

fn is_partial() -> Expr {
    S.named(UNCHANGED_MASK).is_not_null()
}

impl StatementBuilder<'_> {
    /// Each live partial row `S`, with the copied rows `T` that have its unchanged values; and those that have none.
    pub fn select_partial_rows(&self, work_table: &TableName) -> [Select; 2] {
        let rows = self.join_copied_rows(work_table).add_filter(is_partial());
        [rows.clone(), rows.add_filter(self.is_unmatched(T))]
    }

    /// A row whose key has changed has no match, since the copy may have read it under either key, or not at all.
    /// Nor has a complete row, which a resumed copy may have read twice.
    fn join_copied_rows(&self, work_table: &TableName) -> Select {
        let is_match = Expr::all([self.have_same_key(T, S), self.is_update_of_same_key(), is_partial()]);
        self.scan_temporary_table("incoming", S).add_left_join(work_table, T, is_match).add_filter(is_upsert(S))
    }

    pub fn replay_batch(
        &self,
        work_table: &TableName,
        batch: &ChangeBatch,
        unchanged_values: UnchangedValues,
    ) -> Vec<PlannedStatement> {
        let incoming = self.get_temporary_table("incoming");
        let columns = self.get_nullable_fields();
        let mut statements = Vec::from_iter(batch.truncated_at.map(|_| build_delete(work_table, None, Expr::TRUE)));
        let new_rows = match unchanged_values {
            UnchangedValues::Source => {
                Select::scan(&incoming, S).add_filter(is_upsert(S).and(S.named(UNCHANGED_MASK).is_null()))
            }
            UnchangedValues::WorkTable => {
                let values = (self.target.fields.iter().enumerate())
                    .map(|(index, field)| self.fill_unchanged(&batch.unchanged_fields, index, T.column(&field.column)));
                let rows = self.join_copied_rows(work_table).add_columns(values);
                statements.push(self.create_temporary_table("replayed", columns.clone()));
                statements.push(self.fill_temporary_table("replayed", columns.clone(), rows, JoinHint::Scan));
                self.scan_temporary_table("replayed", S)
            }
        };
        let changed_keys = self.match_by_key(&incoming, Expr::TRUE, JoinHint::Scan);
        statements.push(build_delete(work_table, Some(changed_keys), Expr::TRUE));
        let query = new_rows.add_columns(self.list_fields(S)).into();
        statements.push(Statement::Insert { table: work_table.clone(), columns, query, joins: JoinHint::Scan }.into());
        statements
    }
}

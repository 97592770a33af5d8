//! Applies the stage to the target: the delete policy, and the rows of a table without history.

use nightload_core::Error;
use nightload_core::model::Column;
use nightload_core::sql::{BinaryOperator, Expr, Function, JoinHint, Relation, Select, TableAlias, Window};

use super::row_state::{build_flag, build_flag_if};
use super::stage::{
    COMMIT_TIME, INSERT, INSERT_THEN_DELETE, KEY_ONLY_DELETE, OPERATION, is_delete, is_key_only_delete, is_upsert,
};
use super::{
    Assignment, PlannedStatement, S, StagedRows, StatementBuilder, T, assign, assign_staged, build_count, build_delete,
    differ_in, require_no_rows,
};
use crate::config::DeletePolicy;

impl StatementBuilder<'_> {
    /// Removes from the stage what must not be applied, and fails for keys that the warehouse cannot tell apart.
    pub fn build_stage_filters(&self) -> Vec<PlannedStatement> {
        let mut statements = Vec::new();
        if self.target.keep.is_some() {
            statements.extend(self.unstage_kept_rows());
        }
        if self.target.merges_keys() {
            statements.extend(self.require_distinct_keys());
        }
        if self.has_key_spellings() {
            statements.push(self.unstage_respelled_keys());
        }
        statements
    }

    fn unstage_kept_rows(&self) -> Vec<PlannedStatement> {
        let kept_keys = self.get_stage().scan().add_driving_join(self.get_table(), T, self.have_same_key(T, S));
        let kept_keys = kept_keys.add_filter(self.is_open(T).and(self.is_kept())).add_columns(self.list_key_values(S));
        let mut statements = Vec::from(self.materialize("kept", self.list_key_columns(), kept_keys, JoinHint::Seek));
        let kept_rows = self.match_by_key(self.get_temporary_table("kept"), Expr::TRUE, JoinHint::Scan);
        statements.push(build_delete(&self.get_temporary_table("stage"), Some(kept_rows), Expr::TRUE));
        statements
    }

    /// Fails if a staged key equals, for the warehouse, a stored or staged key that differs for the source.
    fn require_distinct_keys(&self) -> [PlannedStatement; 2] {
        let exact_fields =
            self.target.list_key_fields().filter(|field| field.source_column.has_unique_representation());
        let is_other_key = differ_in(S, T, exact_fields.map(|field| &field.column));
        let staged_keys = self.scan_temporary_table("stage", T).add_columns(self.list_key_values(T));
        let candidates: [(Relation, JoinHint); 2] =
            [(self.get_table().into(), JoinHint::Seek), (staged_keys.into(), JoinHint::Scan)];
        candidates.map(|(relation, joins)| {
            let matches = self.get_stage().scan().add_driving_join(relation, T, self.have_same_key(T, S));
            require_no_rows(matches.add_filter(is_other_key.clone()), joins, self.build_merged_keys_error())
        })
    }

    /// A key that only changed its spelling may have been compacted into a delete and an insert.
    fn unstage_respelled_keys(&self) -> PlannedStatement {
        let stage = self.get_temporary_table("stage");
        let upserts = self.match_by_key(&stage, is_upsert(S), JoinHint::Scan);
        let operator = if self.target.history { BinaryOperator::Equal } else { BinaryOperator::LessOrEqual };
        let is_superseded = T.named(COMMIT_TIME).apply_operator(operator, S.named(COMMIT_TIME));
        build_delete(&stage, Some(upserts), is_delete(T).and(is_superseded))
    }

    pub(super) fn build_merged_keys_error(&self) -> Error {
        Error::setup(
            format!(
                "{}: the source has keys that differ only in letter case or trailing spaces, which the warehouse takes for one",
                self.target.name
            ),
            "give the warehouse's key columns a binary collation, or make those keys differ in the source and run `nightload reload`",
        )
    }

    /// Removes the rows of deleted keys, under hard deletes.
    pub fn delete_rows(&self) -> Vec<PlannedStatement> {
        if self.target.deletes != DeletePolicy::Hard {
            return Vec::new();
        }
        let stage = self.get_temporary_table("stage");
        let match_deletes = |joins| Some(self.match_by_key(&stage, is_delete(S), joins));
        let mut statements = vec![build_delete(self.get_table(), match_deletes(JoinHint::Seek), !self.is_kept())];
        if self.target.history {
            // The staged versions before a key's last delete go with it.
            let is_earlier = T.named(COMMIT_TIME).le(S.named(COMMIT_TIME));
            statements.push(build_delete(&stage, match_deletes(JoinHint::Scan), is_earlier));
        }
        statements
    }

    /// Removes every row that `keep` does not protect.
    pub fn delete_all_rows(&self) -> PlannedStatement {
        build_delete(self.get_table(), None, !self.is_kept())
    }

    /// Flags the rows of keys that were deleted with no values staged, under soft deletes.
    pub fn flag_key_only_deletes(&self) -> Option<PlannedStatement> {
        if !self.has_soft_deletes() || self.target.history {
            return None;
        }
        let deletes = self.match_by_key(self.get_stage().relation, is_key_only_delete(S), JoinHint::Seek);
        Some(self.build_update(Some(deletes), self.assign_metadata(), self.is_live(T)))
    }

    /// The staged row `S` belongs in the table afterwards.
    pub(super) fn is_written(&self) -> Expr {
        if self.has_soft_deletes() { S.named(OPERATION).lt(KEY_ONLY_DELETE) } else { is_upsert(S) }
    }

    /// Like `is_written`, for keys that the source says are new, or are not. `None` stands for both.
    fn is_written_as(&self, is_new: Option<bool>) -> Expr {
        let is_insert = S.named(OPERATION).is_in([INSERT, INSERT_THEN_DELETE]);
        match is_new {
            None => self.is_written(),
            Some(true) => self.is_written().and(is_insert),
            Some(false) => self.is_written().and(!is_insert),
        }
    }

    pub fn count_written(&self, rows: &StagedRows, is_new: Option<bool>) -> PlannedStatement {
        build_count(rows.scan().add_filter(self.is_written_as(is_new)), JoinHint::Seek)
    }

    /// Overwrites the rows of staged keys, in a table without history.
    pub fn update_existing_rows(&self, rows: &StagedRows, is_new: Option<bool>) -> PlannedStatement {
        let mut assignments = assign_staged(self.list_mutable_columns());
        assignments.extend(self.assign_metadata());
        if assignments.is_empty() {
            // A table of nothing but its key still has its matches counted.
            assignments = assign_staged(self.list_key_columns().first());
        }
        let staged = self.match_by_key(&rows.relation, self.is_written_as(is_new), rows.joins);
        self.build_update(Some(staged), assignments, Expr::TRUE)
    }

    /// Inserts the staged keys that the table lacks, in a table without history.
    pub fn insert_missing_rows(&self, rows: &StagedRows, is_new: Option<bool>) -> PlannedStatement {
        let is_missing = self.is_written_as(is_new).and(self.is_unmatched(T));
        self.build_insert(self.assign_new_row(), self.join_current_row(rows.scan()).add_filter(is_missing), rows.joins)
    }

    /// Whether `replace_rows` is cheaper than updates and inserts, and loses no value of the rows that it deletes.
    pub fn can_replace_rows(&self) -> bool {
        let target = self.target;
        if !self.dialect.is_append_only() || target.history || target.keep.is_some() {
            return false;
        }
        let written_columns = target.list_columns();
        let mut stored_columns = target.existing.iter().flat_map(|table| &table.columns);
        target.metadata_columns.surrogate_key.is_none()
            && stored_columns.all(|stored| written_columns.iter().any(|column| column.name == stored.name))
    }

    /// Does the work of `delete_rows`, `update_existing_rows` and `insert_missing_rows`, with one scan of the table.
    pub fn replace_rows(&self, rows: &StagedRows) -> [PlannedStatement; 2] {
        let is_removed = if self.target.deletes == DeletePolicy::Hard { Expr::TRUE } else { self.is_written() };
        let staged_keys = self.match_by_key(self.get_stage().relation, is_removed, JoinHint::Seek);
        [
            build_delete(self.get_table(), Some(staged_keys), Expr::TRUE),
            self.build_insert(self.assign_new_row(), rows.scan().add_filter(self.is_written()), rows.joins),
        ]
    }

    /// The data columns, without a key that cannot change its spelling.
    pub(super) fn list_mutable_columns(&self) -> Vec<&Column> {
        let is_fixed = |column: &Column| {
            let mut key_fields = self.target.list_key_fields();
            key_fields.any(|field| field.column.name == column.name && field.source_column.has_unique_representation())
        };
        self.target.list_data_columns().filter(|column| !is_fixed(column)).collect()
    }

    /// The metadata that follows from the operation and commit time of `S`.
    pub(super) fn assign_metadata(&self) -> Vec<Assignment> {
        let metadata = &self.target.metadata_columns;
        let assignments = [
            assign(&metadata.is_deleted, |column| build_flag_if(is_delete(S), column)),
            assign(&metadata.deleted_at, |_| Expr::when(is_delete(S), S.named(COMMIT_TIME))),
            assign(&metadata.is_inferred, |column| build_flag(false, column)),
            assign(&metadata.changed_at, |_| S.named(COMMIT_TIME)),
        ];
        self.add_run_id(assignments.into_iter().flatten().collect())
    }

    pub(super) fn assign_new_row(&self) -> Vec<Assignment> {
        let mut assignments = assign_staged(self.target.list_data_columns());
        assignments.extend(self.assign_metadata());
        assignments.extend(self.assign_surrogate_key(self.list_key_values(S)));
        assignments
    }

    /// Numbers new rows, in an adopted table whose surrogate key the warehouse does not generate.
    pub(super) fn assign_surrogate_key(&self, order_by: Vec<Expr>) -> Option<Assignment> {
        const G: TableAlias<'_> = TableAlias("g");
        let column = self.target.metadata_columns.surrogate_key.as_ref()?;
        if column.identity || column.default.is_some() {
            return None;
        }
        let positive_keys = Select::scan(self.get_table(), G).add_filter(G.column(column).gt(0));
        let max_key = positive_keys.add_columns([Function::Max.call([G.column(column)])]);
        let last_key = Function::Coalesce.call([Expr::Subquery(Box::new(max_key.into())), 0.into()]);
        let row_number = Function::RowNumber.call([]).over(&Window::new([], order_by));
        Some((column.clone(), last_key.apply_operator(BinaryOperator::Plus, row_number)))
    }
}

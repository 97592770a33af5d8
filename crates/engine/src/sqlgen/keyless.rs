//! A table with no key, in which a hash of each row stands in for one.
//!
//! Invariant: equal rows have equal hashes, so the table is right if it has the source's number of rows for each hash.

use nightload_core::Error;
use nightload_core::model::{DateTimeValue, Rows, TableName, Type};
use nightload_core::sql::{Expr, Function, JoinHint, Query, Relation, Select, TableAlias, Window};

use super::stage::{COMMIT_TIME, INSERT, is_delete, is_upsert};
use super::{
    PlannedStatement, S, StatementBuilder, T, assign_staged, build_delete, require_no_rows, strip_constraints,
};
use crate::compaction::{ChangeBatch, Operation};

const ROW_COUNT: &str = "nightload_count";

impl StatementBuilder<'_> {
    /// Applies the truncate of a batch, and stages one row for each copy that it inserts or deletes.
    pub fn stage_keyless_batch(&self, batch: &ChangeBatch) -> Vec<PlannedStatement> {
        let mut statements = Vec::new();
        if batch.truncated_at.is_some() {
            statements.push(self.report_as(Operation::Delete, self.delete_all_rows()));
        }
        statements.push(self.create_stage());
        statements.extend(self.load_rows(
            self.get_temporary_table("stage"),
            self.list_change_columns(),
            &batch.complete_rows,
        ));
        statements
    }

    /// The statements of a batch with inserts and deletes, without its bulk load.
    pub fn explain_keyless(&self) -> Vec<PlannedStatement> {
        std::iter::once(self.create_stage()).chain(self.apply_staged_copies(true)).collect()
    }

    pub fn apply_staged_copies(&self, has_deletes: bool) -> Vec<PlannedStatement> {
        let mut statements = Vec::new();
        if has_deletes {
            statements.extend(self.count_deleted_copies());
            statements.push(self.require_deleted_copies());
            statements.extend(self.delete_copies());
        }
        let inserted_rows = self.get_stage().scan().add_filter(is_upsert(S));
        statements.push(self.build_insert(self.assign_new_row(), inserted_rows, JoinHint::Seek));
        statements
    }

    /// Fills the temporary table `deleted` with the number of staged deletes for each hash.
    fn count_deleted_copies(&self) -> [PlannedStatement; 2] {
        let mut columns = self.list_key_columns();
        columns.push(self.build_internal_column(ROW_COUNT, Type::Int64));
        let deletes = self.get_stage().scan().add_filter(is_delete(S)).group_by(self.list_key_values(S));
        let counts = deletes.add_columns(self.list_key_values(S)).add_columns([Function::Count.call([])]);
        self.materialize("deleted", columns, counts, JoinHint::Seek)
    }

    fn require_deleted_copies(&self) -> PlannedStatement {
        let short_hashes = self
            .join_current_row(self.scan_temporary_table("deleted", S))
            .add_named_column("one", 1)
            .group_by(self.list_key_values(S))
            .group_by([S.named(ROW_COUNT)])
            .set_having(Function::Count.call(self.list_key_values(T)).lt(S.named(ROW_COUNT)));
        let source = &self.target.source;
        let cause = format!("{source} has no key, and the warehouse lacks {{n}} of the rows that the log deletes");
        require_no_rows(
            Select::scan(short_hashes, TableAlias("d")),
            JoinHint::Seek,
            Error::gap([source.clone()], cause),
        )
    }

    /// Standard SQL cannot delete some of several equal rows, so all are deleted and the rest are inserted again.
    fn delete_copies(&self) -> Vec<PlannedStatement> {
        const COPY_NUMBER: &str = "nightload_number";
        let columns = strip_constraints(&self.target.list_columns());
        let window = Window::new(self.list_key_values(S), self.list_key_values(S));
        let copies = self
            .scan_temporary_table("deleted", S)
            .add_driving_join(self.get_table(), T, self.have_same_key(T, S))
            .add_columns(T.columns(&columns))
            .add_columns([S.named(ROW_COUNT)])
            .add_named_column(COPY_NUMBER, Function::RowNumber.call([]).over(&window));
        let remaining = Select::scan(copies, S)
            .add_filter(S.named(COPY_NUMBER).gt(S.named(ROW_COUNT)))
            .add_columns(S.columns(&columns));
        let deleted = self.match_by_key(self.get_temporary_table("deleted"), Expr::TRUE, JoinHint::Seek);
        let mut statements = Vec::from(self.materialize("remaining", columns.clone(), remaining, JoinHint::Seek));
        statements.push(build_delete(self.get_table(), Some(deleted), Expr::TRUE));
        statements.push(self.build_insert(
            assign_staged(&columns),
            self.scan_temporary_table("remaining", S),
            JoinHint::Seek,
        ));
        statements
    }

    /// Replaces the rows of `work_table` that have the hash of one of `changed` with `rows`.
    pub fn replace_copies(&self, work_table: &TableName, changed: Rows, rows: Rows) -> Vec<PlannedStatement> {
        let changed_table = self.get_temporary_table("changed");
        let mut statements = vec![self.create_temporary_table("changed", self.get_nullable_fields())];
        statements.extend(self.load_rows(changed_table.clone(), self.get_nullable_fields(), &changed.into()));
        let changed_hashes = self.match_by_key(changed_table, Expr::TRUE, JoinHint::Scan);
        statements.push(build_delete(work_table, Some(changed_hashes), Expr::TRUE));
        statements.extend(self.load_rows(work_table.clone(), self.target.list_field_columns(), &rows.into()));
        statements
    }

    /// Deletes the rows of each hash that `snapshot` has another number of, and lists those in the temporary table `unequal`.
    pub fn delete_unequal_copies(&self, snapshot: &Relation) -> Vec<PlannedStatement> {
        const WEIGHT: &str = "nightload_weight";
        let weigh = |rows: Relation, weight: i64| {
            Select::scan(rows, S).add_columns(self.list_key_values(S)).add_named_column(WEIGHT, weight)
        };
        let both_sides = Query::UnionAll(vec![weigh(snapshot.clone(), 1), weigh(self.get_table().into(), -1)]);
        let unequal_hashes = Select::scan(both_sides, S)
            .add_columns(self.list_key_values(S))
            .group_by(self.list_key_values(S))
            .set_having(Function::Sum.call([S.named(WEIGHT)]).ne(0));
        let stale_rows = self.match_by_key(self.get_temporary_table("unequal"), Expr::TRUE, JoinHint::Seek);

        let mut statements =
            vec![self.report_as(Operation::Delete, build_delete(self.get_table(), None, self.is_unmatched(T)))];
        statements.extend(self.materialize("unequal", self.list_key_columns(), unequal_hashes, JoinHint::Scan));
        statements
            .push(self.report_as(Operation::Delete, build_delete(self.get_table(), Some(stale_rows), Expr::TRUE)));
        statements
    }

    /// As `S`: the rows of `snapshot` whose hash `delete_unequal_copies` has listed.
    fn scan_unequal_copies(&self, snapshot: &Relation) -> Select {
        const U: TableAlias<'_> = TableAlias("u");
        let rows = self.select_as_staged(snapshot, DateTimeValue::now(), JoinHint::Scan).scan();
        rows.add_inner_join(self.get_temporary_table("unequal"), U, self.have_same_key(U, S))
    }

    pub fn insert_unequal_copies(&self, snapshot: &Relation) -> PlannedStatement {
        let insert = self.build_insert(self.assign_new_row(), self.scan_unequal_copies(snapshot), JoinHint::Scan);
        self.report_as(Operation::Insert, insert)
    }

    /// Like `insert_unequal_copies`, into the stage.
    pub fn stage_unequal_copies(&self, snapshot: &Relation) -> [PlannedStatement; 2] {
        let rows = self.scan_unequal_copies(snapshot).add_columns(self.list_fields(S));
        let inserts = rows.add_columns([INSERT.into(), S.named(COMMIT_TIME), 1.into()]);
        let insert = self.fill_temporary_table("stage", self.list_change_columns(), inserts, JoinHint::Scan);
        [self.create_stage(), self.report_as(Operation::Insert, insert)]
    }
}

//! Warehouse rows with NULL in their key: the members that `if_null` names, and rows that predate an adopted table's key.
//!
//! Invariant: no source row matches either kind. A member is never live, so no reconcile or comparison sees it.

use nightload_core::Error;
use nightload_core::model::DateTimeValue;
use nightload_core::sql::{Expr, Function, JoinHint, Select, TableAlias};

use super::row_state::build_flag;
use super::{PlannedStatement, S, StatementBuilder, T, assign, build_count, build_delete, require_no_rows};
use crate::compaction::Operation;
use crate::config::DeletePolicy;

impl StatementBuilder<'_> {
    /// `row` is one of the members that `add_null_members` inserts; never unknown.
    pub(super) fn is_null_member(&self, row: TableAlias<'_>) -> Expr {
        if self.target.null_members.is_empty() || self.target.get_surrogate_column().is_none() {
            return Expr::FALSE;
        }
        self.get_surrogate_key(row)
            .is_in(self.target.null_members.iter().copied())
            .and(self.is_unmatched(row))
            .is_true()
    }

    /// Inserts each member that an `if_null` names and the dimension lacks, or fails if its key cannot be NULL.
    pub fn add_null_members(&self) -> Vec<PlannedStatement> {
        let Some(surrogate_key) = self.target.get_surrogate_column() else { return Vec::new() };
        if !self.has_nullable_key() {
            return self.require_null_members();
        }
        let key_indexes = self.target.list_key_indexes();
        let insert_member = |member: &i64| {
            let mut assignments = self.assign_inferred_member();
            assignments.retain(|(column, _)| column.name != surrogate_key.name);
            for (column, value) in &mut assignments {
                if key_indexes.iter().any(|index| self.target.fields[*index].column.name == column.name) {
                    *value = self.build_null(column);
                }
            }
            assignments.push((surrogate_key.clone(), Expr::Integer(*member)));
            self.build_insert(assignments, self.scan_missing_member(*member), JoinHint::Seek)
        };
        self.target.null_members.iter().map(insert_member).collect()
    }

    /// Fails for each member that the dimension lacks and that `add_null_members` cannot insert.
    pub(super) fn require_null_members(&self) -> Vec<PlannedStatement> {
        let require_member = |member: &i64| {
            let error = Error::setup(
                format!("{} has no row with the surrogate key {member}, which `if_null` names", self.target.name),
                "insert that row and protect it with `keep`, or allow NULL in the table's key columns",
            );
            require_no_rows(self.scan_missing_member(*member), JoinHint::Seek, error)
        };
        self.target.null_members.iter().filter(|_| !self.has_nullable_key()).map(require_member).collect()
    }

    pub(super) fn has_nullable_key(&self) -> bool {
        self.target.list_key_indexes().iter().all(|index| self.target.fields[*index].column.nullable)
    }

    /// One row if the dimension lacks `member`, and none otherwise.
    pub(super) fn scan_missing_member(&self, member: i64) -> Select {
        const M: TableAlias<'_> = TableAlias("m");
        const ROW_COUNT: &str = "nightload_count";
        let members = Select::scan(self.get_table(), M).add_filter(self.get_surrogate_key(M).eq(member));
        let count = members.add_named_column(ROW_COUNT, Function::Count.call([]));
        Select::scan(count, S).add_filter(S.named(ROW_COUNT).eq(0))
    }

    /// `T` is a live row with NULL in its key; `None` if the table can have none.
    fn is_null_key_row(&self) -> Option<Expr> {
        let allows_null = self.target.list_key_fields().any(|field| field.column.nullable);
        if self.target.is_owned || self.target.is_keyless() || !allows_null {
            return None;
        }
        let has_null_key = self.have_same_key(T, T).to_bit().eq(0);
        Some(Expr::all([has_null_key, self.is_live(T), !self.is_kept()]))
    }

    /// Counts the rows of a table to adopt that have NULL in their key. It may lack its metadata and normalized columns.
    pub fn count_null_key_rows(&self) -> Option<PlannedStatement> {
        let existing = self.target.existing.as_ref()?;
        let mut target = self.target.clone();
        target.key = self.target.get_natural_key();
        let metadata = &mut target.metadata_columns;
        for column in
            [&mut metadata.valid_to, &mut metadata.is_deleted, &mut metadata.deleted_at, &mut metadata.is_inferred]
        {
            column.take_if(|column| existing.columns.iter().all(|other| other.name != column.name));
        }
        let filter = StatementBuilder { target: &target, ..*self }.is_null_key_row()?;
        Some(build_count(self.scan_target().add_filter(filter), JoinHint::Scan))
    }

    /// Applies `deletes` to the rows that have NULL in their key. Staged as deletes, they would match nothing.
    pub fn delete_null_key_rows(&self, time: DateTimeValue) -> Option<PlannedStatement> {
        let filter = self.is_null_key_row()?;
        let statement = match self.target.deletes {
            DeletePolicy::Ignore => return None,
            DeletePolicy::Hard => build_delete(self.get_table(), None, filter),
            DeletePolicy::Soft => {
                let metadata = &self.target.metadata_columns;
                let assignments = [
                    assign(&metadata.is_deleted, |column| build_flag(true, column)),
                    assign(&metadata.deleted_at, |column| self.build_time(time, column)),
                    assign(&metadata.changed_at, |column| self.build_time(time, column)),
                ];
                self.build_update(None, self.add_run_id(assignments.into_iter().flatten().collect()), filter)
            }
        };
        Some(self.report_as(Operation::Delete, statement))
    }
}

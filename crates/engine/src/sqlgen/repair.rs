//! The statements that repair the violations that `integrity` finds.
//!
//! Invariant: a repair derives every value from rows that are stored. It never invents a version to fill a hole.

use nightload_core::model::{Column, DateTimeValue};
use nightload_core::sql::{Expr, Function, JoinHint, RowMatch, Window};

use super::integrity::{chain, is_last_version, overlaps_next_version};
use super::row_state::{build_flag, build_flag_if};
use super::stage::COMMIT_TIME;
use super::{PlannedStatement, S, StatementBuilder, T, build_delete, differ_in, strip_constraints};

impl StatementBuilder<'_> {
    /// Repairs version chains and flags. A key without a current version gets its last one reopened if that is a
    /// deletion, or with `reopens_all`; otherwise a reload gives it the source's row.
    pub fn repair_versions(&self, reopens_all: bool) -> Vec<PlannedStatement> {
        if self.target.is_keyless() {
            return Vec::new();
        }
        let mut statements = self.delete_duplicate_rows();
        if self.has_nullable_key() {
            statements.extend(self.add_null_members());
        }
        statements.extend(self.resume_chains());
        if let Some((valid_from, valid_to)) = self.get_validity_columns() {
            let overlaps = overlaps_next_version().and(S.named(chain::NEXT_START).gt(S.named(chain::START)));
            statements.extend(self.set_version_ends(valid_from, valid_to, overlaps, S.named(chain::STORED_NEXT_START)));
            if self.has_complete_chains() {
                let can_reopen = if reopens_all { Expr::TRUE } else { S.named(chain::IS_DELETED).eq(1) };
                let is_closed = Expr::all([is_last_version(), S.named(chain::OPEN_COUNT).eq(0), can_reopen]);
                let open_end = self
                    .target
                    .open_until
                    .map_or_else(|| self.build_null(valid_to), |end| self.build_time(end, valid_to));
                statements.extend(self.set_version_ends(valid_from, valid_to, is_closed, open_end));
            }
        }
        let metadata = &self.target.metadata_columns;
        if let Some((column, is_wrong)) = metadata.is_current.as_ref().zip(self.has_wrong_is_current()) {
            statements.push(self.set_column(column, build_flag_if(self.is_open(T), column), is_wrong));
        }
        if let Some((column, is_wrong)) = metadata.deleted_at.as_ref().zip(self.has_wrong_deleted_at()) {
            statements.push(self.set_column(column, self.build_null(column), is_wrong));
        }
        statements
    }

    /// Gives the flags that a migration has just added the values that the table's other columns imply.
    pub fn initialize_added_flags(&self) -> Vec<PlannedStatement> {
        let metadata = &self.target.metadata_columns;
        let is_added = |column: &&Column| !self.has_existing_column(column);
        let mut statements = Vec::new();
        if let Some(column) = metadata.is_current.as_ref().filter(is_added) {
            statements.push(self.set_column(column, build_flag(false, column), !self.is_open(T)));
        }
        if let Some((column, deleted_at)) =
            metadata.is_deleted.as_ref().filter(is_added).zip(metadata.deleted_at.as_ref())
        {
            statements.push(self.set_column(column, build_flag(true, column), T.column(deleted_at).is_not_null()));
        }
        statements
    }

    fn set_column(&self, column: &Column, value: Expr, filter: Expr) -> PlannedStatement {
        self.build_update(None, vec![(column.clone(), value)], filter)
    }

    /// Sets `valid_to` to `end` in the versions that meet `condition`. Both read `scan_chains`.
    fn set_version_ends(
        &self,
        valid_from: &Column,
        valid_to: &Column,
        condition: Expr,
        end: Expr,
    ) -> Vec<PlannedStatement> {
        let mut columns = self.list_key_columns();
        columns
            .extend([valid_from.copy_without_constraints(COMMIT_TIME), valid_to.copy_without_constraints(chain::END)]);
        let ends = self
            .scan_chains(valid_from, valid_to)
            .add_filter(condition)
            .add_columns(self.list_key_values(S))
            .add_columns([S.named(chain::STORED_START), end]);
        let mut versions = self.match_by_key(self.get_temporary_table("ends"), Expr::TRUE, JoinHint::Scan);
        versions.on.push((T.column(valid_from), S.named(COMMIT_TIME)));
        let mut statements = Vec::from(self.materialize("ends", columns, ends, JoinHint::Scan));
        statements.push(self.build_update(Some(versions), vec![(valid_to.clone(), S.named(chain::END))], Expr::TRUE));
        statements
    }

    /// Deletes each row that repeats one with a lower surrogate key.
    fn delete_duplicate_rows(&self) -> Vec<PlannedStatement> {
        let metadata = &self.target.metadata_columns;
        let Some(surrogate_key) = &metadata.surrogate_key else { return Vec::new() };
        let compared = self
            .target
            .list_data_columns()
            .chain(&metadata.valid_from)
            .chain(&metadata.valid_to)
            .chain(&metadata.is_deleted);
        let have_same_start = Expr::all(metadata.valid_from.iter().map(|start| S.column(start).eq(T.column(start))));
        let is_repeat = Expr::all([
            S.column(surrogate_key).lt(T.column(surrogate_key)),
            self.is_maintained(),
            !differ_in(S, T, compared),
        ]);
        let duplicate_keys = self
            .scan_target()
            .add_inner_join(self.get_table(), S, have_same_start.and(self.have_same_key(S, T)))
            .add_filter(is_repeat)
            .add_columns([T.column(surrogate_key)]);
        let on = vec![(T.column(surrogate_key), S.column(surrogate_key))];
        let duplicates =
            RowMatch { relation: self.get_temporary_table("duplicates").into(), on, joins: JoinHint::Scan };
        let columns = strip_constraints([surrogate_key]);
        let mut statements = Vec::from(self.materialize("duplicates", columns, duplicate_keys, JoinHint::Scan));
        statements.push(build_delete(self.get_table(), Some(duplicates), Expr::TRUE));
        statements
    }

    /// A key that has lost its current version gets a new one from 1900. This starts it where the closed ones end.
    pub fn resume_chains(&self) -> Option<PlannedStatement> {
        let (valid_from, valid_to) = self.get_validity_columns().filter(|_| self.has_complete_chains())?;
        let min_start = self.build_time(DateTimeValue::MIN_VALID_FROM, valid_from);
        let last_end = Function::Max.call([T.column(valid_to)]).over(&Window::new(self.list_key_parts(T), []));
        let closed_versions = self
            .scan_target()
            .add_filter(!self.is_open(T))
            .add_columns(self.list_key_values(T))
            .add_named_column(chain::START, T.column(valid_from))
            .add_named_column(chain::END, last_end);
        let first_versions =
            self.match_by_key(closed_versions, S.named(chain::START).eq(min_start.clone()), JoinHint::Scan);
        let filter = Expr::all([T.column(valid_from).eq(min_start), self.is_open(T), self.is_maintained()]);
        Some(self.build_update(Some(first_versions), vec![(valid_from.clone(), S.named(chain::END))], filter))
    }
}

//! Type 2 history: staged rows, one for each key and commit, become versions.
//!
//! Invariant: a key's versions follow each other without hole or overlap, and only the last is open.

mod untracked;

use nightload_core::model::{Column, DateTimeValue, Type};
use nightload_core::sql::{Expr, Function, JoinHint, Relation, RowMatch, Select, Statement, TableAlias, Window};

use super::literals::to_comparable_time;
use super::row_state::{build_flag, build_flag_if};
use super::stage::{COMMIT_TIME, DELETE, OPERATION, RANK, is_delete};
use super::value_updates::IS_VALUE_UPDATE;
use super::{
    Assignment, PlannedStatement, S, StagedRows, StatementBuilder, T, assign, assign_staged, differ_in,
    strip_constraints,
};
use crate::compaction::Rank;

/// When a version starts; NULL for values that belong to the table's open version.
pub const VERSION_START: &str = "nightload_from";
pub const VERSION_END: &str = "nightload_to";
/// When the table's open version ends; set in a key's first new version only.
pub const CLOSES_AT: &str = "nightload_closes";
/// The start of the version that a staged row opens, if it opens one.
const OPENS_AT: &str = "nightload_opens";
/// 1 if the table has an open version of the row's key.
const IS_KNOWN: &str = "nightload_known";
/// PostgreSQL sorts rows of at most 1,664 columns, and SQLite selects at most 2,000.
const MAX_WINDOW_COLUMNS: usize = 1500;

impl StatementBuilder<'_> {
    /// In the rows of a single batch, most keys are known to occur once, and need no window over their rows.
    pub fn write_versions(&self, rows: &StagedRows, is_single_batch: bool) -> Vec<PlannedStatement> {
        self.write_filtered_versions(rows, is_single_batch, Expr::TRUE)
    }

    /// A key's only staged row gets into the temporary table `versions` only if it meets `sole_filter`.
    fn write_filtered_versions(
        &self,
        rows: &StagedRows,
        is_single_batch: bool,
        sole_filter: Expr,
    ) -> Vec<PlannedStatement> {
        let mut statements = self.compute_versions(rows, is_single_batch, sole_filter);
        let has_untracked_total =
            self.target.get_block().is_some() && self.target.fields.iter().any(|field| !field.is_tracked);
        if self.target.replica.is_none() || has_untracked_total {
            statements.extend(self.update_open_versions());
        }
        statements.push(self.close_open_versions());
        statements.push(self.insert_new_versions());
        statements.extend(self.overwrite_changed_keys());
        statements
    }

    /// Fills the temporary table `versions`.
    fn compute_versions(&self, rows: &StagedRows, is_single_batch: bool, sole_filter: Expr) -> Vec<PlannedStatement> {
        let columns = self.list_version_columns();
        let mut flagged_columns = columns.clone();
        flagged_columns
            .extend(self.is_value_update().map(|_| self.build_internal_column(IS_VALUE_UPDATE, Type::Int16)));
        let mut statements = vec![self.create_temporary_table("versions", flagged_columns.clone())];
        let mut repeated_keys = rows.relation.clone();
        if is_single_batch && !self.has_key_spellings() {
            let filter_rows = |condition| Relation::from(rows.scan().add_all_columns().add_filter(condition));
            let sole_versions = self.select_sole_versions(filter_rows(S.named(RANK).eq(Rank::Sole as i64)));
            statements.push(self.fill_temporary_table(
                "versions",
                flagged_columns,
                sole_versions.add_filter(sole_filter),
                rows.joins,
            ));
            repeated_keys = filter_rows(S.named(RANK).lt(Rank::Sole as i64));
        }
        let marked_rows = if self.is_too_wide_for_window() {
            statements.extend(self.mark_wide_rows(repeated_keys, rows.joins));
            self.get_temporary_table("marked").into()
        } else {
            self.mark_rows(repeated_keys).into()
        };
        statements.push(self.fill_temporary_table("versions", columns, self.select_versions(marked_rows), rows.joins));
        statements
    }

    fn update_open_versions(&self) -> Option<PlannedStatement> {
        let current =
            self.match_by_key(self.get_temporary_table("versions"), S.named(VERSION_START).is_null(), JoinHint::Seek);
        self.overwrite_open_versions(current, Expr::TRUE)
    }

    /// Overwrites untracked columns, and fills in inferred members, where `condition` holds.
    fn overwrite_open_versions(&self, rows: RowMatch, condition: Expr) -> Option<PlannedStatement> {
        let metadata = &self.target.metadata_columns;
        let mutable_columns = self.list_mutable_columns();
        let is_stale = self.is_inferred(T).or(differ_in(S, T, mutable_columns.iter().copied()));
        let mut assignments = assign_staged(mutable_columns);
        for (column, mut value) in self.assign_metadata() {
            if metadata.deleted_at.iter().chain(&metadata.changed_at).any(|time| time.name == column.name) {
                value = Expr::if_else(self.is_inferred(T), value, T.column(&column));
            }
            assignments.push((column, value));
        }
        if assignments.is_empty() {
            return None;
        }
        Some(self.build_update(Some(rows), assignments, Expr::all([self.is_open(T), is_stale, condition])))
    }

    fn close_open_versions(&self) -> PlannedStatement {
        let metadata = &self.target.metadata_columns;
        let valid_to = assign(&metadata.valid_to, |_| S.named(CLOSES_AT));
        let is_current = assign(&metadata.is_current, |column| build_flag(false, column));
        let closing =
            self.match_by_key(self.get_temporary_table("versions"), S.named(CLOSES_AT).is_not_null(), JoinHint::Seek);
        self.build_update(Some(closing), valid_to.into_iter().chain(is_current).collect(), self.is_open(T))
    }

    fn insert_new_versions(&self) -> PlannedStatement {
        let mut order = self.list_key_values(S);
        order.push(S.named(COMMIT_TIME));
        let mut assignments = assign_staged(self.target.list_data_columns());
        assignments.extend(self.assign_metadata());
        assignments.extend(self.assign_validity(S.named(VERSION_START), S.named(VERSION_END)));
        assignments.extend(self.assign_surrogate_key(order.clone()));
        let mut versions = self.scan_temporary_table("versions", S).add_filter(S.named(VERSION_START).is_not_null());
        if self.target.metadata_columns.surrogate_key.is_some() {
            versions = versions.order_by(order);
        }
        self.build_insert(assignments, versions, JoinHint::Seek)
    }

    /// `end` is NULL for an open version.
    pub(super) fn assign_validity(&self, start: Expr, end: Expr) -> Vec<Assignment> {
        let metadata = &self.target.metadata_columns;
        let assignments = [
            assign(&metadata.valid_from, |_| start),
            assign(&metadata.valid_to, |column| match self.target.open_until {
                Some(open_until) => Function::Coalesce.call([end.clone(), self.build_time(open_until, column)]),
                None => end.clone(),
            }),
            assign(&metadata.is_current, |column| build_flag_if(end.is_null(), column)),
        ];
        assignments.into_iter().flatten().collect()
    }

    /// The columns whose change opens a version.
    fn list_tracked_columns(&self) -> Vec<&Column> {
        let mut columns = Vec::new();
        for (index, field) in self.target.fields.iter().enumerate() {
            let can_change = !self.target.key.contains(&index) || self.has_key_spellings();
            if field.is_stored && field.is_tracked && can_change {
                columns.push(&field.column);
            }
        }
        columns
    }

    /// The data columns, the operation and the commit time.
    fn list_commit_columns(&self) -> Vec<Column> {
        let mut columns = strip_constraints(self.target.list_data_columns());
        columns.push(self.build_internal_column(OPERATION, Type::Int16));
        columns.push(self.build_internal_column(COMMIT_TIME, Type::INSTANT));
        columns
    }

    /// The columns of the temporary table `versions`, but for `IS_VALUE_UPDATE`.
    pub(super) fn list_version_columns(&self) -> Vec<Column> {
        let mut columns = self.list_commit_columns();
        columns.extend(
            [VERSION_START, VERSION_END, CLOSES_AT].map(|name| self.build_internal_column(name, Type::INSTANT)),
        );
        columns
    }

    /// Selects `list_commit_columns` from `rows`.
    fn select_commits(&self, rows: impl Into<Relation>) -> Select {
        self.select_data(rows).add_columns([S.named(COMMIT_TIME)])
    }

    /// Selects the data columns and the operation from `rows`.
    fn select_data(&self, rows: impl Into<Relation>) -> Select {
        Select::scan(rows, S).add_columns(S.columns(self.target.list_data_columns())).add_columns([S.named(OPERATION)])
    }

    /// The rows `S` of one key, in commit order.
    pub(super) fn build_commit_window(&self) -> Window {
        Window::new(self.list_key_parts(S), [S.named(COMMIT_TIME)])
    }

    /// In an adopted table, the open version may start after the commit time of `S`.
    fn build_version_start(&self) -> Expr {
        let commit_time = S.named(COMMIT_TIME);
        match self.target.metadata_columns.valid_from.as_ref().filter(|_| !self.target.is_owned) {
            Some(start) => Expr::if_else(commit_time.clone().lt(T.column(start)), T.column(start), commit_time),
            None => commit_time,
        }
    }

    /// A key's first version starts at 1900. An adopted table may have closed versions of a key that has no open one.
    fn build_first_version_start(&self) -> Expr {
        const C: TableAlias<'_> = TableAlias("c");
        let min_start = self.build_instant(DateTimeValue::MIN_VALID_FROM);
        let Some(valid_to) = self.target.metadata_columns.valid_to.as_ref().filter(|_| !self.target.is_owned) else {
            return min_start;
        };
        let closed_versions = Select::scan(self.get_table(), C).add_filter(self.have_same_key(C, S));
        let last_end = closed_versions.add_columns([Function::Max.call([C.column(valid_to)])]);
        Function::Coalesce.call([Expr::Subquery(Box::new(last_end.into())), min_start])
    }

    /// `S` differs from `T` in a tracked column or in being deleted.
    fn differs_from_open_version(&self) -> Expr {
        let is_deletion_changed = is_delete(S).to_bit().ne(self.is_soft_deleted(T).to_bit());
        is_deletion_changed.or(differ_in(S, T, self.list_tracked_columns()))
    }

    /// Adds `OPENS_AT` and `IS_KNOWN` to `rows`. Unless `first_branch` decides, a row is compared with the open version.
    fn mark_version_starts(&self, rows: impl Into<Relation>, first_branch: Option<(Expr, Expr)>) -> Select {
        let mut branches = Vec::from_iter(first_branch);
        branches.push((self.is_unmatched(T), self.build_first_version_start()));
        branches.push((self.is_inferred(T), Expr::Null));
        branches.push((self.differs_from_open_version(), self.build_version_start()));
        self.join_current_row(self.select_commits(rows))
            .add_named_column(OPENS_AT, Expr::Case { branches, otherwise: None })
            .add_named_column(IS_KNOWN, Expr::if_else(self.is_unmatched(T), 0, 1))
    }

    /// The branch for a row with a predecessor: it opens a version if it differs in a tracked column or in being deleted.
    fn compare_with_previous(&self, previous_operation: Expr, differs: Expr) -> Option<(Expr, Expr)> {
        let is_deletion_changed = is_delete(S).to_bit().ne(previous_operation.clone().ge(DELETE).to_bit());
        let start = Expr::when(is_deletion_changed.or(differs), self.build_version_start());
        Some((previous_operation.is_not_null(), start))
    }

    fn select_sole_versions(&self, rows: Relation) -> Select {
        let closes_at = Expr::when(S.named(IS_KNOWN).eq(1), S.named(OPENS_AT));
        let mut marked_rows = self.mark_version_starts(rows, None);
        let mut columns = vec![S.named(OPENS_AT), self.build_null_instant(), closes_at];
        if let Some(is_value_update) = self.is_value_update() {
            marked_rows = marked_rows.add_named_column(IS_VALUE_UPDATE, Expr::when(is_value_update, 1));
            columns.push(S.named(IS_VALUE_UPDATE));
        }
        self.select_commits(marked_rows).add_columns(columns)
    }

    fn mark_rows(&self, rows: Relation) -> Select {
        const PREVIOUS_OPERATION: &str = "nightload_was";
        let window = self.build_commit_window();
        let get_previous = |value| Function::Lag.call([value]).over(&window);
        let mut with_previous =
            self.select_commits(rows).add_named_column(PREVIOUS_OPERATION, get_previous(S.named(OPERATION)));
        let mut differences = Vec::new();
        for (index, column) in self.list_tracked_columns().into_iter().enumerate() {
            let previous_name = format!("nightload_was_{index}");
            with_previous = with_previous.add_named_column(&previous_name, get_previous(S.column(column)));
            differences.push(S.column(column).is_distinct_from(S.named(&previous_name), column));
        }
        let first_branch = self.compare_with_previous(S.named(PREVIOUS_OPERATION), Expr::any(differences));
        self.mark_version_starts(with_previous, first_branch)
    }

    /// Whether a row cannot also have each tracked column's previous value.
    fn is_too_wide_for_window(&self) -> bool {
        self.target.list_data_columns().count() + self.list_tracked_columns().len() > MAX_WINDOW_COLUMNS
    }

    /// Like `mark_rows`, into the temporary table `marked`. Each row finds its predecessor through an index.
    fn mark_wide_rows(&self, rows: Relation, joins: JoinHint) -> Vec<PlannedStatement> {
        const P: TableAlias<'_> = TableAlias("p");
        const PREVIOUS_TIME: &str = "nightload_previous_at";
        let ordered = self.get_temporary_table("ordered");
        let mut ordered_columns = self.list_commit_columns();
        ordered_columns.push(self.build_internal_column(PREVIOUS_TIME, Type::INSTANT));
        let mut index = self.list_index_parts();
        index.push(Expr::unqualified_column(COMMIT_TIME));
        let previous_time = Function::Lag.call([S.named(COMMIT_TIME)]).over(&self.build_commit_window());
        let ordered_rows = self.select_commits(rows).add_columns([previous_time]);

        let first_branch = self.compare_with_previous(P.named(OPERATION), differ_in(S, P, self.list_tracked_columns()));
        let is_previous = self.have_same_key(P, S).and(P.named(COMMIT_TIME).eq(S.named(PREVIOUS_TIME)));
        let marked_rows = self.mark_version_starts(&ordered, first_branch).add_left_join(&ordered, P, is_previous);
        let mut marked_columns = self.list_commit_columns();
        marked_columns.push(self.build_internal_column(OPENS_AT, Type::INSTANT));
        marked_columns.push(self.build_internal_column(IS_KNOWN, Type::Int16));

        let mut statements = vec![
            Statement::CreateTemporaryTable { table: ordered, columns: ordered_columns.clone(), index }.into(),
            self.fill_temporary_table("ordered", ordered_columns, ordered_rows, joins),
        ];
        statements.extend(self.materialize("marked", marked_columns, marked_rows, JoinHint::Seek));
        statements
    }

    /// A version has the values of the last of `marked_rows` before the next version opens.
    fn select_versions(&self, marked_rows: Relation) -> Select {
        const VERSION_NUMBER: &str = "nightload_number";
        const NEXT_OPERATION: &str = "nightload_next";
        let window = self.build_commit_window();
        let running = Window { is_running: true, ..window.clone() };
        let opening_time = Expr::when(S.named(OPENS_AT).is_not_null(), S.named(COMMIT_TIME));
        let version_time = Function::Coalesce.call([
            Function::Max.call([opening_time]).over(&running),
            Function::Min.call([S.named(COMMIT_TIME)]).over(&running),
        ]);
        let grouped = self
            .select_data(marked_rows)
            .add_columns([S.named(IS_KNOWN)])
            .add_named_column(VERSION_START, Function::Max.call([S.named(OPENS_AT)]).over(&running))
            .add_named_column(VERSION_NUMBER, Function::Count.call([S.named(OPENS_AT)]).over(&running))
            .add_named_column(COMMIT_TIME, version_time)
            .add_named_column(VERSION_END, Function::Lead.call([S.named(OPENS_AT)]).over(&window))
            .add_named_column(NEXT_OPERATION, Function::Lead.call([S.named(OPERATION)]).over(&window));
        let closes_open_version = S.named(VERSION_NUMBER).eq(1).and(S.named(IS_KNOWN).eq(1));
        let closes_at = Expr::when(closes_open_version, S.named(VERSION_START));
        self.select_commits(grouped)
            .add_columns([S.named(VERSION_START), S.named(VERSION_END), closes_at])
            .add_filter(S.named(NEXT_OPERATION).is_null().or(S.named(VERSION_END).is_not_null()))
    }

    /// `valid_from` and `valid_to`, in a table with history.
    pub(super) fn get_validity_columns(&self) -> Option<(&Column, &Column)> {
        let metadata = &self.target.metadata_columns;
        metadata.valid_from.as_ref().zip(metadata.valid_to.as_ref())
    }

    /// `version` was the one in force at `time`.
    pub(super) fn is_valid_at(&self, version: TableAlias<'_>, time: &Expr) -> Expr {
        let Some((valid_from, valid_to)) = self.get_validity_columns() else { return Expr::TRUE };
        let read_time = |column| match self.target.is_owned {
            true => version.column(column),
            false => to_comparable_time(version.column(column)),
        };
        read_time(valid_from).le(time.clone()).and(self.is_open(version).or(time.clone().lt(read_time(valid_to))))
    }

    /// `time`, but never NULL or before a key's first version.
    pub(super) fn clamp_to_min_valid_from(&self, time: Expr) -> Expr {
        let min_start = self.build_instant(DateTimeValue::MIN_VALID_FROM);
        Expr::if_else(time.clone().gt(min_start.clone()), time, min_start)
    }

    /// The rows of the temporary table `versions` that meet `condition`.
    pub(super) fn filter_new_versions(&self, condition: Expr) -> Select {
        self.scan_temporary_table("versions", S).add_all_columns().add_filter(condition)
    }
}

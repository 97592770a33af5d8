//! Stages a snapshot: only the rows that differ from the target's.

use nightload_core::model::{Column, DateTimeValue};
use nightload_core::sql::{Expr, Function, JoinHint, Relation, Select, TableAlias};
use nightload_core::{Error, Result};

use super::comparison::Comparison;
use super::stage::{COMMIT_TIME, DELETE, INSERT, OPERATION, RANK, UPDATE, is_delete, is_upsert};
use super::{
    PlannedStatement, S, StagedRows, StatementBuilder, T, assign_staged, build_count, differ_in, require_no_rows,
};
use crate::compaction::Operation;
use crate::config::DeletePolicy;
use crate::plan::Lookup;

/// 1 for a row that the target lacks, and 0 for one that it has with other values.
pub const MISSING_COLUMN: &str = "nightload_is_missing";

impl StatementBuilder<'_> {
    /// A relation of fields as staged rows that are live at `time`.
    pub fn select_as_staged(&self, fields: &Relation, time: DateTimeValue, joins: JoinHint) -> StagedRows {
        let rows = Select::scan(fields, S)
            .add_columns(self.list_fields(S))
            .add_named_column(OPERATION, UPDATE)
            .add_named_column(COMMIT_TIME, self.build_instant(time))
            .add_named_column(RANK, 1);
        StagedRows { relation: self.add_unresolved_lookups(rows).into(), joins }
    }

    /// The reported key and `MISSING_COLUMN` of those of `rows` that the target has no live row for, or has with other
    /// values. A copy's own rows may have no key, so none of them counts as missing.
    pub fn find_missing_or_different_rows(&self, rows: &StagedRows) -> Result<Select> {
        let Comparison { rows, mut differs } = match self.can_compare_stored_lookups() {
            true => self.compare_stored_lookups(rows)?,
            false => self.compare_resolved_rows(rows)?,
        };
        if self.target.get_block().is_some() && self.target.replica.is_some() {
            differs = self.has_other_block_values()?;
        }
        let is_missing = self.is_missing();
        let is_wrong = match self.target.get_input() {
            Some(_) => (!is_missing.clone()).and(differs),
            None => is_missing.clone().or(differs),
        };
        // A planner expects few rows of an opaque condition, and then shares the joins among processes.
        Ok(rows
            .add_filter((!self.is_kept()).and(is_wrong).is_true())
            .add_columns(S.columns(&self.get_reported_key()))
            .add_named_column(MISSING_COLUMN, is_missing.to_bit()))
    }

    /// Fills a temporary table with the fields of those of `rows` that `stage_differing_rows` could stage, and returns
    /// it. It requires `can_compare_stored_lookups`.
    pub fn collect_differing_rows(
        &self,
        rows: &StagedRows,
        clock: DateTimeValue,
    ) -> Result<([PlannedStatement; 2], Relation)> {
        let Comparison { rows: compared_rows, differs } =
            self.compare_future_dated_entries(self.compare_stored_lookups(rows)?, clock)?;
        let fields = compared_rows.add_filter(self.is_missing().or(differs)).add_columns(self.list_fields(S));
        let statements = self.materialize("differing", self.get_nullable_fields(), fields, rows.joins);
        Ok((statements, self.get_temporary_table("differing").into()))
    }

    /// Stages the deletes among `rows`, and the others that differ from the target's, with their lookups resolved.
    pub fn stage_differing_rows(&self, rows: &StagedRows, clock: DateTimeValue) -> Result<PlannedStatement> {
        let comparison = self.compare_future_dated_entries(self.compare_resolved_rows(rows)?, clock)?;
        let operation = Expr::case([(is_delete(S), S.named(OPERATION)), (self.is_missing(), INSERT.into())], UPDATE);
        let changes = comparison
            .rows
            .add_filter(Expr::any([is_delete(S), self.is_missing(), comparison.differs]))
            .add_columns(self.list_fields(S))
            .add_columns([operation, S.named(COMMIT_TIME), 1.into()])
            .add_columns(self.list_lookups(S));
        Ok(self.fill_temporary_table("stage", self.list_stage_columns(), changes, rows.joins))
    }

    /// The upserts that `stage_differing_rows` has staged with every lookup resolved, and then all other staged rows.
    pub fn partition_resolved_rows(&self) -> [StagedRows; 2] {
        let is_resolved = |lookup: &Lookup| {
            let stays_null = if lookup.if_null.is_some() { Expr::FALSE } else { !self.has_reference(lookup, S) };
            S.column(&lookup.column).is_not_null().or(stays_null)
        };
        let is_complete = is_upsert(S).and(Expr::all(self.target.lookups.iter().map(is_resolved)));
        let stage = self.get_stage();
        [is_complete.clone(), !is_complete].map(|condition| StagedRows {
            relation: stage.scan().add_all_columns().add_filter(condition).into(),
            joins: stage.joins,
        })
    }

    /// As `T`: the live rows whose key `keys` lacks.
    pub fn find_extra_rows(&self, keys: &Relation) -> Select {
        self.scan_live_rows().add_left_join(keys, S, self.have_same_key(S, T)).add_filter(self.is_unmatched(S))
    }

    /// The fields of `T`, with NULL for those that the table does not store.
    pub(super) fn list_stored_fields(&self) -> Vec<Expr> {
        let fields = self.target.fields.iter();
        fields
            .map(|field| if field.is_stored { T.column(&field.column) } else { self.build_null(&field.column) })
            .collect()
    }

    /// Selects each row `T` of `rows` as a staged delete.
    pub(super) fn select_as_deletes(&self, rows: Select, time: Expr) -> Select {
        rows.add_columns(self.list_stored_fields())
            .add_columns([DELETE.into(), time, 1.into()])
            .add_columns(self.list_lookups(T))
    }

    pub fn stage_extra_rows(&self, keys: &Relation, time: DateTimeValue, joins: JoinHint) -> Option<PlannedStatement> {
        (self.target.deletes != DeletePolicy::Ignore)
            .then(|| self.stage_deletes(self.find_extra_rows(keys), time, joins))
    }

    pub fn stage_live_as_deleted(&self, time: DateTimeValue) -> PlannedStatement {
        self.stage_deletes(self.scan_live_rows(), time, JoinHint::Scan)
    }

    fn stage_deletes(&self, rows: Select, time: DateTimeValue, joins: JoinHint) -> PlannedStatement {
        let deletes = self.select_as_deletes(rows, self.build_instant(time));
        self.fill_temporary_table("stage", self.list_stage_columns(), deletes, joins)
    }

    /// Counts the `keys` that have neither a live row in the target nor one among `rows`.
    /// A live row counts as missing if its `cursor` is not the one that `keys` has, unless that is NULL.
    pub fn count_unread(&self, keys: &Relation, rows: &Relation, cursor: Option<&Column>) -> PlannedStatement {
        const R: TableAlias<'_> = TableAlias("r");
        let has_moved = Expr::any(cursor.map(|cursor| S.column(cursor).is_not_null().and(differ_in(S, T, [cursor]))));
        let unread_keys = self
            .join_current_row(Select::scan(keys, S))
            .add_left_join(rows, R, self.have_same_key(R, S))
            .add_filter(Expr::all([self.is_unmatched(R), self.is_missing().or(has_moved), !self.is_kept()]));
        build_count(unread_keys, JoinHint::Scan)
    }

    /// Counts the stage for the run's report.
    pub fn count_staged_rows(&self) -> Vec<PlannedStatement> {
        let count = |operation, condition: Expr| {
            let rows = self.get_stage().scan().add_filter(S.named(RANK).eq(1).and(condition));
            self.report_as(operation, build_count(rows, JoinHint::Seek))
        };
        vec![
            count(Operation::Insert, S.named(OPERATION).eq(INSERT)),
            count(Operation::Update, S.named(OPERATION).eq(UPDATE)),
            count(Operation::Delete, is_delete(S)),
        ]
    }

    /// Gives the live rows, or every version, their values in new columns. That is no change, and opens no version.
    pub fn backfill_columns(
        &self,
        snapshot: &Relation,
        field_indexes: &[usize],
        in_every_version: bool,
    ) -> Option<PlannedStatement> {
        if field_indexes.is_empty() || self.target.is_keyless() {
            return None;
        }
        let columns: Vec<_> = field_indexes.iter().map(|index| &self.target.fields[*index].column).collect();
        let is_in_scope = if in_every_version { Expr::TRUE } else { self.is_live(T) };
        let filter = Expr::all([is_in_scope, !self.is_kept(), differ_in(S, T, columns.iter().copied())]);
        let rows = self.match_by_key(snapshot, Expr::TRUE, JoinHint::Scan);
        Some(self.build_update(Some(rows), self.add_run_id(assign_staged(columns)), filter))
    }

    /// Fails with `error` if the rows `T` have a key twice.
    pub(super) fn require_unique_keys(&self, rows: Select, error: Error) -> PlannedStatement {
        let duplicate_keys =
            rows.add_named_column("one", 1).group_by(self.list_key_parts(T)).set_having(Function::Count.call([]).gt(1));
        require_no_rows(Select::scan(duplicate_keys, TableAlias("d")), JoinHint::Scan, error)
    }

    pub fn require_unique_snapshot(&self, snapshot: &Relation) -> Option<PlannedStatement> {
        let input = self.target.get_input().filter(|input| !input.key.is_empty())?;
        let source = &self.target.source;
        let error = match (input.enforces_key(), self.target.merges_keys()) {
            (true, _) if self.target.merges_spellings() => Error::setup(
                format!(
                    "{source}: {{n}} keys are spelled in several ways, and are each one time or UUID in the warehouse"
                ),
                "keep one row of each in the source, and run `nightload reload`; to load them all, take the key out of \
                 `types`, and drop that source table's targets and mirrors",
            ),
            (true, false) if self.target.key == self.target.get_natural_key() => return None,
            (true, false) => Error::setup(
                format!("{source}: {{n}} keys that differ in the source have the same normalized form"),
                "name other columns that identify a row in `key`",
            ),
            (true, true) => self.build_merged_keys_error(),
            (false, _) => Error::setup(
                format!("{source}: {{n}} keys belong to more than one row"),
                "name columns that are unique in `key`",
            ),
        };
        Some(self.require_unique_keys(Select::scan(snapshot, T), error))
    }
}

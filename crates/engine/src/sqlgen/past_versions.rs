//! Stages a target's first rows together with the past versions that `history_from` names.
//!
//! Invariant: the stage gets the changes that the log would have delivered, had it been read from the start. So the
//! delete policy, tracked columns and lookups apply to the past as they do to later commits.

use nightload_core::Result;
use nightload_core::model::{Column, DateTimeValue, TableName, Type};
use nightload_core::sql::{BinaryOperator, Expr, Function, JoinHint, Relation, Select, TableAlias, Window};

use super::literals::shift_to_utc;
use super::stage::{COMMIT_TIME, KEY_ONLY_DELETE, OPERATION, UPDATE};
use super::{PlannedStatement, S, StatementBuilder, T};
use crate::plan::{Archive, HistorySource, ScanId};

/// The period of a row in the copy of an archive, as the source has it.
pub const PAST_FROM: &str = "nightload_past_from";
pub const PAST_TO: &str = "nightload_past_to";
/// The period in UTC. `END` is NULL in a row that only says when the current version started.
const START: &str = "nightload_start";
const END: &str = "nightload_end";
/// The start of the key's next past version.
const NEXT_START: &str = "nightload_next";
/// When the current version started, if the past version is its key's last.
const CURRENT_START: &str = "nightload_current";
/// When the current version started, by its own row.
const DECLARED_START: &str = "nightload_declared";
/// The end in UTC as the source has it, which may be an inclusive date.
const STORED_END: &str = "nightload_stored_end";
/// The longest gap between two versions that is no delete, as after an inclusive end time of 23:59:59.
const MAX_GAP_SECONDS: i64 = 1;
const SECONDS_PER_DAY: i64 = 24 * 3600;

/// A current row of the source.
const R: TableAlias<'_> = TableAlias("r");

/// How an archive and the current rows of its table are turned into changes.
pub(super) struct ArchiveScope<'a> {
    pub archive: &'a Archive,
    /// The temporary table with its rows.
    pub copy: TableName,
    /// A relation of fields as of `clock`.
    pub current_rows: &'a Relation,
    pub clock: DateTimeValue,
    /// The start of a current row that has no past version, and does not say when it began.
    pub default_start: DateTimeValue,
}

impl StatementBuilder<'_> {
    /// The builder of the target that reads the source table with the alias `scan`: this one, or a replica.
    pub fn for_source_reader(&self, scan: ScanId) -> Self {
        self.target.get_query().map_or(*self, |query| self.for_replica(query, scan))
    }

    /// A temporary table with the fields of `for_source_reader`, and then `list_period_columns`.
    pub fn get_archive_copy(&self, archive: &Archive) -> TableName {
        self.get_temporary_table(&format!("past{}", archive.scan))
    }

    pub fn list_period_columns(&self, archive: &Archive) -> [Column; 2] {
        [(PAST_FROM, &archive.valid_from), (PAST_TO, &archive.valid_to)]
            .map(|(name, column)| self.build_internal_column(name, Archive::get_period_type(column)))
    }

    /// The rows that have a key and that `keep` does not protect, as `T`.
    pub fn scan_maintained_rows(&self) -> Select {
        self.scan_target().add_filter(self.is_maintained())
    }

    /// Stages the copies of the archives, and then `current_rows`, a relation of fields as of `clock`.
    pub fn stage_past_versions(
        &self,
        source: &HistorySource,
        current_rows: &Relation,
        clock: DateTimeValue,
    ) -> Result<Vec<PlannedStatement>> {
        let mut statements = match self.target.get_query() {
            Some(query) => self.evaluate_past_results(query, source, current_rows, clock)?,
            None => {
                let archive = &source.archives[0];
                let copy = self.get_archive_copy(archive);
                self.list_archived_changes(&ArchiveScope { archive, copy, current_rows, clock, default_start: clock })?
            }
        };
        statements.extend(self.convert_results_to_changes());
        statements.extend([self.create_stage(), self.stage_changes()]);
        Ok(statements)
    }

    /// For the target that reads the archive's current table: fills the temporary table `evaluated` with a row for the
    /// start of each version, and a key-only delete for each end that no version follows.
    pub(super) fn list_archived_changes(&self, scope: &ArchiveScope<'_>) -> Result<Vec<PlannedStatement>> {
        const D: TableAlias<'_> = TableAlias("d");
        let mut statements = Vec::from(self.evaluate_periods(scope)?);
        statements.extend(self.link_periods());
        statements.push(self.create_temporary_table("evaluated", self.list_stage_columns()));

        let past_rows = self
            .scan_temporary_table("periods", S)
            .add_filter(S.named(END).is_not_null())
            .add_columns(self.list_fields(S))
            .add_columns([UPDATE.into(), S.named(START), 1.into()]);
        let declared_starts = self
            .group_events("periods")
            .add_filter(S.named(END).is_null())
            .add_named_column(DECLARED_START, Function::Max.call([S.named(START)]));
        let default_start = self.build_instant(scope.default_start);
        let current_start = Function::Coalesce.call([S.named(CURRENT_START), D.named(DECLARED_START), default_start]);
        let is_last_period = self.have_same_key(S, R).and(S.named(NEXT_START).is_null());
        let current_versions = Select::scan(scope.current_rows, R)
            .add_left_join(self.get_temporary_table("links"), S, is_last_period)
            .add_left_join(declared_starts, D, self.have_same_key(D, R))
            .add_columns(self.list_fields(R))
            .add_columns([UPDATE.into(), current_start, 1.into()]);
        for rows in [past_rows, current_versions] {
            statements.push(self.fill_temporary_table("evaluated", self.list_change_columns(), rows, JoinHint::Scan));
        }
        statements.push(self.add_past_deletes(scope.archive, scope.current_rows));
        Ok(statements)
    }

    /// Fills the temporary table `periods` with the target's fields, `START` and `END`.
    /// A version that ends after the scope's `clock` was current then, and the log has its end.
    fn evaluate_periods(&self, scope: &ArchiveScope<'_>) -> Result<[PlannedStatement; 2]> {
        let ArchiveScope { archive, clock, .. } = *scope;
        let mut rows = Select::scan(&scope.copy, T).add_columns(self.list_fields(T));
        let end_name = if archive.is_system_versioned { END } else { STORED_END };
        for (name, raw_name, column) in
            [(START, PAST_FROM, &archive.valid_from), (end_name, PAST_TO, &archive.valid_to)]
        {
            let time = match archive.is_absolute(column) {
                true => shift_to_utc(T.named(raw_name), 0),
                false => self.convert_to_utc(T.named(raw_name), column)?,
            };
            rows = rows.add_named_column(name, time);
        }
        if !archive.is_system_versioned {
            rows = self.convert_inclusive_ends(rows, clock);
        }
        let start = self.clamp_to_min_valid_from(T.named(START));
        let is_past = T.named(END).le(self.build_instant(clock)).is_true();
        let has_started = T.named(START).le(self.build_instant(clock));
        let is_relevant = has_started.and((!is_past.clone()).or(start.clone().lt(T.named(END))));

        let periods = Select::scan(rows, T)
            .add_filter(is_relevant)
            .add_columns(self.list_fields(T))
            .add_columns([start, Expr::when(is_past, T.named(END))]);
        let mut columns = self.get_nullable_fields();
        columns.extend([START, END].map(|name| self.build_internal_column(name, Type::INSTANT)));
        Ok(self.materialize("periods", columns, periods, JoinHint::Scan))
    }

    /// Replaces `STORED_END` in `rows` with the exclusive `END`. The archive has inclusive end dates if more versions
    /// start exactly one day after their predecessor's end than at that end.
    fn convert_inclusive_ends(&self, rows: Select, clock: DateTimeValue) -> Select {
        const NEXT_DAY: &str = "nightload_next_day";
        let scan_periods =
            |rows: Select| Select::scan(rows, T).add_columns(self.list_fields(T)).add_columns([T.named(START)]);
        let (stored_end, next_start, next_day) = (T.named(STORED_END), T.named(NEXT_START), T.named(NEXT_DAY));

        let order = [T.named(START), Function::Coalesce.call([stored_end.clone(), self.build_instant(clock)])];
        let key_window = Window::new(self.list_key_parts(T), order);
        let linked_rows = scan_periods(rows)
            .add_columns([stored_end.clone()])
            .add_named_column(NEXT_START, Function::Lead.call([T.named(START)]).over(&key_window))
            .add_named_column(NEXT_DAY, self.add_local_day(stored_end.clone()));

        let count_starts_at =
            |time: &Expr| Function::Sum.call([next_start.clone().eq(time.clone()).to_bit()]).over(&Window::default());
        let is_inclusive = count_starts_at(&next_day).gt(count_starts_at(&stored_end));
        let is_last_day_unused = next_start.clone().is_null().or(next_start.ge(next_day.clone()));
        let has_last_day_ended = next_day.clone().le(self.build_instant(clock));
        let end = Expr::if_else(is_inclusive.and(is_last_day_unused).and(has_last_day_ended), next_day, stored_end);
        scan_periods(linked_rows).add_named_column(END, end)
    }

    /// The same local time as the UTC `instant` on the next day, which daylight saving can make 23 or 25 hours later.
    fn add_local_day(&self, instant: Expr) -> Expr {
        let later = shift_to_utc(instant.clone(), SECONDS_PER_DAY);
        match self.build_local_offset(&instant).zip(self.build_local_offset(&later)) {
            Some((offset, later_offset)) => {
                shift_to_utc(later, offset.apply_operator(BinaryOperator::Minus, later_offset))
            }
            None => later,
        }
    }

    /// Fills the temporary table `links` with the key, `END`, `NEXT_START` and `CURRENT_START` of each past version.
    fn link_periods(&self) -> [PlannedStatement; 2] {
        let declared_start = Function::Max.call([Expr::when(S.named(END).is_null(), S.named(START))]);
        let periods = self
            .scan_temporary_table("periods", S)
            .add_columns(self.list_key_values(S))
            .add_columns([S.named(START), S.named(END)])
            .add_named_column(DECLARED_START, declared_start.over(&Window::new(self.list_key_parts(S), [])));
        let next_start =
            Function::Lead.call([S.named(START)]).over(&Window::new(self.list_key_parts(S), [S.named(START)]));
        let current_start =
            Expr::if_else(S.named(DECLARED_START).gt(S.named(END)), S.named(DECLARED_START), S.named(END));
        let links = Select::scan(periods, S)
            .add_filter(S.named(END).is_not_null())
            .add_columns(self.list_key_values(S))
            .add_columns([S.named(END), next_start, current_start]);
        let mut columns = self.list_key_columns();
        columns.extend([END, NEXT_START, CURRENT_START].map(|name| self.build_internal_column(name, Type::INSTANT)));
        self.materialize("links", columns, links, JoinHint::Scan)
    }

    /// Adds to the temporary table `evaluated` a delete at the end of each version that no other follows at once.
    fn add_past_deletes(&self, archive: &Archive, current_rows: &Relation) -> PlannedStatement {
        let current_start = Expr::when(!self.is_unmatched(R), S.named(CURRENT_START));
        let next_start = Function::Coalesce.call([S.named(NEXT_START), current_start]);
        let latest_next_start =
            shift_to_utc(S.named(END), if archive.is_system_versioned { 0 } else { MAX_GAP_SECONDS });
        let deletes = self
            .scan_temporary_table("links", S)
            .add_left_join(current_rows, R, self.have_same_key(R, S))
            .add_filter(next_start.clone().is_null().or(next_start.gt(latest_next_start)))
            .add_columns(self.list_key_values(S))
            .add_columns([KEY_ONLY_DELETE.into(), S.named(END)]);
        let mut columns = self.list_key_columns();
        columns.push(self.build_internal_column(OPERATION, Type::Int16));
        columns.push(self.build_internal_column(COMMIT_TIME, Type::INSTANT));
        self.fill_temporary_table("evaluated", columns, deletes, JoinHint::Scan)
    }
}

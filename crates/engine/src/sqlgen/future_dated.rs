//! Moves facts to the versions that their dimension has just opened.
//!
//! Invariant: a new version starts after the last loaded commit, so a lookup with `at` can only move facts that are
//! dated later than that. Those few are listed in a table of their own, and the fact table needs no index for them.

use nightload_core::Result;
use nightload_core::model::{Column, DateTimeValue, TableName, Type, name};
use nightload_core::sql::{Expr, IndexKind, JoinHint, RowMatch, Select, Statement, TableAlias, TableKind};

use super::history::{CLOSES_AT, VERSION_END, VERSION_START};
use super::literals::shift_to_utc;
use super::stage::{COMMIT_TIME, KEY_ONLY_DELETE, OPERATION, is_upsert};
use super::{PlannedStatement, S, StagedRows, StatementBuilder, T, build_delete};
use crate::plan::Lookup;

/// The surrogate key that a fact moves to.
pub const NEW_KEY: &str = "nightload_new";
const SECONDS_PER_DAY: i64 = 86_400;
/// A staged version of the dimension, and the stored version that facts move to.
const V: TableAlias<'_> = TableAlias("v");
const N: TableAlias<'_> = TableAlias("n");

/// The column that holds the lookup's `on` column with this index.
pub fn get_reference_name(index: usize) -> String {
    format!("nightload_on_{index}")
}

/// The work table that takes the entries of the future-dated fact table `table` while its target is built.
pub fn get_shadow_name(table: &TableName) -> TableName {
    table.with_name(format!("nightload_work_ahead_{}", name::build_short_hash(&table.to_string())))
}

impl StatementBuilder<'_> {
    pub(super) fn get_future_dated_table(&self, lookup: &Lookup) -> Option<TableName> {
        let table = self.target.get_future_dated_table(lookup, &self.model.schema)?;
        Some(if self.has_shadow_table() { get_shadow_name(&table) } else { table })
    }

    /// The fact's key, the dimension's key and the time.
    pub(super) fn list_future_dated_columns(&self, lookup: &Lookup) -> Vec<Column> {
        let mut columns = self.list_key_columns();
        for (index, field_index) in lookup.on.iter().enumerate() {
            columns.push(self.target.fields[*field_index].column.copy_without_constraints(get_reference_name(index)));
        }
        columns.push(self.build_internal_column(COMMIT_TIME, Type::INSTANT));
        columns
    }

    /// Creates the future-dated fact table of each lookup with `at`, unless it is among `existing_tables`.
    pub fn create_future_dated_tables(&self, existing_tables: &[TableName]) -> Vec<PlannedStatement> {
        let mut statements = Vec::new();
        for lookup in &self.target.lookups {
            let Some(table) = self.get_future_dated_table(lookup).filter(|table| !existing_tables.contains(table))
            else {
                continue;
            };
            statements.push(Statement::DropTable { table: table.clone(), kind: TableKind::Auxiliary });
            statements.push(self.create_table(&table, TableKind::Auxiliary, self.list_future_dated_columns(lookup)));
            let references = (0..lookup.on.len()).map(|index| Expr::unqualified_column(&get_reference_name(index)));
            let indexes = [
                ("k", self.list_index_parts()),
                ("d", self.for_target(lookup.dimension).normalize_key(references)),
                ("t", vec![Expr::unqualified_column(COMMIT_TIME)]),
            ];
            for (suffix, parts) in indexes {
                let name = format!("{}_{suffix}", table.name);
                statements.push(Statement::CreateIndex { table: table.clone(), name, parts, kind: IndexKind::Plain });
            }
        }
        statements.into_iter().map(PlannedStatement::from).collect()
    }

    /// Whether the dimension is read from other sources than the target, and so has a commit clock of its own.
    fn crosses_sources(&self, lookup: &Lookup) -> bool {
        self.model.targets[lookup.dimension].source_group != self.target.source_group
    }

    /// Deletes the entries of the future-dated fact table `table` that no later version can cover.
    fn delete_settled_entries(&self, lookup: &Lookup, table: &TableName, clock: DateTimeValue) -> PlannedStatement {
        build_delete(table, None, T.named(COMMIT_TIME).lt(self.build_earliest_version_start(lookup, clock)))
    }

    /// The earliest time that a version opened after `clock` can cover.
    pub(super) fn build_earliest_version_start(&self, lookup: &Lookup, clock: DateTimeValue) -> Expr {
        let horizon = self.lookup_horizon.unwrap_or(DateTimeValue::MIN_VALID_FROM);
        let clock = if self.crosses_sources(lookup) { horizon } else { clock };
        let valid_from = &self.model.targets[lookup.dimension].metadata_columns.valid_from;
        let start_type = valid_from.as_ref().filter(|column| !column.is_dynamically_typed).map(|column| column.ty);
        self.build_instant(match start_type {
            Some(Type::Timestamp(digits) | Type::Instant(digits)) => clock.floor(digits),
            Some(_) => clock.floor_to_day(),
            None => clock,
        })
    }

    /// The row `S`, which is dated `time`, refers to a key whose versions after `clock` could cover it.
    pub(super) fn is_future_dated(&self, lookup: &Lookup, time: Expr, clock: DateTimeValue) -> Expr {
        self.has_reference(lookup, S).and(time.ge(self.build_earliest_version_start(lookup, clock)))
    }

    pub fn record_future_dated_rows(&self, rows: &StagedRows, clock: DateTimeValue) -> Result<Vec<PlannedStatement>> {
        let mut statements = Vec::new();
        for lookup in &self.target.lookups {
            let Some((table, time)) = self.get_future_dated_table(lookup).zip(self.build_lookup_time(lookup, S)?)
            else {
                continue;
            };
            if !self.target.history && !self.has_shadow_table() {
                // A deleted row whose lookup came from the target keeps its entry.
                let is_resolved_again = S.named(OPERATION).lt(KEY_ONLY_DELETE).and(S.column(&lookup.column).is_null());
                let replaced = self.match_by_key(&rows.relation, is_upsert(S).or(is_resolved_again), rows.joins);
                statements.push(build_delete(&table, Some(replaced), Expr::TRUE));
            }
            // Every recent fact is listed then, even if the dimension never opens a version.
            if self.crosses_sources(lookup) && !self.has_shadow_table() {
                statements.push(self.delete_settled_entries(lookup, &table, clock));
            }
            // A table that looks itself up was resolved before this batch's versions were written.
            let since = if lookup.dimension == self.target_index { DateTimeValue::MIN_VALID_FROM } else { clock };
            let entries = rows
                .scan()
                .add_filter(self.is_written().and(self.is_future_dated(lookup, time.clone(), since)))
                .add_columns(self.list_key_values(S))
                .add_columns(self.list_referenced_key(lookup, S))
                .add_columns([time]);
            let columns = self.list_future_dated_columns(lookup);
            statements.push(Statement::Insert { table, columns, query: entries.into(), joins: rows.joins }.into());
        }
        Ok(statements)
    }

    /// Points facts to the versions that the lookup's dimension has just opened.
    pub fn reassign_surrogate_keys(&self, lookup: &Lookup, clock: DateTimeValue) -> Result<Vec<PlannedStatement>> {
        let Some(table) = self.get_future_dated_table(lookup) else {
            return Ok(vec![self.reassign_to_current_versions(lookup)]);
        };
        Ok(vec![self.reassign_future_dated_rows(lookup, &table)?, self.delete_settled_entries(lookup, &table, clock)])
    }

    fn reassign_to_current_versions(&self, lookup: &Lookup) -> PlannedStatement {
        const O: TableAlias<'_> = TableAlias("o");
        const OLD_KEY: &str = "nightload_old";
        let dimension = self.for_target(lookup.dimension);
        let mut was_just_closed = vec![dimension.have_same_key(O, V), !dimension.is_open(O)];
        if let Some(valid_to) = &dimension.target.metadata_columns.valid_to {
            // The margin is for a column that holds only dates.
            was_just_closed.push(O.column(valid_to).ge(shift_to_utc(V.named(CLOSES_AT), -SECONDS_PER_DAY)));
        }
        let moves = Select::scan(dimension.filter_new_versions(S.named(CLOSES_AT).is_not_null()), V)
            .add_driving_join(dimension.get_table(), O, Expr::all(was_just_closed))
            .add_driving_join(dimension.get_table(), N, dimension.have_same_key(N, V).and(dimension.is_open(N)))
            .add_named_column(OLD_KEY, dimension.get_surrogate_key(O))
            .add_named_column(NEW_KEY, dimension.get_surrogate_key(N));
        let on = vec![(T.column(&lookup.column), S.named(OLD_KEY))];
        self.update_lookup(lookup, RowMatch { relation: moves.into(), on, joins: JoinHint::Seek }, !self.is_kept())
    }

    fn reassign_future_dated_rows(&self, lookup: &Lookup, future_dated: &TableName) -> Result<PlannedStatement> {
        const A: TableAlias<'_> = TableAlias("a");
        let dimension = self.for_target(lookup.dimension);
        let list_reference = |entry: TableAlias<'_>| {
            let values = (0..lookup.on.len()).map(|index| entry.named(&get_reference_name(index)));
            self.collate_reference(lookup, values.collect())
        };
        let is_new_open_version = S.named(VERSION_START).is_not_null().and(S.named(VERSION_END).is_null());
        let entry_time = self.clamp_to_min_valid_from(A.named(COMMIT_TIME));
        let covers_entry = dimension.match_version(N, dimension.list_key_values(V), &entry_time);
        let moves = Select::scan(dimension.filter_new_versions(is_new_open_version), V)
            .add_driving_join(future_dated, A, dimension.has_key(V, list_reference(A)))
            .add_driving_join(dimension.get_table(), N, covers_entry)
            .set_distinct()
            .add_wildcard(A)
            .add_named_column(NEW_KEY, dimension.get_surrogate_key(N));
        let mut conditions = vec![T.column(&lookup.column).ne(S.named(NEW_KEY)), !self.is_kept()];
        if self.target.history {
            conditions.extend(self.build_lookup_time(lookup, T)?.map(|time| time.eq(S.named(COMMIT_TIME))));
            let pairs = self.list_referenced_key(lookup, T).into_iter().zip(list_reference(S));
            conditions.extend(pairs.map(|(stored, listed)| stored.eq(listed)));
        }
        Ok(self.update_lookup(lookup, self.match_by_key(moves, Expr::TRUE, JoinHint::Seek), Expr::all(conditions)))
    }

    /// Sets the lookup's column to `NEW_KEY` of the matching row of `moves`.
    pub(super) fn update_lookup(&self, lookup: &Lookup, moves: RowMatch, filter: Expr) -> PlannedStatement {
        self.build_update(Some(moves), self.add_run_id(vec![(lookup.column.clone(), S.named(NEW_KEY))]), filter)
    }
}

//! The statements for appended keys: a range of an integer key in which a replica had no row before the batch.
//!
//! Invariant: every row of the replica in that range belongs to the batch, so the range replaces a list of its keys.

use nightload_core::Result;
use nightload_core::model::{Column, DateTimeValue};
use nightload_core::sql::{Expr, Function, JoinHint, Select, TableAlias};

use super::events::get_replica_alias;
use super::row_state::is_flag_set;
use super::stage::{DELETE, UPDATE};
use super::{PlannedStatement, S, StatementBuilder, T, build_count, build_delete};
use crate::compaction::Operation;
use crate::plan::{QueryPlan, Scan, ScanId};

/// About this many rows are scanned and hashed in the time of one index seek.
const ROWS_PER_SEEK: u64 = 8;

/// An inclusive range of the first key column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IntegerRange {
    pub min: i64,
    pub max: i64,
}

/// The keys that a batch has appended to a replica.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AppendedKeys {
    pub range: IntegerRange,
    pub key_count: u64,
    /// The first and last commit among all of the batch's changes to the replica.
    pub first_commit: DateTimeValue,
    pub last_commit: DateTimeValue,
    /// Their closed versions are in the temporary table `superseded`, and not yet in the replica.
    pub has_superseded_table: bool,
}

impl IntegerRange {
    pub(super) fn build_condition(self, value: Expr) -> Expr {
        value.clone().ge(Expr::Variable(self.min)).and(value.le(Expr::Variable(self.max)))
    }
}

impl<'a> StatementBuilder<'a> {
    pub fn get_first_key_column(&self) -> &'a Column {
        &self.target.fields[self.target.key[0]].column
    }

    /// Whether the key starts with an integer, and is equal in the warehouse exactly if it is in the source.
    pub fn has_integer_key(&self) -> bool {
        self.get_first_key_column().ty.is_integer() && !self.has_key_spellings() && !self.target.merges_keys()
    }

    pub(super) fn is_in_range(&self, row: TableAlias<'_>, range: IntegerRange) -> Expr {
        range.build_condition(row.column(self.get_first_key_column()))
    }

    /// One row with the greatest stored value of the first key column within `range`, under that column's name.
    pub fn select_max_key(&self, range: IntegerRange) -> Select {
        let column = self.get_first_key_column();
        let rows = self.scan_target().add_filter(self.is_in_range(T, range));
        Select::scan(rows.add_named_column(&column.name, Function::Max.call([T.column(column)])), TableAlias("m"))
    }

    /// Counts 1 if the target has a row in `range`, and otherwise 0.
    pub fn count_in_key_range(&self, range: IntegerRange) -> PlannedStatement {
        let rows = self.scan_target().add_filter(self.is_in_range(T, range));
        let has_rows = Expr::Exists(Box::new(rows.add_columns([1.into()]).into()));
        let one_row = Select::scan(Select::default().add_named_column("one", 1), TableAlias("o"));
        build_count(one_row.add_filter(has_rows), JoinHint::Seek)
    }

    /// For a replica: adds its versions in `range` to the temporary table `versions`.
    pub fn list_appended_versions(&self, range: IntegerRange) -> Option<PlannedStatement> {
        let metadata = &self.target.metadata_columns;
        let (valid_from, valid_to) = self.get_validity_columns()?;
        let operation = Expr::if_else(is_flag_set(T, metadata.is_deleted.as_ref()), DELETE, UPDATE);
        let versions = self
            .scan_target()
            .add_filter(self.is_in_range(T, range))
            .add_columns(T.columns(self.target.list_data_columns()))
            .add_columns([operation, T.column(metadata.changed_at.as_ref()?)])
            .add_columns([T.column(valid_from), T.column(valid_to), self.build_null_instant()]);
        Some(self.fill_temporary_table("versions", self.list_version_columns(), versions, JoinHint::Seek))
    }

    /// Like `prune_replica`, for the keys in `range`.
    pub fn prune_key_range(&self, range: IntegerRange) -> Option<PlannedStatement> {
        self.target.replica.filter(|replica| !replica.is_dated)?;
        Some(build_delete(self.get_table(), None, self.is_in_range(T, range).and(!self.is_live(T))))
    }

    /// Whether a derived target needs no event for each appended version, but only each key's state after the batch.
    pub fn reads_key_ranges(&self) -> bool {
        let Some(query) = self.target.get_query() else { return false };
        // A range of a replica's key must also be one of the columns that hold that key.
        let has_integer_references = query.list_scans().all(|(scan, _)| {
            let reference =
                query.find_join(scan).map_or(self.get_first_key_column(), |join| &join.condition.on[0].column);
            reference.ty.is_integer() || !self.for_replica(query, scan).has_integer_key()
        });
        self.needs_only_final_rows() && has_integer_references
    }

    /// Whether a live row of a derived target depends only on its replicas as they are after the batch.
    pub(super) fn needs_only_final_rows(&self) -> bool {
        !self.target.history && self.target.metadata_columns.changed_at.is_none()
    }

    pub(super) fn get_appended_keys(&self) -> Option<AppendedKeys> {
        self.appended_keys.get(self.target_index).copied().flatten()
    }

    /// Whether new rows may be inserted without passing through the stage, and before the batch's other writes.
    pub fn supports_range_insert(&self) -> bool {
        self.has_integer_key() && self.can_bypass_stage()
    }

    pub(super) fn can_bypass_stage(&self) -> bool {
        let target = self.target;
        let has_self_lookup = target.lookups.iter().any(|lookup| lookup.dimension == self.target_index);
        let needs_stage = target.has_hooks() || target.is_mirrored || target.is_referenced || has_self_lookup;
        !needs_stage && !self.has_other_unique_index()
    }

    /// Whether a new row could collide with a row that the same batch updates or deletes.
    pub fn has_other_unique_index(&self) -> bool {
        let target = self.target;
        let mut unique_indexes = target.existing.iter().flat_map(|table| &table.indexes).filter(|index| index.unique);
        unique_indexes.any(|index| {
            let has_column = |column: &Column| index.columns.contains(&column.name);
            !has_column(self.get_first_key_column()) && !target.get_surrogate_column().is_some_and(has_column)
        })
    }

    /// Inserts the rows of `query` for `keys`, none of which the target has. It omits those that need an inferred
    /// member or a calendar day, or are future-dated; `select_appended_events` finds them.
    pub fn insert_key_range(
        &self,
        query: &QueryPlan,
        keys: AppendedKeys,
        clock: DateTimeValue,
    ) -> Result<Vec<PlannedStatement>> {
        let range = keys.range;
        let base = query.derive_key(query.get_root());
        let is_in_range = self.for_replica(query, base).is_in_range(TableAlias(&query.get_scan(base).alias), range);
        let mut fields = self.select_full_query(query)?.add_filter(is_in_range);
        let joins = self.choose_range_joins(query, keys.key_count);
        if joins == JoinHint::Scan {
            self.limit_headers(query, &mut fields, range);
        }
        let resolved = self.resolve_lookups(&self.select_as_staged(&fields.into(), clock, joins))?;
        let mut rows = self.filter_resolved_rows(&resolved).scan();
        let mut statements = Vec::new();
        for lookup in &self.target.lookups {
            if let Some((table, time)) = self.get_future_dated_table(lookup).zip(self.build_lookup_time(lookup, S)?) {
                rows = rows.add_filter(!time.ge(self.build_earliest_version_start(lookup, clock)).is_true());
                // A hard delete leaves its entry behind.
                statements.push(build_delete(&table, None, self.is_in_range(T, range)));
            }
        }
        let insert = self.build_insert(self.assign_new_row(), rows, joins);
        statements.push(self.report_as(Operation::Insert, insert));
        Ok(statements)
    }

    /// Whether hashing the joined tables and dimensions costs less than seeking in each for `row_count` rows.
    fn choose_range_joins(&self, query: &QueryPlan, row_count: u64) -> JoinHint {
        let headers = self.list_headers(query);
        let joined_tables = query.list_joins().map(|join| query.get_scan(join.right));
        let is_header = |scan: &Scan| headers.iter().any(|header| header.alias == scan.alias);
        let whole_tables = joined_tables.filter(|scan| !is_header(scan)).map(|scan| scan.replica);
        let dimensions = self.target.lookups.iter().map(|lookup| lookup.dimension);
        let hashed_count: u64 = whole_tables.chain(dimensions).map(|index| self.estimate_row_count(index)).sum();
        let seek_count = row_count * (query.list_joins().count() + self.target.lookups.len()) as u64;
        if hashed_count < seek_count * ROWS_PER_SEEK { JoinHint::Scan } else { JoinHint::Seek }
    }

    /// Either database may lack statistics of the target at `index`.
    fn estimate_row_count(&self, index: usize) -> u64 {
        let target = &self.model.targets[index];
        let source_table = target.get_input().map(|input| &input.table);
        target.existing.iter().chain(source_table).map(|table| table.estimated_rows).max().unwrap_or(0)
    }

    /// Adds to `events` the appended keys of the driving table. With `is_inserted`, only those that the target lacks.
    pub fn collect_appended_events(
        &self,
        query: &QueryPlan,
        keys: AppendedKeys,
        is_inserted: bool,
    ) -> PlannedStatement {
        let base = self.for_target(query.get_key_replica());
        let mut rows =
            Select::scan(base.get_table(), S).add_filter(base.is_in_range(S, keys.range).and(base.is_open(S)));
        if is_inserted {
            let inserted_keys =
                self.scan_target().add_filter(self.is_in_range(T, keys.range)).add_columns(self.list_key_values(T));
            let has_key = self.has_key(T, base.list_key_values(S));
            rows = rows.add_left_join(inserted_keys, T, has_key).add_filter(self.is_unmatched(T));
        }
        let events = rows.add_columns(base.list_key_values(S)).add_columns([self.build_instant(keys.last_commit)]);
        self.fill_temporary_table("events", self.list_event_columns(), events, JoinHint::Scan)
    }

    /// The events that the appended keys of the joined table `changed` cause for the keys of the table `key`.
    pub(super) fn select_appended_events(&self, query: &QueryPlan, changed: ScanId, key: ScanId) -> Option<Select> {
        let keys = self.for_replica(query, changed).get_appended_keys()?;
        let condition = &query.find_join(changed)?.condition;
        let referencing = condition.get_referencing_scan();
        let row = TableAlias(&get_replica_alias(referencing));
        let referencing_rows = Select::scan(self.for_replica(query, referencing).get_table(), row)
            .add_filter(keys.range.build_condition(row.column(&condition.on[0].column)));
        let rows = self
            .join_referencing_rows(referencing_rows, query, referencing)
            .add_filter(self.for_replica(query, key).is_live(TableAlias(&get_replica_alias(key))))
            .add_filter(self.is_not_appended(query, key));
        Some(self.add_event_columns(rows, query, key, self.build_instant(keys.last_commit)))
    }

    /// `collect_appended_events` does not cover the row of the table `key`.
    pub(super) fn is_not_appended(&self, query: &QueryPlan, key: ScanId) -> Expr {
        let replica = self.for_replica(query, key);
        let row = TableAlias(&get_replica_alias(key));
        Expr::all(replica.get_appended_keys().map(|keys| !replica.is_in_range(row, keys.range)))
    }
}

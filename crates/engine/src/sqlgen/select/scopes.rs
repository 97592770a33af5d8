//! Evaluates a block again for the keys that a batch affects: those of a join's anchor, of a partition or of a mirror.
//!
//! Invariant: the temporary table `scopes` divides all time into spans for each affected key, and within each of those
//! spans the key's rows do not change.

use nightload_core::model::{Column, Type};
use nightload_core::sql::{Expr, Function, JoinHint, JoinKind, Select, TableAlias, Window};

use super::joins::match_equalities;
use super::shared_copies::ChangedRows;
use super::{BlockBatch, SPAN_END, compare_as_key, list_native};
use crate::config::DeletePolicy;
use crate::plan::model::Field;
use crate::plan::select::{
    Block, Condition, Equality, JoinPlan, Operation, PartitionColumn, SCOPE_ALIAS, SPAN_START, get_scan_alias,
};
use crate::sqlgen::keys::{normalize_key_part, pick_key_spelling};
use crate::sqlgen::stage::{COMMIT_TIME, DELETE, OPERATION};
use crate::sqlgen::{PlannedStatement, S, StatementBuilder, T, strip_constraints};

const E: TableAlias<'_> = TableAlias(SCOPE_ALIAS);
/// A time within the scope's span.
const AS_OF: &str = "nightload_as_of";

fn list_scope_times() -> [Expr; 2] {
    [E.named(SPAN_START), E.named(SPAN_END)]
}

/// Groups `rows`, which are `S`, by `key`, and selects that.
fn group_by_key(mut rows: Select, key: &[&Field]) -> Select {
    for field in key {
        rows = rows.group_by([normalize_key_part(field, S.column(&field.column))]);
        rows = rows.add_named_column(&field.column.name, pick_key_spelling(field, S.column(&field.column)));
    }
    rows
}

impl StatementBuilder<'_> {
    /// The changed rows of the input of `scan`, under its alias and with no columns yet. Each relation comes with the
    /// time at which its rows change `block`.
    fn scan_changes(&self, block: &Block, join: &JoinPlan, scan: usize, batch: BlockBatch<'_>) -> Vec<(Select, Expr)> {
        let batch_end = self.build_instant(batch.end);
        if self.scans_shared_copy(join, scan) {
            return ChangedRows::BOTH
                .map(|rows| (self.scan_changed_rows(join, scan, rows, batch), batch_end.clone()))
                .into();
        }
        let [start, end] = [SPAN_START, SPAN_END].map(|name| TableAlias(&get_scan_alias(scan)).named(name));
        if !block.is_per_commit {
            return vec![(self.scan_delta(join, scan).add_filter(start.is_null().or(end.is_null())), batch_end)];
        }
        [start, end].map(|time| (self.scan_delta(join, scan).add_filter(time.clone().is_not_null()), time)).into()
    }

    /// Fills `scopes`. Each of `events` has `key` and a commit that may have changed that key's rows.
    fn collect_scopes(
        &self,
        block: &Block,
        key: &[&Field],
        events: Vec<Select>,
        batch: BlockBatch<'_>,
    ) -> Vec<PlannedStatement> {
        let key_columns = strip_constraints(key.iter().map(|field| &field.column));
        let add_time = |mut columns: Vec<Column>, name| {
            columns.push(self.build_internal_column(name, Type::INSTANT));
            columns
        };
        let event_columns = add_time(key_columns.clone(), COMMIT_TIME);
        let mut statements = vec![self.create_temporary_table("commits", event_columns.clone())];
        statements.extend(
            events
                .into_iter()
                .map(|rows| self.fill_temporary_table("commits", event_columns.clone(), rows, JoinHint::Seek)),
        );

        let time = || S.named(COMMIT_TIME);
        let keys = group_by_key(self.scan_temporary_table("commits", S), key);
        let before = keys.clone().add_columns([
            self.build_null_instant(),
            Function::Min.call([time()]),
            self.build_instant(batch.start),
        ]);
        let window = Window::new(key.iter().map(|field| normalize_key_part(field, S.column(&field.column))), [time()]);
        let next_time =
            if block.is_per_commit { Function::Lead.call([time()]).over(&window) } else { self.build_null_instant() };
        let after = Select::scan(keys.group_by([time()]).add_columns([time()]), S)
            .add_columns(S.columns(&key_columns))
            .add_named_column(SPAN_START, time())
            .add_named_column(SPAN_END, next_time)
            .add_named_column(AS_OF, time());
        let columns = add_time(self.add_span_times(key_columns), AS_OF);
        statements.push(self.create_temporary_table("scopes", columns.clone()));
        statements.extend(
            [before, after].map(|rows| self.fill_temporary_table("scopes", columns.clone(), rows, JoinHint::Seek)),
        );
        statements
    }

    /// The replica's `row` is live within the scope.
    fn is_in_scope(&self, row: TableAlias<'_>, batch: BlockBatch<'_>) -> Expr {
        if batch.changed[self.target_index] && self.target.replica.is_some() {
            self.was_live_between(row, &E.named(AS_OF), &E.named(AS_OF))
        } else {
            self.is_live(row)
        }
    }

    /// The replica's `row` has `key`. Where that can have many versions, it also picks the one of the scope.
    fn match_scoped_key(&self, block: &Block, row: TableAlias<'_>, key: Vec<Expr>, batch: BlockBatch<'_>) -> Expr {
        if block.is_per_commit && batch.changed[self.target_index] {
            self.match_version(row, key, &E.named(AS_OF))
        } else {
            self.has_key(row, key)
        }
    }

    /// The values that `equalities` give the replica's key in `scan`, if they are just its plain comparison.
    fn find_key_values(&self, scan: usize, equalities: &[&Equality]) -> Option<Vec<Expr>> {
        let find_value = |field: &Field| {
            let is_plain = !self.is_null_safe(field) && field.source_column.has_unique_representation();
            let mut sides = equalities
                .iter()
                .filter(|equality| is_plain && !equality.is_null_safe)
                .filter_map(|equality| equality.orient(scan));
            let (_, other) = sides.find(|(own, _)| own.name == field.column.name)?;
            Some(TableAlias(&get_scan_alias(other.scan)).named(&other.name))
        };
        self.target
            .list_key_fields()
            .map(find_value)
            .collect::<Option<Vec<_>>>()
            .filter(|key| key.len() == equalities.len())
    }

    /// Adds the spans of a join with left scans, for each row of its anchor that a changed version can affect.
    pub(super) fn add_anchor_spans(
        &self,
        block: &Block,
        join: &JoinPlan,
        changed_scans: &[usize],
        batch: BlockBatch<'_>,
    ) -> Vec<PlannedStatement> {
        let anchor = join.find_anchor();
        let replica = self.for_scan(join, anchor);
        let anchor_row = TableAlias(&get_scan_alias(anchor));
        let mut events = Vec::new();
        for scan in changed_scans.iter().copied() {
            for (changes, time) in self.scan_changes(block, join, scan, batch) {
                let match_scan = |other: usize, equalities: &[&Equality]| {
                    let row = TableAlias(&get_scan_alias(other));
                    (
                        match_equalities(equalities),
                        self.for_scan(join, other).was_live_between(row, &self.build_instant(batch.start), &time),
                    )
                };
                let rows = self.add_steps(changes, join, &join.find_path_to_anchor(scan), &match_scan);
                events.push(rows.add_columns(replica.list_key_values(anchor_row)).add_columns([time]));
            }
        }
        let mut statements =
            self.collect_scopes(block, &Vec::from_iter(replica.target.list_key_fields()), events, batch);

        let has_key = replica.match_scoped_key(block, anchor_row, replica.list_key_values(E), batch);
        let anchors = self.scan_temporary_table("scopes", E).add_driving_join(replica.get_table(), anchor_row, has_key);
        let match_scan = |scan: usize, equalities: &[&Equality]| {
            let (input, row) = (self.for_scan(join, scan), TableAlias(&get_scan_alias(scan)));
            let by_key = input.find_key_values(scan, equalities).filter(|_| block.is_per_commit);
            let condition = by_key
                .map_or_else(|| match_equalities(equalities), |key| input.match_scoped_key(block, row, key, batch));
            (condition, input.is_in_scope(row, batch))
        };
        let rows =
            self.complete_join(anchors.add_filter(replica.is_in_scope(anchor_row, batch)), join, anchor, &match_scan);
        statements.push(self.add_spans(block, rows, list_native(&join.values), list_scope_times()));
        statements
    }

    /// Adds the stored rows of each affected partition, and its rows as of each commit.
    pub(super) fn add_partition_spans(
        &self,
        block: &Block,
        input: &JoinPlan,
        batch: BlockBatch<'_>,
    ) -> Vec<PlannedStatement> {
        let partition = block.operation.list_partition();
        let key: Vec<_> = self.target.fields[..partition.len()].iter().collect();
        let row = TableAlias(&get_scan_alias(0));
        let input_key: Vec<_> = partition.iter().map(|part| row.named(&part.name)).collect();
        let is_input = Expr::all(input.filters.iter().map(Condition::to_sql));
        let select_events = |(changes, time): (Select, Expr)| {
            changes.add_filter(is_input.clone()).add_columns(input_key.clone()).add_columns([time])
        };
        let events = self.scan_changes(block, input, 0, batch).into_iter().map(select_events).collect();
        let mut statements = self.collect_scopes(block, &key, events, batch);

        let stored = self.scan_partitions(partition, self, T, key.iter().map(|field| &field.column));
        let stored = stored.add_filter(E.named(SPAN_START).is_null());
        statements.push(self.add_spans(block, stored, self.list_values(block, T), list_scope_times()));

        let replica = self.for_scan(input, 0);
        let list_input_columns = || replica.target.fields.iter().map(|field| &field.column);
        let input_columns =
            partition.iter().filter_map(|part| list_input_columns().find(|column| column.name == part.name));
        let is_current = Expr::all([E.named(SPAN_START).is_not_null(), replica.is_in_scope(row, batch), is_input]);
        let rows = self.scan_partitions(partition, &replica, row, input_columns).add_filter(is_current);
        statements.push(match &block.operation {
            Operation::Windows { scoped_values, rank_range, .. } => {
                let ranked = self.name_values(rows, list_native(scoped_values)).add_columns(list_scope_times());
                let kept = self.keep_ranks(block, ranked, *rank_range);
                self.add_spans(block, kept, self.list_values(block, S), [S.named(SPAN_START), S.named(SPAN_END)])
            }
            _ => {
                let groups = rows.group_by(input_key).group_by(list_scope_times());
                self.add_spans(block, groups, list_native(&input.values), list_scope_times())
            }
        });
        statements
    }

    /// Joins each scope to the rows of `table`, as `alias`, whose `columns` have the scope's partition.
    fn scan_partitions<'c>(
        &self,
        partition: &[PartitionColumn],
        table: &Self,
        alias: TableAlias<'_>,
        columns: impl Iterator<Item = &'c Column>,
    ) -> Select {
        let compare = |((column, field), part): ((&Column, &Field), &PartitionColumn)| {
            let [stored, scoped] = [alias.column(column), self.convert_key_part(E, &field.column, column)]
                .map(|value| compare_as_key(value, column, part.is_nullable));
            stored.eq(scoped)
        };
        let condition = Expr::all(columns.zip(&self.target.fields).zip(partition).map(compare));
        let kind = if partition.is_empty() { JoinKind::Cross } else { JoinKind::Driving };
        self.scan_temporary_table("scopes", E).add_join(kind, table.get_table(), alias, condition)
    }

    /// Adds the mirror's rows, and the live rows of its `input`, for each key that the batch has written there.
    pub(super) fn add_mirror_spans(
        &self,
        block: &Block,
        input: usize,
        columns: &[String],
        batch: BlockBatch<'_>,
    ) -> Vec<PlannedStatement> {
        let input = self.for_target(input);
        let key: Vec<_> = input.target.list_key_fields().collect();
        let keys = group_by_key(input.scan_temporary_table("touched", S), &key)
            .add_named_column(OPERATION, Function::Max.call([S.named(OPERATION)]));
        let stored_values = self.list_values(block, T);
        let touched_key = key
            .iter()
            .zip(&self.target.fields)
            .map(|(field, own)| self.convert_key_part(E, &field.column, &own.column));
        let key_pairs = input.normalize_key(touched_key).into_iter().zip(input.normalize_key(stored_values.clone()));
        let is_touched = Expr::all(key_pairs.map(|(touched, stored)| touched.eq(stored)));
        let stored = Select::scan(keys.clone(), E).add_driving_join(self.get_table(), T, is_touched);

        let mut current = Select::scan(keys, E)
            .add_driving_join(input.get_table(), T, input.have_same_key(T, E))
            .add_filter(input.is_live(T));
        // A table that a foreign key refers to has its rows deleted after all other tables are written.
        if input.target.is_referenced && input.target.deletes == DeletePolicy::Hard {
            current = current.add_filter(E.named(OPERATION).lt(DELETE));
        }
        let end = self.build_instant(batch.end);
        vec![
            self.add_spans(block, stored, stored_values, [self.build_null_instant(), end.clone()]),
            self.add_spans(
                block,
                current,
                columns.iter().map(|name| T.named(name)).collect(),
                [end, self.build_null_instant()],
            ),
        ]
    }
}

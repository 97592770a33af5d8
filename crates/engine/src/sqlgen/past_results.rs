//! Evaluates a derived table's past from the archives of the tables that it reads.
//!
//! A *timeline* has each version and each delete of a table's keys, with the period that it lasted.
//!
//! Invariant: a key is evaluated at each time at which its row, or a row that it joined then, changed. A joined table
//! without an archive has its current rows at all times, and a key's last result is its current one.

use nightload_core::Result;
use nightload_core::model::{DateTimeValue, TableName, Type};
use nightload_core::sql::{Expr, Function, JoinHint, Relation, Select, TableAlias};

use super::operators::{EVENT, NodeQuery, RowScope, build_user_expression, read_reference};
use super::past_versions::ArchiveScope;
use super::stage::{COMMIT_TIME, KEY_ONLY_DELETE, OPERATION, UPDATE, is_upsert};
use super::{PlannedStatement, S, StatementBuilder, T};
use crate::plan::{HistorySource, KeyJoin, QueryPlan, ScanId};

const START: &str = "nightload_start";
/// NULL in a key's last row, in a timeline and among the events.
const END: &str = "nightload_end";

fn get_alias(query: &QueryPlan, scan: ScanId) -> TableAlias<'_> {
    TableAlias(&query.get_scan(scan).alias)
}

fn get_timeline_purpose(scan: ScanId) -> String {
    format!("timeline{scan}")
}

fn has_timeline(source: &HistorySource, scan: ScanId) -> bool {
    scan == ScanId::BASE || source.find_archive(scan).is_some()
}

/// The period of a timeline's `row` includes `time`.
fn includes_time(row: TableAlias<'_>, time: &Expr) -> Expr {
    row.named(START).le(time.clone()).and(row.named(END).is_null().or(time.clone().lt(row.named(END))))
}

impl StatementBuilder<'_> {
    /// Fills the temporary table `evaluated` with each key's result at each of its events, or a key-only delete.
    pub(super) fn evaluate_past_results(
        &self,
        query: &QueryPlan,
        source: &HistorySource,
        current_rows: &Relation,
        clock: DateTimeValue,
    ) -> Result<Vec<PlannedStatement>> {
        let scans: Vec<_> =
            query.list_scans().map(|(scan, _)| scan).filter(|scan| has_timeline(source, *scan)).collect();
        let mut statements = Vec::new();
        for scan in &scans {
            statements.extend(self.build_timeline(query, source, *scan, clock)?);
        }
        statements.push(self.create_temporary_table("events", self.list_event_columns()));
        for scan in scans {
            let events = self.select_past_events(query, source, scan);
            statements.push(self.fill_temporary_table("events", self.list_event_columns(), events, JoinHint::Scan));
        }

        let next_time = Function::Lead.call([S.named(COMMIT_TIME)]).over(&self.build_commit_window());
        let distinct_events =
            self.group_events("events").group_by([S.named(COMMIT_TIME)]).add_columns([S.named(COMMIT_TIME)]);
        let events = Select::scan(distinct_events, S).add_wildcard(S).add_named_column(END, next_time);
        let events = Select::scan(events, EVENT);
        let earlier_results = self.select_past_results(query, source, events.clone())?;
        statements.push(self.create_temporary_table("evaluated", self.list_stage_columns()));
        for rows in [earlier_results, self.select_last_results(events, current_rows)] {
            statements.push(self.fill_temporary_table("evaluated", self.list_change_columns(), rows, JoinHint::Scan));
        }
        Ok(statements)
    }

    fn get_timeline(&self, scan: ScanId) -> TableName {
        self.get_temporary_table(&get_timeline_purpose(scan))
    }

    /// Fills the timeline of `scan` with the fields of its replica, `OPERATION`, `START` and `END`.
    fn build_timeline(
        &self,
        query: &QueryPlan,
        source: &HistorySource,
        scan: ScanId,
        clock: DateTimeValue,
    ) -> Result<Vec<PlannedStatement>> {
        let replica = self.for_replica(query, scan);
        let live_rows = replica.scan_live_rows().add_columns(replica.list_fields(T));
        let min_start = self.build_instant(DateTimeValue::MIN_VALID_FROM);
        let mut statements = Vec::new();
        let timeline = match source.find_archive(scan) {
            None => live_rows.add_columns([UPDATE.into(), min_start, self.build_null_instant()]),
            Some(archive) => {
                // A row of unknown age has met every past version of the rows that it joins.
                let has_archived_join = source.archives.iter().any(|other| other.scan != ScanId::BASE);
                let default_start = if has_archived_join { DateTimeValue::MIN_VALID_FROM } else { clock };
                let (copy, current_rows) = (self.get_archive_copy(archive), &live_rows.into());
                statements = replica.list_archived_changes(&ArchiveScope {
                    archive,
                    copy,
                    current_rows,
                    clock,
                    default_start,
                })?;

                let window = replica.build_commit_window();
                let mut start = S.named(COMMIT_TIME);
                if scan != ScanId::BASE {
                    // As in a join with `at`, a key's first version also stands for the time before it.
                    let is_first = Function::Lag.call([S.named(OPERATION)]).over(&window).is_null();
                    start = Expr::if_else(is_first, min_start, start);
                }
                let end = Function::Lead.call([S.named(COMMIT_TIME)]).over(&window);
                let changes = replica.scan_temporary_table("evaluated", S).add_columns(replica.list_fields(S));
                changes.add_columns([S.named(OPERATION), start, end])
            }
        };
        let mut columns = replica.get_nullable_fields();
        columns.push(self.build_internal_column(OPERATION, Type::Int16));
        columns.extend([START, END].map(|name| self.build_internal_column(name, Type::INSTANT)));
        statements.extend(self.materialize(&get_timeline_purpose(scan), columns, timeline, JoinHint::Scan));
        Ok(statements)
    }

    /// The right side of `join` has the key that its left side refers to.
    fn match_joined_key(&self, query: &QueryPlan, join: &KeyJoin) -> Expr {
        let replica = self.for_replica(query, join.right);
        let key = replica.list_join_key(&join.condition.on, |on| read_reference(query, on));
        replica.has_key(get_alias(query, join.right), key)
    }

    /// The time of each change in the timeline of `changed`, with each key whose row depended on that row then.
    fn select_past_events(&self, query: &QueryPlan, source: &HistorySource, changed: ScanId) -> Select {
        let time = get_alias(query, changed).named(START);
        let mut rows = Select::scan(self.get_timeline(changed), get_alias(query, changed));
        if changed != ScanId::BASE {
            rows = rows.add_filter(time.clone().gt(self.build_instant(DateTimeValue::MIN_VALID_FROM)));
        }
        let mut referenced = changed;
        while let Some(join) = query.find_join(referenced) {
            let referencing = join.condition.get_referencing_scan();
            let row = get_alias(query, referencing);
            let is_match = self.match_joined_key(query, join);
            rows = match has_timeline(source, referencing) {
                true => rows
                    .add_inner_join(self.get_timeline(referencing), row, is_match)
                    .add_filter(includes_time(row, &time).and(is_upsert(row))),
                // An event too many has the result of the one before it, and opens no version.
                false => rows.add_inner_join(self.for_replica(query, referencing).get_table(), row, is_match),
            };
            referenced = referencing;
        }
        let key = self.for_replica(query, ScanId::BASE).list_key_values(get_alias(query, ScanId::BASE));
        rows.add_columns(key).add_columns([time])
    }

    /// The result at each of `events` that is not its key's last. An expression sees only rows that pass `where`.
    fn select_past_results(&self, query: &QueryPlan, source: &HistorySource, events: Select) -> Result<Select> {
        let time = EVENT.named(COMMIT_TIME);
        let base_row = get_alias(query, ScanId::BASE);
        let has_key = self.for_replica(query, ScanId::BASE).has_key(base_row, self.list_key_values(EVENT));
        let rows = events
            .add_inner_join(self.get_timeline(ScanId::BASE), base_row, has_key)
            .add_filter(EVENT.named(END).is_not_null().and(includes_time(base_row, &time)));
        let mut joined = NodeQuery { rows, is_present: is_upsert(base_row), values: Vec::new() };
        for join in query.list_joins() {
            if has_timeline(source, join.right) {
                let row = get_alias(query, join.right);
                let is_match =
                    Expr::all([self.match_joined_key(query, join), includes_time(row, &time), is_upsert(row)]);
                joined.rows = joined.rows.add_left_join(self.get_timeline(join.right), row, is_match);
            } else {
                joined = self.build_key_join(query, joined, join, RowScope::AllRows)?;
            }
        }
        let passes_filter = Expr::all(query.list_predicates().map(build_user_expression));
        let is_present = Expr::if_else(joined.is_present, passes_filter.to_bit(), 0).eq(1);
        let mut values = Vec::new();
        for expression in query.get_values() {
            let value = build_user_expression(expression);
            values.push(if expression.is_column { value } else { Expr::when(is_present.clone(), value) });
        }
        Ok(self.add_result_columns(joined.rows, values, is_present))
    }

    fn select_last_results(&self, events: Select, current_rows: &Relation) -> Select {
        const R: TableAlias<'_> = TableAlias("r");
        let rows =
            events.add_filter(EVENT.named(END).is_null()).add_left_join(current_rows, R, self.have_same_key(R, EVENT));
        self.add_result_columns(rows, self.list_fields(R), !self.is_unmatched(R))
    }

    /// Selects `list_change_columns`. An absent row has the key of its event.
    fn add_result_columns(&self, rows: Select, mut values: Vec<Expr>, is_present: Expr) -> Select {
        for (index, event_value) in self.target.key.iter().zip(self.list_key_values(EVENT)) {
            values[*index] = Expr::if_else(is_present.clone(), values[*index].clone(), event_value);
        }
        let operation = Expr::if_else(is_present, UPDATE, KEY_ONLY_DELETE);
        rows.add_columns(values).add_columns([operation, EVENT.named(COMMIT_TIME), 1.into()])
    }
}

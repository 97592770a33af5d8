//! Evaluates a derived table's `QueryPlan` for the events of a batch, and stages the differences.
//!
//! Invariant: each event is evaluated as of its commit, so the result does not depend on where batches end.

use nightload_core::model::{DateTimeValue, Value};
use nightload_core::sql::{Dialect, Expr, Function, JoinHint, JoinKind, Relation, Renderer, Select, TableAlias};
use nightload_core::{Error, Result};

use super::events::EventScope;
use super::operators::{AsOf, EVENT, RowScope, build_user_expression, read_reference};
use super::stage::{
    COMMIT_TIME, DELETE, INSERT, INSERT_THEN_DELETE, KEY_ONLY_DELETE, OPERATION, RANK, UPDATE, is_key_only_delete,
    is_upsert,
};
use super::{PlannedStatement, S, StagedRows, StatementBuilder, T, build_delete, require_no_rows};
use crate::config::DeletePolicy;
use crate::plan::{Clause, Expression, KeyJoin, Model, QueryPlan};

/// A query over the tables of `query` that has one column for each value among `expressions`, and is filtered by the
/// predicates among them. It is described, and never run.
pub fn build_type_probe<'e>(
    dialect: &dyn Dialect,
    model: &Model,
    query: &QueryPlan,
    expressions: impl IntoIterator<Item = (Clause, &'e Expression)>,
) -> Result<String> {
    let mut probe = Select::default();
    for (_, scan) in query.list_scans() {
        let mut null_row = Select::default();
        for field in &model.targets[scan.replica].fields {
            null_row = null_row.add_named_column(&field.column.name, Expr::literal(Value::Null, &field.column));
        }
        probe = match probe.from {
            None => Select::scan(null_row, TableAlias(&scan.alias)),
            Some(_) => probe.add_join(JoinKind::Cross, null_row, TableAlias(&scan.alias), Expr::TRUE),
        };
    }
    for (clause, expression) in expressions {
        probe = match clause {
            Clause::Select(index) => probe.add_named_column(&format!("v{index}"), build_user_expression(expression)),
            Clause::Where => probe.add_filter(build_user_expression(expression)),
        };
    }
    Renderer(dialect).render_select(&probe)
}

impl StatementBuilder<'_> {
    /// Selects `values` under the names of the target's fields.
    fn add_field_values(&self, mut rows: Select, values: Vec<Expr>) -> Select {
        for (field, value) in self.target.fields.iter().zip(values) {
            rows = rows.add_named_column(&field.column.name, value);
        }
        rows
    }

    /// The whole result as the replicas have it now, as a relation of fields.
    pub fn build_full_query(&self, query: &QueryPlan) -> Result<Relation> {
        self.select_full_query(query).map(Relation::from)
    }

    /// A relation with at least the key fields of `build_full_query`. A join drops no row, so only a filter needs it.
    pub fn build_key_query(&self, query: &QueryPlan) -> Result<Relation> {
        let mut keys = self.select_full_query(query)?;
        if query.list_predicates().next().is_none() && !self.target.is_keyless() {
            keys.joins.clear();
            keys.projection = self.target.key.iter().map(|index| keys.projection[*index].clone()).collect();
        }
        Ok(keys.into())
    }

    /// Like `build_full_query`. Further filters may use the aliases of `query`.
    pub(super) fn select_full_query(&self, query: &QueryPlan) -> Result<Select> {
        let result = self.build_query(query, query.get_root(), RowScope::AllRows)?;
        Ok(self.add_field_values(result.rows.add_filter(result.is_present), result.values))
    }

    /// Fails with a gap if a row is dated after `from`, and `join` matches it to a version that was closed at `to`.
    /// The source changed that version at some time in between, which may have been before the row's date.
    pub fn require_no_join_between(
        &self,
        query: &QueryPlan,
        join: &KeyJoin,
        from: DateTimeValue,
        to: DateTimeValue,
    ) -> Result<Option<PlannedStatement>> {
        let replica = self.for_replica(query, join.right).target;
        let (Some(as_of), Some(valid_to)) = (&join.condition.as_of, &replica.metadata_columns.valid_to) else {
            return Ok(None);
        };
        let version = TableAlias(&query.get_scan(join.right).alias);
        let was_closed = version.column(valid_to).eq(self.build_time(to, valid_to));
        let row_time = self.convert_to_utc(read_reference(query, as_of), &as_of.column)?;
        let joined = self.build_query(query, query.find_expression_input(), RowScope::AllRows)?;
        let rows = joined.into_present_rows().add_filter(was_closed.and(row_time.gt(self.build_instant(from))));
        let cause = format!(
            "changes to {} were lost: it was out of the package file, and {{n}} rows of {} from that time join a \
             row that has changed since",
            replica.source, self.target.name
        );
        Ok(Some(require_no_rows(rows, JoinHint::Scan, Error::gap([replica.source.clone()], cause))))
    }

    /// The result for each of `events` as a staged row; where there is none, a key-only delete.
    pub(super) fn select_results(&self, query: &QueryPlan, events: &Select, as_of: AsOf) -> Result<Select> {
        let result = self.build_query(query, query.get_root(), RowScope::Events(events, as_of))?;
        let rows = self
            .add_field_values(result.rows, result.values)
            .add_named_column(OPERATION, Expr::if_else(result.is_present, UPDATE, KEY_ONLY_DELETE))
            .add_columns([EVENT.named(COMMIT_TIME)])
            .add_named_column(RANK, 1);
        Ok(self.add_unresolved_lookups(rows))
    }

    /// Stages what the collected events mean for this table. `has_rejects` follows `load_rejected_events`.
    pub fn evaluate_events(
        &self,
        query: &QueryPlan,
        changed: &[bool],
        clock: DateTimeValue,
        has_rejects: bool,
    ) -> Result<Vec<PlannedStatement>> {
        let mut statements = vec![self.create_stage()];
        statements.extend(has_rejects.then(|| self.delete_rejected_events("events")));
        let mut replayed_events = "events";
        if !self.target.history {
            // Only a key's last event counts, and its result is the current one. A deleted key may need its last values.
            let as_of = if has_rejects { AsOf::EventCommit } else { AsOf::Now };
            let results = self.select_results(query, &self.select_last_events("events"), as_of)?;
            let staged = StagedRows { relation: results.into(), joins: JoinHint::Seek };
            statements.push(self.stage_differing_rows(&staged, clock)?);
            if !has_rejects && !self.target.needs_commit_results() {
                statements.extend(self.unstage_absent_keys());
                return Ok(statements);
            }
            statements.extend(self.restore_superseded_versions(query));
            statements.extend(self.materialize_events("gone", query, changed, EventScope::DeletedKeys)?);
            statements.extend(has_rejects.then(|| self.delete_rejected_events("gone")));
            statements.push(build_delete(&self.get_temporary_table("stage"), None, is_key_only_delete(T)));
            replayed_events = "gone";
        }
        let results = self.select_results(query, &self.select_distinct_events(replayed_events), AsOf::EventCommit)?;
        statements.extend(self.materialize("evaluated", self.list_stage_columns(), results, JoinHint::Seek));
        statements.extend(self.convert_results_to_changes());
        statements.push(self.stage_changes());
        Ok(statements)
    }

    /// Removes from the stage the deletes of keys that the table has no live row for.
    fn unstage_absent_keys(&self) -> Vec<PlannedStatement> {
        let absent_keys = self
            .join_current_row(self.get_stage().scan())
            .add_filter(is_key_only_delete(S).and(self.is_missing()))
            .add_columns(self.list_key_values(S));
        let mut statements =
            Vec::from(self.materialize("absent", self.list_key_columns(), absent_keys, JoinHint::Seek));
        let absent_rows = self.match_by_key(self.get_temporary_table("absent"), Expr::TRUE, JoinHint::Scan);
        statements.push(build_delete(&self.get_temporary_table("stage"), Some(absent_rows), Expr::TRUE));
        statements
    }

    /// Fills the temporary table `derived`. A key's first absent result is a delete with the values before it.
    pub(super) fn convert_results_to_changes(&self) -> [PlannedStatement; 3] {
        const V: TableAlias<'_> = TableAlias("v");
        const PREVIOUS_OPERATION: &str = "nightload_was";
        const PREVIOUS_TIME: &str = "nightload_was_at";
        let window = self.build_commit_window();
        let results = self
            .scan_temporary_table("evaluated", S)
            .add_columns(self.list_key_values(S))
            .add_columns([S.named(OPERATION), S.named(COMMIT_TIME)])
            .add_named_column(PREVIOUS_OPERATION, Function::Lag.call([S.named(OPERATION)]).over(&window))
            .add_named_column(PREVIOUS_TIME, Function::Lag.call([S.named(COMMIT_TIME)]).over(&window));
        let results = Select::scan(results, S);
        let applies_deletes = if self.target.deletes == DeletePolicy::Ignore { Expr::FALSE } else { Expr::TRUE };
        let is_present = |row: TableAlias<'_>| row.named(OPERATION).lt(KEY_ONLY_DELETE);

        let values_time = Expr::if_else(is_key_only_delete(S), S.named(PREVIOUS_TIME), S.named(COMMIT_TIME));
        let has_values = self.have_same_key(V, S).and(V.named(COMMIT_TIME).eq(values_time));
        let with_evaluated_values = results
            .clone()
            .add_inner_join(self.get_temporary_table("evaluated"), V, has_values)
            .add_filter(is_present(V).and(is_present(S).or(applies_deletes.clone())))
            .add_columns(self.list_fields(V))
            .add_columns([Expr::if_else(is_key_only_delete(S), DELETE, UPDATE), S.named(COMMIT_TIME), 1.into()]);

        let is_first_delete = is_key_only_delete(S).and(S.named(PREVIOUS_OPERATION).is_null());
        let stored_rows = results
            .add_driving_join(self.get_table(), T, self.have_same_key(T, S))
            .add_filter(Expr::all([is_first_delete, self.is_live(T), applies_deletes]));
        let with_stored_values = self.select_as_deletes(stored_rows, S.named(COMMIT_TIME));
        [
            self.create_temporary_table("derived", self.list_stage_columns()),
            self.fill_temporary_table("derived", self.list_change_columns(), with_evaluated_values, JoinHint::Scan),
            self.fill_temporary_table("derived", self.list_stage_columns(), with_stored_values, JoinHint::Seek),
        ]
    }

    /// Stages the changes in `derived` that the table needs, each with its effect on the stored row.
    pub(super) fn stage_changes(&self) -> PlannedStatement {
        const NEXT_OPERATION: &str = "nightload_next";
        let next_operation = Function::Lead.call([S.named(OPERATION)]).over(&self.build_commit_window());
        let changes =
            self.scan_temporary_table("derived", S).add_wildcard(S).add_named_column(NEXT_OPERATION, next_operation);
        let is_last = S.named(NEXT_OPERATION).is_null();
        let is_needed = match (self.target.history, self.has_soft_deletes()) {
            (true, _) => Expr::TRUE,
            (false, true) => is_last.clone(),
            (false, false) => is_last.clone().and(is_upsert(S).or(!self.is_missing())),
        };
        let branches =
            [(is_upsert(S).and(self.is_missing()), INSERT.into()), (self.is_unmatched(T), INSERT_THEN_DELETE.into())];
        let staged = self
            .join_current_row(Select::scan(changes, S))
            .add_filter(is_needed)
            .add_columns(self.list_fields(S))
            .add_columns([Expr::case(branches, S.named(OPERATION)), S.named(COMMIT_TIME), is_last.to_bit()])
            .add_columns(self.list_lookups(S));
        self.fill_temporary_table("stage", self.list_stage_columns(), staged, JoinHint::Seek)
    }
}

//! The statements that keep quarantined rows out of a target, and that find the rows which a constraint refuses.
//!
//! Invariant: the target's row for a quarantined key is neither written nor deleted.

use nightload_core::Result;
use nightload_core::model::{Column, DateTimeValue, Row, Rows, Type, Value};
use nightload_core::sql::{
    Expr, Function, JoinHint, Query, Relation, Select, Statement, TableAlias, TableKind, Window,
};

use super::operators::{AsOf, RowScope};
use super::stage::{COMMIT_TIME, OPERATION, RANK, is_delete, is_last_change, is_upsert};
use super::trial::{InputQuery, ROW_NUMBER};
use super::{PlannedStatement, S, StatementBuilder, T, build_count, build_delete};
use crate::plan::QueryPlan;

/// The temporary table `quarantined`.
const Q: TableAlias<'_> = TableAlias("q");

/// The keys in quarantine.
impl StatementBuilder<'_> {
    /// Fills the temporary table `quarantined` with `keys`, each with its index.
    pub fn load_quarantined_keys<'k>(&self, keys: impl Iterator<Item = Row<'k>>) -> Result<[PlannedStatement; 2]> {
        let number_column = self.get_row_number_column();
        let mut rows = Rows::default();
        for (number, key) in (0..).zip(keys) {
            let mut writer = rows.start_row(self.target.key.len() + 1);
            writer.write_cells(key);
            writer.write_cell_with(|bytes| Value::Int(number).encode(&number_column, bytes))?;
        }
        Ok(self.load_temporary_table("quarantined", [self.list_key_columns(), vec![number_column]].concat(), rows))
    }

    fn load_temporary_table(&self, purpose: &str, columns: Vec<Column>, rows: Rows) -> [PlannedStatement; 2] {
        let creation = self.create_temporary_table(purpose, columns.clone());
        let table = self.get_temporary_table(purpose);
        let load = Statement::BulkLoad { table, kind: TableKind::Temporary, columns, key: vec![0], rows: rows.into() };
        [creation, load.into()]
    }

    /// The keys of `rows`, and those in `quarantined`.
    pub fn add_quarantined_keys(&self, rows: &Relation) -> Relation {
        let select_keys = |relation: Relation| Select::scan(relation, S).add_columns(self.list_key_values(S));
        Query::UnionAll(vec![select_keys(rows.clone()), select_keys(self.get_temporary_table("quarantined").into())])
            .into()
    }

    /// As `S`: those of `rows` whose key is not in `quarantined`.
    pub fn scan_unquarantined_rows(&self, rows: Relation) -> Select {
        let rows =
            Select::scan(rows, S).add_left_join(self.get_temporary_table("quarantined"), Q, self.have_same_key(Q, S));
        rows.add_filter(Q.named(ROW_NUMBER).is_null())
    }

    /// The index of each key in `quarantined`, once for each event that `collect_events` has listed for it.
    pub fn select_quarantined_events(&self) -> InputQuery {
        let matches = self
            .scan_temporary_table("events", S)
            .add_inner_join(self.get_temporary_table("quarantined"), Q, self.have_same_key(Q, S))
            .add_columns([Q.named(ROW_NUMBER)]);
        InputQuery { columns: vec![self.get_row_number_column()], from: Select::scan(matches, TableAlias("m")) }
    }

    /// Selects as events, dated `clock`, the keys of the live rows `T` that `query` starts from.
    fn select_live_keys(&self, query: &QueryPlan, clock: DateTimeValue) -> (Select, Vec<Expr>) {
        let replica = self.for_replica(query, query.derive_key(query.get_root()));
        let key = replica.list_key_values(T);
        (replica.scan_live_rows().add_columns(key.clone()).add_columns([self.build_instant(clock)]), key)
    }

    /// Lists every key for `InputScope::RejectedKeys`.
    pub fn list_all_keys_as_rejected(&self, query: &QueryPlan, clock: DateTimeValue) -> [PlannedStatement; 2] {
        self.materialize("rejected", self.list_event_columns(), self.select_live_keys(query, clock).0, JoinHint::Scan)
    }

    /// Computes the result of `query` without the keys in `quarantined`, for which no expression is evaluated.
    pub fn materialize_accepted_rows(
        &self,
        query: &QueryPlan,
        clock: DateTimeValue,
    ) -> Result<(Vec<PlannedStatement>, Relation)> {
        let (live_keys, key) = self.select_live_keys(query, clock);
        let accepted_keys = live_keys
            .add_left_join(self.get_temporary_table("quarantined"), Q, self.has_key(Q, key))
            .add_filter(Q.named(ROW_NUMBER).is_null());
        let mut statements =
            Vec::from(self.materialize("accepted", self.list_event_columns(), accepted_keys, JoinHint::Scan));
        let events = self.scan_temporary_table("accepted", S).add_all_columns();
        let result = self.build_query(query, query.get_root(), RowScope::Events(&events, AsOf::Now))?;
        let rows = result.rows.add_filter(result.is_present).add_columns(result.values);
        statements.extend(self.materialize("recomputed", self.get_nullable_fields(), rows, JoinHint::Seek));
        Ok((statements, self.get_temporary_table("recomputed").into()))
    }
}

/// The search for rows that a constraint refuses. The temporary table `candidates` holds the stage meanwhile.
impl StatementBuilder<'_> {
    fn list_candidate_columns(&self) -> Vec<Column> {
        [self.list_stage_columns(), vec![self.get_row_number_column()]].concat()
    }

    /// Numbers the staged rows from 1, in commit order. The last statement counts them.
    pub fn copy_stage_to_candidates(&self) -> [PlannedStatement; 3] {
        let table = self.get_temporary_table("candidates");
        let index = vec![Expr::unqualified_column(ROW_NUMBER)];
        let order = [vec![S.named(COMMIT_TIME)], self.list_key_values(S)].concat();
        let number = Function::RowNumber.call([]).over(&Window::new([], order));
        let rows = self.get_stage().scan().add_columns(S.columns(&self.list_stage_columns())).add_columns([number]);
        [
            Statement::CreateTemporaryTable { table, columns: self.list_candidate_columns(), index }.into(),
            self.fill_temporary_table("candidates", self.list_candidate_columns(), rows, JoinHint::Scan),
            build_count(self.scan_temporary_table("candidates", S), JoinHint::Scan),
        ]
    }

    /// Replaces the stage with the candidates whose number is in `numbers`, or with all of them.
    pub fn stage_candidates(&self, numbers: Option<&std::ops::Range<i64>>) -> [PlannedStatement; 2] {
        let is_selected =
            numbers.map(|numbers| S.named(ROW_NUMBER).ge(numbers.start).and(S.named(ROW_NUMBER).lt(numbers.end)));
        let rank = match self.target.history {
            true => Function::Lead.call([S.named(OPERATION)]).over(&self.build_commit_window()).is_null().to_bit(),
            false => S.named(RANK),
        };
        let rows = self
            .scan_temporary_table("candidates", S)
            .add_filter(Expr::all(is_selected))
            .add_columns(self.list_fields(S))
            .add_columns([S.named(OPERATION), S.named(COMMIT_TIME), rank])
            .add_columns(self.list_lookups(S));
        self.materialize("stage", self.list_stage_columns(), rows, JoinHint::Seek)
    }

    /// Moves the candidates with `numbers` to the temporary table `refused`, and stages the others.
    /// A key's last delete is staged even so, with the key's last accepted values.
    pub fn stage_accepted_candidates(&self, numbers: impl Iterator<Item = i64>) -> Result<Vec<PlannedStatement>> {
        let number_column = self.build_internal_column(ROW_NUMBER, Type::Int64);
        let mut rows = Rows::default();
        for number in numbers {
            rows.start_row(1).write_cell_with(|bytes| Value::Int(number).encode(&number_column, bytes))?;
        }
        let mut statements = Vec::from(self.load_temporary_table("numbers", vec![number_column], rows));
        let candidates = self.get_temporary_table("candidates");
        let refused = self
            .scan_temporary_table("numbers", Q)
            .add_driving_join(&candidates, S, S.named(ROW_NUMBER).eq(Q.named(ROW_NUMBER)))
            .add_columns(S.columns(&self.list_candidate_columns()));
        statements.extend(self.materialize("refused", self.list_candidate_columns(), refused, JoinHint::Seek));
        let mut refused_rows = self.match_by_key(self.get_temporary_table("numbers"), Expr::TRUE, JoinHint::Seek);
        refused_rows.on = vec![(T.named(ROW_NUMBER), S.named(ROW_NUMBER))];
        statements.push(build_delete(&candidates, Some(refused_rows), Expr::TRUE));
        statements.extend(self.stage_candidates(None));
        statements.extend(self.restore_refused_deletes());
        statements.extend(self.stage_candidates(None));
        Ok(statements)
    }

    /// Adds the deletes to `candidates` again, with the values of the key's last staged row or else its live row.
    fn restore_refused_deletes(&self) -> [PlannedStatement; 2] {
        const P: TableAlias<'_> = TableAlias("p");
        let deletes = self
            .scan_temporary_table("refused", S)
            .add_left_join(self.get_temporary_table("stage"), P, self.have_same_key(P, S).and(is_last_change(P)))
            .add_filter(is_delete(S).and(is_last_change(S)));
        let with_staged_values = deletes
            .clone()
            .add_filter(is_upsert(P))
            .add_columns(self.list_fields(P))
            .add_columns([S.named(OPERATION), S.named(COMMIT_TIME), 1.into()])
            .add_columns(self.list_lookups(P));
        let stored_rows = deletes
            .add_inner_join(self.get_table(), T, self.have_same_key(T, S).and(self.is_live(T)))
            .add_filter(P.named(OPERATION).is_null());
        [with_staged_values, self.select_as_deletes(stored_rows, S.named(COMMIT_TIME))]
            .map(|rows| self.fill_temporary_table("candidates", self.list_stage_columns(), rows, JoinHint::Scan))
    }

    /// The refused rows that are their key's latest: the fields, the operation, the commit time and the number.
    pub fn select_refused_rows(&self) -> InputQuery {
        let mut columns = self.list_change_columns();
        columns.retain(|column| column.name != RANK);
        columns.push(self.get_row_number_column());
        let from = self.scan_temporary_table("refused", S).add_filter(is_upsert(S).and(is_last_change(S)));
        InputQuery { columns, from }
    }
}

//! After a lookup is edited: recomputes it in soft-deleted rows and closed versions, which a reconcile does not visit.
//!
//! The source no longer has those rows, so the lookup is recomputed from the columns that the target stores.

use nightload_core::Result;
use nightload_core::model::DateTimeValue;
use nightload_core::sql::{Expr, JoinHint};

use super::future_dated::{NEW_KEY, get_reference_name};
use super::stage::COMMIT_TIME;
use super::{PlannedStatement, S, StagedRows, StatementBuilder, T};
use crate::plan::{Lookup, Target};

impl StatementBuilder<'_> {
    /// `lookups` are indexes into `Target::lookups`. One that reads a column that is not stored is skipped.
    pub fn relink_past_rows(&self, lookups: &[usize], clock: DateTimeValue) -> Result<Vec<PlannedStatement>> {
        let mut statements = Vec::new();
        for lookup in lookups.iter().map(|index| &self.target.lookups[*index]) {
            if self.stores_lookup_inputs(lookup) {
                let target = Target { lookups: vec![lookup.clone()], ..self.target.clone() };
                statements.extend(StatementBuilder { target: &target, ..*self }.relink_lookup(lookup, clock)?);
            }
        }
        Ok(statements)
    }

    /// `lookup` is the target's only one.
    fn relink_lookup(&self, lookup: &Lookup, clock: DateTimeValue) -> Result<Vec<PlannedStatement>> {
        let rows = self.select_past_rows(clock);
        let mut statements = self.insert_inferred_members(&rows);
        statements.push(self.relink_to_dimension(lookup, &rows)?);
        statements.push(self.relink_to_null_member(lookup));
        statements.extend(self.record_future_dated_rows(&rows, clock)?);
        Ok(statements)
    }

    /// `T` is a soft-deleted row or a closed version.
    fn is_past_row(&self) -> Expr {
        Expr::all([!self.is_live(T), !self.is_inferred(T), !self.is_kept(), !self.is_null_member(T)])
    }

    pub fn select_past_rows(&self, clock: DateTimeValue) -> StagedRows {
        let mut rows = self.scan_target().add_filter(self.is_past_row());
        for (field, value) in self.target.fields.iter().zip(self.list_stored_fields()) {
            rows = rows.add_named_column(&field.column.name, value);
        }
        self.select_as_staged(&rows.into(), clock, JoinHint::Scan)
    }

    fn relink_to_dimension(&self, lookup: &Lookup, rows: &StagedRows) -> Result<PlannedStatement> {
        let mut moves = self.resolve_lookups(rows)?.scan().add_filter(self.has_reference(lookup, S)).set_distinct();
        moves = moves.add_columns(self.list_key_values(S)).add_named_column(NEW_KEY, S.column(&lookup.column));
        let is_stale = T.column(&lookup.column).is_distinct_from(S.named(NEW_KEY), &lookup.column);
        let mut conditions = vec![self.is_past_row(), is_stale];
        // A key's versions differ in what the lookup reads, so those values are matched too.
        for (index, field_index) in lookup.on.iter().enumerate() {
            let column = &self.target.fields[*field_index].column;
            moves = moves.add_named_column(&get_reference_name(index), S.column(column));
            conditions.push(T.column(column).eq(S.named(&get_reference_name(index))));
        }
        if let Some((staged_time, stored_time)) =
            self.build_lookup_time(lookup, S)?.zip(self.build_lookup_time(lookup, T)?)
        {
            moves = moves.add_named_column(COMMIT_TIME, self.clamp_to_min_valid_from(staged_time));
            conditions.push(self.clamp_to_min_valid_from(stored_time).eq(S.named(COMMIT_TIME)));
        }
        Ok(self.update_lookup(lookup, self.match_by_key(moves, Expr::TRUE, JoinHint::Scan), Expr::all(conditions)))
    }

    fn relink_to_null_member(&self, lookup: &Lookup) -> PlannedStatement {
        let value = lookup.if_null.map_or_else(|| self.build_null(&lookup.column), Expr::Integer);
        let is_stale = T.column(&lookup.column).is_distinct_from(value.clone(), &lookup.column);
        let filter = Expr::all([self.is_past_row(), !self.has_reference(lookup, T), is_stale]);
        self.build_update(None, self.add_run_id(vec![(lookup.column.clone(), value)]), filter)
    }
}

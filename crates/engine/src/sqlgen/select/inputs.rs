//! Lists what a batch has changed in a table that blocks read.
//!
//! Invariant: a replica's `delta` has each version that started or ended in the batch. A mirrored table's `touched` has
//! at least the keys whose live row changed.

use nightload_core::model::{Column, Type};
use nightload_core::sql::{Expr, JoinHint, Select, Statement};

use crate::sqlgen::history::{CLOSES_AT, VERSION_END, VERSION_START};
use crate::sqlgen::stage::{COMMIT_TIME, OPERATION, UPDATE, is_last_change, is_upsert};
use crate::sqlgen::{PlannedStatement, S, StatementBuilder, T};

impl StatementBuilder<'_> {
    /// Follows `write_versions`. The row counts of the two inserts add up to the number of spans.
    pub fn collect_delta(&self) -> (PlannedStatement, [PlannedStatement; 2]) {
        let columns = self.add_span_times(self.get_nullable_fields());
        let started = self
            .scan_temporary_table("versions", S)
            .add_filter(S.named(VERSION_START).is_not_null().and(is_upsert(S)))
            .add_columns(self.list_fields(S))
            .add_columns([S.named(COMMIT_TIME), S.named(VERSION_END)]);
        let valid_to = self.target.metadata_columns.valid_to.iter();
        let was_closed = Expr::all(valid_to.map(|column| T.column(column).eq(S.named(CLOSES_AT))));
        let ended = self
            .scan_temporary_table("versions", S)
            .add_driving_join(self.get_table(), T, self.have_same_key(T, S).and(was_closed))
            .add_filter(S.named(CLOSES_AT).is_not_null().and(!self.is_soft_deleted(T)))
            .add_columns(self.list_fields(T))
            .add_columns([self.build_null_instant(), S.named(CLOSES_AT)]);
        let inserts =
            [started, ended].map(|rows| self.fill_temporary_table("delta", columns.clone(), rows, JoinHint::Seek));
        (self.create_temporary_table("delta", columns), inserts)
    }

    fn list_touched_columns(&self) -> Vec<Column> {
        let mut columns = self.list_key_columns();
        columns.push(self.build_internal_column(OPERATION, Type::Int16));
        columns
    }

    pub fn create_touched_keys(&self) -> PlannedStatement {
        self.create_temporary_table("touched", self.list_touched_columns())
    }

    /// Adds each staged key, with its last operation.
    pub fn record_staged_keys(&self) -> PlannedStatement {
        let is_last = if self.target.history { is_last_change(S) } else { Expr::TRUE };
        let keys = self.get_stage().scan().add_filter(is_last).add_columns(self.list_key_values(S));
        self.fill_temporary_table(
            "touched",
            self.list_touched_columns(),
            keys.add_columns([S.named(OPERATION)]),
            JoinHint::Seek,
        )
    }

    /// Adds the keys of the rows that `planned` is about to write, if it is an update of the target.
    pub fn record_updated_keys(&self, planned: &PlannedStatement) -> Option<PlannedStatement> {
        let Statement::Update { from: Some(from), filter, .. } = &planned.statement else { return None };
        let is_match = Expr::all(from.on.iter().map(|(target, source)| target.clone().eq(source.clone())));
        let keys = Select::scan(&from.relation, S)
            .add_driving_join(self.get_table(), T, is_match)
            .add_filter(filter.clone())
            .add_columns(self.list_key_values(T))
            .add_columns([UPDATE.into()]);
        Some(self.fill_temporary_table("touched", self.list_touched_columns(), keys, from.joins))
    }
}

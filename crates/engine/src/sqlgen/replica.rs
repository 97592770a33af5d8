//! The versions that a base table replica keeps between batches.
//!
//! Invariant: a dated replica has a version for every time since 1900, and any other replica has only live rows.

use nightload_core::model::{Column, DateTimeValue, Table};
use nightload_core::sql::{Expr, JoinHint, Select, Statement, TableAlias, TableKind};

use super::history::{VERSION_END, VERSION_START};
use super::stage::is_delete;
use super::{PlannedStatement, S, StatementBuilder, T, build_delete};

impl StatementBuilder<'_> {
    /// Whether a large work table of the target gets its metadata columns only after its rows, which then omit them.
    pub fn defers_metadata_columns(&self) -> bool {
        self.target.replica.is_some() && self.dialect.adds_columns_lazily()
    }

    /// Adds those deferred columns that `work_table` lacks.
    pub fn add_deferred_columns(&self, work_table: &Table) -> Vec<Statement> {
        let is_missing = |column: &&Column| work_table.columns.iter().all(|stored| stored.name != column.name);
        let columns = self.target.metadata_columns.iter().map(|(_, column)| column).filter(is_missing);
        let add_column = |column: &Column| Statement::AddColumn {
            table: work_table.name.clone(),
            kind: TableKind::Work,
            column: column.clone(),
        };
        columns.filter(|_| self.defers_metadata_columns()).map(add_column).collect()
    }

    /// Deletes all but the live version of the keys that have just changed, unless the replica is dated.
    pub fn prune_replica(&self) -> Option<PlannedStatement> {
        self.target.replica.filter(|replica| !replica.is_dated)?;
        // One row for each key, or else each of its versions would be matched with all the others.
        let is_successor = S.named(VERSION_START).gt(self.build_instant(DateTimeValue::MIN_VALID_FROM));
        let has_old_versions = S.named(VERSION_END).is_null().and(is_successor.or(is_delete(S)));
        let changed_keys = self.match_by_key(self.get_temporary_table("versions"), has_old_versions, JoinHint::Seek);
        Some(build_delete(self.get_table(), Some(changed_keys), !self.is_live(T)))
    }

    /// Extends the oldest version of each key back to 1900, in a replica that was pruned before it became dated.
    pub fn backdate_replica(&self) -> Option<PlannedStatement> {
        const E: TableAlias<'_> = TableAlias("e");
        self.target.replica.filter(|replica| replica.is_dated)?;
        let (valid_from, valid_to) = self.get_validity_columns()?;
        let is_predecessor = self.have_same_key(E, T).and(E.column(valid_to).eq(T.column(valid_from)));
        let predecessors = Select::scan(self.get_table(), E).add_filter(is_predecessor).add_columns([1.into()]);
        let min_start = self.build_time(DateTimeValue::MIN_VALID_FROM, valid_from);
        let starts_late = T.column(valid_from).gt(min_start.clone()).and(!Expr::Exists(Box::new(predecessors.into())));
        Some(self.build_update(None, vec![(valid_from.clone(), min_start)], starts_late))
    }
}

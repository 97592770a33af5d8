//! The closed versions of appended keys, which wait in the temporary table `superseded`.
//!
//! Only a row that the batch deletes from a derived table is evaluated as of an earlier commit. So a closed version
//! goes into its replica only if such a row may read it.
//!
//! Invariant: each closed version of an appended key is either in `superseded` or in the replica.

use std::sync::Arc;

use nightload_core::model::{Column, Rows};
use nightload_core::sql::{Expr, JoinHint, RowMatch, Select, TableAlias};

use super::appended::IntegerRange;
use super::events::get_replica_alias;
use super::stage::is_key_only_delete;
use super::{PlannedStatement, S, StatementBuilder, T, assign_staged, build_delete, strip_constraints};
use crate::plan::{QueryPlan, ScanId};

impl StatementBuilder<'_> {
    /// For a replica: its fields, then `valid_from`, `valid_to`, `is_deleted` and `changed_at`.
    pub fn list_replica_columns(&self) -> Vec<Column> {
        let metadata = &self.target.metadata_columns;
        let version_columns = [&metadata.valid_from, &metadata.valid_to, &metadata.is_deleted, &metadata.changed_at];
        let mut columns = self.target.list_field_columns();
        columns.extend(version_columns.into_iter().flatten().cloned());
        columns
    }

    /// `versions` have the columns of `list_replica_columns`.
    pub fn load_superseded_versions(&self, versions: &Arc<Rows>) -> Vec<PlannedStatement> {
        let columns = strip_constraints(&self.list_replica_columns());
        let mut statements = vec![self.create_temporary_table("superseded", columns.clone())];
        statements.extend(self.load_rows(self.get_temporary_table("superseded"), columns, versions));
        statements
    }

    /// Moves into the replicas of `query` the versions that the keys staged as deletes may read.
    pub(super) fn restore_superseded_versions(&self, query: &QueryPlan) -> Vec<PlannedStatement> {
        let mut statements = Vec::new();
        // A table follows the one that references it, whose versions determine the keys that are read.
        for (scan, _) in query.list_scans() {
            let replica = self.for_replica(query, scan);
            if let Some(keys) = replica.get_appended_keys().filter(|keys| keys.has_superseded_table) {
                statements.extend(replica.restore_keys(self.select_keys_read_by_deletes(query, scan, keys.range)));
            }
        }
        statements
    }

    /// The values within `range` of the first key column of the table `scan`, each once.
    fn select_keys_read_by_deletes(&self, query: &QueryPlan, scan: ScanId, range: IntegerRange) -> Select {
        let (rows, value) = match query.find_join(scan) {
            None => (self.get_stage().scan().add_filter(is_key_only_delete(S)), S.column(self.get_first_key_column())),
            Some(join) => {
                let referencing = join.condition.get_referencing_scan();
                let rows = self.join_rows_of_deleted_keys(query, referencing, query.derive_key(query.get_root()));
                (rows, TableAlias(&get_replica_alias(referencing)).column(&join.condition.on[0].column))
            }
        };
        // An opaque filter keeps the range from driving the join.
        rows.add_filter(range.build_condition(value.clone()).is_true()).set_distinct().add_columns([value])
    }

    fn restore_keys(&self, keys: Select) -> Vec<PlannedStatement> {
        const K: TableAlias<'_> = TableAlias("k");
        let key = self.get_first_key_column();
        let restored_keys = self.get_temporary_table("restored");
        let mut statements = Vec::from(self.materialize("restored", strip_constraints([key]), keys, JoinHint::Seek));
        let versions = self.scan_temporary_table("superseded", S).add_inner_join(
            &restored_keys,
            K,
            K.column(key).eq(S.column(key)),
        );
        statements.push(self.build_insert(assign_staged(&self.list_replica_columns()), versions, JoinHint::Scan));
        let on = vec![(T.column(key), S.column(key))];
        let restored = RowMatch { relation: restored_keys.into(), on, joins: JoinHint::Scan };
        statements.push(build_delete(&self.get_temporary_table("superseded"), Some(restored), Expr::TRUE));
        statements
    }
}

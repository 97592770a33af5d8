//! Value updates: changes to a replica that leave each join, filter, key and lookup of its readers as it was. A derived
//! table takes them with one UPDATE, without staging its rows or searching its dimensions.
//!
//! Invariant: such a change neither adds a row to a derived table nor removes one.

use nightload_core::Result;
use nightload_core::model::Column;
use nightload_core::sql::{Expr, JoinHint};

use super::events::{EventScope, VersionKinds};
use super::operators::AsOf;
use super::stage::is_upsert;
use super::{PlannedStatement, S, StatementBuilder, T, assign_staged, differ_in};
use crate::compaction::Operation;
use crate::plan::{ColumnReference, QueryPlan, Target};

/// In the temporary table `versions` of a replica: 1 for a value update that is its key's only change in the batch.
pub const IS_VALUE_UPDATE: &str = "nightload_is_value";

/// The columns that decide which rows `target` has, and what those refer to.
fn list_structural_reads<'q>(target: &Target, query: &'q QueryPlan) -> Vec<&'q ColumnReference> {
    let lookup_inputs = target.lookups.iter().flat_map(|lookup| lookup.on.iter().chain(&lookup.as_of));
    let values = target.key.iter().chain(lookup_inputs).map(|index| &query.get_values()[*index]);
    let reads = values.chain(query.list_predicates()).flat_map(|expression| &expression.reads);
    reads.chain(query.list_join_columns()).collect()
}

impl StatementBuilder<'_> {
    /// For a replica: `S` is a value update of the open version `T`. `None` if no derived table reads the replica.
    pub(super) fn is_value_update(&self) -> Option<Expr> {
        let mut names = Vec::new();
        for (target, query) in self.model.targets.iter().filter_map(|target| Some((target, target.get_query()?))) {
            let reads = list_structural_reads(target, query).into_iter();
            names.extend(
                reads.filter(|read| query.get_replica(read) == self.target_index).map(|read| &read.column.name),
            );
        }
        let mut queries = self.model.targets.iter().filter_map(Target::get_query);
        queries.find(|query| query.list_scans().any(|(_, scan)| scan.replica == self.target_index))?;
        let columns = self.list_mutable_columns().into_iter().filter(|column| names.contains(&&column.name));
        Some(Expr::all([is_upsert(S), !self.is_missing(), !differ_in(S, T, columns)]))
    }

    /// Whether a derived target may take value updates without its stage. It then pays two more statements for them.
    pub fn supports_value_updates(&self) -> bool {
        self.needs_only_final_rows() && self.can_bypass_stage() && self.target.is_owned && self.dialect.has_indexes()
    }

    /// Follows the write of the batch's other events, so that a row with both kinds is written and counted once.
    pub fn apply_value_updates(&self, query: &QueryPlan, changed: &[bool]) -> Result<Vec<PlannedStatement>> {
        let fields = self.target.fields.iter().enumerate();
        let values = fields.filter(|(index, field)| field.is_stored && !self.target.key.contains(index));
        let columns: Vec<&Column> = values.map(|(_, field)| &field.column).collect();
        if columns.is_empty() {
            return Ok(Vec::new());
        }
        let scope = EventScope::LastVersions(VersionKinds::ValueUpdates);
        let mut statements = self.materialize_events("updates", query, changed, scope)?;
        let results = self.select_results(query, &self.select_last_events("updates"), AsOf::Now)?;
        let is_stale = Expr::all([self.is_live(T), !self.is_kept(), differ_in(S, T, columns.iter().copied())]);
        let rows = self.match_by_key(results, is_upsert(S), JoinHint::Seek);
        let update = self.build_update(Some(rows), self.add_run_id(assign_staged(columns)), is_stale);
        statements.push(self.report_as(Operation::Update, update));
        Ok(statements)
    }
}

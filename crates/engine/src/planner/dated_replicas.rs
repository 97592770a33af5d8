//! Retains the old versions of a replica that is joined with `at` across edits of the package file.
//!
//! Invariant: those versions, which the source no longer has, stay for as long as a warehouse table that has joined
//! them exists and has not been recreated. A replica that the file no longer reads is suspended, not dropped.

use std::collections::BTreeMap;

use nightload_core::model::{DateTimeValue, TableName};
use nightload_core::{Error, Result};

use super::{Plan, Planner};
use crate::plan::{Model, TableMetadata, Target};
use crate::sqlgen::{PlannedStatement, StatementBuilder};

impl Planner<'_> {
    /// Sets `joined_by` in the metadata of dated replicas, and fills `suspended_replicas`.
    pub(super) fn retain_dated_replicas(&self, plan: &mut Plan) -> Result<()> {
        for index in 0..plan.tables.len() {
            if plan.tables[index].metadata.is_dated {
                plan.tables[index].metadata.joined_by = Some(self.list_all_readers(plan, index)?);
            }
        }
        for (name, stored) in self.table_metadata {
            if !stored.is_dated || !self.tables.contains(name) {
                continue;
            }
            let joined_by = self.list_stored_readers(plan, stored);
            let is_needed = joined_by.as_ref().is_none_or(|readers| !readers.is_empty());
            if is_needed && plan.model.targets.iter().all(|target| target.name != *name) {
                let suspended_at = stored.suspended_at.or(self.checkpoint.complete_until);
                let suspended = TableMetadata {
                    joined_by,
                    suspended_at,
                    capture_fingerprint: None,
                    cursor: None,
                    ..stored.clone()
                };
                plan.suspended_replicas.insert(name.clone(), suspended);
            }
        }
        Ok(())
    }

    /// The tables that need the old versions of the replica at `replica_index`, sorted.
    fn list_all_readers(&self, plan: &Plan, replica_index: usize) -> Result<Vec<TableName>> {
        let replica = &plan.model.targets[replica_index];
        let mut readers = list_planned_readers(&plan.model, replica_index);
        let stored = self.table_metadata.get(&replica.name).filter(|stored| stored.is_dated);
        let list_readers =
            |stored| self.list_stored_readers(plan, stored).unwrap_or_else(|| self.list_edited_tables(plan));
        for reader in stored.map(list_readers).unwrap_or_default() {
            if readers.contains(&reader) {
                continue;
            }
            if replica.existing.is_none() {
                return Err(Error::setup(
                    format!(
                        "the masks or types of {} have changed, so {reader} could not join it as it was again",
                        replica.source
                    ),
                    format!(
                        "undo the change, or give up that past: drop {reader} if it has left the package file, or else \
                         run `nightload reload --replace {reader}`"
                    ),
                ));
            }
            readers.push(reader);
        }
        readers.sort();
        Ok(readers)
    }

    /// The loaded tables that have left the package file or were edited. Format 1 did not store the readers of a
    /// replica, so any of these may have been one.
    fn list_edited_tables(&self, plan: &Plan) -> Vec<TableName> {
        let is_edited = |(name, stored): &(&TableName, &TableMetadata)| {
            let mut planned = plan.model.targets.iter().zip(&plan.tables).filter(|(target, _)| target.name == **name);
            let has_changed =
                planned.all(|(_, table)| !table.is_replaced && table.metadata.logic_hash != stored.logic_hash);
            has_changed && !stored.is_replica(name) && self.tables.contains(name)
        };
        self.table_metadata.iter().filter(is_edited).map(|(name, _)| name.clone()).collect()
    }

    /// The tables in `stored.joined_by` that exist and keep their rows; `None` if its readers are not known.
    fn list_stored_readers(&self, plan: &Plan, stored: &TableMetadata) -> Option<Vec<TableName>> {
        let keeps_rows = |name: &&TableName| {
            let mut planned = plan.model.targets.iter().zip(&plan.tables);
            self.tables.contains(name) && !planned.any(|(target, table)| table.is_replaced && target.name == **name)
        };
        Some(stored.joined_by.as_ref()?.iter().filter(keeps_rows).cloned().collect())
    }
}

/// The targets that join the replica at `replica_index` with `at`.
fn list_planned_readers(model: &Model, replica_index: usize) -> Vec<TableName> {
    let is_reader = |target: &&Target| {
        let Some(query) = target.get_query() else { return false };
        query.list_dated_joins().any(|join| query.get_scan(join.right).replica == replica_index)
    };
    model.targets.iter().filter(is_reader).map(|target| target.name.clone()).collect()
}

/// Statements to follow the reconciliation, dated `clock`, of suspended replicas that the builder's target reads again.
/// They fail with a gap if a row's join depends on when exactly a change was made during the suspension.
pub fn require_unambiguous_joins(
    builder: StatementBuilder<'_>,
    table_metadata: &BTreeMap<TableName, TableMetadata>,
    clock: DateTimeValue,
) -> Result<Vec<PlannedStatement>> {
    let Some(query) = builder.target.get_query() else { return Ok(Vec::new()) };
    let mut statements = Vec::new();
    for join in query.list_dated_joins() {
        let replica = &builder.model.targets[query.get_scan(join.right).replica];
        let suspended_at = table_metadata.get(&replica.name).and_then(|stored| stored.suspended_at);
        if let Some(suspended_at) = suspended_at.filter(|_| replica.get_captured_table_index().is_some()) {
            statements.extend(builder.require_no_join_between(query, join, suspended_at, clock)?);
        }
    }
    Ok(statements)
}

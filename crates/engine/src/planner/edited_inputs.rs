//! Finds the source columns that are added together with an edit that reads them.
//!
//! Invariant: an edit takes effect with the run that finds it. So the pending versions of a loaded table are not
//! evaluated with the initial value of such a column, which could filter out a row that the table had all along.

use super::Plan;
use crate::config::Package;
use crate::plan::ColumnReference;
use crate::plan::select::list_upstream;
use crate::state::TableMetadataMap;

impl Plan {
    /// The columns on which the rows and the existing columns of the derived target at `index` depend.
    pub fn list_loaded_inputs(&self, index: usize) -> Vec<&ColumnReference> {
        let Some(query) = self.model.targets[index].get_query() else { return Vec::new() };
        let new_fields = &self.tables[index].migration.backfill;
        let old_values = query.get_values().iter().enumerate().filter(|(field, _)| !new_fields.contains(field));
        let expressions = old_values.map(|(_, value)| value).chain(query.list_predicates());
        expressions.flat_map(|expression| &expression.reads).chain(query.list_join_columns()).collect()
    }
}

/// Has each such column backfilled in its replica, which gives the pending versions its current value.
pub(super) fn backfill_edited_inputs(plan: &mut Plan, package: &Package, stored: &TableMetadataMap) {
    let mut new_inputs = Vec::new();
    for (index, target) in plan.model.targets.iter().enumerate() {
        let table = &plan.tables[index];
        let is_edited = stored.get(&target.name).is_some_and(|loaded| loaded.logic_hash != table.metadata.logic_hash);
        let keeps_rows = target.replica.is_none() && target.existing.is_some() && !table.is_replaced;
        if is_edited && keeps_rows && target.needs_commit_results() {
            new_inputs.extend(list_new_inputs(plan, package, stored, index));
        }
    }
    for (replica_index, field_index) in new_inputs {
        let migration = &mut plan.tables[replica_index].migration;
        if !migration.backfill.contains(&field_index) {
            migration.backfill.push(field_index);
            migration.needs_reconcile = true;
        }
    }
}

/// The indexes of each replica and field that the target at `index` depends on, and that is new in the source.
fn list_new_inputs(plan: &Plan, package: &Package, stored: &TableMetadataMap, index: usize) -> Vec<(usize, usize)> {
    let targets = &plan.model.targets;
    let references = plan.list_loaded_inputs(index);
    let query_text = package.tables[targets[index].config_index].get_ref().query.as_deref().unwrap_or_default();
    let query_text = query_text.to_lowercase();
    let is_read = |replica_index: usize, name: &str| match targets[index].get_query() {
        Some(query) => {
            references.iter().any(|read| query.get_replica(read) == replica_index && read.column.name == name)
        }
        // `SELECT *` gains a column without an edit.
        None => query_text.contains(&name.to_lowercase()),
    };
    let mut new_inputs = Vec::new();
    for replica_index in list_upstream(targets, index, false) {
        let replica = &targets[replica_index];
        let is_loaded_replica =
            replica.replica.is_some() && replica.get_input().is_some() && replica.existing.is_some();
        let Some(loaded) = stored.get(&replica.name).filter(|_| is_loaded_replica) else { continue };
        for (field_index, field) in replica.fields.iter().enumerate() {
            let column = &field.source_column;
            let is_new = column.id > loaded.max_column_id && !replica.normalized_fields.contains_key(&field_index);
            if is_new && is_read(replica_index, &column.name) {
                new_inputs.push((replica_index, field_index));
            }
        }
    }
    new_inputs
}

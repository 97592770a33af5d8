//! Indexes the replicas that only drive joins, beside the indexes of their readers. A build reads them by address, and
//! most of an index is written by one core.
//!
//! Invariant: a work table has all of its deferred indexes or none, and has all before it is published.

use std::sync::OnceLock;

use nightload_core::Result;
use nightload_core::connector::Warehouse;
use nightload_core::sql::Statement;
use nightload_core::threads::resume_if_panicked;

use super::work_table::SnapshotTable;
use crate::config::Package;
use crate::plan::Target;
use crate::planner::Plan;
use crate::sqlgen::StatementBuilder;
use crate::state::{WarehouseSession, execute_in_transaction};

/// Whether `table` becomes a replica that derived tables only scan.
fn is_driving_replica(builder: StatementBuilder<'_>, table: &SnapshotTable) -> bool {
    let is_driven = |reader: &Target| {
        let read_count = reader.list_replicas().filter(|replica| *replica == table.target_index).count();
        let drives = reader.get_query().is_some_and(|query| query.get_key_replica() == table.target_index);
        read_count == usize::from(drives)
    };
    // The catalog shows such a key's index, so that a later attempt finds it.
    let has_plain_key = builder.target.replica.is_some() && builder.has_integer_key();
    table.becomes_target && has_plain_key && builder.model.targets.iter().all(is_driven)
}

/// Sets `defers_indexes` in each of `tables` that is copied in several chunks.
pub fn choose_deferred_indexes(warehouse: &mut dyn Warehouse, plan: &Plan, tables: &mut [SnapshotTable]) -> Result<()> {
    for table in tables.iter_mut().filter(|table| table.pending_chunks.len() > 1) {
        let builder = StatementBuilder::new(warehouse.dialect(), &plan.model, table.target_index, 0);
        table.defers_indexes =
            is_driving_replica(builder, table) && warehouse.split_by_address(table.get_name(), 1)?.is_some();
    }
    Ok(())
}

/// The statements for the indexes that this attempt, or an earlier one that has sealed `tables`, has deferred.
pub fn list_deferred_indexes(
    warehouse: &mut dyn Warehouse,
    plan: &Plan,
    tables: &[SnapshotTable],
    salt: &str,
) -> Result<Vec<Statement>> {
    let dialect = warehouse.dialect();
    let get_builder = |table: &SnapshotTable| StatementBuilder::new(dialect, &plan.model, table.target_index, 0);
    let replicas: Vec<_> = tables.iter().filter(|table| is_driving_replica(get_builder(table), table)).collect();
    if replicas.is_empty() {
        return Ok(Vec::new());
    }
    let definitions =
        warehouse.describe_tables(&Vec::from_iter(replicas.iter().map(|table| table.get_name().clone())))?;
    let mut statements = Vec::new();
    for (table, definition) in replicas.into_iter().zip(definitions) {
        if let Some(definition) = definition.filter(|definition| definition.indexes.is_empty()) {
            let indexes = get_builder(table).create_indexes(&definition, salt, true);
            statements.extend(indexes.into_iter().map(|planned| planned.statement));
        }
    }
    Ok(statements)
}

/// Runs `build`, and `indexes` on another connection once `build` has called its argument, or has succeeded.
pub fn index_beside<T>(
    package: &Package,
    plan: &Plan,
    indexes: &[Statement],
    build: impl FnOnce(&(dyn Fn() + Sync)) -> Result<T>,
) -> Result<T> {
    if indexes.is_empty() {
        return build(&|| ());
    }
    let run_indexes = || execute_in_transaction(&mut *WarehouseSession::connect(package)?, indexes);
    std::thread::scope(|scope| {
        let indexer = OnceLock::new();
        let value = build(&|| _ = indexer.get_or_init(|| scope.spawn(run_indexes)))?;
        let index_result = indexer.into_inner().map_or_else(run_indexes, |thread| resume_if_panicked(thread.join()));
        index_result.map(|_| value).map_err(|error| plan.add_target_context(error))
    })
}

//! Fills the work tables of loaded targets with only the rows that differ, in place of their chunks.
//!
//! Invariant: such a work table commits with a header that no later attempt resumes. Until then its chunks are pending,
//! so an attempt that follows an interrupted comparison copies them, and can itself be resumed.

use nightload_core::Result;
use nightload_core::connector::{Snapshot, Transaction, TransactionMode, acquire_read_locks};
use nightload_core::model::TableName;
use nightload_core::sql::Statement;

use super::links::is_link_table;
use super::local_source::plan_local_copies;
use super::seal::SnapshotScope;
use super::work_table::SnapshotTable;
use crate::pipeline::comparison::{TableComparison, can_compare_rows};
use crate::pipeline::context::LoadContext;
use crate::sources::Sources;
use crate::sqlgen::{PartialCopy, StatementBuilder};
use crate::state::{SnapshotHeader, StateStore};

/// Opens the source's snapshot with `open_snapshot`, and compares each of `tables` that allows it.
pub fn open_snapshot_and_compare(
    context: &mut LoadContext<'_, '_>,
    scope: SnapshotScope<'_>,
    tables: &mut [SnapshotTable],
    open_snapshot: impl FnOnce(&mut Sources) -> Result<Snapshot>,
) -> Result<Snapshot> {
    let plan = scope.plan;
    let table_indexes = select_tables(context, scope, tables)?;
    if table_indexes.is_empty() {
        return open_snapshot(&mut context.session.source);
    }
    let session = &mut context.session.warehouse_session;
    let fencing_token = &context.run_log.fencing_token;
    let mut transaction = Transaction::begin(&mut *session.warehouse, TransactionMode::Write)?;
    let targets = table_indexes.iter().map(|index| &plan.model.targets[tables[*index].target_index].name);
    acquire_read_locks(transaction.get_warehouse()?, targets)?;
    let mut snapshot = open_snapshot(&mut context.session.source)?;
    log::info!("comparing {} tables with the source", table_indexes.len());
    for index in table_indexes {
        let table = &mut tables[index];
        let builder = StatementBuilder::new(session.store.dialect, &plan.model, table.target_index, 0);
        let Some(comparison) = TableComparison::plan(transaction.get_warehouse()?, builder, session.package)? else {
            continue;
        };
        let copy = PartialCopy { rows: table.get_name().clone(), keys: builder.target.get_shadow_table() };
        // One chunk is enough to find out whether another loader has taken over.
        if let Some((chunk_number, _)) = std::mem::take(&mut table.pending_chunks).first() {
            transaction.execute_fenced(session.store.build_chunk_completion(
                &copy.rows,
                *chunk_number,
                fencing_token,
            ))?;
        }
        let mut statements = Vec::from(session.store.build_work_table_removal(&copy.keys));
        statements.push(builder.create_unmatched_keys(&copy));
        for name in [&copy.rows, &copy.keys] {
            statements.extend(build_unresumable_header(&session.store, name, fencing_token)?);
        }
        transaction.execute_statements(&statements)?;
        let source = &mut *snapshot.readers[0];
        table.compared_row_count =
            comparison.copy_differences(&table.reader, source, transaction.get_warehouse()?, &copy)?;
        table.partial_copy = Some(copy);
    }
    transaction.get_warehouse()?.set_lock_timeout(None)?;
    transaction.commit()?;
    Ok(snapshot)
}

/// The indexes of those of `tables` that are to be compared.
fn select_tables(
    context: &mut LoadContext<'_, '_>,
    scope: SnapshotScope<'_>,
    tables: &[SnapshotTable],
) -> Result<Vec<usize>> {
    let plan = scope.plan;
    let stored = &context.session.warehouse_session.table_metadata;
    let is_loaded = |index: usize| {
        let target = &plan.model.targets[index];
        target.existing.is_some() && stored.contains_key(&target.name)
    };
    // A snapshot with a new target may be sealed, and a seal is resumed as if each work table were complete.
    if !scope.list_targets().all(is_loaded) {
        return Ok(Vec::new());
    }
    // A link table is copied already, and cascades are resolved from all of its rows.
    let is_copied = |table: &SnapshotTable| table.is_resumed || is_link_table(&plan.model, table.target_index);
    let is_comparable = |table: &SnapshotTable| !is_copied(table) && can_compare_rows(plan, table.target_index);
    let mut indexes: Vec<_> = (0..tables.len()).filter(|index| is_comparable(&tables[*index])).collect();
    // A copy within one server sends no row over the network.
    if !indexes.is_empty()
        && let Some(local_copies) = plan_local_copies(context, plan, tables)?
    {
        indexes.retain(|index| local_copies.columns[*index].is_none());
    }
    Ok(indexes)
}

/// Lists `table` as a work table, so that the next snapshot drops it if this one is never published.
fn build_unresumable_header(store: &StateStore, table: &TableName, fencing_token: &str) -> Result<Vec<Statement>> {
    let header = SnapshotHeader { table: table.clone(), fingerprint: String::new(), base: None };
    let mut statements = vec![store.build_header_removal(table)];
    statements.extend(store.build_chunk_inserts(&header, &[], fencing_token)?);
    Ok(statements)
}

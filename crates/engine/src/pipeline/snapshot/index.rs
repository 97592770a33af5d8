//! Checks the keys of work tables and counts their rows, builds the indexes of those that become targets, and collects statistics.
//!
//! Invariant: no work table with a duplicate key is published.

use std::cmp::Reverse;

use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{Transaction, TransactionMode, Warehouse};
use nightload_core::model::Table;
use nightload_core::sql::{Dialect, JoinHint, Relation, Select, Statement};
use nightload_core::{Error, Result};

use super::work_table::{CopyContents, MANY_TABLES, SnapshotTable, list_writers};
use crate::apply::ChangeApplier;
use crate::pipeline::context::LoadContext;
use crate::pipeline::threads::run_in_parallel;
use crate::planner::Plan;
use crate::sqlgen::StatementBuilder;
use crate::state::execute_in_transaction;

/// `None` unless `table` is new and large, and its keys need no check before it is indexed.
pub fn build_early_index_script(
    dialect: &'static dyn Dialect,
    plan: &Plan,
    table: &SnapshotTable,
    salt: &str,
) -> Option<Vec<Statement>> {
    let builder = StatementBuilder::new(dialect, &plan.model, table.target_index, 0);
    let needs_key_check = || builder.require_unique_snapshot(&Relation::from(table.get_name())).is_some();
    if table.is_resumed || table.pending_chunks.len() < 2 || builder.target.is_keyless() || needs_key_check() {
        return None;
    }
    Some(build_index_script(builder, table, &Table::new(table.get_name().clone()), salt))
}

fn build_index_script(
    builder: StatementBuilder<'_>,
    table: &SnapshotTable,
    definition: &Table,
    salt: &str,
) -> Vec<Statement> {
    let mut script = if table.becomes_target { builder.add_deferred_columns(definition) } else { Vec::new() };
    if table.becomes_target && !table.defers_indexes {
        script.extend(builder.create_indexes(definition, salt, true).into_iter().map(|planned| planned.statement));
    }
    script.push(Statement::Analyze(definition.name.clone()));
    script
}

pub fn index_work_tables(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    tables: &mut [SnapshotTable],
    extra_writers: &mut [Box<dyn Warehouse>],
) -> Result<()> {
    let warehouse = &mut context.session.warehouse_session.warehouse;
    let tables: Vec<_> = tables.iter_mut().filter(|table| !table.is_indexed_early).collect();
    let names: Vec<_> = tables.iter().map(|table| table.get_name().clone()).collect();
    let definitions = warehouse.describe_tables(&names)?;
    let mut applier = ChangeApplier::new(Transaction::begin(&mut **warehouse, TransactionMode::Write)?, plan, 0);
    let mut scripts = Vec::new();
    let mut counts = Vec::new();
    for (table, definition) in tables.into_iter().zip(&definitions) {
        let Some(definition) = definition else {
            return Err(Error::transient(format!("the work table {} was dropped", table.get_name())));
        };
        let builder = applier.get_builder(table.target_index);
        applier.add_statements(builder.require_unique_snapshot(&Relation::from(&definition.name)));
        let script = build_index_script(builder, table, definition, &context.run_log.fencing_token);
        scripts.push((table.estimated_rows, script));
        if table.contents == CopyContents::NeedsReplay && builder.target.existing.is_none() {
            let rows = Select::scan_unaliased(&definition.name);
            counts.push((table, applier.add_statement(Statement::Count { rows, joins: JoinHint::Scan })));
        }
    }
    let results = applier.execute_pending()?;
    for (table, count) in counts {
        table.contents = CopyContents::Replayed { row_count: results.get_row_count(count) };
    }
    applier.commit()?;

    // The largest tables start first, and many small ones share a transaction.
    scripts.sort_by_key(|(estimated_rows, _)| Reverse(*estimated_rows));
    let mut transactions = vec![Vec::new(); scripts.len().min(MANY_TABLES)];
    for (index, (_, script)) in scripts.into_iter().enumerate() {
        transactions[index % MANY_TABLES].extend(script);
    }
    let result = run_in_parallel(list_writers(warehouse, extra_writers), transactions, |writer, statements| {
        check_cancellation()?;
        execute_in_transaction(&mut **writer, &statements).map(drop)
    });
    result.map_err(|error| plan.add_target_context(error))
}

//! Creates the work tables of a snapshot, or resumes those of an earlier attempt.
//!
//! Invariant: a work table is resumed only if its fingerprint matches, and the log since its start is still complete.

use std::collections::HashSet;

use nightload_core::model::{Column, Position, StableEncode, name};
use nightload_core::{ErrorKind, Result};

use super::work_table::{CopyContents, SnapshotTable};
use crate::apply::{CopyScreen, TableRouting};
use crate::pipeline::context::LoadContext;
use crate::pipeline::inspect::CaptureAssessment;
use crate::pipeline::row_reader::RowReader;
use crate::plan::Input;
use crate::planner::Plan;
use crate::sqlgen::StatementBuilder;
use crate::state::{PendingCopy, SnapshotHeader, WarehouseSession, execute_in_transaction};

/// Work tables are created in transactions of this many statements, since each holds locks until its commit.
const MAX_DDL_STATEMENTS: usize = 1000;

/// Returns a work table for each of `targets`, and drops every other one.
pub fn prepare_work_tables(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    targets: &[usize],
    start: Option<&Position>,
    assessment: &CaptureAssessment,
) -> Result<Vec<SnapshotTable>> {
    let warehouse_session = &mut context.session.warehouse_session;
    let store = warehouse_session.store.clone();
    let mut earlier_copies = store.read_pending_copies(&mut *warehouse_session.warehouse)?;
    let started_tables = store.list_started_work_tables(&mut *warehouse_session.warehouse)?;
    let mut tables = Vec::new();
    let mut statements = Vec::new();
    for &index in targets {
        let builder = StatementBuilder::new(store.dialect, &plan.model, index, 0);
        let Some(input) = builder.target.get_input() else { continue };
        let (mut table, mut columns) =
            define_work_table(&context.session.warehouse_session, plan, index, input, start, assessment);
        let session = &mut context.session;
        let has_quarantined_rows = session.warehouse_session.quarantine.contains_key(&builder.target.name);
        let (package, source) = (session.warehouse_session.package, session.source.connection());
        table.reader.screen =
            CopyScreen::open(package, builder, source, context.recovery.screening, has_quarantined_rows)?;
        if let Some(PendingCopy { header: Some(header), chunks }) = earlier_copies.remove(&table.get_name().name)
            && can_resume_copy(context, plan, &table, &header, &started_tables)?
        {
            log::info!("going on with the copy of {}: {} chunks are left", builder.target.source, chunks.len());
            tables.push(SnapshotTable { header, pending_chunks: chunks, is_resumed: true, ..table });
            continue;
        }
        let chunks = context.session.source.split_table(&input.table, &input.list_key_columns())?;
        table.pending_chunks = (0..).zip(chunks).collect();
        if table.becomes_target && table.pending_chunks.len() > 1 && builder.defers_metadata_columns() {
            columns = builder.target.list_field_columns();
        }
        let creation = builder.create_schema_and_table(table.get_name(), columns);
        let fencing_token = &context.run_log.fencing_token;
        statements.extend(store.build_work_table_removal(table.get_name()));
        statements.extend(creation.map(|planned| planned.statement));
        statements.extend(store.build_chunk_inserts(&table.header, &table.pending_chunks, fencing_token)?);
        if statements.len() >= MAX_DDL_STATEMENTS {
            execute_in_transaction(&mut *context.session.warehouse_session.warehouse, &statements)
                .map_err(|error| plan.add_target_context(error))?;
            statements.clear();
        }
        tables.push(table);
    }
    for header in earlier_copies.into_values().filter_map(|copy| copy.header) {
        statements.extend(store.build_work_table_removal(&header.table));
    }
    execute_in_transaction(&mut *context.session.warehouse_session.warehouse, &statements)
        .map_err(|error| plan.add_target_context(error))?;
    Ok(tables)
}

/// A new work table, which has no chunks yet, and its columns.
pub fn define_work_table(
    session: &WarehouseSession<'_>,
    plan: &Plan,
    target_index: usize,
    input: &Input,
    start: Option<&Position>,
    assessment: &CaptureAssessment,
) -> (SnapshotTable, Vec<Column>) {
    let builder = StatementBuilder::new(session.store.dialect, &plan.model, target_index, 0);
    let target = builder.target;
    let becomes_target = target.existing.is_none() && target.supports_direct_load();
    let columns = if becomes_target { target.list_columns() } else { builder.get_nullable_fields() };

    let table_index = target.get_captured_table_index();
    let capture_fingerprint = table_index.map(|index| &assessment.fingerprints[index]);
    let encoded = [columns.encode_stable(), input.columns.encode_stable(), capture_fingerprint.encode_stable()];
    let header = SnapshotHeader {
        table: target.get_work_table(),
        fingerprint: name::build_short_hash(&encoded.join(" ")),
        base: table_index.and(start).cloned(),
    };
    let table = SnapshotTable {
        target_index,
        header,
        reader: RowReader::new(input, builder.build_row_converter()),
        pending_chunks: Vec::new(),
        estimated_rows: input.table.estimated_rows,
        is_resumed: false,
        becomes_target,
        partial_copy: None,
        compared_row_count: 0,
        is_indexed_early: false,
        defers_indexes: false,
        contents: CopyContents::NeedsReplay,
    };
    (table, columns)
}

/// Whether the copy that `earlier` describes can be completed as `table`. `started_tables` have a copied chunk.
fn can_resume_copy(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    table: &SnapshotTable,
    earlier: &SnapshotHeader,
    started_tables: &HashSet<String>,
) -> Result<bool> {
    let target = &plan.model.targets[table.target_index];
    let is_compatible = earlier.fingerprint == table.header.fingerprint
        && context.session.warehouse_session.tables.contains(table.get_name())
        && target.get_input().is_some_and(Input::enforces_key)
        && !context.recovery.rewritten_tables.contains(&target.source)
        && !context.recovery.gaps.tables.contains(&target.source);
    let Some(base) = earlier.base.as_ref().filter(|_| is_compatible) else { return Ok(false) };

    let captured_tables = TableRouting::new(&plan.model, &[table.target_index]).captured_tables;
    let change_log = context.session.source.require_change_log()?;
    let mut result = change_log.check_health(&captured_tables, base).map(drop);
    if result.is_ok() && started_tables.contains(&table.get_name().name) {
        result = change_log.require_not_restored(base);
    }
    match result {
        Ok(()) => Ok(true),
        Err(gap) if gap.kind == ErrorKind::Gap => {
            log::info!("the copy of {} starts over: {}", target.source, gap.cause);
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

//! Replays the log over work tables whose chunks were read at different times.
//!
//! Invariant: the replay starts before the first chunk was read and is idempotent, so it leaves every row as of the
//! snapshot's end. A row that is read from the source again may be newer than that, so the end then moves past it.

use nightload_core::connector::{Connection, Snapshot, Source, Transaction, TransactionMode, count_rows};
use nightload_core::model::{Position, Row, TableName, Value, Watermark};
use nightload_core::sql::{Expr, Select, TableKind};
use nightload_core::{Error, ErrorKind, Result};

use super::links::build_start_updates;
use super::work_table::{CopyContents, SnapshotTable};
use crate::apply::{ChangeApplier, LinkState, PendingCascades, ResolvedCascades, Screen, create_filters};
use crate::compaction::{BatchEncoder, ChangeBatch, ChangeCompactor, CompactionOptions};
use crate::pipeline::context::LoadContext;
use crate::pipeline::stream::batches::encode_buffers;
use crate::pipeline::stream::collector::{LogRange, read_log};
use crate::plan::Input;
use crate::planner::Plan;
use crate::sqlgen::UnchangedValues;
use crate::state::Session;

const MAX_KEYS_PER_QUERY: usize = 200;
/// Only rows that change their key while a value of theirs is missing from the log take a further round.
const MAX_ROUND_COUNT: usize = 50;

/// Brings each work table that has a key and needs a replay to one position, and returns that.
/// `start` precedes the rows that `snapshot` has copied.
pub fn replay_to_end(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    tables: &mut [SnapshotTable],
    start: Option<&Position>,
    mut snapshot: Snapshot,
) -> Result<Watermark> {
    let is_exact = snapshot.exact.is_some();
    let (source_tables, captured_tables) = (plan.model.list_source_tables(), &plan.model.captured_tables);
    if let Some(base) = context.session.source.align_snapshot(&mut snapshot, start, &source_tables, captured_tables)? {
        let new_copies = tables.iter_mut().filter(|table| !table.is_resumed && table.header.base.is_some());
        new_copies.for_each(|table| table.header.base = Some(base.clone()));
    }
    let mut previous_end = None;
    let mut reread_tables = Vec::new();
    for _ in 0..MAX_ROUND_COUNT {
        let end = read_snapshot_end(&mut *context.session.source, plan, &snapshot)?;
        let mut reader = RowSource { connection: &mut *snapshot.readers[0], is_exact, reread_tables: Vec::new() };
        replay_changes(context, plan, tables, previous_end.as_ref(), &end, &mut reader)?;
        reread_tables = reader.reread_tables;
        if is_exact || reread_tables.is_empty() {
            return Ok(end);
        }
        previous_end = Some(end.position);
        snapshot.exact = None;
        context.session.source.align_snapshot(&mut snapshot, None, &source_tables, captured_tables)?;
    }
    let cause = format!("keys of {} changed without a pause while it was being copied", reread_tables[0]);
    Err(Error::transient(cause).remedy("run again when the source has stopped changing those keys"))
}

/// The position that the warehouse reflects once the snapshot is published. No copied row is newer.
fn read_snapshot_end(source: &mut dyn Source, plan: &Plan, snapshot: &Snapshot) -> Result<Watermark> {
    let captured_tables = &plan.model.captured_tables;
    match &snapshot.exact {
        Some(watermark) => Ok(watermark.clone()),
        None if captured_tables.is_empty() => {
            Ok(Watermark { time: source.get_current_time()?, position: Position::new("", &())? })
        }
        None => source.require_change_log()?.get_end_position(captured_tables, true),
    }
}

/// Reads the rows again that the log has only in part.
struct RowSource<'a> {
    connection: &'a mut dyn Connection,
    /// It reads as of the snapshot's end.
    is_exact: bool,
    reread_tables: Vec<TableName>,
}

/// Replays the log from `previous_end`, or else from the start of each table's copy, to `end`.
fn replay_changes(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    copied_tables: &[SnapshotTable],
    previous_end: Option<&Position>,
    end: &Watermark,
    reader: &mut RowSource<'_>,
) -> Result<()> {
    let get_target = |table: &SnapshotTable| &plan.model.targets[table.target_index];
    let is_replayed =
        |table: &&SnapshotTable| table.contents == CopyContents::NeedsReplay && !get_target(table).is_keyless();
    let replayed_tables: Vec<_> = copied_tables.iter().filter(is_replayed).collect();
    let mut starts: Vec<_> = replayed_tables.iter().filter_map(|table| get_start(table, previous_end)).collect();
    starts.sort_by_key(|start| &start.label);
    starts.dedup();
    for start in starts {
        let started_tables = copied_tables.iter().filter(|table| get_start(table, previous_end) == Some(start));
        let group: Vec<_> = started_tables.clone().filter(is_replayed).collect();
        let package = context.session.warehouse_session.package;
        let range = LogRange {
            is_one_batch: true,
            is_applied: false,
            ..LogRange::new(start, &end.position, end.time, package)
        };
        let state = LinkState::from_copy(&plan.model, &Vec::from_iter(started_tables.map(|table| table.target_index)));
        let replayed = resolve_cascades(&mut context.session, plan, state, &range).and_then(|cascades| {
            replay_range(context, plan, &group, &LogRange { cascades: cascades.as_ref(), ..range }, reader)
        });
        replayed.map_err(|mut error| {
            // Naming the tables makes the next attempt restart their copies.
            if error.kind == ErrorKind::Gap && error.lost_tables.is_empty() {
                error.lost_tables = replayed_tables.iter().map(|table| get_target(table).source.clone()).collect();
            }
            error
        })?;
    }
    Ok(())
}

/// `None` if `table` has no log.
fn get_start<'a>(table: &'a SnapshotTable, previous_end: Option<&'a Position>) -> Option<&'a Position> {
    table.header.base.as_ref().map(|base| previous_end.unwrap_or(base))
}

/// What foreign keys have done in `range` to the rows of `state`.
fn resolve_cascades(
    session: &mut Session<'_>,
    plan: &Plan,
    state: LinkState,
    range: &LogRange<'_>,
) -> Result<Option<ResolvedCascades>> {
    let pending = PendingCascades::read(&mut *session.source, &plan.model, state, &range.to_probe_range())?;
    pending.map(|pending| pending.resolve(&mut *session.warehouse_session.warehouse)).transpose()
}

/// Replays `range` over `tables` in one transaction.
fn replay_range(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    tables: &[&SnapshotTable],
    range: &LogRange<'_>,
    reader: &mut RowSource<'_>,
) -> Result<()> {
    let model = &plan.model;
    let Session { warehouse_session, source } = &mut context.session;
    let targets: Vec<_> = tables.iter().map(|table| table.target_index).collect();
    let mut screen = Screen::open(warehouse_session.package, context.recovery.screening)?;
    let take_bad_rows = |table: &&SnapshotTable| {
        (table.target_index, table.reader.screen.as_ref().map(|screen| screen.take_rows()).unwrap_or_default())
    };
    let bad_rows = tables.iter().map(take_bad_rows).collect();
    let mut filters = create_filters(
        screen.as_mut(),
        warehouse_session.store.dialect,
        &mut **source,
        model,
        bad_rows,
        &range.to_probe_range(),
    )?;

    let mut applier =
        ChangeApplier::new(Transaction::begin(&mut *warehouse_session.warehouse, TransactionMode::Write)?, plan, 0);
    let create_encoder = |index: &usize| BatchEncoder {
        fills_deletes: false,
        separates_inserts: false,
        keeps_source_keys: true,
        ..applier.get_builder(*index).build_batch_encoder()
    };
    let encoders: Vec<_> = targets.iter().map(create_encoder).collect();
    let create_compactor = |index: usize| {
        let options = model.build_compaction_options(&model.targets[index])?;
        Some(ChangeCompactor::new(CompactionOptions { keeps_versions: false, ignores_deletes: false, ..options }))
    };
    read_log(&mut **source, model, &targets, create_compactor, range, &mut filters, &mut |buffers, _| {
        for (target_index, batch) in encode_buffers(buffers, &encoders)? {
            if let Some(table) = tables.iter().find(|table| table.target_index == target_index) {
                replay_batch(&mut applier, table, &batch, reader)?;
            }
        }
        Ok(())
    })?;
    // A copy has no earlier versions, so no replaced version is recorded.
    for (table, filter) in tables.iter().zip(filters) {
        let bad_rows = filter.map(|filter| filter.into_rejects().1).unwrap_or_default();
        match (&table.reader.screen, &mut screen) {
            (Some(copy_screen), _) => copy_screen.add_rows(bad_rows),
            (None, Some(screen)) => screen.add_rejects(table.target_index, Vec::new(), bad_rows),
            (None, None) => {}
        }
    }
    if range.cascades.is_some() {
        applier.add_statements(build_start_updates(
            &warehouse_session.store,
            model,
            tables,
            range.to,
            screen.is_some(),
        )?);
    }
    if let Some(screen) = &mut screen {
        screen.require_replaced(model, applier.get_warehouse()?)?;
    }
    applier.commit()
}

fn replay_batch(
    applier: &mut ChangeApplier<'_>,
    table: &SnapshotTable,
    batch: &ChangeBatch,
    reader: &mut RowSource<'_>,
) -> Result<()> {
    let builder = applier.get_builder(table.target_index);
    applier.add_statements(builder.load_incoming_rows(batch));
    let is_copied = !reader.is_exact && has_copied_values(applier, table, batch)?;
    let unchanged_values = if is_copied { UnchangedValues::WorkTable } else { UnchangedValues::Source };
    applier.add_statements(builder.replay_batch(table.get_name(), batch, unchanged_values));
    if let Some(copy) = &table.partial_copy {
        applier.add_statements(builder.record_replayed_keys(copy, batch));
    }
    applier.execute_pending()?;
    match builder.target.get_input() {
        Some(input) if !is_copied && !batch.partial_keys.is_empty() => {
            reader.reread_tables.push(builder.target.source.clone());
            reread_partial_rows(applier, table, input, batch, reader.connection)
        }
        _ => Ok(()),
    }
}

/// Whether `batch` has partial rows, and `table` has exactly one row with the unchanged values of each.
fn has_copied_values(applier: &mut ChangeApplier<'_>, table: &SnapshotTable, batch: &ChangeBatch) -> Result<bool> {
    if batch.partial_keys.is_empty() || batch.truncated_at.is_some() {
        return Ok(false);
    }
    let [joined_rows, unmatched_rows] = applier.get_builder(table.target_index).select_partial_rows(table.get_name());
    applier.execute_pending()?;
    let warehouse = applier.get_warehouse()?;
    Ok(count_rows(warehouse, unmatched_rows)? == 0
        && count_rows(warehouse, joined_rows)? == batch.partial_keys.len() as u64)
}

fn reread_partial_rows(
    applier: &mut ChangeApplier<'_>,
    table: &SnapshotTable,
    input: &Input,
    batch: &ChangeBatch,
    reader: &mut dyn Connection,
) -> Result<()> {
    if input.list_key_columns().iter().any(|column| column.mask.is_some()) {
        let filtered_reader = table.reader.with_key_filter(input, &batch.partial_keys);
        let all_rows = Select::scan_unaliased(&input.table.name);
        let warehouse = applier.get_warehouse()?;
        return filtered_reader.copy_rows(reader, &all_rows, warehouse, table.get_name(), TableKind::Work, &mut drop);
    }
    let partial_keys: Vec<_> = batch.partial_keys.iter().collect();
    for keys in partial_keys.chunks(MAX_KEYS_PER_QUERY) {
        let query = select_rows_by_key(input, keys)?;
        let warehouse = applier.get_warehouse()?;
        table.reader.copy_rows(reader, &query, warehouse, table.get_name(), TableKind::Work, &mut drop)?;
    }
    Ok(())
}

fn select_rows_by_key(input: &Input, keys: &[Row<'_>]) -> Result<Select> {
    let key_columns = input.list_key_columns();
    let mut alternatives = Vec::new();
    for key in keys {
        let mut conditions = Vec::new();
        for (cell, column) in key.cells().zip(&key_columns) {
            let reference = Expr::unqualified_column(&column.name);
            conditions.push(match Value::decode(cell, column)? {
                Value::Null => reference.is_null(),
                value => reference.eq(Expr::literal(value, column)),
            });
        }
        alternatives.push(Expr::all(conditions));
    }
    Ok(Select::scan_unaliased(&input.table.name).add_filter(Expr::any(alternatives)))
}

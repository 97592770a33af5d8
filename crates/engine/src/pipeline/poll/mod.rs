//! `Action::Poll`: loads the tables with `timestamp` or `full` capture, which have no log.
//!
//! `cursor` says where a read starts, `watermark` how far the next cursor may advance, and `read` copies the rows.
//!
//! Invariant: the rows of all polled tables commit together with their next cursors.

mod cursor;
mod read;
mod watermark;

use nightload_core::Result;
use nightload_core::connector::acquire_read_locks;
use nightload_core::model::Watermark;

pub use self::cursor::{NextCursor, build_cursor_condition};
use self::read::PolledTable;
pub(super) use self::watermark::{read_cursor_limits, read_next_cursors};
use super::comparison::can_compare_rows;
use super::context::LoadContext;
use crate::apply::{CopyScreen, LoadTransaction, Screen};
use crate::planner::Plan;

/// The changes are dated at `log_end`, or else at the source's current time.
pub(super) fn poll_tables(
    context: &mut LoadContext<'_, '_>,
    plan: &mut Plan,
    log_end: Option<&Watermark>,
) -> Result<()> {
    let source = &mut context.session.source;
    let time = match log_end {
        Some(end) => end.time,
        None => source.get_current_time()?,
    };
    let targets = &plan.model.targets;
    let polled_targets: Vec<_> = (0..targets.len())
        .filter(|index| targets[*index].is_polled() && !plan.model.is_held(&targets[*index]))
        .collect();
    let cursor_limits = read_cursor_limits(source, plan, &polled_targets)?;
    let inputs: Vec<_> =
        polled_targets.iter().filter_map(|index| Some((*index, targets[*index].get_input()?))).collect();
    let source_tables: Vec<_> = inputs.iter().map(|(_, input)| &input.table).collect();

    let mut transaction = LoadTransaction::new(&mut context.session.warehouse_session, context.run_log, plan);
    transaction.open_run();
    transaction.applier.screen = Screen::open(transaction.package, context.recovery.screening)?;
    // The snapshot holds locks in the source, so the warehouse's transaction begins first.
    // Only these targets are read while the snapshot is open.
    let compared_inputs =
        inputs.iter().filter(|(index, input)| input.cursor.is_some() || can_compare_rows(plan, *index));
    acquire_read_locks(transaction.applier.get_warehouse()?, compared_inputs.map(|(index, _)| &targets[*index].name))?;
    let mut snapshot = source.open_snapshot(&source_tables, 1)?;
    let reader = &mut *snapshot.readers[0];
    let cursors = read_next_cursors(reader, plan, cursor_limits)?;
    for (target_index, input) in inputs {
        let applier = &mut transaction.applier;
        let has_quarantined_rows = applier.quarantine.had_rows(&targets[target_index]);
        let builder = applier.get_builder(target_index);
        let screen =
            CopyScreen::open(transaction.package, builder, reader, context.recovery.screening, has_quarantined_rows)?;
        // A refill replaces its target's quarantine, so it must read the rows in there too.
        let needs_all_rows = has_quarantined_rows || screen.is_some();
        applier.targets[target_index].copy_screen = screen;
        let conditions = match cursors.iter().find(|cursor| cursor.target_index == target_index && !needs_all_rows) {
            Some(cursor) => cursor.list_conditions(
                reader.get_table_dialect(&input.table.name),
                input,
                &plan.tables[target_index].metadata,
            )?,
            None => Vec::new(),
        };
        PolledTable { package: transaction.package, applier, reader, target_index, input }.stage_rows(conditions)?;
    }
    // Applying may wait for locks in the warehouse, which must not block the source.
    drop(snapshot);
    transaction.applier.get_warehouse()?.set_lock_timeout(None)?;
    transaction.apply_polled_rows(time)?;

    let mut metadata = transaction.table_metadata().clone();
    for cursor in &cursors {
        if let Some(table_metadata) = metadata.get_mut(&targets[cursor.target_index].name) {
            cursor.store_in(table_metadata);
        }
    }
    let is_metadata_changed = metadata != *transaction.table_metadata();
    transaction.commit(is_metadata_changed.then_some(metadata))?;
    for cursor in &cursors {
        cursor.store_in(&mut plan.tables[cursor.target_index].metadata);
    }
    Ok(())
}

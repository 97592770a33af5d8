//! `Action::Stream`: applies the log from the checkpoint to a fixed end.
//!
//! `collector` compacts changes into batches on one thread, while `batches` applies them on another. `pending` and
//! `former_columns` apply the log within a transaction that also changes tables.
//!
//! Invariant: each commit ends at a boundary between source transactions, and stores that position.

mod batch_policy;
pub(super) mod batches;
pub mod collector;
mod former_columns;
pub(super) mod pending;
pub mod seed;

use nightload_core::Result;
use nightload_core::model::Watermark;

use self::batches::{LogEvent, apply_log};
use self::collector::LogRange;
pub(super) use self::former_columns::load_former_columns_and_plan;
use super::action::PassState;
use super::context::LoadContext;
use super::scheduler::PassOutcome;
use crate::apply::{LoadTransaction, Screen, SideConnection};
use crate::planner::Plan;

/// With `is_last_action`, nothing else belongs to the run, so the commit of an idle position can close it.
pub(super) fn stream_changes(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    end: &Watermark,
    pass: &PassState,
    is_last_action: bool,
) -> Result<PassOutcome> {
    let warehouse_session = &mut context.session.warehouse_session;
    let progress = &mut context.log_progress;
    let Some(start) = progress.uncommitted_position.take().or_else(|| warehouse_session.checkpoint.position.clone())
    else {
        return Ok(PassOutcome::NoChanges);
    };
    let targets = &plan.model.targets;
    let logged_targets: Vec<_> =
        (0..targets.len()).filter(|index| targets[*index].get_captured_table_index().is_some()).collect();
    let until = context.options.until;
    let end_time = until.map_or(end.time, |until| until.min(end.time));
    let range = LogRange {
        until,
        complete_until: Some(end_time),
        is_acknowledged: true,
        ..LogRange::new(&start, &end.position, warehouse_session.checkpoint.clock, warehouse_session.package)
    };

    let mut transaction = LoadTransaction::new(warehouse_session, context.run_log, plan);
    transaction.applier.screen = Screen::open(transaction.package, context.recovery.screening)?;
    transaction.applier.side_connection = Some(SideConnection::new(transaction.package));
    let mut outcome = PassOutcome::NoChanges;
    apply_log(&mut *context.session.source, &mut transaction, &logged_targets, &range, &mut |transaction, event| {
        let LogEvent::Boundary { boundary, has_rows } = event else {
            transaction.open_run();
            outcome = PassOutcome::Changes;
            return Ok(());
        };
        // Later commits are dated after the clock, so a clock that has advanced is committed like rows.
        let is_idle = !has_rows && boundary.clock == transaction.checkpoint().clock;
        if is_idle && pass.is_following && !progress.is_idle_commit_due() {
            progress.uncommitted_position = Some(boundary.position);
            return Ok(());
        }
        if let Some(first_change_at) = boundary.first_change_at {
            transaction.record_lag(end.time.seconds_since(first_change_at));
        }
        transaction.advance_complete_until(if boundary.is_end { end_time } else { boundary.clock });
        transaction.advance_position(boundary.position, boundary.clock);
        if is_last_action && boundary.is_end && outcome == PassOutcome::NoChanges {
            transaction.close_empty_run();
        }
        transaction.commit_and_chain()?;
        progress.reset_to_checkpoint();
        Ok(())
    })?;
    Ok(outcome)
}

//! `Action::Snapshot`: the first load, `reload`, and targets that are new or changed.
//!
//! | Phase     | Job                                                                    |
//! |-----------|------------------------------------------------------------------------|
//! | `prepare` | Creates a work table for each copied target, or resumes an earlier one |
//! | `compare` | Copies only the rows that differ, for targets that are loaded already  |
//! | `copy`    | Fills the work tables in parallel, one transaction for each chunk      |
//! | `replay`  | Brings chunks that were read at different times to one log position    |
//! | `index`   | Checks keys and builds indexes                                         |
//! | `build`   | Fills the shadow tables of new targets, one transaction for each range |
//! | `publish` | Renames or reconciles every table in one transaction                   |
//!
//! For a table with no key, `keyless` takes the place of `replay`. After `index` the copy is sealed, and a later
//! attempt goes on with `build`. `fill_method` decides which targets are built, and `deferred_indexes` which indexes
//! are built beside them.
//!
//! Invariant: only `publish` changes a target, inferred members aside. It also applies the log up to the snapshot's
//! position to the targets that are not copied, so the warehouse goes from one consistent state to the next.

mod build;
mod compare;
mod copy;
mod deferred_indexes;
mod fill_method;
mod index;
mod keyless;
mod links;
mod local_source;
pub(super) mod past_versions;
mod prepare;
mod publish;
mod ranges;
mod replay;
mod seal;
mod work_table;

use nightload_core::connector::{Source, Warehouse};
use nightload_core::model::Position;
use nightload_core::sql::Statement;
use nightload_core::{Error, ErrorKind, Result};

use self::build::build_shadow_tables;
use self::compare::open_snapshot_and_compare;
use self::copy::{choose_parallelism, copy_chunks};
use self::deferred_indexes::{choose_deferred_indexes, index_beside, list_deferred_indexes};
use self::fill_method::choose_fill_methods;
use self::index::index_work_tables;
use self::keyless::settle_keyless_tables;
use self::links::{prepare_linked_tables, require_no_keyless_cascades};
use self::publish::{Publication, publish_snapshot};
use self::replay::replay_to_end;
use self::seal::{Seal, SnapshotScope, discard_seal, resume_sealed_copy};
use self::work_table::{SnapshotTable, SourceCopy};
use super::action::TargetState;
use super::context::LoadContext;
use super::inspect::CaptureAssessment;
use super::poll::{read_cursor_limits, read_next_cursors};
use super::threads::{JobOffer, run_with_spare_thread};
use crate::apply::{Screening, TableRouting};
use crate::config::OnGap;
use crate::planner::Plan;
use crate::sources::Sources;
use crate::state::{WarehouseSession, execute_in_transaction};

/// When the rows of a snapshot were read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SnapshotAge {
    New,
    /// By an earlier snapshot, so its polled tables may be out of date.
    Resumed,
}

/// Copies or recomputes each target whose entry in `states` needs a snapshot.
pub fn run_snapshot(
    context: &mut LoadContext<'_, '_>,
    plan: &mut Plan,
    states: &[TargetState],
    assessment: &CaptureAssessment,
    on_gap: OnGap,
) -> Result<SnapshotAge> {
    let scope = SnapshotScope { plan, states, assessment };
    let (copy, age) = match resume_sealed_copy(context, scope)? {
        Some(copy) => (copy, SnapshotAge::Resumed),
        None => (copy_tables(context, scope)?, SnapshotAge::New),
    };
    let has_quarantine = context.session.warehouse_session.package.has_quarantine();
    let expects_quarantine = has_quarantine && context.recovery.screening != Screening::Off
        || copy.tables.iter().any(|table| table.reader.screen.is_some());
    let methods = choose_fill_methods(&context.session.warehouse_session, plan, states, &copy, expects_quarantine);
    let seal = Seal::new(&context.session.warehouse_session, scope, &copy, &methods)?;
    for cursor in &copy.cursors {
        cursor.store_in(&mut plan.tables[cursor.target_index].metadata);
    }

    // The user corrects a bad row in the source, so the next attempt must not go on from the sealed rows.
    let data_errors = [ErrorKind::InvalidData, ErrorKind::Setup, ErrorKind::Gap, ErrorKind::IrregularKey];
    let session = &mut context.session.warehouse_session;
    let indexes = list_deferred_indexes(&mut *session.warehouse, plan, &copy.tables, &context.run_log.fencing_token)?;
    let package = session.package;
    let build =
        |on_indexing: &(dyn Fn() + Sync)| build_shadow_tables(context, plan, &copy, &methods, &seal, on_indexing);
    let built_tables = match index_beside(package, plan, &indexes, build) {
        Err(error) if data_errors.contains(&error.kind) => return Err(discard_seal_after(context, error)),
        result => result?,
    };
    let publication =
        Publication { plan, states, methods: &methods, copy: &copy, built_tables: &built_tables, seal: &seal, on_gap };
    match publish_snapshot(context, &publication, assessment.build_table_metadata(plan)) {
        // A hook may fail on a row with an error of any kind.
        Err(error) if data_errors.contains(&error.kind) || error.kind == ErrorKind::Failed => {
            Err(discard_seal_after(context, error))
        }
        result => result.map(|()| age),
    }
}

/// Returns `error`. If the seal cannot be discarded, the next attempt fails in the same way and tries again.
fn discard_seal_after(context: &mut LoadContext<'_, '_>, error: Error) -> Error {
    if let Err(discard_error) = discard_seal(&mut context.session.warehouse_session) {
        log::debug!("the seal of the failed snapshot was not discarded: {}", discard_error.cause);
    }
    error
}

/// The phases up to `index`. One more connection indexes large tables while others are still being copied.
fn copy_tables(context: &mut LoadContext<'_, '_>, scope: SnapshotScope<'_>) -> Result<SourceCopy> {
    let package = context.session.warehouse_session.package;
    let run_script = |script: Vec<Statement>| {
        let result = execute_in_transaction(&mut *WarehouseSession::connect(package)?, &script);
        result.map(drop).map_err(|error| scope.plan.add_target_context(error))
    };
    run_with_spare_thread(run_script, |offer_script| copy_and_index_tables(context, scope, offer_script))
}

fn copy_and_index_tables(
    context: &mut LoadContext<'_, '_>,
    scope: SnapshotScope<'_>,
    offer_script: &JobOffer<'_, Vec<Statement>>,
) -> Result<SourceCopy> {
    let SnapshotScope { plan, assessment, .. } = scope;
    let is_copied = |index: &usize| plan.model.targets[*index].get_input().is_some();
    let copied_targets: Vec<_> = scope.list_targets().filter(is_copied).collect();
    let mut start = read_start_position(&mut *context.session.source, plan, &copied_targets)?;
    let mut tables = prepare_linked_tables(context, plan, &copied_targets, start.as_mut(), assessment)?;
    let cursor_limits = read_cursor_limits(&mut context.session.source, plan, &copied_targets)?;

    let warehouse_session = &mut context.session.warehouse_session;
    choose_deferred_indexes(&mut *warehouse_session.warehouse, plan, &mut tables)?;
    let parallelism = choose_parallelism(&tables, warehouse_session.warehouse.get_max_writers());
    let open_snapshot = |source: &mut Sources| source.open_snapshot(&plan.model.list_source_tables(), parallelism);
    let mut snapshot = open_snapshot_and_compare(context, scope, &mut tables, open_snapshot)?;
    let mut extra_writers = Vec::<Box<dyn Warehouse>>::new();
    for _ in 1..parallelism {
        extra_writers.push(WarehouseSession::connect(context.session.warehouse_session.package)?);
    }
    let offer_script = |script| parallelism > 1 && offer_script(script);
    copy_chunks(context, plan, &mut tables, &mut snapshot, &mut extra_writers, &offer_script)
        .map_err(|error| plan.add_target_context(error))?;
    let cursors = read_next_cursors(&mut *snapshot.readers[0], plan, cursor_limits)?;

    let end = replay_to_end(context, plan, &mut tables, start.as_ref(), snapshot)?;
    settle_keyless_tables(&mut context.session, plan, &tables, &end.position)?;
    require_no_keyless_cascades(&mut context.session, plan, &tables)?;
    require_unchanged_source(context, plan, &tables, assessment)?;

    index_work_tables(context, plan, &mut tables, &mut extra_writers)?;
    Ok(SourceCopy { tables, start, end, cursors, is_caught_up: false })
}

/// A log position that precedes every row to be copied; `None` if none of `targets` has a log.
fn read_start_position(source: &mut dyn Source, plan: &Plan, targets: &[usize]) -> Result<Option<Position>> {
    let captured_tables = TableRouting::new(&plan.model, targets).captured_tables;
    if captured_tables.is_empty() {
        return Ok(None);
    }
    source.require_change_log()?.get_start_position(&captured_tables).map(Some)
}

fn require_unchanged_source(
    context: &mut LoadContext<'_, '_>,
    plan: &Plan,
    tables: &[SnapshotTable],
    assessment: &CaptureAssessment,
) -> Result<()> {
    if !context.session.is_plan_current(plan)? {
        return Err(Error::transient("a source table was altered while it was being copied"));
    }
    // Rows that were moved without being logged since a copy was resumed may be in none of its chunks.
    if tables.iter().any(|table| table.is_resumed)
        && context.session.assess_capture(plan, &context.recovery.gaps)?.fingerprints != assessment.fingerprints
    {
        return Err(Error::transient("a source table was rewritten while it was being copied"));
    }
    Ok(())
}

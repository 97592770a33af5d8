//! `Action::SetUpCapture` and `Action::AdoptTables`.
//!
//! Invariant: the source is changed only after every prerequisite has been checked.

use nightload_core::model::Diagnostic;
use nightload_core::{Error, ErrorKind, Result};

use super::context::LoadContext;
use super::inspect::CaptureAssessment;
use super::migrate::stage_migration;
use crate::apply::LoadTransaction;
use crate::plan::Target;
use crate::planner::Plan;
use crate::sources::select_captured_tables;
use crate::state::Session;

/// Turns capture on for exactly the plan's captured tables.
pub fn set_up_capture(session: &mut Session<'_>, plan: &Plan, assessment: &CaptureAssessment) -> Result<()> {
    Diagnostic::require_no_blockers(session.check_prerequisites(plan)?)?;
    if assessment.needs_setup {
        log::info!("turning capture on");
    }
    let mut positions = session.warehouse_session.get_source_positions()?;
    for source_name in session.source.list_available_names() {
        let captured_tables = select_captured_tables(&source_name, &plan.model.captured_tables);
        let is_abandoned = captured_tables.is_empty() && positions.sources.remove(&source_name).is_some();
        session.source.call_source(&source_name, |source| {
            let admin = source.require_capture_admin()?;
            if is_abandoned {
                // Capture that is no longer read would fill the source's disk.
                admin.tear_down_capture()?.iter().for_each(|removed| log::info!("removed {removed}"));
            }
            admin.set_up_capture(&captured_tables).map_err(add_owner_remedy)
        })?;
    }
    let warehouse_session = &mut session.warehouse_session;
    warehouse_session.checkpoint.position = positions.to_stored(warehouse_session.package.has_several_sources())?;
    Ok(())
}

/// Takes over tables that another tool has loaded up to `position_text`, and copies no rows.
pub fn adopt_tables(context: &mut LoadContext<'_, '_>, plan: &Plan, position_text: &str) -> Result<()> {
    let is_adoptable = |target: &Target| {
        target.existing.is_some() && target.get_captured_table_index().is_some() && target.history_source.is_none()
    };
    if let Some(target) = plan.model.targets.iter().find(|target| !is_adoptable(target)) {
        return Err(Error::setup(
            format!("`start_at` can only take over logged copies that exist, and {} is not one", target.name),
            "add that table after the first run, or remove `start_at` to have all tables reconciled",
        ));
    }
    let change_log = context.session.source.require_change_log()?;
    let position = change_log.parse_position(&plan.model.captured_tables, position_text)?;
    change_log.check_health(&plan.model.captured_tables, &position)?;
    let assessment = context.session.assess_capture(plan, &context.recovery.gaps)?;

    let mut transaction = LoadTransaction::new(&mut context.session.warehouse_session, context.run_log, plan);
    let clock = transaction.checkpoint().clock;
    transaction.advance_position(position, clock);
    let migration = stage_migration(&mut transaction, plan)?;
    migration.commit(transaction, assessment.build_table_metadata(plan))
}

/// Only an owner can set capture up, so a failure to do so names the command for one.
pub fn add_owner_remedy(error: Error) -> Error {
    match error.kind {
        ErrorKind::Setup | ErrorKind::Failed if error.remedy.is_none() || error.is_permission_denied => Error::setup(
            format!("cannot turn capture on: {}", error.cause),
            "have the tables' owner run `nightload setup`, or the script from `nightload setup --print`",
        ),
        _ => error,
    }
}

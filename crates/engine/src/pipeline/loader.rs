//! Runs one pass of the load state machine: plan, inspect, then each action that `select_action` returns.
//!
//! Invariant: a plan is discarded after every action that changes the warehouse's tables, and after an error.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use nightload_core::connector::CaptureHealth;
use nightload_core::{Error, Result};

use super::action::{Action, PassState, ProgressGuard, SourceState, TargetState, select_action};
use super::context::LoadContext;
use super::gap::GapScope;
use super::inspect::{Inspection, PlanAge, inspect_source, inspect_targets};
use super::migrate::migrate_schema;
use super::online_indexes::build_indexes_online;
use super::outages::{OutageMonitor, describe_outages};
use super::poll::poll_tables;
use super::run_steps::{execute_after_steps, execute_before_steps};
use super::scheduler::PassOutcome;
use super::setup::{adopt_tables, set_up_capture};
use super::snapshot::{SnapshotAge, run_snapshot};
use super::stream::{load_former_columns_and_plan, stream_changes};
use crate::apply::Screening;
use crate::config::{OnGap, Package};
use crate::planner::Plan;
use crate::state::{ControlDatabase, Run, has_changed_matches};

/// While streaming, the minimum time between updates of the control database.
const CONTROL_UPDATE_INTERVAL: Duration = Duration::from_secs(1);

/// The state that follows the actions of one plan.
enum Transition {
    Plan,
    End(PassEnd),
}

pub enum PassEnd {
    Completed(PassOutcome),
    /// `Action::Reconnect`.
    Reconnect,
}

pub struct Loader<'p, 'd> {
    context: LoadContext<'p, 'd>,
    /// The plan with which the previous pass ended.
    cached_plan: Option<Plan>,
    control: ControlDatabase,
    control_updated_at: Option<Instant>,
    logged_warnings: HashSet<String>,
    /// The run is closed, and has not been passed to `on_run_finished`.
    has_unreported_run: bool,
}

impl<'p, 'd> Loader<'p, 'd> {
    pub fn new(context: LoadContext<'p, 'd>) -> Self {
        Self {
            context,
            cached_plan: None,
            control: ControlDatabase::default(),
            control_updated_at: None,
            logged_warnings: HashSet::new(),
            has_unreported_run: false,
        }
    }

    pub fn get_run_age(&self) -> Duration {
        self.context.run_log.get_run_duration()
    }

    /// Closes the open run, if there is one, and passes it to `on_run_finished`.
    pub fn close_run(&mut self, on_run_finished: &mut dyn FnMut(&Run) -> Result<()>) -> Result<()> {
        if self.context.run_log.is_running() {
            self.store_run_end()?;
        } else if !std::mem::take(&mut self.has_unreported_run) {
            return Ok(());
        }
        self.update_control_database();
        on_run_finished(&self.context.run_log.run)
    }

    fn store_run_end(&mut self) -> Result<()> {
        let outage = self.describe_outages();
        if outage.is_none() {
            execute_after_steps(&mut self.context)?;
        }
        let warehouse_session = &mut self.context.session.warehouse_session;
        self.context.run_log.close_run(
            &mut *warehouse_session.warehouse,
            &warehouse_session.store,
            &warehouse_session.checkpoint,
            outage.as_ref(),
        )
    }

    /// Whether the wildcards of `package` match other tables than when the session expanded them.
    pub fn has_changed_matches(&mut self, package: &Package) -> Result<bool> {
        has_changed_matches(package, &mut self.context.session.source)
    }

    /// Has the next session connect to the suspended sources that have answered. Returns whether there are any.
    pub fn resume_recovered_sources(&mut self, monitor: Option<&OutageMonitor>) -> bool {
        let names = monitor.map(OutageMonitor::take_recovered_names).unwrap_or_default();
        self.context.recovery.outages.retain(|name, _| !names.contains(name));
        !names.is_empty()
    }

    /// After a pass, the error for the sources that it went without.
    pub fn describe_outages(&self) -> Option<Error> {
        describe_outages(&self.context.session.source.list_outages(), self.cached_plan.as_ref().map(|plan| &plan.model))
    }

    pub fn run_pass(&mut self, mut pass: PassState) -> Result<PassEnd> {
        execute_before_steps(&mut self.context)?;
        // A poll reads current rows, so it cannot stop at an earlier time.
        pass.is_poll_due &= self.context.options.until.is_none();
        let is_reload = self.context.options.reload.is_some();
        let on_gap = if is_reload { OnGap::Reload } else { self.context.session.warehouse_session.package.on_gap };
        let mut guard = ProgressGuard::default();
        let pass_end = loop {
            let (mut plan, plan_age) = match self.cached_plan.take() {
                Some(plan) => (plan, PlanAge::Cached),
                None => match load_former_columns_and_plan(&mut self.context)? {
                    Some(plan) => (plan, PlanAge::New),
                    None => break PassEnd::Completed(PassOutcome::Changes),
                },
            };
            // A run lists every target, also those without changes.
            self.context.run_log.run.add_counts(&plan.model, &vec![Default::default(); plan.tables.len()]);
            let inspection = inspect_source(&mut self.context, &plan, plan_age, &pass)?;
            if inspection.observations.source == SourceState::Inspected
                && !inspection.observations.needs_capture_setup()
            {
                self.log_new_warnings(&plan, &inspection.assessment.health);
            }
            if let Transition::End(pass_end) = self.run_actions(&mut plan, inspection, &mut pass, &mut guard, on_gap)? {
                self.cached_plan = Some(plan);
                break pass_end;
            }
        };
        self.context.recovery.screening = Screening::Off;
        Ok(pass_end)
    }

    /// Runs actions until one of them ends the pass or invalidates `plan`.
    fn run_actions(
        &mut self,
        plan: &mut Plan,
        mut inspection: Inspection,
        pass: &mut PassState,
        guard: &mut ProgressGuard,
        on_gap: OnGap,
    ) -> Result<Transition> {
        let mut outcome = PassOutcome::NoChanges;
        loop {
            let context = &mut self.context;
            let Inspection { observations, assessment } = &inspection;
            let action = select_action(observations, pass, context.options)?;
            guard.record_action(&action, &context.session.warehouse_session.table_metadata)?;
            match action {
                Action::Reconnect => return Ok(Transition::End(PassEnd::Reconnect)),
                Action::Replan => return Ok(Transition::Plan),
                Action::SetUpCapture => {
                    set_up_capture(&mut context.session, plan, assessment)?;
                    context.session.warehouse_session.store_source_edits(&context.run_log.fencing_token)?;
                    inspection = inspect_targets(context, plan, None)?;
                    context.log_progress.reset_to_checkpoint();
                    pass.is_capture_set_up = true;
                }
                Action::AdoptTables { position } => {
                    set_up_capture(&mut context.session, plan, assessment)?;
                    build_indexes_online(&mut context.session.warehouse_session, plan)?;
                    adopt_tables(context, plan, &position)?;
                    self.complete_setup(pass);
                    return Ok(Transition::Plan);
                }
                Action::Snapshot => {
                    build_indexes_online(&mut context.session.warehouse_session, plan)?;
                    if run_snapshot(context, plan, &observations.targets, assessment, on_gap)? == SnapshotAge::New {
                        pass.is_poll_due &= observations.targets.contains(&TargetState::Polling);
                    }
                    self.complete_setup(pass);
                    return Ok(Transition::Plan);
                }
                Action::MigrateSchema => {
                    migrate_schema(context, plan, assessment)?;
                    if pass.is_capture_set_up {
                        self.complete_setup(pass);
                    }
                    return Ok(Transition::Plan);
                }
                Action::Stream { end } => {
                    let was_running = context.run_log.is_running();
                    let is_last_action = is_run_complete_after_stream(context, &observations.targets, pass);
                    outcome = stream_changes(context, plan, &end, pass, is_last_action)?;
                    self.has_unreported_run = was_running && !context.run_log.is_running();
                    pass.has_streamed = true;
                    self.acknowledge_checkpoint()?;
                }
                Action::Poll => {
                    poll_tables(context, plan, observations.end.as_ref())?;
                    pass.is_poll_due = false;
                }
                Action::Wait => {
                    context.log_progress.previous_end = observations.end.as_ref().map(|end| end.position.clone());
                    return Ok(Transition::End(PassEnd::Completed(outcome)));
                }
            }
        }
    }

    /// Clears the requests for snapshots, which the last commit has met.
    fn complete_setup(&mut self, pass: &mut PassState) {
        pass.is_capture_set_up = false;
        self.context.options.reload = None;
        self.context.recovery.gaps = GapScope::default();
        self.context.recovery.rewritten_tables.clear();
        self.context.recovery.reused_key_tables.clear();
        self.context.recovery.reloads_polled_joins = false;
        self.update_control_database();
    }

    /// Lets the source free its log up to the checkpoint, if the last read has been committed.
    fn acknowledge_checkpoint(&mut self) -> Result<()> {
        let session = &mut self.context.session;
        if self.context.log_progress.uncommitted_position.is_none()
            && let Some(position) = &session.warehouse_session.checkpoint.position
        {
            session.source.require_change_log()?.acknowledge_position(position)?;
            if self.control_updated_at.is_none_or(|time| time.elapsed() > CONTROL_UPDATE_INTERVAL) {
                self.update_control_database();
            }
        }
        Ok(())
    }

    fn update_control_database(&mut self) {
        let warehouse_session = &mut self.context.session.warehouse_session;
        self.control.synchronize_state(
            warehouse_session.package,
            &mut *warehouse_session.warehouse,
            &warehouse_session.store,
            &warehouse_session.checkpoint,
        );
        self.control_updated_at = Some(Instant::now());
    }

    fn log_new_warnings(&mut self, plan: &Plan, health: &CaptureHealth) {
        for warning in plan.collect_warnings() {
            if self.logged_warnings.insert(warning.clone()) {
                log::warn!("{warning}");
            }
        }
        // The numbers in these change with each pass, so the text before the first digit identifies a warning.
        for warning in health.warnings.iter().chain(&health.stopped) {
            let prefix = warning.chars().take_while(|character| !character.is_ascii_digit()).collect();
            if self.logged_warnings.insert(prefix) {
                log::warn!("{warning}");
            }
        }
    }
}

/// Whether no further pass, poll or step belongs to the run, and no source can have been left out of it.
fn is_run_complete_after_stream(context: &LoadContext<'_, '_>, targets: &[TargetState], pass: &PassState) -> bool {
    let package = context.session.warehouse_session.package;
    !pass.is_following
        && !targets.contains(&TargetState::Polling)
        && package.run.after.is_empty()
        && !package.has_several_sources()
}

//! The outer loop of a load: connects, schedules passes, retries after errors, and ends the run in the run log.
//!
//! Invariant: each retry reconnects and resumes from the warehouse's checkpoint. Only `RecoveryState` carries over.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::model::Diagnostic;
use nightload_core::{Error, ErrorKind, Result};

use super::context::{LoadContext, LogProgress};
use super::loader::{Loader, PassEnd};
use super::options::{RunOptions, Schedule};
use super::outages::OutageMonitor;
use super::retry::{ConnectionState, RecoveryState, RetryPolicy, RetrySettings, select_retry_policy};
use super::run_steps::check_run_steps;
use super::scheduler::Scheduler;
use crate::apply::Screening;
use crate::config::{OnGap, Package};
use crate::state::{ControlDatabase, Run, RunLog, Session, WarehouseSession};

/// How long `Schedule::Once` retries. Other schedules then record the error in the run log, and keep retrying.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);
/// While following, a run is closed once it is this old.
const MAX_RUN_DURATION: Duration = Duration::from_secs(60);

/// Loads until the schedule ends or is cancelled. `on_run_finished` is called for each run that succeeds.
pub fn load<'p>(
    package: &'p Package,
    options: RunOptions,
    on_run_finished: &'p mut dyn FnMut(&Run) -> Result<()>,
) -> Result<()> {
    let is_reload = options.reload.is_some();
    let mut driver = Driver {
        package,
        options,
        retry_settings: RetrySettings {
            on_gap: if is_reload { OnGap::Reload } else { package.on_gap },
            has_quarantine: package.has_quarantine(),
        },
        run_log: RunLog::new(&package.name, if is_reload { "reload" } else { "run" }),
        recovery: RecoveryState::default(),
        connection: ConnectionState::FirstConnect,
        failing_since: None,
        has_completed_pass: false,
        has_reached_all_sources: false,
        keeps_connection_state: false,
        probe_delay: MIN_RETRY_DELAY,
        on_run_finished,
    };
    driver.run_with_retries().or_else(|error| driver.finish_after_error(error))
}

/// Why a connection has ended without an error.
enum ConnectionEnd {
    /// The schedule has ended, or was cancelled.
    Finished,
    /// `Action::Reconnect`.
    Outdated,
}

struct Driver<'p> {
    package: &'p Package,
    options: RunOptions,
    retry_settings: RetrySettings,
    run_log: RunLog,
    recovery: RecoveryState,
    connection: ConnectionState,
    /// The time of the first error since the last completed pass.
    failing_since: Option<Instant>,
    /// A pass has completed on the latest connection.
    has_completed_pass: bool,
    /// Some connection has had no suspended source.
    has_reached_all_sources: bool,
    /// The last connection ended only to suspend a source, so the next one is no sign of a restart.
    keeps_connection_state: bool,
    /// How long the next connection waits before it tries its suspended sources.
    probe_delay: Duration,
    on_run_finished: &'p mut dyn FnMut(&Run) -> Result<()>,
}

impl Driver<'_> {
    fn run_with_retries(&mut self) -> Result<()> {
        let is_single_run = self.options.schedule == Schedule::Once;
        let backoff = ExponentialBuilder::new()
            .with_min_delay(MIN_RETRY_DELAY)
            .with_max_delay(MAX_RETRY_DELAY)
            .without_max_times()
            .with_total_delay(is_single_run.then_some(RETRY_TIMEOUT));
        let mut delays = backoff.build();
        let mut is_outage_recorded = false;
        loop {
            let package = self.package.clone_unexpanded();
            let result = self.connect(&package).and_then(|session| self.run_passes(&package, session));
            let error = match result {
                Ok(ConnectionEnd::Finished) => return Ok(()),
                Ok(ConnectionEnd::Outdated) => continue,
                Err(error) => error,
            };
            if self.has_completed_pass {
                delays = backoff.build();
                is_outage_recorded = false;
            }
            match select_retry_policy(&error, &self.recovery, self.connection, self.retry_settings) {
                RetryPolicy::NormalizeKeys => {
                    log::info!("{}", error.cause);
                    self.recovery.irregular_tables.extend(error.lost_tables);
                }
                RetryPolicy::CheckKeys => {
                    log::info!("{}; reading the table to check its key", error.cause);
                    self.recovery.reused_key_tables.extend(error.lost_tables);
                }
                RetryPolicy::SnapshotTables => {
                    log::warn!("{}; reading in full instead", error.cause);
                    self.recovery.gaps.add_tables(&error.lost_tables);
                }
                RetryPolicy::ReconcileTables => {
                    log::info!("{}", error.cause);
                    self.recovery.rewritten_tables.extend(error.lost_tables);
                }
                RetryPolicy::ScreenRows => {
                    log::info!("{}; looking for the rows at fault", error.cause);
                    let starts_locally =
                        self.retry_settings.has_quarantine && self.recovery.screening == Screening::Off;
                    self.enable_screening(if starts_locally { Screening::Local } else { Screening::AllRows });
                }
                RetryPolicy::SuspendSource => {
                    self.keeps_connection_state = error.kind != ErrorKind::Transient;
                    self.recovery.suspend_source(&error);
                }
                RetryPolicy::Backoff => {
                    let Some(delay) = delays.next() else { return Err(error) };
                    log::warn!("{}; trying again in {delay:.1?}", error.cause);
                    let outage_duration = self.failing_since.get_or_insert_with(Instant::now).elapsed();
                    if !is_single_run && outage_duration > RETRY_TIMEOUT && !is_outage_recorded {
                        is_outage_recorded = self.record_run_end(Some(&error));
                    }
                    sleep_unless_cancelled(delay)?;
                    self.recovery.outages.clear();
                }
                RetryPolicy::Stop => return Err(error),
            }
        }
    }

    fn enable_screening(&mut self, screening: Screening) {
        self.recovery.screening = screening;
        self.recovery.reloads_polled_joins = self.options.until.is_none() && screening != Screening::Local;
    }

    /// Opens both databases and claims the package.
    fn connect<'s>(&mut self, package: &'s Package) -> Result<Session<'s>> {
        self.has_completed_pass = false;
        if !std::mem::take(&mut self.keeps_connection_state) && self.connection == ConnectionState::Connected {
            self.connection = ConnectionState::Reconnect;
        }
        let mut warehouse_session = WarehouseSession::open(package)?;
        if let Some(error) = check_run_steps(package, warehouse_session.store.dialect).into_iter().next() {
            return Err(error);
        }
        // Once a package has run, its failures belong in its run log. Before that, an error must leave nothing behind.
        let has_run = warehouse_session.checkpoint.last_run > 0;
        if has_run {
            self.run_log.claim_package(&mut warehouse_session)?;
        }
        let is_following = self.options.schedule == Schedule::Follow;
        let mut session = Session::open_sources(warehouse_session, is_following, &self.recovery.outages)?;
        self.recovery.outages = session.source.list_outages();
        self.has_reached_all_sources |= self.recovery.outages.is_empty();
        if !has_run {
            let plan = session.build_plan(None)?;
            Diagnostic::require_no_blockers(session.check_prerequisites(&plan)?)?;
            self.run_log.claim_package(&mut session.warehouse_session)?;
        }
        self.connection = ConnectionState::Connected;
        if session.warehouse_session.checkpoint.has_bad_row && self.recovery.screening == Screening::Off {
            self.enable_screening(Screening::Changes);
        }
        Ok(session)
    }

    /// `package` is the one that `session` has expanded.
    fn run_passes(&mut self, package: &Package, session: Session<'_>) -> Result<ConnectionEnd> {
        let schedule = self.options.schedule;
        let monitor = (schedule != Schedule::Once).then(|| OutageMonitor::start(&session, self.probe_delay));
        let mut scheduler = Scheduler::new(schedule);
        let mut loader = Loader::new(LoadContext {
            session,
            run_log: &mut self.run_log,
            options: &mut self.options,
            recovery: &mut self.recovery,
            log_progress: LogProgress::default(),
        });
        loop {
            let started_at = Instant::now();
            let mut pass = scheduler.start_pass();
            let is_first_pass = !self.has_completed_pass;
            pass.is_session_outdated = !is_first_pass
                && (loader.resume_recovered_sources(monitor.as_ref())
                    || pass.is_poll_due && loader.has_changed_matches(package)?);
            let PassEnd::Completed(outcome) = loader.run_pass(pass)? else { return Ok(ConnectionEnd::Outdated) };
            match loader.describe_outages().filter(|_| is_first_pass) {
                Some(outage) if schedule == Schedule::Once => {
                    // A source that has never answered is not waited for, like the only source of a package.
                    if !self.has_reached_all_sources {
                        self.connection = ConnectionState::FirstConnect;
                    }
                    return Err(outage);
                }
                Some(outage) => {
                    log::warn!("{outage}");
                    self.probe_delay = (self.probe_delay * 2).min(MAX_RETRY_DELAY);
                }
                None if is_first_pass => self.probe_delay = MIN_RETRY_DELAY,
                None => {}
            }
            self.has_completed_pass = true;
            if let Some(failing_since) = self.failing_since.take() {
                log::info!("loading again after {:.1?}", failing_since.elapsed());
            } else if is_first_pass && schedule != Schedule::Once {
                log::info!("loading goes on until Ctrl-C or SIGTERM");
            }
            if is_first_pass || schedule != Schedule::Follow || loader.get_run_age() > MAX_RUN_DURATION {
                loader.close_run(self.on_run_finished)?;
            }
            let Some(delay) = scheduler.compute_delay(outcome, started_at.elapsed()) else {
                return Ok(ConnectionEnd::Finished);
            };
            if sleep_unless_cancelled(delay).is_err() {
                return loader.close_run(self.on_run_finished).map(|()| ConnectionEnd::Finished);
            }
        }
    }

    /// Records how the run ended. Cancellation is the normal end of a repeating schedule, and is no error there.
    fn finish_after_error(&mut self, error: Error) -> Result<()> {
        if error.kind != ErrorKind::Interrupted || self.options.schedule == Schedule::Once {
            self.record_run_end(Some(&error));
            return Err(error);
        }
        if !self.run_log.is_running() {
            return Ok(());
        }
        // A run that is cancelled in its first pass, or during an outage, is incomplete.
        if !self.has_completed_pass || self.failing_since.is_some() {
            self.record_run_end(Some(&error));
        } else if self.record_run_end(None) {
            return (self.on_run_finished)(&self.run_log.run);
        }
        Ok(())
    }

    /// Closes the run in the run log, if the package is ours. Returns whether it did.
    fn record_run_end(&mut self, error: Option<&Error>) -> bool {
        let has_other_loader = error.is_some_and(|error| matches!(error.kind, ErrorKind::Busy | ErrorKind::Fenced));
        if self.run_log.fencing_token.is_empty() || has_other_loader {
            return false;
        }
        self.close_run_on_new_connection(error).unwrap_or_else(|close_error| {
            log::warn!("the run's end was not entered in the run log: {}", close_error.cause);
            false
        })
    }

    /// The loader's own connection may be unusable after an error.
    fn close_run_on_new_connection(&mut self, error: Option<&Error>) -> Result<bool> {
        let mut warehouse_session = WarehouseSession::open(self.package)?;
        // A run that was cancelled before its first commit is not stored.
        if error.is_none() && warehouse_session.checkpoint.last_run < self.run_log.run.run_id {
            return Ok(false);
        }
        self.run_log.reopen_run(&mut warehouse_session.checkpoint);
        self.run_log.close_run(
            &mut *warehouse_session.warehouse,
            &warehouse_session.store,
            &warehouse_session.checkpoint,
            error,
        )?;
        warehouse_session.read_state()?;
        ControlDatabase::default().synchronize_state(
            self.package,
            &mut *warehouse_session.warehouse,
            &warehouse_session.store,
            &warehouse_session.checkpoint,
        );
        Ok(true)
    }
}

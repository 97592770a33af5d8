//! A package's state and lag, found in bounded time whatever the backlog.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nightload_core::connector::CaptureHealth;
use nightload_core::model::{CaptureMethod, DateTimeValue};
use nightload_core::{Error, ErrorKind, Result};
use nightload_engine::commands::pending::Backlog;
use nightload_engine::config::Package;
use nightload_engine::pipeline::{Session, WarehouseSession};
use nightload_engine::plan::Model;
use nightload_engine::sources::Outages;
use nightload_engine::state::{CopyProgress, Run, RunOutcome};
use serde::Serialize;

use super::lag::{Lag, LagCalculator, LagProbe, OldestCommits, TableLag};
use super::lineage::{TableLineage, list_lineage};
use super::sources::{SourceStatus, list_source_statuses};
use super::timeout::{RESPONSE_TIMEOUT, build_timeout_error};

/// How long after the request the lag search ends, and an upper bound is reported instead.
const SEARCH_TIMEOUT: Duration = Duration::from_millis(1400);
/// The search gets at least this long, since connecting over a slow network can take all of `SEARCH_TIMEOUT`.
const MIN_SEARCH_TIME: Duration = Duration::from_millis(500);
/// How long to wait for locked tables, before the status is returned without a check of capture.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(4);
const PAGE_RUN_COUNT: u32 = 60;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Ok,
    #[default]
    NeverLoaded,
    CaptureStopped,
    Gap,
    /// The last run failed, or its loader was killed.
    Failed,
    /// One of several sources does not answer.
    SourceDown,
}

impl State {
    pub const ALL: [Self; 6] =
        [Self::Ok, Self::NeverLoaded, Self::CaptureStopped, Self::Gap, Self::Failed, Self::SourceDown];

    pub fn name(self) -> &'static str {
        ["ok", "never_loaded", "capture_stopped", "gap", "failed", "source_down"][self as usize]
    }
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Status {
    pub package: String,
    pub state: State,
    #[serde(flatten)]
    pub lag: Lag,
    /// The part of the lag that is the source's own capture job's, and the rest.
    pub capture_lag_seconds: Option<f64>,
    pub load_lag_seconds: Option<f64>,
    pub position: Option<String>,
    /// When a loader last stored the position, with rows or without.
    pub loaded_at: Option<jiff::Timestamp>,
    pub last_run: Option<Run>,
    pub tables: Vec<TableLag>,
    /// The package's rows in `nightload_rejects`.
    pub rejected_rows: u64,
    pub retention_left_seconds: Option<f64>,
    pub retention_left_bytes: Option<i64>,
    pub retained_bytes: Option<i64>,
    /// Why the state is not ok.
    pub problem: Option<String>,
    pub remedy: Option<String>,
    pub warnings: Vec<String>,
    /// Empty in a package with one source.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<SourceStatus>,
}

impl Status {
    pub fn is_healthy(&self, max_lag: Option<Duration>) -> bool {
        let is_within = |limit: Duration| self.lag.seconds.is_some_and(|lag| lag <= limit.as_secs_f64());
        self.state == State::Ok && max_lag.is_none_or(is_within)
    }

    fn with_gap(self, gap: Error) -> Self {
        Self { state: State::Gap, problem: Some(gap.cause), remedy: gap.remedy, ..self }
    }

    /// Takes the state of a suspended source, if there is one. A gap comes first.
    fn with_sources(self, sources: Vec<SourceStatus>) -> Self {
        let find_source = |state: State| sources.iter().find(|source| source.state == state).cloned();
        match find_source(State::Gap).or_else(|| find_source(State::SourceDown)) {
            Some(SourceStatus { state, problem, remedy, .. }) => Self { state, problem, remedy, sources, ..self },
            None => Self { sources, ..self },
        }
    }

    fn with_unloaded_table(self, table: Option<&str>) -> Self {
        let Some(table) = table.filter(|_| self.state == State::Ok) else { return self };
        Self {
            state: State::NeverLoaded,
            problem: Some(format!("{table} is in the package file, but has not been loaded")),
            remedy: Some("run `nightload run`, or restart a loader that is running".to_owned()),
            ..self
        }
    }

    fn with_lags(self, tables: Vec<TableLag>, health: &CaptureHealth) -> Self {
        let lag = Lag::max_of(tables.iter().map(|table| table.lag));
        let is_stopped = health.stopped.is_some() && matches!(self.state, State::Ok | State::Failed);
        let capture_remedy = health.stopped.as_ref().map(|_| "`nightload check` says how to start it again".to_owned());
        Self {
            state: if is_stopped { State::CaptureStopped } else { self.state },
            lag,
            capture_lag_seconds: health.capture_lag_seconds,
            load_lag_seconds: lag.seconds.map(|lag| (lag - health.capture_lag_seconds.unwrap_or(0.0)).max(0.0)),
            tables,
            retention_left_seconds: health.retention_left_seconds,
            retention_left_bytes: health.retention_left_bytes,
            retained_bytes: health.retained_bytes,
            problem: health.stopped.clone().or(self.problem),
            remedy: capture_remedy.or(self.remedy),
            warnings: health.warnings.clone(),
            ..self
        }
    }
}

/// What is measured beside the status.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    StatusOnly,
    /// The runs, the progress of a copy and the lineage.
    Page,
}

/// The runs, oldest first, and the progress of a copy.
type Activity = (Vec<Run>, Option<CopyProgress>);

pub struct Measurement {
    pub status: Result<Status>,
    /// For `Detail::Page`, if the warehouse has answered.
    pub activity: Option<Activity>,
    /// For `Detail::Page`, if the package was planned.
    pub lineage: Option<Vec<TableLineage>>,
    /// The lag search may continue briefly on it.
    pub search_thread: JoinHandle<()>,
}

/// What the search thread has found.
enum Finding {
    Activity(Activity),
    Lineage(Vec<TableLineage>),
    /// A result, and the deadline for a more precise one.
    Estimate(Box<Result<Status>>, Instant),
}

pub fn fetch_status(package: Arc<Package>) -> Result<Status> {
    measure_package(package, Detail::StatusOnly).status
}

/// Returns in bounded time, and uses one session.
pub fn measure_package(package: Arc<Package>, detail: Detail) -> Measurement {
    let requested_at = Instant::now();
    let (sender, receiver) = mpsc::channel();
    let search_thread = std::thread::spawn(move || {
        // Sending fails only after the deadline, when the result is no longer needed.
        let send = |finding| drop(sender.send(finding));
        if let Err(error) = query_package(&package, detail, requested_at, &send) {
            send(Finding::Estimate(Box::new(Err(error)), requested_at));
        }
    });
    let status = Err(build_timeout_error("the source or the warehouse"));
    let mut measurement = Measurement { status, activity: None, lineage: None, search_thread };
    let mut deadline = requested_at + RESPONSE_TIMEOUT;
    while let Ok(finding) = receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
        match finding {
            Finding::Activity(activity) => measurement.activity = Some(activity),
            Finding::Lineage(lineage) => measurement.lineage = Some(lineage),
            Finding::Estimate(status, next_deadline) => (measurement.status, deadline) = (*status, next_deadline),
        }
    }
    measurement
}

/// Reads the warehouse first, so that the page has its runs even if no source answers.
fn query_package(package: &Package, detail: Detail, requested_at: Instant, send: &dyn Fn(Finding)) -> Result<()> {
    let mut warehouse_session = WarehouseSession::open(package)?;
    let runs = warehouse_session.list_recent_runs(if detail == Detail::Page { PAGE_RUN_COUNT } else { 1 })?;
    let last_run = runs.last().cloned();
    if detail == Detail::Page {
        send(Finding::Activity((runs, warehouse_session.read_copy_progress()?)));
    }
    let mut session = Session::open_sources(warehouse_session, false, &Outages::new())?;
    // The caller has its answer by then. A search that waited longer would keep `serve` from starting the next one.
    session.source.set_lock_timeout(RESPONSE_TIMEOUT)?;
    session.warehouse_session.warehouse.set_lock_timeout(Some(RESPONSE_TIMEOUT))?;
    let report = |status, deadline| send(Finding::Estimate(Box::new(Ok(status)), deadline));
    let on_planned = |model: &Model| {
        if detail == Detail::Page {
            send(Finding::Lineage(list_lineage(model)));
        }
    };
    search_for_lag(session, last_run, requested_at, &report, &on_planned)
}

/// Reports an upper bound first, and then each more precise result.
fn search_for_lag(
    mut session: Session<'_>,
    last_run: Option<Run>,
    requested_at: Instant,
    report: &dyn Fn(Status, Instant),
    on_planned: &dyn Fn(&Model),
) -> Result<()> {
    let reject_counts = session.warehouse_session.count_rejects()?;
    let stored = Status { rejected_rows: reject_counts.values().sum(), ..build_stored_status(&mut session, last_run)? };
    let unchecked = "capture was not checked in time: another session may hold a lock on a table".to_owned();
    let first_status =
        Status { warnings: vec![unchecked], ..stored.clone() }.with_sources(list_source_statuses(&session)?);
    report(first_status, Instant::now() + CATALOG_TIMEOUT);

    let mut backlog = match session.suspend_failed_sources().and_then(|()| Backlog::from_session(session, false)) {
        Err(gap) if gap.kind == ErrorKind::Gap => {
            report(stored.with_gap(gap), requested_at);
            return Ok(());
        }
        opened => opened?,
    };
    on_planned(&backlog.plan.model);
    let (health, gap) = match backlog.check_health() {
        Err(gap) if gap.kind == ErrorKind::Gap => (CaptureHealth::default(), Some(gap)),
        health => (health?, None),
    };
    let end = if gap.is_none() { backlog.get_end_position(false)? } else { None };
    let captured_tables = backlog.list_captured_tables();
    let sources = list_source_statuses(&backlog.session)?;
    let now = backlog.session.source.get_current_time()?;
    let Session { warehouse_session, source } = &mut backlog.session;
    let deadline = (requested_at + SEARCH_TIMEOUT).max(Instant::now() + MIN_SEARCH_TIME);
    let calculator = LagCalculator {
        model: &backlog.plan.model,
        warehouse_session,
        captured_tables: &captured_tables,
        health: &health,
        reject_counts: &reject_counts,
        now,
    };
    // A loader may have moved on since the checkpoint was first read.
    let position = warehouse_session.checkpoint.get_position_label();
    let stored = Status { position, ..stored };
    let unloaded_table = find_unloaded_table(&backlog.plan.model, warehouse_session);
    let build_status = |oldest: &OldestCommits| {
        let status = stored.clone().with_lags(calculator.compute_table_lags(oldest), &health);
        let add_lag = |source: &SourceStatus| SourceStatus {
            lag: calculator.compute_source_lag(&source.name, oldest),
            ..source.clone()
        };
        status.with_unloaded_table(unloaded_table.as_deref()).with_sources(sources.iter().map(add_lag).collect())
    };
    let unknown = OldestCommits { commits: vec![None; captured_tables.len()], ..OldestCommits::default() };
    report(gap.into_iter().fold(build_status(&unknown), Status::with_gap), deadline);
    let Some((from, end)) = warehouse_session.checkpoint.position.as_ref().zip(end) else { return Ok(()) };

    let report_progress = |oldest: &OldestCommits| report(build_status(oldest), deadline);
    let mut probe = LagProbe { oldest: unknown.clone(), deadline, report: &report_progress, has_stopped: false.into() };
    match source.require_change_log()?.read_changes(&captured_tables, from, &end.position, &mut probe) {
        Ok(_) => report_progress(&OldestCommits { is_complete: !probe.has_stopped.get(), ..probe.oldest }),
        Err(interruption) if interruption.kind == ErrorKind::Interrupted => report_progress(&probe.oldest),
        Err(gap) if gap.kind == ErrorKind::Gap => report(build_status(&unknown).with_gap(gap), deadline),
        Err(error) => return Err(error),
    }
    Ok(())
}

fn find_unloaded_table(model: &Model, warehouse_session: &WarehouseSession<'_>) -> Option<String> {
    let mut declared_targets = model.targets.iter().filter(|target| target.replica.is_none());
    declared_targets
        .find(|target| !warehouse_session.table_metadata.contains_key(&target.name))
        .map(|target| target.get_label(model))
}

/// Builds the status from the checkpoint and the last run, without reading the log.
fn build_stored_status(
    Session { warehouse_session, source }: &mut Session<'_>,
    last_run: Option<Run>,
) -> Result<Status> {
    let checkpoint = warehouse_session.checkpoint.clone();
    let now = source.get_current_time()?;
    let bound = |capture: CaptureMethod| match capture {
        CaptureMethod::Cdc | CaptureMethod::Tracking => Lag::at_most(checkpoint.complete_until, now),
        CaptureMethod::Timestamp | CaptureMethod::Full => Lag::at_most(checkpoint.polled_at, now),
    };
    let failed_run = last_run.as_ref().filter(|run| run.status == RunOutcome::Failed || run.is_abandoned());
    let state = match (warehouse_session.is_loaded(), failed_run) {
        (false, _) => State::NeverLoaded,
        (true, Some(_)) => State::Failed,
        (true, None) => State::Ok,
    };
    Ok(Status {
        package: warehouse_session.package.name.clone(),
        state,
        problem: failed_run.and_then(|run| run.error.clone()),
        remedy: failed_run.and_then(|run| run.remedy.clone()),
        lag: Lag::max_of(warehouse_session.package.tables.iter().map(|table| bound(table.get_ref().capture))),
        position: checkpoint.get_position_label(),
        loaded_at: checkpoint.loaded_at.map(DateTimeValue::to_timestamp).transpose()?,
        last_run,
        ..Status::default()
    })
}

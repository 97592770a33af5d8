//! Finds each table's oldest commit that is not loaded, reading no more of the log than that takes.
//! All ages are differences of two readings of the source's clock.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Instant;

use nightload_core::connector::{CaptureHealth, CapturedTable, ChangeSink};
use nightload_core::model::{CaptureMethod, Change, DateTimeValue, Position};
use nightload_core::{Error, ErrorKind, Result};
use nightload_engine::pipeline::WarehouseSession;
use nightload_engine::plan::{Model, Target};
use serde::Serialize;

#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd, Serialize)]
pub struct Lag {
    /// `None` until the first load has ended.
    #[serde(rename = "lag_seconds")]
    pub seconds: Option<f64>,
    /// If not, the lag is an upper bound.
    #[serde(rename = "lag_exact")]
    pub is_exact: bool,
}

impl Lag {
    /// Nothing that was committed before `time` is missing.
    pub fn at_most(time: Option<DateTimeValue>, now: DateTimeValue) -> Self {
        Self { seconds: time.map(|time| now.seconds_since(time).max(0.0)), is_exact: false }
    }

    /// Between equal figures, an exact one decides: a bound is never above a commit that has been found.
    pub fn max_of(lags: impl IntoIterator<Item = Self>) -> Self {
        let worse = |a: Self, b: Self| match a.seconds.and(b.seconds) {
            None => Self::default(),
            Some(_) if a < b => b,
            Some(_) => a,
        };
        lags.into_iter().reduce(worse).unwrap_or_default()
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct TableLag {
    pub source: String,
    pub target: String,
    /// Its rows in `nightload_rejects`.
    pub rejected_rows: u64,
    #[serde(flatten)]
    pub lag: Lag,
}

/// The oldest unloaded commits that the search has found so far.
#[derive(Debug, Clone, Default)]
pub struct OldestCommits {
    /// One for each captured table.
    pub commits: Vec<Option<DateTimeValue>>,
    /// No table that is still without a commit has one before this.
    pub read_until: Option<DateTimeValue>,
    /// The log was read to its end.
    pub is_complete: bool,
}

/// Ends a read as `Interrupted` once it has found all that it can in time.
pub struct LagProbe<'a> {
    pub oldest: OldestCommits,
    pub deadline: Instant,
    /// Called for each commit that is found, since a single step of the read may outlast the deadline.
    pub report: &'a dyn Fn(&OldestCommits),
    pub has_stopped: Cell<bool>,
}

impl ChangeSink for LagProbe<'_> {
    fn accepts_transaction(&self, _time: DateTimeValue) -> bool {
        self.has_stopped.set(Instant::now() > self.deadline || self.oldest.commits.iter().all(Option::is_some));
        !self.has_stopped.get()
    }

    fn prefers_low_latency(&self) -> bool {
        true
    }

    fn begin_transaction(&mut self, time: DateTimeValue) -> Result<()> {
        self.oldest.read_until = Some(time);
        Ok(())
    }

    fn write_change(&mut self, table_index: usize, _change: Change<'_>) -> Result<()> {
        if self.oldest.commits[table_index].is_none() {
            self.oldest.commits[table_index] = self.oldest.read_until;
            (self.report)(&self.oldest);
        }
        Ok(())
    }

    fn end_transaction(&mut self, _position: &dyn Fn() -> Result<Position>, pausing: bool) -> Result<()> {
        // A log full of other tables' changes never calls `accepts_transaction`.
        match pausing && !self.accepts_transaction(DateTimeValue::default()) {
            true => Err(Error::new(ErrorKind::Interrupted, "the search for the lag is over")),
            false => Ok(()),
        }
    }
}

/// Turns what the search has found into each table's lag.
pub struct LagCalculator<'a> {
    pub model: &'a Model,
    pub warehouse_session: &'a WarehouseSession<'a>,
    pub captured_tables: &'a [CapturedTable],
    pub health: &'a CaptureHealth,
    /// By the label of the target.
    pub reject_counts: &'a BTreeMap<String, u64>,
    pub now: DateTimeValue,
}

impl LagCalculator<'_> {
    /// The tables of the package file, in its order. A joined table is as late as the latest that it reads.
    pub fn compute_table_lags(&self, oldest: &OldestCommits) -> Vec<TableLag> {
        let targets = &self.model.targets;
        let mut declared_targets: Vec<_> = targets.iter().filter(|target| target.replica.is_none()).collect();
        declared_targets.sort_by_key(|target| target.config_index);
        let table = |target: &Target| {
            let read = self.model.list_source_readers(target);
            let lag = Lag::max_of(read.map(|read| self.compute_lag(read, oldest)));
            let label = target.get_label(self.model);
            let rejected_rows = self.reject_counts.get(&label).copied().unwrap_or(0);
            TableLag { source: target.source.to_string(), target: label, rejected_rows, lag }
        };
        declared_targets.into_iter().map(table).collect()
    }

    /// The lag of the latest table that is read from `source_name`.
    pub fn compute_source_lag(&self, source_name: &str, oldest: &OldestCommits) -> Lag {
        let readers = self.model.targets.iter().filter(|target| target.get_input().is_some());
        let own_readers = readers.filter(|target| target.source.source_name == source_name);
        Lag::max_of(own_readers.map(|target| self.compute_lag(target, oldest)))
    }

    fn compute_lag(&self, target: &Target, oldest: &OldestCommits) -> Lag {
        let checkpoint = &self.warehouse_session.checkpoint;
        let capture_lag = self.health.capture_lag_seconds.unwrap_or(0.0);
        let table_index = self.captured_tables.iter().position(|captured| {
            target.get_captured_table_index().is_some()
                && captured.table.name == target.source
                && captured.source_group == target.source_group
        });
        // Tracking tells that a table has changed, but not when.
        let is_undated =
            table_index.is_some_and(|table_index| self.captured_tables[table_index].capture == CaptureMethod::Tracking);
        match table_index.map(|table_index| oldest.commits[table_index]) {
            _ if !self.warehouse_session.table_metadata.contains_key(&target.name) => Lag::default(),
            None if target.is_polled() => Lag::at_most(checkpoint.polled_at, self.now),
            None if self.model.is_held(target) => Lag::at_most(checkpoint.complete_until, self.now),
            None => Lag::default(),
            Some(commit) if is_undated && (commit.is_some() || !oldest.is_complete) => {
                Lag::at_most(checkpoint.complete_until, self.now)
            }
            Some(Some(commit)) => Lag { is_exact: true, ..Lag::at_most(Some(commit), self.now) },
            // Commits that the capture job has not processed yet cannot be seen.
            Some(None) if oldest.is_complete && self.health.stopped.is_none() => {
                Lag { seconds: Some(capture_lag), is_exact: capture_lag == 0.0 }
            }
            Some(None) => {
                let bound = Lag::at_most(oldest.read_until.or(checkpoint.complete_until), self.now);
                Lag { seconds: bound.seconds.map(|bound| bound.max(capture_lag)), ..bound }
            }
        }
    }
}

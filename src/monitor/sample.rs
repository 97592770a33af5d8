//! Caches the data of the status page and the metrics.
//!
//! Invariant: the rate of database queries is bounded, whatever the rate of HTTP requests.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nightload_connectors::REGISTRY;
use nightload_core::model::RowCounts;
use nightload_core::{Error, ErrorKind};
use nightload_engine::config::Package;
use nightload_engine::state::{CopyProgress, Run};
use serde::Serialize;

use super::lag::Lag;
use super::lag_history::LagHistory;
use super::lineage::TableLineage;
use super::packages::{PackageQuery, PackageSummary};
use super::status::{Detail, Measurement, Status, measure_package};

/// A sample is cached for twice the time that it took, within these limits.
const MIN_CACHE_DURATION: Duration = Duration::from_secs(1);
const MAX_CACHE_DURATION: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Default, Serialize)]
pub struct Sample {
    pub package: String,
    pub max_lag_seconds: Option<f64>,
    /// `None` if a database did not answer, or the package cannot be planned.
    pub status: Option<Status>,
    pub error: Option<String>,
    pub remedy: Option<String>,
    /// The error is a failed connection or query, not a fault in the package file or the schema.
    pub is_unreachable: bool,
    /// Oldest first.
    pub runs: Vec<Run>,
    pub progress: Option<CopyProgress>,
    pub lags: LagHistory,
    pub lineage: Vec<TableLineage>,
    /// Empty without a control database.
    pub packages: Vec<PackageSummary>,
    /// For each table, what has been written since the first sample.
    #[serde(skip)]
    pub written: BTreeMap<String, RowCounts>,
}

impl Sample {
    fn set_error(&mut self, error: Option<&Error>) {
        self.error = error.map(|error| error.cause.clone());
        self.remedy = error.and_then(|error| error.remedy.clone());
        self.is_unreachable = error.is_some_and(|error| matches!(error.kind, ErrorKind::Transient | ErrorKind::Failed));
    }
}

pub struct Sampler {
    /// Read again for each sample, since scheduled runs follow its edits too.
    package_path: PathBuf,
    sample: Sample,
    has_runs: bool,
    sampled_at: Instant,
    cache_duration: Duration,
    search_thread: Option<JoinHandle<()>>,
}

impl Sampler {
    pub fn new(package: &Package, max_lag: Option<Duration>) -> Self {
        let max_lag_seconds = max_lag.map(|limit| limit.as_secs_f64());
        let sample = Sample { package: package.name.clone(), max_lag_seconds, ..Sample::default() };
        Self {
            package_path: package.path.clone(),
            sample,
            has_runs: false,
            sampled_at: Instant::now(),
            cache_duration: Duration::ZERO,
            search_thread: None,
        }
    }

    pub fn get_sample(&mut self) -> Sample {
        if self.sampled_at.elapsed() >= self.cache_duration {
            let started = Instant::now();
            if self.search_thread.as_ref().is_none_or(JoinHandle::is_finished) {
                self.refresh_sample();
            } else if let Some(status) = &mut self.sample.status {
                add_elapsed_time(status, self.sampled_at.elapsed());
            }
            self.sampled_at = Instant::now();
            self.cache_duration = (started.elapsed() * 2).clamp(MIN_CACHE_DURATION, MAX_CACHE_DURATION);
            if let Some(lag_seconds) = self.sample.status.as_ref().and_then(|status| status.lag.seconds) {
                self.sample.lags.add_point(jiff::Timestamp::now(), lag_seconds);
            }
        }
        self.sample.clone()
    }

    fn refresh_sample(&mut self) {
        let package = match Package::read(&self.package_path, REGISTRY) {
            Ok(package) => Arc::new(package),
            Err(error) => {
                self.sample.status = None;
                self.sample.set_error(Some(&error));
                return;
            }
        };
        self.sample.package.clone_from(&package.name);
        let package_query = PackageQuery::spawn(package.clone());
        let Measurement { status, activity, lineage, search_thread } = measure_package(package, Detail::Page);
        self.search_thread = Some(search_thread);

        self.sample.set_error(status.as_ref().err());
        if let Some((runs, progress)) = activity {
            self.sample.progress = progress;
            self.replace_runs(runs);
        }
        if let Some(lineage) = lineage {
            self.sample.lineage = lineage;
        }
        self.sample.status = status.ok();
        if let Some(status) = &mut self.sample.status {
            self.sample.packages = package_query.wait_for_packages(&mut status.warnings).unwrap_or_default();
        }
        for table in self.sample.status.iter().flat_map(|status| &status.tables) {
            self.sample.written.entry(table.target.clone()).or_default();
        }
    }

    fn replace_runs(&mut self, runs: Vec<Run>) {
        if self.has_runs {
            self.count_written_rows(&runs);
        } else {
            self.sample.lags.add_past_runs(&runs);
        }
        self.sample.runs = runs;
        self.has_runs = true;
    }

    /// Adds what `runs` have written since they were last seen. A counter that began above zero would show as a burst.
    fn count_written_rows(&mut self, runs: &[Run]) {
        for run in runs {
            let previous = self.sample.runs.iter().find(|previous| previous.run_id == run.run_id);
            for table in &run.tables {
                let before = previous
                    .and_then(|previous| previous.tables.iter().find(|previous| previous.target == table.target));
                let before = before.map(|before| before.counts).unwrap_or_default();
                let now = table.counts;
                let total = self.sample.written.entry(table.target.clone()).or_default();
                total.inserted += now.inserted.saturating_sub(before.inserted);
                total.updated += now.updated.saturating_sub(before.updated);
                total.deleted += now.deleted.saturating_sub(before.deleted);
            }
        }
    }
}

/// Adds `time` to each lag, for use while the previous lag search is still running.
fn add_elapsed_time(status: &mut Status, time: Duration) {
    let source_lags = status.sources.iter_mut().map(|source| &mut source.lag);
    for lag in status.tables.iter_mut().map(|table| &mut table.lag).chain(source_lags).chain([&mut status.lag]) {
        *lag = Lag { seconds: lag.seconds.map(|seconds| seconds + time.as_secs_f64()), is_exact: false };
    }
}

//! A sample as Prometheus metrics. A value that is not known is left out, so that no alert takes it for zero.

use nightload_core::model::RowCounts;
use nightload_engine::state::{Run, RunOutcome};
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};

use super::sample::Sample;
use super::sources::SourceStatus;
use super::status::{State, Status};

struct Metrics<'a> {
    registry: Registry,
    package: &'a str,
}

pub fn render_metrics(sample: &Sample) -> prometheus::Result<String> {
    let metrics = Metrics { registry: Registry::new(), package: &sample.package };
    let is_up = sample
        .status
        .as_ref()
        .is_some_and(|status| status.sources.iter().all(|source| source.state != State::SourceDown));
    metrics.add_gauge("up", "Whether the source and the warehouse both answered.", Some(is_up.into()))?;
    sample.status.iter().try_for_each(|status| metrics.add_status(status))?;
    metrics.add_last_run(&sample.runs)?;
    let options = metrics.build_options("rows_total", "Rows written to the warehouse.");
    let rows = IntCounterVec::new(options, &["table", "operation"])?;
    for (labels, count) in sample.written.iter().flat_map(|(table, counts)| label_row_counts(table, *counts)) {
        rows.get_metric_with_label_values(&labels)?.inc_by(count);
    }
    metrics.registry.register(Box::new(rows))?;
    TextEncoder::new().encode_to_string(&metrics.registry.gather())
}

fn label_row_counts(table: &str, counts: RowCounts) -> [([&str; 2], u64); 3] {
    [([table, "insert"], counts.inserted), ([table, "update"], counts.updated), ([table, "delete"], counts.deleted)]
}

impl Metrics<'_> {
    fn build_options(&self, name: &str, help: &str) -> Opts {
        Opts::new(format!("nightload_{name}"), help).const_label("package", self.package)
    }

    fn add_labeled_gauge<'v, const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        values: impl IntoIterator<Item = ([&'v str; N], f64)>,
    ) -> prometheus::Result<()> {
        let gauges = GaugeVec::new(self.build_options(name, help), &labels)?;
        for (labels, value) in values {
            gauges.get_metric_with_label_values(&labels)?.set(value);
        }
        self.registry.register(Box::new(gauges))
    }

    fn add_gauge(&self, name: &str, help: &str, value: Option<f64>) -> prometheus::Result<()> {
        self.add_labeled_gauge(name, help, [], value.map(|value| ([], value)))
    }

    fn add_status(&self, status: &Status) -> prometheus::Result<()> {
        let states = State::ALL.map(|state| ([state.name()], (state == status.state).into()));
        self.add_labeled_gauge("state", "1 for the state that the package is in.", ["state"], states)?;
        let tables = status.tables.iter().filter_map(|table| Some(([table.target.as_str()], table.lag.seconds?)));
        self.add_labeled_gauge("table_lag_seconds", "Age of the oldest commit that a table lacks.", ["table"], tables)?;
        self.add_sources(&status.sources)?;
        let [left, retained] = [status.retention_left_bytes, status.retained_bytes].map(|bytes| Some(bytes? as f64));
        let loaded_at = status.loaded_at.map(|time| time.as_second() as f64);
        let gauges = [
            ("lag_seconds", "Age of the oldest commit that the warehouse lacks.", status.lag.seconds),
            ("rejected_rows", "Rows that could not be loaded.", Some(status.rejected_rows as f64)),
            ("lag_exact", "0 if the lag is only an upper bound.", Some(status.lag.is_exact.into())),
            ("capture_lag_seconds", "The part of the lag that is the capture job's.", status.capture_lag_seconds),
            ("last_load_timestamp_seconds", "When a loader last stored its position.", loaded_at),
            ("retention_left_seconds", "Time until the source forgets changes.", status.retention_left_seconds),
            ("retention_left_bytes", "Log that the source may still write before it forgets some.", left),
            ("source_retained_bytes", "Log that the source keeps for this package.", retained),
        ];
        gauges.into_iter().try_for_each(|(name, help, value)| self.add_gauge(name, help, value))
    }

    fn add_sources(&self, sources: &[SourceStatus]) -> prometheus::Result<()> {
        let add_gauge = |name: &str, help: &str, get_value: fn(&SourceStatus) -> Option<f64>| {
            let values = sources.iter().filter_map(|source| Some(([source.name.as_str()], get_value(source)?)));
            self.add_labeled_gauge(name, help, ["source"], values)
        };
        add_gauge("source_up", "Whether a source answers, has no gap, and its capture runs.", |source| {
            Some((source.state == State::Ok).into())
        })?;
        add_gauge("source_lag_seconds", "Age of the oldest commit of a source that a table lacks.", |source| {
            source.lag.seconds
        })?;
        add_gauge("source_retention_left_seconds", "Time until a source forgets changes.", |source| {
            source.retention_left_seconds
        })?;
        add_gauge(
            "source_retention_left_bytes",
            "Log that a source may still write before it forgets some.",
            |source| Some(source.retention_left_bytes? as f64),
        )
    }

    fn add_last_run(&self, runs: &[Run]) -> prometheus::Result<()> {
        let Some(run) = runs.iter().rfind(|run| run.status != RunOutcome::Running) else { return Ok(()) };
        let is_loading_again =
            runs.last().is_some_and(|last| last.status == RunOutcome::Running && last.to != last.from);
        let is_success = run.status == RunOutcome::Ok || is_loading_again;
        self.add_gauge("last_run_success", "Whether the last run ended well.", Some(is_success.into()))?;
        self.add_gauge("last_run_duration_seconds", "How long the last run took.", Some(run.seconds))?;
        let rows = run.tables.iter().flat_map(|table| label_row_counts(&table.target, table.counts));
        let rows = rows.map(|(labels, count)| (labels, count as f64));
        self.add_labeled_gauge("last_run_rows", "Rows that the last run wrote.", ["table", "operation"], rows)
    }
}

//! `nightload status`: prints a package's state and lag.

use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use nightload_core::Result;
use nightload_core::model::time::parse_duration;
use nightload_engine::commands::coverage::{describe_uncovered_tables, list_uncovered_tables};
use nightload_engine::state::{Run, Session};

use super::output::{escape_control_characters, format_count, format_duration, format_table};
use super::{CommandStatus, GlobalOptions};
use crate::monitor::{BackgroundQuery, Lag, PackageQuery, PackageSummary, State, Status, fetch_status};

/// A lock on a table that the package does not load delays the result by at most this.
const COVERAGE_TIMEOUT: Duration = Duration::from_secs(4);

/// Show how far the warehouse lags, its position, the last run and the health of capture
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  nightload status
  nightload status --max-lag 15m || mail -s 'warehouse is stale' dba")]
pub struct Args {
    /// Exit with 4 unless the state is ok and the lag is at most this
    #[arg(long, value_name = "SPAN", value_parser = parse_duration)]
    max_lag: Option<Duration>,
}

#[derive(serde::Serialize)]
struct Report {
    #[serde(flatten)]
    status: Status,
    /// `None` if they could not be listed.
    uncovered_tables: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    packages: Option<Vec<PackageSummary>>,
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let package = Arc::new(options.read_package()?);
    let package_query = PackageQuery::spawn(package.clone());
    let shared_package = package.clone();
    let uncovered_tables = BackgroundQuery::spawn("the source", COVERAGE_TIMEOUT, move || {
        list_uncovered_tables(&mut Session::open(&shared_package)?, &[])
    });
    let mut status = fetch_status(package)?;
    let packages = package_query.wait_for_packages(&mut status.warnings);
    let uncovered_tables = uncovered_tables
        .wait_for_result()
        .inspect_err(|error| log::warn!("the tables that are not loaded are not listed: {}", error.cause))
        .ok();
    let command_status = match args.max_lag {
        Some(_) => CommandStatus::from_check(status.is_healthy(args.max_lag)),
        None if status.state == State::Gap => CommandStatus::Gap,
        None if status.state == State::SourceDown => CommandStatus::SourceDown,
        None => CommandStatus::Success,
    };
    let report = Report { status, uncovered_tables, packages };
    options.output().print(&report, || format_report(&report))?;
    Ok(command_status)
}

fn format_lag(Lag { seconds, is_exact }: Lag) -> String {
    seconds.map_or("unknown".to_owned(), |seconds| {
        format!("{}{}", if is_exact { "" } else { "at most " }, format_duration(seconds))
    })
}

fn format_last_run(run: Option<&Run>) -> String {
    let describe = |run: &Run| {
        format!(
            "{} at {:.0}, {} rows in {}",
            run.status.as_str(),
            run.started_at,
            format_count(run.sum_counts().count_written()),
            format_duration(run.seconds)
        )
    };
    run.map_or("none".to_owned(), describe)
}

fn format_report(Report { status, uncovered_tables, packages }: &Report) -> String {
    let size = |bytes: i64| ByteSize(bytes.max(0) as u64);
    let mut lines = vec![format!(
        "{}: {}, lag {}",
        escape_control_characters(&status.package),
        status.state.name().replace('_', " "),
        format_lag(status.lag)
    )];
    let failed = status.last_run.as_ref().filter(|run| run.error.is_some() && status.problem.is_none());
    let fields = [
        ("problem", status.problem.clone()),
        ("position", status.position.clone()),
        ("last run", Some(format_last_run(status.last_run.as_ref()))),
        ("error", failed.and_then(|run| run.error.clone())),
        ("remedy", status.remedy.clone().or_else(|| failed?.remedy.clone())),
        (
            "rejected",
            (status.rejected_rows > 0)
                .then(|| format!("{} rows; see `nightload rejects`", format_count(status.rejected_rows))),
        ),
        ("not loaded", uncovered_tables.as_deref().and_then(describe_uncovered_tables)),
        ("capture lag", status.capture_lag_seconds.map(format_duration)),
        ("load lag", status.capture_lag_seconds.and(status.load_lag_seconds).map(format_duration)),
        ("source keeps", status.retained_bytes.map(|bytes| format!("{} of log", size(bytes)))),
        (
            "forgets in",
            status
                .retention_left_seconds
                .map(format_duration)
                .or_else(|| status.retention_left_bytes.map(|bytes| format!("{} more of log", size(bytes)))),
        ),
    ];
    let warnings = status.warnings.iter().map(|warning| ("warning", Some(warning.clone())));
    lines.extend(
        fields
            .into_iter()
            .chain(warnings)
            .filter_map(|(name, value)| Some(format!("  {name:13}{}", escape_control_characters(&value?)))),
    );
    let tables = status.tables.iter().map(|table| vec![table.target.clone(), format_lag(table.lag)]);
    let sources = status.sources.iter().map(|source| {
        let position = source.position.clone().unwrap_or_default();
        vec![source.name.clone(), source.state.name().replace('_', " "), position, format_lag(source.lag)]
    });
    let summary = packages.iter().flatten().map(|summary| {
        let loaded_at = summary.loaded_at.map_or("never".to_owned(), |time| format!("{time:.0}"));
        vec![
            summary.package.clone(),
            loaded_at,
            summary.position.clone().unwrap_or_default(),
            format_last_run(summary.last_run.as_ref()),
        ]
    });
    let source_table =
        (!status.sources.is_empty()).then(|| format_table(&["source", "state", "position", "lag"], 3, sources));
    let mut sections = vec![lines.join("\n") + "\n"];
    sections.extend(source_table);
    sections.push(format_table(&["table", "lag"], 1, tables));
    sections.push(format_table(&["package", "loaded", "position", "last run"], 4, summary));
    sections.join("\n")
}

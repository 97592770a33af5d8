//! Lists the packages that report to the control database.

use std::sync::Arc;
use std::time::Duration;

use nightload_core::Result;
use nightload_core::model::DateTimeValue;
use nightload_engine::config::Package;
use nightload_engine::state::{PACKAGES, Run, StateStore, open_control_database};
use serde::Serialize;

use super::timeout::BackgroundQuery;

/// Short, so that an unreachable control database does not delay the status.
const CONTROL_TIMEOUT: Duration = Duration::from_millis(1700);

/// A package as the control database has it.
#[derive(Debug, Clone, Serialize)]
pub struct PackageSummary {
    pub package: String,
    pub capture: String,
    pub position: Option<String>,
    pub loaded_at: Option<jiff::Timestamp>,
    pub last_run: Option<Run>,
}

/// Lists the packages on another thread, while the caller fetches the status.
pub struct PackageQuery(BackgroundQuery<Option<Vec<PackageSummary>>>);

impl PackageQuery {
    pub fn spawn(package: Arc<Package>) -> Self {
        Self(BackgroundQuery::spawn("the control database", CONTROL_TIMEOUT, move || list_packages(&package)))
    }

    /// `None` if the package has no control database, or if the query failed, which adds to `warnings`.
    pub fn wait_for_packages(self, warnings: &mut Vec<String>) -> Option<Vec<PackageSummary>> {
        self.0.wait_for_result().unwrap_or_else(|error| {
            warnings.push(format!("the other packages are not listed: {}", error.cause));
            None
        })
    }
}

fn list_packages(package: &Package) -> Result<Option<Vec<PackageSummary>>> {
    let Some((mut database, store)) = open_control_database(package, "")? else { return Ok(None) };
    let mut summaries = Vec::new();
    if database.list_tables()?.contains(&store.get_table_name(&PACKAGES)) {
        for checkpoint in store.read_all_checkpoints(&mut *database)? {
            let package_store = StateStore {
                package: checkpoint.package.clone(),
                capture: checkpoint.capture.clone(),
                ..store.clone()
            };
            let (position, loaded_at) =
                (checkpoint.get_position_label(), checkpoint.loaded_at.map(DateTimeValue::to_timestamp).transpose()?);
            let last_run = package_store.read_runs(&mut *database, checkpoint.last_run - 1)?.pop();
            summaries.push(PackageSummary {
                package: package_store.package,
                capture: package_store.capture,
                position,
                loaded_at,
                last_run,
            });
        }
    }
    summaries.sort_by(|a, b| (&a.package, &a.capture).cmp(&(&b.package, &b.capture)));
    Ok(Some(summaries))
}

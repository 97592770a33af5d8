//! The state of each of a package's several sources.

use nightload_core::connector::CaptureHealth;
use nightload_core::{Error, ErrorKind, Result};
use nightload_engine::state::Session;
use serde::Serialize;

use super::lag::Lag;
use super::status::State;

#[derive(Debug, Clone, Serialize)]
pub struct SourceStatus {
    pub name: String,
    /// `Ok`, `SourceDown`, `Gap` or `CaptureStopped`.
    pub state: State,
    /// Of the latest table that reads it.
    #[serde(flatten)]
    pub lag: Lag,
    pub position: Option<String>,
    pub retention_left_seconds: Option<f64>,
    pub retention_left_bytes: Option<i64>,
    pub retained_bytes: Option<i64>,
    /// Why the state is not ok.
    pub problem: Option<String>,
    pub remedy: Option<String>,
}

/// Empty for a package with one source. The lags are not known yet.
pub fn list_source_statuses(session: &Session<'_>) -> Result<Vec<SourceStatus>> {
    let outages = session.source.list_outages();
    let positions = session.warehouse_session.get_source_positions()?;
    let build_status = |(name, health): (String, CaptureHealth)| {
        let outage = outages.get(&name);
        SourceStatus {
            state: classify_source(outage, &health),
            lag: Lag::default(),
            position: positions.sources.get(&name).map(|source| source.position.label.clone()),
            retention_left_seconds: health.retention_left_seconds,
            retention_left_bytes: health.retention_left_bytes,
            retained_bytes: health.retained_bytes,
            problem: outage.map(|outage| outage.cause.clone()).or(health.stopped),
            remedy: outage.and_then(|outage| outage.remedy.clone()),
            name,
        }
    };
    Ok(session.source.list_source_health().into_iter().map(build_status).collect())
}

fn classify_source(outage: Option<&Error>, health: &CaptureHealth) -> State {
    match outage {
        Some(outage) if outage.kind == ErrorKind::Gap => State::Gap,
        Some(_) => State::SourceDown,
        None if health.stopped.is_some() => State::CaptureStopped,
        None => State::Ok,
    }
}

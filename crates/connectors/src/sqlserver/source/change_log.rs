//! Implements `ChangeLog` over the CDC change tables and Change Tracking.
//!
//! Invariant: each read first verifies that the source still has every change after its start position.

use std::time::{Duration, Instant};

use nightload_core::connector::{
    CaptureHealth, CaptureStatus, CapturedTable, ChangeLog, ChangeSink, FormerColumn, FormerRange, LoadedTable,
    count_rows,
};
use nightload_core::model::CaptureMethod::{Cdc, Tracking};
use nightload_core::model::{Position, Watermark};
use nightload_core::sql::Select;
use nightload_core::{Error, ErrorKind, Result};

use super::commit_times::ServerClock;
use super::job::{self, CaptureJobStatus, JobSettings};
use super::metadata::{CaptureMetadata, uses_method};
use super::position::{Lsn, SqlServerPosition};
use super::state::SqlServerSource;
use super::{merge, registry, setup, tracking, unlogged};

/// How often a loader that follows the source records its position there.
const ACKNOWLEDGE_INTERVAL: Duration = Duration::from_secs(60);

/// A warning is due once less than this share of the retention is left.
const WARNING_SHARE: f64 = 0.33;

impl ChangeLog for SqlServerSource {
    fn inspect_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<Vec<CaptureStatus>> {
        let metadata = CaptureMetadata::read_for_tables(self.server(), captured_tables)?;
        Ok(captured_tables
            .iter()
            .map(|captured_table| metadata.get_capture_status(captured_table, &self.settings.capture))
            .collect())
    }

    fn get_start_position(&mut self, captured_tables: &[CapturedTable]) -> Result<Position> {
        let mut metadata = CaptureMetadata::read_for_tables(self.server(), captured_tables)?;
        if !uses_method(captured_tables, Cdc) {
            return metadata.build_position(None, captured_tables).to_position();
        }
        if find_capture_start(&metadata, captured_tables).is_none() {
            self.wait_for_capture_job()?;
            metadata = CaptureMetadata::read_for_tables(self.server(), captured_tables)?;
        }
        let captured = find_capture_start(&metadata, captured_tables)
            .ok_or_else(|| Error::transient("a new capture instance has not started yet").remedy(job::REMEDY))?;
        metadata.build_position(metadata.newest.max(Some(captured)), captured_tables).to_position()
    }

    fn parse_position(&mut self, captured_tables: &[CapturedTable], text: &str) -> Result<Position> {
        let lsn = text.parse()?;
        let metadata = CaptureMetadata::read_for_tables(self.server(), captured_tables)?;
        let build_error = |cause: String| Error::setup(cause, "remove `start_at`, to load the tables in full");
        for captured_table in captured_tables {
            if captured_table.capture != Cdc
                || !metadata.find_best_instance(captured_table).is_some_and(|instance| instance.has_changes_after(lsn))
            {
                let table = &captured_table.table.name;
                return Err(build_error(format!(
                    "{table} has no capture instance with all its columns and every change after {lsn}"
                )));
            }
        }
        if Some(lsn) > metadata.newest {
            return Err(build_error(format!("this database's capture has not reached {lsn}")));
        }
        metadata.build_position(Some(lsn), captured_tables).to_position()
    }

    fn get_end_position(&mut self, captured_tables: &[CapturedTable], complete: bool) -> Result<Watermark> {
        let read_metadata = if complete { CaptureMetadata::read_for_tables } else { CaptureMetadata::read_summary };
        let metadata = read_metadata(self.server(), captured_tables)?;
        let (lsn, time) = if !metadata.has_instances {
            (None, metadata.now)
        } else if complete {
            // Capture has then also passed the start of each instance, though it may have had no commit to record.
            let newest = self.wait_for_capture_job()?.newest.map(|(lsn, _)| lsn);
            (newest.max(find_capture_start(&metadata, captured_tables)), metadata.now)
        } else {
            let job_status = CaptureJobStatus::read(self.server())?;
            (job_status.newest.map(|(lsn, _)| lsn), job_status.get_captured_time().min(metadata.now))
        };
        Ok(Watermark { position: metadata.build_position(lsn, captured_tables).to_position()?, time })
    }

    fn check_health(&mut self, captured_tables: &[CapturedTable], from: &Position) -> Result<CaptureHealth> {
        let server = &mut self.reader.server;
        let from: SqlServerPosition = from.state()?;
        let metadata = CaptureMetadata::read_for_tables(server, captured_tables)?;
        metadata.require_changes_after(captured_tables, &from)?;
        let mut health = CaptureHealth::default();
        // For each capture method, its retention and the age in seconds of the oldest unloaded change.
        let mut retention_windows = Vec::new();
        if let Some(loaded) = from.lsn.filter(|_| uses_method(captured_tables, Cdc)) {
            let job_status = CaptureJobStatus::read(server)?;
            let jobs = JobSettings::read(server)?;
            health.stopped = job_status.explain_stop(jobs.compute_timeout(&self.settings)).map(|error| error.cause);
            health.capture_lag_seconds = Some(job_status.now.seconds_since(job_status.get_captured_time()));
            let age = |after: Lsn| {
                format!(
                    "(SELECT TOP (1) DATEDIFF(second, tran_end_time, GETDATE()) FROM cdc.lsn_time_mapping
                      WHERE start_lsn > {after} ORDER BY start_lsn)"
                )
            };
            let sql = server.build_versioned_read(&format!("SELECT {}, {}", age(loaded), age(Lsn::default())));
            let ages = server.client.query_row(&sql)?;
            let [unloaded, oldest] =
                [0, 1].map(|index| ages.parse_optional::<f64>(index).map(Option::unwrap_or_default));
            retention_windows.push((jobs.estimate_retention(self.settings.retention), unloaded?));
            health.warnings.extend(jobs.check_cleanup_backlog(oldest?));
        }
        if let Some((_, hour)) = from.tracked.filter(|_| uses_method(captured_tables, Tracking)) {
            let retention = setup::read_tracking_retention(server)?;
            retention_windows.extend(retention.map(|retention| (retention, metadata.now.seconds_since(hour))));
        }
        let get_seconds_left = |(retention, age): &(Duration, f64)| (retention.as_secs_f64() - age).max(0.0);
        if let Some(expiring) =
            retention_windows.iter().find(|window| get_seconds_left(window) < window.0.as_secs_f64() * WARNING_SHARE)
        {
            health.warnings.push(format!(
                "the source's retention is running out: it may forget unloaded changes in {:.0} minutes; \
                 load now, or raise `retention` and run `nightload cleanup`",
                get_seconds_left(expiring) / 60.0
            ));
        }
        Ok(CaptureHealth {
            retention_left_seconds: retention_windows.iter().map(get_seconds_left).reduce(f64::min),
            ..health
        })
    }

    fn read_changes(
        &mut self,
        captured_tables: &[CapturedTable],
        from: &Position,
        to: &Position,
        sink: &mut dyn ChangeSink,
    ) -> Result<Position> {
        let from: SqlServerPosition = from.state()?;
        match self.send_changes(captured_tables, &from, to.state()?, sink) {
            Ok(reached) => reached.to_position(),
            Err(error) if error.kind == ErrorKind::Interrupted => Err(error),
            // Cleanup or a removed instance can cause many different errors, so the metadata decides whether this is a
            // gap.
            Err(error) => {
                match CaptureMetadata::read_for_tables(self.server(), captured_tables)
                    .and_then(|metadata| metadata.require_changes_after(captured_tables, &from))
                {
                    Err(gap) if gap.kind == ErrorKind::Gap => Err(gap),
                    _ => Err(error),
                }
            }
        }
    }

    fn acknowledge_position(&mut self, position: &Position) -> Result<()> {
        let is_due =
            !self.settings.following || self.acknowledged_at.is_none_or(|last| last.elapsed() >= ACKNOWLEDGE_INTERVAL);
        if let Some(loaded) = position.state::<SqlServerPosition>()?.lsn.filter(|_| is_due) {
            self.reader.server.client.execute(&registry::build_position_update(&self.settings.capture, loaded))?;
            self.acknowledged_at = Some(Instant::now());
        }
        Ok(())
    }

    fn find_unlogged_changes(&mut self, captured_tables: &[LoadedTable<'_>], from: &Position) -> Result<Vec<bool>> {
        let from = from.state()?;
        self.wait_for_capture_job()?;
        let metadata = CaptureMetadata::read(self.server(), true)?;
        let mut source_row_counts = Vec::new();
        for loaded in captured_tables {
            let is_counted = loaded.row_count.is_some() && metadata.is_switchable(loaded.captured_table);
            let rows = Select::scan_unaliased(&loaded.captured_table.table.name);
            source_row_counts.push(is_counted.then(|| count_rows(&mut self.reader, rows)).transpose()?);
        }
        // The change tables must have every commit that those counts include.
        if source_row_counts.iter().any(Option::is_some) {
            self.wait_for_capture_job()?;
        }
        let tables = captured_tables.iter().zip(source_row_counts);
        tables
            .map(|(loaded, count)| unlogged::may_have_switched_in(self.server(), &metadata, loaded, count, &from))
            .collect()
    }

    fn find_former_range(
        &mut self,
        captured_tables: &[CapturedTable],
        columns: &[FormerColumn],
        from: &Position,
    ) -> Result<Option<FormerRange>> {
        let dropped: Vec<_> = columns.iter().filter(|column| unlogged::is_dropped(captured_tables, column)).collect();
        if dropped.is_empty() || CaptureMetadata::read_for_tables(self.server(), captured_tables)?.instances.is_empty()
        {
            return Ok(None);
        }
        self.wait_for_capture_job()?;
        unlogged::find_dropped_columns(self.server(), captured_tables, &dropped, &from.state()?)
    }
}

impl SqlServerSource {
    fn wait_for_capture_job(&mut self) -> Result<CaptureJobStatus> {
        job::wait_for_capture_job(&mut self.reader.server, &self.settings)
    }

    fn send_changes(
        &mut self,
        captured_tables: &[CapturedTable],
        from: &SqlServerPosition,
        to: SqlServerPosition,
        sink: &mut dyn ChangeSink,
    ) -> Result<SqlServerPosition> {
        let server = &mut self.reader.server;
        let metadata = CaptureMetadata::read_for_tables(server, captured_tables)?;
        metadata.require_changes_after(captured_tables, from)?;
        let mut reached = from.clone();
        let has_cdc = uses_method(captured_tables, Cdc);
        let has_tracking = uses_method(captured_tables, Tracking);
        if let Some(until) = to.lsn.filter(|_| has_cdc && to.lsn > from.lsn) {
            let clock = ServerClock::new(from.offset, metadata.offset, metadata.now, self.settings.timezone.as_ref());
            if !merge::read_changes(&mut server.client, &metadata, captured_tables, clock, &mut reached, until, sink)? {
                return Ok(reached);
            }
        }
        if !has_cdc || to.lsn > from.lsn {
            reached.lsn = to.lsn;
            reached.offset = to.offset;
        }
        if let Some(version) = from.get_version().filter(|_| has_tracking && to.get_version() > from.get_version())
            && !tracking::read_changes(server, &metadata, captured_tables, version, sink)?
        {
            return Ok(reached);
        }
        let tracked = if has_tracking { to.tracked.max(from.tracked) } else { to.tracked };
        Ok(SqlServerPosition { tracked, fork: to.fork.or(reached.fork), ..reached })
    }
}

/// The last commit before all of `captured_tables` were captured with all their columns, if each instance knows its
/// start.
fn find_capture_start(metadata: &CaptureMetadata, captured_tables: &[CapturedTable]) -> Option<Lsn> {
    let starts = captured_tables
        .iter()
        .filter(|captured_table| captured_table.capture == Cdc)
        .filter_map(|captured_table| metadata.find_best_instance(captured_table))
        .map(|instance| instance.start);
    Some(starts.collect::<Option<Vec<_>>>()?.into_iter().max().unwrap_or_default().previous())
}

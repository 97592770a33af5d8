//! Implements `ChangeLog`.
//!
//! Invariant: the server keeps its log by age and not for a reader, so reading and acknowledging change nothing there.

use nightload_core::connector::{CaptureHealth, CaptureStatus, CapturedTable, ChangeLog, ChangeSink};
use nightload_core::model::{DateTimeValue, Position, Watermark};
use nightload_core::{Error, Result};

use super::log_reader::{LogReader, ReadEnd, has_reached};
use super::position::MysqlPosition;
use super::router::EventRouter;
use super::server::{self, Settings, parse_gtids};
use super::state::MysqlSource;
use super::{check, fingerprint};
use crate::mysql::binlog::gtid::GtidSet;
use crate::mysql::binlog::stream::get_file_number;
use crate::mysql::client::Flavor;
use crate::mysql::dialect::quote_text;

/// The share of the retention below which the time that is left is a warning.
const LOW_RETENTION_SHARE: f64 = 0.25;

impl ChangeLog for MysqlSource {
    fn inspect_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<Vec<CaptureStatus>> {
        if !self.mysql.query_row("SELECT @@log_bin")?.is_true(0) {
            return Ok(vec![CaptureStatus::Off; captured_tables.len()]);
        }
        Ok(captured_tables.iter().map(|table| CaptureStatus::On(fingerprint::build_fingerprint(table))).collect())
    }

    fn get_start_position(&mut self, _captured_tables: &[CapturedTable]) -> Result<Position> {
        let complete_at = Some(self.read_commit_clock()?);
        let position = MysqlPosition { complete_at, ..server::read_visible_position(&mut self.mysql)? };
        self.complete_start_position(position)
    }

    fn parse_position(&mut self, _captured_tables: &[CapturedTable], text: &str) -> Result<Position> {
        let is_mariadb = self.mysql.flavor == Flavor::Mariadb;
        let gtids =
            GtidSet::parse(text).filter(|gtids| *gtids != GtidSet::default() && gtids.is_mariadb() == is_mariadb);
        let variable = if is_mariadb { "gtid_binlog_pos" } else { "gtid_executed" };
        let gtids = gtids.ok_or_else(|| {
            Error::setup(format!("`start_at` is no GTID set: {text}"), format!("write it as @@{variable} shows it"))
        })?;
        MysqlPosition { gtids, ..MysqlPosition::default() }.to_position()
    }

    fn get_end_position(&mut self, _captured_tables: &[CapturedTable], wait_for_commits: bool) -> Result<Watermark> {
        let time = self.read_commit_clock()?;
        let read_position = if wait_for_commits { server::read_visible_position } else { server::read_end_position };
        let end = Watermark { position: read_position(&mut self.mysql)?.to_position()?, time };
        self.last_end = Some(end.clone());
        Ok(end)
    }

    fn check_health(&mut self, _captured_tables: &[CapturedTable], from: &Position) -> Result<CaptureHealth> {
        let position: MysqlPosition = from.state()?;
        let settings = Settings::read(&mut self.mysql)?;
        self.require_complete_log(&settings, &position)?;
        let reader = self.take_reader(&position)?;
        self.keep_reader(reader);
        self.describe_health(&settings, &position)
    }

    fn read_changes(
        &mut self,
        captured_tables: &[CapturedTable],
        from: &Position,
        to: &Position,
        sink: &mut dyn ChangeSink,
    ) -> Result<Position> {
        let (start, end): (MysqlPosition, MysqlPosition) = (from.state()?, to.state()?);
        let end_time = self.last_end.as_ref().filter(|last_end| last_end.position == *to).map(|last_end| last_end.time);
        if has_reached(self.mysql.flavor, &start, start.coordinates.as_ref(), &end) {
            return MysqlPosition { complete_at: start.complete_at.max(end_time), ..start }.to_position();
        }
        let mut reader = self.take_reader(&start)?;
        reader.set_complete_at(start.complete_at);
        let read_end = reader.read_until(&end, &mut EventRouter::new(&mut self.mysql, captured_tables, sink))?;
        let mut reached = reader.get_position();
        if read_end == ReadEnd::Reached {
            reached.complete_at = reached.complete_at.max(end_time);
            self.keep_reader(reader);
        }
        reached.to_position()
    }

    fn acknowledge_position(&mut self, _position: &Position) -> Result<()> {
        Ok(())
    }
}

impl MysqlSource {
    /// Adds to `position` what the log says of its coordinates.
    pub(super) fn complete_start_position(&mut self, mut position: MysqlPosition) -> Result<Position> {
        if let (Flavor::Mariadb, Some(coordinates)) = (self.mysql.flavor, &position.coordinates) {
            let sql = format!("SELECT BINLOG_GTID_POS({}, {})", quote_text(&coordinates.file), coordinates.offset);
            let row = self.mysql.query_row(&sql)?;
            let text = row.get_optional(0).ok_or_else(|| Error::transient("the binary log was just purged"))?;
            position.gtids = parse_gtids(text)?;
        }
        // Only the file's header has the time by which a later reset of the log is recognized.
        let created_at = LogReader::open(&mut self.mysql, &position)?.get_file_creation_time();
        if let Some(coordinates) = &mut position.coordinates {
            coordinates.created_at = created_at;
        }
        position.to_position()
    }

    /// The current time at the precision of the log's commit times, so that no later commit is dated before it.
    fn read_commit_clock(&mut self) -> Result<DateTimeValue> {
        let digits = if self.mysql.flavor == Flavor::Mariadb { 0 } else { 6 };
        Ok(server::read_current_time(&mut self.mysql)?.floor(digits))
    }

    /// Fails unless the server has every transaction of `position`, and has logged every other one.
    fn require_complete_log(&mut self, settings: &Settings, position: &MysqlPosition) -> Result<()> {
        if settings.get("log_bin") != "ON" {
            return Err(Error::gap([], "the binary log has been turned off"));
        }
        check::require_logged_transactions(&mut self.mysql, settings)?;
        if self.mysql.flavor == Flavor::Mariadb {
            // Its replication connection makes these checks, and it has no variable for the second.
            return Ok(());
        }
        let row = self.mysql.query_row("SELECT @@global.gtid_executed, @@global.gtid_purged")?;
        let cause = if !parse_gtids(row.get_text(0))?.is_superset(&position.gtids) {
            "the server lacks transactions that were loaded: it was reset or restored, or is a replica that is behind"
        } else if !position.gtids.is_superset(&parse_gtids(row.get_text(1))?) {
            "the server has purged binary log files that were not loaded"
        } else {
            return Ok(());
        };
        Err(Error::gap([], cause))
    }

    fn describe_health(&mut self, settings: &Settings, position: &MysqlPosition) -> Result<CaptureHealth> {
        let mut health = CaptureHealth { warnings: check::list_unmet_settings(settings), ..CaptureHealth::default() };
        if let Some(coordinates) = position.get_coordinates_on(&self.mysql.server_id) {
            let files = server::list_log_files(&mut self.mysql)?;
            let count_unread_bytes = |(file, size): &(String, u64)| match get_file_number(file) {
                _ if *file == coordinates.file => size.saturating_sub(coordinates.offset),
                number if number > get_file_number(&coordinates.file) => *size,
                _ => 0,
            };
            health.retained_bytes = Some(files.iter().map(count_unread_bytes).sum::<u64>().cast_signed());
        }
        if let Some(retention) = settings.get_retention().map(|retention| retention.as_secs_f64()) {
            let complete_at = position.complete_at.filter(|_| health.retained_bytes != Some(0));
            let now = server::read_current_time(&mut self.mysql)?;
            let seconds_left =
                (retention - complete_at.map_or(0.0, |time| now.seconds_since(time))).clamp(0.0, retention);
            health.retention_left_seconds = Some(seconds_left);
            if seconds_left < retention * LOW_RETENTION_SHARE {
                health.warnings.push(format!(
                    "the server may purge changes that are not loaded in {seconds_left:.0} seconds; run more often, or \
                     raise binlog_expire_logs_seconds"
                ));
            }
        }
        Ok(health)
    }
}

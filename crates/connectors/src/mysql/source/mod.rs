//! MySQL and MariaDB as a source, by the row-based binary log. This module implements `Source`; `change_log` and
//! `capture_admin` implement the other two traits.
//!
//! Invariant: a copy takes no lock beyond those of its statements, so no position describes what it has seen. It starts
//! from a position whose transactions are all visible, and the log from there on is replayed over it.

mod capture_admin;
mod change_log;
mod check;
mod chunks;
mod earlier_xa;
mod fingerprint;
mod log_reader;
mod position;
mod router;
mod server;
mod state;

use jiff::tz::{Offset, TimeZone};
use nightload_core::Result;
use nightload_core::connector::{
    CaptureAdmin, CapturedTable, ChangeLog, Connection, ConnectionString, ConsistentReader, CursorWatermark, Snapshot,
    Source, SourceSettings,
};
use nightload_core::model::{Column, DateTimeValue, Diagnostic, Position, Table};
use state::MysqlSource;

use super::client::{ConnectOptions, Mysql};

pub fn open(connection_string: &ConnectionString, settings: SourceSettings) -> Result<Box<dyn Source>> {
    let mysql = Mysql::connect(&ConnectOptions::parse(connection_string)?)?;
    Ok(Box::new(MysqlSource { mysql, settings, idle_readers: Vec::new(), last_end: None }))
}

impl Source for MysqlSource {
    fn connection(&mut self) -> &mut dyn Connection {
        &mut self.mysql
    }

    fn get_identity(&mut self) -> Result<String> {
        let database = self.mysql.get_default_schema()?;
        Ok(format!("mysql {}/{database}", self.mysql.server_id))
    }

    fn get_current_time(&mut self) -> Result<DateTimeValue> {
        server::read_current_time(&mut self.mysql)
    }

    fn get_time_zone(&mut self) -> Result<Option<TimeZone>> {
        if self.settings.timezone.is_some() {
            return Ok(self.settings.timezone.clone());
        }
        let row = self.mysql.query_row("SELECT @@global.time_zone, @@system_time_zone")?;
        Ok(match row.get_text(0) {
            // The system's zone has only an abbreviation, which does not identify its rules.
            "SYSTEM" => (row.get_text(1) == "UTC").then_some(TimeZone::UTC),
            offset if offset.starts_with(['+', '-']) => DateTimeValue::parse(&format!("2000-01-01 00:00:00{offset}"))
                .and_then(|(_, seconds)| Offset::from_seconds(seconds?).ok())
                .map(TimeZone::fixed),
            name => TimeZone::get(name).ok(),
        })
    }

    fn check_prerequisites(&mut self, captured_tables: &[CapturedTable], tables: &[&Table]) -> Result<Vec<Diagnostic>> {
        let mut diagnostics = Vec::new();
        if !captured_tables.is_empty() {
            let requirements = check::check_server(&mut self.mysql, captured_tables)?;
            diagnostics.extend(requirements.iter().map(check::Requirement::to_diagnostic));
            diagnostics.extend(check::check_captured_tables(&mut self.mysql, captured_tables)?);
        }
        diagnostics.extend(check::check_select_privileges(&mut self.mysql, tables)?);
        Ok(diagnostics)
    }

    fn read_table_tokens(&mut self, tables: &[&Table]) -> Result<Vec<Vec<String>>> {
        fingerprint::read_table_tokens(&mut self.mysql, tables)
    }

    fn open_snapshot(&mut self, _tables: &[&Table], reader_count: usize) -> Result<Snapshot> {
        let open_reader = |_| Ok(Box::new(self.connect_again()?) as Box<dyn Connection>);
        Ok(Snapshot { readers: (0..reader_count.max(1)).map(open_reader).collect::<Result<_>>()?, exact: None })
    }

    fn open_consistent_reader(&mut self, _tables: &[&Table], start: &Position) -> Result<ConsistentReader> {
        let mut reader = self.connect_again()?;
        let [earliest, latest] = server::start_consistent_snapshot(&mut reader, start.state()?)?;
        let earliest = self.complete_start_position(earliest)?;
        Ok(ConsistentReader { connection: Box::new(reader), earliest, latest: latest.to_position()? })
    }

    fn split_table(&mut self, table: &Table, _key: &[Column]) -> Result<Vec<String>> {
        chunks::split_table(&mut self.mysql, table)
    }

    /// `INNODB_TRX` is a cache, and omits a statement that has taken its time and still waits for a metadata lock.
    fn get_cursor_watermark(&mut self, _cursor: &Column) -> Result<Option<CursorWatermark>> {
        Ok(None)
    }

    fn change_log(&mut self) -> Option<&mut dyn ChangeLog> {
        Some(self)
    }

    fn capture_admin(&mut self) -> Option<&mut dyn CaptureAdmin> {
        Some(self)
    }
}

//! SQL Server as a source, by change data capture or Change Tracking. This module implements `Source`; `change_log` and
//! `capture_admin` implement the other two traits.
//!
//! Invariant: capture lags behind commits, so no LSN describes what a copy has seen. A copy starts from an LSN that is
//! known to be earlier, and the changes from there on are replayed over it.

mod capture_admin;
mod change_log;
mod change_table;
mod check;
mod chunks;
mod cleanup;
mod columns;
mod commit_times;
mod hosting;
mod instance;
mod job;
mod merge;
mod metadata;
mod position;
mod procedures;
mod registry;
mod replicas;
mod setup;
mod state;
mod steps;
mod table_check;
mod table_reader;
mod tracking;
mod trial;
mod unlogged;

use std::time::Duration;

use jiff::tz::TimeZone;
use nightload_core::Result;
use nightload_core::connector::{
    CaptureAdmin, CapturedTable, ChangeLog, Connection, ConnectionString, CursorWatermark, Snapshot, Source,
    SourceSettings,
};
use nightload_core::model::{Column, DateTimeValue, Diagnostic, Severity, Table};
use state::SqlServerSource;
use table_reader::TableReader;

pub fn open(connection_string: &ConnectionString, settings: SourceSettings) -> Result<Box<dyn Source>> {
    Ok(Box::new(SqlServerSource {
        reader: TableReader::connect(connection_string)?,
        connection_string: connection_string.clone(),
        settings,
        acknowledged_at: None,
    }))
}

impl Source for SqlServerSource {
    fn connection(&mut self) -> &mut dyn Connection {
        &mut self.reader
    }

    fn get_identity(&mut self) -> Result<String> {
        self.server().get_identity()
    }

    fn get_current_time(&mut self) -> Result<DateTimeValue> {
        Ok(self.server().client.query_row("SELECT SYSUTCDATETIME()")?.parse_instant(0)?.floor(6))
    }

    fn get_time_zone(&mut self) -> Result<Option<TimeZone>> {
        // Azure SQL Database always runs on UTC. Other servers report only their current offset, or a Windows name.
        let is_utc = self.server().edition == 5;
        Ok(self.settings.timezone.clone().or(is_utc.then_some(TimeZone::UTC)))
    }

    fn check_prerequisites(&mut self, captured_tables: &[CapturedTable], tables: &[&Table]) -> Result<Vec<Diagnostic>> {
        let server = &mut self.reader.server;
        let mut diagnostics = check::check_capture(server, &self.settings, captured_tables)?;
        diagnostics.extend(check::check_permissions(server, tables, captured_tables)?);
        // After a blocker, the statements would only fail for the same cause.
        if !tables.is_empty() && diagnostics.iter().all(|diagnostic| diagnostic.severity != Severity::Blocker) {
            diagnostics.extend(trial::try_statements(server, captured_tables, tables)?);
        }
        Ok(diagnostics)
    }

    fn read_table_tokens(&mut self, tables: &[&Table]) -> Result<Vec<Vec<String>>> {
        unlogged::read_table_tokens(self.server(), tables)
    }

    fn set_lock_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.server().client.execute(&format!("SET LOCK_TIMEOUT {}", timeout.as_millis()))
    }

    fn open_snapshot(&mut self, tables: &[&Table], readers: usize) -> Result<Snapshot> {
        Diagnostic::require_no_blockers(check::check_permissions(self.server(), tables, &[])?)?;
        let readers = replicas::open_readers(&self.connection_string, &self.reader.server.server_name, readers.max(1))?;
        Ok(Snapshot { readers, exact: None })
    }

    fn split_table(&mut self, table: &Table, key: &[Column]) -> Result<Vec<String>> {
        chunks::split_table(&mut self.reader, table, key)
    }

    fn get_cursor_watermark(&mut self, cursor: &Column) -> Result<Option<CursorWatermark>> {
        self.reader.get_cursor_watermark(cursor)
    }

    fn change_log(&mut self) -> Option<&mut dyn ChangeLog> {
        Some(self)
    }

    fn capture_admin(&mut self) -> Option<&mut dyn CaptureAdmin> {
        Some(self)
    }
}

//! SQLite as a source, by triggers and a change table. This module implements `Source`; `change_log` and
//! `capture_admin` implement the other two traits.
//!
//! Invariant: SQLite has one writer at a time, so the change table is in commit order. It does not record where
//! transactions end, so the only known boundary is the last row that a reader sees.

mod capture_admin;
mod capture_objects;
mod change_log;
mod change_table;
mod duplicates;
mod keyless;
mod new_row;
mod position;
mod retention;
mod setup_script;
mod state;
mod triggers;
mod unlogged;
mod write_check;

use change_table::Names;
use jiff::tz::TimeZone;
use nightload_core::Result;
use nightload_core::connector::{
    CaptureAdmin, CapturedTable, ChangeLog, Connection, ConnectionString, CursorWatermark, Snapshot, Source,
    SourceSettings, build_range_chunks,
};
use nightload_core::model::{Column, DateTimeValue, Diagnostic, Severity, Table, Watermark};
use nightload_core::sql::Dialect;
use position::read_last_position;
use state::SqliteSource;

use super::client::{Sqlite, SqliteDialect, convert_error};

const ROWS_PER_CHUNK: u64 = 250_000;

pub fn open(connection_string: &ConnectionString, settings: SourceSettings) -> Result<Box<dyn Source>> {
    let sqlite = Sqlite::open(&super::client::resolve_path(connection_string), false)?;
    Ok(Box::new(SqliteSource {
        sqlite,
        names: Names::new(&settings.capture),
        timezone: settings.timezone,
        acknowledged_at: None,
        changes_lock: None,
    }))
}

impl Source for SqliteSource {
    fn connection(&mut self) -> &mut dyn Connection {
        &mut self.sqlite
    }

    fn get_identity(&mut self) -> Result<String> {
        self.sqlite.get_file_identity()
    }

    fn get_current_time(&mut self) -> Result<DateTimeValue> {
        // The triggers' clock counts whole milliseconds, and a later write must not seem earlier than this.
        Ok(DateTimeValue::now().floor(3).plus_micros(-1))
    }

    fn get_time_zone(&mut self) -> Result<Option<TimeZone>> {
        Ok(Some(self.timezone.clone().unwrap_or(TimeZone::UTC)))
    }

    fn check_prerequisites(
        &mut self,
        _captured_tables: &[CapturedTable],
        _tables: &[&Table],
    ) -> Result<Vec<Diagnostic>> {
        if self.is_in_wal_mode()? {
            return Ok(vec![Diagnostic::ok("the source is in WAL mode, so reading blocks no writer")]);
        }
        let text = "the source is not in WAL mode, so reading would block writers";
        Ok(vec![Diagnostic::new(Severity::Risk, text, "run `nightload setup`")])
    }

    fn read_table_tokens(&mut self, tables: &[&Table]) -> Result<Vec<Vec<String>>> {
        Ok(vec![unlogged::read_database_tokens(&self.sqlite)?; tables.len()])
    }

    fn open_snapshot(&mut self, _tables: &[&Table], _readers: usize) -> Result<Snapshot> {
        let reader = Sqlite::open(&self.sqlite.path, false)?;
        reader.db.execute_batch("BEGIN").map_err(convert_error)?;
        let watermark = Watermark {
            position: read_last_position(&reader, &self.names)?.to_position()?,
            time: self.get_current_time()?,
        };
        Ok(Snapshot { readers: vec![Box::new(reader)], exact: Some(watermark) })
    }

    fn split_table(&mut self, table: &Table, _key: &[Column]) -> Result<Vec<String>> {
        let name = SqliteDialect.render_table_name(&table.name);
        // VACUUM may renumber a rowid, but never one that is the declared key.
        let Some(column) = table.columns.iter().find(|column| column.identity) else { return Ok(vec![name]) };
        let column = SqliteDialect.quote_identifier(&column.name);
        let next_bound_query =
            format!("SELECT {column} FROM {name} WHERE {column} >= ?1 ORDER BY 1 LIMIT 1 OFFSET {ROWS_PER_CHUNK}");
        let mut bounds = Vec::new();
        let mut last = i64::MIN;
        while let Some(row) = self.sqlite.query(&next_bound_query, [last])?.pop() {
            last = row.parse(0)?;
            bounds.push(last.to_string());
        }
        Ok(build_range_chunks(&name, &column, &bounds))
    }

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

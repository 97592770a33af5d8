//! PostgreSQL as a source, by logical decoding with the built-in `pgoutput` plug-in. This module implements `Source`;
//! `change_log` and `capture_admin` implement the other two traits.
//!
//! Invariant: on a primary, all readers of a copy share one exported snapshot, which the returned position describes
//! exactly.

mod backlog;
mod capture_admin;
mod change_log;
mod check;
mod decode;
mod failover;
mod fingerprint;
mod former_columns;
mod generated;
mod identity;
mod layout;
mod locks;
mod partitions;
mod pgoutput;
mod position;
mod publication;
mod slices;
mod slot;
mod state;
mod stream;
mod walsender;

use jiff::tz::TimeZone;
use nightload_core::connector::{
    CaptureAdmin, CapturedTable, ChangeLog, Connection, ConnectionString, CursorWatermark, Snapshot, Source,
    SourceSettings, build_range_chunks,
};
use nightload_core::model::{Column, DateTimeValue, Diagnostic, Table, Watermark};
use nightload_core::sql::Dialect;
use nightload_core::{Error, Result};
use position::{PostgresPosition, SnapshotVisibility};
use state::PostgresSource;

use super::client::{DatabaseSettings, Postgres, build_leaf_relation};
use super::dialect::PostgresDialect;

/// Pages of 8 KiB: enough to make a chunk's overhead small, and little to repeat after a crash.
const CHUNK_PAGES: u64 = 4096;
const MAX_CHUNK_COUNT: u64 = 2000;

pub fn open(connection_string: &ConnectionString, settings: SourceSettings) -> Result<Box<dyn Source>> {
    let mut postgres = Postgres::connect(connection_string)?;
    // A commit that marks the end of the log need not wait for a standby. A slice up to `work_mem` stays in memory.
    postgres
        .execute("SET default_transaction_read_only = off; SET synchronous_commit = local; SET work_mem = '64MB'")?;
    postgres.database_settings = Some(DatabaseSettings::read(&mut postgres.client, connection_string)?);
    Ok(Box::new(PostgresSource {
        postgres,
        connection_string: connection_string.clone(),
        settings,
        stream: None,
        may_stream: false,
        evaluation_connection: None,
        pinned_copy: None,
        consumed_copy: None,
        pooled_session: None,
        replication_failed_at: None,
    }))
}

impl Source for PostgresSource {
    fn connection(&mut self) -> &mut dyn Connection {
        &mut self.postgres
    }

    fn get_identity(&mut self) -> Result<String> {
        self.postgres.get_identity()
    }

    fn get_current_time(&mut self) -> Result<DateTimeValue> {
        self.postgres.query_row("SELECT clock_timestamp()")?.parse_instant(0)
    }

    fn get_time_zone(&mut self) -> Result<Option<TimeZone>> {
        let database_zone = || TimeZone::get(&self.postgres.database_settings.as_ref()?.time_zone).ok();
        Ok(self.settings.timezone.clone().or_else(database_zone))
    }

    fn check_prerequisites(&mut self, captured_tables: &[CapturedTable], tables: &[&Table]) -> Result<Vec<Diagnostic>> {
        let mut diagnostics = Vec::new();
        if !captured_tables.is_empty() {
            diagnostics.extend(check::check_server(&mut self.postgres, &self.settings.capture)?);
            diagnostics.extend(check::check_replica_identities(&mut self.postgres, captured_tables)?);
            let conflicts = identity::find_conflicts(&mut self.postgres, &self.settings.capture, captured_tables)?;
            diagnostics.extend(conflicts.iter().filter_map(identity::Conflict::to_diagnostic));
        }
        diagnostics.extend(check::check_privileges(&mut self.postgres, tables)?);
        Ok(diagnostics)
    }

    fn read_table_tokens(&mut self, tables: &[&Table]) -> Result<Vec<Vec<String>>> {
        fingerprint::read_table_tokens(&mut self.postgres, tables)
    }

    fn open_snapshot(&mut self, tables: &[&Table], reader_count: usize) -> Result<Snapshot> {
        publication::wait_for_earlier_writers(&mut self.postgres, &self.settings.capture, tables)?;
        // A commit that waits for a synchronous standby is in the log, and may be loaded, before any snapshot sees it.
        // This commit waits behind it.
        self.postgres.execute(&format!(
            "SET LOCAL synchronous_commit TO DEFAULT;
             SELECT pg_logical_emit_message(true, 'nightload', '') FROM pg_replication_slots
             WHERE slot_name = '{}' AND current_setting('synchronous_standby_names') <> '' AND NOT pg_is_in_recovery()",
            self.settings.capture
        ))?;
        let connections = (0..reader_count.max(1)).map(|_| Postgres::connect(&self.connection_string));
        let mut connections = connections.collect::<Result<Vec<_>>>()?;
        let exported = locks::begin_snapshot(&mut self.postgres, &mut connections, tables)?;
        let connections = connections.into_iter().map(|reader| Box::new(reader) as Box<dyn Connection>).collect();
        // A standby's snapshot does not list the transactions that are still open.
        if exported.is_true(3) {
            return Ok(Snapshot { readers: connections, exact: None });
        }
        let end: PostgresPosition = self.get_end_position(&[], true)?.position.state()?;
        let position = PostgresPosition {
            snapshot: Some(SnapshotVisibility::parse(exported.get_text(1), end.lsn)?),
            lsn: position::Lsn(0),
            ..end
        };
        Ok(Snapshot {
            readers: connections,
            exact: Some(Watermark { position: position.to_position()?, time: exported.parse_instant(2)? }),
        })
    }

    fn split_table(&mut self, table: &Table, _key: &[Column]) -> Result<Vec<String>> {
        let name = PostgresDialect.render_table_name(&table.name);
        // Before version 14, each page range would scan the whole table. A small table is not worth a size query.
        if table.is_view
            || self.postgres.client.get_server_version() < 140_000
            || (1..CHUNK_PAGES).contains(&table.estimated_rows)
        {
            return Ok(vec![name]);
        }
        let row = self.postgres.query_row(&format!(
            "SELECT coalesce(max(pages), 0), coalesce(sum(pages), 0)
             FROM (SELECT pg_relation_size(leaf.oid) / 8192 AS pages FROM {}) AS sizes",
            build_leaf_relation([table])
        ))?;
        let max_page_count: u64 = row.parse(0)?;
        let total_page_count: u64 = row.parse(1)?;
        let count = total_page_count.div_ceil(CHUNK_PAGES).clamp(1, MAX_CHUNK_COUNT);
        let bounds: Vec<_> = (1..count).map(|index| format!("'({},0)'", max_page_count * index / count)).collect();
        Ok(build_range_chunks(&name, "ctid", &bounds))
    }

    fn get_cursor_watermark(&mut self, cursor: &Column) -> Result<Option<CursorWatermark>> {
        if !cursor.ty.is_date_or_timestamp() {
            return Err(Error::setup(
                format!("the cursor `{}` is not a date or time", cursor.name),
                "name a column that is",
            ));
        }
        let row = self.postgres.query_row(
            "SELECT (SELECT min(xact_start) FROM pg_stat_activity WHERE datname = current_database() AND backend_type <> 'autovacuum worker')
             , pg_has_role('pg_read_all_stats', 'USAGE') AND current_setting('track_activities')::bool
               AND NOT pg_is_in_recovery() AND NOT EXISTS (SELECT FROM pg_prepared_xacts)",
        )?;
        row.is_true(1).then(|| row.parse_instant(0).map(CursorWatermark::Time)).transpose()
    }

    fn change_log(&mut self) -> Option<&mut dyn ChangeLog> {
        Some(self)
    }

    fn capture_admin(&mut self) -> Option<&mut dyn CaptureAdmin> {
        Some(self)
    }
}

//! A PostgreSQL session, which implements `Connection`.
//!
//! Invariant: the session's settings fix the text form of every value, whatever the server's defaults are.

use nightload_core::connector::{Connection, ConnectionString, Record, RowSink, Scan, ScanSink, TableUsage};
use nightload_core::model::{Column, Diagnostic, Row, Table, TableName, Type, WireFormat};
use nightload_core::sql::{Dialect, Renderer, Select, join_list, try_join};
use nightload_core::{Error, Result};

use super::database_settings::{self, DatabaseSettings};
use super::libpq::{Client, CopyOutput};
use super::watchdog::{self, Watchdog};
use super::{catalog, lock_table, pooler};
use crate::postgres::dialect::PostgresDialect;

const MIN_SERVER_VERSION: i32 = 130_000;

pub const COPY_HEADER: &[u8] = b"PGCOPY\n\xFF\r\n\0\0\0\0\0\0\0\0\0";
pub const COPY_TRAILER: &[u8] = b"\xFF\xFF";

/// Fixes the text form of values, and disables timeouts that a long load would exceed. Without row security, a policy
/// that would hide rows raises an error instead. Settings that the server's version lacks are skipped.
const SESSION_SETTINGS_QUERY: &str = "
    SELECT set_config(name, value, false) FROM (VALUES
        ('DateStyle', 'ISO, YMD'), ('IntervalStyle', 'postgres'), ('TimeZone', 'UTC'), ('extra_float_digits', '3'),
        ('bytea_output', 'hex'), ('lc_monetary', 'C'), ('standard_conforming_strings', 'on'), ('row_security', 'off'),
        ('jit', 'off'), ('client_min_messages', 'warning'), ('default_transaction_isolation', 'read committed'),
        ('statement_timeout', '0'), ('idle_in_transaction_session_timeout', '0'), ('idle_session_timeout', '0'),
        ('transaction_timeout', '0'), ('tcp_keepalives_idle', '20'), ('tcp_keepalives_interval', '10'),
        ('tcp_keepalives_count', '4'), ('array_nulls', 'on'), ('xmloption', 'content'),
        ('transform_null_equals', 'off'), ('quote_all_identifiers', 'off'),
        ('client_encoding', CASE current_setting('server_encoding') WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END)
    ) AS required (name, value) WHERE current_setting(name, true) IS NOT NULL";

pub fn accepts(connection_string: &str) -> bool {
    let connection_string = connection_string.to_lowercase();
    let keys = ["host", "hostaddr", "dbname", "service", "user", "port"];
    match connection_string.split_once("://").filter(|(scheme, _)| !scheme.contains('=')) {
        Some((scheme, _)) => ["postgres", "postgresql"].contains(&scheme),
        None => {
            !connection_string.contains(';')
                && connection_string.split([' ', '\t', '=']).any(|word| keys.contains(&word))
        }
    }
}

pub struct Postgres {
    pub client: Client,
    /// Set on a source's connection, whose columns are then described by what their values mean.
    pub database_settings: Option<DatabaseSettings>,
    /// Whether a pooler will give the server session to another client after us.
    pub is_pooled: bool,
    schema: Option<String>,
}

impl Postgres {
    pub fn connect(connection_string: &ConnectionString) -> Result<Self> {
        Self::connect_with(connection_string, &[])
    }

    pub fn connect_with(connection_string: &ConnectionString, options: &[(&str, &str)]) -> Result<Self> {
        let mut connection = Client::connect(connection_string, &[&[("client_encoding", "UTF8")], options].concat())?;
        if connection.get_server_version() < MIN_SERVER_VERSION {
            return Err(Error::setup("this server is older than PostgreSQL 13", "upgrade it"));
        }
        // A pooler never shares a replication connection.
        let is_replication = options.iter().any(|(key, _)| *key == "replication");
        let is_pooled = !is_replication && pooler::detect_pooler(&mut connection, connection_string)?;

        let session_query = Watchdog::build_session_query(connection.get_backend_pid());
        let results =
            connection.query_results(&format!("SELECT current_schema(); {SESSION_SETTINGS_QUERY}; {session_query}"))?;
        let schema = results.iter().flatten().next().and_then(|row| row.get_optional(0)).map(str::to_owned);
        connection.watchdog.watch_session(connection_string, results.last().and_then(|rows| rows.first()));
        watchdog::terminate_closed_sessions(connection_string, |sql| connection.query_results(sql).map(drop))?;
        Ok(Self { client: connection, is_pooled, database_settings: None, schema })
    }

    /// Returns the time at which the server started, in seconds since 1970.
    pub fn get_start_time(&mut self) -> Result<String> {
        Ok(self.query_row("SELECT extract(epoch FROM pg_postmaster_start_time())")?.get_text(0).to_owned())
    }

    /// Identifies the cluster and the database in it.
    pub fn get_identity(&mut self) -> Result<String> {
        let row = self.query_row("SELECT system_identifier || '/' || current_database() FROM pg_control_system()")?;
        Ok(row.get_text(0).to_owned())
    }

    /// The rows of each statement in `sql`.
    pub fn query_results(&mut self, sql: &str) -> Result<Vec<Vec<Record>>> {
        self.client.query_results(sql)
    }

    /// The rows of the last statement in `sql`.
    pub fn query(&mut self, sql: &str) -> Result<Vec<Record>> {
        Ok(self.query_results(sql)?.pop().unwrap_or_default())
    }

    pub fn query_row(&mut self, sql: &str) -> Result<Record> {
        self.query(sql)?.pop().ok_or_else(|| Error::failed("the server gave no answer to a query that has one"))
    }

    pub fn execute(&mut self, sql: &str) -> Result<()> {
        self.query_results(sql).map(drop)
    }

    /// Streams the rows of `query` in binary.
    pub fn copy_out(&mut self, query: &str, sink: &mut RowSink<'_>) -> Result<()> {
        self.start_copy_out(query)?;
        self.finish_copy_out(sink)
    }

    /// Sends `query` without waiting for its rows, which `finish_copy_out` reads.
    pub fn start_copy_out(&mut self, query: &str) -> Result<()> {
        self.client.send_query(&render_copy_out(query))
    }

    pub fn finish_copy_out(&mut self, sink: &mut RowSink<'_>) -> Result<()> {
        self.read_copied_rows(sink)?;
        self.skip_replies()
    }

    /// Reads the replies to one COPY.
    fn read_copied_rows(&mut self, sink: &mut RowSink<'_>) -> Result<()> {
        self.client.read_reply()?;
        let mut header_length = COPY_HEADER.len();
        // Each message holds one row. The first one also holds the header.
        while let CopyOutput::Data(message) = self.client.get_copy_data(true)? {
            match message.bytes().get(std::mem::take(&mut header_length)..) {
                None | Some([] | COPY_TRAILER) => {}
                Some(row) => sink(Row::new(row))?,
            }
        }
        self.client.read_reply().map(drop)
    }

    /// Reads the replies to a COPY of a query from `render_scan`.
    fn read_scanned_rows(&mut self, columns: &[Column], sink: &mut RowSink<'_>) -> Result<()> {
        if columns.iter().all(|column| column.wire_format == WireFormat::Standard) {
            return self.read_copied_rows(sink);
        }
        let mut buffer = Vec::new();
        self.read_copied_rows(&mut |row| database_settings::convert_row(row, columns, &mut buffer, sink))
    }

    fn skip_replies(&mut self) -> Result<()> {
        while self.client.read_reply()?.is_some() {}
        Ok(())
    }
}

impl Connection for Postgres {
    fn check_lock_capacity(&mut self, role: &str, tables: &[TableUsage]) -> Result<Option<Diagnostic>> {
        lock_table::check_lock_capacity(&mut self.client, role, tables)
    }

    fn dialect(&self) -> &'static dyn Dialect {
        &PostgresDialect
    }

    fn get_default_schema(&mut self) -> Result<String> {
        Ok(self.schema.clone().unwrap_or_else(|| "public".to_owned()))
    }

    fn list_tables(&mut self) -> Result<Vec<TableName>> {
        catalog::list_tables(&mut self.client)
    }

    fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        let mut tables = catalog::describe_tables(&mut self.client, names)?;
        if let Some(settings) = &self.database_settings {
            for column in tables.iter_mut().flatten().flat_map(|table| &mut table.columns) {
                settings.apply_to_column(column);
            }
        }
        Ok(tables)
    }

    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
        self.start_copy_out(&render_scan(columns, from)?)?;
        self.read_scanned_rows(columns, sink)?;
        self.skip_replies()
    }

    fn execute_scans(&mut self, scans: &[Scan], sink: &mut ScanSink<'_>) -> Result<()> {
        if scans.is_empty() {
            return Ok(());
        }
        let sql = try_join(scans, ";\n", |scan| Ok(render_copy_out(&render_scan(&scan.columns, &scan.from)?)))?;
        self.client.send_query(&sql)?;
        for (index, scan) in scans.iter().enumerate() {
            let result = self.read_scanned_rows(&scan.columns, &mut |row| sink(index, row));
            result.map_err(|error| error.add_context(&scan.table))?;
        }
        self.skip_replies()
    }
}

fn render_copy_out(query: &str) -> String {
    format!("COPY ({query}) TO STDOUT (FORMAT binary)")
}

fn render_scan(columns: &[Column], from: &Select) -> Result<String> {
    let from = Renderer(&PostgresDialect).render_from(from)?;
    let select_list = join_list(columns, |column| match column.wire_format {
        WireFormat::ScaledMoney(_) => format!("CAST({} AS text)", PostgresDialect.quote_identifier(&column.name)),
        _ => render_encoded_value(&PostgresDialect.quote_identifier(&column.name), column),
    });
    Ok(format!("SELECT {select_list} FROM {from}"))
}

/// SQL that gives `value` in the encoding of `column`.
pub fn render_encoded_value(value: &str, column: &Column) -> String {
    if column.engine.is_empty() {
        format!("CAST({value} AS {})", PostgresDialect.map_column(column, false).native)
    } else if column.ty == Type::Other {
        // A cast to text is not always the form that the log has.
        format!("CASE WHEN num_nulls({value}) = 0 THEN format('%s', {value}) END")
    } else {
        value.to_owned()
    }
}

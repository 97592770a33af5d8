//! A SQL Server session, which implements `Connection`.
//!
//! Invariant: the session's `SET` options are nightload's own, whatever the server's defaults are.

use nightload_core::connector::{Connection, ConnectionString, Record, RowSink, Scan, ScanSink};
use nightload_core::model::{Column, Row, Table, TableName};
use nightload_core::sql::{Dialect, Renderer, Select, join_list};
use nightload_core::{Error, ErrorKind, Result};

use super::catalog;
use super::options::parse_options;
use super::tds::Client;
use crate::sqlserver::dialect::{SqlServerDialect, quote_text};
use crate::sqlserver::types::NativeType;

/// Filtered indexes and indexed views refuse writes under other settings, and a smaller TEXTSIZE truncates values
/// silently.
const SESSION_SETTINGS_QUERY: &str = "
    SET ANSI_NULLS, ANSI_PADDING, ANSI_WARNINGS, ARITHABORT, CONCAT_NULL_YIELDS_NULL, QUOTED_IDENTIFIER ON;
    SET NUMERIC_ROUNDABORT OFF; SET IMPLICIT_TRANSACTIONS OFF; SET NOCOUNT OFF; SET TEXTSIZE 2147483647;
    SELECT SCHEMA_NAME(), DB_NAME(), USER_NAME(), CAST(SERVERPROPERTY('ProductVersion') AS nvarchar(128)),
           CAST(SERVERPROPERTY('EngineEdition') AS int), snapshot_isolation_state, is_read_committed_snapshot_on,
           @@SPID, @@SERVERNAME
    FROM sys.databases WHERE name = DB_NAME()";

/// Major versions.
pub const VERSION_2016: u32 = 13;
pub const VERSION_2022: u32 = 16;

pub const READ_COMMITTED: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED";
pub const SNAPSHOT: &str = "SET TRANSACTION ISOLATION LEVEL SNAPSHOT";

/// A batch of scans takes no further query once it has this length.
const SCAN_BATCH_CHARACTERS: usize = 16_000;

pub struct SqlServer {
    pub client: Client,
    /// `@@SERVERNAME`, which tells the replicas of an availability group apart.
    pub server_name: String,
    pub database: String,
    pub user: String,
    /// Major, minor and build.
    pub version: [u32; 3],
    /// `SERVERPROPERTY('EngineEdition')`.
    pub edition: u8,
    pub allows_snapshot: bool,
    pub reads_committed_snapshot: bool,
    schema: String,
}

impl SqlServer {
    pub fn connect(connection_string: &ConnectionString) -> Result<Self> {
        let mut connection = Client::connect(parse_options(connection_string)?)?;
        let row = connection.query_row(SESSION_SETTINGS_QUERY)?;
        connection.watchdog.watch_session(row.parse(7)?, row.get_text(8));
        let mut numbers = row.get_text(3).split('.').map(|number| number.parse().unwrap_or(0));
        let version = [(); 3].map(|()| numbers.next().unwrap_or(0));
        if version[0] < 11 {
            return Err(Error::setup("this server is older than SQL Server 2012", "upgrade it"));
        }
        Ok(Self {
            client: connection,
            schema: row.get_optional(0).unwrap_or("dbo").to_owned(),
            server_name: row.get_text(8).to_owned(),
            database: row.get_text(1).to_owned(),
            user: row.get_text(2).to_owned(),
            version,
            edition: row.parse(4)?,
            allows_snapshot: row.is_true(5),
            reads_committed_snapshot: row.is_true(6),
        })
    }

    /// Azure SQL Database or Managed Instance, which have every feature whatever version they report.
    pub fn is_azure(&self) -> bool {
        matches!(self.edition, 5 | 8)
    }

    pub fn has_features_of(&self, major_version: u32) -> bool {
        self.version[0] >= major_version || self.is_azure()
    }

    /// The statement after which reads take no locks. It is empty if they take none anyway, or cannot avoid them.
    pub fn get_isolation_statement(&self) -> &'static str {
        if self.allows_snapshot && !self.reads_committed_snapshot { SNAPSHOT } else { "" }
    }

    /// A statement that runs `query` on row versions, if the database allows that. The isolation level ends with it.
    pub fn build_versioned_read(&self, query: &str) -> String {
        format!("EXEC sp_executesql {};\n", quote_text(&format!("{}\n{query}", self.get_isolation_statement())))
    }

    /// Identifies the server, or its availability group, and the database in it.
    pub fn get_identity(&mut self) -> Result<String> {
        let row = self.client.query_row(
            "SELECT CAST(SERVERPROPERTY('ServerName') AS nvarchar(256)), group_database_id
             FROM sys.databases WHERE name = DB_NAME()",
        )?;
        // In an availability group the server name changes with each failover. On Azure it does not.
        let group_id = row.get_optional(1).filter(|_| !self.is_azure());
        Ok(format!("{}/{}", group_id.unwrap_or(row.get_text(0)), self.database))
    }

    /// Like `Connection::scan_rows`, with a statement before and after the query.
    pub fn scan_with_statements(
        &mut self,
        [before, after]: [&str; 2],
        columns: &[Column],
        from: &str,
        sink: &mut RowSink<'_>,
    ) -> Result<()> {
        self.client.send_batch(format!("{before}\n{}\n{after}", render_scan(columns, from)))?;
        self.read_scanned_rows(columns, sink)?;
        self.skip_replies()
    }

    /// Like `Connection::execute_scans`, with a statement before and after the queries of each batch.
    pub fn execute_scans_with_statements(
        &mut self,
        [before, after]: [&str; 2],
        scans: &[Scan],
        sink: &mut ScanSink<'_>,
    ) -> Result<()> {
        let mut sent_count = 0;
        while sent_count < scans.len() {
            let first_index = sent_count;
            let mut queries = String::new();
            while let Some(scan) = scans.get(sent_count).filter(|_| queries.len() < SCAN_BATCH_CHARACTERS) {
                queries += &render_scan(&scan.columns, &Renderer(&SqlServerDialect).render_from(&scan.from)?);
                sent_count += 1;
            }
            // The reply to the first query comes with sending the batch.
            let sent = self.client.send_batch(format!("{before}\n{queries}\n{after}"));
            sent.map_err(|error| error.add_context(&scans[first_index].table))?;
            for (index, scan) in scans.iter().enumerate().take(sent_count).skip(first_index) {
                let result = self.read_scanned_rows(&scan.columns, &mut |row| sink(index, row));
                result.map_err(|error| error.add_context(&scan.table))?;
            }
            self.skip_replies()?;
        }
        Ok(())
    }

    fn read_scanned_rows(&mut self, columns: &[Column], sink: &mut RowSink<'_>) -> Result<()> {
        if !self.client.next_rows()? {
            return Err(Error::failed("the server gave no result for a query"));
        }
        let mut row = Vec::new();
        while self.client.next_row(columns, &[0], &mut row)? {
            sink(Row::new(&row))?;
        }
        Ok(())
    }

    fn skip_replies(&mut self) -> Result<()> {
        while self.client.next_rows()? {}
        Ok(())
    }

    /// Takes an application lock until the connection ends. Returns false if another session still holds it after the
    /// timeout.
    pub fn try_lock(&mut self, name: &str, timeout_milliseconds: u32) -> Result<bool> {
        // The procedure raises no error when it fails.
        let row = self.client.query_row(&format!(
            "DECLARE @result int;
             EXEC @result = sp_getapplock @Resource = {}, @LockMode = 'Exclusive', @LockOwner = 'Session',
                                          @LockTimeout = {timeout_milliseconds};
             SELECT @result",
            quote_text(name)
        ))?;
        match row.parse(0)? {
            0 | 1 => Ok(true),
            -1 => Ok(false),
            code => Err(Error::transient(format!("sp_getapplock failed with the code {code}"))),
        }
    }

    /// The rows of a query that we can do without, or `None` if the login may not run it.
    pub fn query_if_permitted(&mut self, sql: &str) -> Result<Option<Vec<Record>>> {
        match self.client.query(sql) {
            Err(error) if error.kind == ErrorKind::Setup => Ok(None),
            result => result.map(Some),
        }
    }
}

impl Connection for SqlServer {
    fn dialect(&self) -> &'static dyn Dialect {
        &SqlServerDialect
    }

    fn get_default_schema(&mut self) -> Result<String> {
        Ok(self.schema.clone())
    }

    fn list_tables(&mut self) -> Result<Vec<TableName>> {
        catalog::list_tables(&mut self.client)
    }

    fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        let has_temporal_tables = self.has_features_of(VERSION_2016);
        catalog::describe_tables(&mut self.client, names, has_temporal_tables)
    }

    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
        let from = &Renderer(self.dialect()).render_from(from)?;
        self.scan_with_statements(["", ""], columns, from, sink)
    }

    fn execute_scans(&mut self, scans: &[Scan], sink: &mut ScanSink<'_>) -> Result<()> {
        self.execute_scans_with_statements(["", ""], scans, sink)
    }
}

fn render_scan(columns: &[Column], from: &str) -> String {
    let select_list =
        join_list(columns, |column| render_encoded_value(&SqlServerDialect.quote_identifier(&column.name), column));
    format!("SELECT {select_list} FROM {from};")
}

/// SQL that gives `value` in a form that reads as `column`.
pub fn render_encoded_value(value: &str, column: &Column) -> String {
    match NativeType::from_column(column) {
        NativeType::Clr => format!("CAST({value} AS varbinary(max))"),
        NativeType::Xml | NativeType::Newer => format!("CAST({value} AS nvarchar(max))"),
        _ => value.to_owned(),
    }
}

/// The condition that the login may read the server's management views. An unknown permission gives NULL.
pub const CAN_VIEW_SERVER_STATE: &str = "(HAS_PERMS_BY_NAME(NULL, NULL, 'VIEW SERVER STATE') = 1
    OR HAS_PERMS_BY_NAME(NULL, NULL, 'VIEW SERVER PERFORMANCE STATE') = 1)";

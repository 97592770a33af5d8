//! Reads the source tables themselves, for snapshots and polling.
//!
//! Invariant: reads see only committed rows, and lose any deadlock with the application.

use nightload_core::connector::{Connection, ConnectionString, CursorWatermark, RowSink, Scan, ScanSink};
use nightload_core::model::{Column, Table, TableName, Value};
use nightload_core::sql::{Dialect, Renderer, Select};
use nightload_core::{Error, Result};

use super::metadata::CaptureMetadata;
use crate::sqlserver::client::types::NativeType;
use crate::sqlserver::client::{READ_COMMITTED, SNAPSHOT, SqlServer, SqlServerDialect};

/// A connection with the lowest deadlock priority, which uses row versions where the database allows it.
pub struct TableReader {
    pub server: SqlServer,
}

impl TableReader {
    pub fn connect(connection_string: &ConnectionString) -> Result<Self> {
        let mut server = SqlServer::connect(connection_string)?;
        server.client.execute("SET DEADLOCK_PRIORITY -10")?;
        Ok(Self { server })
    }

    pub fn get_cursor_watermark(&mut self, cursor: &Column) -> Result<Option<CursorWatermark>> {
        if NativeType::from_column(cursor) == NativeType::RowVersion {
            let mut cell = Vec::new();
            let from = "(SELECT MIN_ACTIVE_ROWVERSION() AS oldest) AS v";
            self.server.scan_rows(
                &[cursor.copy_without_constraints("oldest")],
                &Select::scan_native(from),
                &mut |row| Ok(Value::decode(row.cell(0), cursor)?.encode(cursor, &mut cell)?),
            )?;
            return Ok(Some(CursorWatermark::Cell(
                cell,
                CaptureMetadata::read(&mut self.server, false)?.fork.unwrap_or_default(),
            )));
        }
        if !cursor.ty.is_date_or_timestamp() {
            let cause = format!("the cursor `{}` is not a date, a time or a rowversion", cursor.name);
            return Err(Error::setup(cause, "name a column that is"));
        }
        // Across a daylight saving change, a start time can be an hour off, so it is never taken to be later than now.
        let rows = self.server.query_if_permitted(
            "SELECT SYSUTCDATETIME(), DATEADD(minute, -DATEPART(tzoffset, SYSDATETIMEOFFSET()), MIN(a.transaction_begin_time))
             FROM sys.dm_tran_active_transactions a
             JOIN sys.dm_tran_database_transactions d ON d.transaction_id = a.transaction_id
             WHERE d.database_id = DB_ID() AND a.transaction_type IN (1, 4)",
        )?;
        let Some(row) = rows.iter().flatten().next() else { return Ok(None) };
        let now = row.parse_instant(0)?;
        let began = row.get_optional(1).map(|_| row.parse_instant(1)).transpose()?;
        let began = began
            .map(|began| if began > now.plus_micros(60_000_000) { began.plus_micros(-3_600_000_000) } else { began });
        // A smalldatetime is rounded to the nearest minute, and a datetime to a three-hundredth of a second.
        let rounding = if NativeType::from_column(cursor) == NativeType::SmallDateTime { 30_000_000 } else { 10_000 };
        Ok(Some(CursorWatermark::Time(began.map_or(now, |began| began.min(now)).plus_micros(-rounding))))
    }
}

impl Connection for TableReader {
    fn dialect(&self) -> &'static dyn Dialect {
        &SqlServerDialect
    }

    fn get_default_schema(&mut self) -> Result<String> {
        self.server.get_default_schema()
    }

    fn list_tables(&mut self) -> Result<Vec<TableName>> {
        self.server.list_tables()
    }

    fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        self.server.describe_tables(names)
    }

    /// Never NOLOCK, which can miss rows that no one wrote, and return rows that are then rolled back.
    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
        let from = &Renderer(self.dialect()).render_from(from)?;
        self.server.scan_with_statements(get_isolation_statements(&self.server), columns, from, sink)
    }

    fn execute_scans(&mut self, scans: &[Scan], sink: &mut ScanSink<'_>) -> Result<()> {
        self.server.execute_scans_with_statements(get_isolation_statements(&self.server), scans, sink)
    }
}

/// The statements before and after a query, with which it locks no rows if the database allows that.
fn get_isolation_statements(server: &SqlServer) -> [&'static str; 2] {
    let needs_snapshot = server.allows_snapshot && !server.reads_committed_snapshot;
    if needs_snapshot { [SNAPSHOT, READ_COMMITTED] } else { ["", ""] }
}

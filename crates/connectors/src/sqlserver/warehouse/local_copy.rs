//! Copies chunks of a source database on the warehouse's own instance, so that their rows do not leave the server.
//!
//! Invariant: the source is read by the source's own login and from row versions, so the copy sees what the loader
//! would see, and takes no lock on the application's rows.

use nightload_core::Result;
use nightload_core::connector::{ConnectionString, LocalCopy, LocalSource, Warehouse};
use nightload_core::model::{Column, TableName};
use nightload_core::sql::{Dialect, Query, Statement, render_column_list};

use super::{SqlServerWarehouse, TransactionState};
use crate::sqlserver::client::{SNAPSHOT, SqlServer};
use crate::sqlserver::dialect::{SqlServerDialect, quote_text};
use crate::sqlserver::types::{ENGINE, NativeType};

const AZURE_SQL_DATABASE: u8 = 5;

pub fn find_local_source(server: &mut SqlServer, address: &ConnectionString) -> Result<Option<LocalSource>> {
    // It has no queries across databases.
    if server.edition == AZURE_SQL_DATABASE {
        return Ok(None);
    }
    let mut source = SqlServer::connect(address)?;
    if !source.allows_snapshot && !source.reads_committed_snapshot {
        return Ok(None);
    }
    let query = format!("SELECT @@SERVERNAME, SUSER_SNAME(), DB_ID({})", quote_text(&source.database));
    if server.client.query_row(&query)?.0 != source.client.query_row(&query)?.0 || !shares_locks(server, &mut source)? {
        return Ok(None);
    }
    Ok(Some(LocalSource { needs_snapshot_isolation: !source.reads_committed_snapshot, database: source.database }))
}

/// A clone of a server has its names and ids. Only on the same instance does a lock of `source` exclude `server`.
fn shares_locks(server: &mut SqlServer, source: &mut SqlServer) -> Result<bool> {
    const LOCK_TIMED_OUT: &str = "-1";
    let resource = format!("nightload_probe_{:032x}", fastrand::u128(..));
    if !source.try_lock(&resource, 0)? {
        return Ok(false);
    }
    let procedures = format!("{}.sys", SqlServerDialect.quote_identifier(&source.database));
    let lock = format!("@Resource = {}, @LockOwner = 'Session'", quote_text(&resource));
    let rows = server.query_if_permitted(&format!(
        "DECLARE @result int;
         EXEC @result = {procedures}.sp_getapplock {lock}, @LockMode = 'Exclusive', @LockTimeout = 0;
         IF @result >= 0 EXEC {procedures}.sp_releaseapplock {lock};
         SELECT @result"
    ))?;
    Ok(rows.iter().flatten().any(|row| row.get_text(0) == LOCK_TIMED_OUT))
}

pub fn can_copy_locally(source_column: &Column, column: &Column) -> bool {
    let source_type = NativeType::from_column(source_column);
    source_column.engine == ENGINE
        && source_type != NativeType::Newer
        && source_type.get_substitute().unwrap_or(&source_column.native) == column.native
        && source_column.collation == column.collation
}

impl SqlServerWarehouse {
    pub(super) fn copy_chunk(&mut self, source: &LocalSource, copy: &LocalCopy<'_>) -> Result<u64> {
        let source_columns = render_column_list(&SqlServerDialect, copy.source_columns);
        let database = SqlServerDialect.quote_identifier(&source.database);
        let query = format!("SELECT {source_columns} FROM {database}.{}", copy.chunk);
        if !source.needs_snapshot_isolation || self.server.allows_snapshot {
            self.send_pending_begin()?;
            return self.insert_source_rows(source, copy.table, copy.columns, query);
        }

        // A snapshot transaction cannot write to a database that does not allow those, but it can write to tempdb.
        let buffer = TableName::new_temporary("nightload_chunk");
        let columns: Vec<_> = copy.columns.iter().map(|column| column.copy_without_constraints(&column.name)).collect();
        let state = std::mem::replace(&mut self.state, TransactionState::Idle);
        let creation = Statement::CreateTemporaryTable { table: buffer.clone(), columns, index: Vec::new() };
        self.execute_statements(&[creation])?;
        let row_count = self.insert_source_rows(source, &buffer, copy.columns, query)?;
        self.state = state;
        let query = format!("SELECT * FROM {}", SqlServerDialect.render_table_name(&buffer));
        self.execute_statements(&[build_insert(copy.table, copy.columns, query)])?;
        Ok(row_count)
    }

    fn insert_source_rows(
        &mut self,
        source: &LocalSource,
        table: &TableName,
        columns: &[Column],
        query: String,
    ) -> Result<u64> {
        let isolation = if source.needs_snapshot_isolation { format!("{SNAPSHOT}; ") } else { String::new() };
        let insert = SqlServerDialect.render_statement(&build_insert(table, columns, query))?;
        // The settings end with the EXEC.
        let batch = format!("SET DEADLOCK_PRIORITY -10; {isolation}{insert}; SELECT @@ROWCOUNT");
        self.server.client.query_row(&format!("EXEC ({})", quote_text(&batch)))?.parse(0)
    }
}

fn build_insert(table: &TableName, columns: &[Column], query: String) -> Statement {
    Statement::BulkInsert { table: table.clone(), columns: columns.to_vec(), query: Query::Native(query), joins: None }
}

//! SQL Server as a warehouse: bulk loads into #temp tables, and set-based statements in few batches.
//!
//! Invariant: after a statement of a transaction has failed, nothing but a rollback is sent.

mod batch;
mod bulk_load;
mod check;
mod dependents;
mod hooks;
mod instance;
mod local_copy;
mod parameters;
mod privileges;
mod schema_change;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use batch::BatchExecutor;
use nightload_core::connector::{
    Connection, ConnectionString, LoadSize, LocalCopy, LocalSource, RowSink, SavepointCommand, SavepointSupport, Scan,
    ScanSink, Warehouse, WarehouseSettings, WrittenTable,
};
use nightload_core::model::{Column, Diagnostic, Table, TableName};
use nightload_core::sql::{Dialect, FunctionKind, HookStatement, Select, Statement, TableKind};
use nightload_core::{Error, Result};

use super::client::{READ_COMMITTED, SNAPSHOT, SqlServer, describe_query, parse_options};
use super::dialect::{SqlServerDialect, render_drop_table, render_object_id};
use crate::common::DDL_LOCK_TIMEOUT;
use crate::common::temporary_tables::TemporaryTableCache;

const AGGREGATE_FUNCTIONS: &str = "approx_count_distinct avg checksum_agg count count_big cume_dist dense_rank \
    first_value grouping grouping_id lag last_value lead max min ntile percent_rank percentile_cont percentile_disc \
    rank row_number stdev stdevp string_agg sum var varp";
/// A plan is compiled again if its temporary table has been dropped, so up to this many outlive a commit.
const MAX_TEMPORARY_TABLES: usize = 256;
/// The values of `EngineEdition` that build indexes online: Enterprise, Azure SQL Database and Managed Instance.
const ONLINE_INDEX_EDITIONS: [u8; 3] = [3, 5, 8];

const VOLATILE_FUNCTIONS: &str = "app_name context_info crypt_gen_random current_date current_timestamp \
    current_user getdate getutcdate host_name ident_current min_active_rowversion newid newsequentialid openquery \
    openrowset original_login rand rowcount_big scope_identity session_context session_user suser_name suser_sname \
    sysdatetime sysdatetimeoffset system_user sysutcdatetime user_name";
const BUILT_IN_FUNCTIONS: [(&str, FunctionKind); 3] = [
    (AGGREGATE_FUNCTIONS, FunctionKind::Aggregate),
    (VOLATILE_FUNCTIONS, FunctionKind::Volatile),
    ("generate_series openjson string_split", FunctionKind::SetReturning),
];

pub fn open(address: &ConnectionString, _settings: &WarehouseSettings) -> Result<Box<dyn Warehouse>> {
    let mut server = SqlServer::connect(address)?;
    // Otherwise a failed statement would leave the transaction open for the checkpoint to commit in.
    server.client.execute("SET XACT_ABORT ON")?;
    Ok(Box::new(SqlServerWarehouse {
        server,
        data_source: parse_options(address)?.context.data_source,
        state: TransactionState::Idle,
        temporary_tables: TemporaryTableCache::default(),
        zone_tables: BTreeSet::new(),
    }))
}

struct SqlServerWarehouse {
    server: SqlServer,
    /// The server as the url names it.
    data_source: String,
    state: TransactionState,
    temporary_tables: TemporaryTableCache,
    /// The temporary tables of time zone offsets that are known to exist.
    zone_tables: BTreeSet<TableName>,
}

#[derive(Clone, Copy, PartialEq)]
enum TransactionState {
    Idle,
    /// BEGIN is sent with the next statement.
    BeginPending,
    Open,
    /// The server may have rolled back, and would then commit each further statement by itself.
    Failed,
}

impl SqlServerWarehouse {
    /// Runs `operation` unless the transaction has failed, and marks it as failed on an error.
    fn run_guarded<T>(&mut self, operation: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.state == TransactionState::Failed {
            return Err(Error::failed("the transaction has failed, and must be rolled back"));
        }
        let result = operation(self);
        if result.is_err() {
            self.zone_tables.clear();
            self.temporary_tables.invalidate_all_definitions();
        }
        if result.is_err() && self.state == TransactionState::Open {
            self.state = TransactionState::Failed;
        }
        result
    }

    /// The BEGIN that must precede the next statement, if any.
    fn take_pending_begin(&mut self) -> Option<&'static str> {
        if self.state != TransactionState::BeginPending {
            return None;
        }
        self.state = TransactionState::Open;
        Some("BEGIN TRANSACTION;\n")
    }

    fn send_pending_begin(&mut self) -> Result<&mut SqlServer> {
        if let Some(begin) = self.take_pending_begin() {
            self.server.client.execute(begin)?;
        }
        Ok(&mut self.server)
    }

    /// A hook may index, alter or drop a temporary table that it names.
    fn invalidate_temporary_tables_in(&mut self, hook: &str) {
        let is_named = |table: &&TableName| hook.contains(&SqlServerDialect.render_table_name(table));
        let tables: Vec<_> = self.temporary_tables.list_tables().filter(is_named).cloned().collect();
        tables.iter().for_each(|table| self.temporary_tables.invalidate_definition(table));
    }

    /// With `keeps_tables`, the temporary tables are emptied instead of dropped.
    fn end_transaction(&mut self, command: &str, keeps_tables: bool) -> Result<()> {
        if matches!(
            std::mem::replace(&mut self.state, TransactionState::Idle),
            TransactionState::Idle | TransactionState::BeginPending
        ) {
            return Ok(());
        }
        let mut sql = format!("{command}; {READ_COMMITTED}");
        if keeps_tables {
            for table in self.temporary_tables.list_filled_tables() {
                let name = SqlServerDialect.render_table_name(table);
                sql += &format!(";\nIF {} IS NOT NULL TRUNCATE TABLE {name}", render_object_id(table));
            }
            self.server.client.execute(&sql)?;
            self.temporary_tables.mark_all_empty();
            return Ok(());
        }
        self.zone_tables.clear();
        self.temporary_tables.invalidate_all_definitions();
        for table in self.temporary_tables.list_tables() {
            sql += &format!(";\n{}", render_drop_table(table));
        }
        self.server.client.execute(&sql)?;
        self.temporary_tables.clear();
        Ok(())
    }
}

impl Connection for SqlServerWarehouse {
    fn dialect(&self) -> &'static dyn Dialect {
        &SqlServerDialect
    }

    fn get_default_schema(&mut self) -> Result<String> {
        self.server.get_default_schema()
    }

    fn list_tables(&mut self) -> Result<Vec<TableName>> {
        self.run_guarded(|warehouse| warehouse.server.list_tables())
    }

    fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        self.run_guarded(|warehouse| warehouse.server.describe_tables(names))
    }

    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
        self.run_guarded(|warehouse| warehouse.server.scan_rows(columns, from, sink))
    }

    fn execute_scans(&mut self, scans: &[Scan], sink: &mut ScanSink<'_>) -> Result<()> {
        self.run_guarded(|warehouse| warehouse.server.execute_scans(scans, sink))
    }
}

/// An application lock's name is limited to 255 characters.
fn build_lock_resource(name: &str) -> String {
    format!("nightload_{:032x}", xxhash_rust::xxh3::xxh3_128(name.as_bytes()))
}

impl Warehouse for SqlServerWarehouse {
    fn get_identity(&mut self) -> Result<String> {
        self.server.get_identity()
    }

    fn list_instance_ids(&mut self) -> Result<Vec<String>> {
        instance::list_instance_ids(&mut self.server, &self.data_source)
    }

    fn try_acquire_lock(&mut self, name: &str) -> Result<bool> {
        self.server.try_lock(&build_lock_resource(name), 0)
    }

    fn is_lock_held(&mut self, name: &str) -> Result<bool> {
        let resource = build_lock_resource(name);
        let sql = format!("SELECT APPLOCK_TEST('public', N'{resource}', 'Exclusive', 'Session')");
        Ok(!self.server.client.query_row(&sql)?.is_true(0))
    }

    fn get_max_writers(&self) -> usize {
        4
    }

    fn begin_write(&mut self) -> Result<()> {
        self.state = TransactionState::BeginPending;
        Ok(())
    }

    fn begin_read(&mut self) -> Result<()> {
        self.state = TransactionState::Open;
        let level = if self.server.allows_snapshot { SNAPSHOT } else { READ_COMMITTED };
        self.run_guarded(|warehouse| warehouse.server.client.execute(&format!("{level}; BEGIN TRANSACTION")))
    }

    /// Without row versioning, a read waits for the rows that another session has written.
    fn set_lock_timeout(&mut self, timeout: Option<Duration>) -> Result<()> {
        let milliseconds = timeout.map_or(-1, |timeout| timeout.as_millis() as i64);
        self.run_guarded(|warehouse| warehouse.server.client.execute(&format!("SET LOCK_TIMEOUT {milliseconds}")))
    }

    fn execute_statements(&mut self, statements: &[Statement]) -> Result<Vec<u64>> {
        self.run_guarded(|warehouse| {
            let dropped = schema_change::list_dropped_targets(statements);
            let replacements = match dropped.is_empty() {
                true => Vec::new(),
                false => schema_change::prepare_replacements(warehouse.send_pending_begin()?, &dropped)?,
            };
            let row_counts = BatchExecutor::execute_statements(warehouse, statements)?;
            schema_change::finish_replacements(&mut warehouse.server, &replacements)?;
            Ok(row_counts)
        })
    }

    fn commit_transaction(&mut self) -> Result<()> {
        let keeps_tables = self.temporary_tables.list_tables().len() <= MAX_TEMPORARY_TABLES;
        self.run_guarded(|warehouse| warehouse.end_transaction("COMMIT TRANSACTION", keeps_tables))
    }

    fn roll_back_transaction(&mut self) -> Result<()> {
        self.end_transaction("IF @@TRANCOUNT > 0 ROLLBACK TRANSACTION", false)
    }

    fn get_savepoint_support(&self) -> SavepointSupport {
        SavepointSupport::Constraints
    }

    /// With XACT_ABORT, each error would roll back the whole transaction. If one does so anyway, the rollback to the
    /// savepoint fails too, and the transaction stays failed.
    fn execute_savepoint(&mut self, command: SavepointCommand, name: &str) -> Result<()> {
        let sql = match command {
            SavepointCommand::Create => format!("SAVE TRANSACTION {name}; SET XACT_ABORT OFF"),
            SavepointCommand::Release => "SET XACT_ABORT ON".to_owned(),
            SavepointCommand::RollBack => {
                self.state = TransactionState::Open;
                self.zone_tables.clear();
                self.temporary_tables.invalidate_all_definitions();
                format!("SET XACT_ABORT ON; ROLLBACK TRANSACTION {name}")
            }
        };
        self.run_guarded(|warehouse| warehouse.send_pending_begin()?.client.execute(&sql))
    }

    fn describe_query(&mut self, select: &str) -> Result<Vec<Column>> {
        self.run_guarded(|warehouse| describe_query(&mut warehouse.send_pending_begin()?.client, select))
    }

    fn compile_step(&mut self, statements: &[HookStatement]) -> Result<()> {
        self.run_guarded(|warehouse| hooks::compile_hook(warehouse.send_pending_begin()?, statements))
    }

    fn classify_functions(&mut self, names: &[String]) -> Result<HashMap<String, FunctionKind>> {
        // A table-valued function may read tables whose changes are not captured.
        let user_functions = self.run_guarded(|warehouse| {
            warehouse.server.client.query(
                "SELECT LOWER(name), type FROM sys.objects WHERE type IN ('AF', 'IF', 'TF', 'FT')
                 OR type IN ('FN', 'FS') AND OBJECTPROPERTY(object_id, 'IsDeterministic') = 0",
            )
        })?;
        let mut kinds = HashMap::new();
        for (list, kind) in BUILT_IN_FUNCTIONS {
            kinds.extend(list.split_whitespace().map(|name| (name.to_owned(), kind)));
        }
        for row in user_functions {
            let kind = if row.get_text(1) == "AF" { FunctionKind::Aggregate } else { FunctionKind::Volatile };
            kinds.insert(row.get_text(0).to_owned(), kind);
        }
        kinds.retain(|name, _| names.contains(name));
        Ok(kinds)
    }

    fn restrict_tables(&mut self, tables: &[(TableName, TableKind)]) -> Result<()> {
        let statements: Vec<_> =
            tables.iter().map(|(table, _)| privileges::render_restrict(table, &self.server.user)).collect();
        self.run_guarded(|warehouse| warehouse.server.client.execute(&statements.join(";\n")))
    }

    fn check_column_change(&mut self, table: &TableName, column: &Column) -> Result<()> {
        self.run_guarded(|warehouse| {
            dependents::require_no_bound_views(&mut warehouse.server.client, table, Some(&column.name))
        })
    }

    fn create_index_online(&mut self, statement: &Statement) -> Result<bool> {
        // An offline build lets reports read too, until its commit.
        let option = if ONLINE_INDEX_EDITIONS.contains(&self.server.edition) { " WITH (ONLINE = ON)" } else { "" };
        let sql = format!("{}{option}", SqlServerDialect.render_statement(statement)?);
        self.server.client.execute(&sql).map(|()| true)
    }

    fn find_local_source(&mut self, source: &ConnectionString) -> Result<Option<LocalSource>> {
        local_copy::find_local_source(&mut self.server, source)
    }

    fn can_copy_locally(&self, source_column: &Column, column: &Column) -> bool {
        local_copy::can_copy_locally(source_column, column)
    }

    fn copy_local_rows(&mut self, source: &LocalSource, copy: &LocalCopy<'_>) -> Result<u64> {
        self.run_guarded(|warehouse| warehouse.copy_chunk(source, copy))
    }

    fn prepare_trial(&mut self) -> Result<bool> {
        // A trial gives way to a load that is running.
        let settings = format!("SET DEADLOCK_PRIORITY -10; SET LOCK_TIMEOUT {}", DDL_LOCK_TIMEOUT.as_millis());
        self.server.client.execute(&settings).map(|()| true)
    }

    fn check_writes(&mut self, tables: &[WrittenTable]) -> Result<Vec<Diagnostic>> {
        check::check_writes(&mut self.server, tables)
    }

    fn check_table_support(&mut self, tables: &[Table]) -> Result<Vec<Diagnostic>> {
        check::check_table_support(&mut self.server, tables)
    }

    fn check_capacity(&mut self, size: LoadSize) -> Result<Vec<Diagnostic>> {
        check::check_capacity(&mut self.server, size)
    }

    fn check_privileges(&mut self, schemas: &[&str]) -> Result<Vec<Diagnostic>> {
        privileges::check_privileges(&mut self.server, schemas)
    }
}

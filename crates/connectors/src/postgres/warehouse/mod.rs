//! PostgreSQL as a warehouse: binary COPY, and many statements in one round trip.
//!
//! Invariant: a commit is reported only if it is durable, and no statement of its transaction has failed.

mod batch;
mod bulk_load;
mod dependents;
mod hooks;
mod parallel_query;
mod privileges;
mod schema_change;
mod snapshots;
mod write_check;

use std::collections::HashMap;

use nightload_core::Result;
use nightload_core::connector::{
    AddressRanges, Connection, ConnectionString, RUNS_TABLE, Record, RowSink, SavepointCommand, SavepointSupport, Scan,
    ScanSink, TableUsage, Warehouse, WarehouseSettings, WrittenTable,
};
use nightload_core::model::{Column, Diagnostic, Severity, Table, TableName};
use nightload_core::sql::{Dialect, FunctionKind, HookStatement, JoinHint, Select, Statement, TableKind, join_list};
use parallel_query::SHARED_HASH_SETTINGS;
use schema_change::{SchemaChanges, is_schema_change, rehearse_alter_column};
use snapshots::RunLog;

use super::client::instance::list_instance_ids;
use super::client::{Postgres, describe_query};
use super::dialect::{PostgresDialect, quote_text};
use crate::common::temporary_tables::TemporaryTableCache;

/// Every commit empties every temporary table, so at most this many are kept for the next transaction.
const MAX_TEMPORARY_TABLES: usize = 64;

pub fn open(address: &ConnectionString, settings: &WarehouseSettings) -> Result<Box<dyn Warehouse>> {
    let mut postgres = Postgres::connect(address)?;
    // The source discards its log after a commit, so that must be durable. A dead loader's query must not hold its lock.
    // The default compression would take most of the time that large values cost.
    postgres.execute(&format!(
        "{} SET temp_buffers = '128MB'; SET maintenance_work_mem = '256MB';
         SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off';
         DO 'BEGIN SET client_connection_check_interval = 1000;
             EXCEPTION WHEN undefined_object OR invalid_parameter_value THEN END';
         SELECT set_config(name, 'lz4', false) FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)",
        parallel_query::render_private_hash_settings("SESSION")
    ))?;
    let schema = settings.schema.clone().map_or_else(|| postgres.get_default_schema(), Ok)?;
    let run_log =
        RunLog { table: TableName::new(schema, RUNS_TABLE), package: settings.package.clone().unwrap_or_default() };
    Ok(Box::new(PostgresWarehouse {
        postgres,
        pending_begin: None,
        join_hint: None,
        temporary_tables: TemporaryTableCache::default(),
        run_log,
        schema_changes: SchemaChanges::default(),
    }))
}

struct PostgresWarehouse {
    postgres: Postgres,
    /// A BEGIN that is sent with the next statement.
    pending_begin: Option<&'static str>,
    join_hint: Option<JoinHint>,
    /// Reusing them keeps a loader that runs for weeks from bloating the catalog.
    temporary_tables: TemporaryTableCache,
    run_log: RunLog,
    schema_changes: SchemaChanges,
}

impl PostgresWarehouse {
    /// `sql` is not sent if the transaction's BEGIN never was.
    fn end_transaction(&mut self, sql: &str) -> Result<()> {
        self.join_hint = None;
        if self.pending_begin.take().is_some() { Ok(()) } else { self.postgres.execute(sql) }
    }
}

impl Connection for PostgresWarehouse {
    fn dialect(&self) -> &'static dyn Dialect {
        &PostgresDialect
    }

    fn get_default_schema(&mut self) -> Result<String> {
        self.postgres.get_default_schema()
    }

    fn list_tables(&mut self) -> Result<Vec<TableName>> {
        self.postgres.list_tables()
    }

    fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        self.postgres.describe_tables(names)
    }

    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
        self.postgres.scan_rows(columns, from, sink)
    }

    fn execute_scans(&mut self, scans: &[Scan], sink: &mut ScanSink<'_>) -> Result<()> {
        self.postgres.execute_scans(scans, sink)
    }

    fn check_lock_capacity(&mut self, role: &str, tables: &[TableUsage]) -> Result<Option<Diagnostic>> {
        self.postgres.check_lock_capacity(role, tables)
    }
}

/// Advisory locks are named by a `bigint`.
fn compute_lock_key(name: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(name.as_bytes()) >> 1
}

impl Warehouse for PostgresWarehouse {
    fn get_identity(&mut self) -> Result<String> {
        self.postgres.get_identity()
    }

    fn list_instance_ids(&mut self) -> Result<Vec<String>> {
        list_instance_ids(&mut self.postgres)
    }

    fn try_acquire_lock(&mut self, name: &str) -> Result<bool> {
        let key = compute_lock_key(name);
        Ok(self.postgres.query_row(&format!("SELECT pg_try_advisory_lock({key})"))?.is_true(0))
    }

    fn is_lock_held(&mut self, name: &str) -> Result<bool> {
        let key = compute_lock_key(name);
        let sql = format!(
            "SELECT EXISTS (SELECT FROM pg_locks AS l JOIN pg_database AS d ON d.oid = l.database
                            WHERE l.locktype = 'advisory' AND d.datname = current_database()
                              AND (l.classid::bigint << 32 | l.objid::bigint) = {key})"
        );
        Ok(self.postgres.query_row(&sql)?.is_true(0))
    }

    fn get_max_writers(&self) -> usize {
        8
    }

    fn begin_write(&mut self) -> Result<()> {
        // Net changes reach an adopted table in another order than the source made them.
        self.pending_begin = Some("BEGIN; SET CONSTRAINTS ALL DEFERRED;");
        Ok(())
    }

    fn begin_read(&mut self) -> Result<()> {
        self.postgres.execute(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {SHARED_HASH_SETTINGS} SELECT"))
    }

    fn supports_side_reads(&self) -> bool {
        true
    }

    fn begin_side_read(&mut self) -> Result<()> {
        self.pending_begin = Some("BEGIN; SET LOCAL lock_timeout = '2s';");
        Ok(())
    }

    fn execute_statements(&mut self, statements: &[Statement]) -> Result<Vec<u64>> {
        if !statements.iter().any(is_schema_change) {
            return self.execute_batch(statements);
        }
        if let Some(begin) = self.pending_begin.take() {
            self.postgres.execute(begin)?;
        }
        self.schema_changes.prepare(&mut self.postgres, statements, &self.run_log)?;
        let mut row_counts = Vec::new();
        for (index, statement) in statements.iter().enumerate() {
            if self.schema_changes.handles(statement) {
                row_counts.extend(self.execute_batch(&statements[row_counts.len()..index])?);
                self.schema_changes
                    .execute(&mut self.postgres, statement)
                    .map_err(|error| statement.add_table_context(error))?;
                row_counts.push(0);
            }
        }
        row_counts.extend(self.execute_batch(&statements[row_counts.len()..])?);
        Ok(row_counts)
    }

    fn commit_transaction(&mut self) -> Result<()> {
        std::mem::take(&mut self.schema_changes).finish(&mut self.postgres)?;
        // They are created with ON COMMIT DELETE ROWS.
        self.temporary_tables.mark_all_empty();
        if self.temporary_tables.list_tables().len() > MAX_TEMPORARY_TABLES {
            let tables =
                join_list(self.temporary_tables.list_tables(), |table| PostgresDialect.render_table_name(table));
            self.temporary_tables.clear();
            return self.end_transaction(&format!("DROP TABLE IF EXISTS {tables}; COMMIT"));
        }
        // After an error, COMMIT would roll back and report success; SELECT fails instead.
        self.end_transaction("SELECT; COMMIT")
    }

    fn roll_back_transaction(&mut self) -> Result<()> {
        self.temporary_tables.clear();
        self.schema_changes = SchemaChanges::default();
        self.end_transaction("ROLLBACK")
    }

    fn get_savepoint_support(&self) -> SavepointSupport {
        SavepointSupport::AnyRowError
    }

    fn execute_savepoint(&mut self, command: SavepointCommand, name: &str) -> Result<()> {
        let begin = self.pending_begin.take().unwrap_or_default();
        let mut sql = format!("{begin}{};", command.render_standard(name));
        if command == SavepointCommand::RollBack {
            // The rollback also undoes SET LOCAL, and the creation of temporary tables.
            sql += &batch::render_planner_settings(None);
            self.join_hint = None;
            self.temporary_tables.invalidate_all_definitions();
        }
        self.postgres.execute(&sql)
    }

    fn describe_query(&mut self, select: &str) -> Result<Vec<Column>> {
        describe_query(&mut self.postgres.client, select)
    }

    fn compile_step(&mut self, statements: &[HookStatement]) -> Result<()> {
        hooks::compile_hook(&mut self.postgres, statements)
    }

    fn classify_functions(&mut self, names: &[String]) -> Result<HashMap<String, FunctionKind>> {
        // Stable functions that only depend on settings, such as to_char, are fine: the session pins those.
        let rows = self.postgres.query(&format!(
            "SELECT proname, bool_or(prokind IN ('a', 'w')), bool_or(is_volatile)
             FROM pg_proc, LATERAL (
                 SELECT provolatile = 'v'
                     OR provolatile = 's' AND (pronargs = 0 OR pronamespace <> 'pg_catalog'::regnamespace)
             ) AS volatility (is_volatile)
             WHERE proname = ANY (ARRAY[{}]::name[]) AND (prokind <> 'f' OR proretset OR is_volatile) GROUP BY proname",
            join_list(names, |name| quote_text(name))
        ))?;
        let mut kinds = HashMap::new();
        for row in rows {
            let kind = match (row.is_true(1), row.is_true(2)) {
                (_, true) => FunctionKind::Volatile,
                (true, false) => FunctionKind::Aggregate,
                (false, false) => FunctionKind::SetReturning,
            };
            kinds.insert(row.get_text(0).to_owned(), kind);
        }
        Ok(kinds)
    }

    fn restrict_tables(&mut self, tables: &[(TableName, TableKind)]) -> Result<()> {
        let names: Vec<_> = tables.iter().map(|(name, _)| name.clone()).collect();
        self.postgres.execute(&privileges::render_revoke(&names))
    }

    fn check_column_change(&mut self, table: &TableName, column: &Column) -> Result<()> {
        rehearse_alter_column(&mut self.postgres, table, column)
    }

    fn check_writes(&mut self, tables: &[WrittenTable]) -> Result<Vec<Diagnostic>> {
        write_check::check_writes(&mut self.postgres, tables)
    }

    fn split_by_address(&mut self, table: &TableName, range_count: u64) -> Result<Option<AddressRanges>> {
        // Before version 14, each page range would scan the whole table.
        if self.postgres.client.get_server_version() < 140_000 {
            return Ok(None);
        }
        let row = self.postgres.query_row(&format!(
            "SELECT pg_relation_size({oid}) / current_setting('block_size')::int, pg_relation_filenode({oid})",
            oid = dependents::render_oid(table)
        ))?;
        let page_count: u64 = row.parse(0)?;
        let bounds = (1..range_count).map(|index| format!("'({},0)'", page_count * index / range_count)).collect();
        Ok(Some(AddressRanges { column: "ctid".to_owned(), bounds, storage_id: row.get_text(1).to_owned() }))
    }

    fn check_privileges(&mut self, schemas: &[&str]) -> Result<Vec<Diagnostic>> {
        let rows = self.postgres.query(&format!(
            "SELECT name, format('%I', current_user), format('%I', current_database()), format('%I', name),
                    has_database_privilege(current_database(), 'TEMP'), n.oid IS NOT NULL,
                    coalesce(has_schema_privilege(n.oid, 'CREATE'), has_database_privilege(current_database(), 'CREATE'))
             FROM unnest(ARRAY[{}]::text[]) AS name LEFT JOIN pg_namespace n ON n.nspname = name",
            join_list(schemas, |schema| quote_text(schema))
        ))?;
        let build_diagnostic = |row: &Record| {
            let schema = row.get_text(0);
            let user = row.get_text(1);
            let database = format!("DATABASE {}", row.get_text(2));
            let missing_privileges = match (row.is_true(4), row.is_true(5), row.is_true(6)) {
                (false, ..) => format!("TEMPORARY ON {database}"),
                (_, true, false) => format!("USAGE, CREATE ON SCHEMA {}", row.get_text(3)),
                (_, false, false) => format!("CREATE ON {database}"),
                _ => return Diagnostic::ok(format!("the warehouse login may create tables in {schema}")),
            };
            let text = format!("the warehouse login may not create tables for {schema}");
            Diagnostic::new(Severity::Blocker, text, format!("GRANT {missing_privileges} TO {user};"))
        };
        Ok(rows.iter().map(build_diagnostic).collect())
    }
}

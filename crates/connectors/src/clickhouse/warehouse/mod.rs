//! ClickHouse as a warehouse. It has no transactions, so multi-version concurrency control is built here from inserts.
//!
//! Invariant: each table is a view over an append-only backing table (`layout`). What a transaction writes there is
//! tagged with its batch, and becomes visible atomically with one insert into the commit table (`commit_log`).

mod catalog;
mod commit_log;
mod ddl;
mod dml;
mod execute;
mod garbage_collection;
mod indexes;
pub mod layout;
mod lease;
mod private_tables;
mod row_cache;
mod row_filter;
mod server;
mod state;
mod temporary_tables;
mod transaction;
mod translate;

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Instant;

use catalog::StartupCatalog;
use commit_log::CachedState;
use layout::Layout;
use lease::{Lease, SHUTDOWN_TIMEOUT};
use nightload_core::connector::{
    Connection, ConnectionString, Record, RowSink, Warehouse, WarehouseSettings, WrittenTable,
};
use nightload_core::model::name::resolve_schema_name;
use nightload_core::model::{Column, Diagnostic, Table, TableName};
use nightload_core::sql::{Dialect, FunctionKind, Select, Statement, TableKind, join_list};
use nightload_core::{Error, ErrorKind, Result};
use row_cache::RowCache;
use state::GcHorizon;
use transaction::Transaction;

use super::client::{ConnectOptions, HttpClient, is_dropped_table, types};
use super::dialect::{ClickHouseDialect, quote_text};

pub fn open(address: &ConnectionString, settings: &WarehouseSettings) -> Result<Box<dyn Warehouse>> {
    let options = ConnectOptions::parse(address)?;
    let mut client = HttpClient::new(&options)?;
    let server = server::initialize_connection(&mut client)?;
    let cluster = settings.cluster.as_deref().map(|name| server::configure_cluster(&mut client, name)).transpose()?;

    let default_schema = options.database.clone().unwrap_or(server.current_database);
    let mut warehouse = ClickHouseWarehouse {
        layout: Layout { database: default_schema.clone(), cluster },
        package: settings.package.clone(),
        column_cache: HashMap::new(),
        startup_catalog: StartupCatalog::new(),
        transaction: None,
        cached_state: Cell::default(),
        row_cache: RowCache::default(),
        next_collection_at: Cell::default(),
        lease: None,
        has_private_database: false,
        server_start_time: server.start_time,
        identity: server.uuid,
        options,
        client,
        default_schema,
    };
    if let Some(schema) = &settings.schema {
        let tables: Vec<_> = warehouse.read_comments("1")?.into_keys().collect();
        warehouse.layout.database = resolve_schema_name(schema, &tables)?;
    }
    Ok(Box::new(warehouse))
}

struct ClickHouseWarehouse {
    options: ConnectOptions,
    client: HttpClient,
    layout: Layout,
    identity: String,
    server_start_time: i64,
    default_schema: String,
    package: Option<String>,
    /// By backing table.
    column_cache: HashMap<String, Vec<Column>>,
    startup_catalog: StartupCatalog,
    transaction: Option<Transaction>,
    /// The state that was last read or written.
    cached_state: Cell<Option<CachedState>>,
    /// Empty while a transaction has it.
    row_cache: RowCache,
    /// Until then, the grace period allows no garbage collection.
    next_collection_at: Cell<Option<Instant>>,
    /// Set while this connection holds the package's lock.
    lease: Option<Lease>,
    /// The private database is known to exist, and the login to have its rights.
    has_private_database: bool,
}

impl ClickHouseWarehouse {
    fn create_transaction(&mut self) -> Result<Transaction> {
        let state = self.read_package_state()?;
        self.cache_columns(&state.tables)?;
        Ok(Transaction::new(state, std::mem::take(&mut self.row_cache)))
    }

    fn retain_row_cache(&mut self, transaction: Transaction) {
        self.row_cache = transaction.row_cache;
        self.row_cache.remove_large_tables();
    }

    /// Runs `operation` in the open transaction, or else in one that is never committed.
    fn run_in_transaction<T>(&mut self, operation: impl FnOnce(&mut Self, &mut Transaction) -> Result<T>) -> Result<T> {
        let Some(mut transaction) = self.transaction.take() else {
            let mut transaction = self.create_transaction()?;
            let result = operation(self, &mut transaction);
            if !transaction.has_writes() {
                self.retain_row_cache(transaction);
            }
            return result;
        };
        let result = operation(self, &mut transaction);
        self.transaction = Some(transaction);
        result
    }
}

impl Connection for ClickHouseWarehouse {
    fn dialect(&self) -> &'static dyn Dialect {
        &ClickHouseDialect
    }

    fn get_default_schema(&mut self) -> Result<String> {
        Ok(self.default_schema.clone())
    }

    fn list_tables(&mut self) -> Result<Vec<TableName>> {
        self.list_logical_tables()
    }

    fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        self.describe_logical_tables(names)
    }

    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
        self.run_in_transaction(|warehouse, transaction| {
            if !warehouse.scan_cached_rows(transaction, columns, from, sink)? {
                warehouse.flush_row_cache(transaction).inspect_err(|_| transaction.has_failed = true)?;
                warehouse.stream_rows(transaction, None, columns, from, sink)?;
            }
            let is_past_snapshot = |horizon: GcHorizon| horizon.oldest_readable > transaction.state.sequence;
            if transaction.is_snapshot_read && warehouse.read_state()?.gc_horizon.is_some_and(is_past_snapshot) {
                return Err(Error::transient("a loader has deleted replaced rows that were still being read")
                    .remedy("try again, with a login that may insert into nightload_leases"));
            }
            Ok(())
        })
    }
}

impl Warehouse for ClickHouseWarehouse {
    fn get_identity(&mut self) -> Result<String> {
        Ok(self.identity.clone())
    }

    fn list_instance_ids(&mut self) -> Result<Vec<String>> {
        server::list_instance_ids(self.server_start_time, &self.options.endpoint)
    }

    fn try_acquire_lock(&mut self, name: &str) -> Result<bool> {
        let package = self.package.get_or_insert_with(|| name.to_owned()).clone();
        Ok(self.lease.is_some() || self.try_lock_package(&package)?)
    }

    fn is_lock_held(&mut self, name: &str) -> Result<bool> {
        let state = self.read_state()?;
        self.has_active_lease(state.lock_owners.get(self.package.as_deref().unwrap_or(name)))
    }

    fn is_clustered(&self) -> bool {
        self.layout.cluster.is_some()
    }

    fn was_dropped(&mut self, _table: &TableName, error: &Error) -> Result<bool> {
        // DROP DATABASE removes tables one by one, so a view can still be listed after its backing table is gone.
        Ok(is_dropped_table(error))
    }

    fn get_max_writers(&self) -> usize {
        4
    }

    fn begin_write(&mut self) -> Result<()> {
        self.roll_back_transaction()?;
        self.transaction = Some(self.create_transaction()?);
        Ok(())
    }

    fn begin_read(&mut self) -> Result<()> {
        self.roll_back_transaction()?;
        let mut transaction = self.create_transaction()?;
        transaction.is_snapshot_read = true;
        if transaction.state.sequence > 0 {
            match Lease::start(&self.options, &self.layout, Some(transaction.state.sequence)) {
                Ok(lease) => transaction._snapshot_pin = Some(lease),
                // A read-only login has no pin, and checks after each scan whether its snapshot was collected.
                Err(error) if error.kind == ErrorKind::Setup => {}
                Err(error) => return Err(error),
            }
        }
        self.transaction = Some(transaction);
        Ok(())
    }

    fn execute_statements(&mut self, statements: &[Statement]) -> Result<Vec<u64>> {
        self.run_in_transaction(|warehouse, transaction| {
            let mut row_counts = Vec::new();
            for statement in statements {
                let result = warehouse.execute_statement(transaction, statement);
                transaction.has_failed |= result.is_err();
                row_counts.push(result.map_err(|error| statement.add_table_context(error))?);
            }
            Ok(row_counts)
        })
    }

    fn commit_transaction(&mut self) -> Result<()> {
        let Some(mut transaction) = self.transaction.take_if(|transaction| !transaction.has_failed) else {
            return Err(Error::failed("there is no transaction that could commit"));
        };
        let state = match self.flush_row_cache(&mut transaction).and_then(|()| self.commit_batch(&transaction)) {
            Ok(state) => state,
            Err(error) => {
                transaction.has_failed = true;
                self.transaction = Some(transaction);
                return Err(error);
            }
        };
        let has_schema_changes = transaction.has_schema_changes();
        self.retain_row_cache(transaction);
        self.client.end_session();
        let Some(state) = state else { return Ok(()) };
        if has_schema_changes {
            self.publish_views(&state)?;
        }
        if self.lease.is_some()
            && state.has_garbage()
            && let Err(error) = self.collect_garbage()
        {
            log::warn!("replaced rows were not deleted, and will be later: {}", error.cause);
        }
        Ok(())
    }

    fn roll_back_transaction(&mut self) -> Result<()> {
        let Some(transaction) = self.transaction.take() else { return Ok(()) };
        self.client.end_session();
        // The transaction may have failed on what another package has done since the state was cached.
        self.cached_state.take();
        let Some(batch) = transaction.batch else { return Ok(()) };
        self.column_cache.clear();
        self.update_state(|latest| {
            latest.abort_batch(batch);
            Ok(())
        })?;
        Ok(())
    }

    fn describe_query(&mut self, select: &str) -> Result<Vec<Column>> {
        let mut sql = select.to_owned();
        super::dialect::respell_type_names(&mut sql);
        let rows = self.client.query(&format!("DESCRIBE ({sql})"))?;
        Ok(rows.iter().map(|row| types::parse_column(row.get_text(0), row.get_text(1), "")).collect())
    }

    fn classify_functions(&mut self, names: &[String]) -> Result<HashMap<String, FunctionKind>> {
        if names.is_empty() {
            return Ok(HashMap::new());
        }
        let rows = self.client.query(&format!(
            "SELECT lower(name), toUInt8(is_aggregate), toUInt8(ifNull(deterministic, 0)) FROM system.functions
             WHERE arrayExists(called -> startsWith(called, lower(name)), [{}])",
            join_list(names, |name| quote_text(name))
        ))?;
        let mut kinds = HashMap::new();
        for name in names {
            let is_aggregate = |row: &Record| row.get_text(1) == "1" && name.starts_with(row.get_text(0));
            let kind = match rows.iter().find(|row| row.get_text(0) == name) {
                _ if name == "arrayjoin" => FunctionKind::SetReturning,
                Some(row) if is_aggregate(row) => FunctionKind::Aggregate,
                Some(row) if row.get_text(2) == "0" => FunctionKind::Volatile,
                // The catalog does not list an aggregate with a combinator, such as sumIf.
                None if rows.iter().any(is_aggregate) => FunctionKind::Aggregate,
                _ => continue,
            };
            kinds.insert(name.clone(), kind);
        }
        Ok(kinds)
    }

    fn restrict_tables(&mut self, tables: &[(TableName, TableKind)]) -> Result<()> {
        self.move_to_private_database(tables)
    }

    fn check_writes(&mut self, tables: &[WrittenTable]) -> Result<Vec<Diagnostic>> {
        if tables.iter().all(|table| table.kind != TableKind::Auxiliary) {
            return Ok(Vec::new());
        }
        match self.require_private_rights(&self.list_private_privileges()?) {
            Err(error) if error.kind == ErrorKind::Setup => Ok(vec![error.into()]),
            result => result.map(|()| Vec::new()),
        }
    }

    fn check_privileges(&mut self, schemas: &[&str]) -> Result<Vec<Diagnostic>> {
        self.check_grants(schemas)
    }
}

impl Drop for ClickHouseWarehouse {
    fn drop(&mut self) {
        self.client.timeout = Some(SHUTDOWN_TIMEOUT);
        if let Err(error) = self.roll_back_transaction() {
            log::debug!("the open batch is left for the next loader to abort: {}", error.cause);
        }
    }
}

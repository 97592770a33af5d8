//! The interface of a database that receives rows.
//!
//! Invariant: the statements of one write transaction become visible together or not at all. The engine uses the
//! transaction methods through [`Transaction`](super::Transaction).

use std::collections::HashMap;

use std::time::Duration;

use super::{Connection, ConnectionString};
use super::{SavepointCommand, SavepointSupport};
use crate::model::{Column, Diagnostic, Table, TableName};
use crate::sql::{Expr, FunctionKind, HookStatement, JoinHint, Select, Statement, TableAlias, TableKind};
use crate::{Error, Result};

/// Settings for a warehouse that implements its own transactions or spans several servers.
#[derive(Debug, Clone, Default)]
pub struct WarehouseSettings {
    /// The package that will write, if its lock guards the writes.
    pub package: Option<String>,
    /// Where nightload's own tables are, as the user spelled it; by default the connection's schema.
    pub schema: Option<String>,
    pub cluster: Option<String>,
}

/// Dropping a warehouse rolls back its open transaction and releases its lock.
pub trait Warehouse: Connection {
    /// The same for every way to reach this database, and different for any other database.
    fn get_identity(&mut self) -> Result<String>;

    /// Ids that distinguish this server from a physical copy with its identity. A restart keeps at least the last one.
    fn list_instance_ids(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Takes the named lock until the connection ends; false at once if another connection has it.
    fn try_acquire_lock(&mut self, name: &str) -> Result<bool>;

    /// Whether another connection has the named lock. It keeps no loader from taking the lock.
    fn is_lock_held(&mut self, name: &str) -> Result<bool>;

    /// Whether it distributes its tables over `WarehouseSettings::cluster`.
    fn is_clustered(&self) -> bool {
        false
    }

    /// Whether reading `table` outside a transaction failed with `error` because the table was dropped.
    fn was_dropped(&mut self, table: &TableName, _error: &Error) -> Result<bool> {
        Ok(!self.list_tables()?.contains(table))
    }

    /// How many connections can usefully write at once.
    fn get_max_writers(&self) -> usize;

    /// Starts a transaction for writing. It may be sent with the first statement.
    fn begin_write(&mut self) -> Result<()>;

    /// Starts a transaction in which every read sees the same commit and no writer is blocked, if the database can.
    fn begin_read(&mut self) -> Result<()>;

    /// Whether other connections read the last commit without waiting for this one's open transaction.
    fn supports_side_reads(&self) -> bool {
        false
    }

    /// Starts a transaction for such a read, which writes only temporary tables. A statement that waits long for a lock
    /// fails with a transient error, since the lock may in turn wait for the writer that waits for this read.
    fn begin_side_read(&mut self) -> Result<()> {
        self.begin_write()
    }

    /// Makes a statement fail with a transient error once it has waited this long for a lock. `None` lifts the limit.
    /// A warehouse whose reads wait for no more than `acquire_read_locks` takes has no need of it.
    fn set_lock_timeout(&mut self, _timeout: Option<Duration>) -> Result<()> {
        Ok(())
    }

    /// Runs statements in order, in as few round trips as it can, and returns how many rows each wrote or counted.
    /// An error has been through `Statement::add_table_context`.
    fn execute_statements(&mut self, statements: &[Statement]) -> Result<Vec<u64>>;

    /// Returns once the transaction is durable.
    fn commit_transaction(&mut self) -> Result<()>;

    fn roll_back_transaction(&mut self) -> Result<()>;

    fn get_savepoint_support(&self) -> SavepointSupport {
        SavepointSupport::Unsupported
    }

    /// Called in a write transaction. No statement between `Create` and its end may alter a lasting table's schema.
    fn execute_savepoint(&mut self, _command: SavepointCommand, _name: &str) -> Result<()> {
        Err(Error::failed("this warehouse has no savepoints"))
    }

    /// The columns that `select` gives, without running it. Called outside a transaction.
    fn describe_query(&mut self, select: &str) -> Result<Vec<Column>>;

    /// Fails if a user's hook could not run, and executes none of it. Called in a transaction that is then rolled back.
    /// A warehouse without hooks has refused them in `Dialect::render_statement`.
    fn compile_step(&mut self, _statements: &[HookStatement]) -> Result<()> {
        Ok(())
    }

    /// The kind of each function, named in lower case, that is not a deterministic scalar function.
    fn classify_functions(&mut self, names: &[String]) -> Result<HashMap<String, FunctionKind>>;

    /// Those of the functions, named in lower case, that aggregate or may give two results for the same arguments.
    /// `min` and `max` are not among them, since their arguments decide whether they aggregate.
    fn find_volatile_functions(&mut self, names: &[String]) -> Result<Vec<String>> {
        let kinds = self.classify_functions(names)?;
        let is_volatile = |name: &&String| kinds.contains_key(*name) && !["min", "max"].contains(&name.as_str());
        Ok(names.iter().filter(is_volatile).cloned().collect())
    }

    /// Takes existing tables of a private `TableKind` away from other logins, if the database has privileges on tables.
    /// New ones are private from the start. Called outside a transaction.
    fn restrict_tables(&mut self, _tables: &[(TableName, TableKind)]) -> Result<()> {
        Ok(())
    }

    /// Fails if a user's object, such as a view, would make `Statement::AlterColumn` fail. Called outside a transaction.
    fn check_column_change(&mut self, _table: &TableName, _column: &Column) -> Result<()> {
        Ok(())
    }

    /// What would make a write to `tables` fail. Some of them may not exist yet. Called outside a transaction.
    fn check_writes(&mut self, _tables: &[WrittenTable]) -> Result<Vec<Diagnostic>> {
        Ok(Vec::new())
    }

    /// Splits a table that is not being written into `range_count` ranges of row addresses. `None` if the database
    /// cannot scan such a range, or only by reading the whole table.
    fn split_by_address(&mut self, _table: &TableName, _range_count: u64) -> Result<Option<AddressRanges>> {
        Ok(None)
    }

    /// Executes a `Statement::CreateIndex` on a table that has readers, and blocks them as little as it can.
    /// Called outside a transaction. Returns false, and does nothing, if an index never blocks readers.
    fn create_index_online(&mut self, _statement: &Statement) -> Result<bool> {
        Ok(false)
    }

    /// `Some` if the source is a database of this server, which this connection can read as the source's own does.
    /// Called outside a transaction.
    fn find_local_source(&mut self, _source: &ConnectionString) -> Result<Option<LocalSource>> {
        Ok(None)
    }

    /// Whether the server itself can copy each value of a local source's `source_column` to `column`, unchanged.
    fn can_copy_locally(&self, _source_column: &Column, _column: &Column) -> bool {
        false
    }

    /// Copies rows within the server, as the first statement of a transaction, and returns their number.
    fn copy_local_rows(&mut self, _source: &LocalSource, copy: &LocalCopy<'_>) -> Result<u64> {
        Err(Error::failed(format!("the warehouse cannot read the source of {} itself", copy.table)))
    }

    /// Prepares this connection for statements that affect no row and are rolled back, so that `check` can try those of
    /// a run. Returns false if even that could change the database or block its users, or if `check_writes` suffices.
    fn prepare_trial(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// What keeps this version of the database from loading `tables`, which have the columns that they are to get.
    /// Some of them may not exist yet. Called outside a transaction, before any row is copied.
    fn check_table_support(&mut self, _tables: &[Table]) -> Result<Vec<Diagnostic>> {
        Ok(Vec::new())
    }

    /// Reports what limits a first load that needs `size`. Called outside a transaction.
    fn check_capacity(&mut self, _size: LoadSize) -> Result<Vec<Diagnostic>> {
        Ok(Vec::new())
    }

    /// Checks the privileges and settings that matter for loading into `schemas`.
    fn check_privileges(&mut self, schemas: &[&str]) -> Result<Vec<Diagnostic>>;
}

/// Ranges of a table's rows by where they are stored.
pub struct AddressRanges {
    /// The system column that has a row's address.
    pub column: String,
    /// Ascending constants of that column, in the warehouse's SQL.
    pub bounds: Vec<String>,
    /// Differs once the table has been rewritten, which moves its rows.
    pub storage_id: String,
}

/// A source database on the warehouse's own server.
#[derive(Debug, Clone)]
pub struct LocalSource {
    pub database: String,
    /// Only a snapshot transaction reads it without locking its rows.
    pub needs_snapshot_isolation: bool,
}

/// One chunk of a source table, and the work table that takes its values unchanged.
pub struct LocalCopy<'a> {
    /// From `Source::split_table`.
    pub chunk: &'a str,
    pub source_columns: &'a [Column],
    pub table: &'a TableName,
    /// One for each of `source_columns`.
    pub columns: &'a [Column],
}

/// Estimates for the tables that the next run copies in full.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LoadSize {
    /// What the new tables take once they are published.
    pub final_bytes: u64,
    /// The most that they and their work tables take at one time.
    pub peak_bytes: u64,
    /// What is written to them and their work tables in all.
    pub written_bytes: u64,
}

/// How long a statement may wait for a lock in the warehouse while a snapshot holds locks in the source.
const SNAPSHOT_LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// The table of runs, whose rows a warehouse may read to tell one of its copies from another.
pub const RUNS_TABLE: &str = "nightload_runs";

/// A table that loads read, insert into and update.
pub struct WrittenTable {
    pub name: TableName,
    pub kind: TableKind,
    pub needs_delete: bool,
    /// The column whose values the warehouse generates.
    pub surrogate_key: Option<String>,
}

/// Reads no row of `tables`, and so takes their read locks for the open transaction. A caller that does this before it
/// opens a source snapshot does not hold the source's locks while it waits for the warehouse's. Where reads can still
/// wait for rows, it also sets a lock timeout, which the caller lifts after the snapshot.
pub fn acquire_read_locks<'a>(
    warehouse: &mut dyn Warehouse,
    tables: impl IntoIterator<Item = &'a TableName>,
) -> Result<()> {
    let count_no_rows = |table: &TableName| Statement::Count {
        rows: Select::scan(table, TableAlias::TARGET).add_filter(Expr::FALSE),
        joins: JoinHint::Scan,
    };
    let statements: Vec<_> = tables.into_iter().map(count_no_rows).collect();
    if !statements.is_empty() {
        warehouse.execute_statements(&statements)?;
        warehouse.set_lock_timeout(Some(SNAPSHOT_LOCK_TIMEOUT))?;
    }
    Ok(())
}

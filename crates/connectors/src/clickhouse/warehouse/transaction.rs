//! A transaction writes one batch: its rows go directly to the backing tables, tagged with the batch's number.
//!
//! Invariant: a batch is visible only to its own transaction until one insert into the commit table removes it from
//! the open batches. A batch that has been aborted, by whichever process, can never commit.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use nightload_core::connector::build_fenced_error;
use nightload_core::model::{Column, TableName};
use nightload_core::sql::render_column_list;
use nightload_core::{Error, Result};

use super::ClickHouseWarehouse;
use super::commit_log::MAX_CACHE_AGE;
use super::layout::{ROW_ID, ROW_IDS_PER_BATCH, Visibility, render_empty_query};
use super::lease::Lease;
use super::row_cache::RowCache;
use super::state::{DatabaseState, LockOwner, StoredTable};
use super::translate::{ResolvedTable, Translator};
use crate::clickhouse::dialect::{ClickHouseDialect, quote_identifier};

/// A package's lock belongs to a process, since a snapshot is written through several connections.
static PROCESS_ID: LazyLock<u64> = LazyLock::new(|| fastrand::u64(..));

#[derive(Default)]
pub struct Transaction {
    /// As it was at the start, but with this transaction's changes to `tables`.
    pub state: DatabaseState,
    initial_tables: Vec<StoredTable>,
    pub retired_tables: Vec<StoredTable>,
    /// Opened by the first write.
    pub batch: Option<u64>,
    pub created_table_count: usize,
    /// By backing table.
    writes: BTreeMap<String, WriteCounts>,
    pub temporary_tables: HashMap<TableName, TemporaryTable>,
    /// It passes to the connection's next transaction, unless it has writes that did not commit.
    pub row_cache: RowCache,
    /// A statement may have been executed in part.
    pub has_failed: bool,
    /// It reads concurrently with a loader, which may collect the rows of its snapshot.
    pub is_snapshot_read: bool,
    /// Delays that garbage collection, until it is dropped.
    pub _snapshot_pin: Option<Lease>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct WriteCounts {
    pub inserted: u64,
    pub deleted: u64,
}

/// Every write makes one of these grow, so a backing table has the same rows wherever it has the same version.
#[derive(Clone, Copy, PartialEq)]
pub struct TableVersion {
    inserted: u64,
    deleted: u64,
    column_count: usize,
}

pub struct TemporaryTable {
    pub columns: Vec<Column>,
    /// While this is 0, the table on the server is missing or has stale rows.
    pub row_count: u64,
}

impl WriteCounts {
    pub fn add_inserted(&mut self, row_count: u64) -> Result<()> {
        self.inserted += row_count;
        if self.inserted < ROW_IDS_PER_BATCH {
            return Ok(());
        }
        Err(Error::failed(format!("one batch can write at most {} rows of a table", ROW_IDS_PER_BATCH - 1)))
    }
}

impl Transaction {
    pub fn new(state: DatabaseState, row_cache: RowCache) -> Self {
        Self { initial_tables: state.tables.clone(), state, row_cache, ..Self::default() }
    }

    pub fn require_table(&self, name: &TableName) -> Result<StoredTable> {
        let table = self.state.find_table(name).cloned();
        table.ok_or_else(|| Error::failed(format!("{name} is not a table that nightload made")))
    }

    pub fn get_writes_mut(&mut self, table: &StoredTable) -> &mut WriteCounts {
        self.writes.entry(table.backing_table.clone()).or_default()
    }

    /// Counts the writes that have been sent, and none that `row_cache` buffers.
    pub fn get_table_version(&self, table: &StoredTable) -> TableVersion {
        let committed = self.state.counters.get(&table.backing_table).cloned().unwrap_or_default();
        let writes = self.writes.get(&table.backing_table).copied().unwrap_or_default();
        TableVersion {
            inserted: committed.inserted + writes.inserted,
            deleted: committed.deleted + writes.deleted,
            column_count: table.column_count,
        }
    }

    pub fn has_writes(&self) -> bool {
        self.batch.is_some() || self.row_cache.has_buffered_writes()
    }

    pub fn has_schema_changes(&self) -> bool {
        self.state.tables != self.initial_tables || !self.retired_tables.is_empty()
    }

    /// The batches that had committed at its start, and its own.
    fn get_visibility(&self) -> Visibility {
        let mut snapshot = self.state.take_snapshot();
        let max_batch = self.batch.unwrap_or(snapshot.sequence);
        snapshot.open_batches.extend(snapshot.sequence + 1..max_batch);
        Visibility::new(max_batch, &self.state.list_invisible_batches(&snapshot))
    }

    /// Applies its changes to the `latest` state, unless another process has changed the same table definitions.
    fn merge_changes(&self, latest: &mut DatabaseState) -> Result<()> {
        let build_conflict =
            |table: &StoredTable| Error::transient(format!("another process has changed {}", table.name));
        for removed in self.initial_tables.iter().filter(|table| !self.state.tables.contains(table)) {
            let index = latest.tables.iter().position(|table| table == removed);
            latest.tables.remove(index.ok_or_else(|| build_conflict(removed))?);
        }
        for added in self.state.tables.iter().filter(|table| !self.initial_tables.contains(table)) {
            if latest.find_table(&added.name).is_some() {
                return Err(build_conflict(added));
            }
            latest.tables.push(added.clone());
        }
        latest.retired_tables.extend(self.retired_tables.iter().cloned());
        for (backing_table, writes) in &self.writes {
            let counters = latest.get_counters_mut(backing_table);
            counters.inserted += writes.inserted;
            counters.deleted += writes.deleted;
        }
        Ok(())
    }
}

impl ClickHouseWarehouse {
    /// The state that the open transaction sees, or else the latest.
    pub(super) fn get_visible_state(&self) -> Result<DatabaseState> {
        match &self.transaction {
            Some(transaction) => Ok(transaction.state.clone()),
            None => self.read_state(),
        }
    }

    /// Like `get_visible_state`, but it may lack recent commits of other packages.
    pub(super) fn get_package_state(&self) -> Result<DatabaseState> {
        match &self.transaction {
            Some(transaction) => Ok(transaction.state.clone()),
            None => self.read_package_state(),
        }
    }

    pub(super) fn has_active_lease(&self, owner: Option<&LockOwner>) -> Result<bool> {
        let Some(owner) = owner else { return Ok(false) };
        Lease::is_any_active(&self.client, &self.layout, &format!("lease = {}", owner.lease_id))
    }

    /// Takes the lock unless its owner's lease is active, and aborts the open batches of the previous owner.
    pub(super) fn try_lock_package(&mut self, package: &str) -> Result<bool> {
        // `update_state` notices an owner that this lacks.
        let state = self.read_recent_state(MAX_CACHE_AGE)?;
        let previous_owner = state.lock_owners.get(package);
        if self.has_active_lease(previous_owner)? {
            return Ok(false);
        }
        if state.sequence == 0 {
            self.create_system_tables()?;
        }
        let lease = Lease::start(&self.options, &self.layout, None)?;
        let mut has_new_owner = false;
        let result = self.update_state(|latest| {
            has_new_owner = latest.lock_owners.get(package) != previous_owner;
            if has_new_owner {
                return Err(build_fenced_error());
            }
            latest.lock_owners.insert(package.to_owned(), LockOwner { process_id: *PROCESS_ID, lease_id: lease.id });
            for (batch, batch_package) in latest.open_batches.clone() {
                if batch_package.as_deref() == Some(package) {
                    latest.abort_batch(batch);
                }
            }
            Ok(())
        });
        match result {
            Ok(state) => {
                self.lease = Some(lease);
                self.publish_views(&state)?;
                Ok(true)
            }
            Err(_) if has_new_owner => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Returns the transaction's batch, which the first call opens.
    pub(super) fn open_batch(&self, transaction: &mut Transaction) -> Result<u64> {
        if let Some(batch) = transaction.batch {
            return Ok(batch);
        }
        let state = self.update_state(|latest| {
            let owner = self.package.as_ref().and_then(|package| latest.lock_owners.get(package));
            if owner.is_some_and(|owner| owner.process_id != *PROCESS_ID) {
                return Err(build_fenced_error());
            }
            latest.open_batches.insert(latest.sequence, self.package.clone());
            Ok(())
        })?;
        transaction.batch = Some(state.sequence);
        Ok(state.sequence)
    }

    /// Returns the new state, or `None` if the transaction wrote nothing.
    pub(super) fn commit_batch(&self, transaction: &Transaction) -> Result<Option<DatabaseState>> {
        let Some(batch) = transaction.batch else { return Ok(None) };
        let state = self.update_state(|latest| {
            latest.open_batches.remove(&batch).ok_or_else(build_fenced_error)?;
            transaction.merge_changes(latest)
        })?;
        Ok(Some(state))
    }

    /// A translator over the rows that `transaction` sees. Those of `row_id_table` also have the column `ROW_ID`.
    pub(super) fn create_translator(
        &self,
        transaction: &Transaction,
        row_id_table: Option<&StoredTable>,
    ) -> Translator<impl Fn(&TableName) -> Option<ResolvedTable>> {
        let visibility = transaction.get_visibility();
        Translator(move |name: &TableName| {
            if let Some(table) = transaction.temporary_tables.get(name) {
                let is_empty = table.row_count == 0;
                let query = if is_empty {
                    render_empty_query(&table.columns, "0")
                } else {
                    format!("SELECT * FROM {}", quote_identifier(&name.name))
                };
                let column_names = list_column_names(&table.columns);
                return Some(ResolvedTable { sql: format!("({query})"), column_names, is_empty });
            }
            let table = transaction.state.find_table(name)?;
            let columns = self.get_columns(table);
            let mut column_list = render_column_list(&ClickHouseDialect, columns);
            if row_id_table == Some(table) {
                column_list += &format!(", {ROW_ID}");
            }
            let query = self.layout.render_visible_rows(&table.backing_table, &column_list, &visibility);
            Some(ResolvedTable { sql: format!("({query})"), column_names: list_column_names(columns), is_empty: false })
        })
    }
}

fn list_column_names(columns: &[Column]) -> Vec<String> {
    columns.iter().map(|column| column.name.clone()).collect()
}

//! Creates, alters, renames and drops stored tables.
//!
//! Invariant: until the commit, only the transaction sees a change. No backing table loses a column or a row here.

use std::slice::from_ref;

use nightload_core::Result;
use nightload_core::model::{Column, TableName};
use nightload_core::sql::{Dialect, Expr, Select, TableKind};

use super::ClickHouseWarehouse;
use super::layout::{BACKING_TABLE_PREFIX, PRIVATE_SUFFIX, is_private};
use super::state::StoredTable;
use super::transaction::Transaction;
use crate::clickhouse::dialect::ClickHouseDialect;

impl ClickHouseWarehouse {
    /// Its name contains the batch, so that it can be dropped if that is aborted.
    fn create_backing_table(
        &mut self,
        transaction: &mut Transaction,
        columns: &[Column],
        key: &[String],
        is_private: bool,
    ) -> Result<String> {
        if is_private {
            self.prepare_private_database()?;
        }
        transaction.created_table_count += 1;
        let batch = self.open_batch(transaction)?;
        let suffix = if is_private { PRIVATE_SUFFIX } else { "" };
        let name = format!("{BACKING_TABLE_PREFIX}{batch}_{}{suffix}", transaction.created_table_count);
        for sql in self.layout.render_create_backing_table(&name, columns, key) {
            self.client.execute(&sql)?;
        }
        self.column_cache.insert(name.clone(), columns.to_vec());
        // The catalog may describe `columns` otherwise.
        self.startup_catalog.expire();
        Ok(name)
    }

    pub(super) fn register_table(&self, transaction: &mut Transaction, table: StoredTable) {
        transaction.state.tables.retain(|other| other.name != table.name);
        transaction.state.tables.push(StoredTable { package: self.package.clone(), ..table });
    }

    fn require_unused_name(&self, transaction: &Transaction, name: &TableName) -> Result<()> {
        let was_dropped = transaction.retired_tables.iter().any(|table| table.name == *name);
        if was_dropped && transaction.state.find_table(name).is_none() {
            return Ok(());
        }
        self.validate_view_name(&transaction.state, name)
    }

    pub(super) fn create_table(
        &mut self,
        transaction: &mut Transaction,
        name: &TableName,
        kind: TableKind,
        columns: &[Column],
        key: &[String],
    ) -> Result<()> {
        self.require_unused_name(transaction, name)?;
        let table = StoredTable {
            name: name.clone(),
            backing_table: self.create_backing_table(transaction, columns, key, kind == TableKind::Auxiliary)?,
            key: key.to_vec(),
            column_count: columns.len(),
            package: None,
            indexes: Default::default(),
        };
        self.register_table(transaction, table);
        Ok(())
    }

    pub(super) fn drop_table(&self, transaction: &mut Transaction, name: &TableName) -> Result<()> {
        if let Some(index) = transaction.state.tables.iter().position(|table| table.name == *name) {
            self.open_batch(transaction)?;
            let table = transaction.state.tables.remove(index);
            transaction.retired_tables.push(StoredTable { package: self.package.clone(), ..table });
        }
        Ok(())
    }

    pub(super) fn rename_table(&self, transaction: &mut Transaction, name: &TableName, new_name: &str) -> Result<()> {
        let renamed = StoredTable { name: name.with_name(new_name), ..transaction.require_table(name)? };
        self.require_unused_name(transaction, &renamed.name)?;
        self.drop_table(transaction, name)?;
        self.register_table(transaction, renamed);
        Ok(())
    }

    pub(super) fn add_column(
        &mut self,
        transaction: &mut Transaction,
        name: &TableName,
        column: &Column,
    ) -> Result<()> {
        let table = transaction.require_table(name)?;
        self.open_batch(transaction)?;
        let columns = [self.get_columns(&table), from_ref(column)].concat();
        // An aborted batch may have left columns behind, or add one even now. None is ever dropped, since a fenced
        // loader could then drop a column of its successor.
        if !column.identity && self.read_extra_columns(&table)?.is_empty() {
            let action = format!("ADD COLUMN {}", ClickHouseDialect.render_column_definition(column));
            for sql in self.layout.render_table_commands("ALTER TABLE", &table.backing_table, &action) {
                self.client.execute(&sql)?;
            }
            if self.read_extra_columns(&table)?.first() == Some(&column.name) {
                self.register_table(transaction, StoredTable { column_count: columns.len(), ..table });
                return Ok(());
            }
        }
        self.rebuild_table(transaction, &table, &columns, is_private(&table.backing_table))
    }

    /// The names of the columns that the backing table has now beyond `table.column_count`.
    fn read_extra_columns(&mut self, table: &StoredTable) -> Result<Vec<String>> {
        self.column_cache.remove(&table.backing_table);
        self.cache_columns(from_ref(table))?;
        let extra_columns = self.column_cache[&table.backing_table].iter().skip(table.column_count);
        Ok(extra_columns.map(|column| column.name.clone()).collect())
    }

    /// Rebuilds the table: a change in place could not be rolled back, and is impossible for a key column.
    pub(super) fn alter_column(
        &mut self,
        transaction: &mut Transaction,
        name: &TableName,
        column: &Column,
    ) -> Result<()> {
        let table = transaction.require_table(name)?;
        let mut columns = self.get_columns(&table).to_vec();
        for stored in columns.iter_mut().filter(|stored| stored.name == column.name) {
            *stored = Column { default: stored.default.take(), identity: stored.identity, ..column.clone() };
        }
        self.rebuild_table(transaction, &table, &columns, is_private(&table.backing_table))
    }

    /// Copies the rows of `old` to a new backing table, whose `columns` start with those of `old`. A new identity column
    /// numbers them.
    pub(super) fn rebuild_table(
        &mut self,
        transaction: &mut Transaction,
        old: &StoredTable,
        columns: &[Column],
        is_private: bool,
    ) -> Result<()> {
        let backing_table = self.create_backing_table(transaction, columns, &old.key, is_private)?;
        let new = StoredTable { backing_table, column_count: columns.len(), ..old.clone() };
        for index_name in new.indexes.keys() {
            self.add_skipping_index(&new, index_name)?;
        }
        let copied_columns = &columns[..old.column_count];
        let values = copied_columns.iter().map(|column| Expr::unqualified_column(&column.name));
        let select = Select::scan_unaliased(&old.name).add_columns(values);
        let query = self.create_translator(transaction, None).translate_query(select)?;
        self.insert_rows(transaction, &new, copied_columns, &query)?;
        self.update_state(|latest| {
            let max_surrogate_key = latest.get_counters_mut(&old.backing_table).max_surrogate_key;
            let counters = latest.get_counters_mut(&new.backing_table);
            counters.max_surrogate_key = counters.max_surrogate_key.max(max_surrogate_key);
            Ok(())
        })?;
        self.drop_table(transaction, &old.name)?;
        self.register_table(transaction, new);
        Ok(())
    }
}

//! The indexes that a package declares, as data skipping indexes of backing tables.
//!
//! Invariant: each statement can be repeated, since an aborted batch does not undo it.

use nightload_core::model::{TableName, Type};
use nightload_core::sql::{Expr, join_list};
use nightload_core::{Error, Result};

use super::ClickHouseWarehouse;
use super::state::StoredTable;
use super::transaction::Transaction;
use crate::clickhouse::dialect::quote_identifier;

impl ClickHouseWarehouse {
    /// The server indexes the existing parts in the background.
    pub(super) fn create_index(
        &self,
        transaction: &mut Transaction,
        table_name: &TableName,
        index_name: &str,
        parts: &[Expr],
    ) -> Result<()> {
        let get_column_name = |part: &Expr| match part {
            Expr::Column { name, .. } => Ok(name.clone()),
            _ => Err(Error::failed(format!("the index {index_name} has a part that is not a column"))),
        };
        let mut table = transaction.require_table(table_name)?;
        table.indexes.insert(index_name.to_owned(), parts.iter().map(get_column_name).collect::<Result<_>>()?);
        self.open_batch(transaction)?;
        self.add_skipping_index(&table, index_name)?;
        self.alter_local_table(&table, &format!("MATERIALIZE INDEX {}", quote_identifier(index_name)))?;
        self.register_table(transaction, table);
        Ok(())
    }

    pub(super) fn drop_index(
        &self,
        transaction: &mut Transaction,
        table_name: &TableName,
        index_name: &str,
    ) -> Result<()> {
        let mut table = transaction.require_table(table_name)?;
        if table.indexes.remove(index_name).is_some() {
            self.open_batch(transaction)?;
            self.alter_local_table(&table, &format!("DROP INDEX IF EXISTS {}", quote_identifier(index_name)))?;
            self.register_table(transaction, table);
        }
        Ok(())
    }

    /// Identifiers and texts are sought by equality, which a Bloom filter serves. Other types are sought by range.
    pub(super) fn add_skipping_index(&self, table: &StoredTable, index_name: &str) -> Result<()> {
        let column_names = &table.indexes[index_name];
        let mut columns = self.get_columns(table).iter().filter(|column| column_names.contains(&column.name));
        let is_sought_by_equality =
            columns.all(|column| column.ty.is_integer() || matches!(column.ty, Type::Text(_) | Type::Uuid));
        let action = format!(
            "ADD INDEX IF NOT EXISTS {} ({}) TYPE {} GRANULARITY 1",
            quote_identifier(index_name),
            join_list(column_names, |name| quote_identifier(name)),
            if is_sought_by_equality { "bloom_filter" } else { "minmax" }
        );
        self.alter_local_table(table, &action)
    }

    fn alter_local_table(&self, table: &StoredTable, action: &str) -> Result<()> {
        let local_table = self.layout.render_local_table(&table.backing_table);
        self.client.execute(&format!("ALTER TABLE {local_table}{} {action}", self.layout.render_on_cluster()))
    }
}

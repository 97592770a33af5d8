//! Keeps the rows of auxiliary tables in a database of their own. A table has no owner in ClickHouse, and a reader needs
//! SELECT on the database that has the targets' backing tables.
//!
//! Invariant: a package without auxiliary tables needs no right on the private database.

use std::collections::BTreeSet;

use nightload_core::connector::Warehouse;
use nightload_core::model::TableName;
use nightload_core::sql::TableKind;
use nightload_core::{Error, Result};

use super::ClickHouseWarehouse;
use super::layout::{BACKING_TABLE_PREFIX, get_backing_name, is_private};
use super::server::{WRITE_PRIVILEGES, format_privileges};
use crate::clickhouse::dialect::quote_text;

impl ClickHouseWarehouse {
    /// Creates the private database if it is missing. Fails if the login cannot keep tables in it.
    pub(super) fn prepare_private_database(&mut self) -> Result<()> {
        if self.has_private_database {
            return Ok(());
        }
        self.require_private_rights(&self.list_private_privileges()?)?;
        self.create_database(&self.layout.get_private_database())?;
        self.has_private_database = true;
        Ok(())
    }

    pub(super) fn list_private_privileges(&self) -> Result<Vec<&'static str>> {
        let mut privileges = [&["SELECT"][..], &WRITE_PRIVILEGES].concat();
        if !self.has_database(&self.layout.get_private_database())? {
            privileges.push("CREATE DATABASE");
        }
        Ok(privileges)
    }

    pub(super) fn require_private_rights(&self, privileges: &[&str]) -> Result<()> {
        let database = self.layout.get_private_database();
        let missing = self.find_missing_privileges(format_privileges(privileges, &database))?;
        if missing.is_empty() {
            return Ok(());
        }
        Err(Error::setup(
            format!("the warehouse login lacks rights on {database}, which keeps source values away from readers"),
            self.render_grant(&missing.join(", ")),
        ))
    }

    /// Copies each auxiliary table among `tables` into the private database, unless it is there.
    pub(super) fn move_to_private_database(&mut self, tables: &[(TableName, TableKind)]) -> Result<()> {
        let state = self.read_package_state()?;
        let auxiliary_tables = tables.iter().filter(|(_, kind)| *kind == TableKind::Auxiliary);
        let stored_tables = auxiliary_tables.filter_map(|(name, _)| state.find_table(name));
        for table in stored_tables.filter(|table| !is_private(&table.backing_table)) {
            self.begin_write()?;
            self.run_in_transaction(|warehouse, transaction| {
                let columns = warehouse.get_columns(table).to_vec();
                // A table that someone has dropped is planned anew.
                if columns.is_empty() { Ok(()) } else { warehouse.rebuild_table(transaction, table, &columns, true) }
            })?;
            self.commit_transaction()?;
        }
        Ok(())
    }

    /// Drops the private tables of an earlier database of the same name.
    pub(super) fn drop_stale_private_tables(&self) -> Result<()> {
        let tables = self.read_comments(&format!("database = {}", quote_text(&self.layout.get_private_database())))?;
        let names = tables.keys().map(|table| get_backing_name(&table.name));
        let backing_tables: BTreeSet<_> =
            names.filter(|name| name.starts_with(BACKING_TABLE_PREFIX) && is_private(name)).collect();
        backing_tables.into_iter().try_for_each(|name| self.drop_backing_table(name))
    }
}

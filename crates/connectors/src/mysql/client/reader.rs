//! Implements `Connection`. A schema is what MySQL calls a database.

use std::collections::BTreeSet;

use nightload_core::Result;
use nightload_core::connector::{Connection, RowSink};
use nightload_core::model::{Column, Table, TableName};
use nightload_core::sql::{Dialect, Select};

use super::connection::Mysql;
use super::{catalog, scan};
use crate::mysql::dialect::{MysqlDialect, quote_text};

impl Connection for Mysql {
    fn dialect(&self) -> &'static dyn Dialect {
        &MysqlDialect
    }

    fn get_default_schema(&mut self) -> Result<String> {
        Ok(self.query_row("SELECT DATABASE()")?.get_text(0).to_owned())
    }

    fn list_tables(&mut self) -> Result<Vec<TableName>> {
        // A server may have thousands of unrelated databases.
        let databases = BTreeSet::from_iter(self.options.other_databases.iter().chain([&self.options.database]));
        let build_query = |database: &String| {
            format!(
                "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES
                 WHERE TABLE_SCHEMA = {} AND TABLE_TYPE IN ('BASE TABLE', 'VIEW', 'SYSTEM VERSIONED') ORDER BY 2;",
                quote_text(database)
            )
        };
        let rows = self.query(&databases.into_iter().map(build_query).collect::<String>())?;
        Ok(rows.iter().map(|row| TableName::new(row.get_text(0), row.get_text(1))).collect())
    }

    fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        catalog::describe_tables(self, names)
    }

    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
        scan::scan_rows(self, columns, from, sink)
    }
}

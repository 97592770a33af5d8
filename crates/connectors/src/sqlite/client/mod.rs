//! The embedded SQLite connection, which the source and the warehouse share.
//!
//! Invariant: user tables are in the schema `main`, and temporary tables in `temp`.

mod catalog;
mod database;
mod errors;

pub use database::{SCHEME, Sqlite, relocate_url, resolve_path};
pub use errors::convert_error;
use nightload_core::Result;
use nightload_core::connector::{Connection, RowSink};
use nightload_core::model::{Column, RowWriter, Table, TableName};
use nightload_core::sql::{Dialect, Renderer, Select, render_column_list};

pub use super::dialect::{SCHEMA, SqliteDialect};
use super::values::write_cell;

impl Connection for Sqlite {
    fn dialect(&self) -> &'static dyn Dialect {
        &SqliteDialect
    }

    fn get_default_schema(&mut self) -> Result<String> {
        Ok(SCHEMA.to_owned())
    }

    fn list_tables(&mut self) -> Result<Vec<TableName>> {
        catalog::list_tables(self)
    }

    fn describe_tables(&mut self, names: &[TableName]) -> Result<Vec<Option<Table>>> {
        catalog::describe_tables(self, names)
    }

    fn scan_rows(&mut self, columns: &[Column], from: &Select, sink: &mut RowSink<'_>) -> Result<()> {
        let from = &Renderer(self.dialect()).render_from(from)?;
        let mut statement = self
            .db
            .prepare(&format!("SELECT {} FROM {from}", render_column_list(&SqliteDialect, columns)))
            .map_err(convert_error)?;
        let mut rows = statement.raw_query();
        let mut buffer = Vec::new();
        while let Some(row) = rows.next().map_err(convert_error)? {
            let mut out = RowWriter::reuse(&mut buffer, columns.len());
            for (index, column) in columns.iter().enumerate() {
                write_cell(row.get_ref(index).map_err(convert_error)?, column, &mut out)?;
            }
            sink(out.finish())?;
        }
        Ok(())
    }
}

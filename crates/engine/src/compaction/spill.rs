//! A multiset of rows in a temporary file, which the operating system deletes when it is closed.
//!
//! Invariant: at most `CACHE_BYTES` of the file are in memory.

use nightload_core::{Error, Result};
use redb::backends::FileBackend;
use redb::{Database, ReadableTable, Table, TableDefinition, WriteTransaction};

const CACHE_BYTES: usize = 8 << 20;
/// The number of copies of each row, which is at least 1.
const COPY_COUNTS: TableDefinition<'_, &[u8], u64> = TableDefinition::new("copy_counts");

pub struct SpillFile {
    /// Never committed. Declared first, because it must be dropped before the database.
    transaction: WriteTransaction,
    _database: Database,
}

impl SpillFile {
    pub fn create() -> Result<Self> {
        let backend = FileBackend::new(tempfile::tempfile().map_err(convert_error)?);
        let database =
            Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(backend).map_err(convert_error)?;
        let transaction = database.begin_write().map_err(convert_error)?;
        Ok(Self { transaction, _database: database })
    }

    /// Adds `rows`, each with its number of copies.
    pub fn add_rows(&mut self, rows: impl IntoIterator<Item = (Vec<u8>, u64)>) -> Result<()> {
        let mut table = self.open_table()?;
        for (row, added_count) in rows {
            let previous = table.insert(row.as_slice(), added_count).map_err(convert_error)?;
            if let Some(previous_count) = previous.map(|count| count.value()) {
                table.insert(row.as_slice(), previous_count + added_count).map_err(convert_error)?;
            }
        }
        Ok(())
    }

    /// Removes one copy of `row`, and returns whether there was one.
    pub fn remove_row(&mut self, row: &[u8]) -> Result<bool> {
        let mut table = self.open_table()?;
        let copy_count = table.remove(row).map_err(convert_error)?.map_or(0, |count| count.value());
        if copy_count > 1 {
            table.insert(row, copy_count - 1).map_err(convert_error)?;
        }
        Ok(copy_count > 0)
    }

    /// Visits each distinct row with its number of copies.
    pub fn visit_rows(&self, mut visit: impl FnMut(&[u8], u64) -> Result<()>) -> Result<()> {
        let table = self.open_table()?;
        for entry in table.iter().map_err(convert_error)? {
            let (row, copy_count) = entry.map_err(convert_error)?;
            visit(row.value(), copy_count.value())?;
        }
        Ok(())
    }

    fn open_table(&self) -> Result<Table<'_, &'static [u8], u64>> {
        self.transaction.open_table(COPY_COUNTS).map_err(convert_error)
    }
}

fn convert_error(error: impl Into<redb::Error>) -> Error {
    let error = error.into();
    Error::failed(&error).with_source(error).add_context("the temporary file for a large transaction")
}

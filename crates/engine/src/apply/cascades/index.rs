//! The child rows of each parent key, in a temporary file of which a fixed amount is in memory.
//!
//! Invariant: the rows of a key are complete once it has been fetched. Before that, the index has only what the log has
//! changed, and a fetch adds the warehouse's rows underneath.

use std::ops::Bound;

use nightload_core::model::Row;
use nightload_core::{Error, Result};
use redb::backends::FileBackend;
use redb::{Database, ReadableTable, Table, TableDefinition};
use xxhash_rust::xxh3::xxh3_128;

use super::shape::{Digest, LinkShapes};

const CACHE_BYTES: usize = 16 << 20;
/// By the digest of a foreign key and its value, and by the row's identity: the number of copies, and the row.
const ROWS: TableDefinition<'_, (u128, u128), (i64, &[u8])> = TableDefinition::new("rows");
/// By the same digest: the marks that it has.
const MARKS: TableDefinition<'_, u128, u8> = TableDefinition::new("marks");

#[derive(Clone, Copy)]
pub enum Mark {
    Fetched = 1,
    /// A parent row has given up the key.
    Vacated = 2,
    /// The action of another foreign key has taken a child from the key.
    Displaced = 4,
}

/// How a row came to be known.
#[derive(Clone, Copy)]
pub enum RowEvent {
    Inserted,
    Deleted,
    /// It was there before every logged change.
    Fetched,
    /// It was not, whatever a later fetch finds.
    Absent,
}

/// One distinct child row.
pub struct IndexedRow {
    pub identity: u128,
    pub copy_count: i64,
    pub bytes: Vec<u8>,
}

pub struct LinkIndex<'a> {
    shapes: &'a LinkShapes<'a>,
    rows: Table<'a, (u128, u128), (i64, &'static [u8])>,
    marks: Table<'a, u128, u8>,
    /// For each table, how often it has been truncated. That is part of each digest.
    truncate_counts: Vec<u64>,
}

fn convert_error(error: impl Into<redb::Error>) -> Error {
    let error = error.into();
    Error::failed(&error).with_source(error).add_context("the temporary file for the actions of foreign keys")
}

/// Calls `action` with an empty index.
pub fn with_link_index<T>(shapes: &LinkShapes<'_>, action: impl FnOnce(LinkIndex<'_>) -> Result<T>) -> Result<T> {
    let backend = FileBackend::new(tempfile::tempfile().map_err(convert_error)?);
    let database =
        Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(backend).map_err(convert_error)?;
    // It is never committed.
    let transaction = database.begin_write().map_err(convert_error)?;
    let rows = transaction.open_table(ROWS).map_err(convert_error)?;
    let marks = transaction.open_table(MARKS).map_err(convert_error)?;
    action(LinkIndex { shapes, rows, marks, truncate_counts: vec![0; shapes.tables.len()] })
}

impl LinkIndex<'_> {
    fn compute_slot(&self, edge_index: usize, key: &[Digest]) -> u128 {
        let prefix =
            [edge_index as u64, self.truncate_counts[self.shapes.edges[edge_index].child]].map(u64::to_le_bytes);
        xxh3_128(&[prefix.as_flattened(), key.as_flattened()].concat())
    }

    pub fn truncate_table(&mut self, table_index: usize) {
        self.truncate_counts[table_index] += 1;
    }

    pub fn is_truncated(&self, table_index: usize) -> bool {
        self.truncate_counts[table_index] > 0
    }

    pub fn has_mark(&self, edge_index: usize, key: &[Digest], mark: Mark) -> Result<bool> {
        let marks = self.marks.get(self.compute_slot(edge_index, key)).map_err(convert_error)?;
        Ok(marks.is_some_and(|marks| marks.value() & mark as u8 != 0))
    }

    /// Returns whether the mark is new.
    pub fn set_mark(&mut self, edge_index: usize, key: &[Digest], mark: Mark) -> Result<bool> {
        let slot = self.compute_slot(edge_index, key);
        let marks = self.marks.get(slot).map_err(convert_error)?.map_or(0, |marks| marks.value());
        self.marks.insert(slot, marks | mark as u8).map_err(convert_error)?;
        Ok(marks & mark as u8 == 0)
    }

    /// Records `event` for the child `row` under each of its foreign keys.
    pub fn record_row(&mut self, table_index: usize, row: Row<'_>, event: RowEvent) -> Result<()> {
        for (edge_index, edge) in self.shapes.list_incoming(table_index) {
            if let Some(key) = edge.compute_child_key(row) {
                self.record_child(edge_index, &key, row, event)?;
            }
        }
        Ok(())
    }

    /// Records `event` for `row` as a child of `key` alone.
    pub fn record_child(&mut self, edge_index: usize, key: &[Digest], row: Row<'_>, event: RowEvent) -> Result<()> {
        let table = &self.shapes.tables[self.shapes.edges[edge_index].child];
        let entry_key = (self.compute_slot(edge_index, key), u128::from_be_bytes(table.compute_identity(row)));
        let known_count = self.rows.get(entry_key).map_err(convert_error)?.map(|entry| entry.value().0);
        let copy_count = match (table.is_unique, event, known_count) {
            (_, RowEvent::Absent, Some(_)) | (true, RowEvent::Fetched, Some(_)) => return Ok(()),
            (_, RowEvent::Absent, None) | (true, RowEvent::Deleted, _) => 0,
            (true, RowEvent::Inserted | RowEvent::Fetched, _) => 1,
            (false, RowEvent::Inserted | RowEvent::Fetched, _) => known_count.unwrap_or(0) + 1,
            (false, RowEvent::Deleted, _) => known_count.unwrap_or(0) - 1,
        };
        self.rows.insert(entry_key, (copy_count, row.bytes())).map(drop).map_err(convert_error)
    }

    /// The first child of `key` whose identity follows `previous`. The index may be written between two calls.
    pub fn find_next_child(
        &self,
        edge_index: usize,
        key: &[Digest],
        previous: Option<u128>,
    ) -> Result<Option<IndexedRow>> {
        let slot = self.compute_slot(edge_index, key);
        let start = previous.map_or(Bound::Included((slot, 0)), |identity| Bound::Excluded((slot, identity)));
        for entry in self.rows.range((start, Bound::Included((slot, u128::MAX)))).map_err(convert_error)? {
            let (entry_key, value) = entry.map_err(convert_error)?;
            if let (copy_count @ 1.., bytes) = value.value() {
                return Ok(Some(IndexedRow { identity: entry_key.value().1, copy_count, bytes: bytes.to_vec() }));
            }
        }
        Ok(None)
    }
}

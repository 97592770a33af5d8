//! The state of one copied target, from `prepare` to `publish`.

use nightload_core::Result;
use nightload_core::connector::{Transaction, Warehouse};
use nightload_core::model::{Position, TableName, Watermark};
use serde::{Deserialize, Serialize};

use crate::pipeline::poll::NextCursor;
use crate::pipeline::row_reader::RowReader;
use crate::sqlgen::PartialCopy;
use crate::state::{SnapshotHeader, StateStore};

/// Beyond this many tables, round trips cost more than rows do.
pub const MANY_TABLES: usize = 24;

/// The complete work tables of a snapshot.
pub struct SourceCopy {
    /// In the order of their targets.
    pub tables: Vec<SnapshotTable>,
    /// The log position before the copy; `None` if no copied table has a log.
    pub start: Option<Position>,
    /// The position that the work tables reflect.
    pub end: Watermark,
    pub cursors: Vec<NextCursor>,
    /// An earlier publication has brought every other target to `end`.
    pub is_caught_up: bool,
}

impl SourceCopy {
    pub fn find_table(&self, target_index: usize) -> Option<&SnapshotTable> {
        let index = self.tables.binary_search_by_key(&target_index, |table| table.target_index).ok()?;
        Some(&self.tables[index])
    }
}

/// A work table: the copy of a source table, which readers of the target do not see.
pub struct SnapshotTable {
    pub target_index: usize,
    pub header: SnapshotHeader,
    pub reader: RowReader,
    /// The number of each chunk that is yet to be copied, and its relation in the source's SQL.
    pub pending_chunks: Vec<(i64, String)>,
    pub estimated_rows: u64,
    /// An earlier attempt created it.
    pub is_resumed: bool,
    /// It has all of the target's columns, and is published by a rename. Otherwise the target is built from it, or
    /// reconciled with it.
    pub becomes_target: bool,
    /// Its indexes are being built beside the copy of other tables, so `index` leaves it out.
    pub is_indexed_early: bool,
    /// Its indexes are left to `deferred_indexes`.
    pub defers_indexes: bool,
    /// Set by `compare`, if the table has only the rows that differ from the target's.
    pub partial_copy: Option<PartialCopy>,
    /// The number of source rows that `compare` has read.
    pub compared_row_count: u64,
    /// Set by `copy` and `index`.
    pub contents: CopyContents,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyContents {
    /// The rows need no replay.
    Exact { row_count: u64 },
    /// The rows were read at different log positions since `header.base`.
    NeedsReplay,
    /// The rows of a new target, counted after their replay.
    Replayed { row_count: u64 },
}

impl SnapshotTable {
    pub fn get_name(&self) -> &TableName {
        &self.header.table
    }

    /// Records in `transaction`, which has the chunk's rows, that the chunk is copied.
    pub fn complete_chunk(
        &self,
        transaction: &mut Transaction<'_>,
        store: &StateStore,
        chunk_number: i64,
        fencing_token: &str,
    ) -> Result<()> {
        // The bad rows are in memory only, so no later attempt may go on with this copy.
        if self.reader.screen.as_ref().is_some_and(|screen| screen.has_found_rows()) {
            transaction.execute_statements(&[store.build_header_removal(self.get_name())])?;
        }
        transaction.execute_fenced(store.build_chunk_completion(self.get_name(), chunk_number, fencing_token))
    }

    /// Known for each new target, once the table is indexed.
    pub fn get_row_count(&self) -> Option<u64> {
        match self.contents {
            CopyContents::Exact { row_count } | CopyContents::Replayed { row_count } => Some(row_count),
            CopyContents::NeedsReplay => None,
        }
    }
}

/// How many connections share the chunks or ranges of a large table.
pub fn count_parallel_writers() -> usize {
    std::thread::available_parallelism().map_or(2, usize::from) + 1
}

/// Every connection that writes work tables.
pub fn list_writers<'a>(
    main_writer: &'a mut Box<dyn Warehouse>,
    extra_writers: &'a mut [Box<dyn Warehouse>],
) -> Vec<&'a mut dyn Warehouse> {
    std::iter::once(main_writer).chain(extra_writers).map(|writer| &mut **writer as &mut dyn Warehouse).collect()
}

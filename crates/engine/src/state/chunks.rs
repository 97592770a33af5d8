//! The progress of unfinished snapshots, in `nightload_chunks`.
//!
//! Invariant: a chunk is marked as done in the transaction that loads its rows.

use std::collections::{HashMap, HashSet};

use nightload_core::Result;
use nightload_core::connector::Warehouse;
use nightload_core::model::{TableName, Value};
use nightload_core::sql::{Expr, Statement, TableAlias, TableKind};

use super::layout::CHUNKS;
use super::records::SnapshotHeader;
use super::store::StateStore;

/// The chunk number of the row that holds a work table's `SnapshotHeader`. That row is always pending.
pub(super) const HEADER_CHUNK: i64 = -1;
/// The values of the column `done`.
const PENDING: i64 = 0;
pub(super) const DONE: i64 = 1;

/// What remains of an earlier copy into one work table.
#[derive(Default)]
pub struct PendingCopy {
    pub header: Option<SnapshotHeader>,
    /// The number of each chunk that is not loaded yet, and the source's SQL for its rows or its step of a build.
    pub chunks: Vec<(i64, String)>,
}

impl StateStore {
    /// By the unqualified name of the work table.
    pub fn read_pending_copies(&self, warehouse: &mut dyn Warehouse) -> Result<HashMap<String, PendingCopy>> {
        let mut copies = HashMap::<String, PendingCopy>::new();
        for row in self.read_rows(warehouse, &CHUNKS, &["work_table", "chunk", "state"], self.match_status(PENDING))? {
            let copy = copies.entry(row.get_text(0).to_owned()).or_default();
            match row.parse(1)? {
                HEADER_CHUNK => copy.header = Some(serde_json::from_str(row.get_text(2))?),
                number => copy.chunks.push((number, row.get_text(2).to_owned())),
            }
        }
        Ok(copies)
    }

    /// The unqualified names of the work tables that have at least one loaded chunk.
    pub fn list_started_work_tables(&self, warehouse: &mut dyn Warehouse) -> Result<HashSet<String>> {
        self.read_work_table_names(warehouse, self.match_status(DONE))
    }

    pub(super) fn list_work_tables(&self, warehouse: &mut dyn Warehouse) -> Result<HashSet<String>> {
        self.read_work_table_names(warehouse, self.match_package())
    }

    /// Records a work table and its pending `chunks`.
    pub fn build_chunk_inserts(
        &self,
        header: &SnapshotHeader,
        chunks: &[(i64, String)],
        fencing_token: &str,
    ) -> Result<Vec<Statement>> {
        let header_row = (HEADER_CHUNK, serde_json::to_string(header)?);
        let mut statements = Vec::new();
        for (number, state) in std::iter::once(&header_row).chain(chunks) {
            let row = [
                Value::Text(&self.package),
                Value::Text(&header.table.name),
                Value::Int(*number),
                Value::Int(PENDING),
                Value::Text(fencing_token),
                Value::Text(state),
            ];
            statements.push(self.build_insert(&CHUNKS, &row));
        }
        Ok(statements)
    }

    /// Marks a chunk as done. The update matches no row if another loader has replaced `fencing_token`.
    pub fn build_chunk_completion(&self, work_table: &TableName, number: i64, fencing_token: &str) -> Statement {
        let filter = self.match_chunk(work_table, number, fencing_token);
        self.build_update(&CHUNKS, vec![("done".to_owned(), DONE.into())], filter)
    }

    /// Like `build_chunk_completion`, for a step of a build. The chunk's state becomes the step's `row_count`.
    pub fn build_step_completion(
        &self,
        table: &TableName,
        number: i64,
        row_count: u64,
        fencing_token: &str,
    ) -> Statement {
        let state = self.build_text_literal(&row_count.to_string());
        let assignments = vec![("done".to_owned(), DONE.into()), ("state".to_owned(), state)];
        self.build_update(&CHUNKS, assignments, self.match_chunk(table, number, fencing_token))
    }

    /// The number of rows that the completed steps have inserted into the shadow table `table`.
    pub fn sum_step_row_counts(&self, warehouse: &mut dyn Warehouse, table: &TableName) -> Result<u64> {
        let filter = self.match_status(DONE).and(self.match_text("work_table", &table.name));
        self.read_rows(warehouse, &CHUNKS, &["state"], filter)?.iter().map(|row| row.parse::<u64>(0)).sum()
    }

    fn match_chunk(&self, work_table: &TableName, number: i64, fencing_token: &str) -> Expr {
        Expr::all([
            self.match_holder(fencing_token),
            self.match_text("work_table", &work_table.name),
            TableAlias::TARGET.named("chunk").eq(Expr::Variable(number)),
        ])
    }

    /// Keeps a work table from being resumed.
    pub fn build_header_removal(&self, work_table: &TableName) -> Statement {
        self.build_delete(&CHUNKS, self.match_header(work_table))
    }

    /// Replaces the header of its work table, unless that has been removed.
    pub fn build_header_update(&self, header: &SnapshotHeader) -> Result<Statement> {
        let state = self.build_text_literal(&serde_json::to_string(header)?);
        Ok(self.build_update(&CHUNKS, vec![("state".to_owned(), state)], self.match_header(&header.table)))
    }

    fn match_header(&self, work_table: &TableName) -> Expr {
        let is_header = TableAlias::TARGET.named("chunk").eq(HEADER_CHUNK);
        Expr::all([self.match_package(), self.match_text("work_table", &work_table.name), is_header])
    }

    /// Drops a work table if it exists, and deletes its header and chunks.
    pub fn build_work_table_removal(&self, work_table: &TableName) -> [Statement; 2] {
        let filter = self.match_package().and(self.match_text("work_table", &work_table.name));
        [Statement::DropTable { table: work_table.clone(), kind: TableKind::Work }, self.build_delete(&CHUNKS, filter)]
    }

    fn match_status(&self, status: i64) -> Expr {
        self.match_package().and(TableAlias::TARGET.named("done").eq(status))
    }

    fn read_work_table_names(&self, warehouse: &mut dyn Warehouse, filter: Expr) -> Result<HashSet<String>> {
        let rows = self.read_rows(warehouse, &CHUNKS, &["work_table"], filter)?;
        Ok(rows.iter().map(|row| row.get_text(0).to_owned()).collect())
    }
}

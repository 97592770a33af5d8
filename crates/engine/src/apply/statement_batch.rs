//! Collects statements so that they share round trips, and returns their row counts by handle.
//!
//! Invariant: a handle refers to one statement, whatever is added before or after it.

use crate::sqlgen::PlannedStatement;

/// Identifies a statement in the `StatementResults` of the execution that follows its addition.
#[derive(Debug, Clone, Copy)]
pub struct StatementHandle(usize);

#[derive(Default)]
pub(super) struct StatementBatch {
    pending: Vec<PlannedStatement>,
    /// The number of statements that have been taken for execution.
    taken_count: usize,
}

impl StatementBatch {
    pub fn add_statement(&mut self, statement: PlannedStatement) -> StatementHandle {
        let handle = StatementHandle(self.taken_count + self.pending.len());
        self.pending.push(statement);
        handle
    }

    pub fn pending(&self) -> &[PlannedStatement] {
        &self.pending
    }

    /// Returns the pending statements, and the handle of the first.
    pub fn take_pending(&mut self) -> (StatementHandle, Vec<PlannedStatement>) {
        let first_handle = StatementHandle(self.taken_count);
        self.taken_count += self.pending.len();
        (first_handle, std::mem::take(&mut self.pending))
    }
}

pub struct StatementResults {
    pub(super) first_handle: StatementHandle,
    pub(super) row_counts: Vec<u64>,
}

impl StatementResults {
    /// The number of rows that the statement wrote or counted.
    ///
    /// # Panics
    /// If `handle` belongs to another execution.
    pub fn get_row_count(&self, handle: StatementHandle) -> u64 {
        assert!(handle.0 >= self.first_handle.0, "{handle:?} belongs to an earlier execution");
        self.row_counts[handle.0 - self.first_handle.0]
    }
}

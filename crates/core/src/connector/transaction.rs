//! A guard over a warehouse's transaction.
//!
//! Invariant: statements that run through the guard take effect only if it is committed.

use super::Warehouse;
use crate::cancellation::is_cancelled;
use crate::sql::{Dialect, Statement};
use crate::{Error, ErrorKind, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TransactionMode {
    /// See [`Warehouse::begin_read`].
    Read,
    Write,
}

/// Rolls back when it is dropped without a commit.
///
/// After a transient error or a cancellation, the server may not respond and a rollback could block. The guard then
/// sends nothing: the caller must drop the connection, which rolls back too.
pub struct Transaction<'w> {
    warehouse: &'w mut dyn Warehouse,
    mode: TransactionMode,
    is_open: bool,
    has_transient_error: bool,
}

impl<'w> Transaction<'w> {
    pub fn begin(warehouse: &'w mut dyn Warehouse, mode: TransactionMode) -> Result<Self> {
        let mut transaction = Self { warehouse, mode, is_open: false, has_transient_error: false };
        transaction.ensure_open()?;
        Ok(transaction)
    }

    /// A write transaction that begins at its first use, and costs nothing if it is never used.
    pub fn begin_deferred(warehouse: &'w mut dyn Warehouse) -> Self {
        Self { warehouse, mode: TransactionMode::Write, is_open: false, has_transient_error: false }
    }

    pub fn dialect(&self) -> &'static dyn Dialect {
        self.warehouse.dialect()
    }

    /// The connection, inside this transaction.
    pub fn get_warehouse(&mut self) -> Result<&mut dyn Warehouse> {
        self.ensure_open()?;
        Ok(&mut *self.warehouse)
    }

    /// Returns one row count for each of `statements`.
    pub fn execute_statements(&mut self, statements: &[Statement]) -> Result<Vec<u64>> {
        self.ensure_open()?;
        let row_counts = self.call_backend(|warehouse| warehouse.execute_statements(statements))?;
        if row_counts.len() < statements.len() {
            return Err(Error::failed("the warehouse gave too few answers"));
        }
        Ok(row_counts)
    }

    /// Executes an `update` whose filter has the fencing token, and fails if it does not match exactly one row.
    pub fn execute_fenced(&mut self, update: Statement) -> Result<()> {
        if self.execute_statements(&[update])? == [1] { Ok(()) } else { Err(build_fenced_error()) }
    }

    /// Returns once the transaction is durable.
    pub fn commit(mut self) -> Result<()> {
        self.commit_and_chain()
    }

    /// Commits. The next use of the guard begins another transaction.
    pub fn commit_and_chain(&mut self) -> Result<()> {
        if self.is_open {
            self.call_backend(|warehouse| warehouse.commit_transaction())?;
            self.is_open = false;
        }
        Ok(())
    }

    /// Unlike a drop, this is always sent and reports its failure, so the connection can be used afterwards.
    pub fn roll_back(mut self) -> Result<()> {
        if std::mem::take(&mut self.is_open) { self.warehouse.roll_back_transaction() } else { Ok(()) }
    }

    fn ensure_open(&mut self) -> Result<()> {
        if self.is_open {
            return Ok(());
        }
        // A backend whose BEGIN has failed may need a rollback too.
        self.is_open = true;
        match self.mode {
            TransactionMode::Read => self.call_backend(|warehouse| warehouse.begin_read()),
            TransactionMode::Write => self.call_backend(|warehouse| warehouse.begin_write()),
        }
    }

    fn call_backend<T>(&mut self, call: impl FnOnce(&mut dyn Warehouse) -> Result<T>) -> Result<T> {
        call(&mut *self.warehouse).inspect_err(|error| self.has_transient_error |= error.kind == ErrorKind::Transient)
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if !self.is_open || self.has_transient_error || is_cancelled() {
            return;
        }
        if let Err(error) = self.warehouse.roll_back_transaction() {
            log::debug!("the rollback failed, so the transaction ends with its connection: {}", error.cause);
        }
    }
}

/// The error for a loader whose fencing token has been replaced.
pub fn build_fenced_error() -> Error {
    Error::new(ErrorKind::Fenced, "another process has taken over this package").remedy("let it finish")
}

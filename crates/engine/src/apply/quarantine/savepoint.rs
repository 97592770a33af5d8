//! Runs part of a transaction so that a bad row undoes only that part.

use nightload_core::connector::{SavepointCommand, SavepointSupport};
use nightload_core::{ErrorKind, Result};

use crate::apply::ChangeApplier;

/// The savepoint that holds no other. Some warehouses cannot nest two of one name.
pub const INNER_SAVEPOINT: &str = "nightload_inner";
pub const OUTER_SAVEPOINT: &str = "nightload_outer";

/// What happens to the writes of a part that succeeds.
#[derive(Clone, Copy, PartialEq)]
pub enum OnSuccess {
    Keep,
    RollBack,
}

impl ChangeApplier<'_> {
    pub(super) fn get_savepoint_support(&mut self) -> Result<SavepointSupport> {
        Ok(self.get_warehouse()?.get_savepoint_support())
    }

    /// Executes the statements that `add_statements` adds. The inner error is one that a row has caused, and after
    /// which the transaction is as it was before.
    pub(super) fn try_in_savepoint<T>(
        &mut self,
        name: &str,
        on_success: OnSuccess,
        add_statements: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Result<T>> {
        self.execute_pending()?;
        let earlier_counts: Vec<_> = self.targets.iter().map(|target| target.counts).collect();
        self.get_warehouse()?.execute_savepoint(SavepointCommand::Create, name)?;
        let result = add_statements(self).and_then(|value| self.execute_pending().map(|_| value));
        match result {
            Ok(value) if on_success == OnSuccess::Keep => {
                self.get_warehouse()?.execute_savepoint(SavepointCommand::Release, name)?;
                return Ok(Ok(value));
            }
            Err(error) if error.kind != ErrorKind::InvalidData && !error.is_constraint_violation => return Err(error),
            _ => {}
        }
        self.discard_pending();
        if let Err(rollback_error) = self.get_warehouse()?.execute_savepoint(SavepointCommand::RollBack, name) {
            // The row's error has ended the whole transaction.
            return Err(result.err().unwrap_or(rollback_error));
        }
        for (target, counts) in self.targets.iter_mut().zip(earlier_counts) {
            target.counts = counts;
        }
        Ok(result)
    }
}

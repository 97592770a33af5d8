//! The state of one warehouse transaction that writes targets, and the execution of its statements.
//!
//! Invariant: statements run in the order in which they were added, and each row count is used as its `RowCountUse`
//! says before any caller sees it.

use std::sync::Arc;

use nightload_core::connector::{Transaction, Warehouse};
use nightload_core::model::{DateTimeValue, RowCounts};
use nightload_core::sql::{Dialect, Relation};
use nightload_core::{Error, Result};

use super::bad_rows::Screen;
use super::blocks::InputChange;
use super::group_clocks::GroupClocks;
use super::quarantine::{CopyScreen, Quarantine};
use super::side_connection::{SideConnection, SideJob};
use super::staging::DirectInserts;
use super::statement_batch::{StatementBatch, StatementHandle, StatementResults};
use crate::compaction::Operation;
use crate::planner::Plan;
use crate::sqlgen::{AppendedKeys, CopyChanges, PartialCopy, PlannedStatement, RowCountUse, StatementBuilder};
use crate::state::StateStore;

/// The complete set of rows that a target is reconciled with.
#[derive(Debug, Clone)]
pub enum Refill {
    /// A copy of source rows. `keys` has every key of the source table; without it, nothing is deleted.
    Copy { rows: Relation, keys: Option<Relation> },
    /// The rows of a derived target, computed from its replicas.
    Recompute,
    /// The work table has been renamed to the target, which therefore has its rows already.
    Renamed,
}

/// The contents of a target's staging table.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum StageState {
    #[default]
    Empty,
    /// The rows of one `ChangeBatch`.
    SingleBatch { is_large: bool },
    /// Any number of batches. The table is indexed, so that more can be merged into it.
    MergedBatches,
    /// Rows that the warehouse computed, from a refill or from changed replicas.
    Computed { is_large: bool },
}

/// The applier's state for one target.
#[derive(Default)]
pub struct TargetProgress {
    /// Consumed by the next `apply_staged`.
    pub refill: Option<Refill>,
    /// Has the bad rows that the copy in `refill` lacks. Consumed with it.
    pub copy_screen: Option<Arc<CopyScreen>>,
    /// Set if the copy in `refill` leaves out the rows that the target has. Consumed with it.
    pub partial_copy: Option<PartialCopy>,
    /// The table is adopted and has no `deletes` or `keep`, so a refill fails if it has rows that the source lacks.
    pub is_guarded: bool,
    /// Changes to the replicas of this derived target are not applied to it.
    pub is_idle: bool,
    /// A snapshot of its source table fails if that has a key twice, so the log need not be checked for it.
    pub has_checked_keys: bool,
    /// Indexes of a replica's fields that logged changes may lack, and that are taken from its work table.
    pub unlogged_fields: Vec<usize>,
    /// Since the last commit.
    pub counts: RowCounts,
    pub(super) stage: StageState,
    pub(super) change: InputChange,
    /// For a plain copy that blocks read: what the batch changes, and its new rows until they are written.
    pub(super) copy_changes: CopyChanges,
    pub(super) direct_inserts: Option<DirectInserts>,
    /// What a replica has received beside its stage since the last `apply_staged`.
    pub(super) appended_keys: Option<AppendedKeys>,
    /// `counts.changes_read` at the end of the last `apply_staged`. One transaction may apply several batches.
    pub(super) applied_read_count: u64,
    /// Statements that must follow the deletes of the tables that reference this one.
    pub(super) deferred_deletes: Vec<PlannedStatement>,
}

impl TargetProgress {
    pub(super) fn count_unapplied_reads(&self) -> u64 {
        self.counts.changes_read - self.applied_read_count
    }
}

pub struct ChangeApplier<'a> {
    pub plan: &'a Plan,
    /// The value for `run_id` columns.
    pub run_id: i64,
    /// The value for `batch_id` columns.
    pub batch_id: i64,
    /// One for each target of `plan`.
    pub targets: Vec<TargetProgress>,
    /// Set if there may be bad rows.
    pub screen: Option<Screen>,
    pub quarantine: Quarantine<'a>,
    /// Set if the transaction writes nothing but batches of the log.
    pub side_connection: Option<SideConnection<'a>>,
    /// The time of the last commit that the targets have. Each row that is staged is later.
    pub(super) applied_clock: DateTimeValue,
    /// As of the rows that are staged.
    pub group_clocks: GroupClocks,
    /// As of `applied_clock`.
    pub(super) applied_group_clocks: GroupClocks,
    transaction: Transaction<'a>,
    batch: StatementBatch,
}

impl<'a> ChangeApplier<'a> {
    pub fn new(transaction: Transaction<'a>, plan: &'a Plan, run_id: i64) -> Self {
        let targets = plan.model.targets.iter().map(|_| TargetProgress::default()).collect();
        Self {
            plan,
            run_id,
            batch_id: 0,
            targets,
            screen: None,
            quarantine: Quarantine::default(),
            side_connection: None,
            applied_clock: DateTimeValue::default(),
            group_clocks: GroupClocks::default(),
            applied_group_clocks: GroupClocks::default(),
            transaction,
            batch: StatementBatch::default(),
        }
    }

    pub fn get_builder(&self, target_index: usize) -> StatementBuilder<'a> {
        let builder = StatementBuilder::new(self.transaction.dialect(), &self.plan.model, target_index, self.run_id);
        let lookup_horizon = self.group_clocks.find_lookup_horizon(builder.model, builder.target);
        StatementBuilder { batch_id: self.batch_id, lookup_horizon, ..builder }
    }

    pub fn get_dialect(&self) -> &'static dyn Dialect {
        self.transaction.dialect()
    }

    /// The connection, inside the transaction. Pending statements have not run on it.
    pub fn get_warehouse(&mut self) -> Result<&mut dyn Warehouse> {
        self.transaction.get_warehouse()
    }

    pub fn add_statement(&mut self, statement: impl Into<PlannedStatement>) -> StatementHandle {
        self.batch.add_statement(statement.into())
    }

    pub fn add_statements(&mut self, statements: impl IntoIterator<Item = impl Into<PlannedStatement>>) {
        for statement in statements {
            self.add_statement(statement);
        }
    }

    /// Executes the statements that have been added since the last execution.
    pub fn execute_pending(&mut self) -> Result<StatementResults> {
        let (first_handle, pending) = self.batch.take_pending();
        if pending.is_empty() {
            return Ok(StatementResults { first_handle, row_counts: Vec::new() });
        }
        let (statements, row_count_uses): (Vec<_>, Vec<_>) =
            pending.into_iter().map(|planned| (planned.statement, planned.row_count_use)).unzip();
        let executed = self.transaction.execute_statements(&statements);
        let row_counts = executed.map_err(|error| self.plan.add_target_context(error))?;
        for (row_count_use, row_count) in row_count_uses.into_iter().zip(&row_counts) {
            self.use_row_count(row_count_use, *row_count)?;
        }
        Ok(StatementResults { first_handle, row_counts })
    }

    /// Forgets the statements that have been added since the last execution.
    pub(super) fn discard_pending(&mut self) {
        self.batch.take_pending();
    }

    /// Executes the pending statements and then `statement`, and returns its row count.
    pub fn query_row_count(&mut self, statement: impl Into<PlannedStatement>) -> Result<u64> {
        let handle = self.add_statement(statement);
        Ok(self.execute_pending()?.get_row_count(handle))
    }

    fn use_row_count(&mut self, row_count_use: RowCountUse, row_count: u64) -> Result<()> {
        match row_count_use {
            RowCountUse::Statistic(index, Operation::Insert) => self.targets[index].counts.inserted += row_count,
            RowCountUse::Statistic(index, Operation::Update) => self.targets[index].counts.updated += row_count,
            RowCountUse::Statistic(index, _) => self.targets[index].counts.deleted += row_count,
            RowCountUse::Assertion(error) if row_count > 0 => {
                return Err(Error { cause: error.cause.replace("{n}", &row_count.to_string()), ..error });
            }
            RowCountUse::Assertion(_) | RowCountUse::Ignored => {}
        }
        Ok(())
    }

    /// Returns each target's counts and resets them. Pending statements are executed only if they add to the counts.
    pub(super) fn take_counts(&mut self) -> Result<Vec<RowCounts>> {
        if self.batch.pending().iter().any(|planned| matches!(planned.row_count_use, RowCountUse::Statistic(..))) {
            self.execute_pending()?;
        }
        let mut counts = Vec::new();
        for target in &mut self.targets {
            target.applied_read_count = 0;
            counts.push(std::mem::take(&mut target.counts));
        }
        Ok(counts)
    }

    /// If there is a screen, executes the pending statements and then calls `check`.
    pub(super) fn run_screen<T>(
        &mut self,
        check: impl FnOnce(&mut Screen, &mut dyn Warehouse) -> Result<T>,
    ) -> Result<Option<T>> {
        if self.screen.is_some() {
            self.execute_pending()?;
        }
        let Some(screen) = &mut self.screen else { return Ok(None) };
        check(screen, self.transaction.get_warehouse()?).map(Some)
    }

    /// Starts `job` on the side connection if that can run it, and returns whether it has.
    pub(super) fn start_side_job(&mut self, job: SideJob) -> Result<bool> {
        self.execute_pending()?;
        let main = self.transaction.get_warehouse()?;
        match self.side_connection.as_mut().filter(|side| side.is_current && main.supports_side_reads()) {
            Some(side) => side.start_job(main, job),
            None => Ok(false),
        }
    }

    /// Records that a table is written which a job of the side connection could read.
    pub(super) fn outdate_side_connection(&mut self) {
        self.side_connection.iter_mut().for_each(|side| side.is_current = false);
    }

    /// If the side connection has a job, executes the pending statements beside it and then takes its result.
    pub(super) fn finish_side_job(&mut self) -> Result<()> {
        if self.side_connection.as_ref().is_some_and(SideConnection::has_job) {
            self.execute_pending()?;
        }
        let Some(side) = self.side_connection.as_mut().filter(|side| side.has_job()) else { return Ok(()) };
        side.finish_job(self.transaction.get_warehouse()?).map_err(|error| self.plan.add_target_context(error))
    }

    /// Records the bad rows that were skipped. Fails if the source still has one that is not in quarantine.
    pub(super) fn record_rejects(&mut self, store: &StateStore) -> Result<()> {
        let model = &self.plan.model;
        let insert = self.run_screen(|screen, warehouse| {
            screen.require_replaced(model, warehouse)?;
            screen.build_reject_insert(model, store)
        })?;
        self.add_statements(insert.flatten());
        let replacement = self.quarantine.prepare_commit(model, store)?;
        self.add_statements(replacement);
        Ok(())
    }

    /// Executes the pending statements and commits them, without a checkpoint.
    pub fn commit(mut self) -> Result<()> {
        self.commit_and_chain()
    }

    pub(super) fn commit_and_chain(&mut self) -> Result<()> {
        self.execute_pending()?;
        self.side_connection.iter_mut().for_each(|side| side.is_current = true);
        self.transaction.commit_and_chain()
    }

    pub fn roll_back(self) -> Result<()> {
        self.transaction.roll_back()
    }
}

//! Maintains the blocks of queries, and tells them what has changed in their inputs.
//!
//! Invariant: a block is evaluated only if a row that it reads has changed. Whatever changes a table that blocks read
//! sets its `InputChange`, or else has those blocks refilled.

use nightload_core::Result;
use nightload_core::model::DateTimeValue;
use nightload_core::sql::{JoinHint, Relation, Select, Statement};

use super::change_applier::{ChangeApplier, StageState};
use super::staging::MIN_LARGE_ROW_COUNT;
use crate::plan::select::{Block, Operation, list_upstream};
use crate::sqlgen::{BlockBatch, CopyChanges, PlannedStatement, SplitQuery, StatementBuilder};

/// What has happened to a table since the last `apply_staged`, for the blocks that read it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum InputChange {
    #[default]
    Unchanged,
    /// The temporary table `delta` or `touched` lists the changes.
    Listed,
    /// Any row of a mirrored table may have changed.
    Unlisted,
}

impl ChangeApplier<'_> {
    pub(super) fn count_inserted_rows(&mut self, inserts: [PlannedStatement; 2]) -> Result<[u64; 2]> {
        let handles = inserts.map(|insert| self.add_statement(insert));
        let results = self.execute_pending()?;
        Ok(handles.map(|handle| results.get_row_count(handle)))
    }

    pub(super) fn describe_batch<'c>(
        &self,
        index: usize,
        changed: &'c [bool],
        copies: &'c [CopyChanges],
        clock: DateTimeValue,
    ) -> BlockBatch<'c> {
        let is_table_stale = self.plan.tables[index].migration.needs_reconcile;
        BlockBatch { changed, copies, start: self.get_applied_clock(index), end: clock, is_table_stale }
    }

    /// What has happened to the target at `input`, for `block`. A shared copy may have a mirror too.
    fn get_input_change(&self, block: &Block, input: usize) -> InputChange {
        let progress = &self.targets[input];
        if self.plan.model.targets[input].replica.is_some() || matches!(block.operation, Operation::Mirror { .. }) {
            progress.change
        } else if progress.copy_changes.has_changes() {
            InputChange::Listed
        } else {
            InputChange::Unchanged
        }
    }

    /// Stages what the changes to its inputs mean for `block`.
    pub(super) fn stage_block(
        &mut self,
        builder: StatementBuilder<'_>,
        block: &Block,
        clock: DateTimeValue,
    ) -> Result<()> {
        let index = builder.target_index;
        let change =
            builder.target.list_replicas().map(|input| self.get_input_change(block, input)).max().unwrap_or_default();
        self.count_block_reads(index);
        self.finish_side_job()?;
        if change == InputChange::Unchanged {
            return Ok(());
        }
        let split = self.split_for_quarantine(builder, block)?;
        let has_untracked_rows = split.is_none() && self.has_quarantined_rows(builder);
        if change == InputChange::Unlisted || block.is_evaluated_whole() || has_untracked_rows {
            self.reset_quarantine(builder, clock);
            let rows = self.materialize_block(builder, block, split.as_ref(), clock)?;
            let keys = self.protect_quarantined_keys(builder, rows.clone())?;
            self.stage_differences(builder, &rows, Some(&keys), clock)?;
        } else {
            let is_listed = |input| self.get_input_change(block, input) == InputChange::Listed;
            let changed: Vec<_> = (0..self.targets.len()).map(is_listed).collect();
            let copies = self.list_copy_changes();
            let batch = self.describe_batch(index, &changed, &copies, clock);
            match &split {
                Some(split) => self.stage_split_changes(builder, split, batch)?,
                None => self.add_statements(builder.stage_block_changes(block, batch)),
            }
            if builder.target.replica.is_none() {
                self.add_statements(builder.count_staged_rows());
            }
        }
        let rows = Select::scan_unaliased(builder.get_stage().relation);
        self.targets[index].stage = match self.query_row_count(Statement::Count { rows, joins: JoinHint::Seek })? {
            0 => StageState::Empty,
            row_count => StageState::Computed { is_large: row_count >= MIN_LARGE_ROW_COUNT as u64 },
        };
        Ok(())
    }

    /// Returns all rows of `block`, for a refill.
    pub(super) fn evaluate_block(
        &mut self,
        builder: StatementBuilder<'_>,
        block: &Block,
        clock: DateTimeValue,
    ) -> Result<Relation> {
        self.count_block_reads(builder.target_index);
        let split = self.split_for_quarantine(builder, block)?;
        let target = builder.target;
        // Rows that are read once and need no check are not copied first.
        if target.existing.is_none()
            && split.is_none()
            && block.has_derived_key
            && target.lookups.is_empty()
            && target.null_members.is_empty()
        {
            return Ok(builder.build_block_rows(block));
        }
        self.materialize_block(builder, block, split.as_ref(), clock)
    }

    /// With `split`, the rows that fail go into quarantine.
    fn materialize_block(
        &mut self,
        builder: StatementBuilder<'_>,
        block: &Block,
        split: Option<&SplitQuery>,
        clock: DateTimeValue,
    ) -> Result<Relation> {
        if let Some(split) = split {
            return self.evaluate_split_query(builder, split, clock);
        }
        let (statements, rows) = builder.materialize_block(block);
        self.add_statements(statements);
        Ok(rows)
    }

    /// Creates the hidden block at `index` again, from its inputs as they are now.
    pub fn refill_block(&mut self, index: usize) -> Result<()> {
        let builder = self.get_builder(index);
        let Some(block) = builder.target.get_block() else { return Ok(()) };
        let rows =
            builder.select_as_staged(&builder.build_block_rows(block), self.get_applied_clock(index), JoinHint::Scan);
        self.create_table(builder, Some(&rows), self.get_applied_clock(index))
    }

    /// A query's table reports as many changes as the most changed table that it reads.
    fn count_block_reads(&mut self, index: usize) {
        let targets = &self.plan.model.targets;
        if targets[index].replica.is_none() {
            let inputs = list_upstream(targets, index, false).into_iter().filter(|input| *input != index);
            let read_count = inputs.map(|input| self.targets[input].count_unapplied_reads()).max();
            self.targets[index].counts.changes_read += read_count.unwrap_or(0);
        }
    }

    /// Lists the versions that were just written to a replica, if a block reads it.
    pub(super) fn record_delta(&mut self, builder: StatementBuilder<'_>) -> Result<()> {
        let index = builder.target_index;
        let mut blocks = builder.model.targets.iter().filter_map(|target| target.get_block());
        if builder.target.replica.is_none() || !blocks.any(|block| block.operation.list_inputs().contains(&index)) {
            return Ok(());
        }
        let (creation, inserts) = builder.collect_delta();
        self.add_statement(creation);
        let span_count: u64 = self.count_inserted_rows(inserts)?.iter().sum();
        if span_count > 0 {
            self.targets[index].change = InputChange::Listed;
        }
        // With statistics, a planner looks up a parent once for all of its changed children.
        if span_count >= MIN_LARGE_ROW_COUNT as u64 {
            self.add_statement(Statement::Analyze(builder.get_temporary_table("delta")));
        }
        Ok(())
    }

    /// Creates the temporary table `touched` once for each batch, if the target is mirrored.
    pub(super) fn create_touched_keys(&mut self, builder: StatementBuilder<'_>) {
        if builder.target.is_mirrored && self.targets[builder.target_index].change == InputChange::Unchanged {
            self.add_statement(builder.create_touched_keys());
            self.targets[builder.target_index].change = InputChange::Listed;
        }
    }

    /// Runs `insert`, which lists keys that are about to be written, if the table is mirrored.
    pub(super) fn record_touched_keys(
        &mut self,
        builder: StatementBuilder<'_>,
        insert: impl FnOnce() -> Option<PlannedStatement>,
    ) {
        let Some(insert) = builder.target.is_mirrored.then(insert).flatten() else { return };
        self.create_touched_keys(builder);
        if self.targets[builder.target_index].change == InputChange::Listed {
            self.add_statement(insert);
        }
    }

    /// Adds `statements`, which update the lookups of a target outside its stage.
    pub(super) fn add_lookup_updates(&mut self, builder: StatementBuilder<'_>, statements: Vec<PlannedStatement>) {
        for statement in statements {
            self.record_touched_keys(builder, || builder.record_updated_keys(&statement));
            self.add_statement(statement);
        }
    }
}

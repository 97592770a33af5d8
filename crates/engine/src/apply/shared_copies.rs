//! Lists what a batch changes in the plain copies that blocks read, before those are written.
//!
//! Invariant: such a copy is written only by `apply_staged`, after the spans that its changes end have been derived.

use nightload_core::Result;
use nightload_core::model::DateTimeValue;

use super::change_applier::{ChangeApplier, StageState};
use super::side_connection::SideJob;
use super::staging::MIN_LARGE_ROW_COUNT;
use crate::plan::select::Block;
use crate::sqlgen::{CopyChanges, StatementBuilder, has_changed_copy};

/// With statistics, a planner looks up a parent once for all of its changed children. Fewer rows do not repay that.
const MIN_ANALYZED_ROW_COUNT: u64 = 10_000;

impl<'a> ChangeApplier<'a> {
    /// Derives the spans that the staged changes of the shared copies end. No target is written yet.
    pub(super) fn start_spans(&mut self, clock: DateTimeValue) -> Result<()> {
        let mut copies: Vec<_> = (0..self.targets.len())
            .map(|index| self.get_builder(index))
            .filter(|builder| self.has_pending_copy_rows(*builder))
            .collect();
        if copies.is_empty() {
            return Ok(());
        }
        // Only the first to move totals can use the side connection, and the smallest table joins the most rows to each.
        copies.sort_by_key(|copy| copy.target.get_input().map(|input| input.table.estimated_rows));
        let mut has_spans = vec![false; self.targets.len()];
        for copy in &copies {
            self.regroup_totals(*copy, clock, &mut has_spans)?;
        }
        for copy in copies {
            self.collect_changed_rows(copy)?;
        }
        let changes = self.list_copy_changes();
        for (builder, block) in self.prepare_readers(&changes, &mut has_spans) {
            let index = builder.target_index;
            let batch = self.describe_batch(index, &[], &changes, self.get_clock(index, clock));
            self.add_statements(builder.start_spans(block, batch));
        }
        Ok(())
    }

    fn has_pending_copy_rows(&self, builder: StatementBuilder<'_>) -> bool {
        let progress = &self.targets[builder.target_index];
        (progress.stage != StageState::Empty || progress.copy_changes.has_changes()) && builder.is_shared_copy()
    }

    pub(super) fn list_copy_changes(&self) -> Vec<CopyChanges> {
        self.targets.iter().map(|target| target.copy_changes).collect()
    }

    /// Returns the blocks that derive spans from `changes`, and creates the temporary tables of those that are not yet
    /// marked in `has_spans`.
    fn prepare_readers(
        &mut self,
        changes: &[CopyChanges],
        has_spans: &mut [bool],
    ) -> Vec<(StatementBuilder<'a>, &'a Block)> {
        let mut readers = Vec::new();
        for (index, has_spans) in has_spans.iter_mut().enumerate() {
            let (builder, progress) = (self.get_builder(index), &self.targets[index]);
            let is_maintained = !progress.is_idle && progress.refill.is_none();
            if let Some(block) =
                builder.target.get_block().filter(|block| is_maintained && has_changed_copy(block, changes))
            {
                if !std::mem::replace(has_spans, true) {
                    self.add_statements(builder.create_spans(block));
                }
                readers.push((builder, block));
            }
        }
        readers
    }

    /// Applies the staged updates of `copy` that at most move totals to another group.
    fn regroup_totals(
        &mut self,
        copy: StatementBuilder<'a>,
        clock: DateTimeValue,
        has_spans: &mut [bool],
    ) -> Result<()> {
        let grouping_columns = if self.can_update_early(copy) { copy.list_grouping_columns() } else { Vec::new() };
        if grouping_columns.is_empty() {
            return Ok(());
        }
        let [creation, insert] = copy.collect_regrouped_rows(&grouping_columns);
        self.add_statement(creation);
        let row_count = self.query_row_count(insert)?;
        if row_count == 0 {
            return Ok(());
        }
        self.targets[copy.target_index].copy_changes.has_regrouped_rows = true;
        let changes = self.list_copy_changes();
        let (mut moves, mut outputs) = (Vec::new(), Vec::new());
        for (builder, block) in self.prepare_readers(&changes, has_spans) {
            let index = builder.target_index;
            let batch = self.describe_batch(index, &[], &changes, self.get_clock(index, clock));
            let statements = builder.regroup_totals(block, copy, &grouping_columns, batch);
            outputs.extend((!statements.is_empty()).then(|| builder.describe_sums(block)));
            moves.extend(statements.into_iter().map(|planned| planned.statement));
        }
        let is_large = row_count >= MIN_LARGE_ROW_COUNT as u64 && !moves.is_empty();
        let input = copy.describe_regrouped_rows(&grouping_columns);
        if !is_large || !self.start_side_job(SideJob { input, statements: moves.clone(), outputs })? {
            self.add_statements(moves);
        }
        self.outdate_side_connection();
        self.add_statements(copy.write_regrouped_rows());
        Ok(())
    }

    /// Whether the stage of `copy` is large, and its updates need nothing that `write_stage` would do before them.
    fn can_update_early(&self, copy: StatementBuilder<'_>) -> bool {
        let (target, progress) = (copy.target, &self.targets[copy.target_index]);
        // A constraint of the user's may need the deletes, or the rows of a parent, to come first.
        let is_unconstrained = target.existing.as_ref().is_some_and(|table| table.foreign_keys.is_empty())
            && !copy.has_other_unique_index();
        progress.stage == StageState::SingleBatch { is_large: true }
            && progress.refill.is_none()
            && progress.unlogged_fields.is_empty()
            && self.plan.tables[copy.target_index].migration.renamed_labels.is_empty()
            && !target.is_mirrored
            && is_unconstrained
    }

    fn collect_changed_rows(&mut self, copy: StatementBuilder<'_>) -> Result<()> {
        self.add_statements(copy.create_changed_rows());
        let progress = &self.targets[copy.target_index];
        if progress.stage == StageState::Empty {
            return Ok(());
        }
        let inserts = copy.collect_changed_rows(progress.copy_changes.inserted_range);
        let [removed_count, added_count] = self.count_inserted_rows(inserts)?;
        if removed_count + added_count >= MIN_ANALYZED_ROW_COUNT {
            self.add_statements(copy.analyze_changed_rows());
        }
        let changes = &mut self.targets[copy.target_index].copy_changes;
        (changes.has_removed_rows, changes.has_added_rows) = (removed_count > 0, added_count > 0);
        Ok(())
    }

    /// Follows the write of a shared copy's stage.
    pub(super) fn write_direct_inserts(&mut self, builder: StatementBuilder<'_>) {
        let direct_inserts = self.targets[builder.target_index].direct_inserts.take();
        self.add_statements(direct_inserts.and_then(|inserts| inserts.build_load(builder)));
    }
}

//! Quarantines the rows of a query's table for which an output expression fails.
//!
//! Invariant: the query's inputs have every row, so a quarantined key is evaluated again at its next change. Where its
//! changes cannot be told by key, the whole table is.

use nightload_core::Result;
use nightload_core::model::DateTimeValue;
use nightload_core::sql::Relation;

use crate::apply::ChangeApplier;
use crate::plan::select::Block;
use crate::sqlgen::{BlockBatch, SplitQuery, StatementBuilder};

impl ChangeApplier<'_> {
    /// `None` unless `block` is a user's table with a key, and has rows in quarantine or is expected to get some.
    pub(in crate::apply) fn split_for_quarantine(
        &self,
        builder: StatementBuilder<'_>,
        block: &Block,
    ) -> Result<Option<SplitQuery>> {
        if builder.target.replica.is_some() {
            return Ok(None);
        }
        let expects_failure = self.screen.is_some() && self.quarantine.is_enabled(builder.model, builder.target_index);
        if expects_failure || self.quarantine.had_rows(builder.target) { builder.split_query(block) } else { Ok(None) }
    }

    pub(in crate::apply) fn has_quarantined_rows(&self, builder: StatementBuilder<'_>) -> bool {
        self.quarantine.get_rows(builder.target).is_some()
    }

    /// Stages the changes of `batch`, without those that fail.
    pub(in crate::apply) fn stage_split_changes(
        &mut self,
        builder: StatementBuilder<'_>,
        split: &SplitQuery,
        batch: BlockBatch<'_>,
    ) -> Result<()> {
        self.add_statements(builder.collect_changed_candidates(split, batch));
        self.clear_keys_with_events(builder)?;
        self.evaluate_candidates(builder, split)?;
        self.add_statements(builder.stage_evaluated_candidates());
        Ok(())
    }

    /// All rows that do not fail. The table's quarantine must have been reset.
    pub(in crate::apply) fn evaluate_split_query(
        &mut self,
        builder: StatementBuilder<'_>,
        split: &SplitQuery,
        clock: DateTimeValue,
    ) -> Result<Relation> {
        self.add_statements(builder.collect_all_candidates(split, clock, false));
        self.evaluate_candidates(builder, split)?;
        Ok(builder.get_evaluated_rows())
    }

    fn evaluate_candidates(&mut self, builder: StatementBuilder<'_>, split: &SplitQuery) -> Result<()> {
        // After an edit of `on_error`, the rows that are in quarantine stay there, and a new failure stops the run.
        let is_enabled = self.quarantine.is_enabled(builder.model, builder.target_index);
        self.add_statements(builder.evaluate_deleted_candidates());
        for branch in &split.branches {
            self.add_statements(builder.collect_branch_inputs(branch)?);
            for is_last in [false, true].into_iter().filter(|_| is_enabled) {
                let failures =
                    self.try_inputs(builder, &branch.outputs, &builder.select_branch_inputs(branch, is_last)?)?;
                if failures.rejects.is_empty() {
                    continue;
                }
                self.add_statements(builder.load_rejected_events(failures.events.clone()));
                self.add_statement(builder.delete_rejected_inputs());
                if is_last {
                    self.quarantine_failures(builder, failures);
                }
            }
            self.add_statement(builder.evaluate_branch_inputs(branch)?);
        }
        Ok(())
    }
}

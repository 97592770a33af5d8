//! Loads change batches into staging tables, and applies the staged rows of all targets in dependency order.
//!
//! Invariant: a target is written after the dimensions and replicas that it reads, and its rows are deleted after
//! those of the tables that reference it.

use std::sync::Arc;

use nightload_core::Result;
use nightload_core::model::{DateTimeValue, Rows};

use super::blocks::InputChange;
use super::change_applier::{ChangeApplier, Refill, StageState};
use super::write::StageWrite;
use crate::compaction::ChangeBatch;
use crate::plan::QueryPlan;
use crate::sqlgen::{CopyChanges, IntegerRange, PlannedStatement, StatementBuilder, VersionKinds};

/// From this many rows on, a cheaper statement is worth an extra round trip to select it.
pub(super) const MIN_LARGE_ROW_COUNT: usize = 1000;

/// Rows of new keys, which bypass the stage.
pub(super) struct DirectInserts {
    rows: Arc<Rows>,
    /// Covers their keys. The target had no row in it before the batch.
    pub range: IntegerRange,
}

impl DirectInserts {
    pub fn build_load(&self, builder: StatementBuilder<'_>) -> Option<PlannedStatement> {
        builder.load_rows(builder.target.name.clone(), builder.target.list_field_columns(), &self.rows)
    }
}

impl ChangeApplier<'_> {
    /// Stages `batch`, and applies it at once unless its target must wait for `apply_staged`.
    /// `is_last` says that no further batch for the target precedes that call.
    pub fn stage_batch(&mut self, target_index: usize, mut batch: ChangeBatch, is_last: bool) -> Result<()> {
        let builder = self.get_builder(target_index);
        let target = builder.target;
        if target.is_keyless() {
            return self.apply_keyless_batch(builder, batch);
        }
        self.targets[target_index].counts += batch.counts;
        self.clear_refused_rows(builder, &mut batch)?;
        if let Some(copy) = &self.targets[target_index].partial_copy {
            self.add_statements(builder.preserve_matched_rows(copy, &batch));
        }
        // Without a merge, these rows could reach the target without passing through the stage.
        let may_bypass_stage = !batch.inserted_rows.is_empty() || !batch.partial_rows.is_empty();
        let is_shared_copy = builder.is_shared_copy();
        let needs_merge = self.targets[target_index].stage == StageState::MergedBatches
            || (target.needs_whole_batch() && !is_last)
            || (is_shared_copy && !(is_last && batch.partial_rows.is_empty()))
            || (may_bypass_stage && self.guards_writes(builder)?)
            || batch.truncated_at.is_some()
            || target.has_weak_key();
        let mut direct_inserts = None;
        let mut in_place_update = None;
        if needs_merge {
            self.merge_into_stage(builder, &batch);
        } else {
            direct_inserts = self.take_direct_inserts(builder, &mut batch)?;
            self.append_new_keys(builder, &mut batch)?;
            if batch.count_rows() > 0 || self.targets[target_index].appended_keys.is_some() {
                self.add_statement(builder.create_stage());
                self.add_statements(builder.stage_batch(&batch));
                let is_large = batch.count_rows() >= MIN_LARGE_ROW_COUNT;
                self.targets[target_index].stage = StageState::SingleBatch { is_large };
                in_place_update = builder.update_in_place(&batch);
            }
        }
        if is_shared_copy {
            let progress = &mut self.targets[target_index];
            progress.copy_changes.inserted_range = direct_inserts.as_ref().map(|inserts| inserts.range);
            progress.direct_inserts = direct_inserts;
            return Ok(());
        }
        if !target.needs_whole_batch() {
            let has_deletes = batch.has_deletes || batch.truncated_at.is_some();
            self.write_stage(builder, StageWrite { clock: DateTimeValue::default(), has_deletes, in_place_update })?;
        }
        self.add_statements(direct_inserts.and_then(|inserts| inserts.build_load(builder)));
        Ok(())
    }

    fn apply_keyless_batch(&mut self, builder: StatementBuilder<'_>, mut batch: ChangeBatch) -> Result<()> {
        let index = builder.target_index;
        self.cancel_refused_copies(builder, &mut batch)?;
        self.targets[index].counts += batch.counts;
        self.add_statements(builder.stage_keyless_batch(&batch));
        self.targets[index].stage = StageState::SingleBatch { is_large: false };
        let write =
            StageWrite { clock: DateTimeValue::default(), has_deletes: batch.has_deletes, in_place_update: None };
        self.write_stage(builder, write)?;
        if batch.truncated_at.is_some() {
            self.targets[index].change = InputChange::Unlisted;
        }
        Ok(())
    }

    fn merge_into_stage(&mut self, builder: StatementBuilder<'_>, batch: &ChangeBatch) {
        let previous = std::mem::replace(&mut self.targets[builder.target_index].stage, StageState::MergedBatches);
        if previous != StageState::MergedBatches {
            self.add_statement(builder.create_indexed_stage());
        }
        if let Some(time) = batch.truncated_at {
            self.add_statements(builder.stage_truncate(time));
        }
        self.add_statements(builder.merge_batch(batch, self.targets[builder.target_index].has_checked_keys));
    }

    /// Takes the inserted rows out of `batch` if the target has no key in their range, so that they need no staging.
    fn take_direct_inserts(
        &mut self,
        builder: StatementBuilder<'_>,
        batch: &mut ChangeBatch,
    ) -> Result<Option<DirectInserts>> {
        let large_range = batch.inserted_key_range.filter(|_| batch.inserted_rows.len() >= MIN_LARGE_ROW_COUNT);
        let Some((min, max)) = large_range else { return Ok(None) };
        let range = IntegerRange { min, max };
        let is_range_empty = self.query_row_count(builder.count_in_key_range(range))? == 0;
        Ok(is_range_empty.then(|| DirectInserts { rows: std::mem::take(&mut batch.inserted_rows), range }))
    }

    /// Applies every staged row and every refill. `clock` is the time of the last commit among them.
    pub fn apply_staged(&mut self, clock: DateTimeValue) -> Result<()> {
        let plan = self.plan;
        for (index, target) in plan.model.targets.iter().enumerate().rev() {
            if plan.tables[index].is_replaced && self.targets[index].refill.is_some() && target.existing.is_some() {
                self.clear_table(self.get_builder(index), self.get_clock(index, clock))?;
            }
        }
        self.start_spans(clock)?;
        self.outdate_side_connection();
        let target_count = self.targets.len();
        let mut has_new_versions = vec![false; target_count];
        for index in 0..target_count {
            self.apply_target(self.get_builder(index), self.get_clock(index, clock), &mut has_new_versions)?;
        }
        for index in (0..target_count).rev() {
            let deletes = std::mem::take(&mut self.targets[index].deferred_deletes);
            self.add_statements(deletes);
        }
        for index in (0..target_count).filter(|index| has_new_versions[*index]) {
            let builder = self.get_builder(index);
            let appended_keys = self.targets[index].appended_keys.take();
            self.add_statements(appended_keys.and_then(|keys| builder.prune_key_range(keys.range)));
            self.add_statements(builder.prune_replica());
        }
        for target in &mut self.targets {
            target.applied_read_count = target.counts.changes_read;
            target.change = InputChange::Unchanged;
            target.copy_changes = CopyChanges::default();
        }
        self.applied_clock = clock;
        self.applied_group_clocks.clone_from(&self.group_clocks);
        Ok(())
    }

    /// `has_new_versions` is set for each earlier target that keeps history and was written. This sets its own element.
    fn apply_target(
        &mut self,
        builder: StatementBuilder<'_>,
        clock: DateTimeValue,
        has_new_versions: &mut [bool],
    ) -> Result<()> {
        let index = builder.target_index;
        let target = builder.target;
        let exists = target.existing.is_some();
        for lookup in target.lookups.iter().filter(|lookup| exists && has_new_versions[lookup.dimension]) {
            self.add_lookup_updates(builder, builder.reassign_surrogate_keys(lookup, clock)?);
        }

        let refill = self.targets[index].refill.take();
        let is_refilled = refill.is_some();
        let has_all_keys = matches!(refill, Some(Refill::Copy { keys: Some(_), .. } | Refill::Recompute));
        let mut value_updates = Vec::new();
        if let Some(refill) = refill {
            self.stage_refill(builder, refill, clock)?;
            self.add_statements(builder.add_null_members());
        } else if let Some(derivation) = target.get_query()
            && !self.targets[index].is_idle
            && target.list_replicas().any(|replica| has_new_versions[replica])
        {
            value_updates = self.stage_derived_rows(builder, derivation, has_new_versions, clock)?;
        } else if let Some(block) = target.get_block().filter(|_| !self.targets[index].is_idle) {
            self.stage_block(builder, block, clock)?;
        }

        let has_staged_rows = self.targets[index].stage != StageState::Empty;
        self.write_stage(builder, StageWrite { clock, has_deletes: true, in_place_update: None })?;
        self.add_statements(value_updates);
        self.write_direct_inserts(builder);
        has_new_versions[index] = has_staged_rows && target.history;
        if has_new_versions[index] {
            self.list_appended_versions(builder);
            self.record_delta(builder)?;
        }
        if has_all_keys && exists {
            self.add_statements(builder.resume_chains());
        }
        for self_lookup in target.lookups.iter().filter(|lookup| lookup.dimension == index && has_new_versions[index]) {
            self.add_lookup_updates(builder, builder.reassign_surrogate_keys(self_lookup, clock)?);
        }
        if is_refilled {
            if !self.plan.tables[index].migration.relinked.is_empty() {
                self.extend_calendars(builder, &builder.select_past_rows(clock), clock)?;
            }
            self.add_statements(builder.relink_past_rows(&self.plan.tables[index].migration.relinked, clock)?);
        }
        if has_all_keys && exists {
            self.add_statements(builder.overwrite_all_keys());
            let has_new_key = !self.plan.tables[index].migration.added_key.is_empty();
            self.add_statements(has_new_key.then(|| builder.require_no_loaded_row_kept()));
        }
        Ok(())
    }

    /// Stages the changes to a derived target that follow from the new versions in its replicas. Returns the
    /// statements for those that need no stage.
    fn stage_derived_rows(
        &mut self,
        builder: StatementBuilder<'_>,
        derivation: &QueryPlan,
        has_new_versions: &[bool],
        clock: DateTimeValue,
    ) -> Result<Vec<PlannedStatement>> {
        let read_counts = builder.target.list_replicas().map(|replica| self.targets[replica].count_unapplied_reads());
        let read_count = read_counts.max().unwrap_or(0);
        self.targets[builder.target_index].counts.changes_read += read_count;
        let is_large = read_count >= MIN_LARGE_ROW_COUNT as u64;

        let mut value_updates = Vec::new();
        if self.quarantines_expressions(builder) {
            self.evaluate_with_quarantine(builder, derivation, has_new_versions, clock)?;
        } else {
            let appended_keys = self.list_appended_keys(builder.target_index);
            let builder = StatementBuilder { appended_keys: &appended_keys, ..builder };
            let mut kinds = VersionKinds::All;
            if is_large && builder.supports_value_updates() && !self.needs_every_event(builder) {
                value_updates = builder.apply_value_updates(derivation, has_new_versions)?;
                kinds = VersionKinds::Others;
            }
            self.add_statements(builder.collect_events(derivation, has_new_versions, self.screen.is_some(), kinds)?);
            self.derive_appended_rows(builder, derivation, clock)?;
            self.clear_keys_with_events(builder)?;
            let rejected_events =
                self.run_screen(|screen, warehouse| screen.screen_events(builder, warehouse))?.flatten();
            let has_rejects = rejected_events.is_some();
            self.add_statements(rejected_events.unwrap_or_default());
            self.add_statements(builder.evaluate_events(derivation, has_new_versions, clock, has_rejects)?);
        }
        self.add_statements(builder.count_staged_rows());
        self.targets[builder.target_index].stage = StageState::Computed { is_large };
        Ok(value_updates)
    }
}

//! Writes one target's staged rows to its table.
//!
//! Invariant: a target's `before` hooks precede all of its writes, and its `after` hooks follow them, deferred deletes
//! included. Neither runs if no live row changes.

use nightload_core::Result;
use nightload_core::model::DateTimeValue;

use super::change_applier::{ChangeApplier, StageState};
use crate::sqlgen::{PlannedStatement, StagedRows, StatementBuilder};

/// Selects the staged rows that the log reports as updated.
const UPDATED_ROWS: Option<bool> = Some(false);
/// Selects the staged rows that the log reports as inserted.
const INSERTED_ROWS: Option<bool> = Some(true);

pub(super) struct StageWrite {
    /// The time of the last commit among the staged rows.
    pub clock: DateTimeValue,
    /// False if no staged row is a delete.
    pub has_deletes: bool,
    /// See `StatementBuilder::update_in_place`.
    pub in_place_update: Option<PlannedStatement>,
}

impl ChangeApplier<'_> {
    /// Does nothing if the target's stage is empty, and leaves it empty.
    pub(super) fn write_stage(&mut self, builder: StatementBuilder<'_>, write: StageWrite) -> Result<()> {
        if self.targets[builder.target_index].stage != StageState::Empty && self.guards_writes(builder)? {
            return self.write_with_quarantine(builder, write);
        }
        self.write_staged_rows(builder, write)
    }

    /// Fails if the target refuses a row.
    pub(super) fn write_staged_rows(&mut self, builder: StatementBuilder<'_>, write: StageWrite) -> Result<()> {
        let state = std::mem::take(&mut self.targets[builder.target_index].stage);
        let is_large = match state {
            StageState::Empty => return Ok(()),
            StageState::SingleBatch { is_large } | StageState::Computed { is_large } => is_large,
            StageState::MergedBatches => false,
        };
        let target = builder.target;
        if target.is_keyless() {
            self.add_statements(builder.apply_staged_copies(write.has_deletes));
            self.record_touched_keys(builder, || Some(builder.record_staged_keys()));
            return Ok(());
        }
        let stage = builder.get_stage();
        let migration = &self.plan.tables[builder.target_index].migration;
        self.add_statements(builder.rename_staged_labels(&migration.renamed_labels));
        self.add_statements(builder.fill_unlogged_fields(&self.targets[builder.target_index].unlogged_fields)?);
        self.add_statements(builder.build_stage_filters());
        self.record_touched_keys(builder, || Some(builder.record_staged_keys()));

        self.extend_calendars(builder, &stage, write.clock)?;
        let mut member_inserts = builder.insert_inferred_members(&stage);
        let replaces_rows = builder.can_replace_rows();
        if !is_large || replaces_rows || target.history || target.has_hooks() || has_self_lookup(builder) {
            self.add_statements(std::mem::take(&mut member_inserts));
        }
        let rows = builder.resolve_lookups(&stage)?;
        let after_hooks = if target.has_hooks() { self.start_hooks(builder, &rows)? } else { Vec::new() };

        let mut deletes = Vec::new();
        if write.has_deletes {
            self.add_statements(builder.flag_key_only_deletes());
            deletes = if replaces_rows { Vec::new() } else { builder.delete_rows() };
        }
        if !target.is_referenced || target.history {
            self.add_statements(std::mem::take(&mut deletes));
        }
        self.add_statements(write.in_place_update);
        if target.history {
            self.write_versions(builder, &rows, state)?;
        } else if replaces_rows {
            self.add_statements(builder.replace_rows(&rows));
        } else if is_large && target.get_query().is_some() && !member_inserts.is_empty() {
            self.upsert_resolved_stage(builder)?;
        } else if is_large {
            self.upsert_optimistically(builder, &stage, &rows, member_inserts)?;
        } else {
            self.add_statement(builder.update_existing_rows(&rows, None));
            self.add_statement(builder.insert_missing_rows(&rows, None));
        }
        self.add_statements(builder.record_future_dated_rows(&stage, write.clock)?);

        if deletes.is_empty() {
            self.add_statements(after_hooks);
        } else {
            deletes.extend(after_hooks);
            self.targets[builder.target_index].deferred_deletes = deletes;
        }
        Ok(())
    }

    /// Fills `{changes}` from `rows`. If it has any, adds the `before` hooks and returns the `after` hooks.
    pub(super) fn start_hooks(
        &mut self,
        builder: StatementBuilder<'_>,
        rows: &StagedRows,
    ) -> Result<Vec<PlannedStatement>> {
        let mut statements = builder.fill_changes_table(rows);
        let Some(insert) = statements.pop() else { return Ok(Vec::new()) };
        self.add_statements(statements);
        if self.query_row_count(insert)? == 0 {
            return Ok(Vec::new());
        }
        // A hook could wait for a table that the side connection has locked.
        self.finish_side_job()?;
        self.add_statements(builder.build_hooks(&builder.target.before_hooks));
        Ok(builder.build_hooks(&builder.target.after_hooks))
    }

    /// Most updates of a table with untracked columns open no version, and then need only one statement.
    fn write_versions(&mut self, builder: StatementBuilder<'_>, rows: &StagedRows, state: StageState) -> Result<()> {
        let overwrite =
            builder.overwrite_sole_updates().filter(|_| state == StageState::SingleBatch { is_large: true });
        let Some(overwrite) = overwrite else {
            self.add_statements(builder.write_versions(rows, matches!(state, StageState::SingleBatch { .. })));
            return Ok(());
        };
        let staged = self.add_statement(builder.count_sole_updates());
        let overwritten = self.add_statement(overwrite);
        let results = self.execute_pending()?;
        let is_complete = results.get_row_count(overwritten) == results.get_row_count(staged);
        self.add_statements(builder.write_remaining_versions(is_complete));
        Ok(())
    }

    /// Writes the stage of a derived target, and searches the dimensions only for the rows that it has not resolved.
    fn upsert_resolved_stage(&mut self, builder: StatementBuilder<'_>) -> Result<()> {
        let [resolved_rows, other_rows] = builder.partition_resolved_rows();
        self.add_statements(builder.insert_inferred_members(&other_rows));
        let other_rows = builder.resolve_lookups(&other_rows)?;
        self.add_statement(builder.update_existing_rows(&other_rows, None));
        self.upsert_optimistically(builder, &resolved_rows, &resolved_rows, Vec::new())?;
        self.add_statement(builder.insert_missing_rows(&other_rows, None));
        Ok(())
    }

    /// Assumes that the log is right about which rows are new, and that no dimension row is late. `member_inserts` and
    /// the opposite statement for each kind of row run only if some rows remain unwritten. `rows` are `staged_rows` with
    /// their lookups resolved.
    fn upsert_optimistically(
        &mut self,
        builder: StatementBuilder<'_>,
        staged_rows: &StagedRows,
        rows: &StagedRows,
        member_inserts: Vec<PlannedStatement>,
    ) -> Result<()> {
        let resolved_rows = if member_inserts.is_empty() { rows.clone() } else { builder.filter_resolved_rows(rows) };
        let staged = self.add_statement(builder.count_written(staged_rows, None));
        let update = self.add_statement(builder.update_existing_rows(&resolved_rows, UPDATED_ROWS));
        let results = self.execute_pending()?;
        let (staged_count, update_count) = (results.get_row_count(staged), results.get_row_count(update));
        // An adopted table may have a key twice, so that its row count says nothing.
        if update_count == staged_count && builder.target.is_owned {
            return Ok(());
        }
        let staged_inserts = self.add_statement(builder.count_written(staged_rows, INSERTED_ROWS));
        let insert = self.add_statement(builder.insert_missing_rows(&resolved_rows, INSERTED_ROWS));
        let results = self.execute_pending()?;
        let expected_insert_count = results.get_row_count(staged_inserts);
        let expected_update_count = staged_count - expected_insert_count;
        let mut insert_count = results.get_row_count(insert);

        if !member_inserts.is_empty() && update_count + insert_count < expected_update_count + expected_insert_count {
            self.add_statements(member_inserts);
            if update_count < expected_update_count {
                self.add_statement(builder.update_existing_rows(rows, UPDATED_ROWS));
            }
            insert_count += self.query_row_count(builder.insert_missing_rows(rows, INSERTED_ROWS))?;
        }
        if update_count < expected_update_count {
            self.add_statement(builder.insert_missing_rows(rows, UPDATED_ROWS));
        }
        if insert_count < expected_insert_count {
            self.add_statement(builder.update_existing_rows(rows, INSERTED_ROWS));
        }
        Ok(())
    }
}

/// Whether the target is the dimension of one of its own lookups.
pub(super) fn has_self_lookup(builder: StatementBuilder<'_>) -> bool {
    builder.target.lookups.iter().any(|lookup| lookup.dimension == builder.target_index)
}

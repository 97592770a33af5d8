//! Reconciles a target with a complete set of rows.
//!
//! Invariant: in an existing table only the rows that differ are written, so the others keep their surrogate keys and
//! open no version.

use nightload_core::Result;
use nightload_core::model::{DateTimeValue, Table};
use nightload_core::sql::{JoinHint, Relation, Statement};

use super::blocks::InputChange;
use super::change_applier::{ChangeApplier, Refill, StageState};
use super::write::has_self_lookup;
use crate::compaction::Operation;
use crate::sqlgen::{PlannedStatement, RowCountUse, StagedRows, StatementBuilder};

/// A smaller table is scanned faster than further processes start.
const MIN_PARALLEL_ROW_COUNT: u64 = 50_000;
/// About how many rows a hash join reads in the time of one index seek.
const ROWS_SCANNED_PER_SEEK: u64 = 5;

impl ChangeApplier<'_> {
    /// Empties a table that is being replaced. Its hooks see each live row as deleted, so their totals stay correct.
    pub(super) fn clear_table(&mut self, builder: StatementBuilder<'_>, clock: DateTimeValue) -> Result<()> {
        let target = builder.target;
        let mut after_hooks = Vec::new();
        if target.has_hooks() {
            self.add_statements([builder.create_stage(), builder.stage_live_as_deleted(clock)]);
            after_hooks = self.start_hooks(builder, &builder.get_stage())?;
        }
        self.add_statement(builder.delete_all_rows());
        self.add_statements(after_hooks);
        Ok(())
    }

    /// Creates the target if it is new, and inserts or stages the rows of `refill` that it lacks.
    pub(super) fn stage_refill(
        &mut self,
        builder: StatementBuilder<'_>,
        refill: Refill,
        clock: DateTimeValue,
    ) -> Result<()> {
        let index = builder.target_index;
        let target = builder.target;
        self.reset_quarantine(builder, clock);
        if let Some(screen) = &mut self.screen {
            screen.mark_replaced(index);
        }
        if matches!(refill, Refill::Renamed) {
            // The table was built in earlier transactions, which may have extended its calendars.
            for lookup in target.lookups.iter().filter(|lookup| lookup.finds_day) {
                self.targets[lookup.dimension].change = InputChange::Unlisted;
            }
        }
        let refill = match target.get_calendar() {
            Some(calendar) => self.generate_calendar(builder, calendar)?,
            None => refill,
        };
        let (rows, keys) = match (refill, target.get_query()) {
            (Refill::Copy { rows, keys }, _) => (rows, keys),
            (Refill::Recompute, Some(derivation)) => {
                let read_count = self.targets[derivation.get_key_replica()].count_unapplied_reads();
                self.targets[index].counts.changes_read += read_count;
                if self.quarantines_expressions(builder) {
                    let rows = self.recompute_with_quarantine(builder, derivation, clock)?;
                    (rows.clone(), Some(rows))
                } else {
                    self.run_screen(|screen, warehouse| screen.screen_all_rows(builder, warehouse))?;
                    (builder.build_full_query(derivation)?, Some(builder.build_key_query(derivation)?))
                }
            }
            (Refill::Recompute, None) if let Some(block) = target.get_block() => {
                let rows = self.evaluate_block(builder, block, clock)?;
                (rows.clone(), Some(rows))
            }
            (Refill::Recompute, None) | (Refill::Renamed, _) => return Ok(()),
        };
        if let Some(history_source) = &target.history_source {
            if target.existing.is_none() {
                self.create_table(builder, None, clock)?;
            }
            self.add_statements(builder.stage_past_versions(history_source, &rows, clock)?);
            self.add_statements(builder.count_staged_rows());
            self.targets[index].stage = StageState::Computed { is_large: true };
            return Ok(());
        }
        if target.existing.is_none() {
            // Hooks and lookups in the table itself need the rows to be staged.
            let needs_stage = target.has_hooks() || has_self_lookup(builder);
            let initial_rows = (!needs_stage).then(|| builder.select_as_staged(&rows, clock, JoinHint::Scan));
            self.create_table(builder, initial_rows.as_ref(), clock)?;
            if !needs_stage {
                return Ok(());
            }
        }
        let keys = keys.map(|keys| self.protect_quarantined_keys(builder, keys)).transpose()?;
        self.stage_differences(builder, &rows, keys.as_ref(), clock)
    }

    /// Creates the target, and inserts `initial_rows` before it is indexed.
    pub(super) fn create_table(
        &mut self,
        builder: StatementBuilder<'_>,
        initial_rows: Option<&StagedRows>,
        clock: DateTimeValue,
    ) -> Result<()> {
        let target = builder.target;
        self.add_statement(Statement::DropTable { table: target.name.clone(), kind: target.get_table_kind() });
        self.add_statements(builder.create_schema_and_table(&target.name, target.list_columns()));
        self.add_statements(builder.create_future_dated_tables(&[]));
        if let Some(rows) = initial_rows {
            self.extend_calendars(builder, rows, clock)?;
            self.add_statements(builder.insert_inferred_members(rows));
            let insert = builder.fill_new_table(rows, Some(rows.joins))?;
            let row_count_use = RowCountUse::Statistic(builder.target_index, Operation::Insert);
            self.add_statement(PlannedStatement { row_count_use, ..insert });
            self.add_statements(builder.record_future_dated_rows(rows, clock)?);
        }
        self.add_statements(builder.create_indexes(&Table::new(target.name.clone()), "", true));
        self.add_statement(Statement::Analyze(target.name.clone()));
        Ok(())
    }

    /// Stages the `rows` that differ from the target's, and a delete for each key that is not among `keys`.
    pub(super) fn stage_differences(
        &mut self,
        builder: StatementBuilder<'_>,
        rows: &Relation,
        keys: Option<&Relation>,
        clock: DateTimeValue,
    ) -> Result<()> {
        let index = builder.target_index;
        if let Some(keys) = keys
            && self.targets[index].is_guarded
        {
            self.add_statement(builder.require_no_extra_rows(keys));
            self.execute_pending()?;
        }
        if builder.target.is_keyless() {
            self.add_statements(builder.delete_unequal_copies(rows));
            if self.guards_writes(builder)? {
                self.add_statements(builder.stage_unequal_copies(rows));
                self.targets[index].stage = StageState::Computed { is_large: true };
            } else {
                self.add_statement(builder.insert_unequal_copies(rows));
            }
            self.targets[index].change = InputChange::Unlisted;
            return Ok(());
        }
        if keys.is_some() {
            self.add_statements(builder.delete_null_key_rows(clock));
        }
        let migration = &self.plan.tables[index].migration;
        self.add_statements(builder.backfill_columns(rows, &migration.backdated, true));
        self.add_statements(builder.backfill_columns(rows, &migration.backfill, false));
        self.add_statement(builder.create_stage());
        let partial_copy = self.targets[index].partial_copy.take();
        let changed_rows = match partial_copy {
            Some(_) => builder.select_as_staged(rows, clock, JoinHint::Seek),
            None => self.narrow_to_differences(builder, rows, clock)?,
        };
        self.add_statement(builder.stage_differing_rows(&changed_rows, clock)?);
        match (keys, partial_copy) {
            (Some(keys), Some(copy)) => self.add_statements(builder.stage_unmatched_rows(&copy, keys, clock)),
            (Some(keys), None) => self.add_statements(builder.stage_extra_rows(keys, clock, choose_scan_hint(builder))),
            (None, _) => {}
        }
        self.add_statements(builder.count_staged_rows());
        self.targets[index].stage = StageState::Computed { is_large: true };
        Ok(())
    }

    /// Returns at least those of `rows` that differ from the target's. It leaves out the others if that saves
    /// resolving their lookups.
    fn narrow_to_differences(
        &mut self,
        builder: StatementBuilder<'_>,
        rows: &Relation,
        clock: DateTimeValue,
    ) -> Result<StagedRows> {
        // After a migration, most rows differ.
        if self.plan.tables[builder.target_index].migration.needs_reconcile {
            return Ok(builder.select_as_staged(rows, clock, JoinHint::Scan));
        }
        let all_rows = builder.select_as_staged(rows, clock, choose_scan_hint(builder));
        if !builder.can_compare_stored_lookups() {
            return Ok(all_rows);
        }
        let ([creation, insert], differing_rows) = builder.collect_differing_rows(&all_rows, clock)?;
        self.add_statement(creation);
        let are_few =
            self.query_row_count(insert)? <= builder.target.estimate_stored_row_count() / ROWS_SCANNED_PER_SEEK;
        // With history, `stage_differing_rows` joins a subquery, which has no index.
        let joins = if are_few && !builder.target.history { JoinHint::Seek } else { JoinHint::Scan };
        Ok(builder.select_as_staged(&differing_rows, clock, joins))
    }
}

/// The hint for a statement that compares the whole target, and should find few differences.
fn choose_scan_hint(builder: StatementBuilder<'_>) -> JoinHint {
    if builder.target.estimate_stored_row_count() >= MIN_PARALLEL_ROW_COUNT {
        JoinHint::ParallelScan
    } else {
        JoinHint::Scan
    }
}

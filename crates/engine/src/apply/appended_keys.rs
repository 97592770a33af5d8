//! Loads the keys that a batch appends to a replica, and to the targets that are derived from it, without a stage.
//!
//! Invariant: each reader of a replica learns of its appended keys, either as a range or through the temporary table
//! `versions`.

use nightload_core::Result;
use nightload_core::model::{DateTimeValue, Rows, Value};

use super::appended_versions::{BatchSummary, VersionEncoder};
use super::change_applier::ChangeApplier;
use super::staging::MIN_LARGE_ROW_COUNT;
use crate::compaction::ChangeBatch;
use crate::plan::QueryPlan;
use crate::sqlgen::{AppendedKeys, IntegerRange, StatementBuilder};

impl ChangeApplier<'_> {
    /// Takes out of `batch`, which is the replica's only one, the keys above those that it has, and bulk-loads them.
    pub(super) fn append_new_keys(&mut self, builder: StatementBuilder<'_>, batch: &mut ChangeBatch) -> Result<()> {
        let target = builder.target;
        let renames_labels = !self.plan.tables[builder.target_index].migration.renamed_labels.is_empty();
        let edits_stage = renames_labels || !self.targets[builder.target_index].unlogged_fields.is_empty();
        let can_append = target.replica.is_some() && target.history && builder.has_integer_key() && !edits_stage;
        if !can_append || batch.counts.inserted < MIN_LARGE_ROW_COUNT as u64 {
            return Ok(());
        }
        let encoder = VersionEncoder::new(builder);
        let Some(summary) = encoder.summarize_batch(batch)? else { return Ok(()) };
        let Some(range) = self.find_empty_range(builder, summary.inserted_range)? else { return Ok(()) };
        let split = encoder.split_rows(&batch.complete_rows, range)?;
        batch.complete_rows = split.remaining_rows.into();

        let load_versions =
            |rows: Rows| builder.load_rows(target.name.clone(), builder.list_replica_columns(), &rows.into());
        let key_count = split.open_versions.len() as u64;
        self.add_statements(load_versions(split.open_versions));
        let has_superseded_table = !split.closed_versions.is_empty()
            && !target.is_dated_replica()
            && self.is_read_by_ranges(builder.target_index);
        if has_superseded_table {
            self.add_statements(builder.load_superseded_versions(&split.closed_versions.into()));
        } else {
            self.add_statements(load_versions(split.closed_versions));
        }
        let BatchSummary { first_commit, last_commit, .. } = summary;
        self.targets[builder.target_index].appended_keys =
            Some(AppendedKeys { range, key_count, first_commit, last_commit, has_superseded_table });
        Ok(())
    }

    /// The part of `range` above the greatest key that the target has in it.
    fn find_empty_range(&mut self, builder: StatementBuilder<'_>, range: IntegerRange) -> Result<Option<IntegerRange>> {
        self.execute_pending()?;
        let column = builder.get_first_key_column();
        let columns = [column.copy_without_constraints(&column.name)];
        let mut empty_range = None;
        self.get_warehouse()?.scan_rows(&columns, &builder.select_max_key(range), &mut |row| {
            empty_range = match Value::decode(row.cell(0), &columns[0])? {
                Value::Null => Some(range),
                Value::Int(max_key) if max_key < range.max => {
                    Some(IntegerRange { min: range.min.max(max_key + 1), ..range })
                }
                _ => None,
            };
            Ok(())
        })?;
        Ok(empty_range)
    }

    /// Whether the target at `index` takes appended keys as ranges.
    fn reads_key_ranges(&self, index: usize) -> bool {
        let builder = self.get_builder(index);
        builder.reads_key_ranges() && !self.needs_every_event(builder)
    }

    /// A bad row is found and cleared by its events.
    pub(super) fn needs_every_event(&self, builder: StatementBuilder<'_>) -> bool {
        self.screen.is_some() || self.quarantines_expressions(builder) || self.quarantine.had_rows(builder.target)
    }

    /// Whether every reader of the replica at `index` takes appended keys as ranges.
    fn is_read_by_ranges(&self, index: usize) -> bool {
        let targets = &self.plan.model.targets;
        let is_reader = |reader: &usize| targets[*reader].list_replicas().any(|replica| replica == index);
        (0..targets.len()).filter(is_reader).all(|reader| self.reads_key_ranges(reader))
    }

    /// The value of `StatementBuilder::appended_keys` for the derived target at `index`.
    pub(super) fn list_appended_keys(&self, index: usize) -> Vec<Option<AppendedKeys>> {
        if !self.reads_key_ranges(index) {
            return Vec::new();
        }
        self.targets.iter().map(|target| target.appended_keys).collect()
    }

    /// Follows the write of a replica's stage.
    pub(super) fn list_appended_versions(&mut self, builder: StatementBuilder<'_>) {
        let index = builder.target_index;
        let Some(keys) = self.targets[index].appended_keys else { return };
        if !self.is_read_by_ranges(index) {
            self.add_statements(builder.list_appended_versions(keys.range));
        }
    }

    /// Inserts the rows of a derived target that its driving table has appended, and collects events for the others.
    pub(super) fn derive_appended_rows(
        &mut self,
        builder: StatementBuilder<'_>,
        query: &QueryPlan,
        clock: DateTimeValue,
    ) -> Result<()> {
        let Some(keys) = builder.appended_keys.get(query.get_key_replica()).copied().flatten() else { return Ok(()) };
        let is_inserted =
            builder.supports_range_insert() && self.query_row_count(builder.count_in_key_range(keys.range))? == 0;
        if is_inserted {
            self.add_statements(builder.insert_key_range(query, keys, clock)?);
        }
        self.add_statement(builder.collect_appended_events(query, keys, is_inserted));
        Ok(())
    }
}

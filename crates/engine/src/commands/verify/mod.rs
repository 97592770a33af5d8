//! `verify`: compares every row of the warehouse with the source, while both are being written.
//!
//! Invariant: a key that the log has changed since the warehouse's position is pending, and never a difference.

mod calendar;
mod computed;
mod hashing;
mod pending_keys;
mod report;
mod rows;
mod small_tables;

use computed::WarehouseChecks;
use nightload_core::connector::{Snapshot, acquire_read_locks};
use nightload_core::{Error, Result};
use pending_keys::{PendingKeys, find_pending_keys};
pub use report::{Comparison, Sample};
use rows::RowComparer;

use super::pending::Backlog;
use crate::config::Package;
use crate::sqlgen::StatementBuilder;

/// What one key costs while its bucket is compared.
const BYTES_PER_KEY: usize = 200;

/// Compares the tables that `names` select, or all if there are none. A replica is listed only if it differs.
pub fn verify(package: &Package, names: &[String]) -> Result<Vec<Comparison>> {
    let mut backlog = Backlog::open_available(package, true)?;
    backlog.require_loaded()?;
    backlog.check_health()?;
    backlog.session.warehouse_session.read_quarantine()?;
    let reject_counts = backlog.session.warehouse_session.count_rejects()?;
    let is_selected = backlog.plan.select_targets(names)?;
    let selected: Vec<_> = (0..is_selected.len()).filter(|index| is_selected[*index]).collect();
    backlog.session.require_not_held(&backlog.plan.model, selected.iter().copied())?;
    require_current_form(&backlog, &selected)?;
    backlog.targets.retain(|index| is_selected[*index]);

    let targets = &backlog.plan.model.targets;
    let read_indexes = selected.iter().flat_map(|index| targets[*index].list_dependencies().chain([*index]));
    let read_tables = read_indexes.filter_map(|index| targets[index].existing.as_ref());
    acquire_read_locks(&mut *backlog.session.warehouse_session.warehouse, read_tables.map(|table| &table.name))?;
    let snapshot = backlog.session.source.open_snapshot(&backlog.plan.model.list_source_tables(), 1)?;
    let pending_keys = match &snapshot.exact {
        Some(watermark) => find_pending_keys(&mut backlog, &watermark.position)?,
        None => vec![PendingKeys::default(); is_selected.len()],
    };
    let model = backlog.plan.model.clone();
    let dialect = backlog.session.warehouse_session.store.dialect;
    let mut verifier = Verifier { backlog, snapshot, pending_keys };
    let builders: Vec<_> = selected.iter().map(|index| StatementBuilder::new(dialect, &model, *index, 0)).collect();
    let mut comparisons = Vec::new();
    for (builder, mut comparison) in builders.iter().zip(verifier.compare_targets(&builders)?) {
        let target = builder.target;
        comparison.rejected = reject_counts.get(&comparison.target).copied().unwrap_or(0);
        if target.replica.is_none() || !comparison.is_equal() {
            comparisons.push((target.config_index, comparison));
        }
    }
    comparisons.sort_by_key(|(config_index, _)| *config_index);
    Ok(comparisons.into_iter().map(|(_, comparison)| comparison).collect())
}

fn require_current_form(backlog: &Backlog<'_>, target_indexes: &[usize]) -> Result<()> {
    for index in target_indexes.iter().copied() {
        let target = &backlog.plan.model.targets[index];
        let is_loaded = backlog.session.warehouse_session.table_metadata.contains_key(&target.name);
        let quarantine = backlog.session.warehouse_session.quarantine.get(&target.name);
        let is_outdated = quarantine.is_some_and(|rows| rows.is_outdated(target));
        if !is_loaded || is_outdated || !backlog.plan.tables[index].migration.alterations.is_empty() {
            let cause = format!("{} has not been loaded in its present form", target.source);
            return Err(Error::setup(cause, "run `nightload run` first"));
        }
    }
    Ok(())
}

struct Verifier<'p> {
    backlog: Backlog<'p>,
    snapshot: Snapshot,
    /// One for each target.
    pending_keys: Vec<PendingKeys>,
}

impl Verifier<'_> {
    /// Returns one comparison for each of `builders`.
    fn compare_targets(&mut self, builders: &[StatementBuilder<'_>]) -> Result<Vec<Comparison>> {
        let session = &mut self.backlog.session.warehouse_session;
        let mut comparers = Vec::new();
        for builder in builders {
            let skips_bad_rows =
                session.package.has_quarantine() || session.quarantine.contains_key(&builder.target.name);
            comparers.extend(builder.target.get_input().map(|input| RowComparer::new(*builder, input, skips_bad_rows)));
        }
        let source = &mut *self.snapshot.readers[0];
        let equal_tables = small_tables::find_equal_tables(&comparers, source, &mut *session.warehouse)?;

        let mut comparers = comparers.iter().peekable();
        let mut checks = WarehouseChecks::default();
        let mut comparisons = Vec::new();
        for builder in builders.iter().copied() {
            let target = builder.target;
            let mut comparison = Comparison {
                target: target.get_label(builder.model),
                name: target.name.to_string(),
                is_polled: target.is_polled(),
                ..Comparison::default()
            };
            let comparer = comparers.next_if(|comparer| comparer.builder.target_index == builder.target_index);
            if let Some(row_count) = equal_tables.get(&builder.target_index) {
                comparison.rows = *row_count;
            } else if let Some(comparer) = comparer {
                self.compare_with_source(comparer, builder, &mut comparison)?;
            }
            let session = &mut self.backlog.session.warehouse_session;
            let warehouse = &mut *session.warehouse;
            if let Some(calendar) = target.get_calendar() {
                calendar::compare_calendar(builder, calendar, warehouse, &mut comparison)?;
            }
            checks.add_table(comparisons.len(), builder, warehouse, session.quarantine.get(&target.name))?;
            comparisons.push(comparison);
        }
        checks.execute(&mut *self.backlog.session.warehouse_session.warehouse, &mut comparisons)?;
        Ok(comparisons)
    }

    fn compare_with_source(
        &mut self,
        comparer: &RowComparer<'_>,
        builder: StatementBuilder<'_>,
        comparison: &mut Comparison,
    ) -> Result<()> {
        let source = &mut *self.snapshot.readers[0];
        let session = &mut self.backlog.session.warehouse_session;
        let max_keys = session.package.memory.0 / BYTES_PER_KEY;
        let saved_cursor =
            session.table_metadata.get(&builder.target.name).and_then(|metadata| metadata.cursor.clone());
        let buckets = comparer.compare_buckets(source, &mut *session.warehouse, max_keys)?;
        let mut ignored_keys = comparer.read_kept_keys(&mut *session.warehouse)?;
        if let Some(quarantine) = session.quarantine.get(&builder.target.name) {
            ignored_keys.extend(comparer.hash_quarantined_keys(quarantine));
        }
        comparison.rows = buckets.source_row_count;
        for group in buckets.unequal_groups {
            let mut differences =
                comparer.compare_keys(source, &mut *self.backlog.session.warehouse_session.warehouse, &group)?;
            comparison.pending +=
                comparer.remove_keys_ahead_of_cursor(source, saved_cursor.as_deref(), &mut differences)?;
            differences.retain(|key_hash, _| !ignored_keys.contains(key_hash));
            // Without an exact snapshot, only now is it known how late the rows were read.
            if self.snapshot.exact.is_none()
                && let Some(end) = self.backlog.get_end_position(true)?
            {
                self.pending_keys = find_pending_keys(&mut self.backlog, &end.position)?;
            }
            comparer.report_differences(differences, &self.pending_keys[builder.target_index], comparison);
        }
        Ok(())
    }
}

//! Quarantines the source rows with a value that the warehouse cannot store, in the log and in copies.
//!
//! Invariant: the log of a target with such rows is read through a filter that has them, so that a later change can
//! complete or delete them.

use std::sync::{Arc, Mutex, PoisonError};

use nightload_core::Result;
use nightload_core::connector::{Connection, Source};
use nightload_core::model::{Cell, Column, DateTimeValue, Normalizer, Row, RowWriter, Rows, TableName, describe_key};
use nightload_core::sql::Relation;

use super::{quarantines_bad_rows, require_within_limit};
use crate::apply::ChangeApplier;
use crate::apply::bad_rows::{
    ProbeRange, Screening, build_column_rules, create_filters, create_row_error, probe_table,
};
use crate::compaction::{
    CellBuffers, ChangeFilter, ColumnRule, OwnedRow, Reject, UnstorableRow, compute_row_hash, find_bad_cell,
};
use crate::config::Package;
use crate::sqlgen::StatementBuilder;
use crate::state::{TableQuarantine, WarehouseSession};

/// Takes the bad rows out of a scan of one source table. The threads of a copy share it.
pub struct CopyScreen {
    source_table: TableName,
    rules: Vec<ColumnRule>,
    source_columns: Vec<Column>,
    natural_key: Vec<usize>,
    is_keyless: bool,
    /// `None` if the bad rows are only skipped.
    found_rows: Option<Mutex<Vec<UnstorableRow>>>,
}

impl CopyScreen {
    /// A screen that skips bad rows, and keeps no record of them.
    pub fn new(builder: StatementBuilder<'_>) -> Self {
        let target = builder.target;
        Self {
            source_table: target.source.clone(),
            rules: build_column_rules(target, Some(builder.dialect)),
            source_columns: target.fields.iter().map(|field| field.source_column.clone()).collect(),
            natural_key: target.get_natural_key(),
            is_keyless: target.is_keyless(),
            found_rows: None,
        }
    }

    /// Returns `None` unless the target quarantines its bad rows, and is expected to have some.
    pub fn open(
        package: &Package,
        builder: StatementBuilder<'_>,
        source: &mut dyn Connection,
        screening: Screening,
        has_quarantined_rows: bool,
    ) -> Result<Option<Arc<Self>>> {
        let expects_bad_rows = screening != Screening::Off || has_quarantined_rows;
        if !expects_bad_rows || !quarantines_bad_rows(package, builder.model, builder.target_index) {
            return Ok(None);
        }
        let mut screen = Self { found_rows: Some(Mutex::default()), ..Self::new(builder) };
        if screening == Screening::AllRows {
            let mut trial_connection = WarehouseSession::connect(package)?;
            probe_table(source, &mut *trial_connection, builder.target, &mut screen.rules, package.memory.0 / 4)?;
        }
        Ok(Some(Arc::new(screen)))
    }

    /// `row` has a cell for each field, and `source_row` only those that were read.
    pub fn accept_row(&self, source_row: Row<'_>, row: Row<'_>) -> Result<bool> {
        let mut buffers = CellBuffers::default();
        let Some((rule, error)) = find_bad_cell(&self.rules, row, &mut buffers) else {
            return Ok(true);
        };
        let Some(found_rows) = &self.found_rows else { return Ok(false) };
        let has_bad_key = self
            .natural_key
            .iter()
            .any(|index| self.rules[*index].find_error(row.cell(*index), &mut buffers).is_some());
        let key = describe_key(row, &self.source_columns, &self.natural_key);
        let mut found_rows = found_rows.lock().unwrap_or_else(PoisonError::into_inner);
        found_rows.push(UnstorableRow {
            row: OwnedRow::from_cells(source_row.cells()),
            is_new: self.is_keyless || has_bad_key,
            origin: None,
            reject: Reject { key, column: rule.name.clone(), error, committed_at: DateTimeValue::now() },
        });
        require_within_limit(found_rows.len(), &self.source_table).map(|()| false)
    }

    pub fn has_found_rows(&self) -> bool {
        self.found_rows.as_ref().is_some_and(|rows| !rows.lock().unwrap_or_else(PoisonError::into_inner).is_empty())
    }

    pub fn take_rows(&self) -> Vec<UnstorableRow> {
        let take = |rows: &Mutex<Vec<_>>| std::mem::take(&mut *rows.lock().unwrap_or_else(PoisonError::into_inner));
        self.found_rows.as_ref().map(take).unwrap_or_default()
    }

    /// Adds the rows that a replay of the log has left in quarantine.
    pub fn add_rows(&self, rows: Vec<UnstorableRow>) {
        if let Some(found_rows) = &self.found_rows {
            found_rows.lock().unwrap_or_else(PoisonError::into_inner).extend(rows);
        }
    }
}

/// The keys of the quarantined rows, in the warehouse's types. `is_listed` selects among the unstorable ones.
pub fn list_quarantined_keys(
    builder: StatementBuilder<'_>,
    table: &TableQuarantine,
    is_listed: impl Fn(&UnstorableRow) -> bool,
) -> Rows {
    let target = builder.target;
    let mut keys = Rows::default();
    table.refused.iter().for_each(|row| keys.push(row.key.as_row()));
    let Some(input) = target.get_input() else { return keys };
    let normalizer = Normalizer::new(&input.columns);
    let key_converter = builder.build_batch_encoder().key;
    let mut field_buffer = Vec::new();
    let mut key_buffer = Vec::new();
    let origins = table.unstorable.iter().filter_map(|row| row.origin.as_ref());
    for source_row in table.unstorable.iter().filter(|row| is_listed(row)).map(|row| &row.row).chain(origins) {
        let source_row = source_row.as_row();
        let mut fields = RowWriter::reuse(&mut field_buffer, target.fields.len());
        fields.write_cells(source_row);
        normalizer.write_cells(|index| source_row.cell(index), &mut fields);
        if target.is_keyless() {
            fields.write_cell(Cell::Value(&compute_row_hash(source_row)));
        }
        let fields = fields.finish();
        let source_key = OwnedRow::from_cells(target.key.iter().map(|index| fields.cell(*index)));
        let mut key = RowWriter::reuse(&mut key_buffer, target.key.len());
        // No warehouse row has a key that cannot be converted.
        if key_converter.write(source_key.as_row(), true, &mut key).is_ok() {
            keys.push(key.finish());
        }
    }
    keys
}

impl ChangeApplier<'_> {
    /// A filter for each of `targets` that is screened or has unstorable rows. All of them have a captured table.
    pub fn create_filters(
        &mut self,
        source: &mut dyn Source,
        targets: &[usize],
        range: &ProbeRange<'_>,
    ) -> Result<Vec<Option<ChangeFilter>>> {
        let model = &self.plan.model;
        let list_unstorable = |index: &usize| {
            self.quarantine.get_rows(&model.targets[*index]).map(|table| table.unstorable.clone()).unwrap_or_default()
        };
        let unstorable_rows: Vec<_> = targets.iter().map(list_unstorable).collect();
        let dialect = self.get_dialect();
        create_filters(
            self.screen.as_mut(),
            dialect,
            source,
            model,
            targets.iter().copied().zip(unstorable_rows).collect(),
            range,
        )
    }

    /// Records what the `filters` of `targets` have withheld, once the log has been read through them.
    pub fn collect_rejects(&mut self, targets: &[usize], filters: Vec<Option<ChangeFilter>>) -> Result<()> {
        let model = &self.plan.model;
        for (index, filter) in targets.iter().copied().zip(filters) {
            let Some(filter) = filter else { continue };
            let target = &model.targets[index];
            let (replaced, mut current) = filter.into_rejects();
            // The filter was given the earlier rows, unless they are outdated.
            let is_readable = self.quarantine.get_rows(target).is_some();
            let earlier_rows = &mut self.quarantine.get_rows_mut(target).unstorable;
            let earlier_rows = if is_readable { std::mem::take(earlier_rows) } else { Vec::new() };
            if !self.quarantine.is_enabled(model, index) {
                // Rows that went into quarantine before `on_error` was edited stay there.
                let new_rows: Vec<_> = current.extract_if(.., |row| !earlier_rows.contains(row)).collect();
                match (&mut self.screen, new_rows.first()) {
                    (Some(screen), _) => screen.add_rejects(index, replaced, new_rows),
                    (None, Some(row)) => return Err(create_row_error(model, index, &row.reject)),
                    (None, None) => {}
                }
            }
            self.quarantine.get_rows_mut(target).unstorable.extend(current);
        }
        Ok(())
    }

    /// Replaces the target's quarantine with the bad rows of its refill's copy.
    pub(in crate::apply) fn reset_quarantine(&mut self, builder: StatementBuilder<'_>, clock: DateTimeValue) {
        self.quarantine.tables.remove(&builder.target.name);
        let Some(screen) = self.targets[builder.target_index].copy_screen.take() else { return };
        let mut rows = screen.take_rows();
        rows.iter_mut().for_each(|row| row.reject.committed_at = row.reject.committed_at.min(clock));
        if !builder.target.is_keyless() {
            // A row that was written during the copy may have been read twice.
            rows.sort_by(|left, right| left.reject.key.cmp(&right.reject.key));
            rows.dedup_by(|left, right| left.reject.key == right.reject.key);
        }
        self.quarantine.get_rows_mut(builder.target).unstorable = rows;
    }

    /// Adds the quarantined keys to `keys`, so that a refill deletes none of their rows.
    pub(in crate::apply) fn protect_quarantined_keys(
        &mut self,
        builder: StatementBuilder<'_>,
        keys: Relation,
    ) -> Result<Relation> {
        let Some(table) = self.quarantine.get_rows(builder.target) else { return Ok(keys) };
        let quarantined_keys = list_quarantined_keys(builder, table, |row| !row.is_new);
        if quarantined_keys.is_empty() {
            return Ok(keys);
        }
        self.add_statements(builder.load_quarantined_keys(quarantined_keys.iter())?);
        Ok(builder.add_quarantined_keys(&keys))
    }
}

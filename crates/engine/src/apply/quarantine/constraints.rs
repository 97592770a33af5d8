//! Quarantines the staged rows that a constraint, a trigger or an index of their target refuses.
//!
//! Only the target itself can judge those, so ranges of the stage are written to it within a savepoint.
//!
//! Invariant: no trial is kept. The target is written once, with the accepted rows, and its hooks run only then.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::SavepointSupport;
use nightload_core::model::{Cell, Column, DateTimeValue, Row, Rows, Type, Value};
use nightload_core::{Error, Result};

use super::require_within_limit;
use super::savepoint::{INNER_SAVEPOINT, OUTER_SAVEPOINT, OnSuccess};
use crate::apply::ChangeApplier;
use crate::apply::bad_rows::describe_visible_key;
use crate::apply::change_applier::StageState;
use crate::apply::write::StageWrite;
use crate::compaction::{ChangeBatch, Operation, OwnedRow, Reject, write_key};
use crate::plan::Target;
use crate::sqlgen::StatementBuilder;
use crate::state::RefusedRow;

/// A failing range is split into this many. Accepted ranges stay written, so each row is tried about once.
const SPLIT_COUNT: i64 = 16;

/// The error of each refused candidate, by its number.
type Refusals = BTreeMap<i64, Error>;

impl ChangeApplier<'_> {
    /// Whether the target is written within a savepoint. One that nightload created rarely has a constraint.
    pub(in crate::apply) fn guards_writes(&mut self, builder: StatementBuilder<'_>) -> Result<bool> {
        let target = builder.target;
        // A replica must have every row, since other tables are computed from it.
        if target.replica.is_some() || !self.quarantine.is_enabled(builder.model, builder.target_index) {
            return Ok(false);
        }
        let expects_failure = self.screen.is_some() || self.quarantine.had_rows(target);
        Ok(match self.get_savepoint_support()? {
            SavepointSupport::Unsupported => false,
            SavepointSupport::Constraints => expects_failure,
            SavepointSupport::AnyRowError => expects_failure || !target.is_owned,
        })
    }

    /// Like `write_staged_rows`, without the rows that the target refuses.
    pub(in crate::apply) fn write_with_quarantine(
        &mut self,
        builder: StatementBuilder<'_>,
        write: StageWrite,
    ) -> Result<()> {
        let clock = write.clock;
        // Outside the savepoint, whose rollback would drop this table.
        self.create_touched_keys(builder);
        let attempt = self
            .try_in_savepoint(INNER_SAVEPOINT, OnSuccess::Keep, |applier| applier.write_staged_rows(builder, write))?;
        let Err(error) = attempt else { return Ok(()) };
        let [creation, copy, count] = builder.copy_stage_to_candidates();
        self.add_statements([creation, copy]);
        let numbers = 1..self.query_row_count(count)?.cast_signed() + 1;

        let target = Target { before_hooks: Vec::new(), after_hooks: Vec::new(), ..builder.target.clone() };
        let trial_builder = StatementBuilder { target: &target, ..builder };
        let search = |applier: &mut Self| applier.find_refusals(trial_builder, numbers, clock);
        let refusals = self.try_in_savepoint(OUTER_SAVEPOINT, OnSuccess::RollBack, search)??;
        if refusals.is_empty() {
            return Err(error);
        }
        self.add_statements(builder.stage_accepted_candidates(refusals.keys().copied())?);
        self.quarantine_refused_rows(builder, &refusals)?;
        self.write_candidates(builder, clock)
    }

    fn write_candidates(&mut self, builder: StatementBuilder<'_>, clock: DateTimeValue) -> Result<()> {
        self.targets[builder.target_index].stage = StageState::Computed { is_large: false };
        self.write_staged_rows(builder, StageWrite { clock, has_deletes: true, in_place_update: None })
    }

    /// Writes the candidates with `numbers`, and keeps them unless an error is returned.
    fn try_candidates(
        &mut self,
        builder: StatementBuilder<'_>,
        numbers: &Range<i64>,
        clock: DateTimeValue,
    ) -> Result<Option<Error>> {
        check_cancellation()?;
        let trial = self.try_in_savepoint(INNER_SAVEPOINT, OnSuccess::Keep, |applier| {
            applier.add_statements(builder.stage_candidates(Some(numbers)));
            applier.write_candidates(builder, clock)
        })?;
        self.targets[builder.target_index].deferred_deletes.clear();
        Ok(trial.err())
    }

    fn find_refusals(
        &mut self,
        builder: StatementBuilder<'_>,
        numbers: Range<i64>,
        clock: DateTimeValue,
    ) -> Result<Refusals> {
        let mut refusals = Refusals::new();
        let mut pending = split_range(numbers);
        while let Some(range) = pending.pop() {
            match self.try_candidates(builder, &range, clock)? {
                None => {}
                Some(error) if range.end - range.start == 1 => drop(refusals.insert(range.start, error)),
                Some(_) => pending.extend(split_range(range)),
            }
            require_within_limit(refusals.len(), &builder.target.name)?;
        }
        // A row may have needed a later one, such as the row that it refers to.
        loop {
            let refused_count = refusals.len();
            for number in Vec::from_iter(refusals.keys().copied()) {
                if self.try_candidates(builder, &(number..number + 1), clock)?.is_none() {
                    refusals.remove(&number);
                }
            }
            if refusals.len() == refused_count {
                return Ok(refusals);
            }
        }
    }

    fn quarantine_refused_rows(&mut self, builder: StatementBuilder<'_>, refusals: &Refusals) -> Result<()> {
        self.execute_pending()?;
        let target = builder.target;
        let query = builder.select_refused_rows();
        let mut rows = Rows::default();
        self.get_warehouse()?.scan_rows(&query.columns, &query.from, &mut rows.collector())?;
        let field_count = target.fields.len();
        for row in rows.iter() {
            let decode =
                |offset: usize| Value::decode(row.cell(field_count + offset), &query.columns[field_count + offset]);
            let (operation, time, number) = (decode(0)?, decode(1)?, decode(2)?);
            let Some(error) = number.as_int().and_then(|number| refusals.get(&number)) else {
                return Err(Error::failed(format!("{}: {number} is not the number of a refused row", target.name)));
            };
            let counts = &mut self.targets[builder.target_index].counts;
            let is_insert = operation.as_int() == Some(Operation::Insert as i64);
            let count = if is_insert { &mut counts.inserted } else { &mut counts.updated };
            *count = count.saturating_sub(1);
            let reject = Reject {
                key: describe_visible_key(row, &query.columns, target.get_natural_key()),
                column: String::new(),
                error: error.cause.clone(),
                committed_at: time.as_time_value(Type::INSTANT).unwrap_or_else(DateTimeValue::now),
            };
            self.quarantine.get_rows_mut(target).refused.push(RefusedRow {
                key: OwnedRow::from_cells(target.key.iter().map(|index| row.cell(*index))),
                fields: target.get_input().map(|_| OwnedRow::from_cells(row.cells().take(field_count))),
                reject,
            });
        }
        Ok(())
    }

    /// Empties the list of the target's refused rows, and returns those that a truncate in `batch` has not deleted.
    pub(super) fn take_refused_rows(&mut self, target: &Target, batch: &ChangeBatch) -> Vec<RefusedRow> {
        if self.quarantine.get_rows(target).is_none_or(|table| table.refused.is_empty()) {
            return Vec::new();
        }
        let refused_rows = std::mem::take(&mut self.quarantine.get_rows_mut(target).refused);
        if batch.truncated_at.is_some() { Vec::new() } else { refused_rows }
    }

    /// Takes the keys that `batch` changes out of the quarantine. Their unchanged values are those of the refused row,
    /// which the target lacks, so they are filled in here.
    pub(in crate::apply) fn clear_refused_rows(
        &mut self,
        builder: StatementBuilder<'_>,
        batch: &mut ChangeBatch,
    ) -> Result<()> {
        let target = builder.target;
        let refused_rows = self.take_refused_rows(target, batch);
        if refused_rows.is_empty() {
            return Ok(());
        }
        let encoder = KeyEncoder::new(target);
        let mut rows_by_key = HashMap::new();
        for row in refused_rows {
            rows_by_key.insert(encoder.encode_key(row.key.as_row().cells())?, row);
        }
        complete_partial_rows(builder, &encoder, &rows_by_key, batch)?;
        for row in batch.inserted_rows.iter().chain(batch.complete_rows.iter()).chain(batch.partial_rows.iter()) {
            rows_by_key.remove(&encoder.encode_key(target.key.iter().map(|index| row.cell(*index)))?);
        }
        self.quarantine.get_rows_mut(target).refused.extend(rows_by_key.into_values());
        Ok(())
    }
}

/// Encodes keys that have the warehouse's types, so that those which the source takes for one are equal.
pub(super) struct KeyEncoder {
    columns: Vec<Column>,
    indexes: Vec<usize>,
}

impl KeyEncoder {
    pub fn new(target: &Target) -> Self {
        let columns = target.list_compared_key_columns();
        Self { indexes: (0..columns.len()).collect(), columns }
    }

    pub fn encode_key<'c>(&self, cells: impl Iterator<Item = Cell<'c>>) -> Result<Vec<u8>> {
        let mut key = Vec::new();
        write_key(OwnedRow::from_cells(cells).as_row(), &self.columns, &self.indexes, &mut key)?;
        Ok(key)
    }
}

/// Moves each partial row whose origin is among `refused_rows` to the complete rows. See `ChangeBatch` for the layout.
fn complete_partial_rows(
    builder: StatementBuilder<'_>,
    encoder: &KeyEncoder,
    refused_rows: &HashMap<Vec<u8>, RefusedRow>,
    batch: &mut ChangeBatch,
) -> Result<()> {
    let field_count = builder.target.fields.len();
    let change_columns = builder.build_batch_encoder().change_columns;
    let mask_index = field_count + change_columns.len() - 1;
    let mut partial_rows = Rows::default();
    for row in batch.partial_rows.iter() {
        let origin_key = encoder.encode_key(row.cells().skip(mask_index + 1))?;
        let operation = Value::decode(row.cell(field_count), &change_columns[0])?.as_int();
        let refused_fields = refused_rows.get(&origin_key).and_then(|refused| refused.fields.as_ref());
        let Some(refused_fields) = refused_fields.filter(|_| operation != Some(Operation::KeyOnlyDelete as i64)) else {
            partial_rows.push(row);
            continue;
        };
        let mask = Value::decode(row.cell(mask_index), &change_columns[change_columns.len() - 1])?.to_string();
        let completed = fill_masked_cells(row, refused_fields.as_row(), mask.as_bytes(), mask_index);
        std::sync::Arc::make_mut(&mut batch.complete_rows).push(completed.as_row());
    }
    batch.partial_rows = partial_rows.into();
    Ok(())
}

/// The first `cell_count` cells of `row`, with that of `earlier` for each 1 in `mask`.
fn fill_masked_cells(row: Row<'_>, earlier: Row<'_>, mask: &[u8], cell_count: usize) -> OwnedRow {
    let cells = row.cells().take(cell_count).enumerate();
    OwnedRow::from_cells(
        cells.map(|(index, cell)| if mask.get(index) == Some(&b'1') { earlier.cell(index) } else { cell }),
    )
}

/// The parts of `range`, the last one first.
fn split_range(range: Range<i64>) -> Vec<Range<i64>> {
    let length = ((range.end - range.start + SPLIT_COUNT - 1) / SPLIT_COUNT).max(1);
    let starts = (0..SPLIT_COUNT).rev().map(|index| range.start + index * length);
    starts.filter(|start| *start < range.end).map(|start| start..range.end.min(start + length)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_a_range_cover_it_in_order() {
        for length in [0, 1, 2, 16, 17, 1_000_000] {
            let parts = split_range(1..length + 1);
            assert!(parts.len() as i64 <= SPLIT_COUNT && (length < 2 || parts.len() > 1));
            assert!(parts.into_iter().rev().flatten().eq(1..length + 1), "{length}");
        }
    }
}

//! Encodes net changes for a warehouse's staging tables.
//!
//! Invariant: each net change is in exactly one of a batch's three sets of rows, and each set is in key order.

use std::sync::Arc;

use nightload_core::Result;
use nightload_core::model::{Cell, Column, DateTimeValue, Row, RowConverter, RowCounts, RowWriter, Rows, Value};

use super::compactor::ChangeCompactor;
use super::net_change::{NetChange, Operation};
use super::options::CompactionOptions;

/// The operation, the commit time and the rank.
const CHANGE_CELL_COUNT: usize = 3;

/// One target's net changes.
#[derive(Debug, Clone, Default)]
pub struct ChangeBatch {
    /// The time of a truncate that precedes these rows.
    pub truncated_at: Option<DateTimeValue>,
    /// Rows that the source inserted, with only their fields.
    pub inserted_rows: Arc<Rows>,
    /// The minimum and maximum of the first key column in `inserted_rows`.
    pub inserted_key_range: Option<(i64, i64)>,
    /// Fields, operation, commit time and rank.
    pub complete_rows: Arc<Rows>,
    pub has_deletes: bool,
    /// Like `complete_rows`, followed by a mask with a 1 for each unchanged field, and by the origin's key.
    pub partial_rows: Arc<Rows>,
    /// For each field, whether it is unchanged in any of `partial_rows`.
    pub unchanged_fields: Vec<bool>,
    /// The keys of the live rows in `partial_rows`, in the source's types.
    pub partial_keys: Rows,
    pub counts: RowCounts,
}

impl ChangeBatch {
    pub fn count_rows(&self) -> usize {
        self.inserted_rows.len() + self.complete_rows.len() + self.partial_rows.len()
    }
}

#[derive(Debug, Clone)]
pub struct BatchEncoder {
    pub fields: RowConverter,
    pub key: RowConverter,
    /// The staging columns for the operation, the commit time, the rank and the unchanged mask.
    pub change_columns: [Column; 4],
    /// The target has soft deletes.
    pub has_soft_deletes: bool,
    /// A key-only delete needs its values from the warehouse.
    pub fills_deletes: bool,
    /// Inserts with an integer key go to `ChangeBatch::inserted_rows`.
    pub separates_inserts: bool,
    /// `ChangeBatch::partial_keys` is filled.
    pub keeps_source_keys: bool,
}

impl BatchEncoder {
    /// Drains `compactor`.
    pub fn encode(&self, compactor: &mut ChangeCompactor) -> Result<ChangeBatch> {
        let options = compactor.options().clone();
        let mut builder = BatchBuilder::new(self, &options);
        let drained = compactor.drain(self.has_soft_deletes, |change| builder.add_change(&change));
        let counts = drained.map_err(|error| error.add_context(&options.source))?;
        Ok(builder.into_batch(counts))
    }

    /// Writes the fields and the `CHANGE_CELL_COUNT` cells that follow them.
    #[inline]
    fn write_change(&self, change: &NetChange<'_>, writer: &mut RowWriter<'_>) -> Result<()> {
        self.fields.write(change.row, change.origin.is_none(), writer)?;
        let values = [Value::Int(change.operation as i64), Value::Instant(change.time), Value::Int(change.rank as i64)];
        for (value, column) in values.into_iter().zip(&self.change_columns) {
            writer.write_cell_with(|bytes| value.encode(column, bytes))?;
        }
        Ok(())
    }
}

struct BatchBuilder<'a> {
    encoder: &'a BatchEncoder,
    options: &'a CompactionOptions,
    field_count: usize,
    /// Has everything but the following rows, which are not shared yet.
    batch: ChangeBatch,
    inserted_rows: Rows,
    complete_rows: Rows,
    partial_rows: Rows,
    mask_buffer: String,
    key_buffer: Vec<u8>,
}

impl<'a> BatchBuilder<'a> {
    fn new(encoder: &'a BatchEncoder, options: &'a CompactionOptions) -> Self {
        let field_count = encoder.fields.columns().len();
        Self {
            encoder,
            options,
            field_count,
            batch: ChangeBatch { unchanged_fields: vec![false; field_count], ..ChangeBatch::default() },
            inserted_rows: Rows::default(),
            complete_rows: Rows::default(),
            partial_rows: Rows::default(),
            mask_buffer: String::new(),
            key_buffer: Vec::new(),
        }
    }

    #[inline]
    fn add_change(&mut self, change: &NetChange<'_>) -> Result<()> {
        let encoder = self.encoder;
        self.batch.has_deletes |= change.operation.is_delete();
        if let Some(origin) = change.origin
            && (change.operation != Operation::KeyOnlyDelete || encoder.fills_deletes)
        {
            return self.add_partial_row(change, origin);
        }
        if encoder.separates_inserts
            && change.operation == Operation::Insert
            && let Some(key) = self.decode_first_key_column(change.row)
        {
            let min_key = self.batch.inserted_key_range.map_or(key, |(min_key, _)| min_key);
            self.batch.inserted_key_range = Some((min_key, key));
            return encoder.fields.write(change.row, true, &mut self.inserted_rows.start_row(self.field_count));
        }
        encoder.write_change(change, &mut self.complete_rows.start_row(self.field_count + CHANGE_CELL_COUNT))
    }

    /// `None` unless it is an integer.
    #[inline]
    fn decode_first_key_column(&self, row: Row<'_>) -> Option<i64> {
        let index = self.options.key[0];
        match Value::decode(row.cell(index), &self.options.columns[index]) {
            Ok(Value::Int(key)) => Some(key),
            _ => None,
        }
    }

    fn add_partial_row(&mut self, change: &NetChange<'_>, origin: Row<'_>) -> Result<()> {
        let key_length = self.options.key.len();
        if self.encoder.keeps_source_keys && !change.operation.is_delete() {
            let mut source_key = self.batch.partial_keys.start_row(key_length);
            for index in &self.options.natural_key {
                source_key.write_cell(change.row.cell(*index));
            }
        }
        self.mask_buffer.clear();
        for (cell, is_unchanged_in_batch) in change.row.cells().zip(&mut self.batch.unchanged_fields) {
            let is_unchanged = cell == Cell::Unchanged;
            *is_unchanged_in_batch |= is_unchanged;
            self.mask_buffer.push(if is_unchanged { '1' } else { '0' });
        }
        let mut origin_key = RowWriter::reuse(&mut self.key_buffer, key_length);
        for index in &self.options.key {
            origin_key.write_cell(origin.cell(*index));
        }

        let mask_column = &self.encoder.change_columns[CHANGE_CELL_COUNT];
        let mut writer = self.partial_rows.start_row(self.field_count + CHANGE_CELL_COUNT + 1 + key_length);
        self.encoder.write_change(change, &mut writer)?;
        writer.write_cell_with(|bytes| Value::Text(&self.mask_buffer).encode(mask_column, bytes))?;
        self.encoder.key.write(origin_key.finish(), true, &mut writer)
    }

    fn into_batch(self, counts: RowCounts) -> ChangeBatch {
        ChangeBatch {
            inserted_rows: self.inserted_rows.into(),
            complete_rows: self.complete_rows.into(),
            partial_rows: self.partial_rows.into(),
            counts,
            ..self.batch
        }
    }
}

//! Splits a replica's batch into the versions of appended keys, as rows of the replica, and the changes that remain.
//!
//! Invariant: the versions are those that `StatementBuilder::write_versions` computes for keys that the table lacks.

use nightload_core::Result;
use nightload_core::model::{Cell, Column, DateTimeValue, Row, Rows, Type, Value};

use crate::compaction::{ChangeBatch, Operation, Rank};
use crate::sqlgen::{IntegerRange, StatementBuilder};

/// Reads the rows of a `ChangeBatch`, and writes versions.
pub struct VersionEncoder {
    /// See `StatementBuilder::list_replica_columns`.
    version_columns: Vec<Column>,
    /// See `BatchEncoder::change_columns`.
    change_columns: [Column; 4],
    field_count: usize,
    key_index: usize,
}

/// A row of a `ChangeBatch`.
#[derive(Clone, Copy)]
struct StagedChange<'a> {
    row: Row<'a>,
    /// The first key column.
    key: i64,
    operation: i64,
    time: DateTimeValue,
    is_last: bool,
}

pub struct BatchSummary {
    /// Covers the inserted keys that are greater than the key of each partial row.
    pub inserted_range: IntegerRange,
    pub first_commit: DateTimeValue,
    pub last_commit: DateTimeValue,
}

#[derive(Default)]
pub struct SplitBatch {
    pub open_versions: Rows,
    pub closed_versions: Rows,
    pub remaining_rows: Rows,
}

impl StagedChange<'_> {
    fn is_insert(self) -> bool {
        self.operation == Operation::Insert as i64 || self.operation == Operation::InsertThenDelete as i64
    }

    fn is_delete(self) -> bool {
        self.operation >= Operation::Delete as i64
    }
}

impl VersionEncoder {
    /// The builder's target is a replica with versions.
    pub fn new(builder: StatementBuilder<'_>) -> Self {
        Self {
            version_columns: builder.list_replica_columns(),
            change_columns: builder.build_batch_encoder().change_columns,
            field_count: builder.target.fields.len(),
            key_index: builder.target.key[0],
        }
    }

    /// `None` if the first key column is not an integer, as a dynamically typed column permits.
    fn decode_change<'a>(&self, row: Row<'a>) -> Result<Option<StagedChange<'a>>> {
        let Value::Int(key) = Value::decode(row.cell(self.key_index), &self.version_columns[self.key_index])? else {
            return Ok(None);
        };
        let mut values = [Value::Null; 3];
        for ((value, cell), column) in
            values.iter_mut().zip(row.cells().skip(self.field_count)).zip(&self.change_columns)
        {
            *value = Value::decode(cell, column)?;
        }
        let [operation, time, rank] = values;
        let is_last = rank.as_int() != Some(Rank::Earlier as i64);
        let change = |(operation, time)| StagedChange { row, key, operation, time, is_last };
        Ok(operation.as_int().zip(time.as_time_value(Type::INSTANT)).map(change))
    }

    /// `None` if `batch` cannot append keys.
    pub fn summarize_batch(&self, batch: &ChangeBatch) -> Result<Option<BatchSummary>> {
        let mut max_partial_key = None;
        let mut inserted_range: Option<IntegerRange> = None;
        let mut commit_range = None;
        let partial_rows = batch.partial_rows.iter().map(|row| (row, true));
        for (row, is_partial) in partial_rows.chain(batch.complete_rows.iter().map(|row| (row, false))) {
            let Some(change) = self.decode_change(row)? else { return Ok(None) };
            let (first_commit, last_commit) = commit_range.unwrap_or((change.time, change.time));
            commit_range = Some((first_commit.min(change.time), last_commit.max(change.time)));
            if is_partial {
                max_partial_key = max_partial_key.max(Some(change.key));
            } else if change.is_insert() && Some(change.key) > max_partial_key {
                let range = inserted_range.unwrap_or(IntegerRange { min: change.key, max: change.key });
                inserted_range = Some(IntegerRange { min: range.min.min(change.key), max: range.max.max(change.key) });
            }
        }
        let summarize =
            |(inserted_range, (first_commit, last_commit))| BatchSummary { inserted_range, first_commit, last_commit };
        Ok(inserted_range.zip(commit_range).map(summarize))
    }

    /// Converts those of `complete_rows` whose key is in `range`.
    pub fn split_rows(&self, complete_rows: &Rows, range: IntegerRange) -> Result<SplitBatch> {
        let mut split = SplitBatch::default();
        // The change that has opened the current key's last version, and that version's start.
        let mut open_version: Option<(StagedChange<'_>, DateTimeValue)> = None;
        for row in complete_rows.iter() {
            let Some(change) = self.decode_change(row)?.filter(|change| (range.min..=range.max).contains(&change.key))
            else {
                split.remaining_rows.push(row);
                continue;
            };
            let (opening, start) = match open_version.take() {
                None => (change, DateTimeValue::MIN_VALID_FROM),
                Some((opening, start)) if self.is_same_version(opening, change) => (opening, start),
                Some((opening, start)) => {
                    self.write_version(opening, start, Some(change.time), &mut split.closed_versions)?;
                    (change, change.time)
                }
            };
            if change.is_last {
                self.write_version(opening, start, None, &mut split.open_versions)?;
            } else {
                open_version = Some((opening, start));
            }
        }
        Ok(split)
    }

    fn is_same_version(&self, earlier: StagedChange<'_>, later: StagedChange<'_>) -> bool {
        let has_same_fields = earlier.row.cells().take(self.field_count).eq(later.row.cells().take(self.field_count));
        has_same_fields && earlier.is_delete() == later.is_delete()
    }

    fn write_version(
        &self,
        change: StagedChange<'_>,
        start: DateTimeValue,
        end: Option<DateTimeValue>,
        versions: &mut Rows,
    ) -> Result<()> {
        let mut writer = versions.start_row(self.version_columns.len());
        change.row.cells().take(self.field_count).for_each(|cell| writer.write_cell(cell));
        let metadata = [
            Some(Value::Instant(start)),
            end.map(Value::Instant),
            Some(Value::Bool(change.is_delete())),
            Some(Value::Instant(change.time)),
        ];
        for (value, column) in metadata.into_iter().zip(&self.version_columns[self.field_count..]) {
            match value {
                Some(value) => writer.write_cell_with(|bytes| value.encode(column, bytes))?,
                None => writer.write_cell(Cell::Null),
            }
        }
        Ok(())
    }
}

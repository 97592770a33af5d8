//! Copies only those rows of a source table that differ from its target's, for `reload` and for polls.
//!
//! The target's live rows are hashed into a `RowIndex`, one range at a time, and the source's are matched against it.
//! Each side is read once, and both at the same time: source rows wait in a buffer until the index is complete.
//!
//! Invariant: a live row of the target whose key is not in `PartialCopy::keys` equals the source's only row with that
//! key. Every other source row is in `PartialCopy::rows`.

mod hashing;
mod ranges;
mod row_index;

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use nightload_core::Result;
use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{Connection, Warehouse};
use nightload_core::model::{Column, Row, Rows};
use nightload_core::sql::Select;

pub use self::hashing::{KeyHasher, RowHasher};
use self::ranges::{ComparedRange, split_into_ranges};
use self::row_index::{MatchResult, RowIndex};
use super::row_reader::{BLOCK_BYTES, RowReader, mark_row_as_current};
use super::threads::run_buffered;
use crate::config::DeletePolicy;
use crate::config::Package;
use crate::migration::SchemaMigration;
use crate::plan::Target;
use crate::plan::model::Field;
use crate::planner::Plan;
use crate::sqlgen::{PartialCopy, StatementBuilder};

/// A smaller table is copied faster than it is compared.
const MIN_COMPARED_ROWS: u64 = 5_000;
/// What a row with a key of two integers takes in a `RowIndex`, and a margin for estimates that are too low.
const TYPICAL_BYTES_PER_ROW: usize = 72;

/// Whether comparing the loaded target at `index` finds each row that a reconciliation would write, and is worthwhile.
pub fn can_compare_rows(plan: &Plan, index: usize) -> bool {
    let target = &plan.model.targets[index];
    let (Some(input), Some(existing)) = (target.get_input(), &target.existing) else { return false };
    let SchemaMigration { alterations, backfill, backdated, normalize, renamed_labels, .. } =
        &plan.tables[index].migration;
    let keeps_stored_rows = !plan.tables[index].is_replaced
        && target.history_source.is_none()
        && alterations.is_empty()
        && renamed_labels.is_empty()
        && [backfill, backdated, normalize].iter().all(|field_indexes| field_indexes.is_empty());
    let has_exact_key = !target.is_keyless() && !target.merges_keys() && !target.merges_spellings();
    // Only a whole copy shows that a key which the log has inserted again is unique.
    let needs_key_check = target.has_weak_key() && target.deletes == DeletePolicy::Ignore;
    // A lookup can be wrong in a row whose fields are equal.
    let has_only_fields = target.lookups.is_empty() && target.fields.iter().all(|field| field.is_stored);
    let row_count = existing.estimated_rows.max(input.table.estimated_rows);
    keeps_stored_rows && has_exact_key && !needs_key_check && has_only_fields && row_count >= MIN_COMPARED_ROWS
}

/// The comparison of one target for which `can_compare_rows` holds.
pub struct TableComparison<'a> {
    builder: StatementBuilder<'a>,
    ranges: Vec<ComparedRange>,
    rows_per_range: usize,
    max_index_bytes: usize,
    /// How many blocks of source rows may wait for an index.
    buffered_block_count: usize,
}

impl<'a> TableComparison<'a> {
    /// `None` if the target does not fit the memory budget, and cannot be split into ranges.
    pub fn plan(
        warehouse: &mut dyn Connection,
        builder: StatementBuilder<'a>,
        package: &Package,
    ) -> Result<Option<Self>> {
        let memory_bytes = package.memory.0;
        let row_count = builder.target.estimate_stored_row_count();
        let max_rows_per_range = (memory_bytes / 4 * 3 / TYPICAL_BYTES_PER_ROW) as u64;
        let ranges = split_into_ranges(warehouse, builder, row_count, max_rows_per_range)?;
        Ok(ranges.map(|ranges| {
            let rows_per_range = (row_count / ranges.len() as u64).min(max_rows_per_range) as usize;
            let max_index_bytes = (rows_per_range * TYPICAL_BYTES_PER_ROW).max(memory_bytes / 2);
            let buffered_block_count = (memory_bytes / 8 * 7 - max_index_bytes) / BLOCK_BYTES;
            Self { builder, ranges, rows_per_range, max_index_bytes, buffered_block_count }
        }))
    }

    /// Fills the empty tables of `copy`, and returns the number of source rows that were read.
    pub fn copy_differences(
        &self,
        reader: &RowReader,
        source: &mut dyn Connection,
        warehouse: &mut dyn Warehouse,
        copy: &PartialCopy,
    ) -> Result<u64> {
        let mut counts = SourceRowCounts::default();
        for range in &self.ranges {
            let query = Select::scan_unaliased(reader.get_source_table()).add_filter(range.source_filter.clone());
            let read_blocks = |send: &mut dyn FnMut(Rows) -> Result<()>| reader.read_blocks(source, &query, send);
            let match_blocks = |blocks| self.match_range(range, blocks, reader, warehouse, copy, &mut counts);
            run_buffered(self.buffered_block_count, read_blocks, match_blocks).map_err(mark_row_as_current)?;
        }
        let SourceRowCounts { read_count, copied_count } = counts;
        log::debug!(
            "{}: {copied_count} of {read_count} source rows differ from the warehouse's",
            self.builder.target.name
        );
        Ok(read_count)
    }

    /// `blocks` has the source's rows in `range`.
    fn match_range(
        &self,
        range: &ComparedRange,
        blocks: Receiver<Rows>,
        reader: &RowReader,
        warehouse: &mut dyn Warehouse,
        copy: &PartialCopy,
        counts: &mut SourceRowCounts,
    ) -> Result<()> {
        let live_rows = self.builder.scan_live_rows().add_filter(range.target_filter.clone());
        let mut index = match self.build_index(warehouse, &live_rows)? {
            Some(index) => index,
            None => {
                warehouse.execute_statements(&[self.builder.insert_unmatched_keys(copy, live_rows).statement])?;
                RowIndex::new(0, 0)
            }
        };
        let mut load_rows = |rows: Rows| {
            counts.copied_count += rows.len() as u64;
            reader.load_block(warehouse, &copy.rows, self.builder.classify_table(&copy.rows), &Arc::new(rows))
        };
        let mut hasher = EntryHasher::new(self.builder.target);
        let mut differing_rows = Rows::default();
        for block in blocks {
            counts.read_count += block.len() as u64;
            for row in block.iter() {
                let hashes = hasher.hash_entry(row).map_err(|error| error.add_context(reader.get_source_table()));
                let (key_hash, row_hash) = hashes?;
                match index.match_source_row(key_hash, row_hash) {
                    MatchResult::Equal => {}
                    MatchResult::Different => differing_rows.push(row),
                    // The first row with the key was not copied, and the check for duplicate keys must find two.
                    MatchResult::DuplicateKey => [row, row].into_iter().for_each(|row| differing_rows.push(row)),
                }
            }
            if differing_rows.bytes().len() >= BLOCK_BYTES {
                load_rows(std::mem::take(&mut differing_rows))?;
            }
            check_cancellation()?;
        }
        if !differing_rows.is_empty() {
            load_rows(differing_rows)?;
        }
        self.load_unmatched_keys(warehouse, &index, copy)
    }

    /// `None` if `live_rows` do not fit, or one of them is malformed.
    fn build_index(&self, warehouse: &mut dyn Connection, live_rows: &Select) -> Result<Option<RowIndex>> {
        let target = self.builder.target;
        let mut hasher = EntryHasher::new(target);
        let columns = hasher.columns.clone();
        let mut index = RowIndex::new(self.rows_per_range, self.max_index_bytes);
        let mut is_complete = true;
        // A scan that its sink ends may leave the connection unusable.
        let result = warehouse.scan_rows(&columns, live_rows, &mut |row| {
            let add_row = |(key_hash, row_hash)| index.add_row(row, &target.key, key_hash, row_hash);
            is_complete = is_complete && hasher.hash_entry(row).is_ok_and(add_row);
            check_cancellation()
        });
        result.map_err(|error| error.add_context(&target.name))?;
        Ok(is_complete.then_some(index))
    }

    fn load_unmatched_keys(&self, warehouse: &mut dyn Warehouse, index: &RowIndex, copy: &PartialCopy) -> Result<()> {
        let mut keys = index.list_unmatched_keys().peekable();
        while keys.peek().is_some() {
            let mut block = Rows::default();
            while block.bytes().len() < BLOCK_BYTES
                && let Some(key) = keys.next()
            {
                block.push(key);
            }
            warehouse.execute_statements(&[self.builder.load_unmatched_keys(copy, Arc::new(block))])?;
            check_cancellation()?;
        }
        Ok(())
    }
}

#[derive(Default)]
struct SourceRowCounts {
    read_count: u64,
    copied_count: u64,
}

/// Hashes rows of one target for a `RowIndex`.
struct EntryHasher<'a> {
    columns: Vec<Column>,
    key: &'a [usize],
    key_hasher: KeyHasher,
    row_hasher: RowHasher,
}

impl<'a> EntryHasher<'a> {
    fn new(target: &'a Target) -> Self {
        Self {
            columns: target.fields.iter().map(Field::get_compared_column).collect(),
            key: &target.key,
            key_hasher: KeyHasher::default(),
            row_hasher: RowHasher::new(target),
        }
    }

    /// Returns the hash of the key, and that of the whole row.
    #[inline]
    fn hash_entry(&mut self, row: Row<'_>) -> Result<(u64, u64)> {
        let key_hash = self.key_hasher.hash_key(row, &self.columns, self.key)?;
        Ok((key_hash as u64, self.row_hasher.hash_row(row)?))
    }
}

//! Compares many small tables in one round trip to each database, by one checksum for each table and side.
//!
//! Invariant: this only finds tables to be equal. Every other table is read again, by `rows`.

use std::collections::HashMap;

use nightload_core::Result;
use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::Connection;
use nightload_core::model::{Row, Rows};
use nightload_core::threads::resume_if_panicked;

use super::rows::{Checksum, RowComparer};
use crate::pipeline::RowHasher;
use crate::plan::Target;

/// A larger table takes longer to read than a round trip does, and would be read once more if it differs.
const MAX_ROW_COUNT: u64 = 20_000;

/// Returns the row count of each small table that is equal on both sides, by its target's index.
pub fn find_equal_tables(
    comparers: &[RowComparer<'_>],
    source: &mut dyn Connection,
    warehouse: &mut dyn Connection,
) -> Result<HashMap<usize, u64>> {
    let comparers: Vec<_> = comparers.iter().filter(|comparer| is_small(comparer.builder.target)).collect();
    if comparers.len() < 2 {
        return Ok(HashMap::new());
    }
    let (source_checksums, warehouse_checksums) = std::thread::scope(|scope| {
        let warehouse_scan = scope.spawn(|| read_warehouse_checksums(&comparers, warehouse));
        (read_source_checksums(&comparers, source), resume_if_panicked(warehouse_scan.join()))
    });
    let checksum_pairs = source_checksums?.into_iter().zip(warehouse_checksums?);
    let mut row_counts = HashMap::new();
    for (comparer, (source_checksum, warehouse_checksum)) in comparers.iter().zip(checksum_pairs) {
        if source_checksum == warehouse_checksum {
            row_counts.insert(comparer.builder.target_index, source_checksum.row_count);
        }
    }
    Ok(row_counts)
}

fn is_small(target: &Target) -> bool {
    let mut tables = target.existing.iter().chain(target.get_input().map(|input| &input.table));
    tables.all(|table| table.estimated_rows <= MAX_ROW_COUNT)
}

fn read_source_checksums(comparers: &[&RowComparer<'_>], source: &mut dyn Connection) -> Result<Vec<Checksum>> {
    let scans: Vec<_> = comparers.iter().map(|comparer| comparer.reader.build_scan()).collect();
    let mut tables = TableChecksums::new(comparers);
    let mut buffer = Vec::new();
    let mut converted_row = Rows::default();
    source.execute_scans(&scans, &mut |index, source_row| {
        converted_row.clear();
        if comparers[index].reader.convert_row(source_row, &mut buffer, &mut converted_row)? {
            tables.add_row(index, Row::new(converted_row.bytes()))?;
        }
        Ok(())
    })?;
    Ok(tables.checksums)
}

fn read_warehouse_checksums(comparers: &[&RowComparer<'_>], warehouse: &mut dyn Connection) -> Result<Vec<Checksum>> {
    let scans: Vec<_> = comparers.iter().map(|comparer| comparer.build_warehouse_scan()).collect();
    let mut tables = TableChecksums::new(comparers);
    warehouse.execute_scans(&scans, &mut |index, row| tables.add_row(index, row))?;
    Ok(tables.checksums)
}

/// Each has one element for each table.
struct TableChecksums {
    hashers: Vec<RowHasher>,
    checksums: Vec<Checksum>,
}

impl TableChecksums {
    fn new(comparers: &[&RowComparer<'_>]) -> Self {
        Self {
            hashers: comparers.iter().map(|comparer| RowHasher::new(comparer.builder.target)).collect(),
            checksums: vec![Checksum::default(); comparers.len()],
        }
    }

    fn add_row(&mut self, index: usize, row: Row<'_>) -> Result<()> {
        self.checksums[index].add_row(self.hashers[index].hash_row(row)?);
        check_cancellation()
    }
}

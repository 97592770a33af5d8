//! Compacts the changes of a table with no key: for each distinct row, how many copies were added or removed.
//!
//! Invariant: every row is complete, and ends in the hash that the warehouse stores with it.

use indexmap::IndexMap;
use nightload_core::model::{Change, DateTimeValue, Row, RowCounts};
use nightload_core::{Error, Result};

use super::net_change::{NetChange, Operation, Rank};
use super::options::CompactionOptions;

/// The memory that an entry needs, besides its row.
const ENTRY_BYTES: usize = 96;

#[derive(Default)]
pub struct Multiset {
    deltas: IndexMap<Vec<u8>, Delta>,
    byte_count: usize,
    buffer: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
pub struct Delta {
    /// Negative if copies were removed.
    pub copy_count: i64,
    /// The time of the last change.
    time: DateTimeValue,
}

impl Multiset {
    pub fn get_memory_usage(&self) -> usize {
        self.byte_count
    }

    /// A truncate is ignored: the caller must drain before it.
    pub fn add_change(&mut self, options: &CompactionOptions, change: Change<'_>, time: DateTimeValue) -> Result<()> {
        match change {
            Change::Insert(new) => self.add_copies(options, new, 1, time),
            Change::Delete(old) => self.add_copies(options, old, -1, time),
            Change::Update { old: Some(old), new } => {
                self.add_copies(options, old, -1, time)?;
                self.add_copies(options, new, 1, time)
            }
            // Every column is part of the captured table's key, so a missing old row means that no value changed.
            Change::Update { old: None, .. } | Change::Truncate => Ok(()),
        }
    }

    fn add_copies(
        &mut self,
        options: &CompactionOptions,
        row: Row<'_>,
        copy_count: i64,
        time: DateTimeValue,
    ) -> Result<()> {
        let row = options.project_row(row, &mut self.buffer);
        if row.has_unchanged() {
            let name = &options.source;
            return Err(Error::gap([name.clone()], format!("{name} has no key, and the log lacks part of a row")));
        }
        let entry = self.deltas.entry(row.bytes().to_vec());
        let delta = entry.or_insert_with(|| {
            self.byte_count += row.bytes().len() + ENTRY_BYTES;
            Delta::default()
        });
        delta.copy_count += copy_count;
        delta.time = time;
        Ok(())
    }

    /// Every row that was changed, also if its changes cancel out.
    pub fn iter(&self) -> impl Iterator<Item = (Row<'_>, Delta)> {
        self.deltas.iter().map(|(row, delta)| (Row::new(row), *delta))
    }

    /// Visits each copy that was added or removed, and empties the multiset.
    pub fn drain(&mut self, mut visit: impl FnMut(NetChange<'_>) -> Result<()>) -> Result<RowCounts> {
        let mut counts = RowCounts::default();
        for (row, delta) in std::mem::take(self).iter() {
            let (op, total) = match delta.copy_count > 0 {
                true => (Operation::Insert, &mut counts.inserted),
                false => (Operation::Delete, &mut counts.deleted),
            };
            *total += delta.copy_count.unsigned_abs();
            for _ in 0..delta.copy_count.unsigned_abs() {
                visit(NetChange { operation: op, time: delta.time, row, origin: None, rank: Rank::Sole })?;
            }
        }
        Ok(counts)
    }
}

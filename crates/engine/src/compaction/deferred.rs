//! Defers a transaction's inserts to its commit, for a table whose key may be duplicated until then.
//!
//! A complete old row shows whether a change is to a deferred row or to one from before the transaction.
//!
//! Invariant: keys are unique among the latter, and again at the commit, so the changes that are passed on never
//! duplicate a key.

use indexmap::IndexMap;
use nightload_core::Result;
use nightload_core::model::{Change, Row};

use super::spill::SpillFile;

/// Beyond this size, the deferred rows are spilled to a temporary file.
const MAX_MEMORY_BYTES: usize = 4 << 20;
/// The memory that an entry needs, besides its row.
const ENTRY_BYTES: usize = 80;

/// The rows that the current transaction has inserted, or moved to another key.
pub struct DeferredRows {
    key_indexes: Vec<usize>,
    /// The number of copies of each row that has not been spilled.
    copy_counts: IndexMap<Vec<u8>, u64>,
    byte_count: usize,
    spill_file: Option<SpillFile>,
}

impl DeferredRows {
    pub fn new(key_indexes: Vec<usize>) -> Self {
        Self { key_indexes, copy_counts: IndexMap::new(), byte_count: 0, spill_file: None }
    }

    /// Takes a change with a complete old row, and returns the part of it that is to be applied now.
    pub fn defer_change<'a>(&mut self, change: Change<'a>) -> Result<Option<Change<'a>>> {
        let (old, new) = match change {
            Change::Insert(new) => (None, Some(new)),
            Change::Update { old: Some(old), new } => (Some(old), Some(new)),
            Change::Delete(old) => (Some(old), None),
            Change::Update { old: None, .. } | Change::Truncate => return Ok(Some(change)),
        };
        let committed_row = match old {
            Some(old) if !self.remove_row(old)? => Some(old),
            _ => None,
        };
        if let (Some(old), Some(new)) = (committed_row, new)
            && self.key_indexes.iter().all(|index| old.cell(*index) == new.cell(*index))
        {
            return Ok(Some(change));
        }
        if let Some(new) = new {
            self.insert_row(new)?;
        }
        Ok(committed_row.map(Change::Delete))
    }

    /// Visits each copy of each deferred row.
    pub fn release_rows(self, mut visit: impl FnMut(Row<'_>) -> Result<()>) -> Result<()> {
        let mut visit_copies = |row: &[u8], copy_count: u64| (0..copy_count).try_for_each(|_| visit(Row::new(row)));
        if let Some(spill_file) = &self.spill_file {
            spill_file.visit_rows(&mut visit_copies)?;
        }
        self.copy_counts.iter().try_for_each(|(row, copy_count)| visit_copies(row, *copy_count))
    }

    fn insert_row(&mut self, row: Row<'_>) -> Result<()> {
        if self.byte_count >= MAX_MEMORY_BYTES {
            let spill_file = match &mut self.spill_file {
                Some(spill_file) => spill_file,
                None => self.spill_file.insert(SpillFile::create()?),
            };
            spill_file.add_rows(self.copy_counts.drain(..).filter(|(_, copy_count)| *copy_count > 0))?;
            self.byte_count = 0;
        }
        self.byte_count += row.bytes().len() + ENTRY_BYTES;
        *self.copy_counts.entry(row.bytes().to_vec()).or_default() += 1;
        Ok(())
    }

    /// Removes one copy of `row`, and returns whether there was one.
    fn remove_row(&mut self, row: Row<'_>) -> Result<bool> {
        if let Some(copy_count @ 1..) = self.copy_counts.get_mut(row.bytes()) {
            *copy_count -= 1;
            return Ok(true);
        }
        self.spill_file.as_mut().map_or(Ok(false), |spill_file| spill_file.remove_row(row.bytes()))
    }
}

#[cfg(test)]
mod tests {
    use nightload_core::model::{Cell, RowWriter};

    use super::*;

    fn build_row(key: u8) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut writer = RowWriter::append(&mut bytes, 2);
        writer.write_cell(Cell::Value(&[key]));
        writer.write_cell(Cell::Value(&vec![0; MAX_MEMORY_BYTES / 4]));
        bytes
    }

    #[test]
    fn spilled_rows_are_removed_and_released_like_rows_in_memory() {
        let mut deferred = DeferredRows::new(vec![0]);
        for key in [1, 1, 2, 3, 1, 4, 5, 6, 7, 1] {
            assert!(deferred.defer_change(Change::Insert(Row::new(&build_row(key)))).unwrap().is_none());
        }
        assert!(deferred.spill_file.is_some());

        let mut is_delete_passed_on =
            |key| deferred.defer_change(Change::Delete(Row::new(&build_row(key)))).unwrap().is_some();
        for key in [1, 1, 2, 7] {
            assert!(!is_delete_passed_on(key), "key {key} is deferred");
        }
        for key in [2, 8] {
            assert!(is_delete_passed_on(key), "key {key} is not deferred");
        }

        let mut released_keys = Vec::new();
        let released = deferred.release_rows(|row| {
            let Cell::Value(key) = row.cell(0) else { panic!("the key is missing") };
            released_keys.push(key[0]);
            Ok(())
        });
        released.unwrap();
        released_keys.sort_unstable();
        assert_eq!(released_keys, [1, 1, 3, 4, 5, 6]);
    }
}

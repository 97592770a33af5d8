//! The keys and row hashes of a target's live rows, against which source rows are matched in any order.
//!
//! Invariant: a key is `Matched` only if each side has had exactly one row with it, and those rows are equal.

use hashbrown::HashTable;
use nightload_core::model::{Row, Rows};

/// An `Entry`, and its slot in a hash table that is less than half full.
const BYTES_PER_ENTRY: usize = size_of::<Entry>() + 12;

/// What a source row is to the target.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MatchResult {
    Equal,
    /// The target has no such row.
    Different,
    /// An earlier source row with its key was `Equal`.
    DuplicateKey,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum EntryState {
    Unseen,
    Matched,
    Different,
}

struct Entry {
    key_hash: u64,
    row_hash: u64,
    state: EntryState,
}

pub struct RowIndex {
    /// In the order of the target's scan.
    entries: Vec<Entry>,
    /// One for each entry.
    keys: Rows,
    /// Indexes in `entries`, by key hash.
    entry_indexes: HashTable<u32>,
    /// Both sides mostly have their rows in the same order, so this entry is tried before the hash table is.
    next_index: usize,
    max_bytes: usize,
}

impl RowIndex {
    pub fn new(expected_row_count: usize, max_bytes: usize) -> Self {
        let capacity = expected_row_count.min(max_bytes / BYTES_PER_ENTRY);
        Self {
            entries: Vec::with_capacity(capacity),
            keys: Rows::default(),
            entry_indexes: HashTable::with_capacity(capacity),
            next_index: 0,
            max_bytes,
        }
    }

    /// Adds a `row` of the target, whose key has the cells at `key`. Returns false, and adds nothing, if it is full.
    #[inline]
    pub fn add_row(&mut self, row: Row<'_>, key: &[usize], key_hash: u64, row_hash: u64) -> bool {
        let used_bytes = self.entries.len() * BYTES_PER_ENTRY + self.keys.bytes().len();
        let Some(index) = u32::try_from(self.entries.len()).ok().filter(|_| used_bytes < self.max_bytes) else {
            return false;
        };
        if let Some(earlier_index) = self.find_entry(key_hash) {
            self.entries[earlier_index].state = EntryState::Different;
            return true;
        }
        self.entries.push(Entry { key_hash, row_hash, state: EntryState::Unseen });
        self.entry_indexes.insert_unique(key_hash, index, |index| self.entries[*index as usize].key_hash);
        let mut key_writer = self.keys.start_row(key.len());
        key.iter().for_each(|index| key_writer.write_cell(row.cell(*index)));
        true
    }

    #[inline]
    fn find_entry(&self, key_hash: u64) -> Option<usize> {
        let index = self.entry_indexes.find(key_hash, |index| self.entries[*index as usize].key_hash == key_hash)?;
        Some(*index as usize)
    }

    #[inline]
    pub fn match_source_row(&mut self, key_hash: u64, row_hash: u64) -> MatchResult {
        let is_next = self.entries.get(self.next_index).is_some_and(|entry| entry.key_hash == key_hash);
        let index = if is_next { Some(self.next_index) } else { self.find_entry(key_hash) };
        let Some(index) = index else { return MatchResult::Different };
        self.next_index = index + 1;
        let entry = &mut self.entries[index];
        let result = match entry.state {
            EntryState::Unseen if entry.row_hash == row_hash => MatchResult::Equal,
            EntryState::Matched => MatchResult::DuplicateKey,
            EntryState::Unseen | EntryState::Different => MatchResult::Different,
        };
        entry.state = if result == MatchResult::Equal { EntryState::Matched } else { EntryState::Different };
        result
    }

    /// The keys of the target's rows that differ from the source's, or that the source lacks.
    pub fn list_unmatched_keys(&self) -> impl Iterator<Item = Row<'_>> {
        let keys = self.keys.iter().zip(&self.entries);
        keys.filter(|(_, entry)| entry.state != EntryState::Matched).map(|(key, _)| key)
    }
}

#[cfg(test)]
mod tests {
    use nightload_core::model::{Cell, RowWriter};

    use super::*;

    /// Each of `rows` is a key and a row hash.
    fn build_index(rows: &[(u8, u64)], max_bytes: usize) -> (RowIndex, Vec<bool>) {
        let mut index = RowIndex::new(0, max_bytes);
        let mut buffer = Vec::new();
        let mut results = Vec::new();
        for (key, row_hash) in rows {
            let mut row = RowWriter::reuse(&mut buffer, 2);
            row.write_cell(Cell::Null);
            row.write_cell(Cell::Value(&[*key]));
            results.push(index.add_row(row.finish(), &[1], u64::from(*key), *row_hash));
        }
        (index, results)
    }

    #[test]
    fn only_a_key_with_one_equal_row_on_each_side_is_matched() {
        use MatchResult::*;
        let (mut index, _) = build_index(&[(1, 10), (2, 20), (3, 30), (4, 40), (4, 40), (5, 50), (6, 60)], 1 << 20);
        let source_rows = [(6, 60), (1, 10), (2, 21), (4, 40), (5, 50), (5, 50), (5, 50), (7, 70)];
        let matches = source_rows.map(|(key, row_hash)| index.match_source_row(key, row_hash));
        assert_eq!(matches, [Equal, Equal, Different, Different, Equal, DuplicateKey, Different, Different]);
        let unmatched_keys: Vec<_> = index.list_unmatched_keys().map(|key| key.cell(0)).collect();
        assert_eq!(unmatched_keys, [&[2], &[3], &[4], &[5]].map(|key| Cell::Value(key)));
    }

    #[test]
    fn a_full_index_refuses_rows() {
        let (_, results) = build_index(&[(1, 10), (2, 20), (3, 30)], 2 * BYTES_PER_ENTRY);
        assert_eq!(results, [true, true, false]);
    }
}

//! Compacts a table's changes by key. Keys and rows share one arena, so a change needs no allocation of its own.
//!
//! Invariant: an unchanged cell is filled from the key's previous change if that has the value. Otherwise the value is
//! in the warehouse, under the row's origin: the key that it had before the first of these changes.

use hashbrown::HashTable;
use nightload_core::model::{Cell, Change, DateTimeValue, Row, RowCounts, RowWriter, describe_key};
use nightload_core::{Error, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::entry::{Entry, Span, visit_net_changes};
use super::multiset::Multiset;
use super::net_change::NetChange;
use super::options::CompactionOptions;

/// The memory that an entry needs in the hash table and for sorting.
const ENTRY_OVERHEAD_BYTES: usize = 48;

pub struct ChangeCompactor {
    options: CompactionOptions,
    arena: Vec<u8>,
    entries: Vec<Entry>,
    /// The index of each key's newest entry.
    newest_entries: HashTable<u32>,
    /// Replaces the entries in a table with no key.
    multiset: Multiset,
    changes_read: u64,
    max_version_count: u16,
    /// The encoded keys of the current change.
    new_key: Vec<u8>,
    old_key: Vec<u8>,
    buffers: RowBuffers,
}

/// Reused for the rows of each change.
#[derive(Default)]
struct RowBuffers {
    old: Vec<u8>,
    new: Vec<u8>,
    merged: Vec<u8>,
}

/// An insert or update, with projected rows.
#[derive(Clone, Copy)]
struct RowWrite<'a> {
    old: Option<Row<'a>>,
    new: Row<'a>,
    is_insert: bool,
    time: DateTimeValue,
}

impl ChangeCompactor {
    pub fn new(options: CompactionOptions) -> Self {
        Self {
            options,
            arena: Vec::new(),
            entries: Vec::new(),
            newest_entries: HashTable::new(),
            multiset: Multiset::default(),
            changes_read: 0,
            max_version_count: 0,
            new_key: Vec::new(),
            old_key: Vec::new(),
            buffers: RowBuffers::default(),
        }
    }

    pub fn options(&self) -> &CompactionOptions {
        &self.options
    }

    pub fn is_empty(&self) -> bool {
        self.changes_read == 0
    }

    /// The most transactions that are kept apart for one key, or 0 if no key has several.
    pub fn get_max_version_count(&self) -> u16 {
        self.max_version_count
    }

    /// In bytes, including what `drain` will need.
    pub fn get_memory_usage(&self) -> usize {
        let entry_bytes = self.entries.len() * (size_of::<Entry>() + ENTRY_OVERHEAD_BYTES);
        self.arena.len() + entry_bytes + self.multiset.get_memory_usage()
    }

    /// Adds a change that was committed at `time`. A truncate is only counted: the caller must drain before it.
    #[inline]
    pub fn add_change(&mut self, change: Change<'_>, time: DateTimeValue) -> Result<()> {
        self.changes_read += 1;
        if self.options.is_keyless {
            return self.multiset.add_change(&self.options, change, time);
        }
        let mut buffers = std::mem::take(&mut self.buffers);
        let result = match change {
            Change::Insert(new) => {
                let new = self.options.project_row(new, &mut buffers.new);
                self.add_write(RowWrite { old: None, new, is_insert: true, time }, &mut buffers.merged)
            }
            Change::Update { old, new } => {
                let old = old.map(|old| self.options.project_row(old, &mut buffers.old));
                let new = self.options.project_row(new, &mut buffers.new);
                self.add_write(RowWrite { old, new, is_insert: false, time }, &mut buffers.merged)
            }
            Change::Delete(old) => {
                let old = self.options.project_row(old, &mut buffers.old);
                self.options.encode_key(old, &mut self.old_key).map(|()| self.add_delete(old, time))
            }
            Change::Truncate => Ok(()),
        };
        self.buffers = buffers;
        result
    }

    /// Visits the net changes in key order, which is fastest for the warehouse's indexes, and empties the compactor.
    /// A key that was inserted and deleted again counts as deleted only if `flags_deletes`.
    pub fn drain(&mut self, flags_deletes: bool, visit: impl FnMut(NetChange<'_>) -> Result<()>) -> Result<RowCounts> {
        let changes_read = std::mem::take(&mut self.changes_read);
        self.max_version_count = 0;
        let counts = if self.options.is_keyless {
            self.multiset.drain(visit)?
        } else {
            let arena = std::mem::take(&mut self.arena);
            let entries = std::mem::take(&mut self.entries);
            self.newest_entries = HashTable::new();
            visit_net_changes(&entries, &arena, &self.options, flags_deletes, visit)?
        };
        Ok(RowCounts { changes_read, ..counts })
    }

    /// An update of the key becomes a delete of the old key and an insert of the new one.
    #[inline]
    fn add_write(&mut self, write: RowWrite<'_>, merge_buffer: &mut Vec<u8>) -> Result<()> {
        let RowWrite { old, new, is_insert, time } = write;
        self.options.guards.iter().try_for_each(|guard| guard.check_row(new))?;
        self.options.encode_key(new, &mut self.new_key)?;
        if let Some(old) = old {
            self.options.encode_key(old, &mut self.old_key)?;
        }
        let moved_from = old.filter(|_| self.old_key != self.new_key);

        let mut row = new;
        let mut origin = Span::default();
        let mut has_unchanged_cells = new.has_unchanged();
        if has_unchanged_cells {
            let previous_key = if moved_from.is_some() { &self.old_key } else { &self.new_key };
            if let (_, Some(index)) = self.find_newest_entry(previous_key) {
                let previous = self.entries[index];
                row = self.fill_unchanged_cells(new, previous.row, merge_buffer);
                origin = previous.origin;
                has_unchanged_cells = row.has_unchanged();
            }
        }
        if let Some(old) = moved_from {
            if has_unchanged_cells && origin.is_empty() {
                origin = self.store_key_cells(old);
            }
            self.add_delete(old, time);
        }

        let is_new_key = is_insert || moved_from.is_some();
        let (key_hash, newest) = self.find_newest_entry(&self.new_key);
        if is_new_key && self.options.has_weak_key && newest.is_some_and(|index| self.entries[index].is_live) {
            return Err(self.build_duplicate_key_error(new));
        }
        let stored_row = self.store_row(row, newest);
        let index = match newest {
            Some(index) => self.select_version(index, time),
            None => {
                let key = Span::append(&mut self.arena, &self.new_key);
                self.insert_key(key, key_hash, !is_new_key)
            }
        };
        let entry = &mut self.entries[index];
        entry.row = stored_row;
        entry.origin = origin;
        entry.commit_micros = time.micros;
        entry.is_live = true;
        entry.is_key_only = false;
        entry.has_unchanged_cells = has_unchanged_cells;
        Ok(())
    }

    /// `self.old_key` must be the key of `old`.
    fn add_delete(&mut self, old: Row<'_>, time: DateTimeValue) {
        let index = match self.find_newest_entry(&self.old_key) {
            (_, Some(index)) if self.options.ignores_deletes || !self.entries[index].is_live => {
                self.entries[index].is_live = false;
                return;
            }
            (_, Some(index)) => self.select_version(index, time),
            (key_hash, None) => {
                let key = Span::append(&mut self.arena, &self.old_key);
                let index = self.insert_key(key, key_hash, true);
                self.entries[index].row = self.store_key_cells(old);
                index
            }
        };
        self.entries[index].is_live = false;
        self.entries[index].commit_micros = time.micros;
    }

    /// Returns the hash of `key`, and the index of its newest entry.
    #[inline]
    fn find_newest_entry(&self, key: &[u8]) -> (u64, Option<usize>) {
        let key_hash = xxh3_64(key);
        let has_key = |index: &u32| &self.arena[self.entries[*index as usize].key.range()] == key;
        (key_hash, self.newest_entries.find(key_hash, has_key).map(|index| *index as usize))
    }

    /// Adds the first entry of `key`, with no row yet, and returns its index.
    fn insert_key(&mut self, key: Span, key_hash: u64, existed: bool) -> usize {
        let index = self.entries.len();
        self.entries.push(Entry {
            key,
            row: Span::default(),
            origin: Span::default(),
            key_hash,
            commit_micros: 0,
            version_count: 1,
            existed,
            is_first: true,
            is_last: true,
            is_live: false,
            is_key_only: true,
            has_unchanged_cells: true,
        });
        self.newest_entries.insert_unique(key_hash, index as u32, |index| self.entries[*index as usize].key_hash);
        index
    }

    /// The index of the entry for a change at `time`: the key's newest, or a copy of it for a new transaction.
    fn select_version(&mut self, newest_index: usize, time: DateTimeValue) -> usize {
        let newest = self.entries[newest_index];
        let is_ignored_delete = newest.is_key_only && self.options.ignores_deletes;
        if !self.options.keeps_versions || newest.commit_micros == time.micros || is_ignored_delete {
            return newest_index;
        }
        let copy_index = self.entries.len();
        self.entries[newest_index].is_last = false;
        let version_count = newest.version_count.saturating_add(1);
        self.max_version_count = self.max_version_count.max(version_count);
        self.entries.push(Entry { is_first: false, version_count, ..newest });
        if let Some(index) = self.newest_entries.find_mut(newest.key_hash, |index| *index as usize == newest_index) {
            *index = copy_index as u32;
        }
        copy_index
    }

    /// Overwrites the row of the key's newest entry if no version needs it and `row` fits, and otherwise appends.
    #[inline]
    fn store_row(&mut self, row: Row<'_>, newest_index: Option<usize>) -> Span {
        let bytes = row.bytes();
        match newest_index.map(|index| self.entries[index].row) {
            Some(previous) if !self.options.keeps_versions && previous.length as usize >= bytes.len() => {
                let span = Span { start: previous.start, length: bytes.len() as u32 };
                self.arena[span.range()].copy_from_slice(bytes);
                span
            }
            _ => Span::append(&mut self.arena, bytes),
        }
    }

    /// Stores `row` with every cell outside the key marked as unchanged.
    fn store_key_cells(&mut self, row: Row<'_>) -> Span {
        let start = self.arena.len() as u32;
        let column_count = self.options.columns.len();
        let mut writer = RowWriter::append(&mut self.arena, column_count);
        for (index, cell) in row.cells().enumerate().take(column_count) {
            let is_key = self.options.key.contains(&index) || self.options.natural_key.contains(&index);
            writer.write_cell(if is_key { cell } else { Cell::Unchanged });
        }
        Span { start, length: self.arena.len() as u32 - start }
    }

    fn fill_unchanged_cells<'b>(&self, new: Row<'_>, previous_row: Span, buffer: &'b mut Vec<u8>) -> Row<'b> {
        let previous = Row::new(&self.arena[previous_row.range()]);
        let mut writer = RowWriter::reuse(buffer, self.options.columns.len());
        for (cell, previous_cell) in new.cells().zip(previous.cells()) {
            writer.write_cell(if cell == Cell::Unchanged { previous_cell } else { cell });
        }
        writer.finish()
    }

    #[cold]
    fn build_duplicate_key_error(&self, row: Row<'_>) -> Error {
        let table = &self.options.source;
        let key = describe_key(row, &self.options.columns, &self.options.natural_key);
        let cause = format!("{table}: two rows had the key {key} at once, so the log cannot be followed by key");
        Error::gap([table.clone()], cause)
    }
}

//! The compactor's entries, and their conversion to net changes.
//!
//! Invariant: the entries of one key are stored in commit order. The first has `is_first` and the last `is_last`.

use std::ops::Range;

use nightload_core::Result;
use nightload_core::model::{Cell, DateTimeValue, Row, RowCounts};

use super::net_change::{NetChange, Operation, Rank};
use super::options::CompactionOptions;

/// A range of the compactor's arena, in half the size of a `Range<usize>`.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub start: u32,
    pub length: u32,
}

impl Span {
    #[inline]
    pub fn append(arena: &mut Vec<u8>, bytes: &[u8]) -> Self {
        let span = Self { start: arena.len() as u32, length: bytes.len() as u32 };
        arena.extend_from_slice(bytes);
        span
    }

    #[inline]
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.length as usize
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.length == 0
    }
}

/// The state of one key, after all of its changes or after those of one source transaction.
#[derive(Clone, Copy)]
pub struct Entry {
    pub key: Span,
    pub row: Span,
    /// A row with the origin's key cells; empty if the origin is the entry's own key.
    pub origin: Span,
    pub key_hash: u64,
    pub commit_micros: i64,
    /// The number of the key's entries up to this one. It saturates.
    pub version_count: u16,
    /// The key's first change was not an insert.
    pub existed: bool,
    pub is_first: bool,
    pub is_last: bool,
    /// The last change was not a delete.
    pub is_live: bool,
    /// The key has only been deleted, so `row` has no other values.
    pub is_key_only: bool,
    pub has_unchanged_cells: bool,
}

impl Entry {
    #[inline]
    fn get_row(self, arena: &[u8]) -> Row<'_> {
        Row::new(&arena[self.row.range()])
    }

    /// Whether `later` has the same tracked values, and so opens no version.
    fn is_same_version(self, later: Self, arena: &[u8], tracked: &[bool]) -> bool {
        if !self.is_live || !later.is_live {
            return false;
        }
        let cell_pairs = self.get_row(arena).cells().zip(later.get_row(arena).cells());
        let mut tracked_pairs = cell_pairs.zip(tracked).filter(|(_, is_tracked)| **is_tracked);
        tracked_pairs.all(|((earlier, later), _)| earlier == later && later != Cell::Unchanged)
    }

    #[inline]
    fn to_net_change(self, arena: &[u8]) -> NetChange<'_> {
        let is_new = self.is_first && !self.existed;
        let op = match (self.is_live, is_new) {
            (true, true) => Operation::Insert,
            (true, false) => Operation::Update,
            _ if self.is_key_only => Operation::KeyOnlyDelete,
            (false, true) => Operation::InsertThenDelete,
            (false, false) => Operation::Delete,
        };
        let rank = match (self.is_first, self.is_last) {
            (_, false) => Rank::Earlier,
            (false, true) => Rank::Last,
            (true, true) => Rank::Sole,
        };
        let row = self.get_row(arena);
        let origin = if self.origin.is_empty() { row } else { Row::new(&arena[self.origin.range()]) };
        let time = DateTimeValue::from_micros(self.commit_micros);
        NetChange { operation: op, time, row, origin: self.has_unchanged_cells.then_some(origin), rank }
    }
}

/// Visits the net changes of `entries` by key and then in commit order, and counts each key once.
/// A key that was inserted and deleted again counts as deleted only if `flags_deletes`.
pub fn visit_net_changes(
    entries: &[Entry],
    arena: &[u8],
    options: &CompactionOptions,
    flags_deletes: bool,
    mut visit: impl FnMut(NetChange<'_>) -> Result<()>,
) -> Result<RowCounts> {
    let order = sort_by_key(entries, arena);
    let newest_micros = entries.iter().map(|entry| entry.commit_micros).max();
    let mut sorted = order.iter().map(|(_, index)| &entries[*index as usize]).peekable();
    let mut counts = RowCounts::default();
    while let Some(mut entry) = sorted.next().copied() {
        // A commit that opens no version overwrites the previous one. The newest commit may be incomplete, and may
        // still open a version in the next batch.
        while !entry.is_last
            && let Some(later) = sorted.next_if(|later| {
                Some(later.commit_micros) != newest_micros
                    && entry.is_same_version(**later, arena, &options.tracked_columns)
            })
        {
            entry = Entry { commit_micros: entry.commit_micros, is_first: entry.is_first, ..*later };
        }
        entry.is_live |= options.ignores_deletes;
        if entry.is_live && entry.is_key_only {
            continue;
        }
        if entry.is_last {
            match (entry.is_live, entry.existed) {
                (true, false) => counts.inserted += 1,
                (true, true) => counts.updated += 1,
                (false, existed) => counts.deleted += u64::from(existed || flags_deletes),
            }
        }
        visit(entry.to_net_change(arena))?;
    }
    Ok(counts)
}

/// Returns the index of each entry, after its key's first 16 bytes, which decide most comparisons without the arena.
fn sort_by_key(entries: &[Entry], arena: &[u8]) -> Vec<(u128, u32)> {
    let get_key = |index: u32| &arena[entries[index as usize].key.range()];
    let get_prefix = |index: u32| {
        let key = get_key(index);
        let length = key.len().min(16);
        let mut prefix = [0; 16];
        prefix[..length].copy_from_slice(&key[..length]);
        u128::from_be_bytes(prefix)
    };
    let mut order: Vec<_> = (0..entries.len() as u32).map(|index| (get_prefix(index), index)).collect();
    order.sort_unstable_by(|(left_prefix, left), (right_prefix, right)| {
        left_prefix.cmp(right_prefix).then_with(|| get_key(*left).cmp(get_key(*right))).then(left.cmp(right))
    });
    order
}

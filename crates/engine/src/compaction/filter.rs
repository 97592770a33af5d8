//! Keeps the row versions that the warehouse cannot store out of a table's changes.
//!
//! Invariant: a withheld version is either in `rejects`, because a later commit replaced it, or still in `withheld`.
//! The changes that pass describe the same table without those versions.

use std::collections::BTreeMap;

use nightload_core::Result;
use nightload_core::model::{Cell, Change, DateTimeValue, Row, RowWriter, describe_key};

use super::{CellBuffers, ColumnRule, CompactionOptions, OwnedRow, Reject, UnstorableRow, find_bad_cell};

pub struct ChangeFilter {
    shape: CompactionOptions,
    /// One for each of `shape.columns`.
    rules: Vec<ColumnRule>,
    /// By key. Equal rows of a table with no key share one.
    withheld: BTreeMap<Vec<u8>, Vec<WithheldRow>>,
    /// For each `WithheldRow::origin`, its key and the key in `withheld`.
    origin_keys: BTreeMap<Vec<u8>, Vec<u8>>,
    rejects: Vec<Reject>,
    buffers: FilterBuffers,
}

/// Reused for each change.
#[derive(Default)]
struct FilterBuffers {
    old_row: Vec<u8>,
    new_row: Vec<u8>,
    key: Vec<u8>,
    cells: CellBuffers,
}

struct WithheldRow {
    /// As it was logged, before `CompactionOptions::pick`.
    bytes: Vec<u8>,
    /// No version of the row has passed under this key.
    is_new: bool,
    /// The logged old row of a key change that is withheld too, because the warehouse has the values of the unchanged
    /// cells only under the old key.
    origin: Option<Vec<u8>>,
    reject: Reject,
}

impl ChangeFilter {
    /// `earlier_rows` were withheld before the first change.
    pub fn new(shape: CompactionOptions, rules: Vec<ColumnRule>, earlier_rows: Vec<UnstorableRow>) -> Self {
        let mut filter = Self {
            shape,
            rules,
            withheld: BTreeMap::new(),
            origin_keys: BTreeMap::new(),
            rejects: Vec::new(),
            buffers: FilterBuffers::default(),
        };
        for UnstorableRow { row, is_new, origin, reject } in earlier_rows {
            let bytes = filter.expand_to_logged(row.as_row());
            let origin = origin.map(|origin| filter.expand_to_logged(origin.as_row()));
            let key = filter.encode_key(Row::new(&bytes));
            if let Some(origin) = &origin {
                filter.origin_keys.insert(filter.encode_key(Row::new(origin)), key.clone());
            }
            let rows = filter.withheld.entry(key).or_default();
            // A copy may have read a row twice.
            if !filter.shape.is_keyless {
                rows.clear();
            }
            rows.push(WithheldRow { bytes, is_new, origin, reject });
        }
        filter
    }

    /// Returns the versions that were replaced, and those that the source still has.
    pub fn into_rejects(mut self) -> (Vec<Reject>, Vec<UnstorableRow>) {
        let withheld = std::mem::take(&mut self.withheld);
        let build_record = |row: WithheldRow| UnstorableRow {
            row: self.project_source_cells(&row.bytes),
            is_new: row.is_new,
            origin: row.origin.map(|origin| self.project_source_cells(&origin)),
            reject: row.reject,
        };
        let mut current: Vec<_> = withheld.into_values().flatten().map(build_record).collect();
        current.sort_by_key(|row| row.reject.committed_at);
        (self.rejects, current)
    }

    /// The cells that the target reads, which do not depend on what other targets have captured.
    fn project_source_cells(&self, logged_bytes: &[u8]) -> OwnedRow {
        let logged = Row::new(logged_bytes);
        match &self.shape.projection {
            Some(indexes) => OwnedRow::from_cells(indexes.iter().map(|index| logged.cell(*index))),
            None => OwnedRow::from_cells(logged.cells()),
        }
    }

    /// The inverse of `project_source_cells`, with NULL for the cells that the target does not read.
    fn expand_to_logged(&self, row: Row<'_>) -> Vec<u8> {
        let Some(indexes) = &self.shape.projection else { return row.bytes().to_vec() };
        let mut cells = vec![Cell::Null; indexes.iter().max().map_or(0, |index| index + 1)];
        for (index, cell) in indexes.iter().zip(row.cells()) {
            cells[*index] = cell;
        }
        OwnedRow::from_cells(cells).as_row().bytes().to_vec()
    }

    /// The rows that are withheld so far, in the form in which they were logged.
    pub fn list_withheld_rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.withheld.values().flatten().map(|row| Row::new(&row.bytes))
    }

    pub fn set_rules(&mut self, rules: Vec<ColumnRule>) {
        self.rules = rules;
    }

    /// Calls `emit` with what remains of `change`, which was committed at `time`.
    pub fn filter_change(
        &mut self,
        change: Change<'_>,
        time: DateTimeValue,
        emit: &mut dyn FnMut(Change<'_>) -> Result<()>,
    ) -> Result<()> {
        if self.is_unaffected(change) {
            return emit(change);
        }
        match change {
            Change::Truncate => {
                self.origin_keys.clear();
                for row in std::mem::take(&mut self.withheld).into_values().flatten() {
                    self.record_reject(row.reject, time);
                }
                emit(change)
            }
            Change::Delete(old) => {
                if let Some(previous) = self.take_withheld(old) {
                    self.record_reject(previous.reject, time);
                    if let Some(origin) = previous.origin {
                        return emit(Change::Delete(Row::new(&origin)));
                    }
                }
                if self.has_bad_key(old) { Ok(()) } else { emit(change) }
            }
            Change::Insert(new) => {
                // SQLite logs a REPLACE as an insert. Only a unique key shows which row it replaces.
                let can_replace = !self.shape.has_weak_key && !self.shape.is_keyless;
                let previous = if can_replace { self.take_withheld(new) } else { None };
                self.filter_write(None, new, previous, true, time, emit)
            }
            Change::Update { old, new } => {
                let previous = self.take_withheld(old.unwrap_or(new));
                let is_new = match &previous {
                    Some(previous) => previous.is_new,
                    None => self.has_bad_key(old.unwrap_or(new)),
                };
                self.filter_write(old, new, previous, is_new, time, emit)
            }
        }
    }

    /// Whether `change` writes a good row, and keeps a key that nothing is withheld for. Nearly every change does.
    fn is_unaffected(&mut self, change: Change<'_>) -> bool {
        let (old, new) = match change {
            Change::Insert(new) => (None, new),
            Change::Update { old, new } => (old, new),
            Change::Delete(_) | Change::Truncate => return false,
        };
        let Self { shape, buffers, .. } = self;
        let row = shape.project_row(new, &mut buffers.new_row);
        if let Some(old) = old {
            let old_row = shape.project_row(old, &mut buffers.old_row);
            if shape.key.iter().any(|index| old_row.cell(*index) != row.cell(*index)) {
                return false;
            }
        }
        shape.encode_key(row, &mut buffers.key).is_ok()
            && !self.withheld.contains_key(&buffers.key)
            && !self.origin_keys.contains_key(&buffers.key)
            && find_bad_cell(&self.rules, row, &mut buffers.cells).is_none()
    }

    fn filter_write(
        &mut self,
        old: Option<Row<'_>>,
        new: Row<'_>,
        mut previous: Option<WithheldRow>,
        is_new: bool,
        time: DateTimeValue,
        emit: &mut dyn FnMut(Change<'_>) -> Result<()>,
    ) -> Result<()> {
        // Such a key is no bad value: it loads once it is normalized.
        let picked = self.pick_row(new);
        self.shape.guards.iter().try_for_each(|guard| guard.check_row(Row::new(&picked)))?;
        self.vacate_key(new, emit)?;
        let origin = previous.as_mut().and_then(|previous| previous.origin.take());
        let old = origin.as_deref().map(Row::new).or(old);
        let is_new = is_new && origin.is_none();
        let mut merged = Vec::new();
        let new = match &previous {
            Some(previous) => fill_unchanged(new, Row::new(&previous.bytes), &mut merged),
            None => new,
        };
        let Some(mut reject) = self.find_reject(new, time) else {
            if let Some(previous) = previous {
                self.record_reject(previous.reject, time);
            }
            return emit(if is_new { Change::Insert(new) } else { Change::Update { old, new } });
        };
        if let Some(previous) = previous {
            // A write to columns that are not loaded makes no further version.
            if self.pick_row(Row::new(&previous.bytes)) == self.pick_row(new) {
                reject = previous.reject;
            } else {
                self.record_reject(previous.reject, time);
            }
        }
        let key = self.encode_key(new);
        let moved_from = old.filter(|old| self.encode_key(*old) != key);
        let is_new_key = is_new || moved_from.is_some();
        let mut row = WithheldRow { bytes: new.bytes().to_vec(), is_new: is_new_key, origin: None, reject };
        match moved_from.filter(|_| !is_new) {
            Some(old) if Row::new(&self.pick_row(new)).has_unchanged() => {
                self.origin_keys.insert(self.encode_key(old), key.clone());
                row.origin = Some(old.bytes().to_vec());
            }
            Some(old) => emit(Change::Delete(old))?,
            None => {}
        }
        self.withheld.entry(key).or_default().push(row);
        Ok(())
    }

    /// If `new` takes the origin key of a withheld row, moves that row's last good values to its current key.
    fn vacate_key(&mut self, new: Row<'_>, emit: &mut dyn FnMut(Change<'_>) -> Result<()>) -> Result<()> {
        if self.origin_keys.is_empty() {
            return Ok(());
        }
        let Some(key) = self.origin_keys.remove(&self.encode_key(new)) else { return Ok(()) };
        let Some(mut rows) = self.withheld.remove(&key) else { return Ok(()) };
        for row in &mut rows {
            let Some(origin) = row.origin.take() else { continue };
            let old = Row::new(&origin);
            row.is_new = self.has_bad_key(Row::new(&row.bytes));
            if row.is_new {
                emit(Change::Delete(old))?;
            } else {
                let mut buffer = Vec::new();
                emit(Change::Update { old: Some(old), new: self.keep_key_cells(Row::new(&row.bytes), &mut buffer) })?;
            }
        }
        self.withheld.insert(key, rows);
        Ok(())
    }

    /// `logged` with every cell outside the key marked as unchanged.
    fn keep_key_cells<'a>(&self, logged: Row<'_>, buffer: &'a mut Vec<u8>) -> Row<'a> {
        let get_logged_index = |index: &usize| self.shape.projection.as_ref().map_or(*index, |picks| picks[*index]);
        let key_indexes: Vec<_> = self.shape.natural_key.iter().map(get_logged_index).collect();
        let mut writer = RowWriter::reuse(buffer, logged.cells().count());
        for (index, cell) in logged.cells().enumerate() {
            writer.write_cell(if key_indexes.contains(&index) { cell } else { Cell::Unchanged });
        }
        writer.finish()
    }

    /// A value that its own transaction replaced was never a version.
    fn record_reject(&mut self, reject: Reject, replaced_at: DateTimeValue) {
        if reject.committed_at != replaced_at {
            self.rejects.push(reject);
        }
    }

    fn take_withheld(&mut self, old: Row<'_>) -> Option<WithheldRow> {
        if self.withheld.is_empty() {
            return None;
        }
        let key = self.encode_key(old);
        let rows = self.withheld.get_mut(&key)?;
        let index = rows.iter().position(|row| row.bytes == old.bytes()).unwrap_or(0);
        let row = rows.remove(index);
        if rows.is_empty() {
            self.withheld.remove(&key);
        }
        if let Some(origin) = &row.origin {
            self.origin_keys.remove(&self.encode_key(Row::new(origin)));
        }
        Some(row)
    }

    fn find_reject(&self, logged: Row<'_>, time: DateTimeValue) -> Option<Reject> {
        let picked = self.pick_row(logged);
        let row = Row::new(&picked);
        let bad_cell = find_bad_cell(&self.rules, row, &mut CellBuffers::default());
        let (rule, error) = bad_cell.or_else(|| self.find_key_error(row))?;
        let key = describe_key(row, &self.shape.columns, &self.shape.natural_key);
        Some(Reject { key, column: rule.name.clone(), error, committed_at: time })
    }

    /// The key column by which the netter cannot identify the picked `row`.
    fn find_key_error(&self, row: Row<'_>) -> Option<(&ColumnRule, String)> {
        let error = self.shape.encode_key(row, &mut Vec::new()).err()?;
        let rule = self.rules.get(*self.shape.key.first()?)?;
        Some((rule, format!("column `{}`: {}", rule.name, error.cause)))
    }

    fn has_bad_key(&self, logged: Row<'_>) -> bool {
        let picked = self.pick_row(logged);
        let row = Row::new(&picked);
        // In a table with no key, the whole row is its identity.
        let is_key = |index: &usize| self.shape.is_keyless || self.shape.natural_key.contains(index);
        let mut key_rules = self.rules.iter().enumerate().filter(|(index, _)| is_key(index));
        key_rules.any(|(index, rule)| rule.find_error(row.cell(index), &mut CellBuffers::default()).is_some())
            || self.find_key_error(row).is_some()
    }

    fn encode_key(&self, logged: Row<'_>) -> Vec<u8> {
        let picked = self.pick_row(logged);
        let row = Row::new(&picked);
        let mut key = Vec::new();
        if self.shape.encode_key(row, &mut key).is_err() {
            // A key without a canonical form is identified by its cells.
            let mut cells = RowWriter::reuse(&mut key, self.shape.key.len());
            self.shape.key.iter().for_each(|index| cells.write_cell(row.cell(*index)));
        }
        key
    }

    fn pick_row(&self, logged: Row<'_>) -> Vec<u8> {
        self.shape.project_row(logged, &mut Vec::new()).bytes().to_vec()
    }
}

/// `new` with its unchanged cells taken from `previous`, a version that the warehouse never had.
fn fill_unchanged<'a>(new: Row<'_>, previous: Row<'_>, buffer: &'a mut Vec<u8>) -> Row<'a> {
    let mut merged = RowWriter::reuse(buffer, new.cells().count());
    for (cell, previous_cell) in new.cells().zip(previous.cells().chain(std::iter::repeat(Cell::Unchanged))) {
        merged.write_cell(if cell == Cell::Unchanged { previous_cell } else { cell });
    }
    merged.finish()
}

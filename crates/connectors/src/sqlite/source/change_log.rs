//! Implements `ChangeLog` over the change table.
//!
//! Invariant: ids in the change table are consecutive, so a missing one is a gap.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use nightload_core::connector::{
    CaptureHealth, CaptureStatus, CapturedTable, ChangeLog, ChangeSink, LoadedTable, Source,
};
use nightload_core::model::{Cell, Change, DateTimeValue, Position, Row, RowWriter, Watermark};
use nightload_core::{Error, ErrorKind, Result};

use super::capture_objects::CaptureObjects;
use super::change_table::{DELETE, DUPLICATE, INSERT};
use super::duplicates::DuplicateKeys;
use super::position::{SqlitePosition, read_last_position};
use super::state::SqliteSource;
use super::{retention, unlogged};
use crate::sqlite::client::convert_error;
use crate::sqlite::values::write_cell;

/// The least time between two deletions of loaded changes by one loader.
const MIN_DELETE_INTERVAL: Duration = Duration::from_secs(30);

const ROW_COUNT_WARNING: i64 = 5_000_000;

// Column indexes of the change table.
const ID_COLUMN: usize = 0;
const LAYOUT_COLUMN: usize = 1;
const OPERATION_COLUMN: usize = 2;
const TIME_COLUMN: usize = 3;
const FIRST_VALUE_COLUMN: usize = 4;

impl ChangeLog for SqliteSource {
    fn inspect_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<Vec<CaptureStatus>> {
        let installed = CaptureObjects::read(&self.sqlite, &self.names)?;
        captured_tables
            .iter()
            .map(|captured_table| installed.inspect_capture(&self.sqlite, &self.names, captured_table))
            .collect()
    }

    fn get_start_position(&mut self, _captured_tables: &[CapturedTable]) -> Result<Position> {
        read_last_position(&self.sqlite, &self.names)?.to_position()
    }

    fn get_end_position(&mut self, _captured_tables: &[CapturedTable], _complete: bool) -> Result<Watermark> {
        Ok(Watermark {
            time: self.get_current_time()?,
            position: read_last_position(&self.sqlite, &self.names)?.to_position()?,
        })
    }

    fn pin_position(&mut self) -> Result<()> {
        match retention::lock_changes(&self.sqlite, &self.names) {
            Ok(lock) => self.changes_lock = Some(lock),
            Err(error) => log::warn!("cannot lock the change table, so a concurrent run may delete from it: {error}"),
        }
        Ok(())
    }

    fn check_health(&mut self, _captured_tables: &[CapturedTable], from: &Position) -> Result<CaptureHealth> {
        let from: SqlitePosition = from.state()?;
        self.require_position(from)?;
        let oldest: i64 = self
            .sqlite
            .db
            .query_row(&format!("SELECT min(id) FROM {}", self.names.changes), (), |row| row.get(0))
            .map_err(convert_error)?;
        let loaded_count = from.id - oldest;
        let pending_count = read_last_position(&self.sqlite, &self.names)?.id - from.id;
        let mut warnings = Vec::new();
        for (row_count, advice) in [
            (loaded_count, "loaded changes; run `nightload cleanup`"),
            (pending_count, "changes that are not loaded; run now"),
        ] {
            if row_count > ROW_COUNT_WARNING {
                warnings.push(format!("the source's change table holds {row_count} {advice}"));
            }
        }
        Ok(CaptureHealth { warnings, ..CaptureHealth::default() })
    }

    fn read_changes(
        &mut self,
        captured_tables: &[CapturedTable],
        from: &Position,
        to: &Position,
        sink: &mut dyn ChangeSink,
    ) -> Result<Position> {
        let mut reached: SqlitePosition = from.state()?;
        let end: SqlitePosition = to.state()?;
        let _snapshot = self.sqlite.db.unchecked_transaction().map_err(convert_error)?;
        self.require_position(reached)?;
        let mappings = self.map_layouts(captured_tables)?;
        if mappings.is_empty() {
            return if end.id > reached.id { end } else { reached }.to_position();
        }
        let sql = format!("SELECT * FROM {} WHERE id > ?1 AND id <= ?2 ORDER BY id", self.names.changes);
        let mut statement = self.sqlite.db.prepare(&sql).map_err(convert_error)?;
        let mut rows = statement.query((reached.id, end.id)).map_err(convert_error)?;
        let mut buffer = Vec::new();
        let mut duplicate_keys = DuplicateKeys::default();
        // Once the sink has refused a change, the rest is read only to see whether the duplicate keys are resolved.
        let mut is_delivering = true;
        while (is_delivering || !duplicate_keys.is_empty())
            && let Some(logged) = rows.next().map_err(convert_error)?
        {
            let read_integer = |index: usize| logged.get::<_, i64>(index).map_err(convert_error);
            let position = SqlitePosition { id: read_integer(ID_COLUMN)?, time: read_integer(TIME_COLUMN)? };
            if is_delivering && position.id != reached.id + 1 {
                let cause = format!("changes after number {} were removed from the change table", reached.id);
                return Err(Error::gap([], cause));
            }
            if let Some(mapping) = mappings.get(&read_integer(LAYOUT_COLUMN)?) {
                let time = DateTimeValue::from_unix_micros(position.time.saturating_mul(1000));
                is_delivering = is_delivering && sink.accepts_transaction(time);
                if !is_delivering && duplicate_keys.is_empty() {
                    break;
                }
                let table = &captured_tables[mapping.table_index];
                let row = mapping.decode_row(logged, table, &mut buffer)?;
                match read_integer(OPERATION_COLUMN)? {
                    DUPLICATE if is_delivering => duplicate_keys.insert(mapping.table_index, table, row)?,
                    DUPLICATE => {}
                    operation => {
                        duplicate_keys.remove(mapping.table_index, table, row)?;
                        if is_delivering {
                            sink.begin_transaction(time)?;
                            sink.write_change(mapping.table_index, build_change(operation, row))?;
                        }
                    }
                }
            }
            if is_delivering {
                reached = position;
            }
        }
        duplicate_keys.require_empty(captured_tables)?;
        reached.to_position()
    }

    fn acknowledge_position(&mut self, position: &Position) -> Result<()> {
        if self.acknowledged_at.is_some_and(|time| time.elapsed() < MIN_DELETE_INTERVAL) {
            return Ok(());
        }
        match retention::try_delete_loaded(&self.sqlite, &self.names, position.state::<SqlitePosition>()?.id) {
            Ok(false) => return Ok(()),
            Ok(true) => {}
            Err(error) if error.kind == ErrorKind::Interrupted => return Err(error),
            Err(error) => log::warn!("loaded changes stay in the source's change table: {}", error.cause),
        }
        self.acknowledged_at = Some(Instant::now());
        Ok(())
    }

    fn find_unlogged_changes(&mut self, captured_tables: &[LoadedTable<'_>], from: &Position) -> Result<Vec<bool>> {
        unlogged::find_missing_rows(&self.sqlite, &self.names, captured_tables, from.state::<SqlitePosition>()?.id)
    }
}

impl SqliteSource {
    /// Returns, by layout id, a mapping for each layout of one of `captured_tables`.
    fn map_layouts(&self, captured_tables: &[CapturedTable]) -> Result<HashMap<i64, LayoutMapping>> {
        let objects = CaptureObjects::read(&self.sqlite, &self.names)?;
        let table_indexes: HashMap<_, _> =
            captured_tables.iter().enumerate().map(|(index, captured)| (&captured.table.name.name, index)).collect();
        let mut mappings = HashMap::new();
        for layout in &objects.layouts {
            if let Some(&table_index) = table_indexes.get(&layout.table) {
                let value_indexes = objects.map_columns(layout, &captured_tables[table_index]);
                mappings.insert(layout.id, LayoutMapping { table_index, value_indexes });
            }
        }
        Ok(mappings)
    }
}

#[inline]
fn build_change(operation: i64, row: Row<'_>) -> Change<'_> {
    match operation {
        INSERT => Change::Insert(row),
        DELETE => Change::Delete(row),
        _ => Change::Update { old: None, new: row },
    }
}

/// Maps the values that one layout logs to the columns of a captured table.
struct LayoutMapping {
    table_index: usize,
    /// `None` for a column that the layout lacks.
    value_indexes: Vec<Option<usize>>,
}

impl LayoutMapping {
    #[inline]
    fn decode_row<'a>(
        &self,
        logged: &rusqlite::Row<'_>,
        captured_table: &CapturedTable,
        buffer: &'a mut Vec<u8>,
    ) -> Result<Row<'a>> {
        let mut out = RowWriter::reuse(buffer, self.value_indexes.len());
        for (value_index, column) in self.value_indexes.iter().zip(&captured_table.columns) {
            let Some(value_index) = value_index else {
                out.write_cell(Cell::Null);
                continue;
            };
            let stored = logged.get_ref(FIRST_VALUE_COLUMN + value_index).map_err(convert_error)?;
            write_cell(stored, column, &mut out)
                .map_err(|error| Error::from(error).add_context(&captured_table.table.name))?;
        }
        Ok(out.finish())
    }
}

//! Wraps a source, so that its catalog and its rows are masked. The connector gets the clear columns back.
//!
//! Invariant: each method of the wrapped traits is forwarded explicitly, so that a new one cannot skip the masks.

#![deny(clippy::missing_trait_methods)]

use std::sync::Arc;
use std::time::Duration;

use jiff::tz::TimeZone;
use nightload_core::Result;
use nightload_core::connector::{
    CaptureAdmin, CaptureHealth, CaptureStatus, CapturedTable, ChangeLog, ChangeSink, Connection, ConsistentReader,
    CursorWatermark, FormerColumn, FormerRange, LoadedTable, Snapshot, Source,
};
use nightload_core::model::{CaptureMethod, Column, DateTimeValue, Diagnostic, Position, Table, Watermark};

use super::masker::{Masker, has_masks, unmask_columns};
use super::rows::{MaskedConnection, MaskedSink, redact_error, redact_key};
use crate::config::Package;

struct MaskedSource {
    /// Owns the wrapped source.
    connection: MaskedConnection<Box<dyn Source>>,
    capture_methods: &'static [CaptureMethod],
    ddl_restrictions: &'static [&'static str],
}

/// `source_name` selects the rules that apply. Returns `source` itself if the package has no masks.
pub fn apply_masks(mut source: Box<dyn Source>, package: &Package, source_name: &str) -> Result<Box<dyn Source>> {
    if package.mask.columns.is_empty() {
        return Ok(source);
    }
    let admin = source.capture_admin();
    let capture_methods = admin.as_ref().map_or(&[][..], |admin| admin.list_capture_methods());
    let ddl_restrictions = admin.as_ref().map_or(&[][..], |admin| admin.list_ddl_restrictions());
    let connection =
        MaskedConnection::new(source, |source| source.connection(), Arc::new(Masker::new(package, source_name)?));
    Ok(Box::new(MaskedSource { connection, capture_methods, ddl_restrictions }))
}

fn unmask_table(table: &Table) -> Table {
    Table { columns: unmask_columns(&table.columns), ..table.clone() }
}

fn unmask_tables(tables: &[&Table]) -> Vec<Table> {
    tables.iter().copied().map(unmask_table).collect()
}

fn unmask_captured_table(captured: &CapturedTable) -> CapturedTable {
    CapturedTable {
        table: unmask_table(&captured.table),
        columns: unmask_columns(&captured.columns),
        ..captured.clone()
    }
}

fn unmask_captured(captured_tables: &[CapturedTable]) -> Vec<CapturedTable> {
    captured_tables.iter().map(unmask_captured_table).collect()
}

impl MaskedSource {
    fn get_source(&mut self) -> &mut dyn Source {
        &mut *self.connection.owner
    }

    fn get_change_log(&mut self) -> Result<&mut dyn ChangeLog> {
        self.get_source().require_change_log()
    }

    fn get_capture_admin(&mut self) -> Result<&mut dyn CaptureAdmin> {
        self.get_source().require_capture_admin()
    }
}

impl Source for MaskedSource {
    fn connection(&mut self) -> &mut dyn Connection {
        &mut self.connection
    }

    fn get_identity(&mut self) -> Result<String> {
        self.get_source().get_identity()
    }

    fn get_current_time(&mut self) -> Result<DateTimeValue> {
        self.get_source().get_current_time()
    }

    fn get_time_zone(&mut self) -> Result<Option<TimeZone>> {
        self.get_source().get_time_zone()
    }

    fn check_prerequisites(&mut self, captured_tables: &[CapturedTable], tables: &[&Table]) -> Result<Vec<Diagnostic>> {
        let tables = unmask_tables(tables);
        self.get_source().check_prerequisites(&unmask_captured(captured_tables), &Vec::from_iter(&tables))
    }

    fn read_table_tokens(&mut self, tables: &[&Table]) -> Result<Vec<Vec<String>>> {
        let mut token_lists = self.get_source().read_table_tokens(&Vec::from_iter(&unmask_tables(tables)))?;
        for (tokens, table) in token_lists.iter_mut().zip(tables) {
            if has_masks(&table.columns) {
                tokens.iter_mut().for_each(|token| self.connection.masker.mask_token(token));
            }
        }
        Ok(token_lists)
    }

    fn set_lock_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.get_source().set_lock_timeout(timeout)
    }

    fn open_snapshot(&mut self, tables: &[&Table], reader_count: usize) -> Result<Snapshot> {
        let mut snapshot = self.get_source().open_snapshot(&Vec::from_iter(&unmask_tables(tables)), reader_count)?;
        for reader in std::mem::take(&mut snapshot.readers) {
            let masker = self.connection.masker.clone();
            snapshot.readers.push(Box::new(MaskedConnection::new(reader, |reader| &mut **reader, masker)));
        }
        Ok(snapshot)
    }

    fn open_consistent_reader(&mut self, tables: &[&Table], start: &Position) -> Result<ConsistentReader> {
        let reader = self.get_source().open_consistent_reader(&Vec::from_iter(&unmask_tables(tables)), start)?;
        let masked = MaskedConnection::new(reader.connection, |reader| &mut **reader, self.connection.masker.clone());
        Ok(ConsistentReader { connection: Box::new(masked), ..reader })
    }

    /// The bounds of chunks are stored in the warehouse, so the connector must not split by a masked column.
    fn split_table(&mut self, table: &Table, key: &[Column]) -> Result<Vec<String>> {
        let list_unmasked =
            |columns: &[Column]| columns.iter().filter(|column| column.mask.is_none()).cloned().collect();
        let table = Table { columns: list_unmasked(&table.columns), ..table.clone() };
        let key: Vec<_> = list_unmasked(key);
        self.get_source().split_table(&table, &key)
    }

    fn get_cursor_watermark(&mut self, cursor: &Column) -> Result<Option<CursorWatermark>> {
        self.get_source().get_cursor_watermark(cursor)
    }

    fn change_log(&mut self) -> Option<&mut dyn ChangeLog> {
        self.get_source().change_log()?;
        Some(self)
    }

    fn capture_admin(&mut self) -> Option<&mut dyn CaptureAdmin> {
        self.get_source().capture_admin()?;
        Some(self)
    }
}

impl ChangeLog for MaskedSource {
    fn inspect_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<Vec<CaptureStatus>> {
        let mut statuses = self.get_change_log()?.inspect_capture(&unmask_captured(captured_tables))?;
        for (status, captured) in statuses.iter_mut().zip(captured_tables) {
            if let CaptureStatus::On(fingerprint) | CaptureStatus::Outdated(fingerprint) = status
                && has_masks(&captured.table.columns)
            {
                for rewrite in &mut fingerprint.rewritten {
                    self.connection.masker.mask_token(&mut rewrite.storage);
                    self.connection.masker.mask_token(&mut rewrite.definition);
                }
            }
        }
        Ok(statuses)
    }

    fn get_start_position(&mut self, captured_tables: &[CapturedTable]) -> Result<Position> {
        self.get_change_log()?.get_start_position(&unmask_captured(captured_tables))
    }

    fn parse_position(&mut self, captured_tables: &[CapturedTable], text: &str) -> Result<Position> {
        self.get_change_log()?.parse_position(&unmask_captured(captured_tables), text)
    }

    fn get_end_position(&mut self, captured_tables: &[CapturedTable], wait_for_commits: bool) -> Result<Watermark> {
        self.get_change_log()?.get_end_position(&unmask_captured(captured_tables), wait_for_commits)
    }

    fn pin_position(&mut self) -> Result<()> {
        self.get_change_log()?.pin_position()
    }

    fn check_health(&mut self, captured_tables: &[CapturedTable], from: &Position) -> Result<CaptureHealth> {
        self.get_change_log()?.check_health(&unmask_captured(captured_tables), from)
    }

    fn read_changes(
        &mut self,
        captured_tables: &[CapturedTable],
        from: &Position,
        to: &Position,
        sink: &mut dyn ChangeSink,
    ) -> Result<Position> {
        let masker = self.connection.masker.clone();
        let mut masked_sink = MaskedSink::new(sink, &masker, captured_tables);
        let result = self.get_change_log()?.read_changes(&unmask_captured(captured_tables), from, to, &mut masked_sink);
        result.map_err(
            |error| if masked_sink.has_failed { error } else { redact_key(redact_error(error), captured_tables) },
        )
    }

    fn prepare_acknowledgement(&mut self, position: &Position) -> Result<()> {
        self.get_change_log()?.prepare_acknowledgement(position)
    }

    fn acknowledge_position(&mut self, position: &Position) -> Result<()> {
        self.get_change_log()?.acknowledge_position(position)
    }

    fn find_unlogged_changes(&mut self, loaded_tables: &[LoadedTable<'_>], from: &Position) -> Result<Vec<bool>> {
        let captured_tables: Vec<_> =
            loaded_tables.iter().map(|table| unmask_captured_table(table.captured_table)).collect();
        let mut clear_tables = Vec::new();
        for (loaded, captured_table) in loaded_tables.iter().zip(&captured_tables) {
            clear_tables.push(LoadedTable { captured_table, ..*loaded });
        }
        self.get_change_log()?.find_unlogged_changes(&clear_tables, from)
    }

    fn find_former_range(
        &mut self,
        captured_tables: &[CapturedTable],
        columns: &[FormerColumn],
        from: &Position,
    ) -> Result<Option<FormerRange>> {
        let mut range = self.get_change_log()?.find_former_range(&unmask_captured(captured_tables), columns, from)?;
        for (table_index, column) in range.iter_mut().flat_map(|range| &mut range.columns) {
            self.connection.masker.mask_column(&captured_tables[*table_index].table.name, column);
        }
        Ok(range)
    }

    fn require_not_restored(&mut self, start: &Position) -> Result<()> {
        self.get_change_log()?.require_not_restored(start)
    }
}

impl CaptureAdmin for MaskedSource {
    fn list_capture_methods(&self) -> &'static [CaptureMethod] {
        self.capture_methods
    }

    fn plan_setup(&mut self, captured_tables: &[CapturedTable]) -> Result<String> {
        self.get_capture_admin()?.plan_setup(&unmask_captured(captured_tables))
    }

    fn set_up_capture(&mut self, captured_tables: &[CapturedTable]) -> Result<()> {
        self.get_capture_admin()?.set_up_capture(&unmask_captured(captured_tables))
    }

    fn list_ddl_restrictions(&self) -> &'static [&'static str] {
        self.ddl_restrictions
    }

    fn tear_down_capture(&mut self) -> Result<Vec<String>> {
        self.get_capture_admin()?.tear_down_capture()
    }

    fn clean_up_changes(&mut self, captured_tables: &[CapturedTable], loaded: &Position) -> Result<Vec<String>> {
        self.get_capture_admin()?.clean_up_changes(&unmask_captured(captured_tables), loaded)
    }
}

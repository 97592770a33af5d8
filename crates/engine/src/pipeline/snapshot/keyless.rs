//! Makes the copy of a table with no key exact, where the source gives no snapshot at a known position.
//!
//! The log cannot be replayed over such a copy, which may or may not contain each change already.
//! Invariant: a row's count is used only if the log does not change that row while it is counted.

use std::collections::HashMap;

use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{CapturedTable, ChangeSink, Source, Transaction, TransactionMode};
use nightload_core::model::{Change, DateTimeValue, Position, Row, RowConverter, Rows, Table};
use nightload_core::sql::Select;
use nightload_core::{Error, Result};

use super::work_table::{CopyContents, SnapshotTable};
use crate::apply::{ChangeApplier, CopyScreen, TableRouting, build_rewritten_error};
use crate::compaction::{CompactionOptions, Multiset};
use crate::pipeline::row_reader::RowReader;
use crate::planner::Plan;
use crate::sqlgen::StatementBuilder;
use crate::state::Session;

const MAX_SCAN_COUNT: usize = 5;

/// Rows in the warehouse's types, each with a number of copies.
type CopyCounts = HashMap<Vec<u8>, i64>;

/// Brings each work table that has no key and needs a replay to its state at `end`.
pub fn settle_keyless_tables(
    session: &mut Session<'_>,
    plan: &Plan,
    tables: &[SnapshotTable],
    end: &Position,
) -> Result<()> {
    for table in tables {
        let builder =
            StatementBuilder::new(session.warehouse_session.store.dialect, &plan.model, table.target_index, 0);
        let target = builder.target;
        if table.contents != CopyContents::NeedsReplay || !target.is_keyless() {
            continue;
        }
        let (Some(input), Some(options), Some(start)) =
            (target.get_input(), plan.model.build_compaction_options(target), &table.header.base)
        else {
            continue;
        };
        let mut counter = RowCounter {
            source: &mut *session.source,
            table: &input.table,
            captured_tables: TableRouting::new(&plan.model, &[table.target_index]).captured_tables,
            options,
            converter: builder.build_row_converter(),
            reader: &table
                .reader
                .clone()
                .with_screen(table.reader.screen.as_ref().map(|_| CopyScreen::new(builder).into())),
        };
        let deltas = counter.read_deltas(start, end)?;
        let mut changed_rows = Rows::default();
        for row in deltas.keys() {
            changed_rows.push(Row::new(row));
        }
        let settled_rows = counter.list_copies_at(end, deltas.into_keys())?;

        let transaction = Transaction::begin(&mut *session.warehouse_session.warehouse, TransactionMode::Write)?;
        let mut applier = ChangeApplier::new(transaction, plan, 0);
        applier.add_statements(builder.replace_copies(table.get_name(), changed_rows, settled_rows));
        applier.commit()?;
    }
    Ok(())
}

/// Counts the copies of rows in one source table.
struct RowCounter<'a> {
    source: &'a mut dyn Source,
    table: &'a Table,
    captured_tables: Vec<CapturedTable>,
    options: CompactionOptions,
    converter: RowConverter,
    reader: &'a RowReader,
}

impl RowCounter<'_> {
    /// Each of `rows`, as many times as the table had it at `position`.
    fn list_copies_at(&mut self, position: &Position, rows: impl Iterator<Item = Vec<u8>>) -> Result<Rows> {
        // For each row whose count is still unknown: its net change from `position` to `scan_start`.
        let mut unsettled: CopyCounts = rows.map(|row| (row, 0)).collect();
        let mut scan_start = position.clone();
        let mut copies = Rows::default();
        for _ in 0..MAX_SCAN_COUNT {
            if unsettled.is_empty() {
                break;
            }
            let counts = self.count_copies(&unsettled)?;
            let scan_end = self.source.require_change_log()?.get_end_position(&self.captured_tables, true)?.position;
            let concurrent_deltas = self.read_deltas(&scan_start, &scan_end)?;
            unsettled.retain(|row, earlier_delta| {
                if let Some(delta) = concurrent_deltas.get(row) {
                    *earlier_delta += delta;
                    return true;
                }
                for _ in 0..counts.get(row).copied().unwrap_or(0) - *earlier_delta {
                    copies.push(Row::new(row));
                }
                false
            });
            scan_start = scan_end;
        }
        if !unsettled.is_empty() {
            let cause = format!("{} has no key, and the same rows changed each time it was read", self.table.name);
            return Err(Error::transient(cause));
        }
        Ok(copies)
    }

    /// Scans the table for the rows in `requested`.
    fn count_copies(&mut self, requested: &CopyCounts) -> Result<CopyCounts> {
        let mut counts = CopyCounts::new();
        let mut snapshot = self.source.open_snapshot(&[self.table], 1)?;
        let all_rows = Select::scan_unaliased(&self.table.name);
        self.reader.read_rows(&mut *snapshot.readers[0], &all_rows, &mut Rows::default(), |row| {
            if requested.contains_key(row.bytes()) {
                *counts.entry(row.bytes().to_vec()).or_default() += 1;
            }
            row.clear();
            check_cancellation()
        })?;
        Ok(counts)
    }

    /// The net change in the count of each row that the log names between `from` and `to`.
    fn read_deltas(&mut self, from: &Position, to: &Position) -> Result<CopyCounts> {
        let mut sink = MultisetSink { options: &self.options, multiset: Multiset::default() };
        self.source.require_change_log()?.read_changes(&self.captured_tables, from, to, &mut sink)?;
        let mut deltas = CopyCounts::new();
        let mut converted = Rows::default();
        for (row, delta) in sink.multiset.iter() {
            converted.clear();
            self.converter.write(row, true, &mut converted.start_row(self.converter.columns().len()))?;
            deltas.insert(converted.bytes().to_vec(), delta.copy_count);
        }
        Ok(deltas)
    }
}

struct MultisetSink<'a> {
    options: &'a CompactionOptions,
    multiset: Multiset,
}

impl ChangeSink for MultisetSink<'_> {
    fn accepts_transaction(&self, _time: DateTimeValue) -> bool {
        true
    }

    fn begin_transaction(&mut self, _time: DateTimeValue) -> Result<()> {
        check_cancellation()
    }

    fn mark_rewritten(&mut self, _table_index: usize) -> Result<()> {
        Err(build_rewritten_error(&self.options.source))
    }

    fn write_change(&mut self, _table_index: usize, change: Change<'_>) -> Result<()> {
        if matches!(change, Change::Truncate) {
            return Err(Error::transient(format!("{} was truncated while it was being copied", self.options.source)));
        }
        self.multiset.add_change(self.options, change, DateTimeValue::default())
    }

    fn end_transaction(&mut self, _get_position: &dyn Fn() -> Result<Position>, _is_pausing: bool) -> Result<()> {
        Ok(())
    }
}

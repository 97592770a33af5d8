//! The first read of a range, which keeps each change to a link row.
//!
//! Invariant: a table's updates and deletes are numbered as `inject` numbers them, whichever columns are read.

use nightload_core::Result;
use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{ChangeLog, ChangeSink, ReadLimit};
use nightload_core::model::{Change, DateTimeValue, Position};

use super::shape::LinkShapes;
use super::spool::SpoolWriter;
use crate::apply::add_gap_context;
use crate::apply::bad_rows::ProbeRange;

#[derive(Default)]
pub struct RecordedChanges {
    pub spool: SpoolWriter,
    /// One of the changes has run an action of a foreign key.
    pub has_trigger: bool,
}

pub fn record_changes(
    change_log: &mut dyn ChangeLog,
    shapes: &LinkShapes<'_>,
    range: &ProbeRange<'_>,
) -> Result<RecordedChanges> {
    let captured_tables: Vec<_> = shapes.tables.iter().map(|table| table.captured_table.clone()).collect();
    let mut recorder = Recorder {
        shapes,
        until: range.until,
        change_counts: vec![0; captured_tables.len()],
        is_cascading: false,
        changes: RecordedChanges::default(),
    };
    change_log
        .read_changes(&captured_tables, range.from, range.to, &mut recorder)
        .map_err(|error| add_gap_context(error, &captured_tables))?;
    Ok(recorder.changes)
}

struct Recorder<'a> {
    shapes: &'a LinkShapes<'a>,
    until: Option<DateTimeValue>,
    /// For each table, the number of its updates and deletes so far.
    change_counts: Vec<u64>,
    is_cascading: bool,
    changes: RecordedChanges,
}

impl ChangeSink for Recorder<'_> {
    fn accepts_transaction(&self, time: DateTimeValue) -> bool {
        self.until.is_none_or(|until| time <= until)
    }

    fn get_read_limit(&self) -> ReadLimit {
        ReadLimit { until: self.until, ..ReadLimit::default() }
    }

    fn begin_transaction(&mut self, _time: DateTimeValue) -> Result<()> {
        check_cancellation()
    }

    fn set_cascading(&mut self, is_cascading: bool) {
        self.is_cascading = is_cascading;
    }

    fn write_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        self.change_counts[table_index] += u64::from(matches!(change, Change::Update { .. } | Change::Delete(_)));
        let [old, new] = match change {
            Change::Insert(new) => [None, Some(new)],
            // A late link table lacks a row that a cascade has deleted since, and the replay of any update restores it.
            Change::Update { old: Some(old), new } if old != new || self.shapes.is_late => [Some(old), Some(new)],
            Change::Update { .. } => return Ok(()),
            Change::Delete(old) => [Some(old), None],
            Change::Truncate => [None, None],
        };
        let mut outgoing = self.shapes.list_outgoing(table_index);
        let is_trigger =
            self.is_cascading && old.is_some_and(|old| outgoing.any(|(_, edge)| edge.find_action(old, new).is_some()));
        if !is_trigger && self.shapes.list_incoming(table_index).next().is_none() {
            return Ok(());
        }
        self.changes.has_trigger |= is_trigger;
        let trigger_number = if is_trigger { self.change_counts[table_index] } else { 0 };
        self.changes.spool.write_change(table_index, trigger_number, [old, new])
    }

    fn end_transaction(&mut self, _get_position: &dyn Fn() -> Result<Position>, _is_pausing: bool) -> Result<()> {
        Ok(())
    }
}

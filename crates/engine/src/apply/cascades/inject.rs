//! The second read of a range, which sends each resolved change after the logged one that has caused it.
//!
//! Invariant: such a change has the link table's cells, and leaves every other cell unchanged.

use std::sync::{Mutex, PoisonError};

use nightload_core::Result;
use nightload_core::connector::{CapturedTable, ChangeLog, ChangeSink, ReadLimit};
use nightload_core::model::{Cell, Change, DateTimeValue, Position, Row, RowWriter};

use super::shape::LinkShapes;
use super::spool::{SpoolReader, SpoolWriter, SpooledChange};

pub struct ResolvedCascades {
    tables: Vec<ResolvedTable>,
    /// For each of `tables`, the changes that its triggers have caused.
    spools: Mutex<Vec<SpoolReader>>,
}

struct ResolvedTable {
    /// With the link table's columns.
    link_table: CapturedTable,
    is_parent: bool,
}

impl ResolvedCascades {
    pub(super) fn new(shapes: &LinkShapes<'_>, outputs: Vec<SpoolWriter>) -> Result<Self> {
        let tables = shapes.tables.iter().enumerate().map(|(index, table)| ResolvedTable {
            link_table: table.captured_table.clone(),
            is_parent: shapes.list_outgoing(index).next().is_some(),
        });
        let spools = outputs.into_iter().map(SpoolWriter::into_reader).collect::<Result<Vec<_>>>()?;
        Ok(Self { tables: tables.collect(), spools: spools.into() })
    }
}

/// Like `ChangeLog::read_changes`. `cascades` must have been resolved for a range that starts at `from`.
pub fn read_with_cascades(
    change_log: &mut dyn ChangeLog,
    captured_tables: &[CapturedTable],
    [from, to]: [&Position; 2],
    cascades: Option<&ResolvedCascades>,
    sink: &mut dyn ChangeSink,
) -> Result<Position> {
    let Some(cascades) = cascades else { return change_log.read_changes(captured_tables, from, to, sink) };
    let mut spools = cascades.spools.lock().unwrap_or_else(PoisonError::into_inner);
    let mut read_tables = captured_tables.to_vec();
    let mut parents: Vec<_> = captured_tables.iter().map(|_| None).collect();
    let mut children = Vec::new();
    for (ResolvedTable { link_table, is_parent }, spool) in cascades.tables.iter().zip(spools.iter_mut()) {
        let mut index = captured_tables.iter().position(|captured| captured.table.name == link_table.table.name);
        children.push(index.map(|index| ChildProjection::new(index, &captured_tables[index], link_table)));
        if index.is_none() && *is_parent {
            index = Some(read_tables.len());
            read_tables.push(link_table.clone());
            parents.push(None);
        }
        if let Some(index) = index {
            parents[index] = Some(ParentCursor::new(spool)?);
        }
    }
    let table_count = captured_tables.len();
    let mut injector = Injector { sink, table_count, parents, children, buffers: Default::default() };
    change_log.read_changes(&read_tables, from, to, &mut injector)
}

struct ParentCursor<'a> {
    spool: &'a mut SpoolReader,
    next_change: SpooledChange,
    has_next: bool,
    /// The number of the table's updates and deletes so far.
    change_count: u64,
}

impl<'a> ParentCursor<'a> {
    fn new(spool: &'a mut SpoolReader) -> Result<Self> {
        let mut next_change = SpooledChange::default();
        spool.rewind()?;
        let has_next = spool.read_change(&mut next_change)?;
        Ok(Self { spool, next_change, has_next, change_count: 0 })
    }
}

/// Turns a link row into a row of a captured table.
struct ChildProjection {
    table_index: usize,
    /// For each captured column, its index in a link row.
    link_indexes: Vec<Option<usize>>,
}

impl ChildProjection {
    fn new(table_index: usize, captured_table: &CapturedTable, link_table: &CapturedTable) -> Self {
        let columns = captured_table.columns.iter();
        let link_indexes = columns.map(|column| link_table.columns.iter().position(|link| link.name == column.name));
        Self { table_index, link_indexes: link_indexes.collect() }
    }

    fn project_row<'b>(&self, link_row: Row<'_>, buffer: &'b mut Vec<u8>) -> Row<'b> {
        let mut writer = RowWriter::reuse(buffer, self.link_indexes.len());
        for index in &self.link_indexes {
            writer.write_cell(index.map_or(Cell::Unchanged, |index| link_row.cell(index)));
        }
        writer.finish()
    }
}

struct Injector<'a> {
    sink: &'a mut dyn ChangeSink,
    /// The tables from this index on are read only for their triggers.
    table_count: usize,
    /// By the index of a table in the read.
    parents: Vec<Option<ParentCursor<'a>>>,
    /// By the index of a table in the resolved changes; `None` if the sink does not want it.
    children: Vec<Option<ChildProjection>>,
    buffers: [Vec<u8>; 2],
}

impl Injector<'_> {
    #[inline]
    fn send_cascades(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        let (Some(parent), Change::Update { .. } | Change::Delete(_)) = (&mut self.parents[table_index], change) else {
            return Ok(());
        };
        parent.change_count += 1;
        while parent.has_next && parent.next_change.trigger_number == parent.change_count {
            if let (Some(child), [Some(old), new]) =
                (&self.children[parent.next_change.table_index], parent.next_change.get_rows())
            {
                let [old_buffer, new_buffer] = &mut self.buffers;
                let old = child.project_row(old, old_buffer);
                let change = match new {
                    Some(new) => Change::Update { old: Some(old), new: child.project_row(new, new_buffer) },
                    None => Change::Delete(old),
                };
                self.sink.write_change(child.table_index, change)?;
            }
            parent.has_next = parent.spool.read_change(&mut parent.next_change)?;
        }
        Ok(())
    }
}

#[deny(clippy::missing_trait_methods)]
impl ChangeSink for Injector<'_> {
    fn accepts_transaction(&self, time: DateTimeValue) -> bool {
        self.sink.accepts_transaction(time)
    }

    fn get_read_limit(&self) -> ReadLimit {
        self.sink.get_read_limit()
    }

    fn prefers_low_latency(&self) -> bool {
        self.sink.prefers_low_latency()
    }

    fn begin_transaction(&mut self, time: DateTimeValue) -> Result<()> {
        self.sink.begin_transaction(time)
    }

    fn write_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        if table_index < self.table_count {
            self.sink.write_change(table_index, change)?;
        }
        self.send_cascades(table_index, change)
    }

    fn add_complete_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        if table_index < self.table_count {
            self.sink.add_complete_change(table_index, change)?;
        }
        self.send_cascades(table_index, change)
    }

    /// The sink gets the cascades as changes.
    fn set_cascading(&mut self, _is_cascading: bool) {}

    fn mark_rewritten(&mut self, table_index: usize) -> Result<()> {
        if table_index < self.table_count { self.sink.mark_rewritten(table_index) } else { Ok(()) }
    }

    fn end_transaction(&mut self, get_position: &dyn Fn() -> Result<Position>, is_pausing: bool) -> Result<()> {
        self.sink.end_transaction(get_position, is_pausing)
    }
}

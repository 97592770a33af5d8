//! Supplies the changes that foreign keys have made without the source logging them.
//!
//! The log is read twice. `record` keeps the changes to the link tables' columns. If one of them can cascade, `resolve`
//! replays them over the link tables in the warehouse, and so finds the rows that each has changed. `inject` then adds
//! those to the second read, where every later step takes them for logged changes.
//!
//! Invariant: the link tables are as of the start of the range while they are read, and nothing has been applied yet.

mod index;
mod inject;
mod record;
mod resolve;
mod shape;
mod spool;

use nightload_core::connector::{ChangeLog, Source, Warehouse};
use nightload_core::model::TableName;
use nightload_core::{Error, ErrorKind, Result};

pub use self::inject::{ResolvedCascades, read_with_cascades};
use self::record::{RecordedChanges, record_changes};
use self::shape::LinkShapes;
use super::bad_rows::ProbeRange;
use crate::plan::Model;

/// The rows from which the changes of a range start.
pub struct LinkState {
    /// For each node of the graph, the warehouse table that has its links; `None` if its rows are not followed.
    tables: Vec<Option<TableName>>,
    /// For each node, whether its log can be read.
    is_readable: Vec<bool>,
    /// The tables were read at some time within the range, and not at its start. Only the final state is then exact.
    is_late: bool,
}

impl LinkState {
    /// The link tables at the checkpoint, of which those among `log_targets` have every change up to there.
    pub fn from_checkpoint(model: &Model, log_targets: &[usize]) -> Self {
        let mut state = Self::new(model, false);
        for (target_index, node_index) in model.list_link_targets() {
            let target = &model.targets[target_index];
            let is_loaded = target.existing.is_some() && log_targets.contains(&target_index);
            state.tables[node_index] = is_loaded.then(|| target.name.clone());
            // One that exists and is left out has a gap.
            state.is_readable[node_index] = is_loaded || target.existing.is_none();
        }
        state
    }

    /// The work tables of those of `copied_targets` that are link tables.
    pub fn from_copy(model: &Model, copied_targets: &[usize]) -> Self {
        let mut state = Self::new(model, true);
        for (target_index, node_index) in model.list_link_targets().filter(|(index, _)| copied_targets.contains(index))
        {
            state.tables[node_index] = Some(model.targets[target_index].get_work_table());
            state.is_readable[node_index] = true;
        }
        state
    }

    fn new(model: &Model, is_late: bool) -> Self {
        let node_count = model.cascades.nodes.len();
        Self { tables: vec![None; node_count], is_readable: vec![false; node_count], is_late }
    }
}

/// The changes of a range to the link tables, of which at least one can cascade.
pub struct PendingCascades<'m> {
    model: &'m Model,
    shapes: LinkShapes<'m>,
    changes: RecordedChanges,
}

impl<'m> PendingCascades<'m> {
    /// Reads `range`, unless `state` has no foreign key to follow. `None` if no change in it can cascade.
    pub fn read(
        source: &mut dyn Source,
        model: &'m Model,
        state: LinkState,
        range: &ProbeRange<'_>,
    ) -> Result<Option<Self>> {
        let shapes = LinkShapes::new(model, state)?;
        if shapes.edges.is_empty() {
            return Ok(None);
        }
        let change_log: &mut dyn ChangeLog = source.require_change_log()?;
        let changes = record_changes(change_log, &shapes, range).map_err(|error| add_descendant_gaps(model, error))?;
        Ok(changes.has_trigger.then_some(Self { model, shapes, changes }))
    }

    /// Whether a trigger follows a write to a table that it reaches through a row of another. A link table that was
    /// read after that trigger lacks the row between them.
    pub fn has_indirect_cascade(self) -> Result<bool> {
        let list_children = |parent| self.shapes.list_outgoing(parent).map(|(_, edge)| edge.child);
        // By a table's index: it has been written, or has such a descendant.
        let mut reaches_write = vec![false; self.shapes.tables.len()];
        let mut has_cascade = false;
        self.changes.spool.into_reader()?.visit_changes(|change| {
            let mut grandchildren = list_children(change.table_index).flat_map(list_children);
            has_cascade |= change.trigger_number > 0 && grandchildren.any(|index| reaches_write[index]);
            let mut tables = Vec::from_iter(change.get_rows()[1].map(|_| change.table_index));
            while let Some(index) = tables.pop() {
                if !std::mem::replace(&mut reaches_write[index], true) {
                    tables.extend(self.shapes.list_incoming(index).map(|(_, edge)| edge.parent));
                }
            }
            Ok(())
        })?;
        Ok(has_cascade)
    }

    pub fn resolve(self, warehouse: &mut dyn Warehouse) -> Result<ResolvedCascades> {
        resolve::resolve_cascades(warehouse, &self.shapes, self.changes)
            .map_err(|error| add_descendant_gaps(self.model, error))
    }
}

/// What the foreign keys of `targets` have done in `range`, which starts at the checkpoint.
pub fn resolve_pending_cascades(
    source: &mut dyn Source,
    warehouse: &mut dyn Warehouse,
    model: &Model,
    targets: &[usize],
    range: &ProbeRange<'_>,
) -> Result<Option<ResolvedCascades>> {
    let pending = PendingCascades::read(source, model, LinkState::from_checkpoint(model, targets), range)?;
    pending.map(|pending| pending.resolve(warehouse)).transpose()
}

/// A table that has lost changes has lost their cascades too.
pub fn add_descendant_gaps(model: &Model, mut error: Error) -> Error {
    if error.kind == ErrorKind::Gap {
        let graph = &model.cascades;
        for index in graph.add_descendants(error.lost_tables.iter().filter_map(|name| graph.find_node(name)).collect())
        {
            if !error.lost_tables.contains(&graph.nodes[index].source) {
                error.lost_tables.push(graph.nodes[index].source.clone());
            }
        }
    }
    error
}

//! Replays the recorded changes over the link tables, and runs each foreign key's action as the source has.
//!
//! Invariant: a key's children are fetched from the warehouse before its action runs. Fetching ahead, in batches, only
//! saves round trips.

use std::collections::HashSet;

use nightload_core::connector::Warehouse;
use nightload_core::model::{Cell, Column, ReferentialAction, Row, RowWriter, Type, Value, decimal};
use nightload_core::sql::{Expr, Select};
use nightload_core::{Error, ErrorKind, Result};

use super::index::{LinkIndex, Mark, RowEvent, with_link_index};
use super::inject::ResolvedCascades;
use super::record::RecordedChanges;
use super::shape::{Digest, LinkShapes, LinkTable, NULL_DIGEST};
use super::spool::{SpoolReader, SpoolWriter, SpooledChange};

const KEYS_PER_QUERY: usize = 500;
/// InnoDB refuses a statement that cascades through more than 15 levels.
const MAX_DEPTH: usize = 32;

pub fn resolve_cascades(
    warehouse: &mut dyn Warehouse,
    shapes: &LinkShapes<'_>,
    recorded: RecordedChanges,
) -> Result<ResolvedCascades> {
    let mut changes = recorded.spool.into_reader()?;
    with_link_index(shapes, |index| {
        let mut resolver = Resolver {
            warehouse,
            shapes,
            index,
            requested_keys: vec![Vec::new(); shapes.edges.len()],
            fetched_parents: None,
            outputs: shapes.tables.iter().map(|_| SpoolWriter::default()).collect(),
        };
        if shapes.is_late {
            resolver.restore_logged_rows(&mut changes)?;
        }
        resolver.fetch_ahead(&mut changes)?;
        changes.visit_changes(|change| resolver.apply_logged_change(change))?;
        ResolvedCascades::new(shapes, resolver.outputs)
    })
}

struct Resolver<'a, 'i> {
    warehouse: &'a mut dyn Warehouse,
    shapes: &'a LinkShapes<'a>,
    index: LinkIndex<'i>,
    /// For each edge, the keys that are marked as fetched and are yet to be.
    requested_keys: Vec<Vec<Vec<Digest>>>,
    /// The fetched rows that can have children of their own, if there are any.
    fetched_parents: Option<SpoolWriter>,
    /// For each table, the changes that its triggers have caused.
    outputs: Vec<SpoolWriter>,
}

/// What one foreign key does to the children of one parent.
struct ActionStep<'a> {
    edge_index: usize,
    key: &'a [Digest],
    /// The row whose key the children take. Without one, they are deleted or their key becomes NULL.
    new_parent: Option<Row<'a>>,
    is_delete: bool,
    depth: usize,
}

impl Resolver<'_, '_> {
    /// The link tables may already have logged changes. The first one of each row shows what it was before them.
    fn restore_logged_rows(&mut self, changes: &mut SpoolReader) -> Result<()> {
        changes.visit_changes(|change| {
            for (row, event) in change.get_rows().into_iter().zip([RowEvent::Fetched, RowEvent::Absent]) {
                row.map_or(Ok(()), |row| self.index.record_row(change.table_index, row, event))?;
            }
            Ok(())
        })
    }

    /// Fetches the descendants of every trigger, level by level.
    fn fetch_ahead(&mut self, changes: &mut SpoolReader) -> Result<()> {
        for _ in 0..MAX_DEPTH {
            let mut has_new_keys = false;
            if let Some(fetched_parents) = self.fetched_parents.take() {
                fetched_parents.into_reader()?.visit_changes(|change| {
                    has_new_keys |= self.request_children(change.table_index, change.get_rows()[0])?;
                    Ok(())
                })?;
            }
            changes.visit_changes(|change| {
                let [old, new] = change.get_rows();
                let reached_row =
                    if change.trigger_number > 0 { old } else { self.filter_reached(change.table_index, new)? };
                has_new_keys |= self.request_children(change.table_index, reached_row)?;
                Ok(())
            })?;
            (0..self.shapes.edges.len()).try_for_each(|edge_index| self.fetch_requested(edge_index))?;
            if !has_new_keys {
                break;
            }
        }
        Ok(())
    }

    /// `row`, if it can have children and its own parent's children have been requested.
    fn filter_reached<'r>(&self, table_index: usize, row: Option<Row<'r>>) -> Result<Option<Row<'r>>> {
        let Some(row) = row.filter(|_| self.shapes.list_outgoing(table_index).next().is_some()) else {
            return Ok(None);
        };
        for (edge_index, edge) in self.shapes.list_incoming(table_index) {
            if let Some(key) = edge.compute_child_key(row)
                && self.index.has_mark(edge_index, &key, Mark::Fetched)?
            {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }

    /// Returns whether any of the keys of `row` had not been requested.
    fn request_children(&mut self, table_index: usize, row: Option<Row<'_>>) -> Result<bool> {
        let mut has_new_key = false;
        for (edge_index, edge) in self.shapes.list_outgoing(table_index) {
            if let Some(key) = row.and_then(|row| edge.compute_parent_key(row)) {
                has_new_key |= self.request_key(edge_index, key)?;
            }
        }
        Ok(has_new_key)
    }

    fn request_key(&mut self, edge_index: usize, key: Vec<Digest>) -> Result<bool> {
        let is_truncated = self.index.is_truncated(self.shapes.edges[edge_index].child);
        if is_truncated || !self.index.set_mark(edge_index, &key, Mark::Fetched)? {
            return Ok(false);
        }
        self.requested_keys[edge_index].push(key);
        if self.requested_keys[edge_index].len() == KEYS_PER_QUERY {
            self.fetch_requested(edge_index)?;
        }
        Ok(true)
    }

    fn fetch_requested(&mut self, edge_index: usize) -> Result<()> {
        let keys: HashSet<_> = self.requested_keys[edge_index].drain(..).collect();
        let edge = &self.shapes.edges[edge_index];
        let table = &self.shapes.tables[edge.child];
        let Some(stored_table) = table.stored_table.as_ref().filter(|_| !keys.is_empty()) else { return Ok(()) };
        let mut query = Select::scan_unaliased(stored_table);
        for (part, digest_column) in edge.digest_columns.iter().enumerate() {
            let column = find_stored_column(table, digest_column)?;
            let digests: HashSet<_> = keys.iter().map(|key| &key[part]).collect();
            let decode =
                |digest: &Digest| Ok(Expr::literal(Value::decode(Cell::Value(digest), digest_column)?, &column));
            let literals = digests.into_iter().map(decode).collect::<Result<Vec<_>>>()?;
            query = query.add_filter(Expr::unqualified_column(&column.name).is_in(literals));
        }

        let source_columns = &table.captured_table.columns;
        let columns =
            source_columns.iter().map(|column| find_stored_column(table, column)).collect::<Result<Vec<_>>>()?;
        let is_parent = self.shapes.list_outgoing(edge.child).next().is_some();
        let mut buffer = Vec::new();
        self.warehouse.scan_rows(&columns, &query, &mut |stored_row| {
            let row = convert_to_source(stored_row, &columns, source_columns, &mut buffer)?;
            // The query also matches the combinations of parts that no key has.
            let Some(key) = edge.compute_child_key(row).filter(|key| keys.contains(key)) else { return Ok(()) };
            if is_parent {
                self.fetched_parents.get_or_insert_default().write_change(edge.child, 0, [Some(row), None])?;
            }
            self.index.record_child(edge_index, &key, row, RowEvent::Fetched)
        })
    }

    fn apply_logged_change(&mut self, change: &SpooledChange) -> Result<()> {
        let rows = change.get_rows();
        if rows == [None, None] {
            self.index.truncate_table(change.table_index);
        }
        self.record_change(change.table_index, rows)?;
        match rows {
            [Some(old), new] if change.trigger_number > 0 => self.run_actions(change, change.table_index, old, new, 0),
            _ => Ok(()),
        }
    }

    fn record_change(&mut self, table_index: usize, rows: [Option<Row<'_>>; 2]) -> Result<()> {
        for (row, event) in rows.into_iter().zip([RowEvent::Deleted, RowEvent::Inserted]) {
            row.map_or(Ok(()), |row| self.index.record_row(table_index, row, event))?;
        }
        Ok(())
    }

    /// Changes the descendants of the row `old`, which has become `new` because of `trigger`.
    fn run_actions(
        &mut self,
        trigger: &SpooledChange,
        table_index: usize,
        old: Row<'_>,
        new: Option<Row<'_>>,
        depth: usize,
    ) -> Result<()> {
        for (edge_index, edge) in self.shapes.list_outgoing(table_index) {
            let Some((action, key)) = edge.find_action(old, new).zip(edge.compute_parent_key(old)) else { continue };
            let new_parent = new.filter(|_| action == ReferentialAction::Cascade);
            let is_delete = new.is_none() && action == ReferentialAction::Cascade;
            self.require_unambiguous(edge_index, &key, new_parent, depth)?;
            self.request_key(edge_index, key.clone())?;
            self.fetch_requested(edge_index)?;

            let step = ActionStep { edge_index, key: &key, new_parent, is_delete, depth };
            self.require_any_order(trigger, &step)?;
            // An action on a descendant can change a sibling, which then has another position in the index.
            while self.change_children(trigger, &step)? {}
        }
        Ok(())
    }

    /// Makes one pass over the children of `step.key`, and returns whether it has changed any.
    fn change_children(&mut self, trigger: &SpooledChange, step: &ActionStep<'_>) -> Result<bool> {
        let edge = &self.shapes.edges[step.edge_index];
        let mut has_changes = false;
        let mut previous = None;
        while let Some(child) = self.index.find_next_child(step.edge_index, step.key, previous)? {
            previous = Some(child.identity);
            let new_bytes = (!step.is_delete).then(|| edge.replace_child_key(Row::new(&child.bytes), step.new_parent));
            // A key that changed only its spelling still finds the children that have followed it.
            if new_bytes.as_ref() == Some(&child.bytes) {
                continue;
            }
            has_changes = true;
            let (old_child, new_child) = (Row::new(&child.bytes), new_bytes.as_deref().map(Row::new));
            for _ in 0..child.copy_count {
                let rows = [Some(old_child), new_child];
                self.record_change(edge.child, rows)?;
                self.outputs[trigger.table_index].write_change(edge.child, trigger.trigger_number, rows)?;
            }
            self.mark_displaced_child(trigger, step.edge_index, old_child, new_child)?;
            self.run_actions(trigger, edge.child, old_child, new_child, step.depth + 1)?;
        }
        Ok(has_changes)
    }

    /// Records what the edge at `edge_index` has done to a child, for each foreign key that shares a column with it.
    fn mark_displaced_child(
        &mut self,
        trigger: &SpooledChange,
        edge_index: usize,
        old: Row<'_>,
        new: Option<Row<'_>>,
    ) -> Result<()> {
        for (other_index, other) in self.shapes.list_overlapping(edge_index) {
            let Some(key) = other.compute_child_key(old) else { continue };
            let outcome = new.map(|row| other.compute_outcome(row, &other.child_columns)).unwrap_or_default();
            for marked_key in build_displacement_keys(trigger, &key, outcome) {
                self.index.set_mark(other_index, &marked_key, Mark::Displaced)?;
            }
        }
        Ok(())
    }

    /// Fails if `step` misses a child that another foreign key has given other values. The result then depends on the
    /// order of the two actions, which the source does not reveal.
    fn require_any_order(&self, trigger: &SpooledChange, step: &ActionStep<'_>) -> Result<()> {
        let edge = &self.shapes.edges[step.edge_index];
        let outcome = match step.new_parent {
            Some(row) => edge.compute_outcome(row, &edge.parent_columns),
            None if step.is_delete => Vec::new(),
            None => vec![NULL_DIGEST; edge.child_columns.len()],
        };
        let [any_outcome, same_outcome] = build_displacement_keys(trigger, step.key, outcome);
        if !self.index.has_mark(step.edge_index, &any_outcome, Mark::Displaced)?
            || self.index.has_mark(step.edge_index, &same_outcome, Mark::Displaced)?
        {
            return Ok(());
        }
        let child = &self.shapes.tables[edge.child].target.source;
        let cause = format!(
            "{child}: one statement has run two foreign keys on the same column, and the log does not show their order"
        );
        Err(Error::gap([child.clone()], cause))
    }

    /// In link tables that were read late, a child of a key that two parents have had in turn may belong to either.
    fn require_unambiguous(
        &mut self,
        edge_index: usize,
        key: &[Digest],
        new_parent: Option<Row<'_>>,
        depth: usize,
    ) -> Result<()> {
        let edge = &self.shapes.edges[edge_index];
        let child = &self.shapes.tables[edge.child].target.source;
        if depth > MAX_DEPTH {
            return Err(Error::gap(
                [child.clone()],
                format!("{child}: its foreign keys cascade through over {MAX_DEPTH} levels"),
            ));
        }
        if !self.shapes.is_late {
            return Ok(());
        }
        if let Some(new_key) = new_parent.and_then(|row| edge.compute_parent_key(row)).filter(|new_key| new_key != key)
            && self.index.has_mark(edge_index, &new_key, Mark::Vacated)?
        {
            let cause = format!("a key that {child} refers to was reused while it was being copied");
            return Err(Error { lost_tables: vec![child.clone()], ..Error::new(ErrorKind::Rewritten, cause) });
        }
        self.index.set_mark(edge_index, key, Mark::Vacated).map(drop)
    }
}

/// `key` within the actions of `trigger`: by itself, and with `outcome`, which is empty for a delete.
fn build_displacement_keys(trigger: &SpooledChange, key: &[Digest], outcome: Vec<Digest>) -> [Vec<Digest>; 2] {
    let trigger_id = ((trigger.table_index as u128) << 64 | u128::from(trigger.trigger_number)).to_be_bytes();
    let any_outcome = [key, &[trigger_id]].concat();
    let same_outcome = [any_outcome.clone(), vec![trigger_id], outcome].concat();
    [any_outcome, same_outcome]
}

fn find_stored_column(table: &LinkTable<'_>, source_column: &Column) -> Result<Column> {
    let field = table.target.fields.iter().find(|field| field.source_column.name == source_column.name);
    let column = field.map(|field| field.column.clone());
    column.ok_or_else(|| Error::failed(format!("{} lacks the column `{}`", table.target.name, source_column.name)))
}

/// Gives each cell the bytes that the log has for it, since a row without a key is known by their hash.
fn convert_to_source<'b>(
    row: Row<'_>,
    stored: &[Column],
    source: &[Column],
    buffer: &'b mut Vec<u8>,
) -> Result<Row<'b>> {
    let mut writer = RowWriter::reuse(buffer, source.len());
    for (cell, (stored_column, source_column)) in row.cells().zip(stored.iter().zip(source)) {
        let value = Value::decode(cell, stored_column)?;
        if value == Value::Null {
            writer.write_cell(Cell::Null);
            continue;
        }
        writer.write_cell_with(|out| {
            let start = out.len();
            value.encode(source_column, out)?;
            if let Type::Decimal(Some((_, scale @ 0..=38))) = source_column.ty
                && let Some(units) = decimal::Decimal::new(&out[start..]).and_then(|number| number.to_scaled(scale))
            {
                out.truncate(start);
                decimal::from_scaled(units, scale as u8, out);
            }
            Ok::<_, Error>(())
        })?;
    }
    Ok(writer.finish())
}

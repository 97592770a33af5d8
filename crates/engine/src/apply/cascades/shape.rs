//! The columns of each link table, and what each foreign key does to them.
//!
//! Invariant: a link row has a cell for each column of its `LinkTable::captured_table`, in the source's types.

use nightload_core::connector::CapturedTable;
use nightload_core::model::{Cell, Column, ReferentialAction, Row, RowWriter, TableName, Value};
use nightload_core::{Error, Result};
use xxhash_rust::xxh3::xxh3_128;

use super::LinkState;
use crate::plan::{Model, Target};

pub type Digest = [u8; 16];

/// Stands for NULL in the result of `Edge::compute_outcome`.
pub const NULL_DIGEST: Digest = [0; 16];

pub struct LinkTable<'m> {
    pub target: &'m Target,
    /// With only the link table's columns.
    pub captured_table: CapturedTable,
    /// Where its rows are, if they are followed.
    pub stored_table: Option<TableName>,
    /// No two rows have the same cells.
    pub is_unique: bool,
}

pub struct Edge<'m> {
    /// Indexes in `LinkShapes::tables`.
    pub parent: usize,
    pub child: usize,
    /// Indexes of cells in the parent's and in the child's rows.
    pub parent_columns: Vec<usize>,
    pub child_columns: Vec<usize>,
    pub digest_columns: &'m [Column],
    on_delete: Option<ReferentialAction>,
    on_update: Option<ReferentialAction>,
}

/// The part of the model's graph that a read can follow.
pub struct LinkShapes<'m> {
    pub tables: Vec<LinkTable<'m>>,
    pub edges: Vec<Edge<'m>>,
    /// See `LinkState::is_late`.
    pub is_late: bool,
}

impl<'m> LinkShapes<'m> {
    pub fn new(model: &'m Model, state: LinkState) -> Result<Self> {
        let mut edges: Vec<_> = model.cascades.edges.iter().collect();
        edges.retain(|edge| state.is_readable[edge.parent] && state.tables[edge.child].is_some());
        let mut shapes = Self { tables: Vec::new(), edges: Vec::new(), is_late: state.is_late };
        let mut table_indexes = vec![0; state.tables.len()];
        for (target_index, node_index) in model.list_link_targets() {
            let target = &model.targets[target_index];
            let is_used = edges.iter().any(|edge| edge.parent == node_index || edge.child == node_index);
            let Some((input, captured_index)) =
                target.get_input().zip(target.get_captured_table_index()).filter(|_| is_used)
            else {
                continue;
            };
            let model_table = &model.captured_tables[captured_index];
            let columns = input.columns.iter().filter(|column| column.normalization.is_none()).cloned().collect();
            table_indexes[node_index] = shapes.tables.len();
            shapes.tables.push(LinkTable {
                target,
                captured_table: CapturedTable { columns, key: input.key.clone(), ..model_table.clone() },
                stored_table: state.tables[node_index].clone(),
                is_unique: input.table.primary_key().is_some(),
            });
        }
        for edge in edges {
            let (parent, child) = (table_indexes[edge.parent], table_indexes[edge.child]);
            shapes.edges.push(Edge {
                parent,
                child,
                parent_columns: shapes.tables[parent].find_columns(&edge.cascade.foreign_key.parent_columns)?,
                child_columns: shapes.tables[child].find_columns(&edge.cascade.foreign_key.columns)?,
                digest_columns: &edge.digest_columns,
                on_delete: edge.cascade.on_delete,
                on_update: edge.cascade.on_update,
            });
        }
        Ok(shapes)
    }

    /// The edges whose parent is the table at `table_index`, each with its index.
    pub fn list_outgoing(&self, table_index: usize) -> impl Iterator<Item = (usize, &Edge<'m>)> {
        self.edges.iter().enumerate().filter(move |(_, edge)| edge.parent == table_index)
    }

    pub fn list_incoming(&self, table_index: usize) -> impl Iterator<Item = (usize, &Edge<'m>)> {
        self.edges.iter().enumerate().filter(move |(_, edge)| edge.child == table_index)
    }

    /// The other edges that have a column of the child in common with the one at `edge_index`.
    pub fn list_overlapping(&self, edge_index: usize) -> impl Iterator<Item = (usize, &Edge<'m>)> {
        let edge = &self.edges[edge_index];
        self.list_incoming(edge.child).filter(move |(index, other)| {
            *index != edge_index && other.child_columns.iter().any(|column| edge.child_columns.contains(column))
        })
    }
}

impl LinkTable<'_> {
    fn find_columns(&self, names: &[String]) -> Result<Vec<usize>> {
        let CapturedTable { table, columns, .. } = &self.captured_table;
        let find_column = |name: &String| {
            let exact_name = &table.columns[table.require_column_index(name)?].name;
            let index = columns.iter().position(|column| column.name == *exact_name);
            index.ok_or_else(|| Error::failed(format!("{} lacks the column `{name}`", self.target.name)))
        };
        names.iter().map(find_column).collect()
    }

    /// The same for two rows with equal values, whether they come from the log or from the warehouse.
    pub fn compute_identity(&self, row: Row<'_>) -> Digest {
        let mut bytes = Vec::new();
        for (cell, column) in row.cells().zip(&self.captured_table.columns) {
            match (Value::decode(cell, column), cell) {
                (Err(_), Cell::Value(invalid_bytes)) => Value::Bytes(invalid_bytes).write_canonical(&mut bytes),
                (value, _) => value.unwrap_or(Value::Null).write_canonical(&mut bytes),
            }
        }
        xxh3_128(&bytes).to_be_bytes()
    }
}

impl Edge<'_> {
    /// What happens to the children of the parent row `old` when it becomes `new`, or is deleted.
    pub fn find_action(&self, old: Row<'_>, new: Option<Row<'_>>) -> Option<ReferentialAction> {
        match new {
            None => self.on_delete,
            Some(new) => {
                self.on_update.filter(|_| self.parent_columns.iter().any(|index| old.cell(*index) != new.cell(*index)))
            }
        }
    }

    /// The key that the parent row has, as its children store it. `None` if part of it is NULL.
    pub fn compute_parent_key(&self, parent_row: Row<'_>) -> Option<Vec<Digest>> {
        self.compute_key(parent_row, &self.parent_columns)
    }

    /// The key that the child row refers to.
    pub fn compute_child_key(&self, child_row: Row<'_>) -> Option<Vec<Digest>> {
        self.compute_key(child_row, &self.child_columns)
    }

    fn compute_key(&self, row: Row<'_>, indexes: &[usize]) -> Option<Vec<Digest>> {
        self.compute_digests(row, indexes).into_iter().collect()
    }

    /// `None` for each NULL.
    fn compute_digests(&self, row: Row<'_>, indexes: &[usize]) -> Vec<Option<Digest>> {
        let compute_digest = |(index, column): (&usize, &Column)| {
            let cell = Some(row.cell(*index)).filter(|cell| *cell != Cell::Null)?;
            Some(column.normalization.as_ref()?.compute_digest(cell))
        };
        indexes.iter().zip(self.digest_columns).map(compute_digest).collect()
    }

    /// What a child has in its foreign key once it has the cells of `row` at `indexes`.
    pub fn compute_outcome(&self, row: Row<'_>, indexes: &[usize]) -> Vec<Digest> {
        self.compute_digests(row, indexes).into_iter().map(|digest| digest.unwrap_or(NULL_DIGEST)).collect()
    }

    /// `child_row` with the key of `parent_row` in its foreign key, or else with NULL.
    pub fn replace_child_key(&self, child_row: Row<'_>, parent_row: Option<Row<'_>>) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut writer = RowWriter::append(&mut bytes, child_row.cells().count());
        for (index, cell) in child_row.cells().enumerate() {
            writer.write_cell(match self.child_columns.iter().position(|child_index| *child_index == index) {
                Some(part) => parent_row.map_or(Cell::Null, |row| row.cell(self.parent_columns[part])),
                None => cell,
            });
        }
        bytes
    }
}

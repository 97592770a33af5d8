//! The foreign keys whose actions the source does not log, among the captured tables and their ancestors.
//!
//! Each of those tables has a link table: a hidden copy of its key, its foreign keys and the columns that others refer
//! to. Invariant: the graph has every ancestor of each of its tables.

use nightload_core::model::{Cascade, Column, NormalForm, Normalization, TableName};

use super::{Model, Target};

#[derive(Debug, Clone, Default)]
pub struct CascadeGraph {
    pub nodes: Vec<CascadeNode>,
    pub edges: Vec<CascadeEdge>,
}

#[derive(Debug, Clone)]
pub struct CascadeNode {
    pub source: TableName,
    /// The name of its link table's target.
    pub link_table: TableName,
}

#[derive(Debug, Clone)]
pub struct CascadeEdge {
    /// Indexes in `CascadeGraph::nodes`.
    pub parent: usize,
    pub child: usize,
    pub cascade: Cascade,
    /// The child's normalized columns by which its rows are found, one for each column of the foreign key.
    pub digest_columns: Vec<Column>,
}

/// The normalized column that has a digest of the foreign key column `column`, under its own collation.
pub fn build_digest_column(column: &Column) -> Column {
    Normalization { source: column.clone(), key: column.clone(), form: NormalForm::ReferenceDigest }.into_column()
}

impl CascadeGraph {
    pub fn find_node(&self, source: &TableName) -> Option<usize> {
        self.nodes.iter().position(|node| node.source == *source)
    }

    /// The index of the node whose link table `target` is.
    pub fn find_link_node(&self, target: &Target) -> Option<usize> {
        self.nodes.iter().position(|node| node.link_table == target.name)
    }

    /// The index of the node of `target`, if its log lacks the changes of a foreign key.
    pub fn find_child_node(&self, target: &Target) -> Option<usize> {
        let index = self.find_node(&target.source).filter(|_| target.get_captured_table_index().is_some())?;
        self.edges.iter().any(|edge| edge.child == index).then_some(index)
    }

    /// `indexes`, and the nodes that their changes can cascade to.
    pub fn add_descendants(&self, indexes: Vec<usize>) -> Vec<usize> {
        self.add_reachable(indexes, |edge| (edge.parent, edge.child))
    }

    /// `indexes`, and the nodes whose changes can cascade to them.
    pub fn add_ancestors(&self, indexes: Vec<usize>) -> Vec<usize> {
        self.add_reachable(indexes, |edge| (edge.child, edge.parent))
    }

    fn add_reachable(&self, mut indexes: Vec<usize>, orient: fn(&CascadeEdge) -> (usize, usize)) -> Vec<usize> {
        let mut visited_count = 0;
        while let Some(index) = indexes.get(visited_count).copied() {
            for (from, to) in self.edges.iter().map(orient) {
                if from == index && !indexes.contains(&to) {
                    indexes.push(to);
                }
            }
            visited_count += 1;
        }
        indexes
    }

    /// If `target` is a link table, the columns of each index that it needs beside its key.
    pub fn list_link_indexes(&self, target: &Target) -> Vec<&[Column]> {
        let index = self.find_link_node(target);
        let mut indexes = Vec::new();
        for edge in self.edges.iter().filter(|edge| Some(edge.child) == index) {
            if !indexes.contains(&edge.digest_columns.as_slice()) {
                indexes.push(&edge.digest_columns);
            }
        }
        indexes
    }
}

impl Model {
    /// Each link table's index in `targets`, with the index of its node.
    pub fn list_link_targets(&self) -> impl Iterator<Item = (usize, usize)> {
        let targets = self.targets.iter().enumerate();
        targets.filter_map(|(index, target)| Some((index, self.cascades.find_link_node(target)?)))
    }

    /// Pairs of a target and a link table that must be at one log position: its table's own, and each parent's.
    pub(super) fn list_cascade_dependencies(&self) -> Vec<(usize, usize)> {
        let mut pairs = Vec::new();
        for (link_index, node) in self.list_link_targets() {
            let children = self.cascades.edges.iter().filter(|edge| edge.parent == node).map(|edge| edge.child);
            let sources: Vec<_> = children.chain([node]).map(|node| &self.cascades.nodes[node].source).collect();
            let is_reader =
                |target: &Target| target.get_captured_table_index().is_some() && sources.contains(&&target.source);
            let readers = self.targets.iter().enumerate().filter(|(_, target)| is_reader(target));
            pairs.extend(readers.map(|(index, _)| (index, link_index)));
        }
        pairs
    }
}

//! Sorts the targets topologically.
//!
//! Invariant: a target follows the replicas and dimensions that it reads and, unless they form a cycle, the targets
//! that its foreign keys reference. Among targets that are ready, the order is that of the package file.

use std::collections::{BTreeSet, HashMap};

use nightload_core::Result;
use nightload_core::sql::join_list;
use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

use super::model::{Lookup, Model, Origin, Target};
use crate::config::Package;

#[derive(Clone, Copy, PartialEq)]
enum Dependency {
    Reads,
    ForeignKey,
}

/// A node's index is its target's. An edge leads from a target to one that it depends on.
type DependencyGraph = DiGraph<(), Dependency>;

impl Model {
    /// Also sets `has_foreign_key` and `is_referenced`, so targets must have their existing tables by now.
    pub fn sort_targets(&mut self, package: &Package) -> Result<()> {
        let graph = build_dependency_graph(&self.targets);
        for edge in graph.edge_references().filter(|edge| *edge.weight() == Dependency::ForeignKey) {
            self.targets[edge.source().index()].has_foreign_key = true;
            self.targets[edge.target().index()].is_referenced = true;
        }
        let new_indexes = rank_nodes(&graph).map_err(|blocked| {
            let blocked: Vec<_> = blocked.iter().map(|node| &self.targets[node.index()]).collect();
            let links = if blocked.iter().any(|target| target.is_mirrored) { "lookups and refs" } else { "lookups" };
            let declared = blocked.iter().filter(|target| target.replica.is_none());
            let cause =
                format!("the {links} of {} form a cycle", join_list(declared, |target| target.name.to_string()));
            package.locate_table(blocked[0].config_index).build_error("lookup", cause, "remove one of those lookups")
        })?;
        for target in &mut self.targets {
            for lookup in &mut target.lookups {
                lookup.dimension = new_indexes[lookup.dimension];
            }
            if let Origin::Derived(query) = &mut target.origin {
                query.renumber_replicas(&new_indexes);
            } else if let Origin::Select(block) = &mut target.origin {
                block.operation.renumber_inputs(&new_indexes);
            }
        }
        let mut ranked: Vec<_> = new_indexes.into_iter().zip(self.targets.drain(..)).collect();
        ranked.sort_by_cached_key(|(new_index, _)| *new_index);
        self.targets.extend(ranked.into_iter().map(|(_, target)| target));
        Ok(())
    }
}

fn build_dependency_graph(targets: &[Target]) -> DependencyGraph {
    let mut graph = DependencyGraph::new();
    let nodes: HashMap<_, _> = targets.iter().map(|target| (&target.name, graph.add_node(()))).collect();
    for (index, target) in targets.iter().enumerate() {
        for dependency in target.list_dependencies() {
            graph.add_edge(NodeIndex::new(index), NodeIndex::new(dependency), Dependency::Reads);
        }
        // A query that reads a calendar must see the days that lookups add to it.
        for calendar in target.list_replicas().filter(|input| targets[*input].get_calendar().is_some()) {
            let is_calendar_lookup = |lookup: &Lookup| lookup.dimension == calendar;
            for fact in (0..targets.len()).filter(|fact| targets[*fact].lookups.iter().any(is_calendar_lookup)) {
                graph.add_edge(NodeIndex::new(index), NodeIndex::new(fact), Dependency::Reads);
            }
        }
        let foreign_keys = target.existing.iter().flat_map(|table| &table.foreign_keys);
        for parent in foreign_keys.filter_map(|key| nodes.get(&key.parent)) {
            graph.add_edge(NodeIndex::new(index), *parent, Dependency::ForeignKey);
        }
    }
    graph
}

/// Returns each node's position in the order, or else the nodes that a cycle blocks.
/// `petgraph::algo::toposort` would neither keep the file's order nor tolerate a cycle of foreign keys.
fn rank_nodes(graph: &DependencyGraph) -> Result<Vec<usize>, BTreeSet<NodeIndex>> {
    let mut pending: BTreeSet<_> = graph.node_indices().collect();
    let mut ranks = vec![0; graph.node_count()];
    for rank in 0..graph.node_count() {
        let find_ready = |ignored: Option<Dependency>| {
            pending.iter().copied().find(|node| {
                let mut edges = graph.edges_directed(*node, Direction::Outgoing);
                edges.all(|edge| {
                    Some(*edge.weight()) == ignored || edge.target() == *node || !pending.contains(&edge.target())
                })
            })
        };
        let Some(ready) = find_ready(None).or_else(|| find_ready(Some(Dependency::ForeignKey))) else {
            return Err(pending);
        };
        pending.remove(&ready);
        ranks[ready.index()] = rank;
    }
    Ok(ranks)
}

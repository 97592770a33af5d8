//! Extends a snapshot along the foreign keys whose actions are not logged.
//!
//! Invariant: afterwards, a child that is copied has the link tables of all its ancestors copied with it, and a child
//! whose pending cascades cannot be resolved is copied.

use crate::pipeline::action::TargetState;
use crate::plan::Model;

/// The indexes of the further targets that need a snapshot, given `states`.
pub fn list_linked_snapshots(model: &Model, states: &[TargetState]) -> Vec<usize> {
    let graph = &model.cascades;
    // Whatever has a link table copied may also have hidden a cascade, such as one of a foreign key that is now dropped.
    let copied_links = model.list_link_targets().filter(|(index, _)| states[*index].needs_snapshot());
    let stale_nodes = graph.add_descendants(copied_links.map(|(_, node)| node).collect());

    let mut indexes = Vec::new();
    let mut copied_nodes = Vec::new();
    for (index, target) in model.targets.iter().enumerate() {
        if let Some(node) = graph.find_child_node(target)
            && (states[index].needs_snapshot() || stale_nodes.contains(&node))
        {
            indexes.push(index);
            copied_nodes.push(node);
        }
    }
    let linked_nodes = graph.add_ancestors(copied_nodes);
    indexes.extend(model.list_link_targets().filter(|(_, node)| linked_nodes.contains(node)).map(|(index, _)| index));
    indexes
}

//! Lists what feeds each target, for the status page's diagram.

use nightload_engine::plan::Model;
use serde::Serialize;

#[derive(Debug, Clone, Serialize)]
pub struct TableLineage {
    pub target: String,
    /// The source tables that it reads.
    pub sources: Vec<String>,
    /// The targets that its query reads.
    pub references: Vec<String>,
    /// The targets that its lookups search.
    pub dimensions: Vec<String>,
}

/// The tables of the package file, each after those that it reads.
pub fn list_lineage(model: &Model) -> Vec<TableLineage> {
    let declared_indexes = (0..model.targets.len()).filter(|index| model.targets[*index].replica.is_none());
    declared_indexes.map(|index| describe_lineage(model, index)).collect()
}

fn describe_lineage(model: &Model, target_index: usize) -> TableLineage {
    let target = &model.targets[target_index];
    let (sources, references) = model.list_named_inputs(target);
    let dimensions = target.lookups.iter().map(|lookup| model.targets[lookup.dimension].get_label(model)).collect();
    TableLineage { target: target.get_label(model), sources, references, dimensions }
}

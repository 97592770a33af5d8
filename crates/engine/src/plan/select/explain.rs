//! Says how the table of a query is maintained, and which targets it is computed from.

use std::collections::BTreeSet;

use super::block::{Block, Operation};
use super::layout::is_generated_column;
use crate::plan::{Model, Target};

pub struct QueryExplanation {
    pub is_incremental: bool,
    pub reason: String,
    /// Empty for a multiset, and for a table of at most one row.
    pub key: Vec<String>,
    /// The source tables and the targets that its text names.
    pub inputs: Vec<String>,
    /// Indexes in `Model::targets`: the hidden blocks, and then the query's own table.
    pub blocks: Vec<usize>,
}

/// The indexes of the target at `index`, of the replicas and hidden blocks that it is computed from, and of the targets
/// that those mirror. With `is_transitive`, also of what the mirrored targets are computed from.
pub fn list_upstream(targets: &[Target], index: usize, is_transitive: bool) -> BTreeSet<usize> {
    let mut upstream = BTreeSet::from([index]);
    let mut pending: Vec<_> = targets[index].list_replicas().collect();
    while let Some(input) = pending.pop() {
        if upstream.insert(input) && (is_transitive || targets[input].replica.is_some()) {
            pending.extend(targets[input].list_replicas());
        }
    }
    upstream
}

impl Model {
    /// The indexes of the targets whose changes end a batch at their commit. See `Block::ends_batch_at_commit`.
    pub fn list_batch_ending_targets(&self) -> BTreeSet<usize> {
        let ends_batch =
            |index: &usize| self.targets[*index].get_block().is_some_and(|block| block.ends_batch_at_commit);
        let mut pending: Vec<_> = (0..self.targets.len()).filter(ends_batch).collect();
        let mut indexes = BTreeSet::new();
        while let Some(index) = pending.pop() {
            if indexes.insert(index) {
                pending.extend(self.targets[index].list_dependencies());
            }
        }
        indexes
    }

    /// The names of the source tables that `target` reads, and the labels of the targets that it reads by `ref`.
    pub fn list_named_inputs(&self, target: &Target) -> (Vec<String>, Vec<String>) {
        let Some(block) = target.get_block() else {
            let sources = self.list_source_readers(target).map(|reader| reader.source.to_string());
            return (Vec::from_iter(sources.collect::<BTreeSet<_>>()), Vec::new());
        };
        let is_named =
            |other: &&Target| other.replica.is_none() && block.named_inputs.references.contains(&other.config_index);
        let references = self.targets.iter().filter(is_named).map(|other| other.get_label(self));
        (block.named_inputs.sources.iter().map(ToString::to_string).collect(), references.collect())
    }

    pub fn explain_query(&self, target_index: usize) -> QueryExplanation {
        let target = &self.targets[target_index];
        let is_own_block = |index: &usize| {
            let upstream = &self.targets[*index];
            upstream.get_block().is_some() && (upstream.replica.is_some() || *index == target_index)
        };
        let blocks: Vec<_> =
            list_upstream(&self.targets, target_index, false).into_iter().filter(is_own_block).collect();
        let list_blocks = || blocks.iter().filter_map(|index| self.targets[*index].get_block());
        let recompute_reasons: BTreeSet<_> =
            list_blocks().filter_map(|block| block.recompute_reason.as_deref()).collect();
        let is_incremental = recompute_reasons.is_empty();
        let mut reasons = if is_incremental {
            Vec::from_iter(list_blocks().filter_map(describe_block).collect::<BTreeSet<_>>())
        } else {
            Vec::from_iter(recompute_reasons)
        };
        if target.get_block().is_some_and(|block| block.ends_batch_at_commit) {
            reasons.push("it needs each source commit, so each one that changes its inputs is a batch of its own");
        }
        let (sources, references) = self.list_named_inputs(target);
        let key = target.list_key_fields().map(|field| field.column.name.clone());
        QueryExplanation {
            is_incremental,
            reason: reasons.join("; "),
            key: key.filter(|name| !is_generated_column(name)).collect(),
            inputs: [sources, references].concat(),
            blocks,
        }
    }
}

fn describe_block(block: &Block) -> Option<&'static str> {
    Some(match &block.operation {
        Operation::Rows(_) => "only the rows that a change affects are evaluated",
        Operation::Totals { .. } => "totals move by deltas",
        Operation::Groups { partition, .. } if partition.is_empty() => {
            "an aggregate without groups reads its whole input"
        }
        Operation::Groups { .. } => "aggregates evaluate the affected groups",
        Operation::Windows { .. } => "window functions evaluate the affected partitions",
        Operation::Limit { .. } => "a limit reads its rows from an index on the ordering",
        Operation::Mirror { .. } | Operation::Native { .. } => return None,
    })
}

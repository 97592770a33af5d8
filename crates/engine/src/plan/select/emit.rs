//! Turns the nodes that some query reads into blocks, each with only the columns that are read.
//!
//! Invariant: a hidden block's name is a hash of its definition and its inputs' names. So equal blocks are shared, and
//! a stored block never has to follow an edit: it is replaced by one of another name.

use std::collections::{BTreeSet, HashMap};

use nightload_core::Error;
use nightload_core::model::{Column, Normalization, TableName};
use nightload_core::sql::{Dialect, join_list};
use sqlparser::ast::Expr;

use super::block::{Block, JoinPlan, NamedInputs, NativeFragment, Operation, PartitionColumn, SortKey, encode_order};
use super::expr::{MARKER_INDEX, build_template, get_column, get_window_mut, list_columns};
use super::graph::{Definition, Graph, Join, MirrorInput, Node};
use super::layout::{Layout, ROW_HASH_COLUMN};
use super::lower::LoweredQueries;
use super::render::{JoinRenderer, SCOPE_ALIAS, SPAN_START};
use crate::plan::Input;
use crate::plan::model::Field;

/// A table of a query, before it is a target.
pub struct BlockTable {
    pub name: TableName,
    pub config_index: usize,
    pub block: Block,
    pub fields: Vec<Field>,
    pub key: Vec<usize>,
}

/// What the queries need of the replica of one source table.
pub struct SourceUse {
    pub config_index: usize,
    pub input: Input,
    pub columns: Vec<Column>,
    /// Those of `columns` that get an index.
    pub indexed_columns: Vec<Column>,
    /// The digests that are read. The source column of each is among `columns`.
    pub digests: Vec<Normalization>,
    /// The index of the `[[table]]` whose plain copy is read in place of a replica.
    pub shared_copy: Option<usize>,
}

pub struct Emitter<'a> {
    dialect: &'static dyn Dialect,
    queries: &'a LoweredQueries,
    graph: &'a Graph,
    /// For each node, the indexes of the columns that other nodes read; `None` if no query needs the node.
    read_columns: Vec<Option<BTreeSet<usize>>>,
    /// For each node that a query needs, its operation over the indexes of nodes.
    operations: Vec<Option<Operation>>,
}

impl<'a> Emitter<'a> {
    pub fn new(dialect: &'static dyn Dialect, queries: &'a LoweredQueries) -> Self {
        let graph = &queries.graph;
        let node_count = graph.nodes.len();
        let mut emitter =
            Self { dialect, queries, graph, read_columns: vec![None; node_count], operations: vec![None; node_count] };
        for root in queries.roots.values() {
            emitter.read_columns[root.node] = Some((0..graph.nodes[root.node].columns.len()).collect());
        }
        for index in (0..node_count).rev() {
            if emitter.read_columns[index].is_some() {
                let definition = prune_definition(&graph.nodes[index].definition, &emitter.list_kept_columns(index));
                emitter.mark_inputs(index, &definition);
                emitter.operations[index] = emitter.build_operation(definition);
            }
        }
        emitter
    }

    /// The columns that are read, and those that maintaining the node needs.
    fn list_kept_columns(&self, index: usize) -> Vec<usize> {
        let node = &self.graph.nodes[index];
        let mut kept = self.read_columns[index].clone().unwrap_or_default();
        kept.extend(node.key.iter().flatten());
        match &node.definition {
            Definition::Totals { group_count, .. } => kept.extend(0..=*group_count),
            Definition::Mirror { key_count, .. } => kept.extend(0..*key_count),
            Definition::Windows { partition_count, rank_range, .. } => {
                kept.extend((0..*partition_count).chain(rank_range.map(|_| node.columns.len() - 1)));
            }
            _ => {}
        }
        kept.into_iter().collect()
    }

    fn mark_inputs(&mut self, index: usize, pruned: &Definition) {
        if let Definition::Limit { input, order, .. } = pruned {
            self.read_columns[input.scans[0].node].get_or_insert_default().extend(order.iter().map(|key| key.0));
        }
        if let Definition::Mirror { input: MirrorInput::Keyless(source), .. } = pruned {
            let kept = self.list_kept_columns(index);
            self.read_columns[*source].get_or_insert_default().extend(kept);
        }
        for join in pruned.list_joins() {
            let columns = list_columns(join.list_expressions());
            for scan in &join.scans {
                let own = columns.iter().filter(|column| column.alias == scan.alias && column.index != MARKER_INDEX);
                self.read_columns[scan.node].get_or_insert_default().extend(own.map(|column| column.index));
            }
        }
    }

    /// A mirror of a `[[table]]` gets the input `node count + config index`.
    fn build_operation(&self, definition: Definition) -> Option<Operation> {
        let render = |join: &Join| JoinRenderer { dialect: self.dialect, graph: self.graph, join }.render_plan();
        let render_all = |joins: &[Join]| joins.iter().map(render).collect::<Vec<JoinPlan>>();
        let list_partition = |join: &Join, count: usize| {
            let renderer = JoinRenderer { dialect: self.dialect, graph: self.graph, join };
            let describe = |value: &Expr| {
                let name = renderer.locate_column(get_column(value)?).name;
                Some(PartitionColumn { name, is_nullable: self.graph.is_nullable(join, value) })
            };
            join.values[..count].iter().filter_map(describe).collect()
        };
        Some(match definition {
            Definition::Source { .. } => return None,
            Definition::Rows(branches) => Operation::Rows(render_all(&branches)),
            Definition::Totals { inputs, input_columns, group_count, terms } => {
                Operation::Totals { inputs: render_all(&inputs), input_columns, group_count, terms }
            }
            Definition::Groups { input, group_count } => {
                Operation::Groups { partition: list_partition(&input, group_count), input: render(&input) }
            }
            Definition::Windows { input, partition_count, rank_range } => Operation::Windows {
                partition: list_partition(&input, partition_count),
                scoped_values: render(&self.partition_by_commit(input.clone())).values,
                input: render(&input),
                rank_range,
            },
            Definition::Limit { input, order, range, .. } => Operation::Limit {
                order: self.name_sort_keys(input.scans[0].node, &order),
                input: render(&input),
                range,
            },
            Definition::Mirror { input: MirrorInput::Keyless(input), columns, .. } => {
                Operation::Mirror { input, columns }
            }
            Definition::Mirror { input: MirrorInput::Target(config_index), columns, .. } => {
                Operation::Mirror { input: self.graph.nodes.len() + config_index, columns }
            }
            Definition::Native { fragments, columns } => {
                let render_fragment = |fragment| match fragment {
                    NativeFragment::Text(text) => NativeFragment::Text(text),
                    NativeFragment::Input(join, names) => NativeFragment::Input(render(&join), names),
                };
                Operation::Native { fragments: fragments.into_iter().map(render_fragment).collect(), columns }
            }
        })
    }

    fn partition_by_commit(&self, mut input: Join) -> Join {
        let commit = format!("{SCOPE_ALIAS}.{}", self.dialect.quote_identifier(SPAN_START));
        for window in input.values.iter_mut().filter_map(get_window_mut) {
            window.partition_by.push(build_template(&commit, []));
        }
        input
    }

    /// `order`, by the columns of the node at `index`. In a multiset, the hash of the row breaks ties.
    fn name_sort_keys(&self, index: usize, order: &[(usize, bool)]) -> Vec<SortKey> {
        let node = &self.graph.nodes[index];
        let named_keys =
            order.iter().map(|(column, is_descending)| (&*node.columns[*column].column.name, *is_descending));
        let keys = named_keys.chain(node.key.is_none().then_some((ROW_HASH_COLUMN, false)));
        keys.map(|(name, is_descending)| SortKey { name: name.to_owned(), is_descending }).collect()
    }

    /// See `Block::sort_index`.
    fn find_sort_index(&self, index: usize) -> Vec<SortKey> {
        let order = self.graph.nodes[index..].iter().find_map(|reader| match &reader.definition {
            Definition::Limit { input, order, is_indexed: true, .. } if input.scans[0].node == index => Some(order),
            _ => None,
        });
        order.map(|order| self.name_sort_keys(index, order)).unwrap_or_default()
    }

    /// The names of the columns of the node at `index` that other nodes seek by.
    fn list_indexed_names(&self, index: usize) -> Vec<&str> {
        let operations =
            self.operations.iter().zip(&self.graph.nodes).filter(|(_, node)| node.recompute_reason.is_none());
        let seeks = operations.filter_map(|(operation, _)| operation.as_ref()).flat_map(Operation::list_seeks);
        seeks.filter(|(input, _)| *input == index).flat_map(|(_, columns)| columns).map(|(name, _)| name).collect()
    }

    /// In the order in which `emit_blocks` expects their replicas. `per_commit_queries` has the indexes of the
    /// `[[table]]` entries that need each commit.
    pub fn list_sources(&self, per_commit_queries: &[usize]) -> Vec<SourceUse> {
        let needs_versions = self.mark_versioned_nodes(per_commit_queries);
        let mut sources = Vec::new();
        for (index, node) in self.graph.nodes.iter().enumerate() {
            let (Definition::Source { input, origins }, Some(read)) = (&node.definition, &self.read_columns[index])
            else {
                continue;
            };
            let read_origins = || read.iter().filter_map(|column| origins[*column].as_ref());
            let columns: Vec<_> = read_origins().map(|origin| input.table.columns[origin.index].clone()).collect();
            let indexed_names = self.list_indexed_names(index);
            let is_indexed = |column: &&Column| indexed_names.contains(&column.name.as_str());
            let stored_columns: Vec<_> = read.iter().map(|column| &node.columns[*column].column).collect();
            let shared_copy = self.queries.shared_copies.iter().find(|copy| {
                !needs_versions[index] && copy.can_serve(self.dialect, input, &stored_columns, &indexed_names)
            });
            sources.push(SourceUse {
                config_index: node.config_index,
                input: Input::clone(input),
                indexed_columns: columns.iter().filter(is_indexed).cloned().collect(),
                columns,
                digests: read_origins().filter_map(|origin| origin.normalization.clone()).collect(),
                shared_copy: shared_copy.map(|copy| copy.config_index),
            });
        }
        sources
    }

    /// For each node, whether a reader needs its rows as of a commit, or as they were before the batch.
    fn mark_versioned_nodes(&self, per_commit_queries: &[usize]) -> Vec<bool> {
        let mut is_per_commit = vec![false; self.graph.nodes.len()];
        for root in per_commit_queries.iter().filter_map(|config_index| self.queries.find_root(*config_index)) {
            is_per_commit[root.node] = true;
        }
        let mut needs_versions = vec![false; is_per_commit.len()];
        for (index, operation) in self.operations.iter().enumerate().rev() {
            for join in operation.iter().flat_map(Operation::list_joins) {
                let follows_left_join = join.has_left_scan() && self.graph.nodes[index].recompute_reason.is_none();
                for scan in &join.scans {
                    is_per_commit[scan.input] |= is_per_commit[index];
                    needs_versions[scan.input] |= is_per_commit[index] || follows_left_join;
                }
            }
        }
        needs_versions
    }

    /// Returns the table of each query, and the hidden blocks. `names` are those of the `[[table]]` entries and the
    /// replicas, which the hidden blocks follow. `replicas` has the index among them of each of `list_sources`.
    pub fn emit_blocks(
        &self,
        mut names: Vec<TableName>,
        replicas: &[usize],
        build_name: impl Fn(&str) -> TableName,
    ) -> (Vec<BlockTable>, Vec<BlockTable>) {
        let mut target_indexes: Vec<_> = self.graph.nodes.iter().map(|_| usize::MAX).chain(0..names.len()).collect();
        let mut replicas = replicas.iter();
        let mut hidden_indexes = HashMap::new();
        let mut roots = Vec::new();
        let mut hidden = Vec::new();
        for (index, node) in
            self.graph.nodes.iter().enumerate().filter(|(index, _)| self.read_columns[*index].is_some())
        {
            let Some(mut operation) = self.operations[index].clone() else {
                target_indexes[index] = replicas.next().copied().unwrap_or(usize::MAX);
                continue;
            };
            operation.renumber_inputs(&target_indexes);
            if let Some(root) = self.queries.roots.get(&node.config_index).filter(|root| root.node == index) {
                let block = Block {
                    has_derived_key: root.has_derived_key,
                    named_inputs: root.named_inputs.clone(),
                    duplicate_key_error: root.duplicate_key_error.clone(),
                    ..self.build_block(index, operation, &root.layout, &names)
                };
                roots.push(build_table(names[node.config_index].clone(), node, block, root.layout.clone()));
                continue;
            }
            let layout = self.build_hidden_layout(index);
            let block = self.build_block(index, operation, &layout, &names);
            let name = build_name(&block.fingerprint);
            target_indexes[index] = *hidden_indexes.entry(name.clone()).or_insert_with(|| {
                names.push(name.clone());
                hidden.push(build_table(name, node, block, layout));
                names.len() - 1
            });
        }
        (roots, hidden)
    }

    fn build_block(&self, index: usize, operation: Operation, layout: &Layout, names: &[TableName]) -> Block {
        let node = &self.graph.nodes[index];
        let sort_index = self.find_sort_index(index);
        let inputs = join_list(operation.list_inputs(), |input| names[input].to_string());
        let fields = join_list(&layout.fields, |field| {
            let Column { name, native, nullable, collation, .. } = &field.column;
            format!("{name} {native} {nullable} {} {}", collation.as_deref().unwrap_or_default(), field.is_tracked)
        });
        let key = join_list(&layout.key, usize::to_string);
        let definition = format!("{}\n{inputs}\n{fields}\n{key}\n{}", operation.encode(), encode_order(&sort_index));
        Block {
            fingerprint: format!("{:016x}", xxhash_rust::xxh3::xxh3_64(definition.as_bytes())),
            recompute_reason: node.recompute_reason.clone().filter(|_| !operation.list_inputs().is_empty()),
            operation,
            value_count: self.list_kept_columns(index).len(),
            is_per_commit: false,
            ends_batch_at_commit: false,
            sort_index,
            named_inputs: NamedInputs::default(),
            is_multiset: node.key.is_none(),
            has_derived_key: true,
            duplicate_key_error: Error::setup(
                "a query reads {n} keys that differ in the source, and that the warehouse takes for equal",
                "make those keys differ in more than letter case or trailing spaces, and run `nightload reload`",
            ),
        }
    }

    fn build_hidden_layout(&self, index: usize) -> Layout {
        let node = &self.graph.nodes[index];
        let kept = self.list_kept_columns(index);
        let find_position = |column: &usize| kept.iter().position(|other| other == column);
        let key: Option<Vec<_>> = node.key.as_ref().map(|key| key.iter().filter_map(find_position).collect());
        let values = kept.iter().map(|column| node.columns[*column].column.clone()).collect();
        let mut layout = Layout::new(self.dialect, values, key.as_deref(), true);
        let sort_index = self.find_sort_index(index);
        let mut indexed_names = self.list_indexed_names(index);
        indexed_names.extend(sort_index.iter().map(|key| key.name.as_str()));
        let partition_count = self.operations[index].as_ref().map_or(0, |operation| operation.list_partition().len());
        for (position, field) in layout.fields.iter_mut().enumerate() {
            if position < partition_count || indexed_names.contains(&field.column.name.as_str()) {
                field.column =
                    Column { nullable: field.column.nullable, ..self.dialect.map_column(&field.column, true) };
            }
        }
        // A count that only decides whether its group exists is no change for the readers.
        if let Definition::Totals { group_count, .. } = node.definition {
            layout.fields[group_count].is_tracked =
                self.read_columns[index].iter().flatten().any(|read| *read == group_count);
        }
        layout
    }
}

fn build_table(name: TableName, node: &Node, block: Block, layout: Layout) -> BlockTable {
    BlockTable { name, config_index: node.config_index, block, fields: layout.fields, key: layout.key }
}

/// `definition` with only the columns at the indexes `kept`.
fn prune_definition(definition: &Definition, kept: &[usize]) -> Definition {
    fn retain<T: Clone>(items: &mut Vec<T>, kept: impl IntoIterator<Item = usize>) {
        *items = kept.into_iter().map(|index| items[index].clone()).collect();
    }
    let mut pruned = definition.clone();
    let indexes = kept.iter().copied();
    match &mut pruned {
        Definition::Source { .. } => {}
        Definition::Rows(branches) => branches.iter_mut().for_each(|join| retain(&mut join.values, indexes.clone())),
        Definition::Totals { group_count, terms, .. } => {
            retain(terms, indexes.filter_map(|index| index.checked_sub(*group_count)))
        }
        Definition::Groups { input, .. } | Definition::Windows { input, .. } | Definition::Limit { input, .. } => {
            retain(&mut input.values, indexes);
        }
        Definition::Mirror { columns, .. } | Definition::Native { columns, .. } => retain(columns, indexes),
    }
    pruned
}

//! Evaluates a data flow symbolically, from a destination back to its sources.
//!
//! Invariant: each component on the way is translated exactly, or adds a review note or a blocker.

use super::data_type::TypeFamily;
use super::graph::{DataFlow, Node, OutputId, Port};
use super::relation::{Relation, Value, quote_identifier};
use super::scalar::{Caveats, Scalar};
use super::source_query::{Namespace, SourceQuery};
use crate::ssis::flow::{TableLocation, eq_ignore_case};

/// A component is evaluated once for each path through it, and paths that fork and merge multiply.
const MAX_EVALUATIONS: usize = 2000;
const MAX_PATH_LENGTH: usize = 200;

/// A Lookup, which returns one row even if several match.
pub struct LookupUse {
    pub component_name: String,
    /// The reference table, if all its rows are read.
    pub table: Option<TableLocation>,
    pub key: Vec<String>,
}

/// What was learned about a load, apart from its rows.
#[derive(Default)]
pub struct Findings {
    /// What the user should check.
    pub review: Vec<String>,
    /// The reasons that the table cannot be enabled.
    pub blockers: Vec<String>,
    /// Indexes in `Inventory::steps`.
    pub steps: Vec<usize>,
    pub tables: Vec<TableLocation>,
    pub common_tables: Vec<(String, String)>,
    pub lookups: Vec<LookupUse>,
    /// The target's columns by which SSIS finds the rows that it has loaded before.
    pub key: Vec<String>,
    /// The index of the Slowly Changing Dimension node that the rows pass.
    pub dimension_node: Option<usize>,
    /// Only rows that the target lacks are inserted.
    pub inserts_only_new_rows: bool,
    /// Rows that the source lacks are deleted.
    pub deletes_missing_rows: bool,
    /// The rows are those that a component has rejected.
    pub reads_error_output: bool,
}

impl Findings {
    /// Adds what another branch of a union reads and needs.
    pub fn extend(&mut self, other: Self) {
        self.review.extend(other.review);
        self.blockers.extend(other.blockers);
        self.steps.extend(other.steps);
        self.tables.extend(other.tables);
        self.common_tables.extend(other.common_tables);
        self.lookups.extend(other.lookups);
    }
}

pub struct Translator<'a> {
    pub flow: &'a DataFlow,
    pub namespace: &'a Namespace<'a>,
    pub target: &'a TableLocation,
    pub findings: Findings,
    evaluation_count: usize,
    path_length: usize,
}

/// The alias of the table that the node at `node_index` adds to a FROM clause.
pub fn format_alias(node_index: usize) -> String {
    format!("t{}", node_index + 1)
}

impl<'a> Translator<'a> {
    pub fn new(flow: &'a DataFlow, namespace: &'a Namespace<'a>, target: &'a TableLocation) -> Self {
        Self { flow, namespace, target, findings: Findings::default(), evaluation_count: 0, path_length: 0 }
    }

    pub fn add_blocker(&mut self, node: &Node, reason: &str) {
        self.findings.blockers.push(format!("`{}` {reason}", node.name));
    }

    pub fn add_caveats(&mut self, node: &Node, caveats: Caveats) {
        self.findings.review.extend(caveats.into_iter().map(|caveat| format!("`{}` {caveat}", node.name)));
    }

    /// The rows that arrive at `input`, which is a port of `node`.
    pub fn evaluate_input(&mut self, node: &Node, input: Option<&Port>) -> Relation {
        self.findings.steps.push(node.step);
        self.evaluation_count += 1;
        let Some(upstream) = input.and_then(|input| input.upstream) else {
            self.add_blocker(node, "has no input");
            return Relation::default();
        };
        if self.evaluation_count > MAX_EVALUATIONS || self.path_length == MAX_PATH_LENGTH {
            self.findings.blockers.push("the data flow has a loop, or too many paths to follow".to_owned());
            return Relation::default();
        }
        self.path_length += 1;
        let relation = self.evaluate_output(upstream);
        self.path_length -= 1;
        relation
    }

    fn evaluate_output(&mut self, id: OutputId) -> Relation {
        let node = &self.flow.nodes[id.node];
        let output = &node.outputs[id.output];
        if node.class == "Lookup" {
            return self.evaluate_lookup(id);
        }
        self.findings.reads_error_output |= output.is_error_output;
        match node.class.as_str() {
            "MergeJoin" => return self.evaluate_merge_join(id),
            "UnionAll" => return self.evaluate_union(id),
            _ if node.inputs.is_empty() => return self.evaluate_source(id),
            _ => {}
        }
        let input = self.evaluate_input(node, node.inputs.first());
        match node.class.as_str() {
            "RowCount" | "Multicast" | "OLEDBCommand" => input,
            "DerivedColumn" | "DataConvert" | "CopyMap" | "CharacterMap" => self.compute_columns(id, input),
            "ConditionalSplit" => self.filter_rows(id, input),
            "Sort" => self.sort_rows(id, input),
            "Aggregate" => self.aggregate_rows(id, input),
            "SCD" => self.route_dimension_rows(id, input),
            class => {
                self.add_blocker(node, &format!("is a component of the kind {class}, which has no translation"));
                input
            }
        }
    }

    /// The query of a source or a Lookup. If it has none, a placeholder takes its place.
    pub fn translate_access(&mut self, node: &Node) -> SourceQuery {
        let access = node.access.as_ref().map_err(|reason| format!("cannot be read: {reason}"));
        access.and_then(|access| self.namespace.translate_access(access)).unwrap_or_else(|reason| {
            let table_factor = quote_identifier(&node.name);
            let blockers = vec![format!("{reason}; write its SELECT in place of {table_factor}")];
            SourceQuery { table_factor, blockers, ..SourceQuery::default() }
        })
    }

    /// Whether `query` reads the table that is being loaded, and no other.
    pub fn reads_only_target(&self, query: &SourceQuery) -> bool {
        !query.tables.is_empty() && query.tables.iter().all(|table| table == self.target)
    }

    /// Records what `query`, which `node` reads, depends on.
    pub fn add_dependencies(&mut self, node: &Node, query: &SourceQuery) {
        query.blockers.iter().for_each(|reason| self.add_blocker(node, reason));
        self.findings.tables.extend(query.tables.iter().cloned());
        self.findings.common_tables.extend(query.common_tables.iter().cloned());
    }

    fn evaluate_source(&mut self, id: OutputId) -> Relation {
        let node = &self.flow.nodes[id.node];
        self.findings.steps.push(node.step);
        let query = self.translate_access(node);
        let alias = format_alias(id.node);
        let is_stored = self.reads_only_target(&query);
        if !is_stored {
            self.add_dependencies(node, &query);
        }
        let mut relation =
            Relation { from: vec![format!("{} AS {alias}", query.table_factor)], is_stored, ..Relation::default() };
        for column in &node.outputs[id.output].columns {
            let value = match is_stored {
                true => Value::Stored(column.external_name.clone()),
                false => read_query_column(&query, &alias, &column.external_name, column.data_type.family),
            };
            relation.values.insert(column.lineage_id.clone(), value);
        }
        relation
    }

    /// Returns the SQL of `value`. If it has none, adds a blocker that names `user`.
    pub fn require_sql(&mut self, user: &str, value: Value) -> Scalar {
        let reason = match value {
            Value::Sql(scalar) => return scalar,
            Value::LoadTime => "it is the time of the load".to_owned(),
            Value::Stored(_) => "it is computed from the table's own rows".to_owned(),
            Value::Unsupported(reason) => reason,
        };
        self.findings.blockers.push(format!("{user} has no translation: {reason}"));
        Scalar::new("NULL".to_owned(), TypeFamily::Other)
    }
}

pub fn read_query_column(query: &SourceQuery, alias: &str, column_name: &str, family: TypeFamily) -> Value {
    if query.clock_columns.iter().any(|name| eq_ignore_case(name, column_name)) {
        return Value::LoadTime;
    }
    Value::Sql(Scalar::new(format!("{alias}.{}", quote_identifier(column_name)), family))
}

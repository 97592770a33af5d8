//! Lowers the syntax trees of a package's queries to one `Graph`. Each submodule adds the methods of one concern.
//!
//! Invariant: the warehouse has described the SQL of every node, so a query that is lowered can be evaluated.

mod aggregate;
mod aliases;
mod collated_keys;
mod from;
mod limit;
mod mentions;
mod named_comparisons;
mod named_decimals;
mod named_types;
mod names;
mod native;
mod query;
mod root;
mod select;
mod shared_copy;
mod store;
mod subquery;
mod tables;
mod totals;
mod types;
mod window;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use nightload_core::model::{Column, TableName};
use nightload_core::sql::{Dialect, FunctionKind};
use nightload_core::{Error, Result};

use self::mentions::Mentions;
pub use self::root::Root;
pub use self::shared_copy::SharedCopy;
use super::block::NamedInputs;
use super::collation::Collator;
use super::expr::{build_column, replace_columns};
use super::graph::{Graph, Join, Scan};
use crate::config::{Diagnostics, Package};
use crate::plan::{DeclaredTypes, Input, QueryText, Target};

/// Each CTE and alias is expanded where it is used, so a short query can have a huge expansion.
const MAX_EXPANDED_NODES: usize = 100_000;
const MAX_BLOCKS_PER_QUERY: usize = 500;

/// What lowering needs to know of the package and the warehouse.
pub struct QueryCatalog<'a> {
    pub package: &'a Package,
    pub dialect: &'static dyn Dialect,
    pub diagnostics: &'a Diagnostics,
    pub declared_types: &'a DeclaredTypes,
    /// By the index of the `[[table]]`.
    pub texts: &'a BTreeMap<usize, QueryText>,
    pub function_kinds: &'a HashMap<String, FunctionKind>,
    /// The target of each `[[table]]`. That of a query has only its name and its metadata columns.
    pub targets: &'a [Target],
    /// The indexes of the `[[table]]` entries that a lookup reads.
    pub dimensions: &'a HashSet<usize>,
    /// How each source table is read, by the index of a `[[table]]` and the text that names it in that query.
    pub inputs: &'a HashMap<(usize, String), Input>,
    pub warehouse_schema: &'a str,
}

/// Returns the columns of a query, or `Err` inside `Ok` if the warehouse rejects its text.
pub type DescribeQuery<'a> = dyn FnMut(&str) -> Result<Result<Vec<Column>>> + 'a;

#[derive(Default)]
pub struct LoweredQueries {
    pub(super) graph: Graph,
    /// By the index of the `[[table]]`, for each query that has no error.
    pub(super) roots: BTreeMap<usize, Root>,
    pub shared_copies: Vec<SharedCopy>,
}

impl LoweredQueries {
    pub fn find_root(&self, config_index: usize) -> Option<&Root> {
        self.roots.get(&config_index)
    }
}

/// Why a part of a query was not lowered.
pub enum Failure {
    /// It is to be recomputed as the user wrote it, for this reason.
    Unsupported(String),
    /// The same, but this is the error if the warehouse rejects the user's text too.
    Unresolved(Error),
    /// An error in the query, with its line.
    Invalid(Error),
    /// An error that the diagnostics have already.
    Reported,
    /// The warehouse did not answer.
    Connection(Error),
}

type Lowered<T> = Result<T, Failure>;

fn unsupported<T>(construct: impl std::fmt::Display) -> Lowered<T> {
    Err(Failure::Unsupported(format!("{construct} has no incremental form")))
}

/// The result of a query: the rows of all branches.
#[derive(Clone)]
struct Relation {
    branches: Vec<Join>,
    names: Vec<String>,
}

/// The CTEs that are in scope, innermost last. A recursive one is `None` within its own definition.
type Ctes = Vec<(String, Option<Rc<Relation>>)>;

struct Lowerer<'a> {
    catalog: &'a QueryCatalog<'a>,
    describe_query: &'a mut DescribeQuery<'a>,
    graph: Graph,
    /// `None` for a query that has an error.
    roots: BTreeMap<usize, Option<Root>>,
    /// The indexes of the `[[table]]` entries that are being lowered. Each reads the next by `ref`.
    open_queries: Vec<usize>,
    /// By the index of the `[[table]]`.
    named_inputs: HashMap<usize, NamedInputs>,
    source_nodes: HashMap<(TableName, String), usize>,
    /// The node that has one row and no columns.
    unit_node: Option<usize>,
    /// By the index of the `[[table]]`.
    mentions: HashMap<usize, Mentions>,
    /// The number of enclosing subqueries that may be correlated.
    subquery_depth: usize,
    /// Of the current query.
    expanded_node_count: usize,
}

/// Records each error of a query in the diagnostics, and continues.
pub fn lower_queries(catalog: &QueryCatalog<'_>, describe_query: &mut DescribeQuery<'_>) -> Result<LoweredQueries> {
    let mut lowerer = Lowerer {
        catalog,
        describe_query,
        graph: Graph::default(),
        roots: BTreeMap::new(),
        open_queries: Vec::new(),
        named_inputs: HashMap::new(),
        source_nodes: HashMap::new(),
        unit_node: None,
        mentions: catalog.texts.iter().map(|(index, text)| (*index, Mentions::collect(&text.query))).collect(),
        subquery_depth: 0,
        expanded_node_count: 0,
    };
    for config_index in catalog.texts.keys() {
        lowerer.lower_table(*config_index)?;
    }
    let roots = lowerer.roots.into_iter().filter_map(|(config_index, root)| Some((config_index, root?))).collect();
    Ok(LoweredQueries { graph: lowerer.graph, roots, shared_copies: Vec::new() })
}

impl Lowerer<'_> {
    /// Gives `roots` an entry for the `[[table]]`, unless it has one.
    fn lower_table(&mut self, config_index: usize) -> Result<()> {
        if self.roots.contains_key(&config_index) {
            return Ok(());
        }
        self.open_queries.push(config_index);
        let outer_node_count = std::mem::take(&mut self.expanded_node_count);
        let outer_depth = std::mem::take(&mut self.subquery_depth);
        let root = match self.lower_root() {
            Ok(root) => Some(root),
            Err(failure) => {
                let error = match failure {
                    Failure::Connection(error) => return Err(error),
                    Failure::Invalid(error) | Failure::Unresolved(error) => Some(error),
                    Failure::Unsupported(reason) => Some(self.locate_error(0, Error::setup(reason, "correct the SQL"))),
                    Failure::Reported => None,
                };
                self.catalog.diagnostics.invalidate_table(config_index);
                error.into_iter().for_each(|error| self.catalog.diagnostics.add_error(error));
                None
            }
        };
        self.expanded_node_count = outer_node_count;
        self.subquery_depth = outer_depth;
        self.open_queries.pop();
        self.roots.insert(config_index, root);
        Ok(())
    }

    fn get_config_index(&self) -> usize {
        self.open_queries.last().copied().unwrap_or_default()
    }

    fn get_named_inputs(&mut self) -> &mut NamedInputs {
        self.named_inputs.entry(self.get_config_index()).or_default()
    }

    /// `line` is within the current query; 0 if it is not known.
    fn locate_error(&self, line: u64, error: Error) -> Error {
        self.catalog.package.locate_table(self.get_config_index()).add_query_location(line, error)
    }

    fn reject<T>(&self, line: u64, cause: impl std::fmt::Display, remedy: &str) -> Lowered<T> {
        Err(Failure::Invalid(self.locate_error(line, Error::setup(cause, remedy))))
    }

    /// Makes an error of `result` one of the current query.
    fn locate_failure<T>(&self, result: Result<T>) -> Lowered<T> {
        result.map_err(|error| Failure::Invalid(self.locate_error(0, error)))
    }

    fn get_mentions(&self) -> &Mentions {
        &self.mentions[&self.get_config_index()]
    }

    fn get_collator(&self) -> Collator<'_> {
        Collator { dialect: self.catalog.dialect, types: &self.graph }
    }

    fn count_expansion(&mut self, node_count: usize) -> Lowered<()> {
        self.expanded_node_count += node_count;
        if self.expanded_node_count <= MAX_EXPANDED_NODES {
            return Ok(());
        }
        let cause = format!("with its CTEs and aliases expanded, the query has more than {MAX_EXPANDED_NODES} terms");
        self.reject(0, cause, "split it into several tables, joined by `ref`")
    }

    fn create_scan(&mut self, node: usize) -> Scan {
        self.graph.scanned_nodes.push(node);
        Scan { alias: self.graph.scanned_nodes.len() - 1, node, on: None }
    }

    /// A copy of `join` that can be part of one query with it.
    fn copy_join(&mut self, join: &Join) -> Lowered<Join> {
        let mut copy = join.clone();
        let mut aliases = HashMap::new();
        for scan in &mut copy.scans {
            let alias = self.create_scan(scan.node).alias;
            aliases.insert(std::mem::replace(&mut scan.alias, alias), alias);
        }
        let mut column_count = 0;
        for expr in copy.list_expressions_mut() {
            replace_columns(expr, |column| {
                column_count += 1;
                aliases.get(&column.alias).map(|alias| build_column(*alias, column.index))
            });
        }
        self.count_expansion(column_count)?;
        Ok(copy)
    }
}

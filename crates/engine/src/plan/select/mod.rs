//! Lowers a `query` to blocks: tables that each apply one operation to replicas or to other blocks.
//!
//! `lower` turns the syntax tree into a `Graph`, and `emit` turns the nodes that are read into `Block`s. Subqueries,
//! set operations, full joins, grouping sets and DISTINCT ON are all rewritten to the few operations of `block::Operation`.
//!
//! Invariant: the last block of a query has exactly the query's rows. A part that cannot be rewritten is kept as the
//! user wrote it, and recomputed.

mod block;
mod collation;
mod decimal_keys;
mod emit;
mod enums;
mod explain;
mod expr;
mod graph;
mod join_order;
mod keys;
mod layout;
mod lower;
mod render;
mod source_type;

pub use block::{
    Block, Condition, Equality, JoinPlan, KeyForm, NativeFragment, Operation, PartitionColumn, SortKey, get_scan_alias,
};
pub use emit::{BlockTable, Emitter, SourceUse};
pub use explain::{QueryExplanation, list_upstream};
pub use join_order::JoinStep;
pub use layout::{MARKER_COLUMN, ROW_HASH_COLUMN, is_generated_column};
pub use lower::{DescribeQuery, LoweredQueries, QueryCatalog, SharedCopy, lower_queries};
pub use render::{SCOPE_ALIAS, SPAN_START, compare_null_safely};

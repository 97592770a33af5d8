//! The model of a package: its targets, and the operator plan of each derived table.
//!
//! Invariant: everything here is a pure function of the package file, the catalogs and the stored metadata.

pub mod bind;
mod calendar;
mod cascades;
mod clock_literals;
mod declared;
mod expression;
mod fingerprint;
mod history_source;
mod hook_analysis;
mod hooks;
mod masks;
mod metadata_columns;
pub mod model;
mod operands;
mod order;
mod query;
mod query_text;
mod reference_limits;
pub mod renames;
pub mod select;
mod seventh_digit;
mod source_calls;
mod source_columns;
mod source_groups;
mod spellings;
mod table_metadata;
#[cfg(test)]
mod tests;

pub use calendar::{Calendar, parse_day};
pub use declared::DeclaredTypes;
pub use expression::{Expression, build_not_incremental_error};
pub use history_source::{Archive, HistorySource};
pub use hook_analysis::HookAnalyzer;
pub use hooks::check_hook;
pub use metadata_columns::{MetadataColumns, MetadataRole};
pub use model::{Input, Lookup, Model, Origin, Target};
pub use operands::adapt_expressions;
pub use query::{Clause, ColumnReference, JoinCondition, KeyJoin, NodeId, Operator, QueryPlan, Scan, ScanId};
pub use query_text::{QueryText, get_ref_name, list_query_sources};
pub use seventh_digit::split_seventh_digits;
pub use source_columns::{SourceColumn, find_rename_candidates};
pub use source_groups::SourceSet;
pub use table_metadata::{ColumnMetadata, TableMetadata};

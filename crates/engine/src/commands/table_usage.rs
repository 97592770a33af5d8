//! Describes the tables that a package's largest transactions use, so that a connector can estimate their locks.
//!
//! Invariant: the counts do not depend on the kind of database.

use nightload_core::connector::TableUsage;
use nightload_core::model::Table;

use crate::plan::{Model, Target};

/// A snapshot table and a staging table.
const DIRECT_TEMPORARY_TABLE_COUNT: usize = 2;
const DERIVED_TEMPORARY_TABLE_COUNT: usize = 5;

/// The tables of a snapshot, which reads every table of `source_name` in one transaction.
pub fn list_source_usage(model: &Model, source_name: &str) -> Vec<TableUsage> {
    let describe_table = |table: &Table| TableUsage {
        columns: table.columns.clone(),
        index_count: table.indexes.len(),
        temporary_table_count: 0,
    };
    model
        .list_source_tables()
        .into_iter()
        .filter(|table| table.name.source_name == source_name)
        .map(describe_table)
        .collect()
}

/// The tables of a transaction that writes every target, such as a `reload`.
pub fn list_warehouse_usage(model: &Model) -> Vec<TableUsage> {
    model.targets.iter().map(describe_target).collect()
}

fn describe_target(target: &Target) -> TableUsage {
    let planned_index_count = 1 + usize::from(target.metadata_columns.surrogate_key.is_some()) + target.lookups.len();
    let existing_index_count = target.existing.as_ref().map_or(0, |table| table.indexes.len());
    let base_count =
        if target.get_input().is_none() { DERIVED_TEMPORARY_TABLE_COUNT } else { DIRECT_TEMPORARY_TABLE_COUNT };
    TableUsage {
        columns: target.list_field_columns(),
        index_count: existing_index_count.max(planned_index_count),
        // History adds a table of versions, and hooks add `{changes}`.
        temporary_table_count: base_count + usize::from(target.history) + usize::from(target.has_hooks()),
    }
}

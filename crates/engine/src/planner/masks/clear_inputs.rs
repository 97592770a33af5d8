//! Records the source columns whose clear values each warehouse column was computed from, and rejects a later mask on one.
//!
//! Invariant: an input stays recorded for as long as a row can have a value from it: in a column that is no longer
//! written, in a closed version or in a flagged row.

use std::collections::BTreeSet;

use nightload_core::model::{Column, TableName};
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use crate::config::{DeletePolicy, Package};
use crate::plan::{Model, TableMetadata, Target};
use crate::planner::Plan;
use crate::state::TableMetadataMap;

/// The entry of `TableMetadata::clear_inputs` for each written column of a `query`.
const EVERY_COLUMN: &str = "*";

/// Source tables, each with the name of a column.
type Inputs = BTreeSet<(TableName, String)>;

pub fn record_clear_inputs(plan: &mut Plan, stored: &TableMetadataMap) {
    for (target, table) in plan.model.targets.iter().zip(&mut plan.tables) {
        if target.replica.is_some() {
            continue;
        }
        let metadata = &mut table.metadata;
        record_current_inputs(&plan.model, target, metadata);
        let Some(loaded) = stored.get(&target.name).filter(|_| !table.is_replaced) else { continue };
        for column in list_retaining_columns(target) {
            let mut inputs = get_clear_inputs(metadata, &column.name);
            inputs.extend(get_clear_inputs(loaded, &column.name));
            set_clear_inputs(metadata, &column.name, inputs);
        }
    }
}

/// Rejects a mask on a source column whose clear values the table of `target` has retained.
pub fn require_no_masked_input(package: &Package, target: &Target, stored: &TableMetadata) -> Result<()> {
    let rules = package.list_mask_rules();
    if rules.is_empty() || target.replica.is_some() {
        return Ok(());
    }
    let is_masked = |(table, name): &(TableName, String)| {
        rules.iter().find(|rule| rule.pattern.matches_column(table, name)).is_some_and(|rule| rule.kind.is_some())
    };
    let mut columns = Vec::new();
    let mut masked_inputs = Inputs::new();
    for column in list_retaining_columns(target) {
        let inputs: Inputs = get_clear_inputs(stored, &column.name).into_iter().filter(is_masked).collect();
        columns.extend((!inputs.is_empty()).then_some(column));
        masked_inputs.extend(inputs);
    }
    if columns.is_empty() {
        return Ok(());
    }
    let names = join_list(&columns, |column| format!("`{}`", column.name));
    let inputs = join_list(&masked_inputs, |(table, name)| format!("`{name}` of {table}"));
    let target_name = &target.name;
    Err(Error::setup(
        format!("{target_name} still has values in {names} that were computed from {inputs} before it was masked"),
        format!(
            "drop {names} in the warehouse, or discard the history with `nightload reload --replace {target_name}`"
        ),
    ))
}

/// The existing columns that have values which a reconciliation does not overwrite.
fn list_retaining_columns(target: &Target) -> impl Iterator<Item = &Column> {
    let keeps_old_rows = target.history || target.deletes != DeletePolicy::Hard;
    let is_written = |column: &Column| {
        target.fields.iter().any(|field| field.is_stored && field.column.name.eq_ignore_ascii_case(&column.name))
    };
    target.existing.iter().flat_map(|table| &table.columns).filter(move |column| keeps_old_rows || !is_written(column))
}

fn record_current_inputs(model: &Model, target: &Target, metadata: &mut TableMetadata) {
    let describe_input = |reader: &Target, column: &Column| {
        let original = column.get_original();
        original.mask.is_none().then(|| (reader.source.clone(), original.name.clone()))
    };
    if target.get_block().is_some() {
        let mut inputs = Inputs::new();
        for reader in model.list_source_readers(target) {
            inputs.extend(reader.fields.iter().filter_map(|field| describe_input(reader, &field.source_column)));
        }
        metadata.clear_inputs.insert(EVERY_COLUMN.to_owned(), inputs);
    }
    let Some(query) = target.get_query() else { return };
    for (field, value) in target.fields.iter().zip(query.get_values()).filter(|(field, _)| field.is_stored) {
        let reads = value.reads.iter();
        let inputs = reads.filter_map(|read| describe_input(&model.targets[query.get_replica(read)], &read.column));
        set_clear_inputs(metadata, &field.column.name, inputs.collect());
    }
}

/// A written column that has no entry is a copy of its source column.
fn get_clear_inputs(metadata: &TableMetadata, column_name: &str) -> Inputs {
    if let Some(inputs) = metadata.clear_inputs.get(column_name) {
        return inputs.clone();
    }
    match (metadata.columns.iter().find(|column| column.name == column_name), metadata.clear_inputs.get(EVERY_COLUMN)) {
        (Some(_), Some(inputs)) => inputs.clone(),
        (Some(column), None) if column.mask.is_none() => {
            Inputs::from([(metadata.source.clone(), column.source.clone())])
        }
        _ => Inputs::new(),
    }
}

fn set_clear_inputs(metadata: &mut TableMetadata, column_name: &str, inputs: Inputs) {
    if inputs != get_clear_inputs(metadata, column_name) {
        metadata.clear_inputs.insert(column_name.to_owned(), inputs);
    }
}

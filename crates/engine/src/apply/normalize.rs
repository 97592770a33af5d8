//! Computes new normalized columns for the rows that a table already has, from the warehouse's own values.
//!
//! Invariant: the source is not read, and every row keeps its surrogate key and its versions.

use nightload_core::Result;
use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{Connection, query_records};
use nightload_core::model::name::is_own_index;
use nightload_core::model::{Cell, Column, RowConverter, RowWriter, Rows, TableName, Type, Value};
use nightload_core::sql::{Query, Select, Statement, TableAlias, TableKind};
use xxhash_rust::xxh3::xxh3_128;

use super::change_applier::ChangeApplier;
use crate::config::Package;
use crate::plan::Target;
use crate::planner::Plan;
use crate::sqlgen::StatementBuilder;
use crate::state::{TableMetadataMap, WarehouseSession};

const BLOCK_BYTES: usize = 4 << 20;

/// Loads the mapping tables for `StatementBuilder::fill_normalized_fields`, and drops nightload's indexes on the
/// original keys. Must precede the transaction's other writes, which would block the connection that reads the values.
///
/// Returns the indexes of the targets whose rows may have been matched wrongly without the normalized columns.
pub fn prepare_normalized_fields(
    applier: &mut ChangeApplier<'_>,
    plan: &Plan,
    package: &Package,
) -> Result<Vec<usize>> {
    if plan.tables.iter().all(|table| table.migration.normalize.is_empty()) {
        return Ok(Vec::new());
    }
    let mut reader = WarehouseSession::connect(package)?;
    let mut suspect_targets = Vec::new();
    let mut index_drops = Vec::new();
    for (target_index, table) in plan.tables.iter().enumerate() {
        let builder = applier.get_builder(target_index);
        let target = builder.target;
        for field_index in table.migration.normalize.iter().copied() {
            let loaded = load_mapping(applier, builder, field_index, &mut *reader);
            let is_redundant = loaded.map_err(|error| error.add_context(&target.name))?;
            if !is_redundant || table.migration.has_new_key_equality {
                suspect_targets.push(target_index);
            }
            if target.key.contains(&field_index) {
                for column in list_superseded_key_columns(target, field_index) {
                    index_drops.extend(list_index_drops(&mut *reader, &target.name, column)?);
                }
            }
        }
    }
    index_drops.sort();
    index_drops.dedup();
    applier.add_statements(index_drops.into_iter().map(Statement::Hook));
    applier.execute_pending()?;
    Ok(suspect_targets)
}

/// Drops nightload's indexes on the key of each target whose migration replaces them.
pub fn drop_key_indexes(applier: &mut ChangeApplier<'_>) -> Result<()> {
    let plan = applier.plan;
    for (target, table) in plan.model.targets.iter().zip(&plan.tables) {
        if table.migration.rebuilds_key_index {
            let key_column = &target.fields[target.key[0]].column;
            let drops = list_index_drops(applier.get_warehouse()?, &target.name, key_column)?;
            applier.add_statements(drops.into_iter().map(Statement::Hook));
            applier.execute_pending().map_err(|error| error.add_context(&target.name))?;
        }
    }
    Ok(())
}

/// Changes `next_metadata` so that the next pass reconciles the `suspect_targets`, and the targets that look them up or
/// join them. A target that is not in `stored_metadata` has not been loaded, and is skipped.
pub fn request_reconcile(
    plan: &Plan,
    suspect_targets: &[usize],
    stored_metadata: &TableMetadataMap,
    next_metadata: &mut TableMetadataMap,
) {
    for (index, target) in plan.model.targets.iter().enumerate() {
        let is_suspect = target.list_dependencies().chain([index]).any(|index| suspect_targets.contains(&index));
        if is_suspect
            && stored_metadata.contains_key(&target.name)
            && let Some(metadata) = next_metadata.get_mut(&target.name)
        {
            metadata.logic_hash.clear();
        }
    }
}

/// The columns that were part of the key before the normalized field: its original, and digests of earlier keys.
fn list_superseded_key_columns(target: &Target, field_index: usize) -> Vec<&Column> {
    let mut columns: Vec<_> = target.existing.iter().flat_map(|table| &table.columns).collect();
    columns.retain(|column| column.name.starts_with("nightload_key_"));
    columns.retain(|column| target.list_key_fields().all(|key| key.column.name != column.name));
    columns.push(&target.fields[target.get_original_index(field_index)].column);
    columns
}

/// Fills the table that maps each stored value to its normalized form.
/// Returns whether the original column alone compares every stored value as the source does.
fn load_mapping(
    applier: &mut ChangeApplier<'_>,
    builder: StatementBuilder<'_>,
    field_index: usize,
    reader: &mut dyn Connection,
) -> Result<bool> {
    let target = builder.target;
    let field = &target.fields[field_index];
    let Some(rule) = &field.source_column.normalization else { return Ok(true) };
    let (table, columns) = builder.get_mapping_table(field_index);
    applier.add_statement(Statement::CreateTemporaryTable {
        table: table.clone(),
        columns: columns.clone(),
        index: Vec::new(),
    });

    // The column may be about to get another type.
    let original = &target.fields[target.get_original_index(field_index)].column;
    let mut existing_columns = target.existing.iter().flat_map(|table| &table.columns);
    let stored = existing_columns.find(|column| column.name == original.name).unwrap_or(original);

    // The key of an inferred member may be longer than the source's type allows.
    let ty = if matches!(rule.source.ty, Type::Text(_)) { Type::TEXT } else { rule.source.ty };
    let to_source = RowConverter::new(vec![stored.clone()], vec![Column { ty, ..rule.source.clone() }], vec![0]);
    let mapping_columns = vec![stored.clone(), field.source_column.clone(), Column::new("", Type::Uuid)];
    let to_warehouse = RowConverter::new(mapping_columns, columns.clone(), vec![0]);
    let mut is_redundant = true;
    let mut block = Rows::default();
    let mut source_buffer = Vec::new();
    let mut mapping_buffer = Vec::new();
    reader.scan_rows(std::slice::from_ref(stored), &select_distinct_values(&target.name, stored), &mut |row| {
        let mut source_row = RowWriter::reuse(&mut source_buffer, 1);
        to_source.write(row, true, &mut source_row)?;
        let source_cell = source_row.finish().cell(0);
        is_redundant &= rule.is_redundant_for(Value::decode(source_cell, &rule.source)?);

        let mut mapping = RowWriter::reuse(&mut mapping_buffer, columns.len());
        mapping.write_cells(row);
        rule.write_cell(source_cell, &mut mapping);
        mapping.write_cell(Cell::Value(&xxh3_128(row.bytes()).to_be_bytes()));
        to_warehouse.write(mapping.finish(), true, &mut block.start_row(columns.len()))?;
        if block.bytes().len() >= BLOCK_BYTES {
            load_block(applier, &table, &columns, std::mem::take(&mut block))?;
        }
        Ok(())
    })?;
    load_block(applier, &table, &columns, block)?;
    Ok(is_redundant)
}

fn select_distinct_values(table: &TableName, column: &Column) -> Select {
    let value = TableAlias::TARGET.column(column);
    let distinct_values = Select::scan(table, TableAlias::TARGET)
        .add_filter(value.clone().is_not_null())
        .add_columns([value])
        .set_distinct();
    Select::scan(distinct_values, TableAlias("d"))
}

fn load_block(applier: &mut ChangeApplier<'_>, table: &TableName, columns: &[Column], rows: Rows) -> Result<()> {
    if !rows.is_empty() {
        applier.add_statement(Statement::BulkLoad {
            table: table.clone(),
            kind: TableKind::Temporary,
            columns: columns.to_vec(),
            key: vec![0],
            rows: rows.into(),
        });
    }
    applier.execute_pending()?;
    check_cancellation()
}

/// The SQL that drops nightload's indexes on `column`. A unique one could reject keys that the source distinguishes.
fn list_index_drops(reader: &mut dyn Connection, table: &TableName, column: &Column) -> Result<Vec<String>> {
    let Some(query) = reader.dialect().select_index_drops(table, &column.name) else { return Ok(Vec::new()) };
    let columns = [("index_name", Type::TEXT), ("drop_statement", Type::TEXT)];
    let indexes = query_records(reader, &columns, &Select::scan(Query::Native(query), TableAlias("i")))?;
    let own_indexes = indexes.iter().filter(|index| is_own_index(table, index.get_text(0)));
    Ok(own_indexes.map(|index| index.get_text(1).to_owned()).collect())
}

//! Splits the build of a large shadow table into steps, each of which is one transaction.
//!
//! Invariant: the ranges cover each row of the driving table once, as long as that keeps its `storage_id`.

use nightload_core::Result;
use nightload_core::connector::Warehouse;
use nightload_core::model::{Column, Value, name};
use nightload_core::sql::{Expr, IndexKind, KeyRange, Select, Statement};
use serde::{Deserialize, Serialize};

use crate::sqlgen::{DrivingRange, IntegerRange, StatementBuilder};
use crate::state::execute_in_transaction;

/// Beyond this, ranges grow instead.
const MAX_RANGE_COUNT: u64 = 2000;

/// It is stored as a chunk of the shadow table.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuildStep {
    ExtendCalendars,
    /// Inserts the rows whose `columns` in the driving table are in `range`. Those whose dimension lacks their key go
    /// to the orphan table instead.
    Fill {
        columns: Vec<String>,
        range: KeyRange,
    },
    /// Infers the members for the rows of the orphan table, and inserts those rows.
    InferMembers,
    Index,
}

pub struct BuildSchedule {
    pub steps: Vec<BuildStep>,
    /// Empty unless the ranges are of row addresses.
    pub storage_id: String,
}

/// The driving table of the builder's target has `row_count` rows.
pub fn schedule_build(
    warehouse: &mut dyn Warehouse,
    builder: StatementBuilder<'_>,
    row_count: u64,
    rows_per_range: u64,
) -> Result<BuildSchedule> {
    let range_count = row_count.div_ceil(rows_per_range).min(MAX_RANGE_COUNT);
    let table = builder.get_driving_table();
    let (columns, bounds, storage_id) = match warehouse.split_by_address(&table, range_count)? {
        Some(addresses) => {
            let bounds = addresses.bounds.into_iter().map(|bound| vec![bound]).collect();
            (vec![addresses.column], bounds, addresses.storage_id)
        }
        None => {
            let columns = builder.list_range_columns();
            // A replica has an index on its key.
            if !columns.is_empty() && builder.target.get_input().is_some() {
                index_driving_table(warehouse, builder, &columns)?;
            }
            let row_numbers = list_first_row_numbers(row_count, range_count);
            let bounds = StatementBuilder::select_range_bounds(&table, &columns, row_numbers);
            let bounds = read_key_bounds(warehouse, &columns, &bounds)?;
            (columns.into_iter().map(|column| column.name).collect(), bounds, String::new())
        }
    };
    let has_calendar = builder.target.lookups.iter().any(|lookup| lookup.finds_day);
    let mut steps = Vec::from_iter(has_calendar.then_some(BuildStep::ExtendCalendars));
    let ranges = KeyRange::split_at(bounds).into_iter();
    steps.extend(ranges.map(|range| BuildStep::Fill { columns: columns.clone(), range }));
    steps.extend(builder.get_orphan_table().map(|_| BuildStep::InferMembers));
    steps.push(BuildStep::Index);
    Ok(BuildSchedule { steps, storage_id })
}

/// What the driving rows of one range have.
#[derive(Default)]
pub struct RangeSummary {
    pub row_count: u64,
    /// Covers their first key column; `None` if the target joins no header by it.
    pub header_range: Option<IntegerRange>,
}

/// Reads nothing if the target needs neither part of the summary.
pub fn read_range_summary(
    warehouse: &mut dyn Warehouse,
    builder: StatementBuilder<'_>,
    range: DrivingRange<'_>,
) -> Result<RangeSummary> {
    let (columns, query) = builder.select_range_summary(range);
    let mut summary = RangeSummary::default();
    if columns.len() == 1 && builder.get_orphan_table().is_none() {
        return Ok(summary);
    }
    warehouse.scan_rows(&columns, &query, &mut |row| {
        let decode = |(cell, column)| Ok(Value::decode(cell, column)?.as_int());
        let values = row.cells().zip(&columns).map(decode).collect::<Result<Vec<_>>>()?;
        summary.row_count = values[0].unwrap_or(0).unsigned_abs();
        if let [_, Some(min), Some(max)] = values[..] {
            summary.header_range = Some(IntegerRange { min, max });
        }
        Ok(())
    })?;
    Ok(summary)
}

/// The `storage_id` that a schedule would have now.
pub fn read_storage_id(warehouse: &mut dyn Warehouse, builder: StatementBuilder<'_>) -> Result<String> {
    let addresses = warehouse.split_by_address(&builder.get_driving_table(), 1)?;
    Ok(addresses.map(|addresses| addresses.storage_id).unwrap_or_default())
}

/// The number of the first row of each range but the first.
fn list_first_row_numbers(row_count: u64, range_count: u64) -> impl Iterator<Item = i64> {
    (1..range_count).map(move |index| (row_count * index / range_count + 1) as i64)
}

/// Reads the rows of `query` as constants.
fn read_key_bounds(warehouse: &mut dyn Warehouse, columns: &[Column], query: &Select) -> Result<Vec<Vec<String>>> {
    let mut bounds = Vec::new();
    if columns.is_empty() {
        return Ok(bounds);
    }
    let dialect = warehouse.dialect();
    warehouse.scan_rows(columns, query, &mut |row| {
        let mut bound = Vec::new();
        for (cell, column) in row.cells().zip(columns) {
            bound.push(dialect.render_literal(Value::decode(cell, column)?, column)?);
        }
        bounds.push(bound);
        Ok(())
    })?;
    Ok(bounds)
}

/// Without the index, each range would scan the whole work table.
fn index_driving_table(warehouse: &mut dyn Warehouse, builder: StatementBuilder<'_>, columns: &[Column]) -> Result<()> {
    let table = builder.get_driving_table();
    let definitions = warehouse.describe_tables(std::slice::from_ref(&table))?;
    if definitions.iter().flatten().any(|definition| !definition.indexes.is_empty()) {
        return Ok(());
    }
    let name = format!("nightload_range_{}", name::build_short_hash(&table.to_string()));
    let parts = columns.iter().map(|column| Expr::unqualified_column(&column.name)).collect();
    execute_in_transaction(warehouse, &[Statement::CreateIndex { table, name, parts, kind: IndexKind::Clustered }])?;
    Ok(())
}

//! The checks that run inside the warehouse: joins, expressions, lookups and a table's own invariants.

use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{Connection, Scan, Warehouse};
use nightload_core::model::{Column, DateTimeValue, Row, Type, Value, describe_key};
use nightload_core::sql::{Function, JoinHint, Relation, Select, TableAlias};
use nightload_core::{Error, Result};

use super::report::{Comparison, Problem};
use crate::config::DeletePolicy;
use crate::plan::QueryPlan;
use crate::plan::select::Block;
use crate::sqlgen::{MISSING_COLUMN, StatementBuilder, VIOLATION_COLUMN, Violation};
use crate::state::TableQuarantine;

const ROW_COUNT_COLUMN: &str = "nightload_count";

/// What the rows of a query mean.
#[derive(Clone, Copy)]
enum Finding {
    /// The only row has the number of rows that the table should have.
    RowCount,
    /// Each row is a key that the table should not have.
    Extra,
    /// Each row is a key, and then `MISSING_COLUMN`.
    MissingOrDifferent,
    /// Each row is a key, and then the code of a `Violation`.
    Violation,
}

/// The queries of all tables, which share round trips.
#[derive(Default)]
pub struct WarehouseChecks {
    scans: Vec<Scan>,
    /// For each of `scans`: the index of its table's `Comparison`, and what its rows mean.
    findings: Vec<(usize, Finding)>,
}

impl WarehouseChecks {
    pub fn add_table(
        &mut self,
        comparison_index: usize,
        builder: StatementBuilder<'_>,
        warehouse: &mut dyn Warehouse,
        quarantine: Option<&TableQuarantine>,
    ) -> Result<()> {
        let mut queries = select_computed_differences(builder, warehouse, quarantine)?;
        queries.extend(builder.find_violations()?.into_iter().map(|query| (Finding::Violation, query)));
        for (finding, query) in queries {
            let mut columns = builder.get_reported_key();
            match finding {
                Finding::RowCount => columns = vec![Column::new(ROW_COUNT_COLUMN, Type::Int64)],
                Finding::Violation => columns.push(Column::new(VIOLATION_COLUMN, Type::Int64)),
                Finding::MissingOrDifferent => {
                    // These keys are a replica's, which another target may have widened, so the scan must cast them.
                    columns.iter_mut().for_each(|column| column.engine = Default::default());
                    columns.push(Column::new(MISSING_COLUMN, Type::Int64));
                }
                Finding::Extra => {}
            }
            let from = Select::scan(query, TableAlias("k"));
            self.scans.push(Scan { table: builder.target.name.clone(), columns, from });
            self.findings.push((comparison_index, finding));
        }
        Ok(())
    }

    /// Runs the queries, and adds what they find to `comparisons`.
    pub fn execute(&self, warehouse: &mut dyn Connection, comparisons: &mut [Comparison]) -> Result<()> {
        warehouse.execute_scans(&self.scans, &mut |index, row| {
            let (comparison_index, finding) = self.findings[index];
            record_finding(finding, row, &self.scans[index].columns, &mut comparisons[comparison_index])?;
            check_cancellation()
        })
    }
}

fn record_finding(finding: Finding, row: Row<'_>, columns: &[Column], comparison: &mut Comparison) -> Result<()> {
    let last_index = columns.len() - 1;
    let decode_number = || {
        let value = Value::decode(row.cell(last_index), &columns[last_index])?;
        value.as_int().ok_or_else(|| Error::failed(format!("{value} is not an integer")))
    };
    let (problem, key_length) = match finding {
        Finding::RowCount => {
            comparison.rows = decode_number()? as u64;
            return Ok(());
        }
        Finding::Extra => (Problem::Extra, columns.len()),
        Finding::MissingOrDifferent if decode_number()? == 1 => (Problem::Missing, last_index),
        Finding::MissingOrDifferent => (Problem::Different, last_index),
        Finding::Violation => {
            let code = decode_number()?;
            let name = Violation::get_name(code);
            let name = name.ok_or_else(|| Error::failed(format!("{code} is not the code of a violation")))?;
            (Problem::Invalid(name), last_index)
        }
    };
    comparison.add_problem(problem, 1, || describe_key(row, columns, &Vec::from_iter(0..key_length)));
    Ok(())
}

/// Evaluates joins and expressions again over the replicas, and lookups over the dimensions.
fn select_computed_differences(
    builder: StatementBuilder<'_>,
    warehouse: &mut dyn Warehouse,
    quarantine: Option<&TableQuarantine>,
) -> Result<Vec<(Finding, Select)>> {
    let target = builder.target;
    let expected = match target.get_query() {
        Some(derivation) if let Some(quarantine) = quarantine => {
            compute_accepted_rows(builder, derivation, quarantine, warehouse)?
        }
        Some(derivation) => builder.build_full_query(derivation)?,
        None if let Some((block, quarantine)) = target.get_block().zip(quarantine) => {
            compute_accepted_block_rows(builder, block, quarantine, warehouse)?
        }
        None if let Some(block) = target.get_block() => builder.build_block_rows(block),
        None if let Some(calendar) = target.get_calendar() => {
            builder.select_calendar_fields(calendar, builder.scan_live_rows())
        }
        None if target.lookups.is_empty() => return Ok(Vec::new()),
        None => builder.scan_live_rows().add_all_columns().into(),
    };
    let expected_rows = builder.select_as_staged(&expected, DateTimeValue::now(), JoinHint::Scan);
    let mut queries = vec![(Finding::MissingOrDifferent, builder.find_missing_or_different_rows(&expected_rows)?)];
    if target.get_input().is_none() {
        let expected_keys = match target.get_query() {
            Some(derivation) if quarantine.is_none() => builder.build_key_query(derivation)?,
            _ => expected,
        };
        let rows = Select::scan(&expected_keys, TableAlias::SOURCE);
        queries.push((Finding::RowCount, rows.add_named_column(ROW_COUNT_COLUMN, Function::Count.call([]))));
        if target.deletes != DeletePolicy::Ignore {
            let keys = if quarantine.is_some() { builder.add_quarantined_keys(&expected_keys) } else { expected_keys };
            let key_columns = TableAlias::TARGET.columns(&builder.get_reported_key());
            queries.push((Finding::Extra, builder.find_extra_rows(&keys).add_columns(key_columns)));
        }
    }
    Ok(queries)
}

/// Writes the rows of `query` that are not in `quarantine` to a temporary table.
fn compute_accepted_rows(
    builder: StatementBuilder<'_>,
    query: &QueryPlan,
    quarantine: &TableQuarantine,
    warehouse: &mut dyn Warehouse,
) -> Result<Relation> {
    let key_load = builder.load_quarantined_keys(quarantine.refused.iter().map(|row| row.key.as_row()))?;
    let (computation, rows) = builder.materialize_accepted_rows(query, DateTimeValue::now())?;
    let statements: Vec<_> = key_load.into_iter().chain(computation).map(|planned| planned.statement).collect();
    warehouse.execute_statements(&statements)?;
    Ok(rows)
}

/// Like `compute_accepted_rows`, for the table of a query.
fn compute_accepted_block_rows(
    builder: StatementBuilder<'_>,
    block: &Block,
    quarantine: &TableQuarantine,
    warehouse: &mut dyn Warehouse,
) -> Result<Relation> {
    let mut planned = Vec::from(builder.load_quarantined_keys(quarantine.refused.iter().map(|row| row.key.as_row()))?);
    let rows = match builder.split_query(block)? {
        Some(split) => {
            planned.extend(builder.collect_all_candidates(&split, DateTimeValue::now(), true));
            planned.extend(builder.evaluate_deleted_candidates());
            for branch in &split.branches {
                planned.extend(builder.collect_branch_inputs(branch)?);
                planned.push(builder.evaluate_branch_inputs(branch)?);
            }
            builder.get_evaluated_rows()
        }
        None => {
            builder.scan_unquarantined_rows(builder.build_block_rows(block)).add_wildcard(TableAlias::SOURCE).into()
        }
    };
    warehouse.execute_statements(&Vec::from_iter(planned.into_iter().map(|planned| planned.statement)))?;
    Ok(rows)
}

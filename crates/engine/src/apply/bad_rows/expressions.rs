//! Finds the rows for which a derived table's `select` or `where` fails. Rows with equal inputs are tried once.

use std::collections::HashMap;

use nightload_core::connector::Warehouse;
use nightload_core::model::{Column, Row, RowWriter, Rows, Type, Value, describe_key};
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use super::bisect::{Search, find_failures, run_trial};
use crate::compaction::{Reject, describe_failure};
use crate::plan::QueryPlan;
use crate::plan::select::MARKER_COLUMN;
use crate::sqlgen::{InputQuery, InputScope, StatementBuilder};

const BLOCK_BYTES: usize = 8 << 20;

/// The rows that failed.
#[derive(Default)]
pub struct Failures {
    pub rejects: Vec<Reject>,
    /// The key and the commit's time of each, for `StatementBuilder::load_rejected_events`.
    pub events: Rows,
}

/// Like `describe_key`, without the constant column that the key of a query may have beside the user's.
pub fn describe_visible_key(row: Row<'_>, columns: &[Column], mut key_indexes: Vec<usize>) -> String {
    if key_indexes.len() > 1 {
        key_indexes.retain(|index| columns[*index].name != MARKER_COLUMN);
    }
    describe_key(row, columns, &key_indexes)
}

struct ExpressionProber<'a> {
    builder: StatementBuilder<'a>,
    derivation: &'a QueryPlan,
    trial_connection: &'a mut dyn Warehouse,
    /// As in `InputQuery`.
    columns: &'a [Column],
    search: Search,
    failures: Failures,
}

/// Reads the inputs of `scope` through `warehouse`, within its transaction, and tries them on `trial_connection`.
pub fn find_failing_rows(
    builder: StatementBuilder<'_>,
    scope: InputScope,
    search: Search,
    warehouse: &mut dyn Warehouse,
    trial_connection: &mut dyn Warehouse,
) -> Result<Failures> {
    let Some(derivation) = builder.target.get_query() else { return Ok(Failures::default()) };
    let query = builder.select_inputs(derivation, scope)?;
    find_failing_inputs(builder, derivation, &query, search, warehouse, trial_connection)
}

/// Like `find_failing_rows`, for the inputs that `query` reads.
pub fn find_failing_inputs(
    builder: StatementBuilder<'_>,
    derivation: &QueryPlan,
    query: &InputQuery,
    search: Search,
    warehouse: &mut dyn Warehouse,
    trial_connection: &mut dyn Warehouse,
) -> Result<Failures> {
    let mut prober = ExpressionProber {
        builder,
        derivation,
        trial_connection,
        columns: &query.columns,
        search,
        failures: Failures::default(),
    };
    let mut block = Rows::default();
    warehouse.scan_rows(&query.columns, &query.from, &mut |row: Row<'_>| {
        block.push(row);
        if block.bytes().len() >= BLOCK_BYTES { prober.try_block(&std::mem::take(&mut block)) } else { Ok(()) }
    })?;
    prober.try_block(&block)?;
    Ok(prober.failures)
}

impl ExpressionProber<'_> {
    fn is_finished(&self) -> bool {
        self.failures.rejects.len() >= self.search.max_failure_count
    }

    /// The number of cells before a scanned row's inputs: the key and the time.
    fn count_event_cells(&self) -> usize {
        self.builder.target.key.len() + 1
    }

    fn try_block(&mut self, block: &Rows) -> Result<()> {
        let mut rows: Vec<_> = block.iter().collect();
        let mut field_indexes: Vec<_> = (0..self.derivation.get_values().len()).collect();
        if rows.is_empty() || self.is_finished() || self.try_rows(&field_indexes, &rows)?.is_none() {
            return Ok(());
        }
        // A plain column rarely fails, so one trial rules out all of them.
        let values = self.derivation.get_values();
        let plain_indexes: Vec<_> = field_indexes.iter().copied().filter(|index| values[*index].is_column).collect();
        let needs_predicate_trial = self.try_rows(&plain_indexes, &rows)?.is_some();
        field_indexes.retain(|index| needs_predicate_trial || !values[*index].is_column);
        // `where` comes first, since each field is evaluated under it.
        for field_index in needs_predicate_trial.then_some(None).into_iter().chain(field_indexes.into_iter().map(Some))
        {
            rows = self.remove_failing_rows(field_index, rows)?;
            if self.is_finished() {
                break;
            }
        }
        Ok(())
    }

    /// Tries one field, or only `where` if `field_index` is `None`, and returns the rows that are not known to fail.
    fn remove_failing_rows<'r>(&mut self, field_index: Option<usize>, rows: Vec<Row<'r>>) -> Result<Vec<Row<'r>>> {
        let derivation = self.derivation;
        let expressions =
            field_index.map(|index| &derivation.get_values()[index]).into_iter().chain(derivation.list_predicates());
        let reads: Vec<_> = expressions.flat_map(|expression| &expression.reads).collect();
        let mut cell_indexes = Vec::new();
        let mut read_names = Vec::new();
        for (index, input) in derivation.list_inputs().into_iter().enumerate() {
            if reads.contains(&input) {
                cell_indexes.push(self.count_event_cells() + index);
                read_names.push(input.column.name.clone());
            }
        }
        let encode_inputs = |row: Row<'_>| {
            let mut bytes = Vec::new();
            let mut inputs = RowWriter::append(&mut bytes, cell_indexes.len());
            cell_indexes.iter().for_each(|index| inputs.write_cell(row.cell(*index)));
            bytes
        };

        let mut errors = HashMap::<Vec<u8>, Option<Error>>::new();
        let mut distinct_rows = Vec::new();
        for row in &rows {
            if errors.insert(encode_inputs(*row), None).is_none() {
                distinct_rows.push(*row);
            }
        }
        let search = self.search;
        for (row, error) in find_failures(&distinct_rows, search, |rows| self.try_rows(field_index.as_slice(), rows))? {
            errors.insert(encode_inputs(row), Some(error));
        }

        let mut remaining_rows = Vec::new();
        for row in rows {
            match (errors.get(&encode_inputs(row)), field_index) {
                (Some(Some(error)), Some(index)) => {
                    let name = &self.builder.target.fields[index].column.name;
                    self.record_failure(row, name.clone(), describe_failure(name, error))?;
                }
                (Some(Some(error)), None) => {
                    let names = join_list(&read_names, |name| format!("`{name}`"));
                    let cause = format!("column {names} in `where`: {}", error.cause);
                    self.record_failure(row, read_names.join(", "), cause)?;
                }
                _ => remaining_rows.push(row),
            }
        }
        Ok(remaining_rows)
    }

    fn try_rows(&mut self, field_indexes: &[usize], rows: &[Row<'_>]) -> Result<Option<Error>> {
        let number_column = self.builder.get_row_number_column();
        let event_cell_count = self.count_event_cells();
        let mut inputs = Rows::default();
        for (number, row) in (0..).zip(rows) {
            let mut writer = inputs.start_row(1 + self.columns.len() - event_cell_count);
            writer.write_cell_with(|bytes| Value::Int(number).encode(&number_column, bytes))?;
            row.cells().skip(event_cell_count).for_each(|cell| writer.write_cell(cell));
        }
        let statements = self.builder.build_expression_trial(self.derivation, field_indexes, inputs)?;
        Ok(match run_trial(self.trial_connection, &statements)? {
            Ok(counts) if counts.last() == Some(&0) => None,
            Ok(_) => Some(Error::invalid_data("the value is NULL, which the warehouse column does not allow")),
            Err(error) => Some(error),
        })
    }

    fn record_failure(&mut self, row: Row<'_>, column: String, error: String) -> Result<()> {
        let time_index = self.count_event_cells() - 1;
        let time = Value::decode(row.cell(time_index), &self.columns[time_index])?;
        let Some(committed_at) = time.as_time_value(Type::INSTANT) else {
            return Err(Error::failed(format!("{}: the commit time {time} is unreadable", self.builder.target.name)));
        };
        let key_indexes: Vec<_> = (0..time_index).collect();
        let key = describe_visible_key(row, self.columns, key_indexes);
        self.failures.rejects.push(Reject { key, column, error, committed_at });
        let mut event = self.failures.events.start_row(time_index + 1);
        row.cells().take(time_index + 1).for_each(|cell| event.write_cell(cell));
        Ok(())
    }
}

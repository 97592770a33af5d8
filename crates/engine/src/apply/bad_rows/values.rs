//! Finds the values that a warehouse column cannot store. Each distinct value of a block is tried once.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::{ChangeSink, Connection, Warehouse};
use nightload_core::model::{
    Cell, Change, Column, DateTimeValue, Position, Row, RowConverter, Rows, TableName, Value, describe_key,
};
use nightload_core::sql::{Dialect, Select, Statement, TableKind};
use nightload_core::{Error, Result};

use super::bisect::{Search, find_failures, run_trial};
use crate::compaction::{CellBuffers, ChangeFilter, ColumnRule, CompactionOptions, UnstorableRow, describe_failure};
use crate::plan::Target;
use crate::plan::model::Field;

/// The memory that a hash set needs for an entry, besides the value's bytes.
const ENTRY_BYTES: usize = 64;

/// Returns the indexes of those `values`, cells of `column`, that cannot be loaded, each with its error.
fn find_bad_values(
    warehouse: &mut dyn Warehouse,
    column: &Column,
    values: &[&[u8]],
    search: Search,
) -> Result<Vec<(usize, Error)>> {
    let dialect = warehouse.dialect();
    let mut try_values = |indexes: &[usize]| {
        let mut rows = Rows::default();
        indexes.iter().for_each(|index| rows.start_row(1).write_cell(Cell::Value(values[*index])));
        let table = TableName::new_temporary("nightload_trial");
        let columns = vec![column.copy_without_constraints(&column.name)];
        let statements = [
            Statement::CreateTemporaryTable { table: table.clone(), columns: columns.clone(), index: Vec::new() },
            Statement::BulkLoad { table, kind: TableKind::Temporary, columns, key: Vec::new(), rows: Arc::new(rows) },
        ];
        Ok(run_trial(warehouse, &statements)?.err())
    };
    let all_indexes: Vec<_> = (0..values.len()).collect();
    if values.is_empty() || try_values(&all_indexes)?.is_none() {
        return Ok(Vec::new());
    }
    // What the dialect cannot write as a constant, such as a NUL, is found without a statement.
    let mut failures = Vec::new();
    let mut undecided = Vec::new();
    for (index, bytes) in values.iter().enumerate() {
        let value = Value::decode(Cell::Value(bytes), column).map_err(Error::from);
        match value.and_then(|value| dialect.render_literal(value, column)) {
            Ok(_) => undecided.push(index),
            Err(error) => failures.push((index, error)),
        }
    }
    if failures.is_empty() || search == Search::ALL_FAILURES {
        failures.extend(find_failures(&undecided, search, try_values)?);
    }
    Ok(failures)
}

/// After a bulk load of `rows` has failed, returns an error that names the key and column of a bad row, if there is one.
/// The open transaction is rolled back first, so the caller must not commit its guard.
pub fn diagnose_load(
    warehouse: &mut dyn Warehouse,
    columns: &[Column],
    key: &[usize],
    rows: &Rows,
) -> Result<Option<Error>> {
    warehouse.roll_back_transaction()?;
    for (column_index, column) in columns.iter().enumerate() {
        let mut seen = HashSet::new();
        let mut values = Vec::new();
        let mut rows_of_values = Vec::new();
        for row in rows.iter() {
            if let Cell::Value(bytes) = row.cell(column_index)
                && seen.insert(bytes)
            {
                values.push(bytes);
                rows_of_values.push(row);
            }
        }
        if let Some((index, error)) = find_bad_values(warehouse, column, &values, Search::FIRST_FAILURE)?.first() {
            let key = describe_key(rows_of_values[*index], columns, key);
            return Ok(Some(Error::invalid_data(format!("key {key}: {}", describe_failure(&column.name, error)))));
        }
    }
    Ok(None)
}

/// What each field of `target` does not accept. With a `dialect`, most bad values are found without a trial.
pub fn build_column_rules(target: &Target, dialect: Option<&'static dyn Dialect>) -> Vec<ColumnRule> {
    let build_rule = |field: &Field| ColumnRule {
        name: field.column.name.clone(),
        is_required: field.is_stored && !field.column.nullable,
        bad_values: HashMap::new(),
        local_check: dialect.map(|dialect| (build_converter(field), dialect)),
    };
    target.fields.iter().map(build_rule).collect()
}

fn build_converter(field: &Field) -> RowConverter {
    RowConverter::new(vec![field.source_column.clone()], vec![field.column.clone()], Vec::new())
        .with_conversions([field.conversion])
}

/// The distinct source cells of each field of one target that have not been tried yet.
struct UntriedValues<'a> {
    target: &'a Target,
    cells: Vec<HashSet<Vec<u8>>>,
}

impl<'a> UntriedValues<'a> {
    fn new(target: &'a Target) -> Self {
        Self { target, cells: vec![HashSet::new(); target.fields.len()] }
    }

    /// Returns the memory that the new cells of `row` take, in bytes.
    fn add_row(&mut self, row: Row<'_>) -> usize {
        let mut added_bytes = 0;
        for (cell, untried) in row.cells().zip(&mut self.cells) {
            if let Cell::Value(bytes) = cell
                && !untried.contains(bytes)
            {
                untried.insert(bytes.to_vec());
                added_bytes += bytes.len() + ENTRY_BYTES;
            }
        }
        added_bytes
    }

    /// Adds the cells that fail to `rules`, and forgets the others.
    fn try_values(&mut self, warehouse: &mut dyn Warehouse, rules: &mut [ColumnRule]) -> Result<()> {
        for ((field, untried), rule) in self.target.fields.iter().zip(&mut self.cells).zip(rules) {
            rule.bad_values.extend(try_source_cells(warehouse, &build_converter(field), std::mem::take(untried))?);
        }
        Ok(())
    }
}

/// Reads the source table of `target`, and adds the values that `warehouse` refuses to `rules`.
pub fn probe_table(
    source: &mut dyn Connection,
    warehouse: &mut dyn Warehouse,
    target: &Target,
    rules: &mut [ColumnRule],
    max_untried_bytes: usize,
) -> Result<()> {
    let Some(input) = target.get_input() else { return Ok(()) };
    let columns: Vec<_> = input.columns.iter().filter(|column| column.normalization.is_none()).cloned().collect();
    let mut values = UntriedValues::new(target);
    let mut untried_bytes = 0;
    source.scan_rows(&columns, &Select::scan_unaliased(&input.table.name), &mut |row| {
        untried_bytes += values.add_row(row);
        if untried_bytes > max_untried_bytes {
            untried_bytes = 0;
            values.try_values(warehouse, rules)?;
        }
        check_cancellation()
    })?;
    values.try_values(warehouse, rules)
}

/// The values that the log has for one target.
struct TargetValues<'a> {
    options: CompactionOptions,
    untried: UntriedValues<'a>,
    rules: Vec<ColumnRule>,
    filter: ChangeFilter,
}

/// Reads the log, and tries the values of every version in it.
pub struct LogProber<'a> {
    warehouse: &'a mut dyn Warehouse,
    targets: Vec<TargetValues<'a>>,
    /// For each captured table, its indexes in `targets`.
    routes: Vec<Vec<usize>>,
    until: Option<DateTimeValue>,
    untried_bytes: usize,
    max_untried_bytes: usize,
    buffer: Vec<u8>,
}

impl<'a> LogProber<'a> {
    /// Each of `targets` has the rows that were withheld from it before.
    pub fn new(
        warehouse: &'a mut dyn Warehouse,
        targets: Vec<(&'a Target, CompactionOptions, Vec<UnstorableRow>)>,
        routes: Vec<Vec<usize>>,
        until: Option<DateTimeValue>,
        max_untried_bytes: usize,
    ) -> Self {
        let targets =
            targets.into_iter().map(|(target, options, rows)| TargetValues::new(target, options, rows)).collect();
        Self { warehouse, targets, routes, until, untried_bytes: 0, max_untried_bytes, buffer: Vec::new() }
    }

    /// One filter for each target, in order.
    pub fn into_filters(mut self) -> Result<Vec<Option<ChangeFilter>>> {
        self.try_values()?;
        let build_filter = |mut values: TargetValues<'_>| {
            values.filter.set_rules(values.rules);
            Some(values.filter)
        };
        Ok(self.targets.into_iter().map(build_filter).collect())
    }

    fn try_values(&mut self) -> Result<()> {
        self.untried_bytes = 0;
        self.targets.iter_mut().try_for_each(|values| values.untried.try_values(self.warehouse, &mut values.rules))
    }
}

impl<'a> TargetValues<'a> {
    fn new(target: &'a Target, options: CompactionOptions, earlier_rows: Vec<UnstorableRow>) -> Self {
        let filter = ChangeFilter::new(options.clone(), Vec::new(), earlier_rows);
        let mut untried = UntriedValues::new(target);
        for row in filter.list_withheld_rows() {
            untried.add_row(options.project_row(row, &mut Vec::new()));
        }
        Self { options, untried, rules: build_column_rules(target, None), filter }
    }
}

/// Returns those of `cells` that `converter`, which has one column, or the warehouse refuses, each with its error.
fn try_source_cells(
    warehouse: &mut dyn Warehouse,
    converter: &RowConverter,
    cells: HashSet<Vec<u8>>,
) -> Result<Vec<(Vec<u8>, String)>> {
    let column = &converter.columns()[0];
    let mut bad_values = Vec::new();
    let mut converted = Vec::new();
    let mut buffers = CellBuffers::default();
    for cell in cells {
        match buffers.convert_cell(converter, &cell) {
            Ok(Cell::Value(stored)) => converted.push((cell, stored.to_vec())),
            Ok(Cell::Null | Cell::Unchanged) => {}
            Err(error) => bad_values.push((cell, describe_failure(&column.name, &error))),
        }
    }
    let stored_values: Vec<_> = converted.iter().map(|(_, stored)| stored.as_slice()).collect();
    for (index, error) in find_bad_values(warehouse, column, &stored_values, Search::ALL_FAILURES)? {
        bad_values.push((converted[index].0.clone(), describe_failure(&column.name, &error)));
    }
    Ok(bad_values)
}

impl ChangeSink for LogProber<'_> {
    fn accepts_transaction(&self, time: DateTimeValue) -> bool {
        self.until.is_none_or(|until| time <= until)
    }

    fn begin_transaction(&mut self, _time: DateTimeValue) -> Result<()> {
        check_cancellation()
    }

    fn write_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        let (Change::Insert(new) | Change::Update { new, .. }) = change else { return Ok(()) };
        for target_index in &self.routes[table_index] {
            let values = &mut self.targets[*target_index];
            self.untried_bytes += values.untried.add_row(values.options.project_row(new, &mut self.buffer));
        }
        if self.untried_bytes > self.max_untried_bytes { self.try_values() } else { Ok(()) }
    }

    fn end_transaction(&mut self, _position: &dyn Fn() -> Result<Position>, _pausing: bool) -> Result<()> {
        Ok(())
    }
}

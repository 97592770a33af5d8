//! Fills a new target's shadow table: a work table with the target's own columns, which is renamed to the target.
//!
//! Invariant: these statements write only the tables that `Model::shadow_tables` redirects to, and inferred members.

use nightload_core::Result;
use nightload_core::model::{Column, DateTimeValue, Table, TableName, Type, name};
use nightload_core::sql::{Expr, Function, JoinHint, KeyRange, Select, Statement, TableAlias, TableKind, Window};

use super::future_dated::get_shadow_name;
use super::{IntegerRange, PlannedStatement, S, StagedRows, StatementBuilder, T};
use crate::plan::Lookup;

/// The rows of a driving table whose `columns` are in `range`.
#[derive(Clone, Copy)]
pub struct DrivingRange<'a> {
    pub columns: &'a [String],
    pub range: &'a KeyRange,
    /// Covers the first key column of those rows, if it has been read.
    pub header_range: Option<IntegerRange>,
}

impl DrivingRange<'_> {
    fn build_condition(self, row: TableAlias<'_>) -> Expr {
        self.range.build_condition(&Vec::from_iter(self.columns.iter().map(|name| row.named(name))))
    }
}

impl StatementBuilder<'_> {
    /// The shadow table, and one for each future-dated fact table, with the statement that creates each.
    pub fn create_shadow_tables(&self) -> Vec<(TableName, Statement)> {
        let mut tables = vec![(self.get_table().clone(), self.target.list_columns())];
        for lookup in &self.target.lookups {
            tables.extend(self.get_future_dated_table(lookup).zip(Some(self.list_future_dated_columns(lookup))));
        }
        let create = |(table, columns)| {
            let kind = if table == *self.get_table() { TableKind::Work } else { TableKind::Auxiliary };
            let statement = self.create_table(&table, kind, columns);
            (table, statement)
        };
        tables.into_iter().map(create).collect()
    }

    /// Creates the shadow tables, with the columns of an existing table too, and runs a build of no rows on them.
    pub fn create_trial_tables(&self) -> Result<Vec<PlannedStatement>> {
        let table = self.get_table();
        let mut statements = vec![Statement::CreateSchema(table.schema.clone().unwrap_or_default()).into()];
        for (name, mut creation) in self.create_shadow_tables() {
            if let Statement::CreateTable { columns, .. } = &mut creation
                && name == *table
            {
                for existing in self.target.existing.iter().flat_map(|table| &table.columns) {
                    if columns.iter().all(|column| column.name != existing.name) {
                        columns.push(existing.copy_without_constraints(&existing.name));
                    }
                }
                // The catalog may hide the definition of an existing column's default.
                columns.iter_mut().for_each(|column| column.default = None);
            }
            statements.push(creation.into());
        }
        statements.push(self.create_stage());
        statements.push(self.fill_new_table(&self.get_stage(), None)?);
        statements.extend(self.create_indexes(&Table::new(table.clone()), "trial", true));
        Ok(statements)
    }

    /// The table that has one row for each row that the target may get: its work table, or the replica with its key.
    pub fn get_driving_table(&self) -> TableName {
        match self.target.get_query() {
            Some(query) => self.for_target(query.get_key_replica()).get_table().clone(),
            None => self.target.get_work_table(),
        }
    }

    /// The leading key columns of the driving table that are never NULL, and that its index orders as they are.
    pub fn list_range_columns(&self) -> Vec<Column> {
        let driver = self.target.get_query().map_or(self.target, |query| &self.model.targets[query.get_key_replica()]);
        let mut columns = Vec::new();
        for field in driver.list_key_fields() {
            let may_be_null = field.column.nullable && field.source_column.nullable;
            // In some databases, NaN is neither less than a bound nor greater.
            let is_float = matches!(field.column.ty, Type::Float32 | Type::Float64);
            if may_be_null || is_float || !field.get_key_normalization().is_exact() {
                break;
            }
            columns.push(field.column.clone());
        }
        columns
    }

    /// The rows of `table` with these numbers, counted from 1 in the order of `columns`.
    pub fn select_range_bounds(
        table: &TableName,
        columns: &[Column],
        row_numbers: impl IntoIterator<Item = i64>,
    ) -> Select {
        const ROW_NUMBER: &str = "nightload_number";
        let row_number = Function::RowNumber.call([]).over(&Window::new([], T.columns(columns)));
        let numbered_rows =
            Select::scan(table, T).add_columns(T.columns(columns)).add_named_column(ROW_NUMBER, row_number);
        let row_numbers = Vec::from_iter(row_numbers);
        // With an upper limit, a database can stop numbering rows.
        let is_below_limit = Expr::all(row_numbers.iter().max().map(|last| S.named(ROW_NUMBER).le(*last)));
        Select::scan(numbered_rows, S)
            .add_filter(is_below_limit.and(S.named(ROW_NUMBER).is_in(row_numbers)))
            .order_by([S.named(ROW_NUMBER)])
    }

    /// One row with the number of driving rows in `range` and, if the target joins a header, their least and greatest
    /// first key column. It comes with its columns.
    pub fn select_range_summary(&self, range: DrivingRange<'_>) -> (Vec<Column>, Select) {
        let mut values = vec![(self.build_internal_column("nightload_count", Type::Int64), Function::Count.call([]))];
        if let Some(query) = self.target.get_query().filter(|query| !self.list_headers(query).is_empty()) {
            let key = self.for_target(query.get_key_replica()).get_first_key_column();
            let bounds = [("nightload_min", Function::Min), ("nightload_max", Function::Max)];
            values
                .extend(bounds.map(|(name, bound)| (key.copy_without_constraints(name), bound.call([T.column(key)]))));
        }
        let mut summary = Select::scan(self.get_driving_table(), T).add_filter(range.build_condition(T));
        for (column, value) in &values {
            summary = summary.add_named_column(&column.name, value.clone());
        }
        (values.into_iter().map(|(column, _)| column).collect(), Select::scan(summary, S))
    }

    /// The target's first rows, or those of them in `range`.
    pub fn select_first_rows(&self, range: Option<DrivingRange<'_>>, clock: DateTimeValue) -> Result<StagedRows> {
        let is_in_range = |row: TableAlias<'_>| Expr::all(range.map(|range| range.build_condition(row)));
        let fields = match self.target.get_query() {
            None => Select::scan(self.get_driving_table(), S).add_all_columns().add_filter(is_in_range(S)).into(),
            Some(query) => {
                let driving_row = TableAlias(&query.get_scan(query.derive_key(query.get_root())).alias);
                let mut rows = self.select_full_query(query)?.add_filter(is_in_range(driving_row));
                if let Some(header_range) = range.and_then(|range| range.header_range) {
                    self.limit_headers(query, &mut rows, header_range);
                }
                rows.into()
            }
        };
        Ok(self.select_as_staged(&fields, clock, JoinHint::Scan))
    }

    /// Inserts the first version of each of `rows` into a table that has no readers yet.
    pub fn fill_new_table(&self, rows: &StagedRows, joins: Option<JoinHint>) -> Result<PlannedStatement> {
        Ok(self.insert_first_versions(&self.resolve_lookups(rows)?, joins))
    }

    /// Like `fill_new_table`, but leaves out the rows that refer to a key which a dimension lacks.
    pub fn fill_resolved_rows(&self, rows: &StagedRows, joins: Option<JoinHint>) -> Result<PlannedStatement> {
        Ok(self.insert_first_versions(&self.filter_resolved_rows(&self.resolve_lookups(rows)?), joins))
    }

    fn insert_first_versions(&self, resolved: &StagedRows, joins: Option<JoinHint>) -> PlannedStatement {
        let (columns, values): (Vec<_>, Vec<_>) = self.add_batch_id(self.assign_new_row()).into_iter().unzip();
        let query = resolved.scan().add_columns(values).into();
        Statement::BulkInsert { table: self.get_table().clone(), columns, query, joins }.into()
    }

    /// The work table for the rows that `fill_resolved_rows` leaves out; `None` if no lookup can infer a member.
    pub fn get_orphan_table(&self) -> Option<TableName> {
        let name = format!("nightload_work_orphans_{}", name::build_short_hash(&self.target.name.to_string()));
        self.target.lookups.iter().any(|lookup| !lookup.finds_day).then(|| self.target.name.with_name(name))
    }

    pub fn create_orphan_table(&self, table: &TableName) -> Statement {
        // The fields of a derived target include values of its replicas that it does not store.
        let kind = if self.target.get_query().is_some() { TableKind::Auxiliary } else { TableKind::Work };
        self.create_table(table, kind, self.get_nullable_fields())
    }

    /// Together these insert into `table` each of `rows` that `fill_resolved_rows` leaves out, once. With a statement for
    /// each lookup, a planner joins the other tables only to the few rows that fail it.
    pub fn collect_orphan_rows(
        &self,
        table: &TableName,
        rows: &StagedRows,
        joins: Option<JoinHint>,
    ) -> Result<Vec<Statement>> {
        let (resolved, lookups) = (self.resolve_lookups(rows)?, &self.target.lookups);
        let collect_rows = |(index, lookup): (usize, &Lookup)| {
            let is_orphan = S.column(&lookup.column).is_null().and(self.has_reference(lookup, S));
            let orphans = resolved.scan().add_filter(is_orphan.and(self.is_resolved(&lookups[..index])));
            let query = orphans.add_columns(self.list_fields(S)).into();
            Statement::BulkInsert { table: table.clone(), columns: self.get_nullable_fields(), query, joins }
        };
        Ok(lookups.iter().enumerate().map(collect_rows).collect())
    }

    /// Creates the future-dated fact tables of a target that has been built, with the entries of their shadow tables.
    pub fn publish_future_dated_tables(&self) -> Vec<PlannedStatement> {
        let mut statements = self.create_future_dated_tables(&[]);
        for lookup in &self.target.lookups {
            let Some(table) = self.get_future_dated_table(lookup) else { continue };
            let columns = self.list_future_dated_columns(lookup);
            let query = Select::scan(get_shadow_name(&table), S).add_columns(S.columns(&columns)).into();
            statements.push(Statement::Insert { table, columns, query, joins: JoinHint::Scan }.into());
        }
        statements
    }
}

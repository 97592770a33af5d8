//! Generates the rows of a calendar: all of them for a refill, and those that a lookup finds missing.
//!
//! Invariant: a calendar gets a day in the transaction that writes the first fact of that day, or in an earlier one.

use std::collections::BTreeSet;

use jiff::civil::Date;
use nightload_core::Result;
use nightload_core::connector::Connection;
use nightload_core::model::{Column, DateTimeValue, Rows, Type, Value};
use nightload_core::sql::{JoinHint, Relation, Select, Statement, TableAlias};

use super::blocks::InputChange;
use super::change_applier::{ChangeApplier, Refill};
use crate::compaction::Operation;
use crate::plan::{Calendar, parse_day};
use crate::sqlgen::{PlannedStatement, RowCountUse, StagedRows, StatementBuilder};

/// The days in `column` of `rows`.
pub fn read_days(warehouse: &mut dyn Connection, (rows, column): (Select, Column)) -> Result<BTreeSet<Date>> {
    let columns = [Column::new(column.name, Type::Date)];
    let mut day_numbers = Vec::new();
    warehouse.scan_rows(&columns, &rows, &mut |row| {
        day_numbers.extend(Value::decode(row.cell(0), &columns[0])?.as_time_value(Type::Date));
        Ok(())
    })?;
    day_numbers.into_iter().map(|time| parse_day(Value::Timestamp(time))).collect()
}

/// One row for each of `days`, encoded for `columns`, which has one element for each part of `calendar`.
pub fn encode_days(calendar: &Calendar, columns: &[Column], days: impl IntoIterator<Item = Date>) -> Result<Rows> {
    let mut rows = Rows::default();
    for day in days {
        let mut writer = rows.start_row(columns.len());
        for (value, column) in calendar.compute_row(day).zip(columns) {
            writer.write_cell_with(|cell| value.encode(column, cell))?;
        }
    }
    Ok(rows)
}

impl ChangeApplier<'_> {
    /// The configured range and the days that the table has. No key is listed, so that none is deleted.
    pub(super) fn generate_calendar(&mut self, builder: StatementBuilder<'_>, calendar: &Calendar) -> Result<Refill> {
        let mut stored_days = BTreeSet::new();
        if builder.target.existing.is_some() {
            self.execute_pending()?;
            stored_days = read_days(self.get_warehouse()?, builder.scan_stored_days())
                .map_err(|error| error.add_context(&builder.target.name))?;
        }
        let rows = self.load_days(builder, calendar, calendar.list_days(&stored_days))?;
        Ok(Refill::Copy { rows, keys: None })
    }

    /// Gives each calendar that the builder's target looks up the days that `rows` refer to.
    pub fn extend_calendars(
        &mut self,
        builder: StatementBuilder<'_>,
        rows: &StagedRows,
        clock: DateTimeValue,
    ) -> Result<()> {
        let mut searches = Vec::new();
        for (lookup_index, lookup) in builder.target.lookups.iter().enumerate() {
            if let Some(calendar) = builder.model.targets[lookup.dimension].get_calendar() {
                let [creation, insert] = builder.list_missing_days(lookup_index, rows);
                self.add_statement(creation);
                searches.push((lookup_index, calendar, self.add_statement(insert)));
            }
        }
        if searches.is_empty() {
            return Ok(());
        }
        let results = self.execute_pending()?;
        for (lookup_index, calendar, insert) in searches {
            if results.get_row_count(insert) == 0 {
                continue;
            }
            let lookup = &builder.target.lookups[lookup_index];
            let (table, column) = builder.get_missing_days_table(lookup_index);
            let missing_days = read_days(self.get_warehouse()?, (Select::scan_unaliased(table), column))
                .map_err(|error| error.add_context(format!("{}: `{}`", builder.target.name, lookup.column.name)))?;
            self.insert_days(self.get_builder(lookup.dimension), calendar, &missing_days, clock)?;
        }
        Ok(())
    }

    fn insert_days(
        &mut self,
        builder: StatementBuilder<'_>,
        calendar: &Calendar,
        missing_days: &BTreeSet<Date>,
        clock: DateTimeValue,
    ) -> Result<()> {
        let mut days = calendar.list_days(missing_days);
        days.retain(|day| missing_days.contains(day) || !(calendar.start..=calendar.end).contains(day));
        let rows = self.load_days(builder, calendar, days)?;
        let insert = builder.insert_missing_rows(&builder.select_as_staged(&rows, clock, JoinHint::Seek), None);
        let row_count_use = RowCountUse::Statistic(builder.target_index, Operation::Insert);
        self.add_statement(PlannedStatement { row_count_use, ..insert });
        self.targets[builder.target_index].change = InputChange::Unlisted;
        Ok(())
    }

    /// Loads `days` into a temporary table, and returns the calendar's fields for them.
    fn load_days(
        &mut self,
        builder: StatementBuilder<'_>,
        calendar: &Calendar,
        days: BTreeSet<Date>,
    ) -> Result<Relation> {
        let target = builder.target;
        let table = builder.get_temporary_table("copy");
        let columns = builder.get_nullable_fields()[..calendar.parts.len()].to_vec();
        let rows = encode_days(calendar, &columns, days).map_err(|error| error.add_context(&target.name))?;
        self.targets[builder.target_index].counts.changes_read += rows.len() as u64;
        self.add_statement(Statement::CreateTemporaryTable {
            table: table.clone(),
            columns: columns.clone(),
            index: Vec::new(),
        });
        self.add_statements(builder.load_rows(table.clone(), columns, &rows.into()));
        Ok(builder.select_calendar_fields(calendar, Select::scan(table, TableAlias::TARGET)))
    }
}

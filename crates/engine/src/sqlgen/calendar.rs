//! The rows of a calendar, and the days that lookups to one refer to.
//!
//! Invariant: a time without a zone belongs to its own date, and an instant to its date in the source's zone.

use nightload_core::model::{Column, TableName, Type};
use nightload_core::sql::{Expr, Relation, Select, TableAlias};

use super::literals::shift_to_utc;
use super::{PlannedStatement, S, StagedRows, StatementBuilder, T};
use crate::plan::{Calendar, Lookup};

const DAY: &str = "nightload_day";

impl StatementBuilder<'_> {
    /// The calendar's fields, for `rows` that have its generated columns as `T`.
    pub fn select_calendar_fields(&self, calendar: &Calendar, mut rows: Select) -> Relation {
        let (part_fields, added_fields) = self.target.fields.split_at(calendar.parts.len());
        for (part, field) in calendar.parts.iter().zip(part_fields) {
            rows = rows.add_named_column(part.name, T.column(&field.column));
        }
        let mut fields = Select::scan(rows, T);
        for (part, field) in calendar.parts.iter().zip(part_fields) {
            fields = fields.add_named_column(&field.column.name, T.named(part.name));
        }
        for (value, field) in calendar.added_values.iter().zip(added_fields) {
            fields = fields.add_named_column(&field.column.name, Expr::Native(value.sql.clone()));
        }
        fields.into()
    }

    /// The calendar's rows that have a date, as `T`, and the column of that date.
    pub fn scan_stored_days(&self) -> (Select, Column) {
        (self.scan_target().add_filter(!self.is_unmatched(T)), self.target.fields[self.target.key[0]].column.clone())
    }

    /// The day that `row` refers to through `lookup`.
    pub(super) fn build_day(&self, lookup: &Lookup, row: TableAlias<'_>) -> Expr {
        let field = &self.target.fields[lookup.on[0]];
        let mut time = shift_to_utc(row.column(&field.column), 0);
        if field.is_instant()
            && let Some(offset_seconds) = self.build_local_offset(&time)
        {
            time = shift_to_utc(time, offset_seconds);
        }
        Expr::UtcDate(Box::new(time))
    }

    /// `build_day` is not NULL.
    pub(super) fn has_day(&self, lookup: &Lookup, row: TableAlias<'_>) -> Expr {
        let time = shift_to_utc(row.column(&self.target.fields[lookup.on[0]].column), 0);
        Expr::UtcDate(Box::new(time)).is_not_null()
    }

    /// The temporary table of `list_missing_days`, and its column.
    pub fn get_missing_days_table(&self, lookup_index: usize) -> (TableName, Column) {
        (self.get_temporary_table(&format!("days{lookup_index}")), self.build_internal_column(DAY, Type::Date))
    }

    /// Lists the days that `rows` refer to through a lookup, and that its calendar lacks. The last statement counts them.
    pub fn list_missing_days(&self, lookup_index: usize, rows: &StagedRows) -> [PlannedStatement; 2] {
        let lookup = &self.target.lookups[lookup_index];
        let calendar = self.for_target(lookup.dimension);
        let days =
            rows.scan().add_filter(self.is_written()).set_distinct().add_named_column(DAY, self.build_day(lookup, S));
        let missing_days = Select::scan(days, S)
            .add_left_join(calendar.get_table(), T, calendar.has_key(T, [S.named(DAY)]))
            .add_filter(S.named(DAY).is_not_null().and(calendar.is_unmatched(T)))
            .add_columns([S.named(DAY)]);
        let (_, column) = self.get_missing_days_table(lookup_index);
        self.materialize(&format!("days{lookup_index}"), vec![column], missing_days, rows.joins)
    }
}

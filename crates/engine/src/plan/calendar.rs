//! A generated date dimension: its columns, their values for a day, and the days that it must have.
//!
//! Invariant: a row depends only on its date and `fiscal_start_month`, so it is the same whenever it is generated.

use std::collections::BTreeSet;

use jiff::civil::{Date, Weekday};
use jiff::{Span, ToSpan};
use nightload_core::model::{Column, Type, Value};
use nightload_core::{Error, Result};

use super::{Expression, Origin, Target};

/// The column that lookups match, and the one whose value they store.
pub const DATE: &str = "date";
pub const DATE_KEY: &str = "date_key";

/// A day that is further than this from the configured range stands for "never" or "always", or is a typing error.
const MAX_EXTENSION_YEARS: i16 = 50;
/// The day that `Value::Date` counts from.
const EPOCH: Date = Date::constant(2000, 1, 1);

const MONTH_NAMES: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const DAY_NAMES: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const NAME: Type = Type::Text(Some(9));

#[derive(Debug, Clone, Copy)]
pub struct DatePart {
    pub name: &'static str,
    pub ty: Type,
    /// Takes the day and `fiscal_start_month`.
    compute: fn(Date, i8) -> Value<'static>,
}

pub const DATE_PARTS: [DatePart; 16] = [
    DatePart::new(DATE_KEY, Type::Int32, |day, _| {
        Value::Int(i64::from(day.year()) * 10_000 + i64::from(day.month()) * 100 + i64::from(day.day()))
    }),
    DatePart::new(DATE, Type::Date, |day, _| Value::Date((day - EPOCH).get_days())),
    DatePart::new("year", Type::Int32, |day, _| Value::Int(day.year().into())),
    DatePart::new("quarter", Type::Int32, |day, _| Value::Int(get_quarter(day.month()))),
    DatePart::new("month", Type::Int32, |day, _| Value::Int(day.month().into())),
    DatePart::new("month_name", NAME, |day, _| Value::Text(MONTH_NAMES[day.month() as usize - 1])),
    DatePart::new("day", Type::Int32, |day, _| Value::Int(day.day().into())),
    DatePart::new("day_of_week", Type::Int32, |day, _| Value::Int(day.weekday().to_monday_one_offset().into())),
    DatePart::new("day_name", NAME, |day, _| Value::Text(DAY_NAMES[day.weekday().to_monday_zero_offset() as usize])),
    DatePart::new("day_of_year", Type::Int32, |day, _| Value::Int(day.day_of_year().into())),
    DatePart::new("iso_year", Type::Int32, |day, _| Value::Int(day.iso_week_date().year().into())),
    DatePart::new("iso_week", Type::Int32, |day, _| Value::Int(day.iso_week_date().week().into())),
    DatePart::new("is_weekend", Type::Bool, |day, _| {
        Value::Bool(matches!(day.weekday(), Weekday::Saturday | Weekday::Sunday))
    }),
    // A fiscal year has the number of the calendar year in which it ends.
    DatePart::new("fiscal_year", Type::Int32, |day, start_month| {
        Value::Int(i64::from(day.year()) + i64::from(start_month > 1 && day.month() >= start_month))
    }),
    DatePart::new("fiscal_quarter", Type::Int32, |day, start_month| {
        Value::Int(get_quarter(get_fiscal_month(day, start_month)))
    }),
    DatePart::new("fiscal_month", Type::Int32, |day, start_month| {
        Value::Int(get_fiscal_month(day, start_month).into())
    }),
];

impl DatePart {
    const fn new(name: &'static str, ty: Type, compute: fn(Date, i8) -> Value<'static>) -> Self {
        Self { name, ty, compute }
    }
}

fn get_quarter(month: i8) -> i64 {
    i64::from((month - 1) / 3 + 1)
}

fn get_fiscal_month(day: Date, start_month: i8) -> i8 {
    (day.month() - start_month).rem_euclid(12) + 1
}

/// The day of a date, or of a time at midnight.
pub fn parse_day(value: Value<'_>) -> Result<Date> {
    let day_number = value.as_time_value(Type::Date).and_then(|time| time.as_day());
    let offset = day_number.and_then(|number| Span::new().try_days(number).ok());
    let day = offset.and_then(|offset| EPOCH.checked_add(offset).ok()).filter(|day| day.year() >= 1);
    day.ok_or_else(|| Error::setup(format!("{value} is not a day of the years 1 to 9999"), "correct that date"))
}

#[derive(Debug, Clone)]
pub struct Calendar {
    pub start: Date,
    pub end: Date,
    pub fiscal_start_month: i8,
    /// One for each of the target's first fields.
    pub parts: Vec<DatePart>,
    /// One for each further field. They read `parts` under their own names.
    pub added_values: Vec<Expression>,
}

impl Calendar {
    /// One value for each of `parts`.
    pub fn compute_row(&self, day: Date) -> impl Iterator<Item = Value<'static>> {
        self.parts.iter().map(move |part| (part.compute)(day, self.fiscal_start_month))
    }

    /// The configured range, extended so that it has `days`.
    pub fn list_days(&self, days: &BTreeSet<Date>) -> BTreeSet<Date> {
        let limit = MAX_EXTENSION_YEARS.years();
        let mut near_days = days.range(self.start.saturating_sub(limit)..=self.end.saturating_add(limit)).copied();
        let first_day = near_days.clone().next().map_or(self.start, |day| day.min(self.start));
        let last_day = near_days.next_back().map_or(self.end, |day| day.max(self.end));
        first_day.series(1.day()).take_while(|day| *day <= last_day).chain(days.iter().copied()).collect()
    }
}

impl Target {
    pub fn get_calendar(&self) -> Option<&Calendar> {
        if let Origin::Calendar(calendar) = &self.origin { Some(calendar) } else { None }
    }

    /// The column whose value a lookup to this table stores.
    pub fn get_surrogate_column(&self) -> Option<&Column> {
        let Some(calendar) = self.get_calendar() else { return self.metadata_columns.surrogate_key.as_ref() };
        calendar.parts.iter().position(|part| part.name == DATE_KEY).map(|index| &self.fields[index].column)
    }

    /// The columns that the loader generates for a calendar.
    pub fn list_part_columns(&self) -> Vec<Column> {
        let part_count = self.get_calendar().map_or(0, |calendar| calendar.parts.len());
        self.fields[..part_count].iter().map(|field| field.column.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use jiff::civil::date;
    use nightload_core::sql::join_list;

    use super::*;

    fn build_calendar(fiscal_start_month: i8) -> Calendar {
        let (start, end) = (date(2024, 1, 1), date(2024, 1, 3));
        Calendar { start, end, fiscal_start_month, parts: DATE_PARTS.to_vec(), added_values: Vec::new() }
    }

    #[test]
    fn parts_follow_iso_weeks_and_the_fiscal_year() {
        for (day, start_month, expected) in [
            (
                date(2021, 1, 3),
                1,
                "20210103, 2021-01-03, 2021, 1, 1, January, 3, 7, Sunday, 3, 2020, 53, true, 2021, 1, 1",
            ),
            (
                date(2024, 10, 31),
                11,
                "20241031, 2024-10-31, 2024, 4, 10, October, 31, 4, Thursday, 305, 2024, 44, false, 2024, 4, 12",
            ),
            (
                date(2024, 12, 30),
                11,
                "20241230, 2024-12-30, 2024, 4, 12, December, 30, 1, Monday, 365, 2025, 1, false, 2025, 1, 2",
            ),
        ] {
            assert_eq!(join_list(build_calendar(start_month).compute_row(day), |value| value.to_string()), expected);
        }
    }

    #[test]
    fn a_near_day_extends_the_range_and_a_far_day_is_added_alone() {
        let days = BTreeSet::from([date(1900, 1, 1), date(2023, 12, 30), date(2024, 1, 5), date(9999, 12, 31)]);
        assert_eq!(
            join_list(build_calendar(1).list_days(&days), |day| day.to_string()),
            "1900-01-01, 2023-12-30, 2023-12-31, 2024-01-01, 2024-01-02, 2024-01-03, 2024-01-04, 2024-01-05, 9999-12-31"
        );
    }
}

//! Compares a calendar's table with the rows that would be generated for it.

use nightload_core::Result;
use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::Connection;
use nightload_core::model::{Row, Value, describe_key};

use super::hashing::hash_values;
use super::report::{Comparison, Problem};
use crate::apply::{encode_days, read_days};
use crate::plan::{Calendar, parse_day};
use crate::sqlgen::StatementBuilder;

/// Checks the generated columns. Those of `add` are computed values.
pub fn compare_calendar(
    builder: StatementBuilder<'_>,
    calendar: &Calendar,
    warehouse: &mut dyn Connection,
    comparison: &mut Comparison,
) -> Result<()> {
    let target = builder.target;
    let columns = target.list_part_columns();
    let date_index = target.key[0];
    let stored_days = read_days(warehouse, builder.scan_stored_days())?;
    for day in calendar.list_days(&stored_days).difference(&stored_days) {
        comparison.add_problem(Problem::Missing, 1, || format!("({}={day})", columns[date_index].name));
    }

    let mut buffer = Vec::new();
    let mut hash_row = |row: Row<'_>| hash_values(row.cells().zip(&columns), &mut buffer);
    warehouse.scan_rows(&columns, &builder.scan_live_rows(), &mut |row| {
        let date = Value::decode(row.cell(date_index), &columns[date_index])?;
        if date != Value::Null {
            let expected = encode_days(calendar, &columns, [parse_day(date)?])?;
            if hash_row(row)? != hash_row(Row::new(expected.bytes()))? {
                comparison.add_problem(Problem::Different, 1, || describe_key(row, &columns, &target.key));
            }
        }
        check_cancellation()
    })
}

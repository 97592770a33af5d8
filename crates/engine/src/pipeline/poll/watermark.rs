//! Computes the cursor to save after a poll or a snapshot.
//!
//! Invariant: a time or row version cursor never passes the least value that an open source transaction may commit.
//! That limit is read before the rows are.

use std::time::Duration;

use jiff::tz::TimeZone;
use nightload_core::connector::{Connection, CursorWatermark, Record, Source, query_records};
use nightload_core::model::{Column, DateTimeValue, Type};
use nightload_core::sql::{Expr, Function, Select, TableAlias};
use nightload_core::{Error, Result};

use super::cursor::NextCursor;
use crate::plan::Input;
use crate::planner::Plan;
use crate::sources::Sources;

/// How far back a poll reads again where the source cannot show its open transactions.
const DEFAULT_LOOKBACK: Duration = Duration::from_secs(3600);

/// What must be read of a table before its rows are.
pub struct CursorLimit {
    target_index: usize,
    bound: CursorBound,
    tokens: Vec<String>,
}

/// The least cursor value that a row not yet visible may have.
enum CursorBound {
    /// There is none for a serial id: the scan of keys finds its late commits.
    Serial,
    RowVersion {
        cell: Vec<u8>,
        history: String,
    },
    /// `age_micros` is how far `time` is behind the source's clock.
    Time {
        time: DateTimeValue,
        age_micros: i64,
    },
}

/// Returns one for each of `targets` that has a cursor.
pub fn read_cursor_limits(source: &mut Sources, plan: &Plan, targets: &[usize]) -> Result<Vec<CursorLimit>> {
    let find_cursor = |index: &usize| {
        let input = plan.model.targets[*index].get_input()?;
        Some((*index, input, input.cursor.as_ref()?))
    };
    let inputs: Vec<_> = targets.iter().filter_map(find_cursor).collect();
    if inputs.is_empty() {
        return Ok(Vec::new());
    }
    let tables: Vec<_> = inputs.iter().map(|(_, input, _)| &input.table).collect();
    let mut limits = Vec::new();
    for ((target_index, input, cursor), mut tokens) in inputs.into_iter().zip(source.read_table_tokens(&tables)?) {
        // A column's token changes when the column is retyped or replaced.
        let columns = input.columns.iter().chain([cursor]);
        tokens.extend(columns.map(|column| format!("column {} {}", column.id, column.native)));
        let zone = plan.model.find_source_zone(&plan.model.targets[target_index]);
        let bound = source
            .call_source(&input.table.name.source_name, |source| read_cursor_bound(source, input, cursor, zone))?;
        limits.push(CursorLimit { target_index, bound, tokens });
    }
    Ok(limits)
}

fn read_cursor_bound(
    source: &mut dyn Source,
    input: &Input,
    cursor: &Column,
    zone: Option<&TimeZone>,
) -> Result<CursorBound> {
    if cursor.is_whole_number() {
        return Ok(CursorBound::Serial);
    }
    let now = source.get_current_time()?;
    let instant = match source.get_cursor_watermark(cursor)? {
        Some(CursorWatermark::Cell(cell, history)) => return Ok(CursorBound::RowVersion { cell, history }),
        Some(CursorWatermark::Time(oldest)) => oldest.min(now.minus(input.lookback.unwrap_or_default())),
        None => now.minus(input.lookback.unwrap_or(DEFAULT_LOOKBACK)),
    };
    let time = match (cursor.ty, zone) {
        (Type::Instant(_), _) => instant,
        (_, Some(zone)) => find_earliest_local_time(instant, zone)?,
        (_, None) => {
            let cause =
                format!("{}: the cursor has no time zone, and the source's own cannot be found out", input.table.name);
            return Err(Error::setup(cause, "set `timezone` under [source]"));
        }
    };
    Ok(CursorBound::Time { time, age_micros: now.micros.saturating_sub(instant.micros) })
}

/// `reader` is the connection through which the rows are read.
pub fn read_next_cursors(
    reader: &mut dyn Connection,
    plan: &Plan,
    limits: Vec<CursorLimit>,
) -> Result<Vec<NextCursor>> {
    let mut cursors = Vec::new();
    for CursorLimit { target_index, bound, tokens } in limits {
        let Some(input) = plan.model.targets[target_index].get_input() else { continue };
        let Some(cursor) = &input.cursor else { continue };
        let saved = plan.tables[target_index].metadata.cursor.as_deref();
        let value = match bound {
            CursorBound::Serial => read_serial_cursor(reader, input, cursor, saved)?,
            CursorBound::RowVersion { cell, history } => Some(format!("{}/{history}", hex::encode(cell))),
            CursorBound::Time { time, age_micros } => read_time_cursor(reader, input, cursor, time, age_micros)?,
        };
        cursors.push(NextCursor { target_index, value, tokens });
    }
    Ok(cursors)
}

/// The highest id, and after a comma the highest one that was `saved` before it.
/// A transaction that commits late most likely has an id between the two.
fn read_serial_cursor(
    reader: &mut dyn Connection,
    input: &Input,
    cursor: &Column,
    saved: Option<&str>,
) -> Result<Option<String>> {
    let Some(record) = query_maximum(reader, input, Expr::unqualified_column(&cursor.name), Type::Int64)? else {
        return Ok(None);
    };
    let highest_id: i64 = record.parse(0)?;
    // A cursor of another type, from before the package file was edited, gives no earlier id.
    let mut earlier_ids = saved.unwrap_or_default().split(',').filter_map(|id| id.parse::<i64>().ok());
    Ok(Some(match earlier_ids.find(|id| *id < highest_id) {
        Some(earlier_id) => format!("{highest_id},{earlier_id}"),
        None => highest_id.to_string(),
    }))
}

/// A time that is no later than `limit`, and at least `age_micros` before the newest row, since the application may
/// stamp rows by another clock or in another zone.
fn read_time_cursor(
    reader: &mut dyn Connection,
    input: &Input,
    cursor: &Column,
    limit: DateTimeValue,
    age_micros: i64,
) -> Result<Option<String>> {
    let value = Expr::ComparableTime(Box::new(Expr::unqualified_column(&cursor.name)));
    let ty = if let Type::Instant(_) = cursor.ty { Type::INSTANT } else { Type::Timestamp(6) };
    let Some(record) = query_maximum(reader, input, value, ty)? else { return Ok(None) };
    let newest = record.parse_instant(0)?;
    // Whole seconds suit every type, and one second less covers a value that was rounded down when it was stored.
    let time = newest.plus_micros(-age_micros).min(limit).floor(0).plus_micros(-1_000_000);
    Ok(time.is_finite().then(|| time.to_string()))
}

/// The maximum of `value` in the source table; `None` if that is NULL.
fn query_maximum(reader: &mut dyn Connection, input: &Input, value: Expr, ty: Type) -> Result<Option<Record>> {
    let maximum = Select::scan_unaliased(&input.table.name).add_named_column("highest", Function::Max.call([value]));
    let records = query_records(reader, &[("highest", ty)], &Select::scan(maximum, TableAlias("m")))
        .map_err(|error| error.add_context(&input.table.name))?;
    Ok(records.into_iter().next().filter(|record| record.get_optional(0).is_some()))
}

/// The earliest local time in `zone` from `instant` on. It precedes the current one if clocks are about to go back.
fn find_earliest_local_time(instant: DateTimeValue, zone: &TimeZone) -> Result<DateTimeValue> {
    let local_time = instant.to_local(zone)?;
    let Some(transition) = zone.following(instant.to_timestamp()?).next() else { return Ok(local_time) };
    Ok(local_time.min(DateTimeValue::from(transition.timestamp()).to_local(zone)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cursor_stays_before_the_hour_that_clocks_repeat() {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let find_local =
            |utc| find_earliest_local_time(DateTimeValue::parse_instant(utc).unwrap(), &berlin).unwrap().to_string();
        assert_eq!(find_local("2026-10-25 00:40"), "2026-10-25 02:00:00");
        assert_eq!(find_local("2026-10-25 01:40"), "2026-10-25 02:40:00");
        assert_eq!(find_local("2026-07-01 10:00"), "2026-07-01 12:00:00");
    }
}

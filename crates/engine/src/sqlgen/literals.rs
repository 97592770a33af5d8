//! Constants, and the conversion of source times to UTC.

use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use nightload_core::model::time::MICROS_PER_DAY;
use nightload_core::model::{Column, DateTimeValue, Type, Value};
use nightload_core::sql::{Expr, ZoneOffsets};
use nightload_core::{Error, Result};

use super::StatementBuilder;
use super::stage::COMMIT_TIME;

/// How far ahead of now the transitions of a time zone are listed.
const TRANSITION_HORIZON_MICROS: i64 = 20 * 366 * MICROS_PER_DAY;

pub fn to_comparable_time(time: Expr) -> Expr {
    Expr::ComparableTime(Box::new(time))
}

pub fn shift_to_utc(time: Expr, offset_seconds: impl Into<Expr>) -> Expr {
    Expr::ToUtc { time: Box::new(time), offset_seconds: Box::new(offset_seconds.into()) }
}

impl StatementBuilder<'_> {
    /// A value of nightload's own choosing. If the column's type cannot hold it, the warehouse converts its text.
    pub(super) fn build_constant(&self, value: Value<'_>, column: &Column) -> Expr {
        match self.dialect.render_literal(value, column) {
            Ok(_) => Expr::literal(value, column),
            Err(_) => Expr::Code(value.to_string()),
        }
    }

    pub(super) fn build_null(&self, column: &Column) -> Expr {
        Expr::literal(Value::Null, column)
    }

    /// A time as precisely as `column` holds it.
    pub(super) fn build_time(&self, time: DateTimeValue, column: &Column) -> Expr {
        let value = match column.ty {
            Type::Date if !column.is_dynamically_typed => time.floor_to_day().as_day().map_or(Value::Null, Value::Date),
            Type::Timestamp(digits) => Value::Timestamp(time.floor(digits)),
            Type::Instant(digits) => Value::Instant(time.floor(digits)),
            _ => Value::Instant(time),
        };
        self.build_constant(value, column)
    }

    pub(super) fn build_instant(&self, time: DateTimeValue) -> Expr {
        self.build_time(time, &self.build_internal_column(COMMIT_TIME, Type::INSTANT))
    }

    pub(super) fn build_null_instant(&self) -> Expr {
        self.build_null(&self.build_internal_column(COMMIT_TIME, Type::INSTANT))
    }

    /// Fails if an `at` or a calendar lookup needs a time zone that is not known.
    pub fn check_times(&self) -> Result<()> {
        if let Some(field) =
            self.target.list_dated_instants().next().filter(|_| self.model.find_time_zone(self.target).is_none())
        {
            return Err(Error::setup(
                format!(
                    "the day of `{}` depends on the source's time zone, which cannot be found out",
                    field.source_column.name
                ),
                "set `timezone` under [source]",
            ));
        }
        self.target.get_time_columns().try_for_each(|column| self.find_time_zone(column).map(drop))
    }

    /// `value` of `source_column` in UTC. It is in the source's zone if its type has none.
    pub(super) fn convert_to_utc(&self, value: Expr, source_column: &Column) -> Result<Expr> {
        let offset_seconds = match self.find_time_zone(source_column)? {
            Some(zone) => self.build_utc_offset(&value, zone)?,
            None => 0.into(),
        };
        Ok(shift_to_utc(value, offset_seconds))
    }

    /// `None` for a column whose values have a zone of their own.
    fn find_time_zone(&self, source_column: &Column) -> Result<Option<&TimeZone>> {
        match (source_column.ty, self.model.find_time_zone(self.target)) {
            (Type::Instant(_), _) => Ok(None),
            (_, Some(zone)) => Ok(Some(zone)),
            (_, None) => Err(Error::setup(
                format!("`{}` has no time zone, and the source's own cannot be found out", source_column.name),
                "set `timezone` under [source]",
            )),
        }
    }

    /// The seconds to add to the UTC `instant` for the source's local time; `None` if its zone is not known.
    pub(super) fn build_local_offset(&self, instant: &Expr) -> Option<Expr> {
        let zone = self.model.find_time_zone(self.target)?;
        let range_end = DateTimeValue::now().plus_micros(TRANSITION_HORIZON_MICROS);
        let mut offset = i64::from(zone.to_offset(Timestamp::UNIX_EPOCH).seconds());
        let mut periods = Vec::new();
        for transition in zone.following(Timestamp::UNIX_EPOCH) {
            let transition_time = DateTimeValue::from(transition.timestamp());
            if transition_time >= range_end {
                break;
            }
            periods.push((self.build_instant(transition_time), offset));
            offset = transition.offset().seconds().into();
        }
        if periods.is_empty() {
            return Some(Expr::Integer(offset));
        }
        let offsets = Arc::new(ZoneOffsets { periods, last_offset: offset });
        Some(Expr::UtcOffset { local_time: Box::new(instant.clone()), offsets })
    }

    /// The seconds to add to `local_time`. Not every warehouse knows time zones, so each transition is listed.
    fn build_utc_offset(&self, local_time: &Expr, zone: &TimeZone) -> Result<Expr> {
        let range_start = DateTimeValue::default().to_timestamp()?;
        let range_end = DateTimeValue::now().plus_micros(TRANSITION_HORIZON_MICROS);
        let local_column = self.build_internal_column(COMMIT_TIME, Type::Timestamp(6));
        let mut offset = i64::from(zone.to_offset(range_start).seconds());
        let mut periods = Vec::new();
        for transition in zone.following(range_start) {
            let transition_time = DateTimeValue::from(transition.timestamp());
            if transition_time >= range_end {
                break;
            }
            let next_offset = i64::from(transition.offset().seconds());
            // A local time that occurs twice is taken as the first.
            let local_end = transition_time.plus_micros(offset.max(next_offset) * 1_000_000);
            periods.push((self.build_time(local_end, &local_column), -offset));
            offset = next_offset;
        }
        if periods.is_empty() {
            return Ok(Expr::Integer(-offset));
        }
        let offsets = Arc::new(ZoneOffsets { periods, last_offset: -offset });
        Ok(Expr::UtcOffset { local_time: Box::new(to_comparable_time(local_time.clone())), offsets })
    }
}

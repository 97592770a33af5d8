//! Date and time functions.

use std::sync::atomic::Ordering::SeqCst;

use super::{Binder, Scalar};
use crate::error::{Error, Result, fail};
use crate::value::convert::fit_integer;
use crate::value::time::{DAY, MINUTE, Moment, SECOND, parse_offset};
use crate::value::{Held, Kind, Type, Value};

#[derive(Clone, Copy)]
enum Unit {
    Months(i64),
    Ticks(i64),
    /// Only for DATEPART.
    Offset,
}

fn unit(name: &str) -> Result<Unit> {
    Ok(match name.to_lowercase().as_str() {
        "year" | "yy" | "yyyy" => Unit::Months(12),
        "quarter" | "qq" | "q" => Unit::Months(3),
        "month" | "mm" | "m" => Unit::Months(1),
        "day" | "dd" | "d" => Unit::Ticks(DAY),
        "hour" | "hh" => Unit::Ticks(60 * MINUTE),
        "minute" | "mi" | "n" => Unit::Ticks(MINUTE),
        "second" | "ss" | "s" => Unit::Ticks(SECOND),
        "millisecond" | "ms" => Unit::Ticks(10_000),
        "microsecond" | "mcs" => Unit::Ticks(10),
        "tzoffset" | "tz" => Unit::Offset,
        other => return Err(Error::not_modelled(format!("the date part {other}"))),
    })
}

fn months(moment: Moment) -> i64 {
    i64::from(moment.civil().year()) * 12 + i64::from(moment.civil().month()) - 1
}

impl Binder<'_> {
    fn temporal(&self, value: &Scalar, otherwise: Kind) -> Result<Scalar> {
        match value.ty.kind {
            kind if kind.is_temporal() => Ok(value.clone()),
            kind => self.coerce(value.clone(), if kind.is_number() { Kind::DateTime } else { otherwise }),
        }
    }

    /// DATEADD, DATEDIFF and DATEPART, whose first argument is a bare word.
    pub(super) fn by_date_part(&self, name: &str, part: &str, arguments: &[Scalar]) -> Result<Scalar> {
        let unit = unit(part)?;
        Ok(match (name, arguments) {
            ("DATEADD", [count, date]) => {
                let date = self.temporal(date, Kind::DateTime)?;
                let ty = date.ty;
                self.call(&[self.coerce(count.clone(), Kind::Int)?, date], ty, move |values| {
                    add(Moment::of(&values[1], ty.kind)?, unit, values[0].int()?, ty)
                })
            }
            ("DATEDIFF", [from, to]) => {
                let dates = [self.temporal(from, Kind::DateTimeOffset)?, self.temporal(to, Kind::DateTimeOffset)?];
                let kinds = [dates[0].ty.kind, dates[1].ty.kind];
                self.call(&dates, Kind::Int, move |values| {
                    // It counts the boundaries crossed, not the time gone by.
                    let index = |at: usize| {
                        let utc = Moment::of(&values[at], kinds[at])?.utc();
                        match unit {
                            Unit::Months(size) => Ok(months(Moment::at(utc)) / size),
                            Unit::Ticks(size) => Ok(utc / size),
                            Unit::Offset => fail!(9806, "The datepart tzoffset is not supported by datediff."),
                        }
                    };
                    let overflowed = |_| Error::new(535, "The datediff function resulted in an overflow.");
                    fit_integer(index(1)? - index(0)?, Kind::Int.into()).map_err(overflowed)
                })
            }
            ("DATEPART", [date]) => {
                let date = self.temporal(date, Kind::DateTimeOffset)?;
                let kind = date.ty.kind;
                self.call(&[date], Kind::Int, move |values| {
                    let moment = Moment::of(&values[0], kind)?;
                    Ok(Value::Integer(match unit {
                        Unit::Offset => moment.offset,
                        Unit::Months(12) => months(moment) / 12,
                        Unit::Months(size) => months(moment) % 12 / size + 1,
                        Unit::Ticks(DAY) => moment.civil().day().into(),
                        Unit::Ticks(size @ ..SECOND) => moment.local % SECOND / size,
                        Unit::Ticks(size) => moment.local % DAY / size % 60,
                    }))
                })
            }
            _ => fail!(174, "The {name} function was given the wrong number of arguments."),
        })
    }

    pub(super) fn date_function(&self, name: &str, arguments: &[Scalar]) -> Result<Option<Scalar>> {
        let server = &self.session.server;
        let (utc, offset) = (server.utc_now(), server.utc_offset.load(SeqCst));
        let now = |offset: i64, kind: Kind| {
            Ok::<_, Error>(Scalar::constant(Moment { local: utc + offset * MINUTE, offset }.store(kind.into())?, kind))
        };
        Ok(Some(match (name, arguments) {
            ("GETDATE" | "CURRENT_TIMESTAMP", []) => now(offset, Kind::DateTime)?,
            ("GETUTCDATE", []) => now(0, Kind::DateTime)?,
            ("SYSDATETIME", []) => now(offset, Kind::DateTime2)?,
            ("SYSUTCDATETIME", []) => now(0, Kind::DateTime2)?,
            ("SYSDATETIMEOFFSET", []) => now(offset, Kind::DateTimeOffset)?,
            ("YEAR" | "MONTH" | "DAY", [_]) => self.by_date_part("DATEPART", name, arguments)?,
            ("SWITCHOFFSET" | "TODATETIMEOFFSET", [date, zone]) => {
                let (date, switch) = (self.temporal(date, Kind::DateTimeOffset)?, name == "SWITCHOFFSET");
                let (from, ty) = (date.ty.kind, Type { kind: Kind::DateTimeOffset, ..date.ty });
                self.call(&[date, zone.clone()], ty, move |values| {
                    let moment = Moment::of(&values[0], from)?;
                    let offset =
                        if let Value::Text(zone) = &values[1] { parse_offset(zone)? } else { values[1].int()? };
                    Moment { local: if switch { moment.utc() + offset * MINUTE } else { moment.local }, offset }
                        .store(ty)
                })
            }
            _ => return Ok(None),
        }))
    }
}

fn add(moment: Moment, unit: Unit, count: i64, ty: Type) -> Result<Value> {
    let overflow = || Error::new(517, format!("Adding a value to a '{ty}' column caused an overflow."));
    let moved = match unit {
        Unit::Ticks(size) if size == DAY || ty.kind != Kind::Date => {
            Moment { local: moment.local.saturating_add(count.saturating_mul(size)), ..moment }
        }
        Unit::Months(size) => {
            let span = jiff::Span::new().try_months(count * size).map_err(|_| overflow())?;
            moment.with_civil(moment.civil().checked_add(span).map_err(|_| overflow())?)
        }
        _ => fail!(9810, "The datepart is not supported by date function dateadd for data type {ty}."),
    };
    moved.store(ty).map_err(|_| overflow())
}

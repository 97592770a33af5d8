//! Dates and times as ticks of 100 ns since 0001-01-01.

use jiff::SignedDuration;
use jiff::civil::{self, DateTime};

use super::{Held, Kind, Type, Value};
use crate::error::{Error, Result, fail};

pub const SECOND: i64 = 10_000_000;
pub const MINUTE: i64 = 60 * SECOND;
pub const DAY: i64 = 1440 * MINUTE;
pub const YEAR_1900: i64 = 693_595 * DAY;
pub const YEAR_1970: i64 = 719_162 * DAY;
const YEAR_1753: i64 = 639_905 * DAY;
const YEAR_10000: i64 = 3_652_059 * DAY;
const ORIGIN: DateTime = civil::datetime(1, 1, 1, 0, 0, 0, 0);

/// A wall-clock time, and its zone's minutes east of UTC.
#[derive(Clone, Copy)]
pub struct Moment {
    pub local: i64,
    pub offset: i64,
}

pub fn ticks(duration: SignedDuration) -> i64 {
    (duration.as_nanos() / 100) as i64
}

/// datetime counts 1/300 s, which it shows as whole milliseconds.
pub fn to_300ths(time: i64) -> i64 {
    (time * 300 + SECOND / 2) / SECOND
}

pub fn from_300ths(count: i64) -> i64 {
    (count * 10 + 1) / 3 * 10_000
}

pub fn round_to_datetime(ticks: i64) -> i64 {
    ticks - ticks % DAY + from_300ths(to_300ths(ticks % DAY))
}

impl Moment {
    pub fn at(local: i64) -> Self {
        Self { local, offset: 0 }
    }

    pub fn utc(self) -> i64 {
        self.local - self.offset * MINUTE
    }

    pub fn of(value: &Value, kind: Kind) -> Result<Self> {
        Ok(match kind {
            Kind::DateTimeOffset => {
                let parts = value.text()?.split_once(' ');
                let parts = parts.and_then(|(utc, offset)| utc.parse::<i64>().ok().zip(offset.parse::<i64>().ok()));
                let (utc, offset) = parts.ok_or_else(unreadable)?;
                Self { local: utc + offset * MINUTE, offset }
            }
            Kind::Time => Self::at(YEAR_1900 + value.int()?),
            _ => Self::at(value.int()?),
        })
    }

    /// Rounds to what the type can hold.
    pub fn store(self, ty: Type) -> Result<Value> {
        let round = |unit: i64| self.local.saturating_add(unit / 2) / unit * unit;
        let (local, range) = match ty.kind {
            _ if self.local < 0 => (self.local, 0..0),
            Kind::Date => (self.local / DAY * DAY, 0..YEAR_10000),
            Kind::SmallDateTime => (round(MINUTE), YEAR_1900..YEAR_1900 + 65_536 * DAY),
            Kind::DateTime => (round_to_datetime(self.local), YEAR_1753..YEAR_10000),
            _ => (round(10_i64.pow(7 - u32::from(ty.scale))), 0..YEAR_10000),
        };
        let utc = Self { local, ..self }.utc();
        if !range.contains(&local) || ty.kind == Kind::DateTimeOffset && !range.contains(&utc) {
            fail!(242, "The conversion to a {ty} data type resulted in an out-of-range value.");
        }
        Ok(match ty.kind {
            Kind::Time => Value::Integer(local % DAY),
            Kind::DateTimeOffset => Value::Text(format!("{utc:019} {}", self.offset)),
            _ => Value::Integer(local),
        })
    }

    pub fn civil(self) -> DateTime {
        ORIGIN.saturating_add(SignedDuration::new(self.local / SECOND, (self.local % SECOND * 100) as i32))
    }

    pub fn with_civil(self, civil: DateTime) -> Self {
        Self { local: ticks(civil.duration_since(ORIGIN)), ..self }
    }

    /// Reads the ISO 8601 and ODBC forms, which are the ones that do not depend on the language.
    pub fn parse(text: &str, kind: Kind) -> Result<Self> {
        let text = text.trim();
        let (date, rest) = match text.find([' ', 'T']) {
            _ if text.is_empty() || text.get(2..3) == Some(":") => ("1900-01-01", text),
            Some(at) => (&text[..at], &text[at + 1..]),
            None => (text, ""),
        };
        let (time, zone) = rest.split_at(rest.find(['+', '-', 'Z']).unwrap_or(rest.len()));
        let time = if time.trim().is_empty() { "00:00" } else { time.trim() };
        let digits = time.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        if matches!(kind, Kind::DateTime | Kind::SmallDateTime) && (digits > 3 || zone.len() > 1) {
            return Err(unreadable());
        }
        let date: civil::Date = date.parse().map_err(|_| unreadable())?;
        let time: civil::Time = time.parse().map_err(|_| unreadable())?;
        Ok(Self { local: 0, offset: parse_offset(zone)? }.with_civil(date.to_datetime(time)))
    }

    /// Writes the value in one of CONVERT's styles.
    pub fn format(self, ty: Type, style: Option<i64>) -> Result<String> {
        let civil = self.civil();
        let legacy = matches!(ty.kind, Kind::DateTime | Kind::SmallDateTime);
        let (pattern, scale) = match (style, ty.kind) {
            (Some(112), _) => return Ok(civil.strftime("%Y%m%d").to_string()),
            (Some(23), _) | (_, Kind::Date) => return Ok(civil.date().to_string()),
            (None | Some(0 | 100), _) if legacy => return Ok(civil.strftime("%b %e %Y %l:%M%p").to_string()),
            (_, Kind::Time) => ("%H:%M:%S", ty.scale),
            (Some(20 | 120), _) => ("%Y-%m-%d %H:%M:%S", 0),
            (None | Some(21 | 121), _) => ("%Y-%m-%d %H:%M:%S", if legacy { 3 } else { ty.scale }),
            (Some(126), _) => ("%Y-%m-%dT%H:%M:%S", if self.local % SECOND == 0 { 0 } else { ty.scale }),
            (Some(style), _) => return Err(Error::not_modelled(format!("date style {style}"))),
        };
        let mut text = civil.strftime(pattern).to_string();
        if scale > 0 {
            text += &format!(".{:07}", self.local % SECOND)[..=usize::from(scale)];
        }
        if ty.kind == Kind::DateTimeOffset {
            let gap = if style == Some(126) { "" } else { " " };
            let sign = if self.offset < 0 { '-' } else { '+' };
            text += &format!("{gap}{sign}{:02}:{:02}", self.offset.abs() / 60, self.offset.abs() % 60);
        }
        Ok(text)
    }
}

/// Minutes in `+03:00`, `Z` or nothing.
pub fn parse_offset(zone: &str) -> Result<i64> {
    let Some(clock) = zone.strip_prefix(['+', '-']) else {
        return if matches!(zone, "" | "Z") { Ok(0) } else { Err(unreadable()) };
    };
    let clock: civil::Time = clock.parse().map_err(|_| unreadable())?;
    let minutes = i64::from(clock.hour()) * 60 + i64::from(clock.minute());
    Ok(if zone.starts_with('-') { -minutes } else { minutes })
}

fn unreadable() -> Error {
    Error::new(241, "Conversion failed when converting date and/or time from character string.")
}

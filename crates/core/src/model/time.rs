//! Dates and times over PostgreSQL's whole range, at SQL Server's precision.

use std::fmt;
use std::time::Duration;

use jiff::civil::{self, DateTime};
use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

pub const MICROS_PER_DAY: i64 = 86_400_000_000;
const EPOCH: DateTime = civil::datetime(2000, 1, 1, 0, 0, 0, 0);
const UNIX_MICROS_AT_EPOCH: i64 = 946_684_800_000_000;
// The calendar repeats every 400 years, so years outside jiff's range are shifted into it.
const DAYS_PER_ERA: i64 = 146_097;

/// Time since 2000-01-01 00:00, or since midnight for a time of day.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DateTimeValue {
    pub micros: i64,
    /// The seventh fractional digit.
    pub tenths: u8,
}

impl DateTimeValue {
    pub const INFINITY: Self = Self::from_micros(i64::MAX);
    pub const MINUS_INFINITY: Self = Self::from_micros(i64::MIN);
    /// 1900-01-01, where a key's first version starts.
    pub const MIN_VALID_FROM: Self = Self::from_micros(-36_524 * MICROS_PER_DAY);

    pub const fn from_micros(micros: i64) -> Self {
        Self { micros, tenths: 0 }
    }

    pub fn from_unix_micros(micros: i64) -> Self {
        Self::from_micros(micros.saturating_sub(UNIX_MICROS_AT_EPOCH))
    }

    pub fn from_day(day: i32) -> Option<Self> {
        match day {
            i32::MAX => Some(Self::INFINITY),
            i32::MIN => Some(Self::MINUS_INFINITY),
            _ => i64::from(day).checked_mul(MICROS_PER_DAY).map(Self::from_micros),
        }
    }

    /// The date, if this is its midnight.
    pub fn as_day(self) -> Option<i32> {
        match self {
            Self::INFINITY => Some(i32::MAX),
            Self::MINUS_INFINITY => Some(i32::MIN),
            Self { micros, tenths: 0 } if micros % MICROS_PER_DAY == 0 => Some((micros / MICROS_PER_DAY) as i32),
            _ => None,
        }
    }

    pub fn now() -> Self {
        Timestamp::now().into()
    }

    pub fn plus_micros(self, micros: i64) -> Self {
        Self { micros: self.micros.saturating_add(micros), ..self }
    }

    pub fn minus(self, span: Duration) -> Self {
        self.plus_micros(-i64::try_from(span.as_micros()).unwrap_or(i64::MAX))
    }

    pub fn seconds_since(self, earlier: Self) -> f64 {
        self.micros.saturating_sub(earlier.micros) as f64 / 1e6
    }

    pub fn is_finite(self) -> bool {
        self != Self::INFINITY && self != Self::MINUS_INFINITY
    }

    /// Drops all but `digits` fractional digits.
    pub fn floor(self, digits: u8) -> Self {
        if digits >= 7 || !self.is_finite() {
            return self;
        }
        Self::from_micros(self.micros - self.micros.rem_euclid(10_i64.pow(u32::from(6 - digits))))
    }

    pub fn floor_to_day(self) -> Self {
        if self.is_finite() { Self::from_micros(self.micros - self.micros.rem_euclid(MICROS_PER_DAY)) } else { self }
    }

    pub fn to_timestamp(self) -> Result<Timestamp, jiff::Error> {
        Timestamp::from_microsecond(self.micros.saturating_add(UNIX_MICROS_AT_EPOCH))
    }

    /// What clocks in `zone` show at this instant.
    pub fn to_local(self, zone: &TimeZone) -> Result<Self, jiff::Error> {
        Ok(self.plus_micros(i64::from(zone.to_offset(self.to_timestamp()?).seconds()) * 1_000_000))
    }

    /// Reads a date with an optional time, and returns the UTC offset in seconds if the text has one.
    pub fn parse(text: &str) -> Option<(Self, Option<i32>)> {
        if let Some(sign) = get_infinity_name(text) {
            return Some((if sign > 0 { Self::INFINITY } else { Self::MINUS_INFINITY }, None));
        }
        let (day, micros_and_tenths, offset) = parse_parts(text)?;
        let micros = day.checked_mul(MICROS_PER_DAY)?.checked_add(micros_and_tenths.micros)?;
        Some((Self { micros, ..micros_and_tenths }, offset))
    }

    /// Reads a point in time; text without an offset is UTC.
    pub fn parse_instant(text: &str) -> Option<Self> {
        Self::parse(text).map(|(local, offset)| local.plus_micros(-i64::from(offset.unwrap_or(0)) * 1_000_000))
    }

    pub fn parse_time(text: &str) -> Option<Self> {
        if text == "24:00:00" { Some(Self::from_micros(MICROS_PER_DAY)) } else { parse_time_of_day(text.parse().ok()?) }
    }

    pub fn write_time(self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.micros / 1_000_000;
        write!(f, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
        let (mut fraction, mut width) = (self.micros % 1_000_000 * 10 + i64::from(self.tenths), 7);
        if fraction == 0 {
            return Ok(());
        }
        while fraction % 10 == 0 {
            (fraction, width) = (fraction / 10, width - 1);
        }
        write!(f, ".{fraction:0width$}")
    }

    /// Writes the date and time with `zone` after them.
    pub fn write(self, f: &mut fmt::Formatter<'_>, zone: &str) -> fmt::Result {
        match self.as_day() {
            Some(infinite @ (i32::MAX | i32::MIN)) => write_date(f, infinite),
            _ => write_day(f, self.micros.div_euclid(MICROS_PER_DAY), |f| {
                f.write_str(" ")?;
                Self { micros: self.micros.rem_euclid(MICROS_PER_DAY), ..self }.write_time(f)?;
                f.write_str(zone)
            }),
        }
    }
}

impl From<Timestamp> for DateTimeValue {
    fn from(time: Timestamp) -> Self {
        Self::from_unix_micros(time.as_microsecond())
    }
}

impl fmt::Display for DateTimeValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, "")
    }
}

/// Days since 2000-01-01.
pub fn parse_date(text: &str) -> Option<i32> {
    if let Some(sign) = get_infinity_name(text) {
        return Some(if sign > 0 { i32::MAX } else { i32::MIN });
    }
    let (day, time, offset) = parse_parts(text)?;
    i32::try_from(day).ok().filter(|_| time == DateTimeValue::default() && offset.unwrap_or(0) == 0)
}

pub fn write_date(f: &mut fmt::Formatter<'_>, day: i32) -> fmt::Result {
    match day {
        i32::MAX => f.write_str("infinity"),
        i32::MIN => f.write_str("-infinity"),
        _ => write_day(f, day.into(), |_| Ok(())),
    }
}

fn write_day(
    f: &mut fmt::Formatter<'_>,
    day: i64,
    time: impl FnOnce(&mut fmt::Formatter<'_>) -> fmt::Result,
) -> fmt::Result {
    let date = EPOCH.date().saturating_add(SignedDuration::from_hours(day.rem_euclid(DAYS_PER_ERA) * 24));
    let year = i64::from(date.year()) + day.div_euclid(DAYS_PER_ERA) * 400;
    write!(f, "{:04}-{:02}-{:02}", if year > 0 { year } else { 1 - year }, date.month(), date.day())?;
    time(f)?;
    f.write_str(if year > 0 { "" } else { " BC" })
}

fn get_infinity_name(text: &str) -> Option<i8> {
    match text {
        "infinity" => Some(1),
        "-infinity" => Some(-1),
        _ => None,
    }
}

fn parse_parts(text: &str) -> Option<(i64, DateTimeValue, Option<i32>)> {
    let before_christ = text.strip_suffix(" BC");
    let (digits, rest) = before_christ.unwrap_or(text).split_once('-')?;
    let year = i64::from(digits.parse::<u32>().ok().filter(|_| digits.len() >= 4)?);
    let shifted;
    let (eras, text) = if before_christ.is_none() && digits.len() == 4 {
        (0, text)
    } else {
        let since_epoch = before_christ.map_or(year, |_| 1 - year) - 2000;
        shifted = format!("{}-{rest}", 2000 + since_epoch.rem_euclid(400));
        (since_epoch.div_euclid(400), shifted.as_str())
    };
    let pieces = Pieces::parse(text).ok()?;
    let day = pieces.date().duration_since(EPOCH.date()).as_hours() / 24 + eras * DAYS_PER_ERA;
    let offset = pieces.to_numeric_offset().map(|offset| offset.seconds());
    Some((day, parse_time_of_day(pieces.time().unwrap_or_default())?, offset))
}

fn parse_time_of_day(time: civil::Time) -> Option<DateTimeValue> {
    let nanos = time.duration_since(civil::Time::midnight()).as_nanos() as i64;
    (nanos % 100 == 0).then_some(DateTimeValue { micros: nanos / 1000, tenths: (nanos / 100 % 10) as u8 })
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let span = text
        .trim()
        .to_lowercase()
        .parse::<jiff::Span>()
        .and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()));
    span.and_then(Duration::try_from)
        .map_err(|_| format!("`{text}` is not a length of time, such as 30s, 15m, 2h or 7d"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extremes_read_back_as_written() {
        for text in [
            "4713-11-24 00:00:00 BC",
            "0001-12-31 23:59:59.5 BC",
            "1900-01-01 00:00:00",
            "9999-12-31 23:59:59.9999999",
            "294276-12-31 23:59:59.999999",
            "-infinity",
        ] {
            assert_eq!(DateTimeValue::parse_instant(text).unwrap().to_string(), text);
        }
        assert_eq!(DateTimeValue::parse_instant("1900-01-01"), Some(DateTimeValue::MIN_VALID_FROM));
        assert_eq!(DateTimeValue::parse_instant("2000-01-01T03:00:00+03"), Some(DateTimeValue::default()));
        assert_eq!(DateTimeValue::parse("2023-02-29"), None);
    }
}

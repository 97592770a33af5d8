//! Writes dates and times as cells, for the copy and for the log alike.
//!
//! Invariant: a date that no calendar has, such as `0000-00-00`, becomes a cell that every conversion refuses. It
//! becomes NULL only in a column whose `WireFormat` is `Standard`, which is how the catalog marks `zero-dates=null`.

use std::io::Write;

use jiff::civil::{Date, date};
use nightload_core::model::time::MICROS_PER_DAY;
use nightload_core::model::{Cell, Column, ConversionError, RowWriter, Type, WireFormat};

const EPOCH: Date = date(2000, 1, 1);
const SECONDS_PER_DAY: i64 = 86_400;

/// A `date`, `datetime` or `timestamp` as MySQL stores it, which may be invalid.
#[derive(Debug, Clone, Copy, Default)]
pub struct CivilTime {
    pub year: u16,
    pub month: u8,
    pub day: u8,
    pub clock: Clock,
}

/// A time of day, or the magnitude of a `time`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Clock {
    pub hours: u32,
    pub minutes: u8,
    pub seconds: u8,
    pub micros: u32,
}

impl CivilTime {
    /// Reads the layout that `datetime` has in the binary log and in JSON. `packed` has no fraction.
    pub fn from_packed(packed: u64, micros: u32) -> Self {
        let year_and_month = packed >> 22 & 0x1_FFFF;
        Self {
            year: (year_and_month / 13) as u16,
            month: (year_and_month % 13) as u8,
            day: (packed >> 17 & 31) as u8,
            clock: Clock::from_packed(packed & 0x1_FFFF, micros),
        }
    }

    /// Writes a cell of `column`, which is a date, a timestamp or an instant.
    #[inline]
    pub fn write_cell(self, column: &Column, out: &mut RowWriter<'_>) {
        match self.count_days() {
            Some(days) if column.ty == Type::Date => out.write_cell(Cell::Value(&(days as i32).to_be_bytes())),
            Some(days) => {
                let micros = days * MICROS_PER_DAY + self.clock.count_micros();
                out.write_cell(Cell::Value(&micros.to_be_bytes()));
            }
            None if column.wire_format == WireFormat::Standard => out.write_cell(Cell::Null),
            None => out.write_cell(Cell::Value(&ConversionError::encode_invalid_date(self.year, self.month, self.day))),
        }
    }

    /// Days since 2000-01-01; `None` for an invalid date.
    fn count_days(self) -> Option<i64> {
        let date =
            Date::new(self.year.try_into().ok()?, self.month.try_into().ok()?, self.day.try_into().ok()?).ok()?;
        Some(date.duration_since(EPOCH).as_secs() / SECONDS_PER_DAY)
    }
}

impl Clock {
    /// Reads the layout that `time` has in the binary log and in JSON. `packed` has no fraction and no sign.
    pub fn from_packed(packed: u64, micros: u32) -> Self {
        let hours = (packed >> 12 & 0x3FF) as u32;
        Self { hours, minutes: (packed >> 6 & 63) as u8, seconds: (packed & 63) as u8, micros }
    }

    fn count_micros(self) -> i64 {
        let seconds = i64::from(self.hours) * 3600 + i64::from(self.minutes) * 60 + i64::from(self.seconds);
        seconds * 1_000_000 + i64::from(self.micros)
    }

    /// Appends the text that MySQL prints for a `time` with `digits` fractional digits.
    pub fn write_text(self, is_negative: bool, digits: u8, out: &mut Vec<u8>) -> std::io::Result<()> {
        let Self { hours, minutes, seconds, micros } = self;
        let sign = if is_negative { "-" } else { "" };
        write!(out, "{sign}{hours:02}:{minutes:02}:{seconds:02}")?;
        match digits.min(6) {
            0 => Ok(()),
            digits => write!(out, ".{:01$}", micros / 10_u32.pow(6 - u32::from(digits)), usize::from(digits)),
        }
    }
}

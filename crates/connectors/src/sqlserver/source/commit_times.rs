//! Converts commit times to UTC.
//!
//! The server records them in local time without a zone, which SQL Server 2012 cannot name. Each time therefore gets
//! the candidate offset that puts it soonest after the previous commit. The capture job writes an entry at least every
//! five minutes, which makes a daylight saving change detectable.
//!
//! Invariant: the clock sees every commit in order, also those of other tables.

use std::collections::VecDeque;

use jiff::tz::{AmbiguousOffset, TimeZone};
use nightload_core::model::{Column, DateTimeValue, Row, Type, Value};
use nightload_core::{Error, Result};

use super::position::Lsn;
use crate::sqlserver::client::Client;

const FIRST_PAGE_ROWS: usize = 500;
const MAX_PAGE_ROWS: usize = 50_000;
const MICROS_PER_MINUTE: i64 = 60_000_000;

pub struct ServerClock {
    /// Minutes ahead of UTC: at the last commit seen, and now.
    pub offset: i32,
    current_offset: i32,
    zone: Option<TimeZone>,
    last: Option<DateTimeValue>,
}

impl ServerClock {
    /// `zone` is used if it agrees with the server at `now`; it may be the zone of the data only.
    pub fn new(offset: i32, current_offset: i32, now: DateTimeValue, zone: Option<&TimeZone>) -> Self {
        let agrees =
            |zone: &&TimeZone| now.to_timestamp().is_ok_and(|now| zone.to_offset(now).seconds() == current_offset * 60);
        Self { offset, current_offset, zone: zone.filter(agrees).cloned(), last: None }
    }

    /// Takes the times of all commits, in order.
    fn convert_to_utc(&mut self, local: DateTimeValue) -> Result<DateTimeValue> {
        let offsets = match &self.zone {
            None => [self.offset, self.current_offset],
            Some(zone) => {
                match zone.to_ambiguous_timestamp(TimeZone::UTC.to_datetime(local.to_timestamp()?)).offset() {
                    AmbiguousOffset::Unambiguous { offset } => [offset, offset],
                    AmbiguousOffset::Gap { before, after } | AmbiguousOffset::Fold { before, after } => [before, after],
                }
                .map(|offset| offset.seconds() / 60)
            }
        };
        let utc = |offset: i32| local.plus_micros(-i64::from(offset) * MICROS_PER_MINUTE);
        let [first, second] = offsets.map(|offset| {
            let step = self.last.map_or(0, |last| utc(offset).micros - last.micros);
            (step < -MICROS_PER_MINUTE, step.abs(), offset != self.offset, offset)
        });
        self.offset = first.min(second).3;
        Ok(*self.last.insert(utc(self.offset)))
    }
}

/// `cdc.lsn_time_mapping`, read page by page and only as far as it is needed.
pub struct CommitTimes {
    pub clock: ServerClock,
    next_lsn: Lsn,
    page: VecDeque<(Lsn, DateTimeValue)>,
    page_rows: usize,
    isolation_statement: &'static str,
}

impl CommitTimes {
    pub fn new(clock: ServerClock, loaded: Lsn, isolation_statement: &'static str) -> Self {
        Self { clock, next_lsn: loaded, page: VecDeque::new(), page_rows: FIRST_PAGE_ROWS, isolation_statement }
    }

    /// `commit` must be later each time.
    pub fn get_commit_time(&mut self, client: &mut Client, commit: Lsn) -> Result<DateTimeValue> {
        loop {
            if self.page.is_empty() {
                self.fetch_page(client)?;
            }
            match self.page.pop_front() {
                Some((lsn, local)) if lsn < commit => drop(self.clock.convert_to_utc(local)?),
                Some((lsn, local)) if lsn == commit => return self.clock.convert_to_utc(local),
                _ => return Err(Error::gap([], format!("cdc.lsn_time_mapping no longer has the commit {commit}"))),
            }
        }
    }

    fn fetch_page(&mut self, client: &mut Client) -> Result<()> {
        client.send_batch(format!(
            "EXEC sp_executesql N'{} SELECT TOP (@rows) start_lsn, tran_end_time FROM cdc.lsn_time_mapping
             WHERE start_lsn >= @from ORDER BY start_lsn', N'@rows int, @from binary(10)', {}, {}",
            self.isolation_statement, self.page_rows, self.next_lsn
        ))?;
        self.page_rows = (self.page_rows * 10).min(MAX_PAGE_ROWS);
        let columns = [Column::new("start_lsn", Type::Bytes(None)), Column::new("tran_end_time", Type::Timestamp(7))];
        let mut bytes = Vec::new();
        while client.next_rows()? {
            while client.next_row(&columns, &[0], &mut bytes)? {
                let row = Row::new(&bytes);
                let lsn = Lsn::from_cell(row.cell(0))?;
                self.next_lsn = lsn.next();
                if let Value::Timestamp(local) = Value::decode(row.cell(1), &columns[1])? {
                    self.page.push_back((lsn, local));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert_times(day: &str, offsets: [i32; 2], zone: Option<&str>, times: &[&str]) -> Vec<String> {
        let zone = zone.map(|zone| TimeZone::posix(zone).unwrap());
        let now = DateTimeValue::parse_instant(&format!("{day} 12:00")).unwrap();
        let mut clock = ServerClock::new(offsets[0], offsets[1], now, zone.as_ref());
        let utc = |time| {
            clock.convert_to_utc(DateTimeValue::parse_instant(&format!("{day} {time}")).unwrap()).unwrap().to_string()
        };
        times.iter().map(utc).map(|time| time[11..16].to_owned()).collect()
    }

    #[test]
    fn daylight_saving_change_is_detected_with_or_without_the_zone() {
        for zone in [None, Some("CET-1CEST,M3.5.0,M10.5.0/3"), Some("UTC0")] {
            let autumn = convert_times("2024-10-27", [120, 60], zone, &["02:50", "02:55", "02:00", "02:05", "03:00"]);
            assert_eq!(autumn, ["00:50", "00:55", "01:00", "01:05", "02:00"]);
            let spring = convert_times("2024-03-31", [60, 120], zone, &["01:50", "01:55", "03:00", "03:05"]);
            assert_eq!(spring, ["00:50", "00:55", "01:00", "01:05"]);
        }
    }
}

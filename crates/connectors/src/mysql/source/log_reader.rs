//! Reads transactions from one position to another.
//!
//! Invariant: a reader opens only on the log that its position came from, or on one that has the same transactions.

use std::time::{Duration, Instant};

use nightload_core::cancellation::check_cancellation;
use nightload_core::model::DateTimeValue;
use nightload_core::{Error, ErrorKind, Result};

use super::earlier_xa::find_prepared_transaction;
use super::position::MysqlPosition;
use super::router::EventRouter;
use super::server::list_log_files;
use crate::mysql::binlog::event_type;
use crate::mysql::binlog::stream::{Coordinates, EventStream, StreamStart, get_file_number};
use crate::mysql::binlog::transactions::{Boundary, Outcome, TransactionHeader, TransactionStream};
use crate::mysql::client::{Flavor, Mysql};

/// How long the server may report the end of its log while a committed transaction is missing.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// After this much of the log, the warehouse is offered a batch, so that it works while the rest is read.
const SLICE_BYTES: u64 = 16 << 20;

pub struct LogReader {
    stream: TransactionStream,
    flavor: Flavor,
    /// After the last transaction that was read.
    position: MysqlPosition,
    /// MariaDB may be skipping transactions that `position` has, so the stream's coordinates are no place to resume.
    is_seeking: bool,
}

/// Whether a read has stopped at a boundary, where the next can go on.
#[derive(PartialEq)]
pub enum ReadEnd {
    Reached,
    Refused,
}

impl LogReader {
    pub fn open(mysql: &mut Mysql, position: &MysqlPosition) -> Result<Self> {
        let files = list_log_files(mysql)?;
        let coordinates = position.get_coordinates_on(&mysql.server_id);
        let offset = coordinates.map(|coordinates| find_offset(coordinates, &files)).transpose()?.flatten();
        let start = match coordinates.zip(offset) {
            Some((coordinates, offset)) => StreamStart::At { file: &coordinates.file, offset },
            None => StreamStart::After(&position.gtids),
        };
        let events = EventStream::open(mysql, &start, &files)?;
        if let Some(Coordinates { file, created_at: created_at @ Some(_), .. }) = coordinates
            && offset.is_some()
            && *created_at != events.coordinates.created_at
        {
            return Err(build_reset_gap(file));
        }
        Ok(Self {
            stream: TransactionStream::new(events),
            flavor: mysql.flavor,
            position: position.clone(),
            is_seeking: offset.is_none() && mysql.flavor == Flavor::Mariadb,
        })
    }

    pub fn is_at(&self, position: &MysqlPosition) -> bool {
        self.position.gtids == position.gtids && self.position.coordinates == position.coordinates
    }

    /// The position after the last transaction that was read.
    pub fn get_position(&self) -> MysqlPosition {
        self.position.clone()
    }

    pub fn get_file_creation_time(&self) -> Option<u32> {
        self.stream.events.coordinates.created_at
    }

    /// Sends each transaction up to `end` to `router`.
    pub fn read_until(&mut self, end: &MysqlPosition, router: &mut EventRouter<'_>) -> Result<ReadEnd> {
        let mut has_reopened = false;
        let mut progressed_at = Instant::now();
        let mut slice_start = self.stream.events.coordinates.get_sort_key();
        while !has_reached(self.flavor, &self.position, Some(&self.stream.events.coordinates), end) {
            check_cancellation()?;
            let previous_offset = self.stream.events.coordinates.offset;
            match self.stream.read_boundary() {
                // The server may have closed the connection while it was idle.
                Err(error) if error.kind == ErrorKind::Transient && !has_reopened => {
                    has_reopened = true;
                    *self = Self::open(router.mysql, &self.position)?;
                }
                Err(error) => return Err(error),
                Ok(Boundary::Transaction(header)) => {
                    if !self.read_transaction(&header, router)? {
                        return Ok(ReadEnd::Refused);
                    }
                    let (file_number, offset) = self.stream.events.coordinates.get_sort_key();
                    let is_slice_full = file_number != slice_start.0 || offset - slice_start.1 > SLICE_BYTES;
                    slice_start = if is_slice_full { (file_number, offset) } else { slice_start };
                    router.sink.end_transaction(&|| self.position.to_position(), is_slice_full)?;
                }
                Ok(Boundary::Heartbeat) if self.stream.events.coordinates.offset == previous_offset => {
                    if progressed_at.elapsed() > STALL_TIMEOUT {
                        return Err(Error::transient(format!("the binary log ends before {}", end.gtids)));
                    }
                    continue;
                }
                Ok(Boundary::Event(event_type)) if !event_type::is_informational(event_type) => {
                    router.reject_event(event_type)?;
                }
                Ok(Boundary::Heartbeat | Boundary::Event(_)) => {}
            }
            progressed_at = Instant::now();
        }
        self.is_seeking &= end.get_coordinates_on(&self.stream.events.coordinates.server).is_none();
        self.record_coordinates();
        Ok(ReadEnd::Reached)
    }

    /// Returns false, and reads nothing, if the sink does not accept the transaction.
    fn read_transaction(&mut self, header: &TransactionHeader, router: &mut EventRouter<'_>) -> Result<bool> {
        let Some(gtid) = &header.gtid else {
            router.report_gap("a transaction was logged without a GTID, since gtid_mode was not ON")?;
            return self.stream.read_transaction(header, &mut |_, _| Ok(())).map(|_| true);
        };
        if self.position.gtids.contains(gtid) {
            self.stream.read_transaction(header, &mut |_, _| Ok(()))?;
            return Ok(true);
        }
        if !router.start_transaction(header.committed_at) {
            return Ok(false);
        }
        match self.stream.read_transaction(header, &mut |event_type, body| router.route_event(event_type, body))? {
            Outcome::Complete | Outcome::Prepared(_) => {}
            Outcome::Revoked => router.report_gap("the log has a large transaction that was rolled back")?,
            Outcome::CommitsEarlierXa(_) if router.has_no_tables() => {}
            Outcome::CommitsEarlierXa(xa_id) => {
                match find_prepared_transaction(router.mysql, &xa_id, &self.stream.events.coordinates)? {
                    Some(mut spool) => spool
                        .drain_events(&mut Vec::new(), &mut |event_type, body| router.route_event(event_type, body))?,
                    None => router.report_gap("an XA transaction was prepared in a log file that has been purged")?,
                }
            }
        }
        self.position.gtids.insert(gtid);
        self.position.complete_at = self.position.complete_at.max(Some(header.committed_at));
        self.record_coordinates();
        Ok(true)
    }

    #[inline]
    fn record_coordinates(&mut self) {
        let current = &self.stream.events.coordinates;
        match &mut self.position.coordinates {
            _ if self.is_seeking => self.position.coordinates = None,
            // The common case needs no allocation.
            Some(recorded) if (&recorded.server, &recorded.file) == (&current.server, &current.file) => {
                (recorded.offset, recorded.created_at) = (current.offset, current.created_at);
            }
            recorded => *recorded = Some(current.clone()),
        }
    }

    pub fn set_complete_at(&mut self, time: Option<DateTimeValue>) {
        self.position.complete_at = time;
    }
}

/// Whether `position`, which is at `coordinates` in the connected server's log, has every transaction up to `end`.
pub fn has_reached(
    flavor: Flavor,
    position: &MysqlPosition,
    coordinates: Option<&Coordinates>,
    end: &MysqlPosition,
) -> bool {
    match (flavor, coordinates, &end.coordinates) {
        (Flavor::Mariadb, Some(reached), Some(end)) if reached.server == end.server => {
            reached.get_sort_key() >= end.get_sort_key()
        }
        _ => position.gtids.is_superset(&end.gtids),
    }
}

/// The offset at which to resume in the file of `coordinates`; `None` if the server has to search by GTID instead.
fn find_offset(coordinates: &Coordinates, files: &[(String, u64)]) -> Result<Option<u32>> {
    let get_stem = |file: &str| file.rsplit_once('.').map(|(stem, _)| stem.to_owned());
    let is_older = |(file, _): &(String, u64)| {
        get_stem(file) == get_stem(&coordinates.file) && get_file_number(file) < get_file_number(&coordinates.file)
    };
    match files.iter().find(|(file, _)| *file == coordinates.file) {
        Some((_, size)) if *size >= coordinates.offset => Ok(coordinates.offset.try_into().ok()),
        // A purge removes the oldest files first.
        None if !files.iter().any(is_older) => Ok(None),
        _ => Err(build_reset_gap(&coordinates.file)),
    }
}

fn build_reset_gap(file: &str) -> Error {
    Error::gap([], format!("the binary log {file} is not the one that was loaded: the server was reset or restored"))
}

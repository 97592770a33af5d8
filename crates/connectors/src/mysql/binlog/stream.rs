//! A replication connection, which yields the events of the binary log and knows their file and offset.
//!
//! Invariant: each event has passed its checksum, and `EventStream::coordinates` is the end of the last one.

use std::time::Duration;

use mysql::binlog::events::Event;
use mysql::prelude::Queryable;
use mysql::{BinlogDumpFlags, BinlogRequest, BinlogStream};
use nightload_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::event_type;
use super::gtid::GtidSet;
use crate::mysql::client::{Flavor, Mysql, convert_error, open_connection};

/// The offset of a file's first event.
pub const FIRST_OFFSET: u32 = 4;
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);
/// The silence after which a connection counts as hung, in units of `connect-timeout`.
const READ_TIMEOUT_FACTOR: u32 = 6;
const MIN_READ_TIMEOUT: Duration = Duration::from_secs(5);
const CHECKSUM_BYTES: usize = 4;

/// A point in the binary log of one server.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Coordinates {
    /// `Mysql::server_id`.
    pub server: String,
    pub file: String,
    pub offset: u64,
    /// When the file was created, in Unix seconds. After a reset or a restore, another file can have its name.
    pub created_at: Option<u32>,
}

impl Coordinates {
    /// Orders the points of one server.
    pub fn get_sort_key(&self) -> (u64, u64) {
        (get_file_number(&self.file), self.offset)
    }
}

pub fn get_file_number(file: &str) -> u64 {
    file.rsplit('.').next().and_then(|number| number.parse().ok()).unwrap_or(0)
}

pub enum StreamStart<'a> {
    /// The first transaction that is not in the set. The server finds it by scanning a file.
    After(&'a GtidSet),
    At {
        file: &'a str,
        offset: u32,
    },
}

pub struct EventStream {
    events: BinlogStream,
    pub coordinates: Coordinates,
}

impl EventStream {
    /// Connects to the server of `mysql`, which has the binary logs `files`, and reads the header of the first file.
    pub fn open(mysql: &Mysql, start: &StreamStart<'_>, files: &[(String, u64)]) -> Result<Self> {
        let read_timeout = (mysql.options.connect_timeout * READ_TIMEOUT_FACTOR).max(MIN_READ_TIMEOUT);
        let mut connection = open_connection(&mysql.options, Some(read_timeout))?;
        let server: Option<String> = connection
            .query_first("SELECT CAST(COALESCE(/*!80000 @@server_uuid, */ @@server_id) AS CHAR)")
            .map_err(convert_error)?;
        if server.as_ref() != Some(&mysql.server_id) {
            return Err(Error::transient("two connections to the url have reached different servers"));
        }

        // Without capability 4, MariaDB rewrites its GTID events and cannot send XA transactions.
        let mut settings =
            format!("SET @master_heartbeat_period = {}, @mariadb_slave_capability = 4", HEARTBEAT_PERIOD.as_nanos());
        // The server disconnects a reader when another one has its id. Configured ids are rarely this high.
        let mut request = BinlogRequest::new(fastrand::u32(1 << 31..));
        match (start, mysql.flavor) {
            (StreamStart::At { file, offset }, _) => request = request.with_filename(file.as_bytes()).with_pos(*offset),
            (StreamStart::After(gtids), Flavor::Mariadb) => {
                settings += &format!(", @slave_connect_state = '{gtids}', @slave_gtid_strict_mode = 1");
            }
            (StreamStart::After(gtids), Flavor::Mysql) => {
                let text = gtids.to_string();
                let sids = list_source_texts(&text).map(|text| text.parse().map_err(Error::failed));
                let flags = BinlogDumpFlags::BINLOG_THROUGH_GTID;
                request = request.with_use_gtid(true).with_flags(flags).with_sids(sids.collect::<Result<Vec<_>>>()?);
            }
        }
        connection.query_drop(settings).map_err(convert_error)?;
        let events = connection.get_binlog_stream(request).map_err(convert_error)?;

        let coordinates = Coordinates { server: mysql.server_id.clone(), ..Coordinates::default() };
        let mut stream = Self { events, coordinates };
        stream.read_file_header(files)?;
        Ok(stream)
    }

    fn read_file_header(&mut self, files: &[(String, u64)]) -> Result<()> {
        let rotation = self.read_event()?;
        // This event precedes the one that says whether events end in a checksum.
        let name = rotation.data().get(8..).unwrap_or_default();
        let unchecked_name = &name[..name.len().saturating_sub(CHECKSUM_BYTES)];
        let is_named = |(file, _): &&(String, u64)| [name, unchecked_name].contains(&file.as_bytes());
        let (file, _) =
            files.iter().find(is_named).ok_or_else(|| Error::transient("the binary log was just rotated"))?;
        self.coordinates.file.clone_from(file);
        while self.coordinates.created_at.is_none() {
            self.read_event()?;
        }
        Ok(())
    }

    /// Waits for the next event. At the end of the log, that is a heartbeat.
    pub fn read_event(&mut self) -> Result<Event> {
        let event = self.events.next().ok_or_else(|| Error::transient("MySQL has closed the binary log stream"))?;
        let event = event.map_err(convert_error)?;
        let header = event.header();
        let event_type = header.event_type_raw();
        if event_type != event_type::FORMAT_DESCRIPTION
            && let (Some(checksum), Ok(Some(algorithm))) = (event.checksum(), event.footer().get_checksum_alg())
            && u32::from_le_bytes(checksum) != event.calc_checksum(algorithm)
        {
            return Err(self.build_corruption_error());
        }
        match event_type {
            event_type::ROTATE => {
                let mut cursor = Cursor(event.data());
                self.coordinates.offset = cursor.read_number(8).ok_or_else(|| self.build_corruption_error())?;
                self.coordinates.file = String::from_utf8_lossy(cursor.0).into_owned();
                self.coordinates.created_at = None;
            }
            event_type::FORMAT_DESCRIPTION => {
                self.coordinates.created_at = Some(header.timestamp());
                self.advance_offset(header.log_pos());
            }
            _ => self.advance_offset(header.log_pos()),
        }
        Ok(event)
    }

    /// `low_bits` wraps in a file of over 4 GiB, and is 0 in an event that the server has made up.
    fn advance_offset(&mut self, low_bits: u32) {
        let distance = low_bits.wrapping_sub(self.coordinates.offset as u32);
        if low_bits != 0 && distance < 1 << 31 {
            self.coordinates.offset += u64::from(distance);
        }
    }

    pub fn build_corruption_error(&self) -> Error {
        let Coordinates { file, offset, .. } = &self.coordinates;
        Error::gap([], format!("the binary log {file} has a corrupt event near offset {offset}"))
    }
}

/// Splits the text of a MySQL set into one item for each server and tag, which is what the driver parses.
fn list_source_texts(text: &str) -> impl Iterator<Item = String> {
    text.split(',').filter_map(|item| item.split_once(':')).flat_map(|(uuid, parts)| {
        let groups = lazy_regex::regex!(r"([a-z_]\w*:)?[\d-]+(:[\d-]+)*").find_iter(parts);
        groups.map(move |group| format!("{uuid}:{}", group.as_str()))
    })
}

//! Groups events into transactions, and passes on only the events whose effects were committed.
//!
//! The log can have rows that a later `ROLLBACK TO` or `ROLLBACK` undoes, and it has an XA transaction's rows at its
//! `XA PREPARE`. Such rows wait in a spool.
//!
//! Invariant: an event that has been passed on and is then rolled back is reported as `Outcome::Revoked`.

use std::io::{Read, Seek, Write};

use hashbrown::HashMap;
use mysql::binlog::events::{Event, GtidEvent, TransactionPayloadEvent};
use nightload_core::cancellation::check_cancellation;
use nightload_core::model::DateTimeValue;
use nightload_core::{Error, Result};
use tempfile::SpooledTempFile;
use uuid::Uuid;

use super::cursor::{Cursor, parse_little_endian};
use super::event_type;
use super::gtid::Gtid;
use super::statement::{Control, QueryEvent};
use super::stream::EventStream;

/// A transaction that outgrows this is passed on before its end if it can be, and is otherwise spooled to a file.
const MAX_BUFFERED_BYTES: u64 = 1 << 20;
const EVENT_HEADER_BYTES: usize = 19;
const MARIADB_STANDALONE_FLAG: u8 = 0x01;
const MARIADB_PREPARED_XA_FLAG: u8 = 0x40;

/// Receives the type and the body of an event.
pub type EventHandler<'a> = dyn FnMut(u8, &[u8]) -> Result<()> + 'a;

pub struct TransactionHeader {
    /// `None` if it was logged while `gtid_mode` was off.
    pub gtid: Option<Gtid>,
    pub committed_at: DateTimeValue,
    /// It has several events, and ends with a commit. MySQL says so only in the next event.
    is_open: bool,
    is_xa: bool,
}

/// What follows the end of a transaction.
pub enum Boundary {
    Transaction(TransactionHeader),
    /// The log has no further event for now.
    Heartbeat,
    /// An event outside any transaction, with its type.
    Event(u8),
}

pub enum Outcome {
    /// Every committed event has been passed on.
    Complete,
    /// The events wait for the `XA COMMIT` of this id.
    Prepared(String),
    /// It commits an XA transaction with this id, which was prepared before the stream's start.
    CommitsEarlierXa(String),
    Revoked,
}

/// Events in memory, or else in a temporary file.
pub struct Spool {
    file: SpooledTempFile,
    length: u64,
}

impl Spool {
    fn new() -> Self {
        Self { file: SpooledTempFile::new(2 * MAX_BUFFERED_BYTES as usize), length: 0 }
    }

    fn push_event(&mut self, event_type: u8, body: &[u8]) -> Result<()> {
        let [a, b, c, d] = (body.len() as u32).to_le_bytes();
        self.file.write_all(&[a, b, c, d, event_type])?;
        self.file.write_all(body)?;
        self.length += 5 + body.len() as u64;
        Ok(())
    }

    fn truncate(&mut self, length: u64) -> Result<()> {
        self.length = length;
        self.file.set_len(length)?;
        self.file.seek(std::io::SeekFrom::Start(length))?;
        Ok(())
    }

    /// Passes each event to `handle`, and empties the spool.
    pub fn drain_events(&mut self, buffer: &mut Vec<u8>, handle: &mut EventHandler<'_>) -> Result<()> {
        self.file.rewind()?;
        let mut remaining_bytes = self.length;
        while remaining_bytes > 0 {
            let mut header = [0; 5];
            self.file.read_exact(&mut header)?;
            buffer.resize(parse_little_endian(&header[..4]) as usize, 0);
            self.file.read_exact(buffer)?;
            remaining_bytes -= 5 + buffer.len() as u64;
            handle(header[4], buffer)?;
        }
        if self.file.is_rolled() {
            *self = Self::new();
        }
        self.truncate(0)
    }
}

pub struct TransactionStream {
    pub events: EventStream,
    assembler: Assembler,
}

/// The state that outlasts one transaction.
struct Assembler {
    spool: Spool,
    /// By XA id.
    prepared: HashMap<String, Spool>,
    buffer: Vec<u8>,
}

/// The state of the transaction that is being read.
#[derive(Default)]
struct OpenTransaction {
    is_open: bool,
    is_xa: bool,
    xa_id: String,
    /// Each name, with the length of the spool at that point.
    savepoints: Vec<(String, u64)>,
    has_passed_events: bool,
    outcome: Option<Outcome>,
}

impl TransactionStream {
    pub fn new(events: EventStream) -> Self {
        Self { events, assembler: Assembler { spool: Spool::new(), prepared: HashMap::new(), buffer: Vec::new() } }
    }

    /// Reads one event. After `Boundary::Transaction`, the caller must call `read_transaction` or drop the stream.
    pub fn read_boundary(&mut self) -> Result<Boundary> {
        let event = self.events.read_event()?;
        let header = match event.header().event_type_raw() {
            event_type::GTID | event_type::TAGGED_GTID => parse_mysql_header(&event),
            event_type::MARIADB_GTID => parse_mariadb_header(&event),
            event_type::ANONYMOUS_GTID => {
                Some(TransactionHeader { gtid: None, committed_at: get_time(&event), is_open: false, is_xa: false })
            }
            event_type::HEARTBEAT => return Ok(Boundary::Heartbeat),
            event_type => return Ok(Boundary::Event(event_type)),
        };
        header.map(Boundary::Transaction).ok_or_else(|| self.events.build_corruption_error())
    }

    /// Reads the events after `header`, up to the end of its transaction.
    pub fn read_transaction(&mut self, header: &TransactionHeader, handle: &mut EventHandler<'_>) -> Result<Outcome> {
        let mut transaction = OpenTransaction { is_open: header.is_open, is_xa: header.is_xa, ..Default::default() };
        loop {
            check_cancellation()?;
            let event = self.events.read_event()?;
            match event.header().event_type_raw() {
                event_type::TRANSACTION_PAYLOAD => {
                    let mut add_event =
                        |event_type, body: &[u8]| self.assembler.add_event(&mut transaction, event_type, body, handle);
                    visit_payload(&event, &mut add_event)?;
                }
                // A crash has cut the transaction off.
                event_type::ROTATE | event_type::GTID | event_type::TAGGED_GTID | event_type::MARIADB_GTID => {
                    return Err(self.events.build_corruption_error());
                }
                event_type => self.assembler.add_event(&mut transaction, event_type, event.data(), handle)?,
            }
            if let Some(outcome) = transaction.outcome {
                return Ok(outcome);
            }
        }
    }

    /// The events of the transaction that `Outcome::Prepared` has named.
    pub fn take_prepared(&mut self, xa_id: &str) -> Option<Spool> {
        self.assembler.prepared.remove(xa_id)
    }
}

impl Assembler {
    fn add_event(
        &mut self,
        transaction: &mut OpenTransaction,
        event_type: u8,
        body: &[u8],
        handle: &mut EventHandler<'_>,
    ) -> Result<()> {
        match event_type {
            event_type::XID => self.commit(transaction, handle),
            // The first byte marks a commit in one phase.
            event_type::XA_PREPARE if body.first() == Some(&1) => self.commit(transaction, handle),
            event_type::XA_PREPARE => {
                self.prepared.insert(transaction.xa_id.clone(), std::mem::replace(&mut self.spool, Spool::new()));
                transaction.outcome = Some(Outcome::Prepared(transaction.xa_id.clone()));
                Ok(())
            }
            event_type::QUERY | event_type::COMPRESSED_QUERY => {
                match QueryEvent::parse(event_type, body).and_then(|query| query.parse_control()) {
                    Some(control) => self.apply_control(transaction, control, handle),
                    None if transaction.is_open => self.buffer_event(transaction, event_type, body, handle),
                    None => {
                        transaction.outcome = Some(Outcome::Complete);
                        handle(event_type, body)
                    }
                }
            }
            _ if event_type::is_informational(event_type) => Ok(()),
            _ => self.buffer_event(transaction, event_type, body, handle),
        }
    }

    fn buffer_event(
        &mut self,
        transaction: &mut OpenTransaction,
        event_type: u8,
        body: &[u8],
        handle: &mut EventHandler<'_>,
    ) -> Result<()> {
        let is_large = transaction.has_passed_events || self.spool.length + body.len() as u64 > MAX_BUFFERED_BYTES;
        if !is_large || transaction.is_xa || !transaction.savepoints.is_empty() {
            return self.spool.push_event(event_type, body);
        }
        transaction.has_passed_events = true;
        self.spool.drain_events(&mut self.buffer, handle)?;
        handle(event_type, body)
    }

    fn commit(&mut self, transaction: &mut OpenTransaction, handle: &mut EventHandler<'_>) -> Result<()> {
        transaction.outcome = Some(Outcome::Complete);
        self.spool.drain_events(&mut self.buffer, handle)
    }

    fn apply_control(
        &mut self,
        transaction: &mut OpenTransaction,
        control: Control,
        handle: &mut EventHandler<'_>,
    ) -> Result<()> {
        match control {
            Control::Begin => transaction.is_open = true,
            Control::Commit => self.commit(transaction, handle)?,
            Control::Rollback => {
                self.spool.truncate(0)?;
                transaction.outcome =
                    Some(if transaction.has_passed_events { Outcome::Revoked } else { Outcome::Complete });
            }
            Control::Savepoint(name) => transaction.savepoints.push((name, self.spool.length)),
            Control::RollbackTo(name) => {
                let index = transaction.savepoints.iter().rposition(|(known_name, _)| *known_name == name);
                // A savepoint is not logged if it precedes the transaction's first logged change.
                if index.is_none() && transaction.has_passed_events {
                    return Err(Error::gap(
                        [],
                        "a large transaction was rolled back to a savepoint that the log lacks",
                    ));
                }
                self.spool.truncate(index.map_or(0, |index| transaction.savepoints[index].1))?;
                transaction.savepoints.truncate(index.map_or(0, |index| index + 1));
            }
            Control::XaStart => (transaction.is_open, transaction.is_xa) = (true, true),
            Control::XaEnd(xa_id) => transaction.xa_id = xa_id,
            Control::XaCommit(xa_id) => match self.prepared.remove(&xa_id) {
                Some(mut spool) => {
                    transaction.outcome = Some(Outcome::Complete);
                    spool.drain_events(&mut self.buffer, handle)?;
                }
                None => transaction.outcome = Some(Outcome::CommitsEarlierXa(xa_id)),
            },
            Control::XaRollback(xa_id) => {
                self.prepared.remove(&xa_id);
                transaction.outcome = Some(Outcome::Complete);
            }
        }
        Ok(())
    }
}

fn get_time(event: &Event) -> DateTimeValue {
    DateTimeValue::from_unix_micros(i64::from(event.header().timestamp()) * 1_000_000)
}

fn parse_mysql_header(event: &Event) -> Option<TransactionHeader> {
    let gtid: GtidEvent = event.read_event().ok()?;
    let tag = gtid.tag().map(|tag| tag.as_str().to_owned()).unwrap_or_default();
    // The time on the server that first committed it is the same on each replica.
    let times = [gtid.original_commit_timestamp(), gtid.immediate_commit_timestamp()];
    let micros = times.into_iter().find(|micros| *micros != 0);
    Some(TransactionHeader {
        gtid: Some(Gtid::Mysql { source: (Uuid::from_bytes(gtid.sid()), tag), number: gtid.gno() }),
        committed_at: micros.map_or_else(|| get_time(event), |micros| DateTimeValue::from_unix_micros(micros as i64)),
        is_open: false,
        is_xa: false,
    })
}

fn parse_mariadb_header(event: &Event) -> Option<TransactionHeader> {
    let mut cursor = Cursor(event.data());
    let sequence = cursor.read_number(8)?;
    let domain = cursor.read_number(4)? as u32;
    let flags = cursor.read_byte()?;
    Some(TransactionHeader {
        gtid: Some(Gtid::Mariadb { domain, server: event.header().server_id(), sequence }),
        committed_at: get_time(event),
        is_open: flags & MARIADB_STANDALONE_FLAG == 0,
        is_xa: flags & MARIADB_PREPARED_XA_FLAG != 0,
    })
}

/// Decompresses the events of a transaction that was logged under `binlog_transaction_compression`, one at a time.
fn visit_payload(event: &Event, visit: &mut EventHandler<'_>) -> Result<()> {
    let build_error = |error: std::io::Error| Error::gap([], format!("a compressed transaction is corrupt: {error}"));
    let payload: TransactionPayloadEvent<'_> = event.read_event().map_err(build_error)?;
    let mut reader = payload.decompressed().map_err(build_error)?;
    let mut body = Vec::new();
    while reader.has_data_left().map_err(build_error)? {
        let mut header = [0; EVENT_HEADER_BYTES];
        reader.read_exact(&mut header).map_err(build_error)?;
        let event_bytes = parse_little_endian(&header[9..13]) as usize;
        body.resize(event_bytes.saturating_sub(EVENT_HEADER_BYTES), 0);
        reader.read_exact(&mut body).map_err(build_error)?;
        visit(header[4], &body)?;
    }
    Ok(())
}

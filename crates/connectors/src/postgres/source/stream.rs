//! Reads the replication stream. It is slower for a backlog than slices, but reads the log once and has low latency.
//!
//! Invariant: the server is told only of positions that the warehouse has committed.

use std::time::{Duration, Instant};

use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::ConnectionString;
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use super::decode::{Decoder, Relations};
use super::pgoutput::Reader;
use super::position::Lsn;
use super::walsender::{Session, Walsender};
use super::{slot, walsender};
use crate::postgres::client::libpq::CopyOutput;
use crate::postgres::client::{Postgres, quote_text};

/// How long to wait for a message before requesting the server's progress.
const STATUS_REQUEST_INTERVAL: Duration = Duration::from_millis(20);
/// A server that decodes a very large transaction can be silent for a long time.
const MAX_SILENCE: Duration = Duration::from_secs(1800);

/// SQL for whether the server would not treat an open stream as a synchronous standby, which commits wait for.
pub const IS_NOT_SYNCHRONOUS_STANDBY: &str = "strpos(current_setting('synchronous_standby_names'), '*') = 0
    AND strpos(lower(current_setting('synchronous_standby_names')), lower(current_setting('application_name'))) = 0";

const XLOG_DATA: u8 = b'w';
const KEEPALIVE: u8 = b'k';

pub struct Stream {
    walsender: Walsender,
    relations: Relations,
    /// The start of a transaction that the last read left for the next.
    pending_begin: Option<Vec<u8>>,
    /// Where the last read ended.
    end_lsn: Lsn,
    options: String,
}

impl Stream {
    pub fn connect(connection_string: &ConnectionString) -> Result<Postgres> {
        let mut postgres = Postgres::connect_with(connection_string, &[("replication", "database")])?;
        // A pooler may have ignored the `replication` parameter.
        postgres.execute("IDENTIFY_SYSTEM")?;
        postgres.execute(walsender::SET_TIMEOUT)?;
        Ok(postgres)
    }

    /// Starts at the slot's own position.
    pub fn start_replication(
        mut postgres: Postgres,
        connection_string: &ConnectionString,
        slot: &str,
        options: &[(&str, String)],
    ) -> Result<Self> {
        let options = format_options(options);
        slot::retry_while_busy(|| {
            postgres.client.send_query(&format!("START_REPLICATION SLOT {slot} LOGICAL 0/0 ({options})"))?;
            postgres.client.read_reply()
        })?;
        let walsender = Walsender::start_monitor(postgres, connection_string)?;
        Ok(Self { walsender, relations: Relations::new(), pending_begin: None, end_lsn: Lsn(0), options })
    }

    pub fn can_continue(&self, from: Lsn, options: &[(&str, String)]) -> bool {
        self.end_lsn == from && self.options == format_options(options)
    }

    pub fn read_changes(&mut self, decoder: &mut Decoder<'_>) -> Result<()> {
        decoder.relations = std::mem::take(&mut self.relations);
        if let Some(begin) = self.pending_begin.take() {
            self.forward_message(&begin, decoder)?;
        }
        let mut received_at = Instant::now();
        let mut has_requested_status = false;
        while !decoder.is_finished {
            match self.walsender.use_session(|session| session.postgres.client.get_copy_data(false))? {
                CopyOutput::Data(data) => self.handle_message(data.bytes(), decoder)?,
                CopyOutput::Pending if received_at.elapsed() > MAX_SILENCE => {
                    return Err(Error::transient("the source's replication stream has stopped answering"));
                }
                CopyOutput::Pending => {
                    let timeout = if has_requested_status { STATUS_REQUEST_INTERVAL } else { Duration::ZERO };
                    if self.walsender.use_session(|session| session.postgres.client.receive_input(timeout))? {
                        received_at = Instant::now();
                    } else {
                        check_cancellation()?;
                        self.walsender.use_session(|session| session.send_status(true))?;
                        has_requested_status = true;
                    }
                }
                CopyOutput::End => {
                    self.walsender.use_session(|session| session.postgres.client.read_reply())?;
                    return Err(Error::transient("the source ended the replication stream"));
                }
            }
        }
        self.relations = std::mem::take(&mut decoder.relations);
        self.end_lsn = decoder.get_reached_lsn();
        self.walsender.use_session(require_no_skipped_changes)
    }

    #[inline]
    fn handle_message(&mut self, message: &[u8], decoder: &mut Decoder<'_>) -> Result<()> {
        let mut reader = Reader(message);
        match (reader.read_u8(), reader.read_lsn()) {
            // The rest of the header is the end of the log and the server's clock.
            (Some(XLOG_DATA), _) if reader.read_array::<16>().is_some() => self.forward_message(reader.0, decoder),
            (Some(KEEPALIVE), Some(decoded_lsn)) => {
                self.walsender.use_session(require_no_skipped_changes)?;
                decoder.advance_to(decoded_lsn)?;
                // A sink with a deadline must be able to end a read that finds none of its tables.
                if decoder.prefers_low_latency() && !decoder.is_finished {
                    decoder.report_boundary(true)?;
                }
                Ok(())
            }
            _ => Err(Error::failed("the source sent a malformed replication message")),
        }
    }

    fn forward_message(&mut self, message: &[u8], decoder: &mut Decoder<'_>) -> Result<()> {
        if !decoder.decode_message(message)? {
            self.pending_begin = Some(message.to_vec());
        }
        Ok(())
    }

    pub fn acknowledge_lsn(&mut self, lsn: Lsn) -> Result<()> {
        self.walsender.use_session(|session| {
            session.acknowledged = lsn;
            session.send_status(false)
        })
    }
}

fn require_no_skipped_changes(session: &mut Session) -> Result<()> {
    slot::require_no_skipped_changes(&mut session.postgres)
}

fn format_options(options: &[(&str, String)]) -> String {
    join_list(options, |(key, value)| format!("{key} {}", quote_text(value)))
}

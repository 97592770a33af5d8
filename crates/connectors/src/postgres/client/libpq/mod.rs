//! A safe wrapper of libpq, which provides TLS, `PG*` variables, `.pgpass` and service files.
//!
//! Invariant: all of the crate's unsafe code is in this module. Each pointer that libpq returns has one owner, which
//! frees it when dropped, so `raw` is valid for as long as its wrapper exists.
#![allow(unsafe_code)]
#![deny(clippy::undocumented_unsafe_blocks)]

mod options;
mod result;
mod strings;

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use nightload_core::connector::{ConnectionString, Record};
use nightload_core::{Error, Result};
pub use options::read_option;
use options::{build_options, take_options};
use pq_sys as pq;
use pq_sys::ExecStatusType as Status;
use result::QueryResult;
use strings::{copy_c_string, to_c_string};

use super::errors;
use super::watchdog::Watchdog;

/// The watchdog's probe interval if `connect_timeout` is off.
const DEFAULT_PROBE_INTERVAL: Duration = Duration::from_secs(10);

/// Limits each message of a `COPY`, since libpq and the server both buffer a whole one.
const MAX_COPY_MESSAGE_BYTES: usize = 1 << 16;
const MAX_NOTICE_COUNT: usize = 100;

/// No call blocks inside libpq, so that the watchdog sees every wait.
pub struct Client {
    raw: NonNull<pq::PGconn>,
    /// Boxed so that libpq can keep its address.
    #[allow(clippy::box_collection)]
    notices: Box<Vec<String>>,
    pub watchdog: Watchdog,
    sqlstate: Option<String>,
}

// SAFETY: libpq lets a connection move between threads, and `&mut self` keeps its use to one at a time.
unsafe impl Send for Client {}

/// The result of one statement.
pub enum Reply {
    Done {
        rows: Vec<Record>,
        touched: u64,
    },
    /// The connection is now copying, in or out.
    Copying,
}

/// The state of a `COPY` or replication stream from the server.
pub enum CopyOutput {
    Data(Buffer),
    Pending,
    End,
}

/// One `COPY` message, allocated by libpq.
pub struct Buffer {
    data: NonNull<u8>,
    length: usize,
}

impl Client {
    /// `overrides` take precedence over the options in `connection_string`.
    pub fn connect(connection_string: &ConnectionString, overrides: &[(&str, &str)]) -> Result<Self> {
        let options = build_options(connection_string, overrides)?;
        let keys: Vec<_> = options.iter().map(|(key, _)| key.as_ptr()).chain([ptr::null()]).collect();
        let values: Vec<_> = options.iter().map(|(_, value)| value.as_ptr()).chain([ptr::null()]).collect();
        let started = Instant::now();
        // SAFETY: both arrays end in NULL, and they and their strings outlive the call.
        let raw = unsafe { pq::PQconnectdbParams(keys.as_ptr(), values.as_ptr(), 0) };
        let raw = NonNull::new(raw).ok_or_else(|| Error::failed("out of memory"))?;
        let watchdog = Watchdog::new(DEFAULT_PROBE_INTERVAL, query_on_new_connection);
        let mut client = Self { raw, notices: Box::default(), watchdog, sqlstate: None };

        let timeout_seconds = client.get_option("connect_timeout").and_then(|value| value.parse().ok());
        if let Some(seconds @ 1..) = timeout_seconds {
            client.watchdog.probe_interval = Duration::from_secs(seconds);
        }
        if !client.is_connected() {
            client.diagnose_connection_failure(started.elapsed())?;
        }
        let notices = ptr::from_mut(&mut *client.notices).cast();
        // SAFETY: `raw` is valid, and `drop` closes the connection before the box is freed.
        unsafe { pq::PQsetNoticeProcessor(raw.as_ptr(), Some(store_notice), notices) };
        // SAFETY: `raw` is valid.
        if unsafe { pq::PQsetnonblocking(raw.as_ptr(), 1) } != 0 {
            return Err(client.build_connection_error());
        }
        Ok(client)
    }

    /// libpq reports the SQLSTATE of a refused login only on a second attempt, which may also succeed. That attempt is
    /// skipped if the first one, which took `elapsed`, may have timed out.
    fn diagnose_connection_failure(&mut self, elapsed: Duration) -> Result<()> {
        let raw = self.raw.as_ptr();
        let message = self.get_error_message();
        // SAFETY: `raw` is valid, also after a failed attempt to connect.
        if unsafe { pq::PQconnectionNeedsPassword(raw) } != 0 {
            return Err(errors::build_login_error(&message));
        }
        if elapsed < self.watchdog.probe_interval / 2 {
            // SAFETY: `raw` is valid, and stays so through `PQreset`.
            unsafe {
                let verbosity = pq::PQsetErrorVerbosity(raw, pq::PGVerbosity::PQERRORS_SQLSTATE);
                pq::PQreset(raw);
                pq::PQsetErrorVerbosity(raw, verbosity);
            }
        }
        if self.is_connected() { Ok(()) } else { Err(errors::build_connect_error(&message, &self.get_error_message())) }
    }

    /// The backend's process id from the startup message. A pooler reports one of its own.
    pub fn get_backend_pid(&self) -> i32 {
        // SAFETY: `raw` is valid.
        unsafe { pq::PQbackendPID(self.raw.as_ptr()) }
    }

    /// As in `server_version_num`.
    pub fn get_server_version(&self) -> i32 {
        // SAFETY: `raw` is valid.
        unsafe { pq::PQserverVersion(self.raw.as_ptr()) }
    }

    /// The server's error code, if the last `send` has failed.
    pub fn get_sqlstate(&self) -> Option<&str> {
        self.sqlstate.as_deref()
    }

    /// The value of a connection option such as `host`, from the url, the environment or a service file.
    pub fn get_option(&self, name: &str) -> Option<String> {
        // SAFETY: `raw` is valid, and `PQconninfo` returns NULL or an array that the caller owns.
        let options = unsafe { take_options(pq::PQconninfo(self.raw.as_ptr())) }?;
        options.into_iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    pub fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices)
    }

    /// Sends one or more statements. Their replies must be read before the next call.
    pub fn send_query(&mut self, sql: &str) -> Result<()> {
        let sql = to_c_string(sql)?;
        self.sqlstate = None;
        // SAFETY: `raw` is valid, and libpq copies `sql` before it returns.
        self.require_success(unsafe { pq::PQsendQuery(self.raw.as_ptr(), sql.as_ptr()) })?;
        self.flush()
    }

    /// The rows of each statement in `sql`.
    pub fn query_results(&mut self, sql: &str) -> Result<Vec<Vec<Record>>> {
        self.send_query(sql)?;
        let mut results = Vec::new();
        while let Some(reply) = self.read_reply()? {
            match reply {
                Reply::Done { rows, .. } => results.push(rows),
                Reply::Copying => return Err(Error::failed("COPY to or from the client cannot be used here")),
            }
        }
        Ok(results)
    }

    /// Returns `None` after the last statement. After an error, none of the later statements has run.
    pub fn read_reply(&mut self) -> Result<Option<Reply>> {
        let Some(result) = self.next_result()? else { return Ok(None) };
        match result.get_status() {
            Status::PGRES_COMMAND_OK | Status::PGRES_TUPLES_OK | Status::PGRES_EMPTY_QUERY => {
                Ok(Some(Reply::Done { rows: result.read_rows(), touched: result.get_affected_row_count() }))
            }
            Status::PGRES_COPY_IN | Status::PGRES_COPY_OUT | Status::PGRES_COPY_BOTH => Ok(Some(Reply::Copying)),
            _ => {
                self.sqlstate = result.get_sqlstate();
                let error = result.to_error().unwrap_or_else(|| self.build_connection_error());
                // The server's error is more specific than a connection loss that may follow it.
                while self.is_connected() && matches!(self.next_result(), Ok(Some(_))) {}
                Err(error)
            }
        }
    }

    pub fn put_copy_data(&mut self, data: &[u8]) -> Result<()> {
        for chunk in data.chunks(MAX_COPY_MESSAGE_BYTES) {
            // SAFETY: `raw` is valid, and libpq copies the `chunk.len()` bytes of `chunk` before it returns.
            let status = unsafe { pq::PQputCopyData(self.raw.as_ptr(), chunk.as_ptr().cast(), chunk.len() as c_int) };
            self.require_success(status)?;
            self.flush()?;
        }
        Ok(())
    }

    pub fn put_copy_end(&mut self) -> Result<()> {
        // SAFETY: `raw` is valid, and a NULL error message ends the `COPY` successfully.
        self.require_success(unsafe { pq::PQputCopyEnd(self.raw.as_ptr(), ptr::null()) })?;
        self.flush()
    }

    pub fn flush(&mut self) -> Result<()> {
        loop {
            // SAFETY: `raw` is valid.
            match unsafe { pq::PQflush(self.raw.as_ptr()) } {
                0 => return Ok(()),
                1 => self.poll_socket(true, self.watchdog.probe_interval)?,
                _ => return Err(self.build_connection_error()),
            };
        }
    }

    /// The next message of a copy. After `End`, `reply` says how the copy ended.
    #[inline]
    pub fn get_copy_data(&mut self, should_wait: bool) -> Result<CopyOutput> {
        loop {
            let mut data = ptr::null_mut();
            // SAFETY: `raw` is valid. A buffer that libpq stores in `data` is owned and freed by `Buffer`.
            let length = unsafe { pq::PQgetCopyData(self.raw.as_ptr(), &mut data, 1) };
            match (length, NonNull::new(data.cast())) {
                (1.., Some(data)) => return Ok(CopyOutput::Data(Buffer { data, length: length as usize })),
                (0, _) if should_wait => self.receive_input(self.watchdog.probe_interval)?,
                (0, _) => return Ok(CopyOutput::Pending),
                (-1, _) => return Ok(CopyOutput::End),
                _ => return Err(self.build_connection_error()),
            };
        }
    }

    /// Reads available input, waiting up to `timeout` for it. Returns false if there was none.
    pub fn receive_input(&mut self, timeout: Duration) -> Result<bool> {
        self.poll_socket(false, timeout)
    }

    /// Waits up to `timeout` for the next reply. Returns whether `read_reply` would return at once.
    pub fn wait_for_reply(&mut self, timeout: Duration) -> Result<bool> {
        if self.is_busy() {
            self.receive_input(timeout)?;
        }
        Ok(!self.is_busy())
    }

    fn is_busy(&self) -> bool {
        // SAFETY: `raw` is valid.
        unsafe { pq::PQisBusy(self.raw.as_ptr()) == 1 }
    }

    fn poll_socket(&mut self, is_sending: bool, timeout: Duration) -> Result<bool> {
        // SAFETY: `raw` is valid. `PQsocketPoll` reports an error for the socket of a closed connection.
        let ready = unsafe {
            let deadline = pq::PQgetCurrentTimeUSec() + timeout.as_micros() as i64;
            pq::PQsocketPoll(pq::PQsocket(self.raw.as_ptr()), 1, is_sending.into(), deadline) != 0
        };
        // SAFETY: `raw` is valid.
        self.require_success(unsafe { pq::PQconsumeInput(self.raw.as_ptr()) })?;
        if ready {
            self.watchdog.record_activity();
        } else {
            self.watchdog.record_silence(timeout)?;
        }
        Ok(ready)
    }

    fn next_result(&mut self) -> Result<Option<QueryResult>> {
        while !self.wait_for_reply(self.watchdog.probe_interval)? {}
        // SAFETY: `raw` is valid. The result is owned and freed by `QueryResult`.
        Ok(NonNull::new(unsafe { pq::PQgetResult(self.raw.as_ptr()) }).map(QueryResult))
    }

    fn is_connected(&self) -> bool {
        // SAFETY: `raw` is valid.
        unsafe { pq::PQstatus(self.raw.as_ptr()) == pq::ConnStatusType::CONNECTION_OK }
    }

    fn require_success(&self, status: c_int) -> Result<()> {
        if status == 1 { Ok(()) } else { Err(self.build_connection_error()) }
    }

    fn build_connection_error(&self) -> Error {
        Error::transient(format!("the connection to PostgreSQL was lost: {}", self.get_error_message()))
    }

    fn get_error_message(&self) -> String {
        // SAFETY: `raw` is valid, and the message is copied before the next call on the connection.
        let message = unsafe { copy_c_string(pq::PQerrorMessage(self.raw.as_ptr())) }.unwrap_or_default();
        message.split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: `raw` is valid, and is not used again.
        unsafe { pq::PQfinish(self.raw.as_ptr()) }
    }
}

impl Buffer {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: libpq initialized `length` bytes at `data`, which are not freed while `self` is borrowed.
        unsafe { std::slice::from_raw_parts(self.data.as_ptr(), self.length) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: libpq allocated `data`, and it is not used again.
        unsafe { pq::PQfreemem(self.data.as_ptr().cast()) }
    }
}

/// libpq sends `PGTZ` to every server, where it hides the database's own time zone.
/// Must be called before the process starts a thread.
pub fn remove_time_zone_variable() {
    // SAFETY: there is no other thread that could read the environment.
    unsafe { std::env::remove_var("PGTZ") }
}

fn query_on_new_connection(connection_string: &ConnectionString, sql: &str) -> Result<Vec<Vec<Record>>> {
    Client::connect(connection_string, &[])?.query_results(sql)
}

/// # Safety
///
/// Only libpq calls this, with the pointer that `Client::connect` registered.
unsafe extern "C" fn store_notice(notices: *mut c_void, message: *const c_char) {
    // SAFETY: libpq calls this inside a `&mut self` method of the client that owns the box.
    let notices = unsafe { &mut *notices.cast::<Vec<String>>() };
    if notices.len() < MAX_NOTICE_COUNT {
        // SAFETY: libpq passes a NUL-terminated message that is valid during the call.
        notices.extend(unsafe { copy_c_string(message) });
    }
}

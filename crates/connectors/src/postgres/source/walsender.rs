//! A replication connection, and the thread that keeps it alive while the loader is busy with the warehouse.
//!
//! Invariant: the connection never delays the server's shutdown. A walsender exits only once its client has confirmed
//! everything or has disconnected, and it does not tell the client of the shutdown. An ordinary session is terminated
//! at once, so the thread monitors an idle one and disconnects the stream when that ends.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use nightload_core::connector::ConnectionString;
use nightload_core::model::DateTimeValue;
use nightload_core::{Error, Result};

use super::position::Lsn;
use crate::postgres::client::Postgres;

/// Bounds the delay of a shutdown when this whole process is suspended or unreachable.
pub const SET_TIMEOUT: &str = "SET wal_sender_timeout = '30s'";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Walsender {
    /// `None` once disconnected.
    session: Arc<Mutex<Option<Session>>>,
    /// Dropping it ends the thread.
    _stop_sender: mpsc::Sender<()>,
}

pub struct Session {
    pub postgres: Postgres,
    /// The position up to which the server may free its log.
    pub acknowledged: Lsn,
    reported_at: Instant,
}

impl Walsender {
    /// `postgres` has run `START_REPLICATION`.
    pub fn start_monitor(postgres: Postgres, connection_string: &ConnectionString) -> Result<Self> {
        let idle_connection = Postgres::connect(connection_string)?;
        let session = Session { postgres, acknowledged: Lsn(0), reported_at: Instant::now() };
        let session = Arc::new(Mutex::new(Some(session)));
        let (stop_sender, stop_receiver) = mpsc::channel();
        let monitored = Arc::clone(&session);
        std::thread::Builder::new().spawn(move || monitor_session(&monitored, idle_connection, &stop_receiver))?;
        Ok(Self { session, _stop_sender: stop_sender })
    }

    /// `action` must not wait for the warehouse, since the thread is locked out meanwhile.
    pub fn use_session<T>(&self, action: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        use_session(&self.session, action)
    }
}

impl Drop for Walsender {
    fn drop(&mut self) {
        disconnect_session(&self.session);
    }
}

impl Session {
    pub fn send_status(&mut self, requests_reply: bool) -> Result<()> {
        let lsn = self.acknowledged.0.to_be_bytes();
        let time = DateTimeValue::now().micros.to_be_bytes();
        let status = [&b"r"[..], &lsn, &lsn, &lsn, &time, &[requests_reply.into()]].concat();
        self.reported_at = Instant::now();
        self.postgres.client.put_copy_data(&status)
    }

    fn send_heartbeat(&mut self) -> Result<()> {
        if self.reported_at.elapsed() < HEARTBEAT_INTERVAL { Ok(()) } else { self.send_status(false) }
    }
}

fn monitor_session(session: &Mutex<Option<Session>>, mut idle_connection: Postgres, stop: &mpsc::Receiver<()>) {
    while stop.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let polled = idle_connection.client.receive_input(Duration::ZERO);
        if let Err(error) = polled.and_then(|_| use_session(session, Session::send_heartbeat)) {
            log::debug!("closing the replication stream: {}", error.cause);
            return disconnect_session(session);
        }
    }
}

fn use_session<T>(session: &Mutex<Option<Session>>, action: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
    match &mut *session.lock().unwrap_or_else(PoisonError::into_inner) {
        Some(session) => action(session),
        None => Err(Error::transient("the replication stream was closed, since the connection to PostgreSQL was lost")),
    }
}

fn disconnect_session(session: &Mutex<Option<Session>>) {
    *session.lock().unwrap_or_else(PoisonError::into_inner) = None;
}

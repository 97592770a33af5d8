//! Distinguishes a hung connection from a long statement, and terminates sessions that a lost connection left behind.
//!
//! TCP keepalives detect a dead peer, but not a proxy or firewall that still answers them. After each period of
//! silence, a second connection therefore probes the session. If it waits for the client while the client waits for
//! it, the connection has hung.
//!
//! Invariant: a statement that the server is executing never times out.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nightload_core::connector::{ConnectionString, Record};
use nightload_core::sql::join_list;
use nightload_core::{Error, ErrorKind, Result};

use crate::postgres::dialect::quote_text;

/// How many consecutive probes must find the session stalled.
const FAILED_PROBE_LIMIT: u32 = 3;
const MAX_CLOSED_SESSION_COUNT: usize = 64;

/// Sessions that this process has closed. If the server has not noticed, they still hold their locks.
static CLOSED_SESSIONS: Mutex<Vec<Session>> = Mutex::new(Vec::new());

/// SQL that identifies a row of `pg_stat_activity`, even if its process id is reused.
const SESSION_ID: &str = "pid || '/' || extract(epoch FROM backend_start)";

/// Runs SQL on a new connection, and returns the rows of each statement.
type RunProbe = fn(&ConnectionString, &str) -> Result<Vec<Vec<Record>>>;

#[derive(Clone)]
struct Session {
    connection_string: ConnectionString,
    id: String,
}

enum SessionState {
    /// The first statement is quick, so silence alone is a fault.
    Starting,
    /// Behind a pooler, where the session cannot be probed.
    Unidentified,
    Identified(Session),
}

pub struct Watchdog {
    state: SessionState,
    /// The silence before each probe: the connection's `connect_timeout`.
    pub probe_interval: Duration,
    run_probe: RunProbe,
    silence: Duration,
    failed_probe_count: u32,
}

impl Watchdog {
    pub fn new(probe_interval: Duration, run_probe: RunProbe) -> Self {
        Self {
            state: SessionState::Starting,
            probe_interval,
            run_probe,
            silence: Duration::ZERO,
            failed_probe_count: 0,
        }
    }

    /// Returns SQL for the row that `watch_session` takes.
    pub fn build_session_query(backend_pid: i32) -> String {
        format!("SELECT {SESSION_ID} FROM pg_stat_get_activity(pg_backend_pid()) WHERE pid = {backend_pid}")
    }

    pub fn watch_session(&mut self, connection_string: &ConnectionString, row: Option<&Record>) {
        self.state = match row.and_then(|row| row.get_optional(0)) {
            Some(id) => {
                SessionState::Identified(Session { connection_string: connection_string.clone(), id: id.to_owned() })
            }
            None => SessionState::Unidentified,
        };
    }

    pub fn record_activity(&mut self) {
        self.silence = Duration::ZERO;
        self.failed_probe_count = 0;
    }

    /// Fails once the connection is known to have hung.
    pub fn record_silence(&mut self, duration: Duration) -> Result<()> {
        self.silence += duration;
        if self.silence < self.probe_interval {
            return Ok(());
        }
        self.silence = Duration::ZERO;
        self.failed_probe_count = match &self.state {
            SessionState::Starting => FAILED_PROBE_LIMIT,
            SessionState::Identified(session) if !self.may_be_working(session) => self.failed_probe_count + 1,
            _ => 0,
        };
        if self.failed_probe_count >= FAILED_PROBE_LIMIT {
            return Err(Error::transient("the connection to PostgreSQL has hung"));
        }
        Ok(())
    }

    fn may_be_working(&self, session: &Session) -> bool {
        let sql = format!(
            "SELECT FROM pg_stat_activity WHERE {SESSION_ID} = {} AND wait_event_type IS DISTINCT FROM 'Client'",
            quote_text(&session.id)
        );
        let started = Instant::now();
        match (self.run_probe)(&session.connection_string, &sql) {
            Ok(results) => results.iter().any(|rows| !rows.is_empty()),
            // A prompt refusal of a second connection says nothing about the first.
            Err(_) => started.elapsed() < self.probe_interval / 2,
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let SessionState::Identified(session) = &self.state {
            let mut sessions = lock_closed_sessions();
            sessions.insert(0, session.clone());
            sessions.truncate(MAX_CLOSED_SESSION_COUNT);
        }
    }
}

fn lock_closed_sessions() -> MutexGuard<'static, Vec<Session>> {
    CLOSED_SESSIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Terminates the sessions at `connection_string` that this process has closed and the server still keeps.
pub fn terminate_closed_sessions(
    connection_string: &ConnectionString,
    execute: impl FnOnce(&str) -> Result<()>,
) -> Result<()> {
    let mut sessions = lock_closed_sessions().clone();
    sessions.retain(|session| session.connection_string.text() == connection_string.text());
    if sessions.is_empty() {
        return Ok(());
    }
    let ids = join_list(&sessions, |session| quote_text(&session.id));
    let result = execute(&format!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {SESSION_ID} IN ({ids}) AND usename = session_user"
    ));
    match result {
        Err(error) if error.kind == ErrorKind::Transient => return Err(error),
        Err(error) => log::debug!("earlier sessions are left to the server's keepalives: {}", error.cause),
        Ok(()) => {}
    }
    lock_closed_sessions().retain(|session| sessions.iter().all(|terminated| terminated.id != session.id));
    Ok(())
}

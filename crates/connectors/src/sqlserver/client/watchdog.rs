//! Distinguishes a hung connection from a long statement, which TCP keepalives cannot do behind a proxy.
//!
//! After each period of silence, a second connection reads the session's state. The connection has hung if the server
//! does no work for the session and its packet counters stand still. Without `VIEW SERVER STATE`, nothing is concluded.
//!
//! Invariant: a statement that the server is executing never times out.

use std::pin::pin;
use std::time::{Duration, Instant};

use nightload_core::connector::Record;
use nightload_core::{Error, Result};
use tokio::runtime::Runtime;

use super::connection::CAN_VIEW_SERVER_STATE;
use super::options::ConnectionOptions;
use crate::sqlserver::dialect::quote_text;

/// How many consecutive probes must find the session stalled.
const FAILED_PROBE_LIMIT: u32 = 3;
/// The probe interval where `Connect Timeout` is off.
const DEFAULT_PROBE_INTERVAL: Duration = Duration::from_secs(15);

/// Runs SQL on a new connection.
type RunProbe = fn(ConnectionOptions, &str) -> Result<Vec<Record>>;

pub struct Watchdog {
    run_probe: RunProbe,
    options: ConnectionOptions,
    probe_interval: Duration,
    /// `None` until the session has identified itself. Those statements are quick, so silence alone is a fault.
    probe_query: Option<String>,
    has_hung: bool,
}

#[derive(PartialEq)]
enum SessionState {
    /// The server executes a request, or the probe could not tell.
    MayBeWorking,
    /// The session waits for this client, after so many reads and writes on its connection.
    Waiting { packet_counters: String },
    /// The session is gone, or the probe timed out.
    Unreachable,
}

impl Watchdog {
    pub fn new(options: ConnectionOptions, run_probe: RunProbe) -> Self {
        let probe_interval = match options.context.connect_timeout {
            0 => DEFAULT_PROBE_INTERVAL,
            seconds => Duration::from_secs(seconds.into()),
        };
        Self { run_probe, options, probe_interval, probe_query: None, has_hung: false }
    }

    /// A probe can be routed to another replica, where `session_id` means nothing, so it also compares `server_name`.
    pub fn watch_session(&mut self, session_id: i32, server_name: &str) {
        self.probe_query = Some(format!(
            "IF {CAN_VIEW_SERVER_STATE} AND @@SERVERNAME = {}
             SELECT (SELECT COUNT(*) FROM sys.dm_exec_requests WHERE session_id = {session_id}
                     AND (wait_type IS NULL OR wait_type <> 'ASYNC_NETWORK_IO')), MAX(num_reads), MAX(num_writes)
             FROM sys.dm_exec_connections WHERE session_id = {session_id}",
            quote_text(server_name)
        ));
    }

    /// Runs `call` to its end, unless the connection hangs. After that, every call fails at once.
    pub fn block_on<T>(&mut self, runtime: &Runtime, call: impl Future<Output = T>) -> Result<T> {
        let mut call = pin!(call);
        let mut failed_probe_count = 0;
        let mut previous_state = SessionState::MayBeWorking;
        while !self.has_hung {
            if let Ok(output) = runtime.block_on(async { tokio::time::timeout(self.probe_interval, &mut call).await }) {
                return Ok(output);
            }
            if failed_probe_count == FAILED_PROBE_LIMIT {
                self.has_hung = true;
                break;
            }
            let state = self.probe_session();
            match state {
                SessionState::MayBeWorking => failed_probe_count = 0,
                SessionState::Waiting { .. } if state != previous_state => failed_probe_count = 1,
                _ => failed_probe_count += 1,
            }
            previous_state = state;
        }
        Err(Error::transient("the connection to SQL Server has hung"))
    }

    fn probe_session(&self) -> SessionState {
        let Some(query) = &self.probe_query else { return SessionState::Unreachable };
        // A slow or failing token command says nothing about the server.
        if let Some(Err(error)) = self.options.token_command.as_ref().map(|command| command.get_token()) {
            log::debug!("the session's state is unknown: {}", error.cause);
            return SessionState::MayBeWorking;
        }
        let started = Instant::now();
        match (self.run_probe)(self.options.clone(), query) {
            Ok(rows) => match rows.first() {
                Some(row) if row.get_text(0) == "0" && row.get_optional(1).is_none() => SessionState::Unreachable,
                Some(row) if row.get_text(0) == "0" => {
                    SessionState::Waiting { packet_counters: format!("{}/{}", row.get_text(1), row.get_text(2)) }
                }
                _ => SessionState::MayBeWorking,
            },
            // A server that refuses one more connection has said nothing about the first.
            Err(error) if started.elapsed() < self.probe_interval => {
                log::debug!("the session's state is unknown: {}", error.cause);
                SessionState::MayBeWorking
            }
            Err(_) => SessionState::Unreachable,
        }
    }
}

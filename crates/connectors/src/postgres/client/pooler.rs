//! Detects a connection pooler, and refuses one that shares server sessions between clients.
//!
//! Invariant: the probe only reads `pg_backend_pid()`, so it leaves no state in a session that the application may use.

use nightload_core::connector::ConnectionString;
use nightload_core::{Error, Result};

use super::libpq::{Client, Reply};

const BACKEND_PID_QUERY: &str = "SELECT pg_backend_pid()";
/// On a busy pool, one round may happen to give each client the same backend as before.
const PROBE_ROUND_COUNT: usize = 4;

/// Returns whether `client` goes through a pooler in session mode. Fails for transaction and statement mode.
pub fn detect_pooler(client: &mut Client, connection_string: &ConnectionString) -> Result<bool> {
    // A pooler invents the process id of the startup message, since it handles cancel requests itself.
    let backend_pid = query_backend_pid(client)?;
    if backend_pid == client.get_backend_pid() {
        return Ok(false);
    }
    if is_backend_shared(client, backend_pid, connection_string)? {
        return Err(Error::setup(
            "the url names a connection pooler in transaction or statement mode, \
             where nightload's settings and locks would stay in other clients' sessions",
            "connect to PostgreSQL directly, or through a pool with pool_mode = session",
        ));
    }
    Ok(true)
}

/// In session mode a client keeps its backend, and no second client gets that backend.
fn is_backend_shared(client: &mut Client, backend_pid: i32, connection_string: &ConnectionString) -> Result<bool> {
    let mut second_client = Client::connect(connection_string, &[])?;
    for _ in 0..PROBE_ROUND_COUNT {
        if query_backend_pid(client)? != backend_pid {
            return Ok(true);
        }
        second_client.send_query(BACKEND_PID_QUERY)?;
        let timeout = second_client.watchdog.probe_interval / 2;
        if !second_client.receive_input(timeout)? {
            // The pool is exhausted although `client` is idle, so its backend is reserved.
            return Ok(query_backend_pid(client)? != backend_pid);
        }
        if read_backend_pid(&mut second_client)? == backend_pid {
            return Ok(true);
        }
    }
    Ok(false)
}

fn query_backend_pid(client: &mut Client) -> Result<i32> {
    client.send_query(BACKEND_PID_QUERY)?;
    read_backend_pid(client)
}

fn read_backend_pid(client: &mut Client) -> Result<i32> {
    let mut records = Vec::new();
    while let Some(Reply::Done { rows, .. }) = client.read_reply()? {
        records.extend(rows);
    }
    records.first().ok_or_else(|| Error::failed("pg_backend_pid() returned no row"))?.parse(0)
}

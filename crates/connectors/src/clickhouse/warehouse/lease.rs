//! Leases with a heartbeat, since ClickHouse has no lock that ends with a connection.
//!
//! Invariant: a lease only tells others to wait. The commit table is what fences a loader that has lost its lock.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use nightload_core::Result;

use super::layout::{LEASES_TABLE, Layout};
use crate::clickhouse::client::{ConnectOptions, HttpClient, is_unknown_table};

/// How long a shutdown waits for a server that does not respond.
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Lease {
    pub id: u64,
    /// Dropping the sender stops the thread.
    heartbeat: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Lease {
    /// The rows that are visible at `pinned_sequence` are not collected while the lease is active.
    pub fn start(options: &ConnectOptions, layout: &Layout, pinned_sequence: Option<u64>) -> Result<Self> {
        let id = fastrand::u64(..);
        let table = layout.render_table(LEASES_TABLE);
        let pinned_sequence = pinned_sequence.map_or("NULL".to_owned(), |sequence| sequence.to_string());
        let mut client = HttpClient::new(options)?;
        client.timeout = Some(SHUTDOWN_TIMEOUT);
        let mut renewal_count = 0_u64;
        let mut renew_lease = move |duration: Duration| {
            renewal_count += 1;
            let expiry = format!("addMilliseconds(now64(), {})", duration.as_millis());
            client.execute(&format!("INSERT INTO {table} SELECT {id}, {renewal_count}, {expiry}, {pinned_sequence}"))
        };
        let duration = options.lease_duration;
        renew_lease(duration)?;
        let (stop_sender, stop_receiver) = channel();
        let thread = std::thread::spawn(move || {
            loop {
                let is_held = stop_receiver.recv_timeout(duration / 3) == Err(RecvTimeoutError::Timeout);
                if let Err(error) = renew_lease(if is_held { duration } else { Duration::ZERO }) {
                    log::debug!("the lease was not renewed: {}", error.cause);
                }
                if !is_held {
                    return;
                }
            }
        });
        Ok(Self { id, heartbeat: Some((stop_sender, thread)) })
    }

    /// Whether an unexpired lease meets `condition`.
    pub fn is_any_active(client: &HttpClient, layout: &Layout, condition: &str) -> Result<bool> {
        let table = layout.render_table(LEASES_TABLE);
        let sql = format!("SELECT count() FROM {table} FINAL WHERE until > now64() AND {condition}");
        match client.query_value::<u64>(&sql) {
            Err(error) if is_unknown_table(&error) => Ok(false),
            count => Ok(count? > 0),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((stop_sender, thread)) = self.heartbeat.take() {
            drop(stop_sender);
            thread.join().unwrap_or_else(|_| log::debug!("the lease is left to expire"));
        }
    }
}

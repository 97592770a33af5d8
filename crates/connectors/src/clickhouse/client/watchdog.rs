//! Distinguishes a hung connection from a long statement, which TCP keepalives cannot do behind a proxy.
//!
//! After each period of silence, a second request is sent with the first one's query id. The server rejects it while
//! the first is running, and answering takes no grant.

use std::pin::pin;
use std::time::Duration;

use clickhouse::Client;
use tokio::time::timeout;

/// How many consecutive probes must find the query not running.
const MAX_FAILED_PROBES: u32 = 3;

pub struct Watchdog {
    /// Has no session, since a session is locked by its running query.
    pub client: Client,
    pub probe_interval: Duration,
}

impl Watchdog {
    /// Returns the output of `call`, which waits for the query `query_id`, or `None` if its connection has hung.
    pub async fn watch_call<T>(&self, query_id: &str, call: impl Future<Output = T>) -> Option<T> {
        let mut call = pin!(call);
        let mut failed_probe_count = 0;
        loop {
            if let Ok(output) = timeout(self.probe_interval, &mut call).await {
                return Some(output);
            }
            if failed_probe_count == MAX_FAILED_PROBES {
                return None;
            }
            if self.may_be_running(query_id).await {
                failed_probe_count = 0;
            } else {
                failed_probe_count += 1;
            }
        }
    }

    async fn may_be_running(&self, query_id: &str) -> bool {
        let probe = self.client.query_raw("SELECT 1").with_setting("query_id", query_id).execute();
        // Any other rejection, such as for too many queries, says nothing about the first request.
        matches!(timeout(self.probe_interval, probe).await, Ok(Err(_)))
    }
}

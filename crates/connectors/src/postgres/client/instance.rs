//! Distinguishes a PostgreSQL server from a physical copy of it.
//!
//! Invariant: this needs no privilege.

use nightload_core::Result;

use super::connection::Postgres;
use crate::common::instance::build_endpoint_id;

/// The start time stays the same while the url changes, and the url's hosts stay the same over a restart, or over a
/// failover between them. A copy that runs beside its original differs in both.
pub fn list_instance_ids(postgres: &mut Postgres) -> Result<Vec<String>> {
    let start_time = postgres.get_start_time()?;
    let [host, address, port] =
        ["host", "hostaddr", "port"].map(|name| postgres.client.get_option(name).unwrap_or_default());
    let reached_host = if address.is_empty() { &host } else { &address };
    Ok(vec![start_time, build_endpoint_id(reached_host, &format!("{host}/{address}:{port}"))?])
}

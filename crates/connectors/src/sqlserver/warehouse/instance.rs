//! Distinguishes a SQL Server from a clone that has its name.
//!
//! Invariant: this needs no privilege.

use nightload_core::Result;

use crate::common::instance::build_endpoint_id;
use crate::sqlserver::client::SqlServer;

/// The server creates tempdb whenever it starts. `data_source` is `[protocol:]host[\instance][,port]`.
pub fn list_instance_ids(server: &mut SqlServer, data_source: &str) -> Result<Vec<String>> {
    // Azure's server names are unique, and its databases move between machines.
    if server.is_azure() {
        return Ok(Vec::new());
    }
    let start_times = server
        .client
        .query("SELECT CONVERT(varchar(30), create_date, 126) FROM sys.databases WHERE name = 'tempdb'")?;
    let mut ids: Vec<_> = start_times.iter().map(|row| row.get_text(0).to_owned()).collect();
    let endpoint = data_source.trim_start_matches("tcp:").to_lowercase();
    let host = endpoint.split(['\\', ',']).next().unwrap_or_default();
    ids.push(build_endpoint_id(host, &endpoint)?);
    Ok(ids)
}

//! The part of a server's instance ids that a restart keeps.
//!
//! Invariant: an id differs for two servers that run at the same time, unless one url reaches both.

/// `endpoint` is how the url reaches `host`. A local host is another server on each client machine.
#[cfg(any(feature = "clickhouse", feature = "postgres", feature = "sqlserver"))]
pub fn build_endpoint_id(host: &str, endpoint: &str) -> nightload_core::Result<String> {
    if is_local_host(host) {
        return Ok(format!("{endpoint} from {}", hostname::get()?.display()));
    }
    Ok(endpoint.to_owned())
}

pub fn is_local_host(host: &str) -> bool {
    let is_socket = host.is_empty() || host.starts_with(['/', '@']);
    let is_loopback =
        host.trim_matches(['[', ']']).parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback());
    is_socket
        || is_loopback
        || ["localhost", ".", "(local)", "(localdb)"].iter().any(|name| host.eq_ignore_ascii_case(name))
}

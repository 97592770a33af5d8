//! Parses a ClickHouse URL.
//!
//! Invariant: no error shows any part of the URL, since a misparsed password may be anywhere in it.

use std::time::Duration;

use nightload_core::connector::ConnectionString;
use nightload_core::model::time::parse_duration;
use nightload_core::{Error, Result};
use percent_encoding::percent_decode_str;
use url::Url;

/// Each scheme, its protocol, and its default port.
const SCHEMES: [(&str, &str, u16); 4] =
    [("clickhouse", "http", 8123), ("clickhouses", "https", 8443), ("http", "http", 80), ("https", "https", 443)];

#[derive(Clone)]
pub struct ConnectOptions {
    pub endpoint: String,
    pub user: String,
    pub password: String,
    pub database: Option<String>,
    /// How long a loader without a heartbeat keeps its package's lock.
    pub lease_duration: Duration,
    /// How long replaced rows stay for queries that are just starting.
    pub grace_period: Duration,
    /// The idle time after which the server is asked whether a statement is still running.
    pub connect_timeout: Duration,
}

fn find_protocol(address: &str) -> Option<(&'static str, u16)> {
    let (scheme, _) = address.split_once("://")?;
    SCHEMES.iter().find(|(name, ..)| name.eq_ignore_ascii_case(scheme)).map(|(_, protocol, port)| (*protocol, *port))
}

pub fn accepts(address: &str) -> bool {
    find_protocol(address).is_some()
}

impl ConnectOptions {
    pub fn parse(address: &ConnectionString) -> Result<Self> {
        let build_error = |cause: &dyn std::fmt::Display| {
            Error::setup(
                format!("the ClickHouse url is unreadable: {cause}"),
                "write clickhouse://user:${PASSWORD}@host:8123/database, or clickhouses:// for TLS",
            )
        };
        let url = Url::parse(address.text()).map_err(|error| build_error(&error))?;
        let ((protocol, port), host) =
            find_protocol(address.text()).zip(url.host_str()).ok_or_else(|| build_error(&"it names no host"))?;
        if url.fragment().is_some() || url.path().contains('@') {
            return Err(build_error(&"a password that is typed in it must be percent-encoded"));
        }
        let decode = |part: &str| {
            percent_decode_str(part)
                .decode_utf8()
                .map(|part| address.reveal_secrets(&part))
                .map_err(|error| build_error(&error))
        };
        let mut options = Self {
            endpoint: format!("{protocol}://{host}:{}", url.port().unwrap_or(port)),
            user: decode(Some(url.username()).filter(|user| !user.is_empty()).unwrap_or("default"))?,
            password: decode(url.password().unwrap_or_default())?,
            database: Some(decode(url.path().trim_matches('/'))?).filter(|name| !name.is_empty()),
            lease_duration: Duration::from_secs(3),
            grace_period: Duration::from_secs(600),
            connect_timeout: Duration::from_secs(10),
        };
        for (key, value) in url.query_pairs() {
            let parse_value =
                || parse_duration(&value).map_err(|_| build_error(&format!("`{key}` is not a length of time")));
            match &*key {
                "lease" => options.lease_duration = parse_value()?.max(Duration::from_millis(50)),
                "grace" => options.grace_period = parse_value()?,
                "connect_timeout" => options.connect_timeout = parse_value()?.max(Duration::from_millis(50)),
                _ => return Err(build_error(&"its only options are `lease`, `grace` and `connect_timeout`")),
            }
        }
        Ok(options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_url(url: &str) -> Result<ConnectOptions> {
        ConnectOptions::parse(&ConnectionString::new(url, "".as_ref())?)
    }

    #[test]
    fn each_scheme_has_its_port() {
        for (url, endpoint) in [
            ("clickhouse://db1", "http://db1:8123"),
            ("clickhouses://db1/", "https://db1:8443"),
            ("https://db1:443", "https://db1:443"),
            ("HTTP://[::1]:18123", "http://[::1]:18123"),
        ] {
            let options = parse_url(url).unwrap();
            assert_eq!((&*options.endpoint, &*options.user, options.database), (endpoint, "default", None));
        }
        let options = parse_url("clickhouse://e%40tl:p%2Fw@db1/my%20mart?lease=10s").unwrap();
        assert_eq!([options.user, options.password, options.database.unwrap()], ["e@tl", "p/w", "my mart"]);
        assert_eq!(options.lease_duration.as_secs(), 10);
    }

    #[test]
    fn a_misparsed_password_is_rejected_and_not_shown() {
        for password in ["se/cret", "12/secret", "12#secret", "12?secret", "12?lease=secret"] {
            let error = parse_url(&format!("clickhouse://etl:{password}@db1/mart")).err().unwrap();
            assert!(error.exit_code() == 2 && !error.to_string().contains("cret"), "{error}");
        }
    }
}

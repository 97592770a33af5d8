//! Parses `mysql://` and `mariadb://` URLs, and their JDBC forms.
//!
//! Invariant: no error shows any part of the input, since a misparsed password may be anywhere in it.

use std::path::PathBuf;
use std::time::Duration;

use nightload_core::connector::ConnectionString;
use nightload_core::model::time::parse_duration;
use nightload_core::{Error, Result};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::common::instance::is_local_host;

const DEFAULT_PORT: u16 = 3306;
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_millis(100);

/// The values of the MySQL client's `ssl-mode`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SslMode {
    Disabled,
    Preferred,
    Required,
    VerifyCa,
    VerifyIdentity,
}

#[derive(Clone)]
pub struct ConnectOptions {
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) socket: Option<String>,
    pub(super) user: String,
    pub(super) password: String,
    pub(super) database: String,
    /// Those whose tables are listed too.
    pub(super) other_databases: Vec<String>,
    ssl_mode: Option<SslMode>,
    pub(super) ssl_ca: Option<PathBuf>,
    pub connect_timeout: Duration,
    pub maps_zero_dates_to_null: bool,
}

/// Returns `text` without its `jdbc:`, and whether it had one.
fn strip_jdbc_prefix(text: &str) -> (&str, bool) {
    match text.split_once(':') {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("jdbc") => (rest, true),
        _ => (text, false),
    }
}

pub fn accepts(text: &str) -> bool {
    let scheme = strip_jdbc_prefix(text).0.split_once("://").map_or("", |(scheme, _)| scheme);
    scheme.eq_ignore_ascii_case("mysql") || scheme.eq_ignore_ascii_case("mariadb")
}

fn build_url_error(cause: impl std::fmt::Display) -> Error {
    Error::setup(
        format!("the MySQL url is invalid: {cause}"),
        "write mysql://user:${PASSWORD}@host:3306/database, with options as in ?ssl-mode=VERIFY_CA&ssl-ca=ca.pem",
    )
}

/// `word` without the differences in case and separators that the clients have.
fn normalize_word(word: &str) -> String {
    word.trim().to_lowercase().replace(['-', '_'], "")
}

impl ConnectOptions {
    pub fn parse(connection_string: &ConnectionString) -> Result<Self> {
        let (text, is_jdbc) = strip_jdbc_prefix(connection_string.text());
        let url = Url::parse(text).map_err(build_url_error)?;
        if url.fragment().is_some() || url.path().contains('@') {
            return Err(build_url_error("a password that is typed in it must be percent-encoded"));
        }
        let decode = |part: &str| {
            let decoded = percent_decode_str(part).decode_utf8().map_err(build_url_error)?;
            Ok::<_, Error>(connection_string.reveal_secrets(&decoded))
        };
        let mut options = Self {
            host: url.host_str().unwrap_or("localhost").to_owned(),
            port: url.port().unwrap_or(DEFAULT_PORT),
            socket: None,
            user: decode(url.username())?,
            password: decode(url.password().unwrap_or_default())?,
            database: decode(url.path().trim_matches('/'))?,
            other_databases: Vec::new(),
            ssl_mode: None,
            ssl_ca: None,
            connect_timeout: DEFAULT_CONNECT_TIMEOUT,
            maps_zero_dates_to_null: false,
        };
        for (key, value) in url.query_pairs() {
            options.apply_setting(&normalize_word(&key), connection_string.reveal_secrets(&value), is_jdbc)?;
        }
        options.ssl_ca = options.ssl_ca.map(|path| connection_string.directory().join(path));
        if options.user.is_empty() {
            return Err(build_url_error("it names no user"));
        }
        if options.database.is_empty() {
            return Err(build_url_error("it names no database"));
        }
        Ok(options)
    }

    fn apply_setting(&mut self, key: &str, value: String, is_jdbc: bool) -> Result<()> {
        let word = normalize_word(&value);
        match (key, word.as_str()) {
            ("user", _) => self.user = value,
            ("password", _) => self.password = value,
            ("socket" | "localsocket", _) => self.socket = Some(value),
            ("databases", _) => self.other_databases = value.split(',').map(|name| name.trim().to_owned()).collect(),
            ("sslmode", _) => self.ssl_mode = Some(parse_ssl_mode(&word)?),
            ("sslca" | "serversslcert", _) => self.ssl_ca = Some(value.trim().into()),
            ("usessl", "false") if is_jdbc => self.ssl_mode = self.ssl_mode.or(Some(SslMode::Disabled)),
            ("verifyservercertificate", "false") | ("trustservercertificate", "true") if is_jdbc => {
                self.ssl_mode = self.ssl_mode.or(Some(SslMode::Required));
            }
            ("zerodates", "null") | ("zerodatetimebehavior", "converttonull") => self.maps_zero_dates_to_null = true,
            ("zerodates", "error") => self.maps_zero_dates_to_null = false,
            ("zerodates", _) => return Err(build_url_error("`zero-dates` must be `error` or `null`")),
            ("connecttimeout", _) => {
                let timeout = match word.parse() {
                    Ok(0) => DEFAULT_CONNECT_TIMEOUT,
                    Ok(milliseconds) if is_jdbc => Duration::from_millis(milliseconds),
                    Ok(seconds) => Duration::from_secs(seconds),
                    Err(_) => {
                        parse_duration(&value).map_err(|_| build_url_error("`connect-timeout` is no duration"))?
                    }
                };
                self.connect_timeout = timeout.clamp(MIN_CONNECT_TIMEOUT, Duration::from_hours(1));
            }
            // The drivers have hundreds of properties. A misspelled one for TLS leaves the strictest mode.
            _ if is_jdbc => {}
            _ => {
                let known = "`ssl-mode`, `ssl-ca`, `socket`, `connect-timeout`, `databases` and `zero-dates`";
                return Err(build_url_error(format!("its only options are {known}")));
            }
        }
        Ok(())
    }

    /// The certificate is verified unless the url says otherwise, or the connection does not leave the machine.
    pub(super) fn get_ssl_mode(&self) -> SslMode {
        match self.ssl_mode {
            _ if self.socket.is_some() => SslMode::Disabled,
            Some(mode) => mode,
            None if is_local_host(&self.host) && self.ssl_ca.is_none() => SslMode::Preferred,
            None => SslMode::VerifyIdentity,
        }
    }
}

fn parse_ssl_mode(word: &str) -> Result<SslMode> {
    Ok(match word {
        "disabled" | "disable" => SslMode::Disabled,
        "preferred" => SslMode::Preferred,
        "required" | "trust" => SslMode::Required,
        "verifyca" => SslMode::VerifyCa,
        "verifyidentity" | "verifyfull" => SslMode::VerifyIdentity,
        _ => {
            return Err(build_url_error(
                "`ssl-mode` must be DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY",
            ));
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_url(url: &str) -> Result<ConnectOptions> {
        assert!(accepts(url));
        ConnectOptions::parse(&ConnectionString::new(url, "packages".as_ref())?)
    }

    #[test]
    fn urls_and_jdbc_strings_give_the_same_options() {
        for url in [
            "mysql://e%40tl:p%2Fw@db1:3307/my%20shop?ssl-mode=VERIFY_CA&ssl-ca=ca.pem&zero-dates=null",
            "MariaDB://e%40tl:p%2Fw@db1:3307/my%20shop?SSL_MODE=verify-ca&ssl_ca=ca.pem&zero_dates=NULL",
            "jdbc:mariadb://db1:3307/my%20shop?user=e@tl&password=p/w&sslMode=verify-ca&serverSslCert=ca.pem\
             &zeroDateTimeBehavior=CONVERT_TO_NULL&useUnicode=true",
        ] {
            let options = parse_url(url).unwrap();
            assert_eq!((options.get_ssl_mode(), options.port), (SslMode::VerifyCa, 3307));
            assert_eq!(
                [options.host, options.user, options.password, options.database],
                ["db1", "e@tl", "p/w", "my shop"]
            );
            assert_eq!(options.ssl_ca, Some(PathBuf::from("packages").join("ca.pem")));
            assert!(options.maps_zero_dates_to_null);
        }
    }

    #[test]
    fn only_a_local_connection_is_unverified_by_default() {
        for (url, expected) in [
            ("mysql://etl@db1/shop", SslMode::VerifyIdentity),
            ("jdbc:mysql://db1/shop?user=etl&useSSL=true&sslMod=DISABLED", SslMode::VerifyIdentity),
            ("jdbc:mysql://db1/shop?user=etl&useSSL=false", SslMode::Disabled),
            ("mysql://etl@localhost/shop", SslMode::Preferred),
            ("mysql://etl@[::1]/shop", SslMode::Preferred),
            ("mysql://etl@127.0.0.1/shop?ssl-ca=ca.pem", SslMode::VerifyIdentity),
        ] {
            assert_eq!(parse_url(url).unwrap().get_ssl_mode(), expected, "{url}");
        }
    }

    #[test]
    fn a_misparsed_password_is_rejected_and_not_shown() {
        for password in ["se/cret", "12/secret", "12#secret", "12?secret", "12?ssl-mode=secret"] {
            let error = parse_url(&format!("mysql://etl:{password}@db1/shop")).err().unwrap();
            assert!(error.exit_code() == 2 && !error.to_string().contains("cret"), "{error}");
        }
    }
}

//! Converts the driver's errors, and gives each a kind and a remedy.
//!
//! Invariant: a server's error is classified by its number, since its text may be translated.

use mysql::{DriverError, MySqlError};
use nightload_core::{Error, ErrorKind};

const TLS_REMEDY: &str = "name the file of the server's certificate authority in the url, as in ?ssl-ca=ca.pem, or \
    choose another ssl-mode: VERIFY_CA skips the host name, REQUIRED skips verification, DISABLED skips TLS";

pub fn convert_error(error: mysql::Error) -> Error {
    match &error {
        mysql::Error::MySqlError(server_error) => convert_server_error(server_error),
        _ if error.is_connectivity_error() => {
            Error::transient(format!("the connection to MySQL was lost: {}", describe_error(&error)))
        }
        _ => Error::failed(&error),
    }
    .with_source(error)
}

pub fn convert_connect_error(error: mysql::Error) -> Error {
    let cause = format!("cannot connect to MySQL: {}", describe_error(&error));
    match &error {
        // Access denied, an unknown database, a refused host, a locked account, an expired password.
        mysql::Error::MySqlError(MySqlError {
            code: 1044 | 1045 | 1049 | 1130 | 1698 | 1862 | 3118 | 4151, ..
        }) => {
            Error::setup(cause, "check the user, password and database in the url, and the host of the user's account")
        }
        // `require_secure_transport`.
        mysql::Error::MySqlError(MySqlError { code: 3159, .. })
        | mysql::Error::TlsError(_)
        | mysql::Error::DriverError(DriverError::TlsNotSupported) => Error::setup(cause, TLS_REMEDY),
        mysql::Error::DriverError(
            DriverError::UnknownAuthPlugin(_)
            | DriverError::CleartextPluginDisabled
            | DriverError::OldMysqlPasswordDisabled,
        ) => Error::setup(cause, "identify the user with caching_sha2_password or mysql_native_password"),
        _ => build_unreachable_error(cause),
    }
    .with_source(error)
}

pub fn build_unreachable_error(cause: String) -> Error {
    Error::transient(cause)
        .remedy("check the host and port in the url, and that the server is running and accepts another connection")
}

/// The driver's own text wraps each message in the name of its variant.
fn describe_error(error: &mysql::Error) -> String {
    match error {
        mysql::Error::IoError(cause) => cause.to_string(),
        mysql::Error::CodecError(cause) => cause.to_string(),
        mysql::Error::MySqlError(cause) => cause.message.clone(),
        mysql::Error::DriverError(cause) => cause.to_string(),
        mysql::Error::TlsError(cause) => cause.to_string(),
        _ => error.to_string(),
    }
}

fn convert_server_error(error: &MySqlError) -> Error {
    let cause = format!("{} (MySQL error {})", error.message, error.code);
    match error.code {
        1044 | 1045 | 1142 | 1143 | 1227 => {
            Error { is_permission_denied: true, ..Error::setup(cause, "`nightload check` lists the privileges needed") }
        }
        1236 => Error::gap([], format!("the binary log cannot be read from the loaded position: {cause}")),
        // Too many connections, a shutdown, a lock timeout, a deadlock, a killed statement or session.
        1040 | 1053 | 1152..=1161 | 1203 | 1205 | 1213 | 1317 | 1927 | 3169 | 4031 => Error::transient(cause),
        // A table was rebuilt under a snapshot.
        1412 | 1615 => Error::transient(cause),
        _ => Error::new(ErrorKind::Failed, cause),
    }
}

//! Classifies the client's and the server's errors.
//!
//! Invariant: a converted message keeps the server's error code, which the predicates here read.

use clickhouse::error::Error as ClientError;
use lazy_regex::{regex_captures, regex_replace};
use nightload_core::error::INVALID_DATA_REMEDY;
use nightload_core::{Error, ErrorKind};

/// The error code that ends a server's message, such as UNKNOWN_TABLE.
fn parse_error_code(message: &str) -> Option<&str> {
    regex_captures!(r"(?s)^.*\(([A-Z_]{4,})\)", message).map(|(_, name)| name)
}

pub fn is_unknown_table(error: &Error) -> bool {
    matches!(parse_error_code(&error.cause), Some("UNKNOWN_TABLE" | "UNKNOWN_DATABASE"))
}

/// Whether a table was missing when the query started, or was dropped while it ran.
pub fn is_dropped_table(error: &Error) -> bool {
    is_unknown_table(error) || parse_error_code(&error.cause) == Some("TABLE_IS_DROPPED")
}

pub fn is_access_denied(error: &Error) -> bool {
    parse_error_code(&error.cause) == Some("ACCESS_DENIED")
}

/// Whether the error code `name` says that a function or a column does not accept a value.
fn is_data_error(name: &str) -> bool {
    name.starts_with("CANNOT_PARSE_")
        || matches!(
            name,
            "ARGUMENT_OUT_OF_BOUND"
                | "BAD_ARGUMENTS"
                | "CANNOT_COMPILE_REGEXP"
                | "CANNOT_CONVERT_TYPE"
                | "CANNOT_INSERT_NULL_IN_ORDINARY_COLUMN"
                | "DECIMAL_OVERFLOW"
                | "FUNCTION_THROW_IF_VALUE_IS_NON_ZERO"
                | "ILLEGAL_DIVISION"
                | "INCORRECT_DATA"
                | "TOO_LARGE_STRING_SIZE"
                | "UNKNOWN_ELEMENT_OF_ENUM"
                | "VALUE_IS_OUT_OF_RANGE_OF_DATA_TYPE"
        )
}

pub fn convert_error(client_error: ClientError) -> Error {
    describe_error(&client_error).with_source(client_error)
}

fn describe_error(client_error: &ClientError) -> Error {
    let ClientError::BadResponse(message) = client_error else {
        let root = std::iter::successors(Some(client_error as &dyn std::error::Error), |error| error.source()).last();
        let cause = root.map(ToString::to_string).unwrap_or_default();
        return match client_error {
            ClientError::Network(_) | ClientError::TimedOut => {
                Error::transient(format!("cannot connect to ClickHouse: {cause}"))
                    .remedy("check the host and the HTTP port in the url, and that the server is running")
            }
            _ => Error::failed(format!("ClickHouse: {cause}")),
        };
    };
    let (kind, remedy) = classify_error_code(parse_error_code(message));
    // The server quotes the whole query.
    let short = regex_replace!(
        r"(?s)[.:,]? ?(?:In scope|[Ww]hile (?:executing|processing)) .*(\([A-Z_]{4,}\))",
        message,
        " $1"
    );
    let short = regex_replace!(r"(?s)^Code: \d+\. DB::Exception: (.*?)(?: \(version .*)?$", &short, "$1");
    Error { remedy: remedy.map(str::to_owned), ..Error::new(kind, short.trim()) }
}

/// The kind of error, and its remedy.
fn classify_error_code(code: Option<&str>) -> (ErrorKind, Option<&'static str>) {
    match code {
        Some("AUTHENTICATION_FAILED" | "REQUIRED_PASSWORD" | "UNKNOWN_USER") => {
            (ErrorKind::Setup, Some("check the user and password in the url"))
        }
        Some("ACCESS_DENIED") => (ErrorKind::Setup, Some("`nightload check` lists the rights needed")),
        Some("READONLY" | "SETTING_CONSTRAINT_VIOLATION") => {
            (ErrorKind::Setup, Some("use a login whose profile lets it change settings"))
        }
        Some("VALUE_IS_OUT_OF_RANGE_OF_DATA_TYPE") => (ErrorKind::InvalidData, Some(INVALID_DATA_REMEDY)),
        Some("UNKNOWN_SETTING") => (ErrorKind::Setup, Some("use a newer ClickHouse")),
        Some("NOT_ENOUGH_SPACE") => (ErrorKind::Failed, Some("free disk space on the server, then run again")),
        Some("TOO_FEW_LIVE_REPLICAS" | "UNKNOWN_STATUS_OF_INSERT") => {
            (ErrorKind::Transient, Some("a batch must reach every replica: bring back the one that is down"))
        }
        Some(
            "ABORTED"
            | "ALL_CONNECTION_TRIES_FAILED"
            | "KEEPER_EXCEPTION"
            | "NETWORK_ERROR"
            | "NO_ZOOKEEPER"
            | "QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING"
            | "SESSION_IS_LOCKED"
            | "SOCKET_TIMEOUT"
            | "TABLE_IS_READ_ONLY"
            | "TIMEOUT_EXCEEDED"
            | "TOO_MANY_PARTS"
            | "TOO_MANY_SIMULTANEOUS_QUERIES",
        ) => (ErrorKind::Transient, None),
        Some("SESSION_NOT_FOUND") => (ErrorKind::Transient, Some("the url must lead to one server, not to a balancer")),
        Some(name) if is_data_error(name) => (ErrorKind::InvalidData, Some(INVALID_DATA_REMEDY)),
        Some(_) => (ErrorKind::Failed, None),
        // Not the server itself, but something in front of it, or its port for another protocol.
        None => (ErrorKind::Transient, Some("check that the url names the server's HTTP port")),
    }
}

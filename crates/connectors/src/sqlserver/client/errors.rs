//! Converts the driver's errors, and gives each a kind and a remedy.
//!
//! Invariant: a server's error is classified by its number, since its text may be translated.

use mssql_tds::connection::client_context::ClientContext;
use mssql_tds::error::{Error as DriverError, SqlErrorInfo};
use nightload_core::error::INVALID_DATA_REMEDY;
use nightload_core::{Error, ErrorKind};

/// From this severity on the server closes the connection.
const FATAL_SEVERITY: i32 = 20;
const CONSTRAINT_ERRORS: [u32; 4] = [547, 1505, 2601, 2627];
const PERMISSION_ERRORS: [u32; 11] = [229, 230, 262, 297, 300, 371, 916, 5812, 15247, 22902, 22904];

const CERTIFICATE_REMEDY: &str = "if the server's certificate is self-signed, pin it with ServerCertificate=FILE or skip \
    the check with TrustServerCertificate=true";
const PROTOCOL_REMEDY: &str = "if the server ended the handshake, it may offer only TLS 1.0 or sign with SHA-1, which no \
    setting in the url allows: install its TLS 1.2 update (KB3135244) and a SHA-256 certificate, or run nightload on \
    Windows";

pub fn convert_connect_error(error: DriverError, context: &ClientContext) -> Error {
    let handshake_remedy = format!("{CERTIFICATE_REMEDY}; {PROTOCOL_REMEDY}");
    let tls = &context.encryption_options;
    let (kind, remedy) = match &error {
        // The handshake does not verify a trusted or pinned certificate, so that cannot be the cause.
        DriverError::TlsError(_) | DriverError::TlsHandshakeError { .. }
            if tls.trust_server_certificate || tls.server_certificate.is_some() =>
        {
            (ErrorKind::Setup, PROTOCOL_REMEDY)
        }
        DriverError::TlsError(_) | DriverError::TlsHandshakeError { .. } => {
            (ErrorKind::Setup, handshake_remedy.as_str())
        }
        DriverError::CertificateNotFound { .. }
        | DriverError::InvalidCertificateFormat { .. }
        | DriverError::CertificateExpired
        | DriverError::CertificateMismatch
        | DriverError::CertificateFileIoError { .. } => (ErrorKind::Setup, CERTIFICATE_REMEDY),
        DriverError::Security(_) => {
            (ErrorKind::Setup, "integrated authentication needs a Windows logon or a Kerberos ticket")
        }
        // A database that is being recovered or moved refuses logins just as a misspelt one does.
        DriverError::SqlServerError { diagnostics } if diagnostics.errors.iter().all(|error| error.number == 18456) => {
            let remedy = match context.access_token {
                None => "check the user and password in the url, and that the server allows SQL authentication",
                Some(_) => {
                    "check that the access token is for https://database.windows.net/ and has not expired (only \
                     AccessTokenCommand renews it), and that its identity is a user of the database"
                }
            };
            (ErrorKind::Setup, remedy)
        }
        _ => (
            ErrorKind::Transient,
            "check the host, port and database in the url, and that the server is running and accepts TCP; \
             a named instance without a port needs SQL Server Browser",
        ),
    };
    Error { kind, ..convert_error(error).add_context("cannot connect to SQL Server") }.remedy(remedy)
}

pub fn convert_error(error: DriverError) -> Error {
    let converted = match &error {
        DriverError::SqlServerError { diagnostics } => convert_server_errors(&diagnostics.errors),
        DriverError::Io(_)
        | DriverError::ConnectionError(_)
        | DriverError::ConnectionClosed(_)
        | DriverError::TimeoutError(_)
        | DriverError::TlsError(_) => Error::transient(&error),
        _ => Error::failed(&error),
    };
    converted.with_source(error)
}

fn convert_server_errors(errors: &[SqlErrorInfo]) -> Error {
    let (kind, remedy) = errors.iter().find_map(classify_error).unwrap_or((ErrorKind::Failed, None));
    let messages: Vec<_> = errors.iter().map(|error| format!("{} (error {})", error.message, error.number)).collect();
    let deciding_error = errors.iter().find(|error| classify_error(error).is_some());
    let is_permission_denied = deciding_error.is_some_and(|error| PERMISSION_ERRORS.contains(&error.number));
    let is_constraint_violation = deciding_error.is_some_and(|error| CONSTRAINT_ERRORS.contains(&error.number));
    Error {
        remedy: remedy.map(str::to_owned),
        is_permission_denied,
        is_constraint_violation,
        ..Error::new(kind, messages.join(" "))
    }
}

fn classify_error(error: &SqlErrorInfo) -> Option<(ErrorKind, Option<&'static str>)> {
    Some(match error.number {
        number if PERMISSION_ERRORS.contains(&number) => {
            (ErrorKind::Setup, Some("`nightload check` lists the rights needed; an owner must run `nightload setup`"))
        }
        1222 => (ErrorKind::Transient, Some("another session holds a lock on the table; try again when it has ended")),
        14258 => (ErrorKind::Transient, Some("SQL Server Agent is starting; try again")),
        // Capture's procedures report a deadlock, a lock timeout or a starting Agent only by quoting its number.
        22830..=22837 if lazy_regex::regex_is_match!(r"\b(1205|1222|14258) ?[:：]", &error.message) => {
            (ErrorKind::Transient, Some("run `nightload setup` again when the table is less busy"))
        }
        22830..=22837 => (
            ErrorKind::Setup,
            Some(
                "after error 15404 or 15517, give the database an owner with ALTER AUTHORIZATION; otherwise disable \
                 triggers on CREATE statements for the time of `nightload setup`",
            ),
        ),
        // A conversion that fails or overflows.
        210 | 220 | 232 | 235 | 241 | 242 | 244 | 245 | 248 | 292..=296 | 298 | 8114 | 8115 | 8169 | 8170 => {
            (ErrorKind::InvalidData, Some(INVALID_DATA_REMEDY))
        }
        // An argument that a function or operator is not defined for, and text that is not XML or JSON.
        289 | 517 | 535..=537 | 3623 | 8134 | 9400..=9465 | 13609 => {
            (ErrorKind::InvalidData, Some(INVALID_DATA_REMEDY))
        }
        // A value or row that is too long, and NULL in a column that does not allow it.
        511 | 515 | 2628 | 4815 | 8152 => (ErrorKind::InvalidData, Some(INVALID_DATA_REMEDY)),
        number if CONSTRAINT_ERRORS.contains(&number) => {
            (ErrorKind::Setup, Some("drop that constraint, or correct the rows that break it"))
        }
        1946 => (
            ErrorKind::InvalidData,
            Some("an index key may take 900 bytes, two for each character: name a shorter `key`, or shorten the value"),
        ),
        3726 | 3729 | 5074 => (
            ErrorKind::Setup,
            Some("drop the index, constraint or default that the message names, run again, and then put it back"),
        ),
        1101 | 1105 | 9002 | 40544 => {
            (ErrorKind::Failed, Some("make room in the database, its log or tempdb, then run again; nothing was lost"))
        }
        // Deadlocks, snapshot conflicts, and a server that is short of memory or of locks.
        701 | 1204 | 1205 | 3952 | 3960 | 3961 | 8645 | 8651 => (ErrorKind::Transient, None),
        // Shutdown, recovery and failover.
        596 | 921 | 922 | 927 | 976 | 983 | 4060 | 4221 | 6005 => (ErrorKind::Transient, None),
        // Azure's throttling and reconfiguration.
        10928 | 10929 | 40143 | 40197 | 40501 | 40540 | 40613 | 49918..=49920 => (ErrorKind::Transient, None),
        _ if error.class >= FATAL_SEVERITY => (ErrorKind::Transient, None),
        _ => return None,
    })
}

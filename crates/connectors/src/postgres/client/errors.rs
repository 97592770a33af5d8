//! Converts PostgreSQL's errors, and gives each a kind and a remedy.
//!
//! Invariant: a server's error is classified by its SQLSTATE, since its text may be translated.

use nightload_core::error::INVALID_DATA_REMEDY;
use nightload_core::{Error, ErrorKind};

/// `coded_message` is the same failure, with SQLSTATE codes in place of the server's text.
pub fn build_connect_error(message: &str, coded_message: &str) -> Error {
    let cause = format!("cannot connect to PostgreSQL: {message}");
    let code = lazy_regex::regex!(r": ([0-9][0-9A-Z]{4})(?: |$)").captures_iter(coded_message).last();
    match code.as_ref().map(|code| &code[1][..2]) {
        Some("22" | "28" | "3D" | "42") => build_login_error(message),
        // libpq's own errors have no code, and are never translated.
        None if lazy_regex::regex_is_match!("certificate|SSL was required|invalid .*value", message) => {
            Error::setup(cause, "correct the url; TLS is set by sslmode, sslrootcert, sslcert and sslkey")
        }
        _ => Error::transient(cause)
            .remedy("check the host and port in the url, and that the server is running and has room for a connection"),
    }
}

pub fn build_login_error(message: &str) -> Error {
    Error::setup(
        format!("PostgreSQL refused the login: {message}"),
        "check the user, password and database in the url, PGPASSWORD or .pgpass, and the server's pg_hba.conf",
    )
}

/// The shared lock table is full. Other errors have the same code, but a hint that names another setting or none.
pub fn describe_full_lock_table(code: &str, message: &str, hint: Option<&str>) -> Option<Error> {
    let is_lock_table = code == "53200" && hint.is_some_and(|hint| hint.contains("max_locks_per_transaction"));
    is_lock_table.then(|| {
        Error::setup(
            format!("{message}: PostgreSQL's lock table is full"),
            "raise max_locks_per_transaction and restart the server; `nightload check` computes the value",
        )
    })
}

pub fn convert_server_error(code: &str, message: &str, detail: Option<String>, context: Option<String>) -> Error {
    let (kind, remedy) = match code {
        "57014" => (ErrorKind::Failed, None),
        "53100" => (ErrorKind::Failed, Some("free disk space on the server, then run again; nothing was lost")),
        "53400" => (
            ErrorKind::Setup,
            Some("raise that limit; of max_replication_slots, a package holds one and borrows another to read"),
        ),
        "55P03" => {
            (ErrorKind::Transient, Some("another session holds a lock on the table; try again when it has ended"))
        }
        "42501" => {
            (ErrorKind::Setup, Some("`nightload check` lists the rights needed; an owner must run `nightload setup`"))
        }
        "23505" => (
            ErrorKind::Setup,
            Some(
                "if the key is a surrogate key, `nightload check` shows how to advance its sequence; otherwise drop that \
                 constraint, or make it DEFERRABLE if the rows meet it once all are written",
            ),
        ),
        "23503" | "23P01" => (
            ErrorKind::Setup,
            Some("drop that constraint, or make it DEFERRABLE if the rows meet it once all are written"),
        ),
        "23502" => (ErrorKind::InvalidData, Some("allow NULL in that column, or correct the row in the source")),
        _ if code.starts_with("23") => {
            (ErrorKind::Setup, Some("drop that constraint, or correct the rows that break it"))
        }
        // Data exceptions, a value that is too large for a row or an index, and a function's own RAISE.
        _ if code.starts_with("22") || code == "54000" || code == "P0001" => {
            (ErrorKind::InvalidData, Some(INVALID_DATA_REMEDY))
        }
        "55006" => (ErrorKind::Transient, None),
        _ if ["08", "40", "53", "57"].iter().any(|class| code.starts_with(class)) => (ErrorKind::Transient, None),
        _ => (ErrorKind::Failed, None),
    };
    let context = context.and_then(|context| context.lines().next().map(str::to_owned));
    let notes: String = detail.into_iter().chain(context).map(|note| format!(" ({note})")).collect();
    let is_permission_denied = code == "42501";
    let is_constraint_violation = code.starts_with("23");
    Error {
        remedy: remedy.map(str::to_owned),
        is_permission_denied,
        is_constraint_violation,
        ..Error::new(kind, format!("{message}{notes}"))
    }
}

//! Converts SQLite's errors, and gives each a kind and a remedy.
//!
//! Invariant: an error is classified by its result code, never by its text.

use nightload_core::{Error, ErrorKind};
use rusqlite::ErrorCode;

pub fn convert_error(error: rusqlite::Error) -> Error {
    // The longer form repeats the whole statement.
    let message = if let rusqlite::Error::SqlInputError { msg, .. } = &error { msg.clone() } else { error.to_string() };
    let converted = match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
            Error::transient(message).remedy("another program is writing to the database; try again when it has ended")
        }
        Some(ErrorCode::DiskFull) => Error::failed(message).remedy("free disk space, then run again; nothing was lost"),
        Some(ErrorCode::ConstraintViolation) => {
            let is_null = error.sqlite_extended_error_code() == Some(rusqlite::ffi::SQLITE_CONSTRAINT_NOTNULL);
            let kind = if is_null { ErrorKind::InvalidData } else { ErrorKind::Setup };
            Error { is_constraint_violation: true, ..Error::new(kind, message) }
                .remedy("drop that constraint, or correct the rows that break it")
        }
        Some(ErrorCode::TooBig | ErrorCode::TypeMismatch) => Error::invalid_data(message),
        _ => Error::failed(message),
    };
    converted.with_source(error)
}

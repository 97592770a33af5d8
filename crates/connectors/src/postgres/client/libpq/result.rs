//! The result of one statement, as libpq holds it.
//!
//! Invariant: a `QueryResult` is the only owner of its pointer, and frees it when dropped.

use std::ptr::NonNull;

use nightload_core::Error;
use nightload_core::connector::Record;
use pq_sys as pq;
use pq_sys::ExecStatusType as Status;

use super::strings::copy_c_string;
use crate::postgres::client::errors;

// Field codes of an error response.
const SQLSTATE_FIELD: u8 = b'C';
const MESSAGE_FIELD: u8 = b'M';
const DETAIL_FIELD: u8 = b'D';
const HINT_FIELD: u8 = b'H';
const CONTEXT_FIELD: u8 = b'W';

pub struct QueryResult(pub NonNull<pq::PGresult>);

impl QueryResult {
    pub fn get_status(&self) -> Status {
        // SAFETY: the result is valid until `self` is dropped.
        unsafe { pq::PQresultStatus(self.0.as_ptr()) }
    }

    /// Returns 0 for a statement that reports no count.
    pub fn get_affected_row_count(&self) -> u64 {
        // SAFETY: the result is valid, and owns the returned string.
        let count = unsafe { copy_c_string(pq::PQcmdTuples(self.0.as_ptr())) };
        count.and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    pub fn read_rows(&self) -> Vec<Record> {
        let raw = self.0.as_ptr();
        // SAFETY: the result is valid.
        let (row_count, column_count) = unsafe { (pq::PQntuples(raw), pq::PQnfields(raw)) };
        let read_cell = |row, column| {
            // SAFETY: the result is valid and owns the value, and both indexes are below its counts.
            unsafe {
                if pq::PQgetisnull(raw, row, column) == 1 {
                    None
                } else {
                    copy_c_string(pq::PQgetvalue(raw, row, column))
                }
            }
        };
        let read_row = |row| Record((0..column_count).map(|column| read_cell(row, column)).collect());
        (0..row_count).map(read_row).collect()
    }

    pub fn get_sqlstate(&self) -> Option<String> {
        self.get_error_field(SQLSTATE_FIELD)
    }

    fn get_error_field(&self, code: u8) -> Option<String> {
        // SAFETY: the result is valid, and returns NULL or a string that it owns.
        unsafe { copy_c_string(pq::PQresultErrorField(self.0.as_ptr(), code.into())) }
    }

    /// Returns `None` for an error that libpq raised itself, which has no SQLSTATE.
    pub fn to_error(&self) -> Option<Error> {
        let code = self.get_sqlstate()?;
        let message = self.get_error_field(MESSAGE_FIELD)?;
        let hint = self.get_error_field(HINT_FIELD);
        let detail = self.get_error_field(DETAIL_FIELD);
        let context = self.get_error_field(CONTEXT_FIELD);
        let lock_table_error = errors::describe_full_lock_table(&code, &message, hint.as_deref());
        Some(lock_table_error.unwrap_or_else(|| errors::convert_server_error(&code, &message, detail, context)))
    }
}

impl Drop for QueryResult {
    fn drop(&mut self) {
        // SAFETY: the result is valid, and is not used again.
        unsafe { pq::PQclear(self.0.as_ptr()) }
    }
}

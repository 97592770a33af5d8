//! An open SQLite database file.
//!
//! Invariant: every connection has nightload's SQL functions and a busy timeout.

use std::path::{Path, PathBuf};
use std::time::Duration;

use nightload_core::connector::{ConnectionString, Record};
use nightload_core::model::DateTimeValue;
use nightload_core::{Error, ErrorKind, Result};
use rusqlite::OpenFlags;
use rusqlite::functions::{Context, FunctionFlags};

use super::errors::convert_error;
use crate::sqlite::values::format_value;
use crate::sqlite::{decimal, decimal_sum, dialect, exact_sum, type_rules};

pub const SCHEME: &str = "sqlite:";

const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// The file of `sqlite:name`, `sqlite://name` or `sqlite:///directory/name`.
pub fn resolve_path(connection_string: &ConnectionString) -> PathBuf {
    let text = connection_string.reveal_secrets(&connection_string.text()[SCHEME.len()..]);
    connection_string.directory().join(text.strip_prefix("//").unwrap_or(&text).trim())
}

pub struct Sqlite {
    pub db: rusqlite::Connection,
    pub path: PathBuf,
    /// Files whose locks last as long as the connection.
    pub locks: Vec<std::fs::File>,
}

impl Sqlite {
    pub fn open(path: &Path, create: bool) -> Result<Self> {
        let create = if create { OpenFlags::SQLITE_OPEN_CREATE } else { OpenFlags::empty() };
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX | create;
        let opened = rusqlite::Connection::open_with_flags(path, flags).and_then(|db| {
            db.busy_timeout(BUSY_TIMEOUT)?;
            db.execute_batch("PRAGMA cache_size = -16384")?;
            Ok(db)
        });
        let db = opened.map_err(|error| match convert_error(error) {
            busy if busy.kind == ErrorKind::Transient => busy,
            error => Error::setup(
                format!("cannot open the SQLite database {}: {}", path.display(), error.cause),
                "check the path, which is relative to the package file, and the rights to it",
            ),
        })?;
        let flags = FunctionFlags::SQLITE_UTF8 | FunctionFlags::SQLITE_DETERMINISTIC;
        db.create_scalar_function(dialect::TIME_FUNCTION, 2, flags, convert_to_utc).map_err(convert_error)?;
        decimal::register_functions(&db).map_err(convert_error)?;
        decimal_sum::register_functions(&db).map_err(convert_error)?;
        exact_sum::register_functions(&db).map_err(convert_error)?;
        type_rules::register_functions(&db).map_err(convert_error)?;
        Ok(Self { db, path: path.to_owned(), locks: Vec::new() })
    }

    /// Identifies the database by the canonical path of its file, which need not exist yet.
    pub fn get_file_identity(&self) -> Result<String> {
        if self.path.exists() {
            return Ok(self.path.canonicalize()?.display().to_string());
        }
        let path = std::path::absolute(&self.path)?;
        let directory = path.parent().unwrap_or(&path).canonicalize().map_err(|error| {
            Error::setup(
                format!("the directory of {} cannot be opened: {error}", path.display()),
                "create it, or correct the url",
            )
        })?;
        Ok(directory.join(path.file_name().unwrap_or_default()).display().to_string())
    }

    pub fn has_table(&self, name: &str) -> Result<bool> {
        self.db.table_exists(None, name).map_err(convert_error)
    }

    pub fn query(&self, sql: &str, parameters: impl rusqlite::Params) -> Result<Vec<Record>> {
        let mut statement = self.db.prepare_cached(sql).map_err(convert_error)?;
        let column_count = statement.column_count();
        let mut rows = statement.query(parameters).map_err(convert_error)?;
        let mut records = Vec::new();
        while let Some(row) = rows.next().map_err(convert_error)? {
            let mut cells = Vec::with_capacity(column_count);
            for index in 0..column_count {
                cells.push(format_value(row.get_ref(index).map_err(convert_error)?));
            }
            records.push(Record(cells));
        }
        Ok(records)
    }
}

/// Rewrites the path in `url`, which is relative to the working directory, for a package file in `directory`.
pub fn relocate_url(url: &str, directory: &Path) -> Result<String> {
    let database_path = std::path::absolute(resolve_path(&ConnectionString::new(url, Path::new(""))?))?;
    let relative_path = database_path.strip_prefix(std::path::absolute(directory)?).unwrap_or(&database_path);
    Ok(format!("{SCHEME}{}", relative_path.display()))
}

/// The SQL function `(time, seconds)`. It adds `seconds` to a time that has no offset of its own.
fn convert_to_utc(call: &mut Context<'_>) -> rusqlite::Result<Option<String>> {
    let default_shift: i64 = call.get(1)?;
    let Some(text) = format_value(call.get_raw(0)) else { return Ok(None) };
    let Some((time, offset)) = DateTimeValue::parse(&text) else {
        return Err(rusqlite::Error::UserFunctionError(format!("'{text}' is not a date or time").into()));
    };
    let shift_seconds = offset.map_or(default_shift, |offset| (-offset).into());
    Ok(Some(time.plus_micros(shift_seconds * 1_000_000).to_string()))
}

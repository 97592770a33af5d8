//! Deletes loaded changes from the change table.
//!
//! A write by nightload can make the application's own fail as busy, so a run deletes only while the source is idle or
//! once many rows have accumulated, and never waits for the write lock. A command that reads the log beside a loader
//! holds a shared lock on a file next to the database, and a run deletes nothing while it does.
//!
//! Invariant: the row at the loaded position is never deleted, since it identifies that position.

use std::fs::{File, TryLockError};
use std::path::PathBuf;
use std::time::Duration;

use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::{ErrorKind, Result};

use super::change_table::Names;
use crate::sqlite::client::{Sqlite, convert_error};

/// Holds the write lock for about a millisecond at a time.
const ROWS_PER_DELETE: i64 = 5_000;
/// From this many loaded rows on, a run deletes them although the application is writing.
const MAX_LOADED_ROWS: i64 = 50_000;

/// Deletes the changes before `loaded_id`, and returns their number.
pub fn delete_loaded(sqlite: &Sqlite, names: &Names, loaded_id: i64) -> Result<usize> {
    let changes = &names.changes;
    let delete =
        format!("DELETE FROM {changes} WHERE id < min(?1, (SELECT min(id) FROM {changes}) + {ROWS_PER_DELETE})");
    let mut deleted_count = 0;
    while read_id_range(sqlite, names)?.0 < loaded_id {
        if deleted_count > 0 {
            sleep_unless_cancelled(Duration::from_millis(2))?;
        }
        deleted_count += sqlite.db.execute(&delete, [loaded_id]).map_err(convert_error)?;
    }
    Ok(deleted_count)
}

/// Like [`delete_loaded`], if that is harmless now. Returns whether it deleted anything.
pub fn try_delete_loaded(sqlite: &Sqlite, names: &Names, loaded_id: i64) -> Result<bool> {
    let (oldest_id, newest_id) = read_id_range(sqlite, names)?;
    let is_due = newest_id == loaded_id || loaded_id - oldest_id >= MAX_LOADED_ROWS;
    if oldest_id >= loaded_id || !is_due || sqlite.db.is_readonly(rusqlite::MAIN_DB).map_err(convert_error)? {
        return Ok(false);
    }
    let lock_file = open_lock_file(sqlite, names)?;
    match lock_file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(false),
        Err(TryLockError::Error(error)) => return Err(error.into()),
    }
    let writer = Sqlite::open(&sqlite.path, false)?;
    writer.db.busy_timeout(Duration::ZERO).map_err(convert_error)?;
    // In WAL mode this cannot corrupt the file, and the write lock is not held during an fsync.
    writer.db.execute_batch("PRAGMA synchronous = NORMAL").map_err(convert_error)?;
    match delete_loaded(&writer, names, loaded_id) {
        Err(busy) if busy.kind == ErrorKind::Transient => Ok(false),
        deleted => deleted.map(|_| true),
    }
}

/// Keeps runs from deleting changes until the returned file is closed.
pub fn lock_changes(sqlite: &Sqlite, names: &Names) -> std::io::Result<File> {
    let lock_file = open_lock_file(sqlite, names)?;
    lock_file.lock_shared()?;
    Ok(lock_file)
}

pub fn remove_lock_file(sqlite: &Sqlite, names: &Names) -> Result<()> {
    match std::fs::remove_file(get_lock_path(sqlite, names)) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

fn get_lock_path(sqlite: &Sqlite, names: &Names) -> PathBuf {
    sqlite.path.with_added_extension(format!("{}.lock", names.capture))
}

/// Locking needs no write access, so a file that another user created will do.
fn open_lock_file(sqlite: &Sqlite, names: &Names) -> std::io::Result<File> {
    let path = get_lock_path(sqlite, names);
    File::open(&path).or_else(|_| File::options().append(true).create(true).open(&path))
}

fn read_id_range(sqlite: &Sqlite, names: &Names) -> Result<(i64, i64)> {
    let sql = format!("SELECT (SELECT min(id) FROM {0}), (SELECT max(id) FROM {0})", names.changes);
    sqlite.db.query_row(&sql, (), |row| Ok((row.get(0)?, row.get(1)?))).map_err(convert_error)
}

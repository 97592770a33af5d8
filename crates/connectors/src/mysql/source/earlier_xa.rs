//! Finds the rows of an XA transaction that was prepared before the start of a read, and committed within it.
//!
//! Invariant: an XA id can be reused, so the last `XA PREPARE` before the commit counts.

use nightload_core::Result;
use nightload_core::cancellation::check_cancellation;

use super::server::list_log_files;
use crate::mysql::binlog::stream::{Coordinates, EventStream, FIRST_OFFSET, StreamStart, get_file_number};
use crate::mysql::binlog::transactions::{Boundary, Outcome, Spool, TransactionStream};
use crate::mysql::client::Mysql;

/// Searches the files up to `commit`, the newest first. `None` if the file with the rows has been purged.
pub fn find_prepared_transaction(mysql: &mut Mysql, xa_id: &str, commit: &Coordinates) -> Result<Option<Spool>> {
    let files = list_log_files(mysql)?;
    for (file, _) in files.iter().rev().filter(|(file, _)| get_file_number(file) <= get_file_number(&commit.file)) {
        let start = StreamStart::At { file, offset: FIRST_OFFSET };
        let mut stream = TransactionStream::new(EventStream::open(mysql, &start, &files)?);
        let mut found = None;
        while stream.events.coordinates.file == *file
            && stream.events.coordinates.get_sort_key() < commit.get_sort_key()
        {
            check_cancellation()?;
            if let Boundary::Transaction(header) = stream.read_boundary()?
                && let Outcome::Prepared(prepared_id) = stream.read_transaction(&header, &mut |_, _| Ok(()))?
                && prepared_id == xa_id
            {
                found = stream.take_prepared(xa_id);
            }
        }
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

//! Keeps a table that is rewritten or replaced from looking empty to other sessions' snapshots.
//!
//! A rewrite gives every row the id of the rewriting transaction, which an earlier snapshot cannot see. Frozen rows are
//! visible to every snapshot, so they are right for all that already saw the table's last change; others are waited for.

use std::io::{BufWriter, Read, Seek, Write};
use std::time::Duration;

use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::model::TableName;
use nightload_core::sql::{Dialect, join_list};
use nightload_core::{Error, Result};

use super::dependents::render_oid;
use crate::postgres::client::libpq::CopyOutput;
use crate::postgres::client::{Postgres, PostgresDialect, quote_text};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const COPY_BUFFER_BYTES: usize = 1 << 20;

/// The `nightload_runs` table and the package whose commits are recorded there.
pub struct RunLog {
    pub table: TableName,
    pub package: String,
}

/// A transaction of another session that holds a snapshot.
struct Reader {
    process_id: String,
    transaction: String,
    is_blocked_by_loader: bool,
}

/// Only snapshots whose `xmin` has at least the age `min_age`. The loader's other connections wait for this one.
fn list_readers(postgres: &mut Postgres, min_age: i32) -> Result<Vec<Reader>> {
    let rows = postgres.query(&format!(
        "SELECT pg_stat_clear_snapshot();
         SELECT a.pid, l.virtualtransaction, pg_backend_pid() = ANY (pg_blocking_pids(a.pid))
         FROM pg_stat_activity a JOIN pg_locks l ON l.pid = a.pid AND l.virtualxid = l.virtualtransaction
         WHERE a.datname = current_database() AND a.usesysid IS NOT NULL AND a.pid <> pg_backend_pid()
           AND a.application_name <> current_setting('application_name') AND age(a.backend_xmin) >= {min_age}
         ORDER BY 1"
    ))?;
    let readers = rows.iter().map(|row| Reader {
        process_id: row.get_text(0).to_owned(),
        transaction: row.get_text(1).to_owned(),
        is_blocked_by_loader: row.is_true(2),
    });
    Ok(readers.collect())
}

/// The age of the package's last commit that changed rows, or of a later one; `i32::MIN` if that is unknown.
fn read_last_write_age(postgres: &mut Postgres, run_log: &RunLog) -> Result<i32> {
    let table = PostgresDialect.render_table_name(&run_log.table);
    if !postgres.query_row(&format!("SELECT to_regclass({}) IS NOT NULL", quote_text(&table)))?.is_true(0) {
        return Ok(i32::MIN);
    }
    let rows = postgres.query(&format!(
        "SELECT age(xmin) FROM {table} WHERE package = {} AND inserted + updated + deleted > 0
         ORDER BY run_id DESC LIMIT 1",
        quote_text(&run_log.package)
    ))?;
    rows.first().map_or(Ok(i32::MIN), |row| row.parse(0))
}

/// Waits until the snapshots that exist now have ended; with a `run_log`, only those that lack its last write.
/// Later snapshots are not waited for, so a busy warehouse cannot starve the loader.
pub fn wait_for_readers(postgres: &mut Postgres, table: &TableName, run_log: Option<&RunLog>) -> Result<()> {
    let min_age = run_log.map_or(Ok(i32::MIN), |run_log| read_last_write_age(postgres, run_log))?;
    let awaited = list_readers(postgres, min_age)?;
    if awaited.is_empty() {
        return Ok(());
    }
    let process_ids = join_list(&awaited, |reader| reader.process_id.clone());
    log::info!("{table} has to be rewritten; waiting for the open transactions of the server processes {process_ids}");
    loop {
        let readers = list_readers(postgres, i32::MIN)?;
        if let Some(blocked) = readers.iter().find(|reader| reader.is_blocked_by_loader) {
            let process_id = &blocked.process_id;
            return Err(Error::transient(format!("the rewrite of {table} was undone for server process {process_id}"))
                .remedy("run again when no report is open"));
        }
        if !readers.iter().any(|reader| awaited.iter().any(|old| old.transaction == reader.transaction)) {
            return Ok(());
        }
        sleep_unless_cancelled(POLL_INTERVAL)?;
    }
}

/// For a table that cannot be frozen: returns at a moment when no other session holds a snapshot.
pub fn wait_until_no_readers(postgres: &mut Postgres, table: &TableName) -> Result<()> {
    while !list_readers(postgres, i32::MIN)?.is_empty() {
        wait_for_readers(postgres, table, None)?;
    }
    Ok(())
}

/// Whether truncating and refilling `table` is possible, and has no effect on other tables or on subscribers.
pub fn can_freeze(postgres: &mut Postgres, table: &TableName) -> Result<bool> {
    let row = postgres.query_row(&format!(
        "SELECT relkind = 'r' AND NOT relhassubclass AND NOT relforcerowsecurity
                AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid)
                AND NOT EXISTS (SELECT FROM pg_publication_tables WHERE schemaname = n.nspname AND tablename = c.relname)
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = {}",
        render_oid(table)
    ))?;
    Ok(row.is_true(0))
}

/// Writes the rows of `table` again, frozen. Only COPY from the client can, so they pass through a temporary file.
pub fn freeze_rows(postgres: &mut Postgres, table: &TableName) -> Result<()> {
    let name = PostgresDialect.render_table_name(table);
    let mut file = tempfile::tempfile()?;
    let mut writer = BufWriter::with_capacity(COPY_BUFFER_BYTES, &mut file);
    postgres.client.send_query(&format!("COPY {name} TO STDOUT"))?;
    postgres.client.read_reply()?;
    while let CopyOutput::Data(row) = postgres.client.get_copy_data(true)? {
        writer.write_all(row.bytes())?;
    }
    while postgres.client.read_reply()?.is_some() {}
    writer.flush()?;
    drop(writer);
    file.rewind()?;

    postgres.execute(&format!("TRUNCATE {name}"))?;
    postgres.client.send_query(&format!("COPY {name} FROM STDIN (FREEZE)"))?;
    postgres.client.read_reply()?;
    let mut buffer = vec![0; COPY_BUFFER_BYTES];
    while let length @ 1.. = file.read(&mut buffer)? {
        postgres.client.put_copy_data(&buffer[..length])?;
    }
    postgres.client.put_copy_end()?;
    while postgres.client.read_reply()?.is_some() {}
    postgres.execute(&format!("ANALYZE {name}"))
}

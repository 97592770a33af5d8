//! Takes locks on several source tables.
//!
//! Invariant: no transaction waits for one table while it holds another. It therefore cannot be part of a deadlock, for
//! which the server might abort the application's transaction.

use std::time::Duration;

use nightload_core::Result;
use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::connector::Record;
use nightload_core::model::{Table, TableName};
use nightload_core::sql::Dialect;

use crate::postgres::client::{Postgres, PostgresDialect};

/// For a transaction that locks one table.
pub const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '3s'";
/// `LOCK … NOWAIT` would need table-wide privileges, and does not take every kind of relation.
const NO_WAIT: &str = "SET LOCAL lock_timeout = '1ms'";
const LOCK_NOT_AVAILABLE: &str = "55P03";

const SNAPSHOT_ATTEMPT_COUNT: u32 = 30;
const SNAPSHOT_RETRY_DELAY: Duration = Duration::from_millis(100);
const PUBLICATION_ATTEMPT_COUNT: u32 = 5;

/// Starts a transaction on each of `readers`, all in one snapshot and with `tables` locked. Returns the snapshot's id,
/// its transaction ids, its time, and whether the server is a standby.
pub fn begin_snapshot(main: &mut Postgres, readers: &mut [Postgres], tables: &[&Table]) -> Result<Record> {
    let mut attempt_count = 1;
    loop {
        let error = match try_begin_snapshot(main, readers, tables) {
            Ok(snapshot) => return Ok(snapshot),
            Err(error) => error,
        };
        if !has_lock_timeout(main) && !readers.iter().any(has_lock_timeout) {
            return Err(error);
        }
        main.execute("ROLLBACK")?;
        for reader in readers.iter_mut() {
            reader.execute("ROLLBACK")?;
        }
        if attempt_count == SNAPSHOT_ATTEMPT_COUNT {
            return Err(error);
        }
        attempt_count += 1;
        sleep_unless_cancelled(SNAPSHOT_RETRY_DELAY)?;
    }
}

fn try_begin_snapshot(main: &mut Postgres, readers: &mut [Postgres], tables: &[&Table]) -> Result<Record> {
    let select = |table: &&Table| format!("SELECT FROM {} LIMIT 0;", PostgresDialect.render_table_name(&table.name));
    let selects: String = tables.iter().map(select).collect();
    let lock = format!("{NO_WAIT}; {selects} {LOCK_TIMEOUT}");
    let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";

    // A snapshot sees a table as empty once that is truncated or rewritten, so the tables are locked first.
    main.execute(&format!("BEGIN; {lock}"))?;
    let snapshot = readers[0].query_row(&format!(
        "{begin}; {lock}; SELECT pg_export_snapshot(), pg_current_snapshot(), clock_timestamp(), pg_is_in_recovery()"
    ))?;
    for reader in &mut readers[1..] {
        reader.execute(&format!("{begin}; SET TRANSACTION SNAPSHOT '{}'; {lock}", snapshot.get_text(0)))?;
    }
    main.execute("COMMIT")?;
    Ok(snapshot)
}

/// Runs `statements`, which add `tables` to a publication or remove them, in one transaction.
pub fn alter_publication(postgres: &mut Postgres, statements: &[String], tables: &[TableName]) -> Result<()> {
    let sql = format!("{NO_WAIT}; {}", statements.join("; "));
    for _ in 1..PUBLICATION_ATTEMPT_COUNT {
        let result = postgres.execute(&sql);
        if !has_lock_timeout(postgres) {
            return result;
        }
        // Autovacuum yields only to a session that waits, so each table is awaited in a transaction of its own.
        for table in tables {
            let table = PostgresDialect.render_table_name(table);
            postgres.execute(&format!("{LOCK_TIMEOUT}; LOCK TABLE ONLY {table} IN SHARE UPDATE EXCLUSIVE MODE"))?;
        }
    }
    postgres.execute(&sql)
}

fn has_lock_timeout(postgres: &Postgres) -> bool {
    postgres.client.get_sqlstate() == Some(LOCK_NOT_AVAILABLE)
}

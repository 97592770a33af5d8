//! Compares the locks that one transaction takes with the size of PostgreSQL's shared lock table.
//!
//! Invariant: the count is an estimate, so the result is never a blocker.

use nightload_core::Result;
use nightload_core::connector::TableUsage;
use nightload_core::model::{Column, Diagnostic, Severity, Type};

use super::libpq::Client;

/// A TOAST table and its index.
const TOAST_LOCK_COUNT: usize = 2;
/// Dropping a table locks it, its row type, that type's array type and a column default.
const DROP_LOCK_COUNT: usize = 4;

const SETTINGS_QUERY: &str = "
    SELECT current_setting('max_locks_per_transaction')::bigint, sum(setting::bigint)
    FROM pg_settings WHERE name IN ('max_connections', 'max_prepared_transactions', 'max_worker_processes',
                                    'max_wal_senders', 'autovacuum_max_workers')";

/// Returns a diagnostic if the lock table is too small for a transaction on all of `tables`.
pub fn check_lock_capacity(client: &mut Client, role: &str, tables: &[TableUsage]) -> Result<Option<Diagnostic>> {
    let lock_count: usize = tables.iter().map(estimate_lock_count).sum();
    let Some(settings) = client.query_results(SETTINGS_QUERY)?.concat().pop() else { return Ok(None) };
    let per_process: usize = settings.parse(0)?;
    let process_count: usize = settings.parse(1)?;
    let capacity = per_process * process_count;
    if lock_count <= capacity {
        return Ok(None);
    }
    // The lock table can overflow into spare shared memory, by about half its size.
    let severity = if lock_count > capacity * 3 / 2 { Severity::Risk } else { Severity::Warning };
    // The current capacity stays available to other sessions.
    let required = (per_process + lock_count.div_ceil(process_count)).next_power_of_two();
    Ok(Some(Diagnostic::new(
        severity,
        format!(
            "a transaction on all tables takes about {lock_count} locks in the {role}, whose \
             max_locks_per_transaction = {per_process} leaves room for {capacity}"
        ),
        format!("ALTER SYSTEM SET max_locks_per_transaction = {required}; then restart the server, its standbys first"),
    )))
}

fn estimate_lock_count(table: &TableUsage) -> usize {
    let toast_lock_count = if table.columns.iter().any(has_variable_length) { TOAST_LOCK_COUNT } else { 0 };
    let temporary_lock_count = table.temporary_table_count * (DROP_LOCK_COUNT + toast_lock_count);
    1 + table.index_count + toast_lock_count + temporary_lock_count
}

fn has_variable_length(column: &Column) -> bool {
    matches!(column.ty, Type::Text(_) | Type::Bytes(_) | Type::Decimal(None) | Type::Other)
}

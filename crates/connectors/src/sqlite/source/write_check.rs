//! Proves that the triggers break none of the application's writes, before they are committed.
//!
//! SQLite resolves the names in a trigger only when it compiles a statement that fires it.
//!
//! Invariant: a write is only compiled here, never executed.

use nightload_core::connector::CapturedTable;
use nightload_core::model::Table;
use nightload_core::sql::{Dialect, join_list};
use nightload_core::{Error, Result};

use crate::sqlite::client::{Sqlite, SqliteDialect, convert_error};

/// Runs `change_triggers`, and fails if a write to `captured_tables` that compiled before no longer does.
pub fn require_writable(
    sqlite: &Sqlite,
    captured_tables: &[CapturedTable],
    change_triggers: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut writes = Vec::new();
    for captured_table in captured_tables {
        // A write that needs one of the application's own functions or collations cannot be compiled here at all.
        let compiling = build_writes(&captured_table.table).into_iter().filter(|sql| sqlite.db.prepare(sql).is_ok());
        writes.extend(compiling.map(|sql| (&captured_table.table.name, sql)));
    }
    change_triggers()?;
    for (table, sql) in writes {
        if let Err(error) = sqlite.db.prepare(&sql) {
            return Err(Error::setup(
                format!("capture triggers would make writes to {table} fail: {}", convert_error(error).cause),
                "set capture = \"full\" or \"timestamp\" for this table; the source was not changed",
            ));
        }
    }
    Ok(())
}

fn build_writes(table: &Table) -> [String; 3] {
    let name = SqliteDialect.render_table_name(&table.name);
    let writable = table.columns.iter().filter(|column| !column.computed);
    let assignments = join_list(writable, |column| format!("{} = NULL", SqliteDialect.quote_identifier(&column.name)));
    [
        format!("INSERT INTO {name} DEFAULT VALUES"),
        format!("UPDATE {name} SET {assignments}"),
        format!("DELETE FROM {name}"),
    ]
}

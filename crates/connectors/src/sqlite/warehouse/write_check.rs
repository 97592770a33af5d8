//! Finds the triggers and foreign keys that would make a load's statements fail.
//!
//! Invariant: statements are compiled, and never run.

use nightload_core::Result;
use nightload_core::connector::{Connection, WrittenTable};
use nightload_core::model::{Diagnostic, Severity};
use nightload_core::sql::{Dialect, join_list};

use crate::sqlite::client::{Sqlite, SqliteDialect, convert_error};

pub fn check_writes(sqlite: &mut Sqlite, tables: &[WrittenTable]) -> Result<Vec<Diagnostic>> {
    let names: Vec<_> = tables.iter().map(|table| table.name.clone()).collect();
    let mut diagnostics = Vec::new();
    for (written, described) in tables.iter().zip(sqlite.describe_tables(&names)?) {
        let Some(table) = described else { continue };
        let name = SqliteDialect.render_table_name(&table.name);
        let columns = table.columns.iter().filter(|column| !column.computed);
        let assignments =
            join_list(columns, |column| format!("{} = NULL", SqliteDialect.quote_identifier(&column.name)));
        let mut statements =
            vec![format!("INSERT INTO {name} DEFAULT VALUES"), format!("UPDATE {name} SET {assignments}")];
        statements.extend(written.needs_delete.then(|| format!("DELETE FROM {name}")));
        if let Some(error) = statements.iter().find_map(|sql| sqlite.db.prepare(sql).err()) {
            let text = format!("{}: a write would fail: {}", table.name, convert_error(error).cause);
            diagnostics.push(Diagnostic::new(Severity::Risk, text, "correct or drop the trigger or the foreign key"));
        }
    }
    Ok(diagnostics)
}

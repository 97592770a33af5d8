//! Detects changes that fire no trigger and move no cursor.
//!
//! The triggers know only the unique indexes that existed when they were made. An index that is created and dropped
//! between two runs leaves no trace but the schema version, and the rows that REPLACE removed through it.
//!
//! Invariant: tokens are stored in the warehouse, so their spelling never changes.

use std::collections::HashMap;

use nightload_core::Result;
use nightload_core::connector::LoadedTable;
use nightload_core::sql::Dialect;

use super::capture_objects::{CaptureObjects, read_schema_version};
use super::change_table::{DELETE, INSERT, Names};
use crate::sqlite::client::{Sqlite, SqliteDialect, convert_error};

/// Tokens that change with DDL, and when another file takes the place of the database.
pub fn read_database_tokens(sqlite: &Sqlite) -> Result<Vec<String>> {
    let mut tokens = vec![format!("schema {}", read_schema_version(sqlite)?)];
    // Not every file system records a creation time.
    if let Ok(created) = std::fs::metadata(&sqlite.path)?.created() {
        tokens.push(format!("file {}", jiff::Timestamp::try_from(created)?));
    }
    Ok(tokens)
}

/// For each captured table, whether its table has fewer rows than the changes after `loaded_id` account for.
pub fn find_missing_rows(
    sqlite: &Sqlite,
    names: &Names,
    captured_tables: &[LoadedTable<'_>],
    loaded_id: i64,
) -> Result<Vec<bool>> {
    let _snapshot = sqlite.db.unchecked_transaction().map_err(convert_error)?;
    let installed = CaptureObjects::read(sqlite, names)?;
    let tables: HashMap<_, _> = installed.layouts.iter().map(|layout| (layout.id, layout.table.as_str())).collect();
    let sql = format!(
        "SELECT layout, sum((op = {INSERT}) - (op = {DELETE})) FROM {} WHERE id > ?1 GROUP BY layout",
        names.changes
    );
    let mut logged_growth = HashMap::<&str, i64>::new();
    for row in sqlite.query(&sql, [loaded_id])? {
        if let Some(table) = tables.get(&row.parse(0)?) {
            *logged_growth.entry(table).or_default() += row.parse::<i64>(1)?;
        }
    }
    let lacks_rows = |loaded: &LoadedTable<'_>| {
        // Without a count, the target ignores deletes.
        let Some(loaded_count) = loaded.row_count else { return Ok(false) };
        let table = &loaded.captured_table.table.name;
        let sql = format!("SELECT count(*) FROM {}", SqliteDialect.render_table_name(table));
        let row_count: i64 = sqlite.db.query_row(&sql, (), |row| row.get(0)).map_err(convert_error)?;
        Ok(row_count < loaded_count + logged_growth.get(table.name.as_str()).unwrap_or(&0))
    };
    captured_tables.iter().map(lacks_rows).collect()
}

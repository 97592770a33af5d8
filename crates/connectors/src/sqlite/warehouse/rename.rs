//! Renames any number of work tables with one pass over the schema. `ALTER TABLE` parses the whole schema for each.
//!
//! Invariant: only nightload creates a work table, so its name occurs in no stored statement but its own and those of
//! its indexes. Views that read the new name become valid.

use std::collections::HashMap;

use nightload_core::Result;
use nightload_core::sql::Dialect;
use rusqlite::Connection;

use crate::sqlite::client::{Sqlite, SqliteDialect};

/// The new name of each table, by its current one.
pub type Renames<'a> = HashMap<&'a str, &'a str>;

impl Sqlite {
    /// No table may have one of the new names.
    pub(super) fn rename_tables(&self, renames: &Renames<'_>) -> Result<()> {
        if renames.is_empty() {
            return Ok(());
        }
        self.edit_schema(|db| {
            rename_definitions(db, renames)?;
            rename_sequences(db, renames)
        })
    }
}

fn rename_definitions(db: &Connection, renames: &Renames<'_>) -> rusqlite::Result<()> {
    let mut update = db.prepare(
        "UPDATE sqlite_schema SET name = iif(type = 'table', ?2, name), tbl_name = ?2, sql = replace(sql, ?3, ?4)
         WHERE rowid = ?1",
    )?;
    for (rowid, old_name) in read_names(db, "SELECT rowid, tbl_name FROM sqlite_schema")? {
        if let Some(new_name) = renames.get(old_name.as_str()) {
            let [old_identifier, new_identifier] =
                [old_name.as_str(), new_name].map(|name| SqliteDialect.quote_identifier(name));
            update.execute((rowid, new_name, old_identifier, new_identifier))?;
        }
    }
    Ok(())
}

/// `sqlite_sequence` exists only once a table with AUTOINCREMENT has been created.
fn rename_sequences(db: &Connection, renames: &Renames<'_>) -> rusqlite::Result<()> {
    if !db.table_exists(Some("main"), "sqlite_sequence")? {
        return Ok(());
    }
    let mut update = db.prepare("UPDATE main.sqlite_sequence SET name = ?2 WHERE rowid = ?1")?;
    for (rowid, old_name) in read_names(db, "SELECT rowid, name FROM main.sqlite_sequence")? {
        if let Some(new_name) = renames.get(old_name.as_str()) {
            update.execute((rowid, new_name))?;
        }
    }
    Ok(())
}

fn read_names(db: &Connection, query: &str) -> rusqlite::Result<Vec<(i64, String)>> {
    db.prepare(query)?.query_map((), |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
}

//! The statements that set up capture, and their execution.
//!
//! Invariant: a script is committed only if SQLite has parsed the resulting schema, and the application's writes compile.

use nightload_core::Result;
use nightload_core::connector::CapturedTable;
use rusqlite::{Connection, Transaction, TransactionBehavior};

use super::triggers::Trigger;
use super::write_check;
use crate::sqlite::client::{Sqlite, convert_error};

#[derive(Default)]
pub struct SetupScript {
    pub before_triggers: Vec<String>,
    pub triggers: Vec<Trigger>,
    /// Has DDL if there are triggers, which makes every connection read the schema again.
    pub after_triggers: Vec<String>,
}

impl SetupScript {
    pub fn list_statements(&self) -> Vec<&str> {
        let triggers = self.triggers.iter().map(|trigger| &trigger.sql);
        self.before_triggers.iter().chain(triggers).chain(&self.after_triggers).map(String::as_str).collect()
    }

    /// Commits the script only if writes to `captured_tables` still work after it.
    pub fn execute(&self, sqlite: &Sqlite, captured_tables: &[CapturedTable]) -> Result<()> {
        if self.list_statements().is_empty() {
            return Ok(());
        }
        let transaction =
            Transaction::new_unchecked(&sqlite.db, TransactionBehavior::Immediate).map_err(convert_error)?;
        let execute_statements = || {
            self.before_triggers.iter().try_for_each(|sql| transaction.execute_batch(sql))?;
            create_triggers(&transaction, &self.triggers)?;
            self.after_triggers.iter().try_for_each(|sql| transaction.execute_batch(sql))
        };
        write_check::require_writable(sqlite, captured_tables, || execute_statements().map_err(convert_error))?;
        transaction.commit().map_err(convert_error)
    }
}

/// Each CREATE TRIGGER scans the whole schema, which would block the application for a time that is quadratic in the
/// number of tables. So the statements are only compiled, and the rows that they would add are inserted directly.
fn create_triggers(db: &Connection, triggers: &[Trigger]) -> rusqlite::Result<()> {
    triggers.iter().try_for_each(|trigger| db.prepare(&trigger.sql).map(drop))?;
    db.execute_batch("PRAGMA writable_schema = ON")?;
    let inserted = db.prepare("INSERT INTO sqlite_schema VALUES ('trigger', ?1, ?2, 0, ?3)").and_then(|mut insert| {
        triggers.iter().try_for_each(|trigger| insert.execute((&trigger.name, &trigger.table, &trigger.sql)).map(drop))
    });
    db.execute_batch("PRAGMA writable_schema = RESET")?;
    inserted
}

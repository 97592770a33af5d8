//! Compiles a user's hook.
//!
//! Invariant: no statement of the hook is executed.

use nightload_core::sql::HookStatement;
use nightload_core::{Error, Result};

use crate::sqlite::client::{Sqlite, convert_error};

pub fn compile_hook(sqlite: &Sqlite, statements: &[HookStatement]) -> Result<()> {
    for statement in statements {
        // SQLite has one result code for syntax errors and unknown names.
        let is_syntax_error = |error: &Error| {
            ["syntax error", "unrecognized token", "incomplete input"].iter().any(|text| error.cause.contains(text))
        };
        match sqlite.db.prepare(&statement.sql).map_err(convert_error) {
            Err(error) if statement.resolves_names || is_syntax_error(&error) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

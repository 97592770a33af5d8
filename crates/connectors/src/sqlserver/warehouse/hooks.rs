//! Compiles a user's hook.
//!
//! Invariant: no statement of the hook is executed.

use nightload_core::sql::HookStatement;
use nightload_core::{Error, Result};

use crate::sqlserver::client::SqlServer;
use crate::sqlserver::dialect::quote_text;

pub fn compile_hook(server: &mut SqlServer, statements: &[HookStatement]) -> Result<()> {
    // Variables span statements, so the hook is compiled as one batch.
    let batch: Vec<_> = statements.iter().map(|statement| statement.sql.as_str()).collect();
    let condition = match statements.iter().all(|statement| statement.resolves_names) {
        // 115xx only says that the result's columns are unknown. A procedure may create its own temporary tables.
        true => {
            "(error_number < 11500 OR error_number > 11599) AND (error_number <> 208 OR error_message NOT LIKE N'%#%')"
        }
        false => "error_number IN (102, 105, 156, 2812)",
    };
    let errors = server.client.query(&format!(
        "SELECT error_message FROM sys.dm_exec_describe_first_result_set({}, NULL, 0) WHERE {condition}",
        quote_text(&batch.join(";"))
    ))?;
    errors.first().map_or(Ok(()), |error| Err(Error::failed(error.get_text(0))))
}

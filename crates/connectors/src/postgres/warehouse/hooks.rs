//! Compiles a user's hook.
//!
//! Invariant: no statement of the hook is executed.

use lazy_regex::{regex_captures, regex_is_match};
use nightload_core::Result;
use nightload_core::sql::HookStatement;

use crate::postgres::client::Postgres;
use crate::postgres::dialect::quote_text;

pub fn compile_hook(postgres: &mut Postgres, statements: &[HookStatement]) -> Result<()> {
    // CREATE FUNCTION validates its body; with a polymorphic parameter, only the syntax.
    let define_function = |parameter: &str, language: &str, body: &str| {
        format!(
            "SET LOCAL check_function_bodies = on; CREATE OR REPLACE FUNCTION pg_temp.nightload_step({parameter}) \
             RETURNS void LANGUAGE {language} AS {}",
            quote_text(body)
        )
    };
    for statement in statements {
        let sql = statement.sql.trim();
        postgres.execute(&define_function("anyelement", "sql", sql))?;
        if let Some((_, body)) = regex_captures!(r"(?is)^DO\s*\$\w*\$(.*)\$\w*\$$", sql) {
            postgres.execute(&define_function("", "plpgsql", body))?;
        }
        if !statement.resolves_names {
            continue;
        }
        let named_table = regex_captures!(
            r#"(?i)^(?:TRUNCATE(?:\s+TABLE)?(?:\s+ONLY)?|REFRESH\s+MATERIALIZED\s+VIEW(?:\s+CONCURRENTLY)?)\s+((?:"[^"]*"|[^\s,"*])+)"#,
            sql
        );
        let probe = match named_table {
            Some((_, table)) => format!("SELECT {}::regclass", quote_text(table)),
            // EXPLAIN checks privileges too.
            None if statement.is_query => format!("EXPLAIN {sql}"),
            // NULL may stand for a procedure's output parameter, which an SQL function cannot pass.
            None if regex_is_match!(r"(?is)\bCALL\b.*\bNULL\b", sql) => continue,
            None => define_function("", "sql", sql),
        };
        postgres.execute(&probe)?;
    }
    Ok(())
}

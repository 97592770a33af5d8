//! Finds the settings, privileges, policies and publications that would make a load's statements fail.
//!
//! Invariant: nothing is written, and no sequence is advanced.

use nightload_core::Result;
use nightload_core::connector::WrittenTable;
use nightload_core::model::{Diagnostic, Severity, TableName};
use nightload_core::sql::Dialect;

use crate::postgres::client::{Postgres, PostgresDialect, build_oid_relation, quote_text};

/// A condition on `c`, a row of `pg_class`: a publication of its updates and deletes can identify their rows.
const HAS_REPLICA_IDENTITY: &str = "(c.relreplident = 'f' OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid
    AND CASE c.relreplident WHEN 'd' THEN indisprimary AND indimmediate WHEN 'i' THEN indisreplident END))";

pub fn check_writes(postgres: &mut Postgres, tables: &[WrittenTable]) -> Result<Vec<Diagnostic>> {
    let mut diagnostics = check_database(postgres, tables)?;
    diagnostics.extend(check_tables(postgres, tables)?);
    for table in tables {
        if let Some(column) = &table.surrogate_key {
            diagnostics.extend(check_sequence(postgres, &table.name, column)?);
        }
    }
    Ok(diagnostics)
}

fn check_database(postgres: &mut Postgres, tables: &[WrittenTable]) -> Result<Vec<Diagnostic>> {
    let mut diagnostics = Vec::new();
    let row = postgres.query_row(&format!(
        "SELECT current_setting('transaction_read_only')::bool, (SELECT count(*) FROM {}),
                (SELECT min(pubname::text) FROM pg_publication WHERE puballtables AND (pubupdate OR pubdelete))",
        build_oid_relation(tables.iter().map(|table| &table.name))
    ))?;
    if row.is_true(0) {
        diagnostics.push(Diagnostic::new(
            Severity::Risk,
            "the warehouse is read-only for this login",
            "connect to the primary, and turn default_transaction_read_only off for the database and the login",
        ));
    }
    if let Some(publication) = row.get_optional(2)
        && row.parse::<usize>(1)? < tables.len()
    {
        diagnostics.push(Diagnostic::new(
            Severity::Risk,
            format!("the publication {publication} is FOR ALL TABLES, so updates of new tables with no key would fail"),
            "publish a list of tables instead",
        ));
    }
    Ok(diagnostics)
}

fn check_tables(postgres: &mut Postgres, tables: &[WrittenTable]) -> Result<Vec<Diagnostic>> {
    let rows = postgres.query(&format!(
        "SELECT ordinal - 1, c.oid::regclass, format('%I', current_user),
                concat_ws(', ', VARIADIC ARRAY(SELECT name FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE']) AS name
                                               WHERE NOT has_any_column_privilege(c.oid, name))),
                has_table_privilege(c.oid, 'DELETE'), row_security_active(c.oid), published.pubname
         FROM {} JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
         LEFT JOIN (SELECT schemaname, tablename, min(pubname::text) AS pubname
                    FROM pg_publication_tables JOIN pg_publication USING (pubname)
                    WHERE pubupdate OR pubdelete GROUP BY 1, 2) AS published
           ON schemaname = n.nspname AND tablename = c.relname AND c.relkind = 'r' AND NOT {HAS_REPLICA_IDENTITY}
         ORDER BY ordinal",
        build_oid_relation(tables.iter().map(|table| &table.name))
    ))?;
    let mut diagnostics = Vec::new();
    for row in rows {
        let table = &tables[row.parse::<usize>(0)?];
        let quoted_name = row.get_text(1);
        let login = row.get_text(2);
        let mut report = |problem: String, remedy: String| {
            diagnostics.push(Diagnostic::new(Severity::Risk, format!("{}: {problem}", table.name), remedy));
        };
        let mut missing: Vec<_> = row.get_text(3).split_terminator(", ").collect();
        missing.extend((table.needs_delete && !row.is_true(4)).then_some("DELETE"));
        if !missing.is_empty() {
            let privileges = missing.join(", ");
            report(
                format!("the warehouse login lacks {privileges}"),
                format!("GRANT {privileges} ON {quoted_name} TO {login};"),
            );
        }
        if row.is_true(5) {
            report(
                "row-level security applies to the warehouse login".to_owned(),
                format!("ALTER ROLE {login} BYPASSRLS; or load as the table's owner, without FORCE ROW LEVEL SECURITY"),
            );
        }
        if let Some(publication) = row.get_optional(6) {
            report(
                format!("it is in the publication {publication} but has no replica identity, so updates would fail"),
                format!("ALTER TABLE {quoted_name} REPLICA IDENTITY FULL;"),
            );
        }
    }
    Ok(diagnostics)
}

/// Reports an ascending sequence whose next value is not above every value of `column`.
fn check_sequence(postgres: &mut Postgres, table: &TableName, column: &str) -> Result<Option<Diagnostic>> {
    let rows = postgres.query(&format!(
        "SELECT seqrelid::regclass, seqincrement
         FROM {} JOIN pg_attribute ON attrelid = oid AND attname = {}
         JOIN pg_sequence ON seqrelid = pg_get_serial_sequence(attrelid::regclass::text, attname)::regclass
         WHERE seqincrement > 0 AND has_table_privilege(seqrelid, 'SELECT')
           AND has_column_privilege(attrelid, attnum, 'SELECT') AND NOT row_security_active(attrelid)",
        build_oid_relation([table]),
        quote_text(column)
    ))?;
    let Some(row) = rows.first() else { return Ok(None) };
    let sequence = row.get_text(0);
    let increment: i64 = row.parse(1)?;
    let rows = postgres.query(&format!(
        "SELECT highest FROM {sequence}, (SELECT max({}) AS highest FROM {}) AS keys
         WHERE last_value::numeric + is_called::int * {increment} <= highest",
        PostgresDialect.quote_identifier(column),
        PostgresDialect.render_table_name(table)
    ))?;
    Ok(rows.first().map(|row| {
        let highest = row.get_text(0);
        Diagnostic::new(
            Severity::Risk,
            format!("{table}: the sequence of `{column}` is behind the highest key, {highest}"),
            format!("SELECT setval({}, {highest});", quote_text(sequence)),
        )
    }))
}

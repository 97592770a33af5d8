//! Checks the prerequisites of a PostgreSQL source: server settings, replica identities and privileges.
//!
//! Invariant: the checks only read.

use nightload_core::Result;
use nightload_core::connector::{CapturedTable, Record};
use nightload_core::model::Severity::{Blocker, Risk, Warning};
use nightload_core::model::{Diagnostic, Table};
use nightload_core::sql::{Dialect, join_list};

use super::generated::find_toast_dependency;
use crate::postgres::client::{Postgres, PostgresDialect, build_leaf_relation, build_oid_relation, quote_text};

pub fn check_server(postgres: &mut Postgres, name: &str) -> Result<Vec<Diagnostic>> {
    let row = postgres.query_row(&format!(
        "SELECT current_setting('wal_level'), rolsuper OR rolreplication OR EXISTS (
                    SELECT FROM pg_roles r WHERE r.rolname = 'rds_replication' AND pg_has_role(r.oid, 'USAGE')),
                format('%I', rolname), current_setting('max_slot_wal_keep_size'),
                current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> {} AND NOT temporary),
                nullif(current_setting('idle_replication_slot_timeout', true), '0'), pg_is_in_recovery(),
                current_setting('hot_standby_feedback')::bool, current_setting('primary_slot_name') <> ''
         FROM pg_roles WHERE rolname = current_user",
        quote_text(name)
    ))?;
    let choose_diagnostic =
        |is_met: bool, met: &str, unmet: Diagnostic| if is_met { Diagnostic::ok(met) } else { unmet };
    let mut diagnostics = vec![
        choose_diagnostic(
            row.get_text(0) == "logical",
            "wal_level is logical",
            Diagnostic::new(
                Blocker,
                format!("the source's wal_level is {}, so its log does not say which rows changed", row.get_text(0)),
                "ALTER SYSTEM SET wal_level = logical; then restart the server",
            ),
        ),
        choose_diagnostic(
            row.is_true(1),
            "the source login may read the log",
            Diagnostic::new(
                Blocker,
                "the source login may not read the log",
                format!("ALTER ROLE {} REPLICATION;", row.get_text(2)),
            ),
        ),
        choose_diagnostic(
            row.parse::<i64>(4)? >= 2,
            "there are replication slots to spare",
            Diagnostic::new(
                Blocker,
                "the source has too few free replication slots: a package holds one and borrows another while it reads",
                "raise max_replication_slots and restart the server, or drop slots that are not used",
            ),
        ),
        choose_diagnostic(
            row.get_text(3) != "-1",
            &format!("a stopped package keeps at most {} of log", row.get_text(3)),
            Diagnostic::new(
                Risk,
                "max_slot_wal_keep_size is unlimited, so a stopped package could fill the source's disk",
                "ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf(); with a size that the disk can spare",
            ),
        ),
    ];
    if row.is_true(6) {
        diagnostics.extend(check_standby(postgres, &row));
    }
    if let Some(timeout) = row.get_optional(5) {
        let text = format!("the source gives up a slot that has not been read for {timeout}");
        let remedy = "keep idle_replication_slot_timeout above the longest pause between runs";
        diagnostics.push(Diagnostic::new(Warning, text, remedy));
    }
    Ok(diagnostics)
}

/// `settings` is the row that `check_server` has read.
fn check_standby(postgres: &Postgres, settings: &Record) -> Vec<Diagnostic> {
    let has_feedback = settings.is_true(7);
    let has_primary_slot = settings.is_true(8);
    let mut diagnostics = Vec::new();
    if postgres.client.get_server_version() < 160_000 {
        diagnostics.push(Diagnostic::new(
            Blocker,
            "the source is a standby, whose log cannot be read before PostgreSQL 16",
            "name the primary in the url",
        ));
    }
    if !has_feedback {
        diagnostics.push(Diagnostic::new(
            Risk,
            "the source is a standby with hot_standby_feedback off, so VACUUM on the primary can invalidate the slot",
            "on the standby: ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf();",
        ));
    }
    if !has_primary_slot {
        diagnostics.push(Diagnostic::new(
            Warning,
            "the source is a standby without primary_slot_name, so VACUUM can invalidate the slot while it is disconnected",
            "create a physical replication slot on the primary, and set primary_slot_name to it on the standby",
        ));
    }
    diagnostics
}

pub fn check_replica_identities(postgres: &mut Postgres, captured_tables: &[CapturedTable]) -> Result<Vec<Diagnostic>> {
    let rows = postgres.query(&format!(
        "SELECT ordinal - 1, leaf.oid::regclass, leaf.relkind = 'r' AND leaf.relpersistence = 'p', leaf.relreplident = 'f',
                (SELECT coalesce(json_agg(a.attname), '[]') FROM pg_index i JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = ANY (i.indkey[:i.indnkeyatts - 1])
                 WHERE i.indrelid = leaf.oid AND i.indimmediate AND i.indisvalid
                 AND CASE leaf.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END),
                EXISTS (SELECT FROM pg_inherits WHERE inhparent = leaf.oid),
                pg_relation_size(nullif(leaf.reltoastrelid, 0)) > 0
         FROM {}",
        build_leaf_relation(captured_tables.iter().map(|captured_table| &captured_table.table))
    ))?;
    let mut diagnostics = check_partitioned_tables(postgres, captured_tables)?;
    for row in rows {
        let captured_table = &captured_tables[row.parse::<usize>(0)?];
        let leaf = row.get_text(1);
        let is_logged = row.is_true(2);
        let has_full_identity = row.is_true(3);
        let has_children = row.is_true(5);
        let has_toast_values = row.is_true(6);
        let identity: Vec<String> = serde_json::from_str(row.get_text(4))?;
        let mut key = captured_table.list_identity().into_iter().map(|index| &captured_table.columns[index]);
        let polling_remedy = "set capture = \"full\" or \"timestamp\" for it".to_owned();
        let identity_remedy = format!("ALTER TABLE {leaf} REPLICA IDENTITY FULL;");
        let toast_dependency = find_toast_dependency(captured_table).filter(|_| has_toast_values);
        let (problem, remedy) = if !is_logged {
            ("is not an ordinary logged table, so it is not in the log", polling_remedy)
        } else if has_children {
            ("has tables that inherit from it, whose rows its log lacks", polling_remedy)
        } else if key.clone().any(|column| column.computed) {
            ("has a generated column in its key, which the log lacks", polling_remedy)
        } else if has_full_identity {
            continue;
        } else if identity.is_empty() {
            (
                "has no usable replica identity, so publishing it would make the application's UPDATE and DELETE fail",
                identity_remedy,
            )
        } else if !key.all(|column| identity.contains(&column.name)) {
            (
                "has a replica identity that lacks part of the key, so the log would not say which row changed",
                identity_remedy,
            )
        } else if let Some(problem) = &toast_dependency {
            (problem.as_str(), format!("{identity_remedy} or `exclude` the generated column"))
        } else {
            continue;
        };
        let table = &captured_table.table.name;
        let leaf_suffix = if table.to_string().ends_with(leaf) { String::new() } else { format!(" ({leaf})") };
        diagnostics.push(Diagnostic::new(Blocker, format!("{table}{leaf_suffix} {problem}"), remedy).for_table(table));
    }
    if diagnostics.is_empty() {
        diagnostics.push(Diagnostic::ok("the log carries the key of every captured table"));
    }
    Ok(diagnostics)
}

/// A new partition inherits the publication and a primary key, but no other replica identity.
fn check_partitioned_tables(postgres: &mut Postgres, captured_tables: &[CapturedTable]) -> Result<Vec<Diagnostic>> {
    let rows = postgres.query(&format!(
        "SELECT oid::regclass, ordinal - 1 FROM {} JOIN pg_class USING (oid) WHERE relkind = 'p'
         AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = oid AND indisprimary AND indimmediate)",
        build_oid_relation(captured_tables.iter().map(|captured_table| &captured_table.table.name))
    ))?;
    let mut diagnostics = Vec::new();
    for row in rows {
        let table = &captured_tables[row.parse::<usize>(1)?].table.name;
        let text = format!(
            "{} is partitioned and has no immediate primary key, so publishing it would make the application's UPDATE and DELETE fail in each new partition",
            row.get_text(0)
        );
        let remedy = "give it one, or set capture = \"full\" or \"timestamp\" for it";
        diagnostics.push(Diagnostic::new(Blocker, text, remedy).for_table(table));
    }
    Ok(diagnostics)
}

pub fn check_privileges(postgres: &mut Postgres, tables: &[&Table]) -> Result<Vec<Diagnostic>> {
    let rows = postgres.query(&format!(
        "SELECT ordinal - 1, format('%I', current_user), has_any_column_privilege(oid, 'SELECT'), row_security_active(oid) FROM {}",
        build_oid_relation(tables.iter().map(|table| &table.name))
    ))?;
    let mut unreadable = Vec::new();
    let mut filtered = Vec::new();
    for row in &rows {
        let name = &tables[row.parse::<usize>(0)?].name;
        if !row.is_true(2) {
            unreadable.push(name);
        }
        if row.is_true(3) {
            filtered.push(name);
        }
    }
    let mut diagnostics = Vec::new();
    let user = rows.first().map_or("", |row| row.get_text(1));
    if !unreadable.is_empty() {
        let grant = format!(
            "GRANT SELECT ON {} TO {user};",
            join_list(&unreadable, |name| PostgresDialect.render_table_name(name))
        );
        let text = format!("the source login may not read {}", join_list(unreadable, |name| name.to_string()));
        diagnostics.push(Diagnostic::new(Blocker, text, grant));
    }
    if !filtered.is_empty() {
        let names = join_list(filtered, |name| name.to_string());
        let text = format!("row-level security would hide rows of {names} from the source login");
        diagnostics.push(Diagnostic::new(Blocker, text, format!("ALTER ROLE {user} BYPASSRLS;")));
    }
    if diagnostics.is_empty() {
        diagnostics.push(Diagnostic::ok("the source login may read every row"));
    }
    Ok(diagnostics)
}

//! Checks the prerequisites of a SQL Server source: edition, capture job, keys, code pages and permissions.
//!
//! Invariant: the checks only read.

use std::collections::BTreeSet;

use nightload_core::Result;
use nightload_core::connector::{CapturedTable, SourceSettings};
use nightload_core::model::{CaptureMethod, Column, Diagnostic, Severity, Table};
use nightload_core::sql::{Dialect, join_list};

use super::job::{CaptureJobStatus, JobSettings};
use super::metadata::{CaptureMetadata, uses_method};
use super::replicas::Secondaries;
use super::setup::{build_allow_snapshot, lacks_snapshot};
use super::table_check::{check_features, check_instances};
use crate::sqlserver::client::types::NativeType;
use crate::sqlserver::client::{SqlServer, SqlServerDialect, VERSION_2016, VERSION_2022, quote_text};

/// 2016 SP1, from which Standard has CDC.
const STANDARD_WITH_CDC: [u32; 3] = [13, 0, 4001];

/// Whether the login can read all of each table, as it is.
pub fn check_permissions(
    server: &mut SqlServer,
    tables: &[&Table],
    captured_tables: &[CapturedTable],
) -> Result<Vec<Diagnostic>> {
    let mut needed: Vec<_> = tables.iter().map(|table| ("SELECT", *table)).collect();
    for captured_table in captured_tables {
        let is_derived = |column: &Column| column.computed && NativeType::from_column(column) != NativeType::RowVersion;
        match captured_table.capture {
            CaptureMethod::Cdc => needed.extend(
                captured_table.columns.iter().any(is_derived).then_some(("VIEW DEFINITION", &captured_table.table)),
            ),
            _ => needed.push(("VIEW CHANGE TRACKING", &captured_table.table)),
        }
    }
    if needed.is_empty() {
        return Ok(Vec::new());
    }
    let user = SqlServerDialect.quote_identifier(&server.user);
    let rows = join_list(&needed, |(permission, table)| {
        format!("(N'{permission}', {})", quote_text(&SqlServerDialect.render_table_name(&table.name)))
    });
    let requested = format!("(VALUES {rows}) AS w (needed, name)");
    let mut sql = format!("SELECT needed, name FROM {requested} WHERE HAS_PERMS_BY_NAME(name, 'OBJECT', needed) = 0");
    if server.has_features_of(VERSION_2016) {
        let mut can_unmask = "HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), 'DATABASE', 'UNMASK')".to_owned();
        if server.has_features_of(VERSION_2022) {
            can_unmask = format!(
                "COALESCE(HAS_PERMS_BY_NAME(w.name, 'OBJECT', 'UNMASK', m.name, 'COLUMN'),
                          HAS_PERMS_BY_NAME(w.name, 'OBJECT', 'UNMASK'), {can_unmask})"
            );
        }
        sql += &format!(
            " UNION SELECT N'UNMASK', w.name FROM {requested} JOIN sys.masked_columns m ON m.object_id = OBJECT_ID(w.name)
              WHERE m.is_masked = 1 AND {can_unmask} = 0
              UNION SELECT N'', w.name FROM {requested} JOIN sys.security_predicates p ON p.target_object_id = OBJECT_ID(w.name)
              JOIN sys.security_policies s ON s.object_id = p.object_id
              WHERE s.is_enabled = 1 AND p.predicate_type = 0 AND COALESCE(IS_MEMBER('nightload_unfiltered'), 0) = 0"
        );
    }
    let missing = server.client.query(&sql)?;
    let diagnostics = missing.iter().map(|row| {
        let (text, remedy) = match (row.get_text(0), row.get_text(1)) {
            ("UNMASK", table) => {
                let scope = if server.has_features_of(VERSION_2022) { format!(" ON {table}") } else { String::new() };
                (
                    format!("the source login would copy masked values of {table}"),
                    format!("GRANT UNMASK{scope} TO {user};"),
                )
            }
            ("", table) => (
                format!("row-level security may hide rows of {table} from the source login"),
                format!(
                    "let the policy pass every row for {user}, and confirm it with CREATE ROLE nightload_unfiltered; \
                     ALTER ROLE nightload_unfiltered ADD MEMBER {user};"
                ),
            ),
            (permission, table) => (
                format!("the source login lacks {permission} on {table}"),
                format!("GRANT {permission} ON {table} TO {user};"),
            ),
        };
        Diagnostic::new(Severity::Blocker, text, remedy)
    });
    Ok(if missing.is_empty() {
        vec![Diagnostic::ok("the source login may read every table")]
    } else {
        diagnostics.collect()
    })
}

pub fn check_capture(
    server: &mut SqlServer,
    settings: &SourceSettings,
    captured_tables: &[CapturedTable],
) -> Result<Vec<Diagnostic>> {
    let mut diagnostics: Vec<_> = captured_tables.iter().filter_map(check_capture_method).collect();
    if lacks_snapshot(server, captured_tables) {
        diagnostics.push(Diagnostic::new(
            Severity::Warning,
            "the source does not allow snapshot isolation, so reading a table takes row locks that its writers may wait for",
            format!("{};", build_allow_snapshot(server)),
        ));
    }
    let can_see_policies = "SELECT HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), 'DATABASE', 'VIEW DEFINITION')";
    if server.has_features_of(VERSION_2016) && !server.client.query_row(can_see_policies)?.is_true(0) {
        diagnostics.push(Diagnostic::new(
            Severity::Warning,
            "the source login cannot see whether row-level security hides rows from it",
            format!("GRANT VIEW DEFINITION TO {};", SqlServerDialect.quote_identifier(&server.user)),
        ));
    }
    diagnostics.extend(check_code_pages(server, captured_tables)?);
    let metadata = match CaptureMetadata::read_for_tables(server, captured_tables) {
        Err(error) if error.is_permission_denied && uses_method(captured_tables, CaptureMethod::Cdc) => {
            let text = format!("the source login may not read the change tables: {}", error.cause);
            let remedy = format!("GRANT SELECT ON SCHEMA::cdc TO {};", SqlServerDialect.quote_identifier(&server.user));
            diagnostics.push(Diagnostic::new(Severity::Blocker, text, remedy));
            return Ok(diagnostics);
        }
        metadata => metadata?,
    };
    diagnostics.extend(check_features(server, &metadata, captured_tables)?);
    if uses_method(captured_tables, CaptureMethod::Cdc) {
        diagnostics.extend(check_cdc(server, settings, &metadata, captured_tables)?);
    }
    Ok(diagnostics)
}

fn check_capture_method(captured_table: &CapturedTable) -> Option<Diagnostic> {
    let table = &captured_table.table;
    let primary = table.primary_key().unwrap_or_default();
    let is_primary = primary.len() == captured_table.key.len()
        && captured_table.key.iter().all(|index| primary.contains(&captured_table.columns[*index].name));
    let (text, remedy) = match captured_table.capture {
        _ if table.is_view => ("is a view, which has no log", "use capture = \"full\" or \"timestamp\""),
        CaptureMethod::Tracking if !is_primary => {
            ("can be tracked only by its primary key", "remove `key`, add a primary key, or use capture = \"cdc\"")
        }
        CaptureMethod::Cdc
            if captured_table
                .list_identity()
                .iter()
                .any(|index| NativeType::from_column(&captured_table.columns[*index]).is_legacy()) =>
        {
            ("has a key column that the log leaves out of deletes", "choose a `key` without text, ntext or image")
        }
        _ => return None,
    };
    Some(Diagnostic::new(Severity::Blocker, format!("{} {text}", table.name), remedy).for_table(&table.name))
}

fn check_cdc(
    server: &mut SqlServer,
    settings: &SourceSettings,
    metadata: &CaptureMetadata,
    captured_tables: &[CapturedTable],
) -> Result<Vec<Diagnostic>> {
    let is_express = server.edition == 4;
    if !metadata.has_cdc && (is_express || server.edition == 2 && server.version < STANDARD_WITH_CDC) {
        let text = "this edition of SQL Server has no change data capture";
        return Ok(vec![Diagnostic::new(Severity::Blocker, text, "use capture = \"tracking\"")]);
    }
    let mut diagnostics = Vec::new();
    let mut has_instance = false;
    for captured_table in captured_tables.iter().filter(|captured_table| captured_table.capture == CaptureMethod::Cdc) {
        diagnostics.extend(check_instances(server, metadata, &settings.capture, captured_table)?);
        has_instance |= metadata.list_instances(captured_table).next().is_some();
    }
    if has_instance {
        diagnostics.extend(check_capture_job(server, settings)?);
    }
    Ok(diagnostics)
}

fn check_capture_job(server: &mut SqlServer, settings: &SourceSettings) -> Result<Vec<Diagnostic>> {
    let job_status = CaptureJobStatus::read(server)?;
    let mut diagnostics = vec![match job_status.explain_stop(JobSettings::read(server)?.compute_timeout(settings)) {
        Some(error) => Diagnostic::new(
            Severity::Risk,
            format!("{}, and the source's log cannot be truncated", error.cause),
            error.remedy.unwrap_or_default(),
        ),
        None => Diagnostic::ok("the capture job is running"),
    }];
    let user = SqlServerDialect.quote_identifier(&server.user);
    let state = if server.version[0] >= VERSION_2022 { "PERFORMANCE STATE" } else { "STATE" };
    let (hidden, remedy) = if !job_status.can_see_scans {
        (
            "the capture job's scans",
            format!("connect to the primary replica, and GRANT VIEW DATABASE {state} TO {user};"),
        )
    } else if matches!(job_status.secondaries, Secondaries::Hidden) {
        ("the secondary replicas", format!("in master, GRANT VIEW SERVER {state} to the source login"))
    } else {
        return Ok(diagnostics);
    };
    let text =
        format!("{hidden} cannot be seen, so a run on a quiet source waits up to five minutes for the capture job");
    diagnostics.push(Diagnostic::new(Severity::Warning, text, remedy));
    Ok(diagnostics)
}

/// Capture passes `char` and `varchar` through the database's code page, which turns other letters into `?`.
fn check_code_pages(server: &mut SqlServer, captured_tables: &[CapturedTable]) -> Result<Vec<Diagnostic>> {
    let columns = captured_tables
        .iter()
        .filter(|captured_table| captured_table.capture == CaptureMethod::Cdc)
        .flat_map(|captured_table| {
            let is_narrow =
                |column: &&Column| matches!(NativeType::from_column(column), NativeType::Text { wide: false, .. });
            captured_table
                .columns
                .iter()
                .filter(is_narrow)
                .filter_map(move |column| Some((captured_table, column, column.collation.as_deref()?)))
        });
    let collations: BTreeSet<_> = columns.clone().map(|(_, _, collation)| collation).collect();
    if collations.is_empty() {
        return Ok(Vec::new());
    }
    let other_code_pages = server.client.query(&format!(
        "SELECT name FROM (VALUES {}) AS v (name) WHERE CAST(COLLATIONPROPERTY(name, 'CodePage') AS int) <>
         CAST(COLLATIONPROPERTY(CAST(DATABASEPROPERTYEX(DB_NAME(), 'Collation') AS nvarchar(128)), 'CodePage') AS int)",
        join_list(collations, |collation| format!("({})", quote_text(collation)))
    ))?;
    let diagnostic = |(captured_table, column, _): (&CapturedTable, &Column, _)| {
        let table = &captured_table.table.name;
        let name = &column.name;
        Diagnostic::new(
            Severity::Blocker,
            format!("{table}: `{name}` is not in the database's code page, so CDC may record its text wrongly"),
            "use capture = \"tracking\", `exclude` the column, or make it nvarchar",
        )
        .for_table(table)
    };
    Ok(columns
        .filter(|(_, _, collation)| other_code_pages.iter().any(|row| row.get_text(0) == *collation))
        .map(diagnostic)
        .collect())
}

//! Executes the statements that a run reads the tables and their changes with, so that `check` meets their errors.
//!
//! Invariant: each statement only reads, and asks for no rows.

use nightload_core::connector::CapturedTable;
use nightload_core::model::{CaptureMethod, Diagnostic, Severity, Table, TableName};
use nightload_core::sql::{Dialect, join_list};
use nightload_core::{ErrorKind, Result};

use super::change_table::ChangeTable;
use super::columns::read_definitions;
use super::metadata::CaptureMetadata;
use super::position::Lsn;
use super::tracking;
use crate::sqlserver::client::{SqlServer, SqlServerDialect, render_encoded_value};

const DEFAULT_REMEDY: &str = "grant the permission that the message names, or `exclude` the column that it names";

struct Trial<'a> {
    table: &'a TableName,
    /// What the statement does with the table, as in "cannot read the changes of".
    action: String,
    sql: String,
    /// The statements that grant what it needs beyond the rights on the table.
    grants: String,
}

pub fn try_statements(
    server: &mut SqlServer,
    captured_tables: &[CapturedTable],
    tables: &[&Table],
) -> Result<Vec<Diagnostic>> {
    let metadata = CaptureMetadata::read_for_tables(server, captured_tables)?;
    let mut trials = Vec::new();
    for captured_table in captured_tables {
        trials.extend(list_capture_trials(server, &metadata, captured_table)?);
    }
    for table in tables.iter().filter(|table| captured_tables.iter().all(|captured| captured.table.name != table.name))
    {
        trials.push(build_read_trial(server, &table.name, "1 AS one"));
    }
    // One round trip is enough unless a statement fails.
    match server.client.execute(&trials.iter().map(|trial| trial.sql.as_str()).collect::<String>()) {
        Ok(()) => {
            return Ok(vec![Diagnostic::ok(
                "the source accepts the statements that read the tables and their changes",
            )]);
        }
        Err(error) if error.kind == ErrorKind::Transient => return Err(error),
        Err(_) => {}
    }
    let mut diagnostics = Vec::new();
    for table_trials in trials.chunk_by(|first, second| first.table == second.table) {
        diagnostics.extend(find_first_failure(server, table_trials)?);
    }
    Ok(diagnostics)
}

fn find_first_failure(server: &mut SqlServer, trials: &[Trial<'_>]) -> Result<Option<Diagnostic>> {
    for trial in trials {
        let Err(error) = server.client.execute(&trial.sql) else { continue };
        if error.kind == ErrorKind::Transient {
            return Err(error);
        }
        let remedy = match &error.remedy {
            _ if error.is_permission_denied && !trial.grants.is_empty() => &trial.grants,
            Some(remedy) if !error.is_permission_denied => remedy,
            _ => DEFAULT_REMEDY,
        };
        let text = format!("the source login cannot {} {}: {}", trial.action, trial.table, error.cause);
        return Ok(Some(Diagnostic::new(Severity::Blocker, text, remedy)));
    }
    Ok(None)
}

fn build_read_trial<'a>(server: &SqlServer, table: &'a TableName, select_list: &str) -> Trial<'a> {
    let query = format!("SELECT TOP (0) {select_list} FROM {}", SqlServerDialect.render_table_name(table));
    Trial { table, action: "read".to_owned(), sql: server.build_versioned_read(&query), grants: String::new() }
}

fn list_capture_trials<'a>(
    server: &mut SqlServer,
    metadata: &CaptureMetadata,
    captured_table: &'a CapturedTable,
) -> Result<Vec<Trial<'a>>> {
    let table = &captured_table.table.name;
    let select_list = join_list(&captured_table.columns, |column| {
        render_encoded_value(&SqlServerDialect.quote_identifier(&column.name), column)
    });
    let mut trials = vec![build_read_trial(server, table, &select_list)];
    let change_query = if captured_table.capture == CaptureMethod::Cdc {
        // The query of the change table evaluates these too, but that table may not exist yet.
        for (name, definition) in read_definitions(server, captured_table)? {
            let user = SqlServerDialect.quote_identifier(&server.user);
            let functions = list_functions(&captured_table.table, &definition);
            let grants: Vec<_> = functions.map(|function| format!("GRANT EXECUTE ON {function} TO {user};")).collect();
            let trial = build_read_trial(server, table, &format!("{definition} AS computed"));
            trials.push(Trial {
                action: format!("compute `{name}` from the changes of"),
                grants: grants.join(" "),
                ..trial
            });
        }
        let instance = metadata.find_best_instance(captured_table);
        let change_table =
            instance.map(|instance| ChangeTable::new(metadata, instance, captured_table, 0)).transpose()?;
        change_table.map(|change_table| change_table.build_query(0, Lsn::default(), Lsn::default()))
    } else {
        let version = metadata.version.filter(|_| metadata.find_tracked_table(captured_table).is_some());
        version.map(|version| tracking::build_query(captured_table, version))
    };
    let action = "read the changes of".to_owned();
    trials.extend(change_query.map(|sql| Trial { table, action, sql, grants: String::new() }));
    Ok(trials)
}

/// The user functions that a computed column's `definition` calls. `[column].[method](…)` looks the same.
fn list_functions<'a>(table: &'a Table, definition: &'a str) -> impl Iterator<Item = String> + 'a {
    let calls = lazy_regex::regex!(r"(\[(?:[^\]]|\]\])+\])\.(\[(?:[^\]]|\]\])+\])\(").captures_iter(definition);
    let is_column =
        |name: &str| table.columns.iter().any(|column| SqlServerDialect.quote_identifier(&column.name) == name);
    calls.filter(move |call| !is_column(&call[1])).map(|call| format!("{}.{}", &call[1], &call[2]))
}

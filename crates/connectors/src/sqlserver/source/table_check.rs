//! Checks whether each table can be captured, and what capturing it forbids the application.
//!
//! Invariant: the checks only read, and a table that is captured already is not refused for its features.

use nightload_core::Result;
use nightload_core::connector::CapturedTable;
use nightload_core::model::CaptureMethod::Cdc;
use nightload_core::model::{Column, Diagnostic, Severity, TableName};
use nightload_core::sql::join_list;

use super::columns::plan_instance_columns;
use super::hosting::{Hosting, read_large_value_limit};
use super::metadata::CaptureMetadata;
use super::procedures::build_disable_instance;
use crate::sqlserver::client::types::NativeType;
use crate::sqlserver::client::{SqlServer, VERSION_2016, render_object_id};

const POLLING_REMEDY: &str = "use capture = \"timestamp\" or \"full\"";

/// Finds the features with which SQL Server refuses to turn capture on.
pub fn check_features(
    server: &mut SqlServer,
    metadata: &CaptureMetadata,
    captured_tables: &[CapturedTable],
) -> Result<Vec<Diagnostic>> {
    let is_off = |captured: &&CapturedTable| match captured.capture {
        Cdc => metadata.list_instances(captured).next().is_none(),
        _ => metadata.find_tracked_table(captured).is_none(),
    };
    let tables: Vec<_> = captured_tables.iter().filter(is_off).collect();
    if tables.is_empty() {
        return Ok(Vec::new());
    }
    let ids = join_list(tables.iter().enumerate(), |(index, captured)| {
        format!("({index}, {})", render_object_id(&captured.table.name))
    });
    let (index_types, is_history) = match server.has_features_of(VERSION_2016) {
        true => ("5", "CASE t.temporal_type WHEN 1 THEN 1 END"),
        false => ("5, 6", "0"),
    };
    let rows = server.client.query(&format!(
        "SELECT w.table_index, {is_history},
                (SELECT MIN(i.name) FROM sys.indexes i WHERE i.object_id = w.id AND i.type IN ({index_types})),
                (SELECT MIN(c.name) FROM sys.columns c WHERE c.object_id = w.id AND c.is_column_set = 1),
                (SELECT d.containment FROM sys.databases d WHERE d.name = DB_NAME())
         FROM (VALUES {ids}) AS w (table_index, id) JOIN sys.tables t ON t.object_id = w.id ORDER BY w.table_index"
    ))?;
    let mut diagnostics = Vec::new();
    for row in rows {
        let captured = tables[row.parse::<usize>(0)?];
        let is_on_for_database = if captured.capture == Cdc { metadata.has_cdc } else { metadata.version.is_some() };
        let (feature, remedy) = match (row.get_optional(2), row.get_optional(3)) {
            _ if row.is_true(1) => ("is the history table of a system-versioned table".to_owned(), POLLING_REMEDY),
            _ if row.is_true(4) && !is_on_for_database => ("is in a contained database".to_owned(), POLLING_REMEDY),
            (Some(index), _) => (format!("has the columnstore index `{index}`"), POLLING_REMEDY),
            (_, Some(column)) if captured.capture == Cdc => {
                (format!("has the column set `{column}`"), "use capture = \"tracking\", \"timestamp\" or \"full\"")
            }
            _ => continue,
        };
        let table = &captured.table.name;
        let text = format!("{table} {feature}, so SQL Server refuses capture = \"{}\" for it", captured.capture);
        diagnostics.push(Diagnostic::new(Severity::Blocker, text, remedy).for_table(table));
    }
    Ok(diagnostics)
}

/// Checks the instances that `captured` has, and the one that `package` would add.
pub fn check_instances(
    server: &mut SqlServer,
    metadata: &CaptureMetadata,
    package: &str,
    captured: &CapturedTable,
) -> Result<Vec<Diagnostic>> {
    let table = &captured.table.name;
    let mut diagnostics = Vec::new();
    for instance in metadata.list_incomplete_instances(captured) {
        let text = format!("the capture instance {} gets no changes: {table} is not marked as tracked", instance.name);
        diagnostics.push(match instance.is_owned() {
            true => Diagnostic::new(Severity::Risk, text, "run `nightload setup`, which replaces it"),
            false => Diagnostic::new(Severity::Blocker, text, build_disable_instance(table, &instance.name) + ";"),
        });
    }
    if metadata.is_switchable(captured) {
        diagnostics.push(Diagnostic::new(
            Severity::Warning,
            format!(
                "{table} allows partitions to be switched, so its rows are counted after each switch, split or \
                 rebuild, and it is read in full unless the log explains the count"
            ),
            "if none is ever switched, capture it with @allow_partition_switch = 0",
        ));
    }

    let is_captured =
        |column: &&Column| metadata.list_instances(captured).any(|instance| instance.get_ordinal(column).is_some());
    let old_columns: Vec<_> = captured.table.columns.iter().filter(is_captured).collect();
    let mut new_columns = match metadata.find_best_instance(captured) {
        Some(_) => Vec::new(),
        None => plan_instance_columns(server, metadata, package, captured)?,
    };
    new_columns.retain(|column| !is_captured(column));
    diagnostics.extend(check_size_limit(server, table, &old_columns, &new_columns)?);
    diagnostics.extend(check_text_pointers(table, &old_columns, &new_columns));
    Ok(diagnostics)
}

/// Only the application's owner knows whether it writes through text pointers, so a run captures no such column.
fn check_text_pointers(table: &TableName, old_columns: &[&Column], new_columns: &[&Column]) -> Option<Diagnostic> {
    if let Some(text) = describe_text_pointer_restriction(table, new_columns) {
        let remedy = "`exclude` the column, or use capture = \"tracking\"; if the application uses neither statement, \
                      turn capture on yourself with sys.sp_cdc_enable_table or the script from `nightload setup --print`";
        return Some(Diagnostic::new(Severity::Blocker, text, remedy).for_table(table));
    }
    let text = describe_text_pointer_restriction(table, old_columns)?;
    Some(Diagnostic::new(Severity::Warning, text, "if the application uses them, use capture = \"tracking\""))
}

/// Whether `max text repl size` can make a write to `column` fail once it is captured.
pub fn is_size_limited(column: &Column) -> bool {
    NativeType::from_column(column).is_large() && !column.computed && column.native != "hierarchyid"
}

/// `old_columns` are captured already, and `new_columns` are about to be.
fn check_size_limit(
    server: &mut SqlServer,
    table: &TableName,
    old_columns: &[&Column],
    new_columns: &[&Column],
) -> Result<Option<Diagnostic>> {
    let [old_column, new_column] =
        [old_columns, new_columns].map(|columns| columns.iter().find(|column| is_size_limited(column)));
    if old_column.or(new_column).is_none() {
        return Ok(None);
    }
    let Some(limit) = read_large_value_limit(server)? else { return Ok(None) };
    let hosting = Hosting::detect(server)?;
    let removal = hosting.describe_size_limit_removal();
    let writes = |column: &Column| {
        format!("the application's writes of more than {limit} bytes to `{}` of {table}", column.name)
    };
    // On a server of one's own, `setup` lifts the limit.
    if let Some(column) = new_column.filter(|_| hosting != Hosting::SelfManaged) {
        let remedy = format!(
            "{}, `exclude` the column, or use capture = \"tracking\"",
            removal.unwrap_or("accept the limit by running sys.sp_cdc_enable_table yourself")
        );
        let text = format!("CDC would make {} fail", writes(column));
        return Ok(Some(Diagnostic::new(Severity::Blocker, text, remedy).for_table(table)));
    }
    Ok(old_column.map(|column| {
        let text = format!("{} fail", writes(column));
        match removal {
            Some(remedy) => Diagnostic::new(Severity::Risk, text, remedy),
            None => Diagnostic::new(Severity::Warning, text, "this limit is fixed; capture = \"tracking\" has none"),
        }
    }))
}

/// A warning, if one of the captured `columns` is `text`, `ntext` or `image`.
pub fn describe_text_pointer_restriction(table: &TableName, columns: &[&Column]) -> Option<String> {
    let legacy_columns = columns.iter().filter(|column| NativeType::from_column(column).is_legacy());
    let names = join_list(legacy_columns, |column| format!("`{}`", column.name));
    (!names.is_empty())
        .then(|| format!("under CDC, WRITETEXT and UPDATETEXT on {names} of {table} can fail with error 7137"))
}

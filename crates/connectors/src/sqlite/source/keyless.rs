//! The triggers for a table with no key, which log each write as the whole rows that it deleted and inserted.
//!
//! As for other tables, the rows that REPLACE may remove are recorded before the write: here by rowid, with their
//! values.
//!
//! Invariant: an update is logged as a delete and an insert.

use nightload_core::connector::CapturedTable;
use nightload_core::sql::{Dialect, join_list};

use super::change_table::{DELETE, INSERT, NOW, Names, slots};
use crate::sqlite::client::SqliteDialect;

/// Returns each trigger's name suffix and event, with its body, in the order of their names.
/// `conflicts` are the conditions under which a row conflicts with NEW.
pub fn build_bodies(
    names: &Names,
    captured_table: &CapturedTable,
    layout: i64,
    conflicts: &[String],
) -> [(&'static str, String); 5] {
    let Names { changes, suspects, .. } = names;
    let table = SqliteDialect.render_table_name(&captured_table.table.name);
    let column_count = captured_table.columns.len();
    let value_slots = slots(0..column_count);
    let rowid_slot = format!("v{column_count}");
    let list_values = |row: &str| {
        join_list(&captured_table.columns, |column| format!("{row}.{}", SqliteDialect.quote_identifier(&column.name)))
    };
    let log_rows = |op: i64, rows: &str| {
        format!("INSERT INTO {changes} (layout, op, at, {value_slots}) SELECT {layout}, {op}, {NOW}, {rows};\n")
    };
    let clear_conflicts = format!("DELETE FROM {suspects} WHERE layout = {layout}");
    let record_conflicts = |exception: &str| {
        let record_conflict = |conflict: &String| {
            format!(
                "INSERT INTO {suspects} (layout, {value_slots}, {rowid_slot}) SELECT {layout}, {}, r._rowid_ \
                 FROM {table} AS r WHERE {conflict}{exception} \
                 AND r._rowid_ NOT IN (SELECT {rowid_slot} FROM {suspects} WHERE layout = {layout});\n",
                list_values("r")
            )
        };
        format!("{clear_conflicts};\n{}", conflicts.iter().map(record_conflict).collect::<String>())
    };
    let replaced_rows = format!(
        "{value_slots} FROM {suspects} AS s WHERE s.layout = {layout} AND (s.{rowid_slot} = NEW._rowid_ \
         OR NOT EXISTS (SELECT 1 FROM {table} AS r WHERE r._rowid_ = s.{rowid_slot}))"
    );
    let log_old = log_rows(DELETE, &list_values("OLD"));
    let log_new =
        format!("{}{clear_conflicts};\n{}", log_rows(DELETE, &replaced_rows), log_rows(INSERT, &list_values("NEW")));
    [
        // With recursive triggers, REPLACE does fire this one.
        ("AFTER DELETE", format!("{log_old}{clear_conflicts} AND {rowid_slot} = OLD._rowid_;\n")),
        ("AFTER INSERT", log_new.clone()),
        ("AFTER UPDATE", log_old + &log_new),
        ("BEFORE INSERT", record_conflicts("")),
        ("BEFORE UPDATE", record_conflicts(" AND r._rowid_ <> OLD._rowid_")),
    ]
}

//! Reads Change Tracking, which keeps only the changed keys. Their rows are read from the tables as they are now.
//!
//! Invariant: a row is never older than the stored version. It may be newer, and is then sent again by the next read.

use nightload_core::connector::{CapturedTable, ChangeSink};
use nightload_core::model::{CaptureMethod, Cell, Change, Column, DateTimeValue, Row, RowWriter, Type};
use nightload_core::sql::{Dialect, join_and, join_list};
use nightload_core::{Error, Result};

use super::metadata::CaptureMetadata;
use crate::sqlserver::client::{
    READ_COMMITTED, SNAPSHOT, SqlServer, SqlServerDialect, render_encoded_value, render_object_id,
};

/// Sends the changes after `version` as one transaction. Returns false if the sink did not accept it.
pub fn read_changes(
    server: &mut SqlServer,
    metadata: &CaptureMetadata,
    captured_tables: &[CapturedTable],
    version: i64,
    sink: &mut dyn ChangeSink,
) -> Result<bool> {
    let tracked: Vec<_> = captured_tables
        .iter()
        .enumerate()
        .filter(|(_, captured_table)| captured_table.capture == CaptureMethod::Tracking)
        .collect();
    let mut sql = if server.allows_snapshot { format!("{SNAPSHOT}; BEGIN TRANSACTION;\n") } else { String::new() };
    sql.extend(tracked.iter().map(|(_, captured_table)| build_query(captured_table, version)));
    // A version that has expired gives too few rows, and no error.
    let oldest = join_list(&tracked, |(_, captured_table)| {
        format!("(CHANGE_TRACKING_MIN_VALID_VERSION({}))", render_object_id(&captured_table.table.name))
    });
    sql += &format!("SELECT COUNT(*) FROM (VALUES {oldest}) AS v (oldest) WHERE oldest IS NULL OR oldest > {version}");
    let result = send_rows(server, sql, &tracked, metadata.now, sink);
    let ended = server.client.execute(&format!("IF @@TRANCOUNT > 0 ROLLBACK TRANSACTION; {READ_COMMITTED}"));
    result.and_then(|was_accepted| ended.map(|()| was_accepted))
}

fn send_rows(
    server: &mut SqlServer,
    sql: String,
    captured_tables: &[(usize, &CapturedTable)],
    time: DateTimeValue,
    sink: &mut dyn ChangeSink,
) -> Result<bool> {
    let client = &mut server.client;
    let mut has_begun = false;
    let mut logged = Vec::new();
    let mut row = Vec::new();
    client.send_batch(sql)?;
    for (index, captured_table) in captured_tables {
        let columns = [&[Column::new("", Type::TEXT)], captured_table.columns.as_slice()].concat();
        let key: Vec<_> = captured_table.key.iter().map(|index| index + 1).collect();
        client.next_rows()?;
        while client
            .next_row(&columns, &key, &mut logged)
            .map_err(|error| error.add_context(&captured_table.table.name))?
        {
            if !std::mem::replace(&mut has_begun, true) {
                if !sink.accepts_transaction(time) {
                    return Ok(false);
                }
                sink.begin_transaction(time)?;
            }
            let mut cells = Row::new(&logged).cells();
            let mut out = RowWriter::reuse(&mut row, captured_table.columns.len());
            let operation = cells.next();
            cells.for_each(|cell| out.write_cell(cell));
            let change = match operation {
                Some(Cell::Value(b"D")) => Change::Delete(out.finish()),
                Some(Cell::Value(b"I")) => Change::Insert(out.finish()),
                _ => Change::Update { old: None, new: out.finish() },
            };
            sink.write_change(*index, change)?;
        }
    }
    let mut has_expired = true;
    while client.next_rows()? {
        has_expired = client.read_records()?.iter().any(|row| row.get_text(0) != "0");
    }
    if has_expired { Err(Error::transient("Change Tracking was cleaned up while it was being read")) } else { Ok(true) }
}

/// Whether the row exists is left to the join, since some builds confuse deletes and inserts.
pub fn build_query(captured_table: &CapturedTable, version: i64) -> String {
    let name = |index: usize| SqlServerDialect.quote_identifier(&captured_table.columns[index].name);
    let values = join_list(captured_table.columns.iter().enumerate(), |(index, column)| {
        match captured_table.key.contains(&index) {
            true => render_encoded_value(&format!("COALESCE(t.{0}, c.{0})", name(index)), column),
            false => render_encoded_value(&format!("t.{}", name(index)), column),
        }
    });
    format!(
        "SELECT CASE WHEN {gone} THEN 'D' WHEN c.SYS_CHANGE_OPERATION = 'I' THEN 'I' ELSE 'U' END, {values}\n\
         FROM CHANGETABLE(CHANGES {table}, {version}) AS c LEFT JOIN {table} AS t ON {same_row};\n",
        gone = join_and(captured_table.key.iter().take(1).map(|index| format!("t.{} IS NULL", name(*index)))),
        table = SqlServerDialect.render_table_name(&captured_table.table.name),
        same_row = join_and(captured_table.key.iter().map(|index| format!("t.{0} = c.{0}", name(*index)))),
    )
}

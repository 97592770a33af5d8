//! Detects changes that have no change row, from the catalog and the change tables.
//!
//! Invariant: tokens are stored in the warehouse, so their spelling never changes.

use nightload_core::Result;
use nightload_core::connector::{CapturedTable, FormerColumn, FormerRange, LoadedTable};
use nightload_core::model::name::unquote_identifier;
use nightload_core::model::{CaptureMethod, Column, Table};
use nightload_core::sql::join_list;

use super::metadata::CaptureMetadata;
use super::position::{Lsn, SqlServerPosition};
use crate::sqlserver::client::{SqlServer, quote_text, render_object_id, types};

/// For each table, tokens that change when the database is restored, or the table or view is recreated.
pub fn read_table_tokens(server: &mut SqlServer, tables: &[&Table]) -> Result<Vec<Vec<String>>> {
    let fork = CaptureMetadata::read(server, false)?.fork;
    let mut tokens = vec![Vec::from_iter(fork.map(|fork| format!("fork {fork}"))); tables.len()];
    let ids =
        join_list(tables.iter().enumerate(), |(index, table)| format!("({index}, {})", render_object_id(&table.name)));
    // A table's `modify_date` also moves with index maintenance.
    let rows = server.client.query(&format!(
        "SELECT w.table_index, o.object_id, CASE o.type WHEN 'V' THEN o.modify_date ELSE o.create_date END
         FROM (VALUES {ids}) AS w (table_index, id) JOIN sys.objects o ON o.object_id = w.id"
    ))?;
    for row in rows {
        tokens[row.parse::<usize>(0)?].push(format!("object {} {}", row.get_text(1), row.get_text(2)));
    }
    Ok(tokens)
}

/// Whether rows may have been switched into the table since `from`. If not, its storage changed through a rebuild.
///
/// A table without partitions must have been empty for that. A partitioned one needs `source_row_count`, counted after
/// `metadata` was read, and the log must explain it. The capture job must have caught up since.
pub fn may_have_switched_in(
    server: &mut SqlServer,
    metadata: &CaptureMetadata,
    loaded: &LoadedTable<'_>,
    source_row_count: Option<u64>,
    from: &SqlServerPosition,
) -> Result<bool> {
    let (Some(loaded_row_count), Ok(ranges)) =
        (loaded.row_count, metadata.plan_ranges(loaded.captured_table, from.lsn))
    else {
        return Ok(true);
    };
    let mut counts = [0; 3];
    for range in ranges {
        let sql = server.build_versioned_read(&format!(
            "SELECT COUNT_BIG(CASE [__$operation] WHEN 1 THEN 1 END), COUNT_BIG(CASE [__$operation] WHEN 2 THEN 1 END),
                    COUNT_BIG(CASE WHEN [__$start_lsn] > {} THEN 1 END)
             FROM {} WHERE [__$operation] IN (1, 2) AND [__$start_lsn] > {}{}",
            metadata.newest.unwrap_or_default(),
            range.instance.render_change_table(),
            range.after,
            range.until.map(|until| format!(" AND [__$start_lsn] <= {until}")).unwrap_or_default()
        ));
        let row = server.client.query_row(&sql)?;
        for (index, count) in counts.iter_mut().enumerate() {
            *count += row.parse::<i64>(index)?;
        }
    }
    let [delete_count, insert_count, concurrent_count] = counts;
    Ok(match source_row_count {
        None => delete_count >= loaded_row_count,
        // It is unknown which of the concurrent inserts and deletes the count has seen.
        Some(row_count) => {
            concurrent_count > 0 || row_count.cast_signed() != loaded_row_count + insert_count - delete_count
        }
    })
}

/// A change table keeps a dropped column. A retyped one is converted in place, so it has no former values.
/// The capture job must have caught up.
pub fn find_dropped_columns(
    server: &mut SqlServer,
    captured_tables: &[CapturedTable],
    former_columns: &[&FormerColumn],
    from: &SqlServerPosition,
) -> Result<Option<FormerRange>> {
    let mut ends = Vec::new();
    let mut columns = Vec::new();
    for former in former_columns {
        let rows = server.client.query(&format!(
            "SELECT h.ddl_lsn, h.ddl_command FROM cdc.ddl_history h
             JOIN cdc.captured_columns c ON c.object_id = h.object_id
             WHERE h.source_object_id = {} AND c.column_name = {} AND c.is_computed = 0 ORDER BY h.ddl_lsn",
            render_object_id(&captured_tables[former.table_index].table.name),
            quote_text(&former.name)
        ))?;
        let Some(row) = rows.iter().rfind(|row| drops_column(row.get_text(1), &former.name)) else { continue };
        let end = Some(row.parse::<Lsn>(0)?.previous());
        if end > from.lsn {
            ends.push(end);
            let column = types::build_column(&former.name, former.native.clone(), None);
            columns.push((former.table_index, Column { id: former.id, ..column }));
        }
    }
    let Some(lsn) = ends.into_iter().min() else { return Ok(None) };
    Ok(Some(FormerRange { end: SqlServerPosition { lsn, ..from.clone() }.to_position()?, columns }))
}

/// Whether CDC captured `former`, and its table no longer has it.
pub fn is_dropped(captured_tables: &[CapturedTable], former: &FormerColumn) -> bool {
    let captured_table = &captured_tables[former.table_index];
    captured_table.capture == CaptureMethod::Cdc
        && captured_table.table.columns.iter().all(|column| column.id != former.id)
}

fn drops_column(ddl: &str, name: &str) -> bool {
    let Some(clause) = lazy_regex::regex_find!(r"(?is)\bDROP\b.*?\bCOLUMN\b.*", ddl) else { return false };
    let identifiers = lazy_regex::regex!(r#"\[(?:[^\]]|\]\])*\]|"(?:[^"]|"")*"|[\w@#$]+"#);
    let expected = name.to_lowercase();
    identifiers.find_iter(clause).any(|found| unquote_identifier(found.as_str()).to_lowercase() == expected)
}

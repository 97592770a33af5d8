//! Splits a source table into chunks with about the same number of rows.
//!
//! Invariant: the chunks cover every row, whatever the sample that their bounds come from.

use nightload_core::Result;
use nightload_core::connector::Connection;
use nightload_core::model::{Column, Table, Type, Value};
use nightload_core::sql::{Dialect, Expr, KeyRange, Renderer, Select, render_column_list};

use super::table_reader::TableReader;
use crate::sqlserver::client::types::NativeType;
use crate::sqlserver::client::{SqlServerDialect, render_object_id};

const ROWS_PER_CHUNK: u64 = 250_000;
const MAX_CHUNK_COUNT: u64 = 2000;
/// A sample is of whole pages. This share leaves dozens for each chunk, and spares the source a scan of the table.
const SAMPLE_PERCENT: u32 = 2;
/// Without an index each chunk is a scan of the table. A scan takes a small part of the time that sending its rows does.
const MAX_UNINDEXED_CHUNK_COUNT: u64 = 16;
/// The number of columns that are sampled for a table without an index.
const MAX_SAMPLED_COLUMNS: usize = 4;

/// Columns, and their values at which chunks start.
#[derive(Default)]
struct ChunkBounds {
    columns: Vec<Column>,
    bounds: Vec<Vec<String>>,
}

/// Returns a FROM clause for each chunk, which starts with the table's name. `key` may have no index.
pub fn split_table(reader: &mut TableReader, table: &Table, key: &[Column]) -> Result<Vec<String>> {
    let name = SqlServerDialect.render_table_name(&table.name);
    let chunk_count = table.estimated_rows.div_ceil(ROWS_PER_CHUNK).min(MAX_CHUNK_COUNT);
    if chunk_count < 2 || table.is_view {
        return Ok(vec![name]);
    }
    let indexed_columns = choose_range_columns(reader, table)?;
    let ChunkBounds { columns, bounds } = match indexed_columns.is_empty() {
        true => find_unindexed_bounds(reader, table, key, chunk_count.min(MAX_UNINDEXED_CHUNK_COUNT))?,
        false => find_bounds(reader, &name, indexed_columns, chunk_count)?,
    };
    if bounds.is_empty() {
        return Ok(vec![name]);
    }
    let parts: Vec<_> = columns.iter().map(|column| Expr::unqualified_column(&column.name)).collect();
    let mut conditions: Vec<_> = KeyRange::split_at(bounds).iter().map(|range| range.build_condition(&parts)).collect();
    conditions.extend(columns[0].nullable.then(|| parts[0].clone().is_null()));
    let render_chunk = |condition| Ok(format!("{name} WHERE {}", Renderer(&SqlServerDialect).render_expr(condition)?));
    conditions.iter().map(render_chunk).collect()
}

fn find_bounds(reader: &mut TableReader, name: &str, columns: Vec<Column>, chunk_count: u64) -> Result<ChunkBounds> {
    let sample = format!("{name} TABLESAMPLE ({SAMPLE_PERCENT} PERCENT)");
    let mut bounds = read_bounds(reader, &sample, &columns, chunk_count)?;
    // The sample had fewer rows than there are chunks, so the table has few pages.
    if (bounds.len() as u64) < chunk_count - 1 {
        bounds = read_bounds(reader, name, &columns, chunk_count)?;
    }
    bounds.dedup();
    Ok(ChunkBounds { columns, bounds })
}

/// The bounds of the one column that gives the most chunks. Those of `key` and an identity column are tried first,
/// since a row whose value changes during the copy moves to another chunk.
fn find_unindexed_bounds(
    reader: &mut TableReader,
    table: &Table,
    key: &[Column],
    chunk_count: u64,
) -> Result<ChunkBounds> {
    let name = SqlServerDialect.render_table_name(&table.name);
    let is_key = |column: &Column| key.iter().any(|part| part.name == column.name);
    let is_splittable = |column: &&Column| {
        let is_short_text = matches!(column.ty, Type::Text(Some(_))) && is_key(column);
        let is_ordered = column.ty.is_integer()
            || column.ty.is_date_or_timestamp()
            || matches!(column.ty, Type::Decimal(_) | Type::Uuid);
        !column.computed && (is_ordered || is_short_text)
    };
    let mut candidates: Vec<_> = table.columns.iter().filter(is_splittable).collect();
    candidates.sort_by_key(|column| (!is_key(column), !column.identity, column.nullable));
    let mut best = ChunkBounds::default();
    for column in candidates.into_iter().take(MAX_SAMPLED_COLUMNS) {
        let found = find_bounds(reader, &name, vec![column.clone()], chunk_count)?;
        if found.bounds.len() > best.bounds.len() {
            best = found;
        }
        if best.bounds.len() as u64 == chunk_count - 1 {
            break;
        }
    }
    Ok(best)
}

/// The leading columns of the clustered index, since any other range costs a lookup for each row. A heap has only
/// such ranges, and takes those of its primary key or of another index. Only the first column may allow NULL.
fn choose_range_columns(reader: &mut TableReader, table: &Table) -> Result<Vec<Column>> {
    let rows = reader.server.client.query(&format!(
        "SELECT k.column_id FROM sys.index_columns k
         WHERE k.object_id = {id} AND k.key_ordinal > 0 AND k.index_id = (
             SELECT TOP (1) i.index_id FROM sys.indexes i
             WHERE i.object_id = {id} AND i.type IN (1, 2) AND i.has_filter = 0 AND i.is_disabled = 0
               AND i.is_hypothetical = 0
             ORDER BY i.type, i.is_primary_key DESC, i.is_unique DESC, i.index_id)
         ORDER BY k.key_ordinal",
        id = render_object_id(&table.name)
    ))?;
    let mut columns = Vec::new();
    for row in rows {
        let id: i64 = row.parse(0)?;
        let can_split = |column: &&Column| {
            let has_literals = !matches!(NativeType::from_column(column), NativeType::Variant | NativeType::Clr);
            has_literals && (!column.nullable || columns.is_empty())
        };
        match table.columns.iter().find(|column| column.id == id).filter(can_split) {
            Some(column) => columns.push(column.clone()),
            None => break,
        }
    }
    Ok(columns)
}

/// The quantiles of `columns` in `rows`, in the server's own order.
fn read_bounds(reader: &mut TableReader, rows: &str, columns: &[Column], count: u64) -> Result<Vec<Vec<String>>> {
    let key = render_column_list(&SqlServerDialect, columns);
    let first_column = SqlServerDialect.quote_identifier(&columns[0].name);
    let numbered = format!(
        "SELECT {key}, ROW_NUMBER() OVER (ORDER BY {key}) - 1 AS [nightload: n],
                COUNT_BIG(*) OVER () AS [nightload: total]
         FROM {rows} WHERE {first_column} IS NOT NULL"
    );
    // A row starts a chunk if it is the first at or after a multiple of total / count.
    let from = format!(
        "({numbered}) AS numbered
         WHERE [nightload: n] > 0 AND [nightload: n] * {count} % [nightload: total] < {count} ORDER BY [nightload: n]"
    );
    let mut bounds = Vec::new();
    reader.scan_rows(columns, &Select::scan_native(from), &mut |row| {
        let mut bound = Vec::new();
        for (cell, column) in row.cells().zip(columns) {
            bound.push(SqlServerDialect.render_literal(Value::decode(cell, column)?, column)?);
        }
        bounds.push(bound);
        Ok(())
    })?;
    Ok(bounds)
}

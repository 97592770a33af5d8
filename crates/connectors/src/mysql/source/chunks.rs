//! Splits a source table into ranges of its primary key.
//!
//! Invariant: the server both finds the bounds and compares rows with them, so the ranges follow its collations.

use nightload_core::Result;
use nightload_core::cancellation::check_cancellation;
use nightload_core::connector::Connection;
use nightload_core::model::{Column, Table, Value};
use nightload_core::sql::{Dialect, Expr, KeyRange, Renderer, Select, render_column_list};

use crate::mysql::client::Mysql;
use crate::mysql::dialect::MysqlDialect;
use crate::mysql::types;

/// A chunk's statement holds a metadata lock, behind which DDL and then all writers would queue.
const ROWS_PER_CHUNK: u64 = 100_000;
const MAX_CHUNK_COUNT: u64 = 2000;
/// The types whose index has the order in which their constants compare. An `enum` sorts by number but compares as text.
const RANGE_TYPES: &str =
    "tinyint smallint mediumint int bigint decimal char varchar binary varbinary date datetime timestamp uuid";

/// Returns a FROM clause for each chunk.
pub fn split_table(mysql: &mut Mysql, table: &Table) -> Result<Vec<String>> {
    let name = MysqlDialect.render_table_name(&table.name);
    let find_range_column = |name: &String| {
        let column = table.columns.iter().find(|column| column.name == *name)?;
        RANGE_TYPES
            .split(' ')
            .any(|base_name| base_name == types::get_base_name(&column.native))
            .then(|| column.clone())
    };
    let columns: Vec<_> = table.primary_key().unwrap_or_default().iter().map_while(find_range_column).collect();
    if columns.is_empty() {
        return Ok(vec![name]);
    }
    let key: Vec<_> = columns.iter().map(|column| Expr::unqualified_column(&column.name)).collect();
    let render_chunk = |range: &KeyRange| {
        Ok::<_, nightload_core::Error>(format!(
            "{name} WHERE {}",
            Renderer(&MysqlDialect).render_expr(&range.build_condition(&key))?
        ))
    };

    // The estimate can be a day old, so it only limits the number of chunks.
    let row_count = ROWS_PER_CHUNK.max(table.estimated_rows / MAX_CHUNK_COUNT);
    let order = render_column_list(&MysqlDialect, &columns);
    let mut bounds = Vec::<Vec<String>>::new();
    loop {
        check_cancellation()?;
        let rest = KeyRange { lower: bounds.last().cloned().unwrap_or_default(), upper: Vec::new() };
        let from = format!("{} ORDER BY {order} LIMIT 1 OFFSET {row_count}", render_chunk(&rest)?);
        match read_bound(mysql, &columns, from)? {
            Some(bound) if bound != rest.lower => bounds.push(bound),
            _ => return KeyRange::split_at(bounds).iter().map(render_chunk).collect(),
        }
    }
}

/// The constants for the row of `from`; `None` if there is none, or it has an invalid value.
fn read_bound(mysql: &mut Mysql, columns: &[Column], from: String) -> Result<Option<Vec<String>>> {
    let mut bound = None;
    mysql.scan_rows(columns, &Select::scan_native(from), &mut |row| {
        let render_cell = |(cell, column)| MysqlDialect.render_literal(Value::decode(cell, column).ok()?, column).ok();
        bound = row.cells().zip(columns).map(render_cell).collect();
        Ok(())
    })?;
    Ok(bound)
}

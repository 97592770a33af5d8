//! Lets the server share a query among its worker processes.
//!
//! Invariant: workers share a hash table only under the server's own `work_mem`. It is in shared memory, of which a
//! container has 64 MB by default, and a query fails if that is full.

use nightload_core::Result;
use nightload_core::model::{Column, TableName, Type};
use nightload_core::sql::{Dialect, Query, Renderer, join_list, render_column_list};

use crate::postgres::dialect::PostgresDialect;

pub const SHARED_HASH_SETTINGS: &str = "SET LOCAL work_mem TO DEFAULT; SET LOCAL enable_parallel_hash TO DEFAULT;";

const RESULT_TABLE: &str = "pg_temp.nightload_parallel_result";

/// The settings of all other statements. `scope` is SESSION or LOCAL.
pub fn render_private_hash_settings(scope: &str) -> String {
    format!("SET {scope} work_mem = '64MB'; SET {scope} enable_parallel_hash = off;")
}

/// A new table's column needs a collation if its type has one, which is unknown for `Type::Other`.
pub fn supports_parallel_insert(columns: &[Column]) -> bool {
    columns.iter().all(|column| column.ty != Type::Other)
}

/// An INSERT never has workers, but CREATE TABLE AS does. The last statement has the row count.
pub fn render_parallel_insert(table: &TableName, columns: &[Column], query: &Query) -> Result<String> {
    let table = PostgresDialect.render_table_name(table);
    let query = Renderer(&PostgresDialect).render_query(query)?;
    let column_list = render_column_list(&PostgresDialect, columns);
    // Text that is computed from two collations has none.
    let values = join_list(columns, |column| {
        let collation = if matches!(column.ty, Type::Text(_)) { " COLLATE \"default\"" } else { "" };
        format!("{}{collation}", PostgresDialect.quote_identifier(&column.name))
    });
    let restore_settings = render_private_hash_settings("LOCAL");
    Ok(format!(
        "DROP TABLE IF EXISTS {RESULT_TABLE}; {SHARED_HASH_SETTINGS} SET LOCAL parallel_tuple_cost = 0;
         CREATE TEMP TABLE {RESULT_TABLE} ON COMMIT DROP AS SELECT {values} FROM ({query}\n) AS q ({column_list});
         {restore_settings} SET LOCAL parallel_tuple_cost TO DEFAULT;
         INSERT INTO {table} ({column_list}) SELECT * FROM {RESULT_TABLE}"
    ))
}

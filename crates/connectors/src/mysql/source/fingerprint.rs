//! Tokens for the changes to a table's definition that can alter its values without a logged row.
//!
//! Invariant: tokens are stored in the warehouse, so their spelling never changes.

use nightload_core::Result;
use nightload_core::connector::{CaptureFingerprint, CapturedTable, Rewrite};
use nightload_core::model::{Column, Table, WireFormat};
use nightload_core::sql::join_list;

use crate::mysql::client::{Mysql, query_by_schema};

/// The log has DDL too, unless its session had `sql_log_bin` off.
pub fn build_fingerprint(captured_table: &CapturedTable) -> CaptureFingerprint {
    let table = &captured_table.table;
    let build_rewrite = |of: String, token: String| Rewrite { of, storage: token.clone(), definition: token };
    let is_captured = |column: &Column| captured_table.columns.iter().any(|captured| captured.name == column.name);
    let mut rewritten = Vec::new();
    for (number, column) in (1..).zip(&table.columns).filter(|(_, column)| is_captured(column)) {
        let maps_zero_dates = column.ty.is_date_or_timestamp() && column.wire_format == WireFormat::Standard;
        let collation = column.collation.as_deref().unwrap_or_default();
        let token = format!("{} {} {collation} {maps_zero_dates}", column.name, column.native);
        rewritten.push(build_rewrite(format!("column {number}"), token));
    }
    let cascades = join_list(&table.unlogged_cascades, |cascade| cascade.describe());
    rewritten.push(build_rewrite("foreign keys".to_owned(), cascades));
    CaptureFingerprint { rewritten, ..CaptureFingerprint::default() }
}

/// For each table, returns tokens for its server, its creation or last rebuild, and its definition if it is a view.
pub fn read_table_tokens(mysql: &mut Mysql, tables: &[&Table]) -> Result<Vec<Vec<String>>> {
    let names = || tables.iter().map(|table| &table.name);
    let mut rows = query_by_schema(mysql, "TABLES", "CREATE_TIME", "1", names())?;
    rows.extend(query_by_schema(mysql, "VIEWS", "LEFT(SHA2(VIEW_DEFINITION, 256), 32)", "1", names())?);
    let list_tokens = |table: &&Table| {
        let own_rows = rows.iter().filter(|(name, _)| *name == table.name);
        let mut tokens: Vec<_> = own_rows.map(|(_, row)| format!("definition {}", row.get_text(0))).collect();
        tokens.push(format!("server {}", mysql.server_id));
        tokens.push(format!("zero dates are NULL: {}", mysql.options.maps_zero_dates_to_null));
        tokens
    };
    Ok(tables.iter().map(list_tokens).collect())
}

//! Decides which columns a new capture instance gets, and reads the expressions of computed columns.
//!
//! Invariant: a new instance has every column of nightload's older ones, so that it can replace them.

use std::collections::HashMap;

use nightload_core::Result;
use nightload_core::connector::CapturedTable;
use nightload_core::model::{CaptureMethod, Column, Table};
use nightload_core::sql::Dialect;

use super::metadata::CaptureMetadata;
use crate::sqlserver::client::{SqlServer, SqlServerDialect, render_object_id};

/// The expression of each computed column that `captured_table` loads, by name. It is empty if the login may not see it.
pub fn read_definitions(server: &mut SqlServer, captured_table: &CapturedTable) -> Result<HashMap<String, String>> {
    let is_loaded = |name: &str| captured_table.columns.iter().any(|column| column.name == name);
    if captured_table.columns.iter().all(|column| !column.computed) {
        return Ok(HashMap::new());
    }
    let table_id = render_object_id(&captured_table.table.name);
    let rows = server
        .client
        .query(&format!("SELECT name, definition FROM sys.computed_columns WHERE object_id = {table_id}"))?;
    let loaded_rows = rows.iter().filter(|row| is_loaded(row.get_text(0)));
    Ok(loaded_rows.map(|row| (row.get_text(0).to_owned(), row.get_text(1).to_owned())).collect())
}

/// The stored columns that a computed column's `definition` names. The server keeps every name in it in brackets.
pub fn list_definition_inputs<'a>(table: &'a Table, definition: &str) -> Vec<&'a Column> {
    let is_named =
        |column: &&Column| !column.computed && definition.contains(&SqlServerDialect.quote_identifier(&column.name));
    table.columns.iter().filter(is_named).collect()
}

/// The columns of the next capture instance of `captured_table`, in the table's order.
pub fn plan_instance_columns<'a>(
    server: &mut SqlServer,
    metadata: &CaptureMetadata,
    package: &str,
    captured_table: &'a CapturedTable,
) -> Result<Vec<&'a Column>> {
    let table = &captured_table.table;
    let own_instances: Vec<_> =
        metadata.list_instances(captured_table).filter(|instance| instance.is_owned()).collect();
    // A table may have only two instances, and what another package will need is unknown.
    let is_shared = own_instances.iter().any(|instance| {
        metadata.registry.list_readers(CaptureMethod::Cdc, instance.table_id).any(|reader| reader.package != package)
    });
    if is_shared || table.columns.iter().all(|column| captured_table.columns.contains(column)) {
        return Ok(table.columns.iter().collect());
    }
    let definitions = read_definitions(server, captured_table)?;
    let inputs = definitions.values().flat_map(|definition| list_definition_inputs(table, definition));
    let mut needed_names: Vec<_> = captured_table.columns.iter().chain(inputs).map(|column| &column.name).collect();
    // The procedure requires the primary key.
    needed_names.extend(table.primary_key().unwrap_or_default());
    let is_needed = |column: &&Column| {
        needed_names.contains(&&column.name)
            || own_instances.iter().any(|instance| instance.get_ordinal(column).is_some())
    };
    Ok(table.columns.iter().filter(is_needed).collect())
}

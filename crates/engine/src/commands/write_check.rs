//! Lists the tables that a load writes, for the warehouse to check.

use nightload_core::connector::WrittenTable;
use nightload_core::sql::TableKind;

use crate::config::DeletePolicy;
use crate::plan::Model;
use crate::state::{CHUNKS, PACKAGES, RUNS, StateStore, TABLES};

pub fn list_written_tables(model: &Model, store: &StateStore) -> Vec<WrittenTable> {
    let mut tables = Vec::new();
    for target in &model.targets {
        tables.push(WrittenTable {
            name: target.name.clone(),
            kind: target.get_table_kind(),
            needs_delete: target.deletes == DeletePolicy::Hard,
            surrogate_key: target.metadata_columns.surrogate_key.as_ref().map(|column| column.name.clone()),
        });
        for name in target.lookups.iter().filter_map(|lookup| target.get_future_dated_table(lookup, &model.schema)) {
            tables.push(WrittenTable { name, kind: TableKind::Auxiliary, needs_delete: true, surrogate_key: None });
        }
    }
    for layout in [&PACKAGES, &TABLES, &RUNS, &CHUNKS] {
        let name = store.get_table_name(layout);
        tables.push(WrittenTable { name, kind: TableKind::State, needs_delete: true, surrogate_key: None });
    }
    tables
}

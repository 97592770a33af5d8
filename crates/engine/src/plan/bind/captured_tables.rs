//! Lists the source tables whose log is read.
//!
//! Invariant: a source table is captured once, with the columns that any of its targets reads.

use std::collections::HashMap;

use nightload_core::connector::CapturedTable;
use nightload_core::model::Column;

use super::{Binder, find_column_indexes};
use crate::plan::{Input, Origin, Target};

impl Binder<'_> {
    /// Also sets each logged input's `captured_table_index`.
    pub(super) fn assign_captured_tables(&self, targets: &mut [Target]) -> Vec<CapturedTable> {
        // The first input of each source table, and the columns that all of its inputs read.
        let mut captured: Vec<(Input, Vec<Column>)> = Vec::new();
        let mut indexes = HashMap::new();
        for target in targets {
            let Origin::Read(input) = &mut target.origin else { continue };
            if !input.capture.is_logged() {
                continue;
            }
            let index = *indexes.entry(input.table.name.clone()).or_insert(captured.len());
            input.captured_table_index = Some(index);
            match captured.get_mut(index) {
                None => captured.push((Input::clone(input), input.columns.clone())),
                Some((first, _))
                    if first.list_key_columns() != input.list_key_columns() || first.capture != input.capture =>
                {
                    let cause = format!("{} is captured twice, with different `key` or `capture`", input.table.name);
                    let location = self.package.locate_table(target.config_index);
                    let error = location.build_error("key", cause, "make them the same");
                    self.diagnostics.add_table_error(target.config_index, error);
                }
                Some((_, read_columns)) => read_columns.extend(input.columns.iter().cloned()),
            }
        }
        captured.into_iter().map(|(input, read_columns)| build_captured_table(input, &read_columns)).collect()
    }
}

fn build_captured_table(input: Input, read_columns: &[Column]) -> CapturedTable {
    let is_read = |column: &&Column| read_columns.iter().any(|read| read.name == column.name);
    let columns: Vec<_> = input.table.columns.iter().filter(is_read).cloned().collect();
    let key = find_column_indexes(&input.list_key_columns(), &columns);
    CapturedTable { key, columns, capture: input.capture, table: input.table, source_group: Default::default() }
}

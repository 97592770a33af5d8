//! Maps the captured tables of a log read to the targets that receive their changes.
//!
//! Invariant: a captured table that none of the targets loads is not read.

use nightload_core::connector::CapturedTable;
use nightload_core::model::TableName;
use nightload_core::sql::join_list;
use nightload_core::{Error, ErrorKind};

use crate::plan::Model;

const MAX_LISTED_TABLES: usize = 10;

pub struct TableRouting {
    pub captured_tables: Vec<CapturedTable>,
    /// For each of `captured_tables`, the indexes in `targets` of those that load it.
    pub routes: Vec<Vec<usize>>,
}

impl TableRouting {
    /// `targets` are indexes in `model.targets`.
    pub fn new(model: &Model, targets: &[usize]) -> Self {
        let mut all_routes = vec![Vec::new(); model.captured_tables.len()];
        for (index, target_index) in targets.iter().enumerate() {
            if let Some(table_index) = model.targets[*target_index].get_captured_table_index() {
                all_routes[table_index].push(index);
            }
        }
        let mut routing = Self { captured_tables: Vec::new(), routes: Vec::new() };
        for (table, route) in model.captured_tables.iter().zip(all_routes) {
            if !route.is_empty() {
                routing.captured_tables.push(table.clone());
                routing.routes.push(route);
            }
        }
        routing
    }
}

/// Names `captured_tables` in the message of a gap that affects all tables. Other errors are returned unchanged.
pub fn add_gap_context(error: Error, captured_tables: &[CapturedTable]) -> Error {
    if error.kind != ErrorKind::Gap || !error.lost_tables.is_empty() {
        return error;
    }
    let names = join_list(captured_tables.iter().take(MAX_LISTED_TABLES), |captured| captured.table.name.to_string());
    let suffix = match captured_tables.len().saturating_sub(MAX_LISTED_TABLES) {
        0 => String::new(),
        unlisted_count => format!(" and {unlisted_count} more"),
    };
    error.add_context(format!("changes to {names}{suffix} were lost"))
}

/// For DDL in the log that may have changed rows of `table`.
pub fn build_rewritten_error(table: &TableName) -> Error {
    let cause = format!("{table} was altered in a way that may have changed its rows");
    Error { lost_tables: vec![table.clone()], ..Error::new(ErrorKind::Rewritten, cause) }
}

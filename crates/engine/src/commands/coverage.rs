//! Lists the source tables that a package does not read, for `check` and `status`.
//!
//! Invariant: views, partitions, the package's own targets and tables that a `skip` names are not listed.

use std::collections::HashSet;

use nightload_core::Result;
use nightload_core::model::TableName;
use nightload_core::sql::join_list;

use crate::plan::bind::list_source_names;
use crate::state::{Session, describe_existing_tables, list_source_tables};

const MAX_NAMED_TABLES: usize = 10;

/// `planned_tables` are read too, beside those that the package file names or the last run has loaded.
pub fn list_uncovered_tables(session: &mut Session<'_>, planned_tables: &[&TableName]) -> Result<Vec<String>> {
    let warehouse_session = &mut session.warehouse_session;
    let package = warehouse_session.package;
    let mut listing = list_source_tables(package, &mut session.source)?;
    let mut covered_tables: HashSet<TableName> = planned_tables.iter().copied().cloned().collect();
    covered_tables
        .extend(list_source_names(package).iter().filter_map(|(_, _, text)| listing.find_table(text)).cloned());
    covered_tables.extend(warehouse_session.table_metadata.values().map(|metadata| metadata.source.clone()));
    listing.tables.retain(|table| !covered_tables.contains(table));
    for name in session.source.list_available_names() {
        let is_target = |table: &TableName| {
            table.source_name == name && warehouse_session.table_metadata.contains_key(&table.with_source_name(""))
        };
        if listing.tables.iter().any(is_target)
            && session.source.call_source(&name, |source| source.get_identity())?
                == warehouse_session.warehouse.get_identity()?
        {
            listing.tables.retain(|table| !is_target(table));
        }
    }
    let mut seen_offsets = HashSet::new();
    for entry in package.tables.iter().filter(|entry| seen_offsets.insert(entry.span().start)) {
        let patterns = entry.get_ref().parse_skip_patterns()?;
        listing.tables.retain(|table| !patterns.iter().any(|pattern| pattern.matches_table(table)));
    }
    let mut tables = describe_existing_tables(session.source.connection(), &listing.tables)?;
    tables.retain(|table| !table.is_view && !table.is_partition);
    Ok(tables.iter().map(|table| table.name.to_string()).collect())
}

/// Names the first of `tables`, and counts the others. `None` if there are none.
pub fn describe_uncovered_tables(tables: &[String]) -> Option<String> {
    let names = join_list(tables.iter().take(MAX_NAMED_TABLES), String::clone);
    match tables.len().saturating_sub(MAX_NAMED_TABLES) {
        _ if tables.is_empty() => None,
        0 => Some(names),
        unnamed_count => Some(format!("{names} and {unnamed_count} more")),
    }
}

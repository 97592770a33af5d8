//! Describes the tables that the package file does not name, and whose changes can cascade to one that it does.
//!
//! Invariant: nothing is sent to a source that has no unlogged foreign key actions.

use std::collections::{BTreeSet, HashMap};

use nightload_core::Result;
use nightload_core::connector::Connection;
use nightload_core::model::Table;

/// Adds to `sources` each table whose changes can cascade to one of them. One that cannot be seen is left to the binder.
pub fn add_cascade_ancestors(connection: &mut dyn Connection, sources: &mut HashMap<String, Table>) -> Result<()> {
    let mut known_names: BTreeSet<_> = sources.values().map(|table| table.name.clone()).collect();
    loop {
        let cascades = sources.values().flat_map(|table| &table.unlogged_cascades);
        let mut names: Vec<_> = cascades.map(|cascade| cascade.foreign_key.parent.clone()).collect();
        names.retain(|name| known_names.insert(name.clone()));
        if names.is_empty() {
            return Ok(());
        }
        for table in connection.describe_tables(&names)?.into_iter().flatten() {
            // No package file has this text.
            sources.insert(format!("\0{}", table.name), table);
        }
    }
}

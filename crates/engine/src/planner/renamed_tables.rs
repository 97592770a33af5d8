//! Finds the source tables that were renamed since the last load, and that the package file names by their new name.
//!
//! Invariant: a rename is only a presumption about names. Each table keeps its capture fingerprint, so another table
//! under the new name is a gap; where the fingerprint does not identify the table, its targets are reconciled.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use nightload_core::model::{Table, TableName};
use nightload_core::{Error, Result};

use super::Planner;
use crate::config::{Diagnostics, TableConfig};
use crate::plan::{ColumnMetadata, MetadataRole, TableMetadata};

/// The new name of each renamed table, by its old name.
type Renames = BTreeMap<TableName, TableName>;

impl Planner<'_> {
    /// The stored metadata with each renamed table under its new name; `None` if no table was renamed.
    pub(super) fn follow_renamed_tables(
        &mut self,
        sources: &HashMap<String, Table>,
        diagnostics: &Diagnostics,
    ) -> Result<Option<BTreeMap<TableName, TableMetadata>>> {
        let query_tables = self.list_query_tables();
        let source_readers = self.table_metadata.iter().filter(|(name, _)| !query_tables.contains(*name));
        let loaded_names: BTreeSet<_> = source_readers.map(|(_, stored)| &stored.source).collect();
        let current_tables: BTreeMap<_, _> = sources.values().map(|table| (&table.name, table)).collect();
        let mut new_tables: Vec<_> = current_tables.values().copied().collect();
        new_tables.retain(|table| !loaded_names.contains(&table.name));
        let is_unread = |name: &&TableName| {
            name.schema.is_some()
                && !current_tables.contains_key(name)
                && self.package.find_source(&name.source_name).is_some()
        };
        let unread_names: Vec<_> = loaded_names.iter().copied().filter(is_unread).cloned().collect();
        if new_tables.is_empty() || unread_names.is_empty() {
            return Ok(None);
        }

        let mut gone_names = self.filter_gone_tables(unread_names)?;
        let mut renames = self.match_by_target(sources, &gone_names, &new_tables);
        gone_names.retain(|name| !renames.contains_key(name));
        new_tables.retain(|table| !renames.values().any(|name| *name == table.name));
        renames.extend(self.match_by_columns(&gone_names, &new_tables)?);
        if renames.is_empty() {
            return Ok(None);
        }
        self.require_explicit_targets(sources, &renames, diagnostics);

        let mut table_metadata = self.table_metadata.clone();
        for (name, stored) in table_metadata.iter_mut().filter(|(name, _)| !query_tables.contains(*name)) {
            if let Some(new_name) = renames.get(&stored.source) {
                rename_source(name, stored, new_name);
            }
        }
        Ok(Some(table_metadata))
    }

    /// The stored targets and hidden blocks of queries. Their `source` names the target, and no table of the source.
    fn list_query_tables(&self) -> BTreeSet<TableName> {
        let queries = self.package.tables.iter().map(|table| table.get_ref()).filter(|config| config.query.is_some());
        // Binding reports a name that is invalid or ambiguous.
        let find_target = |config: &TableConfig| {
            let requested = TableName::parse(config.target.as_ref()?, &self.store.schema).ok()?;
            requested.find_in(self.tables).ok()?.cloned()
        };
        let blocks = self.table_metadata.keys().filter(|name| name.name.starts_with("nightload_block_"));
        queries.filter_map(find_target).chain(blocks.cloned()).collect()
    }

    /// Those of `names` that the source lacks, or where a view has taken the place of a captured table.
    fn filter_gone_tables(&mut self, names: Vec<TableName>) -> Result<Vec<TableName>> {
        let tables = self.source.connection().describe_tables(&names)?;
        let was_captured = |name: &TableName| {
            self.table_metadata.values().any(|stored| stored.source == *name && stored.capture_fingerprint.is_some())
        };
        let is_gone = |(name, table): &(TableName, Option<Table>)| {
            table.as_ref().is_none_or(|table| table.is_view && was_captured(name))
        };
        Ok(names.into_iter().zip(tables).filter(is_gone).map(|(name, _)| name).collect())
    }

    /// The metadata of the table that `config` loads from `source`, if that has been loaded.
    fn find_stored_target(&self, config: &TableConfig, source: &Table) -> Option<&TableMetadata> {
        let requested = match &config.target {
            // Binding reports a name that is invalid or ambiguous.
            Some(text) => TableName::parse(text, &self.store.schema).ok()?,
            None => TableName::new(&self.store.schema, &source.name.name),
        };
        self.table_metadata.get(requested.find_in(self.tables).ok()??)
    }

    /// The renames that the edited `source` of a loaded target states.
    fn match_by_target(
        &self,
        sources: &HashMap<String, Table>,
        gone_names: &[TableName],
        new_tables: &[&Table],
    ) -> Renames {
        let mut renames = Renames::new();
        for config in self.package.tables.iter().map(|table| table.get_ref()) {
            let Some(source) = sources.get(&config.source) else { continue };
            let is_new = new_tables.iter().any(|table| table.name == source.name);
            if let Some(stored) = self.find_stored_target(config, source)
                && is_new
                && gone_names.contains(&stored.source)
            {
                renames.insert(stored.source.clone(), source.name.clone());
            }
        }
        renames
    }

    /// The renames that no target states, such as of a table that is only joined.
    fn match_by_columns(&self, gone_names: &[TableName], new_tables: &[&Table]) -> Result<Renames> {
        let mut pairs = Vec::new();
        for old_name in gone_names {
            let matches = new_tables.iter().filter(|table| self.has_loaded_columns(table, old_name));
            pairs.extend(matches.map(|table| (old_name, &table.name)));
        }
        // A table that has moved to another schema is told from others of its shape by its name.
        let moves: Vec<_> = pairs.iter().copied().filter(|(old, new)| old.name == new.name).collect();
        pairs.retain(|pair| moves.contains(pair) || moves.iter().all(|(old, new)| *old != pair.0 && *new != pair.1));

        let mut renames = Renames::new();
        for (old_name, new_name) in pairs.iter().copied() {
            let is_ambiguous = pairs.iter().filter(|(old, new)| *old == old_name || *new == new_name).count() > 1;
            if !is_ambiguous {
                renames.insert(old_name.clone(), new_name.clone());
            } else if self.table_metadata.values().any(|stored| stored.source == *old_name && stored.is_dated) {
                return Err(Error::setup(
                    format!("{old_name} is gone, and it is not certain that it was renamed to {new_name}"),
                    "rename joined tables that have the same columns one at a time, with a run in between",
                ));
            }
        }
        Ok(renames)
    }

    /// Whether `table` has every column that was read from `old_name`.
    fn has_loaded_columns(&self, table: &Table, old_name: &TableName) -> bool {
        let has_column = |stored: &ColumnMetadata| {
            let mut columns = table.columns.iter().filter(|column| column.native == stored.native);
            stored.name.starts_with("nightload_")
                || columns.any(|column| column.id == stored.id && (column.id != 0 || column.name == stored.source))
        };
        let mut readers = self.table_metadata.values().filter(|stored| stored.source == *old_name);
        // A derived table has further columns, but its replica has none.
        table.name.source_name == old_name.source_name && readers.any(|stored| stored.columns.iter().all(has_column))
    }

    /// A target that is named after its source would be loaded afresh under the new name, without keys and versions.
    fn require_explicit_targets(&self, sources: &HashMap<String, Table>, renames: &Renames, diagnostics: &Diagnostics) {
        for (config_index, config) in self.package.tables.iter().map(|table| table.get_ref()).enumerate() {
            let Some(source) = sources.get(&config.source).filter(|_| config.target.is_none()) else { continue };
            let Some((old_name, _)) = renames.iter().find(|(_, new_name)| **new_name == source.name) else { continue };
            let old_target = TableName::new(&self.store.schema, &old_name.name);
            let has_keys_or_versions = self.table_metadata.get(&old_target).is_some_and(|stored| {
                stored.source == *old_name && (stored.has_history() || stored.has_role(MetadataRole::SurrogateKey))
            });
            if has_keys_or_versions && old_name.name != source.name.name {
                let error = self.package.locate_table(config_index).build_error(
                    "source",
                    format!("{old_name} was renamed to {}, which would change the name of its target", source.name),
                    format!(
                        "set `target` to {old_target} to go on with its keys and versions, or to another name to start \
                         afresh"
                    ),
                );
                diagnostics.add_table_error(config_index, error);
            }
        }
    }
}

/// Changes the metadata of the warehouse table `name` as if its source had always been `new_name`.
fn rename_source(name: &TableName, stored: &mut TableMetadata, new_name: &TableName) {
    stored.set_source(name, new_name.clone());
    stored.cursor = None;
    if stored.capture_fingerprint.as_ref().is_some_and(|fingerprint| fingerprint.unbroken.is_empty()) {
        stored.logic_hash.clear();
    }
}

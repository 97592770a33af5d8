//! Binds a package file to the source's catalog, which yields the model.
//!
//! Invariant: each error in the file is recorded in the diagnostics, and binding continues, so that all are reported.

mod calendar;
mod captured_tables;
mod input;
mod joins;
mod keep;
mod links;
mod lookups;
mod metadata_columns;
mod named_columns;
mod new_columns;
mod normalized;
mod queries;
mod renames;
mod replicas;
mod scope;
mod shared_copies;
mod table;
mod table_index;
mod values;
mod weighted_text;
mod width;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use nightload_core::model::name::{find_schema, list_schemas};
use nightload_core::model::{Column, Table, TableName};
use nightload_core::sql::Dialect;
use nightload_core::{Error, Result};

pub use self::keep::bind_keep;
pub use self::named_columns::NamedColumns;
pub use self::normalized::KeyEquality;
use self::replicas::ReplicaSet;
use self::scope::Scope;
pub use self::table_index::TableIndex;
use super::hooks::check_hook;
use super::select::LoweredQueries;
use super::{DeclaredTypes, Model, TableMetadata};
use crate::config::{Diagnostics, Package, TableConfig};

pub struct Binder<'a> {
    pub package: &'a Package,
    /// The warehouse's dialect.
    pub dialect: &'static dyn Dialect,
    /// Receives every error. A table that has one is bound as far as possible.
    pub diagnostics: &'a Diagnostics,
    /// The source tables that exist, by the text that names them in the file.
    pub sources: &'a HashMap<String, Table>,
    pub declared_types: &'a DeclaredTypes,
    /// A query that is not among these gets a target without fields.
    pub queries: &'a LoweredQueries,
    pub warehouse_schema: &'a str,
    pub warehouse_tables: &'a [TableName],
    /// The source tables whose keys are normalized because a `KeyGuard` has failed.
    pub irregular_tables: &'a BTreeSet<TableName>,
    /// What the last load stored about each table.
    pub table_metadata: &'a BTreeMap<TableName, TableMetadata>,
}

/// What binding one `[[table]]` needs to know of the others.
struct PackageIndex<'a> {
    targets: TableIndex<'a>,
    /// The indexes of the tables that a lookup reads.
    dimensions: HashSet<usize>,
    /// The first `[[table]]` of each source table.
    tables_by_source: HashMap<&'a TableName, usize>,
}

/// Every text in the file that names a source table, with the index of its `[[table]]` and its key.
pub fn list_source_names(package: &Package) -> Vec<(usize, String, &str)> {
    let mut names = Vec::new();
    for (config_index, table) in package.tables.iter().map(|table| table.get_ref()).enumerate() {
        if !table.source.is_empty() {
            names.push((config_index, "source".to_owned(), table.source.as_str()));
        }
        for (alias, join) in &table.join {
            names.push((config_index, format!("join.{alias}"), join.source.as_str()));
        }
    }
    names
}

impl<'a> Binder<'a> {
    /// In the result, computed fields have no type yet, and no target has been compared with its existing table.
    pub fn bind(&self) -> Result<Model> {
        let names = self.resolve_target_names();
        let package_index = self.index_package(&names);
        let mut replicas = ReplicaSet::new(names.len());
        let mut targets = Vec::new();
        for (config_index, name) in names.iter().enumerate() {
            let bound = self.bind_table(config_index, &package_index, &mut replicas);
            let bound = self.diagnostics.collect_error(config_index, bound).flatten();
            let mut target = bound.unwrap_or_else(|| table::create_unbound_target(name.clone(), config_index));
            let config = self.get_config(config_index);
            target.before_hooks = self.bind_hooks(config_index, "before", &config.before);
            target.after_hooks = self.bind_hooks(config_index, "after", &config.after);
            targets.push(target);
        }
        self.bind_queries(&mut targets, &package_index, replicas)?;
        self.validate_lookups(&mut targets);
        let cascades = self.bind_links(&mut targets)?;
        let captured_tables = self.assign_captured_tables(&mut targets);
        self.normalize_keys(&mut targets)?;
        for target in &targets {
            self.collect_error(target.config_index, "source", width::require_supported_width(self.dialect, target));
        }
        Ok(Model { targets, captured_tables, cascades, schema: self.warehouse_schema.to_owned(), ..Model::default() })
    }

    fn get_config(&self, config_index: usize) -> &'a TableConfig {
        self.package.tables[config_index].get_ref()
    }

    /// Returns the value of `result`, or records its error with the line of `key`.
    fn collect_error<T>(&self, config_index: usize, key: &str, result: Result<T>) -> Option<T> {
        let located = result.map_err(|error| self.package.locate_table(config_index).add_location(key, error));
        self.diagnostics.collect_error(config_index, located)
    }

    /// A target whose name is invalid or a duplicate gets a temporary name, which nothing refers to.
    fn resolve_target_names(&self) -> Vec<TableName> {
        let existing = TableIndex::new(self.warehouse_tables);
        let schemas = list_schemas(self.warehouse_tables);
        let mut seen = HashSet::new();
        let mut names = Vec::new();
        for config_index in 0..self.package.tables.len() {
            let name = self.resolve_target_name(self.get_config(config_index), &existing, &schemas).and_then(|name| {
                if seen.insert(name.to_string().to_lowercase()) {
                    return Ok(name);
                }
                Err(Error::setup(format!("{name} is the target of two tables"), "give one of them another `target`"))
            });
            let name = self.collect_error(config_index, "target", name);
            names.push(name.unwrap_or_else(|| TableName::new_temporary(format!("table {}", config_index + 1))));
        }
        names
    }

    fn resolve_target_name(
        &self,
        table: &TableConfig,
        existing: &TableIndex<'_>,
        schemas: &[&str],
    ) -> Result<TableName> {
        let requested = match (&table.target, self.sources.get(&table.source)) {
            (Some(target), _) => TableName::parse(target, self.warehouse_schema)?,
            (None, _) if table.calendar.is_some() => TableName::new(self.warehouse_schema, calendar::CALENDAR_NAME),
            (None, Some(source)) => TableName::new(self.warehouse_schema, &source.name.name),
            (None, None) => TableName::new(self.warehouse_schema, TableName::parse(&table.source, "")?.name),
        };
        if requested.name.to_lowercase().starts_with("nightload_") {
            return Err(Error::setup(
                "names that start with nightload_ are nightload's own",
                "choose another `target`",
            ));
        }
        for part in requested.schema.iter().chain([&requested.name]) {
            self.dialect.validate_identifier(part)?;
        }
        let schema = find_schema(requested.schema.as_deref().unwrap_or_default(), schemas)?;
        Ok(existing.find_name(&requested)?.cloned().unwrap_or_else(|| TableName::new(schema, &requested.name)))
    }

    fn index_package<'n>(&'n self, names: &'n [TableName]) -> PackageIndex<'n> {
        let targets = TableIndex::new(names);
        let mut dimensions = HashSet::new();
        let mut tables_by_source = HashMap::new();
        for (config_index, table) in self.package.tables.iter().map(|table| table.get_ref()).enumerate() {
            // `resolve_lookups` reports a dimension that does not resolve.
            let lookups = table.lookup.values();
            dimensions.extend(lookups.filter_map(|lookup| self.resolve_dimension(&lookup.dimension, &targets).ok()));
            if let Some(source) = self.sources.get(&table.source) {
                tables_by_source.entry(&source.name).or_insert(config_index);
            }
        }
        PackageIndex { targets, dimensions, tables_by_source }
    }

    /// An invalid hook becomes an empty one, so that the others keep their indexes.
    fn bind_hooks(&self, config_index: usize, key: &str, hooks: &[String]) -> Vec<String> {
        let mut bound = Vec::new();
        for (index, sql) in hooks.iter().enumerate() {
            let checked = self.collect_error(config_index, &format!("{key}.{index}"), check_hook(self.dialect, sql));
            bound.push(checked.map_or_else(String::new, |()| sql.clone()));
        }
        bound
    }
}

/// The index in `columns` of each of `requested`, by name.
fn find_column_indexes(requested: &[Column], columns: &[Column]) -> Vec<usize> {
    requested.iter().filter_map(|column| columns.iter().position(|other| other.name == column.name)).collect()
}

//! The targets of the proposed package: their names, and the dimensions that a fact can look up.
//!
//! Invariant: a fact looks up only dimensions that are in the package, and joins only tables that are.

use std::collections::{HashMap, HashSet};

use nightload_core::Result;
use nightload_core::model::{ForeignKey, Table, TableName, name};
use nightload_core::sql::Dialect;

use super::catalog::Catalog;
use super::column_roles::{find_key, has_sensitive_key};
use super::names::NameAllocator;
use crate::config::{DeletePolicy, TableCategory, TableConfig};

/// A target that can be looked up.
pub struct Dimension {
    /// As `target` and `dimension` spell it.
    pub target: String,
    pub has_history: bool,
}

pub struct StarSchema<'a> {
    pub catalog: Catalog<'a>,
    pub warehouse_dialect: &'static dyn Dialect,
    copy_only: bool,
    table_names: NameAllocator,
    /// How many source tables have each name, in lower case.
    name_counts: HashMap<String, usize>,
    /// The source tables that the package loads.
    sources: HashSet<&'a TableName>,
    target_names: HashMap<&'a TableName, String>,
    dimensions: HashMap<&'a TableName, Dimension>,
}

impl<'a> StarSchema<'a> {
    pub fn new(tables: &'a [Table], warehouse_dialect: &'static dyn Dialect, copy_only: bool) -> Self {
        let mut name_counts = HashMap::new();
        for table in tables {
            *name_counts.entry(table.name.name.to_lowercase()).or_default() += 1;
        }
        Self {
            catalog: Catalog::new(tables),
            warehouse_dialect,
            copy_only,
            table_names: NameAllocator::for_tables(warehouse_dialect),
            name_counts,
            sources: HashSet::new(),
            target_names: HashMap::new(),
            dimensions: HashMap::new(),
        }
    }

    /// Records a `[[table]]` that the package file has already. `source` is the table that it loads, if any.
    pub fn add_existing_target(&mut self, config: &TableConfig, source: Option<&'a Table>) -> Result<()> {
        self.sources.extend(source.map(|table| &table.name));
        let default_target = source.map(|table| name::format_identifier(&table.name.name));
        let Some(target) = config.target.clone().or(default_target) else { return Ok(()) };
        self.table_names.reserve(&TableName::parse(&target, "")?.name);
        let can_be_looked_up = config.surrogate_key.is_some() && config.deletes() != DeletePolicy::Hard;
        let has_catalog_key = |table: &&Table| config.key.is_none() || config.key.as_deref() == find_key(table);
        if let Some(table) = source.filter(has_catalog_key).filter(|_| can_be_looked_up) {
            self.dimensions.entry(&table.name).or_insert(Dimension { target, has_history: config.history.is_on() });
        }
        Ok(())
    }

    /// Names the targets of `tables`. It is called once, after each existing target has been recorded.
    pub fn add_new_targets(&mut self, tables: &[&'a Table]) {
        for table in tables {
            let category = self.classify_table(table);
            let prefix = match category {
                Some(TableCategory::Dimension) => "dim_",
                Some(TableCategory::Fact) => "fact_",
                _ => "",
            };
            let target_name = self.table_names.allocate(&format!("{prefix}{}", self.get_base_name(&table.name)));
            if category == Some(TableCategory::Dimension) {
                let dimension = Dimension { target: name::format_identifier(&target_name), has_history: false };
                self.dimensions.insert(&table.name, dimension);
            }
            self.target_names.insert(&table.name, target_name);
            self.sources.extend((!has_sensitive_key(table)).then_some(&table.name));
        }
    }

    pub fn loads_table(&self, table: &Table) -> bool {
        self.sources.contains(&table.name)
    }

    /// `table` must have been passed to [`Self::add_new_targets`].
    pub fn get_target_name(&self, table: &Table) -> &str {
        &self.target_names[&table.name]
    }

    /// The name of `table`, with its schema if another schema has a table of that name.
    pub fn get_base_name(&self, table: &TableName) -> String {
        if self.name_counts.get(&table.name.to_lowercase()).is_some_and(|count| *count > 1) {
            format!("{}_{}", table.schema.as_deref().unwrap_or_default(), table.name)
        } else {
            table.name.clone()
        }
    }

    /// `None` stands for a plain copy.
    pub fn classify_table(&self, table: &Table) -> Option<TableCategory> {
        if self.copy_only || has_sensitive_key(table) { None } else { self.catalog.classify_table(table) }
    }

    /// The dimension whose key `foreign_key` references.
    pub fn find_dimension(&self, foreign_key: &ForeignKey) -> Option<&Dimension> {
        self.dimensions.get(&self.catalog.find_parent(foreign_key)?.name)
    }
}

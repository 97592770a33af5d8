//! The result of planning: the model, and what is to happen to each target's table.
//!
//! Invariant: `Plan::tables` has one entry for each of `Model::targets`, in the same order.

use std::collections::BTreeMap;

use nightload_core::connector::Source;
use nightload_core::model::{Table, TableName, name};
use nightload_core::{Error, ErrorKind, Result};

use crate::config::resolve_source_prefix;
use crate::migration::SchemaMigration;
use crate::plan::renames::describe_renames;
use crate::plan::select::list_upstream;
use crate::plan::{Model, TableMetadata, Target};
use crate::sqlgen::StatementBuilder;

#[derive(Clone)]
pub struct Plan {
    pub model: Model,
    pub tables: Vec<TablePlan>,
    /// The metadata of dated replicas that are kept although no target reads them.
    pub suspended_replicas: BTreeMap<TableName, TableMetadata>,
    /// Warnings about what the next commit of metadata changes.
    pub notices: Vec<String>,
    /// The source tables as they were when this was planned.
    pub(super) sources: Vec<Table>,
}

/// What is planned for one target.
#[derive(Clone)]
pub struct TablePlan {
    pub migration: SchemaMigration,
    /// What is to be stored about the table once it is up to date.
    pub metadata: TableMetadata,
    /// The user asked to recreate it.
    pub is_replaced: bool,
}

impl Plan {
    pub fn new(model: Model, tables: Vec<TablePlan>, mut sources: Vec<Table>) -> Self {
        sources.sort_by(|left, right| left.name.cmp(&right.name));
        Self { model, tables, suspended_replicas: BTreeMap::new(), notices: Vec::new(), sources }
    }

    /// Whether the source tables still have the columns, indexes and cascades that were planned for.
    pub fn is_current(&self, source: &mut dyn Source) -> Result<bool> {
        let names: Vec<_> = self.sources.iter().map(|table| table.name.clone()).collect();
        let current_tables = source.connection().describe_tables(&names)?;
        let is_unchanged = |(current, planned): (&Option<Table>, &Table)| {
            current.as_ref().is_some_and(|current| {
                current.columns == planned.columns
                    && current.indexes == planned.indexes
                    && current.unlogged_cascades == planned.unlogged_cascades
            })
        };
        Ok(current_tables.iter().zip(&self.sources).all(is_unchanged))
    }

    /// For each target, whether one of `names` names it or its source table.
    pub fn select_targets(&self, names: &[String]) -> Result<Vec<bool>> {
        select_targets(&self.model, names)
    }

    /// The indexes of the declared targets that `names` name, or of all if it is empty.
    pub fn list_named_targets(&self, names: &[String]) -> Result<Vec<usize>> {
        let target_count = self.select_targets(names)?.len();
        let named_indexes: Vec<_> = names.iter().flat_map(|text| find_named_targets(&self.model, text)).collect();
        let is_named = |index: &usize| {
            let target = &self.model.targets[*index];
            let is_reached =
                named_indexes.contains(index) || target.list_replicas().any(|replica| named_indexes.contains(&replica));
            target.replica.is_none() && (names.is_empty() || is_reached)
        };
        Ok((0..target_count).filter(is_named).collect())
    }

    pub fn collect_warnings(&self) -> Vec<String> {
        self.model.targets.iter().flat_map(describe_renames).collect()
    }

    /// The metadata to store, by table name.
    pub fn collect_metadata(&self) -> BTreeMap<TableName, TableMetadata> {
        let metadata = self.tables.iter().map(|table| table.metadata.clone());
        self.model.list_target_names().into_iter().zip(metadata).chain(self.suspended_replicas.clone()).collect()
    }

    /// Replaces the warehouse table in `error`, which may be an internal one, by the user's table that it serves.
    pub fn add_target_context(&self, mut error: Error) -> Error {
        let Some(table) = error.table.take() else { return error };
        let is_owner =
            |target: &&Target| [&target.name, &target.get_work_table(), &target.get_shadow_table()].contains(&&*table);
        let owner = StatementBuilder::find_owner_index(&table)
            .and_then(|index| self.model.targets.get(index))
            .or_else(|| self.model.targets.iter().find(is_owner));
        match owner {
            Some(target) if target.replica.is_some() => error.add_context(&target.source),
            Some(target) => self.add_reference_hint(error, target).add_context(&target.name),
            None => error.add_context(table),
        }
    }

    /// An inferred member's key comes from another table, so an invalid value may be in no source row of `dimension`.
    fn add_reference_hint(&self, mut error: Error, dimension: &Target) -> Error {
        if error.kind != ErrorKind::InvalidData {
            return error;
        }
        let mut references = Vec::new();
        for target in &self.model.targets {
            let lookups = target.lookups.iter().filter(|lookup| !lookup.finds_day);
            for lookup in lookups.filter(|lookup| self.model.targets[lookup.dimension].name == dimension.name) {
                for (index, key_field) in lookup.on.iter().zip(dimension.list_key_fields()) {
                    let column = &target.fields[*index].column;
                    if !key_field.column.ty.can_hold(column.ty) {
                        references.push(format!("`{}` of {}", column.name, target.name));
                    }
                }
            }
        }
        if !references.is_empty() {
            error.cause +=
                &format!("; the value may be the key of an inferred member, from {}", references.join(" or "));
        }
        error
    }
}

/// An empty `names` selects every target. A derived table is selected with its replicas.
pub(super) fn select_targets(model: &Model, names: &[String]) -> Result<Vec<bool>> {
    let mut is_selected = vec![names.is_empty(); model.targets.len()];
    for text in names {
        let indexes = find_named_targets(model, text);
        if indexes.is_empty() {
            let declared = model.targets.iter().filter(|target| target.replica.is_none());
            let known_names = declared.map(|target| target.name.name.as_str());
            return Err(name::build_unknown_name_error("table in the package named", text, known_names));
        }
        let get_source_name = |index: &usize| &model.targets[*index].source.source_name;
        if let Some(other) = indexes.iter().find(|index| get_source_name(index) != get_source_name(&indexes[0])) {
            let [first, second] = [indexes[0], *other].map(|index| &model.targets[index]);
            let cause = format!("`{text}` could mean {} or {}", first.source, second.source);
            return Err(Error::setup(cause, "name the table's source, or its target with the schema"));
        }
        for index in indexes {
            let is_part = |other: &usize| *other == index || model.targets[*other].replica.is_some();
            for selected_index in list_upstream(&model.targets, index, false).into_iter().filter(is_part) {
                is_selected[selected_index] = true;
            }
        }
    }
    Ok(is_selected)
}

/// An exact match takes precedence over one that ignores case, and then a target's name over a source table's.
fn find_named_targets(model: &Model, text: &str) -> Vec<usize> {
    // Without a valid prefix, the text can be the name of a target, or of a table in any source.
    let prefixed = resolve_source_prefix(&model.sources.declared_names, text).ok().filter(|(_, rest)| *rest != text);
    let parts = name::split_qualified_name(prefixed.as_ref().map_or(text, |(_, rest)| rest));
    let comparisons: [fn(&str, &str) -> bool; 2] =
        [|left, right| left == right, |left, right| left.to_lowercase() == right.to_lowercase()];
    let name_accessors: [fn(&Target) -> &TableName; 2] = [|target| &target.name, |target| &target.source];
    for is_equal in comparisons {
        let is_match = |table: &TableName| match (parts.as_slice(), &table.schema) {
            ([name], _) => is_equal(name, &table.name),
            ([schema, name], Some(table_schema)) => is_equal(name, &table.name) && is_equal(schema, table_schema),
            _ => false,
        };
        let is_in_source = |table: &TableName| prefixed.as_ref().is_none_or(|(name, _)| table.source_name == *name);
        let is_match = |table: &TableName| is_match(table) && is_in_source(table);
        for get_name in name_accessors.into_iter().skip(usize::from(prefixed.is_some())) {
            let indexes: Vec<_> =
                (0..model.targets.len()).filter(|index| is_match(get_name(&model.targets[*index]))).collect();
            if !indexes.is_empty() {
                return indexes;
            }
        }
    }
    Vec::new()
}

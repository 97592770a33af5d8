//! A package with every name resolved: what is read, and what is kept from it.
//!
//! Invariant: once the targets are sorted, each follows the replicas and dimensions that it reads.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::tz::TimeZone;
use nightload_core::connector::CapturedTable;
use nightload_core::model::{
    CaptureMethod, Column, Conversion, DateTimeValue, Equality, Irregularity, KeyGuard, Normalizer, StableEncode,
    Table, TableName, TextComparison, Type, name,
};
use nightload_core::sql::{TableKind, join_list};

use super::bind::NamedColumns;
use super::select::{Block, list_upstream};
use super::{Clause, Expression, MetadataColumns, MetadataRole, QueryPlan};
use crate::compaction::CompactionOptions;
use crate::config::DeletePolicy;

#[derive(Debug, Clone, Default)]
pub struct Model {
    /// Each after those that it depends on.
    pub targets: Vec<Target>,
    pub captured_tables: Vec<CapturedTable>,
    /// Where nightload's own tables are.
    pub schema: String,
    /// Of source times that have no zone.
    pub zone: Option<TimeZone>,
    /// While a snapshot is built: by a target's index, the table that statements use in place of its own.
    pub shadow_tables: BTreeMap<usize, TableName>,
}

/// A warehouse table that the package keeps.
#[derive(Debug, Clone)]
pub struct Target {
    pub name: TableName,
    /// The `[[table]]` that asks for it.
    pub config_index: usize,
    pub source: TableName,
    pub origin: Origin,
    pub fields: Vec<Field>,
    /// Indexes in `fields`.
    pub key: Vec<usize>,
    /// The index of each normalized field, and of the field that it is computed from.
    pub normalized_fields: BTreeMap<usize, usize>,
    /// A `KeyGuard` has failed for the source table.
    pub has_irregular_keys: bool,
    /// Two spellings of one key value, such as of a SQLite `DATETIME`, are kept apart.
    pub checks_key_spelling: bool,
    pub deletes: DeletePolicy,
    pub history: bool,
    pub metadata_columns: MetadataColumns,
    pub open_until: Option<DateTimeValue>,
    pub keep: Option<Expression>,
    pub lookups: Vec<Lookup>,
    /// The surrogate keys that lookups to this table name in `if_null`, sorted.
    pub null_members: Vec<i64>,
    /// Warehouse columns whose source column has been renamed.
    pub renamed: Vec<String>,
    pub named_columns: NamedColumns,
    /// The warehouse columns that `add` computes.
    pub added_columns: Vec<String>,
    /// The warehouse columns that have the current value in every version.
    pub overwritten_columns: Vec<String>,
    pub before_hooks: Vec<String>,
    pub after_hooks: Vec<String>,
    /// Set for the internal copy of a source table that joins read. It holds a version for each commit.
    pub replica: Option<BaseTableReplica>,
    /// The table as the warehouse has it.
    pub existing: Option<Table>,
    /// nightload created the table, or will.
    pub is_owned: bool,
    /// A foreign key ties it to another target.
    pub is_referenced: bool,
    pub has_foreign_key: bool,
    /// A query reads a mirror of it, which must learn the keys that are written.
    pub is_mirrored: bool,
}

#[derive(Debug, Clone)]
pub enum Origin {
    /// The direct path: source changes are staged as they are.
    Read(Box<Input>),
    /// Evaluated in the warehouse, over replicas.
    Derived(QueryPlan),
    /// The table of a `query`, or one of the hidden tables that it is computed from.
    Select(Box<Block>),
}

/// Source columns that become a target's fields, one for one.
#[derive(Debug, Clone)]
pub struct Input {
    pub table: Table,
    pub columns: Vec<Column>,
    /// Empty if the table has no key; then one more field holds a hash of the row.
    pub key: Vec<usize>,
    pub capture: CaptureMethod,
    pub cursor: Option<Column>,
    pub lookback: Option<Duration>,
    /// The index in `Model::captured_tables`, if changes are logged.
    pub captured_table_index: Option<usize>,
    pub guards: Vec<KeyGuard>,
}

#[derive(Debug, Clone)]
pub struct Field {
    /// In the warehouse.
    pub column: Column,
    /// What the values are before they get there.
    pub source_column: Column,
    pub conversion: Conversion,
    /// False for a value that only a lookup reads.
    pub is_stored: bool,
    /// A change opens a new version.
    pub is_tracked: bool,
}

impl Field {
    /// The field in the warehouse's type, compared as the source compares it.
    pub fn get_compared_column(&self) -> Column {
        Column { text_comparison: self.source_column.text_comparison, ..self.column.clone() }
    }

    /// What must be taken out of a key before the warehouse's `=` agrees with the source's.
    pub fn get_key_normalization(&self) -> TextComparison {
        self.source_column.text_comparison.subtract(self.column.text_comparison)
    }
}

#[derive(Debug, Clone)]
pub struct Lookup {
    pub column: Column,
    /// An index in `Model::targets`.
    pub dimension: usize,
    /// Indexes in `Target::fields`, here and in `as_of`.
    pub on: Vec<usize>,
    pub as_of: Option<usize>,
    pub if_null: Option<i64>,
}

#[derive(Debug, Clone, Copy)]
pub struct BaseTableReplica {
    /// A join reads it as of a time, so old versions stay.
    pub is_dated: bool,
}

impl Input {
    pub fn list_key_columns(&self) -> Vec<Column> {
        self.key.iter().map(|index| self.columns[*index].clone()).collect()
    }

    /// Whether the source keeps the key unique after every write.
    pub fn enforces_key(&self) -> bool {
        // A unique index may allow several rows with NULL.
        let allows_null = |index: &usize| {
            let is_guarded = self
                .guards
                .iter()
                .any(|guard| guard.column_index == *index && guard.irregularity == Irregularity::Null);
            self.columns[*index].nullable && !self.columns[*index].identity && !is_guarded
        };
        let names: Vec<_> = self.key.iter().map(|index| self.columns[*index].name.as_str()).collect();
        self.table.enforces_unique(&names) && !self.key.iter().any(allows_null)
    }
}

impl Target {
    pub fn get_input(&self) -> Option<&Input> {
        if let Origin::Read(input) = &self.origin { Some(input) } else { None }
    }

    pub fn get_query(&self) -> Option<&QueryPlan> {
        if let Origin::Derived(query) = &self.origin { Some(query) } else { None }
    }

    pub fn get_block(&self) -> Option<&Block> {
        if let Origin::Select(block) = &self.origin { Some(block) } else { None }
    }

    pub fn get_captured_table_index(&self) -> Option<usize> {
        self.get_input()?.captured_table_index
    }

    /// Whether each run reads the table itself, because it has no log.
    pub fn is_polled(&self) -> bool {
        self.get_input().is_some_and(|input| input.captured_table_index.is_none())
    }

    pub fn get_table_kind(&self) -> TableKind {
        if self.replica.is_some() { TableKind::Auxiliary } else { TableKind::Target }
    }

    /// Its name in reports: without the schema, if that is the package's own.
    pub fn get_label(&self, model: &Model) -> String {
        if self.name.schema.as_ref() == Some(&model.schema) { self.name.name.clone() } else { self.name.to_string() }
    }

    /// The internal table that lists the future-dated rows, for a lookup with `at`.
    pub fn get_future_dated_table(&self, lookup: &Lookup, schema: &str) -> Option<TableName> {
        // With wider columns, it is another table.
        let types = join_list(self.key.iter().chain(&lookup.on), |index| self.fields[*index].column.ty.encode_stable());
        let tag = name::build_short_hash(&format!("{}/{}/{types}", self.name, lookup.column.name));
        lookup
            .as_of
            .map(|_| TableName::new(schema, format!("nightload_ahead_{}_{tag}", name::build_slug(&self.name.name))))
    }

    /// The table that a snapshot copies its rows into.
    pub fn get_work_table(&self) -> TableName {
        let slug = name::build_slug(&self.name.name);
        let hash = name::build_short_hash(&self.name.to_string());
        self.name.with_name(format!("nightload_work_{slug}_{hash}"))
    }

    /// The table in which a snapshot computes the rows of a new target, if its work table cannot become the target.
    pub fn get_shadow_table(&self) -> TableName {
        let slug = name::build_slug(&self.name.name);
        let hash = name::build_short_hash(&format!("{}/shadow", self.name));
        self.name.with_name(format!("nightload_work_{slug}_{hash}"))
    }

    /// The source columns that `at` names, in lookups and joins.
    pub fn get_time_columns(&self) -> impl Iterator<Item = &Column> {
        let of_lookups =
            self.lookups.iter().filter_map(|lookup| lookup.as_of).map(|index| &self.fields[index].source_column);
        let joins = self.get_query().into_iter().flat_map(QueryPlan::list_joins);
        of_lookups.chain(joins.filter_map(|join| join.condition.as_of.as_ref()).map(|as_of| &as_of.column))
    }

    /// The key in the package file of the expression at `clause`.
    pub fn get_config_key(&self, clause: Clause) -> String {
        match clause {
            Clause::Select(index) => {
                let key = if self.added_columns.is_empty() { "select" } else { "add" };
                format!("{key}.{}", self.fields[index].column.name)
            }
            Clause::Where => "where".to_owned(),
        }
    }

    pub fn is_dated_replica(&self) -> bool {
        self.replica.is_some_and(|replica| replica.is_dated)
    }

    pub fn is_keyless(&self) -> bool {
        self.get_input().is_some_and(|input| input.key.is_empty())
    }

    pub fn has_hooks(&self) -> bool {
        !self.before_hooks.is_empty() || !self.after_hooks.is_empty()
    }

    /// Whether the table depends on its rows as of each commit, and not only on those at the end of a batch.
    pub fn needs_commit_results(&self) -> bool {
        self.get_block().map_or_else(|| self.has_commit_dependent_settings(), |block| block.is_per_commit)
    }

    pub(super) fn has_commit_dependent_settings(&self) -> bool {
        // Soft deletes, ignored deletes and hooks see the last values of a deleted row.
        let needs_last_values = self.deletes != DeletePolicy::Hard || self.has_hooks();
        self.history || needs_last_values || self.metadata_columns.changed_at.is_some()
    }

    /// Whether the table is applied once for a whole batch, and not in parts.
    pub fn needs_whole_batch(&self) -> bool {
        self.is_mirrored
            || self.history
            || self.has_hooks()
            || !self.lookups.is_empty()
            || self.is_referenced
            || self.has_foreign_key
    }

    /// Whether a bulk load of the fields alone makes whole rows, since defaults supply the rest.
    pub fn supports_direct_load(&self) -> bool {
        let has_run_columns = self.metadata_columns.run_id.is_some()
            || self.metadata_columns.batch_id.is_some()
            || self.metadata_columns.changed_at.is_some() && self.replica.is_none();
        self.is_owned && self.get_input().is_some() && self.lookups.is_empty() && !self.has_hooks() && !has_run_columns
    }

    /// Whether each row of a new table follows from one copied row and from other tables, so that it can be filled
    /// in parts before it is published. `index` is its own in `Model::targets`.
    pub fn supports_shadow_build(&self, index: usize) -> bool {
        let has_self_lookup = self.lookups.iter().any(|lookup| lookup.dimension == index);
        let has_driving_table = self.get_input().is_some() || self.get_query().is_some();
        self.is_owned && has_driving_table && !self.has_hooks() && !has_self_lookup
    }

    pub fn list_key_fields(&self) -> impl Iterator<Item = &Field> + Clone {
        self.key.iter().map(|index| &self.fields[*index])
    }

    pub fn list_compared_key_columns(&self) -> Vec<Column> {
        self.list_key_fields().map(Field::get_compared_column).collect()
    }

    /// The index of the field that the one at `index` is normalized from, or else `index`.
    pub fn get_original_index(&self, index: usize) -> usize {
        self.normalized_fields.get(&index).copied().unwrap_or(index)
    }

    /// The key as users know it, with the original of each normalized field.
    pub fn get_natural_key(&self) -> Vec<usize> {
        self.key.iter().map(|index| self.get_original_index(*index)).collect()
    }

    /// The natural key, and then the key's normalized fields.
    pub fn list_key_indexes(&self) -> Vec<usize> {
        let normalized = self.key.iter().filter(|index| self.normalized_fields.contains_key(index));
        self.get_natural_key().into_iter().chain(normalized.copied()).collect()
    }

    /// Whether the warehouse could take two of the source's keys for one.
    pub fn merges_keys(&self) -> bool {
        self.list_key_fields()
            .any(|field| !field.column.text_comparison.subtract(field.source_column.text_comparison).is_exact())
    }

    pub fn list_field_columns(&self) -> Vec<Column> {
        self.fields.iter().map(|field| field.column.clone()).collect()
    }

    /// The columns that hold data: stored fields, then lookups.
    pub fn list_data_columns(&self) -> impl Iterator<Item = &Column> + Clone {
        let stored = self.fields.iter().filter(|field| field.is_stored).map(|field| &field.column);
        stored.chain(self.lookups.iter().map(|lookup| &lookup.column))
    }

    /// Every column, in the order of a table that nightload creates.
    pub fn list_columns(&self) -> Vec<Column> {
        let others = self
            .metadata_columns
            .iter()
            .filter(|(role, _)| *role != MetadataRole::SurrogateKey)
            .map(|(_, column)| column);
        self.metadata_columns.surrogate_key.iter().chain(self.list_data_columns()).chain(others).cloned().collect()
    }

    /// The replicas and dimensions that it reads.
    pub fn list_dependencies(&self) -> impl Iterator<Item = usize> {
        self.list_replicas().chain(self.lookups.iter().map(|lookup| lookup.dimension))
    }

    /// The targets whose rows it is computed from. For a block, those include other blocks and mirrored targets.
    pub fn list_replicas(&self) -> impl Iterator<Item = usize> {
        let scanned = self.get_query().into_iter().flat_map(QueryPlan::list_scans).map(|(_, scan)| scan.replica);
        scanned.chain(self.get_block().into_iter().flat_map(|block| block.operation.list_inputs()))
    }
}

impl Model {
    pub fn list_target_names(&self) -> Vec<TableName> {
        self.targets.iter().map(|target| target.name.clone()).collect()
    }

    /// Whether the target at `index` is a replica whose readers all need only the net change of a batch.
    pub fn is_net_replica(&self, index: usize) -> bool {
        let mut readers = self.targets.iter().filter(|target| target.list_replicas().any(|replica| replica == index));
        let is_undated = self.targets[index].replica.is_some_and(|replica| !replica.is_dated);
        is_undated && !readers.any(Target::needs_commit_results)
    }

    /// How a target's logged changes are compacted.
    pub fn build_compaction_options(&self, target: &Target) -> Option<CompactionOptions> {
        let input = target.get_input()?;
        let logged = &self.captured_tables[input.captured_table_index?].columns;
        let find_index = |column: &Column| logged.iter().position(|logged| logged.name == column.name);
        let mut columns = input.columns.clone();
        if target.is_keyless() {
            columns.push(Column::new(&target.fields[target.key[0]].source_column.name, Type::Uuid));
        }
        for index in target.key.iter().copied() {
            if let Some(ty) = target.get_parsed_key_type(index) {
                columns[index].equality = Equality::Parsed(ty);
            }
        }
        Some(CompactionOptions {
            source: target.source.clone(),
            columns,
            normalizer: Normalizer::new(&input.columns),
            guards: input.guards.clone(),
            natural_key: target.get_natural_key(),
            is_keyless: target.is_keyless(),
            projection: (input.columns != *logged || target.is_keyless())
                .then(|| input.columns.iter().filter_map(find_index).collect()),
            key: target.key.clone(),
            keeps_versions: target.history,
            tracked_columns: (target.fields.iter().enumerate())
                .map(|(index, field)| field.is_stored && field.is_tracked || target.key.contains(&index))
                .collect(),
            ignores_deletes: target.deletes == DeletePolicy::Ignore,
            has_weak_key: target.has_weak_key(),
        })
    }

    /// The targets through which `target` reads the source: itself, or those that it is computed from at any depth.
    pub fn list_source_readers<'m>(&'m self, target: &'m Target) -> impl Iterator<Item = &'m Target> {
        let upstream = target.list_replicas().flat_map(|input| list_upstream(&self.targets, input, true));
        upstream.map(|index| &self.targets[index]).chain([target]).filter(|reader| reader.get_input().is_some())
    }

    /// Every source table that is read, once.
    pub fn list_source_tables(&self) -> Vec<&Table> {
        let mut tables: Vec<_> = self.targets.iter().filter_map(Target::get_input).map(|input| &input.table).collect();
        tables.sort_by_key(|table| &table.name);
        tables.dedup_by_key(|table| &table.name);
        tables
    }
}

//! Lowers `join`, `where` and `select` to a query plan, and builds the replicas that its scans read.
//!
//! Invariant: all targets share one replica for each source table, key and capture method. It has only the columns
//! that are read, and those whose old versions are still needed.

use nightload_core::Result;
use nightload_core::model::{Column, Conversion, DateTimeValue, StableEncode, TableName, Value, name};

use super::joins::BoundJoin;
use super::scope::BASE_ALIAS;
use super::table::{build_row_hash_field, create_plain_target};
use super::{Binder, find_column_indexes};
use crate::config::DeletePolicy;
use crate::plan::model::{BaseTableReplica, Field};
use crate::plan::select::{ROW_HASH_COLUMN, SourceUse};
use crate::plan::{ColumnReference, Expression, Input, MetadataColumns, MetadataRole, QueryPlan, Scan, Target};

/// What the queries that are bound so far need of one replica.
struct ReplicaRequirements {
    /// Its columns are those that are read.
    input: Input,
    /// The first `[[table]]` that reads it.
    config_index: usize,
    is_dated: bool,
    /// The columns that hold another table's key, and get an index.
    join_columns: Vec<Column>,
}

pub struct ReplicaSet {
    /// The index in `Model::targets` of the first replica.
    first_index: usize,
    replicas: Vec<ReplicaRequirements>,
}

impl ReplicaSet {
    pub fn new(first_index: usize) -> Self {
        Self { first_index, replicas: Vec::new() }
    }

    /// Builds the query plan of one `[[table]]`, and records what it needs of each replica.
    pub fn lower_query(
        &mut self,
        config_index: usize,
        base: Input,
        joins: Vec<BoundJoin>,
        predicate: Option<Expression>,
        values: Vec<Expression>,
    ) -> QueryPlan {
        let base = Scan { alias: BASE_ALIAS.to_owned(), replica: self.register_replica(config_index, base) };
        let mut joined_scans = Vec::new();
        for BoundJoin { alias, input, condition } in joins {
            let replica = self.register_replica(config_index, input);
            self.replicas[replica - self.first_index].is_dated |= condition.as_of.is_some();
            joined_scans.push((Scan { alias, replica }, condition));
        }
        let query = QueryPlan::lower(base, joined_scans, predicate, values);
        let expression_reads = query.list_expressions().flat_map(|(_, expression)| &expression.reads);
        for reference in expression_reads.chain(query.list_join_columns()) {
            self.get_requirements(&query, reference).input.columns.push(reference.column.clone());
        }
        for reference in query.list_joins().flat_map(|join| &join.condition.on) {
            self.get_requirements(&query, reference).join_columns.push(reference.column.clone());
        }
        query
    }

    /// Records what queries need of a source table, and returns the index in `Model::targets` of its replica.
    pub fn register_source(&mut self, source: SourceUse) -> usize {
        let index = self.register_replica(source.config_index, source.input);
        let requirements = &mut self.replicas[index - self.first_index];
        requirements.input.columns.extend(source.columns);
        requirements.join_columns.extend(source.indexed_columns);
        if requirements.input.columns.is_empty() {
            // Rows that have no key and are only counted still need a column to be read.
            requirements.input.columns.extend(requirements.input.table.columns.first().cloned());
        }
        index
    }

    /// Returns the index in `Model::targets` of the replica for `input`.
    fn register_replica(&mut self, config_index: usize, input: Input) -> usize {
        let identity = encode_identity(&input);
        let known = self.replicas.iter().position(|replica| encode_identity(&replica.input) == identity);
        let index = known.unwrap_or(self.replicas.len());
        if known.is_none() {
            self.replicas.push(ReplicaRequirements { input, config_index, is_dated: false, join_columns: Vec::new() });
        }
        self.first_index + index
    }

    fn get_requirements(&mut self, query: &QueryPlan, reference: &ColumnReference) -> &mut ReplicaRequirements {
        &mut self.replicas[query.get_replica(reference) - self.first_index]
    }
}

impl Binder<'_> {
    pub(super) fn build_replicas(&self, set: ReplicaSet) -> Result<Vec<Target>> {
        set.replicas.into_iter().map(|requirements| self.build_replica(requirements)).collect()
    }

    fn build_replica(&self, requirements: ReplicaRequirements) -> Result<Target> {
        let ReplicaRequirements { input, config_index, is_dated, join_columns } = requirements;
        let name = self.choose_replica_name(&input);

        // An edit that is undone later must find the old versions, with every column that they had.
        let retained = self.table_metadata.get(&name).filter(|stored| stored.has_versions_for(self.warehouse_tables));
        let is_needed = |column: &&Column| {
            let mut retained_columns = retained.iter().flat_map(|stored| &stored.columns);
            input.columns.contains(column) || retained_columns.any(|stored| stored.source == column.name)
        };
        let columns: Vec<_> = input.table.columns.iter().filter(is_needed).cloned().collect();
        let key = find_column_indexes(&input.list_key_columns(), &columns);
        let mut fields = Vec::new();
        for (index, source_column) in columns.iter().enumerate() {
            let is_key = key.contains(&index);
            let is_indexed = is_key || join_columns.contains(source_column);
            fields.push(Field {
                column: Column { nullable: !is_key, ..self.dialect.map_column(source_column, is_indexed) },
                source_column: source_column.clone(),
                conversion: Conversion::Exact,
                is_stored: true,
                is_tracked: true,
            });
        }
        if key.is_empty() {
            return self.build_keyless_replica(create_plain_target(
                name,
                config_index,
                Input { columns, key, ..input },
                fields,
            ));
        }
        Ok(Target {
            deletes: DeletePolicy::Soft,
            history: true,
            metadata_columns: self.build_replica_metadata_columns()?,
            replica: Some(BaseTableReplica { is_dated: is_dated || retained.is_some() }),
            ..create_plain_target(name, config_index, Input { columns, key, ..input }, fields)
        })
    }

    /// A replica keeps its name, and so its rows, when its source table is renamed.
    fn choose_replica_name(&self, input: &Input) -> TableName {
        let build_name = |source: &TableName| {
            let slug = name::build_slug(&source.name);
            let hash = name::build_short_hash(&format!("{}/{}", self.package.name, encode_identity_as(source, input)));
            TableName::new(self.warehouse_schema, format!("nightload_mirror_{slug}_{hash}"))
        };
        let source = &input.table.name;
        let renamed = self.table_metadata.iter().find(|(name, stored)| {
            stored.source == *source && stored.original_source.as_ref().is_some_and(|old| build_name(old) == **name)
        });
        if let Some((name, _)) = renamed {
            return name.clone();
        }
        let name = build_name(source);
        let is_taken = self.table_metadata.get(&name).is_some_and(|stored| stored.source != *source);
        if is_taken { build_name(&source.with_name(format!("{}_2", source.name))) } else { name }
    }

    /// Such a replica is a plain copy, with no versions. Only the mirror of a query reads it.
    fn build_keyless_replica(&self, mut target: Target) -> Result<Target> {
        target.key = vec![target.fields.len()];
        target.fields.push(build_row_hash_field(self.dialect, ROW_HASH_COLUMN)?);
        Ok(Target { replica: Some(BaseTableReplica { is_dated: false }), ..target })
    }

    pub(super) fn build_replica_metadata_columns(&self) -> Result<MetadataColumns> {
        let build_column = |role: MetadataRole| role.build_column(self.dialect, &format!("nightload_{role}"), None);
        let mut changed_at = build_column(MetadataRole::ChangedAt)?;
        let min_time = Value::Instant(DateTimeValue::MIN_VALID_FROM);
        changed_at.default = Some(self.dialect.render_literal(min_time, &changed_at)?);
        Ok(MetadataColumns {
            valid_from: Some(build_column(MetadataRole::ValidFrom)?),
            valid_to: Some(build_column(MetadataRole::ValidTo)?),
            is_deleted: Some(build_column(MetadataRole::IsDeleted)?),
            changed_at: Some(changed_at),
            ..MetadataColumns::default()
        })
    }
}

fn encode_identity(input: &Input) -> String {
    encode_identity_as(&input.table.name, input)
}

/// Its hash is part of the replica's table name, so the encoding must not change.
fn encode_identity_as(source: &TableName, input: &Input) -> String {
    let key_names: Vec<_> = input.key.iter().map(|index| &input.columns[*index].name).collect();
    format!("{source}/{}/{}", key_names.encode_stable(), input.capture)
}

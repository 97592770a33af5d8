//! Binds the tables that have a `query`, and adds their hidden blocks to the targets.
//!
//! Invariant: a table that needs each commit has all its blocks evaluated per commit, or else has each commit that
//! changes its inputs applied as a batch of its own.

use std::collections::{BTreeMap, HashMap};

use nightload_core::model::{CaptureMethod, Column, TableName, name};
use nightload_core::sql::FunctionKind;
use nightload_core::{Error, Result};

use super::lookups::validate_dimension;
use super::normalized::find_field;
use super::replicas::ReplicaSet;
use super::table::create_unbound_target;
use super::{Binder, PackageIndex};
use crate::config::{DeletePolicy, HistorySetting, LookupConfig};
use crate::plan::model::BaseTableReplica;
use crate::plan::select::{
    BlockTable, DescribeQuery, Emitter, LoweredQueries, Operation, QueryCatalog, SourceUse, list_upstream,
    lower_queries,
};
use crate::plan::{Input, Lookup, MetadataRole, Origin, QueryText, Target};

impl Binder<'_> {
    /// Lowers `texts`. `targets` has the target of each `[[table]]`, as it is bound without any query.
    pub fn lower_queries(
        &self,
        texts: &BTreeMap<usize, QueryText>,
        function_kinds: &HashMap<String, FunctionKind>,
        targets: &[Target],
        describe_query: &mut DescribeQuery<'_>,
    ) -> Result<LoweredQueries> {
        let names: Vec<_> = targets.iter().map(|target| target.name.clone()).collect();
        let package_index = self.index_package(&names);
        let mut inputs = HashMap::new();
        for (config_index, text) in texts {
            for (table_name, _) in &text.source_tables {
                let Some(source) = self.sources.get(table_name) else { continue };
                let input = self.bind_joined_input(*config_index, source, &package_index).map(|mut input| {
                    // Unlike a join, a query can read a table that has no key, from the log too.
                    let inherits_log = !package_index.tables_by_source.contains_key(&source.name) && !source.is_view;
                    if inherits_log && self.get_config(*config_index).capture == CaptureMethod::Cdc {
                        input.capture = CaptureMethod::Cdc;
                    }
                    input
                });
                let input: Option<Input> = self.diagnostics.collect_error(*config_index, input);
                inputs.extend(input.map(|input| ((*config_index, table_name.clone()), input)));
            }
        }
        let catalog = QueryCatalog {
            package: self.package,
            dialect: self.dialect,
            diagnostics: self.diagnostics,
            declared_types: self.declared_types,
            texts,
            function_kinds,
            targets,
            dimensions: &package_index.dimensions,
            inputs: &inputs,
            warehouse_schema: self.warehouse_schema,
        };
        let mut queries = lower_queries(&catalog, describe_query)?;
        queries.shared_copies = self.list_shared_copies(targets, &queries, &package_index);
        Ok(queries)
    }

    /// The target of a query, with only what does not depend on its text.
    pub(super) fn bind_query_settings(&self, config_index: usize, package_index: &PackageIndex<'_>) -> Result<Target> {
        let config = self.get_config(config_index);
        let name = package_index.targets.names[config_index].clone();
        Ok(Target {
            source: name.clone(),
            history: config.history.is_on(),
            open_until: config.open_until.map(|time| time.0),
            metadata_columns: self.bind_metadata_columns(config_index, package_index)?,
            ..create_unbound_target(name, config_index)
        })
    }

    /// Completes the targets of the queries, and appends the replicas and then the hidden blocks.
    pub(super) fn bind_queries(
        &self,
        targets: &mut Vec<Target>,
        package_index: &PackageIndex<'_>,
        replicas: ReplicaSet,
    ) -> Result<()> {
        let mut per_commit_queries = Vec::new();
        for (index, target) in targets.iter_mut().enumerate() {
            let Some(root) = self.queries.find_root(index) else { continue };
            root.apply_to(target, self.get_config(index));
            per_commit_queries.extend(target.has_commit_dependent_settings().then_some(index));
        }
        let emitter = Emitter::new(self.dialect, self.queries);
        let replica_indexes = self.bind_replicas(targets, replicas, emitter.list_sources(&per_commit_queries))?;
        let build_name = |fingerprint: &str| {
            let package_hash = name::build_short_hash(&self.package.name);
            TableName::new(self.warehouse_schema, format!("nightload_block_{package_hash}_{fingerprint}"))
        };
        let names = targets.iter().map(|target| target.name.clone()).collect();
        let (roots, hidden) = emitter.emit_blocks(names, &replica_indexes, build_name);
        for table in hidden {
            let source = targets[table.config_index].name.clone();
            targets.push(self.build_hidden_block(table, source)?);
        }
        let root_indexes: Vec<_> = roots.iter().map(|table| table.config_index).collect();
        for table in roots {
            self.complete_query_target(&mut targets[table.config_index], table, package_index);
        }
        for index in 0..targets.len() {
            if let Some(Operation::Mirror { input, .. }) = targets[index].get_block().map(|block| &block.operation) {
                let input = *input;
                targets[input].is_mirrored = true;
            }
        }
        for index in root_indexes {
            let result = self.request_commits(targets, index);
            self.diagnostics.collect_error(index, result);
        }
        Ok(())
    }

    /// Appends the replicas to `targets`, and returns the index of the target that stands for each of `sources`.
    fn bind_replicas(
        &self,
        targets: &mut Vec<Target>,
        mut replicas: ReplicaSet,
        sources: Vec<SourceUse>,
    ) -> Result<Vec<usize>> {
        let mut indexes = Vec::new();
        let mut digests = Vec::new();
        for mut source in sources {
            if let Some(config_index) = source.shared_copy {
                indexes.push(config_index);
                continue;
            }
            let rules = std::mem::take(&mut source.digests);
            let index = replicas.register_source(source);
            digests.extend(rules.into_iter().map(|rule| (index, rule)));
            indexes.push(index);
        }
        targets.extend(self.build_replicas(replicas)?);
        for (index, rule) in digests {
            if let Some(field_index) = find_field(&targets[index], &rule.source) {
                self.add_field(targets, index, field_index, rule);
            }
        }
        Ok(indexes)
    }

    fn build_hidden_block(&self, table: BlockTable, source: TableName) -> Result<Target> {
        Ok(Target {
            source,
            origin: Origin::Select(Box::new(table.block)),
            fields: table.fields,
            key: table.key,
            deletes: DeletePolicy::Soft,
            history: true,
            metadata_columns: self.build_replica_metadata_columns()?,
            replica: Some(BaseTableReplica { is_dated: false }),
            ..create_unbound_target(table.name, table.config_index)
        })
    }

    fn complete_query_target(&self, target: &mut Target, table: BlockTable, package_index: &PackageIndex<'_>) {
        let config_index = table.config_index;
        let config = self.get_config(config_index);
        let value_count = table.block.value_count;
        target.origin = Origin::Select(Box::new(table.block));
        if let HistorySetting::Of(tracked_names) = &config.history {
            let indexes =
                tracked_names.iter().map(|name| find_output(target, value_count, name)).collect::<Result<Vec<_>>>();
            let indexes = indexes.and_then(|indexes| match indexes.is_empty() {
                true => Err(Error::setup("`history` lists no columns", "name some, or write true or false")),
                false => Ok(indexes),
            });
            let indexes = self.collect_error(config_index, "history", indexes).unwrap_or_default();
            for (index, field) in target.fields.iter_mut().enumerate() {
                field.is_tracked = indexes.contains(&index);
            }
        }
        for (column_name, lookup) in &config.lookup {
            let bound = self.bind_query_lookup(target, value_count, column_name, lookup, package_index);
            target.lookups.extend(self.collect_error(config_index, &format!("lookup.{column_name}"), bound));
        }
        self.diagnostics.collect_error(config_index, self.require_distinct_names(target));
    }

    fn bind_query_lookup(
        &self,
        target: &mut Target,
        value_count: usize,
        column_name: &str,
        lookup: &LookupConfig,
        package_index: &PackageIndex<'_>,
    ) -> Result<Lookup> {
        let dimension = self.resolve_dimension(&lookup.dimension, &package_index.targets)?;
        validate_dimension(&package_index.targets.names[dimension], self.get_config(dimension), lookup)?;
        let on = lookup.on.iter().map(|text| find_output(target, value_count, text)).collect::<Result<Vec<_>>>()?;
        let as_of = lookup.at.as_deref().map(|text| find_output(target, value_count, text)).transpose()?;
        if let Some(column) = as_of.map(|index| &target.fields[index].source_column).filter(|column| !column.is_time())
        {
            return Err(Error::setup(format!("`{}` is not a date or time", column.name), "name a column that is"));
        }
        for index in &on {
            let column = &mut target.fields[*index].column;
            *column = Column { nullable: column.nullable, ..self.dialect.map_column(column, true) };
        }
        let column = Column::new(name::unquote_identifier(column_name), MetadataRole::Lookup.get_type());
        Ok(Lookup {
            column: self.dialect.map_column(&column, true),
            dimension,
            on,
            as_of,
            if_null: lookup.if_null,
            finds_day: false,
        })
    }

    /// Has the query at `index` evaluated as of each commit, if its table needs that.
    fn request_commits(&self, targets: &mut [Target], index: usize) -> Result<()> {
        let target = &targets[index];
        if !target.has_commit_dependent_settings() {
            return Ok(());
        }
        let mut own_indexes = list_upstream(targets, index, false);
        own_indexes.retain(|other| *other == index || targets[*other].replica.is_some());
        let blocks: Vec<_> = own_indexes.iter().filter_map(|other| targets[*other].get_block()).collect();
        if let Some(reason) = blocks.iter().find_map(|block| block.recompute_reason.as_ref()).filter(|_| target.history)
        {
            let cause = format!("{} cannot have `history`: it is recomputed, since {reason}", target.name);
            let remedy = "remove `history`, or rewrite that part of the query";
            return Err(self.package.locate_table(index).build_error("history", cause, remedy));
        }
        let is_per_commit = !blocks
            .iter()
            .any(|block| block.is_evaluated_whole() || matches!(block.operation, Operation::Mirror { .. }));
        // Steps alone leave nothing in the table that depends on the schedule.
        let stores_commits =
            target.history || target.deletes != DeletePolicy::Hard || target.metadata_columns.changed_at.is_some();
        for other in own_indexes {
            if let Origin::Select(block) = &mut targets[other].origin {
                block.is_per_commit |= is_per_commit;
                block.ends_batch_at_commit |= other == index && stores_commits && !is_per_commit;
            }
        }
        Ok(())
    }
}

/// The index of the output column that `text` names, among the first `value_count` fields.
fn find_output(target: &Target, value_count: usize, text: &str) -> Result<usize> {
    name::require_name(
        "output column",
        text,
        target.fields[..value_count].iter().map(|field| field.column.name.as_str()),
    )
}

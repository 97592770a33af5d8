//! Finds what a table name in FROM means: a CTE, a source table, or another target by `ref`.
//!
//! Invariant: a source table has the columns that a plain copy of it has, and a `ref` has its target's live rows.

use nightload_core::model::{Column, Conversion, Equality, NormalForm, Normalization, TableName, name};
use nightload_core::sql::{Dialect, join_list};
use sqlparser::ast::{Ident, Spanned, TableFactor};

use super::types::get_column_name;
use super::{Ctes, Failure, Lowered, Lowerer, Relation, unsupported};
use crate::config::{DeletePolicy, ErrorPolicy};
use crate::plan::model::Field;
use crate::plan::select::graph::{ColumnOrigin, ComparisonKey, Definition, Join, MirrorInput, NodeColumn};
use crate::plan::select::layout::ROW_HASH_COLUMN;
use crate::plan::select::source_type::SourceType;
use crate::plan::seventh_digit::list_copied_columns;
use crate::plan::{Input, MetadataRole, Target, get_ref_name};

impl Lowerer<'_> {
    /// Returns the table with its default alias; `None` if `factor` is no table that nightload knows.
    pub(super) fn find_table(&mut self, factor: &TableFactor, ctes: &Ctes) -> Lowered<Option<(Relation, Ident)>> {
        let TableFactor::Table { name, args, .. } = factor else { return Ok(None) };
        if let Some(text) = get_ref_name(factor) {
            let config_index = self.resolve_ref(&text, name.span().start.line)?;
            self.get_named_inputs().references.insert(config_index);
            let alias = Ident::new(&self.catalog.targets[config_index].name.name);
            return Ok(Some((self.read_target(config_index, name.span().start.line)?, alias)));
        }
        let Some(last_part) = name.0.last().and_then(|part| part.as_ident()).filter(|_| args.is_none()) else {
            return Ok(None);
        };
        let cte = ctes
            .iter()
            .rev()
            .find(|(cte_name, _)| name.0.len() == 1 && cte_name.eq_ignore_ascii_case(&last_part.value));
        let relation = match (cte, self.catalog.inputs.get(&(self.get_config_index(), name.to_string()))) {
            (Some((_, Some(relation))), _) => self.copy_relation(relation)?,
            (Some((_, None)), _) => return unsupported("a recursive CTE"),
            (None, Some(input)) => {
                self.get_named_inputs().sources.insert(input.table.name.clone());
                self.read_source(input)?
            }
            (None, None) => return Ok(None),
        };
        Ok(Some((relation, last_part.clone())))
    }

    fn copy_relation(&mut self, relation: &Relation) -> Lowered<Relation> {
        let branches = relation.branches.iter().map(|join| self.copy_join(join)).collect::<Lowered<_>>()?;
        Ok(Relation { branches, names: relation.names.clone() })
    }

    fn read_source(&mut self, input: &Input) -> Lowered<Relation> {
        let identity = (input.table.name.clone(), input.capture.to_string());
        let node = match self.source_nodes.get(&identity) {
            Some(node) => *node,
            None => self.add_source(input)?,
        };
        self.source_nodes.insert(identity, node);
        let columns = self.graph.nodes[node].columns.clone();
        let digest_count = columns.iter().filter(|typed| typed.comparison_key.is_some()).count();
        let mut names: Vec<_> = columns.iter().map(|typed| typed.column.name.clone()).collect();
        names.truncate(columns.len() - digest_count);
        let mut join = self.scan_node(node);
        join.values.truncate(names.len());
        if input.key.is_empty() {
            join = self.add_mirror(MirrorInput::Keyless(node), columns, 1, false)?;
            join.values.remove(0);
            names.remove(0);
        }
        Ok(Relation { branches: vec![join], names })
    }

    /// A table without a key has the hash of its row as its first column. In any other, digests are the last columns.
    fn add_source(&mut self, input: &Input) -> Lowered<usize> {
        let dialect = self.catalog.dialect;
        let key_columns = input.list_key_columns();
        let (mut columns, mut origins, mut key) = (Vec::new(), Vec::new(), Vec::new());
        if key_columns.is_empty() {
            let hash = dialect.map_column(&Column::new(ROW_HASH_COLUMN, MetadataRole::RowHash.get_type()), true);
            columns.push(NodeColumn::from(Column { nullable: false, ..hash }));
            origins.push(None);
        }
        for (index, source) in input.table.columns.iter().enumerate() {
            let is_key = key_columns.iter().any(|column| column.name == source.name);
            let is_primary = is_key && input.table.primary_key().is_some_and(|names| names.contains(&source.name));
            for column in list_copied_columns(dialect, source, is_key) {
                key.extend(is_key.then_some(columns.len()));
                let nullable = !(is_primary && (!source.nullable || source.identity));
                let source_type = SourceType::classify(source, &column);
                columns.push(NodeColumn { source_type, ..Column { nullable, ..column }.into() });
                origins.push(Some(ColumnOrigin { index, normalization: None }));
            }
        }
        if !key.is_empty() {
            add_digest_columns(dialect, &mut columns, &mut origins);
        }
        for index in &mut key {
            *index = columns[*index].comparison_key.map_or(*index, |digest| digest.index);
        }
        let definition = Definition::Source { input: Box::new(input.clone()), origins };
        Ok(self.add_node(definition, columns, Some(key).filter(|key| !key.is_empty()), None)?.scans[0].node)
    }

    /// The first `key_count` of `columns` are those by which the input's changed rows are found.
    fn add_mirror(
        &mut self,
        input: MirrorInput,
        mut columns: Vec<NodeColumn>,
        key_count: usize,
        is_unique: bool,
    ) -> Lowered<Join> {
        let rename = |(index, typed): (usize, &mut NodeColumn)| {
            std::mem::replace(&mut typed.column.name, get_column_name(index))
        };
        let names = columns.iter_mut().enumerate().map(rename).collect();
        let key = is_unique.then(|| (0..key_count).collect());
        self.add_node(Definition::Mirror { input, columns: names, key_count }, columns, key, None)
    }

    fn resolve_ref(&self, text: &str, line: u64) -> Lowered<usize> {
        let names: Vec<_> = self.catalog.targets.iter().map(|target| target.name.clone()).collect();
        let find_index = || {
            let requested = TableName::parse(text, self.catalog.warehouse_schema)?;
            match requested.find_in(&names)?.and_then(|found| names.iter().position(|name| name == found)) {
                Some(index) => Ok(index),
                None => name::require_name("target", text.trim(), names.iter().map(|name| name.name.as_str())),
            }
        };
        find_index().map_err(|error| Failure::Invalid(self.locate_error(line, error)))
    }

    fn read_target(&mut self, config_index: usize, line: u64) -> Lowered<Relation> {
        let catalog = self.catalog;
        if let Some(start) = self.open_queries.iter().position(|open| *open == config_index) {
            let cycle = join_list(&self.open_queries[start..], |index| catalog.targets[*index].name.to_string());
            return self.reject(line, format!("the refs of {cycle} form a cycle"), "remove one of those refs");
        }
        let config = catalog.package.tables[config_index].get_ref();
        let mut target = catalog.targets[config_index].clone();
        let mut relation = None;
        if config.query.is_some() {
            self.lower_table(config_index).map_err(Failure::Connection)?;
            let root = self.roots.get(&config_index).and_then(Option::as_ref).ok_or(Failure::Reported)?;
            root.apply_to(&mut target, config);
            relation = Some(root.relation.clone());
        } else if target.fields.is_empty() {
            return Err(Failure::Reported);
        }

        let lookup_column = |name: &String| {
            catalog
                .dialect
                .map_column(&Column::new(name::unquote_identifier(name), MetadataRole::Lookup.get_type()), true)
        };
        let metadata_columns = target.metadata_columns.iter().map(|(_, column)| column.clone());
        let mut added_columns: Vec<_> = config.lookup.keys().map(lookup_column).chain(metadata_columns).collect();
        added_columns.retain(|column| self.get_mentions().has_column(&column.name));
        let may_lack_rows = catalog.package.get_error_policy(config_index) == ErrorPolicy::Quarantine;
        // The rows that a target is computed from have each commit, and need no second copy.
        let equals_input = target.deletes != DeletePolicy::Ignore && config.keep.is_none() && !target.has_hooks();
        match relation {
            _ if !equals_input || may_lack_rows || !added_columns.is_empty() => {
                self.read_mirror(&target, added_columns)
            }
            Some(relation) => self.copy_relation(&relation),
            None => match self.read_copied_source(&target)? {
                Some(relation) => Ok(relation),
                None => self.read_mirror(&target, added_columns),
            },
        }
    }

    /// `None` unless each column of `target` is that of its source table.
    fn read_copied_source(&mut self, target: &Target) -> Lowered<Option<Relation>> {
        let Some(input) = target.get_input() else { return Ok(None) };
        let fields: Vec<_> = list_visible_fields(target, target.is_keyless()).collect();
        if fields.iter().any(|field| field.conversion != Conversion::Exact) {
            return Ok(None);
        }
        let key_columns: Vec<_> = input.key.iter().map(|index| input.columns[*index].clone()).collect();
        let key = (0..key_columns.len()).collect();
        let mut relation =
            self.read_source(&Input { columns: key_columns, key, guards: Vec::new(), ..input.clone() })?;
        let source_values = &relation.branches[0].values;
        let find_value = |field: &&Field| {
            relation
                .names
                .iter()
                .position(|name| *name == field.source_column.name)
                .map(|index| source_values[index].clone())
        };
        let Some(values) = fields.iter().map(find_value).collect() else { return Ok(None) };
        relation.branches[0].values = values;
        relation.names = fields.iter().map(|field| field.column.name.clone()).collect();
        Ok(Some(relation))
    }

    fn read_mirror(&mut self, target: &Target, added_columns: Vec<Column>) -> Lowered<Relation> {
        // The target of a query has its fields here, and not yet its origin.
        let is_query = self.roots.contains_key(&target.config_index);
        let has_row_hash = !is_query && target.is_keyless();
        let describe_field = |field: &Field| {
            let is_key = target.list_key_fields().any(|key| key.column.name == field.column.name);
            let nullable = !is_key || is_query && field.source_column.nullable;
            let column = Column { nullable, ..field.column.copy_without_constraints(&field.column.name) };
            let source_type = match self.roots.get(&target.config_index).and_then(Option::as_ref) {
                Some(root) => {
                    let mut outputs = self.graph.nodes[root.node].columns.iter();
                    outputs.find(|typed| typed.column.name == column.name).and_then(|typed| typed.source_type.clone())
                }
                None => SourceType::classify(&field.source_column, &field.column),
            };
            NodeColumn { source_type: source_type.filter(|_| !field.conversion.is_declared()), ..column.into() }
        };
        let mut columns: Vec<_> = target.list_key_fields().map(describe_field).collect();
        let added = added_columns.iter().map(|column| NodeColumn::from(column.copy_without_constraints(&column.name)));
        let mut names = Vec::new();
        let mut indexes = Vec::new();
        for typed in list_visible_fields(target, has_row_hash).map(describe_field).chain(added) {
            let known_index = columns.iter().position(|known| known.column.name == typed.column.name);
            indexes.push(known_index.unwrap_or(columns.len()));
            names.push(typed.column.name.clone());
            columns.extend(known_index.is_none().then_some(typed));
        }
        let is_unique = !has_row_hash && target.list_key_fields().all(|field| field.get_key_normalization().is_exact());
        let mut join =
            self.add_mirror(MirrorInput::Target(target.config_index), columns, target.key.len(), is_unique)?;
        join.values = indexes.into_iter().map(|index| join.values[index].clone()).collect();
        Ok(Relation { branches: vec![join], names })
    }
}

/// Appends a digest for each collated column, unless only the source can evaluate its collation.
fn add_digest_columns(dialect: &dyn Dialect, columns: &mut Vec<NodeColumn>, origins: &mut Vec<Option<ColumnOrigin>>) {
    for index in 0..columns.len() {
        let Some(SourceType::CollatedText(collation)) = &columns[index].source_type else { continue };
        let source = collation.source.clone();
        if matches!(source.equality, Equality::Unsupported(_) | Equality::PrimaryKey(_)) {
            continue;
        }
        // For a primary key, this is the column by which the replica is keyed anyway.
        let nullable = columns[index].column.nullable;
        let form = if nullable { NormalForm::ReferenceDigest } else { NormalForm::KeyDigest };
        let rule = Normalization { key: source.clone(), source, form };
        columns[index].comparison_key = Some(ComparisonKey { index: columns.len(), is_digest: true });
        columns.push(Column { nullable, ..dialect.map_column(&rule.clone().into_column(), true) }.into());
        origins.push(origins[index].clone().map(|origin| ColumnOrigin { normalization: Some(rule), ..origin }));
    }
}

/// The stored fields without those that nightload adds.
fn list_visible_fields(target: &Target, has_row_hash: bool) -> impl Iterator<Item = &Field> {
    let is_row_hash = move |index: usize| has_row_hash && target.key.contains(&index);
    let fields = target.fields.iter().enumerate().filter(move |(index, _)| !is_row_hash(*index));
    fields.map(|(_, field)| field).filter(|field| field.is_stored && !field.column.name.starts_with("nightload_"))
}

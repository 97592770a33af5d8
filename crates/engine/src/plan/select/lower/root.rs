//! The last node of a query, which is the user's table: its names, declared types and key.
//!
//! Invariant: a table with history, flagged or kept rows, or lookups to it has a key among the query's own columns.

use nightload_core::Error;
use nightload_core::model::{Column, name};
use nightload_core::sql::join_list;
use sqlparser::ast::{Expr, Query};

use super::{Failure, Lowered, Lowerer, Relation};
use crate::config::{DeletePolicy, TableConfig};
use crate::plan::Target;
use crate::plan::clock_literals::mask_clock_literals;
use crate::plan::select::block::NamedInputs;
use crate::plan::select::expr::build_template;
use crate::plan::select::graph::{Definition, Join};
use crate::plan::select::layout::Layout;

pub struct Root {
    pub node: usize,
    pub layout: Layout,
    pub has_derived_key: bool,
    pub duplicate_key_error: Error,
    pub named_inputs: NamedInputs,
    is_multiset: bool,
    pub(super) relation: Relation,
}

impl Root {
    /// Gives `target`, which has its metadata columns, the fields of the query.
    pub fn apply_to(&self, target: &mut Target, config: &TableConfig) {
        target.fields.clone_from(&self.layout.fields);
        target.key.clone_from(&self.layout.key);
        target.deletes = config.deletes();
        if self.is_multiset {
            target.deletes = DeletePolicy::Hard;
            target.metadata_columns.is_deleted = None;
            target.metadata_columns.deleted_at = None;
        }
    }
}

impl Lowerer<'_> {
    pub(super) fn lower_root(&mut self) -> Lowered<Root> {
        let catalog = self.catalog;
        let config_index = self.get_config_index();
        let text = catalog.texts.get(&config_index).filter(|_| !catalog.diagnostics.has_table_errors(config_index));
        let query = &text.ok_or(Failure::Reported)?.query;
        let relation = self.lower_query(query, &Vec::new(), None)?;
        self.require_no_clock_literal(query)?;
        match self.add_root(relation) {
            Err(failure @ Failure::Unsupported(_)) => {
                let native = self.recover(Err(failure), || (**query).clone(), &Vec::new())?;
                self.add_root(native)
            }
            root => root,
        }
    }

    /// Rejects a constant such as 'today' that the warehouse reads as a time: then it refuses another word there.
    fn require_no_clock_literal(&mut self, query: &Query) -> Lowered<()> {
        let mut masked = Expr::Subquery(Box::new(query.clone()));
        let (Some(constant), Expr::Subquery(masked)) = (mask_clock_literals(&mut masked), masked) else {
            return Ok(());
        };
        let described =
            self.lower_query(&masked, &Vec::new(), None).and_then(|relation| self.describe_values(&relation.branches));
        match described {
            Err(Failure::Unsupported(_) | Failure::Unresolved(_)) => {
                let cause = format!("the time '{constant}' is volatile, so the table would not follow from its inputs");
                self.reject(0, cause, "write a fixed time, or compare with the clock in a view over the table")
            }
            other => other.map(drop),
        }
    }

    fn add_root(&mut self, mut relation: Relation) -> Lowered<Root> {
        let config_index = self.get_config_index();
        let config = self.catalog.package.tables[config_index].get_ref();
        self.require_output_names(&relation.names)?;
        let recompute_reason = self.prepare_joins(&mut relation.branches)?;
        let derived_key = self.graph.derive_key(&relation.branches);
        let key = self.find_declared_key(config, &relation.names)?.or_else(|| derived_key.clone());
        let has_derived_key = config.types.is_empty()
            && key
                .as_ref()
                .is_none_or(|key| derived_key.is_some_and(|derived| derived.iter().all(|index| key.contains(index))));
        if key.is_none() {
            self.require_keyless_settings(config)?;
        }

        let mut columns = self.describe_stored_values(&mut relation.branches)?;
        let is_dimension = self.catalog.dimensions.contains(&config_index);
        for (index, (typed, name)) in columns.iter_mut().zip(&relation.names).enumerate() {
            typed.column.name.clone_from(name);
            // NULL in a dimension's key is reserved for the members that `if_null` names.
            typed.column.nullable &= !(is_dimension && key.iter().flatten().any(|part| *part == index));
        }
        let values: Vec<_> = columns.iter().map(|typed| typed.column.clone()).collect();
        let mut layout = Layout::new(self.catalog.dialect, values.clone(), key.as_deref(), false);
        self.cast_declared_values(config, &values, &mut relation.branches, &mut layout)?;

        let key_names = join_list(key.iter().flatten(), |index| relation.names[*index].clone());
        let target = &self.catalog.targets[config_index].name;
        let problem = if is_dimension { "are NULL or belong" } else { "belong" };
        let duplicate_key_error = self.catalog.package.locate_table(config_index).build_error(
            if config.key.is_some() { "key" } else { "query" },
            format!(
                "the key ({key_names}) of {target} is not unique: {{n}} of its values {problem} to more than one row"
            ),
            "correct those rows in the source and run again, or name columns that identify a row in `key`",
        );
        let is_multiset = key.is_none();
        let node =
            self.add_node(Definition::Rows(relation.branches.clone()), columns, key, recompute_reason)?.scans[0].node;
        let named_inputs = self.get_named_inputs().clone();
        Ok(Root { node, named_inputs, layout, has_derived_key, duplicate_key_error, is_multiset, relation })
    }

    fn require_output_names(&self, names: &[String]) -> Lowered<()> {
        let fold = |name: &String| {
            if self.catalog.dialect.ignores_case_in_names() { name.to_lowercase() } else { name.clone() }
        };
        for (index, name) in names.iter().enumerate() {
            if names[..index].iter().any(|earlier| fold(earlier) == fold(name)) {
                return self.reject(
                    0,
                    format!("the query has two columns named `{name}`"),
                    "give one another name with AS",
                );
            }
            if name.to_lowercase().starts_with("nightload_") || self.catalog.dialect.validate_identifier(name).is_err()
            {
                return self.reject(
                    0,
                    format!("`{name}` cannot be the name of a column"),
                    "give it another name with AS",
                );
            }
        }
        Ok(())
    }

    fn find_declared_key(&self, config: &TableConfig, names: &[String]) -> Lowered<Option<Vec<usize>>> {
        let location = self.catalog.package.locate_table(self.get_config_index());
        let Some(key_names) = &config.key else { return Ok(None) };
        let mut key = Vec::new();
        for text in key_names.iter() {
            let found = name::require_name("output column", text, names.iter().map(String::as_str));
            let index = found.map_err(|error| Failure::Invalid(location.add_location("key", error)))?;
            if key.contains(&index) {
                return Err(Failure::Invalid(location.build_error(
                    "key",
                    "`key` names a column twice",
                    "name each once",
                )));
            }
            key.push(index);
        }
        Ok(Some(key).filter(|key| !key.is_empty()))
    }

    fn require_keyless_settings(&self, config: &TableConfig) -> Lowered<()> {
        let settings = [
            ("history", config.history.is_on()),
            ("deletes", config.deletes.is_some_and(|policy| policy != DeletePolicy::Hard)),
            ("surrogate_key", config.surrogate_key.is_some()),
        ];
        let Some((setting, _)) = settings.into_iter().find(|(_, is_set)| *is_set) else { return Ok(()) };
        Err(Failure::Invalid(self.catalog.package.locate_table(self.get_config_index()).build_error(
            setting,
            format!("`{setting}` needs a key, and none follows from the query"),
            "name the output columns that identify a row in `key`",
        )))
    }

    /// An unknown column or type in `types` is reported when the types are applied to the fields.
    fn cast_declared_values(
        &mut self,
        config: &TableConfig,
        values: &[Column],
        branches: &mut [Join],
        layout: &mut Layout,
    ) -> Lowered<()> {
        for (column_name, type_name) in &config.types {
            let names = values.iter().map(|column| column.name.as_str());
            let index = name::require_name("column", column_name, names).ok();
            let Some((index, declared)) = index.zip(self.catalog.declared_types.0.get(type_name)) else { continue };
            let declared = declared.adapt_to_source(values[index].ty);
            let cast = self.catalog.dialect.cast_to_declared("{0}", values[index].ty, &declared);
            for join in branches.iter_mut() {
                join.values[index] = build_template(&cast, [join.values[index].clone()]);
            }
            let field = &mut layout.fields[index];
            field.column = Column {
                nullable: field.column.nullable,
                ..declared.column.copy_without_constraints(&field.column.name)
            };
        }
        if config.types.is_empty() {
            return Ok(());
        }
        self.describe_values(branches).map(drop).map_err(|failure| match failure {
            Failure::Unsupported(cause) => {
                let location = self.catalog.package.locate_table(self.get_config_index());
                Failure::Invalid(location.build_error("types", cause, "convert the value in the query"))
            }
            other => other,
        })
    }
}

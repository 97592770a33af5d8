//! Has the warehouse validate and type the user's expressions: `select`, `where` and `keep`.
//!
//! Invariant: an accepted expression is valid in the warehouse, and its result depends on its row alone. The queries
//! here are described, and never run.

use std::collections::BTreeMap;

use nightload_core::model::{Column, Value};
use nightload_core::sql::{Expr, Renderer, Select, TableAlias};
use nightload_core::{Error, ErrorKind, Result};

use super::{Planner, is_sql_error};
use crate::config::Diagnostics;
use crate::plan::{Clause, Expression, Model, QueryPlan, Target, build_not_incremental_error};
use crate::sqlgen::build_type_probe;

impl Planner<'_> {
    /// Gives the computed fields of one target their types, or records why the warehouse cannot evaluate them.
    pub(super) fn resolve_expression_types(
        &mut self,
        model: &mut Model,
        target_index: usize,
        diagnostics: &Diagnostics,
    ) -> Result<()> {
        let dialect = self.store.dialect;
        let target = &model.targets[target_index];
        let Some(query) = target.get_query().cloned() else { return Ok(()) };
        if query.list_expressions().all(|(clause, expression)| clause != Clause::Where && expression.is_column) {
            return Ok(());
        }
        let config_index = target.config_index;
        let record_errors = |errors: Vec<Error>| {
            errors.into_iter().for_each(|error| diagnostics.add_table_error(config_index, error));
            Ok(())
        };
        let volatility_errors = self.find_volatile_calls(target, &query)?;
        if !volatility_errors.is_empty() {
            return record_errors(volatility_errors);
        }
        let probe = build_type_probe(dialect, model, &query, query.list_expressions())?;
        let columns = match self.warehouse.describe_query(&probe) {
            Ok(columns) => columns,
            Err(error) => return record_errors(self.find_rejected_expressions(model, target, &query, error)?),
        };
        let fields = model.targets[target_index].fields.iter_mut();
        for ((field, value), column) in fields.zip(query.get_values()).zip(columns) {
            if value.is_column {
                continue;
            }
            field.source_column = Column { name: field.column.name.clone(), id: 0, ..column };
            if !field.conversion.is_declared() {
                field.column = dialect.map_column(&field.source_column, false);
            }
        }
        match self.require_no_clock_literals(model, &model.targets[target_index], &query) {
            Err(error) if error.kind == ErrorKind::Setup => record_errors(vec![error]),
            result => result,
        }
    }

    /// An error for each volatile or aggregate function that `query` calls.
    fn find_volatile_calls(&mut self, target: &Target, query: &QueryPlan) -> Result<Vec<Error>> {
        let functions: Vec<_> = query.list_expressions().flat_map(|(_, value)| value.functions.clone()).collect();
        let location = self.package.locate_table(target.config_index);
        let mut errors = Vec::new();
        for name in self.find_volatile_functions(&functions)? {
            let is_in_predicate = query.list_predicates().any(|predicate| predicate.functions.contains(&name));
            let calling_index = query.get_values().iter().position(|value| value.functions.contains(&name));
            let clause = calling_index.filter(|_| !is_in_predicate).map_or(Clause::Where, Clause::Select);
            let key = &target.get_config_key(clause);
            errors.push(location.add_location(key, build_not_incremental_error(&format!("`{name}`"))));
        }
        Ok(errors)
    }

    pub(super) fn find_volatile_functions(&mut self, functions: &[String]) -> Result<Vec<String>> {
        if functions.is_empty() { Ok(Vec::new()) } else { self.warehouse.find_volatile_functions(functions) }
    }

    /// Probes the expressions one by one, after the probe of all of them has failed with `error`.
    fn find_rejected_expressions(
        &mut self,
        model: &Model,
        target: &Target,
        query: &QueryPlan,
        error: Error,
    ) -> Result<Vec<Error>> {
        let location = self.package.locate_table(target.config_index);
        let describe_rejection = |key: &str, error: Error| {
            if !is_sql_error(&error) {
                return Err(error);
            }
            let value_key = if target.added_columns.is_empty() { "select" } else { "add" };
            let cause = format!("the warehouse refuses `{value_key}` or `where`: {}", error.cause);
            Ok(location.build_error(key, cause, "correct the SQL"))
        };
        let combined_error = describe_rejection("select", error)?;
        let mut errors = Vec::new();
        for (index, value) in query.get_values().iter().enumerate() {
            // The predicates are probed beside a key column, which cannot be the cause.
            let clause = if target.key.first() == Some(&index) { Clause::Where } else { Clause::Select(index) };
            let mut expressions = vec![(Clause::Select(index), value)];
            if clause == Clause::Where {
                expressions.extend(query.list_predicates().map(|predicate| (Clause::Where, predicate)));
            } else if value.is_column {
                continue;
            }
            let probe = build_type_probe(self.store.dialect, model, query, expressions)?;
            if let Err(error) = self.warehouse.describe_query(&probe) {
                errors.push(describe_rejection(&target.get_config_key(clause), error)?);
            }
        }
        Ok(if errors.is_empty() { vec![combined_error] } else { errors })
    }

    /// Applies `require_no_clock_literal` to each expression of `query`.
    fn require_no_clock_literals(&mut self, model: &Model, target: &Target, query: &QueryPlan) -> Result<()> {
        let dialect = self.store.dialect;
        let location = self.package.locate_table(target.config_index);
        for (index, (clause, expression)) in query.list_expressions().enumerate() {
            let build_probe = |masked: &Expression| {
                let mut expressions: Vec<_> = query.list_expressions().collect();
                expressions[index] = (clause, masked);
                build_type_probe(dialect, model, query, expressions)
            };
            self.require_no_clock_literal(expression, build_probe)
                .map_err(|error| location.add_location(&target.get_config_key(clause), error))?;
        }
        Ok(())
    }

    /// Rejects a constant such as 'today 00:00' that the warehouse reads as a time. `build_probe` returns a query that
    /// is valid with `expression` as it is.
    pub(super) fn require_no_clock_literal(
        &mut self,
        expression: &Expression,
        build_probe: impl FnOnce(&Expression) -> Result<String>,
    ) -> Result<()> {
        let Some((constant, masked)) = expression.mask_clock_literals(self.store.dialect) else { return Ok(()) };
        match self.warehouse.describe_query(&build_probe(&masked)?) {
            Err(error) if is_sql_error(&error) => {
                Err(build_not_incremental_error(&format!("the volatile time `'{constant}'`")))
            }
            result => result.map(drop),
        }
    }

    /// Requires `keep` to be a deterministic condition that the warehouse can evaluate.
    pub(super) fn validate_keep(&mut self, target: &Target) -> Result<()> {
        let Some(keep) = &target.keep else { return Ok(()) };
        if let Some(name) = self.find_volatile_functions(&keep.functions)?.first() {
            return Err(build_not_incremental_error(&format!("`{name}`")));
        }
        let columns: BTreeMap<_, _> = keep.reads.iter().map(|read| (&read.column.name, &read.column)).collect();
        let mut null_row = Select::default().add_named_column("nightload_one", 1);
        for (name, column) in columns {
            null_row = null_row.add_named_column(name, Expr::literal(Value::Null, column));
        }
        let renderer = Renderer(self.store.dialect);
        let build_probe = |predicate: &Expression| {
            let probe = Select::scan(null_row.clone(), TableAlias::TARGET).add_named_column("one", 1);
            renderer.render_select(&probe.add_filter(Expr::Native(predicate.sql.clone())))
        };
        match self.warehouse.describe_query(&build_probe(keep)?) {
            Err(error) if is_sql_error(&error) => {
                Err(Error::setup(format!("the warehouse refuses `keep`: {}", error.cause), "correct the SQL"))
            }
            Err(error) => Err(error),
            Ok(_) => self.require_no_clock_literal(keep, build_probe),
        }
    }
}

//! Has the warehouse validate and type the `add` expressions of a calendar.

use nightload_core::model::{Column, Value};
use nightload_core::sql::{Expr, Renderer, Select, TableAlias};
use nightload_core::{Error, Result};

use super::{Planner, is_sql_error};
use crate::config::Diagnostics;
use crate::plan::{Clause, Expression, Target, build_not_incremental_error};

impl Planner<'_> {
    /// Does nothing for another kind of target.
    pub(super) fn resolve_calendar_types(&mut self, target: &mut Target, diagnostics: &Diagnostics) {
        let Some(calendar) = target.get_calendar().cloned() else { return };
        let location = self.package.locate_table(target.config_index);
        let mut null_row = Select::default();
        for (part, field) in calendar.parts.iter().zip(&target.fields) {
            null_row = null_row.add_named_column(part.name, Expr::literal(Value::Null, &field.column));
        }
        for (index, value) in (calendar.parts.len()..).zip(&calendar.added_values) {
            let key = target.get_config_key(Clause::Select(index));
            let described = self.describe_value(&null_row, value).map_err(|error| location.add_location(&key, error));
            if let Some(column) = diagnostics.collect_error(target.config_index, described) {
                let field = &mut target.fields[index];
                field.source_column = Column { name: field.column.name.clone(), id: 0, ..column };
                field.column = self.store.dialect.map_column(&field.source_column, false);
            }
        }
    }

    /// The column that `value` makes, over the columns of `null_row`.
    fn describe_value(&mut self, null_row: &Select, value: &Expression) -> Result<Column> {
        if let Some(name) = self.find_volatile_functions(&value.functions)?.first() {
            return Err(build_not_incremental_error(&format!("`{name}`")));
        }
        let renderer = Renderer(self.store.dialect);
        let build_probe = |value: &Expression| {
            let probe = Select::scan(null_row.clone(), TableAlias::TARGET);
            renderer.render_select(&probe.add_named_column("v0", Expr::Native(value.sql.clone())))
        };
        let mut columns = self.warehouse.describe_query(&build_probe(value)?).map_err(|error| {
            if is_sql_error(&error) {
                Error::setup(format!("the warehouse refuses `add`: {}", error.cause), "correct the SQL")
            } else {
                error
            }
        })?;
        self.require_no_clock_literal(value, build_probe)?;
        columns.pop().ok_or_else(|| Error::failed("the warehouse described no column"))
    }
}

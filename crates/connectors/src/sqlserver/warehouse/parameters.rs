//! Renders a statement as a call of `sp_executesql`, so that the server compiles it once and reuses the plan.
//!
//! Invariant: the text of the called statement has no value that differs between runs, and no list of a zone's offsets.

use std::collections::BTreeMap;

use nightload_core::Result;
use nightload_core::model::{TableName, Value, name};
use nightload_core::sql::{
    Dialect, Expr, Fragment, Query, Relation, Renderer, RowMatch, Select, SelectItem, Statement, ZoneOffsets,
    join_list, try_join,
};

use crate::sqlserver::dialect::{SqlServerDialect, quote_text, render_constant, render_object_id};

/// The server takes 2,100 arguments in a call. Further values stay literals.
const MAX_PARAMETER_COUNT: usize = 2000;

pub struct ParameterizedStatement {
    sql: String,
    parameters: Vec<Parameter>,
    /// The temporary tables of offsets that it reads, each with the SQL that provides it.
    pub zone_tables: BTreeMap<TableName, String>,
}

#[derive(PartialEq)]
struct Parameter {
    native: String,
    constant: String,
}

impl ParameterizedStatement {
    /// `None` unless `statement` is a query or DML.
    pub fn new(statement: &Statement) -> Result<Option<Self>> {
        let mut rewritten = Self { sql: String::new(), parameters: Vec::new(), zone_tables: BTreeMap::new() };
        let mut statement = statement.clone();
        match &mut statement {
            // Its rows are inserted in a scope of their own, which would not see the parameters.
            Statement::Insert { columns, .. } if columns.iter().any(|column| column.identity) => return Ok(None),
            Statement::Insert { query, .. } | Statement::BulkInsert { query, .. } => rewritten.rewrite_query(query)?,
            Statement::Update { from, set, filter, .. } => {
                set.iter_mut().try_for_each(|(_, value)| rewritten.rewrite_expr(value))?;
                rewritten.rewrite_row_selection(from.as_mut(), filter)?;
            }
            Statement::Delete { from, filter, .. } => rewritten.rewrite_row_selection(from.as_mut(), filter)?,
            Statement::Count { rows, .. } => rewritten.rewrite_select(rows)?,
            _ => return Ok(None),
        }
        rewritten.sql = SqlServerDialect.render_statement(&statement)?;
        Ok(Some(rewritten))
    }

    /// The call, which runs `suffix` after the statement.
    pub fn render_call(&self, suffix: &str) -> String {
        let mut call = format!("EXEC sp_executesql {}", quote_text(&format!("{}; {suffix}", self.sql)));
        if !self.parameters.is_empty() {
            let parameters = self.parameters.iter().enumerate();
            let declarations = join_list(parameters, |(index, parameter)| format!("@p{index} {}", parameter.native));
            let arguments = join_list(&self.parameters, |parameter| parameter.constant.clone());
            call += &format!(", {}, {arguments}", quote_text(&declarations));
        }
        call
    }

    fn rewrite_row_selection(&mut self, from: Option<&mut RowMatch>, filter: &mut Expr) -> Result<()> {
        if let Some(from) = from {
            self.rewrite_relation(&mut from.relation)?;
            from.on.iter_mut().flat_map(|(left, right)| [left, right]).try_for_each(|side| self.rewrite_expr(side))?;
        }
        self.rewrite_expr(filter)
    }

    fn rewrite_relation(&mut self, relation: &mut Relation) -> Result<()> {
        if let Relation::Subquery(query) = relation { self.rewrite_query(query) } else { Ok(()) }
    }

    fn rewrite_query(&mut self, query: &mut Query) -> Result<()> {
        match query {
            Query::Select(select) => self.rewrite_select(select),
            Query::UnionAll(selects) => selects.iter_mut().try_for_each(|select| self.rewrite_select(select)),
            Query::Except(selects) => selects.iter_mut().try_for_each(|select| self.rewrite_select(select)),
            // Each cell gets a parameter of its own, so that the text depends only on the number of rows.
            Query::Values(rows) => rows.iter_mut().flatten().try_for_each(|cell| match extract_parameter(cell)? {
                Some(parameter) => {
                    self.replace_with_parameter(cell, self.parameters.len(), parameter);
                    Ok(())
                }
                None => self.rewrite_expr(cell),
            }),
            Query::Template(fragments) => fragments.iter_mut().try_for_each(|fragment| match fragment {
                Fragment::Select(select) => self.rewrite_select(select),
                Fragment::Text(_) => Ok(()),
            }),
            Query::Native(_) => Ok(()),
        }
    }

    fn rewrite_select(&mut self, select: &mut Select) -> Result<()> {
        select.list_relations_mut().try_for_each(|input| self.rewrite_relation(&mut input.relation))?;
        let values = select.projection.iter_mut().filter_map(|item| match item {
            SelectItem::Expr { expr, .. } => Some(expr),
            SelectItem::Wildcard(_) => None,
        });
        let conditions = select.joins.iter_mut().map(|join| &mut join.condition).chain(&mut select.filters);
        let groups = select.group_by.iter_mut().chain(&mut select.having).chain(&mut select.order_by);
        values.chain(conditions).chain(groups).try_for_each(|expr| self.rewrite_expr(expr))
    }

    fn rewrite_expr(&mut self, expr: &mut Expr) -> Result<()> {
        expr.list_children_mut().into_iter().try_for_each(|child| self.rewrite_expr(child))?;
        match expr {
            Expr::Exists(query) | Expr::Subquery(query) => self.rewrite_query(query)?,
            Expr::UtcOffset { local_time, offsets } => *expr = self.select_offset(local_time, offsets)?,
            // A typed NULL gives its expression a collation, which a parameter cannot.
            Expr::Literal { value, .. } if value.as_value() == Value::Null => {}
            _ => {
                // Equal values share a parameter, so that an expression still matches its copy in GROUP BY.
                if let Some(parameter) = extract_parameter(expr)? {
                    let index = self.parameters.iter().position(|known| *known == parameter);
                    self.replace_with_parameter(expr, index.unwrap_or(self.parameters.len()), parameter);
                }
            }
        }
        Ok(())
    }

    fn replace_with_parameter(&mut self, expr: &mut Expr, index: usize, parameter: Parameter) {
        if index < MAX_PARAMETER_COUNT {
            if index == self.parameters.len() {
                self.parameters.push(parameter);
            }
            *expr = Expr::Native(format!("@p{index}"));
        }
    }

    /// One seek in the zone's table. Its last period has no end.
    fn select_offset(&mut self, local_time: &Expr, offsets: &ZoneOffsets) -> Result<Expr> {
        let rows = try_join(&offsets.periods, ", ", |(end, offset)| {
            let end = match extract_parameter(end)? {
                Some(parameter) => parameter.constant,
                None => Renderer(&SqlServerDialect).render_expr(end)?,
            };
            Ok(format!("({end}, {offset})"))
        })?;
        let rows = format!("{rows}, ('9999-12-31T23:59:59.9999999', {})", offsets.last_offset);
        let table = TableName::new_temporary(format!("nightload_zone_{}", name::build_short_hash(&rows)));
        let table_name = SqlServerDialect.render_table_name(&table);
        let creation = format!(
            "IF {} IS NULL BEGIN CREATE TABLE {table_name} (ends datetime2(7) NOT NULL PRIMARY KEY, seconds int NOT NULL); \
             INSERT INTO {table_name} VALUES {rows}; END",
            render_object_id(&table)
        );
        self.zone_tables.insert(table, creation);
        // The subquery has no alias, which could hide the one that qualifies the time.
        let time = Renderer(&SqlServerDialect).render_atom(local_time)?;
        Ok(Expr::Native(format!("(SELECT TOP (1) seconds FROM {table_name} WHERE ends > {time} ORDER BY ends)")))
    }
}

/// `None` unless `expr` is a constant that an argument can carry.
fn extract_parameter(expr: &Expr) -> Result<Option<Parameter>> {
    Ok(match expr {
        Expr::Variable(number) => Some(Parameter { native: "bigint".to_owned(), constant: number.to_string() }),
        Expr::Literal { value, column } => {
            let constant = render_constant(value.as_value(), column)?;
            // An argument would pass through the database's code page.
            (!constant.needs_code_page).then_some(Parameter { native: constant.native, constant: constant.text })
        }
        _ => None,
    })
}

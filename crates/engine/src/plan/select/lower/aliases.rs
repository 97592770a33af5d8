//! The outputs of a query that is kept as the user wrote it, and the names that it gives to values.

use std::convert::Infallible;
use std::ops::ControlFlow;

use sqlparser::ast::{Expr, Ident, Query, Select, SelectItem, SetExpr, TableAlias, TableFactor, Visit, Visitor};

use super::mentions::is_wildcard;
use crate::plan::select::expr::{get_literal, is_null_literal};

pub fn list_selects(body: &SetExpr) -> Vec<&Select> {
    match body {
        SetExpr::Select(select) => vec![select],
        SetExpr::Query(query) => list_selects(&query.body),
        SetExpr::SetOperation { left, right, .. } => [list_selects(left), list_selects(right)].concat(),
        _ => Vec::new(),
    }
}

pub fn get_output(item: &SelectItem) -> Option<&Expr> {
    match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
        _ => None,
    }
}

/// `None` if a wildcard hides which output has `index`.
pub fn get_output_at(select: &Select, index: usize) -> Option<&Expr> {
    let leading_items = select.projection.get(..=index).filter(|items| !items.iter().any(is_wildcard))?;
    get_output(&leading_items[index])
}

/// The output at `index` of each SELECT of `body`.
pub fn list_outputs_at(body: &SetExpr, index: usize) -> Option<Vec<&Expr>> {
    list_selects(body).into_iter().map(|select| get_output_at(select, index)).collect()
}

#[derive(Default)]
pub struct Aliases {
    /// Each name that the query gives to a value other than a constant.
    pub definitions: Vec<(String, Expr)>,
    /// The names that it gives to the columns of a wildcard.
    pub unresolved_names: Vec<String>,
}

impl Aliases {
    pub fn collect(query: &Query) -> Self {
        let mut aliases = Self::default();
        let ControlFlow::Continue(()) = query.visit(&mut aliases);
        aliases
    }

    fn define_name<'e>(&mut self, name: &Ident, values: impl IntoIterator<Item = &'e Expr>) {
        let variables = values.into_iter().filter(|value| get_literal(value).is_none() && !is_null_literal(value));
        self.definitions.extend(variables.map(|value| (name.value.to_lowercase(), value.clone())));
    }

    fn define_columns(&mut self, alias: &TableAlias, query: &Query) {
        for (index, column) in alias.columns.iter().enumerate() {
            match list_outputs_at(&query.body, index) {
                Some(values) => self.define_name(&column.name, values),
                None => self.unresolved_names.push(column.name.value.to_lowercase()),
            }
        }
    }
}

impl Visitor for Aliases {
    type Break = Infallible;

    /// The first SELECT of a set operation names the outputs of the others too.
    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Infallible> {
        for cte in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.define_columns(&cte.alias, &cte.query);
        }
        let selects = list_selects(&query.body);
        let Some((first, others)) = selects.split_first() else { return ControlFlow::Continue(()) };
        for (index, item) in first.projection.iter().enumerate().take_while(|(_, item)| !is_wildcard(item)) {
            let name = match item {
                SelectItem::ExprWithAlias { alias, .. } | SelectItem::UnnamedExpr(Expr::Identifier(alias)) => {
                    Some(alias)
                }
                SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) => parts.last(),
                _ => None,
            };
            if let Some(name) = name {
                self.define_name(name, others.iter().filter_map(|select| get_output_at(select, index)));
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Infallible> {
        for item in &select.projection {
            if let SelectItem::ExprWithAlias { expr, alias } = item {
                self.define_name(alias, [expr]);
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Infallible> {
        match factor {
            TableFactor::Derived { subquery, alias: Some(alias), .. } => self.define_columns(alias, subquery),
            // The columns of a CTE of this query; those of an input have been renamed already.
            TableFactor::Table { alias: Some(alias), args: None, .. } => {
                self.unresolved_names.extend(alias.columns.iter().map(|column| column.name.value.to_lowercase()));
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

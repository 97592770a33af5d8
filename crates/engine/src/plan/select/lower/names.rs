//! Resolves the names in an expression, and replaces its subqueries by columns of further scans.
//!
//! Invariant: each of those scans adds at most one row to a row of the query and removes none, so it can be joined at
//! any stage.

use std::ops::ControlFlow;

use nightload_core::Error;
use nightload_core::model::name;
use nightload_core::sql::{FunctionKind, join_list, syntax};
use sqlparser::ast::{
    BinaryOperator, Expr, Ident, InTarget, NamedWindowDefinition, NamedWindowExpr, Query, UnaryOperator, VisitMut,
    VisitorMut, WindowSpec, WindowType,
};

use super::mentions::get_counted_table;
use super::{Ctes, Failure, Lowered, Lowerer, unsupported};
use crate::plan::expression::KEYWORD_ARGUMENT_FUNCTIONS;
use crate::plan::select::expr::{
    build_call, build_template, find_nodes, get_integer, get_window, parenthesize, split_conjuncts, strip_parentheses,
};
use crate::plan::select::graph::{Join, Scan};
use crate::plan::select::layout::MARKER_COLUMN;

#[derive(Clone)]
pub struct ColumnName {
    pub qualifier: Option<String>,
    pub name: String,
    /// USING has merged it with another column, so it is not part of `*`.
    pub needs_qualifier: bool,
}

/// The tables of a FROM clause, with a name for each value of `join`.
#[derive(Clone, Default)]
pub struct TableScope {
    pub join: Join,
    pub names: Vec<ColumnName>,
}

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub table: &'a TableScope,
    /// That of the enclosing query.
    pub parent: Option<&'a Scope<'a>>,
}

impl ColumnName {
    pub fn is_visible_as(&self, qualifier: Option<&str>) -> bool {
        match qualifier {
            Some(requested) => {
                self.qualifier.as_ref().is_some_and(|own| own.to_lowercase() == requested.to_lowercase())
            }
            None => !self.needs_qualifier,
        }
    }
}

impl TableScope {
    pub fn new(join: Join, names: &[String], qualifier: Option<&str>) -> Self {
        let build_name = |name: &String| ColumnName {
            qualifier: qualifier.map(str::to_owned),
            name: name.clone(),
            needs_qualifier: false,
        };
        Self { join, names: names.iter().map(build_name).collect() }
    }

    pub fn append(&mut self, other: Self) {
        self.join.append(other.join);
        self.names.extend(other.names);
    }

    /// The exact spelling takes precedence over another letter case.
    fn find_columns(&self, qualifier: Option<&str>, name: &str) -> Vec<usize> {
        let filter = |is_match: &dyn Fn(&str) -> bool| -> Vec<usize> {
            let is_found =
                |index: &usize| self.names[*index].is_visible_as(qualifier) && is_match(&self.names[*index].name);
            (0..self.names.len()).filter(is_found).collect()
        };
        let exact = filter(&|other| other == name);
        if exact.is_empty() { filter(&|other| other.to_lowercase() == name.to_lowercase()) } else { exact }
    }
}

impl<'a> Scope<'a> {
    fn list_tables(&self) -> impl Iterator<Item = &'a TableScope> + use<'a> {
        std::iter::successors(Some(*self), |scope| scope.parent.copied()).map(|scope| scope.table)
    }

    /// The index of the column that `column` means, with the tables of the innermost query that has one.
    fn find_column(&self, qualifier: Option<&str>, column: &str) -> Option<(&'a TableScope, Vec<usize>)> {
        for table in self.list_tables() {
            let indexes = table.find_columns(qualifier, column);
            if !indexes.is_empty() {
                return Some((table, indexes));
            }
            if qualifier.is_some() && table.names.iter().any(|name| name.is_visible_as(qualifier)) {
                break;
            }
        }
        None
    }

    pub fn build_unknown_error(&self, qualifier: Option<&str>, column: &str) -> Error {
        let names: Vec<_> = self.list_tables().flat_map(|table| &table.names).collect();
        let candidates: Vec<_> = names.iter().filter(|name| name.is_visible_as(qualifier)).collect();
        match qualifier {
            Some(qualifier) if candidates.is_empty() => {
                let mut qualifiers: Vec<_> = names.iter().filter_map(|name| name.qualifier.as_deref()).collect();
                qualifiers.dedup();
                name::build_unknown_name_error("table in FROM named", qualifier, qualifiers.into_iter())
            }
            _ => name::build_unknown_name_error("column", column, candidates.iter().map(|name| name.name.as_str())),
        }
    }
}

pub struct Resolver<'l, 'a> {
    lowerer: &'l mut Lowerer<'a>,
    scope: Scope<'l>,
    ctes: &'l Ctes,
    /// The select list's aliases, with their unresolved expressions.
    pub aliases: Vec<(&'l Ident, &'l Expr)>,
    pub windows: &'l [NamedWindowDefinition],
    /// Those that the subqueries have needed so far.
    scans: Vec<Scan>,
}

impl<'a> Lowerer<'a> {
    pub(super) fn create_resolver<'l>(&'l mut self, scope: Scope<'l>, ctes: &'l Ctes) -> Resolver<'l, 'a> {
        Resolver { lowerer: self, scope, ctes, aliases: Vec::new(), windows: &[], scans: Vec::new() }
    }

    /// The name that the warehouse gives a column with the alias `name`.
    pub(super) fn fold_name(&self, name: &Ident) -> String {
        if name.quote_style.is_some() { name.value.clone() } else { self.catalog.dialect.fold_identifier(&name.value) }
    }
}

impl Resolver<'_, '_> {
    pub fn into_scans(self) -> Vec<Scan> {
        self.scans
    }

    pub(super) fn resolve(&mut self, expr: &Expr) -> Lowered<Expr> {
        let mut resolved = expr.clone();
        if let ControlFlow::Break(failure) = resolved.visit(self) {
            return Err(failure);
        }
        self.lowerer.locate_failure(self.lowerer.get_collator().rewrite_comparisons(&mut resolved))?;
        Ok(resolved)
    }

    /// The conditions that must all be true for `condition` to be.
    pub(super) fn resolve_conjuncts(&mut self, condition: &Expr) -> Lowered<Vec<Expr>> {
        let mut resolved = Vec::new();
        for conjunct in split_conjuncts(condition) {
            resolved.push(match &conjunct {
                // A filter need not tell false from unknown.
                Expr::In { expr, target: InTarget::Subquery(query), negated: false, .. } => {
                    self.resolve_in(expr, query, false)?
                }
                _ => self.resolve(&conjunct)?,
            });
        }
        Ok(resolved)
    }

    /// Resolves an item of ORDER BY, which may be the position or the name of one of `outputs`.
    pub(super) fn resolve_sort_key(&mut self, key: &Expr, outputs: &[Expr], names: &[String]) -> Lowered<Expr> {
        let index = match (key, get_integer(key)) {
            (Expr::Identifier(word), _) => {
                names.iter().position(|name| name.to_lowercase() == word.value.to_lowercase())
            }
            (_, Some(position)) => match usize::try_from(position) {
                Ok(position) if (1..=outputs.len()).contains(&position) => Some(position - 1),
                _ => {
                    return self.lowerer.reject(
                        0,
                        format!("the select list has no position {position}"),
                        "correct that number",
                    );
                }
            },
            _ => None,
        };
        index.map_or_else(|| self.resolve(key), |index| Ok(outputs[index].clone()))
    }

    /// Like `resolve_sort_key`, but in GROUP BY a column of a table takes precedence.
    pub(super) fn resolve_group_key(&mut self, key: &Expr, outputs: &[Expr], names: &[String]) -> Lowered<Expr> {
        let is_column =
            matches!(key, Expr::Identifier(word) if !self.scope.table.find_columns(None, &word.value).is_empty());
        if is_column { self.resolve(key) } else { self.resolve_sort_key(key, outputs, names) }
    }

    /// Resolves the expression of an alias, within which the alias itself means a column.
    pub(super) fn resolve_aliased(&mut self, alias: &Ident, expr: &Expr) -> Lowered<Expr> {
        let all_aliases = self.aliases.clone();
        self.aliases.retain(|(other, _)| other.value != alias.value);
        let resolved = self.resolve(expr);
        self.aliases = all_aliases;
        resolved
    }

    /// The name of the column that `expr` is, as its table spells it.
    pub fn find_column_name(&self, expr: &Expr) -> Option<String> {
        let (qualifier, column) = split_name(strip_parentheses(expr))?;
        let (table, indexes) = self.scope.find_column(qualifier, &column.value)?;
        Some(table.names[indexes[0]].name.clone())
    }

    fn resolve_name(&mut self, qualifier: Option<&str>, column: &Ident) -> Lowered<Expr> {
        let line = column.span.start.line;
        let found = self.scope.find_column(qualifier, &column.value);
        let prefers_alias = self.lowerer.catalog.dialect.prefers_select_aliases();
        let is_alias = |alias: &Ident| {
            qualifier.is_none()
                && if found.is_some() {
                    prefers_alias && alias.value == column.value
                } else {
                    alias.value.eq_ignore_ascii_case(&column.value)
                }
        };
        if let Some((alias, expr)) = self.aliases.iter().copied().find(|(alias, _)| is_alias(alias)) {
            return self.resolve_aliased(alias, expr);
        }
        match found {
            Some((table, indexes)) if indexes.len() == 1 => Ok(table.join.values[indexes[0]].clone()),
            Some((table, indexes)) => {
                let describe = |index: &usize| {
                    format!(
                        "`{}.{}`",
                        table.names[*index].qualifier.as_deref().unwrap_or_default(),
                        table.names[*index].name
                    )
                };
                let cause = format!("the column `{}` is ambiguous", column.value);
                self.lowerer.reject(line, cause, &format!("write one of {}", join_list(&indexes, describe)))
            }
            None => {
                let error = self.lowerer.locate_error(line, self.scope.build_unknown_error(qualifier, &column.value));
                // Some warehouses would take a quoted name that is no column for a text.
                Err(if column.quote_style.is_some() { Failure::Invalid(error) } else { Failure::Unresolved(error) })
            }
        }
    }

    fn resolve_in(&mut self, operand: &Expr, query: &Query, keeps_unknown: bool) -> Lowered<Expr> {
        let operands = match strip_parentheses(operand) {
            Expr::Tuple(items) => items.iter().map(|item| self.resolve(item)).collect::<Lowered<Vec<_>>>()?,
            single => vec![self.resolve(single)?],
        };
        let is_computed_later = |node: &Expr| self.lowerer.is_aggregate(node) || get_window(node).is_some();
        if !find_nodes(&operands, is_computed_later).is_empty() {
            return unsupported("an aggregate before IN");
        }
        let relation = self.lowerer.lower_subquery(query, self.ctes, &self.scope)?;
        self.lowerer.join_membership(operands, relation, keeps_unknown, &self.scope.table.join, &mut self.scans)
    }

    /// Returns what replaces `node`, if anything does.
    fn resolve_node(&mut self, node: &mut Expr) -> Lowered<Option<Expr>> {
        self.lowerer.count_expansion(1)?;
        if let Some((qualifier, column)) = split_name(node) {
            return self.resolve_name(qualifier, column).map(Some);
        }
        let outer = &self.scope.table.join;
        let negate = |condition: Expr, is_negated: bool| match is_negated {
            true => Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(parenthesize(condition)) },
            false => condition,
        };
        Ok(Some(match &*node {
            Expr::Subquery(query) => {
                let relation = self.lowerer.lower_subquery(query, self.ctes, &self.scope)?;
                self.lowerer.join_scalar(relation, outer, &mut self.scans)?
            }
            Expr::Exists { subquery, negated } => {
                let relation = self.lowerer.lower_subquery(subquery, self.ctes, &self.scope)?;
                let join = self.lowerer.merge_branches(relation)?;
                negate(self.lowerer.join_existence(join, outer, &mut self.scans)?, *negated)
            }
            Expr::In { expr, target: InTarget::Subquery(query), negated, .. } => {
                negate(self.resolve_in(expr, query, true)?, *negated)
            }
            Expr::AnyOp { left, compare_op, right, .. } | Expr::AllOp { left, compare_op, right }
                if let Expr::Subquery(query) = strip_parentheses(right) =>
            {
                let is_all = matches!(node, Expr::AllOp { .. });
                if *compare_op != if is_all { BinaryOperator::NotEq } else { BinaryOperator::Eq } {
                    return unsupported(format!("`{compare_op}` with ANY or ALL"));
                }
                negate(self.resolve_in(left, query, true)?, is_all)
            }
            Expr::In { target: InTarget::Table { .. }, .. } | Expr::Lambda(_) => {
                return unsupported(format!("`{node}`"));
            }
            Expr::Function(_) => return self.prepare_call(node).map(|()| None),
            _ => return Ok(None),
        }))
    }

    /// Protects a keyword argument from resolution, and spells out `count(table.*)` and a named window.
    fn prepare_call(&self, node: &mut Expr) -> Lowered<()> {
        let name = syntax::get_function_name(node).unwrap_or_default();
        if self.lowerer.catalog.function_kinds.get(&name) == Some(&FunctionKind::SetReturning) {
            return unsupported(format!("the set-returning function `{name}`"));
        }
        if let Some(table) = get_counted_table(node) {
            let marker = Expr::CompoundIdentifier(vec![table.clone(), Ident::new(MARKER_COLUMN)]);
            if let (Expr::Function(call), Expr::Function(marker_count)) =
                (&mut *node, build_call(&name, [marker], None))
            {
                call.args = marker_count.args;
            }
        }
        if KEYWORD_ARGUMENT_FUNCTIONS.contains(&name.as_str())
            && let Some(word @ Expr::Identifier(_)) = syntax::get_arguments_mut(node).into_iter().next()
        {
            *word = build_template(&word.to_string(), []);
        }
        if let Expr::Function(call) = node
            && let Some(window) = &mut call.over
        {
            *window = WindowType::WindowSpec(match &*window {
                WindowType::NamedWindow(name) => find_window(name, self.windows)?,
                WindowType::WindowSpec(spec) => expand_window(spec, self.windows)?,
            });
        }
        Ok(())
    }
}

impl VisitorMut for Resolver<'_, '_> {
    type Break = Failure;

    fn pre_visit_query(&mut self, _query: &mut Query) -> ControlFlow<Failure> {
        ControlFlow::Break(Failure::Unsupported("a subquery as an argument has no incremental form".to_owned()))
    }

    fn pre_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Failure> {
        match self.resolve_node(node) {
            Ok(replacement) => replacement.into_iter().for_each(|replacement| *node = parenthesize(replacement)),
            Err(failure) => return ControlFlow::Break(failure),
        }
        ControlFlow::Continue(())
    }
}

/// The table and the column that `node` names. A schema before them is ignored.
fn split_name(node: &Expr) -> Option<(Option<&str>, &Ident)> {
    match node {
        Expr::Identifier(column) => Some((None, column)),
        Expr::CompoundIdentifier(parts) if let [.., table, column] = parts.as_slice() => {
            Some((Some(&table.value), column))
        }
        _ => None,
    }
}

/// A definition can refer only to earlier ones.
fn find_window(name: &Ident, windows: &[NamedWindowDefinition]) -> Lowered<WindowSpec> {
    let Some(index) = windows.iter().position(|window| window.0.value.eq_ignore_ascii_case(&name.value)) else {
        return unsupported(format!("the window `{name}`"));
    };
    match &windows[index].1 {
        NamedWindowExpr::NamedWindow(other) => find_window(other, &windows[..index]),
        NamedWindowExpr::WindowSpec(spec) => expand_window(spec, &windows[..index]),
    }
}

fn expand_window(spec: &WindowSpec, windows: &[NamedWindowDefinition]) -> Lowered<WindowSpec> {
    let Some(name) = &spec.window_name else { return Ok(spec.clone()) };
    let mut base = find_window(name, windows)?;
    base.order_by.extend(spec.order_by.iter().cloned());
    Ok(WindowSpec { window_frame: spec.window_frame.clone().or(base.window_frame.take()), ..base })
}
